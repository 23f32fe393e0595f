//! `settings.yaml`: what the operator allows each plugin, and the sandbox's limits.

use std::collections::BTreeMap;

use raylift_core::grants::Allow;
use raylift_core::yaml;
use serde::{Deserialize, Serialize};

use crate::{Dirs, Error, ErrorKind, Result, files};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Settings {
    pub(crate) plugins: BTreeMap<String, PluginSettings>,
    pub(crate) limits: Limits,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct PluginSettings {
    pub(crate) allow: Option<Allow>,
    /// Where each credential comes from, unless the cluster file gives it.
    pub(crate) credentials: BTreeMap<String, Source>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Source {
    Env(String),
    Secret(String),
    /// A program and its arguments. It prints the token.
    Command(Vec<String>),
}

/// For one call of a plugin.
#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Limits {
    /// Spent in the plugin's own code.
    pub(crate) compute_ms: u32,
    /// With the time that it waits for the host.
    pub(crate) call_ms: u32,
    pub(crate) memory_mib: u16,
    pub(crate) log_kib: u16,
    /// For what it returns, passes to the host, or receives from one batch of requests.
    pub(crate) reply_mib: u16,
}

impl Default for Limits {
    fn default() -> Self {
        Self { compute_ms: 10_000, call_ms: 300_000, memory_mib: 256, log_kib: 256, reply_mib: 32 }
    }
}

impl Limits {
    pub(crate) fn reply_bytes(&self) -> usize {
        usize::from(self.reply_mib) << 20
    }
}

impl Settings {
    pub(crate) fn load(dirs: &Dirs) -> Result<Self> {
        let path = dirs.config.join("settings.yaml");
        let Some(bytes) = files::optional(fs_err::read(&path))? else { return Ok(Self::default()) };
        yaml::from_bytes(&bytes)
            .map_err(|problem| Error::new(ErrorKind::InvalidConfig, format!("in `{}`, {problem}", path.display())))
    }
}
