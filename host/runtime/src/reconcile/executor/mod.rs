//! Runs the steps of plans as tasks, so that a slow node holds up no other.

mod launch;
mod review;

use std::collections::HashMap;
use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Phase, Result};
use raylift_core::manifest::Reach;
use raylift_core::plan::{Action, Plan, Step};
use raylift_sys::lock;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinError, JoinSet};
use tokio::time::{Instant, timeout_at};

use super::Reconciliation;
use super::progress::SetupProgress;
use super::waits::Waits;
use crate::cluster::lock::{ClusterLock, lease, lock_locally};
use crate::machines::observe::View;
use crate::machines::pending::{PendingChanges, is_only_asked_for};

/// Names a step's node: by its machine, or by its name while it has none.
pub(crate) fn key(step: &Step) -> String {
    step.id
        .as_ref()
        .map_or_else(|| format!("new {}", step.name), |id| format!("id {id}"))
}

pub(crate) struct Executor {
    run: Arc<Reconciliation>,
    pub(crate) lock: ClusterLock,
    pub(crate) progress: watch::Sender<SetupProgress>,
    pub(crate) waits: Waits,
    tasks: JoinSet<Vec<(Step, Result<()>)>>,
    /// By key.
    busy: HashMap<String, (Step, AbortHandle)>,
    /// The nodes that were worked on and are not yet reported as done, by name.
    unfinished: HashMap<String, String>,
}

/// The outcome of one task.
#[derive(Default)]
pub(crate) struct Ended {
    pub(crate) failures: Vec<(Step, Error)>,
    /// The provider must be listed again before the next plan.
    pub(crate) changed_the_list: bool,
}

impl Executor {
    pub(crate) fn new(run: &Arc<Reconciliation>, lock: ClusterLock) -> Self {
        Self {
            run: run.clone(),
            lock,
            progress: watch::Sender::default(),
            waits: Waits::default(),
            tasks: JoinSet::new(),
            busy: HashMap::new(),
            unfinished: HashMap::new(),
        }
    }

    pub(crate) fn has_tasks(&self) -> bool {
        !self.tasks.is_empty()
    }

    pub(crate) fn has_steps(&self) -> bool {
        !self.busy.is_empty()
    }

    /// The step that is running on a node, by the node's key.
    pub(crate) fn running(&self, key: &str) -> Option<&Step> {
        self.busy.get(key).map(|(step, _)| step)
    }

    pub(crate) fn is_updating_head(&self) -> bool {
        self.busy
            .values()
            .any(|(step, _)| step.head && matches!(step.action, Action::Update(_)))
    }

    /// Whether workers can be told which head to join.
    pub(crate) fn knows_head(&self) -> bool {
        self.progress.borrow().join_info.is_some()
    }

    /// The steps that no task is working on. A machine that is only asked for can be neither waited for nor removed.
    pub(crate) fn open_steps<'a>(&self, plan: &'a Plan) -> Vec<&'a Step> {
        let is_open = |step: &&Step| {
            !self.busy.contains_key(&key(step))
                && !step.id.as_deref().is_some_and(is_only_asked_for)
        };
        plan.steps.iter().filter(is_open).collect()
    }

    /// Whether the lock is a lease on the head, and not one on this machine.
    pub(crate) fn leases(&self) -> bool {
        self.run.cluster.location.manifest().reach == Reach::Ssh
    }

    /// Returns whether it has just taken the lock, which makes any plan stale. A lease needs a running head.
    pub(crate) async fn take_lock(&mut self, view: &View) -> Result<bool> {
        if self.lock.is_held() {
            return Ok(false);
        }
        let head_is_busy = self.busy.values().any(|(step, _)| step.head);
        self.lock = match view.head_shell().filter(|_| !head_is_busy) {
            _ if !self.leases() => lock_locally(&self.run.cluster).await?,
            Some(head) => lease(&self.run.cluster, &head).await?,
            None => return Ok(false),
        };
        lock(&self.run.pending).forget_tags();
        Ok(true)
    }

    pub(crate) async fn lose_lock(&mut self) {
        self.run.cluster.reporter.warn(
            "the cluster's lock was lost, so the plan is made again",
            None,
        );
        self.abort_all().await;
        self.lock = ClusterLock::None;
        // Someone else may have changed anything since.
        *lock(&self.run.pending) = PendingChanges::default();
    }

    pub(crate) async fn abort_all(&mut self) {
        self.tasks.shutdown().await;
        self.busy.clear();
    }

    /// Gives up the set-up of nodes. Calls to the provider go on.
    pub(crate) fn abort_setups(&self) {
        let setups = self
            .busy
            .values()
            .filter(|(step, _)| matches!(step.action, Action::Update(_) | Action::Refresh));
        setups.for_each(|(_, task)| task.abort());
    }

    /// Tells the user that a step has ended without doing its work.
    pub(crate) fn report_failure(&mut self, step: &Step, phase: Phase, error: &Error) {
        self.unfinished.remove(&step.name);
        self.run.cluster.reporter.progress(
            &step.name,
            phase,
            error.message.lines().next().unwrap_or_default(),
        );
    }

    /// Returns whether any of these steps is still worth waiting for, and those that have waited too long.
    pub(crate) fn track_waits(&mut self, open: &[&Step]) -> (bool, Vec<(Step, Error)>) {
        let (cluster, mut awaiting, mut overdue) = (&self.run.cluster, false, Vec::new());
        for &step in open {
            let Action::Wait(what) = step.action else {
                continue;
            };
            match self
                .waits
                .check(&key(step), what, &step.reason, &cluster.config().raylift)
            {
                Ok(is_news) => {
                    awaiting = true;
                    if is_news {
                        self.unfinished.insert(step.name.clone(), key(step));
                        cluster
                            .reporter
                            .progress(&step.name, Phase::Waiting, &step.reason);
                    }
                }
                Err(error) => overdue.push((step.clone(), error)),
            }
        }
        (awaiting, overdue)
    }

    /// The next task to end. None at `until`, or at once if none is running. A fault of this machine is an error.
    pub(crate) async fn next_ended(&mut self, until: Instant) -> Result<Option<Ended>> {
        let Ok(Some(joined)) = timeout_at(until, self.tasks.join_next_with_id()).await else {
            return Ok(None);
        };
        let id = joined.as_ref().map_or_else(JoinError::id, |(id, _)| *id);
        self.busy.retain(|_, (_, task)| task.id() != id);
        let results = match joined {
            Ok((_, results)) => results,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            Err(_) => {
                return Ok(Some(Ended {
                    changed_the_list: true,
                    ..Ended::default()
                }));
            }
        };
        for (step, result) in results
            .iter()
            .filter(|(step, _)| step.action == Action::Create)
        {
            lock(&self.run.pending).answered(
                &step.name,
                result.as_ref().is_err_and(Error::may_yet_arrive),
            );
        }
        let mut ended = Ended::default();
        for (step, result) in results {
            // A worker that is set up changes nothing for the others, and a list for each would be quadratic.
            let only_sets_up = matches!(step.action, Action::Update(_) | Action::Refresh);
            ended.changed_the_list |= !only_sets_up || (step.head && result.is_err());
            match result {
                Ok(()) => {}
                Err(error) if error.kind == ErrorKind::Local => return Err(error),
                Err(error) if error.kind == ErrorKind::LockLost => {
                    self.lose_lock().await;
                    return Ok(Some(Ended {
                        changed_the_list: true,
                        ..ended
                    }));
                }
                Err(error) => ended.failures.push((step, error)),
            }
        }
        Ok(Some(ended))
    }
}
