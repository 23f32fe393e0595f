//! The planner. It takes the least disruptive step for each node, and never acts on what is unknown.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use super::{
    Action, Awaiting, Desired, Goal, MachineState, Node, NodeRole, Observed, Origin, Plan,
    Presence, Restart, Step, Touched, Work,
};
use crate::scale::{Decision, Demand, Need, decide};
use crate::text::span;

/// Without `demand`, no worker is added beyond the minimums and none is removed for being idle.
pub fn plan(desired: &Desired, observed: &Observed, demand: Option<&Demand>) -> Plan {
    let (restart, rerun_setup) = match desired.goal {
        Goal::Up {
            restart,
            rerun_setup,
        } => (restart, rerun_setup),
        _ => (Restart::AsNeeded, false),
    };
    let mut planner = Planner {
        desired,
        observed,
        demand,
        decision: demand
            .map(|demand| decide(desired, &observed.without_expiring(), demand))
            .unwrap_or_default(),
        restart,
        rerun_setup,
        head_starts: false,
        head_writes: false,
        plan: Plan::default(),
    };
    match desired.goal {
        Goal::Up { .. } => planner.up(),
        Goal::Autoscale => planner.keep(),
        Goal::Shrink { keep_min } => planner.shrink(keep_min),
        Goal::Stop | Goal::Down => planner.end(),
    }
    planner.plan.steps.sort_by_key(|step| !step.head);
    Plan {
        unmet: planner.decision.unmet,
        ..planner.plan
    }
}

pub(super) struct Planner<'a> {
    pub(super) desired: &'a Desired,
    pub(super) observed: &'a Observed,
    demand: Option<&'a Demand>,
    decision: Decision,
    restart: Restart,
    rerun_setup: bool,
    /// The head's Ray is about to start, so every worker must join it afresh.
    head_starts: bool,
    /// The head is about to change files that the workers copy.
    head_writes: bool,
    plan: Plan,
}

/// Orders nodes from the one most worth keeping.
fn worth(node: &Node) -> impl Ord + use<> {
    (
        node.state != MachineState::Running,
        Reverse(node.ray == Presence::Alive),
        node.slot,
    )
}

impl<'a> Planner<'a> {
    pub(super) fn push(&mut self, node: &Node, action: Action, reason: &str) {
        let ends_ray = matches!(
            action,
            Action::Replace
                | Action::Terminate
                | Action::Suspend
                | Action::Update(Work { start: true, .. })
        );
        self.plan.steps.push(Step {
            action,
            reason: reason.to_owned(),
            id: Some(node.id.clone()),
            name: node.name.clone(),
            head: node.head,
            node_type: node.node_type.clone(),
            slot: node.slot,
            interrupts: ends_ray
                && node.ray != Presence::Missing
                && node.state != MachineState::Failed,
        });
    }

    fn create(&mut self, role: &NodeRole, head: bool, slot: u32, reason: String) {
        self.plan
            .steps
            .push(Step::create(head, &role.node_type, slot, reason));
    }

    fn defer(&mut self, what: &str) {
        if !self.plan.deferred.iter().any(|known| known == what) {
            self.plan.deferred.push(what.to_owned());
        }
    }

    pub(super) fn workers_by_type(&self) -> HashMap<&'a str, Vec<&'a Node>> {
        let mut groups = HashMap::<_, Vec<_>>::new();
        for node in self.observed.nodes.iter().filter(|node| !node.head) {
            groups
                .entry(node.node_type.as_str())
                .or_default()
                .push(node);
        }
        groups
            .values_mut()
            .for_each(|group| group.sort_by_key(|node| worth(node)));
        groups
    }

    fn up(&mut self) {
        if !self.head() {
            return;
        }
        self.all_workers();
        // Last, since its proof needs the workers.
        let head = self
            .observed
            .nodes
            .iter()
            .find(|node| node.head)
            .filter(|_| self.plan.steps.is_empty());
        if let Some((head, reason)) = head.zip(self.observed.controller_due) {
            self.push(head, Action::Control, reason);
        }
    }

