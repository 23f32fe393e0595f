//! The local database: a cache of what the providers know, and a log of intent.

use std::sync::Arc;
use std::time::SystemTime;

use raylift_core::api::{Event, Result};
use raylift_core::tenancy::Usage;
use raylift_plugin::state_scopes;
use raylift_sys::Dirs;
use raylift_sys::database::{Database, from_json};
use rusqlite::{OptionalExtension, Row, params};
use serde_json::{Value, json};

use crate::spec::{ClusterSpec, PluginVersion};

pub(crate) const MIGRATIONS: [&str; 1] = [include_str!("1_initial.sql")];
const EVENTS_KEPT: u32 = 2000;

#[derive(Clone)]
pub(crate) struct Store(pub(crate) Arc<Database>);

pub(crate) struct ClusterRecord {
    pub(crate) spec: ClusterSpec,
    /// The generation on the head, and the digest of the config, when this machine last applied one.
    pub(crate) generation: u32,
    pub(crate) applied_digest: String,
    pub(crate) removed: bool,
}

impl Store {
    /// A server's logs ahead.
    pub(crate) fn open(dirs: &Dirs, logs_ahead: bool) -> Self {
        Self(Arc::new(Database::new(
            dirs.state.join("raylift.db"),
            &MIGRATIONS,
            logs_ahead,
        )))
    }

    /// The clusters that may exist.
    pub(crate) fn clusters(&self) -> Result<Vec<ClusterSpec>> {
        self.0.read(|db| {
            db.prepare("SELECT spec FROM clusters WHERE NOT removed ORDER BY name")?
                .query_map([], |row| from_json(row, 0))?
                .collect()
        })
    }

    /// The names of those, in order.
    pub(crate) fn names(&self, after: &str, limit: u32) -> Result<Vec<String>> {
        let query =
            "SELECT name FROM clusters WHERE NOT removed AND name > ? ORDER BY name LIMIT ?";
        self.0.read(|db| {
            db.prepare(query)?
                .query_map(params![after, limit], |row| row.get(0))?
                .collect()
        })
    }

    /// The names of those, each with its plugin.
    pub(crate) fn providers(&self) -> Result<Vec<(String, String)>> {
        self.0.read(|db| {
            db.prepare(
                "SELECT name, spec ->> 'plugin' FROM clusters WHERE NOT removed ORDER BY name",
            )?
            .query_map([], |row| row.try_into())?
            .collect()
        })
    }

    pub(crate) fn reserved_usage(&self) -> Result<Vec<(String, Usage)>> {
        self.0.read(|db| {
            db.prepare("SELECT * FROM holdings")?
                .query_map([], |row| Ok((row.get(0)?, from_json(row, 1)?)))?
                .collect()
        })
    }

