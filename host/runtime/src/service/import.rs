//! Cluster files for what a platform already has.

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::{map_texts, quoted};
use raylift_core::yaml;
use raylift_plugin::managed::Imported;
use serde_json::{Value, json};

use super::local::LocalService;
use crate::load::source::{ClusterSource, read_source};

impl LocalService {
    /// The one that is named, or else the only one that can import.
    fn importer(&self, named: Option<&str>) -> Result<String> {
        match (
            named,
            &self.opener.connector.plugins.exporting("importing")?[..],
        ) {
            (Some(name), _) => Ok(name.to_owned()),
            (None, [only]) => Ok(only.clone()),
            // Most of what people import are Kubernetes manifests.
            (None, all) if all.iter().any(|name| name == "kubernetes") => Ok("kubernetes".into()),
            (None, all) => Err(Error::new(
                ErrorKind::Usage,
                "say which provider it is for, with `--provider`",
            )
            .hint(format!("these can import: {}", quoted(all)))),
        }
    }

    /// From a file of the platform's objects. It asks the platform nothing.
    pub async fn import_manifest(
        &self,
        provider: Option<&str>,
        source: &ClusterSource,
    ) -> Result<Imported> {
        let objects =
            yaml::documents(&read_source(&self.opener.connector.catalog(), source).await?)
                .map_err(|problem| {
                    Error::new(
                        ErrorKind::InvalidConfig,
                        format!("in `{}`, {problem}", source.label()),
                    )
                })?;
        self.provider(&self.importer(provider)?, &json!({}))?
            .guest
            .import_objects(objects)
            .await
    }

    /// From the live cluster of this name, within a part of a `provider` section.
    pub async fn import_cluster(
        &self,
        provider: Option<&str>,
        name: &str,
        section: &Value,
    ) -> Result<Imported> {
        let mut imported = self
            .provider(&self.importer(provider)?, section)?
            .import(name, section)
            .await?;
        let mut secrets = self.opener.connector.secrets().reveal_all()?;
        secrets.sort_by_key(|(_, value)| std::cmp::Reverse(value.len()));
        // The file is for keeping and sharing, so it names the user's secrets in place of their values.
        let refer = |text: String, (name, value): &(String, String)| {
            text.replace(value, &format!("${{secret:{name}}}"))
        };
        map_texts(&mut imported.config, &|text| {
            secrets.iter().fold(text.to_owned(), refer)
        });
        Ok(imported)
    }
}
