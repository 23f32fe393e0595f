//! `raylift.lock`: the exact plugins of the cluster files in one directory.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Wanted, is_digest};
use crate::yaml;

pub const LOCK_FILE: &str = "raylift.lock";
const FORMAT: u64 = 1;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pin {
    pub name: String,
    /// None for the registry of the settings, which may be another mirror for each user.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// The versions that the file asks for, as it spells them.
    pub asked: String,
    pub version: String,
    pub digest: String,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PluginLock {
    #[serde(rename = "format")]
    _format: serde::de::IgnoredAny,
    plugins: Vec<Pin>,
}

impl Pin {
    pub fn new(wanted: &Wanted, version: &str, digest: &str) -> Self {
        let (name, source) = (
            wanted.name.clone().unwrap_or_default(),
            wanted.source.as_ref().map(ToString::to_string),
        );
        Self {
            name,
            source,
            asked: wanted.version.to_string(),
            version: version.to_owned(),
            digest: digest.to_owned(),
        }
    }

    fn serves(&self, wanted: &Wanted) -> bool {
        *self == Self::new(wanted, &self.version, &self.digest)
            && wanted.version.admits(&self.version)
    }
}

impl PluginLock {
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let format = yaml::from_bytes::<serde_json::Value>(bytes)?["format"].as_u64();
        if format.is_some_and(|format| format > FORMAT) {
            return Err("its format is that of a newer raylift".into());
        }
        let lock: Self = yaml::from_bytes(bytes)?;
        let is_sound =
            |pin: &Pin| is_digest(&pin.digest) && semver::Version::parse(&pin.version).is_ok();
        match lock.plugins.iter().position(|pin| !is_sound(pin)) {
            Some(index) => Err(format!(
                "entry {} needs a version such as `1.2.3` and a `sha256:` digest",
                index + 1
            )),
            None => Ok(lock),
        }
    }

    pub fn find(&self, wanted: &Wanted) -> Option<&Pin> {
        self.plugins.iter().find(|pin| pin.serves(wanted))
    }

    /// Another file may need any of the other pins.
    pub fn set(&mut self, wanted: &Wanted, pin: Pin) {
        self.plugins.retain(|other| !other.serves(wanted));
        self.plugins.push(pin);
        self.plugins.sort();
    }

    pub fn to_text(&self) -> String {
        let text = yaml::to_string(&json!({"format": FORMAT, "plugins": self.plugins}));
        format!(
            "# Commit this file. `raylift plugin update FILE` renews it.\n{}\n",
            text.trim_end()
        )
    }
}
