//! The service that does the work in this process.

use std::sync::Arc;

use async_trait::async_trait;
use raylift_core::api::{ClusterFile, Error, Listing, Result, UpRequest, Validation};
use raylift_core::config::Options;
use raylift_core::manifest::Permission;
use raylift_core::text::Secret;
use raylift_plugin::PluginInfo;
use raylift_plugin::catalog::{Candidate, Catalog, Inspection, InstallPlan};
use raylift_remote::ssh::SshLogin;
use raylift_sys::{Environment, Reporter, files};
use serde_json::Value;

use super::cluster::LocalCluster;
use super::{ClusterService, Service};
use crate::load::source::{ClusterSource, parse_source};
use crate::load::{OpenOptions, validate};
use crate::location::Connector;
use crate::machines::node::{NodeHandle, bare_host};
use crate::machines::uploads::check_uploads_are_current;
use crate::open::Opener;

#[derive(Clone)]
pub struct LocalService {
    pub(crate) opener: Opener,
}

impl LocalService {
    pub fn for_user(
        env: Environment,
        builtins: &'static [&'static [u8]],
        reporter: Reporter,
    ) -> Result<Self> {
        Ok(Self {
            opener: Opener {
                connector: Connector::for_user(env, builtins, reporter)?,
                hosting: None,
            },
        })
    }

    pub fn env(&self) -> &Arc<Environment> {
        &self.opener.connector.env
    }

    pub fn catalog(&self) -> Catalog {
        self.opener.connector.catalog()
    }

    /// Reads a `CLUSTER` argument: a URL, a file or the name of a known cluster.
    pub fn source(&self, typed: &str) -> Result<ClusterSource> {
        parse_source(self.env().local()?, &self.opener.connector.store, typed)
    }

    pub async fn open_local(
        &self,
        source: &ClusterSource,
        options: &OpenOptions,
    ) -> Result<LocalCluster> {
        Ok(LocalCluster {
            backend: Box::pin(self.opener.open(source, options)).await?,
            opener: self.opener.clone(),
        })
    }

    /// Whether the recorded cluster of this name is the one that a file describes.
    pub async fn is_recorded(&self, name: &str, file: ClusterFile) -> Result<bool> {
        self.opener.is_recorded(name, file).await
    }

    /// Fails where the file would replace a mount that a colleague has uploaded.
    pub fn check_uploads_are_current(&self, name: &str, file: &ClusterFile) -> Result<()> {
        check_uploads_are_current(&self.opener.connector.store, name, file)
    }

    /// With `locked`, the plugin must be built in, or pinned in `raylift.lock`.
    pub async fn validate_file(&self, source: &ClusterSource, locked: bool) -> Result<Validation> {
        validate(&self.catalog(), source, locked).await
    }

    /// A host that no cluster file describes.
    pub fn bare_host(
        &self,
        address: &str,
        user: Option<String>,
        key: Option<&str>,
        container: Option<String>,
    ) -> Result<NodeHandle> {
        let (local, timeout) = (self.env().local()?, Options::default().connect_timeout());
        let login = SshLogin {
            user,
            key: key.map(|key| local.resolve(key)),
            timeout,
            ..SshLogin::default()
        };
        bare_host(&self.opener.connector, "onprem", address, login, container)
    }
}

#[async_trait]
impl Service for LocalService {
    async fn open(
        &self,
        source: &ClusterSource,
        options: &OpenOptions,
    ) -> Result<Box<dyn ClusterService>> {
        Ok(Box::new(self.open_local(source, options).await?))
    }

    async fn open_if_running(
        &self,
        source: &ClusterSource,
        options: &OpenOptions,
        request: &UpRequest,
    ) -> Result<Option<Box<dyn ClusterService>>> {
        // A pipe can be read only once.
        if matches!(source, ClusterSource::File(_)) && source.file(self.env()).is_none() {
            return Ok(None);
        }
        // A file that does not open for use may still open for a launch, which can fetch its plugin.
        let Ok(cluster) = self.open_local(source, options).await else {
            return Ok(None);
        };
        Ok(cluster
            .refresh_if_running(request)
            .await?
            .then(|| Box::new(cluster) as _))
    }

    async fn list(&self) -> Result<Vec<Listing>> {
        self.list_local().await
    }

    async fn validate(&self, source: &ClusterSource) -> Result<Validation> {
        self.validate_file(source, false).await
    }

    async fn full_file(&self, source: &ClusterSource, options: &OpenOptions) -> Result<Value> {
        self.full_file_local(source, options).await
    }

    async fn secret_names(&self) -> Result<Vec<String>> {
        self.opener.connector.secrets().names()
    }

    async fn set_secret(&self, name: &str, value: &Secret) -> Result<()> {
        self.opener.connector.secrets().set(name, value)
    }

    async fn remove_secret(&self, name: &str) -> Result<()> {
        self.opener.connector.secrets().remove(name)
    }

    async fn list_plugins(&self) -> Result<Vec<PluginInfo>> {
        let Connector {
            plugins, reporter, ..
        } = &self.opener.connector;
        let warn = |error: Error| reporter.warn(&error.message, None);
        Ok(plugins
            .list()?
            .into_iter()
            .filter_map(|plugin| plugin.map_err(warn).ok())
            .collect())
    }

    async fn inspect_plugin(&self, name: &str) -> Result<Inspection> {
        self.catalog().describe_plugin(name).await
    }

    async fn plan_install(&self, candidate: &Candidate) -> Result<InstallPlan> {
        self.check_against_clusters(candidate).await
    }

    async fn install_plugin(&self, candidate: &Candidate, grant: bool) -> Result<Inspection> {
        self.install_now(candidate, grant)
    }

    async fn remove_plugin(&self, name: &str, force: bool) -> Result<String> {
        let (name, path) = self.catalog().removable(name)?;
        if !force {
            self.require_unused(&name).await?;
        }
        let in_use = self
            .opener
            .connector
            .store
            .plugins_in_use()
            .unwrap_or_default();
        self.catalog()
            .remove_plugin(&name, &path, &in_use)
            .map(|()| name)
    }

    async fn grant(&self, plugin: &str, permissions: &[Permission]) -> Result<Inspection> {
        let (catalog, plugin, permissions) =
            (self.catalog(), plugin.to_owned(), permissions.to_vec());
        files::in_background(move || catalog.grant(&plugin, &permissions)).await
    }

    async fn revoke(&self, plugin: &str, permissions: &[Permission]) -> Result<Inspection> {
        let (service, plugin, permissions) =
            (self.clone(), plugin.to_owned(), permissions.to_vec());
        files::in_background(move || {
            service
                .catalog()
                .revoke(&plugin, &permissions, |name| service.clusters_of(name))
        })
        .await
    }
}
