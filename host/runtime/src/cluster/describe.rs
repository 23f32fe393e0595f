//! Cluster files for other tools: one with nothing left to the defaults, and the schema of all.

use raylift_core::config::{Sections, editor_schema};
use serde_json::{Value, json};

use super::load::CheckedFile;
use super::{ClusterSource, OpenOptions, Purpose};
use crate::plugin::v1::Guest;
use crate::{Launcher, Result};

impl Launcher {
    /// A cluster file that means the same as `source`. A file is read offline, unless the purpose is a
    /// launch: then the provider makes what it must, and the file names the SSH key.
    pub async fn full_file(&self, source: &ClusterSource, open: &OpenOptions) -> Result<Value> {
        if open.purpose == Purpose::Use && !matches!(source, ClusterSource::Name(_)) {
            let quiet = OpenOptions { overrides: open.overrides.clone(), ..OpenOptions::default() };
            let CheckedFile { config, plugin, needs_name, .. } = self.checked(source, &quiet).await?;
            let mut file = config.as_file(plugin.is_managed());
            file.as_object_mut()
                .into_iter()
                .for_each(|keys| keys.retain(|key, _| !needs_name || key != "cluster_name"));
            return Ok(file);
        }
        let site = self.open(source, open).await?.site;
        let mut file = site.spec.config.as_file(site.is_managed());
        if let Some(key) = site.powers.login.key.as_ref().filter(|_| site.config.auth.ssh_private_key.is_none()) {
            file["auth"]["ssh_private_key"] = key.to_string_lossy().into();
        }
        Ok(file)
    }

    /// A JSON Schema for cluster files, with the sections of every installed provider.
    pub async fn schema(&self) -> Result<Value> {
        let mut providers = Vec::new();
        for found in self.plugins.list()? {
            let sections = async {
                let plugin = self.named(&found?.name)?;
                let (provider, node_config) =
                    Guest::new(self, &plugin, None, &json!({}), &Value::Null).schemas().await?;
                Ok(Sections { manifest: plugin.manifest.clone(), provider, node_config })
            };
            providers.extend(self.tolerate(sections.await));
        }
        Ok(editor_schema(providers))
    }
}
