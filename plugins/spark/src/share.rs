//! How much of the Spark application Ray takes, in words.

use raylift_sdk::{Cluster, Prepared};

use crate::Spark;
use crate::sizing::Shape;

fn range(least: u64, most: u64) -> String {
    if least == most {
        least.to_string()
    } else {
        format!("{least} to {most}")
    }
}

/// `least` and `most` are the cores that the workers take.
fn describe(least: u64, most: u64, cores: u64, is_own_application: bool) -> String {
    let (least, most) = (least.min(cores), most.min(cores));
    if is_own_application {
        return format!(
            "a Spark application that holds {cores} cores until `down`, which other applications must do without; \
             Ray's workers use {} of them, and `spark.cores.max` sets the limit",
            range(least, most)
        );
    }
    let left = match (cores - most, cores - least) {
        (0, 0) => "none, so they wait until Ray is shut down".to_owned(),
        (0, idle) => format!("up to {idle}, and wait while Ray is at its largest"),
        (busy, idle) => range(busy, idle),
    };
    format!(
        "{} of the session's {cores} cores for Ray's workers; Spark's own jobs have {left}",
        range(least, most)
    )
}

pub(crate) fn share(cluster: &Cluster<Spark>, shape: &Shape, prepared: &Prepared) -> String {
    let (mut least, mut most) = (0, 0);
    for (name, node_type) in cluster
        .node_types
        .iter()
        .filter(|(name, _)| *name != cluster.head_node_type())
    {
        let sized = &prepared.node_types[name];
        let cpus = sized["resources"]["CPU"].as_u64().unwrap_or(0);
        least += cpus
            * sized["min_workers"]
                .as_u64()
                .unwrap_or(node_type.min_workers.into());
        most += cpus
            * sized["max_workers"]
                .as_u64()
                .unwrap_or(node_type.max_workers.into());
    }
    let cores = shape.executors.iter().map(|executor| executor.cpus).sum();
    describe(least, most, cores, cluster.provider.session.is_none())
}

#[test]
fn it_says_when_spark_has_no_core_left() {
    assert!(describe(2, 4, 8, false).ends_with(
        "2 to 4 of the session's 8 cores for Ray's workers; Spark's own jobs have 4 to 6"
    ));
    assert!(
        describe(4, 16, 8, false).ends_with("have up to 4, and wait while Ray is at its largest")
    );
    assert!(describe(8, 8, 8, false).ends_with("have none, so they wait until Ray is shut down"));
    assert!(describe(1, 2, 8, true).contains("holds 8 cores until `down`"));
}
