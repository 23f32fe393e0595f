//! Installing, inspecting and removing plugins, and what each is granted.

mod fetch;
mod pinning;
mod publish;

pub use self::pinning::{Consent, PluginRequest};
pub use self::publish::Published;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::keys::{ConfigKey, config_keys};
use raylift_core::manifest::{Permission, defaults, is_name};
use raylift_core::ship::signature::Key;
use raylift_core::text::{closest, is_newer, neutralise, quoted};
use raylift_sys::network::Network;
use raylift_sys::settings::Settings;
use raylift_sys::{Environment, Reporter, files};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::component::{Component, PluginInfo};
use crate::installed::Plugins;
use crate::permissions::Permissions;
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

/// A file that is yet to be installed or tried.
pub struct Candidate {
    pub(super) component: Component,
    pub offer: InstallPlan,
    old: Option<Component>,
}

impl Candidate {
    pub fn bytes(&self) -> &[u8] {
        &self.component.bytes
    }
}

impl std::ops::Deref for Candidate {
    type Target = InstallPlan;

    fn deref(&self) -> &InstallPlan {
        &self.offer
    }
}

/// What installing a plugin would change.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Offer")]
pub struct InstallPlan {
    pub inspection: Inspection,
    /// The installed plugin of this name.
    pub replaces: Option<PluginInfo>,
    /// The permissions and the defaults that the installed one does not have.
    #[serde(rename = "new_powers")]
    pub new_permissions: Vec<Permission>,
    pub new_defaults: Vec<String>,
    /// What the installed one requests and has not been granted, which this one does not get either.
    pub revoked: Vec<Permission>,
    /// Why the file that has its name cannot be read, where there is one.
    pub unreadable: Option<String>,
    /// The organisation has settled its grants, and it has the organisation's key or comes from its registry.
    pub approved: bool,
    /// It is for one cluster file, and the installed version stays the one for others.
    pub beside: bool,
    /// It is the installed one, with other signatures.
    pub(crate) signed_anew: bool,
    /// The clusters on record that use the installed one.
    #[serde(default)]
    pub clusters: Vec<AffectedCluster>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct AffectedCluster {
    pub name: String,
    /// Why the new version cannot read its config. It then stays with the version that it has.
    pub problem: Option<String>,
}

impl InstallPlan {
    pub fn wants_more(&self) -> bool {
        !self.new_permissions.is_empty() || !self.new_defaults.is_empty()
    }

    pub fn is_upgrade(&self) -> bool {
        let version = &self.inspection.info.version;
        self.signed_anew
            || self
                .replaces
                .as_ref()
                .is_some_and(|old| is_newer(version, &old.version))
    }

    pub fn is_installed(&self) -> bool {
        self.replaces
            .as_ref()
            .is_some_and(|old| old.digest == self.inspection.info.digest)
    }
}

#[derive(Debug, Serialize)]
pub struct PluginTimings {
    /// From its file to ready to call, which includes compiling where it is not cached.
    pub load_ms: f64,
    /// The median for a fresh instance and one call.
    pub call_ms: f64,
}

#[derive(Clone)]
pub struct Catalog {
    pub env: Arc<Environment>,
    pub settings: Arc<Settings>,
    pub network: Network,
    pub reporter: Reporter,
    pub plugins: Arc<Plugins>,
}

impl Catalog {
    pub fn permissions(&self) -> Permissions<'_> {
        Permissions {
            env: &self.env,
            settings: &self.settings,
        }
    }

    /// The same as [`candidate`](Self::candidate), for a file that a tenant has sent.
    pub fn uploaded_candidate(&self, bytes: Vec<u8>) -> Result<Candidate> {
        if !self.env.policy().allow.plugins {
            return Err(Error::new(
                ErrorKind::Denied,
                "the operator does not allow this tenant plugins of its own",
            ));
        }
        let component = Component::from_bytes(bytes, &"the upload")?;
        self.permissions()
            .admit(&component.manifest)
            .and_then(|()| self.plugins.check_signature(&component))?;
        self.candidate_of(component)
    }

