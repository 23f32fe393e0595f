//! What the autoscaler learns over time: which workers have died, which node types fail, and what each type has.
//!
//! Observations and the time go in, and decisions come out.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::plan::{Action, MachineState, Node, Presence, Step};
use crate::scale::{Demand, HostResources, Request, is_of_group};
use crate::text::{shorten, span};
use crate::time::Now;

const FIRST_BACKOFF: Duration = Duration::from_secs(5);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);
/// A node that lasts this long shows that its name is not in a crash loop.
const SOUND_AFTER: Duration = Duration::from_secs(300);
/// Work must be pending for this long before a node is added for it.
pub const STEADY_AFTER: Duration = Duration::from_millis(140);
/// Ray goes on reporting work as pending for up to a second after a new node has taken it.
const NEW_FOR: Duration = Duration::from_secs(2);
/// Enough for a command, and the last lines that it printed.
pub const MAX_MESSAGE_CHARS: usize = 7000;
const FAILURES_KEPT: usize = 10;

/// A machine's id and its node's name. An id alone may come again, on a host that is used anew.
type NodeKey = (String, String);
type PendingWork = (Vec<(Request, u64)>, Vec<Vec<Request>>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeFailure {
    pub time: u64,
    pub node: String,
    pub node_type: String,
    pub message: String,
}

/// What the autoscaler is to do about the failures that it has reported.
#[derive(Debug, Default, PartialEq)]
pub struct Reactions {
    pub notes: Vec<String>,
    /// The node names that must not be created again at once.
    pub delays: Vec<(String, Duration)>,
    /// The ids of the machines that have failed, which the provider should avoid.
    pub failed_ids: Vec<String>,
}

/// One of Ray's live nodes.
pub struct LiveNode<'a> {
    pub node: &'a Node,
    pub hosts: Vec<HostResources>,
    pub is_draining: bool,
}

#[derive(Default)]
pub struct Health {
    /// When each was first seen alive.
    joined: HashMap<NodeKey, Duration>,
    /// Why each is given up on.
    failed: HashMap<NodeKey, String>,
    /// By node type, its failures in a row and the end of its backoff.
    types: HashMap<String, (u32, Duration)>,
    /// By node name, its early deaths in a row.
    deaths: HashMap<String, u32>,
    seen: HashMap<String, Vec<HostResources>>,
    /// The demand at least `STEADY_AFTER` ago, and a later one that will take its place.
    baseline: PendingWork,
    candidate: Option<(Duration, PendingWork)>,
    /// The latest last.
    recent_failures: Vec<NodeFailure>,
}

fn key(node: &Node) -> NodeKey {
    (node.id.clone(), node.name.clone())
}

fn backoff(failures: u32) -> Duration {
    (FIRST_BACKOFF * 2u32.pow(failures.saturating_sub(1).min(10))).min(LONGEST_BACKOFF)
}

impl Health {
    pub fn new(recent_failures: Vec<NodeFailure>) -> Self {
        Self {
            recent_failures,
            ..Self::default()
        }
    }

    pub fn recent_failures(&self) -> &[NodeFailure] {
        &self.recent_failures
    }

    /// For a Ray that has started anew, in which every node must join again.
    pub fn forget_nodes(&mut self) {
        self.joined.clear();
    }

    pub fn record(&mut self, node: &str, node_type: &str, message: &str, now: Now) {
        let (node, node_type, message) = (
            node.to_owned(),
            node_type.to_owned(),
            shorten(message, MAX_MESSAGE_CHARS),
        );
        // A batch that fails for one reason must not push out all the others.
        self.recent_failures
            .retain(|earlier| (&earlier.node_type, &earlier.message) != (&node_type, &message));
        self.recent_failures.push(NodeFailure {
            time: now.unix,
            node,
            node_type,
            message,
        });
        self.recent_failures
            .drain(..self.recent_failures.len().saturating_sub(FAILURES_KEPT));
    }

    fn back_off(&mut self, node_type: &str, now: Now, reactions: &mut Reactions) {
        let (failures, until) = self.types.entry(node_type.to_owned()).or_default();
        if *until <= now.uptime {
            *failures += 1;
            *until = now.uptime + backoff(*failures);
            let time = span(backoff(*failures));
            reactions.notes.push(format!(
                "no `{node_type}` is launched for {time}, since one has failed"
            ));
        }
    }

    pub fn step_failed(&mut self, step: &Step, message: &str, now: Now, reactions: &mut Reactions) {
        self.record(&step.name, &step.node_type, message, now);
        match (step.action, &step.id) {
            (Action::Create, _) => self.back_off(&step.node_type, now, reactions),
            (Action::Update(_) | Action::Wait(_) | Action::Resume, Some(id)) => {
                self.back_off(&step.node_type, now, reactions);
                reactions.failed_ids.push(id.clone());
                let cause = message.lines().next().unwrap_or_default();
                self.failed
                    .insert((id.clone(), step.name.clone()), cause.to_owned());
            }
            _ => {}
        }
    }

