//! Runs: a job, the clusters that it needs, and a record that outlives them.
//!
//! `raylift_core::run` decides, [`watcher`] carries that out, and [`real`] is all that it reaches. A user's watcher is
//! the `run` command itself or a background process, and a tenant's is a task of the server.

mod deliver;
mod launch;
mod process;
mod real;
mod received;
mod request;
#[cfg(test)]
mod simulation;
mod start;
mod storage;
mod watcher;

use std::fs::File;
use std::sync::Arc;

use async_trait::async_trait;
use raylift_core::api::{Error, ErrorKind, Result, Run, RunCursor, RunOptions, RunOutput};
use raylift_ray::submission::Submission;
use raylift_remote::node::transfer::Downloaded;
use raylift_sys::{Environment, files, unix_time};

pub use self::deliver::{is_whole_download, unpack_files};
pub use self::process::{WATCH, WatchUntil};
pub use self::received::package_upload;
use crate::confirm::Confirm;
use crate::load::OpenOptions;
use crate::load::source::ClusterSource;
use crate::machines::job_files::JobDownload;
use crate::open::Opener;
use crate::results::quota::waits_for_quota;
use crate::run_store::{RunDirectory, RunStore};
use crate::service::LocalService;

pub struct NewRun {
    /// A repeat with the same id gives the first one's run.
    pub id: Option<String>,
    /// In the order in which to try them.
    pub clusters: Vec<(ClusterSource, OpenOptions)>,
    pub submission: Submission,
    pub options: RunOptions,
    /// Only show the plans.
    pub dry_run: bool,
    /// The digests of a tenant's uploads that held the packages.
    pub uploads: Vec<String>,
}

/// Like [`Service`](crate::Service), it has a local implementation and one that asks a server.
#[async_trait]
pub trait Runs: Send + Sync {
    /// Shows the plans, asks, and records the run. It returns none after a dry run.
    async fn start_run(&self, new: NewRun, confirm: Option<&Confirm>) -> Result<Option<Run>>;
    /// The oldest first.
    async fn list_runs(&self) -> Result<Vec<Run>>;
    async fn run(&self, id: &str) -> Result<Run>;
    async fn run_output(&self, id: &str, from: RunCursor) -> Result<RunOutput>;
    /// Returns at once. For a run that keeps its failed cluster, it ends that. Without `discard_results`, a cluster
    /// stays for results that exceed a quota, and a run that is known to have such results is refused.
    async fn cancel_run(&self, id: &str, discard_results: bool) -> Result<Run>;
    /// Deletes the record. With `forget`, also that of a run that may still have machines.
    async fn remove_run(&self, id: &str, forget: bool) -> Result<()>;
    /// Copies the files that are stored with a run.
    async fn download_run(&self, id: &str, wanted: &JobDownload) -> Result<Downloaded>;
}

fn public(directory: &RunDirectory) -> Result<Run> {
    let record = directory.read()?;
    let (over_quota, mut run) = (waits_for_quota(directory, &record), record.run);
    if let Some(download) = &mut run.download {
        download.over_quota = over_quota;
        download.delivered = directory.has("delivered");
    }
    Ok(run)
}

/// Without a character at the end that is not yet whole.
fn whole_characters(bytes: &[u8]) -> &[u8] {
    match str::from_utf8(bytes) {
        Err(error) if error.error_len().is_none() => &bytes[..error.valid_up_to()],
        _ => bytes,
    }
}

/// The runs of a user on this machine, or of a server's tenant.
#[derive(Clone)]
pub struct LocalRuns {
    opener: Opener,
}

impl LocalRuns {
    pub fn of(service: &LocalService) -> Self {
        Self {
            opener: service.opener.clone(),
        }
    }

    fn env(&self) -> &Arc<Environment> {
        &self.opener.connector.env
    }

    fn run_store(&self) -> RunStore {
        RunStore::new(&self.env().dirs)
    }

    /// The tar archives that are stored with a run, one after the other.
    pub fn run_files(&self, id: &str) -> Result<File> {
        let directory = self.run_store().directory(id)?;
        let run = directory.read()?.run;
        let why = match (&run.download, run.state.is_final()) {
            (None, _) => "it was started without `--download`",
            (_, false) => "it has not ended",
            (_, true) => "its job's machines were not there to give any",
        };
        let none = || {
            Error::new(
                ErrorKind::NotFound,
                format!("run `{id}` has no files, since {why}"),
            )
        };
        files::optional(File::open(directory.files()))?.ok_or_else(none)
    }

    /// Notes that the user has a copy of the run's files, so that its record may expire.
    pub fn confirm_download(&self, id: &str) -> Result<()> {
        let directory = self.run_store().directory(id)?;
        match directory.read()?.run.state.is_final() && directory.files().exists() {
            true => directory.mark("delivered"),
            false => Ok(()),
        }
    }

