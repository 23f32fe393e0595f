//! Sees one run to its end. It keeps nothing that is not in the record, so it may be killed at any moment.

mod job;

use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use async_trait::async_trait;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::run::{Interruption, Outcome, Record, Refusal, Stage, Try};
use raylift_sys::lock;
use tokio::time::{Instant, sleep};

use crate::results::is_ray_gone;

pub(super) const LOOK_EVERY: Duration = Duration::from_secs(5);
/// A head that one list lacks may be a slip of the list.
const CONFIRM_AFTER: Duration = Duration::from_secs(2);
/// For what only refreshes the record, such as its cost.
const STORE_EVERY: Duration = Duration::from_secs(30);
const CHECK_QUOTA_EVERY: Duration = Duration::from_secs(15);
const DAY_S: u64 = 24 * 3600;
/// After this much failure, what can be had of the results is stored.
const SETTLE_AFTER_S: u64 = 600;
/// Three tries, a second apart.
const FEW_TRIES_S: u64 = 3;

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Head {
    Running,
    /// It is booting or queued, or the provider cannot tell.
    Unsettled(String),
    /// Its autoscaler has stopped it, with the results on its disk.
    Parked,
    Gone(String),
}

/// What the provider says of the run's cluster.
pub(super) struct Look {
    pub(super) head: Head,
    pub(super) hourly: Option<f64>,
    pub(super) queued: Option<String>,
}

/// All that a watcher does outside itself. Each method that takes a record is about its latest launch, and may be
/// repeated.
#[async_trait]
pub(super) trait World: Send + Sync {
    fn now(&self) -> u64;
    fn store(&self, record: &Record) -> Result<()>;
    fn request(&self) -> Option<Interruption>;
    /// Returns after this long, or sooner if there is a request.
    async fn wait(&self, time: Duration);
    fn log_size(&self) -> u64;
    /// Returns whether all of it fits.
    fn append_log(&self, text: &[u8], is_last: bool) -> Result<bool>;

    async fn launch(&self, record: &Record) -> Result<()>;
    /// False where the launch has certainly created nothing.
    fn may_have_created(&self, record: &Record) -> bool;
    /// Whether the cluster is kept for results that exceed a quota, and the user has not given those up.
    fn keeps_results(&self, record: &Record) -> bool;
    async fn look(&self, record: &Record) -> Result<Look>;
    fn look_interval(&self, quiet_for: Duration) -> Duration;
    /// Tells the autoscaler of the job, and submits its first try.
    async fn submit(&self, record: &Record) -> Result<()>;
    /// With `retries`, it submits the next try where one is due.
    async fn tries(&self, record: &Record, retries: bool) -> Result<Vec<Try>>;
    /// Passes on a try's log from its start, and returns at its end.
    async fn follow(
        &self,
        record: &Record,
        id: &str,
        on_text: &mut (dyn for<'a> FnMut(&'a str) + Send),
    ) -> Result<()>;
    /// While this runs, the autoscaler leaves the job's end to the watcher.
    async fn keep_watch(&self, record: &Record) -> Infallible;
    /// What has been stored already, by the autoscaler or an earlier watcher.
    async fn fetch_outcome(&self, record: &Record, head: &Head) -> Result<Option<Outcome>>;
    /// None where the job has not ended, and nothing interrupts it.
    async fn collect(
        &self,
        record: &Record,
        interruption: Option<Interruption>,
        is_last_try: bool,
    ) -> Result<Option<Outcome>>;
    /// Returns once the provider confirms that the machines are gone, or with false where they have other work.
    async fn remove(&self, record: &Record) -> Result<bool>;
}

pub(super) struct Watcher<'a, W> {
    world: &'a W,
    /// When an earlier watcher last saw the job.
    checked_before: u64,
    /// With the time at which it was last stored.
    record: Mutex<(Record, Instant)>,
}

fn is_outage(error: &Error) -> bool {
    error.is_retryable() || error.kind == ErrorKind::Timeout
}

/// For how long collecting may fail before the cluster is removed without its results.
fn patience_s(record: &Record, asked: &Option<Interruption>, head: &Head) -> u64 {
    // An autoscaler that had stored results would not have left its head running.
    let may_hold_results = record.launch.was_parked
        || (*head != Head::Running && record.places[record.launch.place].keeps_outcome);
    match asked {
        Some(Interruption::Released) => 0,
        _ if may_hold_results => u64::MAX,
        Some(Interruption::Cancelled) => 120,
        Some(Interruption::TimedOut) => 2 * SETTLE_AFTER_S,
        _ if record.places[record.launch.place].keeps_outcome => u64::MAX,
        _ => DAY_S,
    }
}

