//! Carrying out the controller's plans. It asks nobody, and tries a failed step again after a while.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Event, Phase, Result};
use raylift_core::plan::{Action, Goal, Line, Plan, Step, Verb, Work};
use raylift_core::scale::Demand;
use raylift_sys::lock;
use tokio::time::{Instant, sleep_until};

use super::Reconciliation;
use super::executor::{Ended, Executor, key};
use super::teardown::end_under_lock;
use crate::cluster::lock::ClusterLock;
use crate::hosting::quota::Reservation;
use crate::machines::observe::View;
use crate::machines::usage::{adds_a_machine, reserve_quota};

/// How long a step that has failed is left alone.
const RETRY_STEP_AFTER: Duration = Duration::from_secs(5);
/// A zone that has no capacity for a stopped machine seldom has it a moment later.
const RETRY_POWER_ON_AFTER: Duration = Duration::from_secs(60);

pub(crate) struct Autoscale {
    run: Arc<Reconciliation>,
    executor: Executor,
    /// By key and verb, until when a step must not start.
    delayed: HashMap<(String, Verb), Instant>,
    /// The steps that have failed since they were last taken.
    failed: Vec<(Step, Error)>,
    reservation: Option<Reservation>,
    /// The tenant's limit that keeps it from adding a machine.
    held_back: Option<String>,
    /// It has started a step since it took the lock.
    has_acted: bool,
}

pub(crate) struct Decided {
    pub(crate) plan: Plan,
    /// Someone is waiting for the lock, so no step was started.
    pub(crate) yielded: bool,
    pub(crate) held_back: Option<String>,
}

impl Autoscale {
    pub(crate) fn new(run: &Arc<Reconciliation>) -> Self {
        Self {
            run: run.clone(),
            executor: Executor::new(run, ClusterLock::None),
            delayed: HashMap::new(),
            failed: Vec::new(),
            reservation: None,
            held_back: None,
            has_acted: false,
        }
    }

    /// Plans, and starts the steps that can start. Without the mounted files, no node can be set up.
    /// None where it has just taken the lock or lost a race for quota, and must observe again.
    pub(crate) async fn round(
        &mut self,
        view: &View,
        demand: &Demand,
        has_files: bool,
    ) -> Result<Option<Decided>> {
        let yielded = self.executor.lock.is_wanted().await?;
        let plan = raylift_core::plan::plan(&self.run.desired, &view.observed, Some(demand));
        self.run
            .settle_intents(view, !self.has_acted && self.holds_lock());
        self.delayed.retain(|_, until| Instant::now() < *until);
        self.executor
            .progress
            .send_if_modified(|progress| std::mem::take(&mut progress.head_failed));
        self.executor.review(&plan, view);

        let mut open = self.executor.open_steps(&plan);
        open.retain(|step| !self.delayed.contains_key(&(key(step), step.verb())));
        let needs_files = |step: &Step| {
            matches!(
                step.action,
                Action::Create | Action::Update(_) | Action::Refresh
            )
        };
        let may_start =
            |step: &&Step| step.changes() && !yielded && (has_files || !needs_files(step));
        let changes = self.within_quota(open.iter().copied().filter(may_start).collect(), view);
        if !changes.is_empty() {
            if self.executor.take_lock(view).await? {
                return Ok(None);
            }
            match reserve_quota(&self.run.cluster, view, changes.iter().copied(), false) {
                Err(error) if error.kind == ErrorKind::Quota => return Ok(None),
                reserved => self.reservation = reserved?.or(self.reservation.take()),
            }
            let changes = self.executor.startable(&changes, |_| false);
            self.announce(&changes);
            self.has_acted |= !changes.is_empty();
            self.executor.start(&changes, view);
        }
        self.executor
            .waits
            .retain(&open.iter().map(|step| key(step)).collect());
        for (step, error) in self.executor.track_waits(&open).1 {
            self.fail(step, error);
        }
        Ok(Some(Decided {
            plan,
            yielded,
            held_back: self.held_back.clone(),
        }))
    }