    /// The head is never the controller's to change.
    fn keep(&mut self) {
        if let Some(head) = self
            .observed
            .nodes
            .iter()
            .find(|node| node.head && node.behind)
        {
            self.push(head, Action::Refresh, "the files changed");
        }
        self.all_workers();
        // What is on its way out may still be billed, so its successor waits until it is gone.
        let mut present = HashMap::<&str, u32>::new();
        for node in self
            .observed
            .nodes
            .iter()
            .filter(|node| !node.head && node.counts() && !node.expiring)
        {
            *present.entry(&node.node_type).or_default() += 1;
        }
        let mut room = self
            .desired
            .max_workers
            .saturating_sub(present.values().sum());
        let mut rooms: HashMap<_, _> = self
            .desired
            .workers
            .iter()
            .map(|role| (&role.node_type, role.max))
            .collect();
        rooms.iter_mut().for_each(|(name, max)| {
            *max = max.saturating_sub(*present.get(name.as_str()).unwrap_or(&0))
        });
        self.plan.steps.retain(|step| {
            match rooms
                .get_mut(&step.node_type)
                .filter(|_| step.action == Action::Create)
            {
                Some(0) => false,
                Some(_) if room == 0 => false,
                Some(of_type) => {
                    (*of_type, room) = (*of_type - 1, room - 1);
                    true
                }
                None => true,
            }
        });
    }

    fn all_workers(&mut self) {
        let desired = self.desired;
        let mut groups = self.workers_by_type();
        // Places beyond the minimums go to the workers that are already there.
        let mut spare = (desired.max_workers as usize)
            .saturating_sub(desired.workers.iter().map(|role| role.min as usize).sum());
        let mut added = vec![Vec::new(); desired.workers.len()];
        self.decision
            .launch
            .iter()
            .for_each(|(role, need)| added[*role].push(*need));
        for (role, added) in desired.workers.iter().zip(added) {
            self.workers(
                role,
                &groups.remove(role.node_type.as_str()).unwrap_or_default(),
                &added,
                &mut spare,
            );
        }
        for node in self.observed.nodes.iter().filter(|node| {
            !node.head && groups.contains_key(node.node_type.as_str()) && node.counts()
        }) {
            self.release(node, "its type is no longer in the file");
        }
    }

    /// Returns whether there is any use in going on to the workers.
    fn head(&mut self) -> bool {
        let role = &self.desired.head;
        let mut heads: Vec<_> = self
            .observed
            .nodes
            .iter()
            .filter(|node| node.head)
            .collect();
        heads.sort_by_key(|node| (worth(node), &node.id));
        if let Some(moved) = heads
            .iter()
            .find(|node| node.misplaced && node.state != MachineState::Terminating)
        {
            self.push(
                moved,
                Action::Refuse,
                "the file now puts the head somewhere else",
            );
            return false;
        }
        match heads.first() {
            None => self.create(role, true, 0, "the cluster has no head".into()),
            Some(head) => self.converge(head, role),
        }
        let action = self.plan.steps.last().map(|step| step.action);
        self.head_starts = match action {
            Some(Action::Create | Action::Replace | Action::Wait(Awaiting::Removal)) => true,
            Some(Action::Update(work)) => work.start,
            Some(Action::Resume | Action::Wait(Awaiting::Queue | Awaiting::Machine)) => {
                !role.self_starting
            }
            Some(Action::Stuck | Action::Refuse) => return false,
            _ => false,
        };
        let writes = matches!(
            action,
            Some(Action::Create | Action::Replace | Action::Update(Work { setup: true, .. }))
        );
        self.head_writes = self.desired.copies_from_head && writes;
        heads
            .iter()
            .skip(1)
            .for_each(|extra| self.remove(extra, "the cluster has another head"));
        true
    }

