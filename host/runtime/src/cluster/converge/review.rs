//! What a new observation means for the run's own books, and for what the user is told.

use std::collections::{HashMap, HashSet};

use raylift_core::plan::{Action, Goal, MachineState, Origin, Plan, Presence, Step};
use raylift_core::tags;
use raylift_core::text::count;
use tokio::time::Instant;

use super::{Converge, key};
use crate::cluster::board::JoinInfo;
use crate::cluster::head::running_ports;
use crate::cluster::lifecycle::MAY_BE_RUNNING;
use crate::cluster::memory::is_only_asked_for;
use crate::cluster::observe::View;
use crate::event::Phase;
use crate::launcher::lock;
use crate::{Error, ErrorKind};

impl Converge {
    /// Brings the run's own books into line with a new plan.
    pub(super) fn review(&mut self, plan: &Plan, view: &View) {
        let launcher = self.run.cluster.launcher.clone();
        let planned: HashMap<_, _> = plan.steps.iter().map(|step| (key(step), step)).collect();
        self.failures.retain(|key| planned.contains_key(key));
        self.resting.retain(|_, until| Instant::now() < *until);

        // There is no use in waiting for a connection to a machine that has died.
        for (step, task) in self.busy.values().filter(|(step, _)| matches!(step.action, Action::Update(_))) {
            let state = step.id.as_ref().and_then(|id| view.node(id)).map(|(node, _)| node.state);
            if matches!(state, None | Some(MachineState::Failed | MachineState::Terminating | MachineState::Stopped)) {
                task.abort();
            }
        }
        let is_final = |step: &&Step| !self.run.keeps() && !self.busy.contains_key(&key(step));
        for step in plan.steps.iter().filter(is_final).collect::<Vec<_>>() {
            let own = step.id.as_ref().is_some_and(|id| lock(&self.run.memory).created.contains(id));
            let error = match step.action {
                Action::Stuck => match step.id.as_ref().and_then(|id| view.node(id)) {
                    Some((_, found)) => found.machine.unavailable(&step.reason),
                    None => Error::new(ErrorKind::Transient, &step.reason),
                },
                // Its successor would most likely fail in the same way.
                Action::Replace
                    if own
                        && self
                            .tries
                            .get(&(step.name.clone(), "create"))
                            .is_some_and(|tries| *tries >= 2 || !self.was_set_up(step, view)) =>
                {
                    Error::new(ErrorKind::NodeFailed, &step.reason)
                }
                _ => continue,
            };
            if !self.failures.contains(&key(step)) {
                self.fail(step, error);
            }
        }
        let real =
            view.observed.nodes.iter().filter(|node| !self.unfinished.is_empty() && !is_only_asked_for(&node.id));
        let ids: HashMap<_, _> = real.map(|node| (&node.name, &node.id)).collect();
        for (name, key) in std::mem::take(&mut self.unfinished) {
            match key.strip_prefix("id ").and_then(|id| view.node(id)) {
                _ if planned.contains_key(&key) || self.busy.contains_key(&key) => {
                    drop(self.unfinished.insert(name, key))
                }
                Some((node, _)) if node.state == MachineState::Stopped => {
                    launcher.progress(&name, Phase::Stopped, "stopped")
                }
                Some((node, _)) if !node.serves(&self.run.desired) && self.run.is_up() => {
                    launcher.progress(&name, Phase::Ready, "left to the controller")
                }
                Some(_) => launcher.progress(&name, Phase::Ready, "ready"),
                None if key.starts_with("id ") => launcher.progress(&name, Phase::Removed, "removed"),
                None => self.unfinished.extend(ids.get(&name).map(|id| (name, format!("id {id}")))),
            }
        }
        self.update_board(plan, view);
    }

    fn was_set_up(&self, step: &Step, view: &View) -> bool {
        // One that starts by itself has its stamps from the first.
        let node = step.id.as_ref().and_then(|id| view.node(id)).filter(|_| !self.run.role(step).self_starting);
        node.is_some_and(|(node, _)| !node.applied.start.is_empty())
    }

