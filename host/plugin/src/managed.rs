//! What managed providers and the host exchange, in the host's own types.

use std::sync::Arc;

use indexmap::IndexMap;
use raylift_core::api::Error;
use raylift_core::plan::{ClusterState, MachineState};
use raylift_core::tags::Tags;
use raylift_core::text::Secret;
use serde_json::Value;

use crate::bindings::exports::raylift::provider::managed::{
    Change as RawChange, Observation as RawObservation,
};

use crate::bindings::exports::raylift::provider::node_access::Node as RawNode;

/// Why the host looks.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ObservePurpose {
    Status,
    Plan,
    Client,
}

#[derive(Clone)]
pub struct Observation {
    pub state: ClusterState,
    pub reason: Option<String>,
    pub tags: Tags,
    pub nodes: Vec<ManagedNode>,
    pub least_nodes: usize,
    /// The best first.
    pub dashboards: Vec<DashboardRoute>,
    /// The port of Ray's client server on the head, where a stream leads there.
    pub client_port: Option<u16>,
    /// What to give to `ray.init`.
    pub client: Option<String>,
    /// The client's endpoint, whose headers have Ray's token if the cluster needs one.
    pub client_route: Option<UrlRoute>,
    /// The CA certificate, the certificate and the key.
    pub client_tls: Option<[Secret; 3]>,
    pub details: IndexMap<String, String>,
    /// As the plugin gave it, to be handed back.
    pub raw: Arc<RawObservation>,
}

#[derive(Debug, Clone)]
pub struct ManagedNode {
    pub id: String,
    pub head: bool,
    pub node_type: String,
    pub state: MachineState,
    pub reason: Option<String>,
    pub ip: Option<String>,
}

#[derive(Debug, Clone)]
pub enum DashboardRoute {
    Url(UrlRoute),
    /// A port of the head, which a stream leads to.
    Port(u16),
}

#[derive(Debug, Clone)]
pub struct UrlRoute {
    pub url: String,
    pub credential: Option<String>,
    pub headers: Vec<(String, Secret)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Effect {
    Create,
    Start,
    Update,
    Restart,
    Refused,
}

/// Its text and its values are fit to show.
#[derive(Clone)]
pub struct Change {
    pub effect: Effect,
    pub path: String,
    pub before: Value,
    pub after: Value,
    pub reason: String,
    pub raw: RawChange,
}

/// A cluster file for what a platform already has.
#[derive(Debug, serde::Serialize)]
pub struct Imported {
    pub config: Value,
    /// What the file cannot express.
    pub skipped: Vec<String>,
}

impl Observation {
    pub fn is_running(&self) -> bool {
        matches!(self.state, ClusterState::Ready | ClusterState::Degraded)
    }

    pub fn head_id(&self) -> Option<&str> {
        let heads = self.nodes.iter().filter(|node| node.head);
        heads
            .min_by_key(|node| node.state != MachineState::Running)
            .map(|node| node.id.as_str())
    }

    pub fn exists(&self) -> bool {
        self.state != ClusterState::Absent
    }
}

/// A node on which the host may run commands.
#[derive(Clone)]
pub struct AccessNode {
    pub id: String,
    pub head: bool,
    pub ip: Option<String>,
    /// Why no command can run on it now.
    pub unavailable: Option<String>,
    pub(crate) raw: RawNode,
}

pub struct NodeList {
    pub nodes: Vec<AccessNode>,
    pub exec_denied: Option<Error>,
}

/// `wit/node-access.wit` says what each is for.
#[derive(Clone, Copy)]
pub(crate) struct Channels {
    pub(crate) input: u8,
    pub(crate) output: u8,
    pub(crate) errors: Option<u8>,
    pub(crate) resize: Option<u8>,
    pub(crate) ending: u8,
    pub(crate) preamble: u8,
}

pub(crate) struct SocketRoute {
    pub(crate) route: UrlRoute,
    pub(crate) protocols: Vec<String>,
    pub(crate) channels: Channels,
}

/// What a run's cluster stored as it ended by itself.
pub struct StoredJobs {
    pub jobs: Vec<StoredJob>,
    pub reason: String,
    /// It ended at a limit of the cluster file's, and may have had work.
    pub at_limit: bool,
}

pub struct StoredJob {
    /// As Ray's Jobs API lists it.
    pub details: Value,
    /// The end of its log, which starts this many bytes in.
    pub log: String,
    pub log_offset: u64,
}
