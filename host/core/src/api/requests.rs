//! What commands take, both locally and through a server.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::{Error, ErrorKind};
use crate::plan::Restart;

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "ClusterFile")]
pub struct ClusterFile {
    /// YAML or JSON.
    pub text: String,
    /// What errors call it.
    pub label: Option<String>,
    /// Its full path or URL on the user's machine, which tells an edit from another file with the same `cluster_name`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The digests that this user has uploaded for the cluster before. If they are given, replacing any other mount takes `overwrite`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earlier_uploads: Option<Vec<String>>,
    /// The values for its `${env:NAME}`.
    #[serde(default)]
    pub variables: BTreeMap<String, String>,
    /// For each local path in `file_mounts`, the digest of an upload.
    #[serde(default)]
    pub uploads: BTreeMap<String, String>,
}

impl std::fmt::Debug for ClusterFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.label.fmt(f)
    }
}

/// Where on a node a command runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RunEnv {
    /// In the container, unless there is none or the command is itself for the container engine.
    #[default]
    Auto,
    Host,
    #[serde(rename = "docker", alias = "container")]
    Container,
}

#[derive(Debug, Clone, Copy)]
pub struct WaitOptions {
    /// With none, the file's `boot_timeout_s`, toward which time in a queue does not count.
    pub timeout: Option<Duration>,
    /// Also wait until Ray's dashboard answers.
    pub dashboard: bool,
}

/// The flags are those of `raylift up`.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UpRequest {
    /// Null for the config that was last applied.
    pub file: Option<ClusterFile>,
    /// Only plan.
    pub dry_run: bool,
    /// Wait for an answer before carrying a plan out.
    pub ask: bool,
    /// Also send `trace` events.
    pub verbose: bool,
    /// Allows changing a cluster that another user created.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub adopt: bool,
    pub min_workers: Option<u32>,
    pub max_workers: Option<u32>,
    pub restart: Restart,
    pub rerun_setup: bool,
    pub interrupt_jobs: bool,
    pub update: bool,
    pub overwrite: bool,
    pub normal_shells: bool,
    pub disable_usage_stats: bool,
    pub no_wait: bool,
    pub no_config_cache: bool,
    /// A run id with which a new cluster is marked. It fails for a cluster that has another.
    pub made_for: Option<String>,
    /// The cluster removes itself after ten idle minutes.
    pub one_job: bool,
    /// As `exec --start`: a running cluster only gets its mounts, and `ask` is only for what is destructive or project-wide.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub for_command: bool,
    /// With `for_command`: fail for a cluster that is not running, and do not start it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub only_mounts: bool,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DownRequest {
    /// Only plan.
    pub dry_run: bool,
    /// Wait for an answer before carrying a plan out.
    pub ask: bool,
    /// Also send `trace` events.
    pub verbose: bool,
    /// Allows changing a cluster that another user created.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub adopt: bool,
    pub workers_only: bool,
    pub keep_min_workers: bool,
    /// Also delete the machines that `cache_stopped_nodes` would stop, or has stopped.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub delete: bool,
    /// For the operator: drop the record even if something could not be removed.
    pub forget: bool,
    /// It fails for a cluster that was not made for this run id.
    pub made_for: Option<String>,
    /// It fails for a cluster that has a job or a command running.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unless_busy: bool,
    /// With `unless_busy`: jobs with this entry point do not count, and nor does a Ray that cannot be asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub own_job: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PowerRequest {
    /// Only plan.
    pub dry_run: bool,
    /// Wait for an answer before carrying a plan out.
    pub ask: bool,
    /// Also send `trace` events.
    pub verbose: bool,
    /// Allows changing a cluster that another user created.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub adopt: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExecRequest {
    /// Shell text.
    pub command: String,
    /// A node's name or address. By default, the head.
    pub node: Option<String>,
    #[serde(default)]
    pub all_nodes: bool,
    #[serde(default)]
    pub run_env: RunEnv,
}

impl From<&PowerRequest> for UpRequest {
    fn from(&PowerRequest { dry_run, adopt, .. }: &PowerRequest) -> Self {
        Self {
            dry_run,
            adopt,
            ..Self::default()
        }
    }
}

impl From<&PowerRequest> for DownRequest {
    fn from(&PowerRequest { dry_run, adopt, .. }: &PowerRequest) -> Self {
        Self {
            dry_run,
            adopt,
            ..Self::default()
        }
    }
}

impl DownRequest {
    /// Whether the head stays. Workers are of no use without it, so keeping some keeps it too.
    pub fn keeps_head(&self) -> bool {
        self.workers_only || self.keep_min_workers
    }

    /// `forget` does not override a no to the question, or a mistake in the command.
    pub fn gives_up_after(&self, error: &Error) -> bool {
        self.forget
            && !self.dry_run
            && !matches!(error.kind, ErrorKind::Cancelled | ErrorKind::Usage)
    }
}
