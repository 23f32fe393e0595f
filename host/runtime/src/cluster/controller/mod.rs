//! The controller: the loop of `up`, kept running in a process of its own and fed with Ray's demand.
//!
//! All that it needs and tells is in one directory, on the head or on this computer. `post` is the
//! way there, `arm` puts a controller in place, and `remote` is what other commands ask of one. The
//! other modules run in the controller's own process, which starts in `process`, or in a server's task, from `hosted`.

mod arm;
mod autostop;
mod bundle;
mod hosted;
mod keep;
mod keys;
mod ledger;
mod post;
mod process;
mod remote;
mod report;

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use raylift_core::config::controller::Autostop;
use raylift_core::cost::Meter;
use raylift_core::scale::Obstacle;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub(super) use self::arm::ControllerInstaller;
pub(crate) use self::hosted::ControllerTasks;
pub(super) use self::post::{ControllerProbe, show_on_head};
pub use self::process::{CONTROL, control};
pub use self::remote::{ControllerStatus, Countdown};
use crate::Dirs;
use crate::spec::ClusterSpec;

/// A controller reads any order of this format or an older one.
const FORMAT: u32 = 1;

/// Why a controller waits during a launch. It says so for some seconds more than it is true.
const HEAD_NOT_READY: [&str; 2] = ["Ray is not running on the head", "the head is not set up"];

/// `order.json`: what `up` tells the controller.
#[derive(Serialize, Deserialize)]
struct ControllerConfig {
    format: u32,
    spec: ClusterSpec,
    /// None on a head, where they are in the controller's own directory.
    dirs: Option<Dirs>,
    /// The digest of the mounted files, and their targets.
    files: String,
    mounts: Vec<String>,
    /// The head's own directory, where that has an untouched copy of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pristine: Option<String>,
    /// The named hosts that `up` could reach.
    hosts: Vec<String>,
    autostop: Option<Autostop>,
}

impl ControllerConfig {
    fn read(directory: &std::path::Path) -> crate::Result<Self> {
        // The format first, since a newer order may not have this one's fields.
        let order: serde_json::Value = process::read(&directory.join("order.json"))?;
        if order["format"].as_u64().is_some_and(|format| format > FORMAT.into()) {
            let message = "the controller is older than the raylift that configured it";
            let hint = "upgrade the server, or on a head `raylift.controller_binary`";
            return Err(crate::Error::new(crate::ErrorKind::Conflict, message).hint(hint));
        }
        process::read(&directory.join("order.json"))
    }
}

/// `armed.json`: what `up` compares, to know whether the controller is as it should be.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct InstalledVersions {
    config: String,
    secrets: Option<String>,
    version: String,
    binary: String,
    plugin_version: String,
    plugin: String,
    grants: String,
    /// The named hosts that accept its own key.
    hosts: Vec<String>,
}

/// `notes.json`: what the controller tells `status`. Times are seconds since 1970, by its own clock.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ControllerReport {
    /// Why it changes nothing just now.
    trouble: Option<String>,
    /// By the name of the need.
    pub(super) unmet: BTreeMap<String, Obstacle>,
    failures: Vec<NodeFailure>,
    autostop: Option<Autostop>,
    meter: Option<Meter>,
    /// When autostop acts, unless work arrives first.
    ends_at: Option<u64>,
    /// Why it has removed or stopped the cluster.
    pub(super) ended: Option<String>,
    /// What it does once its job has ended.
    pub(super) deferred: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct NodeFailure {
    time: u64,
    node: String,
    node_type: String,
    message: String,
}

/// A recent failure, as `status` tells of it.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Setback")]
pub struct RecentFailure {
    pub seconds_ago: u64,
    pub node: String,
    pub message: String,
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

#[test]
fn an_order_of_a_newer_format_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("order.json"), r#"{"format": 2}"#).unwrap();
    assert_eq!(ControllerConfig::read(directory.path()).err().unwrap().kind, crate::ErrorKind::Conflict);
}
