//! Clusters in memory for the real watcher, with faults.
//!
//! Each call takes time before and after its effect, so a kill or a lost reply can come between any two steps.

mod schedules;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use async_trait::async_trait;
use fastrand::Rng;
use raylift_core::api::{AttemptOutcome, Error, ErrorCode, ErrorKind, Result};
use raylift_core::run::{Budget, Interruption, Outcome, Record, StoredFiles, Try, TryEnd, try_id};
use raylift_sys::lock;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::watcher::{Head, Look, World};

/// After this, nothing more goes wrong.
const FAULTS_UNTIL_S: u64 = 1500;
const TICK_S: u64 = 10;

/// What a place's autoscaler does with the results.
#[derive(Clone, Copy, PartialEq)]
enum Keeper {
    Bucket,
    StoppedHead,
}

struct SimCluster {
    keeper: Keeper,
    head: Head,
    /// Workers outlive a lost head.
    has_machines: bool,
    has_ray: bool,
    /// The budget and the first try's number, once the job is handed over.
    terms: Option<(Budget, u32)>,
    /// Each with the time of its end.
    tries: Vec<(Try, u64)>,
    watched_at: u64,
    /// For a stopped head.
    cannot_start_until: u64,
    on_disk: Option<Outcome>,
    in_bucket: Option<Outcome>,
    on_client: Option<Outcome>,
}

struct State {
    rng: Rng,
    record: Record,
    log: Vec<u8>,
    request: Option<Interruption>,
    clusters: BTreeMap<u32, SimCluster>,
    offline_until: u64,
    /// By place.
    full_until: [u64; 2],
    /// A success has reached the record, the client or a bucket.
    success_is_stored: bool,
}

struct Sim {
    start: Instant,
    state: Mutex<State>,
    requested: Notify,
}

fn log_of(id: &str) -> String {
    format!("<{id} begins, {id} ends>")
}

fn outage() -> Error {
    Error::new(ErrorKind::Transient, "no answer")
}

fn has_succeeded(outcome: &Outcome) -> bool {
    outcome
        .tries
        .iter()
        .any(|it| it.end == Some(TryEnd::Succeeded))
}

impl SimCluster {
    fn tries(&self) -> Vec<Try> {
        self.tries.iter().map(|(one, _)| one.clone()).collect()
    }

    fn is_running_a_job(&self) -> bool {
        self.head == Head::Running
            && self.has_ray
            && self.tries.iter().any(|(one, _)| one.end.is_none())
    }

    fn ask_ray(&self) -> Result<Vec<Try>> {
        match (&self.head, self.has_ray) {
            (Head::Running, true) => Ok(self.tries()),
            (Head::Running, false) => Err(outage().with_code(ErrorCode::RayNotRunning)),
            _ => Err(outage()),
        }
    }

    fn end_job(&mut self, end: TryEnd) {
        if let Some((one, _)) = self.tries.last_mut().filter(|(one, _)| one.end.is_none()) {
            one.end = Some(end);
            one.exit_code = Some(if end == TryEnd::Succeeded { 0 } else { 3 });
        }
    }

    fn collect(&mut self, interruption: Option<Interruption>, time: u64) -> Option<Outcome> {
        if !self.has_ray {
            return Some(Outcome::bare(
                interruption.unwrap_or(Interruption::Lost("Ray has ended".into())),
                time,
            ));
        }
        let is_settled = self
            .terms
            .is_some_and(|(budget, _)| budget.is_settled(&self.tries()));
        if !is_settled {
            interruption.as_ref()?;
            self.end_job(TryEnd::Stopped);
        }
        let was_stopped = self
            .tries
            .iter()
            .any(|(one, _)| one.end == Some(TryEnd::Stopped));
        Some(Outcome {
            log_offsets: Default::default(),
            tries: self.tries(),
            interruption: interruption.filter(|_| was_stopped || !is_settled),
            logs: self
                .tries
                .iter()
                .map(|(one, _)| (one.id.clone(), log_of(&one.id)))
                .collect(),
            files: Some(StoredFiles::default()),
            cost: None,
            time,
        })
    }
}

