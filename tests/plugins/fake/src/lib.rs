//! A provider for the fake cloud in `tests/e2e/fake/`.

use raylift_sdk::http::Request;
use raylift_sdk::{
    Access, Cluster, Created, Endpoint, Error, ErrorKind, Machine, MachineState, Machines,
    Prepared, Provider, Result, Route, Step, Suspend, Tags, Unit, UrlRoute,
};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

#[derive(Deserialize, schemars::JsonSchema)]
pub struct Config {
    url: String,
    gcs: Option<String>,
    dashboard: Option<String>,
    zone: String,
    rack: Option<String>,
    /// Have the host make an SSH key.
    #[serde(default)]
    make_key: bool,
    /// Break the contract in this way.
    #[serde(default)]
    bug: String,
}

#[derive(Deserialize)]
struct Listed {
    id: String,
    state: String,
    tags: Tags,
    /// With none, it starts Ray by itself.
    addresses: Vec<String>,
}

pub struct Fake;

raylift_sdk::export!(Fake: Machines, Suspend);

/// A test makes a version with a required key by writing `needs-a-rack` over this text.
fn lacks_rack(cluster: &Cluster<Fake>) -> bool {
    !std::hint::black_box("needs-nothing").contains("no") && cluster.provider.rack.is_none()
}

fn call<T: DeserializeOwned>(cluster: &Cluster<Fake>, method: &str, mut body: Value) -> Result<T> {
    if lacks_rack(cluster) {
        return Err(Error::new(ErrorKind::InvalidConfig, "missing field `rack`"));
    }
    let bug = cluster.provider.bug.as_str();
    let name = if bug == "lists by prefix" && method == "list" {
        cluster.name.trim_end_matches("-b")
    } else {
        &cluster.name
    };
    (body["cluster"], body["zone"]) = (json!(name), json!(cluster.provider.zone));
    let url = match (bug, method) {
        ("lists elsewhere", "list") => "http://127.0.0.1:1",
        _ => &cluster.provider.url,
    };
    let request = Request::post(format!("{url}/{method}"))
        .credential("api")
        .json(&body);
    cluster
        .host
        .call(request)
        .or_else(|error| match (bug, method, error.kind) {
            ("hides errors", "list", ErrorKind::Denied) => Ok(serde_json::from_str("[]")?),
            ("has one kind of error", _, ErrorKind::Denied) => {
                Err(Error::new(ErrorKind::Other, error.message))
            }
            ("gives up on silence", "create", ErrorKind::Transient) => {
                Err(Error::new(ErrorKind::NoCapacity, error.message))
            }
            ("gives hints", "list", ErrorKind::Denied) => {
                Err(Error::new(ErrorKind::Transient, error.message).hint("ask the operator"))
            }
            ("tags the dead", "tag", ErrorKind::NotFound) => Ok(serde_json::from_str("null")?),
            _ => Err(error),
        })
}

impl Listed {
    fn machine(self, cluster: &Cluster<Fake>) -> Machine {
        let mut machine =
            Machine::new(&self.id, Some("10.0.0.1"), Access::None).with_tags(self.tags);
        machine
            .tags
            .retain(|(key, _)| cluster.provider.bug != "loses tags" || key != "raylift-slot");
        if !self.addresses.is_empty() {
            machine.hosts = self
                .addresses
                .iter()
                .flat_map(|address| Machine::over_ssh("", address).hosts)
                .collect();
        }
        for (name, url) in [
            ("gcs", &cluster.provider.gcs),
            ("dashboard", &cluster.provider.dashboard),
        ] {
            machine.endpoints.extend(url.iter().map(|url| Endpoint {
                name: name.into(),
                route: Route::Url(UrlRoute::new(url)),
            }));
        }
        let state = match self.state.as_str() {
            "running" => return machine,
            "queued" => MachineState::Queued,
            "pending" => MachineState::Pending,
            "terminating" => MachineState::Terminating,
            "stopped" => MachineState::Stopped,
            "preempted" => MachineState::Failed,
            _ => MachineState::Unknown,
        };
        machine.with_state(state, self.state)
    }
}

impl Provider for Fake {
    type Config = Config;
    type NodeConfig = Map<String, Value>;