    fn workers(&mut self, role: &NodeRole, nodes: &[&Node], added: &[Need], spare: &mut usize) {
        let (min, max) = (role.min as usize, role.max as usize);
        let mut slots = HashSet::with_capacity(nodes.len());
        let mut held = 0;
        for node in nodes.iter().filter(|node| node.counts()) {
            let twin = !slots.insert(node.slot);
            // It finishes its work beside its successor.
            if node.expiring {
                if self.head_starts || max == 0 || !node.serves(self.desired) {
                    self.remove(node, "its time is nearly up");
                }
                continue;
            }
            if let Some(timeout) = self.decision.idle.get(&node.id) {
                self.push(
                    node,
                    Action::Retire,
                    &format!("it has been idle for more than {}", span(*timeout)),
                );
                continue;
            }
            let leaving = match node.state {
                MachineState::Terminating => Some(""),
                _ if node.misplaced => Some("its place is no longer in the file"),
                _ if twin && node.state != MachineState::Unknown && held >= min => {
                    Some("another machine has its name")
                }
                _ if held >= max || (held >= min && *spare == 0) => {
                    Some("it is over `max_workers`")
                }
                MachineState::Failed if held >= min => {
                    Some(node.reason.as_deref().unwrap_or("it has failed"))
                }
                _ => None,
            };
            match leaving {
                // Two machines of one name must not both be kept.
                Some(reason) if twin => self.remove(node, reason),
                Some(reason) => self.release(node, reason),
                None => {
                    *spare -= usize::from(held >= min);
                    if !self.is_left_to_controller(node, held >= min) {
                        self.converge(node, role);
                    }
                }
            }
            // A machine keeps its place until it is gone, so its successor never passes a maximum.
            held += usize::from(leaving.is_none() || node.state == MachineState::Terminating);
        }
        if self.desired.controller_creates
            || self
                .demand
                .is_some_and(|demand| demand.backing_off.contains(&role.node_type))
        {
            return;
        }
        let mut free = (1..).filter(|slot| !slots.contains(slot));
        for slot in free.by_ref().take(min.saturating_sub(held)) {
            self.create(role, false, slot, format!("`min_workers` is {min}"));
        }
        let Some(demand) = self.demand else { return };
        for same in added.chunk_by(|one, other| one == other) {
            let reason = format!("for {}", same[0].describe(demand));
            free.by_ref()
                .take(same.len())
                .for_each(|slot| self.create(role, false, slot, reason.clone()));
        }
    }

    /// `up` neither waits for a worker that the controller is adding, nor does its work a second time.
    fn is_left_to_controller(&self, node: &Node, above_min: bool) -> bool {
        let rejoins =
            self.head_starts || node.touched != Touched::No || node.state == MachineState::Stopped;
        self.desired.goal != Goal::Autoscale
            && !node.serves(self.desired)
            && (self.desired.no_wait || (above_min && self.observed.controller_runs && !rejoins))
    }

    fn converge(&mut self, node: &Node, role: &NodeRole) {
        if self.desired.goal == Goal::Autoscale
            && node.state == MachineState::Running
            && node.serves(self.desired)
        {
            if node.behind {
                self.push(node, Action::Refresh, "the files changed");
            }
            return;
        }
        let said = |otherwise| node.reason.as_deref().unwrap_or(otherwise);
        let outdated = node.node_type != role.node_type
            || (!node.applied.launch.is_empty() && node.applied.launch != role.digests.launch);
        match node.state {
            MachineState::Terminating => self.remove(node, ""),
            MachineState::Unknown if node.origin == Origin::Unconfirmed => {
                self.push(node, Action::Stuck, said("it cannot be reached"))
            }
            MachineState::Unknown => self.push(
                node,
                Action::Wait(Awaiting::Machine),
                said("its state is unknown"),
            ),
            MachineState::Failed => self.push(node, Action::Replace, said("it has failed")),
            _ if outdated && node.node_type != role.node_type => {
                self.disrupt(node, Action::Replace, "`head_node_type` changed")
            }
            MachineState::Stopped if outdated && node.cacheable => self.disrupt(
                node,
                Action::Replace,
                "its `node_config` changed, so it is deleted with its disks",
            ),
            _ if outdated => self.disrupt(node, Action::Replace, "its `node_config` changed"),
            // This cannot wait until it runs, because by then nothing shows that the head is new.
            _ if role.self_starting && self.head_starts && node.touched != Touched::Started => {
                self.push(node, Action::Replace, "Ray must restart on it")
            }
            MachineState::Stopped if self.desired.can_suspend => {
                self.push(node, Action::Resume, "it is stopped")
            }
            MachineState::Stopped if self.desired.goal == Goal::Autoscale => {
                self.push(node, Action::Replace, said("it is stopped"))
            }
            MachineState::Stopped => self.push(node, Action::Stuck, said("it is stopped")),
            MachineState::Queued => self.push(node, Action::Wait(Awaiting::Queue), said("queued")),
            MachineState::Pending => {
                self.push(node, Action::Wait(Awaiting::Machine), said("starting"))
            }
            MachineState::Running if role.self_starting => self.self_starting(node, role),
            MachineState::Running => self.update(node, role),
        }
    }

