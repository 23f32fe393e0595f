//! A watcher's world outside tests: the run's directory, its clusters and their Ray.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::run::{Interruption, Outcome, Record, Try, TryEnd};
use raylift_ray::jobs::Jobs;
use raylift_ray::submission::Submission;
use raylift_sys::backoff::jittered;
use raylift_sys::{files, lock, unix_time};
use tokio::time::{Instant, sleep};

use super::launch::{LaunchFile, Launched, launch};
use super::request::StoredRequest;
use super::watcher::{Head, LOOK_EVERY, Look, World};
use crate::backend::Backend;
use crate::cluster::Cluster;
use crate::machines::observe::{ObserveOptions, observe};
use crate::machines::work::running_head;
use crate::open::Opener;
use crate::results::bucket::Bucket;
use crate::results::fetch::Source;
use crate::results::handover::{hand_over, keep_watch, reached_limit, take_back};
use crate::results::quota::waits_for_quota;
use crate::results::{
    self, Assignment, Collector, FILES, MAX_TENANT_LOG_BYTES, OUTCOME, RunTerms, Storage,
    read_outcome,
};
use crate::run_store::RunDirectory;

/// The watcher tries again itself, after it has looked at the head.
const RAY_TIMEOUT: Duration = Duration::from_secs(3);

/// What is known of the latest launch.
struct Current {
    cluster: Launched,
    assignment: Assignment,
    terms: RunTerms,
    jobs: Mutex<Option<Arc<Jobs>>>,
    tries: Mutex<Vec<Try>>,
}

impl Current {
    async fn jobs(&self) -> Result<Arc<Jobs>> {
        if let Some(jobs) = lock(&self.jobs).clone() {
            return Ok(jobs);
        }
        let mut jobs = Box::pin(self.cluster.backend.jobs()).await?;
        jobs.time_limit = RAY_TIMEOUT;
        Ok(lock(&self.jobs).insert(Arc::new(jobs)).clone())
    }

    /// After an error, the next call finds the head afresh, and so learns whether Ray has ended.
    fn checked<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|_| *lock(&self.jobs) = None)
    }
}

pub(super) struct RealWorld {
    opener: Opener,
    run: RunDirectory,
    request: StoredRequest,
    current: Mutex<Option<Arc<Current>>>,
}

async fn power_on_head(cluster: &Cluster) -> Result<()> {
    let view = observe(cluster, &ObserveOptions::HEAD).await?;
    let (_, head) = view.head().ok_or_else(|| cluster.not_running())?;
    cluster
        .reporter
        .note("starting the stopped head, to collect the results");
    head.location
        .provider
        .power(true, std::slice::from_ref(&head.machine.id))
        .await
}

impl RealWorld {
    pub(super) fn new(opener: Opener, run: RunDirectory) -> Result<Self> {
        let request = StoredRequest::read(&opener.connector.env, &run)?;
        Ok(Self {
            opener,
            run,
            request,
            current: Mutex::default(),
        })
    }

    fn is_for_tenant(&self) -> bool {
        self.opener.hosting.is_some()
    }

    /// The work is made only then, so that a run which waits holds little memory.
    async fn in_turn<F: Future>(&self, work: impl FnOnce() -> F) -> F::Output {
        let _permit = match &self.opener.hosting {
            Some(hosting) => hosting.ending_runs.acquire().await.ok(),
            None => None,
        };
        Box::pin(work()).await
    }

    fn current(&self, record: &Record) -> Result<Arc<Current>> {
        let (launch, options) = (&record.launch, &record.options);
        if let Some(current) = lock(&self.current)
            .clone()
            .filter(|it| it.terms.launch == launch.number)
        {
            return Ok(current);
        }
        let lost = || Error::new(ErrorKind::Local, "the run's `launch.json` is missing");
        let file = LaunchFile::read(&self.run, launch.number)?.ok_or_else(lost)?;
        let terms = RunTerms {
            id: self.run.id.clone(),
            launch: launch.number,
            first_try: launch.first_try,
            recoveries: launch.budget.recoveries,
            deadline: record.deadline(),
            keep_on_failure_s: options.keep_on_failure_s,
            download: options.download.clone(),
            storage: file.storage.clone(),
        };
        let current = Current {
            cluster: Launched::open(
                &self.opener,
                &self.run.id,
                file,
                &self.request.files[launch.place],
            )?,
            assignment: Assignment {
                submission: self.request.submission.clone(),
                max_retries: launch.budget.retries,
                run: Some(terms.clone()),
            },
            terms,
            jobs: Mutex::default(),
            tries: Mutex::default(),
        };
        Ok(lock(&self.current).insert(Arc::new(current)).clone())
    }

    fn submission(&self) -> Result<Submission> {
        self.request
            .submission
            .with_packages(&self.run.path.join("packages"))
    }

