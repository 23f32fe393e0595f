//! Finding out whether a cluster has work, which `raylift_core::autostop` decides by.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use raylift_core::api::Result;
use raylift_core::autostop::may_yet_run;
use raylift_core::scale::Obstacle;
use raylift_core::text::quoted;
use raylift_ray::gcs::Gcs;
use raylift_ray::gcs::autoscaler::ResourceState;
use tokio::time::Instant;

use crate::machines::activity::commands_on;
use crate::machines::observe::View;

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
    /// Its job has ended, and nothing else is running.
    is_finished: bool,
}

impl ActivityWatch {
    pub(crate) fn new(directory: &Path) -> Self {
        let directory = directory.to_owned();
        Self {
            directory,
            used: None,
            jobs: None,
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

    /// For a cluster whose own job has ended. `idle` is how long it has had no work.
    pub(crate) async fn has_other_work(&mut self, view: &View, idle: Duration) -> bool {
        let limit = if self.is_finished {
            Duration::ZERO
        } else {
            Duration::from_secs(8)
        };
        self.is_finished = view.running_jobs().await.is_ok_and(|jobs| jobs.is_empty())
            && !self.has_command(view, idle, limit).await;
        !self.is_finished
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
