//! The `aws` provider: EC2 instances, from the files of Ray's own provider.

mod api;
mod change;
mod cloudwatch;
mod config;
mod create;
mod data;
mod discover;
mod doctor;
mod infrastructure;
mod instance;
mod normalize;
mod prepare;
mod pricing;
mod quota;
mod rules;
#[cfg(test)]
mod tests;

use raylift_sdk::{
    Check, Cluster, Created, Discover, Doctor, Found, Host, Infrastructure, Machine, Machines,
    Normalized, Prepared, Price, Pricing, Provider, Result, Step, Suspend, Tags, Unit,
};
use serde_json::Value;

use crate::config::{Config, NodeConfig};

pub struct Aws;

raylift_sdk::export!(Aws: Machines, Suspend, Discover, Infrastructure, Doctor, Pricing);

impl Provider for Aws {
    type Config = Config;
    type NodeConfig = NodeConfig;

    /// `prepare` adds the account.
    fn location(cluster: &Cluster<Self>) -> String {
        format!("region {}", cluster.provider.region)
    }

    fn normalize(cluster: &Cluster<Self>) -> Normalized {
        normalize::normalize(cluster)
    }

    fn prepare(cluster: &Cluster<Self>, read_only: bool) -> Result<Step<Prepared>> {
        prepare::prepare(cluster, read_only).map(Step::Done)
    }
}

impl Machines for Aws {
    fn list(cluster: &Cluster<Self>, head_only: bool) -> Result<Vec<Machine>> {
        instance::machines(cluster, head_only)
    }

    fn create(cluster: &Cluster<Self>, units: &[Unit<NodeConfig>]) -> Result<Step<Created>> {
        create::create(cluster, units)
    }

    fn set_tags(cluster: &Cluster<Self>, id: &str, tags: &Tags) -> Result<Step<()>> {
        change::set_tags(cluster, id, tags)
    }

    fn terminate(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>> {
        change::terminate(cluster, ids).map(Step::Done)
    }
}

impl Suspend for Aws {
    fn stop(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>> {
        change::stop(cluster, ids).map(Step::Done)
    }

    fn start(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>> {
        change::start(cluster, ids).map(Step::Done)
    }
}

impl Discover for Aws {
    fn clusters(host: &dyn Host, provider: &Value) -> Result<Vec<Found>> {
        discover::clusters(host, provider)
    }
}

impl Infrastructure for Aws {
    fn is_current(cluster: &Cluster<Self>) -> Result<bool> {
        infrastructure::is_current(cluster)
    }

    fn clean_up(cluster: &Cluster<Self>) -> Result<Step<Vec<String>>> {
        infrastructure::clean_up(cluster)
    }
}

impl Pricing for Aws {
    fn prices(cluster: &Cluster<Self>) -> Result<Step<Vec<Price>>> {
        pricing::prices(cluster).map(Step::Done)
    }
}

impl Doctor for Aws {
    fn checks(cluster: &Cluster<Self>) -> Result<Vec<Check>> {
        doctor::checks(cluster)
    }
}