    /// The uploads that a tenant's runs may yet launch with.
    pub(crate) fn uploads_of_runs(&self) -> Result<Vec<String>> {
        let records = self.run_store().active_records()?.into_iter();
        Ok(records.flat_map(|(_, record)| record.uploads).collect())
    }

    pub fn active_runs(&self) -> Result<Vec<String>> {
        Ok(self
            .run_store()
            .active()?
            .into_iter()
            .map(|run| run.id)
            .collect())
    }

    pub(crate) async fn expire_runs(&self) -> Result<()> {
        let store = self.run_store();
        files::in_background(move || store.expire(unix_time())).await
    }
}

#[async_trait]
impl Runs for LocalRuns {
    async fn start_run(&self, new: NewRun, confirm: Option<&Confirm>) -> Result<Option<Run>> {
        let run = start::start(&self.opener, new, confirm).await?;
        if let Some(run) = run.as_ref().filter(|_| self.opener.hosting.is_some()) {
            self.start_watcher(&run.id).await?;
        }
        Ok(run)
    }

    async fn list_runs(&self) -> Result<Vec<Run>> {
        self.expire_runs().await?;
        let store = self.run_store();
        let read = files::in_background(move || {
            Result::<_>::Ok(Vec::from_iter(store.all()?.iter().map(public)))
        })
        .await?;
        // One that is being started has no record yet.
        let read = read
            .into_iter()
            .filter(|run| !run.as_ref().is_err_and(|it| it.kind == ErrorKind::NotFound));
        let mut runs: Vec<_> = read
            .filter_map(|run| self.opener.connector.reporter.tolerate(run))
            .collect();
        // They are in the order of their ids, which this keeps within a second.
        runs.sort_by_key(|run| run.created);
        Ok(runs)
    }

    async fn run(&self, id: &str) -> Result<Run> {
        public(&self.run_store().directory(id)?)
    }

    async fn run_output(&self, id: &str, from: RunCursor) -> Result<RunOutput> {
        let directory = self.run_store().directory(id)?;
        let (run, size) = (public(&directory)?, directory.size("events.jsonl"));
        // The file of events starts again when it has grown large.
        let start = from
            .events
            .map_or(size, |at| if at > size { 0 } else { at });
        let (log, lines) = (
            directory.read_from("log", from.log)?,
            directory.read_from("events.jsonl", start)?,
        );
        let lines = &lines[..lines
            .iter()
            .rposition(|byte| *byte == b'\n')
            .map_or(0, |at| at + 1)];
        let events = lines
            .split(|byte| *byte == b'\n')
            .filter_map(|line| serde_json::from_slice(line).ok());
        let log = whole_characters(&log);
        Ok(RunOutput {
            run,
            text: String::from_utf8_lossy(log).into_owned(),
            events: events.collect(),
            next: RunCursor {
                log: from.log + log.len() as u64,
                events: Some(start + lines.len() as u64),
            },
        })
    }

    async fn cancel_run(&self, id: &str, discard_results: bool) -> Result<Run> {
        let directory = self.run_store().directory(id)?;
        let run = public(&directory)?;
        if run.is_over_quota() && !discard_results {
            return Err(Error::conflict(
                format!(
                    "run `{id}` keeps its cluster, since the only copy of its results is there"
                ),
                &format!(
                    "`raylift runs status {id}` shows how to copy them, and `raylift runs cancel {id} --discard-results` then ends it"
                ),
            ));
        }
        if run.active {
            directory.ask_to_cancel(discard_results)?;
        }
        Ok(run)
    }

    async fn remove_run(&self, id: &str, forget: bool) -> Result<()> {
        let directory = self.run_store().directory(id)?;
        match directory.read() {
            Err(error) if error.kind == ErrorKind::NotFound || !forget => Err(error),
            Ok(record) if record.run.active && !forget => Err(Error::conflict(
                format!("run `{id}` is not over"),
                &format!(
                    "end it with `raylift runs cancel {id}`; `--forget` drops the record, and leaves any machines running"
                ),
            )),
            _ => directory.remove(),
        }
    }

    async fn download_run(&self, id: &str, wanted: &JobDownload) -> Result<Downloaded> {
        // The record first, so that an earlier attempt's files are never taken for those of an ended run.
        let directory = self.run_store().directory(id)?;
        let (run, archive) = (directory.read()?.run, self.run_files(id)?);
        let (env, wanted) = (self.env().clone(), wanted.clone());
        files::in_background(move || {
            // A watcher and `runs wait` may both be at it.
            archive.lock()?;
            let downloaded = unpack_files(&env, &archive, &run, &wanted)?;
            if is_whole_download(&run, &wanted, &downloaded) {
                directory.mark("delivered")?;
            }
            Ok(downloaded)
        })
        .await
    }
}

#[test]
fn a_character_is_never_split_between_two_parts_of_a_log() {
    let text = "aé".as_bytes();
    assert_eq!([&text[..2], text].map(whole_characters), [&text[..1], text]);
}
