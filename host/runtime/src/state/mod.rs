//! The local database: a cache of what the providers know, and a log of intent.

pub mod open;

use std::path::PathBuf;
use std::sync::Mutex;

use raylift_core::tenancy::Usage;
use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Row, TransactionBehavior, params};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::event::Event;
use crate::launcher::lock;
use crate::spec::ClusterSpec;
use crate::{Dirs, Result};

const MIGRATIONS: [&str; 1] = [include_str!("1_initial.sql")];
const EVENTS_KEPT: u32 = 2000;

/// Each method is one short transaction, so none spans a network call.
pub(crate) struct Store {
    path: PathBuf,
    /// A server's disk is local, and it writes too often to wait for the disk each time.
    logs_ahead: bool,
    connection: Mutex<Option<Connection>>,
}

pub(crate) struct ClusterRecord {
    pub(crate) spec: ClusterSpec,
    /// The generation on the head, and the digest of the config, when this computer last applied one.
    pub(crate) generation: u32,
    pub(crate) applied_digest: String,
    pub(crate) removed: bool,
}

fn from_json<T: DeserializeOwned>(row: &Row<'_>, column: usize) -> rusqlite::Result<T> {
    serde_json::from_str(&row.get::<_, String>(column)?)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.into()))
}

impl Store {
    pub(crate) fn new(dirs: &Dirs, logs_ahead: bool) -> Self {
        Self { logs_ahead, path: dirs.state.join("raylift.db"), connection: Mutex::new(None) }
    }

    fn with<T>(&self, work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        let mut slot = lock(&self.connection);
        let connection = match &mut *slot {
            Some(connection) => connection,
            none => {
                let pragmas =
                    if self.logs_ahead { "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL" } else { "" };
                none.insert(open::open(&self.path, &MIGRATIONS, pragmas)?)
            }
        };
        work(connection).map_err(|error| open::failure(&self.path, self.logs_ahead, &error))
    }

    /// Makes no database where there is none.
    fn read<T: Default>(&self, query: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        if self.path.exists() { self.with(|connection| query(connection)) } else { Ok(T::default()) }
    }

    fn write<T>(&self, change: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        self.with(|connection| {
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let result = change(&transaction)?;
            transaction.commit().map(|()| result)
        })
    }

    /// The clusters that may exist.
    pub(crate) fn clusters(&self) -> Result<Vec<ClusterSpec>> {
        self.read(|db| {
            db.prepare("SELECT spec FROM clusters WHERE NOT removed ORDER BY name")?
                .query_map([], |row| from_json(row, 0))?
                .collect()
        })
    }

    /// The names of those, in order.
    pub(crate) fn names(&self, after: &str, limit: u32) -> Result<Vec<String>> {
        let query = "SELECT name FROM clusters WHERE NOT removed AND name > ? ORDER BY name LIMIT ?";
        self.read(|db| db.prepare(query)?.query_map(params![after, limit], |row| row.get(0))?.collect())
    }

    pub(crate) fn holdings(&self) -> Result<Vec<(String, Usage)>> {
        self.read(|db| {
            db.prepare("SELECT * FROM holdings")?.query_map([], |row| Ok((row.get(0)?, from_json(row, 1)?)))?.collect()
        })
    }

    pub(crate) fn hold(&self, name: &str, usage: Usage) -> Result<()> {
        self.write(|db| match usage == Usage::default() {
            true => db.execute("DELETE FROM holdings WHERE cluster = ?", [name]).map(drop),
            false => {
                db.execute("INSERT OR REPLACE INTO holdings VALUES (?, ?)", [name, &json!(usage).to_string()]).map(drop)
            }
        })
    }

    /// Makes all that was written outlast a loss of power.
    pub(crate) fn sync(&self) -> Result<()> {
        let log = crate::files::optional(fs_err::File::open(self.path.with_extension("db-wal")))?;
        Ok(log.map_or(Ok(()), |log| log.sync_data())?)
    }

