//! What commands return.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::status::Status;
use crate::api::{Error, ErrorKind};
use crate::config::Config;
use crate::diagnostic::Diagnostic;
use crate::plan::{ClusterState, Line};
use crate::text::count;

/// What `up` did, or with a dry run would do.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Summary {
    pub name: String,
    pub changed: bool,
    pub plan: Vec<Line>,
    pub address: Option<String>,
    pub dashboard: Option<String>,
    pub status: Status,
}

impl Summary {
    pub fn new(changed: bool, plan: Vec<Line>, status: Status) -> Self {
        let (name, address, dashboard) = (
            status.name.clone(),
            status.address.clone(),
            status.dashboard.clone(),
        );
        Self {
            name,
            changed,
            plan,
            address,
            dashboard,
            status,
        }
    }
}

/// What `down` or `stop` did.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Removal {
    pub name: String,
    pub changed: bool,
    pub plan: Vec<Line>,
    /// False where `forget` gave up on something.
    pub complete: bool,
    /// Every location that was searched.
    pub searched: Vec<String>,
    /// What stays on hosts that stay on.
    #[serde(default)]
    pub left: Vec<String>,
    /// The ids of the machines that `cache_stopped_nodes` keeps. Their disks are still billed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stopped: Vec<String>,
    /// What else remains on the platform and is still billed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub billed: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Listing {
    pub name: String,
    pub provider: String,
    pub state: ClusterState,
    /// None where that is not known.
    pub nodes: Option<usize>,
    pub reason: Option<String>,
    /// For one that a provider has found: who made it, and a `provider` section that reaches it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub creator: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub location: Option<Value>,
    /// On a server, the user or service account whose cluster it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
}

/// What `validate` found.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Validation {
    pub file: String,
    #[schemars(with = "Option<Value>")]
    pub config: Option<Config>,
    pub diagnostics: Vec<Diagnostic>,
}

impl Validation {
    /// The error that these diagnostics amount to, if any is one.
    pub fn error(&self) -> Option<Error> {
        let errors: Vec<_> = self
            .diagnostics
            .iter()
            .filter(|found| found.is_error())
            .collect();
        let first = errors.first()?;
        let place = first
            .line
            .map(|line| format!("line {line}: "))
            .unwrap_or_default();
        let mut error = Error::new(
            ErrorKind::InvalidConfig,
            format!(
                "`{}` has {}\n{place}{}",
                self.file,
                count(errors.len(), "error"),
                first.message
            ),
        );
        (error.hint, error.file, error.diagnostics) = (
            first.hint.clone(),
            Some(self.file.clone()),
            self.diagnostics.clone(),
        );
        Some(error)
    }
}
