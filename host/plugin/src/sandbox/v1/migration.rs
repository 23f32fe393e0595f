//! The calls with which a plugin rewrites what its other versions have stored.

use raylift_core::api::Result;
use serde_json::Value;

use super::{Guest, PluginCall};
use crate::bindings::exports::raylift::provider::migration::{GuestIndices, StoredConfig};
use crate::state::Notes;

impl Guest {
    /// The config and the data that this guest was made with, as the plugin wants them. None where it has no migration.
    pub async fn migrate_config(&self, from_version: &str) -> Result<Option<(Value, Value)>> {
        let Some(exports) = &self.plugin.exports.migration else {
            return Ok(None);
        };
        let stored = StoredConfig {
            config: self.cluster.config.clone(),
            data: self.cluster.data.clone(),
        };
        let reply = call_now!(
            self,
            "migrate-config",
            exports,
            call_migrate_config(from_version, &stored)
        );
        let (reader, migrated) = (self.reader(), self.reader().ok(reply)?);
        Ok(Some((
            reader.json(&migrated.config)?,
            reader.json(&migrated.data)?,
        )))
    }

    pub(super) async fn migrate_notes(&self) {
        let Some((exports, capabilities)) = self
            .plugin
            .exports
            .migration
            .as_ref()
            .zip(self.capabilities.as_ref())
        else {
            return;
        };
        let notes = &capabilities.notes;
        let migrate = || {
            Box::pin(async {
                // They are a cache, and must not keep a cluster from being removed.
                let alone = Self {
                    capabilities: None,
                    ..self.clone()
                };
                if let Err(error) = alone.rewrite_notes(exports, notes).await {
                    self.reporter.warn(
                        format!("{}; its stored state is removed", error.message),
                        None,
                    );
                    self.reporter.tolerate(notes.replace_all(&[]));
                }
            })
        };
        notes.migrated.get_or_init(migrate).await;
    }

    async fn rewrite_notes(&self, exports: &GuestIndices, notes: &Notes) -> Result<()> {
        let Some((version, old)) = notes.of_another_version()? else {
            return Ok(());
        };
        let reply = call_now!(
            self,
            "migrate-state",
            exports,
            call_migrate_state(&version, &old)
        );
        notes.replace_all(&self.reader().ok(reply)?)
    }
}
