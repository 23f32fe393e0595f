//! Finding out whether a cluster has work, which `raylift_core::autostop` decides by.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::autostop::may_yet_run;
use raylift_core::scale::Obstacle;
use raylift_core::text::quoted;
use raylift_ray::gcs::Gcs;
use raylift_ray::gcs::autoscaler::ResourceState;
use raylift_ray::jobs::Jobs;
use raylift_ray::submission::Submission;
use raylift_sys::files;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::cluster::Cluster;
use crate::controller::read_json;
use crate::machines::activity::commands_on;
use crate::machines::observe::View;
use crate::machines::work::head_dashboard;

const JOB_POLL: Duration = Duration::from_secs(2);

/// How often, at most, an idle cluster's nodes are asked for running commands.
const COMMAND_POLL: Duration = Duration::from_secs(30);

pub(crate) struct ActivityWatch {
    directory: PathBuf,
    /// When a command last marked the cluster as used. Only a change of it counts.
    used: Option<SystemTime>,
    /// When Ray was last asked about jobs, how many it had ever had, and whether one was running.
    jobs: Option<(Instant, usize, bool)>,
    /// When the nodes were last asked for running commands, and whether they had one.
    commands: Option<(Instant, bool)>,
    job: Option<JoinHandle<Option<String>>>,
    job_ended: Option<String>,
    /// Its job has ended, and nothing else is running.
    is_finished: bool,
}

/// Sees the job of `run --detach` through its retries, and says how it ended. None where Ray has lost it.
async fn follow(cluster: Cluster, directory: PathBuf) -> Option<String> {
    let attempt = async || {
        let mut submission: Submission = read_json(&directory.join("job.json"))?;
        for path in files::entries(&directory.join("job"))? {
            submission.packages.push((
                path.file_name().unwrap_or_default().display().to_string(),
                fs_err::read(&path)?,
            ));
        }
        let (jobs, mut last) = (
            Jobs::new(
                &cluster.env,
                &cluster.reporter,
                head_dashboard(&cluster).await?,
            ),
            submission.id.clone(),
        );
        loop {
            // It was submitted before it was handed over, so Ray has been restarted since.
            if jobs.find(&submission.id).await?.is_none() {
                let lost = format!(
                    "job `{}` was lost with the head's Ray, so the cluster is not removed for it",
                    submission.id
                );
                cluster.reporter.warn(lost, None);
                return Ok(None);
            }
            let job = jobs.current_try(&submission).await?;
            if job.has_ended() {
                return Result::Ok(Some(format!(
                    "its job `{}` has ended as {}",
                    job.id, job.status
                )));
            } else if job.id != last {
                cluster.reporter.note(format!(
                    "job `{last}` has failed, and is tried again as `{}`",
                    job.id
                ));
                last = job.id;
            }
            sleep(JOB_POLL).await;
        }
    };
    let mut told = String::new();
    loop {
        match attempt().await {
            Ok(ending) => return ending,
            Err::<_, Error>(error) if error.kind == ErrorKind::Usage => {
                return Some(format!("its job cannot run: {error}"));
            }
            Err(error) if error.message != told => {
                cluster
                    .reporter
                    .warn(format!("cannot follow the job: {error}"), None);
                told = error.message.clone();
            }
            Err(_) => {}
        }
        sleep(JOB_POLL).await;
    }
}

pub(crate) enum DetachedJob {
    /// There is none, or it or other work is still running.
    Unfinished,
    /// It has ended in this way, and nothing else is running.
    Finished(String),
    /// Whoever restarted Ray has taken the cluster over, so it is no longer one for a single job.
    Lost,
}

impl ActivityWatch {
    pub(crate) fn new(directory: &Path) -> Self {
        let directory = directory.to_owned();
        Self {
            directory,
            used: None,
            jobs: None,
            job: None,
            job_ended: None,
            commands: None,
            is_finished: false,
        }
    }

    async fn has_job(&mut self, gcs: &Gcs, idle: Duration, limit: Duration) -> bool {
        let is_fresh =
            |at: &Instant| at.elapsed() < (limit / 10).min(Duration::from_secs(10)) && idle < limit;
        if let Some((.., running)) = self.jobs.filter(|(at, ..)| is_fresh(at)) {
            return running;
        }
        let Ok(jobs) = gcs.jobs().await else {
            return true;
        };
        let before = self
            .jobs
            .replace((Instant::now(), jobs.ever, !jobs.running.is_empty()));
        !jobs.running.is_empty() || before.is_some_and(|(_, ever, _)| ever != jobs.ever)
    }