/// What is stored as soon as it changes. That includes the first sight of the job since `started`.
fn essence(record: &Record, started: u64) -> impl PartialEq + use<> {
    let attempts = record.run.attempts.iter();
    let attempts: Vec<_> = attempts
        .map(|it| (it.job.is_some(), it.outcome, it.log_is_complete))
        .collect();
    let run = (
        record.run.state,
        record.run.reason.clone(),
        record.is_decided(),
        attempts,
    );
    (
        run,
        record.stage.clone(),
        record.log_position,
        record.failing_for_s,
        (record.was_unwatched, record.launch.was_parked),
        record.is_from_backup,
        record.run.checked > Some(started),
    )
}

impl<'a, W: World> Watcher<'a, W> {
    pub(super) fn new(world: &'a W, record: Record) -> Self {
        Self {
            world,
            checked_before: record.run.checked.unwrap_or_default(),
            record: Mutex::new((record, Instant::now())),
        }
    }

    fn record(&self) -> Record {
        lock(&self.record).0.clone()
    }

    /// A change that cannot be stored is not made.
    fn change<T>(&self, change: impl FnOnce(&mut Record, u64) -> T) -> Result<T> {
        let (record, stored) = &mut *lock(&self.record);
        let mut changed = record.clone();
        let result = change(&mut changed, self.world.now());
        changed.publish();
        if essence(&changed, self.checked_before) != essence(record, self.checked_before)
            || stored.elapsed() >= STORE_EVERY
        {
            self.world.store(&changed)?;
            *stored = Instant::now();
        }
        *record = changed;
        Ok(result)
    }

    fn explain(&self, reason: Option<String>) -> Result<()> {
        self.change(|record, _| {
            if !record.run.state.is_final() {
                record.run.reason = reason;
            }
        })
    }

    fn interruption(&self) -> Option<Interruption> {
        let deadline = lock(&self.record).0.deadline();
        let is_late = deadline.is_some_and(|deadline| self.world.now() >= deadline);
        self.world
            .request()
            .or(is_late.then_some(Interruption::TimedOut))
    }

    /// By the wall clock, which goes on while a laptop sleeps. Returns whether there has been a request.
    async fn wait_until(&self, time: u64) -> Option<Interruption> {
        loop {
            match (self.world.request(), time.saturating_sub(self.world.now())) {
                (None, left @ 1..) => self.world.wait(Duration::from_secs(left.min(60))).await,
                (request, _) => return request,
            }
        }
    }

    async fn interrupted(&self) -> Interruption {
        let deadline = lock(&self.record).0.deadline().unwrap_or(u64::MAX);
        self.wait_until(deadline)
            .await
            .unwrap_or(Interruption::TimedOut)
    }

    async fn look(&self) -> Result<Look> {
        let look = self.world.look(&self.record()).await?;
        let has_head = !matches!(look.head, Head::Gone(_) | Head::Parked);
        self.change(|record, now| record.saw_machines(has_head, look.hourly, now))?;
        Ok(look)
    }

    async fn confirmed_head(&self) -> Result<Head> {
        match self.look().await?.head {
            Head::Gone(_) => sleep(CONFIRM_AFTER).await,
            other => return Ok(other),
        }
        Ok(self.look().await?.head)
    }

    async fn watching<T>(&self, work: impl Future<Output = T>) -> T {
        let record = self.record();
        tokio::select! {
            biased;
            outcome = Box::pin(work) => outcome,
            never = self.world.keep_watch(&record) => match never {},
        }
    }

    async fn resume_from_backup(&self) -> Result<()> {
        let record = self.record();
        let has_head = match record.stage {
            Stage::Waiting => None,
            _ if !self.world.may_have_created(&record) => None,
            Stage::Removing => Some(false),
            _ => match self.confirmed_head().await? {
                Head::Unsettled(why) => return Err(Error::new(ErrorKind::Transient, why)),
                head => Some(!matches!(head, Head::Gone(_))),
            },
        };
        self.change(|record, now| record.resume_from_backup(has_head, now))
    }

