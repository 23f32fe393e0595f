//! When the controller ends the whole cluster: after a time without work, at an age or a cost, or with its job.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use raylift_core::config::controller::{Autostop, Ending};
use raylift_core::cost::Meter;
use raylift_core::scale::{Demand, Need, Obstacle};
use raylift_core::text::span;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::process::read;
use super::{ControllerReport, now};
use crate::cluster::Cluster;
use crate::cluster::activity::commands_on;
use crate::cluster::observe::View;
use crate::ray::Gcs;
use crate::ray::autoscaler::ResourceState;
use crate::ray::submission::Submission;
use crate::{ErrorKind, Result, files};

const JOB_POLL: Duration = Duration::from_secs(2);

/// How often, at most, an idle cluster's nodes are asked for running commands.
const COMMAND_POLL: Duration = Duration::from_secs(30);

/// Why the cluster ends.
pub(super) struct Cause {
    pub(super) action: Ending,
    /// A word that suits any platform's tags.
    kind: &'static str,
    pub(super) reason: String,
}

fn record(action: Ending, time: u64, reason: &str) -> String {
    let time = humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_secs(time));
    let done = if action == Ending::Stop { "stopped" } else { "removed" };
    format!("its controller {done} it at {time}, since {reason}")
}

impl Cause {
    /// For `status`, afterwards.
    pub(super) fn record(&self) -> String {
        record(self.action, now(), &self.reason)
    }

    pub(super) fn tag(&self) -> String {
        format!("{}-{}", self.kind, now())
    }
}

/// Reads [`Cause::tag`].
pub(super) fn explain_tag(tag: &str) -> Option<String> {
    let (kind, time) = tag.split_once('-')?;
    let reason = match kind {
        "idle" => "it had no work for `idle_minutes`",
        "age" => "it had reached its `max_age_minutes`",
        _ => "it had reached its `max_cost`",
    };
    Some(record(Ending::Stop, time.parse::<u32>().ok()?.into(), reason))
}

pub(super) struct Timer {
    pub(super) rule: Option<Autostop>,
    directory: PathBuf,
    born: u64,
    pub(super) meter: Option<Meter>,
    last_work: Instant,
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
        let mut submission: Submission = read(&directory.join("job.json"))?;
        for path in files::entries(&directory.join("job"))? {
            submission
                .packages
                .push((path.file_name().unwrap_or_default().display().to_string(), fs_err::read(&path)?));
        }
        let (jobs, mut last) = (cluster.jobs().await?, submission.id.clone());
        loop {
            // It was submitted before it was handed over, so Ray has been restarted since.
            if jobs.find(&submission.id).await?.is_none() {
                let lost = format!(
                    "job `{}` was lost with the head's Ray, so the cluster is not removed for it",
                    submission.id
                );
                cluster.launcher.warn(lost, None);
                return Ok(None);
            }
            let job = jobs.current_try(&submission).await?;
            if job.has_ended() {
                return Result::Ok(Some(format!("its job `{}` has ended as {}", job.id, job.status)));
            } else if job.id != last {
                cluster.launcher.note(format!("job `{last}` has failed, and is tried again as `{}`", job.id));
                last = job.id;
            }
            sleep(JOB_POLL).await;
        }
    };
    let mut told = String::new();
    loop {
        match attempt().await {
            Ok(ending) => return ending,
            Err::<_, crate::Error>(error) if error.kind == ErrorKind::Usage => {
                return Some(format!("its job cannot run: {error}"));
            }
            Err(error) if error.message != told => {
                cluster.launcher.warn(format!("cannot follow the job: {error}"), None);
                told = error.message.clone();
            }
            Err(_) => {}
        }
        sleep(JOB_POLL).await;
    }
}

/// What no type can hold would keep the cluster for ever.
fn may_yet_run(demand: &Demand, notes: &ControllerReport) -> bool {
    let mut needs = (0..demand.requests.len()).map(Need::Request).chain((0..demand.groups.len()).map(Need::Group));
    needs.any(|need| notes.unmet.get(&need.name(demand)) != Some(&Obstacle::NoType))
}

impl Timer {
    pub(super) fn new(rule: Option<Autostop>, directory: &Path, meter: Option<Meter>) -> Self {
        let born = fs_err::read_to_string(directory.join("born")).ok().and_then(|text| text.trim().parse().ok());
        let (directory, born) = (directory.to_owned(), born.unwrap_or_else(now));
        Self {
            rule,
            directory,
            born,
            meter,
            last_work: Instant::now(),
            used: None,
            jobs: None,
            job: None,
            job_ended: None,
            commands: None,
            is_finished: false,
        }
    }

    pub(super) fn set_rate(&mut self, hourly: f64) {
        self.meter.get_or_insert_with(|| Meter::new(hourly, now())).set_rate(hourly, now());
    }

    fn too_dear_at(&self) -> Option<u64> {
        self.meter?.reaches(self.rule?.max_cost?)
    }

