//! A managed provider whose cluster is only a note in the host's database.

use raylift_sdk::managed::{Change, Effect, Managed, Node, Observation, Order, Purpose, State};
use raylift_sdk::{
    Cluster, Error, ErrorKind, MachineState, NoConfig, Prepared, Provider, Result, Step, Tags,
};
use serde_json::{Value, json};

/// A cluster of this name is prepared for every command, and what it needs is never found.
const NEVER_FOUND: &str = "never-found";

pub struct Kept;

raylift_sdk::export!(Kept: Managed);

impl Provider for Kept {
    type Config = NoConfig;
    type NodeConfig = NoConfig;

    fn location(_: &Cluster<Self>) -> String {
        "the notes".into()
    }

    fn prepare(cluster: &Cluster<Self>, _: bool) -> Result<Step<Prepared>> {
        Ok(Step::Done(Prepared {
            volatile: cluster.name == NEVER_FOUND,
            ..Prepared::default()
        }))
    }
}

impl Managed for Kept {
    /// Its `max_workers`, where it exists.
    type Snapshot = Value;

    fn observe(cluster: &Cluster<Self>, _: Purpose) -> Result<Observation<Value>> {
        if cluster.name == NEVER_FOUND {
            return Err(Error::new(ErrorKind::NotFound, "there is no such image"));
        }
        let Some(note) = cluster.host.state("cluster") else {
            return Ok(Observation::absent());
        };
        let (snapshot, tags): (Value, Tags) = serde_json::from_str(&note)?;
        let (id, node_type) = ("head".into(), "head".into());
        let head = Node {
            id,
            head: true,
            node_type,
            state: MachineState::Running,
            reason: None,
            ip: None,
        };
        Ok(Observation {
            tags,
            snapshot,
            nodes: vec![head],
            ..Observation::new(State::Ready, None)
        })
    }

    fn diff(cluster: &Cluster<Self>, size: &Value) -> Result<Vec<Change>> {
        Ok(match size {
            Value::Null => vec![Change::whole(Effect::Create, "it does not exist")],
            size => Change::between(Effect::Update, "size", size, &cluster.config["max_workers"]),
        })
    }

    fn render(cluster: &Cluster<Self>) -> Result<Vec<Value>> {
        Ok(vec![json!({"size": cluster.config["max_workers"]})])
    }

    fn apply(cluster: &Cluster<Self>, order: &Order<Value>) -> Result<Step<()>> {
        let note = json!([cluster.config["max_workers"], order.tags]).to_string();
        cluster
            .host
            .set_state("cluster", Some(&note))
            .map(Step::Done)
    }

    fn delete(cluster: &Cluster<Self>) -> Result<Step<()>> {
        cluster.host.set_state("cluster", None).map(Step::Done)
    }
}
