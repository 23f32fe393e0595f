//! The `spark` provider: Ray's head runs beside a Spark driver, and each worker is a Spark task.

mod bridge;
mod config;
mod head;
mod node;
mod prepare;
mod share;
mod sizing;
#[cfg(test)]
mod tests;
mod workers;

use raylift_sdk::{
    Cluster, Created, Error, ErrorKind, Level, Machine, Machines, Normalized, Prepared, Provider,
    Result, Step, Tags, Unit,
};
use serde_json::{Value, json};

use crate::config::{Config, NodeConfig};

pub struct Spark;

raylift_sdk::export!(Spark: Machines);

impl Provider for Spark {
    type Config = Config;
    type NodeConfig = NodeConfig;

    /// Not the master: the driver here lists its tasks, whatever the file says by now.
    fn location(_: &Cluster<Self>) -> String {
        "a Spark driver on this computer".into()
    }

    fn normalize(cluster: &Cluster<Self>) -> Normalized {
        config::normalize(cluster)
    }

    fn prepare(cluster: &Cluster<Self>, read_only: bool) -> Result<Step<Prepared>> {
        prepare::prepare(cluster, read_only)
    }
}

impl Machines for Spark {
    fn list(cluster: &Cluster<Self>, head_only: bool) -> Result<Vec<Machine>> {
        let workers = if head_only {
            Vec::new()
        } else {
            workers::list(cluster)?
        };
        Ok(head::all(cluster)?
            .iter()
            .map(|head| head.machine(cluster))
            .chain(workers)
            .collect())
    }

    fn create(cluster: &Cluster<Self>, units: &[Unit<NodeConfig>]) -> Result<Step<Created>> {
        let (heads, workers): (Vec<_>, Vec<_>) = units.iter().partition(|unit| unit.head);
        let Some(heads) = heads
            .iter()
            .map(|unit| head::create(cluster, unit))
            .collect::<Result<Option<Vec<_>>>>()?
        else {
            return Ok(Step::pending("starting the head", 10, Value::Null));
        };
        let prefix = head::all(cluster)?
            .pop()
            .map_or("ray".into(), |head| head.note.prefix);
        let workers = if workers.is_empty() {
            Vec::new()
        } else {
            workers::create(cluster, &prefix, &workers)?
        };
        let mut ids = [workers.into_iter(), heads.into_iter()];
        Ok(Step::Done(
            units
                .iter()
                .filter_map(|unit| ids[usize::from(unit.head)].next().map(Ok))
                .collect(),
        ))
    }

    fn set_tags(cluster: &Cluster<Self>, id: &str, tags: &Tags) -> Result<Step<()>> {
        if let Some(mut head) = head::all(cluster)?
            .into_iter()
            .find(|head| head.note.id == id)
        {
            head.note.tags.extend(tags.clone());
            return head.save(cluster).map(Step::Done);
        }
        match bridge::post(cluster, "tags", &json!({"id": id, "tags": tags}))? {
            Some(true) => Ok(Step::Done(())),
            _ => Err(Error::new(
                ErrorKind::NotFound,
                format!("node `{id}` is gone"),
            )),
        }
    }

    fn terminate(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>> {
        let heads = head::all(cluster)?
            .into_iter()
            .filter(|head| ids.contains(&head.note.id));
        let gone = heads
            .map(|head| head.remove(cluster))
            .collect::<Result<Vec<_>>>()?;
        let ending =
            bridge::post::<Option<bridge::Ending>>(cluster, "cancel", &json!({"ids": ids}))?;
        let ending = ending.flatten().unwrap_or_default();
        let ends_head = !gone.is_empty() || cluster.resume == Some(json!(true));
        if gone.contains(&false) {
            return Ok(Step::pending("ending Ray on the head", 50, json!(true)));
        } else if ending.collecting {
            return Ok(Step::pending(
                "collecting the workers' logs",
                100,
                json!(ends_head),
            ));
        }
        // At the end of the cluster, also for the workers that the autoscaler removed.
        for (id, message) in ending
            .uncollected
            .iter()
            .filter(|(id, _)| ends_head || ids.contains(id))
        {
            cluster
                .host
                .log(Level::Warning, &format!("worker `{id}` {message}"));
        }
        Ok(Step::Done(()))
    }
}
