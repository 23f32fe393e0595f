//! What `up` and a teardown have in common: each shows its plan, asks, and ends once the plan is empty.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Phase, Result, RunEnv};
use raylift_core::plan::{Action, Goal, Line, MachineState, Plan, Step, Verb};
use raylift_remote::node::processes::Stop;
use raylift_sys::backoff::Backoff;
use raylift_sys::lock;
use tokio::time::{Instant, sleep_until};

use super::Reconciliation;
use super::approval::Approval;
use super::executor::{Ended, Executor, key};
use super::failures::Failures;
use super::records::OtherLocations;
use crate::cluster::Cluster;
use crate::cluster::lock::ClusterLock;
use crate::location::Location;
use crate::machines::observe::{ObserveOptions, View, observe};
use crate::machines::usage::check_is_own;
use crate::machines::work::check_is_for;

/// While nodes are being set up, how often the provider is asked whether they still exist.
const CHECK_EVERY: Duration = Duration::from_secs(15);
/// Hosts that outlive their cluster are asked one by one, which costs the uplink a few kilobytes for each.
const CHECK_EACH_HOST_EVERY: Duration = Duration::from_millis(500);
/// How often one step is tried on one node before it counts as going round in circles.
const MAX_TRIES: u32 = 4;

pub(crate) struct Outcome {
    /// The last observation of a run that reached its goal.
    pub(crate) view: Result<View>,
    pub(crate) plan: Vec<Line>,
    pub(crate) changed: bool,
    /// A create failed in a way that a stale config cache would explain.
    pub(crate) contradicted: bool,
    pub(crate) searched: Vec<String>,
    pub(crate) left: Vec<String>,
}

pub(super) struct Foreground {
    run: Arc<Reconciliation>,
    pub(super) executor: Executor,
    pub(super) locations: OtherLocations,
    pub(super) failures: Failures,
    approval: Approval,
    /// By node name and verb.
    tries: HashMap<(String, Verb), u32>,
    backoff: Backoff,
    check_every: Duration,
    last_change: Instant,
    first_plan: Option<Vec<Line>>,
    contradicted: bool,
}

/// A list costs little on this machine. A provider with a quiet interval has its waits lengthened by that.
fn polling(cluster: &Cluster) -> Backoff {
    let is_quick = cluster.is_local() || cluster.location.manifest().quiet_list_interval_s > 0;
    Backoff::new(
        Duration::from_millis(30),
        Duration::from_millis(if is_quick { 250 } else { 2000 }),
    )
}

impl Foreground {
    pub(super) fn new(
        run: &Arc<Reconciliation>,
        elsewhere: Vec<Arc<Location>>,
        held: ClusterLock,
    ) -> Self {
        Self {
            run: run.clone(),
            executor: Executor::new(run, held),
            locations: OtherLocations::new(elsewhere),
            failures: Failures::default(),
            approval: Approval::default(),
            tries: HashMap::new(),
            backoff: polling(&run.cluster),
            check_every: CHECK_EVERY,
            last_change: Instant::now(),
            first_plan: None,
            contradicted: false,
        }
    }

    pub(super) fn has_acted(&self) -> bool {
        !self.tries.is_empty()
    }

    async fn observe_everywhere(&mut self) -> Result<View> {
        let run = &self.run;
        loop {
            let options = ObserveOptions {
                elsewhere: &self.locations.elsewhere,
                pending: Some(&run.pending),
                // Once a removal is under way, Ray has nothing more to tell.
                skip_ray: matches!(run.desired.goal, Goal::Down | Goal::Stop) && self.has_acted(),
                adopt: run.options.adopt,
                sweep: run.removes(),
                with_cached: run.removes() && !run.desired.caches_machines,
                head_only: false,
                with_load: false,
            };
            let mut view = observe(&run.cluster, &options).await?;
            view.observed.controller_due = run.controller_due(&view);
            if let Some(key) = &view.head_files.controller.key {
                *lock(&run.controller_key) = Some(key.clone());
            }
            let synced = view
                .head_files
                .applied
                .as_ref()
                .and_then(|applied| applied.synced.as_ref());
            if synced.is_some_and(|synced| synced.digest != run.scan().digest) {
                view.observed
                    .nodes
                    .iter_mut()
                    .for_each(|node| node.behind = true);
            }
            if !self.locations.learn_locations(&run.cluster, &view).await {
                return Ok(view);
            }
        }
    }

