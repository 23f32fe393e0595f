//! What managed providers and the host exchange, in the host's own types.

use std::sync::Arc;

use indexmap::IndexMap;
use raylift_core::plan::{ClusterState, MachineState};
use raylift_core::tags::Tags;
use raylift_core::text::Secret;
use serde_json::Value;

use super::v1::managed::{RawChange, RawObservation};

/// Why the host looks.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum ObservePurpose {
    Status,
    Plan,
    Client,
}

#[derive(Clone)]
pub(crate) struct Observation {
    pub(crate) state: ClusterState,
    pub(crate) reason: Option<String>,
    pub(crate) tags: Tags,
    pub(crate) nodes: Vec<ManagedNode>,
    pub(crate) least_nodes: usize,
    /// The best first.
    pub(crate) dashboards: Vec<UrlRoute>,
    /// What to give to `ray.init`.
    pub(crate) client: Option<String>,
    /// The client's endpoint, whose headers have Ray's token if the cluster needs one.
    pub(crate) client_route: Option<UrlRoute>,
    /// The authority, the certificate and the key.
    pub(crate) client_tls: Option<[Secret; 3]>,
    pub(crate) details: IndexMap<String, String>,
    /// As the plugin gave it, to be handed back.
    pub(super) raw: Arc<RawObservation>,
}

#[derive(Debug, Clone)]
pub(crate) struct ManagedNode {
    pub(crate) id: String,
    pub(crate) head: bool,
    pub(crate) node_type: String,
    pub(crate) state: MachineState,
    pub(crate) reason: Option<String>,
    pub(crate) ip: Option<String>,
}

#[derive(Debug, Clone)]
pub(crate) struct UrlRoute {
    pub(crate) url: String,
    pub(crate) credential: Option<String>,
    pub(crate) headers: Vec<(String, Secret)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Effect {
    Create,
    Start,
    Update,
    Restart,
    Refused,
}

/// Its text and its values are fit to show.
#[derive(Clone)]
pub(crate) struct Change {
    pub(crate) effect: Effect,
    pub(crate) path: String,
    pub(crate) before: Value,
    pub(crate) after: Value,
    pub(crate) reason: String,
    pub(super) raw: RawChange,
}

/// A cluster file for what a platform already has.
#[derive(Debug, serde::Serialize)]
pub struct Imported {
    pub config: Value,
    /// What the file cannot express.
    pub skipped: Vec<String>,
}
