//! `up` and `start`: making the machines match the cluster file.

use std::sync::Arc;
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Phase, Result, Summary, UpRequest};
use raylift_core::config::controller::Autoscaler;
use raylift_core::plan::{Action, Awaiting, Desired, Goal, Origin, Plan, Step, Work};
use raylift_core::shell::quote;
use raylift_core::text::count;
use raylift_plugin::machine::Prepared;

use super::Reconciliation;
use super::bundle::compress_binary_ahead;
use super::executor::key;
use super::foreground::{Foreground, Outcome};
use super::install::ControllerInstaller;
use super::update::is_booting;
use crate::cluster::Cluster;
use crate::cluster::lock::ClusterLock;
use crate::confirm::Confirm;
use crate::hosting::quota::Reservation;
use crate::load::Purpose;
use crate::load::prepare::prepare_again;
use crate::machines::controllers::{require_controller, while_in_use};
use crate::machines::mounts::scan_mounts;
use crate::machines::observe::{ObserveOptions, View, observe, recorded_locations};
use crate::machines::status::status_of;
use crate::machines::usage::reserve_quota;

/// Makes the cluster match its file. On one that does, it changes nothing.
pub(crate) async fn up(
    cluster: &Cluster,
    request: &UpRequest,
    confirm: Option<&Confirm>,
) -> Result<Summary> {
    if request.no_wait {
        require_controller(cluster, "`--no-wait`")?;
    }
    let mut outcome = converge(cluster, request.clone(), confirm).await?;
    if outcome.contradicted
        && let Some(prepared) = prepare_again(cluster, Purpose::Launch, confirm.cloned()).await?
    {
        // What is not destructive has been agreed to already.
        let again = converge(
            &prepared,
            UpRequest {
                for_command: true,
                ..request.clone()
            },
            confirm,
        )
        .await?;
        outcome = Outcome {
            plan: outcome.plan,
            changed: true,
            ..again
        };
    }
    Ok(Summary::new(
        outcome.changed,
        outcome.plan,
        status_of(cluster, &outcome.view?).await,
    ))
}

/// The cluster and the flags with which `start` runs `up`: as it was launched from this machine, or else as its file says.
pub(crate) async fn as_launched(
    cluster: &Cluster,
    request: UpRequest,
) -> Result<(Cluster, UpRequest)> {
    if observe(cluster, &ObserveOptions::LIST)
        .await?
        .head()
        .is_none()
    {
        let message = format!("cluster `{}` has no head to start", cluster.name());
        return Err(Error::new(ErrorKind::NotFound, message).hint("make it with `raylift up`"));
    }
    let Some(spec) = cluster
        .recorded()
        .filter(|spec| spec.location == cluster.location.spec.location)
    else {
        return Ok((cluster.clone(), request));
    };
    if spec.config.json() != cluster.location.spec.config.json() {
        cluster
            .reporter
            .note("the file has changed since the launch; `up` applies that");
    }
    let request = spec.flags.apply_to(request);
    Ok((
        cluster.at(cluster.location_at(spec, false)?.convert()),
        request,
    ))
}

async fn converge(
    cluster: &Cluster,
    mut request: UpRequest,
    confirm: Option<&Confirm>,
) -> Result<Outcome> {
    let prepared = cluster.location.spec.prepared.as_ref();
    if let Some(error) = prepared.and_then(Prepared::launch_error) {
        return Err(error.context(&cluster.location.provider.label));
    }
    request.disable_usage_stats |= cluster
        .recorded()
        .is_some_and(|spec| spec.flags.disable_usage_stats);
    let scan = scan_mounts(cluster).await?;
    let goal = Goal::Up {
        restart: request.restart,
        rerun_setup: request.rerun_setup,
    };
    // Before it is set up, a worker has the controller's own key only if the controller has created it.
    let controller_creates = request.no_wait
        && cluster.location.installs_controller_key()
        && cluster.autoscaler() == Autoscaler::Head;
    let no_wait = request.no_wait && !controller_creates;
    let desired = Desired {
        no_wait,
        controller_creates,
        ..cluster.desired(goal, &scan.digest)
    };
    let run = Reconciliation::new(cluster, desired, request, confirm.cloned(), scan);
    let foreground = Foreground::new(
        &run,
        recorded_locations(cluster, true, false)?,
        ClusterLock::None,
    );
    let up = Up {
        run,
        foreground,
        reservation: None,
        has_installed_controller: false,
    };
    Ok(while_in_use(cluster, up.finish()).await)
}

