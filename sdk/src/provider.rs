//! The trait that a provider implements.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::wit::exports::raylift::provider::provider::{Diagnostic, Severity};
use crate::{Error, ErrorKind, Host, Result};

/// What every provider has. `wit/` has the full contract of each call.
///
/// No call has `self`, since each runs in a fresh instance. Any call may be repeated, and none
/// may wait: answer [`Step::Pending`] instead.
pub trait Provider: Sized {
    /// The `provider` section, without `type`. Its schema checks the user's file.
    type Config: DeserializeOwned + JsonSchema;
    /// The `node_config` of a node type.
    type NodeConfig: DeserializeOwned + JsonSchema;

    /// Where this config puts a cluster, in words: "project p, zone z".
    fn location(cluster: &Cluster<Self>) -> String;

    /// Checks what a schema cannot, with no capabilities.
    fn normalize(_cluster: &Cluster<Self>) -> Normalized {
        Normalized::default()
    }

    /// Finds or makes shared things such as keys and networks. The result is cached.
    fn prepare(_cluster: &Cluster<Self>, _read_only: bool) -> Result<Step<Prepared>> {
        Ok(Step::Done(Prepared::default()))
    }
}

/// A section that takes no keys.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NoConfig {}

/// The cluster that a call is about, and the way out of the sandbox.
pub struct Cluster<'a, P: Provider> {
    pub name: String,
    pub provider: P::Config,
    pub node_types: BTreeMap<String, NodeType<P::NodeConfig>>,
    /// The whole cluster file, in Ray's key names.
    pub config: Value,
    /// The [`Prepared::data`] of the last `prepare`.
    pub data: Value,
    /// The state of this call's last [`Step::Pending`].
    pub resume: Option<Value>,
    /// The caller is the controller on the head, which reaches machines at their internal addresses.
    pub on_head: bool,
    pub host: &'a dyn Host,
}

pub struct NodeType<N> {
    pub node_config: N,
    pub resources: BTreeMap<String, f64>,
    /// Both are 0 in [`Provider::normalize`] where the file leaves them out.
    pub min_workers: u32,
    pub max_workers: u32,
}

impl<'a, P: Provider> Cluster<'a, P> {
    pub(crate) fn new(name: String, config: Value, host: &'a dyn Host) -> Result<Self> {
        let mut node_types = BTreeMap::new();
        for (name, node_type) in config["available_node_types"]
            .as_object()
            .into_iter()
            .flatten()
        {
            let node_config = section(&node_type["node_config"], "node_config")?;
            let resources = section(&node_type["resources"], "resources")?;
            let [min_workers, max_workers] = ["min_workers", "max_workers"]
                .map(|key| node_type[key].as_f64().unwrap_or_default() as u32);
            node_types.insert(
                name.clone(),
                NodeType {
                    node_config,
                    resources,
                    min_workers,
                    max_workers,
                },
            );
        }
        let provider = provider_section(&config["provider"])?;
        Ok(Self {
            name,
            provider,
            node_types,
            config,
            data: Value::Null,
            resume: None,
            on_head: false,
            host,
        })
    }

    pub fn head_node_type(&self) -> &str {
        self.config["head_node_type"].as_str().unwrap_or_default()
    }
}

/// Reads a `provider` section, such as the one that [`Discover`](crate::Discover) is given.
pub fn provider_section<T: DeserializeOwned>(value: &Value) -> Result<T> {
    let mut provider = value.clone();
    provider
        .as_object_mut()
        .map(|section| section.remove("type"));
    section(&provider, "provider")
}

/// Reads a section of the cluster file, where an absent one is empty.
pub(crate) fn section<T: DeserializeOwned>(value: &Value, name: &str) -> Result<T> {
    let empty = Value::Object(Default::default());
    serde_path_to_error::deserialize(if value.is_null() { &empty } else { value })
        .map_err(|error| Error::new(ErrorKind::InvalidConfig, format!("in `{name}`: {error}")))
}

/// The answer of a call that changes something.
#[derive(Debug, Clone, PartialEq)]
pub enum Step<T> {
    Done(T),
    /// The host shows `message`, waits, and calls again with `state` in [`Cluster::resume`]. Time
    /// spent `queued` counts toward no deadline.
    Pending {
        message: String,
        wait_ms: u32,
        state: Value,
        queued: bool,
    },
}

impl<T> Step<T> {
    /// Waiting that counts toward the deadline.
    pub fn pending(message: impl Into<String>, wait_ms: u32, state: Value) -> Self {
        Self::Pending {
            message: message.into(),
            wait_ms,
            state,
            queued: false,
        }
    }
}

/// What [`Provider::normalize`] found. Paths are JSON Pointers, such as `/provider/zone`.
#[derive(Debug, Default)]
pub struct Normalized {
    pub diagnostics: Vec<Diagnostic>,
    /// `available_node_types`, `head_node_type` and `max_workers`, for a file with no node types.
    pub node_types: Value,
}

impl Normalized {
    /// The path of a node type.
    pub fn node_type(name: &str) -> String {
        format!(
            "/available_node_types/{}",
            name.replace('~', "~0").replace('/', "~1")
        )
    }

    pub fn error(&mut self, path: &str, message: impl Into<String>, hint: &str) {
        self.push(Severity::Error, path, message.into(), hint);
    }

    pub fn warning(&mut self, path: &str, message: impl Into<String>, hint: &str) {
        self.push(Severity::Warning, path, message.into(), hint);
    }

    /// The paths at which there is an error.
    pub fn errors(&self) -> Vec<&str> {
        let errors = self
            .diagnostics
            .iter()
            .filter(|found| found.severity == Severity::Error);
        errors.map(|found| found.path.as_str()).collect()
    }

    fn push(&mut self, severity: Severity, path: &str, message: String, hint: &str) {
        let hint = (!hint.is_empty()).then(|| hint.to_owned());
        self.diagnostics.push(Diagnostic {
            severity,
            path: path.to_owned(),
            message,
            hint,
        });
    }
}

/// What [`Provider::prepare`] found or made.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Prepared {
    /// By node type: `node_config`, `resources`, `labels`, `zones` and `host_resources` to fill in,
    /// and `min_workers` and `max_workers`.
    pub node_types: Value,
    pub head_node_config: Value,
    /// Handed back in [`Cluster::data`]. It is cached on disk, so it must hold no secret.
    pub data: Value,
    /// The platform account in use, which becomes the cluster's creator.
    pub account: Option<String>,
    /// The name of a key from [`Host::key_pair`].
    pub ssh_key: Option<String>,
    /// The shared things that were changed or, when read-only, would be.
    pub changes: Vec<String>,
    /// Takes the place of [`Provider::location`], where that depends on the login.
    pub location: Option<String>,
    /// It tells of something that does not last, such as a running program, so it is never cached.
    pub volatile: bool,
    /// For a managed cluster that may grow past its node types: what decides its size instead.
    pub sized_by: Option<String>,
}
