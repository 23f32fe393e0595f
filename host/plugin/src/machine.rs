//! What providers and the host exchange, in the host's own types.

use std::time::Duration;

use async_trait::async_trait;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::plan::MachineState;
use raylift_core::shell::Variables;
use raylift_core::tags::{self, Tags};
use raylift_core::text::{neutralise, shorten};
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Debug, Clone, Default)]
pub struct Machine {
    pub id: String,
    pub state: MachineState,
    pub reason: Option<String>,
    /// Why its state is unknown.
    pub failure: Option<Error>,
    pub tags: Tags,
    pub hosts: Vec<Host>,
    pub gcs: Option<Route>,
    pub dashboard: Option<Route>,
    pub client: Option<Route>,
    /// As of the list.
    pub time_limit: Option<TimeLimit>,
    pub outlives: bool,
    pub misplaced: bool,
    /// The platform cannot stop it, so stopping the cluster deletes it.
    pub cannot_stop: bool,
    /// Its provider would rather stop it than delete it, and use it again later.
    pub cacheable: bool,
    /// It is stopped and kept for a later `create`, so it is not one of the cluster's nodes.
    pub cached: bool,
    /// It is of a spot type, but was created on demand.
    pub on_demand: bool,
    /// Why the config cannot be applied while this machine exists.
    pub launch_error: Option<Error>,
}

/// For a machine that the platform will end.
#[derive(Debug, Clone, Copy, Deserialize)]
pub struct TimeLimit {
    pub seconds_left: u64,
    /// A worker is replaced when it has only this long left.
    pub notice_seconds: u64,
}

impl Machine {
    pub fn tag(&self, key: &str) -> Option<&str> {
        self.tags
            .get(key)
            .map(String::as_str)
            .filter(|value| !value.is_empty())
    }

    /// The error for a command that needs this machine, which does not run.
    pub fn unavailable(&self, reason: &str) -> Error {
        let kind = if self.state == MachineState::Unknown {
            ErrorKind::Transient
        } else {
            ErrorKind::NodeFailed
        };
        self.failure
            .clone()
            .unwrap_or_else(|| Error::new(kind, reason))
    }

    pub fn is_head(&self) -> bool {
        self.tag(tags::KIND) == Some("head")
    }

    pub fn node_type(&self) -> &str {
        self.tag(tags::NODE_TYPE).unwrap_or_default()
    }

    /// What Ray and the pinned host keys know one of its hosts by.
    pub fn instance_id(&self, host: usize) -> String {
        if host == 0 {
            self.id.clone()
        } else {
            format!("{}/{host}", self.id)
        }
    }

    pub fn ip(&self) -> Option<&str> {
        self.hosts.first()?.ip.as_deref()
    }
}

#[derive(Debug, Clone)]
pub struct Host {
    pub ip: Option<String>,
    pub access: Access,
    pub start_env: Variables,
    pub resources: serde_json::Map<String, Value>,
}

#[derive(Debug, Clone)]
pub enum Access {
    Ssh {
        address: String,
        port: Option<u16>,
    },
    Local {
        tree: String,
        env: Variables,
        client_env: Variables,
    },
    Carried(Carried),
    Iap(IapTarget),
    None,
}

/// An instance that is reached through Google's Identity-Aware Proxy.
#[derive(Debug, Clone, Deserialize)]
pub struct IapTarget {
    /// The service's address, without a path.
    pub url: String,
    pub credential: String,
    pub project: String,
    pub zone: String,
    pub instance: String,
}

/// An SSH server that is reached through the input and output of a command.
#[derive(Debug, Clone, Deserialize)]
pub struct Carried {
    /// The host on which the command runs, or none for this machine.
    pub gateway: Option<String>,
    pub command: String,
    pub user: String,
    /// What messages call the computer.
    pub name: String,
    #[serde(default)]
    pub no_terminal: bool,
}

#[derive(Debug, Clone)]
pub enum Route {
    Port(u16),
    Url(String),
}

