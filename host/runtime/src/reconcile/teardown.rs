//! `down` and `stop`: removing machines, or powering them off.

use std::sync::Arc;

use raylift_core::api::{DownRequest, Error, ErrorKind, Removal, Result, UpRequest};
use raylift_core::names::ClusterName;
use raylift_core::plan::{Goal, MachineState, Plan, Step};
use raylift_core::shell::quote;
use raylift_core::text::count;
use tokio::time::{Instant, sleep_until};

use super::Reconciliation;
use super::foreground::{Foreground, Outcome};
use crate::cluster::Cluster;
use crate::cluster::lock::ClusterLock;
use crate::confirm::Confirm;
use crate::location::Location;
use crate::machines::controllers::{
    pause_controller, remove_local_controller, stop_local_controller,
};
use crate::machines::mounts::MountScan;
use crate::machines::observe::View;
use crate::machines::requested::Requests;
use crate::machines::strays::{Strays, find_strays};

/// Removes the cluster from every location in which it has been. It needs no local write.
pub(crate) async fn down(
    cluster: &Cluster,
    request: &DownRequest,
    confirm: Option<&Confirm>,
) -> Result<Removal> {
    let reporter = &cluster.reporter;
    let goal = if request.keeps_head() {
        Goal::Shrink {
            keep_min: request.keep_min_workers,
        }
    } else {
        Goal::Down
    };
    let mut teardown = Teardown::new(cluster, goal, request, confirm, ClusterLock::None);
    let strays = find_strays(cluster, &teardown.foreground.locations.elsewhere)
        .await
        .unwrap_or_else(|error| {
            let error = error.context("cannot look for the cluster's machines in other locations");
            if error.is_retryable() && goal == Goal::Down && !request.dry_run {
                teardown.unsearched = Some(error);
            } else {
                reporter.warn(&error.message, None);
            }
            Strays::default()
        });
    teardown
        .foreground
        .locations
        .elsewhere
        .extend(strays.locations);
    let elsewhere = teardown.foreground.locations.elsewhere.clone();
    let outcome = teardown.finish().await;

    if let (Some(location), Ok(_)) = (strays.same_name_locations.first(), &outcome.view) {
        let message = format!(
            "you have a cluster `{}` at {location}, where this file does not look",
            cluster.name()
        );
        let hint = "it was left running; to remove it, put those settings under `provider` and run `down` again";
        if !strays.has_head {
            return Err(Error::conflict(message, hint));
        }
        reporter.warn(message, Some(hint));
    }
    let failure = outcome.view.as_ref().err();
    if let Some(error) =
        failure.filter(|error| goal != Goal::Down || !request.gives_up_after(error))
    {
        return Err(error.clone());
    }
    let stopped = outcome.view.as_ref().map(stopped_ids).unwrap_or_default();
    if let (Ok(view), false) = (&outcome.view, request.dry_run) {
        stop_counting(cluster, view, goal).await;
    }
    let mut billed = Vec::new();
    if goal == Goal::Down && !request.dry_run {
        if failure.is_none() {
            billed = clean_up(cluster, &elsewhere, &stopped).await;
        }
        if stopped.is_empty() {
            reporter.tolerate(remove_local_controller(cluster).await);
        } else {
            reporter.tolerate(stop_local_controller(cluster).await);
        }
        if stopped.is_empty() || request.forget {
            reporter.tolerate(cluster.forget());
        }
    }
    if !stopped.is_empty() && !request.dry_run {
        warn_of_stopped(cluster, request, stopped.len());
    }
    if let (Ok(view), Goal::Shrink { keep_min: false }, false) =
        (&outcome.view, goal, request.dry_run)
        && pause_controller(cluster, view, goal).await
    {
        reporter.note("the autoscaler adds no worker until the next `up`");
    }
    if let Some(error) = failure {
        cluster.give_up_record(error);
    }
    Ok(Removal {
        stopped,
        billed,
        ..removal(cluster.name(), outcome)
    })
}

/// The machines that `cache_stopped_nodes` keeps.
fn stopped_ids(view: &View) -> Vec<String> {
    let nodes = view.machines.values().map(|found| &found.machine);
    let stopped =
        nodes.filter(|machine| machine.cacheable && machine.state == MachineState::Stopped);
    stopped
        .chain(&view.cached)
        .map(|machine| machine.id.clone())
        .collect()
}

