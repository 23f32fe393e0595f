//! What the controller learns over time: which nodes have died, which types fail, and what each has.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use raylift_core::plan::{Action, MachineState, Node, Presence, Step};
use raylift_core::scale::{Demand, HostResources, Request, is_of_group};
use raylift_core::tags;
use raylift_core::text::{shorten, span};
use tokio::time::Instant;

use super::{NodeFailure, now};
use crate::cluster::observe::{LocatedMachine, View};
use crate::ray::autoscaler::{ResourceState, computer};
use crate::ray::proto;
use crate::{Error, Launcher};

const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// A node that lasts this long shows that its name is not in a loop of crashes.
const SOUND_AFTER: Duration = Duration::from_secs(300);
/// Work must wait this long before it buys a machine.
pub(super) const STEADY_AFTER: Duration = Duration::from_millis(140);
/// Ray goes on reporting work as waiting for up to a second after a new node has taken it.
const NEW_FOR: Duration = Duration::from_secs(2);
const FAILURES_KEPT: usize = 10;

/// An id alone may come again, on a host that is used anew.
type NodeKey = (String, String);
type Waiting = (Vec<(Request, u64)>, Vec<Vec<Request>>);

fn key(node: &Node) -> NodeKey {
    (node.id.clone(), node.name.clone())
}

fn pause(strikes: u32) -> Duration {
    (FIRST_PAUSE * 2u32.pow(strikes.saturating_sub(1).min(10))).min(LONGEST_PAUSE)
}

#[derive(Default)]
pub(super) struct Health {
    /// When each was first seen alive.
    joined: HashMap<NodeKey, Instant>,
    /// Why each is given up on.
    condemned: HashMap<NodeKey, String>,
    /// By node type, its failures in a row and the end of its pause.
    types: HashMap<String, (u32, Instant)>,
    /// By node name, its early deaths in a row.
    deaths: HashMap<String, u32>,
    seen: HashMap<String, Vec<HostResources>>,
    /// The demand at least `STEADY_AFTER` ago, and a later one that will take its place.
    baseline: Waiting,
    candidate: Option<(Instant, Waiting)>,
    pub(super) failures: Vec<NodeFailure>,
    /// The node names that must not be created again at once, and the machines that have failed.
    pub(super) delays: Vec<(String, Duration)>,
    pub(super) failed_ids: Vec<String>,
}

impl Health {
    /// For a Ray that has started anew, in which every node must join again.
    pub(super) fn forget_nodes(&mut self) {
        self.joined.clear();
    }

    fn record(&mut self, node: &str, node_type: &str, message: &str) {
        let (node, node_type, message) = (node.to_owned(), node_type.to_owned(), shorten(message, 1500));
        // A batch that fails for one reason must not push out all the others.
        self.failures.retain(|earlier| (&earlier.node_type, &earlier.message) != (&node_type, &message));
        self.failures.push(NodeFailure { time: now(), node, node_type, message });
        self.failures.drain(..self.failures.len().saturating_sub(FAILURES_KEPT));
    }

    fn set_aside(&mut self, launcher: &Launcher, node_type: &str) {
        let (strikes, until) = self.types.entry(node_type.to_owned()).or_insert((0, Instant::now()));
        if *until <= Instant::now() {
            *strikes += 1;
            *until = Instant::now() + pause(*strikes);
            launcher.note(format!("no `{node_type}` is launched for {}, since one has failed", span(pause(*strikes))));
        }
    }

    pub(super) fn step_failed(&mut self, launcher: &Launcher, step: &Step, error: &Error) {
        self.record(&step.name, &step.node_type, &error.message);
        let cause = error.message.lines().next().unwrap_or_default().to_owned();
        match (step.action, &step.id) {
            (Action::Create, _) => self.set_aside(launcher, &step.node_type),
            (Action::Update(_) | Action::Wait(_) | Action::Resume, Some(id)) => {
                self.set_aside(launcher, &step.node_type);
                self.failed_ids.push(id.clone());
                self.condemned.insert((id.clone(), step.name.clone()), cause);
            }
            _ => {}
        }
    }

    fn died(&mut self, launcher: &Launcher, node: &Node, cause: &str) {
        self.record(&node.name, &node.node_type, cause);
        self.failed_ids.push(node.id.clone());
        let Some(joined) = self.joined.get(&key(node)) else { return self.set_aside(launcher, &node.node_type) };
        let deaths = self.deaths.entry(node.name.clone()).or_default();
        *deaths = if joined.elapsed() < SOUND_AFTER { *deaths + 1 } else { 0 };
        if *deaths > 1 {
            launcher.note(format!("`{}` keeps dying, so its successor waits {}", node.name, span(pause(*deaths - 1))));
            self.delays.push((node.name.clone(), pause(*deaths - 1)));
        }
    }

