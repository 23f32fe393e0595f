//! The one loop: observe, plan, act. `up` and `down` go round until the plan is empty, and the
//! controller for ever.
//!
//! Steps run as tasks, so a slow node holds up no other. The provider is listed again only when a
//! machine was made or removed, when something is awaited, or now and then as a check.

mod launch;
mod records;
mod review;
mod room;
mod waits;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use raylift_core::manifest::Reach;
use raylift_core::plan::{Action, Goal, Line, Plan, Step, plan};
use raylift_core::scale::Demand;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep_until, timeout_at};

use self::waits::Waits;
use super::approval::Approval;
use super::board::SetupProgress;
use super::create::may_yet_arrive;
use super::failures::Failures;
use super::lock::ClusterLock;
use super::memory::is_only_asked_for;
use super::observe::{ObserveOptions, View};
use super::run::Reconciliation;
use super::site::Location;
use crate::backoff::Backoff;
use crate::event::Phase;
use crate::hosting::Reservation;
use crate::launcher::lock;
use crate::{Error, ErrorKind, Result};

/// While nodes are being set up, how often the provider is asked whether they still exist.
const CHECK_EVERY: Duration = Duration::from_secs(15);
/// How often one step is tried on one node before it counts as going round in circles.
const MAX_TRIES: u32 = 4;

pub(super) struct Outcome {
    /// The last observation of a run that reached its goal.
    pub(super) view: Result<View>,
    pub(super) plan: Vec<Line>,
    pub(super) changed: bool,
    /// A create failed in a way that a stale config cache would explain.
    pub(super) contradicted: bool,
    pub(super) searched: Vec<String>,
}

/// In the controller, how long a step that has failed is left alone.
const FAILED_STEP_RESTS: Duration = Duration::from_secs(5);
/// A zone that has no room for a stopped machine seldom has it a moment later.
const FAILED_POWER_ON_RESTS: Duration = Duration::from_secs(60);

pub(super) struct Round {
    pub(super) plan: Plan,
    /// The lock has just been taken or lost, so nothing was done, and it is time to look again.
    pub(super) stale: bool,
    /// Some node is waited for.
    awaiting: bool,
}

/// Names a step's node: by its machine, or by its name while it has none.
fn key(step: &Step) -> String {
    step.id.as_ref().map_or_else(|| format!("new {}", step.name), |id| format!("id {id}"))
}

