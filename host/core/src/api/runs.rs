//! Runs: jobs that get a cluster of their own, and whose record outlives it. Times are seconds since 1970.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{ClusterFile, Error, Event};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RunState {
    /// It waits for capacity, or in a queue.
    #[default]
    Pending,
    Starting,
    Running,
    /// It has lost its machines, and is getting new ones.
    Recovering,
    Succeeded,
    Failed,
    Cancelled,
}

impl RunState {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled)
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Run {
    pub id: String,
    /// Of its latest cluster.
    pub name: String,
    pub state: RunState,
    /// What it waits for, or why it did not succeed.
    pub reason: Option<String>,
    /// The job's, once the run has ended with it.
    pub exit_code: Option<u8>,
    pub command: String,
    pub submitted_by: String,
    /// On a server, the user or service account whose run it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
    pub created: u64,
    /// When the job was last seen running.
    pub checked: Option<u64>,
    pub ended: Option<u64>,
    /// None where a price is not known.
    pub cost: Option<f64>,
    /// The value of `RAYLIFT_CHECKPOINT_DIR`.
    pub checkpoints: String,
    pub attempts: Vec<Attempt>,
    /// The latest job, as Ray last described it.
    pub job: Option<Value>,
    /// False once raylift has nothing more to do for it.
    pub active: bool,
    /// Whether all its machines are known to be gone, once it has ended.
    pub removed: bool,
    /// Until when `keep_on_failure_s` leaves its cluster running.
    pub kept_until: Option<u64>,
    pub download: Option<RunDownload>,
    /// Why it has failed, where that is not the job's own exit code.
    pub failure: Option<Error>,
}

impl Run {
    pub fn is_over_quota(&self) -> bool {
        self.download.as_ref().is_some_and(|it| it.over_quota)
    }

    /// As a shell would report it. A run that did not succeed never gives 0.
    pub fn exit_status(&self) -> u8 {
        match self.state {
            RunState::Succeeded => 0,
            _ => self.exit_code.unwrap_or(1).max(1),
        }
    }
}

/// One try of the job, or one launch that did not get that far.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Attempt {
    /// The cluster file.
    pub file: String,
    pub provider: String,
    pub location: String,
    pub cluster: String,
    /// Its id in Ray, once it is submitted.
    pub job: Option<String>,
    pub started: u64,
    pub ended: Option<u64>,
    pub outcome: Option<AttemptOutcome>,
    pub reason: Option<String>,
    pub exit_code: Option<u8>,
    /// None where a price is not known.
    pub cost: Option<f64>,
    /// False while the job runs, and where its head was lost first.
    pub log_is_complete: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AttemptOutcome {
    Succeeded,
    /// The program failed.
    Failed,
    MachinesLost,
    /// The provider had no capacity or quota, or its queue took too long.
    NoCapacity,
    Unreachable,
    LaunchFailed,
    /// The run's timeout, or the file's `max_age_minutes` or `max_cost`.
    LimitReached,
    Cancelled,
    /// The cluster went while nothing could keep the job's outcome.
    Unknown,
}

/// The files that the job was asked to bring back.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RunDownload {
    pub paths: Vec<String>,
    /// The directory on the client.
    pub to: String,
    /// They are kept with the run's record.
    pub stored: bool,
    /// The user has downloaded all of them. Until then, the record does not expire.
    pub delivered: bool,
    /// They exceed the tenant's `upload_mib`, and the cluster is kept for them. Cancelling the run would discard them.
    pub over_quota: bool,
    /// The paths at which the job wrote nothing. After a success, all that it did write is stored instead.
    pub missing: Vec<String>,
    /// Some of what the job wrote at the paths could not be stored.
    pub incomplete: bool,
    /// What else may be missing, in words.
    pub lost: Vec<String>,
}

/// The flags of `raylift run`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RunOptions {
    /// How often a program that fails is run again.
    pub max_retries: u32,
    /// How often the job is run again after machines are lost.
    pub max_recoveries: u32,
    pub timeout_s: Option<u32>,
    pub capacity_timeout_s: u32,
    /// How long a cluster may stay queued while there is another file to try.
    pub queue_timeout_s: u32,
    pub keep_on_failure_s: u32,
    pub cheapest: bool,
    /// The client will not stay to watch it.
    pub detach: bool,
    /// An `s3://` or `gs://` URL.
    pub bucket: Option<String>,
    /// The directory or URL under which each run has its own place for checkpoints.
    pub checkpoints: Option<String>,
    /// Allows a cluster to remove itself with its results while the client is away.
    pub discard_results: bool,
    pub disable_usage_stats: bool,
    /// Paths in the job's working directory.
    pub download: Vec<String>,
    pub download_to: String,
}

impl Default for RunOptions {
    fn default() -> Self {
        Self {
            max_retries: 0,
            max_recoveries: 10,
            timeout_s: None,
            capacity_timeout_s: 3600,
            queue_timeout_s: 1800,
            keep_on_failure_s: 0,
            cheapest: false,
            detach: false,
            bucket: None,
            checkpoints: None,
            discard_results: false,
            disable_usage_stats: false,
            download: Vec::new(),
            download_to: String::new(),
        }
    }
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RunRequest {
    /// Ten hexadecimal digits. A repeat with the same id gives the first one's run.
    pub id: Option<String>,
    /// In the order in which to try them.
    pub clusters: Vec<RunCluster>,
    /// The body of a request to Ray's Jobs API.
    pub job: Map<String, Value>,
    /// For each `gcs://` package that the job names, the digest of an upload that holds it.
    #[serde(default)]
    pub packages: BTreeMap<String, String>,
    #[serde(default)]
    pub options: RunOptions,
    /// Only plan.
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RunCluster {
    pub name: String,
    /// Null for the config that was last applied under that name.
    pub file: Option<ClusterFile>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct RunStarted {
    /// Null after a dry run.
    pub run: Option<Run>,
    /// The plan of each cluster file, with its notes and warnings.
    pub events: Vec<Event>,
}

/// How many bytes of a run's output have been read.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RunCursor {
    pub log: u64,
    /// Null to skip the events so far.
    pub events: Option<u64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct RunOutput {
    /// As it was just before the log was read.
    pub run: Run,
    /// The next part of the log, of at most 1 MiB.
    pub text: String,
    /// What launching and removing its clusters has done.
    pub events: Vec<Event>,
    pub next: RunCursor,
}
