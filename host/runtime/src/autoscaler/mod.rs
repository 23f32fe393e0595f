//! The controller's loop. It reads Ray's demand several times a second, and lists the provider only
//! now and then. It holds the cluster's lock only while it changes something.

mod activity;
mod ending;
mod history;
mod job;
mod observe;
pub(crate) mod process;
mod report;
mod restart;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use raylift_core::api::{Error, ErrorKind, Result, UpRequest};
use raylift_core::autostop::AutostopTimer;
use raylift_core::health::{Health, LiveNode, Reactions, STEADY_AFTER};
use raylift_core::plan::{Action, Awaiting, Goal, MachineState, Node, Plan, Presence, plan};
use raylift_core::scale::{Demand, HostResources};
use raylift_core::tags;
use raylift_core::time::Now;
use raylift_ray::gcs::Gcs;
use raylift_ray::gcs::autoscaler::{ResourceState, host_resources};
use raylift_ray::proto;
use raylift_sys::backoff::{Backoff, jittered};
use raylift_sys::{VERSION, files, lock, unix_time};
use serde_json::json;
use tokio::time::{Instant, sleep};

use self::activity::ActivityWatch;
use self::history::JobHistory;
use self::job::JobKeeper;
use self::restart::Restarts;
use crate::cluster::Cluster;
use crate::controller::{ControllerConfig, ControllerReport, FALLBACK, read_json};
use crate::machines::activity::commands_on;
use crate::machines::head::HeadFiles;
use crate::machines::mounts::MountScan;
use crate::machines::observe::{LocatedMachine, MachineList, View};
use crate::reconcile::Reconciliation;
use crate::reconcile::autoscale::Autoscale;

/// It grows by a millisecond for each node, since a reading holds them all.
const TICK: Duration = Duration::from_millis(250);
const LIST_EVERY: Duration = Duration::from_secs(30);
/// While the head is not ready or something has failed, and between looks at synced files.
const RETRY_EVERY: Duration = Duration::from_secs(5);
/// How often the head's disk is checked again for a worker whose job files did not fit.
const CHECK_ROOM_EVERY: Duration = Duration::from_secs(60);
const MAX_AVOIDED: usize = 100;

pub(crate) struct Controller {
    run: Arc<Reconciliation>,
    config: ControllerConfig,
    directory: PathBuf,
    autoscale: Autoscale,
    health: Health,
    timer: AutostopTimer,
    activity: ActivityWatch,
    job: JobKeeper,
    history: JobHistory,
    restarts: Restarts,
    started: Instant,
    /// The last list, and why there is no newer one.
    listed: Option<MachineList>,
    list_error: Option<Error>,
    next_list: Instant,
    polling: Backoff,
    head_files: HeadFiles,
    gcs: Option<Gcs>,
    last_change: Instant,
    /// The expiring workers of which Ray has been told.
    drained: HashSet<String>,
    last_scan: Option<Instant>,
    /// The mounts cannot be read, so no node can be set up.
    lacks_files: bool,
    last_command_check: Instant,
    empty_since: Option<Instant>,
    reported: Option<(Instant, proto::AutoscalingState)>,
    report: ControllerReport,
    written: Option<ControllerReport>,
}

/// Why the controller changes nothing.
enum Trouble {
    HeadNotReady(&'static str),
    Other(String),
}

fn live_nodes<'a>(view: &'a View, state: &ResourceState) -> Vec<LiveNode<'a>> {
    let by_id: HashMap<_, _> = state.alive().map(|host| (&host.node_id, host)).collect();
    let live = |(node, found): (&'a Node, &LocatedMachine)| {
        let hosts = || found.ray_ids.iter().filter_map(|id| by_id.get(id).copied());
        let is_draining = hosts().any(|host| host.status == proto::DRAINING);
        LiveNode {
            node,
            hosts: hosts().map(host_resources).collect(),
            is_draining,
        }
    };
    view.observed
        .nodes
        .iter()
        .zip(view.machines.values())
        .filter(|(node, _)| node.ray == Presence::Alive)
        .map(live)
        .collect()
}