    /// Tells waiting workers what the head can give them, unless its own task is doing that.
    fn update_board(&self, plan: &Plan, view: &View) {
        if self.busy.values().any(|(step, _)| step.head && matches!(step.action, Action::Update(_))) {
            return;
        }
        let head = view.head().filter(|(node, _)| node.state == MachineState::Running);
        let action =
            plan.steps.iter().find(|step| step.id.as_ref() == head.map(|(node, _)| &node.id)).map(|step| step.action);
        let (set_up, started) = match action {
            None | Some(Action::Wait(_) | Action::Refresh | Action::Control) => (true, true),
            Some(Action::Update(work)) => (!work.files && !work.setup, !work.start),
            Some(_) => (false, false),
        };
        let running = head.is_some_and(|(node, _)| node.ray == Presence::Alive || !self.run.desired.expects_ray);
        let ip = head
            .filter(|_| action != Some(Action::Replace))
            .and_then(|(_, found)| found.machine.ip())
            .map(str::to_owned);
        let port = head.map(|(_, found)| running_ports(self.run.cluster.config(), &found.machine).gcs);
        let token = view.head_files.token.clone();
        self.board.send_modify(|board| {
            board.head_shell = view.head_shell().filter(|_| set_up);
            board.meeting =
                ip.clone().zip(port).filter(|_| started && running).map(|(ip, port)| JoinInfo { ip, port, token });
            board.head_ip = ip;
        });
    }

    pub(super) fn settle_intents(&self, view: &View) {
        let (store, name) = (&self.run.cluster.launcher.store, self.run.cluster.name().as_str());
        let mut settled = std::mem::take(&mut lock(&self.run.memory).settled);
        // An earlier run may have been killed before it saw its machines.
        if self.tries.is_empty() && !self.run.options.dry_run && (self.lock.is_held() || !self.run.keeps()) {
            let listed: HashSet<_> = view.machines.values().filter_map(|found| found.machine.tag(tags::NAME)).collect();
            settled.extend(
                store.intents(name).unwrap_or_default().into_iter().filter(|unit| listed.contains(unit.as_str())),
            );
        }
        if let Err(error) = store.settle(name, &settled) {
            tracing::debug!("{error}");
        }
    }

    pub(super) fn warn_of_leftovers(&self, plan: &Plan, view: &View) {
        let launcher = &self.run.cluster.launcher;
        plan.deferred.iter().for_each(|edit| launcher.warn(edit, None));
        for reason in &view.unreached {
            launcher.warn(format!("a host that the file no longer names may still be running Ray: {reason}"), None);
        }
        let unreached =
            view.observed.nodes.iter().filter(|node| node.state == MachineState::Unknown && self.run.is_up());
        unreached.filter_map(|node| node.reason.as_ref()).for_each(|reason| launcher.warn(reason, None));
    }

    /// No failure may leave the user thinking that nothing is running.
    pub(super) fn with_leftovers(&self, mut error: Error, view: &View) -> Error {
        let cluster = &self.run.cluster;
        let name = raylift_core::shell::quote(cluster.name().as_str());
        let left = view.observed.nodes.iter().filter(|node| node.origin != Origin::Unconfirmed).count();
        let advice = match (self.run.is_up(), left) {
            (true, 0) => return error,
            (true, _) => format!(
                "{} left running: `up` again does only what is missing, and `raylift down {name}` removes the cluster",
                count(left, "node")
            ),
            (false, _) if self.run.desired.goal != Goal::Down => {
                return error.context("some nodes may still be running");
            }
            (false, _) => {
                error = error.context(MAY_BE_RUNNING);
                "run `down` again once the cause is fixed, or give up on it with `--forget`".to_owned()
            }
        };
        error.hint = Some(error.hint.take().into_iter().chain([advice]).collect::<Vec<_>>().join("\n"));
        error
    }
}
