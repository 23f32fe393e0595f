//! `settings.yaml`, of the organisation and of the user: where plugins come from, and what they may do.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::grants::Allow;
use raylift_core::ship::signature::Key;
use raylift_core::ship::{self, Repository};
use raylift_core::yaml;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use crate::environment::Dirs;
use crate::files;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub plugins: BTreeMap<String, PluginSettings>,
    limits: Option<PluginLimits>,
    /// Where a plugin is looked for by its name.
    #[serde(deserialize_with = "registry")]
    pub registry: Option<Repository>,
    /// With any, each plugin that is not built in must be signed by one.
    pub signing_keys: Vec<Key>,
    /// Authorities to trust beside the system's.
    ca_bundle: Option<PathBuf>,
    #[serde(skip)]
    pub(crate) ca_bundles: Vec<PathBuf>,
    #[serde(deserialize_with = "proxy")]
    pub proxy: Option<url::Url>,
    pub(crate) no_proxy: Vec<String>,
    #[serde(skip)]
    pub approval: OrganisationApproval,
}

/// What the organisation's file alone says.
#[derive(Default)]
pub struct OrganisationApproval {
    /// The plugins whose grants it has settled.
    names: Vec<String>,
    registry: Option<Repository>,
    keys: Vec<Key>,
}

impl OrganisationApproval {
    pub fn covers(&self, name: &str, source: &ship::PluginSource, signers: &[Key]) -> bool {
        let home = self.registry.as_ref().map(|registry| registry.join(name));
        let is_from_home =
            matches!(source, ship::PluginSource::Oci(place, _) if Some(place) == home.as_ref());
        self.names.iter().any(|known| known == name)
            && (is_from_home || self.keys.iter().any(|key| signers.contains(key)))
    }
}

fn registry<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Repository>, D::Error> {
    match Repository::parse(&String::deserialize(from)?).map_err(D::Error::custom)? {
        (repository, None) => Ok(Some(repository)),
        _ => Err(D::Error::custom("a registry has no tag")),
    }
}

fn proxy<'de, D: Deserializer<'de>>(from: D) -> Result<Option<url::Url>, D::Error> {
    let url = url::Url::parse(&String::deserialize(from)?)
        .ok()
        .filter(|url| ["http", "https"].contains(&url.scheme()));
    url.map(Some)
        .ok_or_else(|| D::Error::custom("a proxy is `http://HOST:PORT`"))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PluginSettings {
    pub allow: Option<Allow>,
    /// Where each credential comes from, unless the cluster file gives it.
    pub credentials: BTreeMap<String, CredentialSource>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CredentialSource {
    Env(String),
    Secret(String),
    /// A program and its arguments. It prints the token.
    Command(Vec<String>),
}

/// For one call of a plugin.
#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct PluginLimits {
    /// Spent in the plugin's own code.
    pub compute_ms: u32,
    /// With the time that it waits for the host.
    pub call_ms: u32,
    pub memory_mib: u16,
    pub log_kib: u16,
    /// For what it returns, passes to the host, or receives from one batch of requests.
    pub reply_mib: u16,
}

impl Default for PluginLimits {
    fn default() -> Self {
        Self {
            compute_ms: 10_000,
            call_ms: 300_000,
            memory_mib: 256,
            log_kib: 256,
            reply_mib: 32,
        }
    }
}

impl PluginLimits {
    pub fn reply_bytes(&self) -> usize {
        usize::from(self.reply_mib) << 20
    }
}

impl Settings {
    fn read(path: &Path) -> Result<Self> {
        let Some(bytes) = files::optional(fs_err::read(path))? else {
            return Ok(Self::default());
        };
        let mut settings: Self = yaml::from_bytes(&bytes).map_err(|problem| {
            Error::new(
                ErrorKind::InvalidConfig,
                format!("in `{}`, {problem}", path.display()),
            )
        })?;
        settings.ca_bundles.extend(
            settings
                .ca_bundle
                .take()
                .map(|bundle| path.with_file_name("").join(bundle)),
        );
        Ok(settings)
    }

    /// The user's beat the organisation's and add to its grants, but cannot change its keys.
    pub fn load(dirs: &Dirs) -> Result<Self> {
        let (mut all, own) = (
            Self::read(&dirs.system_settings)?,
            Self::read(&dirs.config.join("settings.yaml"))?,
        );
        let names = all
            .plugins
            .iter()
            .filter(|(_, found)| found.allow.is_some())
            .map(|(name, _)| name.clone())
            .collect();
        all.approval = OrganisationApproval {
            names,
            registry: all.registry.clone(),
            keys: all.signing_keys.clone(),
        };
        for (name, own) in own.plugins {
            let both = all.plugins.entry(name).or_default();
            both.credentials.extend(own.credentials);
            if let Some(allow) = own.allow {
                both.allow = Some(
                    both.allow
                        .iter()
                        .chain([&allow])
                        .flat_map(Allow::permissions)
                        .collect(),
                );
            }
        }
        all.ca_bundles.extend(own.ca_bundles);
        all.no_proxy.extend(own.no_proxy);
        Ok(Self {
            limits: own.limits.or(all.limits),
            registry: own.registry.or(all.registry),
            proxy: own.proxy.or(all.proxy),
            signing_keys: if all.signing_keys.is_empty() {
                own.signing_keys
            } else {
                all.signing_keys
            },
            ..all
        })
    }

    /// Of the operator's settings, those that also hold for tenants.
    pub fn for_tenants(&self) -> Self {
        Self {
            limits: self.limits,
            signing_keys: self.signing_keys.clone(),
            ca_bundles: self.ca_bundles.clone(),
            ..Self::default()
        }
    }

    pub fn limits(&self) -> PluginLimits {
        self.limits.unwrap_or_default()
    }
}