async fn may_be_dead(found: &LocatedMachine) -> bool {
    match found.shell(0) {
        Some(shell) => {
            shell.transport.recall_failure().is_err()
                || shell.has_lost_raylet().await.unwrap_or(true)
        }
        None => false,
    }
}

enum Flow {
    After(Duration),
    Finished,
}

fn polling() -> Backoff {
    Backoff::new(Duration::from_millis(100), RETRY_EVERY)
}

impl Controller {
    pub(crate) fn new(cluster: &Cluster, config: ControllerConfig, directory: &Path) -> Self {
        let (desired, options) = (
            cluster.desired(Goal::Autoscale, &config.files),
            config.spec.flags.apply_to(UpRequest::default()),
        );
        let run = Reconciliation::new(cluster, desired, options, None, MountScan::default());
        let earlier =
            read_json::<ControllerReport>(&directory.join("notes.json")).unwrap_or_default();
        let born = fs_err::read_to_string(directory.join("born"))
            .ok()
            .and_then(|text| text.trim().parse().ok());
        let rule = config
            .autostop
            .or(directory.join("one-job").exists().then_some(FALLBACK));
        Self {
            autoscale: Autoscale::new(&run),
            health: Health::new(earlier.failures),
            timer: AutostopTimer::new(rule, born.unwrap_or_else(unix_time), earlier.meter),
            activity: ActivityWatch::new(directory),
            job: JobKeeper::new(directory),
            history: JobHistory::new(directory),
            restarts: Restarts::default(),
            started: Instant::now(),
            report: ControllerReport {
                autostop: rule,
                ..ControllerReport::default()
            },
            directory: directory.to_owned(),
            listed: None,
            list_error: None,
            next_list: Instant::now(),
            polling: polling(),
            head_files: HeadFiles::default(),
            gcs: None,
            last_change: Instant::now(),
            drained: HashSet::new(),
            last_scan: None,
            lacks_files: false,
            last_command_check: Instant::now(),
            empty_since: None,
            reported: None,
            written: None,
            run,
            config,
        }
    }

    fn now(&self) -> Now {
        Now {
            uptime: self.started.elapsed(),
            unix: unix_time(),
        }
    }

    pub(crate) async fn run(mut self) {
        let reporter = self.run.cluster.reporter.clone();
        reporter.note(format!(
            "the autoscaler has started (raylift {}, process {})",
            VERSION,
            std::process::id()
        ));
        while self.directory.join("order.json").exists() {
            let pause = match self.round().await {
                Ok(Flow::Finished) => return self.clean_up().await,
                Ok(Flow::After(pause)) => pause,
                Err(error) if error.kind == ErrorKind::LockLost => {
                    self.autoscale.lose_lock().await;
                    self.next_list = Instant::now();
                    TICK
                }
                Err(error) => {
                    self.set_trouble(Some(Trouble::Other(error.message.clone())));
                    self.report.hint = error.hint.clone();
                    self.poll_within(RETRY_EVERY);
                    self.release_when_settled();
                    RETRY_EVERY / 2
                }
            };
            self.write_report();
            // They are in the controller's own log.
            reporter.take_journal();
            let shortest = self
                .run
                .cluster
                .hosting
                .as_ref()
                .filter(|_| pause >= TICK)
                .map(|hosting| jittered(hosting.controllers.shortest_pause()));
            match self
                .autoscale
                .pause(Instant::now() + pause.max(shortest.unwrap_or_default()))
                .await
            {
                Ok(false) => {}
                Ok(true) => (self.next_list, self.polling) = (Instant::now(), polling()),
                Err(error) => {
                    reporter.warn(&error.message, None);
                    sleep(RETRY_EVERY).await;
                    self.next_list = Instant::now();
                }
            }
        }
    }

