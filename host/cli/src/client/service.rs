//! The service that asks a server.

use async_trait::async_trait;
use raylift_core::api::server::{Named, PermissionsRequest, SecretValue};
use raylift_core::api::{Listing, Result, UpRequest, Validation};
use raylift_core::manifest::Permission;
use raylift_core::text::Secret;
use raylift_plugin::PluginInfo;
use raylift_plugin::catalog::{Candidate, Inspection, InstallPlan};
use raylift_runtime::{ClusterService, ClusterSource, OpenOptions, Service, read_for_server};
use reqwest::Method;
use serde_json::Value;

use super::cluster::Remote;
use super::{Client, escape};

impl Client {
    async fn send_plugin(&self, candidate: &Candidate, query: &str) -> Result<InstallPlan> {
        let request = self
            .request(Method::POST, &format!("~/plugins?{query}"))
            .await?;
        self.json(request.body(candidate.bytes().to_vec())).await
    }

    async fn change_permissions(
        &self,
        plugin: &str,
        verb: &str,
        permissions: &[Permission],
    ) -> Result<Inspection> {
        let path = format!("~/plugins/{}/{verb}", escape(plugin));
        self.call(
            Method::POST,
            &path,
            &PermissionsRequest {
                permissions: permissions.to_vec(),
            },
        )
        .await
    }
}

#[async_trait]
impl Service for Client {
    async fn open(
        &self,
        source: &ClusterSource,
        options: &OpenOptions,
    ) -> Result<Box<dyn ClusterService>> {
        Ok(Box::new(Remote::open(self, source, options.clone()).await?))
    }

    /// The server finds that out when it is asked to start the cluster.
    async fn open_if_running(
        &self,
        _: &ClusterSource,
        _: &OpenOptions,
        _: &UpRequest,
    ) -> Result<Option<Box<dyn ClusterService>>> {
        Ok(None)
    }

    async fn list(&self) -> Result<Vec<Listing>> {
        self.all("~/clusters", usize::MAX).await
    }

    async fn validate(&self, source: &ClusterSource) -> Result<Validation> {
        match read_for_server(&self.catalog, source, &Default::default()).await {
            Ok(file) => self.call(Method::POST, "~/validate", &file.sent).await,
            Err(error) => error
                .file
                .clone()
                .map(|file| Validation {
                    file,
                    config: None,
                    diagnostics: error.diagnostics.clone(),
                })
                .ok_or(error),
        }
    }

    async fn full_file(&self, source: &ClusterSource, options: &OpenOptions) -> Result<Value> {
        if let ClusterSource::Name(_) = source {
            return Remote::open(self, source, options.clone())
                .await?
                .get("/config")
                .await;
        }
        let found = self.validate(source).await?;
        let mut file = found
            .error()
            .map_or(Ok(found.config), Err)?
            .map(|config| config.as_file(false))
            .unwrap_or_default();
        if let Some(name) = &options.overrides.cluster_name {
            file["cluster_name"] = name.as_str().into();
        }
        Ok(file)
    }

    async fn secret_names(&self) -> Result<Vec<String>> {
        self.all("~/secrets", usize::MAX).await
    }

    async fn set_secret(&self, name: &str, value: &Secret) -> Result<()> {
        let body = SecretValue {
            value: value.expose().into(),
        };
        self.call::<Named>(Method::PUT, &format!("~/secrets/{}", escape(name)), &body)
            .await
            .map(drop)
    }

    async fn remove_secret(&self, name: &str) -> Result<()> {
        self.delete::<Named>(&format!("~/secrets/{}", escape(name)))
            .await
            .map(drop)
    }

    async fn list_plugins(&self) -> Result<Vec<PluginInfo>> {
        self.all("~/plugins", usize::MAX).await
    }

    async fn inspect_plugin(&self, name: &str) -> Result<Inspection> {
        self.get(&format!("~/plugins/{}", escape(name))).await
    }

    async fn plan_install(&self, candidate: &Candidate) -> Result<InstallPlan> {
        self.send_plugin(candidate, "dry_run=true").await
    }

    /// A server grants all that its operator allows the tenant.
    async fn install_plugin(&self, candidate: &Candidate, _grant: bool) -> Result<Inspection> {
        Ok(self
            .send_plugin(candidate, "replace=true")
            .await?
            .inspection)
    }

    async fn remove_plugin(&self, name: &str, force: bool) -> Result<String> {
        Ok(self
            .delete::<Named>(&format!("~/plugins/{}?force={force}", escape(name)))
            .await?
            .name)
    }

    async fn grant(&self, plugin: &str, permissions: &[Permission]) -> Result<Inspection> {
        self.change_permissions(plugin, "grant", permissions).await
    }

    async fn revoke(&self, plugin: &str, permissions: &[Permission]) -> Result<Inspection> {
        self.change_permissions(plugin, "revoke", permissions).await
    }
}
