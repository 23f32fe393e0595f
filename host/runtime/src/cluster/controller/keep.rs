//! The controller's loop. It reads Ray's demand several times a second, and lists the provider only
//! now and then. It holds the cluster's lock only while it changes something.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use raylift_core::config::controller::Ending;
use raylift_core::cost;
use raylift_core::plan::{Action, Awaiting, Goal, MachineState, Node, Plan, Presence};
use raylift_core::scale::Demand;
use raylift_core::tags;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::autostop::{Cause, Timer};
use super::keys;
use super::ledger::{Health, STEADY_AFTER};
use super::post::ControllerChannel;
use super::process::read;
use super::{ControllerConfig, ControllerReport, HEAD_NOT_READY, report};
use crate::backoff::Backoff;
use crate::cluster::activity::commands_on;
use crate::cluster::converge::Converge;
use crate::cluster::head::{HeadFiles, running_ports};
use crate::cluster::observe::{MachineList, ObserveOptions, View};
use crate::cluster::run::{MountScan, Reconciliation};
use crate::cluster::{Cluster, DownOptions, UpOptions};
use crate::launcher::lock;
use crate::node::RunEnv;
use crate::ray::autoscaler::ResourceState;
use crate::ray::{AliveNode, Gcs, proto};
use crate::{Error, ErrorKind, Result, files};

/// It grows by a millisecond for each node, since a reading holds them all.
const TICK: Duration = Duration::from_millis(250);
const LIST_EVERY: Duration = Duration::from_secs(30);
/// While the head is not ready or something has failed, and between looks at synced files.
const RETRY_EVERY: Duration = Duration::from_secs(5);
const MAX_AVOIDED: usize = 100;

pub(super) struct Controller {
    run: Arc<Reconciliation>,
    order: ControllerConfig,
    directory: PathBuf,
    converge: Converge,
    ledger: Health,
    timer: Timer,
    /// The last list, and why there is no newer one.
    listed: Option<MachineList>,
    list_error: Option<Error>,
    next_list: Instant,
    polling: Backoff,
    head_files: HeadFiles,
    gcs: Option<Gcs>,
    last_change: Instant,
    last_scan: Option<Instant>,
    last_command_check: Instant,
    empty_since: Option<Instant>,
    reported: Option<(Instant, proto::AutoscalingState)>,
    notes: ControllerReport,
    written: Option<ControllerReport>,
}

enum Flow {
    After(Duration),
    Finished,
}

fn polling() -> Backoff {
    Backoff::new(Duration::from_millis(100), RETRY_EVERY)
}

impl Controller {
    pub(super) fn new(cluster: Cluster, order: ControllerConfig, directory: &Path) -> Self {
        let options = UpOptions::default().with(order.spec.flags);
        let run = Reconciliation::new(
            &cluster,
            cluster.desired(Goal::Autoscale, &order.files),
            options,
            MountScan::default(),
        );
        let (earlier, mut ledger) =
            (read::<ControllerReport>(&directory.join("notes.json")).unwrap_or_default(), Health::default());
        ledger.failures = earlier.failures;
        Self {
            converge: Converge::new(run.clone(), Vec::new()),
            timer: Timer::new(order.autostop, directory, earlier.meter),
            notes: ControllerReport { autostop: order.autostop, ..ControllerReport::default() },
            directory: directory.to_owned(),
            listed: None,
            list_error: None,
            next_list: Instant::now(),
            polling: polling(),
            head_files: HeadFiles::default(),
            gcs: None,
            last_change: Instant::now(),
            last_scan: None,
            last_command_check: Instant::now(),
            empty_since: None,
            reported: None,
            written: None,
            run,
            order,
            ledger,
        }
    }

    pub(super) async fn run(mut self) {
        let launcher = self.run.cluster.launcher.clone();
        launcher.note(format!(
            "the controller has started (raylift {}, process {})",
            crate::VERSION,
            std::process::id()
        ));
        while self.directory.join("order.json").exists() {
            let pause = match self.turn().await {
                Ok(Flow::Finished) => return self.leave().await,
                Ok(Flow::After(pause)) => pause,
                Err(error) if error.kind == ErrorKind::LockLost => {
                    self.converge.lose_lock().await;
                    self.next_list = Instant::now();
                    TICK
                }
                Err(error) => {
                    self.set_trouble(Some(error.message.clone()));
                    self.list_within(RETRY_EVERY);
                    self.release_when_settled();
                    RETRY_EVERY / 2
                }
            };
            self.write_notes();
            // They are in the controller's own log.
            launcher.take_journal();
            let shortest =
                launcher.tenancy.as_ref().filter(|_| pause >= TICK).map(|tenancy| tenancy.controllers.shortest_pause());
            match self.converge.wait(Instant::now() + pause.max(shortest.unwrap_or_default())).await {
                Ok(false) => {}
                Ok(true) => (self.next_list, self.polling) = (Instant::now(), polling()),
                Err(error) => {
                    launcher.warn(&error.message, None);
                    sleep(RETRY_EVERY).await;
                    self.next_list = Instant::now();
                }
            }
        }
    }