    pub(crate) fn hold(&self, name: &str, usage: Usage) -> Result<()> {
        self.0.write(|db| match usage == Usage::default() {
            true => db
                .execute("DELETE FROM holdings WHERE cluster = ?", [name])
                .map(drop),
            false => db
                .execute(
                    "INSERT OR REPLACE INTO holdings VALUES (?, ?)",
                    [name, &json!(usage).to_string()],
                )
                .map(drop),
        })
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
        self.0.read(|db| {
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
        self.0.write(|db| {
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

    /// Before the installed version of a plugin is replaced. A record that does not say which version has read it gets the `old` one.
    pub(crate) fn note_replacement(&self, plugin: &str, old: &PluginVersion) -> Result<()> {
        let uses_it = "spec ->> 'plugin' = ?1 AND spec ->> 'digest' IS NULL";
        self.0.write(|db| {
            for table in ["clusters", "locations"] {
                let update = format!("UPDATE {table} SET spec = json_insert(spec, '$.read_by', json(?2)) WHERE {uses_it}");
                db.execute(&update, [plugin, &json!(old).to_string()])?;
            }
            Ok(())
        })
    }

    /// The digests of the versions of plugins that clusters may need.
    pub(crate) fn plugins_in_use(&self) -> Result<Vec<String>> {
        let query = "SELECT DISTINCT coalesce(spec ->> 'digest', spec ->> '$.read_by.digest', '')
            FROM (SELECT spec FROM clusters WHERE NOT removed UNION SELECT spec FROM locations)";
        self.0.read(|db| {
            db.prepare(query)?
                .query_map([], |row| row.get(0))?
                .collect()
        })
    }

    /// 0.1 kept a plugin's notes by the cluster's name alone. They belong to the location on record, if there is one.
    pub(crate) fn migrate_plugin_state(&self, name: &str) -> Result<()> {
        let old = "FROM plugin_state WHERE cluster = ? AND NOT instr(plugin, ' ')";
        let query = format!("SELECT EXISTS (SELECT 1 {old})");
        if !self.0.read(|db| {
            db.prepare(&query)?
                .query_row([name], |row| row.get::<_, bool>(0))
        })? {
            return Ok(());
        }
        let record = self.record(name)?.filter(|record| !record.removed);
        self.0.write(|db| {
            if let Some(ClusterRecord { spec, .. }) = &record {
                let [scope, _] = state_scopes(&spec.plugin, &spec.location);
                db.execute(
                    "UPDATE OR IGNORE plugin_state SET plugin = ? WHERE cluster = ? AND plugin = ?",
                    [&scope, name, &spec.plugin],
                )?;
            }
            db.execute(&format!("DELETE {old}"), [name]).map(drop)
        })
    }

    /// For a cluster that does not exist, and has no record to forget.
    pub(crate) fn erase_plugin_state(&self, spec: &ClusterSpec) -> Result<()> {
        let [notes, version] = state_scopes(&spec.plugin, &spec.location);
        let (rows, place) = (
            "FROM plugin_state WHERE cluster = ? AND plugin IN (?, ?)",
            [spec.config.cluster_name.as_str(), &notes, &version],
        );
        match self.0.read(|db| {
            db.query_row(&format!("SELECT EXISTS (SELECT 1 {rows})"), place, |row| {
                row.get(0)
            })
        })? {
            true => self
                .0
                .write(|db| db.execute(&format!("DELETE {rows}"), place).map(drop)),
            false => Ok(()),
        }
    }

    pub(crate) fn set_generation(&self, name: &str, generation: u32, digest: &str) -> Result<()> {
        self.0.write(|db| {
            db.execute(
                "UPDATE clusters SET generation = ?, applied_digest = ? WHERE name = ?",
                params![generation, digest, name],
            )
            .map(drop)
        })
    }

    /// Each with whether it was seen empty.
    pub(crate) fn locations(&self, name: &str) -> Result<Vec<(ClusterSpec, bool)>> {
        self.0.read(|db| {
            db.prepare("SELECT spec, vacated FROM locations WHERE cluster = ?")?
                .query_map([name], |row| Ok((from_json(row, 0)?, row.get(1)?)))?
                .collect()
        })
    }

    pub(crate) fn vacate_all_but(&self, name: &str, location: &str) -> Result<()> {
        self.0.write(|db| {
            db.execute(
                "UPDATE locations SET vacated = 1 WHERE cluster = ? AND location != ?",
                [name, location],
            )
            .map(drop)
        })
    }

    pub(crate) fn forget(&self, name: &str) -> Result<()> {
        self.0.write(|db| {
            for table in ["locations", "intents", "plugin_state"] {
                db.execute(&format!("DELETE FROM {table} WHERE cluster = ?"), [name])?;
            }
            db.execute("UPDATE clusters SET removed = 1, generation = 0, applied_digest = '' WHERE name = ?", [name])
                .map(drop)
        })
    }

    /// Deletes the removed clusters but for those that were last in use, and gives them.
    pub(crate) fn drop_removed(&self, kept: u32) -> Result<Vec<ClusterSpec>> {
        let delete = "DELETE FROM clusters WHERE name IN (SELECT name FROM clusters WHERE removed
            ORDER BY (SELECT max(id) FROM events WHERE cluster = name) DESC LIMIT -1 OFFSET ?) RETURNING spec";
        self.0.write(|db| {
            let gone: Vec<ClusterSpec> = db
                .prepare(delete)?
                .query_map([kept], |row| from_json(row, 0))?
                .collect::<Result<_, _>>()?;
            for spec in &gone {
                db.execute(
                    "DELETE FROM events WHERE cluster = ?",
                    [spec.config.cluster_name.as_str()],
                )?;
            }
            Ok(gone)
        })
    }

    /// The idempotency key for each unit: that of an earlier try where there was one.
    pub(crate) fn intend(
        &self,
        name: &str,
        units: &[String],
        new_key: impl Fn() -> String,
    ) -> Result<Vec<String>> {
        self.0.write(|db| {
            let mut upsert =
                db.prepare("INSERT INTO intents VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET key = key RETURNING key")?;
            units.iter().map(|unit| upsert.query_row([name, unit, &new_key()], |row| row.get(0))).collect()
        })
    }

    pub(crate) fn intents(&self, name: &str) -> Result<Vec<String>> {
        self.0.read(|db| {
            db.prepare("SELECT unit FROM intents WHERE cluster = ?")?
                .query_map([name], |row| row.get(0))?
                .collect()
        })
    }

    /// For units that were seen or refused, whose next creation is a new one.
    pub(crate) fn settle(&self, name: &str, units: &[String]) -> Result<()> {
        if units.is_empty() {
            return Ok(());
        }
        self.0.write(|db| {
            units.iter().try_for_each(|unit| {
                db.execute(
                    "DELETE FROM intents WHERE cluster = ? AND unit = ?",
                    [name, unit],
                )
                .map(drop)
            })
        })
    }

    pub(crate) fn append_events(&self, name: &str, events: &[(SystemTime, Event)]) -> Result<()> {
        self.0.write(|db| {
            let mut insert =
                db.prepare("INSERT INTO events (cluster, time, event) VALUES (?, ?, ?)")?;
            events.iter().try_for_each(|(time, event)| {
                let time = humantime::format_rfc3339_seconds(*time).to_string();
                insert
                    .execute([name, &time, &json!(event).to_string()])
                    .map(drop)
            })?;
            let oldest_kept =
                "SELECT id FROM events WHERE cluster = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2";
            db.execute(
                &format!("DELETE FROM events WHERE cluster = ?1 AND id <= ({oldest_kept})"),
                params![name, EVENTS_KEPT],
            )
            .map(drop)
        })
    }

    /// Each with its `time`, the oldest first.
    pub(crate) fn events(&self, name: &str) -> Result<Vec<Value>> {
        let query =
            "SELECT json_insert(event, '$.time', time) FROM events WHERE cluster = ? ORDER BY id";
        self.0.read(|db| {
            db.prepare(query)?
                .query_map([name], |row| from_json(row, 0))?
                .collect()
        })
    }
}
