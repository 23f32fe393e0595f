//! What the database and a controller's order hold of a cluster.

use std::collections::BTreeMap;
use std::path::PathBuf;

use raylift_core::config::Config;
use serde::{Deserialize, Serialize};

use crate::credentials::Pins;
use crate::plugin::machine::Prepared;

/// All that is needed to find a cluster again without its file. It holds no secret.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ClusterSpec {
    /// As the user wrote it, before `prepare`.
    pub(crate) config: Config,
    pub(crate) plugin: String,
    /// Of the plugin, where the file has asked for a version.
    pub(crate) digest: Option<String>,
    pub(crate) location: String,
    pub(crate) file: Option<PathBuf>,
    #[serde(default)]
    pub(crate) origin: FileOrigin,
    pub(crate) working_dir: PathBuf,
    pub(crate) prepared: Option<Prepared>,
    #[serde(default)]
    pub(crate) pins: Pins,
    /// A tenant's mounts: by the path as it was typed, the digest of its upload.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) uploads: BTreeMap<String, String>,
    /// The credentials that a tenant's file gave, encrypted, since there is no file to read again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) sealed: Option<String>,
    /// What a tenant's managed cluster counted as before this config, until the platform has all of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) was: Option<raylift_core::tenancy::Usage>,
    #[serde(default)]
    pub(crate) flags: SavedFlags,
    #[serde(skip)]
    pub(crate) on_head: Option<OnHead>,
}

/// What tells an edit of the cluster's file from another file.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct FileOrigin {
    /// The file's path or URL. For a tenant, that is on the user's machine.
    pub(crate) path: Option<String>,
    /// A hash of each variable that it uses.
    pub(crate) variables: BTreeMap<String, String>,
}

/// How a controller on the head differs from the computer that wrote the file.
#[derive(Debug, Clone)]
pub(crate) struct OnHead {
    pub(crate) key: PathBuf,
    /// The targets of the file's mounts.
    pub(crate) mounts: Vec<String>,
    /// The head's own directory, where that has an untouched copy of them. Otherwise the targets are the sources.
    pub(crate) pristine: Option<String>,
    /// The public half of `key`, for a provider that installs it on new machines.
    pub(crate) public_key: Option<String>,
}

/// The flags of `up` that `start` and the controller go by too.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SavedFlags {
    pub(crate) normal_shells: bool,
    pub(crate) disable_usage_stats: bool,
}

impl ClusterSpec {
    pub(crate) fn is_volatile(&self) -> bool {
        self.prepared.as_ref().is_some_and(|prepared| prepared.volatile)
    }
}
