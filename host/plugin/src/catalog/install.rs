//! Installing and removing plugins, and what that would change.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::manifest::{Permission, defaults, is_name};
use raylift_core::text::is_newer;
use raylift_sys::files;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Catalog, Inspection};
use crate::component::{Component, PluginInfo};
use crate::sandbox::Plugin;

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

impl Catalog {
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

    /// For calls that have no capabilities, before it is installed.
    pub async fn compile_candidate(&self, candidate: &Candidate) -> Result<Arc<Plugin>> {
        self.runnable(candidate.component.clone()).await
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
}