    /// The changes without the machines for which the tenant has no quota.
    fn within_quota<'a>(&mut self, changes: Vec<&'a Step>, view: &View) -> Vec<&'a Step> {
        let cluster = &self.run.cluster;
        let Some(hosting) = &cluster.hosting else {
            return changes;
        };
        let (mut added, others): (Vec<_>, Vec<_>) =
            changes.into_iter().partition(|step| adds_a_machine(step));
        let refusal =
            |count: usize| reserve_quota(cluster, view, added[..count].iter().copied(), true).err();
        let fitting =
            Vec::from_iter(1..=added.len()).partition_point(|count| refusal(*count).is_none());
        let refusal = (fitting < added.len())
            .then(|| refusal(fitting + 1))
            .flatten();
        if let Some(error) = refusal.as_ref().filter(|_| self.held_back.is_none()) {
            (hosting.audit)(cluster.name().as_str(), Err(error));
        }
        self.held_back = refusal.map(|error| error.message.clone());
        added.truncate(fitting);
        [others, added].concat()
    }

    fn announce(&self, steps: &[&Step]) {
        // Setting up a new worker is no decision of its own.
        let is_decision =
            |step: &&Step| !matches!(step.action, Action::Update(Work { first: true, .. }));
        let (cluster, plan) = (
            &self.run.cluster,
            Line::all(steps.iter().copied().filter(is_decision)),
        );
        if plan.is_empty() {
            return;
        }
        if let Some(hosting) = &cluster.hosting {
            let lines: Vec<_> = plan
                .iter()
                .map(|line| format!("{} {}: {line}", line.action, line.nodes.join(" ")))
                .collect();
            (hosting.audit)(cluster.name().as_str(), Ok(lines.join("; ")));
        }
        cluster.reporter.emit(Event::Decision { plan });
    }

    /// Starts every step of a plan that is not about demand. The lock must be held.
    pub(crate) fn start_plan(&mut self, plan: &Plan, view: &View) {
        let steps: Vec<_> = plan.steps.iter().collect();
        self.executor.review(plan, view);
        self.executor
            .progress
            .send_modify(|progress| progress.head_failed = false);
        self.announce(&steps);
        self.has_acted = true;
        self.executor.start(&steps, view);
    }

    pub(crate) fn is_starting_head(&self) -> bool {
        self.executor.is_updating_head()
    }

    fn fail(&mut self, step: Step, error: Error) {
        // Workers are waiting for it.
        self.executor
            .progress
            .send_modify(|progress| progress.head_failed |= step.head);
        // A worker that Ray will not give up stays as it is.
        let is_cancelled = error.kind == ErrorKind::Cancelled;
        self.executor.report_failure(
            &step,
            if is_cancelled {
                Phase::Ready
            } else {
                Phase::Failed
            },
            &error,
        );
        let delay = if step.action == Action::Resume {
            RETRY_POWER_ON_AFTER
        } else {
            RETRY_STEP_AFTER
        };
        self.delayed
            .insert((key(&step), step.verb()), Instant::now() + delay);
        if !is_cancelled {
            self.failed.push((step, error));
        }
    }

    pub(crate) fn take_failed(&mut self) -> Vec<(Step, Error)> {
        std::mem::take(&mut self.failed)
    }

    /// Keeps a node of this name from being created for a while.
    pub(crate) fn delay_create(&mut self, name: &str, delay: Duration) {
        self.delayed.insert(
            (format!("new {name}"), Verb::Create),
            Instant::now() + delay,
        );
    }

    /// Returns at `until`, or once the steps have ended. The result returns whether the provider must be listed again.
    pub(crate) async fn pause(&mut self, until: Instant) -> Result<bool> {
        if !self.is_busy() {
            sleep_until(until).await;
        }
        while let Some(Ended {
            failures,
            changed_the_list,
        }) = self.executor.next_ended(until).await?
        {
            failures
                .into_iter()
                .for_each(|(step, error)| self.fail(step, error));
            if !self.holds_lock() {
                self.reservation = None;
            }
            if changed_the_list {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Gives up the set-up of nodes, and lets the calls to the provider end.
    pub(crate) async fn wind_down(&mut self) {
        self.executor.abort_setups();
        while self.is_busy() {
            let outcome = self.pause(Instant::now() + RETRY_STEP_AFTER).await;
            self.run.cluster.reporter.tolerate(outcome);
        }
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.executor.has_tasks()
    }

    /// Whether a step is taking this machine away.
    pub(crate) fn is_removing(&self, id: &str) -> bool {
        let action = self
            .executor
            .running(&format!("id {id}"))
            .map(|step| step.action);
        matches!(
            action,
            Some(Action::Terminate | Action::Retire | Action::Replace)
        )
    }

    pub(crate) fn holds_lock(&self) -> bool {
        self.executor.lock.is_held()
    }

    /// Returns whether it has just taken the lock.
    pub(crate) async fn take_lock(&mut self, view: &View) -> Result<bool> {
        self.executor.take_lock(view).await
    }

    pub(crate) async fn lose_lock(&mut self) {
        self.executor.lose_lock().await;
        self.reservation = None;
    }

    /// Lets others change the cluster. No step may be running.
    pub(crate) fn release(&mut self) {
        (self.executor.lock, self.reservation, self.has_acted) = (ClusterLock::None, None, false);
        lock(&self.run.pending).trust_the_list();
    }

    /// Removes or stops the whole cluster, or removes its workers.
    pub(crate) async fn end_cluster(&mut self, goal: Goal) -> Result<()> {
        end_under_lock(&self.run.cluster, goal, self.executor.lock.clone()).await
    }
}
