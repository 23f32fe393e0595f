//! What `prepare` finds out, for the calls that follow. The host caches it, so it holds no secret.

use std::collections::BTreeMap;

use raylift_sdk::{Cluster, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Aws;
use crate::rules::Group;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Data {
    pub(crate) account_id: String,
    pub(crate) prepared_at_ms: u64,
    /// When it made or changed something, or else 0.
    pub(crate) changed_at_ms: u64,
    /// The EC2 key pair for every instance, in a file that names no private key.
    pub(crate) key_name: Option<String>,
    /// The instance profiles for nodes whose `node_config` has none.
    pub(crate) head_profile: Option<String>,
    pub(crate) worker_profile: Option<String>,
    /// The security group for node types that name none.
    pub(crate) group: Option<Group>,
    pub(crate) node_types: BTreeMap<String, Launch>,
    /// The widgets of the CloudWatch dashboard.
    pub(crate) dashboard: Value,
    /// It depends on something that may change while the file does not.
    pub(crate) may_change: bool,
    /// The host reads the rest. It renews the autoscaler's copy when the revision changes.
    pub(crate) revision: String,
    pub(crate) needs_python: bool,
    pub(crate) cannot_launch: Option<Problem>,
    pub(crate) on_demand_fallbacks: Vec<String>,
    /// Why.
    pub(crate) head_cannot_stop: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Problem {
    pub(crate) message: String,
    pub(crate) hint: Option<String>,
}

/// What a node type's `node_config` leaves open.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Launch {
    /// The members of its launch template, with `LaunchTemplate` pinned to that version.
    pub(crate) template: Value,
    pub(crate) image: Image,
    pub(crate) vcpus: i64,
    /// In order of choice.
    pub(crate) places: Vec<Place>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Image {
    pub(crate) id: String,
    pub(crate) name: String,
    /// None for an image that is not found, or whose root is not on EBS.
    pub(crate) root_device: Option<String>,
    pub(crate) root_gib: Option<i64>,
    /// For an image that raylift has chosen, the user that it comes with.
    pub(crate) user: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Place {
    /// What the host calls a zone.
    pub(crate) label: String,
    pub(crate) subnet: String,
    pub(crate) vpc: String,
    /// The subnet would give a public address, which a private cluster declines.
    pub(crate) declines_public_ip: bool,
    /// For a spot type's last resort.
    pub(crate) on_demand: bool,
}

/// What `prepare` changes, or would change.
pub(crate) struct Changes {
    pub(crate) read_only: bool,
    pub(crate) described: Vec<String>,
}

impl Changes {
    /// Records a change, and returns whether to make it.
    pub(crate) fn add(&mut self, description: String) -> bool {
        self.described.push(description);
        !self.read_only
    }
}

impl Data {
    pub(crate) fn of(cluster: &Cluster<Aws>) -> Result<Self> {
        Ok(Option::<Self>::deserialize(&cluster.data)?.unwrap_or_default())
    }
}

impl Launch {
    /// A `node_config` over its launch template.
    pub(crate) fn merged(&self, node: &Value) -> Value {
        let mut merged = node.clone();
        for (key, value) in self.template.as_object().into_iter().flatten() {
            if merged[key].is_null() || key == "LaunchTemplate" {
                merged[key] = value.clone();
            }
        }
        merged
    }
}
