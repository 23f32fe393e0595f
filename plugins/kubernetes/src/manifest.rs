//! The `RayCluster` of a file, and the objects that go with it.

use raylift_sdk::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use crate::api::{RAY_CLUSTER, items};
use crate::config::{Config, Texts};
use crate::expose::Exposure;
use crate::merge::overlay;
use crate::pods::{self, fill};
use crate::{Cluster, auth, autostop, secrets};

pub(crate) const QUEUE: &str = "kueue.x-k8s.io/queue-name";
pub(crate) const PRIORITY: &str = "kueue.x-k8s.io/priority-class";
pub(crate) const ELASTIC: &str = "kueue.x-k8s.io/elastic-job";

/// A file's objects.
pub(crate) struct Wanted {
    pub(crate) cluster: Value,
    /// What exposes it, and its `Secret`s. Those with generated keys have no data yet.
    pub(crate) extras: Vec<Value>,
    /// Its dashboard would be exposed with no token, and the file has not asked for that.
    pub(crate) is_unprotected: bool,
}

/// What a running cluster keeps, because the safer default would restart its pods.
#[derive(Default)]
pub(crate) struct Kept {
    pub(crate) no_token: bool,
    /// raylift has not chosen its pods' `RAY_AUTH_MODE`.
    pub(crate) no_auth_mode: bool,
    pub(crate) plain_secrets: secrets::Values,
}

pub(crate) fn group(cluster: &Cluster, node_type: &str, is_head: bool) -> Value {
    let of_type = &cluster.node_types[node_type];
    let (mut group, typed) = (
        json!({}),
        &cluster.config["available_node_types"][node_type],
    );
    if !is_head {
        let (min, max) = (
            of_type.min_workers.min(of_type.max_workers),
            of_type.max_workers,
        );
        group = json!({"groupName": node_type, "replicas": min, "minReplicas": min, "maxReplicas": max});
        fill(
            &mut group,
            [
                ("numOfHosts", json!(of_type.node_config.hosts)),
                (
                    "idleTimeoutSeconds",
                    json!(
                        typed["idle_timeout_s"]
                            .as_f64()
                            .map(|seconds| seconds as i32)
                    ),
                ),
            ],
        );
    }
    fill(&mut group, [("labels", typed["labels"].clone())]);
    overlay(&mut group, &of_type.node_config.group.clone().into());
    group["rayStartParams"] = json!(pods::start_params(cluster, node_type));
    group["template"] = pods::template(cluster, node_type, is_head);
    group
}

/// They go on the wrapper, where there is one.
pub(crate) fn queue_labels(config: &Config) -> Texts {
    let queue = config.queue.iter();
    let labels = queue.flat_map(|queue| {
        [
            (QUEUE, Some(&queue.name)),
            (PRIORITY, queue.priority_class.as_ref()),
        ]
    });
    labels
        .filter_map(|(key, value)| Some((key.to_owned(), value?.clone())))
        .collect()
}

fn fault_tolerance(config: &Config) -> Value {
    let mut options = json!({});
    if let Some(typed) = &config.gcs_fault_tolerance {
        let value = |text: &Option<String>| json!(text.as_ref().map(|text| json!({"value": text})));
        fill(
            &mut options,
            [
                ("redisAddress", json!(typed.redis_address)),
                ("redisUsername", value(&typed.redis_username)),
                ("redisPassword", value(&typed.redis_password)),
                ("externalStorageNamespace", json!(typed.storage_namespace)),
            ],
        );
    }
    options
}

/// KubeRay takes a group's own idle timeout only with that version, which a variable of the head's may also choose.
fn choose_autoscaler_v2(cluster: &Cluster, spec: &mut Value) {
    let mut types = cluster.config["available_node_types"]
        .as_object()
        .into_iter()
        .flatten();
    let variables = items(&pods::container(&spec["headGroupSpec"]["template"])["env"]);
    let is_chosen = variables
        .iter()
        .any(|variable| variable["name"] == "RAY_enable_autoscaler_v2");
    if types.any(|(_, typed)| typed["idle_timeout_s"].is_number())
        && !is_chosen
        && spec["autoscalerOptions"]["version"].is_null()
    {
        spec["autoscalerOptions"]["version"] = "v2".into();
    }
}