    fn list_within(&mut self, wait: Duration) {
        self.next_list = self.next_list.min(Instant::now() + wait);
    }

    fn set_trouble(&mut self, trouble: Option<String>) {
        let launcher = &self.run.cluster.launcher;
        match &trouble {
            _ if trouble == self.notes.trouble => {}
            Some(why) => launcher.waiting(format!("the controller is held back: {why}")),
            None => launcher.note("the controller is at work"),
        }
        self.notes.trouble = trouble;
    }

    fn write_notes(&mut self) {
        self.notes.failures.clone_from(&self.ledger.failures);
        self.notes.meter = self.timer.meter;
        (self.notes.autostop, self.notes.deferred) = (self.timer.rule, self.timer.deferred());
        self.notes.ends_at = self.timer.ends_at(self.notes.ends_at);
        if self.written.as_ref() != Some(&self.notes) && self.directory.exists() {
            files::write_cache(&self.directory.join("notes.json"), json!(self.notes).to_string().as_bytes());
            self.written = Some(self.notes.clone());
        }
    }

    /// The cluster by the last list, which is made anew when that is due, and by Ray at this moment.
    async fn look(&mut self) -> Result<(View, Result<Option<(Gcs, ResourceState)>>)> {
        let run = self.run.clone();
        let (cluster, look) = (&run.cluster, ObserveOptions { memory: Some(&run.memory), ..ObserveOptions::default() });
        let is_due = Instant::now() >= self.next_list;
        if is_due {
            self.list_error = cluster.list(&look).await.map(|listed| self.listed = Some(listed)).err();
            self.next_list = Instant::now() + LIST_EVERY;
        }
        let never =
            || self.list_error.clone().unwrap_or_else(|| Error::new(ErrorKind::Transient, "nothing is listed yet"));
        let mut view = cluster.arrange(self.listed.clone().ok_or_else(never)?, &look)?;
        let ray = self.read_ray(&view, is_due).await;
        if ray.is_err() && self.gcs.take().is_some() {
            self.list_within(TICK);
        }
        let alive =
            ray.as_ref().map(|ray| ray.iter().flat_map(|(_, reading)| reading.alive()).map(AliveNode::from).collect());
        (view.head_files, view.gcs) = (self.head_files.clone(), self.gcs.clone());
        cluster.match_ray(&mut view, alive.map_err(Error::clone));
        if is_due {
            cluster.account(&view);
        }
        Ok((view, ray))
    }

    async fn read_ray(&mut self, view: &View, just_listed: bool) -> Result<Option<(Gcs, ResourceState)>> {
        let cluster = &self.run.cluster;
        let head = match view.head() {
            Some((node, found)) if node.state == MachineState::Running => found,
            Some((node, _)) if node.state == MachineState::Unknown => {
                return Err(Error::new(
                    ErrorKind::Transient,
                    node.reason.as_deref().unwrap_or("the head cannot be asked"),
                ));
            }
            _ => return Ok(self.gcs.take().and(None)),
        };
        let shell = head.shell(0);
        // A head's set-up may take minutes, and reading its files costs more than a refusal.
        let may_listen = async || {
            let port = running_ports(cluster.config(), &head.machine).gcs;
            !matches!(cluster.dial(&head.machine, shell.as_ref(), port, head.machine.gcs.as_ref()).await, Ok(None))
        };
        if self.gcs.is_none() && (just_listed || (self.run.desired.expects_ray && may_listen().await)) {
            let (files, gcs) = cluster.meet(&head.machine, shell.as_ref(), false).await;
            (self.head_files, self.gcs) = (files, gcs?);
            if let Some(gcs) = &self.gcs {
                gcs.take_over().await?;
                self.ledger.forget_nodes();
                (self.reported, self.next_list) = (None, Instant::now());
            }
        } else if just_listed && !self.converge.is_busy() {
            self.head_files = cluster.read_head(shell.as_ref(), false).await?;
        }
        let Some(gcs) = self.gcs.clone() else { return Ok(None) };
        Ok(Some((gcs.clone(), gcs.read().await?)))
    }

