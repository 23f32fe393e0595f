//! What `status` reports.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::{Error, ErrorKind, Result};
use crate::config::controller::{Autoscaler, Ending};
use crate::open_enum::open_enum;
use crate::plan::{ClusterState, MachineState};
use crate::scale::Obstacle;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub name: String,
    pub provider: String,
    pub state: ClusterState,
    pub reason: Option<String>,
    /// What the provider says that the user can do about a failure.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
    pub nodes: Vec<NodeStatus>,
    pub ray: RayStatus,
    /// None where the platform scales the cluster itself.
    pub controller: Option<ControllerStatus>,
    /// None where a price is not known.
    pub cost: Option<Cost>,
    /// The node types that cost an unknown amount.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unpriced: Vec<String>,
    /// Where Ray's GCS listens, as the nodes reach it. For a managed cluster, the Ray client's address.
    pub address: Option<String>,
    /// None where it answers only through a tunnel, or not at all.
    pub dashboard: Option<String>,
    /// What is to happen to it once a command or a job has ended.
    #[serde(default)]
    pub deferred: Vec<String>,
    /// Ray Serve's applications.
    #[serde(default)]
    pub applications: Vec<Application>,
    /// What a managed platform adds, by label.
    pub details: IndexMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Cost {
    pub hourly: f64,
    /// Since the head was made or last started. Only a running controller knows it.
    pub spent: Option<f64>,
    /// When the provider's prices were looked up, in seconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub priced_at: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Application {
    pub name: String,
    /// As Ray Serve says it, such as `RUNNING` or `DEPLOY_FAILED`.
    pub status: String,
    pub route_prefix: Option<String>,
    /// Of Serve's HTTP proxy.
    pub port: Option<u16>,
}

/// Work that waits for capacity, or a standing `request_resources`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Pending {
    /// `tasks` (which includes actors), `group` or `request`.
    #[schemars(with = "String")]
    pub kind: DemandKind,
    pub demand: String,
    /// Why the controller launches nothing for it.
    pub obstacle: Option<Obstacle>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct RayStatus {
    /// None where Ray could not be asked.
    pub alive_nodes: Option<usize>,
    pub usage: Vec<ResourceUsage>,
    pub pending: Vec<Pending>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct NodeStatus {
    pub id: String,
    pub name: String,
    /// `head` or `worker`.
    #[schemars(with = "String")]
    pub kind: NodeKind,
    pub node_type: String,
    pub state: MachineState,
    pub ip: Option<String>,
    /// `alive`, `missing` or `unknown`.
    #[schemars(with = "String")]
    pub ray: RayState,
    pub reason: Option<String>,
    /// How long it has until the platform ends it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seconds_left: Option<u64>,
}

impl Status {
    pub fn bare(name: &str, provider: &str, state: ClusterState) -> Self {
        let (reason, nodes, ray, controller, cost, address, dashboard, details) =
            Default::default();
        Self {
            name: name.into(),
            provider: provider.into(),
            state,
            reason,
            nodes,
            ray,
            controller,
            cost,
            address,
            dashboard,
            hint: None,
            unpriced: Vec::new(),
            deferred: Vec::new(),
            applications: Vec::new(),
            details,
        }
    }

    /// Fails for a state that waiting does not end.
    pub fn check_on_its_way(&self) -> Result<()> {
        match self.state {
            ClusterState::Absent | ClusterState::Stopped => Err(Error::not_running(&self.name)),
            ClusterState::Failed => {
                let message = format!(
                    "cluster `{}` has failed: {}",
                    self.name,
                    self.reason.as_deref().unwrap_or("no reason is given")
                );
                Err(Error::new(ErrorKind::NodeFailed, message))
            }
            _ => Ok(()),
        }
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Usage")]
pub struct ResourceUsage {
    pub resource: String,
    pub used: f64,
    pub total: f64,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ControllerStatus {
    pub place: Autoscaler,
    /// None where that could not be asked.
    pub running: Option<bool>,
    /// Why it is not running, or changes nothing.
    pub trouble: Option<String>,
    /// The head has no way to start it again after a reboot.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ends_at_reboot: bool,
    pub autostop: Option<Countdown>,
    /// The latest last.
    pub failures: Vec<RecentFailure>,
    /// Only where the two differ.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plugin_versions: Option<PluginVersions>,
}

/// The versions of a cluster's plugin.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct PluginVersions {
    /// The one that its controller runs.
    pub controller: String,
    /// The one that `up` would use.
    pub installed: String,
    /// A colleague has updated the controller, and `up` leaves it so.
    pub behind: bool,
}

impl PluginVersions {
    pub fn describe(&self) -> String {
        format!(
            "the autoscaler runs version {} of the plugin, and you have {}",
            self.controller, self.installed
        )
    }

    pub fn hint(&self) -> &'static str {
        match self.behind {
            true => {
                "get that version with `raylift plugin update`, or put yours in its place with `raylift up --overwrite`"
            }
            false => "`raylift up` gives the autoscaler your version",
        }
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Countdown {
    pub action: Ending,
    pub idle_minutes: Option<f64>,
    pub max_age_minutes: Option<f64>,
    pub max_cost: Option<f64>,
    /// None while there is work and no maximum age.
    pub seconds_left: Option<u64>,
    /// The work that keeps the cluster from counting as idle.
    #[serde(default)]
    pub kept_by: Option<String>,
}

impl ControllerStatus {
    pub fn unknown(place: Autoscaler) -> Self {
        Self {
            place,
            running: None,
            trouble: None,
            ends_at_reboot: false,
            autostop: None,
            failures: Vec::new(),
            plugin_versions: None,
        }
    }
}

/// A recent failure, as `status` tells of it.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Setback")]
pub struct RecentFailure {
    pub seconds_ago: u64,
    pub node: String,
    pub message: String,
}

open_enum!(DemandKind { Tasks = "tasks", Group = "group", Request = "request" });
open_enum!(NodeKind { Head = "head", Worker = "worker" });
open_enum!(RayState { Alive = "alive", Missing = "missing", Unknown = "unknown" });

impl NodeKind {
    pub fn of(is_head: bool) -> Self {
        if is_head { Self::Head } else { Self::Worker }
    }
}
