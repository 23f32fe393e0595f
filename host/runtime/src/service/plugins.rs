//! The changes to plugins that depend on which clusters use them.

use raylift_core::api::{Error, Result};
use raylift_core::text::quoted;
use raylift_plugin::catalog::{Candidate, Inspection};

use super::local::LocalService;
use crate::location::Connector;

impl LocalService {
    /// It blocks while it compiles the plugin.
    pub fn install_now(&self, candidate: &Candidate, grant: bool) -> Result<Inspection> {
        let Connector { env, store, .. } = &self.opener.connector;
        let clusters = if env.tenant().is_some() {
            store.clusters()?
        } else {
            Vec::new()
        };
        let pinned: Vec<_> = clusters
            .into_iter()
            .filter_map(|spec| spec.digest)
            .collect();
        self.catalog().install_plugin(candidate, grant, &pinned)
    }

    /// The names of the recorded clusters that use a plugin.
    pub(super) fn clusters_of(&self, plugin: &str) -> Result<Vec<String>> {
        let clusters = self
            .opener
            .connector
            .store
            .clusters()?
            .into_iter()
            .filter(|spec| spec.plugin == plugin);
        Ok(clusters
            .map(|spec| spec.config.cluster_name.to_string())
            .collect())
    }

    /// Fails while a cluster may have machines that only this plugin can remove.
    pub(super) async fn require_unused(&self, plugin: &str) -> Result<()> {
        let (store, mut live) = (&self.opener.connector.store, Vec::new());
        for spec in store.clusters()? {
            let name = spec.config.cluster_name.to_string();
            if store
                .locations(&name)?
                .iter()
                .any(|(location, vacated)| location.plugin == plugin && !vacated)
            {
                let exists = async { self.opener.open_recorded(spec).await?.exists().await }.await;
                live.extend(exists.unwrap_or(true).then_some(name));
            }
        }
        if live.is_empty() {
            return Ok(());
        }
        let message = format!(
            "only `{plugin}` can remove the machines of {}, which may still be running",
            quoted(&live)
        );
        Err(Error::conflict(
            message,
            "run `raylift down` first, or pass `--force`",
        ))
    }
}
