//! Ray clusters on Anyscale, each of which is a workspace there.
//!
//! Each call of the interface has a module of its own. `environment` and `compute` are the two things
//! that a cluster is made from: each finds what the file wants, compares it, and makes it if need be.

mod api;
mod apply;
mod compute;
mod config;
mod diff;
mod discover;
mod environment;
mod image;
mod import;
mod memory;
mod observe;
mod place;
mod power;
mod session;
#[cfg(test)]
mod tests;
mod workspace;

use raylift_sdk::managed::{Change, Managed, Observation, Order, Purpose};
use raylift_sdk::{
    Discover, Found, Host, Import, Imported, Normalized, Prepared, Provider, Result, Step, Suspend,
};
use serde_json::Value;

use crate::observe::Snapshot;

pub struct Anyscale;

type Cluster<'a> = raylift_sdk::Cluster<'a, Anyscale>;

raylift_sdk::export!(Anyscale: Managed, Suspend, Discover, Import);

impl Provider for Anyscale {
    type Config = config::Config;
    type NodeConfig = config::NodeConfig;

    /// The host and the default project depend on the login, so `prepare` has the last word.
    fn location(cluster: &Cluster) -> String {
        cluster
            .provider
            .project
            .as_ref()
            .map_or("the default project".into(), |name| {
                format!("project {name}")
            })
    }

    fn normalize(cluster: &Cluster) -> Normalized {
        config::check(cluster)
    }

    fn prepare(cluster: &Cluster, _read_only: bool) -> Result<Step<Prepared>> {
        place::prepare(cluster).map(Step::Done)
    }
}

impl Managed for Anyscale {
    type Snapshot = Snapshot;

    fn observe(cluster: &Cluster, purpose: Purpose) -> Result<Observation<Snapshot>> {
        observe::observe(cluster, purpose)
    }

    fn diff(cluster: &Cluster, snapshot: &Snapshot) -> Result<Vec<Change>> {
        diff::diff(cluster, snapshot)
    }

    fn render(cluster: &Cluster) -> Result<Vec<Value>> {
        Ok(apply::render(cluster))
    }

    fn apply(cluster: &Cluster, order: &Order<Snapshot>) -> Result<Step<()>> {
        apply::apply(cluster, order)
    }

    fn delete(cluster: &Cluster) -> Result<Step<()>> {
        power::delete(cluster)
    }
}

/// Anyscale's word for stopping is to terminate. The cluster keeps its settings.
impl Suspend for Anyscale {
    fn stop(cluster: &Cluster, _: &[String]) -> Result<Step<()>> {
        power::stop(cluster)
    }

    fn start(cluster: &Cluster, _: &[String]) -> Result<Step<()>> {
        power::start_as_it_is(cluster)
    }
}

impl Discover for Anyscale {
    fn clusters(host: &dyn Host, provider: &Value) -> Result<Vec<Found>> {
        discover::clusters(host, provider)
    }
}

impl Import for Anyscale {
    fn from_cluster(host: &dyn Host, name: &str, provider: &Value) -> Result<Imported> {
        import::from_workspace(host, name, provider)
    }

    fn from_objects(objects: Vec<Value>) -> Result<Imported> {
        import::from_file(objects)
    }
}
