//! Checks of what the autoscaler and the queues need of a cluster file.

use raylift_sdk::Normalized;
use serde_json::Value;

use crate::config::WrapperVersion;
use crate::manifest::{self, ELASTIC};
use crate::{Cluster, pods};

/// The name that Ray's autoscaler gives the head's group.
const HEAD_GROUP: &str = "headgroup";

/// What would crash Ray's autoscaler, which then keeps the head from becoming ready.
fn for_autoscaler(cluster: &Cluster, has_workers: bool, found: &mut Normalized) {
    let needs_cpus = "give it `resources: {CPU: 4}`, or a `cpu` under `limits`";
    if cluster.node_types.is_empty() {
        let hint = "describe the nodes in `available_node_types`, each with `resources: {CPU: 4}` or the like";
        found.error(
            "/max_workers",
            "the autoscaler must know how many CPUs a node has",
            hint,
        );
    } else if !has_workers {
        found.error(
            "/provider/autoscaling",
            "the autoscaler needs a worker type",
            "",
        );
    }
    for (name, node_type) in &cluster.node_types {
        let (at, is_head) = (
            Normalized::node_type(name),
            name == cluster.head_node_type(),
        );
        let group = manifest::group(cluster, name, is_head);
        let resources = &pods::container(&group["template"])["resources"];
        let cpus = [
            &group["resources"]["CPU"],
            &group["rayStartParams"]["num-cpus"],
            &resources["limits"]["cpu"],
            &resources["requests"]["cpu"],
        ];
        if cpus.iter().all(|amount| amount.is_null()) {
            found.error(
                &at,
                format!("the autoscaler must know how many CPUs `{name}` has"),
                needs_cpus,
            );
        }
        if name == HEAD_GROUP && (!is_head || node_type.max_workers > 0) {
            found.error(
                &at,
                "the autoscaler would take this worker type for the head",
                "give it another name",
            );
        }
    }
}

pub(crate) fn check(cluster: &Cluster, found: &mut Normalized) {
    let (config, total) = (&cluster.provider, cluster.config["max_workers"].as_f64());
    // The host has not yet filled in the limits that the file leaves out.
    let range = |(name, typed): (&String, &Value)| {
        let min = typed["min_workers"].as_f64().unwrap_or(0.0);
        let default = total.map_or(min, |total| {
            if name == cluster.head_node_type() {
                0.0
            } else {
                total
            }
        });
        (min, typed["max_workers"].as_f64().unwrap_or(default))
    };
    let ranges: Vec<_> = match cluster.config["available_node_types"].as_object() {
        Some(types) => types.iter().map(range).collect(),
        None => vec![range((&"worker".into(), &cluster.config))],
    };
    let most: f64 = ranges.iter().map(|(_, max)| max).sum();
    if total.is_some_and(|total| total < most) {
        let message =
            format!("KubeRay has no limit on the total, and the types allow {most} workers");
        found.error(
            "/max_workers",
            message,
            "give each type its own `max_workers`",
        );
    }
    let scales = config
        .autoscaling
        .unwrap_or(ranges.iter().any(|(min, max)| min < max));
    let of_types = cluster
        .node_types
        .keys()
        .map(|name| format!("{}/idle_timeout_s", Normalized::node_type(name)));
    for at in of_types.chain(["/idle_timeout_minutes".into()]) {
        if !scales
            && cluster
                .config
                .pointer(&at)
                .is_some_and(|timeout| !timeout.is_null())
        {
            found.error(
                &at,
                "the cluster has no autoscaler to remove idle workers",
                "",
            );
        }
    }
    if scales {
        for_autoscaler(cluster, ranges.len() > 1 || most > 0.0, found);
    }
    let version = WrapperVersion::typed(cluster);
    match (&config.queue, &config.appwrapper) {
        (Some(_), _) if version == Some(WrapperVersion::V1beta1) => {
            found.error(
                "/provider/appwrapper",
                "Kueue does not admit MCAD's AppWrapper",
                "use `version: v1beta2`",
            );
        }
        (_, Some(wrapper))
            if version == Some(WrapperVersion::V1beta2)
                && (wrapper.priority.is_some() || !wrapper.machine_types.is_empty()) =>
        {
            found.error(
                "/provider/appwrapper",
                "`priority` and `machine_types` are only for MCAD",
                "",
            );
        }
        (Some(_), Some(_))
            if scales
                || cluster
                    .node_types
                    .values()
                    .any(|one| one.node_config.hosts > Some(1)) =>
        {
            found.error(
                "/provider/appwrapper",
                "Kueue would count too few pods for a wrapped cluster that scales, or has `hosts`",
                "use `queue` without `appwrapper`",
            )
        }
        (Some(_), None) if scales && !config.annotations.contains_key(ELASTIC) => {
            let hint = format!(
                "make `min_workers` and `max_workers` equal, or add the annotation `{ELASTIC}: \"true\"`"
            );
            found.error(
                "/provider/queue",
                "Kueue refuses a cluster that scales, unless it is elastic",
                &hint,
            );
        }
        (None, Some(_)) if scales => found.warning(
            "/provider/appwrapper",
            "an AppWrapper reserves room only for `min_workers`",
            "",
        ),
        _ => {}
    }
}