fn warn_of_stopped(cluster: &Cluster, request: &DownRequest, stopped: usize) {
    let machines = count(stopped, "stopped machine");
    let flags = match request.keeps_head() {
        true if request.keep_min_workers => " --keep-min-workers",
        true => " --workers-only",
        false => "",
    };
    let name = quote(cluster.name().as_str());
    cluster.reporter.warn(
        format!("`cache_stopped_nodes` keeps {machines}, whose disks are still billed"),
        Some(&format!(
            "`raylift down {name}{flags} --delete` deletes them"
        )),
    );
}

async fn stop_counting(cluster: &Cluster, view: &View, goal: Goal) {
    if let Some(requests) = Requests::of(cluster) {
        cluster
            .reporter
            .tolerate(requests.end_the_rest(&cluster.location, view, goal).await);
    }
}

/// Removes what the provider made for the cluster, apart from the `kept` machines. Returns what remains and is billed.
async fn clean_up(cluster: &Cluster, elsewhere: &[Arc<Location>], kept: &[String]) -> Vec<String> {
    let mut billed = Vec::new();
    for location in std::iter::once(&cluster.location).chain(elsewhere) {
        if let Some(requests) = Requests::of(cluster) {
            cluster.reporter.tolerate(
                requests
                    .delete_unlisted(location, |machine| {
                        machine.id.iter().all(|id| !kept.contains(id))
                    })
                    .await,
            );
        }
        let outcome = location.provider.clean_up().await;
        let outcome = outcome.map_err(|error| error.context("cannot clean up after the cluster"));
        billed.extend(cluster.reporter.tolerate(outcome).unwrap_or_default());
    }
    billed
}

/// Powers every machine off, and keeps its disks.
pub(crate) async fn stop(
    cluster: &Cluster,
    request: &DownRequest,
    confirm: Option<&Confirm>,
) -> Result<Removal> {
    let outcome = Teardown::new(cluster, Goal::Stop, request, confirm, ClusterLock::None)
        .finish()
        .await;
    let view = outcome.view.as_ref().map_err(Error::clone)?;
    if !request.dry_run {
        stop_counting(cluster, view, Goal::Stop).await;
        cluster
            .reporter
            .tolerate(stop_local_controller(cluster).await);
    }
    Ok(Removal {
        stopped: outcome.view.as_ref().map(stopped_ids).unwrap_or_default(),
        ..removal(cluster.name(), outcome)
    })
}

/// For a controller that ends its own cluster, under the lock that it holds.
pub(crate) async fn end_under_lock(cluster: &Cluster, goal: Goal, held: ClusterLock) -> Result<()> {
    let request = DownRequest {
        delete: goal != Goal::Stop,
        ..DownRequest::default()
    };
    let teardown = Teardown::new(cluster, goal, &request, None, held);
    let view = teardown.finish().await.view?;
    stop_counting(cluster, &view, goal).await;
    if goal == Goal::Down {
        for what in clean_up(cluster, &[], &[]).await {
            cluster
                .reporter
                .warn(format!("this is still billed: {what}"), None);
        }
    }
    Ok(())
}

fn removal(
    name: &ClusterName,
    Outcome {
        changed,
        plan,
        searched,
        left,
        view,
        ..
    }: Outcome,
) -> Removal {
    Removal {
        name: name.to_string(),
        changed,
        plan,
        complete: view.is_ok(),
        left,
        searched,
        ..Removal::default()
    }
}

struct Teardown {
    run: Arc<Reconciliation>,
    foreground: Foreground,
    /// Why a location on record cannot be searched. The others are, before the run fails with it.
    unsearched: Option<Error>,
    has_paused_before_lock: bool,
    has_paused_under_lock: bool,
}

impl Teardown {
    fn new(
        cluster: &Cluster,
        goal: Goal,
        request: &DownRequest,
        confirm: Option<&Confirm>,
        held: ClusterLock,
    ) -> Self {
        let places = cluster.other_locations(false, true);
        let (mut elsewhere, mut unsearched) = (Vec::new(), None);
        for (spec, vacated) in cluster.reporter.tolerate(places).unwrap_or_default() {
            let context = format!(
                "cannot search {}, where the cluster was before",
                spec.location
            );
            match cluster
                .location_at(spec, vacated)
                .map_err(|error| error.context(context))
            {
                Ok(location) => {
                    elsewhere.extend((!location.is_managed()).then(|| Arc::new(location.convert())))
                }
                Err(error) if goal == Goal::Down && !vacated && !request.dry_run => {
                    unsearched = Some(error)
                }
                Err(error) => cluster.reporter.warn(&error.message, None),
            }
        }
        let options = UpRequest {
            dry_run: request.dry_run,
            adopt: request.adopt,
            made_for: request.made_for.clone(),
            ..UpRequest::default()
        };
        let mut desired = cluster.desired(goal, "");
        desired.caches_machines =
            goal == Goal::Stop || (desired.caches_machines && !request.delete);
        let run = Reconciliation::new(
            cluster,
            desired,
            options,
            confirm.cloned(),
            MountScan::default(),
        );
        let foreground = Foreground::new(&run, elsewhere, held);
        Self {
            run,
            foreground,
            unsearched,
            has_paused_before_lock: false,
            has_paused_under_lock: false,
        }
    }