    fn inspection(&self, found: &Component, granted: &[Permission]) -> Inspection {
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

    pub(super) fn named_plugin(&self, name: &str) -> Result<Component> {
        if let Some(found) = self.plugins.find(name)? {
            return Ok(found);
        }
        let names = self.plugins.names()?;
        let hint = closest(name, names.iter().map(String::as_str)).map_or_else(
            || format!("the plugins are {}", quoted(&names)),
            |meant| format!("did you mean `{meant}`?"),
        );
        Err(Error::new(
            ErrorKind::NotFound,
            format!("there is no plugin `{}`", neutralise(name)),
        )
        .hint(hint))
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
        let schemas = async {
            let plugin = self.runnable(found).await?;
            Guest::new(
                &self.env,
                &self.reporter,
                &plugin,
                None,
                &Value::Null,
                &Value::Null,
            )
            .schemas()
            .await
        };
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

    async fn runnable(&self, found: Component) -> Result<Arc<Plugin>> {
        self.plugins.check_signature(&found)?;
        let plugins = self.plugins.clone();
        files::in_background(move || plugins.compile(&found).map(Arc::new)).await
    }

    /// For calls that have no capabilities, before it is installed.
    pub async fn compile_candidate(&self, candidate: &Candidate) -> Result<Arc<Plugin>> {
        self.runnable(candidate.component.clone()).await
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

    /// Reads a plugin's file, and refuses one whose names are another plugin's.
    pub fn candidate(&self, path: &Path) -> Result<Candidate> {
        self.candidate_of(Component::read(&self.env.local()?.working_dir.join(path))?)
    }

    pub(super) fn candidate_of(&self, component: Component) -> Result<Candidate> {
        let (manifest, mut old) = (&component.manifest, None);
        for other in self.plugins.all(&manifest.name)?.flatten() {
            match manifest.names().find(|name| other.answers_to(name)) {
                Some(_) if other.path.is_some() && other.manifest.name == manifest.name => {
                    old = old.or(Some(other))
                }
                Some(name) => {
                    let kind = if other.path.is_some() {
                        "installed"
                    } else {
                        "built-in"
                    };
                    let message = format!(
                        "the name `{name}` belongs to the {kind} plugin `{}`",
                        other.manifest.name
                    );
                    return Err(Error::new(ErrorKind::Conflict, message)
                        .hint("give this one another name in its `plugin.yaml`"));
                }
                None => {}
            }
        }
        let words = |manifest| {
            Permission::requested(manifest)
                .iter()
                .map(|permission| permission.describe(manifest))
                .collect::<Vec<_>>()
        };
        let (agreed, commands) = old
            .as_ref()
            .map(|old| (words(&old.manifest), defaults(&old.manifest)))
            .unwrap_or_default();
        let inspection = self.inspection(&component, &[]);
        let granted = old
            .as_ref()
            .map(|old| self.permissions().granted(&old.manifest, false))
            .transpose()?
            .unwrap_or_default();
        let own_file = self
            .plugins
            .directory
            .join(format!("{}.wasm", manifest.name));
        let offer = InstallPlan {
            revoked: old
                .iter()
                .flat_map(|old| Permission::requested(&old.manifest))
                .filter(|permission| !granted.contains(permission))
                .collect(),
            unreadable: (old.is_none() && own_file.exists()).then(|| {
                Component::read(&own_file).map_or_else(
                    |error| error.message.clone(),
                    |other| format!("it holds `{}`", other.manifest.name),
                )
            }),
            new_permissions: Permission::requested(manifest)
                .into_iter()
                .filter(|permission| !agreed.contains(&permission.describe(manifest)))
                .collect(),
            new_defaults: inspection
                .defaults
                .iter()
                .filter(|command| !commands.contains(command))
                .cloned()
                .collect(),
            replaces: old.as_ref().map(Component::info),
            approved: false,
            beside: false,
            clusters: Vec::new(),
            signed_anew: old.as_ref().is_some_and(|old| {
                old.signers != component.signers
                    && !component.signers.is_empty()
                    && old.has_code_of(&component)
            }),
            inspection,
        };
        Ok(Candidate {
            component,
            offer,
            old,
        })
    }

    /// Installs it, to which the user must have agreed. With `grant` it gets its new permissions, and
    /// without only those of the settings. What the user took from an earlier version stays taken.
    /// A tenant's older versions are removed as they pile up, except for those with a digest in `pinned`.
    pub fn install_plugin(
        &self,
        candidate: &Candidate,
        grant: bool,
        pinned: &[String],
    ) -> Result<Inspection> {
        let (component, manifest) = (&candidate.component, &candidate.component.manifest);
        self.plugins.check_signature(component)?;
        self.plugins.compile(component)?;
        let mut granted = if candidate.old.is_some() {
            self.permissions().own_grants(manifest, false)?
        } else {
            Vec::new()
        };
        granted.retain(|permission| !candidate.new_permissions.contains(permission));
        granted.extend(candidate.new_permissions.iter().filter(|_| grant).cloned());
        // Grants first, so that no file ever has those of a plugin that had its name before.
        self.permissions().record_grants(&manifest.name, &granted)?;
        if let Some(old) = candidate
            .old
            .as_ref()
            .filter(|old| self.plugins.check_installed(old).is_ok())
        {
            self.plugins.keep_version(old, None)?;
        }
        if self.env.tenant().is_some() {
            self.plugins.drop_old_versions(&manifest.name, pinned)?;
        }
        self.plugins
            .keep_version(component, candidate.inspection.source.as_deref())?;
        if !candidate.beside {
            let path = self
                .plugins
                .directory
                .join(format!("{}.wasm", manifest.name));
            files::write_private(&path, &component.bytes)?;
            if let Some(old) = candidate
                .old
                .as_ref()
                .and_then(|old| old.path.as_ref())
                .filter(|old| **old != path)
            {
                fs_err::remove_file(old)?;
            }
        }
        self.plugins
            .loaded()
            .retain(|plugin| plugin.manifest.name != manifest.name);
        if candidate.beside {
            self.inspect_component(component)
        } else {
            self.inspect_plugin(&manifest.name)
        }
    }

    /// For this process alone, the candidate stands for its name with all that it requests.
    pub fn try_plugin(&self, candidate: &Candidate) -> Result<()> {
        let mut plugin = self.plugins.compile(&candidate.component)?;
        plugin.details.on_trial = true;
        self.plugins.loaded().insert(0, Arc::new(plugin));
        Ok(())
    }

    /// The own name and the file of a plugin that can be removed. A file that cannot be read as a plugin goes by its file name.
    pub fn removable(&self, name: &str) -> Result<(String, PathBuf)> {
        let own_file = self.plugins.directory.join(format!("{name}.wasm"));
        let (name, path) = match self.named_plugin(name) {
            Ok(found) => (found.manifest.name, found.path),
            Err(_) if is_name(name) && own_file.exists() => (name.to_owned(), Some(own_file)),
            Err(error) => return Err(error),
        };
        let built_in = || {
            Error::new(
                ErrorKind::Usage,
                format!("`{name}` is built in, and cannot be removed"),
            )
        };
        Ok((name.clone(), path.ok_or_else(built_in)?))
    }

    /// Takes what [`Self::removable`] has returned.
    pub fn remove_plugin(&self, name: &str, path: &Path, in_use: &[String]) -> Result<()> {
        if self.env.tenant().is_none() {
            self.plugins.set_aside(name, in_use)?;
        }
        fs_err::remove_file(path)?;
        self.plugins
            .loaded()
            .retain(|plugin| plugin.manifest.name != name);
        files::optional(fs_err::remove_dir_all(self.plugins.directory.join(name)))?;
        files::optional(fs_err::remove_file(self.permissions().grants_path(name)))?;
        Ok(())
    }

    /// With no permissions, it gives all that the plugin requests and may have.
    pub fn grant(&self, name: &str, permissions: &[Permission]) -> Result<Inspection> {
        let found = self.named_plugin(name)?;
        let requested: Vec<_> = Permission::requested(&found.manifest)
            .into_iter()
            .filter(|permission| self.permissions().may_have(permission))
            .collect();
        let permissions = if permissions.is_empty() {
            &requested
        } else {
            permissions
        };
        let mut granted = self
            .permissions()
            .own_grants(&found.manifest, found.builtin)?;
        for permission in permissions {
            if !permission.suits(&found.manifest) {
                return Err(Error::new(
                    ErrorKind::Usage,
                    format!("`{name}` does not request `{permission}`"),
                )
                .hint(format!(
                    "`raylift plugin inspect {name}` shows what it requests"
                )));
            }
            if !self.permissions().may_have(permission) {
                return Err(Error::new(
                    ErrorKind::Denied,
                    format!("the operator does not allow this tenant `{permission}`"),
                ));
            }
            granted.extend((!granted.contains(permission)).then(|| permission.clone()));
        }
        self.permissions()
            .record_grants(&found.manifest.name, &granted)?;
        self.inspect_plugin(name)
    }

    /// With no permissions, it takes all. `clusters` lists those that use a plugin.
    pub fn revoke(
        &self,
        name: &str,
        permissions: &[Permission],
        clusters: impl Fn(&str) -> Result<Vec<String>>,
    ) -> Result<Inspection> {
        let found = self.named_plugin(name)?;
        let (manifest, builtin) = (&found.manifest, found.builtin);
        if let Some(permission) = permissions.iter().find(|permission| {
            !self
                .permissions()
                .granted(manifest, builtin)
                .is_ok_and(|granted| granted.contains(permission))
        }) {
            return Err(Error::new(
                ErrorKind::Usage,
                format!("`{name}` does not have `{permission}`"),
            )
            .hint(format!("`raylift plugin inspect {name}` shows what it has")));
        }
        let is_taken =
            |permission: &Permission| permissions.is_empty() || permissions.contains(permission);
        let mut granted = self.permissions().own_grants(manifest, builtin)?;
        granted.retain(|permission| !is_taken(permission));
        self.permissions().record_grants(&manifest.name, &granted)?;
        let clusters = clusters(&manifest.name)?;
        if !clusters.is_empty() {
            self.reporter.warn(
                format!(
                    "a controller of {} keeps its permissions until the next `up`",
                    quoted(clusters)
                ),
                None,
            );
        }
        let kept: Vec<_> = self
            .permissions()
            .set_in_settings(&manifest.name)
            .into_iter()
            .flatten()
            .filter(is_taken)
            .collect();
        if !kept.is_empty() {
            return Err(Error::new(
                ErrorKind::Conflict,
                format!("the settings still allow `{name}` {}", quoted(kept)),
            )
            .hint(format!(
                "edit `plugins.{}.allow` in settings.yaml",
                manifest.name
            )));
        }
        self.inspect_plugin(name)
    }

    /// Nothing of a plugin may have been loaded before.
    pub async fn time_plugin(&self, typed: &str) -> Result<PluginTimings> {
        let start = Instant::now();
        let found = self.component_of(typed)?;
        self.plugins.check_signature(&found)?;
        let plugin = Arc::new(self.plugins.compile(&found)?);
        let load_ms = start.elapsed().as_secs_f64() * 1e3;
        let (guest, mut calls) = (
            Guest::new(
                &self.env,
                &self.reporter,
                &plugin,
                None,
                &Value::Null,
                &Value::Null,
            ),
            Vec::new(),
        );
        while calls.len() < 201 {
            let start = Instant::now();
            guest.schemas().await?;
            calls.push(start.elapsed());
        }
        calls.sort();
        Ok(PluginTimings {
            load_ms,
            call_ms: calls[100].as_secs_f64() * 1e3,
        })
    }
}