struct Up {
    run: Arc<Reconciliation>,
    foreground: Foreground,
    /// A tenant's quota for the whole plan.
    reservation: Option<Reservation>,
    has_installed_controller: bool,
}

/// What a round has come to.
enum Round {
    /// The lock has just been taken or lost, so the plan is stale.
    Stale,
    /// A new head does not answer yet.
    AwaitsHead,
    Started,
}

impl Up {
    async fn finish(mut self) -> Outcome {
        let view = if self.run.options.dry_run {
            self.foreground.dry_run().await
        } else {
            self.rounds().await
        };
        self.foreground.executor.abort_all().await;
        self.foreground.into_outcome(view)
    }

    async fn rounds(&mut self) -> Result<View> {
        loop {
            let (view, plan) = self.foreground.next_plan().await?;
            let open = self.foreground.open_steps(&plan);
            let round = self.act(&plan, &open, &view).await;
            let awaits_head = match round.map_err(|error| self.after_acting(error, &view))? {
                Round::Stale => continue,
                Round::AwaitsHead => true,
                Round::Started => false,
            };
            let awaiting = self.foreground.track_waits(&open) || awaits_head;

            let Foreground {
                executor, failures, ..
            } = &self.foreground;
            let head_failed = plan
                .steps
                .iter()
                .any(|step| step.head && failures.contains(&key(step)));
            executor.progress.send_if_modified(|progress| {
                head_failed && !std::mem::replace(&mut progress.head_failed, true)
            });
            if !executor.has_steps() && (head_failed || !awaiting) {
                return self.conclude(&plan, view).await;
            }
            let needs_head = !executor.knows_head()
                && plan
                    .steps
                    .iter()
                    .any(|step| self.run.is_made_for_head(step));
            let mut progress = executor.progress.subscribe();
            tokio::select! {
                outcome = self.foreground.pause(awaiting) => outcome?,
                // Its GCS listens some seconds before its start command ends.
                () = async { drop(progress.wait_for(|progress| progress.join_info.is_some()).await) }, if needs_head => {}
            }
        }
    }

    async fn conclude(&mut self, plan: &Plan, view: View) -> Result<View> {
        if let Some(error) = self.foreground.failures.error() {
            // A cluster that failed to launch is the one that most needs its autostop.
            drop(self.run.installing.lock().await);
            return Err(self.with_leftovers(error, &view));
        }
        self.foreground.warn_of_leftovers(plan, &view);
        let has_moved = !self.foreground.locations.elsewhere.is_empty();
        self.run
            .record_success(&self.foreground.executor.lock, has_moved, &view)
            .await?;
        Ok(view)
    }

    async fn act(&mut self, plan: &Plan, open: &[&Step], view: &View) -> Result<Round> {
        let changes: Vec<_> = open.iter().copied().filter(|step| step.changes()).collect();
        // A worker that the controller has joined before its digest is written is not one to restart, but to wait for.
        let is_joining = |step: &&Step| {
            let node = step.id.as_ref().and_then(|id| view.node(id));
            step.interrupts
                && !step.head
                && node.is_some_and(|(node, _)| node.applied.start.is_empty())
        };
        let overlaps = view.observed.controller_runs && changes.iter().any(is_joining);
        if overlaps && let Round::Stale = self.take_lock(view).await? {
            return Ok(Round::Stale);
        }
        self.foreground.approve(plan, &changes, view).await?;
        if changes.is_empty() {
            return Ok(Round::Started);
        }
        let round = self.take_lock(view).await?;
        if let Round::Stale = round {
            return Ok(round);
        }
        self.reservation =
            reserve_quota(&self.run.cluster, view, &plan.steps, false)?.or(self.reservation.take());

        // Until there is a head to hold the lock, the names of machines make these safe.
        let needs_no_lock = |step: &Step| {
            matches!(step.action, Action::Create | Action::Resume)
                || (step.head && step.action == Action::Replace)
        };
        let changes = self.foreground.executor.startable(&changes, needs_no_lock);
        if changes.is_empty() {
            return Ok(round);
        }
        match self.before_changes(&changes, view).await {
            Err(error) if error.kind == ErrorKind::LockLost => {
                self.foreground.executor.lose_lock().await;
                return Ok(Round::Stale);
            }
            outcome => outcome?,
        }
        self.foreground.start(plan, changes, view);
        Ok(round)
    }