    fn removes_all(&self) -> bool {
        self.run.desired.goal == Goal::Down
    }

    async fn finish(mut self) -> Outcome {
        if self.run.options.dry_run {
            let view = self.foreground.dry_run().await;
            return self.foreground.into_outcome(view);
        }
        let view = self.rounds().await;
        self.foreground.executor.abort_all().await;
        if self.removes_all() && (view.is_ok() || self.foreground.has_acted()) {
            self.run
                .clean_named_hosts(&self.foreground.locations.elsewhere)
                .await;
        }
        self.foreground.into_outcome(view)
    }

    async fn rounds(&mut self) -> Result<View> {
        let (settled, mut empty_lists) = (Instant::now() + self.run.cluster.list_lag(), 0);
        loop {
            let (view, plan) = self.foreground.next_plan().await?;
            let open = self.foreground.open_steps(&plan);
            if self.act(&plan, &open, &view).await? {
                continue;
            }
            let awaiting = self.foreground.track_waits(&open);
            if awaiting || self.foreground.executor.has_steps() {
                empty_lists = 0;
                self.foreground.pause(awaiting).await?;
                continue;
            }
            if let Some(error) = self.foreground.failures.error() {
                return Err(self.with_leftovers(error));
            }
            // A create that another run sent may still be on its way into the list.
            empty_lists += 1;
            if self.removes_all() && (empty_lists < 2 || view.asked < settled) {
                sleep_until(settled).await;
                continue;
            }
            if self.removes_all() {
                self.run.cluster.location.capabilities.clear_trees().await?;
            }
            self.foreground.warn_of_leftovers(&plan, &view);
            return self
                .unsearched
                .take()
                .map_or(Ok(view), |error| Err(self.with_leftovers(error)));
        }
    }

    /// Returns whether the lock has just been taken, which makes the plan stale.
    async fn act(&mut self, plan: &Plan, open: &[&Step], view: &View) -> Result<bool> {
        let (run, changes) = (
            self.run.clone(),
            Vec::from_iter(open.iter().copied().filter(|step| step.changes())),
        );
        let (cluster, goal) = (&run.cluster, run.desired.goal);
        self.foreground.approve(plan, &changes, view).await?;
        if changes.is_empty() {
            return Ok(false);
        }
        // A controller would undo this, and may hold the lock for as long as a set-up takes. Paused, it lets go, and
        // keeps its autostop.
        let ends_scaling = goal != Goal::Shrink { keep_min: true } && !cluster.opened.is_controller;
        if ends_scaling && !std::mem::replace(&mut self.has_paused_before_lock, true) {
            pause_controller(cluster, view, goal).await;
        }
        match self.foreground.executor.take_lock(view).await {
            Ok(true) => return Ok(true),
            Err(error) if error.kind == ErrorKind::Local => return Err(error),
            // A removal goes on without the lock of a head that does not answer.
            Ok(false) | Err(_) => {}
        }
        // A `down` that fails leaves a record to come back to, but does not depend on one.
        let record = cluster.store.record(cluster.name().as_str());
        if record.is_ok_and(|record| record.is_none_or(|record| record.removed)) {
            let _ = cluster.store.save(
                &cluster.location.spec,
                &self.foreground.locations.former_locations(),
            );
        }
        // Again, since an `up` that held the lock may have installed another.
        if ends_scaling && !std::mem::replace(&mut self.has_paused_under_lock, true) {
            pause_controller(cluster, view, goal).await;
        }
        if self.foreground.executor.lock.is_held() {
            // The head may be past answering.
            let _ = self.foreground.stop_rays_autoscaler(view).await;
        }
        self.foreground.start(plan, changes, view);
        Ok(false)
    }

    /// No failure may leave the user thinking that nothing is running.
    fn with_leftovers(&self, error: Error) -> Error {
        if !self.removes_all() {
            return error.context("some nodes may still be running");
        }
        error
            .may_be_running()
            .also_hint("run `down` again once the cause is fixed, or give up on it with `--forget`")
    }
}
