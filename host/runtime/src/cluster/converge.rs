//! The one loop: observe, plan, act, and again until the plan is empty.
//!
//! Steps run as tasks, so a slow node holds up no other. The provider is listed again only when a
//! machine was made or removed, when something is awaited, or now and then as a check.

mod launch;
mod review;
mod waits;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use raylift_core::manifest::Reach;
use raylift_core::plan::{Action, Goal, Line, Step, plan};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep_until, timeout_at};

use self::waits::Waits;
use super::approval::Approval;
use super::board::Board;
use super::failures::Failures;
use super::lock::Lock;
use super::observe::{Look, View};
use super::run::Run;
use super::site::Site;
use crate::event::Phase;
use crate::launcher::lock;
use crate::plugin::provider::Backoff;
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

/// Names a step's node: by its machine, or by its name while it has none.
fn key(step: &Step) -> String {
    step.id.as_ref().map_or_else(|| format!("new {}", step.name), |id| format!("id {id}"))
}

pub(super) struct Converge {
    run: Arc<Run>,
    elsewhere: Vec<Arc<Site>>,
    approval: Approval,
    lock: Lock,
    board: watch::Sender<Board>,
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

fn polling() -> Backoff {
    Backoff::new(Duration::from_millis(30), Duration::from_secs(2))
}

impl Converge {
    pub(super) fn new(run: Arc<Run>, elsewhere: Vec<Arc<Site>>) -> Self {
        Self {
            run,
            elsewhere,
            approval: Approval::default(),
            lock: Lock::None,
            board: watch::Sender::default(),
            tasks: JoinSet::new(),
            busy: HashMap::new(),
            tries: HashMap::new(),
            failures: Failures::default(),
            waits: Waits::default(),
            backoff: polling(),
            first_plan: None,
            unfinished: HashMap::new(),
            contradicted: false,
        }
    }

    pub(super) async fn finish(mut self) -> Outcome {
        let view = self.rounds().await;
        self.tasks.shutdown().await;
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
            let skip_ray = run.desired.goal == Goal::Down && !self.tries.is_empty();
            let look = Look {
                elsewhere: &self.elsewhere,
                memory: Some(&run.memory),
                skip_ray,
                adopt: run.options.adopt,
                sweep: !run.is_up(),
                head_only: false,
            };
            let view = run.cluster.observe(&look).await?;
            if !self.learn_places(&view) {
                return Ok(view);
            }
        }
    }

    async fn rounds(&mut self) -> Result<View> {
        let (run, started) = (self.run.clone(), Instant::now());
        let mut empty_lists = 0;
        loop {
            let view = self.observe().await?;
            let plan = plan(&run.desired, &view.observed);
            self.settle_intents(&view);
            self.review(&plan, &view);
            let open: Vec<_> = plan
                .steps
                .iter()
                .filter(|step| !self.busy.contains_key(&key(step)) && !self.failures.contains(&key(step)))
                .collect();
            let changes: Vec<_> = open.iter().copied().filter(|step| step.changes()).collect();

            let blocked = plan.steps.iter().any(|step| step.action == Action::Refuse);
            if blocked || !changes.is_empty() || (run.options.dry_run && !plan.steps.is_empty()) {
                self.approval.require(&run, &plan, &changes, &view).await?;
            }
            if run.options.dry_run {
                self.first_plan = Some(plan.lines());
                self.warn_of_leftovers(&plan, &view);
                return Ok(view);
            }
            let mut awaiting = false;
            if !changes.is_empty() {
                if self.take_lock(&view, &mut awaiting).await? {
                    continue;
                }
                match self.launch(&plan, &changes, &view).await {
                    Err(error) if error.kind == ErrorKind::LockLost => {
                        self.lose_lock().await;
                        continue;
                    }
                    other => other?,
                }
            }
            awaiting |= self.track_waits(&open);

            let head_failed =
                run.is_up() && plan.steps.iter().any(|step| step.head && self.failures.contains(&key(step)));
            self.board.send_if_modified(|board| head_failed && !std::mem::replace(&mut board.head_failed, true));
            if self.busy.is_empty() && (head_failed || !awaiting) {
                if let Some(error) = self.failures.error() {
                    return Err(self.with_leftovers(error, &view));
                }
                // A create that another run sent may still be on its way into the list.
                empty_lists += 1;
                if run.desired.goal == Goal::Down && (empty_lists < 2 || view.asked < started + run.cluster.list_lag())
                {
                    sleep_until(started + run.cluster.list_lag()).await;
                    continue;
                }
                self.warn_of_leftovers(&plan, &view);
                return self.record_success(&view).await.map(|()| view);
            }
            empty_lists = 0;
            self.wait(awaiting).await?;
        }
    }

    fn fail(&mut self, step: &Step, error: Error) {
        self.unfinished.remove(&step.name);
        self.run.cluster.launcher.progress(&step.name, Phase::Failed, error.message.lines().next().unwrap_or_default());
        self.failures.insert(&key(step), &step.name, Some(error).filter(|error| error.kind != ErrorKind::Cancelled));
    }

    /// Says whether any of these steps is still worth waiting for.
    fn track_waits(&mut self, open: &[&Step]) -> bool {
        let (launcher, options) = (self.run.cluster.launcher.clone(), self.run.cluster.config().raylift.clone());
        let mut awaiting = false;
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

    /// Returns when it is time to look again.
    async fn wait(&mut self, awaiting: bool) -> Result<()> {
        let until = Instant::now() + if awaiting { self.backoff.next() } else { CHECK_EVERY };
        if self.tasks.is_empty() {
            sleep_until(until).await;
        }
        while let Ok(Some(ended)) = timeout_at(until, self.tasks.join_next_with_id()).await {
            let id = ended.as_ref().map_or_else(tokio::task::JoinError::id, |(id, _)| *id);
            self.busy.retain(|_, (_, task)| task.id() != id);
            self.backoff = polling();
            let results = match ended {
                Ok((_, results)) => results,
                Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                Err(_) => return Ok(()),
            };
            // A worker that is set up changes nothing for the others, and a list for each would be quadratic.
            let mut look_again = results
                .iter()
                .any(|(step, result)| !matches!(step.action, Action::Update(_)) || (step.head && result.is_err()));
            for (step, error) in results.into_iter().filter_map(|(step, result)| Some((step, result.err()?))) {
                match error.kind {
                    ErrorKind::Local => return Err(error),
                    ErrorKind::LockLost => {
                        self.lose_lock().await;
                        return Ok(());
                    }
                    // The machine vanished, and the next plan makes another.
                    ErrorKind::NotFound if step.id.is_some() && !self.is_exhausted(&step) => look_again = true,
                    _ => {
                        self.contradicted |= step.action == Action::Create
                            && matches!(error.kind, ErrorKind::NotFound | ErrorKind::InvalidConfig);
                        self.fail(&step, error);
                    }
                }
            }
            if look_again {
                break;
            }
        }
        Ok(())
    }

    fn is_exhausted(&self, step: &Step) -> bool {
        self.tries.get(&(step.name.clone(), step.verb())).is_some_and(|tries| *tries >= MAX_TRIES)
    }

    async fn lose_lock(&mut self) {
        self.run.cluster.launcher.warn("the cluster's lock was lost, so the plan is made again", None);
        self.tasks.shutdown().await;
        self.busy.clear();
        // Someone else may have changed anything since.
        (self.lock, *lock(&self.run.memory)) = Default::default();
    }

    fn leases(&self) -> bool {
        self.run.cluster.site.manifest().reach == Reach::Ssh
    }
}