impl State {
    fn submit(&mut self, launch: u32, now: u64) {
        assert!(
            !self.success_is_stored,
            "a job is run again after its success was stored"
        );
        for (number, cluster) in &self.clusters {
            assert!(
                *number == launch || !cluster.has_machines,
                "launch {number} still has machines"
            );
            assert!(!cluster.is_running_a_job(), "two attempts overlap");
        }
        let (ends_at, cluster) = (
            now + self.rng.u64(1..120),
            self.clusters.get_mut(&launch).unwrap(),
        );
        let id = try_id("job", cluster.terms.unwrap().1 + cluster.tries.len() as u32);
        cluster.tries.push((
            Try {
                id,
                ..Try::default()
            },
            ends_at,
        ));
    }

    fn retry_if_due(&mut self, launch: u32, now: u64) {
        let cluster = &self.clusters[&launch];
        if cluster.ask_ray().is_ok_and(|tries| {
            cluster
                .terms
                .is_some_and(|(budget, _)| budget.allows_another(&tries))
        }) {
            self.submit(launch, now);
        }
    }

    fn run_autoscaler(&mut self, launch: u32, now: u64) {
        let cluster = &self.clusters[&launch];
        if cluster.head != Head::Running || cluster.terms.is_none() || now < cluster.watched_at + 30
        {
            return;
        }
        self.retry_if_due(launch, now);
        let is_late = self
            .record
            .deadline()
            .is_some_and(|deadline| now >= deadline);
        let cluster = self.clusters.get_mut(&launch).unwrap();
        if cluster.on_disk.is_none() {
            cluster.on_disk = cluster.collect(is_late.then_some(Interruption::TimedOut), now);
        } else if cluster.keeper == Keeper::StoppedHead {
            (cluster.head, cluster.has_ray) = (Head::Parked, false);
        } else {
            self.success_is_stored |= cluster.on_disk.as_ref().is_some_and(has_succeeded);
            cluster.in_bucket = cluster.on_disk.take();
            (cluster.head, cluster.has_machines) =
                (Head::Gone("it has removed itself".into()), false);
        }
        // A stopped disk is safe too.
        self.success_is_stored |=
            cluster.head == Head::Parked && cluster.on_disk.as_ref().is_some_and(has_succeeded);
    }

    fn tick(&mut self, now: u64) {
        let fault = if now < FAULTS_UNTIL_S {
            self.rng.u32(0..100)
        } else {
            100
        };
        match fault {
            0..3 => self.offline_until = now + self.rng.u64(1..200),
            3..6 => self.full_until[self.rng.usize(0..2)] = now + self.rng.u64(1..300),
            _ => {}
        }
        let Some((&launch, cluster)) = self.clusters.iter_mut().next_back() else {
            return;
        };
        if matches!(cluster.head, Head::Unsettled(_)) && now >= cluster.watched_at + 20 {
            (cluster.head, cluster.watched_at) = (Head::Running, now + 90);
        }
        let is_exposed = cluster.head == Head::Running && cluster.on_disk.is_none();
        match fault {
            6..10 if is_exposed => cluster.head = Head::Gone("it was preempted".into()),
            10..12 if is_exposed => cluster.has_ray = false,
            12..15 if cluster.is_running_a_job() => cluster.end_job(TryEnd::WorkerLost),
            15 if cluster.is_running_a_job() => cluster.end_job(TryEnd::DriverLost),
            _ if cluster.is_running_a_job()
                && cluster.tries.last().is_some_and(|(_, end)| now >= *end) =>
            {
                cluster.end_job(if self.rng.u8(0..4) == 0 {
                    TryEnd::Failed
                } else {
                    TryEnd::Succeeded
                });
            }
            _ => {}
        }
        self.run_autoscaler(launch, now);
    }
}

