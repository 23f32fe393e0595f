//! The machines that a tenant's own plugin was asked for. They count whatever it lists, since the tenant has written it.

use raylift_core::api::Result;
use raylift_core::tenancy::Usage;
use raylift_sys::database::from_json;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::ledger::Ledger;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct RequestedMachine {
    pub(crate) location: String,
    /// Its place in the cluster, which a replacement takes over.
    pub(crate) slot: String,
    pub(crate) name: String,
    /// The idempotency key of its creation.
    pub(crate) key: String,
    /// None until the plugin has answered.
    pub(crate) id: Option<String>,
    pub(crate) size: Usage,
}

impl Ledger {
    pub(crate) fn requested(&self, cluster: &str) -> Result<Vec<RequestedMachine>> {
        self.0.read(|db| {
            db.prepare_cached("SELECT machine FROM requested WHERE cluster = ?")?
                .query_map([cluster], |row| from_json(row, 0))?
                .collect()
        })
    }

    pub(crate) fn add_requested(&self, cluster: &str, machines: &[RequestedMachine]) -> Result<()> {
        self.0.write(|db| {
            let mut insert =
                db.prepare_cached("INSERT OR REPLACE INTO requested VALUES (?, ?, ?, ?)")?;
            machines.iter().try_for_each(|machine| {
                insert
                    .execute([
                        cluster,
                        &machine.location,
                        &machine.slot,
                        &json!(machine).to_string(),
                    ])
                    .map(drop)
            })
        })
    }

    pub(crate) fn remove_requested(
        &self,
        cluster: &str,
        is_ended: impl Fn(&RequestedMachine) -> bool,
    ) -> Result<()> {
        let ended = Vec::from_iter(self.requested(cluster)?.into_iter().filter(is_ended));
        if ended.is_empty() {
            return Ok(());
        }
        self.0.write(|db| {
            let mut delete = db.prepare_cached(
                "DELETE FROM requested WHERE cluster = ? AND location = ? AND slot = ?",
            )?;
            ended.iter().try_for_each(|machine| {
                delete
                    .execute([cluster, &machine.location, &machine.slot])
                    .map(drop)
            })
        })
    }
}