    /// A command that has ended since the last check was work until now.
    async fn has_command(&mut self, view: &View, idle: Duration, limit: Duration) -> bool {
        let is_due = idle >= limit;
        if let Some((_, running)) = self
            .commands
            .filter(|(at, _)| at.elapsed() < (limit / 4).min(COMMAND_POLL) && !is_due)
        {
            return running;
        }
        let machines: Vec<_> = view.machines.values().collect();
        let running = commands_on(machines).await.may_be_running();
        self.commands
            .replace((Instant::now(), running))
            .is_some_and(|(_, before)| before)
            || running
    }

    /// What `status` says of the job that it follows.
    pub(crate) fn deferred(&self) -> Option<String> {
        let when = match (&self.job, &self.job_ended) {
            (_, Some(why)) => format!("its other work has ended; {why}"),
            (Some(_), None) => "the job of `run --detach` and all other work have ended".to_owned(),
            (None, None) => return None,
        };
        Some(format!("its controller removes the cluster once {when}"))
    }

    /// Follows the job of `run --detach`, if there is one. `idle` is how long the cluster has had no work.
    pub(crate) async fn check_job(
        &mut self,
        cluster: &Cluster,
        view: &View,
        idle: Duration,
    ) -> DetachedJob {
        match self.job.take_if(|job| job.is_finished()) {
            Some(job) => self.job_ended = job.await.ok().flatten(),
            None if self.job.is_none() && self.job_ended.is_none() => {
                if self.directory.join("job.json").exists() {
                    self.job = Some(tokio::spawn(follow(
                        cluster.clone(),
                        self.directory.clone(),
                    )));
                }
                return DetachedJob::Unfinished;
            }
            None if self.job.is_some() => return DetachedJob::Unfinished,
            None => {}
        }
        let Some(ending) = self.job_ended.clone() else {
            for name in ["job.json", "one-job"] {
                let _ = fs_err::remove_file(self.directory.join(name));
            }
            let _ = fs_err::remove_dir_all(self.directory.join("job"));
            return DetachedJob::Lost;
        };
        let limit = if self.is_finished {
            Duration::ZERO
        } else {
            4 * JOB_POLL
        };
        self.is_finished = view.running_jobs().await.is_ok_and(|jobs| jobs.is_empty())
            && !self.has_command(view, idle, limit).await;
        if self.is_finished {
            DetachedJob::Finished(ending)
        } else {
            DetachedJob::Unfinished
        }
    }

    /// The work that the cluster has had since the last call, in words. `ray` is none where Ray is certainly not running, and an
    /// error counts as work. The nearer `idle` is to its `limit`, the more often it asks.
    pub(crate) async fn find_work(
        &mut self,
        view: &View,
        ray: &Result<Option<(Gcs, ResourceState)>>,
        unmet: &BTreeMap<String, Obstacle>,
        (idle, limit): (Duration, Duration),
    ) -> Option<String> {
        let used = self
            .directory
            .join("used")
            .metadata()
            .and_then(|found| found.modified())
            .ok();
        let is_used = std::mem::replace(&mut self.used, used) != used;
        let work = match ray {
            Err(_) => "a Ray that does not answer",
            Ok(Some((_, state)))
                if let used @ [_, ..] = &Vec::from_iter(state.resources_in_use())[..] =>
            {
                return Some(format!(
                    "tasks or actors that hold {}",
                    quoted(used.iter().take(5))
                ));
            }
            Ok(Some((_, state))) if may_yet_run(&state.demand(), unmet) => {
                "work that waits for capacity"
            }
            _ if is_used => "a raylift command, such as `attach` or a copy",
            Ok(Some((gcs, _))) if self.has_job(gcs, idle, limit).await => {
                "a job or a driver; see `raylift job list`"
            }
            _ if self.has_command(view, idle, limit).await => {
                "a command that `exec` or `submit` started"
            }
            _ => return None,
        };
        Some(work.to_owned())
    }
}
