//! KubeRay clusters on Kubernetes and OpenShift.
//!
//! `pods`, `manifest`, `expose` and `tls` turn a file into objects. `live` reads what is there, `status`
//! puts that into words, `plan` compares the two by way of `merge` and `edits`, and `apply` and `power` act.

mod api;
mod apply;
mod auth;
mod check;
mod config;
mod discover;
mod edits;
mod expose;
mod import;
mod live;
mod manifest;
mod merge;
mod observe;
mod plan;
mod pods;
mod power;
mod refusals;
mod secrets;
mod settle;
#[cfg(test)]
mod tests;
mod tls;

use raylift_sdk::managed::{Change, Managed, Observation, Order, Purpose};
use raylift_sdk::{
    Discover, Found, Host, Import, Imported, Normalized, Prepared, Provider, Result, Step, Suspend,
};
use serde_json::Value;

use crate::live::Live;

pub struct Kubernetes;

type Cluster<'a> = raylift_sdk::Cluster<'a, Kubernetes>;

raylift_sdk::export!(Kubernetes: Managed, Suspend, Discover, Import);

impl Provider for Kubernetes {
    type Config = config::Config;
    type NodeConfig = config::NodeConfig;

    /// The server and the default namespace depend on the login, so `prepare` has the last word.
    fn location(cluster: &Cluster) -> String {
        cluster
            .provider
            .namespace
            .as_ref()
            .map_or("the default namespace".into(), |name| {
                format!("namespace {name}")
            })
    }

    fn normalize(cluster: &Cluster) -> Normalized {
        check::check(cluster)
    }

    fn prepare(cluster: &Cluster, _read_only: bool) -> Result<Step<Prepared>> {
        observe::prepare(cluster).map(Step::Done)
    }
}

impl Managed for Kubernetes {
    type Snapshot = Live;

    fn observe(cluster: &Cluster, purpose: Purpose) -> Result<Observation<Live>> {
        observe::observe(cluster, purpose)
    }

    fn diff(cluster: &Cluster, live: &Live) -> Result<Vec<Change>> {
        Ok(plan::plan(cluster, live)?.changes)
    }

    fn render(cluster: &Cluster) -> Result<Vec<Value>> {
        manifest::render(cluster)
    }

    fn apply(cluster: &Cluster, order: &Order<Live>) -> Result<Step<()>> {
        apply::apply(cluster, order)
    }

    fn delete(cluster: &Cluster) -> Result<Step<()>> {
        apply::delete(cluster).map(Step::Done)
    }
}

impl Suspend for Kubernetes {
    fn stop(cluster: &Cluster, _: &[String]) -> Result<Step<()>> {
        power::switch(cluster, false)
    }

    fn start(cluster: &Cluster, _: &[String]) -> Result<Step<()>> {
        power::switch(cluster, true)
    }
}

impl Discover for Kubernetes {
    fn clusters(host: &dyn Host, provider: &Value) -> Result<Vec<Found>> {
        discover::clusters(host, provider)
    }
}

impl Import for Kubernetes {
    fn from_cluster(host: &dyn Host, name: &str, provider: &Value) -> Result<Imported> {
        import::from_cluster(host, name, provider)
    }

    fn from_objects(objects: Vec<Value>) -> Result<Imported> {
        import::from_objects(objects)
    }
}