    async fn has_job(&mut self, gcs: &Gcs, limit: Duration) -> bool {
        let is_fresh =
            |at: &Instant| at.elapsed() < (limit / 10).min(Duration::from_secs(10)) && self.last_work.elapsed() < limit;
        if let Some((.., running)) = self.jobs.filter(|(at, ..)| is_fresh(at)) {
            return running;
        }
        let Ok(jobs) = gcs.jobs().await else { return true };
        let before = self.jobs.replace((Instant::now(), jobs.ever, !jobs.running.is_empty()));
        !jobs.running.is_empty() || before.is_some_and(|(_, ever, _)| ever != jobs.ever)
    }

    /// A command that has ended since the last look was work until now.
    async fn has_command(&mut self, view: &View, limit: Duration) -> bool {
        let is_due = self.last_work.elapsed() >= limit;
        if let Some((_, running)) =
            self.commands.filter(|(at, _)| at.elapsed() < (limit / 4).min(COMMAND_POLL) && !is_due)
        {
            return running;
        }
        let machines: Vec<_> = view.machines.values().collect();
        let running = commands_on(machines).await.may_be_running();
        self.commands.replace((Instant::now(), running)).is_some_and(|(_, before)| before) || running
    }

    /// What `status` says of the job that it follows.
    pub(super) fn deferred(&self) -> Option<String> {
        let when = match (&self.job, &self.job_ended) {
            (_, Some(why)) => format!("its other work has ended; {why}"),
            (Some(_), None) => "the job of `run --detach` and all other work have ended".to_owned(),
            (None, None) => return None,
        };
        Some(format!("its controller removes the cluster once {when}"))
    }

    /// Whoever restarted Ray has taken the cluster over, so it is no longer one for a single job.
    fn forget_job(&mut self, cluster: &Cluster) {
        for name in ["job.json", "one-job"] {
            let _ = fs_err::remove_file(self.directory.join(name));
        }
        let _ = fs_err::remove_dir_all(self.directory.join("job"));
        self.rule = cluster.config().raylift.autostop;
    }

    /// `ray` is none where it is certainly not running. An error counts as work.
    pub(super) async fn tick(
        &mut self,
        cluster: &Cluster,
        view: &View,
        ray: &Result<Option<(Gcs, ResourceState)>>,
        notes: &ControllerReport,
    ) {
        match self.job.take_if(|job| job.is_finished()) {
            Some(job) => match job.await.ok().flatten() {
                None => self.forget_job(cluster),
                ended => self.job_ended = ended,
            },
            None if self.job.is_none() && self.job_ended.is_none() && self.directory.join("job.json").exists() => {
                self.job = Some(tokio::spawn(follow(cluster.clone(), self.directory.clone())));
            }
            None => {}
        }
        if self.job_ended.is_some() {
            self.is_finished = view.running_jobs().await.is_ok_and(|jobs| jobs.is_empty())
                && !self.has_command(view, if self.is_finished { Duration::ZERO } else { 4 * JOB_POLL }).await;
        }
        let Some(limit) = self.rule.and_then(|rule| rule.idle()) else { return };
        let used = self.directory.join("used").metadata().and_then(|found| found.modified()).ok();
        let works = std::mem::replace(&mut self.used, used) != used
            || match ray {
                Ok(Some((gcs, reading))) => {
                    reading.is_in_use() || may_yet_run(&reading.demand(), notes) || self.has_job(gcs, limit).await
                }
                Ok(None) => false,
                Err(_) => true,
            }
            || self.has_command(view, limit).await;
        if works {
            self.last_work = Instant::now();
        }
    }

    /// It is rounded, and leaves out a short lull, so that the notes are not written again and again.
    pub(super) fn ends_at(&self, shown: Option<u64>) -> Option<u64> {
        let (rule, idle) = (self.rule?, self.last_work.elapsed());
        let by_idle =
            rule.idle().filter(|_| idle.as_secs() >= 2).map(|limit| now() + limit.saturating_sub(idle).as_secs());
        let by_age = rule.max_age().map(|limit| self.born + limit.as_secs());
        let at = by_idle.into_iter().chain(by_age).chain(self.too_dear_at()).min()?;
        shown.filter(|shown| shown.abs_diff(at) <= 2).or(Some(at))
    }

    pub(super) fn due(&self) -> Option<Cause> {
        if let Some(why) = self.job_ended.as_ref().filter(|_| self.is_finished) {
            return Some(Cause { action: Ending::Delete, kind: "job", reason: why.clone() });
        }
        let rule = self.rule?;
        let old = rule.max_age().filter(|limit| now().saturating_sub(self.born) >= limit.as_secs());
        let dear = rule.max_cost.filter(|_| self.too_dear_at().is_some_and(|at| at <= now()));
        let idle = rule.idle().filter(|limit| self.last_work.elapsed() >= *limit);
        let (kind, reason) = match (old, dear, idle) {
            (Some(limit), ..) => ("age", format!("it has reached its maximum age of {}", span(limit))),
            (_, Some(limit), _) => ("cost", format!("it has reached its `max_cost` of {limit}")),
            (.., limit) => ("idle", format!("it has had no work for {}", span(limit?))),
        };
        Some(Cause { action: rule.action, kind, reason })
    }
}