    pub(crate) fn record(&self, name: &str) -> Result<Option<ClusterRecord>> {
        let record = |row: &Row<'_>| {
            Ok(ClusterRecord {
                spec: from_json(row, 0)?,
                generation: row.get(1)?,
                applied_digest: row.get(2)?,
                removed: row.get(3)?,
            })
        };
        self.read(|db| {
            db.query_row(
                "SELECT spec, generation, applied_digest, removed FROM clusters WHERE name = ?",
                [name],
                record,
            )
            .optional()
        })
    }

    /// Remembers a cluster, and each place in which it may have machines.
    pub(crate) fn save(&self, spec: &ClusterSpec, elsewhere: &[&ClusterSpec]) -> Result<()> {
        let name = spec.config.cluster_name.as_str();
        self.write(|db| {
            db.execute(
                "INSERT INTO clusters (name, spec) VALUES (?1, ?2)
                 ON CONFLICT DO UPDATE SET spec = ?2, removed = 0 WHERE spec != ?2 OR removed",
                [name, &json!(spec).to_string()],
            )?;
            for spec in elsewhere.iter().chain([&spec]) {
                db.execute(
                    "INSERT INTO locations (cluster, location, spec) VALUES (?1, ?2, ?3)
                     ON CONFLICT DO UPDATE SET spec = ?3, vacated = 0 WHERE spec != ?3 OR vacated",
                    [name, &spec.location, &json!(spec).to_string()],
                )?;
            }
            Ok(())
        })
    }

    pub(crate) fn set_generation(&self, name: &str, generation: u32, digest: &str) -> Result<()> {
        self.write(|db| {
            db.execute(
                "UPDATE clusters SET generation = ?, applied_digest = ? WHERE name = ?",
                params![generation, digest, name],
            )
            .map(drop)
        })
    }

    /// Each with whether it was seen empty.
    pub(crate) fn locations(&self, name: &str) -> Result<Vec<(ClusterSpec, bool)>> {
        self.read(|db| {
            db.prepare("SELECT spec, vacated FROM locations WHERE cluster = ?")?
                .query_map([name], |row| Ok((from_json(row, 0)?, row.get(1)?)))?
                .collect()
        })
    }

    pub(crate) fn vacate_all_but(&self, name: &str, location: &str) -> Result<()> {
        self.write(|db| {
            db.execute("UPDATE locations SET vacated = 1 WHERE cluster = ? AND location != ?", [name, location])
                .map(drop)
        })
    }

    pub(crate) fn forget(&self, name: &str) -> Result<()> {
        self.write(|db| {
            for table in ["locations", "intents", "plugin_state"] {
                db.execute(&format!("DELETE FROM {table} WHERE cluster = ?"), [name])?;
            }
            db.execute("UPDATE clusters SET removed = 1, generation = 0, applied_digest = '' WHERE name = ?", [name])
                .map(drop)
        })
    }

    /// Deletes the removed clusters but for those that were last at work, and gives them.
    pub(crate) fn drop_removed(&self, kept: u32) -> Result<Vec<ClusterSpec>> {
        let delete = "DELETE FROM clusters WHERE name IN (SELECT name FROM clusters WHERE removed
            ORDER BY (SELECT max(id) FROM events WHERE cluster = name) DESC LIMIT -1 OFFSET ?) RETURNING spec";
        self.write(|db| {
            let gone: Vec<ClusterSpec> =
                db.prepare(delete)?.query_map([kept], |row| from_json(row, 0))?.collect::<Result<_, _>>()?;
            for spec in &gone {
                db.execute("DELETE FROM events WHERE cluster = ?", [spec.config.cluster_name.as_str()])?;
            }
            Ok(gone)
        })
    }

    /// The idempotency key for each unit: that of an earlier try where there was one.
    pub(crate) fn intend(&self, name: &str, units: &[String], new_key: impl Fn() -> String) -> Result<Vec<String>> {
        self.write(|db| {
            let mut upsert =
                db.prepare("INSERT INTO intents VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET key = key RETURNING key")?;
            units.iter().map(|unit| upsert.query_row([name, unit, &new_key()], |row| row.get(0))).collect()
        })
    }

    pub(crate) fn intents(&self, name: &str) -> Result<Vec<String>> {
        self.read(|db| {
            db.prepare("SELECT unit FROM intents WHERE cluster = ?")?.query_map([name], |row| row.get(0))?.collect()
        })
    }

    /// For units that were seen or refused, whose next creation is a new one.
    pub(crate) fn settle(&self, name: &str, units: &[String]) -> Result<()> {
        if units.is_empty() {
            return Ok(());
        }
        self.write(|db| {
            units.iter().try_for_each(|unit| {
                db.execute("DELETE FROM intents WHERE cluster = ? AND unit = ?", [name, unit]).map(drop)
            })
        })
    }

    pub(crate) fn append_events(&self, name: &str, events: &[Event]) -> Result<()> {
        self.write(|db| {
            let mut insert = db.prepare("INSERT INTO events (cluster, event) VALUES (?, ?)")?;
            events.iter().try_for_each(|event| insert.execute([name, &json!(event).to_string()]).map(drop))?;
            let oldest_kept = "SELECT id FROM events WHERE cluster = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2";
            db.execute(
                &format!("DELETE FROM events WHERE cluster = ?1 AND id <= ({oldest_kept})"),
                params![name, EVENTS_KEPT],
            )
            .map(drop)
        })
    }

    /// Each with its `time`, the oldest first.
    pub(crate) fn events(&self, name: &str) -> Result<Vec<Value>> {
        let query = "SELECT json_insert(event, '$.time', time) FROM events WHERE cluster = ? ORDER BY id";
        self.read(|db| db.prepare(query)?.query_map([name], |row| from_json(row, 0))?.collect())
    }

    pub(crate) fn plugin_state(&self, name: &str, plugin: &str, key: &str) -> Result<Option<String>> {
        let query = "SELECT value FROM plugin_state WHERE cluster = ? AND plugin = ? AND key = ?";
        self.read(|db| db.query_row(query, [name, plugin, key], |row| row.get(0)).optional())
    }

    /// Says whether it fitted within `limit` bytes, counting the plugin's other notes.
    pub(crate) fn set_plugin_state(
        &self,
        name: &str,
        plugin: &str,
        key: &str,
        value: Option<&str>,
        limit: usize,
    ) -> Result<bool> {
        self.write(|db| {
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
}
