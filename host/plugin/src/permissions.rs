//! What each plugin has been granted, by commands and by the settings.

use std::path::PathBuf;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::grants::Allow;
use raylift_core::manifest::{Manifest, Permission, Reach};
use raylift_sys::settings::Settings;
use raylift_sys::{Environment, files};
use serde_json::json;

use crate::details::PluginDetails;

pub struct Permissions<'a> {
    pub env: &'a Environment,
    pub settings: &'a Settings,
}

impl Permissions<'_> {
    pub(crate) fn grants_path(&self, name: &str) -> PathBuf {
        self.env
            .dirs
            .config
            .join("grants")
            .join(format!("{name}.json"))
    }

    /// What `plugin install` and `plugin grant` have recorded. None where they have not.
    fn recorded_grants(&self, name: &str) -> Result<Option<Vec<Permission>>> {
        let path = self.grants_path(name);
        let Some(bytes) = files::optional(fs_err::read(&path))? else {
            return Ok(None);
        };
        serde_json::from_slice(&bytes).map_err(|error| {
            Error::new(
                ErrorKind::InvalidConfig,
                format!("cannot read `{}`: {error}", path.display()),
            )
            .hint(format!("remove it, and run `raylift plugin grant {name}`"))
        })
    }

    pub(crate) fn record_grants(&self, name: &str, permissions: &[Permission]) -> Result<()> {
        Ok(files::write_private(
            &self.grants_path(name),
            format!("{:#}\n", json!(permissions)).as_bytes(),
        )?)
    }

    pub(crate) fn set_in_settings(&self, name: &str) -> Option<Vec<Permission>> {
        self.settings
            .plugins
            .get(name)?
            .allow
            .as_ref()
            .map(Allow::permissions)
    }

    /// What the commands have granted. A built-in starts with what it requests, unless the settings speak of it.
    pub(crate) fn own_grants(&self, manifest: &Manifest, builtin: bool) -> Result<Vec<Permission>> {
        let by_default = || {
            (builtin && self.set_in_settings(&manifest.name).is_none())
                .then(|| Permission::requested(manifest))
        };
        Ok(self
            .recorded_grants(&manifest.name)?
            .or_else(by_default)
            .unwrap_or_default())
    }

    pub fn granted(&self, manifest: &Manifest, builtin: bool) -> Result<Vec<Permission>> {
        let all = self
            .own_grants(manifest, builtin)?
            .into_iter()
            .chain(self.set_in_settings(&manifest.name).unwrap_or_default());
        Ok(all.filter(|permission| self.may_have(permission)).collect())
    }

    pub(crate) fn may_have(&self, permission: &Permission) -> bool {
        self.env
            .tenant()
            .is_none_or(|tenant| tenant.policy().allow.lets_grant(permission))
    }

    /// Fails for a plugin that cannot work without what no tenant may have.
    pub fn admit(&self, manifest: &Manifest) -> Result<()> {
        let is_local = !manifest.requests.process.is_empty()
            || [true, false]
                .iter()
                .any(|head| manifest.reach_of(*head) == Reach::Local);
        match is_local && self.env.tenant().is_some() {
            true => Err(Error::new(
                ErrorKind::Denied,
                format!(
                    "`{}` runs programs on the server, which no tenant may do",
                    manifest.name
                ),
            )
            .hint("to use it on your own machine, add `--no-server`")),
            false => Ok(()),
        }
    }

    pub fn allowed(&self, plugin: &PluginDetails) -> Result<Allow> {
        let on_trial = plugin
            .on_trial
            .then(|| Permission::requested(&plugin.manifest));
        Ok(self
            .granted(&plugin.manifest, plugin.builtin)?
            .into_iter()
            .chain(on_trial.into_iter().flatten())
            .collect())
    }
}
