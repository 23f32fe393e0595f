//! A controller's directory, on the head or on this machine, which holds all that it needs and reports.
//!
//! Controllers and commands of different versions share these files, so their names and fields never change.

pub(crate) mod channel;
pub(crate) mod keys;
mod trim;
pub(crate) mod upload;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::controller::{Autostop, Ending};
use raylift_core::cost::Meter;
use raylift_core::health::NodeFailure;
use raylift_core::names::{ClusterName, slug};
use raylift_core::scale::Obstacle;
use raylift_remote::ssh::Route;
use raylift_sys::Dirs;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::spec::ClusterSpec;

/// A controller reads any config of this format or an older one.
pub(crate) const FORMAT: u32 = 1;

/// `order.json`: what `up` tells the controller.
#[derive(Serialize, Deserialize)]
pub(crate) struct ControllerConfig {
    pub(crate) format: u32,
    pub(crate) spec: ClusterSpec,
    /// None on a head, where they are in the controller's own directory.
    pub(crate) dirs: Option<Dirs>,
    /// The digest of the mounted files, and their targets.
    pub(crate) files: String,
    pub(crate) mounts: Vec<String>,
    /// The head's own directory, where that has an untouched copy of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) pristine: Option<String>,
    /// The named hosts that `up` could reach.
    pub(crate) hosts: Vec<String>,
    /// For those that the user's ssh config has a part in reaching.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) routes: BTreeMap<String, Route>,
    pub(crate) autostop: Option<Autostop>,
}

impl ControllerConfig {
    pub(crate) fn read(directory: &std::path::Path) -> Result<Self> {
        // The format first, since a newer config may not have this one's fields.
        let path = directory.join("order.json");
        let controller_config: Value = read_json(&path)?;
        if controller_config["format"]
            .as_u64()
            .is_some_and(|format| format > FORMAT.into())
        {
            let message = "the autoscaler is older than the raylift that configured it";
            let hint = "upgrade the server, or on a head `raylift.controller_binary`";
            return Err(Error::new(ErrorKind::Conflict, message).hint(hint));
        }
        serde_json::from_value(controller_config).map_err(|error| unreadable(&path, &error))
    }
}

/// `armed.json`: what `up` compares, to know whether the controller is as it should be.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct InstalledVersions {
    pub(crate) config: String,
    pub(crate) secrets: Option<String>,
    pub(crate) version: String,
    pub(crate) binary: String,
    pub(crate) plugin_version: String,
    pub(crate) plugin: String,
    pub(crate) grants: String,
    /// The named hosts that accept its own key.
    pub(crate) hosts: Vec<String>,
}

/// `notes.json`: what the controller tells `status`. Times are seconds since 1970, by its own clock.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ControllerReport {
    /// Why it changes nothing just now.
    pub(crate) trouble: Option<String>,
    /// What the user can do about that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) hint: Option<String>,
    /// That reason is only that the head is not ready, which it goes on saying for some seconds too long.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) awaits_head: bool,
    /// By the name of the need.
    pub(crate) unmet: BTreeMap<String, Obstacle>,
    pub(crate) failures: Vec<NodeFailure>,
    pub(crate) autostop: Option<Autostop>,
    pub(crate) meter: Option<Meter>,
    /// When autostop acts, unless work arrives first.
    pub(crate) ends_at: Option<u64>,
    /// The work that keeps autostop from counting the cluster as idle.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) kept_by: Option<String>,
    /// The limit on age or cost that the cluster has reached, for which a run's job is being stopped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) reached_limit: Option<String>,
    /// Why it has removed or stopped the cluster.
    pub(crate) ended: Option<String>,
    /// What it does once its job has ended.
    pub(crate) deferred: Option<String>,
}

pub(crate) const CREDENTIALS: &str = "secrets/credentials.json";

pub(crate) const RUN_IDLE_MINUTES: f64 = 10.0;
/// For a cluster that is made for one job, in case nothing else removes it.
pub(crate) const FALLBACK: Autostop = Autostop {
    action: Ending::Delete,
    idle_minutes: Some(RUN_IDLE_MINUTES),
    max_age_minutes: None,
    max_cost: None,
};

/// A controller's directory on this machine.
pub(crate) fn local_directory(dirs: &Dirs, plugin: &str, cluster: &ClusterName) -> PathBuf {
    dirs.state
        .join("controllers")
        .join(plugin)
        .join(slug(cluster.as_str(), 60))
}

fn unreadable(path: &Path, error: &serde_json::Error) -> Error {
    Error::new(
        ErrorKind::Local,
        format!("cannot read `{}`: {error}", path.display()),
    )
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_slice(&fs_err::read(path)?).map_err(|error| unreadable(path, &error))
}

#[test]
fn an_order_of_a_newer_format_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("order.json"), r#"{"format": 2}"#).unwrap();
    assert_eq!(
        ControllerConfig::read(directory.path()).err().unwrap().kind,
        ErrorKind::Conflict
    );
}
