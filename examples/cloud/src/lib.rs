//! A raylift provider for an API of virtual machines. `service.py` describes that API.

// With this, `raylift -v` shows what `println!` and `dbg!` print.
#[allow(unused_imports)]
#[macro_use]
extern crate raylift_print;

#[cfg(test)]
mod tests;

use raylift_sdk::http::{Next, Request, url};
use raylift_sdk::{
    Cluster, Created, Error, ErrorKind, Machine, MachineState, Machines, Provider, Result, Step,
    Tags, Unit,
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

const POLL_MS: u32 = 200;

/// The `provider` section. raylift checks users' files against these types.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// Where the API is.
    url: String,
    /// The OAuth2 client, as `{client_id: ID, client_secret: SECRET}`.
    #[allow(
        dead_code,
        reason = "raylift logs in with it, and leaves only a placeholder here"
    )]
    login: Option<String>,
}

/// The `node_config` of a node type.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NodeConfig {
    /// The size of the machines. Without one, the API chooses.
    size: Option<String>,
}

#[derive(Deserialize)]
struct Vm {
    id: String,
    address: String,
    state: String,
    tags: Tags,
}

#[derive(Deserialize)]
struct Page {
    vms: Vec<Vm>,
    next: Option<String>,
}

#[derive(Deserialize)]
struct Operation {
    id: String,
    done: bool,
    vm: Option<String>,
    error: Option<String>,
}

impl Vm {
    fn machine(self) -> Machine {
        // The hosts of `service.py` stay on after `terminate`. For machines that are really deleted, set `outlives` to false.
        let machine = Machine::over_ssh(&self.id, &self.address).with_tags(self.tags);
        match self.state.as_str() {
            "running" => machine,
            "booting" => machine.with_state(MachineState::Pending, "it is booting"),
            "deleting" => machine.with_state(MachineState::Terminating, "it is being deleted"),
            // raylift neither replaces such a machine nor takes it for gone.
            other => machine.with_state(MachineState::Unknown, other),
        }
    }
}

impl Operation {
    fn outcome(self) -> Result<String> {
        let why = self
            .error
            .unwrap_or("the operation has made no machine".into());
        // A definite refusal lets the controller try another node type.
        let kind = if why == "no capacity" {
            ErrorKind::NoCapacity
        } else {
            ErrorKind::Other
        };
        self.vm.ok_or_else(|| Error::new(kind, why))
    }
}

/// raylift gets the token, renews it and attaches it, so the plugin never sees it or the secret.
fn request(cluster: &Cluster<Cloud>, method: &str, path: &[&str]) -> Request {
    Request::new(method, url(&cluster.provider.url, path)).credential("api")
}

pub struct Cloud;

raylift_sdk::export!(Cloud: Machines);

impl Provider for Cloud {
    type Config = Config;
    type NodeConfig = NodeConfig;

    fn location(cluster: &Cluster<Self>) -> String {
        format!("the API at {}", cluster.provider.url.trim_end_matches('/'))
    }
}

impl Machines for Cloud {
    fn list(cluster: &Cluster<Self>, _head_only: bool) -> Result<Vec<Machine>> {
        let first = request(cluster, "GET", &["vms"]).query("cluster", &cluster.name);
        let vms = cluster.host.pages(first, |page: Page| {
            (page.vms, Next::query("after", page.next))
        })?;
        Ok(vms.into_iter().map(Vm::machine).collect())
    }

    /// The first call starts an operation for each unit, and later calls get their ids in `resume`. The API
    /// gives the operation that a name already has, so after an error raylift can safely start again.
    fn create(cluster: &Cluster<Self>, units: &[Unit<NodeConfig>]) -> Result<Step<Created>> {
        let start = |unit: &Unit<NodeConfig>| {
            let body = json!({"cluster": cluster.name, "name": unit.name, "size": unit.node_config.size, "tags": unit.tags});
            request(cluster, "POST", &["vms"]).json(&body)
        };
        let poll = |id: &String| request(cluster, "GET", &["operations", id]);
        let requests: Vec<_> = match &cluster.resume {
            None => units.iter().map(start).collect(),
            Some(ids) => Vec::<String>::deserialize(ids)?.iter().map(poll).collect(),
        };
        let operations = cluster.host.call_all::<Operation>(requests);
        let operations = operations.into_iter().collect::<Result<Vec<_>>>()?;
        if operations.iter().all(|operation| operation.done) {
            return Ok(Step::Done(
                operations.into_iter().map(Operation::outcome).collect(),
            ));
        }
        let ids: Vec<_> = operations.iter().map(|operation| &operation.id).collect();
        Ok(Step::pending(
            "the API is creating the machines",
            POLL_MS,
            json!(ids),
        ))
    }

    fn set_tags(cluster: &Cluster<Self>, id: &str, tags: &Tags) -> Result<Step<()>> {
        let change = request(cluster, "PATCH", &["vms", id]).json(&json!({"tags": tags}));
        cluster.host.send_one(change).map(|_| Step::Done(()))
    }

    /// It need not wait, since raylift lists until they are gone.
    fn terminate(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>> {
        let requests = ids
            .iter()
            .map(|id| request(cluster, "DELETE", &["vms", id]));
        for result in cluster.host.call_all::<IgnoredAny>(requests) {
            result.map(drop).or_else(Error::allow_not_found)?;
        }
        Ok(Step::Done(()))
    }
}