    fn audit(&self, record: &Record, doing: &str) {
        if let Some(hosting) = &self.opener.hosting {
            (hosting.audit)(
                &record.launch.cluster,
                Ok(format!("run `{}` {doing}", self.run.id)),
            );
        }
    }

    fn keep_journal(&self, record: &Record) {
        let (connector, name) = (&self.opener.connector, &record.launch.cluster);
        let _ = connector
            .store
            .append_events(name, &connector.reporter.take_journal());
    }

    /// Gives the outcome's files to the run.
    fn adopt(&self, record: &Record, outcome: Option<Outcome>) -> Result<Option<Outcome>> {
        if outcome.is_some() {
            let stored = self.run.results(record.launch.number).join(FILES);
            files::optional(fs_err::rename(stored, self.run.files()))?;
        }
        Ok(outcome)
    }

    async fn fetch_from_cluster(
        &self,
        current: &Current,
        cluster: &Cluster,
        head: &Head,
    ) -> Result<Option<Outcome>> {
        let (terms, directory) = (&current.terms, self.run.results(current.terms.launch));
        let source = match (&terms.storage, head) {
            (Storage::RunDirectory(_) | Storage::Nowhere | Storage::Cluster, _)
            | (_, Head::Unsettled(_)) => None,
            (_, Head::Running) => {
                let view = observe(cluster, &ObserveOptions::HEAD).await?;
                running_head(cluster, &view)?.shell(0).map(Source::Host)
            }
            (Storage::Bucket(url), _) => Some(Source::Bucket(Bucket::open(cluster, url).await?)),
            _ => current.cluster.home()?,
        };
        match source {
            Some(source) => source.fetch(terms, &directory).await,
            None => Ok(None),
        }
    }
}

#[async_trait]
impl World for RealWorld {
    fn now(&self) -> u64 {
        unix_time()
    }

    fn store(&self, record: &Record) -> Result<()> {
        match self.run.is_active() {
            true => self.run.write(record),
            false => Err(Error::new(
                ErrorKind::Cancelled,
                "the run's record was removed",
            )),
        }
    }

    fn request(&self) -> Option<Interruption> {
        self.run.request()
    }

    async fn wait(&self, time: Duration) {
        let until = Instant::now() + time;
        let poll = Duration::from_millis(if self.is_for_tenant() { 1000 } else { 200 });
        while self.run.request().is_none() && Instant::now() < until {
            sleep(poll.min(until.saturating_duration_since(Instant::now()))).await;
        }
    }

    fn log_size(&self) -> u64 {
        self.run.size("log")
    }

    fn append_log(&self, text: &[u8], is_last: bool) -> Result<bool> {
        let fits =
            !self.is_for_tenant() || self.log_size() as usize + text.len() <= MAX_TENANT_LOG_BYTES;
        fits.then(|| self.run.append_log(text, is_last))
            .transpose()
            .map(|written| written.is_some())
    }

    async fn launch(&self, record: &Record) -> Result<()> {
        if self.may_have_created(record) {
            self.current(record)?.cluster.check_login().await?;
        }
        self.audit(record, "launches its cluster");
        let launched = launch(
            &self.opener,
            &self.run,
            record,
            &self.request.files[record.launch.place],
        )
        .await;
        *lock(&self.current) = None;
        self.keep_journal(record);
        launched
    }

    fn keeps_results(&self, record: &Record) -> bool {
        waits_for_quota(&self.run, record) && !self.run.discards_results()
    }

    fn may_have_created(&self, record: &Record) -> bool {
        record.launch.was_ready
            || !matches!(LaunchFile::read(&self.run, record.launch.number), Ok(None))
    }

    async fn look(&self, record: &Record) -> Result<Look> {
        self.current(record)?.cluster.look().await
    }

    fn look_interval(&self, quiet_for: Duration) -> Duration {
        let current = lock(&self.current).clone();
        let cluster = current.as_ref().and_then(|it| it.cluster.machines());
        cluster.map_or(LOOK_EVERY, |cluster| {
            cluster.polite_wait(jittered(LOOK_EVERY), quiet_for)
        })
    }

    async fn submit(&self, record: &Record) -> Result<()> {
        let (current, submission) = (self.current(record)?, self.submission()?);
        if let Some(cluster) = current
            .cluster
            .machines()
            .filter(|_| current.terms.storage != Storage::Cluster)
        {
            hand_over(cluster, &current.assignment, &submission.packages).await?;
        }
        let jobs = current.cluster.backend.jobs().await?;
        jobs.submit_as(&submission, &current.assignment.job_id(0))
            .await
            .map(drop)
    }