    /// Marks the workers that are dead or given up on as failed. One that Ray lists is never among
    /// them. `is_leaving` tells the machines that are being removed on purpose.
    pub(super) fn judge(&mut self, launcher: &Launcher, view: &mut View, is_leaving: impl Fn(&str) -> bool) {
        let present = view.observed.nodes.iter().filter(|node| node.state != MachineState::Terminating);
        let present: HashSet<_> = present.map(key).collect();
        self.joined.retain(|key, _| present.contains(key));
        self.condemned.retain(|key, _| present.contains(key));
        // Its disk is why the user has stopped it.
        let is_kept = |found: &LocatedMachine| {
            found.machine.state == MachineState::Stopped && found.machine.tag(tags::KEPT).is_some()
        };
        self.condemned.retain(|(id, _), _| !view.machines.get(id).is_some_and(is_kept));
        for node in view.observed.nodes.iter_mut().filter(|node| !node.head && node.counts() && !is_leaving(&node.id)) {
            let key = key(node);
            let cause = match (node.state, node.ray) {
                (MachineState::Terminating, _) => continue,
                (MachineState::Failed, _) => Some(node.reason.as_deref().unwrap_or("it has failed")),
                (_, Presence::Alive) => {
                    self.condemned.remove(&key);
                    if !self.joined.contains_key(&key) {
                        self.types.get_mut(&node.node_type).into_iter().for_each(|(strikes, _)| *strikes = 0);
                        self.joined.insert(key, Instant::now());
                    }
                    continue;
                }
                (MachineState::Running | MachineState::Unknown, Presence::Missing) => {
                    (self.joined.contains_key(&key) && !node.applied.start.is_empty()).then_some("Ray has lost it")
                }
                // It is started again, and then joins again.
                (MachineState::Stopped, _) => self.joined.remove(&key).and(None),
                _ => None,
            };
            if let Some(cause) = cause.filter(|_| !self.condemned.contains_key(&key)).map(str::to_owned) {
                self.died(launcher, node, &cause);
                self.condemned.insert(key.clone(), cause);
            }
            if let Some(cause) = self.condemned.get(&key) {
                (node.state, node.reason) = (MachineState::Failed, Some(cause.clone()));
            }
        }
    }

    /// Hosts of one type may differ, and the most that any had is what a new one may have.
    fn learn(&mut self, node_type: &str, computers: &[HostResources]) {
        let seen = self.seen.entry(node_type.to_owned()).or_default();
        seen.resize_with(seen.len().max(computers.len()), HostResources::default);
        for (seen, computer) in seen.iter_mut().zip(computers) {
            for (name, amount) in
                computer.total.iter().filter(|(name, _)| !name.starts_with("node:") && !is_of_group(name))
            {
                let most = seen.total.entry(name.clone()).or_default();
                *most = most.max(*amount);
            }
            seen.labels.clone_from(&computer.labels);
            seen.labels.remove("ray.io/node-id");
        }
    }

    /// Also says whether some work has not waited long enough to count.
    pub(super) fn demand(&mut self, view: &View, reading: &ResourceState) -> (Demand, bool) {
        let mut demand = reading.demand();
        if self.candidate.as_ref().is_none_or(|(at, _)| at.elapsed() >= STEADY_AFTER) {
            let latest = (Instant::now(), (demand.requests.clone(), demand.groups.clone()));
            self.baseline = self.candidate.replace(latest).map(|(_, waiting)| waiting).unwrap_or_default();
        }
        let size = |demand: &Demand| {
            demand.requests.iter().fold(demand.groups.len() as u64, |sum, (_, n)| sum.saturating_add(*n))
        };
        let all = size(&demand);
        demand.keep_steady(&self.baseline.0, &self.baseline.1);

        let states: HashMap<_, _> = reading.alive().map(|state| (&state.node_id, state)).collect();
        for (node, found) in
            view.observed.nodes.iter().zip(view.machines.values()).filter(|(node, _)| node.ray == Presence::Alive)
        {
            let states: Vec<_> = found.ray_ids.iter().filter_map(|id| states.get(id).copied()).collect();
            let mut computers: Vec<_> = states.iter().copied().map(computer).collect();
            if !node.head && self.joined.get(&key(node)).is_none_or(|at| at.elapsed() < NEW_FOR) {
                self.learn(&node.node_type, &computers);
                computers
                    .iter_mut()
                    .for_each(|computer| (computer.available, computer.idle) = (computer.total.clone(), None));
            }
            if states.iter().any(|state| state.status == proto::DRAINING) {
                computers.clear();
            }
            demand.computers.insert(node.id.clone(), computers);
        }
        demand.seen = self.seen.clone();
        let paused = self.types.iter().filter(|(_, (_, until))| Instant::now() < *until);
        demand.set_aside = paused.map(|(name, _)| name.clone()).collect();
        let unsteady = size(&demand) < all;
        (demand, unsteady)
    }
}
