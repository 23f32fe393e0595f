//! `prepare`: a running bridge, and the sizes that follow from its executors.

use std::collections::BTreeMap;

use raylift_sdk::{Cluster, Error, ErrorKind, Level, Prepared, Result, Step};
use serde::{Deserialize, Serialize};
use serde_json::{Map, json};

use crate::share::share;
use crate::sizing::{Shape, Size, Sizer};
use crate::{Spark, bridge};

/// Spark does not say how many executors it has granted, and they register one by one.
const EXECUTORS_SETTLE_S: f64 = 3.0;

/// What the other calls get as the cluster's `data`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Data {
    /// The driver's, and so the head's.
    pub(crate) ip: String,
    pub(crate) python: String,
    /// Each task can ask for its own CPUs and GPUs.
    pub(crate) stages: bool,
    pub(crate) head: Size,
    pub(crate) workers: BTreeMap<String, Size>,
}

impl Data {
    pub(crate) fn of(cluster: &Cluster<Spark>) -> Result<Self> {
        Self::deserialize(&cluster.data).map_err(|_| bridge::gone())
    }
}

fn check_ray(shape: &Shape) -> Result<()> {
    let (driver, worker) = (&shape.driver, &shape.worker);
    let fail = |message: String, hint: &str| Err(Error::new(ErrorKind::Other, message).hint(hint));
    let on_executors =
        "install the driver's Ray there, or name a Python that has it in `spark.pyspark.python`";
    match (&driver.ray, &worker.ray) {
        (None, _) => fail(
            format!("the driver's Python `{}` has no Ray", driver.python),
            "install `ray[default]` there, or name another in PYSPARK_DRIVER_PYTHON",
        ),
        (_, None) => fail(
            format!(
                "the Python `{}` on `{}` has no Ray",
                worker.python, worker.host
            ),
            on_executors,
        ),
        (Some(ours), Some(theirs)) if ours != theirs => fail(
            format!(
                "the driver has Ray {ours}, and `{}` has Ray {theirs}",
                worker.host
            ),
            on_executors,
        ),
        _ => Ok(()),
    }
}

/// Also gives the warnings.
pub(crate) fn size(cluster: &Cluster<Spark>, shape: &Shape) -> Result<(Prepared, Vec<String>)> {
    let mut sizer = Sizer::new(&cluster.provider, shape)?;
    check_ray(shape)?;
    let (mut node_types, mut workers, mut head) = (Map::new(), BTreeMap::new(), None);
    for (name, node_type) in &cluster.node_types {
        let is_head = name == cluster.head_node_type();
        let size = if is_head {
            *head.insert(sizer.head(&node_type.resources))
        } else {
            sizer.worker(&node_type.resources)?
        };
        let mut patch = json!({"resources": size});
        // The controller must know of these before it can launch a node for them.
        let custom = node_type
            .node_config
            .options
            .get("resources")
            .cloned()
            .unwrap_or_default();
        let custom = custom
            .as_str()
            .and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or(custom);
        for (resource, amount) in custom.as_object().into_iter().flatten() {
            patch["resources"][resource] = amount.clone();
        }
        if node_type.node_config.every_slot {
            let slots = shape.slots(&size);
            if slots == 0 {
                let error = Error::new(
                    ErrorKind::NoCapacity,
                    "the application has no executor, so it has no slot to take",
                );
                return Err(error.hint("give a number of workers"));
            }
            (patch["min_workers"], patch["max_workers"]) = (slots.into(), slots.into());
        }
        workers.extend((!is_head).then(|| (name.clone(), size)));
        node_types.insert(name.clone(), patch);
    }
    let head = head.ok_or_else(|| {
        Error::new(
            ErrorKind::InvalidConfig,
            "the file has no type for the head",
        )
    })?;
    let (ip, python) = (shape.driver.ip.clone(), shape.driver.python.clone());
    let data = json!(Data {
        ip,
        python,
        stages: shape.lacks_stages().is_none(),
        head,
        workers
    });
    Ok((
        Prepared {
            node_types: node_types.into(),
            data,
            changes: sizer
                .notes
                .iter()
                .map(|note| format!("sizes where {note}"))
                .collect(),
            volatile: true,
            ..Prepared::default()
        },
        sizer.warnings,
    ))
}