    async fn tries(&self, record: &Record, retries: bool) -> Result<Vec<Try>> {
        let current = self.current(record)?;
        let (jobs, mut tries) = (current.jobs().await?, lock(&current.tries).clone());
        let read = match retries {
            true => {
                Box::pin(results::advance(
                    &jobs,
                    &current.assignment,
                    || self.submission(),
                    &mut tries,
                ))
                .await
            }
            false => results::read_tries(&jobs, &current.assignment, &mut tries).await,
        };
        lock(&current.tries).clone_from(&tries);
        self.opener.connector.reporter.take_journal();
        current.checked(read).map(|()| tries)
    }

    async fn follow(
        &self,
        record: &Record,
        id: &str,
        on_text: &mut (dyn for<'a> FnMut(&'a str) + Send),
    ) -> Result<()> {
        let current = self.current(record)?;
        current
            .checked(current.jobs().await?.follow(id, on_text).await)
            .map(drop)
    }

    async fn keep_watch(&self, record: &Record) -> Infallible {
        let current = self
            .current(record)
            .ok()
            .filter(|it| it.terms.storage != Storage::Cluster);
        match current.as_ref().and_then(|it| it.cluster.machines()) {
            Some(cluster) => keep_watch(cluster).await,
            None => std::future::pending().await,
        }
    }

    async fn fetch_outcome(&self, record: &Record, head: &Head) -> Result<Option<Outcome>> {
        let (current, stored) = (
            self.current(record)?,
            read_outcome(&self.run.results(record.launch.number))?,
        );
        if let (Backend::Managed(cluster), Head::Gone(_), None) =
            (&current.cluster.backend, head, &stored)
        {
            return Box::pin(results::stored::read_stored(cluster, &current.assignment)).await;
        }
        let Some(cluster) = current.cluster.machines().filter(|_| stored.is_none()) else {
            return self.adopt(record, stored);
        };
        match (self.fetch_from_cluster(&current, cluster, head).await, head) {
            (Ok(None) | Err(_), Head::Parked) => power_on_head(cluster).await.map(|()| None),
            // The workers of a lost head have nothing to keep, and must not be billed meanwhile.
            (Err(error), Head::Gone(_)) => current
                .cluster
                .remove(&self.opener, "")
                .await
                .and(Err(error)),
            (fetched, _) => self.adopt(record, fetched?),
        }
    }

    async fn collect(
        &self,
        record: &Record,
        interruption: Option<Interruption>,
        is_last_try: bool,
    ) -> Result<Option<Outcome>> {
        let current = self.current(record)?;
        let mut known = lock(&current.tries).clone();
        let was_stopped =
            interruption.is_none() && known.iter().any(|it| it.end == Some(TryEnd::Stopped));
        let interruption = match current
            .cluster
            .machines()
            .filter(|_| was_stopped && current.terms.storage != Storage::Cluster)
        {
            Some(cluster) => reached_limit(cluster).await?.map(Interruption::Autostop),
            None => interruption,
        };
        // Ray may have forgotten what an earlier watcher has seen, while the files are still there.
        known.extend(
            record
                .attempts_here()
                .iter()
                .skip(known.len())
                .map_while(|attempt| {
                    let job = record.run.job.clone().unwrap_or_default();
                    Some(Try {
                        id: attempt.job.clone()?,
                        started: job["start_time"].as_u64().map(|ms| ms / 1000),
                        job,
                        ..Try::default()
                    })
                }),
        );
        let collector = Collector {
            assignment: &current.assignment,
            nodes: current.cluster.machines(),
            directory: &self.run.results(record.launch.number),
            cost: None,
            is_last_try,
            is_for_tenant: self.is_for_tenant(),
            keeps_cancelled: !self.run.discards_results()
                && record
                    .deadline()
                    .is_none_or(|deadline| self.now() < deadline),
        };
        let collect = || async {
            let jobs = current.jobs().await;
            collector
                .collect(jobs.as_deref().map_err(Error::clone), known, interruption)
                .await
        };
        let collected = self.in_turn(collect).await;
        self.adopt(record, current.checked(collected)?)
    }

    async fn remove(&self, record: &Record) -> Result<bool> {
        let (current, reporter) = (self.current(record)?, &self.opener.connector.reporter);
        if record.failing_for_s == 0 {
            self.audit(record, "removes its cluster");
        }
        let command = self.request.submission.entrypoint();
        let removed = self
            .in_turn(|| current.cluster.remove(&self.opener, command))
            .await;
        self.keep_journal(record);
        let is_gone = removed?;
        if let Some(cluster) = current
            .cluster
            .machines()
            .filter(|_| !is_gone && current.terms.storage != Storage::Cluster)
        {
            take_back(cluster, record.options.detach).await?;
        }
        // What could not be collected stays where it is.
        let is_collected = self
            .run
            .results(record.launch.number)
            .join(OUTCOME)
            .exists();
        if let Some(home) = current.cluster.home()?.filter(|_| is_collected) {
            reporter.tolerate(home.clear(&current.terms).await);
        }
        Ok(is_gone)
    }
}
