//! The documents of the HTTP API, beyond those that the command line prints too.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::Error;
use crate::manifest::Permission;
use crate::tenancy::{Policy, Usage};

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
    pub fn of(mut items: Vec<(String, T)>, limit: u32) -> Self {
        let next = (items.len() > limit as usize).then(|| items[limit as usize - 1].0.clone());
        items.truncate(limit as usize);
        Self {
            items: items.into_iter().map(|(_, item)| item).collect(),
            next,
        }
    }
}

/// Each may do all that those before it may.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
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
    /// What it is for. With no `user`, this names its service account.
    pub name: String,
    /// It acts as this user, and with no higher role than theirs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The user or service account that has made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub made_by: Option<String>,
    /// It comes from signing in, and holds in all of its user's tenants.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub session: bool,
    /// For the caller's own session: the role in each tenant.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub roles: BTreeMap<String, Role>,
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
    /// Null for a token of the service account that `name` names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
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
    #[serde(rename = "powers")]
    pub permissions: Vec<Permission>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct AuditRecord {
    pub id: i64,
    pub time: String,
    pub tenant: Option<String>,
    /// A user or service account with the id of its token, or else `controller`, `budget` or `unknown`.
    pub actor: String,
    pub action: String,
    pub subject: String,
    /// `accepted` for an operation that has begun, or else `done`, `refused`, `failed` or `cancelled`.
    pub outcome: String,
    pub detail: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Match {
    /// False where there is no cluster of this name, or where it was launched from another file, in another place.
    pub matches: bool,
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
    /// The user or service account that has asked for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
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

impl Token {
    /// The user or service account that owns what is launched with it.
    pub fn account(&self) -> &str {
        self.user.as_ref().unwrap_or(&self.name)
    }

    /// How the audit log names its holder.
    pub fn actor(&self) -> String {
        format!("{} ({})", self.account(), self.id)
    }
}
