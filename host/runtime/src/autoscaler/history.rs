//! Noting Ray's jobs and their logs, so that they can still be shown after Ray has restarted.

use std::path::{Path, PathBuf};
use std::time::Duration;

use raylift_core::api::Result;
use raylift_core::text::shorten;
use raylift_ray::gcs::autoscaler::{ResourceState, host_resources};
use raylift_ray::jobs::{Job, Jobs};
use raylift_remote::node::job_files::JobFiles;
use raylift_sys::files;
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::cluster::Cluster;
use crate::controller::read_json;
use crate::machines::job_history::{DIRECTORY, LIST, log_name};
use crate::machines::observe::{LocatedMachine, View};
use crate::machines::work::dashboard_of;

const POLL: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
const MOST_JOBS: usize = 200;
/// The end of a longer log is kept.
const MAX_LOG_BYTES: usize = 4_000_000;
const ALL_LOGS_BYTES: u64 = 100 << 20;
/// A running job's log is read again once a minute, and less often as it grows.
const BYTES_A_SECOND: u64 = 10_000;

pub(super) struct JobHistory {
    directory: PathBuf,
    /// It gives whether a job is running.
    task: JoinSet<Result<bool>>,
    next: Instant,
    failures: u32,
    /// When Ray was last asked. None while there may be more to note, whatever Ray's nodes say.
    asked: Option<Instant>,
}

fn write_log(directory: &Path, id: &str, log: &str) {
    let start = log.ceil_char_boundary(log.len().saturating_sub(MAX_LOG_BYTES));
    files::write_cache(&directory.join(log_name(id)), &log.as_bytes()[start..]);
}

fn is_log_due(directory: &Path, id: &str) -> bool {
    let Ok(found) = directory.join(log_name(id)).metadata() else {
        return true;
    };
    let age = found.modified().ok().and_then(|time| time.elapsed().ok());
    age.is_none_or(|age| age.as_secs() >= (found.len() / BYTES_A_SECOND).max(60))
}

async fn note(
    cluster: &Cluster,
    jobs: &Jobs,
    head: &LocatedMachine,
    directory: &Path,
) -> Result<bool> {
    let mut live = jobs.list().await?;
    live.retain(|job| job.submission_id.is_some());
    live.drain(..live.len().saturating_sub(MOST_JOBS));
    let before: Vec<Job> = read_json(&directory.join(LIST)).unwrap_or_default();
    let mut all = Vec::new();
    for job in before
        .iter()
        .filter(|job| live.iter().all(|other| other.id != job.id))
    {
        if let Some(shell) = head.shell(0).filter(|_| !job.has_ended()) {
            let log = JobFiles {
                shell: &shell,
                config: cluster.config(),
            }
            .old_log(&job.id, MAX_LOG_BYTES)
            .await;
            if let Ok(log @ [_, ..]) = log.as_deref() {
                write_log(directory, &job.id, &String::from_utf8_lossy(log));
            }
        }
        all.push(job.clone().forgotten());
    }
    for job in &mut live {
        let is_noted =
            |old: &Job| old.has_ended() && (&old.id, old.start_time) == (&job.id, job.start_time);
        if !before.iter().any(is_noted)
            && (job.has_ended() || is_log_due(directory, &job.id))
            && let Ok(log) = jobs.logs(&job.id).await
        {
            write_log(directory, &job.id, &log);
        }
        (job.entrypoint, job.message) = (
            shorten(&job.entrypoint, 4000),
            job.message.as_deref().map(|it| shorten(it, 4000)),
        );
        job.keep_package();
        job.metadata
            .take_if(|metadata| json!(metadata).to_string().len() > 4000);
    }
    let is_running = live.iter().any(|job| !job.has_ended());
    all.extend(live);
    all.sort_by_key(|job| job.start_time);
    all.drain(..all.len().saturating_sub(MOST_JOBS));
    if json!(all) != json!(before) {
        let logs = all
            .iter()
            .map(|job| directory.join(log_name(&job.id)))
            .collect::<Vec<_>>();
        let mut others = files::entries(directory)?;
        others.retain(|path| !logs.contains(path) && !path.ends_with(LIST));
        files::keep_newest(others, 0);
        files::keep_newest(logs, ALL_LOGS_BYTES);
        files::write_cache(&directory.join(LIST), json!(all).to_string().as_bytes());
    }
    Ok(is_running)
}

impl JobHistory {
    pub(super) fn new(directory: &Path) -> Self {
        Self {
            directory: directory.join(DIRECTORY),
            task: JoinSet::new(),
            next: Instant::now(),
            failures: 0,
            asked: None,
        }
    }

    /// For a Ray that has just been connected to.
    pub(super) fn look_again(&mut self) {
        (self.asked, self.next, self.failures) = (None, Instant::now(), 0);
    }

    /// Any job makes a node busy, so an idle cluster's dashboard is not asked.
    pub(super) fn keep_up(&mut self, cluster: &Cluster, view: &View, state: &ResourceState) {
        match self.task.try_join_next() {
            None => {}
            Some(Ok(Ok(is_running))) => {
                (self.asked, self.failures) = (self.asked.filter(|_| !is_running), 0)
            }
            // A dashboard starts later than the GCS, and some clusters have none.
            Some(_) => {
                let pause = POLL
                    .saturating_mul(self.failures.saturating_pow(2))
                    .min(LONGEST_PAUSE);
                (self.asked, self.next, self.failures) =
                    (None, self.next + pause, self.failures + 1);
            }
        }
        let was_busy = |asked: Instant| {
            state.alive().any(|host| {
                host_resources(host)
                    .idle
                    .is_none_or(|idle| idle < asked.elapsed())
            })
        };
        let is_due =
            self.task.is_empty() && Instant::now() >= self.next && self.asked.is_none_or(was_busy);
        let Some((_, head)) = view.head().filter(|_| is_due) else {
            return;
        };
        let shortest = cluster
            .hosting
            .as_ref()
            .map(|hosting| 10 * hosting.controllers.shortest_pause());
        (self.asked, self.next) = (
            Some(Instant::now()),
            Instant::now() + POLL.max(shortest.unwrap_or_default()),
        );
        let dashboard = dashboard_of(cluster, head.clone(), view.head_files.token.clone());
        let mut jobs = Jobs::new(&cluster.env, &cluster.reporter, dashboard);
        jobs.time_limit = Duration::ZERO;
        let (cluster, head, directory) = (cluster.clone(), head.clone(), self.directory.clone());
        self.task
            .spawn(async move { note(&cluster, &jobs, &head, &directory).await });
    }
}
