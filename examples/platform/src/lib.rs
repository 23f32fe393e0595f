//! A raylift provider for a service that starts Ray itself. `service.py` describes its API.

// With this, `raylift -v` shows what `println!` and `dbg!` print.
#[allow(unused_imports)]
#[macro_use]
extern crate raylift_print;

#[cfg(test)]
mod tests;

use raylift_sdk::http::{Request, Response, url};
use raylift_sdk::managed::{Change, Effect, Managed, Observation, Order, Purpose, State};
use raylift_sdk::{Cluster, Error, ErrorKind, NoConfig, Provider, Result, Step, Tags, UrlRoute};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The `provider` section. raylift checks users' files against this type.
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
    /// What the nodes run.
    image: String,
}

#[derive(Deserialize, Serialize)]
struct Spec {
    image: String,
    workers: u32,
}

/// A cluster as the service has it.
#[derive(Deserialize, Serialize)]
pub struct Live {
    spec: Spec,
    tags: Tags,
    version: u64,
    state: String,
    dashboard: Option<String>,
}

fn wanted(cluster: &Cluster<Service>) -> Spec {
    let workers = cluster
        .node_types
        .values()
        .map(|node_type| node_type.min_workers)
        .sum();
    Spec {
        image: cluster.provider.image.clone(),
        workers,
    }
}

/// raylift attaches the credential, so the plugin never sees it.
fn request(cluster: &Cluster<Service>, method: &str) -> Request {
    Request::new(
        method,
        url(&cluster.provider.url, &["clusters", &cluster.name]),
    )
    .credential("api")
}

pub struct Service;

raylift_sdk::export!(Service: Managed);

impl Provider for Service {
    type Config = Config;
    type NodeConfig = NoConfig;

    fn location(cluster: &Cluster<Self>) -> String {
        format!(
            "the service at {}",
            cluster.provider.url.trim_end_matches('/')
        )
    }
}

impl Managed for Service {
    /// raylift hands it from `observe` to `diff` and `apply`.
    type Snapshot = Option<Live>;

    fn observe(cluster: &Cluster<Self>, _: Purpose) -> Result<Observation<Option<Live>>> {
        let live: Live = match cluster.host.call(request(cluster, "GET")) {
            Err(error) if error.kind == ErrorKind::NotFound => return Ok(Observation::absent()),
            found => found?,
        };
        let mut seen = match live.state.as_str() {
            "running" => Observation::new(State::Ready, None),
            "starting" => {
                Observation::new(State::Starting, Some("the service is starting it".into()))
            }
            other => Observation::new(State::Unknown, Some(other.into())),
        };
        seen.detail("Image", &live.spec.image);
        // Jobs and `exec` go through it, and `up` asks it whether Ray lists the nodes.
        live.dashboard
            .iter()
            .for_each(|url| seen.dashboard(UrlRoute::new(url).credential("api")));
        Ok(Observation {
            tags: live.tags.clone(),
            least_nodes: live.spec.workers + 1,
            snapshot: Some(live),
            ..seen
        })
    }

    /// raylift shows these, and asks before a restart.
    fn diff(cluster: &Cluster<Self>, live: &Option<Live>) -> Result<Vec<Change>> {
        let (Some(Live { spec: own, .. }), wanted) = (live, wanted(cluster)) else {
            return Ok(vec![Change::whole(Effect::Create, "it does not exist")]);
        };
        let image = Change::between(
            Effect::Restart,
            "image",
            &json!(own.image),
            &json!(wanted.image),
        );
        let workers = Change::between(
            Effect::Update,
            "workers",
            &json!(own.workers),
            &json!(wanted.workers),
        );
        Ok([image, workers].concat())
    }

    fn render(cluster: &Cluster<Self>) -> Result<Vec<Value>> {
        Ok(vec![json!({"spec": wanted(cluster)})])
    }

    /// The version makes a repeat safe, and keeps a colleague's change from being lost.
    fn apply(cluster: &Cluster<Self>, order: &Order<Option<Live>>) -> Result<Step<()>> {
        let (mut spec, live) = (wanted(cluster), order.snapshot.as_ref());
        if let Some(live) = live.filter(|_| !order.has(Effect::Restart)) {
            spec.image.clone_from(&live.spec.image);
        }
        let body =
            json!({"spec": spec, "tags": order.tags, "version": live.map(|live| live.version)});
        match cluster
            .host
            .send(&[request(cluster, "PUT").json(&body)])
            .remove(0)?
        {
            Response { status: 409, .. } => Err(Error::new(
                ErrorKind::Transient,
                "the cluster has just changed",
            )),
            response => response.success().map(|_| Step::Done(())),
        }
    }

    fn delete(cluster: &Cluster<Self>) -> Result<Step<()>> {
        cluster
            .host
            .send_one(request(cluster, "DELETE"))
            .map(drop)
            .or_else(Error::allow_not_found)
            .map(Step::Done)
    }
}
