//! What the head and the workers have in common: `node.py`, and what it is told.

use raylift_sdk::{Cluster, Unit};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::Spark;
use crate::config::NodeConfig;
use crate::sizing::Size;

#[derive(Serialize)]
pub(crate) struct Node {
    id: String,
    directory: String,
    logs: Option<String>,
    pub(crate) options: Map<String, Value>,
    /// The rest is for the head alone. This is the bridge's directory.
    pub(crate) bridge: Option<String>,
    pub(crate) client_port: Option<u16>,
    pub(crate) global: bool,
    /// It has the user's own token, with which a plain `ray.init()` gets in.
    pub(crate) shares_token: bool,
}

/// Unlike the name it is new for a replacement, which Ray must not take for the node it lost.
pub(crate) fn new_id(cluster: &Cluster<Spark>, unit: &Unit<NodeConfig>) -> String {
    format!("{}-{}", unit.name, cluster.host.random_hex(3))
}

fn join(parent: &str, name: &str) -> String {
    format!("{}/{name}", parent.trim_end_matches('/'))
}

pub(crate) fn directory(cluster: &Cluster<Spark>, name: &str) -> String {
    join(
        cluster.provider.temp_root_dir.as_deref().unwrap_or("/tmp"),
        name,
    )
}

pub(crate) fn variables(size: &Size) -> [(&'static str, String); 2] {
    [
        ("RAYLIFT_SIZE", json!(size).to_string()),
        ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "1".into()),
    ]
}

impl Node {
    pub(crate) fn new(
        cluster: &Cluster<Spark>,
        unit: &Unit<NodeConfig>,
        id: &str,
        prefix: &str,
        directory: &str,
    ) -> Self {
        Self {
            id: id.to_owned(),
            directory: directory.to_owned(),
            logs: cluster
                .provider
                .collect_log_to_path
                .as_ref()
                .map(|path| join(path, &format!("{prefix}-logs"))),
            options: unit.node_config.options.clone(),
            bridge: None,
            client_port: None,
            global: false,
            shares_token: false,
        }
    }

    pub(crate) fn files(&self) -> [(String, String); 2] {
        [
            ("node.py".into(), include_str!("node.py").into()),
            ("node.json".into(), json!(self).to_string()),
        ]
    }
}