    async fn wait_for_launch(&self) -> Result<()> {
        let record = self.record();
        self.wait_until(
            record
                .next_launch_at
                .min(record.deadline().unwrap_or(u64::MAX)),
        )
        .await;
        let interruption = self.interruption();
        self.change(|record, now| match &interruption {
            Some(interruption) => record.interrupt(interruption, now),
            None => record.begin_launch(now),
        })
    }

    /// Returns once the cluster has been queued for too long.
    async fn watch_queue(&self, has_run: &Mutex<bool>) -> Error {
        let since = Instant::now();
        loop {
            sleep(self.world.look_interval(since.elapsed())).await;
            if !self.world.may_have_created(&self.record()) {
                continue;
            }
            let Ok(Look { head, queued, .. }) = self.look().await else {
                continue;
            };
            *lock(has_run) |= head == Head::Running;
            if let (Ok(true), Some(why)) = (
                self.change(|record, now| record.saw_queue(queued.clone(), now)),
                queued,
            ) {
                return Error::new(
                    ErrorKind::NoCapacity,
                    format!("it was queued past `--queue-timeout`: {why}"),
                );
            }
        }
    }

    /// An error means that the launch is to go on.
    async fn classify(&self, error: &Error, has_run: bool) -> Result<Refusal> {
        let record = self.record();
        let has_created = self.world.may_have_created(&record);
        Ok(match error.kind {
            ErrorKind::NoCapacity | ErrorKind::Quota => Refusal::NoCapacity,
            ErrorKind::Conflict if !has_created => Refusal::Taken,
            // The login has worked before, and may be renewed.
            ErrorKind::Denied if !has_created && record.launch.number > 1 => Refusal::Unreachable,
            _ if !has_created && is_outage(error) => Refusal::Unreachable,
            _ if !has_created => Refusal::Broken,
            _ => match self.confirmed_head().await? {
                Head::Gone(_) if has_run || error.kind == ErrorKind::NodeFailed => {
                    Refusal::HeadLost
                }
                _ if error.is_retryable() && record.failing_for_s < FEW_TRIES_S => {
                    return Err(error.clone());
                }
                _ if error.is_retryable() => Refusal::Unreachable,
                _ => Refusal::Broken,
            },
        })
    }

    async fn launch(&self) -> Result<()> {
        let (record, has_run) = (self.record(), Mutex::new(false));
        let launched = tokio::select! {
            biased;
            interruption = self.interrupted() => {
                return self.change(|record, now| record.interrupt(&interruption, now));
            }
            launched = self.world.launch(&record) => launched,
            error = self.watch_queue(&has_run) => Err(error),
        };
        let Err(error) = launched else {
            return self.change(|record, _| record.launched());
        };
        let has_run = *lock(&has_run);
        let refusal = self.classify(&error, has_run).await?;
        self.change(|record, now| record.launch_failed(refusal, error, now))
    }

    async fn submit(&self) -> Result<()> {
        let (record, head) = (self.record(), self.confirmed_head().await?);
        // An earlier watcher may have submitted the job, and that may have ended since.
        let is_over =
            head == Head::Parked || self.world.fetch_outcome(&record, &head).await?.is_some();
        let interruption = self.interruption();
        if is_over || matches!(head, Head::Gone(_)) || interruption.is_some() {
            return self.change(|record, _| record.begin_collecting(interruption));
        }
        match self.watching(self.world.submit(&record)).await {
            Ok(()) => {
                let tries = self.world.tries(&record, false).await?;
                self.change(|record, now| {
                    record.saw_tries(&tries, now);
                    record.resume_running();
                })
            }
            Err(error) if is_ray_gone(&error) => {
                self.change(|record, _| record.begin_collecting(None))
            }
            Err(error) if is_outage(&error) || error.kind == ErrorKind::Local => Err(error),
            Err(error) if self.confirmed_head().await? != Head::Running => Err(error),
            Err(error) => {
                self.change(|record, now| record.launch_failed(Refusal::Broken, error, now))
            }
        }
    }

    async fn until_head_goes(&self) -> Result<()> {
        let since = Instant::now();
        loop {
            match self.look().await.map(|look| look.head) {
                Ok(Head::Gone(_) | Head::Parked) => return Ok(()),
                Err(error) if error.kind == ErrorKind::Denied => return Err(error),
                _ => sleep(self.world.look_interval(since.elapsed())).await,
            }
        }
    }