impl Sim {
    async fn pass_time(&self) -> Result<()> {
        let ms = lock(&self.state).rng.u64(0..1500);
        sleep(Duration::from_millis(ms)).await;
        let (state, now) = (&mut *lock(&self.state), self.now());
        match now < state.offline_until || (now < FAULTS_UNTIL_S && state.rng.u8(0..25) == 0) {
            true => Err(outage()),
            false => Ok(()),
        }
    }

    async fn call<T>(&self, effect: impl FnOnce(&mut State, u64) -> Result<T>) -> Result<T> {
        self.pass_time().await?;
        let result = effect(&mut lock(&self.state), self.now());
        self.pass_time().await.and(result)
    }

    async fn on_cluster<T>(
        &self,
        record: &Record,
        effect: impl FnOnce(&mut SimCluster, u64) -> Result<T>,
    ) -> Result<T> {
        self.call(|state, now| effect(state.clusters.get_mut(&record.launch.number).unwrap(), now))
            .await
    }

    fn keep_on_client(&self, record: &Record, outcome: Option<Outcome>) -> Option<Outcome> {
        let state = &mut *lock(&self.state);
        state.success_is_stored |= outcome.as_ref().is_some_and(has_succeeded);
        state
            .clusters
            .get_mut(&record.launch.number)
            .unwrap()
            .on_client
            .clone_from(&outcome);
        outcome
    }
}

#[async_trait]
impl World for Sim {
    fn now(&self) -> u64 {
        self.start.elapsed().as_secs()
    }

    fn store(&self, record: &Record) -> Result<()> {
        let state = &mut *lock(&self.state);
        assert!(
            !state.record.run.state.is_final() || state.record.run.state == record.run.state,
            "a final state has changed"
        );
        state.success_is_stored |= record
            .run
            .attempts
            .iter()
            .any(|it| it.outcome == Some(AttemptOutcome::Succeeded));
        state.record = record.clone();
        Ok(())
    }

    fn request(&self) -> Option<Interruption> {
        lock(&self.state).request.clone()
    }

    async fn wait(&self, time: Duration) {
        if self.request().is_none() {
            let _ = timeout(time, self.requested.notified()).await;
        }
    }

    fn log_size(&self) -> u64 {
        lock(&self.state).log.len() as u64
    }

    fn append_log(&self, text: &[u8], _: bool) -> Result<bool> {
        lock(&self.state).log.extend(text);
        Ok(true)
    }

    async fn launch(&self, record: &Record) -> Result<()> {
        let launch = &record.launch;
        let new = |now| SimCluster {
            keeper: [Keeper::StoppedHead, Keeper::Bucket][launch.place],
            head: Head::Gone("it is not there".into()),
            has_machines: false,
            has_ray: false,
            terms: None,
            tries: Vec::new(),
            watched_at: now,
            cannot_start_until: [0, 0, 4000][now as usize % 3],
            on_disk: None,
            in_bucket: None,
            on_client: None,
        };
        self.call(|state, now| {
            state.clusters.entry(launch.number).or_insert(new(now));
            Ok(())
        })
        .await?;
        let create = self.call(|state, now| {
            let (is_full, cluster) = (
                now < state.full_until[launch.place],
                state.clusters.get_mut(&launch.number).unwrap(),
            );
            // A launch that is refused may have got some of its machines.
            cluster.has_machines = true;
            if is_full {
                return Err(Error::new(ErrorKind::NoCapacity, "sold out"));
            }
            (cluster.head, cluster.has_ray) = (Head::Running, true);
            Ok(())
        });
        create.await?;
        sleep(Duration::from_secs(15)).await;
        let died = || Error::new(ErrorKind::NodeFailed, "the head has died");
        self.on_cluster(record, |cluster, _| {
            (cluster.head == Head::Running)
                .then_some(())
                .ok_or_else(died)
        })
        .await
    }

    fn keeps_results(&self, _: &Record) -> bool {
        false
    }

    fn may_have_created(&self, record: &Record) -> bool {
        lock(&self.state)
            .clusters
            .contains_key(&record.launch.number)
    }