    /// For an edit that cannot be applied while Ray runs.
    fn disrupt(&mut self, node: &Node, action: Action, reason: &str) {
        if self.restart == Restart::Never && node.ray != Presence::Missing {
            self.push(
                node,
                Action::Refuse,
                &format!("{reason}, which needs the restart that `--no-restart` forbids"),
            );
        } else {
            self.push(node, action, reason);
        }
    }

    fn self_starting(&mut self, node: &Node, role: &NodeRole) {
        let fresh = node.touched == Touched::Started;
        if (&node.applied.setup, &node.applied.start) != (&role.digests.setup, &role.digests.start)
        {
            self.disrupt(node, Action::Replace, "its commands changed");
        } else if !fresh && self.restart == Restart::Only {
            self.push(node, Action::Replace, "Ray must restart on it");
        } else if node.origin == Origin::Foreign {
            self.push(
                node,
                Action::Update(Work {
                    adopt: true,
                    ..Work::default()
                }),
                "take it over",
            );
        } else {
            self.await_ray(node);
        }
    }

    fn await_ray(&mut self, node: &Node) {
        if self.desired.expects_ray && node.ray != Presence::Alive {
            let trouble = self.observed.ray_trouble.as_deref();
            self.push(
                node,
                Action::Wait(Awaiting::Ray),
                trouble.unwrap_or("Ray does not list it"),
            );
        }
    }

    fn update(&mut self, node: &Node, role: &NodeRole) {
        let (applied, wanted) = (&node.applied, &role.digests);
        let first_visit = node.touched == Touched::No;
        let files = applied.files != wanted.files || (node.behind && first_visit);
        let mut work = Work {
            adopt: node.origin == Origin::Foreign,
            files,
            ..Work::default()
        };
        let mut reasons = Vec::new();
        if work.adopt {
            reasons.push(if node.head {
                "take it over, and stop Ray's own autoscaler"
            } else {
                "take it over"
            });
        }
        let new = [
            &applied.files,
            &applied.container,
            &applied.setup,
            &applied.start,
        ]
        .iter()
        .all(|digest| digest.is_empty());
        let container = applied.container != wanted.container;
        if new || container {
            reasons.push(if new {
                "it is not set up yet"
            } else {
                "its container changed"
            });
            let all = Work {
                first: new,
                files: true,
                container,
                setup: true,
                start: true,
                ..work
            };
            return self.disrupt(node, Action::Update(all), &reasons.join("; "));
        }
        if !applied.start.is_empty() && applied.environment() != wanted.environment() {
            reasons.push("its Python environment changed");
            return self.disrupt(
                node,
                Action::Update(Work {
                    setup: true,
                    start: true,
                    ..work
                }),
                &reasons.join("; "),
            );
        }
        if work.files && !work.adopt {
            reasons.push("the mounted files changed");
        } else if self.head_writes && first_visit {
            work.files = true;
            reasons.push("the head's setup may change `cluster_synced_files`");
        }

        let stale_setup = applied.setup != wanted.setup;
        if stale_setup && self.restart == Restart::Only && !applied.setup.is_empty() {
            self.defer("the setup commands changed, and `--restart-only` does not run them");
        } else if stale_setup || (self.rerun_setup && first_visit) {
            work.setup = true;
            reasons.push(match () {
                () if applied.setup.is_empty() => "its setup is not finished",
                () if stale_setup => "its setup commands changed",
                () => "`--rerun-setup`",
            });
        }

        let lost = self.desired.expects_ray && node.ray == Presence::Missing;
        let start = match () {
            () if node.touched == Touched::Started => None,
            () if applied.start.is_empty() && (lost || self.restart != Restart::Never) => {
                Some("Ray is not started")
            }
            () if self.restart == Restart::Only => Some("`--restart-only`"),
            () if lost => Some("Ray is not running on it"),
            () if applied.start != wanted.start && self.restart != Restart::Never => {
                Some("the way that Ray is started changed")
            }
            () if self.head_starts => Some("the head's Ray starts anew"),
            () => None,
        };
        if start.is_none() && applied.start != wanted.start {
            self.defer("the way that Ray is started changed, and takes effect at the next `up` without `--no-restart`");
        }
        work.start = start.is_some();
        reasons.extend(start);

        if work == Work::default() {
            self.await_ray(node)
        } else {
            self.push(node, Action::Update(work), &reasons.join("; "))
        }
    }
}