    async fn run_job(&self) -> Result<()> {
        let interruption = self.watching(async {
            tokio::select! {
                biased;
                interruption = self.interrupted() => Ok(Some(interruption)),
                gone = self.until_head_goes() => gone.map(|()| None),
                over = self.until_job_is_over() => over.map(|()| None),
            }
        });
        let interruption = interruption.await?;
        self.change(|record, _| record.begin_collecting(interruption))
    }

    async fn find_outcome(
        &self,
        head: &Head,
        asked: &Option<Interruption>,
    ) -> Result<Option<Outcome>> {
        let record = self.record();
        let patience = if self.world.request().is_some() {
            30
        } else {
            SETTLE_AFTER_S
        };
        match (self.world.fetch_outcome(&record, head).await?, head) {
            (Some(outcome), _) => Ok(Some(outcome)),
            (None, Head::Running) => {
                self.world
                    .collect(&record, asked.clone(), record.failing_for_s >= patience)
                    .await
            }
            (None, Head::Gone(why)) => {
                let interruption = asked.clone().unwrap_or(Interruption::Lost(why.clone()));
                Ok(Some(Outcome::bare(interruption, self.world.now())))
            }
            (None, Head::Unsettled(why)) => Err(Error::new(ErrorKind::Transient, why)),
            (None, Head::Parked) => Err(Error::new(
                ErrorKind::Transient,
                "the stopped head is starting",
            )),
        }
    }

    async fn collect(&self, asked: Option<Interruption>) -> Result<()> {
        let asked = self.world.request().or(asked).or(self.interruption());
        self.change(|record, _| record.stage = Stage::Collecting(asked.clone()))?;
        // The cluster is the user's now, so nothing waits for it.
        let is_released = asked == Some(Interruption::Released);
        let head = match self.confirmed_head().await {
            Err(error) if is_released => Head::Unsettled(error.message.clone()),
            head => head?,
        };
        self.change(|record, _| record.launch.was_parked |= head == Head::Parked)?;
        let record = self.record();
        // A cancel alone does not give up on results that are known to be there.
        let is_held = asked == Some(Interruption::Cancelled) && self.world.keeps_results(&record);
        let give_up_after = match is_held {
            true => patience_s(&record, &None, &head),
            false => patience_s(&record, &asked, &head),
        };
        let may_retry = |error: &Error| {
            self.record().failing_for_s < give_up_after
                || (error.kind == ErrorKind::Quota
                    && !is_released
                    && self.world.keeps_results(&record))
        };
        let outcome = match self.watching(self.find_outcome(&head, &asked)).await {
            Ok(Some(outcome)) => outcome,
            Ok(None) => return self.change(|record, _| record.resume_running()),
            Err(error) if may_retry(&error) => {
                return Err(error.context(match asked {
                    Some(Interruption::TimedOut) => {
                        "its timeout has passed, but its outcome cannot be collected yet"
                    }
                    _ => "its results cannot be collected yet",
                }));
            }
            Err(error) => {
                let unknown = Interruption::Unknown(error.message.clone());
                Outcome::bare(asked.unwrap_or(unknown), self.world.now())
            }
        };
        self.conclude(&outcome, head == Head::Running)
    }

    async fn keep(&self) -> Result<()> {
        self.change(|record, now| record.announce_end(now))?;
        let until = self.record().run.kept_until.unwrap_or_default();
        let request = self.watching(async {
            tokio::select! {
                biased;
                request = self.wait_until(until) => Ok(request),
                gone = self.until_head_goes() => gone.map(|()| None),
            }
        });
        let is_released = request.await? == Some(Interruption::Released);
        self.change(|record, now| {
            record.stop_keeping();
            if is_released {
                record.leave_cluster(false, now);
            }
        })
    }