fn would(change: &str) -> Result<Step<Prepared>> {
    Ok(Step::Done(Prepared {
        changes: vec![change.into()],
        volatile: true,
        ..Prepared::default()
    }))
}

fn wait(message: &str, wait_ms: u32) -> Result<Step<Prepared>> {
    Ok(Step::pending(message, wait_ms, json!("started")))
}

fn when_ready(cluster: &Cluster<Spark>, read_only: bool) -> Result<Step<Prepared>> {
    let (shape, limit) = (
        bridge::get::<Shape>(cluster, "shape")?,
        cluster.provider.slot_timeout(),
    );
    let is_own = cluster.provider.session.is_none();
    let shape = match shape {
        Some(shape) if !shape.master.is_empty() => shape,
        _ if read_only => return would("the sizes of the nodes, once Spark has an executor"),
        None => return wait("starting Spark's driver", if is_own { 100 } else { 10 }),
        Some(Shape {
            error: Some(error), ..
        }) => {
            return Err(Error::new(
                ErrorKind::Other,
                format!("cannot measure an executor\n{error}"),
            ));
        }
        Some(shape) if shape.age_s > limit => {
            return Err(Error::new(
                ErrorKind::NoCapacity,
                format!("Spark has had no slot for a task in {limit} s"),
            )
            .hint("other applications may hold all the cores, which `spark.cores.max` limits"));
        }
        Some(shape) => {
            return wait(
                "waiting for an executor",
                if shape.age_s < 1.0 { 20 } else { 100 },
            );
        }
    };
    let fills = cluster
        .node_types
        .values()
        .any(|node_type| node_type.node_config.every_slot);
    if fills
        && !read_only
        && shape
            .executors
            .iter()
            .any(|found| found.age_s < EXECUTORS_SETTLE_S)
        && shape.age_s < limit
    {
        return wait("waiting for more executors", 100);
    }
    let (mut prepared, warnings) = size(cluster, &shape)?;
    let has_head = cluster
        .host
        .trees()?
        .iter()
        .any(|tree| tree.name != bridge::TREE);
    // Only the call that has started the application says what it takes.
    if read_only || has_head || cluster.resume.is_none() {
        prepared.changes.clear();
    } else {
        prepared.changes.dedup();
        prepared.changes.push(share(cluster, &shape, &prepared));
    }
    let news = warnings
        .iter()
        .enumerate()
        .filter(|(at, warning)| !read_only && !warnings[..*at].contains(warning));
    news.for_each(|(_, warning)| cluster.host.log(Level::Warning, warning));
    Ok(Step::Done(prepared))
}

pub(crate) fn prepare(cluster: &Cluster<Spark>, read_only: bool) -> Result<Step<Prepared>> {
    let trees = cluster.host.trees()?;
    let tree = trees.iter().find(|tree| tree.name == bridge::TREE);
    let is_unused = trees.len() == usize::from(tree.is_some());
    let (runs, fits) = (
        tree.is_some_and(bridge::runs),
        tree.is_some_and(|tree| tree.note == bridge::settings(cluster)),
    );
    let outcome = match tree {
        _ if runs && fits => when_ready(cluster, read_only),
        _ if runs && !is_unused && read_only => {
            would("nothing until a `down`, since `master` or `conf` has changed")
        }
        _ if runs && !is_unused => {
            let message = "the cluster's Spark application runs with another `master` or `conf`, and cannot take new ones";
            Err(Error::new(ErrorKind::InvalidConfig, message)
                .hint("remove the cluster with `raylift down`, or undo the edit"))
        }
        _ if read_only => {
            would("a Spark application, whose executors settle the workers' size and number")
        }
        Some(tree) if cluster.resume.is_some() => Err(bridge::failure(tree)),
        _ => {
            cluster.host.kill(&[bridge::TREE.into()])?;
            bridge::start(cluster)?;
            wait("starting Spark's driver", 10)
        }
    };
    // An application that will get no node must not hold cores.
    if outcome
        .as_ref()
        .is_err_and(|error| error.kind != ErrorKind::Transient)
        && is_unused
        && !read_only
    {
        cluster.host.kill(&[bridge::TREE.into()])?;
    }
    outcome
}