    pub(super) async fn next_plan(&mut self) -> Result<(View, Plan)> {
        let (view, run) = (self.observe_everywhere().await?, self.run.clone());
        check_is_for(&run.cluster, run.options.made_for.as_deref(), &view)?;
        check_is_own(&run.cluster, &view)?;
        let hosts = view
            .machines
            .values()
            .filter(|found| found.machine.outlives)
            .count();
        self.check_every = CHECK_EVERY.max(CHECK_EACH_HOST_EVERY * hosts.min(120) as u32);
        let plan = raylift_core::plan::plan(&run.desired, &view.observed, None);
        run.settle_intents(&view, !self.has_acted() && !run.options.dry_run);

        let planned: HashSet<_> = plan.steps.iter().map(key).collect();
        self.failures.retain(|key| planned.contains(key));
        for step in self.open_steps(&plan) {
            if let Some(error) = self.why_hopeless(step, &view) {
                self.fail(step, error);
            }
        }
        self.executor.review(&plan, &view);
        Ok((view, plan))
    }

    fn why_hopeless(&self, step: &Step, view: &View) -> Option<Error> {
        let found = step.id.as_ref().and_then(|id| view.node(id));
        match (step.action, found) {
            (Action::Stuck, Some((_, found))) => Some(found.machine.unavailable(&step.reason)),
            (Action::Stuck, None) => Some(Error::new(ErrorKind::Transient, &step.reason)),
            (Action::Replace, _) if lock(&self.run.pending).created_early.contains(&step.name) => {
                None
            }
            // The successor of a machine that this run has made would most likely fail in the same way.
            (Action::Replace, Some((node, _)))
                if lock(&self.run.pending).created.contains(&node.id) =>
            {
                // One that starts by itself has its digests from the first.
                let was_set_up =
                    !self.run.role(step).self_starting && !node.applied.start.is_empty();
                let creates = self.tries.get(&(step.name.clone(), Verb::Create))?;
                (*creates >= 2 || !was_set_up)
                    .then(|| Error::new(ErrorKind::NodeFailed, &step.reason))
            }
            _ => None,
        }
    }

