//! The workers: Spark tasks, each in a job group of its own.

use std::collections::BTreeMap;

use raylift_sdk::{Access, Cluster, Error, ErrorKind, Machine, MachineState, Result, Unit};
use serde_json::{Value, json};

use crate::Spark;
use crate::bridge::{self, Worker};
use crate::config::NodeConfig;
use crate::node::{self, Node};
use crate::prepare::Data;

fn request(
    cluster: &Cluster<Spark>,
    data: &Data,
    prefix: &str,
    unit: &Unit<NodeConfig>,
) -> Result<Value> {
    let no_size = || {
        Error::new(
            ErrorKind::InvalidConfig,
            format!(
                "`{}` is the head's type, which can have no workers",
                unit.node_type
            ),
        )
    };
    let (size, id) = (
        data.workers.get(&unit.node_type).ok_or_else(no_size)?,
        node::new_id(cluster, unit),
    );
    let directory = node::directory(cluster, &format!("{prefix}-{}", cluster.host.random_hex(3)));
    let mut files = BTreeMap::from(Node::new(cluster, unit, &id, prefix, &directory).files());
    files.insert("boot.sh".into(), unit.boot.clone().unwrap_or_default());
    Ok(json!({
        "id": id,
        "name": unit.name,
        "tags": unit.tags,
        "collects_logs": cluster.provider.collect_log_to_path.is_some(),
        "profile": data.stages.then_some([size.cpus, size.gpus]),
        "order": {"directory": directory, "gpus": size.gpus, "env": BTreeMap::from(node::variables(size)), "files": files},
    }))
}

/// Their ids, in the order of the units.
pub(crate) fn create(
    cluster: &Cluster<Spark>,
    prefix: &str,
    units: &[&Unit<NodeConfig>],
) -> Result<Vec<String>> {
    let data = Data::of(cluster)?;
    let requests = units
        .iter()
        .map(|unit| request(cluster, &data, prefix, unit))
        .collect::<Result<Vec<_>>>()?;
    bridge::post(cluster, "workers", &json!({"workers": requests}))?.ok_or_else(bridge::gone)
}

pub(crate) fn list(cluster: &Cluster<Spark>) -> Result<Vec<Machine>> {
    let workers: Vec<Worker> = bridge::get(cluster, "workers")?.unwrap_or_default();
    let wanted = || {
        workers
            .iter()
            .filter(|worker| !worker.leaving && worker.ended.is_none())
    };
    let placed = || wanted().filter(|worker| worker.host.is_some());
    let fit = format!("{} of {} workers fit", placed().count(), wanted().count());
    let since_progress = placed()
        .map(|worker| worker.age_s)
        .fold(f64::INFINITY, f64::min);
    let limit = cluster.provider.slot_timeout();
    let machine = |worker: &Worker| {
        let machine = Machine::new(&worker.id, worker.host.as_deref(), Access::None)
            .with_tags(worker.tags.clone());
        match (&worker.ended, &worker.host) {
            _ if worker.leaving => {
                machine.with_state(MachineState::Terminating, "Spark is ending its task")
            }
            (Some(why), _) => machine.with_state(MachineState::Failed, why),
            (None, Some(_)) => machine,
            (None, None) if worker.age_s.min(since_progress) > limit => machine.with_state(
                MachineState::Failed,
                format!("only {fit}: Spark has had no slot for more in {limit} s"),
            ),
            (None, None) => machine.with_state(
                MachineState::Queued,
                format!("waiting for a Spark slot; {fit} so far"),
            ),
        }
    };
    Ok(workers.iter().map(machine).collect())
}
