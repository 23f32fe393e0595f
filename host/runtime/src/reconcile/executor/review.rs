//! What a new observation means for the running tasks, and for what the user is told.

use std::collections::{HashMap, HashSet};

use raylift_core::api::Phase;
use raylift_core::plan::{Action, MachineState, Plan, Presence};

use super::{Executor, key};
use crate::machines::head::running_ports;
use crate::machines::observe::View;
use crate::machines::pending::is_only_asked_for;
use crate::reconcile::progress::JoinInfo;

impl Executor {
    /// Ends the tasks that a new plan has made pointless, and reports the nodes that are done.
    pub(crate) fn review(&mut self, plan: &Plan, view: &View) {
        let reporter = self.run.cluster.reporter.clone();
        let planned: HashSet<_> = plan.steps.iter().map(key).collect();
        // There is no use in waiting for a connection to a machine that has died.
        for (step, task) in self
            .busy
            .values()
            .filter(|(step, _)| matches!(step.action, Action::Update(_)))
        {
            let state = step
                .id
                .as_ref()
                .and_then(|id| view.node(id))
                .map(|(node, _)| node.state);
            if matches!(
                state,
                None | Some(
                    MachineState::Failed | MachineState::Terminating | MachineState::Stopped
                )
            ) {
                task.abort();
            }
        }
        let real = view
            .observed
            .nodes
            .iter()
            .filter(|node| !self.unfinished.is_empty() && !is_only_asked_for(&node.id));
        let ids: HashMap<_, _> = real.map(|node| (&node.name, &node.id)).collect();
        for (name, key) in std::mem::take(&mut self.unfinished) {
            match key.strip_prefix("id ").and_then(|id| view.node(id)) {
                _ if planned.contains(&key) || self.busy.contains_key(&key) => {
                    drop(self.unfinished.insert(name, key))
                }
                Some((node, _)) if node.state == MachineState::Stopped => {
                    reporter.progress(&name, Phase::Stopped, "stopped")
                }
                Some((node, _)) if !node.serves(&self.run.desired) && self.run.is_up() => {
                    reporter.progress(&name, Phase::Ready, "left to the autoscaler")
                }
                Some(_) => reporter.progress(&name, Phase::Ready, "ready"),
                None if view
                    .cached
                    .iter()
                    .any(|kept| key == format!("id {}", kept.id)) =>
                {
                    reporter.progress(&name, Phase::Stopped, "stopped")
                }
                None if key.starts_with("id ") => {
                    reporter.progress(&name, Phase::Removed, "removed")
                }
                None => self
                    .unfinished
                    .extend(ids.get(&name).map(|id| (name, format!("id {id}")))),
            }
        }
        self.update_progress(plan, view);
    }

    /// Tells waiting workers what the head can give them, unless its own task is doing that.
    fn update_progress(&self, plan: &Plan, view: &View) {
        if self.is_updating_head() {
            return;
        }
        let head = view
            .head()
            .filter(|(node, _)| node.state == MachineState::Running);
        let action = plan
            .steps
            .iter()
            .find(|step| step.id.as_ref() == head.map(|(node, _)| &node.id))
            .map(|step| step.action);
        let (set_up, started) = match action {
            None | Some(Action::Wait(_) | Action::Refresh | Action::Control) => (true, true),
            Some(Action::Update(work)) => (!work.files && !work.setup, !work.start),
            Some(_) => (false, false),
        };
        let running = head
            .is_some_and(|(node, _)| node.ray == Presence::Alive || !self.run.desired.expects_ray);
        let ip = head
            .filter(|_| action != Some(Action::Replace))
            .and_then(|(_, found)| found.machine.ip())
            .map(str::to_owned);
        let port =
            head.map(|(_, found)| running_ports(self.run.cluster.config(), &found.machine).gcs);
        let token = view.head_files.token.clone();
        self.progress.send_modify(|progress| {
            progress.head_shell = view.head_shell().filter(|_| set_up);
            progress.join_info =
                ip.clone()
                    .zip(port)
                    .filter(|_| started && running)
                    .map(|(ip, port)| JoinInfo {
                        ip,
                        port,
                        token,
                        is_starting: false,
                    });
            progress.head_connection = view.head_shell().filter(|_| ip.is_some());
            progress.head_has_files = head.is_some()
                && (set_up || matches!(action, Some(Action::Update(work)) if !work.files));
            progress.head_has_resolved = false;
            progress.head_ip = ip;
        });
    }
}
