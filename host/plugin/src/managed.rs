//! What managed providers and the host exchange, in the host's own types.

use std::sync::Arc;

use indexmap::IndexMap;
use raylift_core::plan::{ClusterState, MachineState};
use raylift_core::tags::Tags;
use raylift_core::text::Secret;
use serde_json::Value;

use crate::bindings::exports::raylift::provider::managed::{
    Change as RawChange, Observation as RawObservation,
};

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
    pub dashboards: Vec<UrlRoute>,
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

    pub fn exists(&self) -> bool {
        self.state != ClusterState::Absent
    }
}
