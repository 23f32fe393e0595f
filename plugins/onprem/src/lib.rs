//! The `onprem` provider, Ray's `local`: nodes on hosts that are listed in the file, or lent by
//! Ray's coordinator service.

mod config;
mod coordinator;
mod hosts;
mod survey;
#[cfg(test)]
mod tests;

use raylift_sdk::{
    Cluster, Created, Machine, Machines, Normalized, Provider, Result, Step, Tags, Unit,
};

use crate::config::{Config, NodeConfig};
use crate::coordinator::Coordinator;

pub struct Onprem;

raylift_sdk::export!(Onprem: Machines);

impl Provider for Onprem {
    type Config = Config;
    type NodeConfig = NodeConfig;

    fn location(cluster: &Cluster<Self>) -> String {
        if let Some(address) = &cluster.provider.coordinator_address {
            return format!("the coordinator at {address}");
        }
        let hosts: Vec<_> = config::places(cluster)
            .iter()
            .map(|place| place.host)
            .collect();
        format!("hosts {}", hosts.join(", "))
    }

    fn normalize(cluster: &Cluster<Self>) -> Normalized {
        config::normalize(cluster)
    }
}

impl Machines for Onprem {
    fn list(cluster: &Cluster<Self>, head_only: bool) -> Result<Vec<Machine>> {
        match Coordinator::of(cluster) {
            Some(coordinator) => coordinator.list(),
            None => Ok(hosts::list(cluster, head_only)),
        }
    }

    fn create(cluster: &Cluster<Self>, units: &[Unit<NodeConfig>]) -> Result<Step<Created>> {
        match Coordinator::of(cluster) {
            Some(coordinator) => coordinator.create(units),
            None => hosts::create(cluster, units),
        }
        .map(Step::Done)
    }

    fn set_tags(cluster: &Cluster<Self>, id: &str, tags: &Tags) -> Result<Step<()>> {
        match Coordinator::of(cluster) {
            Some(coordinator) => coordinator.set_tags(id, tags),
            None => hosts::set_tags(cluster, id, tags),
        }
        .map(Step::Done)
    }

    fn terminate(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>> {
        match Coordinator::of(cluster) {
            Some(coordinator) => coordinator.terminate(ids),
            None => hosts::terminate(cluster, ids),
        }
        .map(Step::Done)
    }
}
