//! A raylift provider for a service that lends SSH hosts. `service.py` describes its API.

// With this, `raylift -v` shows what `println!` and `dbg!` print.
#[allow(unused_imports)]
#[macro_use]
extern crate raylift_print;

#[cfg(test)]
mod tests;

use raylift_sdk::http::{Next, Request, Response, url};
use raylift_sdk::{
    Cluster, Created, Error, ErrorKind, Machine, MachineState, Machines, Normalized, Provider,
    Result, Step, Tags, Unit,
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

/// The `provider` section. raylift checks users' files against these types.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// Where the service is.
    url: String,
    /// The service's token, usually as `${secret:NAME}`.
    #[allow(
        dead_code,
        reason = "raylift attaches it, and leaves only a placeholder here"
    )]
    token: Option<String>,
}

/// The `node_config` of a node type.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NodeConfig {
    /// The pool from which the type's hosts come. Without one, any host will do.
    pool: Option<String>,
}

#[derive(Deserialize)]
struct Lease {
    id: String,
    address: String,
    state: String,
    tags: Tags,
}

#[derive(Deserialize)]
struct Page {
    leases: Vec<Lease>,
    next: Option<String>,
}

impl Lease {
    fn machine(self) -> Machine {
        let machine = Machine::over_ssh(&self.id, &self.address).with_tags(self.tags);
        match self.state.as_str() {
            "ready" => machine,
            "preparing" => machine.with_state(MachineState::Pending, "the host is being prepared"),
            "broken" => machine.with_state(MachineState::Failed, "the host is broken"),
            // raylift neither replaces such a machine nor takes it for gone.
            other => machine.with_state(MachineState::Unknown, other),
        }
    }
}

/// raylift attaches the credential, so the plugin never sees it.
fn request(cluster: &Cluster<Service>, method: &str, path: &[&str]) -> Request {
    Request::new(method, url(&cluster.provider.url, path)).credential("api")
}

pub struct Service;

raylift_sdk::export!(Service: Machines);

impl Provider for Service {
    type Config = Config;
    type NodeConfig = NodeConfig;

    fn location(cluster: &Cluster<Self>) -> String {
        format!(
            "the service at {}",
            cluster.provider.url.trim_end_matches('/')
        )
    }

    fn normalize(cluster: &Cluster<Self>) -> Normalized {
        let mut found = Normalized::default();
        if !["http://", "https://"]
            .iter()
            .any(|scheme| cluster.provider.url.starts_with(scheme))
        {
            found.error(
                "/provider/url",
                "this is not a URL",
                "start it with `https://`",
            );
        }
        found
    }
}

impl Machines for Service {
    fn list(cluster: &Cluster<Self>, _head_only: bool) -> Result<Vec<Machine>> {
        let first = request(cluster, "GET", &["leases"]).query("cluster", &cluster.name);
        let leases = cluster.host.pages(first, |page: Page| {
            (page.leases, Next::query("after", page.next))
        })?;
        Ok(leases.into_iter().map(Lease::machine).collect())
    }

    /// The service gives the lease that a name already has, so a repeat makes no second one.
    fn create(cluster: &Cluster<Self>, units: &[Unit<NodeConfig>]) -> Result<Step<Created>> {
        let ask = |unit: &Unit<NodeConfig>| {
            let body = json!({"cluster": cluster.name, "name": unit.name, "pool": unit.node_config.pool, "tags": unit.tags});
            request(cluster, "POST", &["leases"]).json(&body)
        };
        let read = |response: Result<Response>| match response? {
            // A definite refusal lets the controller try another node type.
            Response { status: 409, .. } => {
                Err(Error::new(ErrorKind::NoCapacity, "no host is free"))
            }
            response => Ok(response.success()?.json::<Lease>()?.id),
        };
        let responses = cluster
            .host
            .send(&units.iter().map(ask).collect::<Vec<_>>());
        Ok(Step::Done(responses.into_iter().map(read).collect()))
    }

    fn set_tags(cluster: &Cluster<Self>, id: &str, tags: &Tags) -> Result<Step<()>> {
        cluster
            .host
            .send_one(request(cluster, "PATCH", &["leases", id]).json(&json!({"tags": tags})))?;
        Ok(Step::Done(()))
    }

    fn terminate(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>> {
        let requests = ids
            .iter()
            .map(|id| request(cluster, "DELETE", &["leases", id]));
        for result in cluster.host.call_all::<IgnoredAny>(requests) {
            result.map(drop).or_else(Error::allow_not_found)?;
        }
        Ok(Step::Done(()))
    }
}
