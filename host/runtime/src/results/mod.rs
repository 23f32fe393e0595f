//! What a run's job leaves behind, and where that is stored. The run's watcher does this work, and while that is
//! away the cluster's autoscaler does.

pub(crate) mod bucket;
pub(crate) mod fetch;
mod files;
pub(crate) mod handover;
pub(crate) mod quota;
pub(crate) mod stored;
mod tries;

use std::path::{Path, PathBuf};

use raylift_core::api::{Error, ErrorCode, ErrorKind, Result};
use raylift_core::run::{Budget, Interruption, Outcome, Try, TryEnd, try_id};
use raylift_ray::jobs::Jobs;
use raylift_ray::submission::Submission;
use raylift_sys::files::{optional, write_durable};
use raylift_sys::unix_time;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub(crate) use self::tries::{advance, read_tries};
use crate::cluster::Cluster;

pub(crate) const OUTCOME: &str = "outcome.json";
/// Several archives, one after the other.
pub(crate) const FILES: &str = "files.tar";
pub(crate) const MAX_TENANT_LOG_BYTES: usize = 64 << 20;

/// Where the autoscaler puts the results.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Storage {
    /// It runs on the same machine as the watcher, and writes into the run's own directory.
    RunDirectory(PathBuf),
    Bucket(String),
    /// The head's home directory, which outlives the cluster.
    HostDisk,
    StoppedHead,
    /// A head that cannot be stopped, and is not billed.
    RunningHead,
    /// The user has allowed the loss of the results.
    Nowhere,
    /// There is no autoscaler of raylift's, so the cluster waits for the watcher.
    Cluster,
}

/// One launch of a run, as its autoscaler knows it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct RunTerms {
    pub(crate) id: String,
    pub(crate) launch: u32,
    pub(crate) first_try: u32,
    pub(crate) recoveries: u32,
    pub(crate) deadline: Option<u64>,
    pub(crate) keep_on_failure_s: u32,
    pub(crate) download: Vec<String>,
    pub(crate) storage: Storage,
}

impl RunTerms {
    /// From the head's home directory.
    pub(crate) fn directory_on_head(&self) -> String {
        format!(".local/state/raylift/results/{}-{}", self.id, self.launch)
    }

    pub(crate) fn path_in_bucket(&self, file: &str) -> String {
        format!("{}/results/{}/{file}", self.id, self.launch)
    }
}

/// `job.json` in a controller's directory.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Assignment {
    #[serde(flatten)]
    pub(crate) submission: Submission,
    pub(crate) max_retries: u32,
    /// None for a job that version 0.1 has handed over, which has no record.
    pub(crate) run: Option<RunTerms>,
}

impl Assignment {
    pub(crate) fn budget(&self) -> Budget {
        Budget {
            retries: self.max_retries,
            recoveries: self.run.as_ref().map_or(0, |run| run.recoveries),
        }
    }

    /// Ray's id for a try on this cluster.
    pub(crate) fn job_id(&self, index: usize) -> String {
        let first = self.run.as_ref().map_or(0, |run| run.first_try);
        try_id(&self.submission.id, first + index as u32)
    }
}

pub fn is_ray_gone(error: &Error) -> bool {
    error.code == Some(ErrorCode::RayNotRunning)
}

pub(crate) fn parse_outcome(bytes: &[u8]) -> Result<Outcome> {
    serde_json::from_slice(bytes).map_err(|error| {
        Error::new(
            ErrorKind::Other,
            format!("the stored outcome cannot be read: {error}"),
        )
    })
}

pub(crate) fn read_outcome(directory: &Path) -> Result<Option<Outcome>> {
    let bytes = optional(fs_err::read(directory.join(OUTCOME)))?;
    bytes.as_deref().map(parse_outcome).transpose()
}

/// An attempt that is lost gives way to the next at once, so its cluster is not kept for results that exceed a quota.
fn has_ended_by_itself(tries: &[Try]) -> bool {
    let end = tries.last().and_then(|last| last.end);
    end.is_some_and(|end| end != TryEnd::DriverLost)
}