pub(super) struct Converge {
    run: Arc<Reconciliation>,
    pub(super) elsewhere: Vec<Arc<Location>>,
    /// Why a place in this computer's record cannot be searched. The others are, before the run fails with it.
    pub(super) unsearched: Option<Error>,
    /// The places that the head lists, and that cannot be searched from here.
    out_of_reach: HashSet<String>,
    approval: Approval,
    pub(super) lock: ClusterLock,
    /// Someone is waiting for the lock, so no new step starts.
    pub(super) yielding: bool,
    /// The mounts cannot be read, so no node can be set up.
    pub(super) lacks_files: bool,
    /// The limit that keeps the controller from adding a machine.
    pub(super) held_back: Option<String>,
    claim: Option<Reservation>,
    /// The controller's failed steps. Unlike `failures`, they are tried again.
    pub(super) setbacks: Vec<(Step, Error)>,
    /// By key and verb, until when a step must not start.
    resting: HashMap<(String, &'static str), Instant>,
    /// The cluster's controller has been paused, before the lock.
    paused_controller: bool,
    /// It has been armed or ended, under the lock.
    told_controller: bool,
    board: watch::Sender<SetupProgress>,
    tasks: JoinSet<Vec<(Step, Result<()>)>>,
    /// By key.
    busy: HashMap<String, (Step, AbortHandle)>,
    tries: HashMap<(String, &'static str), u32>,
    failures: Failures,
    waits: Waits,
    backoff: Backoff,
    first_plan: Option<Vec<Line>>,
    /// The nodes that were worked on and are not yet reported as done, by name.
    unfinished: HashMap<String, String>,
    contradicted: bool,
}

/// A list costs little on this computer.
fn polling(run: &Reconciliation) -> Backoff {
    Backoff::new(Duration::from_millis(30), Duration::from_millis(if run.cluster.is_local() { 250 } else { 2000 }))
}

impl Converge {
    pub(super) fn new(run: Arc<Reconciliation>, elsewhere: Vec<Arc<Location>>) -> Self {
        Self {
            backoff: polling(&run),
            run,
            elsewhere,
            unsearched: None,
            out_of_reach: HashSet::new(),
            approval: Approval::default(),
            lock: ClusterLock::None,
            yielding: false,
            held_back: None,
            claim: None,
            setbacks: Vec::new(),
            resting: HashMap::new(),
            paused_controller: false,
            told_controller: false,
            lacks_files: false,
            board: watch::Sender::default(),
            tasks: JoinSet::new(),
            busy: HashMap::new(),
            tries: HashMap::new(),
            failures: Failures::default(),
            waits: Waits::default(),
            first_plan: None,
            unfinished: HashMap::new(),
            contradicted: false,
        }
    }

    pub(super) async fn finish(mut self) -> Outcome {
        let view = self.rounds().await;
        self.tasks.shutdown().await;
        if self.run.desired.goal == Goal::Down && !self.run.options.dry_run && (view.is_ok() || !self.tries.is_empty())
        {
            self.run.clean_named_hosts(&self.elsewhere).await;
        }
        let (cluster, changed) = (&self.run.cluster, !self.tries.is_empty());
        let journal = cluster.launcher.take_journal();
        if changed {
            // The log is a convenience, and `down` must work on a full disk.
            let _ = cluster.launcher.store.append_events(cluster.name().as_str(), &journal);
        }
        let searched =
            std::iter::once(&cluster.site).chain(&self.elsewhere).map(|site| site.spec.location.clone()).collect();
        Outcome { view, plan: self.first_plan.unwrap_or_default(), changed, contradicted: self.contradicted, searched }
    }

    async fn observe(&mut self) -> Result<View> {
        let run = self.run.clone();
        loop {
            // Once a removal is under way, Ray has nothing more to tell.
            let skip_ray = matches!(run.desired.goal, Goal::Down | Goal::Stop) && !self.tries.is_empty();
            let look = ObserveOptions {
                elsewhere: &self.elsewhere,
                memory: Some(&run.memory),
                skip_ray,
                adopt: run.options.adopt,
                sweep: run.removes(),
                head_only: false,
            };
            let mut view = run.cluster.observe(&look).await?;
            view.observed.controller_due = run.controller_due(&view);
            if let Some(key) = &view.head_files.controller.key {
                *lock(&run.controller_key) = Some(key.clone());
            }
            let synced = view.head_files.applied.as_ref().and_then(|applied| applied.synced.as_ref());
            if synced.is_some_and(|synced| synced.digest != run.scan().digest) {
                view.observed.nodes.iter_mut().for_each(|node| node.behind = true);
            }
            if !self.learn_places(&view) {
                return Ok(view);
            }
        }
    }

    /// Plans, and starts the steps that can start.
    pub(super) async fn round(&mut self, view: &View, demand: Option<&Demand>) -> Result<Round> {
        self.run.cluster.check_is_for(self.run.options.made_for.as_deref(), view)?;
        self.run.cluster.check_is_own(view)?;
        let plan = plan(&self.run.desired, &view.observed, demand);
        self.settle_intents(view);
        self.review(&plan, view);
        let is_open = |step: &&Step| {
            let key = key(step);
            !self.busy.contains_key(&key)
                && !self.failures.contains(&key)
                && !self.resting.contains_key(&(key, step.verb()))
        };
        // A machine that is only asked for can be neither waited for nor removed.
        let is_real = |step: &&Step| !step.id.as_deref().is_some_and(is_only_asked_for);
        let open: Vec<_> = plan.steps.iter().filter(is_open).filter(is_real).collect();
        let mut awaiting = false;
        let stale = self.act(&plan, &open, view, &mut awaiting).await?;
        if !stale && !self.run.options.dry_run {
            awaiting |= self.track_waits(&open);
        }
        Ok(Round { plan, stale, awaiting })
    }

    /// Says whether the plan is stale.
    async fn act(&mut self, plan: &Plan, open: &[&Step], view: &View, awaiting: &mut bool) -> Result<bool> {
        let (run, dry_run) = (self.run.clone(), self.run.options.dry_run);
        let needs_files = |step: &Step| matches!(step.action, Action::Create | Action::Update(_) | Action::Refresh);
        let may_start = |step: &&Step| step.changes() && !self.yielding && !(self.lacks_files && needs_files(step));
        let changes: Vec<_> = open.iter().copied().filter(may_start).collect();
        let changes = if run.keeps() { self.fitting(changes, view) } else { changes };
        // A worker that has joined before its stamp is written is not one to restart, but to wait for.
        let is_joining = |step: &&Step| {
            let node = step.id.as_ref().and_then(|id| view.node(id));
            step.interrupts && !step.head && node.is_some_and(|(node, _)| node.applied.start.is_empty())
        };
        let overlaps = run.is_up() && !dry_run && view.observed.controller_runs && changes.iter().any(is_joining);
        if overlaps && self.take_lock(view, awaiting).await? {
            return Ok(true);
        }
        let blocked = plan.steps.iter().any(|step| step.action == Action::Refuse);
        if !run.keeps() && (blocked || !changes.is_empty() || (dry_run && !plan.steps.is_empty())) {
            self.approval.require(&run, plan, &changes, view, self.lock.is_held()).await?;
        }
        if dry_run || changes.is_empty() {
            return Ok(false);
        }
        // It may hold the lock for as long as a set-up takes. Paused, it lets go, and keeps its autostop.
        if run.ends_scaling() && !std::mem::replace(&mut self.paused_controller, true) {
            run.cluster.pause_controller(view, run.desired.goal).await;
        }
        if self.take_lock(view, awaiting).await? || !self.take_room(plan, &changes, view)? {
            return Ok(true);
        }
        match self.launch(plan, &changes, view).await {
            Err(error) if error.kind == ErrorKind::LockLost => {
                self.lose_lock().await;
                Ok(true)
            }
            other => other.map(|()| false),
        }
    }

    async fn rounds(&mut self) -> Result<View> {
        let (run, started) = (self.run.clone(), Instant::now());
        let mut empty_lists = 0;
        loop {
            let view = self.observe().await?;
            let Round { plan, stale, awaiting } = self.round(&view, None).await?;
            if stale {
                continue;
            }
            if run.options.dry_run {
                self.first_plan = Some(run.lines(&plan));
                self.warn_of_leftovers(&plan, &view);
                return Ok(view);
            }
            let knew_head = self.board.borrow().meeting.is_some();
            let head_failed =
                run.is_up() && plan.steps.iter().any(|step| step.head && self.failures.contains(&key(step)));
            self.board.send_if_modified(|board| head_failed && !std::mem::replace(&mut board.head_failed, true));
            if self.busy.is_empty() && (head_failed || !awaiting) {
                if let Some(error) = self.failures.error() {
                    // A cluster that failed to launch is the one that most needs its autostop.
                    drop(run.arming.lock().await);
                    return Err(self.with_leftovers(error, &view));
                }
                // A create that another run sent may still be on its way into the list.
                empty_lists += 1;
                if run.desired.goal == Goal::Down && (empty_lists < 2 || view.asked < started + run.cluster.list_lag())
                {
                    sleep_until(started + run.cluster.list_lag()).await;
                    continue;
                }
                if run.desired.goal == Goal::Down {
                    run.cluster.clear_trees().await?;
                }
                self.warn_of_leftovers(&plan, &view);
                if let Some(error) = self.unsearched.take() {
                    return Err(self.with_leftovers(error, &view));
                }
                return self.record_success(&view).await.map(|()| view);
            }
            empty_lists = 0;
            let pause = if awaiting { self.backoff.next() } else { CHECK_EVERY };
            let mut board = self.board.subscribe();
            let needs_head = !knew_head && plan.steps.iter().any(|step| run.is_made_for_head(step));
            tokio::select! {
                outcome = self.wait(Instant::now() + pause) => drop(outcome?),
                // Its GCS listens some seconds before its start command ends.
                () = async { drop(board.wait_for(|board| board.meeting.is_some()).await) }, if needs_head => {}
            }
        }
    }

    fn fail(&mut self, step: &Step, error: Error) {
        let (cancelled, keeps) = (error.kind == ErrorKind::Cancelled, self.run.keeps());
        self.unfinished.remove(&step.name);
        let phase = if cancelled && keeps { Phase::Ready } else { Phase::Failed };
        self.run.cluster.launcher.progress(&step.name, phase, error.message.lines().next().unwrap_or_default());
        if keeps {
            let rest = if step.action == Action::Resume { FAILED_POWER_ON_RESTS } else { FAILED_STEP_RESTS };
            self.resting.insert((key(step), step.verb()), Instant::now() + rest);
            self.setbacks.extend((!cancelled).then(|| (step.clone(), error)));
        } else {
            self.failures.insert(&key(step), &step.name, (!cancelled).then_some(error));
        }
    }

    /// Keeps a node of this name from being created for a while.
    pub(super) fn delay_create(&mut self, name: &str, delay: Duration) {
        self.resting.insert((format!("new {name}"), "create"), Instant::now() + delay);
    }

    /// Whether a step is taking this machine away.
    pub(super) fn is_removing(&self, id: &str) -> bool {
        let step = self.busy.get(&format!("id {id}")).map(|(step, _)| step.action);
        matches!(step, Some(Action::Terminate | Action::Retire | Action::Replace))
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.tasks.is_empty()
    }

    /// Lets others change the cluster. No step may be running.
    pub(super) fn release(&mut self) {
        (self.lock, self.yielding, self.claim) = Default::default();
        self.tries.clear();
        lock(&self.run.memory).trust_the_list();
    }

    /// Gives up the set-up of nodes, and lets the calls to the provider end.
    pub(super) async fn wind_down(&mut self) {
        let sets_up = |step: &Step| matches!(step.action, Action::Update(_) | Action::Refresh);
        self.busy.values().filter(|(step, _)| sets_up(step)).for_each(|(_, task)| task.abort());
        while self.is_busy() {
            let outcome = self.wait(Instant::now() + CHECK_EVERY).await;
            self.run.cluster.launcher.tolerate(outcome);
        }
    }

    /// Says whether any of these steps is still worth waiting for.
    fn track_waits(&mut self, open: &[&Step]) -> bool {
        let (launcher, options) = (self.run.cluster.launcher.clone(), self.run.cluster.config().raylift.clone());
        let mut awaiting = false;
        if self.run.keeps() {
            self.waits.retain(&open.iter().map(|step| key(step)).collect());
        }
        for step in open {
            let Action::Wait(what) = step.action else { continue };
            match self.waits.check(&key(step), what, &step.reason, &options) {
                Ok(news) => {
                    awaiting = true;
                    if news {
                        self.unfinished.insert(step.name.clone(), key(step));
                        launcher.progress(&step.name, Phase::Waiting, &step.reason);
                    }
                }
                Err(error) => self.fail(step, error),
            }
        }
        awaiting
    }

    /// Returns at `until`, or once the steps that have ended call for a new plan. Says whether the
    /// provider must be listed for that.
    pub(super) async fn wait(&mut self, until: Instant) -> Result<bool> {
        if self.tasks.is_empty() {
            sleep_until(until).await;
        }
        while let Ok(Some(ended)) = timeout_at(until, self.tasks.join_next_with_id()).await {
            let id = ended.as_ref().map_or_else(tokio::task::JoinError::id, |(id, _)| *id);
            self.busy.retain(|_, (_, task)| task.id() != id);
            self.backoff = polling(&self.run);
            let results = match ended {
                Ok((_, results)) => results,
                Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                Err(_) => return Ok(true),
            };
            // A worker that is set up changes nothing for the others, and a list for each would be quadratic.
            let mut look_again = results.iter().any(|(step, result)| {
                !matches!(step.action, Action::Update(_) | Action::Refresh) || (step.head && result.is_err())
            });
            for (step, result) in results.iter().filter(|(step, _)| step.action == Action::Create) {
                lock(&self.run.memory).answered(&step.name, result.as_ref().is_err_and(may_yet_arrive));
            }
            for (step, error) in results.into_iter().filter_map(|(step, result)| Some((step, result.err()?))) {
                match error.kind {
                    ErrorKind::Local => return Err(error),
                    ErrorKind::LockLost => {
                        self.lose_lock().await;
                        return Ok(true);
                    }
                    // The machine vanished, and the next plan makes another.
                    ErrorKind::NotFound if step.id.is_some() && !self.is_exhausted(&step) && !self.run.keeps() => {
                        look_again = true
                    }
                    _ => {
                        self.contradicted |= step.action == Action::Create
                            && matches!(error.kind, ErrorKind::NotFound | ErrorKind::InvalidConfig);
                        self.fail(&step, error);
                    }
                }
            }
            if look_again {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn is_exhausted(&self, step: &Step) -> bool {
        !self.run.keeps() && self.tries.get(&(step.name.clone(), step.verb())).is_some_and(|tries| *tries >= MAX_TRIES)
    }

    pub(super) async fn lose_lock(&mut self) {
        self.run.cluster.launcher.warn("the cluster's lock was lost, so the plan is made again", None);
        self.tasks.shutdown().await;
        self.busy.clear();
        // Someone else may have changed anything since.
        (self.lock, self.yielding, self.claim, *lock(&self.run.memory)) = Default::default();
    }

    fn leases(&self) -> bool {
        self.run.cluster.site.manifest().reach == Reach::Ssh
    }
}
