//! Deciding what to do: `plan(desired, observed)`.
//!
//! A plan has at most one step for each node. It is made again from a new observation after
//! every round of work, until it is empty.

mod health;
mod planner;
#[cfg(test)]
mod tests;

use indexmap::IndexMap;
use serde::Serialize;

pub use self::health::{ClusterState, health};
pub use self::planner::plan;
use crate::stamps::Stamps;

#[derive(Debug, Clone)]
pub struct Desired {
    pub goal: Goal,
    pub head: Role,
    pub workers: Vec<Role>,
    pub max_workers: u32,
    /// Whether Ray must list a node for it to count as ready.
    pub expects_ray: bool,
    /// Whether workers copy files from the head, which its set-up may rewrite.
    pub copies_from_head: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Goal {
    Up {
        restart: Restart,
        rerun_setup: bool,
    },
    /// Keep the head, and the minimum of workers or none.
    Shrink {
        keep_min: bool,
    },
    Down,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Restart {
    #[default]
    AsNeeded,
    Never,
    /// Restart everywhere, and skip setup commands.
    Only,
}

/// The head, or the workers of one type.
#[derive(Debug, Clone, Default)]
pub struct Role {
    pub node_type: String,
    pub min: u32,
    pub max: u32,
    pub stamps: Stamps,
    /// The host cannot run commands there, so the only way to change a node is to replace it.
    pub self_starting: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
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
    pub applied: Stamps,
    pub ray: Presence,
    pub touched: Touched,
}

#[derive(Debug, Clone, Default)]
pub struct Observed {
    pub nodes: Vec<Node>,
    /// Why Ray's answer is unknown.
    pub ray_trouble: Option<String>,
}

/// The parts of set-up to run on a node, in this order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Work {
    /// Nothing is done on it yet.
    pub first: bool,
    pub adopt: bool,
    pub files: bool,
    pub container: bool,
    pub setup: bool,
    pub start: bool,
}

/// What a node is waited for, which decides the deadline.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Awaiting {
    Queue,
    Machine,
    Removal,
    Ray,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Create,
    /// Terminate it. A later plan creates its successor.
    Replace,
    Terminate,
    Update(Work),
    Wait(Awaiting),
    /// Nothing can be done for it now. The other nodes go on.
    Stuck,
    /// The request cannot be met, so nothing at all is done.
    Refuse,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Step {
    pub action: Action,
    pub reason: String,
    /// None for a node that is yet to be created.
    pub id: Option<String>,
    pub name: String,
    pub head: bool,
    pub node_type: String,
    pub slot: u32,
    /// It ends a Ray that may be running.
    pub interrupts: bool,
}

impl Step {
    /// The word for it in `--json`. An update is named for its most disruptive part.
    pub fn verb(&self) -> &'static str {
        match self.action {
            Action::Create => "create",
            Action::Replace => "replace",
            Action::Terminate => "terminate",
            Action::Update(Work { container: true, first: false, .. }) => "recreate-container",
            Action::Update(Work { start: true, .. }) if self.interrupts => "restart",
            Action::Update(Work { adopt: true, .. }) => "adopt",
            Action::Update(Work { setup: true, .. }) => "setup",
            Action::Update(Work { start: true, .. }) => "start",
            Action::Update(_) => "sync-files",
            Action::Wait(_) => "wait",
            Action::Stuck => "stuck",
            Action::Refuse => "refuse",
        }
    }

    pub fn changes(&self) -> bool {
        matches!(self.action, Action::Create | Action::Replace | Action::Terminate | Action::Update(_))
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// Edits that the flags leave for a later run.
    pub deferred: Vec<String>,
}

/// The steps that are alike, as they are shown.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Line {
    pub action: &'static str,
    pub node_type: String,
    pub count: usize,
    pub reason: String,
    pub nodes: Vec<String>,
}

impl Plan {
    pub fn changes(&self) -> bool {
        self.steps.iter().any(Step::changes)
    }

    pub fn lines(&self) -> Vec<Line> {
        let mut groups = IndexMap::<_, Vec<String>>::new();
        for step in &self.steps {
            groups.entry((step.verb(), &step.node_type, &step.reason)).or_default().push(step.name.clone());
        }
        let line = |((action, node_type, reason), nodes): ((_, &String, &String), Vec<_>)| Line {
            action,
            node_type: node_type.clone(),
            count: nodes.len(),
            reason: reason.clone(),
            nodes,
        };
        groups.into_iter().map(line).collect()
    }
}
