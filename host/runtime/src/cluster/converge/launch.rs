//! Starting a plan's steps: the lock first, then the tasks.

use raylift_core::plan::{Action, Awaiting, Goal, Line, Plan, Step, Work};

use super::{Converge, key};
use crate::cluster::controller::ControllerInstaller;
use crate::cluster::lock::ClusterLock;
use crate::cluster::observe::{LocatedMachine, View};
use crate::cluster::update::{Update, is_booting};
use crate::event::{Event, Phase};
use crate::launcher::lock;
use crate::node::setup::Guard;
use crate::{Error, ErrorKind, Result};

fn steps_of(batch: &[(Step, LocatedMachine)]) -> Vec<Step> {
    batch.iter().map(|(step, _)| step.clone()).collect()
}

impl Converge {
    /// Says whether the plan is stale, as it is after any wait for the lock. `awaiting` is set while
    /// a new head does not answer yet.
    pub(in crate::cluster) async fn take_lock(&mut self, view: &View, awaiting: &mut bool) -> Result<bool> {
        let run = self.run.clone();
        if self.lock.is_held() {
            return Ok(false);
        }
        if !self.leases() {
            self.lock = run.cluster.lock_locally().await?;
            return Ok(true);
        }
        let leaving = self.busy.values().any(|(step, _)| step.head);
        let (Some((_, found)), Some(shell), false) = (view.head(), view.head_shell(), leaving) else {
            return Ok(false);
        };
        match run.cluster.lease(&shell).await {
            Ok(lease) => self.lock = lease,
            // Only a removal goes on without the lock of a head that does not answer.
            Err(error) if run.removes() && error.kind != ErrorKind::Local => return Ok(false),
            Err(error) if run.keeps() => return Err(error),
            Err(error) if is_booting(found, &error) => {
                if self.waits.check("lease", Awaiting::Machine, &error.message, &run.cluster.config().raylift)? {
                    run.cluster.launcher.progress("head", Phase::Connecting, &error.message);
                }
                *awaiting = true;
                return Ok(false);
            }
            Err(error) => return Err(self.with_leftovers(error.context("node `head`"), view)),
        }
        Ok(true)
    }

    fn may_start(&self, step: &Step) -> bool {
        let needs_head = self.run.is_made_for_head(step);
        let makes_way =
            matches!(step.action, Action::Create | Action::Resume) || (step.head && step.action == Action::Replace);
        let unlocked = (makes_way && self.run.is_up()) || self.run.removes();
        (self.lock.is_held() || unlocked) && !(needs_head && self.board.borrow().meeting.is_none())
    }

    fn spawn(&mut self, steps: Vec<Step>, task: impl Future<Output = Result<Vec<Result<()>>>> + Send + 'static) {
        let (lock, ended) = (self.lock.clone(), steps.clone());
        let handle = self.tasks.spawn(async move {
            let results = async { lock.confirm().await.and(Ok(task))?.await }
                .await
                .unwrap_or_else(|error| vec![Err(error); ended.len()]);
            ended.into_iter().zip(results).collect()
        });
        for step in steps {
            self.unfinished.insert(step.name.clone(), key(&step));
            self.busy.insert(key(&step), (step, handle.clone()));
        }
    }

    fn update(&mut self, step: &Step, work: Work, view: &View) {
        let Some((node, found)) = step.id.as_ref().and_then(|id| view.node(id)) else { return };
        if step.head && work.start {
            // Workers that joined the Ray that this replaces must join again.
            lock(&self.run.memory).touched.clear();
        }
        let update = Update {
            run: self.run.clone(),
            lock: self.lock.clone(),
            board: self.board.clone(),
            step: step.clone(),
            work,
            found: found.clone(),
            applied: node.applied.clone(),
            cluster_id: view.cluster_id.clone(),
            scan: self.run.scan(),
        };
        self.spawn(vec![step.clone()], async move { Ok(vec![update.apply().await]) });
    }

