//! What providers and the host exchange, in the host's own types.

use std::time::Duration;

use raylift_core::plan::MachineState;
use raylift_core::shell::Variables;
use raylift_core::tags::{self, Tags};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, ErrorKind};

#[derive(Debug, Clone, Default)]
pub(crate) struct Machine {
    pub(crate) id: String,
    pub(crate) state: MachineState,
    pub(crate) reason: Option<String>,
    /// Why its state is unknown.
    pub(crate) failure: Option<Error>,
    pub(crate) tags: Tags,
    pub(crate) hosts: Vec<Host>,
    pub(crate) gcs: Option<Route>,
    pub(crate) dashboard: Option<Route>,
    pub(crate) outlives: bool,
    pub(crate) misplaced: bool,
    /// The platform cannot stop it, so stopping the cluster deletes it.
    pub(crate) cannot_stop: bool,
    /// It is of a spot type, but was created on demand.
    pub(crate) on_demand: bool,
}

impl Machine {
    pub(crate) fn tag(&self, key: &str) -> Option<&str> {
        self.tags.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// The error for a command that needs this machine, which does not run.
    pub(crate) fn unavailable(&self, reason: &str) -> Error {
        let kind = if self.state == MachineState::Unknown { ErrorKind::Transient } else { ErrorKind::NodeFailed };
        self.failure.clone().unwrap_or_else(|| Error::new(kind, reason))
    }

    pub(crate) fn is_head(&self) -> bool {
        self.tag(tags::KIND) == Some("head")
    }

    pub(crate) fn node_type(&self) -> &str {
        self.tag(tags::NODE_TYPE).unwrap_or_default()
    }

    /// What Ray and the pinned host keys know one of its computers by.
    pub(crate) fn instance_id(&self, host: usize) -> String {
        if host == 0 { self.id.clone() } else { format!("{}/{host}", self.id) }
    }

    pub(crate) fn ip(&self) -> Option<&str> {
        self.hosts.first()?.ip.as_deref()
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Host {
    pub(crate) ip: Option<String>,
    pub(crate) access: Access,
    pub(crate) start_env: Variables,
    pub(crate) resources: serde_json::Map<String, Value>,
}

#[derive(Debug, Clone)]
pub(crate) enum Access {
    Ssh { address: String, port: Option<u16> },
    Local { tree: String, env: Variables, client_env: Variables },
    None,
}

#[derive(Debug, Clone)]
pub(crate) enum Route {
    Port(u16),
    Url(String),
}

#[derive(Clone)]
pub(crate) struct Unit {
    pub(crate) name: String,
    pub(crate) key: String,
    pub(crate) node_type: String,
    pub(crate) head: bool,
    pub(crate) node_config: Value,
    pub(crate) tags: Tags,
    pub(crate) boot: Option<String>,
    pub(crate) zone: Option<String>,
    pub(crate) avoid: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Prepared {
    pub(crate) node_types: Value,
    pub(crate) head_node_config: Value,
    pub(crate) data: Value,
    pub(crate) account: Option<String>,
    pub(crate) ssh_key: Option<String>,
    pub(crate) location: Option<String>,
    /// It tells of something that does not last, so it is never cached.
    #[serde(default)]
    pub(crate) volatile: bool,
    /// What decides a managed cluster's size, where its node types do not.
    pub(crate) sized_by: Option<String>,
    #[serde(skip)]
    pub(crate) changes: Vec<String>,
}

pub(crate) struct Discovered {
    pub(crate) name: String,
    pub(crate) provider: Value,
    pub(crate) state: raylift_core::plan::ClusterState,
    pub(crate) creator: Option<String>,
    pub(crate) machines: Option<usize>,
    pub(crate) reason: Option<String>,
}

pub(crate) struct Normalized {
    pub(crate) diagnostics: Vec<raylift_core::diagnostic::Diagnostic>,
    pub(crate) node_types: Value,
    pub(crate) location: String,
}

pub(crate) enum CallProgress<T> {
    Done(T),
    Pending { message: String, wait: Duration, state: String, queued: bool },
}
