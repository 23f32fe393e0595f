//! Starting a plan's steps as tasks.

use raylift_core::api::{Phase, Result};
use raylift_core::plan::{Action, Goal, Step, Work};
use raylift_remote::node::setup::Guard;
use raylift_sys::lock;

use super::{Executor, key};
use crate::cluster::lock::ClusterLock;
use crate::machines::observe::{LocatedMachine, View};
use crate::reconcile::install::ControllerInstaller;
use crate::reconcile::update::Update;

fn steps_of(batch: &[(Step, LocatedMachine)]) -> Vec<Step> {
    batch.iter().map(|(step, _)| step.clone()).collect()
}

impl Executor {
    fn spawn(
        &mut self,
        steps: Vec<Step>,
        task: impl Future<Output = Result<Vec<Result<()>>>> + Send + 'static,
    ) {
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
        let Some((node, found)) = step.id.as_ref().and_then(|id| view.node(id)) else {
            return;
        };
        if step.head && work.start {
            // Workers that joined the Ray that this replaces must join again.
            lock(&self.run.pending).touched.clear();
        }
        let update = Update {
            run: self.run.clone(),
            lock: self.lock.clone(),
            progress: self.progress.clone(),
            step: step.clone(),
            work,
            found: found.clone(),
            applied: node.applied.clone(),
            cluster_id: view.cluster_id.clone(),
            scan: self.run.scan(),
        };
        self.spawn(
            vec![step.clone()],
            async move { Ok(vec![update.apply().await]) },
        );
    }

    fn create(&mut self, steps: Vec<Step>, view: &View) {
        let (run, cluster_id, join_info) = (
            self.run.clone(),
            view.cluster_id.clone(),
            self.progress.borrow().join_info.clone(),
        );
        for step in steps.iter().filter(|step| run.is_made_for_head(step)) {
            let early = &mut lock(&run.pending).created_early;
            match join_info.as_ref().is_some_and(|head| head.is_starting) {
                true => early.insert(step.name.clone()),
                false => early.remove(&step.name),
            };
        }
        for step in steps.iter().filter(|_| run.is_autoscaling()) {
            lock(&run.pending).ask_for(&step.name, run.identity_tags(step, &cluster_id));
        }
        self.spawn(steps.clone(), async move {
            Ok(run
                .create(&steps, &cluster_id, join_info.as_ref())
                .await?
                .into_iter()
                .map(|id| id.map(drop))
                .collect())
        });
    }

    /// Starts the steps that the provider takes as one batch.
    fn batch(&mut self, action: Action, batch: Vec<(Step, LocatedMachine)>, view: &View) {
        let head = view.head().map(|(node, _)| &node.id);
        let loses_head =
            action != Action::Resume && batch.iter().any(|(step, _)| step.id.as_ref() == head);
        // There is nobody to tell when all of Ray goes.
        let (run, gcs) = (
            self.run.clone(),
            view.gcs
                .clone()
                .filter(|_| !loses_head && self.run.desired.goal != Goal::Down),
        );
        let head = view.head_shell().filter(|_| gcs.is_some());
        self.spawn(steps_of(&batch), async move {
            match action {
                Action::Terminate => Ok(run.remove(&batch, gcs.as_ref(), head.as_ref()).await),
                _ => run.power(action == Action::Resume, &batch).await,
            }
        });
        // The lease goes with the head, once the task has ended.
        if loses_head && self.leases() {
            self.lock = ClusterLock::None;
        }
    }

    /// The steps that can start now. Without the lock, those are only the ones that `needs_no_lock` allows.
    pub(crate) fn startable<'a>(
        &self,
        steps: &[&'a Step],
        needs_no_lock: impl Fn(&Step) -> bool,
    ) -> Vec<&'a Step> {
        let head = self.progress.borrow().join_info.clone();
        // A worker that has given up on a slow head is created again only once that has started.
        let has_head = |step: &Step| {
            head.as_ref().is_some_and(|head| {
                !head.is_starting || !lock(&self.run.pending).created_early.contains(&step.name)
            })
        };
        let can_start = |step: &&Step| {
            (self.lock.is_held() || needs_no_lock(step))
                && (has_head(step) || !self.run.is_made_for_head(step))
        };
        steps.iter().copied().filter(can_start).collect()
    }

    pub(crate) fn start(&mut self, steps: &[&Step], view: &View) {
        let (run, mut creates) = (self.run.clone(), Vec::new());
        let mut batches =
            [Action::Terminate, Action::Suspend, Action::Resume].map(|action| (action, Vec::new()));
        for &step in steps {
            let mut add = |batch: usize, phase, doing| {
                run.cluster.reporter.progress(&step.name, phase, doing);
                let found = step.id.as_ref().and_then(|id| view.node(id));
                batches[batch]
                    .1
                    .extend(found.map(|(_, found)| (step.clone(), found.clone())));
            };
            match step.action {
                Action::Update(work) => self.update(step, work, view),
                Action::Refresh => self.update(
                    step,
                    Work {
                        files: true,
                        ..Work::default()
                    },
                    view,
                ),
                Action::Control => {
                    let installer = ControllerInstaller::new(&run, view, &self.lock);
                    self.spawn(vec![step.clone()], async move {
                        Ok(vec![installer.finish().await])
                    });
                }
                Action::Create => {
                    run.cluster
                        .reporter
                        .progress(&step.name, Phase::Creating, "creating");
                    creates.push(step.clone());
                }
                // A worker that leaves the cluster is drained like one that is terminated.
                Action::Suspend if !step.head && run.desired.goal != Goal::Stop => {
                    add(0, Phase::Stopping, "powering off")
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
    }

    /// Starts work that belongs to no step.
    pub(crate) fn start_aside(&mut self, work: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(async move {
            work.await;
            Vec::new()
        });
    }
}