    /// Those that are neither running nor given up on.
    pub(super) fn open_steps<'a>(&self, plan: &'a Plan) -> Vec<&'a Step> {
        let mut open = self.executor.open_steps(plan);
        open.retain(|step| !self.failures.contains(&key(step)));
        open
    }

    /// Fails unless the changes are allowed, and the user agrees to them.
    pub(super) async fn approve(
        &mut self,
        plan: &Plan,
        changes: &[&Step],
        view: &View,
    ) -> Result<()> {
        let is_refused = plan.steps.iter().any(|step| step.action == Action::Refuse);
        if changes.is_empty() && !is_refused {
            return Ok(());
        }
        self.approval
            .require(&self.run, plan, changes, view, self.executor.lock.is_held())
            .await
    }

    /// Shows the first plan, and changes nothing.
    pub(super) async fn dry_run(&mut self) -> Result<View> {
        let (view, plan) = self.next_plan().await?;
        if !plan.steps.is_empty() {
            let changes: Vec<_> = self
                .open_steps(&plan)
                .into_iter()
                .filter(|step| step.changes())
                .collect();
            self.approval
                .require(&self.run, &plan, &changes, &view, false)
                .await?;
        }
        self.first_plan = Some(self.run.lines(&plan));
        self.warn_of_leftovers(&plan, &view);
        Ok(view)
    }

    /// Ray's own autoscaler must not act on a cluster that raylift is changing.
    pub(super) async fn stop_rays_autoscaler(&self, view: &View) -> Result<()> {
        let head = view
            .head()
            .map(|(_, found)| found)
            .filter(|found| found.is_from_ray());
        let Some((shell, head)) = view.head_shell().zip(head) else {
            return Ok(());
        };
        self.run.cluster.reporter.progress(
            "head",
            Phase::SettingUp,
            "stopping Ray's own autoscaler",
        );
        shell
            .stop(Stop::Monitor, &head.ray_identity(0), RunEnv::Container)
            .await
    }

    pub(super) fn start(&mut self, plan: &Plan, mut steps: Vec<&Step>, view: &View) {
        self.first_plan.get_or_insert_with(|| self.run.lines(plan));
        steps.retain(|step| {
            let gives_up = self.is_exhausted(step)
                && !matches!(step.action, Action::Terminate | Action::Suspend);
            if gives_up {
                let message = format!("`{}` does not last: {}", step.verb(), step.reason);
                self.fail(step, Error::new(ErrorKind::NodeFailed, message));
            } else {
                *self
                    .tries
                    .entry((step.name.clone(), step.verb()))
                    .or_default() += 1;
            }
            !gives_up
        });
        self.executor.start(&steps, view);
    }

    fn is_exhausted(&self, step: &Step) -> bool {
        self.tries
            .get(&(step.name.clone(), step.verb()))
            .is_some_and(|tries| *tries >= MAX_TRIES)
    }

    fn fail(&mut self, step: &Step, error: Error) {
        self.executor.report_failure(step, Phase::Failed, &error);
        self.failures.insert(
            &key(step),
            &step.name,
            (error.kind != ErrorKind::Cancelled).then_some(error),
        );
    }

    /// Returns whether any of these steps is still worth waiting for.
    pub(super) fn track_waits(&mut self, open: &[&Step]) -> bool {
        let (awaiting, overdue) = self.executor.track_waits(open);
        overdue
            .into_iter()
            .for_each(|(step, error)| self.fail(&step, error));
        awaiting
    }

    /// Returns when it is time for a new plan. That is soon while something is `awaited`.
    pub(super) async fn pause(&mut self, awaited: bool) -> Result<()> {
        let wait = if awaited {
            self.backoff.next_wait()
        } else {
            self.check_every
        };
        let until = Instant::now()
            + self
                .run
                .cluster
                .polite_wait(wait, self.last_change.elapsed());
        if !self.executor.has_tasks() {
            sleep_until(until).await;
        }
        while let Some(Ended {
            failures,
            mut changed_the_list,
        }) = self.executor.next_ended(until).await?
        {
            (self.backoff, self.last_change) = (polling(&self.run.cluster), Instant::now());
            for (step, error) in failures {
                // The machine has vanished, and the next plan makes another.
                if error.kind == ErrorKind::NotFound
                    && step.id.is_some()
                    && !self.is_exhausted(&step)
                {
                    changed_the_list = true;
                    continue;
                }
                let is_about_config =
                    matches!(error.kind, ErrorKind::NotFound | ErrorKind::InvalidConfig);
                self.contradicted |= step.action == Action::Create && is_about_config;
                self.fail(&step, error);
            }
            if changed_the_list {
                break;
            }
        }
        Ok(())
    }

    pub(crate) fn warn_of_leftovers(&self, plan: &Plan, view: &View) {
        let reporter = &self.run.cluster.reporter;
        plan.deferred
            .iter()
            .for_each(|edit| reporter.warn(edit, None));
        for reason in &view.unreached {
            reporter.warn(
                format!("a host that the file no longer names may still be running Ray: {reason}"),
                None,
            );
        }
        let unreached = view
            .observed
            .nodes
            .iter()
            .filter(|node| node.state == MachineState::Unknown && self.run.is_up());
        unreached
            .filter_map(|node| node.reason.as_ref())
            .for_each(|reason| reporter.warn(reason, None));
    }

    /// The executor's tasks must have ended.
    pub(super) fn into_outcome(self, view: Result<View>) -> Outcome {
        let (cluster, changed) = (&self.run.cluster, self.has_acted());
        if changed {
            cluster.keep_journal();
        } else {
            cluster.reporter.take_journal();
        }
        let locations = std::iter::once(&cluster.location).chain(&self.locations.elsewhere);
        let searched = locations
            .map(|location| location.spec.location.clone())
            .collect();
        Outcome {
            view,
            plan: self.first_plan.unwrap_or_default(),
            changed,
            contradicted: self.contradicted,
            left: lock(&self.run.left_behind).iter().cloned().collect(),
            searched,
        }
    }
}