    fn location(cluster: &Cluster<Self>) -> String {
        let rack = cluster
            .provider
            .rack
            .as_ref()
            .map(|rack| format!(", rack {rack}"));
        format!("zone {}{}", cluster.provider.zone, rack.unwrap_or_default())
    }

    fn normalize(cluster: &Cluster<Self>) -> raylift_sdk::Normalized {
        let mut found = raylift_sdk::Normalized::default();
        if lacks_rack(cluster) {
            found.error("/provider", "missing field `rack`", "add it");
        }
        found
    }

    fn prepare(cluster: &Cluster<Self>, read_only: bool) -> Result<Step<Prepared>> {
        let key = cluster
            .provider
            .make_key
            .then(|| cluster.host.key_pair("main"))
            .transpose()?;
        call(
            cluster,
            "prepare",
            json!({"read_only": read_only, "key": key}),
        )
        .map(Step::Done)
    }
}

impl Machines for Fake {
    fn list(cluster: &Cluster<Self>, _: bool) -> Result<Vec<Machine>> {
        let listed = call::<Vec<Listed>>(cluster, "list", json!({}))?;
        assert!(
            cluster.provider.bug != "list panics" || listed.is_empty(),
            "too many to count"
        );
        Ok(listed
            .into_iter()
            .map(|listed| listed.machine(cluster))
            .collect())
    }

    /// The cloud answers with an operation, whose result takes a second call.
    fn create(cluster: &Cluster<Self>, units: &[Unit<Self::NodeConfig>]) -> Result<Step<Created>> {
        let Some(operation) = &cluster.resume else {
            let unit = |unit: &Unit<_>| json!({"name": if cluster.provider.bug == "names by key" { &unit.key } else { &unit.name }, "key": unit.key, "tags": unit.tags, "boot": unit.boot, "node_config": unit.node_config, "zone": unit.zone});
            let state = call(
                cluster,
                "create",
                json!({"units": units.iter().map(unit).collect::<Vec<_>>(), "subnet": cluster.data["subnet"]}),
            )?;
            return Ok(Step::Pending {
                message: "the operation is running".into(),
                wait_ms: 0,
                state,
                queued: false,
            });
        };
        let result = |id: String| match id.as_str() {
            "throttled" => Err(Error::new(ErrorKind::Throttled, "slow down")),
            "full" => Err(Error::new(
                ErrorKind::NoCapacity,
                "the zone has no such machine left",
            )),
            "quota" => Err(
                Error::new(ErrorKind::Quota, "quota exceeded: 16 asked for, 8 left")
                    .hint("ask for more"),
            ),
            _ => Ok(id),
        };
        Ok(Step::Done(
            call::<Vec<String>>(cluster, "operation", json!({"number": operation}))?
                .into_iter()
                .map(result)
                .collect(),
        ))
    }

    fn set_tags(cluster: &Cluster<Self>, id: &str, tags: &Tags) -> Result<Step<()>> {
        let tags: Tags = tags
            .clone()
            .into_iter()
            .filter(|(_, value)| cluster.provider.bug != "keeps old tags" || !value.is_empty())
            .collect();
        call(cluster, "tag", json!({"id": id, "tags": tags})).map(Step::Done)
    }

    fn terminate(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>> {
        let listed = || {
            Ok::<_, Error>(
                Self::list(cluster, false)?
                    .into_iter()
                    .map(|machine| machine.id)
                    .collect::<Vec<_>>(),
            )
        };
        let ids = match cluster.provider.bug.as_str() {
            "terminates all" => listed()?,
            "terminates one" => ids[..1].to_vec(),
            "terminates nothing" => Vec::new(),
            "minds the gone" if !listed()?.contains(&ids[0]) => {
                return Err(Error::new(ErrorKind::NotFound, "no such machine"));
            }
            _ => ids.to_vec(),
        };
        call(cluster, "terminate", json!({"ids": ids})).map(Step::Done)
    }
}

impl Suspend for Fake {
    fn stop(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>> {
        assert!(cluster.provider.bug != "panics", "the brakes have failed");
        call(cluster, "stop", json!({"ids": ids})).map(Step::Done)
    }

    fn start(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>> {
        call(cluster, "start", json!({"ids": ids})).map(Step::Done)
    }
}
