//! The small notes that a plugin keeps for a cluster.

use raylift_core::api::Result;
use raylift_sys::database::Database;
use rusqlite::OptionalExtension;

pub(crate) fn plugin_state(
    database: &Database,
    name: &str,
    plugin: &str,
    key: &str,
) -> Result<Option<String>> {
    let query = "SELECT value FROM plugin_state WHERE cluster = ? AND plugin = ? AND key = ?";
    database.read(|db| {
        db.query_row(query, [name, plugin, key], |row| row.get(0))
            .optional()
    })
}

/// Returns whether it fitted within `limit` bytes, counting the plugin's other notes.
pub(crate) fn set_plugin_state(
    database: &Database,
    name: &str,
    plugin: &str,
    key: &str,
    value: Option<&str>,
    limit: usize,
) -> Result<bool> {
    database.write(|db| {
            let Some(value) = value else {
                return db.execute("DELETE FROM plugin_state WHERE cluster = ? AND plugin = ? AND key = ?", [name, plugin, key]).map(|_| true);
            };
            let others = "SELECT total(octet_length(key) + octet_length(value)) FROM plugin_state WHERE cluster = ? AND plugin = ? AND key != ?";
            let used: f64 = db.query_row(others, [name, plugin, key], |row| row.get(0))?;
            let fits = used as usize + key.len() + value.len() <= limit;
            if fits {
                db.execute("INSERT OR REPLACE INTO plugin_state VALUES (?, ?, ?, ?)", [name, plugin, key, value])?;
            }
            Ok(fits)
        })
}
