//! The small notes that a plugin keeps for one cluster at one location.
//!
//! The column `plugin` holds `NAME LOCATION`, and the version that wrote the notes has a row of its own. A controller
//! of an older raylift may still be using the database, so the table keeps its columns.

use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::is_newer;
use raylift_sys::database::Database;
use rusqlite::{Connection, OptionalExtension};
use tokio::sync::OnceCell;

use crate::details::PluginDetails;

const MAX_BYTES: usize = 64 << 10;
/// The key of the version's row, for a version that exports `migration`.
const MIGRATES: &str = "migrates";

/// Keys and their values.
type Rows = Vec<(String, String)>;

pub(crate) struct Notes {
    database: Arc<Database>,
    cluster: String,
    scope: String,
    version_scope: String,
    version: String,
    can_migrate: bool,
    pub(crate) migrated: OnceCell<()>,
}

/// The values of the column `plugin` for these notes, and for their version.
pub fn state_scopes(plugin: &str, location: &str) -> [String; 2] {
    [
        format!("{plugin} {location}"),
        format!("{plugin}@ {location}"),
    ]
}

fn too_large() -> Error {
    Error::new(
        ErrorKind::Denied,
        format!("may not keep more than {} KiB of state", MAX_BYTES >> 10),
    )
}

impl Notes {
    pub(crate) fn new(
        database: &Arc<Database>,
        plugin: &PluginDetails,
        cluster: &str,
        location: &str,
    ) -> Self {
        let [scope, version_scope] = state_scopes(&plugin.manifest.name, location);
        Self {
            database: database.clone(),
            cluster: cluster.to_owned(),
            scope,
            version_scope,
            version: plugin.manifest.version.clone(),
            can_migrate: plugin.can_migrate,
            migrated: OnceCell::new(),
        }
    }

    fn rows(&self, db: &Connection, scope: &str) -> rusqlite::Result<Rows> {
        db.prepare("SELECT key, value FROM plugin_state WHERE cluster = ? AND plugin = ?")?
            .query_map([&self.cluster, scope], |row| row.try_into())?
            .collect()
    }

    fn clear(&self, db: &Connection, scope: &str) -> rusqlite::Result<()> {
        db.execute(
            "DELETE FROM plugin_state WHERE cluster = ? AND plugin = ?",
            [&self.cluster, scope],
        )
        .map(drop)
    }

    fn insert(&self, db: &Connection, scope: &str, key: &str, value: &str) -> rusqlite::Result<()> {
        db.execute(
            "INSERT OR REPLACE INTO plugin_state VALUES (?, ?, ?, ?)",
            [&self.cluster, scope, key, value],
        )
        .map(drop)
    }

    fn record_version(&self, db: &Connection) -> rusqlite::Result<()> {
        self.clear(db, &self.version_scope)?;
        self.insert(
            db,
            &self.version_scope,
            if self.can_migrate { MIGRATES } else { "" },
            &self.version,
        )
    }

    /// A newer version that migrates may have given them a form that this one would misread.
    fn are_too_new(&self, db: &Connection) -> rusqlite::Result<bool> {
        let writers = self.rows(db, &self.version_scope)?;
        Ok(writers
            .iter()
            .any(|(key, version)| key == MIGRATES && is_newer(version, &self.version)))
    }

    pub(crate) fn get(&self, key: &str) -> Result<Option<String>> {
        let query = "SELECT value FROM plugin_state WHERE cluster = ? AND plugin = ? AND key = ?";
        self.database.read(|db| match self.are_too_new(db)? {
            true => Ok(None),
            false => db
                .query_row(query, [&self.cluster, &self.scope, key], |row| row.get(0))
                .optional(),
        })
    }

    pub(crate) fn set(&self, key: &str, value: Option<&str>) -> Result<()> {
        let place = [&self.cluster, &self.scope, key];
        let fitted = self.database.write(|db| {
            if self.are_too_new(db)? {
                self.clear(db, &self.scope)?;
            }
            let Some(value) = value else {
                return db.execute("DELETE FROM plugin_state WHERE cluster = ? AND plugin = ? AND key = ?", place).map(|_| true);
            };
            let others = "SELECT total(octet_length(key) + octet_length(value)) FROM plugin_state WHERE cluster = ? AND plugin = ? AND key != ?";
            let used: f64 = db.query_row(others, place, |row| row.get(0))?;
            let fits = used as usize + key.len() + value.len() <= MAX_BYTES;
            if fits {
                self.insert(db, &self.scope, key, value)?;
                self.record_version(db)?;
            }
            Ok(fits)
        })?;
        fitted.then_some(()).ok_or_else(too_large)
    }

    /// The notes, if another version wrote them, and that version. It is empty where it is not known.
    pub(crate) fn of_another_version(&self) -> Result<Option<(String, Rows)>> {
        self.database.read(|db| {
            let (_, version) = self
                .rows(db, &self.version_scope)?
                .pop()
                .unwrap_or_default();
            let notes = self.rows(db, &self.scope)?;
            Ok((version != self.version && !notes.is_empty()).then_some((version, notes)))
        })
    }

    pub(crate) fn replace_all(&self, notes: &[(String, String)]) -> Result<()> {
        if notes
            .iter()
            .map(|(key, value)| key.len() + value.len())
            .sum::<usize>()
            > MAX_BYTES
        {
            return Err(too_large());
        }
        self.database.write(|db| {
            self.clear(db, &self.scope)?;
            notes
                .iter()
                .try_for_each(|(key, value)| self.insert(db, &self.scope, key, value))?;
            self.record_version(db)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notes_belong_to_one_location_and_an_older_version_does_not_read_migrated_ones() {
        const TABLE: &[&str] = &[
            "CREATE TABLE plugin_state (cluster, plugin, key, value, PRIMARY KEY (cluster, plugin, key))",
        ];
        let database = Arc::new(Database::in_memory(TABLE).unwrap());
        let notes = |location, version: &str, can_migrate| {
            let [scope, version_scope] = state_scopes("acme", location);
            Notes {
                database: database.clone(),
                cluster: "c".into(),
                scope,
                version_scope,
                version: version.into(),
                can_migrate,
                migrated: OnceCell::new(),
            }
        };
        let (old, new) = (
            notes("north", "1.0.0", false),
            notes("north", "2.0.0", true),
        );
        old.set("key", Some("old")).unwrap();
        assert_eq!(notes("south", "1.0.0", false).get("key").unwrap(), None);
        assert_eq!(
            notes("north", "0.9.0", false).get("key").unwrap().unwrap(),
            "old"
        );

        assert_eq!(new.of_another_version().unwrap().unwrap().0, "1.0.0");
        new.replace_all(&[("key".into(), "new".into())]).unwrap();
        assert_eq!(
            (new.of_another_version().unwrap(), old.get("key").unwrap()),
            (None, None)
        );
        old.set("other", Some("old")).unwrap();
        assert_eq!(old.get("key").unwrap(), None);
    }
}
