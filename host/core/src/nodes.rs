//! The nodes that a cluster should have, and those that it has.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::digests::StepDigests;
use crate::resources::Offer;

#[derive(Debug, Clone, Default)]
pub struct Desired {
    pub goal: Goal,
    pub head: NodeRole,
    pub workers: Vec<NodeRole>,
    pub max_workers: u32,
    /// Whether Ray must list a node for it to count as ready.
    pub expects_ray: bool,
    /// Whether workers copy files from the head, which its set-up may rewrite.
    pub copies_from_head: bool,
    /// How many workers may be on their way, as a multiple of the nodes that there are.
    pub upscaling_speed: f64,
    /// Whether the provider can stop machines and start them again.
    pub can_suspend: bool,
    /// Whoever carries the plan out runs on the head, so that must go after the workers.
    pub head_last: bool,
    /// Workers that Ray does not list yet are all left to the controller.
    pub no_wait: bool,
    /// The controller creates the workers that are missing.
    pub controller_creates: bool,
    /// A machine that is no longer needed is only stopped, where its provider asks for that.
    pub caches_machines: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Goal {
    Up {
        restart: Restart,
        rerun_setup: bool,
    },
    /// Keep the head, and the minimum of workers or none.
    Shrink {
        keep_min: bool,
    },
    /// The controller's: follow the demand and replace what fails, but disturb nothing that works.
    Autoscale,
    /// Power every machine off, and keep its disks.
    Stop,
    #[default]
    Down,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Restart {
    #[default]
    AsNeeded,
    Never,
    /// Restart everywhere, and skip setup commands.
    Only,
}

/// The head, or the workers of one type.
#[derive(Debug, Clone, Default)]
pub struct NodeRole {
    pub node_type: String,
    pub min: u32,
    pub max: u32,
    pub digests: StepDigests,
    /// The host cannot run commands there, so the only way to change a node is to replace it.
    pub self_starting: bool,
    pub offer: Offer,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum MachineState {
    Queued,
    Pending,
    #[default]
    Running,
    Stopped,
    Terminating,
    Failed,
    Unknown,
}

/// What Ray says of a node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Presence {
    Alive,
    /// Ray does not list it, or is certainly not running.
    #[default]
    Missing,
    Unknown,
}

/// Whose a machine is, by its tags.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Origin {
    #[default]
    Ours,
    /// `ray up` started it, or another user did. It is adopted.
    Foreign,
    /// A host that could not be asked, and may not be a node at all.
    Unconfirmed,
}

/// What the present run has already done to a node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Touched {
    #[default]
    No,
    Updated,
    Started,
}

/// One machine, as observed.
#[derive(Debug, Clone, Default)]
pub struct Node {
    pub id: String,
    pub name: String,
    pub head: bool,
    pub node_type: String,
    pub slot: u32,
    pub state: MachineState,
    pub reason: Option<String>,
    pub origin: Origin,
    pub misplaced: bool,
    /// The platform cannot stop it, so stopping the cluster deletes it.
    pub cannot_stop: bool,
    /// Its provider would rather stop it than delete it, and use it again later.
    pub cacheable: bool,
    /// It is a worker that the platform will soon end, so it takes no new work and is replaced.
    pub expiring: bool,
    /// It is of a spot type, but was created on demand.
    pub on_demand: bool,
    pub applied: StepDigests,
    pub ray: Presence,
    pub touched: Touched,
    /// It may lack the current files, although its digest matches. `rsync-up` and a continuous sync change no digest.
    pub behind: bool,
}

impl Node {
    /// Whether it holds a place in the cluster. A host that cannot be asked does only on Ray's word.
    pub fn counts(&self) -> bool {
        self.origin != Origin::Unconfirmed || self.ray == Presence::Alive
    }

    /// Whether it may be running someone's work.
    pub fn serves(&self, desired: &Desired) -> bool {
        if desired.expects_ray {
            self.ray != Presence::Missing
        } else {
            !self.applied.start.is_empty()
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Observed {
    pub nodes: Vec<Node>,
    /// Why Ray's answer is unknown.
    pub ray_trouble: Option<String>,
    pub controller_runs: bool,
    /// Why the controller must be started, updated or stopped.
    pub controller_due: Option<&'static str>,
}

impl Observed {
    pub(crate) fn without_expiring(&self) -> Cow<'_, Self> {
        let mut observed = Cow::Borrowed(self);
        if self.nodes.iter().any(|node| node.expiring) {
            observed.to_mut().nodes.retain(|node| !node.expiring);
        }
        observed
    }
}
