//! Seeing to a run's job while its watcher is away: retrying it, and storing its results before the cluster ends.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use raylift_core::api::{Error, Result};
use raylift_core::run::{Interruption, Outcome, Try};
use raylift_ray::jobs::Jobs;
use raylift_sys::{files, unix_time};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::cluster::Cluster;
use crate::controller::read_json;
use crate::machines::work::head_dashboard;
use crate::results::bucket::Bucket;
use crate::results::{
    Assignment, Collector, FILES, OUTCOME, RunTerms, Storage, advance, is_ray_gone, read_outcome,
};

const POLL: Duration = Duration::from_secs(2);
/// The watcher marks its presence every 5 s.
const AWAY_AFTER: Duration = Duration::from_secs(30);
/// Where the results would be lost, and for a head that was started only to give them up.
const LONG_AWAY_AFTER: Duration = Duration::from_secs(120);
/// After failing for this long, it stores what it can, and keeps that on the head.
const SETTLE_AFTER: Duration = Duration::from_secs(600);

/// A job that is over.
#[derive(Clone)]
pub(super) struct Ended {
    /// In words.
    pub(super) how: String,
    /// Until then the cluster stays as it is.
    pub(super) keep_until: u64,
    /// Only the head's disk has the results.
    pub(super) is_on_head: bool,
    pub(super) may_stop_head: bool,
    /// They belong in a bucket, and the upload is tried again from time to time.
    pub(super) awaits_upload: bool,
}

pub(super) enum JobState {
    /// There is none, or none is submitted.
    Absent,
    /// It or its watcher is at work.
    Busy,
    Ended(Ended),
    /// A job of version 0.1 has gone with its Ray, and whoever restarted that has taken the cluster over.
    Lost,
}

struct Step {
    cluster: Cluster,
    directory: PathBuf,
    assignment: Arc<Assignment>,
    interruption: Option<Interruption>,
    cost: Option<f64>,
    is_last_try: bool,
}

fn in_words(tries: &[Try]) -> String {
    match tries.last() {
        Some(last) => format!(
            "its job `{}` has ended as {}",
            last.id,
            last.job["status"].as_str().unwrap_or_default()
        ),
        None => "its job has ended".to_owned(),
    }
}

fn ended(how: String) -> Ended {
    Ended {
        how,
        keep_until: 0,
        is_on_head: false,
        may_stop_head: false,
        awaits_upload: false,
    }
}

/// None where nothing is stored.
fn results_directory(cluster: &Cluster, assignment: &Assignment) -> Result<Option<PathBuf>> {
    Ok(
        match assignment.run.as_ref().map(|run| (run, &run.storage)) {
            Some((_, Storage::RunDirectory(path))) => Some(path.clone()),
            Some((run, _)) => Some(cluster.env.local()?.home.join(run.directory_on_head())),
            None => None,
        },
    )
}

async fn jobs_of(cluster: &Cluster) -> Result<Jobs> {
    Ok(Jobs::new(
        &cluster.env,
        &cluster.reporter,
        head_dashboard(cluster).await?,
    ))
}

/// Checks on the head what could otherwise fail only when nobody is there, and spares the client a second upload.
pub(super) async fn accept(cluster: &Cluster, directory: &Path) -> Result<()> {
    let assignment: Assignment = read_json(&directory.join("job.json"))?;
    if let Some((run, Storage::Bucket(url))) =
        assignment.run.as_ref().map(|run| (run, &run.storage))
    {
        let checked = async { Bucket::open(cluster, url).await?.check(&run.id).await }.await;
        checked.map_err(|error| {
            error
                .context("the head")
                .also_hint("the head's own identity must be able to write to the bucket")
        })?;
    }
    let submission = assignment
        .submission
        .with_packages(&directory.join("job"))?;
    // The client sends what is missing.
    let _ = async { jobs_of(cluster).await?.upload_packages(&submission).await }.await;
    Ok(files::write_private(&directory.join("accepted"), b"")?)
}

impl Step {
    async fn upload(
        &self,
        run: &RunTerms,
        url: &str,
        results: &Path,
        outcome: &Outcome,
    ) -> Result<()> {
        let bucket = Bucket::open(&self.cluster, url).await?;
        for name in [FILES, OUTCOME]
            .into_iter()
            .skip(outcome.files.is_none().into())
        {
            bucket
                .upload(&results.join(name), &run.path_in_bucket(name))
                .await?;
        }
        Ok(())
    }

