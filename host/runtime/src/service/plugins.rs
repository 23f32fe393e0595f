//! The changes to plugins that depend on which clusters use them.

use raylift_core::api::{Error, Result};
use raylift_core::text::quoted;
use raylift_plugin::catalog::{AffectedCluster, Candidate, Inspection, InstallPlan};

use super::local::LocalService;
use crate::location::Connector;
use crate::spec::PluginVersion;

impl LocalService {
    /// It blocks while it compiles the plugin.
    pub fn install_now(&self, candidate: &Candidate, grant: bool) -> Result<Inspection> {
        let Connector { plugins, store, .. } = &self.opener.connector;
        let new = &candidate.inspection.info;
        let old = candidate
            .replaces
            .as_ref()
            .filter(|_| !candidate.is_installed());
        if let Some(old) = old.filter(|_| {
            self.clusters_of(&new.name)
                .is_ok_and(|names| !names.is_empty())
        }) {
            let version = PluginVersion {
                version: old.version.clone(),
                digest: old.digest.clone(),
                source: plugins.source_of_version(&old.name, &old.digest),
            };
            store.note_replacement(&new.name, &version)?;
        }
        let in_use = match self.opener.connector.env.tenant() {
            Some(_) => store.plugins_in_use()?,
            None => Vec::new(),
        };
        self.catalog().install_plugin(candidate, grant, &in_use)
    }

    /// Its plan, with whether it can read the config of each cluster that would move to it.
    pub(super) async fn check_against_clusters(
        &self,
        candidate: &Candidate,
    ) -> Result<InstallPlan> {
        let (connector, mut plan) = (&self.opener.connector, candidate.offer.clone());
        if candidate.replaces.is_none() || candidate.is_installed() {
            return Ok(plan);
        }
        let mut specs = connector.store.clusters()?;
        specs.retain(|spec| {
            spec.plugin == candidate.inspection.info.name
                && spec.digest.is_none()
                && spec.test.is_none()
        });
        if !specs.is_empty() {
            let plugin = self.catalog().compile_candidate(candidate).await?;
            for spec in specs {
                let is_its_own = spec
                    .read_by
                    .as_ref()
                    .is_some_and(|read_by| read_by.digest == plugin.digest);
                let problem = if is_its_own {
                    None
                } else {
                    connector.migrate(&spec, &plugin).await.err()
                };
                plan.clusters.push(AffectedCluster {
                    name: spec.config.cluster_name.to_string(),
                    problem: problem.map(|error| error.message.clone()),
                });
            }
        }
        Ok(plan)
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
