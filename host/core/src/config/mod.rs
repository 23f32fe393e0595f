//! Cluster files: Ray's format, merged as Ray merges it.
//!
//! A [`Draft`] takes a file through the stages and gathers every problem on the way. What comes
//! out is a [`Config`].

mod checks;
pub mod controller;
mod draft;
mod editor;
pub mod environment;
mod hosted;
pub mod keys;
mod legacy;
mod managed;
mod merge;
pub mod migration;
mod patch;
pub mod prices;
mod recipe;
pub mod references;
mod schema;
pub mod start;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::time::Duration;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};

use self::controller::{Autoscaler, Autostop};
pub use self::draft::{Draft, Overrides, Report};
pub use self::editor::{Sections, editor_schema};
pub use self::patch::fill_in;
pub use self::recipe::{Container, Recipe};
use crate::names::ClusterName;

/// What `raylift up` uses when it is given no file.
pub const DEFAULT_FILE: &str = include_str!("../../../../examples/localhost.yaml");

/// A merged and checked cluster file. Secrets in it are still references.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Value")]
pub struct Config {
    json: Value,
    fields: Fields,
}

impl Config {
    /// In Ray's key names, with the keys that raylift does not model.
    pub fn json(&self) -> &Value {
        &self.json
    }

    /// A file that reads back as this config. Only a credential is lost, since it is a handle here.
    pub fn as_file(&self, managed: bool) -> Value {
        let mut file = self.json.clone();
        if managed {
            managed::drop_implicit_types(&mut file);
        }
        merge::separate_setup_commands(&mut file);
        references::escape_variables_in(&mut file);
        file
    }

    pub fn provider_type(&self) -> &str {
        self.json["provider"]["type"].as_str().unwrap_or_default()
    }

    pub fn uses_token(&self) -> bool {
        self.json["auth_mode"] != "disabled"
    }
}

impl TryFrom<Value> for Config {
    type Error = serde_json::Error;

    fn try_from(json: Value) -> Result<Self, Self::Error> {
        Ok(Self {
            fields: Fields::deserialize(&json)?,
            json,
        })
    }
}

impl Serialize for Config {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.json.serialize(serializer)
    }
}

impl Deref for Config {
    type Target = Fields;

    fn deref(&self) -> &Fields {
        &self.fields
    }
}

#[derive(Debug, Clone, Deserialize)]
pub struct Fields {
    pub cluster_name: ClusterName,
    pub max_workers: u32,
    #[serde(default)]
    pub upscaling_speed: f64,
    #[serde(default)]
    pub idle_timeout_minutes: f64,
    pub auth: Auth,
    pub docker: DockerSection,
    pub head_node_type: String,
    pub available_node_types: IndexMap<String, NodeType>,
    /// From the path on the node to the path on this machine.
    pub file_mounts: IndexMap<String, String>,
    pub cluster_synced_files: Vec<String>,
    #[serde(default)]
    pub file_mounts_sync_continuously: bool,
    pub rsync_exclude: Vec<String>,
    pub rsync_filter: Vec<String>,
    pub initialization_commands: Vec<String>,
    /// Both start with `setup_commands`.
    pub head_setup_commands: Vec<String>,
    pub worker_setup_commands: Vec<String>,
    pub head_start_ray_commands: Vec<String>,
    pub worker_start_ray_commands: Vec<String>,
    #[serde(default)]
    pub raylift: Options,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Auth {
    pub ssh_user: Option<String>,
    pub ssh_port: Option<u16>,
    pub ssh_private_key: Option<String>,
    pub ssh_proxy_command: Option<String>,
    pub ssh_proxy_use_node_id: bool,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct DockerSection {
    pub container_name: String,
    pub image: String,
    pub head_image: Option<String>,
    pub worker_image: Option<String>,
    pub pull_before_run: Option<bool>,
    pub run_options: Vec<String>,
    pub head_run_options: Vec<String>,
    pub worker_run_options: Option<Vec<String>>,
    pub disable_automatic_runtime_detection: bool,
    pub disable_shm_size_detection: bool,
    pub use_podman: bool,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct NodeType {
    pub node_config: Map<String, Value>,
    pub resources: Map<String, Value>,
    pub labels: Map<String, Value>,
    pub min_workers: u32,
    pub max_workers: u32,
    pub idle_timeout_s: Option<f64>,
    pub priority: f64,
    /// From the plugin, for a machine of several hosts: what each has beyond `resources`.
    pub host_resources: Vec<Map<String, Value>>,
    /// From the plugin: where its machines may go, in the order in which to try.
    pub zones: Vec<String>,
    pub initialization_commands: Option<Vec<String>>,
    pub worker_setup_commands: Option<Vec<String>>,
    pub docker: DockerSection,
}

/// The `raylift` section.
#[derive(Debug, Clone, Deserialize)]
#[serde(default)]
pub struct Options {
    /// Off for start commands that do not start Ray.
    pub wait_for_ray: bool,
    /// For start commands that do not spell it out.
    pub gcs_port: Option<u16>,
    autoscaler: Option<Autoscaler>,
    environment: Option<environment::EnvironmentSetting>,
    /// A Linux build of raylift for the head, where this one would not run there.
    pub controller_binary: Option<String>,
    /// A private key that the machines accept, for a controller on the head.
    pub controller_key: Option<String>,
    pub autostop: Option<Autostop>,
    /// By node type, what one machine costs in an hour, in any one currency.
    pub(crate) prices: BTreeMap<String, f64>,
    /// The same for spot types whose machines the provider may create on demand instead.
    pub(crate) on_demand_prices: BTreeMap<String, f64>,
    connect_timeout_s: u64,
    boot_timeout_s: u64,
    command_timeout_s: u64,
    join_timeout_s: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            wait_for_ray: true,
            gcs_port: None,
            autoscaler: None,
            environment: None,
            controller_binary: None,
            controller_key: None,
            autostop: None,
            prices: BTreeMap::new(),
            on_demand_prices: BTreeMap::new(),
            connect_timeout_s: 10,
            boot_timeout_s: 900,
            command_timeout_s: 3600,
            join_timeout_s: 120,
        }
    }
}

impl Options {
    /// For one SSH connection.
    pub fn connect_timeout(&self) -> Duration {
        Duration::from_secs(self.connect_timeout_s)
    }

    /// For a machine to come up or go away.
    pub fn boot_timeout(&self) -> Duration {
        Duration::from_secs(self.boot_timeout_s)
    }

    /// For one set-up command or file transfer.
    pub fn command_timeout(&self) -> Duration {
        Duration::from_secs(self.command_timeout_s)
    }

    /// For Ray to list a node whose start commands have run.
    pub fn join_timeout(&self) -> Duration {
        Duration::from_secs(self.join_timeout_s)
    }
}