#[derive(Clone)]
pub struct Unit {
    pub name: String,
    pub key: String,
    pub node_type: String,
    pub head: bool,
    pub node_config: Value,
    pub tags: Tags,
    pub boot: Option<String>,
    pub zone: Option<String>,
    pub avoid: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Prepared {
    pub node_types: Value,
    pub head_node_config: Value,
    pub data: Value,
    pub account: Option<String>,
    pub ssh_key: Option<String>,
    pub location: Option<String>,
    /// It tells of something that does not last, so it is never cached.
    #[serde(default)]
    pub volatile: bool,
    /// What decides a managed cluster's size, where its node types do not.
    pub sized_by: Option<String>,
    #[serde(skip)]
    pub changes: Vec<String>,
}

impl Prepared {
    /// Why no machine can be created with this result. The cluster can still be used and removed.
    pub fn launch_error(&self) -> Option<Error> {
        launch_error(&self.data)
    }
}

/// The error that a plugin describes under `cannot_launch`.
pub(crate) fn launch_error(data: &Value) -> Option<Error> {
    let problem = &data["cannot_launch"];
    let text = |key: &str| Some(shorten(&neutralise(problem[key].as_str()?), 4000));
    let mut error = Error::new(ErrorKind::InvalidConfig, text("message")?);
    error.hint = text("hint");
    Some(error)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Warning,
    Error,
}

/// One line of `raylift doctor`.
#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Check {
    pub subject: String,
    pub verdict: Verdict,
    pub message: String,
    pub hint: Option<String>,
}

impl Check {
    pub fn of(subject: &str, result: Result<String>) -> Self {
        let (verdict, message, hint) = match result {
            Ok(message) => (Verdict::Ok, message, None),
            Err(error) => (Verdict::Error, error.message.clone(), error.hint.clone()),
        };
        Self {
            subject: subject.to_owned(),
            verdict,
            message,
            hint,
        }
    }

    /// With `mild`, an error becomes a warning.
    #[must_use]
    pub fn mild(mut self, mild: bool) -> Self {
        if mild && self.verdict == Verdict::Error {
            self.verdict = Verdict::Warning;
        }
        self
    }
}

pub struct Discovered {
    pub name: String,
    pub provider: Value,
    pub state: raylift_core::plan::ClusterState,
    pub creator: Option<String>,
    pub machines: Option<usize>,
    pub reason: Option<String>,
}

pub struct Normalized {
    pub diagnostics: Vec<raylift_core::diagnostic::Diagnostic>,
    pub node_types: Value,
    pub location: String,
}

pub enum CallProgress<T> {
    Done(T),
    Pending {
        message: String,
        wait: Duration,
        state: String,
        queued: bool,
    },
}

/// A provider's calls for machines. Each is one short call with no retry, and `wit/machines.wit` is its contract.
/// `resume` is the state with which the same call last said that it was pending.
#[async_trait]
pub trait Machines: Send + Sync {
    async fn prepare(
        &self,
        read_only: bool,
        resume: Option<String>,
    ) -> Result<CallProgress<Prepared>>;

    async fn list(&self, head_only: bool) -> Result<Vec<Machine>>;

    async fn create(
        &self,
        units: &[Unit],
        resume: Option<String>,
    ) -> Result<CallProgress<Vec<Result<String>>>>;

    async fn set_tags(
        &self,
        id: &str,
        tags: &Tags,
        resume: Option<String>,
    ) -> Result<CallProgress<()>>;

    async fn terminate(&self, ids: &[String], resume: Option<String>) -> Result<CallProgress<()>>;

    async fn power(
        &self,
        on: bool,
        ids: &[String],
        resume: Option<String>,
    ) -> Result<CallProgress<()>>;

    /// One page of the clusters within a `provider` section, and the next cursor. None for a provider that cannot look.
    async fn discover(
        &self,
        provider: &Value,
        cursor: Option<String>,
    ) -> Result<Option<(Vec<Discovered>, Option<String>)>>;

    /// Whether the platform still matches the result of `prepare`.
    async fn is_current(&self) -> Result<bool> {
        Ok(true)
    }

    /// Removes what `prepare` made for this cluster. Returns what remains and is billed.
    async fn clean_up(&self, _resume: Option<String>) -> Result<CallProgress<Vec<String>>> {
        Ok(CallProgress::Done(Vec::new()))
    }

    async fn checks(&self) -> Result<Vec<Check>> {
        Ok(Vec::new())
    }
}