    fn died(&mut self, node: &Node, cause: &str, now: Now, reactions: &mut Reactions) {
        self.record(&node.name, &node.node_type, cause, now);
        reactions.failed_ids.push(node.id.clone());
        let Some(&joined) = self.joined.get(&key(node)) else {
            return self.back_off(&node.node_type, now, reactions);
        };
        let deaths = self.deaths.entry(node.name.clone()).or_default();
        *deaths = if now.since(joined) < SOUND_AFTER {
            *deaths + 1
        } else {
            0
        };
        if *deaths > 1 {
            let delay = backoff(*deaths - 1);
            reactions.notes.push(format!(
                "`{}` keeps dying, so its successor waits {}",
                node.name,
                span(delay)
            ));
            reactions.delays.push((node.name.clone(), delay));
        }
    }

    /// Marks the workers that are dead or given up on as failed. One that Ray lists is never among them.
    /// By id, `is_leaving` tells the machines that are being removed on purpose, and `is_kept` those that the user has
    /// stopped for the sake of their disks.
    pub fn judge(
        &mut self,
        nodes: &mut [Node],
        is_leaving: impl Fn(&str) -> bool,
        is_kept: impl Fn(&str) -> bool,
        now: Now,
        reactions: &mut Reactions,
    ) {
        let present: HashSet<_> = nodes
            .iter()
            .filter(|node| node.state != MachineState::Terminating)
            .map(key)
            .collect();
        self.joined.retain(|key, _| present.contains(key));
        self.failed
            .retain(|key, _| present.contains(key) && !is_kept(&key.0));
        for node in nodes
            .iter_mut()
            .filter(|node| !node.head && node.counts() && !is_leaving(&node.id))
        {
            let key = key(node);
            let cause = match (node.state, node.ray) {
                (MachineState::Terminating, _) => continue,
                (MachineState::Failed, _) => {
                    Some(node.reason.as_deref().unwrap_or("it has failed"))
                }
                (_, Presence::Alive) => {
                    self.failed.remove(&key);
                    if !self.joined.contains_key(&key) {
                        self.types
                            .get_mut(&node.node_type)
                            .into_iter()
                            .for_each(|(failures, _)| *failures = 0);
                        self.joined.insert(key, now.uptime);
                    }
                    continue;
                }
                (MachineState::Running | MachineState::Unknown, Presence::Missing) => {
                    (self.joined.contains_key(&key) && !node.applied.start.is_empty())
                        .then_some("Ray has lost it")
                }
                // It is started again, and then joins again.
                (MachineState::Stopped, _) => self.joined.remove(&key).and(None),
                _ => None,
            };
            if let Some(cause) = cause
                .filter(|_| !self.failed.contains_key(&key))
                .map(str::to_owned)
            {
                self.died(node, &cause, now, reactions);
                self.failed.insert(key.clone(), cause);
            }
            if let Some(cause) = self.failed.get(&key) {
                (node.state, node.reason) = (MachineState::Failed, Some(cause.clone()));
            }
        }
    }

    /// Hosts of one type may differ, and the most that any had is what a new one may have.
    fn learn(&mut self, node_type: &str, hosts: &[HostResources]) {
        let seen = self.seen.entry(node_type.to_owned()).or_default();
        seen.resize_with(seen.len().max(hosts.len()), HostResources::default);
        for (seen, host) in seen.iter_mut().zip(hosts) {
            for (name, amount) in host
                .total
                .iter()
                .filter(|(name, _)| !name.starts_with("node:") && !is_of_group(name))
            {
                let most = seen.total.entry(name.clone()).or_default();
                *most = most.max(*amount);
            }
            seen.labels.clone_from(&host.labels);
            seen.labels.remove("ray.io/node-id");
        }
    }

    /// Completes Ray's demand with what is known of its nodes, and drops the work that has not been pending for long
    /// enough to count. Also returns whether there is any such work.
    pub fn steady_demand(
        &mut self,
        mut demand: Demand,
        live: Vec<LiveNode<'_>>,
        now: Now,
    ) -> (Demand, bool) {
        if self
            .candidate
            .as_ref()
            .is_none_or(|(at, _)| now.since(*at) >= STEADY_AFTER)
        {
            let latest = (now.uptime, (demand.requests.clone(), demand.groups.clone()));
            self.baseline = self
                .candidate
                .replace(latest)
                .map(|(_, pending)| pending)
                .unwrap_or_default();
        }
        let size = |demand: &Demand| {
            demand
                .requests
                .iter()
                .fold(demand.groups.len() as u64, |sum, (_, count)| {
                    sum.saturating_add(*count)
                })
        };
        let all = size(&demand);
        demand.keep_steady(&self.baseline.0, &self.baseline.1);

        for LiveNode {
            node,
            mut hosts,
            is_draining,
        } in live
        {
            if !node.head
                && self
                    .joined
                    .get(&key(node))
                    .is_none_or(|at| now.since(*at) < NEW_FOR)
            {
                self.learn(&node.node_type, &hosts);
                hosts
                    .iter_mut()
                    .for_each(|host| (host.available, host.idle) = (host.total.clone(), None));
            }
            if is_draining {
                hosts.clear();
            }
            demand.hosts.insert(node.id.clone(), hosts);
        }
        demand.seen = self.seen.clone();
        let backing_off = self
            .types
            .iter()
            .filter(|(_, (_, until))| now.uptime < *until);
        demand.backing_off = backing_off.map(|(name, _)| name.clone()).collect();
        let is_unsteady = size(&demand) < all;
        (demand, is_unsteady)
    }
}

#[cfg(test)]
mod tests;
