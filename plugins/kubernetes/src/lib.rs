//! KubeRay clusters on Kubernetes and OpenShift.
//!
//! `pods`, `manifest`, `expose` and `tls` turn a file into objects. `live` reads what is there, `status`
//! puts that into words, `plan` compares the two by way of `merge` and `edits`, and `apply` and `power` act.
//! `streams` and `logs` lead into the pods.

mod api;
mod apply;
mod auth;
mod autostop;
mod check;
mod config;
mod discover;
mod edits;
mod expose;
mod import;
mod kueue;
mod live;
mod logs;
mod manifest;
mod merge;
mod observe;
mod permissions;
mod plan;
mod pods;
mod power;
mod refusals;
mod render;
mod scaling;
mod secrets;
mod settle;
mod streams;
#[cfg(test)]
mod tests;
mod tls;
mod wrapper;

use raylift_sdk::managed::{Change, Managed, Observation, Order, Purpose};
use raylift_sdk::nodes::{Node, NodeAccess, NodeList, Socket};
use raylift_sdk::{
    Check, Discover, Doctor, Found, Host, Import, Imported, Normalized, Prepared, Provider, Result,
    Step, Stored, StoredJobs, Suspend,
};
use serde_json::Value;

use crate::live::Live;

pub struct Kubernetes;

type Cluster<'a> = raylift_sdk::Cluster<'a, Kubernetes>;

raylift_sdk::export!(Kubernetes: Managed, Suspend, Discover, Import, NodeAccess, StoredJobs, Doctor);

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
        render::render(cluster)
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

impl NodeAccess for Kubernetes {
    fn list_nodes(cluster: &Cluster) -> Result<NodeList> {
        streams::list(cluster)
    }

    fn exec(cluster: &Cluster, node: &Node, command: &[String], terminal: bool) -> Result<Socket> {
        streams::exec(cluster, node, command, terminal)
    }

    fn forward(cluster: &Cluster, node_id: &str, port: u16) -> Result<Socket> {
        streams::forward(cluster, node_id, port)
    }

    fn read_ending(ending: &[u8]) -> Result<u8> {
        streams::read_ending(ending)
    }

    fn resize(columns: u16, rows: u16) -> Vec<u8> {
        streams::resize(columns, rows)
    }

    fn read_log(cluster: &Cluster, node: &Node) -> Result<String> {
        logs::read(cluster, &node.id)
    }
}

impl StoredJobs for Kubernetes {
    fn stored_jobs(cluster: &Cluster) -> Result<Option<Stored>> {
        autostop::stored_jobs(cluster)
    }
}

impl Doctor for Kubernetes {
    fn checks(cluster: &Cluster) -> Result<Vec<Check>> {
        Ok(vec![permissions::check(cluster)?])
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
