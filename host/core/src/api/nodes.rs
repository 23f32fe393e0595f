//! The documents of the HTTP API with which a client uses a cluster's nodes through a server.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{ClusterFile, Error};
use crate::scale::Resources;

/// A cluster whose nodes can be reached.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct AccessInfo {
    pub provider: String,
    /// Its platform starts and scales Ray itself.
    pub managed: bool,
    /// The cluster's config as it was last applied.
    pub config: Value,
    /// Why the caller may not change or remove it without `adopt`.
    pub not_owner: Option<Error>,
}

/// With neither key, every node.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct NodeQuery {
    /// `head` or `worker`.
    #[schemars(with = "Option<String>")]
    pub kind: Option<super::NodeKind>,
    /// A node's name, id or address.
    pub node: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct NodeList {
    pub nodes: Vec<NodeInfo>,
    /// Why the platform allows no command on them.
    pub exec_denied: Option<Error>,
    /// About the nodes that are not available.
    pub warnings: Vec<Warning>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Warning {
    pub message: String,
    pub hint: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct NodeInfo {
    pub name: String,
    pub head: bool,
    pub address: String,
    pub dashboard_port: u16,
    pub is_set_up: bool,
    pub has_run_ray: bool,
    /// The variables with which a program on the node finds its Ray.
    pub variables: Vec<(String, String)>,
    /// Null for a node that cannot be reached.
    pub shell: Option<ShellInfo>,
    /// Why there is no shell, for a node that is running.
    pub no_shell: Option<Error>,
}

/// How commands run on a node.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ShellInfo {
    /// The server reaches it over SSH, and not through its platform's API.
    pub ssh: bool,
    pub user: Option<String>,
    /// Commands run in a login shell.
    pub login: bool,
    /// The names of raylift's directories on the node, for the cluster and for the node itself.
    pub cluster_directory: String,
    pub node_directory: String,
    /// The name of the container in which Ray runs.
    pub container: Option<String>,
    pub podman: bool,
}

/// What `ray.init()` needs to connect to a cluster.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct RayClient {
    /// The port of the head to forward. Without one, the client connects to `address` itself.
    pub port: Option<u16>,
    pub address: Option<String>,
    pub managed: bool,
    pub token: Option<String>,
    /// The CA certificate, the client's certificate and its key, as PEM.
    pub tls: Option<[String; 3]>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Bundle {
    pub resources: Resources,
    pub count: u64,
}

/// It replaces the last request. With no bundles it takes that back.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ResourceRequest {
    pub bundles: Vec<Bundle>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct KillRequest {
    /// Terminate the machine too.
    pub hard: bool,
    /// Allow it on another user's cluster.
    pub adopt: bool,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DoctorRequest {
    /// By default, the file that the cluster was launched from.
    pub file: Option<ClusterFile>,
}