    fn list_within(&mut self, wait: Duration) {
        self.next_list = self.next_list.min(Instant::now() + wait);
    }

    /// For a wait that may go on for long.
    fn poll_within(&mut self, wait: Duration) {
        self.list_within(
            self.run
                .cluster
                .polite_wait(wait, self.last_change.elapsed()),
        );
    }

    /// Ray then places no more work on them, and ends each once it is idle.
    async fn drain_expiring(&mut self, view: &View) {
        self.drained.retain(|id| view.machines.contains_key(id));
        let Some(gcs) = &self.gcs else { return };
        for (node, found) in view.observed.nodes.iter().zip(view.machines.values()) {
            if !node.expiring || node.ray != Presence::Alive || self.drained.contains(&node.id) {
                continue;
            }
            let drain = |id: &'_ Vec<u8>| {
                let id = id.clone();
                async move { gcs.drain(&id, true, "its time is nearly up").await }
            };
            if join_all(found.ray_ids.iter().map(drain))
                .await
                .iter()
                .all(Result::is_ok)
            {
                let note = format!(
                    "`{}` takes no new work, since its time is nearly up",
                    node.name
                );
                self.run.cluster.reporter.note(note);
                self.drained.insert(node.id.clone());
            }
        }
    }

    fn set_trouble(&mut self, trouble: Option<Trouble>) {
        self.report.awaits_head = matches!(trouble, Some(Trouble::HeadNotReady(_)));
        let trouble = trouble.map(|trouble| match trouble {
            Trouble::HeadNotReady(why) => why.to_owned(),
            Trouble::Other(why) => why,
        });
        let reporter = &self.run.cluster.reporter;
        match &trouble {
            _ if trouble == self.report.trouble => {}
            Some(why) => reporter.waiting(format!("the autoscaler is held back: {why}")),
            None => reporter.note("the autoscaler is running"),
        }
        (self.report.trouble, self.report.hint) = (trouble, None);
    }

    fn write_report(&mut self) {
        self.report.failures = self.health.recent_failures().to_vec();
        self.report.meter = self.timer.meter;
        (self.report.autostop, self.report.deferred) = (self.timer.rule, self.job.deferred());
        self.report.ends_at = self.timer.ends_at(self.report.ends_at, self.now());
        if self.written.as_ref() != Some(&self.report) && self.directory.exists() {
            files::write_cache(
                &self.directory.join("notes.json"),
                json!(self.report).to_string().as_bytes(),
            );
            self.written = Some(self.report.clone());
        }
    }

    /// Keeps the workers that run a command, or hold the only copy of a job's files, from counting as idle.
    async fn keep_busy_workers(&mut self, view: &View, demand: &mut Demand) {
        let (busy, holding): (Vec<_>, Vec<_>) = {
            let pending = &mut lock(&self.run.pending);
            pending
                .holding_files
                .retain(|_, checked| checked.elapsed() < CHECK_ROOM_EVERY);
            (
                pending.running_commands.iter().cloned().collect(),
                pending.holding_files.keys().cloned().collect(),
            )
        };
        for id in busy.iter().chain(&holding) {
            let hosts = demand.hosts.get_mut(id).into_iter().flatten();
            hosts.for_each(|host_resources| host_resources.idle = None);
        }
        let is_due = self.last_command_check.elapsed() >= RETRY_EVERY;
        for id in busy {
            if is_due && !commands_on(view.machines.get(&id)).await.may_be_running() {
                lock(&self.run.pending).running_commands.remove(&id);
            }
        }
        if is_due {
            self.last_command_check = Instant::now();
        }
    }

    /// Ray goes on listing a dead worker for a while, as an idle one. Before a type with a minimum is scaled down, its
    /// workers are asked whether they still run, so that the dead are not kept in place of the living.
    async fn discount_dead_workers(&self, view: &View, demand: &mut Demand) {
        let desired = &self.run.desired;
        let keeps_some = |node_type: &String| {
            desired
                .workers
                .iter()
                .any(|role| role.min > 0 && role.node_type == *node_type)
        };
        // Planning twice in every round would double an idle controller's work.
        let is_overdue = |host: &HostResources| {
            desired
                .workers
                .iter()
                .any(|role| role.min > 0 && host.idle > Some(role.offer.idle_timeout))
        };
        if !demand.hosts.values().flatten().any(is_overdue) {
            return;
        }
        let steps = plan(desired, &view.observed, Some(demand)).steps;
        let retired = steps
            .into_iter()
            .filter(|step| step.action == Action::Retire)
            .map(|step| step.node_type);
        let shrinking: HashSet<_> = retired.filter(keeps_some).collect();
        let asked: Vec<_> = view
            .observed
            .nodes
            .iter()
            .zip(view.machines.values())
            .filter(|(node, _)| {
                !node.head
                    && shrinking.contains(&node.node_type)
                    && !self.autoscale.is_removing(&node.id)
                    && demand
                        .hosts
                        .get(&node.id)
                        .is_some_and(|hosts| !hosts.is_empty())
            })
            .collect();
        let dead = join_all(asked.iter().map(|(_, found)| may_be_dead(found))).await;
        for ((node, _), _) in asked.iter().zip(dead).filter(|(_, is_dead)| *is_dead) {
            demand.hosts.insert(node.id.clone(), Vec::new());
        }
    }

    fn check_health(&mut self, view: &mut View) {
        let (now, mut reactions) = (self.now(), Reactions::default());
        for (step, error) in self.autoscale.take_failed() {
            self.health
                .step_failed(&step, &error.message, now, &mut reactions);
        }
        let is_kept = |id: &str| {
            let machine = view.machines.get(id).map(|found| &found.machine);
            machine.is_some_and(|machine| {
                machine.state == MachineState::Stopped && machine.tag(tags::KEPT).is_some()
            })
        };
        self.health.judge(
            &mut view.observed.nodes,
            |id| self.autoscale.is_removing(id) || self.drained.contains(id),
            is_kept,
            now,
            &mut reactions,
        );

        reactions
            .notes
            .iter()
            .for_each(|note| self.run.cluster.reporter.note(note));
        reactions
            .delays
            .iter()
            .for_each(|(name, delay)| self.autoscale.delay_create(name, *delay));
        let mut pending = lock(&self.run.pending);
        for id in reactions.failed_ids {
            pending.avoid.retain(|earlier| *earlier != id);
            pending.avoid.push(id);
        }
        let excess = pending.avoid.len().saturating_sub(MAX_AVOIDED);
        pending.avoid.drain(..excess);
        pending.retain(|id| view.machines.contains_key(id));
    }

    /// Lets the lock go once no step runs, and the provider's list shows all that was done.
    fn release_when_settled(&mut self) {
        if self.autoscale.is_busy() {
            self.last_change = Instant::now();
        } else if self.autoscale.holds_lock() {
            let settled = self.last_change + self.run.cluster.list_lag();
            let caught_up = self
                .listed
                .as_ref()
                .is_some_and(|listed| listed.asked >= settled);
            // A provider that cannot be listed must not keep everyone else out.
            if (caught_up && !lock(&self.run.pending).awaits_the_list())
                || (self.list_error.is_some() && Instant::now() >= settled)
            {
                self.autoscale.release();
            } else {
                self.list_within(settled.saturating_duration_since(Instant::now()));
            }
        }
    }

    async fn report_to_ray(
        &mut self,
        view: &View,
        reading: &ResourceState,
        demand: &Demand,
        plan: &Plan,
    ) {
        let unmet = plan
            .unmet
            .iter()
            .take(50)
            .map(|unmet| (unmet, unmet.need.name(demand)));
        for (unmet, _) in unmet
            .clone()
            .filter(|(unmet, name)| self.report.unmet.get(name) != Some(&unmet.obstacle))
        {
            let message = format!(
                "nothing more is launched for {}: {}",
                unmet.need.describe(demand),
                unmet.obstacle.explain()
            );
            self.run.cluster.reporter.note(message);
        }
        self.report.unmet = unmet.map(|(unmet, name)| (name, unmet.obstacle)).collect();
        let state = report::state(view, reading, demand, plan, self.health.recent_failures());
        if let Some(gcs) = &self.gcs
            && self
                .reported
                .as_ref()
                .is_none_or(|(at, before)| *before != state || at.elapsed() >= RETRY_EVERY)
        {
            let last_seen_cluster_resource_state_version = reading.0.cluster_resource_state_version;
            let sent = gcs
                .report(proto::AutoscalingState {
                    last_seen_cluster_resource_state_version,
                    ..state.clone()
                })
                .await;
            self.reported = sent.ok().map(|()| (Instant::now(), state));
        }
    }

    async fn round(&mut self) -> Result<Flow> {
        let (mut view, ray) = self.observe().await?;
        if self.is_obsolete(&view).await? {
            return Ok(Flow::Finished);
        }
        if let Some(end) = self.check_ending(&view, &ray).await {
            return Box::pin(self.end(&view, end)).await;
        }
        if let Some(flow) = Box::pin(self.restart_ray(&mut view)).await? {
            return Ok(flow);
        }
        // A run has a record of its own.
        if let (Ok(Some((_, state))), false) = (&ray, self.config.spec.flags.one_job) {
            self.history.keep_up(&self.run.cluster, &view, state);
        }
        if let Some(why) = self.reason_to_wait(&view) {
            self.set_trouble(Some(why));
            if self.directory.join("pause").exists() {
                self.autoscale.wind_down().await;
            }
            self.poll_within(RETRY_EVERY);
            self.release_when_settled();
            return Ok(Flow::After(2 * TICK));
        }

        self.drain_expiring(&view).await;
        self.check_health(&mut view);
        let unreadable = self
            .scan(&mut view)
            .await
            .err()
            .map(|error| format!("it can only remove workers, since {error}"));
        self.lacks_files = unreadable.is_some();
        let reading = ray
            .ok()
            .flatten()
            .map(|(_, reading)| reading)
            .unwrap_or_default();
        let (mut demand, unsteady) =
            self.health
                .steady_demand(reading.demand(), live_nodes(&view, &reading), self.now());
        self.keep_busy_workers(&view, &mut demand).await;
        self.discount_dead_workers(&view, &mut demand).await;
        let Some(round) = self
            .autoscale
            .round(&view, &demand, !self.lacks_files)
            .await?
        else {
            (self.next_list, self.last_scan) = (Instant::now(), None);
            return Ok(Flow::After(Duration::ZERO));
        };
        self.set_trouble(unreadable.or(round.held_back).map(Trouble::Other));
        self.report_to_ray(&view, &reading, &demand, &round.plan)
            .await;
        let waits_for_provider =
            |action| matches!(action, Action::Wait(what) if what != Awaiting::Ray);
        if round
            .plan
            .steps
            .iter()
            .any(|step| waits_for_provider(step.action))
            && self.next_list > Instant::now() + 2 * RETRY_EVERY
        {
            let wait = self.polling.next_wait();
            self.poll_within(wait);
        }
        self.release_when_settled();
        Ok(Flow::After(match () {
            // Long enough for whoever waits to take the lock.
            () if round.yielded && !self.autoscale.holds_lock() => 4 * TICK,
            () if unsteady => STEADY_AFTER + Duration::from_millis(10),
            () => {
                TICK + Duration::from_millis(
                    view.observed
                        .nodes
                        .iter()
                        .filter(|node| node.ray == Presence::Alive)
                        .count() as u64,
                )
            }
        }))
    }
}