    /// Why it must change nothing. What it does not know for certain is such a reason.
    fn restraint(&self, view: &View) -> Option<String> {
        let (head, desired) = (view.head().map(|(node, _)| node), &self.run.desired);
        let applied = view.head_files.applied.as_ref();
        Some(match head {
            _ if self.list_error.is_some() => self.list_error.as_ref()?.message.clone(),
            _ if view.observed.ray_trouble.is_some() => view.observed.ray_trouble.clone()?,
            _ if applied.is_some_and(|applied| applied.digest != self.run.digest()) => {
                "an `up` has begun to apply another config".into()
            }
            None => "the provider does not list a head yet".into(),
            Some(head) if head.state != MachineState::Running || !head.serves(desired) => HEAD_NOT_READY[0].into(),
            Some(head) if head.applied.start.is_empty() || head.applied.files != desired.head.stamps.files => {
                HEAD_NOT_READY[1].into()
            }
            Some(_) if self.directory.join("pause").exists() => "it is paused".into(),
            Some(_) => return None,
        })
    }

    /// Whether the cluster has gone without a `down` from this computer, or has another controller.
    async fn is_needless(&mut self, view: &View) -> Result<bool> {
        let cluster = self.run.cluster.clone();
        if view.head_files.applied.as_ref().is_some_and(|applied| applied.controller != cluster.controlling_computer())
        {
            return Ok(self.order.dirs.is_some());
        }
        if view.head().is_some() || view.observed.nodes.iter().any(Node::counts) || self.list_error.is_some() {
            self.empty_since = None;
            return Ok(false);
        }
        // A head that is not in its own provider's list is more likely a slip of the list.
        let patience = if self.order.dirs.is_some() { RETRY_EVERY / 2 } else { LIST_EVERY } + cluster.list_lag();
        let is_sure = view.asked > *self.empty_since.get_or_insert(view.asked) + patience;
        // An `up` that is about to make the head holds the lock.
        if is_sure && self.converge.take_lock(view, &mut false).await? {
            self.next_list = Instant::now();
            return Ok(false);
        }
        Ok(is_sure)
    }

    /// Finds the mounted files. With `file_mounts_sync_continuously`, it marks the nodes that lack the latest.
    async fn scan(&mut self, view: &mut View) -> Result<()> {
        let (cluster, config) = (&self.run.cluster, self.run.cluster.config());
        let syncs = config.file_mounts_sync_continuously
            && !(config.file_mounts.is_empty() && config.cluster_synced_files.is_empty());
        let may_copy = syncs || self.converge.lock.is_held() || self.converge.lacks_files;
        // Reading every file is slow, but a mount that has gone must be seen before a machine is made.
        if may_copy && (self.last_scan.is_none_or(|at| at.elapsed() >= RETRY_EVERY) || cluster.mounts().is_err()) {
            let mut scan = cluster.scan().await?;
            if let Some(head) = view.head_shell().filter(|_| syncs && !config.cluster_synced_files.is_empty()) {
                let script = r#"cd; set -- "${@/#\~/.}"; { ls -lRA --full-time -- "$@" || ls -lRAT -- "$@"; } 2>/dev/null | cksum"#;
                let paths: Vec<_> = config.cluster_synced_files.iter().map(String::as_str).collect();
                scan.digest += &head.script(script, &paths, b"", RunEnv::Container).await?.stdout;
            }
            (*lock(&self.run.scan), self.last_scan) = (Arc::new(scan), Some(Instant::now()));
        }
        let (memory, scan) = (lock(&self.run.memory), self.run.scan());
        for node in view.observed.nodes.iter_mut().filter(|node| syncs && (!node.head || self.order.dirs.is_some())) {
            node.behind = memory.files.get(&node.id) != Some(&scan.digest);
        }
        // A worker that was off during an `rsync-up` gets the files as it starts.
        if view.head_files.applied.as_ref().is_some_and(|applied| applied.synced.is_some()) {
            let starting = view.observed.nodes.iter_mut().filter(|node| !node.serves(&self.run.desired));
            starting.for_each(|node| node.behind = true);
        }
        Ok(())
    }

