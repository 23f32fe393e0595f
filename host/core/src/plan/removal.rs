//! The plans that take machines away: `down`, `stop`, and `down` for the workers alone.

use std::collections::HashSet;

use super::planner::Planner;
use super::{Action, Awaiting, Goal, MachineState, Node, Origin};

impl Planner<'_> {
    pub(super) fn remove(&mut self, node: &Node, reason: &str) {
        let said = node.reason.as_deref();
        match node.state {
            MachineState::Terminating => self.push(
                node,
                Action::Wait(Awaiting::Removal),
                said.unwrap_or("being removed"),
            ),
            _ if node.origin == Origin::Unconfirmed => {
                self.push(node, Action::Stuck, said.unwrap_or("it cannot be reached"))
            }
            _ => self.push(node, Action::Terminate, reason),
        }
    }

    fn is_cached(&self, node: &Node) -> bool {
        self.desired.caches_machines && node.cacheable
    }

    /// Takes away a machine that is not needed, though nothing is wrong with it.
    pub(super) fn release(&mut self, node: &Node, reason: &str) {
        match node.state {
            _ if !self.is_cached(node) => self.remove(node, reason),
            MachineState::Stopped if node.head => {}
            MachineState::Running | MachineState::Stopped => self.push(
                node,
                Action::Suspend,
                &format!("{reason}, and `cache_stopped_nodes` keeps its disks"),
            ),
            MachineState::Pending | MachineState::Unknown => self.suspend(node),
            _ => self.remove(node, reason),
        }
    }

    fn suspend(&mut self, node: &Node) {
        let said = |otherwise| node.reason.as_deref().unwrap_or(otherwise);
        match node.state {
            MachineState::Stopped => {}
            MachineState::Running if node.cannot_stop && !node.head => {
                self.remove(node, "it cannot be stopped, so it is deleted with its disks, and `start` creates it again")
            }
            MachineState::Running => self.push(node, Action::Suspend, "the cluster is being stopped"),
            MachineState::Pending | MachineState::Unknown if node.origin != Origin::Unconfirmed => {
                self.push(node, Action::Wait(Awaiting::Machine), said("it is between states"))
            }
            MachineState::Failed if node.head => self.push(node, Action::Stuck, said("it has failed")),
            MachineState::Queued => self.remove(node, "it is only queued, and has no disk to keep"),
            _ => self.remove(node, said("it has failed, and cannot be started again")),
        }
    }

    pub(super) fn end(&mut self) {
        let stops = self.desired.goal == Goal::Stop;
        let remains = |node: &Node| {
            !node.head
                && node.origin != Origin::Unconfirmed
                && !(stops && node.state == MachineState::Stopped)
        };
        let head_waits = self.desired.head_last && self.observed.nodes.iter().any(remains);
        for node in self
            .observed
            .nodes
            .iter()
            .filter(|node| !(node.head && head_waits))
        {
            if stops {
                self.suspend(node)
            } else {
                self.release(node, "the cluster is being removed")
            }
        }
    }

    pub(super) fn shrink(&mut self, keep_min: bool) {
        let groups = self.workers_by_type();
        let roles = self.desired.workers.iter().filter(|_| keep_min);
        let kept = roles.flat_map(|role| {
            groups
                .get(role.node_type.as_str())
                .into_iter()
                .flatten()
                .take(role.min as usize)
        });
        let kept: HashSet<_> = kept.map(|node| node.id.as_str()).collect();
        for node in self
            .observed
            .nodes
            .iter()
            .filter(|node| !node.head && !kept.contains(node.id.as_str()))
        {
            self.release(node, "the workers are being removed");
        }
    }
}
