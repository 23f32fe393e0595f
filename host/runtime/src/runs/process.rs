//! Who watches a run: a command, a background process or a task of a server. Its lock allows one at a time.

use std::process::Stdio;
use std::time::Duration;

use raylift_core::api::{ErrorKind, Result, Run};
use raylift_core::run::{Record, Stage};
use raylift_sys::{Reporter, unix_time};
use tokio::time::sleep;

use super::real::RealWorld;
use super::watcher::Watcher;
use super::{LocalRuns, Runs};
use crate::event_log::event_log;
use crate::machines::job_files::JobDownload;
use crate::run_store::RunDirectory;

/// The argument that makes raylift a run's watcher.
pub const WATCH: &str = "__watch";
/// For this long, a command with a better login can take the run over.
const STEP_BACK_FOR: Duration = Duration::from_secs(30);
/// The watcher gets no descriptor of the command's, so it keeps no pipe open, and no signal from its terminal.
const DETACH: &str = r#"for fd in {3..255}; do eval "exec $fd>&-"; done
set -m; $(command -v setsid) nohup "$@" </dev/null &>/dev/null &"#;

#[derive(Clone, Copy, PartialEq)]
pub enum WatchUntil {
    /// The job is submitted, or the run has to wait for capacity.
    Submitted,
    /// Its outcome is known. It may still have a cluster.
    Ended,
    Over,
}

impl WatchUntil {
    fn is_reached(self, record: &Record, now: u64) -> bool {
        match (self, &record.stage) {
            (Self::Over, _) => false,
            (Self::Submitted, Stage::Running) => true,
            (Self::Submitted, Stage::Waiting) => record.next_launch_at > now,
            _ => record.run.state.is_final(),
        }
    }
}

/// A command that only checks for a watcher holds the lock for an instant.
async fn take_lock(run: &RunDirectory) -> Result<Option<std::fs::File>> {
    for _ in 0..10 {
        if let Some(lock) = run.try_lock()? {
            return Ok(Some(lock));
        }
        sleep(Duration::from_millis(20)).await;
    }
    Ok(None)
}

impl LocalRuns {
    /// Watches a run from this process, with its events going to `reporter`. Returns false at once where the run has
    /// another watcher.
    pub async fn watch_run(&self, id: &str, reporter: Reporter, until: WatchUntil) -> Result<bool> {
        let run = self.run_store().directory(id)?;
        let Some(_lock) = take_lock(&run).await? else {
            return Ok(false);
        };
        let mut record = match run.read() {
            // The command that began it was killed first.
            Err(error) if error.kind == ErrorKind::NotFound => return run.remove().and(Err(error)),
            record => record?,
        };
        // Commands tell this watcher's first sight of the job from the last watcher's by its time, in whole seconds.
        if record.stage == Stage::Running && record.run.checked == Some(unix_time()) {
            sleep(Duration::from_secs(1)).await;
        }
        if record.stage != Stage::Done {
            let mut opener = self.opener.clone();
            opener.connector.reporter = reporter;
            let world = RealWorld::new(opener, run.clone())?;
            record = Watcher::new(&world, record)
                .watch(|record, now| until.is_reached(record, now))
                .await?;
        }
        if record.stage == Stage::Done {
            run.deactivate()?;
        }
        Ok(true)
    }

    /// The work of a background process or a server's task.
    pub async fn watch_unattended(&self, id: &str) -> Result<()> {
        let run = self.run_store().directory(id)?;
        let reporter = Reporter::new(event_log(run.path.join("events.jsonl")));
        for until in [WatchUntil::Ended, WatchUntil::Over] {
            loop {
                match self.watch_run(id, reporter.clone(), until).await {
                    Ok(true) => break,
                    Ok(false) => return Ok(()),
                    Err(error) if run.read().is_err() => return Err(error),
                    Err(error) => reporter.warn(&error.message, error.hint.as_deref()),
                }
                sleep(STEP_BACK_FOR).await;
            }
            let download = self
                .run(id)
                .await?
                .download
                .filter(|it| it.stored && !it.delivered);
            if let Some(download) =
                download.filter(|_| until == WatchUntil::Ended && self.opener.hosting.is_none())
            {
                let wanted = JobDownload::new(&download.paths, &download.to, false)?;
                reporter.tolerate(self.download_run(id, &wanted).await);
            }
        }
        Ok(())
    }

    /// Starts a watcher for a run that needs one and has none.
    pub async fn start_watcher(&self, id: &str) -> Result<()> {
        let run = self.run_store().directory(id)?;
        match &self.opener.hosting {
            Some(hosting) if !hosting.watchers.runs(&run.path) && run.is_active() => {
                let (runs, id) = (self.clone(), id.to_owned());
                let watch = async move {
                    if let Err(error) = runs.watch_unattended(&id).await {
                        tracing::warn!("cannot watch run {id}: {error}");
                    }
                };
                hosting.watchers.spawn(&run.path, Box::pin(watch));
            }
            None if run.needs_watcher() => {
                let mut bash = self.env().local()?.lasting_command("bash");
                bash.args(["--norc", "-c", DETACH, "raylift"])
                    .arg(&self.env().program)
                    .args([WATCH, id]);
                bash.stdout(Stdio::null())
                    .stderr(Stdio::null())
                    .status()
                    .await?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Picks up every run whose watcher has gone, and returns them as that watcher left them.
    pub async fn resume_runs(&self) -> Result<Vec<Run>> {
        let mut resumed = Vec::new();
        for directory in self.run_store().active()? {
            if directory.needs_watcher() {
                resumed.extend(directory.read().ok().map(|record| record.run));
                self.start_watcher(&directory.id).await?;
            }
        }
        Ok(resumed)
    }
}