    async fn look(&self, record: &Record) -> Result<Look> {
        if !self.may_have_created(record) {
            return Err(outage());
        }
        self.on_cluster(record, |cluster, _| {
            Ok(Look {
                head: cluster.head.clone(),
                hourly: Some(1.0),
                queued: None,
            })
        })
        .await
    }

    fn look_interval(&self, _: Duration) -> Duration {
        Duration::from_secs(15)
    }

    async fn submit(&self, record: &Record) -> Result<()> {
        let launch = &record.launch;
        let hand_over = |cluster: &mut SimCluster, now| {
            cluster.ask_ray()?;
            (cluster.terms, cluster.watched_at) = (Some((launch.budget, launch.first_try)), now);
            Ok(())
        };
        self.on_cluster(record, hand_over).await?;
        self.call(|state, now| {
            if state.clusters[&launch.number].ask_ray()?.is_empty() {
                state.submit(launch.number, now);
            }
            Ok(())
        })
        .await
    }

    async fn tries(&self, record: &Record, retries: bool) -> Result<Vec<Try>> {
        self.call(|state, now| {
            if retries {
                state.retry_if_due(record.launch.number, now);
            }
            state.clusters[&record.launch.number].ask_ray()
        })
        .await
    }

    async fn follow(
        &self,
        record: &Record,
        id: &str,
        on_text: &mut (dyn for<'a> FnMut(&'a str) + Send),
    ) -> Result<()> {
        let log = log_of(id);
        let mut parts = [&log[..log.len() / 2], &log[log.len() / 2..]];
        loop {
            let tries = self
                .on_cluster(record, |cluster, _| cluster.ask_ray())
                .await?;
            on_text(std::mem::take(&mut parts[0]));
            if tries.iter().any(|one| one.id == id && one.end.is_some()) {
                on_text(parts[1]);
                return Ok(());
            }
            sleep(Duration::from_secs(TICK_S)).await;
        }
    }

    async fn keep_watch(&self, record: &Record) -> Infallible {
        loop {
            let _ = self
                .on_cluster(record, |cluster, now| {
                    cluster.watched_at = now;
                    Ok(())
                })
                .await;
            sleep(Duration::from_secs(TICK_S)).await;
        }
    }

    async fn fetch_outcome(&self, record: &Record, head: &Head) -> Result<Option<Outcome>> {
        let fetch = |cluster: &mut SimCluster, now| match head {
            _ if cluster.on_client.is_some() => Ok(cluster.on_client.clone()),
            Head::Running if cluster.head == Head::Running => Ok(cluster.on_disk.clone()),
            Head::Running => Err(outage()),
            Head::Unsettled(_) => Ok(None),
            Head::Parked if now < cluster.cannot_start_until => {
                Err(Error::new(ErrorKind::NoCapacity, "sold out"))
            }
            Head::Parked => {
                (cluster.head, cluster.watched_at) = (Head::Unsettled("it boots".into()), now);
                Ok(None)
            }
            _ => Ok(cluster.in_bucket.clone()),
        };
        let outcome = self.on_cluster(record, fetch).await?;
        Ok(self.keep_on_client(record, outcome))
    }

    async fn collect(
        &self,
        record: &Record,
        interruption: Option<Interruption>,
        _: bool,
    ) -> Result<Option<Outcome>> {
        let collect = |cluster: &mut SimCluster, now| match cluster.head {
            Head::Running => Ok(cluster.collect(interruption, now)),
            _ => Err(outage()),
        };
        let outcome = self.on_cluster(record, collect).await?;
        Ok(self.keep_on_client(record, outcome))
    }

    async fn remove(&self, record: &Record) -> Result<bool> {
        self.on_cluster(record, |cluster, _| {
            cluster.head = Head::Gone("it is removed".into());
            Ok(())
        })
        .await?;
        self.on_cluster(record, |cluster, _| {
            cluster.has_machines = false;
            Ok(())
        })
        .await
        .map(|()| true)
    }
}