    async fn take_lock(&mut self, view: &View) -> Result<Round> {
        let (cluster, executor) = (&self.run.cluster, &mut self.foreground.executor);
        match executor.take_lock(view).await {
            Ok(true) => Ok(Round::Stale),
            Ok(false) => Ok(Round::Started),
            Err(error) if !executor.leases() => Err(error),
            Err(error)
                if view
                    .head()
                    .is_some_and(|(_, head)| is_booting(head, &error)) =>
            {
                let waited = executor.waits.check(
                    "lease",
                    Awaiting::Machine,
                    &error.message,
                    &cluster.config().raylift,
                );
                match waited {
                    Ok(true) => {
                        cluster
                            .reporter
                            .progress("head", Phase::Connecting, &error.message)
                    }
                    Ok(false) => {}
                    Err(late) => return Err(super::waits::with_likely_causes(cluster, late).await),
                }
                Ok(Round::AwaitsHead)
            }
            Err(error) => Err(self.with_leftovers(error.context("node `head`"), view)),
        }
    }

    /// What must be on record, or stopped, before a change.
    async fn before_changes(&mut self, changes: &[&Step], view: &View) -> Result<()> {
        let (run, held) = (&self.run, self.foreground.executor.lock.clone());
        let former = self.foreground.locations.former_locations();
        run.cluster.store.save(&run.spec(), &former)?;
        if view.observed.controller_due.is_some() && !self.foreground.has_acted() {
            compress_binary_ahead(&run.cluster, &view.head_files.controller);
        }
        if !held.is_held() {
            return Ok(());
        }
        let stopped = self.foreground.stop_rays_autoscaler(view).await;
        if view.gcs.is_some() {
            stopped?;
        }
        run.record_on_head(&held, view, &former, false).await?;

        // At once, so that autostop covers a run that is killed. The last step tells of any failure.
        let is_due = view.observed.controller_due.is_some()
            && !std::mem::replace(&mut self.has_installed_controller, true);
        if is_due && changes.iter().all(|step| step.action != Action::Control) {
            let (installer, mut installed) = (
                ControllerInstaller::new(run, view, &held),
                run.installing.clone().lock_owned().await,
            );
            // With no autostop to hurry for, the mounts have the uplink first, since every node waits for them.
            let options = &run.cluster.config().raylift;
            let copies_to_head = |step: &&Step| {
                step.head && matches!(step.action, Action::Update(Work { files: true, .. }))
            };
            let yields = options.autostop.is_none()
                && !run.options.one_job
                && changes.iter().any(copies_to_head);
            let limit = if yields {
                options.command_timeout()
            } else {
                Duration::ZERO
            };
            let mut progress = self.foreground.executor.progress.subscribe();
            self.foreground.executor.start_aside(async move {
                let has_files =
                    progress.wait_for(|progress| progress.head_has_files || progress.head_failed);
                drop(tokio::time::timeout(limit, has_files).await);
                *installed = installer
                    .install()
                    .await
                    .inspect_err(|error| tracing::debug!("{error}"))
                    .is_ok();
            });
        }
        Ok(())
    }

    fn after_acting(&self, error: Error, view: &View) -> Error {
        match self.foreground.has_acted() {
            true => self.with_leftovers(error, view),
            false => error,
        }
    }

    /// No failure may leave the user thinking that nothing is running. A cluster for one job is removed next.
    fn with_leftovers(&self, error: Error, view: &View) -> Error {
        let left = view
            .observed
            .nodes
            .iter()
            .filter(|node| node.origin != Origin::Unconfirmed)
            .count();
        if left == 0 || self.run.options.one_job {
            return error;
        }
        let (nodes, name) = (count(left, "node"), quote(self.run.cluster.name().as_str()));
        let keeps_any = view.observed.nodes.iter().any(|node| node.cacheable);
        let delete = if keeps_any { " --delete" } else { "" };
        error.also_hint(&format!(
            "{nodes} left running: `up` again does only what is missing, and `raylift down {name}{delete}` removes the cluster"
        ))
    }
}