    /// Keeps the workers that are running a command from counting as idle.
    async fn spare_commands(&mut self, view: &View, demand: &mut Demand) {
        let busy: Vec<_> = lock(&self.run.memory).running_commands.iter().cloned().collect();
        let is_due = self.last_command_check.elapsed() >= RETRY_EVERY;
        for id in busy {
            if is_due && !commands_on(view.machines.get(&id)).await.may_be_running() {
                lock(&self.run.memory).running_commands.remove(&id);
            }
            demand.computers.get_mut(&id).into_iter().flatten().for_each(|computer| computer.idle = None);
        }
        if is_due {
            self.last_command_check = Instant::now();
        }
    }

    fn learn(&mut self, view: &mut View) {
        let (launcher, ledger) = (&self.run.cluster.launcher, &mut self.ledger);
        self.converge.setbacks.drain(..).for_each(|(step, error)| ledger.step_failed(launcher, &step, &error));
        ledger.judge(launcher, view, |id| self.converge.is_removing(id));
        ledger.delays.drain(..).for_each(|(name, delay)| self.converge.delay_create(&name, delay));
        let mut memory = lock(&self.run.memory);
        for id in ledger.failed_ids.drain(..) {
            memory.avoid.retain(|earlier| *earlier != id);
            memory.avoid.push(id);
        }
        let excess = memory.avoid.len().saturating_sub(MAX_AVOIDED);
        memory.avoid.drain(..excess);
        memory.retain(|id| view.machines.contains_key(id));
    }

    /// Lets the lock go once no step runs, and the provider's list shows all that was done.
    fn release_when_settled(&mut self) {
        if self.converge.is_busy() {
            self.last_change = Instant::now();
        } else if self.converge.lock.is_held() {
            let settled = self.last_change + self.run.cluster.list_lag();
            let caught_up = self.listed.as_ref().is_some_and(|listed| listed.asked >= settled);
            // A provider that cannot be listed must not keep everyone else out.
            if (caught_up && !lock(&self.run.memory).awaits_the_list())
                || (self.list_error.is_some() && Instant::now() >= settled)
            {
                self.converge.release();
            } else {
                self.list_within(settled.saturating_duration_since(Instant::now()));
            }
        }
    }

    async fn tell(&mut self, view: &View, reading: &ResourceState, demand: &Demand, plan: &Plan) {
        let unmet = plan.unmet.iter().take(50).map(|unmet| (unmet, unmet.need.name(demand)));
        for (unmet, _) in unmet.clone().filter(|(unmet, name)| self.notes.unmet.get(name) != Some(&unmet.obstacle)) {
            let message =
                format!("nothing more is launched for {}: {}", unmet.need.describe(demand), unmet.obstacle.explain());
            self.run.cluster.launcher.note(message);
        }
        self.notes.unmet = unmet.map(|(unmet, name)| (name, unmet.obstacle)).collect();
        let state = report::state(view, reading, demand, plan, &self.ledger.failures);
        if let Some(gcs) = &self.gcs
            && self.reported.as_ref().is_none_or(|(at, before)| *before != state || at.elapsed() >= RETRY_EVERY)
        {
            let last_seen_cluster_resource_state_version = reading.0.cluster_resource_state_version;
            let sent =
                gcs.report(proto::AutoscalingState { last_seen_cluster_resource_state_version, ..state.clone() }).await;
            self.reported = sent.ok().map(|()| (Instant::now(), state));
        }
    }

