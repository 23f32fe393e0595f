//! The tags that make a machine a node. They are all that raylift needs to know a cluster again.

use std::collections::BTreeMap;

pub type Tags = BTreeMap<String, String>;

// Ray's own, so that `ray` still understands the cluster.
pub const CLUSTER: &str = "ray-cluster-name";
pub const NAME: &str = "ray-node-name";
pub const KIND: &str = "ray-node-type";
pub const NODE_TYPE: &str = "ray-user-node-type";
pub const RAY_LAUNCH: &str = "ray-launch-config";
pub const STATUS: &str = "ray-node-status";

pub const UNINITIALIZED: &str = "uninitialized";
pub const SETTING_UP: &str = "setting-up";
pub const UP_TO_DATE: &str = "up-to-date";
pub const UPDATE_FAILED: &str = "update-failed";

pub const FORMAT: &str = "raylift-format";
/// The version of the tags' meaning. A cluster with a higher one is left alone.
pub const CURRENT_FORMAT: u32 = 1;

pub const CLUSTER_ID: &str = "raylift-cluster-id";
pub const CREATOR: &str = "raylift-creator";
/// On the head of a cluster that `raylift run` has made.
pub const RUN: &str = "raylift-run";
pub const SLOT: &str = "raylift-slot";
/// What a tenant's machine counted as when it was made.
pub const SIZE: &str = "raylift-size";
/// From `stop` until it runs again. One that the platform has stopped does not have it.
pub const KEPT: &str = "raylift-kept";
/// On a worker that was stopped in place of being deleted, for its provider to use again.
pub const CACHED: &str = "raylift-cached";
/// On a head that autostop has powered off: the cause and the time, as in `idle-1798700000`.
pub const AUTOSTOPPED: &str = "raylift-autostopped";
/// From a provider, on a worker that `ray up` started: the address of the head that it has joined.
pub const JOINED: &str = "raylift-joined";
/// The ports on which the head's Ray was started, which outlast an edit of the file.
pub const GCS_PORT: &str = "raylift-gcs-port";
pub const DASHBOARD_PORT: &str = "raylift-dashboard-port";

/// From a managed provider: something other than raylift has made the cluster.
pub const FOREIGN: &str = "raylift-foreign";
/// From a managed provider: removing the cluster deletes the files that people have saved in it.
pub const HOLDS_FILES: &str = "raylift-holds-files";

// See `Stamps`. An empty value means that the step is not done.
pub const LAUNCH: &str = "raylift-launch";
pub const FILES: &str = "raylift-files";
pub const CONTAINER: &str = "raylift-container";
pub const SETUP: &str = "raylift-setup";
pub const START: &str = "raylift-start";

pub fn from<const N: usize>(pairs: [(&str, &str); N]) -> Tags {
    pairs
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .into()
}

/// Whether they mean more than this raylift knows.
pub fn is_newer(tags: &Tags) -> bool {
    let format = tags.get(FORMAT).filter(|format| !format.is_empty());
    format.is_some_and(|format| {
        !format
            .parse()
            .is_ok_and(|format: u32| format <= CURRENT_FORMAT)
    })
}
