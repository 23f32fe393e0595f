//! Cluster files for other tools: one with nothing left to the defaults, and the schema of all.

use raylift_core::api::{ErrorKind, Result};
use raylift_core::config::references::expand_secrets_in;
use raylift_core::config::{Sections, editor_schema};
use raylift_plugin::Guest;
use serde_json::{Value, json};

use super::local::LocalService;
use crate::backend::Backend;
use crate::load::source::ClusterSource;
use crate::load::{CheckedFile, OpenOptions, Purpose, check_file};
use crate::location::list_secret_paths;

impl LocalService {
    /// A cluster file that means the same as `source`. A file is read offline, unless the purpose is a
    /// launch: then the provider makes what it must, and the file names the SSH key.
    pub(super) async fn full_file_local(
        &self,
        source: &ClusterSource,
        open: &OpenOptions,
    ) -> Result<Value> {
        if open.purpose == Purpose::Use && !matches!(source, ClusterSource::Name(_)) {
            let quiet = OpenOptions {
                overrides: open.overrides.clone(),
                ..OpenOptions::default()
            };
            let CheckedFile {
                config,
                plugin,
                needs_name,
                ..
            } = check_file(&self.opener.connector.catalog(), source, &quiet).await?;
            let mut file = config.as_file(plugin.is_managed);
            file.as_object_mut()
                .into_iter()
                .for_each(|keys| keys.retain(|key, _| !needs_name || key != "cluster_name"));
            return Ok(file);
        }
        let backend = self.opener.open(source, open).await?;
        let mut file = backend
            .spec()
            .config
            .as_file(matches!(backend, Backend::Managed(_)));
        if let Some(key) = backend
            .ssh_key()
            .filter(|_| backend.spec().config.auth.ssh_private_key.is_none())
        {
            file["auth"]["ssh_private_key"] = key.to_string_lossy().into();
        }
        Ok(file)
    }

    /// A JSON Schema for cluster files, with the sections of every installed provider.
    pub async fn schema(&self) -> Result<Value> {
        let mut providers = Vec::new();
        for found in self.opener.connector.plugins.list()? {
            let sections = async {
                let plugin = self.named(&found?.name)?;
                let (provider, node_config) = Guest::new(
                    &self.opener.connector.env,
                    &self.opener.connector.reporter,
                    &plugin,
                    None,
                    &json!({}),
                    &Value::Null,
                )
                .schemas()
                .await?;
                Ok(Sections {
                    manifest: plugin.manifest.clone(),
                    provider,
                    node_config,
                })
            };
            providers.extend(self.opener.connector.reporter.tolerate(sections.await));
        }
        Ok(editor_schema(providers))
    }
}

impl LocalService {
    /// What a managed provider would send for a new cluster. Secrets stay references. It asks the
    /// platform only where the plugin says that it must.
    pub async fn render(&self, source: &ClusterSource, open: &OpenOptions) -> Result<Vec<Value>> {
        let CheckedFile { config, plugin, .. } =
            check_file(&self.opener.connector.catalog(), source, open).await?;
        let mut json = config.json().clone();
        list_secret_paths(&mut json);
        // This only undoes the escapes, as `up` does.
        expand_secrets_in(&mut json, &|name| Some(format!("${{secret:{name}}}")))
            .expect("each has a value");
        match Guest::new(
            &self.opener.connector.env,
            &self.opener.connector.reporter,
            &plugin,
            None,
            &json,
            &Value::Null,
        )
        .render()
        .await
        {
            Err(error) if error.kind == ErrorKind::NotFound => {
                let cluster = self.opener.open(source, open).await?;
                let data = cluster.spec().prepared.clone().unwrap_or_default().data;
                Guest::new(
                    &self.opener.connector.env,
                    &self.opener.connector.reporter,
                    &plugin,
                    None,
                    &json,
                    &data,
                )
                .render()
                .await
            }
            rendered => rendered,
        }
    }
}