    async fn turn(&mut self) -> Result<Flow> {
        let (mut view, ray) = self.look().await?;
        if self.is_needless(&view).await? {
            return Ok(Flow::Finished);
        }
        let cluster = self.run.cluster.clone();
        if let Some(prices) = cluster.config().raylift.prices() {
            self.timer.set_rate(cost::hourly(prices, &view.observed));
        }
        self.timer.tick(&cluster, &view, &ray, &self.notes).await;
        if let Some(cause) = self.timer.due() {
            return self.end(&view, cause).await;
        }
        if let Some(why) = self.restraint(&view) {
            self.set_trouble(Some(why));
            if self.directory.join("pause").exists() {
                self.converge.wind_down().await;
            }
            self.list_within(RETRY_EVERY);
            self.release_when_settled();
            return Ok(Flow::After(2 * TICK));
        }

        self.learn(&mut view);
        let unreadable =
            self.scan(&mut view).await.err().map(|error| format!("it can only remove workers, since {error}"));
        self.converge.lacks_files = unreadable.is_some();
        let reading = ray.ok().flatten().map(|(_, reading)| reading).unwrap_or_default();
        let (mut demand, unsteady) = self.ledger.demand(&view, &reading);
        self.spare_commands(&view, &mut demand).await;
        self.converge.yielding = self.converge.lock.is_wanted().await?;
        let round = self.converge.round(&view, Some(&demand)).await?;
        if round.stale {
            (self.next_list, self.last_scan) = (Instant::now(), None);
            return Ok(Flow::After(Duration::ZERO));
        }
        self.set_trouble(unreadable.or(self.converge.held_back.clone()));
        self.tell(&view, &reading, &demand, &round.plan).await;
        let waits_for_provider = |action| matches!(action, Action::Wait(what) if what != Awaiting::Ray);
        if round.plan.steps.iter().any(|step| waits_for_provider(step.action))
            && self.next_list > Instant::now() + 2 * RETRY_EVERY
        {
            let wait = self.polling.next();
            self.list_within(wait);
        }
        let was_yielding = self.converge.yielding;
        self.release_when_settled();
        Ok(Flow::After(match () {
            // Long enough for whoever waits to take the lock.
            () if was_yielding && !self.converge.lock.is_held() => 4 * TICK,
            () if unsteady => STEADY_AFTER + Duration::from_millis(10),
            () => {
                TICK + Duration::from_millis(
                    view.observed.nodes.iter().filter(|node| node.ray == Presence::Alive).count() as u64,
                )
            }
        }))
    }

    async fn end(&mut self, view: &View, cause: Cause) -> Result<Flow> {
        let cluster = self.run.cluster.clone();
        // Whoever held the lock may have used the cluster meanwhile. A head that is gone has no lock.
        if self.converge.take_lock(view, &mut false).await.unwrap_or(false) {
            self.next_list = Instant::now();
            return Ok(Flow::After(Duration::ZERO));
        }
        let (goal, done) = if cause.action == Ending::Stop { (Goal::Stop, "stopped") } else { (Goal::Down, "removed") };
        let words = format!("the cluster is {done} now, since {}", cause.reason);
        cluster.launcher.note(&words);
        cluster.launcher.witness(cluster.name(), Ok(words));
        self.converge.wind_down().await;
        // A create that is still on its way must show before the head goes.
        sleep((self.last_change + cluster.list_lag()).saturating_duration_since(Instant::now())).await;
        // A controller on the head ends with it, so only the machine can tell of this afterwards.
        if let Some((_, head)) = view.head().filter(|_| goal == Goal::Stop) {
            let tag = tags::from([(tags::AUTOSTOPPED, &cause.tag())]);
            cluster.launcher.tolerate(head.site.provider.set_tags(&head.machine.id, &tag).await);
        }
        let mut converge = cluster.ending(goal, &DownOptions::default());
        converge.lock = self.converge.lock.clone();
        if let Err(error) = converge.finish().await.view {
            // A named host that does not answer may be no node at all, and must not keep this alive for ever.
            if cluster.exists().await? {
                return Err(error);
            }
            cluster.launcher.warn(&error.message, None);
        }
        self.notes.ended = Some(cause.record());
        if goal == Goal::Down && self.order.dirs.is_some() {
            cluster.launcher.tolerate(cluster.forget());
        }
        Ok(Flow::Finished)
    }

    /// Leaves only the reason on a head. On this computer the events and the last note stay, for the user to read.
    async fn leave(mut self) {
        let cluster = self.run.cluster.clone();
        if self.order.dirs.is_none() {
            let (launcher, directory) = (cluster.launcher.clone(), self.directory.clone());
            self.notes
                .ended
                .iter()
                .for_each(|why| files::write_cache(&directory.with_file_name("ended"), why.as_bytes()));
            let key = cluster.site.spec.on_head.as_ref().and_then(|head| head.public_key.as_deref());
            keys::revoke(cluster.site.named_shells(&self.order.hosts), key, &[]).await;
            cluster
                .launcher
                .tolerate(ControllerChannel::Here { launcher, directory, on_head: true }.call("clean").await);
            return;
        }
        cluster.launcher.note("the controller has ended");
        self.write_notes();
        let kept = |path: &PathBuf| path.ends_with("events.jsonl") || path.ends_with("notes.json");
        for path in files::entries(&self.directory).unwrap_or_default().iter().filter(|path| !kept(path)) {
            let _ = fs_err::remove_file(path).or_else(|_| fs_err::remove_dir_all(path));
        }
    }
}
