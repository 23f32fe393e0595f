//! The one word for how a cluster is doing.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Desired, MachineState, Node, Observed, Origin, Presence};
use crate::text::count;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ClusterState {
    Absent,
    Queued,
    Starting,
    Ready,
    Degraded,
    Stopped,
    Failed,
    Unknown,
}

impl std::fmt::Display for ClusterState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// The state of one node, and why it is not ready.
fn of_node(node: &Node, desired: &Desired, observed: &Observed) -> (ClusterState, String) {
    let self_starting = desired
        .workers
        .iter()
        .chain([&desired.head])
        .any(|role| role.self_starting && role.node_type == node.node_type);
    let started = !node.applied.start.is_empty() || node.origin == Origin::Foreign;
    let (state, words) = match (node.state, node.ray) {
        (MachineState::Queued, _) => (ClusterState::Queued, "it is queued"),
        (MachineState::Pending, _) => (ClusterState::Starting, "it is starting"),
        (MachineState::Stopped, _) => (ClusterState::Stopped, "it is stopped"),
        (MachineState::Terminating, _) => (ClusterState::Failed, "it is being removed"),
        (MachineState::Failed, _) => (ClusterState::Failed, "it has failed"),
        (MachineState::Unknown, _) => (ClusterState::Unknown, "its state is unknown"),
        // A running machine has a reason only where its last set-up failed.
        _ if node.reason.is_some() && node.ray == Presence::Alive => (ClusterState::Degraded, ""),
        _ if node.reason.is_some() => (ClusterState::Failed, ""),
        (_, Presence::Alive) => (ClusterState::Ready, ""),
        _ if !started => (ClusterState::Starting, "it is not set up yet"),
        _ if !desired.expects_ray => (ClusterState::Ready, ""),
        (_, Presence::Unknown) => (
            ClusterState::Unknown,
            observed
                .ray_trouble
                .as_deref()
                .unwrap_or("Ray does not answer"),
        ),
        (_, Presence::Missing) if self_starting => (ClusterState::Starting, "Ray does not list it"),
        (_, Presence::Missing) => (ClusterState::Failed, "Ray is not running on it"),
    };
    (
        state,
        format!(
            "`{}`: {}",
            node.name,
            node.reason.as_deref().unwrap_or(words)
        ),
    )
}

/// A cluster's state, and the reason for any but `ready` and `absent`.
pub fn health(desired: &Desired, observed: &Observed) -> (ClusterState, Option<String>) {
    let known = |node: &&Node| node.counts();
    let Some(head) = observed
        .nodes
        .iter()
        .filter(|node| node.head)
        .min_by_key(|node| node.ray != Presence::Alive)
    else {
        return match (
            observed.nodes.iter().filter(known).count(),
            observed.nodes.first(),
        ) {
            (0, None) => (ClusterState::Absent, None),
            (0, Some(unreached)) => (
                ClusterState::Unknown,
                Some(of_node(unreached, desired, observed).1),
            ),
            (workers, _) => (
                ClusterState::Failed,
                Some(format!("it has {} but no head", count(workers, "worker"))),
            ),
        };
    };
    let (state, reason) = of_node(head, desired, observed);
    if state != ClusterState::Ready {
        return (state, Some(reason));
    }
    let mut workers: Vec<_> = observed
        .nodes
        .iter()
        .filter(|node| !node.head)
        .filter(known)
        .collect();
    // Workers come and go above the minimums. One that has died is never passed over.
    let has_died = |node: &Node| {
        node.state != MachineState::Terminating
            && of_node(node, desired, observed).0 == ClusterState::Failed
    };
    let is_ready = |node: &Node| of_node(node, desired, observed).0 == ClusterState::Ready;
    for role in desired.workers.iter().filter(|_| observed.controller_runs) {
        if workers
            .iter()
            .filter(|node| node.node_type == role.node_type && is_ready(node))
            .count()
            >= role.min as usize
        {
            workers.retain(|node| {
                node.node_type != role.node_type || is_ready(node) || has_died(node)
            });
        }
    }
    let states: Vec<_> = workers
        .iter()
        .map(|node| of_node(node, desired, observed))
        .collect();
    let on_its_way =
        |state: &ClusterState| matches!(state, ClusterState::Queued | ClusterState::Starting);
    if let Some((_, reason)) = states
        .iter()
        .find(|(state, _)| *state != ClusterState::Ready && !on_its_way(state))
    {
        return (ClusterState::Degraded, Some(reason.clone()));
    }
    for role in &desired.workers {
        let present = workers
            .iter()
            .filter(|node| node.node_type == role.node_type)
            .count();
        if present < role.min as usize {
            let unreached = observed
                .nodes
                .iter()
                .find(|node| !known(node))
                .and_then(|node| node.reason.as_ref());
            let why = unreached
                .map(|reason| format!("; {reason}"))
                .unwrap_or_default();
            return (
                ClusterState::Degraded,
                Some(format!(
                    "`{}` has {present} of {}{why}",
                    role.node_type,
                    count(role.min as usize, "worker")
                )),
            );
        }
    }
    match states.into_iter().find(|(state, _)| on_its_way(state)) {
        Some((_, reason)) => (ClusterState::Starting, Some(reason)),
        None => (ClusterState::Ready, None),
    }
}