    async fn after_storing(&self, results: &Path, outcome: &Outcome) -> Result<JobState> {
        let run = self
            .assignment
            .run
            .as_ref()
            .expect("only a run has results");
        let is_on_head = match &run.storage {
            Storage::Bucket(url) => match self.upload(run, url, results, outcome).await {
                Err(error) if !self.is_last_try => return Err(error),
                uploaded => uploaded.is_err(),
            },
            storage => matches!(storage, Storage::StoppedHead | Storage::RunningHead),
        };
        Ok(JobState::Ended(Ended {
            how: in_words(&outcome.tries),
            keep_until: if outcome.is_failure() {
                outcome.time + u64::from(run.keep_on_failure_s)
            } else {
                0
            },
            is_on_head,
            may_stop_head: run.storage != Storage::RunningHead,
            awaits_upload: is_on_head && matches!(run.storage, Storage::Bucket(_)),
        }))
    }

    async fn take(&self, tries: &mut Vec<Try>) -> Result<JobState> {
        let (assignment, results) = (
            &*self.assignment,
            results_directory(&self.cluster, &self.assignment)?,
        );
        if let Some((results, outcome)) = results
            .as_ref()
            .zip(results.as_deref().map(read_outcome).transpose()?.flatten())
        {
            return self.after_storing(results, &outcome).await;
        }
        let jobs = jobs_of(&self.cluster).await;
        let submission = || {
            assignment
                .submission
                .with_packages(&self.directory.join("job"))
        };
        let advanced = match &jobs {
            Ok(_) if self.interruption.is_some() => Ok(()),
            Ok(jobs) => advance(jobs, assignment, submission, tries).await,
            Err(error) => Err(error.clone()),
        };
        let (is_settled, is_lost) = (
            assignment.budget().is_settled(tries),
            advanced.as_ref().is_err_and(is_ray_gone),
        );
        let Some(results) = results else {
            return match advanced {
                _ if is_settled || self.interruption.is_some() => {
                    Ok(JobState::Ended(ended(in_words(tries))))
                }
                _ if jobs.is_ok() && (is_lost || advanced.is_ok() && tries.is_empty()) => {
                    Ok(JobState::Lost)
                }
                Err(_) if is_lost => Ok(JobState::Absent),
                advanced => advanced.map(|()| JobState::Busy),
            };
        };
        if !is_settled && !is_lost && self.interruption.is_none() {
            return advanced.map(|()| {
                if tries.is_empty() {
                    JobState::Absent
                } else {
                    JobState::Busy
                }
            });
        }
        let collector = Collector {
            assignment,
            nodes: Some(&self.cluster),
            directory: &results,
            cost: self.cost,
            is_last_try: self.is_last_try,
            is_for_tenant: self.cluster.is_hosted(),
            keeps_cancelled: false,
        };
        match collector
            .collect(
                jobs.as_ref().map_err(Error::clone),
                tries.clone(),
                self.interruption.clone(),
            )
            .await?
        {
            Some(outcome) => self.after_storing(&results, &outcome).await,
            None => Ok(JobState::Busy),
        }
    }
}

pub(super) struct JobKeeper {
    directory: PathBuf,
    assignment: Option<Arc<Assignment>>,
    /// The watcher's mark, and when that last changed.
    watched: (Option<SystemTime>, Instant),
    away_after: Duration,
    step: JoinSet<(Vec<Try>, Result<JobState>)>,
    next_step: Instant,
    tries: Vec<Try>,
    ended: Option<Ended>,
    is_busy: bool,
    /// Since when its steps have failed, and why.
    failing: Option<(Instant, String)>,
}

impl JobKeeper {
    pub(super) fn new(directory: &Path) -> Self {
        Self {
            directory: directory.to_owned(),
            assignment: None,
            watched: (None, Instant::now()),
            away_after: AWAY_AFTER,
            step: JoinSet::new(),
            next_step: Instant::now(),
            tries: Vec::new(),
            ended: None,
            is_busy: true,
            failing: None,
        }
    }

    /// What `status` says of the job.
    pub(super) fn deferred(&self) -> Option<String> {
        let when = match (&self.ended, self.assignment.as_ref()?.run.as_ref()) {
            (
                Some(Ended {
                    is_on_head: true,
                    how,
                    ..
                }),
                _,
            ) => format!("the results are collected; {how}"),
            (Some(ended), _) => format!("its other work has ended; {}", ended.how),
            (None, Some(run)) => {
                format!("the job of run `{}` and all other work have ended", run.id)
            }
            (None, None) => "the job of `run --detach` and all other work have ended".to_owned(),
        };
        Some(format!("its autoscaler removes the cluster once {when}"))
    }

