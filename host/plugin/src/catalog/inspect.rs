//! What a plugin is, requests and accepts.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use raylift_core::api::{Error, Result};
use raylift_core::config::keys::{ConfigKey, config_keys};
use raylift_core::manifest::{Permission, defaults, is_name};
use raylift_core::ship::signature::Key;
use raylift_core::text::neutralise;
use raylift_sys::files;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Catalog;
use crate::component::{Component, PluginInfo};
use crate::sandbox::{Guest, Plugin};

/// All that there is to know of a plugin before it is trusted.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Inspection {
    #[serde(flatten)]
    pub info: PluginInfo,
    pub path: Option<PathBuf>,
    /// Where it was installed from.
    pub source: Option<String>,
    /// The other versions that are installed, for the cluster files that ask for them.
    pub also_kept: Vec<String>,
    /// The fingerprints of the keys that have signed it.
    pub signed_by: Vec<String>,
    /// The version of `raylift:provider` that it is built for, and what it exports of that.
    pub interface: String,
    pub exports: Vec<String>,
    #[serde(rename = "powers")]
    pub permissions: Vec<PermissionInfo>,
    pub defaults: Vec<String>,
    /// The keys of its `provider` and `node_config`. Only `plugin inspect` asks for them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub config_keys: Vec<ConfigKey>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "PowerInfo")]
pub struct PermissionInfo {
    #[serde(rename = "power")]
    pub permission: Permission,
    pub description: String,
    pub granted: bool,
}

#[derive(Debug, Serialize)]
pub struct PluginTimings {
    /// From its file to ready to call, which includes compiling where it is not cached.
    pub load_ms: f64,
    /// The median for a fresh instance and one call.
    pub call_ms: f64,
}

impl Catalog {
    pub(super) fn inspection(&self, found: &Component, granted: &[Permission]) -> Inspection {
        let mut permissions = Permission::requested(&found.manifest);
        for permission in granted
            .iter()
            .filter(|permission| permission.suits(&found.manifest))
        {
            if !permissions.contains(permission) {
                permissions.push(permission.clone());
            }
        }
        let info = |permission: Permission| PermissionInfo {
            description: permission.describe(&found.manifest),
            granted: granted.contains(&permission),
            permission,
        };
        Inspection {
            info: found.info(),
            path: found.path.clone(),
            source: self.plugins.source_of(found),
            also_kept: Vec::new(),
            signed_by: found.signers.iter().map(Key::fingerprint).collect(),
            interface: found.interface.clone(),
            exports: found.exports.clone(),
            permissions: permissions.into_iter().map(info).collect(),
            defaults: defaults(&found.manifest),
            config_keys: Vec::new(),
        }
    }

    /// By its name, or the path of its file.
    pub fn inspect_plugin(&self, typed: &str) -> Result<Inspection> {
        if !is_name(typed) && self.env.local().is_ok() {
            return Ok(self.inspection(&Component::read(&self.env.local()?.resolve(typed))?, &[]));
        }
        self.inspect_component(&self.named_plugin(typed)?)
    }

    /// [`inspect_plugin`](Self::inspect_plugin) with its config keys. It also takes what `plugin install` would download.
    pub async fn describe_plugin(&self, typed: &str) -> Result<Inspection> {
        let (catalog, name) = (self.clone(), typed.to_owned());
        let (inspection, found) = match self.env.local() {
            Ok(user)
                if !is_name(typed)
                    && !user.resolve(typed).exists()
                    && (typed.contains("://") || typed.contains('@')) =>
            {
                let (source, found) = self
                    .download(&self.wanted_plugin(typed)?, &user.working_dir, None)
                    .await?;
                (
                    Inspection {
                        source: Some(source.to_string()),
                        ..self.inspection(&found, &[])
                    },
                    found,
                )
            }
            _ => {
                files::in_background(move || {
                    Ok::<_, Error>((catalog.inspect_plugin(&name)?, catalog.component_of(&name)?))
                })
                .await?
            }
        };
        let logins: Vec<_> = found
            .manifest
            .requests
            .credentials
            .values()
            .filter_map(|request| request.config.clone())
            .collect();
        // Where the settings require a signature, nothing runs without one.
        let schemas = async { self.schemas_of(&self.runnable(found).await?).await };
        let schemas = schemas
            .await
            .map_err(|error| error.context("its config keys are not known"));
        let keys = self
            .reporter
            .tolerate(schemas)
            .map(|(provider, node_config)| config_keys(&provider, &node_config));
        let mut config_keys = keys.unwrap_or_default();
        // The plugin's schema describes the placeholder that it gets there.
        for key in config_keys
            .iter_mut()
            .filter(|key| logins.contains(&key.path))
        {
            key.takes = "login".into();
        }
        Ok(Inspection {
            config_keys,
            ..inspection
        })
    }

    fn component_of(&self, typed: &str) -> Result<Component> {
        match self.env.local() {
            Ok(user) if !is_name(typed) => Component::read(&user.resolve(typed)),
            _ => self.named_plugin(typed),
        }
    }

    pub(super) fn inspect_component(&self, found: &Component) -> Result<Inspection> {
        let others = self
            .plugins
            .versions(&found.manifest.name, None)?
            .into_iter()
            .filter(|other| other.bytes != found.bytes);
        let words = |other: Component| {
            let source = self
                .plugins
                .source_of(&other)
                .map(|source| format!(" from {source}"));
            neutralise(&format!(
                "{} ({}){}",
                other.manifest.version,
                &other.digest()[..19],
                source.unwrap_or_default()
            ))
        };
        let also_kept = others
            .map(words)
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
            .collect();
        Ok(Inspection {
            also_kept,
            ..self.inspection(
                found,
                &self.permissions().granted(&found.manifest, found.builtin)?,
            )
        })
    }

    /// Nothing of a plugin may have been loaded before.
    pub async fn time_plugin(&self, typed: &str) -> Result<PluginTimings> {
        let start = Instant::now();
        let plugin = self.runnable(self.component_of(typed)?).await?;
        let (load_ms, mut calls) = (start.elapsed().as_secs_f64() * 1e3, Vec::new());
        while calls.len() < 201 {
            let start = Instant::now();
            self.schemas_of(&plugin).await?;
            calls.push(start.elapsed());
        }
        calls.sort();
        Ok(PluginTimings {
            load_ms,
            call_ms: calls[100].as_secs_f64() * 1e3,
        })
    }

    /// The `provider` and `node_config` schemas, which a plugin gives without any capability.
    async fn schemas_of(&self, plugin: &Arc<Plugin>) -> Result<(Value, Value)> {
        let no_config = &Value::Null;
        let guest = Guest::new(
            &self.env,
            &self.reporter,
            plugin,
            None,
            no_config,
            no_config,
        );
        guest.schemas().await
    }
}
