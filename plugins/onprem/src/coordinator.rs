//! Machines from Ray's coordinator service, which lends hosts and keeps their tags.

use raylift_sdk::http::Request;
use raylift_sdk::{Cluster, Created, Error, ErrorKind, Machine, Result, Tags, Unit, tag};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::Onprem;
use crate::config::NodeConfig;

pub(crate) struct Coordinator<'a> {
    cluster: &'a Cluster<'a, Onprem>,
    url: String,
}

impl<'a> Coordinator<'a> {
    pub(crate) fn of(cluster: &'a Cluster<'a, Onprem>) -> Option<Self> {
        cluster
            .provider
            .coordinator_address
            .as_ref()
            .map(|address| Self {
                cluster,
                url: format!("http://{address}/"),
            })
    }

    /// The service calls its provider's method of this name, and takes only GET.
    fn call<T: DeserializeOwned>(&self, method: &str, args: Value) -> Result<T> {
        let request = Request::get(&self.url).json(&json!({"type": method, "args": args}));
        self.cluster.host.send_one(request)?.json()
    }

    fn hosts(&self) -> Result<Vec<String>> {
        self.call(
            "non_terminated_nodes",
            json!([{tag::CLUSTER: self.cluster.name}]),
        )
    }

    /// One request at a time: the service has one thread and a short queue.
    pub(crate) fn list(&self) -> Result<Vec<Machine>> {
        let machine = |host: String| {
            Ok(Machine::over_ssh(&host, &host).with_tags(self.call("node_tags", json!([host]))?))
        };
        self.hosts()?.into_iter().map(machine).collect()
    }

    pub(crate) fn create(&self, units: &[Unit<NodeConfig>]) -> Result<Created> {
        let host_of = |machines: &[Machine], unit: &Unit<NodeConfig>| {
            machines
                .iter()
                .find(|machine| machine.tag(tag::NAME) == Some(&unit.name))
                .map(|machine| machine.id.clone())
        };
        let before = self.list()?;
        for unit in units.iter().filter(|unit| host_of(&before, unit).is_none()) {
            self.call::<Value>("create_node", json!([{}, unit.tags, 1]))?;
        }
        // It answers the same whether or not it had a host to lend.
        let after = self.list()?;
        let none_free = || {
            Error::new(
                ErrorKind::NoCapacity,
                format!("the coordinator at {} has no free host", self.url),
            )
            .hint("lower `min_workers`, or take another of its clusters down")
        };
        Ok(units
            .iter()
            .map(|unit| host_of(&after, unit).ok_or_else(none_free))
            .collect())
    }

    pub(crate) fn set_tags(&self, id: &str, tags: &Tags) -> Result<()> {
        if !self.hosts()?.iter().any(|host| host == id) {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("`{id}` is no longer lent to this cluster"),
            ));
        }
        self.call::<Value>("set_node_tags", json!([id, tags]))
            .map(drop)
    }

    pub(crate) fn terminate(&self, ids: &[String]) -> Result<()> {
        // A host that was returned earlier may have been lent to another cluster since.
        let ours: Vec<_> = self
            .hosts()?
            .into_iter()
            .filter(|host| ids.contains(host))
            .collect();
        self.call::<Value>("terminate_nodes", json!([ours]))
            .map(drop)
    }
}
