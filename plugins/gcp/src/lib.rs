//! The `gcp` provider: Compute Engine instances and TPU slices, from the files of Ray's own provider.

mod api;
mod body;
mod change;
mod config;
mod create;
mod discover;
mod disks;
mod doctor;
mod failure;
mod images;
mod inventory;
mod prepare;
mod pricing;
mod private;
#[cfg(test)]
mod tests;
mod tpu;
mod track;

use raylift_sdk::{
    Check, Cluster, Created, Discover, Doctor, Found, Host, Machine, Machines, Normalized,
    Prepared, Price, Pricing, Provider, Result, Step, Suspend, Tags, Unit,
};
use serde_json::Value;

use crate::change::Change;
use crate::config::{Config, NodeConfig};

pub struct Gcp;

raylift_sdk::export!(Gcp: Machines, Suspend, Discover, Pricing, Doctor);

impl Provider for Gcp {
    type Config = Config;
    type NodeConfig = NodeConfig;

    /// TPUs are listed only for a file that has some, so one that drops them has moved.
    fn location(cluster: &Cluster<Self>) -> String {
        let (project, zones) = (
            cluster.provider.project_id.as_deref().unwrap_or("unset"),
            cluster.provider.zones(),
        );
        let tpus = if config::has_tpus(cluster) {
            ", with TPUs"
        } else {
            ""
        };
        format!(
            "project {project}, {} {}{tpus}",
            if zones.len() == 1 { "zone" } else { "zones" },
            zones.join(" and ")
        )
    }

    fn normalize(cluster: &Cluster<Self>) -> Normalized {
        config::normalize(cluster)
    }

    fn prepare(cluster: &Cluster<Self>, read_only: bool) -> Result<Step<Prepared>> {
        prepare::prepare(cluster, read_only)
    }
}

impl Machines for Gcp {
    fn list(cluster: &Cluster<Self>, head_only: bool) -> Result<Vec<Machine>> {
        let resources = inventory::list(cluster, head_only)?;
        Ok(resources
            .iter()
            .filter_map(|resource| resource.machine(cluster))
            .collect())
    }

    fn create(cluster: &Cluster<Self>, units: &[Unit<NodeConfig>]) -> Result<Step<Created>> {
        create::create(cluster, units)
    }

    fn set_tags(cluster: &Cluster<Self>, id: &str, tags: &Tags) -> Result<Step<()>> {
        change::apply(cluster, &[id.to_owned()], Change::Label(tags))
    }

    fn terminate(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>> {
        change::apply(cluster, ids, Change::Terminate)
    }
}

impl Suspend for Gcp {
    fn stop(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>> {
        change::apply(cluster, ids, Change::Stop)
    }

    fn start(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>> {
        change::apply(cluster, ids, Change::Start)
    }
}

impl Doctor for Gcp {
    fn checks(cluster: &Cluster<Self>) -> Result<Vec<Check>> {
        doctor::checks(cluster)
    }
}

impl Pricing for Gcp {
    fn prices(cluster: &Cluster<Self>) -> Result<Step<Vec<Price>>> {
        pricing::prices(cluster)
    }
}

impl Discover for Gcp {
    fn clusters(host: &dyn Host, provider: &Value) -> Result<Vec<Found>> {
        discover::clusters(host, provider)
    }
}
