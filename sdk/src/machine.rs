//! Machines, as they are asked for and as they are listed.

use std::collections::BTreeMap;

use crate::{
    Access, Cluster, Computer, Endpoint, Error, Machine, MachineState, Provider, Result, Route,
    SshAccess, Step,
};

/// A provider of bare machines. The host sets them up and starts Ray.
pub trait Machines: Provider {
    /// Every machine of this cluster's name, in any state. With `head_only`, workers are optional.
    fn list(cluster: &Cluster<Self>, head_only: bool) -> Result<Vec<Machine>>;

    /// Starts making the units. Where a machine of a unit's name exists, gives its id.
    fn create(cluster: &Cluster<Self>, units: &[Unit<Self::NodeConfig>]) -> Result<Step<Created>>;

    /// Sets these tags and keeps the others.
    fn set_tags(cluster: &Cluster<Self>, id: &str, tags: &Tags) -> Result<Step<()>>;

    /// Starts removing the machines. One that is already gone is no error.
    fn terminate(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>>;
}

pub type Tags = BTreeMap<String, String>;

/// The id of each machine or why there is none, in the order of the units.
pub type Created = Vec<Result<String>>;

/// The tags that a provider may need to read. The host writes them.
pub mod tag {
    pub const CLUSTER: &str = "ray-cluster-name";
    /// The [`Unit::name`](crate::Unit::name) of the machine.
    pub const NAME: &str = "ray-node-name";
    /// `head` or `worker`.
    pub const KIND: &str = "ray-node-type";
    pub const NODE_TYPE: &str = "ray-user-node-type";
    pub const STATUS: &str = "ray-node-status";
    /// The value of [`STATUS`] once the machine is set up and its start commands have run.
    pub const UP_TO_DATE: &str = "up-to-date";
    /// Tells apart the clusters of one name that different users have. Ray's own machines have none.
    pub const CLUSTER_ID: &str = "raylift-cluster-id";
    /// Who made it. Changing another's cluster takes `--adopt`.
    pub const CREATOR: &str = "raylift-creator";
    /// A digest of the `node_config`. Machines with the same one are alike.
    pub const LAUNCH: &str = "raylift-launch";
    /// Which of its type's workers it is, counted from 1.
    pub const SLOT: &str = "raylift-slot";
    /// On a worker that the host has stopped in place of terminating it. Clear it to use the machine again.
    pub const CACHED: &str = "raylift-cached";
    /// Set by a managed provider on a cluster that raylift did not make. Changing it takes `--adopt`.
    pub const FOREIGN: &str = "raylift-foreign";
    /// Set by a managed provider on a cluster that stores people's files. `down` says that it deletes them.
    pub const HOLDS_FILES: &str = "raylift-holds-files";
    /// Empty until Ray has been started.
    pub const START: &str = "raylift-start";
}

/// One machine to create.
#[derive(Debug, Clone, Default)]
pub struct Unit<N> {
    /// The same on every try. Where a machine of this name exists, make no other.
    pub name: String,
    /// An idempotency key, for platforms that take one.
    pub key: String,
    pub node_type: String,
    pub head: bool,
    pub node_config: N,
    pub tags: Tags,
    /// A bash script for a machine that the host cannot reach.
    pub boot: Option<String>,
    /// One of the `zones` that the provider gave the type. After `NoCapacity` the host tries the next.
    pub zone: Option<String>,
    /// The ids of machines that have just failed. Where there is a choice, hand out another.
    pub avoid: Vec<String>,
}

/// An SSH server that is reached through the input and output of a bash command. `wit/machines.wit` has the contract.
#[derive(Debug, Clone, Default, serde::Serialize)]
pub struct Carried {
    /// The host on which the command runs, or none for this computer.
    pub gateway: Option<String>,
    pub command: String,
    pub user: String,
    /// What messages call the computer.
    pub name: String,
    /// The server cannot allocate one.
    pub no_terminal: bool,
}

impl From<Carried> for Access {
    fn from(carried: Carried) -> Self {
        Self::Other(serde_json::json!({"carried": carried}).to_string())
    }
}

impl Machine {
    /// A running machine of one computer.
    pub fn new(id: &str, ip: Option<&str>, access: Access) -> Self {
        let computer = Computer {
            ip: ip.map(str::to_owned),
            access,
            start_env: Vec::new(),
            resources: String::new(),
        };
        Self {
            id: id.to_owned(),
            state: MachineState::Running,
            reason: None,
            failure: None,
            tags: Vec::new(),
            hosts: vec![computer],
            endpoints: Vec::new(),
            outlives: false,
            misplaced: false,
            extra: String::new(),
        }
    }

    /// A running machine that both the host and the other nodes reach at `address`. The host stops
    /// Ray on it before `terminate`, unless you clear `outlives`.
    pub fn over_ssh(id: &str, address: &str) -> Self {
        let access = Access::Ssh(SshAccess {
            address: address.to_owned(),
            port: None,
        });
        Self {
            outlives: true,
            ..Self::new(id, Some(address), access)
        }
    }

    #[must_use]
    pub fn with_tags(self, tags: Tags) -> Self {
        Self {
            tags: tags.into_iter().collect(),
            ..self
        }
    }

    /// For a head whose Ray does not listen on the ports of the cluster file.
    #[must_use]
    pub fn with_ports(self, gcs: u16, dashboard: u16) -> Self {
        let endpoint = |(name, port): (&str, u16)| Endpoint {
            name: name.into(),
            route: Route::Port(port),
        };
        Self {
            endpoints: [("gcs", gcs), ("dashboard", dashboard)]
                .map(endpoint)
                .into(),
            ..self
        }
    }

    #[must_use]
    pub fn with_state(self, state: MachineState, reason: impl Into<String>) -> Self {
        Self {
            state,
            reason: Some(reason.into()),
            ..self
        }
    }

    /// For a machine that could not be asked, where the others could. Its state is `Unknown`.
    #[must_use]
    pub fn with_failure(self, error: Error) -> Self {
        Self {
            state: MachineState::Unknown,
            failure: Some(error),
            ..self
        }
    }

    pub fn tag(&self, key: &str) -> Option<&str> {
        self.tags
            .iter()
            .find(|(name, _)| name == key)
            .map(|(_, value)| value.as_str())
    }
}