pub(crate) fn ray_cluster(cluster: &Cluster, namespace: Option<&str>) -> Value {
    let (config, head) = (&cluster.provider, cluster.head_node_type());
    let mut labels = config.labels.clone();
    if config.appwrapper.is_none() {
        labels.extend(queue_labels(config));
    }
    let mut object = RAY_CLUSTER.object(&cluster.name, namespace);
    fill(
        &mut object["metadata"],
        [
            ("labels", json!(labels)),
            ("annotations", json!(config.annotations)),
        ],
    );

    // In the file's order, since the autoscaler and InstaScale go by position.
    let names = cluster.config["available_node_types"]
        .as_object()
        .into_iter()
        .flat_map(|types| types.keys());
    let workers = names.filter(|name| *name != head || cluster.node_types[*name].max_workers > 0);
    let has_range = cluster
        .node_types
        .values()
        .any(|of_type| of_type.min_workers < of_type.max_workers);
    let idle = cluster.config["idle_timeout_minutes"]
        .as_f64()
        .map(|minutes| json!({"idleTimeoutSeconds": (minutes * 60.0) as u32}));
    let mut spec = json!({});
    fill(
        &mut spec,
        [
            ("rayVersion", json!(config.ray_version)),
            (
                "enableInTreeAutoscaling",
                json!(config.autoscaling.unwrap_or(has_range).then_some(true)),
            ),
            ("autoscalerOptions", json!(idle)),
            ("gcsFaultToleranceOptions", fault_tolerance(config)),
            (
                "authOptions",
                json!((cluster.config["auth_mode"] == "token").then(|| json!({"mode": "token"}))),
            ),
        ],
    );
    overlay(&mut spec, &config.spec.clone().into());
    spec["headGroupSpec"] = group(cluster, head, true);
    fill(
        &mut spec,
        [(
            "workerGroupSpecs",
            workers.map(|name| group(cluster, name, false)).collect(),
        )],
    );
    choose_autoscaler_v2(cluster, &mut spec);
    object["spec"] = spec;
    object
}

/// Fails with `not-found` where it needs the namespace, and only the login says which that is.
pub(crate) fn wanted(cluster: &Cluster) -> Result<Wanted> {
    wanted_keeping(cluster, &Kept::default())
}

pub(crate) fn wanted_keeping(cluster: &Cluster, kept: &Kept) -> Result<Wanted> {
    let namespace = cluster
        .provider
        .namespace
        .as_deref()
        .or(cluster.data["namespace"].as_str());
    let (mut object, exposure) = (
        ray_cluster(cluster, namespace),
        Exposure::of(&cluster.provider),
    );
    let is_unprotected = auth::must_have_token(cluster, &object)
        && !auth::has_token(&object)
        && !kept.no_token
        && !auth::add_default(&mut object);
    if !kept.no_auth_mode {
        auth::choose_mode(cluster, &mut object);
    }
    let variables = secrets::extract(cluster, &mut object, &kept.plain_secrets);
    if exposure.is_none() && variables.is_empty() && !autostop::is_wanted(cluster) {
        return Ok(Wanted {
            cluster: object,
            extras: Vec::new(),
            is_unprotected,
        });
    }
    let namespace =
        namespace.ok_or_else(|| Error::new(ErrorKind::NotFound, "the namespace is not known"))?;
    exposure.equip(&mut object, namespace);
    let secret =
        (!variables.is_empty()).then(|| secrets::secret(&cluster.name, namespace, &variables));
    let mut extras: Vec<_> = secret
        .into_iter()
        .chain(exposure.objects(&object, namespace))
        .collect();
    if autostop::is_wanted(cluster) {
        autostop::equip(&mut object);
        extras.extend(autostop::objects(cluster, namespace));
    }
    Ok(Wanted {
        extras,
        cluster: object,
        is_unprotected,
    })
}

/// The pods that KubeRay keeps for a worker group, or with `least` the fewest that it may.
pub(crate) fn pods_of(group: &Value, least: bool) -> u64 {
    let number = |key: &str, default| group[key].as_u64().unwrap_or(default);
    let replicas = if least { 0 } else { number("replicas", 0) };
    let workers = replicas
        .max(number("minReplicas", 0))
        .min(number("maxReplicas", u64::MAX));
    if group["suspend"] == true {
        0
    } else {
        workers * number("numOfHosts", 1)
    }
}
