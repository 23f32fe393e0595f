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
use super::{Notes, now};
use crate::cluster::Cluster;
use crate::ray::Gcs;
use crate::ray::autoscaler::Reading;
use crate::ray::submission::Submission;
use crate::{ErrorKind, Result, files};

const JOB_POLL: Duration = Duration::from_secs(2);

pub(super) struct Timer {
    rule: Option<Autostop>,
    directory: PathBuf,
    born: u64,
    pub(super) meter: Option<Meter>,
    last_work: Instant,
    /// When a command last marked the cluster as used. Only a change of it counts.
    used: Option<SystemTime>,
    /// When Ray was last asked about jobs, how many it had ever had, and whether one was running.
    jobs: Option<(Instant, usize, bool)>,
    job: Option<JoinHandle<String>>,
    job_ended: Option<String>,
}

/// Sees the job of `run --detach` through its retries, and says how it ended.
async fn follow(cluster: Cluster, directory: PathBuf) -> String {
    let attempt = async || {
        let mut submission: Submission = read(&directory.join("job.json"))?;
        for path in files::entries(&directory.join("job"))? {
            submission
                .packages
                .push((path.file_name().unwrap_or_default().display().to_string(), fs_err::read(&path)?));
        }
        let (jobs, mut last) = (cluster.jobs().await?, submission.id.clone());
        loop {
            let job = jobs.current_try(&submission).await?;
            if job.has_ended() {
                return Result::Ok(format!("its job `{}` has ended as {}", job.id, job.status));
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
                return format!("its job cannot run: {error}");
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
fn may_yet_run(demand: &Demand, notes: &Notes) -> bool {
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

    /// `ray` is none where it is certainly not running. An error counts as work.
    pub(super) async fn tick(&mut self, cluster: &Cluster, ray: &Result<Option<(Gcs, Reading)>>, notes: &Notes) {
        match self.job.take_if(|job| job.is_finished()) {
            Some(job) => self.job_ended = job.await.ok(),
            None if self.job.is_none() && self.job_ended.is_none() && self.directory.join("job.json").exists() => {
                self.job = Some(tokio::spawn(follow(cluster.clone(), self.directory.clone())));
            }
            None => {}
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
            };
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

    pub(super) fn due(&self) -> Option<(Ending, String)> {
        if let Some(why) = &self.job_ended {
            return Some((Ending::Delete, why.clone()));
        }
        let rule = self.rule?;
        let old = rule.max_age().filter(|limit| now().saturating_sub(self.born) >= limit.as_secs());
        let idle = rule.idle().filter(|limit| self.last_work.elapsed() >= *limit);
        let why = old.map(|limit| format!("it has reached its maximum age of {}", span(limit)));
        let dear = rule.max_cost.filter(|_| self.too_dear_at().is_some_and(|at| at <= now()));
        let why = why.or(dear.map(|limit| format!("it has reached its `max_cost` of {limit}")));
        Some((rule.action, why.or(idle.map(|limit| format!("it has had no work for {}", span(limit))))?))
    }
}
