//! Which clusters there are: by this machine's records, or by what a provider finds.

use std::sync::Arc;

use futures_util::future::join_all;
use raylift_core::api::{Error, ErrorKind, Listing, Result};
use raylift_core::config::Options;
use raylift_core::names::ClusterName;
use raylift_core::plan::ClusterState;
use raylift_core::text::{neutralise, quoted};
use raylift_plugin::capabilities::Capabilities;
use raylift_plugin::machine::Discovered;
use raylift_plugin::provider::PluginProvider;
use raylift_plugin::{Guest, Plugin};
use serde_json::{Value, json};

use super::local::LocalService;
use crate::spec::ClusterSpec;

impl LocalService {
    async fn listings(&self, specs: Vec<ClusterSpec>) -> Vec<Listing> {
        let listing = |spec: ClusterSpec| async move {
            let (name, provider) = (spec.config.cluster_name.to_string(), spec.plugin.clone());
            let (state, nodes, reason) = match &spec.test {
                Some(test) => {
                    let reason = format!(
                        "`plugin test` has made it, and this removes it: {}",
                        test.remedy
                    );
                    (
                        ClusterState::Unknown,
                        Some(test.ids.len() + test.unanswered.len()),
                        Some(reason),
                    )
                }
                None => match async { self.opener.open_recorded(spec).await?.status().await }.await
                {
                    Ok(status) => (status.state, Some(status.nodes.len()), status.reason),
                    Err(error) => (ClusterState::Unknown, None, Some(error.message.clone())),
                },
            };
            Listing {
                owner: self
                    .opener
                    .hosting
                    .as_ref()
                    .and_then(|hosting| hosting.quota.owner(&name)),
                name,
                provider,
                state,
                nodes,
                reason,
                creator: None,
                location: None,
            }
        };
        join_all(specs.into_iter().map(listing)).await
    }

    /// Those of these names, as their providers see them now.
    pub async fn list_named(&self, names: &[String]) -> Result<Vec<Listing>> {
        let records = names
            .iter()
            .map(|name| self.opener.connector.store.record(name))
            .collect::<Result<Vec<_>>>()?;
        Ok(self
            .listings(
                records
                    .into_iter()
                    .flatten()
                    .map(|record| record.spec)
                    .collect(),
            )
            .await)
    }

    /// Every cluster that this machine knows, as its provider sees it now, except for those that have removed themselves.
    /// Their records stay, since the provider may only have been asked with another account.
    pub(super) async fn list_local(&self) -> Result<Vec<Listing>> {
        let specs = self.opener.connector.store.clusters()?;
        let remove_themselves: Vec<_> = specs.iter().map(ClusterSpec::removes_itself).collect();
        let listed = self
            .listings(specs)
            .await
            .into_iter()
            .zip(remove_themselves);
        let kept = listed.filter(|(listing, removes_itself)| {
            !(*removes_itself && listing.state == ClusterState::Absent)
        });
        Ok(kept.map(|(listing, _)| listing).collect())
    }

    pub(crate) fn named(&self, name: &str) -> Result<Arc<Plugin>> {
        let Some(plugin) = self.opener.connector.plugins.load(name)? else {
            let error = Error::new(
                ErrorKind::NotFound,
                format!("there is no provider `{}`", neutralise(name)),
            );
            return Err(error.hint(format!(
                "the providers are {}",
                quoted(self.opener.connector.plugins.names()?)
            )));
        };
        Ok(plugin)
    }

    /// A provider with the permissions that a part of a `provider` section gives it, for no one cluster.
    pub(crate) fn provider(&self, name: &str, section: &Value) -> Result<PluginProvider> {
        let (plugin, config) = (self.named(name)?, json!({"provider": section}));
        let mut paths = plugin
            .manifest
            .requests
            .credentials
            .values()
            .filter_map(|request| request.config.as_ref());
        if let Some(path) = paths.find(|path| {
            config
                .pointer(&format!("/{}", path.replace('.', "/")))
                .is_some()
        }) {
            let error = Error::new(
                ErrorKind::Usage,
                format!("`{path}` is a credential, which only a cluster file can give"),
            );
            return Err(error.hint("leave it out, and your own login is used"));
        }
        let nameless = ClusterName::parse("(any)").expect("the name is valid");
        let (given, pins) = Default::default();
        // With no cluster file, the rest comes from the user's ssh config.
        let login = raylift_remote::ssh::SshLogin {
            timeout: std::time::Duration::from_secs(10),
            ..Default::default()
        };
        let capabilities = Capabilities::new(
            self.opener.connector.plugin_host(),
            &plugin,
            (&nameless, ""),
            &config,
            login,
            given,
            pins,
        )?;
        let guest = Guest::new(
            &self.opener.connector.env,
            &self.opener.connector.reporter,
            &plugin,
            Some(&capabilities),
            &config,
            &Value::Null,
        );
        Ok(PluginProvider::new(
            guest,
            Options::default().boot_timeout(),
        ))
    }

    /// The clusters that a provider finds within a part of a `provider` section. Where it cannot look
    /// for any, those that this machine knows.
    pub async fn discover(&self, name: &str, section: &Value) -> Result<Vec<Listing>> {
        let provider = self.provider(name, section)?;
        let name = &provider.guest.plugin.manifest.name;
        let Some(found) = provider.discover(section).await? else {
            let recorded: Vec<_> = self
                .opener
                .connector
                .store
                .clusters()?
                .into_iter()
                .filter(|spec| spec.plugin == *name)
                .collect();
            if recorded.is_empty() {
                let message = format!(
                    "`{name}` cannot look for clusters, and this machine has none of them on record"
                );
                let hint = "`raylift status FILE` finds the cluster that a file describes";
                return Err(Error::new(ErrorKind::Other, message).hint(hint));
            }
            self.opener.connector.reporter.note(format!(
                "`{name}` cannot look for clusters, so these are only the ones on record"
            ));
            return Ok(self.listings(recorded).await);
        };
        let listing = |Discovered {
                           name: cluster,
                           provider,
                           state,
                           creator,
                           machines,
                           reason,
                       }| Listing {
            name: cluster,
            provider: name.clone(),
            state,
            nodes: machines,
            reason,
            creator,
            location: Some(provider),
            owner: None,
        };
        Ok(found.into_iter().map(listing).collect())
    }
}