    fn load(&mut self, cluster: &Cluster) -> Option<Arc<Assignment>> {
        let path = self.directory.join("job.json");
        if !path.exists() {
            self.step.abort_all();
            (self.assignment, self.ended) = (None, None);
        } else if self.assignment.is_none() {
            // It may be half written.
            let assignment: Assignment = read_json(&path).ok()?;
            let results = results_directory(cluster, &assignment).ok().flatten();
            self.away_after = match &assignment.run {
                None => Duration::ZERO,
                Some(run) if run.storage == Storage::Nowhere => LONG_AWAY_AFTER,
                Some(_) if results.is_some_and(|path| path.join(OUTCOME).exists()) => {
                    LONG_AWAY_AFTER
                }
                Some(_) => AWAY_AFTER,
            };
            (self.assignment, self.watched.1) = (Some(Arc::new(assignment)), Instant::now());
        }
        self.assignment.clone()
    }

    fn is_watched(&mut self) -> bool {
        let mark = self
            .directory
            .join("watched")
            .metadata()
            .and_then(|found| found.modified())
            .ok();
        if mark != self.watched.0 {
            self.watched = (mark, Instant::now());
        }
        self.watched.1.elapsed() < self.away_after
    }

    /// Returns whether the job is lost.
    fn finish_step(&mut self, cluster: &Cluster) -> bool {
        let Some(Ok((tries, state))) = self.step.try_join_next() else {
            return false;
        };
        (self.tries, self.next_step) = (tries, Instant::now() + POLL);
        let state = match state {
            Ok(state) => state,
            Err(error) => {
                let (since, told) = self
                    .failing
                    .take()
                    .unwrap_or((Instant::now(), String::new()));
                if told != error.message {
                    cluster
                        .reporter
                        .warn(format!("cannot see to the job: {error}"), None);
                }
                // Whether the cluster is idle is then for autostop to find out.
                (self.failing, self.is_busy) = (Some((since, error.message.clone())), false);
                return false;
            }
        };
        (self.failing, self.is_busy) = (None, matches!(state, JobState::Busy));
        if let JobState::Ended(ended) = &state {
            (self.ended, self.next_step) = (Some(ended.clone()), Instant::now() + SETTLE_AFTER);
        }
        matches!(state, JobState::Lost)
    }

    pub(super) fn has_job(&self) -> bool {
        self.assignment.is_some()
    }

    /// With `ending`, the cluster is about to end for that reason, so the job is stopped and its results are stored.
    pub(super) fn check(
        &mut self,
        cluster: &Cluster,
        ending: Option<Interruption>,
        cost: Option<f64>,
    ) -> JobState {
        let Some(assignment) = self.load(cluster) else {
            return JobState::Absent;
        };
        if self.directory.join("collected").exists() {
            return JobState::Ended(self.ended.insert(ended(in_words(&[]))).clone());
        } else if self.finish_step(cluster) {
            let lost = format!(
                "job `{}` was lost with the head's Ray, so the cluster is not removed for it",
                assignment.job_id(0)
            );
            cluster.reporter.warn(lost, None);
            for name in ["job.json", "one-job"] {
                let _ = fs_err::remove_file(self.directory.join(name));
            }
            let _ = fs_err::remove_dir_all(self.directory.join("job"));
            return JobState::Lost;
        }
        let is_watched = self.is_watched();
        match &self.ended {
            // It may be copying the results.
            _ if is_watched
                && (ending.is_none() || self.ended.as_ref().is_some_and(|it| it.is_on_head)) =>
            {
                return JobState::Busy;
            }
            Some(ended) if !ended.awaits_upload => return JobState::Ended(ended.clone()),
            _ => {}
        }
        let deadline = assignment.run.as_ref().and_then(|run| run.deadline);
        let is_late = deadline.is_some_and(|deadline| unix_time() >= deadline);
        if self.step.is_empty() && Instant::now() >= self.next_step {
            let step = Step {
                cluster: cluster.clone(),
                directory: self.directory.clone(),
                interruption: is_late.then_some(Interruption::TimedOut).or(ending),
                is_last_try: self.ended.is_some()
                    || self
                        .failing
                        .as_ref()
                        .is_some_and(|(since, _)| since.elapsed() >= SETTLE_AFTER),
                assignment,
                cost,
            };
            let mut tries = self.tries.clone();
            self.step.spawn(async move {
                let state = Box::pin(step.take(&mut tries)).await;
                (tries, state)
            });
        }
        match &self.ended {
            Some(ended) => JobState::Ended(ended.clone()),
            None if self.is_busy => JobState::Busy,
            None => JobState::Absent,
        }
    }
}