    async fn remove(&self) -> Result<()> {
        if let Some(interruption) = self.interruption() {
            self.change(|record, now| record.interrupt(&interruption, now))?;
        }
        let record = self.record();
        if record.failing_for_s >= FEW_TRIES_S {
            self.change(|record, now| record.announce_end(now))?;
        }
        let is_gone = if !self.world.may_have_created(&record) {
            true
        } else if self.world.request() == Some(Interruption::Released) {
            false
        } else {
            let removed = self.world.remove(&record).await;
            removed.map_err(|error| error.context("its cluster is not removed yet"))?
        };
        if !is_gone && !record.is_decided() {
            let message =
                "the next attempt waits until the other work on its old cluster has ended";
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        self.change(|record, now| record.leave_cluster(is_gone, now))
    }

    /// Time in which the provider cannot be asked does not count toward giving up on the results.
    async fn pause_after(&self, error: &Error, failures: u64) -> Result<()> {
        let record = self.record();
        let counts = record.stage == Stage::Removing || self.world.look(&record).await.is_ok();
        let pause = if counts {
            record.failing_for_s / 4
        } else {
            failures.min(30)
        }
        // A head that has been started for its results stops again after two minutes.
        .clamp(1, if record.launch.was_parked { 45 } else { 300 });
        // Each try keeps a stopped head running and billed, so after a day they come in short bursts.
        let is_resting =
            record.launch.was_parked && record.failing_for_s > DAY_S && failures.is_multiple_of(20);
        let pause = if is_resting { DAY_S / 4 } else { pause };
        self.change(|record, _| record.failing_for_s += if counts { pause } else { 0 })?;
        self.explain(Some(error.message.clone()))?;
        let until = Instant::now() + Duration::from_secs(pause);
        let is_cancelled = || self.world.request() == Some(Interruption::Cancelled);
        while is_resting && is_cancelled() && Instant::now() < until {
            sleep(LOOK_EVERY).await;
        }
        match self.world.request() {
            Some(_) => sleep(Duration::from_secs(pause.min(30))).await,
            None => self.world.wait(Duration::from_secs(pause)).await,
        }
        Ok(())
    }

    /// This is no failure, so it does not count toward giving up on the results.
    async fn wait_for_quota(&self, error: &Error) -> Result<()> {
        self.explain(Some(error.message.clone()))?;
        // Otherwise the autoscaler would take the cluster for idle, and remove it with the results.
        match self.world.request() {
            // `wait` would return at once.
            Some(_) => self.watching(sleep(CHECK_QUOTA_EVERY)).await,
            None => self.watching(self.world.wait(CHECK_QUOTA_EVERY)).await,
        }
        Ok(())
    }

    /// Returns once the run is over, or `is_enough` says so. After an error, another watcher may do better: it may
    /// have a login that this one lacks.
    pub(super) async fn watch(&self, is_enough: impl Fn(&Record, u64) -> bool) -> Result<Record> {
        let mut failures = 0;
        loop {
            let (stage, is_from_backup) = {
                let record = &lock(&self.record).0;
                if record.stage == Stage::Done || is_enough(record, self.world.now()) {
                    return Ok(record.clone());
                }
                (record.stage.clone(), record.is_from_backup)
            };
            let is_collecting = matches!(stage, Stage::Collecting(_));
            let step = match stage {
                _ if is_from_backup && self.world.request().is_none() => {
                    Box::pin(self.resume_from_backup()).await
                }
                Stage::Waiting => Box::pin(self.wait_for_launch()).await,
                Stage::Launching => Box::pin(self.launch()).await,
                Stage::Submitting => Box::pin(self.submit()).await,
                Stage::Running => Box::pin(self.run_job()).await,
                Stage::Collecting(asked) => Box::pin(self.collect(asked)).await,
                Stage::Keeping => Box::pin(self.keep()).await,
                Stage::Removing | Stage::Done => Box::pin(self.remove()).await,
            };
            let Err(error) = step else {
                failures = 0;
                continue;
            };
            failures += 1;
            match error.kind {
                ErrorKind::Quota if is_collecting && !self.record().launch.was_parked => {
                    self.wait_for_quota(&error).await?
                }
                _ => Box::pin(self.pause_after(&error, failures)).await?,
            }
            if error.kind == ErrorKind::Denied && self.world.request().is_none() {
                return Err(error);
            }
        }
    }
}

#[test]
fn neither_a_cancel_nor_the_timeout_gives_up_on_a_head_that_may_hold_results() {
    let place = raylift_core::run::Place {
        keeps_outcome: true,
        ..Default::default()
    };
    let mut record = Record::new(Default::default(), Default::default(), vec![place]);
    let each = |record: &Record, head: Head| {
        [Interruption::Cancelled, Interruption::TimedOut]
            .map(|asked| patience_s(record, &Some(asked), &head))
    };
    assert_eq!(each(&record, Head::Running), [120, 1200]);
    assert_eq!(
        each(&record, Head::Unsettled("no route".into())),
        [u64::MAX; 2]
    );
    record.launch.was_parked = true;
    assert_eq!(each(&record, Head::Running), [u64::MAX; 2]);
}
