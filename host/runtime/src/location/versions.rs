//! Which version of a plugin reads a stored config.
//!
//! The version that has read a config is kept, so a cluster can always be removed. The installed version takes
//! its place wherever it can read that config too, if need be after its migration. Only `up` stores the result.

use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::{Config, migration};
use raylift_core::text::is_newer;
use raylift_plugin::machine::Prepared;
use raylift_plugin::{Guest, Plugin, PluginDetails};
use serde_json::Value;

use super::Connector;
use crate::spec::{ClusterSpec, PluginVersion};

fn unreadable(problem: String) -> Error {
    Error::new(ErrorKind::InvalidConfig, problem)
}

impl Connector {
    /// None for a built-in, which reads all that it has ever stored.
    pub(crate) fn version_of(&self, plugin: &PluginDetails) -> Option<PluginVersion> {
        (!plugin.builtin).then(|| PluginVersion {
            version: plugin.manifest.version.clone(),
            digest: plugin.digest.clone(),
            source: self
                .plugins
                .source_of_version(&plugin.manifest.name, &plugin.digest),
        })
    }

    /// The newer version with which this machine has last run `up`.
    pub(crate) fn rolled_back_from(&self, cluster: &str, plugin: &PluginDetails) -> Option<String> {
        let record = (!plugin.builtin).then(|| self.store.record(cluster).ok())???;
        let spec = Some(record.spec)
            .filter(|spec| !record.removed && spec.plugin == plugin.manifest.name)?;
        let had = spec
            .rolled_back_from
            .into_iter()
            .chain(spec.read_by.map(|read_by| read_by.version));
        had.filter(|version| is_newer(version, &plugin.manifest.version))
            .reduce(|one, other| if is_newer(&other, &one) { other } else { one })
    }

    /// The spec as `plugin` would have it, and the location that this gives. It asks no platform.
    pub(crate) async fn migrate(
        &self,
        spec: &ClusterSpec,
        plugin: &Arc<Plugin>,
    ) -> Result<(ClusterSpec, String)> {
        let guest = |config: &Value, data: &Value| {
            Guest::new(&self.env, &self.reporter, plugin, None, config, data)
        };
        let (mut config, mut prepared) = (spec.config.json().clone(), spec.prepared.clone());
        let data = prepared
            .as_ref()
            .map_or(&Value::Null, |prepared| &prepared.data);
        let from = spec.read_by.as_ref().map_or("", |read_by| &read_by.version);
        if let Some((proposed, data)) = guest(&config, data).migrate_config(from).await? {
            config = migration::apply(&config, &proposed, &plugin.manifest).map_err(unreadable)?;
            prepared = prepared.map(|prepared| Prepared { data, ..prepared });
        }
        let guest = guest(&config, &Value::Null);
        let (provider, node_config) = guest.schemas().await?;
        migration::check_schemas(&config, provider, node_config).map_err(unreadable)?;
        let normalized = guest.normalize().await?;
        migration::first_error(normalized.diagnostics).map_err(unreadable)?;
        let migrated = ClusterSpec {
            config: Config::try_from(config).map_err(|problem| unreadable(problem.to_string()))?,
            rolled_back_from: self.rolled_back_from(spec.config.cluster_name.as_str(), plugin),
            read_by: self.version_of(plugin),
            prepared,
            ..spec.clone()
        };
        Ok((migrated, normalized.location))
    }

    /// The spec for the installed version of its plugin. Where that cannot read it, it stays as it is.
    pub(crate) async fn for_installed_plugin(&self, spec: ClusterSpec) -> ClusterSpec {
        let Some(read_by) = spec
            .read_by
            .as_ref()
            .filter(|_| spec.digest.is_none() || spec.on_head.is_some())
        else {
            return spec;
        };
        let installed = self.plugins.load(&spec.plugin).ok().flatten();
        let Some(installed) = installed.filter(|installed| installed.digest != read_by.digest)
        else {
            return spec;
        };
        match Box::pin(self.migrate(&spec, &installed)).await {
            Ok((migrated, _)) => migrated,
            Err(error) => {
                let (name, plugin, new) = (
                    &spec.config.cluster_name,
                    &spec.plugin,
                    &installed.manifest.version,
                );
                let why = format!("{new} cannot read its stored config: {}", error.message);
                let (message, hint) = match self
                    .plugin(&spec)
                    .is_ok_and(|kept| kept.digest == read_by.digest)
                {
                    true => (
                        format!(
                            "cluster `{name}` stays with `{plugin}` {}, since {why}",
                            read_by.version
                        ),
                        format!(
                            "to move it to {new}, edit its file and run `raylift up` with that"
                        ),
                    ),
                    false => (
                        format!(
                            "cluster `{name}` needs `{plugin}` {}, since {why}",
                            read_by.version
                        ),
                        self.how_to_get_plugin(&spec),
                    ),
                };
                self.reporter.warn(message, Some(&hint));
                spec
            }
        }
    }
}