/// Ends a job on a cluster whose head is running, and stores what it has left.
pub(crate) struct Collector<'a> {
    pub(crate) assignment: &'a Assignment,
    /// None for a managed cluster.
    pub(crate) nodes: Option<&'a Cluster>,
    pub(crate) directory: &'a Path,
    pub(crate) cost: Option<f64>,
    /// Earlier tries have failed for long, so what cannot be had is given up.
    pub(crate) is_last_try: bool,
    pub(crate) is_for_tenant: bool,
    /// A cancelled job's cluster stays if its results exceed a quota.
    pub(crate) keeps_cancelled: bool,
}

impl Collector<'_> {
    /// Returns false for a job that is to go on.
    async fn ask_ray(&self, jobs: &Jobs, outcome: &mut Outcome) -> Result<bool> {
        read_tries(jobs, self.assignment, &mut outcome.tries).await?;
        if outcome.tries.is_empty() && outcome.interruption.is_none() {
            return Err(tries::forgotten());
        } else if self.assignment.budget().is_settled(&outcome.tries) {
            // An earlier try at this may have stopped the job.
            let was_stopped = outcome
                .tries
                .iter()
                .any(|it| it.end == Some(TryEnd::Stopped));
            outcome.interruption.take_if(|_| !was_stopped);
        } else if outcome.interruption.is_none() {
            return Ok(false);
        } else if let Some(running) = outcome.tries.last().filter(|last| last.end.is_none()) {
            // The machines go next, which ends a job that will not stop.
            jobs.reporter.tolerate(jobs.stop(&running.id, true).await);
            read_tries(jobs, self.assignment, &mut outcome.tries).await?;
        }
        for Try { id, end, .. } in &outcome.tries {
            match jobs.logs(id).await {
                Ok(log) if self.is_for_tenant && log.len() > MAX_TENANT_LOG_BYTES => {}
                Ok(log) => drop(outcome.logs.insert(id.clone(), log)),
                // Its log has gone with its node.
                Err(_) if *end == Some(TryEnd::DriverLost) => {}
                Err(error) if error.is_retryable() && !self.is_last_try => return Err(error),
                Err(error) => jobs
                    .reporter
                    .warn(format!("cannot read the log of job `{id}`: {error}"), None),
            }
        }
        Ok(true)
    }

    /// None where the job has not ended, and nothing interrupts it. `known` are the tries that have been seen.
    pub(crate) async fn collect(
        &self,
        jobs: Result<&Jobs>,
        known: Vec<Try>,
        interruption: Option<Interruption>,
    ) -> Result<Option<Outcome>> {
        let is_interrupted = interruption.is_some();
        let is_kept = self.keeps_cancelled && interruption == Some(Interruption::Cancelled);
        let mut outcome = Outcome {
            tries: known,
            interruption,
            cost: self.cost,
            ..Outcome::default()
        };
        let asked = match jobs {
            Ok(jobs) => self.ask_ray(jobs, &mut outcome).await,
            Err(error) => Err(error),
        };
        match asked {
            Ok(true) => {}
            Ok(false) => return Ok(None),
            Err(error) if is_ray_gone(&error) => {
                let lost = Interruption::Lost(error.message.clone());
                outcome.interruption.get_or_insert(lost);
                if let Some(cluster) = self.nodes {
                    cluster
                        .reporter
                        .tolerate(self.salvage_logs(cluster, &mut outcome).await);
                }
            }
            Err(_) if self.is_last_try && outcome.interruption.is_some() => {}
            Err(error) => return Err(error),
        }
        let paths = self
            .assignment
            .run
            .as_ref()
            .map_or(&[][..], |run| &run.download);
        if let Some(cluster) = self
            .nodes
            .filter(|_| !paths.is_empty() && !outcome.tries.is_empty())
        {
            let may_wait = is_kept || (!is_interrupted && has_ended_by_itself(&outcome.tries));
            outcome.files = Some(self.store_files(cluster, paths, &outcome, may_wait).await?);
        }
        outcome.time = unix_time();
        // It comes last, so it shows that all else is stored.
        write_durable(
            &self.directory.join(OUTCOME),
            json!(outcome).to_string().as_bytes(),
        )?;
        Ok(Some(outcome))
    }
}

#[test]
fn a_lost_attempt_does_not_wait_for_quota() {
    let ends = [
        Some(TryEnd::Succeeded),
        Some(TryEnd::Failed),
        Some(TryEnd::DriverLost),
        None,
    ];
    let waits = |end| {
        has_ended_by_itself(&[Try {
            end,
            ..Try::default()
        }])
    };
    assert_eq!(ends.map(waits), [true, true, false, false]);
}