    fn create(&mut self, steps: Vec<Step>, view: &View) {
        let (run, cluster_id, meeting) =
            (self.run.clone(), view.cluster_id.clone(), self.board.borrow().meeting.clone());
        for step in steps.iter().filter(|_| run.keeps()) {
            lock(&run.memory).ask_for(&step.name, run.identity_tags(step, &cluster_id));
        }
        self.spawn(steps.clone(), async move {
            Ok(run.create(&steps, &cluster_id, meeting.as_ref()).await?.into_iter().map(|id| id.map(drop)).collect())
        });
    }

    /// Starts the steps that the provider takes as one batch.
    fn batch(&mut self, action: Action, batch: Vec<(Step, LocatedMachine)>, view: &View) {
        let head = view.head().map(|(node, _)| &node.id);
        let loses_head = action != Action::Resume && batch.iter().any(|(step, _)| step.id.as_ref() == head);
        // There is nobody to tell when all of Ray goes.
        let (run, gcs) =
            (self.run.clone(), view.gcs.clone().filter(|_| !loses_head && self.run.desired.goal != Goal::Down));
        self.spawn(steps_of(&batch), async move {
            match action {
                Action::Terminate => Ok(run.remove(&batch, gcs.as_ref()).await),
                _ => run.power(action == Action::Resume, &batch).await,
            }
        });
        // The lease goes with the head, once the task has ended.
        if loses_head && self.leases() {
            self.lock = ClusterLock::None;
        }
    }

    pub(super) async fn launch(&mut self, plan: &Plan, changes: &[&Step], view: &View) -> Result<()> {
        let changes: Vec<_> = changes.iter().copied().filter(|step| self.may_start(step)).collect();
        let (run, launcher) = (self.run.clone(), self.run.cluster.launcher.clone());
        if changes.is_empty() {
            return Ok(());
        } else if !run.keeps() {
            self.before_changes(&changes, view).await?;
            self.first_plan.get_or_insert_with(|| run.lines(plan));
        } else {
            // Setting up a new worker is no decision of its own.
            let decided =
                changes.iter().copied().filter(|step| !matches!(step.action, Action::Update(Work { first: true, .. })));
            if let plan @ [_, ..] = &Line::all(decided)[..] {
                let words = |line: &Line| format!("{} {}: {line}", line.action, line.nodes.join(" "));
                launcher.witness(run.cluster.name(), Ok(plan.iter().map(words).collect::<Vec<_>>().join("; ")));
                launcher.emit(Event::Decision { plan: plan.to_vec() });
            }
        }
        let mut creates = Vec::new();
        let mut batches = [Action::Terminate, Action::Suspend, Action::Resume].map(|action| (action, Vec::new()));
        for step in changes {
            if self.is_exhausted(step) && !matches!(step.action, Action::Terminate | Action::Suspend) {
                let message = format!("`{}` does not last: {}", step.verb(), step.reason);
                self.fail(step, Error::new(ErrorKind::NodeFailed, message));
                continue;
            }
            *self.tries.entry((step.name.clone(), step.verb())).or_default() += 1;
            let mut add = |batch: usize, phase, doing| {
                launcher.progress(&step.name, phase, doing);
                batches[batch].1.extend(
                    step.id.as_ref().and_then(|id| view.node(id)).map(|(_, found)| (step.clone(), found.clone())),
                );
            };
            match step.action {
                Action::Update(work) => self.update(step, work, view),
                Action::Refresh => self.update(step, Work { files: true, ..Work::default() }, view),
                Action::Control => {
                    let arming = ControllerInstaller::new(&run, view, &self.lock);
                    self.spawn(vec![step.clone()], async move { Ok(vec![arming.finish().await]) });
                }
                Action::Create => {
                    launcher.progress(&step.name, Phase::Creating, "creating");
                    creates.push(step.clone());
                }
                Action::Suspend => add(1, Phase::Stopping, "powering off"),
                Action::Resume => add(2, Phase::Creating, "powering on"),
                _ => add(0, Phase::Removing, "removing"),
            }
        }
        if !creates.is_empty() {
            self.create(creates, view);
        }
        for (action, batch) in batches.into_iter().filter(|(_, batch)| !batch.is_empty()) {
            self.batch(action, batch, view);
        }
        Ok(())
    }
}
