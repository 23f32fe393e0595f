//! The documents of the HTTP API, beyond those that the command line prints too.

use raylift_core::grants::Permission;
use raylift_core::plan::Restart;
use raylift_core::tenancy::{Policy, Usage};
use raylift_runtime::Error;
use raylift_runtime::cluster::{ClusterFile, RunEnv};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Failed {
    pub error: Error,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "PageOf{T}")]
pub struct Page<T> {
    pub items: Vec<T>,
    /// The `after` of the next page. Null on the last.
    pub next: Option<String>,
}

impl<T> Page<T> {
    /// `items` has one more than the limit where there is another page.
    pub(crate) fn of(mut items: Vec<(String, T)>, limit: u32) -> Self {
        let next = (items.len() > limit as usize).then(|| items[limit as usize - 1].0.clone());
        items.truncate(limit as usize);
        Self { items: items.into_iter().map(|(_, item)| item).collect(), next }
    }
}

/// Each may do all that those before it may.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Viewer,
    Member,
    Admin,
    Operator,
}

impl std::fmt::Display for Role {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        format!("{self:?}").to_lowercase().fmt(f)
    }
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Token {
    pub id: String,
    /// Whose it is, or what it is for.
    pub name: String,
    /// Null for an operator's.
    pub tenant: Option<String>,
    pub role: Role,
    pub expires: String,
    pub revoked: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    #[schemars(length(min = 1, max = 100))]
    pub name: String,
    pub role: Role,
    /// Up to 366 days. By default, 90.
    #[schemars(range(min = 1, max = 31_622_400))]
    pub lifetime_s: Option<u32>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct NewToken {
    #[serde(flatten)]
    pub token: Token,
    /// It is shown only now.
    pub secret: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Tenant")]
pub struct TenantInfo {
    pub name: String,
    pub policy: Policy,
    pub usage: Usage,
    /// With it the server logs in to the tenant's hosts. Null where SSH is not allowed.
    pub ssh_key: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Named {
    pub name: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretValue {
    pub value: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Powers")]
pub struct PermissionsRequest {
    /// With none, all.
    #[serde(default)]
    pub powers: Vec<Permission>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct AuditRecord {
    pub id: i64,
    pub time: String,
    pub tenant: Option<String>,
    /// A token's name and id, `controller`, or `unknown`.
    pub actor: String,
    pub action: String,
    pub subject: String,
    /// `accepted` for an operation that has begun, or else `done`, `refused`, `failed` or `cancelled`.
    pub outcome: String,
    pub detail: String,
}

/// What all operations take.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(rename = "Leave")]
pub struct OperationOptions {
    /// Only plan.
    pub dry_run: bool,
    /// Wait for an answer before carrying a plan out.
    pub ask: bool,
    /// Also send `trace` events.
    pub verbose: bool,
}

/// The flags are those of `raylift up`.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UpRequest {
    /// Null for the config that was last applied.
    pub file: Option<ClusterFile>,
    #[serde(flatten)]
    pub leave: OperationOptions,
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
    /// A word with which a new cluster is marked. It fails for a cluster that has another.
    pub made_for: Option<String>,
    /// The cluster removes itself after ten idle minutes.
    pub one_job: bool,
    /// As `exec --start`: a running cluster only gets its mounts, and `ask` is only for what is destructive or project-wide.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub for_command: bool,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DownRequest {
    #[serde(flatten)]
    pub leave: OperationOptions,
    pub workers_only: bool,
    pub keep_min_workers: bool,
    /// For the operator: drop the record even if something could not be removed.
    pub forget: bool,
    /// It fails for a cluster that was not made for this word.
    pub made_for: Option<String>,
    /// It fails for a cluster that has a job or a command running.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unless_busy: bool,
    /// With `unless_busy`: jobs with this entry point do not count, and nor does a Ray that cannot be asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub own_job: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Match {
    /// False where there is no cluster of this name, or where it was launched from another file, in another place.
    pub matches: bool,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PowerRequest {
    #[serde(flatten)]
    pub leave: OperationOptions,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OperationState {
    /// An earlier operation on the cluster has not ended.
    Queued,
    Running,
    Asking,
    Done,
    Failed,
    Cancelled,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Operation {
    pub id: String,
    pub cluster: String,
    /// `up`, `down`, `stop` or `start`.
    pub action: String,
    pub dry_run: bool,
    pub actor: String,
    pub state: OperationState,
    pub created: String,
    pub ended: Option<String>,
    pub question: Option<String>,
    /// What the command prints with `--json`. A list of operations leaves it out.
    pub result: Option<Value>,
    pub error: Option<Error>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Answer {
    pub yes: bool,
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

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct NodeLog {
    pub node: String,
    pub lines: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Link")]
pub struct DashboardLink {
    /// Anyone who has it can use the dashboard, for an hour or until the token ends.
    pub url: String,
}
