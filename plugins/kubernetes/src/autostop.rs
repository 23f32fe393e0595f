//! Ending a whole cluster with no client: a container beside the head runs `autostop.py`.
//!
//! The container has a service account of its own, which may only end this one cluster. Its script and its limits are
//! in a `ConfigMap`, so neither a new limit nor a newer raylift restarts a pod.

use raylift_sdk::{Normalized, Result, Stored, StoredJob};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::{
    ACCOUNT, Api, CONFIG_MAP, Kind, RAY_CLUSTER, ROLE, ROLE_BINDING, SECRET, items, name, text,
};
use crate::config::WrapperVersion;
use crate::expose::{OWNER, owner};
use crate::pods::{self, fill};
use crate::{Cluster, auth, tls};

pub(crate) const KINDS: [Kind; 5] = [ACCOUNT, ROLE, ROLE_BINDING, CONFIG_MAP, SECRET];
const CONTAINER: &str = "raylift-autostop";
const VOLUMES: [&str; 2] = ["raylift-autostop", "raylift-autostop-token"];

fn object_name(cluster: &str) -> String {
    format!("{cluster}-raylift-autostop")
}

pub(crate) fn jobs_name(cluster: &str) -> String {
    format!("{cluster}-raylift-jobs")
}

pub(crate) fn typed<'a>(cluster: &'a Cluster) -> &'a Value {
    &cluster.config["raylift"]["autostop"]
}

pub(crate) fn is_for_run(cluster: &Cluster) -> bool {
    cluster.config["raylift"]["for_run"].is_object()
}

pub(crate) fn is_wanted(cluster: &Cluster) -> bool {
    typed(cluster).is_object() || cluster.data["stores_jobs"] == true
}

pub(crate) fn can_ask_ray(cluster: &Cluster) -> bool {
    cluster
        .provider
        .spec
        .get("authOptions")
        .is_none_or(|options| options["enableK8sTokenAuth"] != true)
}

pub(crate) fn is_in(object: &Value) -> bool {
    let containers = &object["spec"]["headGroupSpec"]["template"]["spec"]["containers"];
    items(containers)
        .iter()
        .any(|container| container["name"] == CONTAINER)
}

pub(crate) fn check(cluster: &Cluster, found: &mut Normalized) {
    let (rule, config) = (typed(cluster), &cluster.provider);
    if rule["action"] == "stop" && (config.queue.is_some() || config.appwrapper.is_some()) {
        let message =
            "a cluster that suspended itself would keep its quota, or be resumed by its queue";
        found.error("/raylift/autostop/action", message, "use `action: delete`");
    }
    if !rule["max_cost"].is_null() {
        found.error(
            "/raylift/autostop/max_cost",
            "Kubernetes has no prices",
            "use `max_age_minutes`",
        );
    }
    if rule.is_object() && !can_ask_ray(cluster) {
        found.error(
            "/raylift/autostop",
            "autostop cannot log in to a Ray that has `enableK8sTokenAuth`",
            "",
        );
    }
}

/// A file's `autostop`, in words.
pub(crate) fn describe(rule: &Value) -> Option<String> {
    let idle = rule["idle_minutes"]
        .as_f64()
        .map(|minutes| format!("after {minutes} minutes without work"));
    let age = rule["max_age_minutes"]
        .as_f64()
        .map(|minutes| format!("at an age of {minutes} minutes"));
    let limits: Vec<_> = idle.into_iter().chain(age).collect();
    Some(format!(
        "{} {}",
        rule["action"].as_str()?,
        limits.join(", or ")
    ))
}

/// Adds the container to a `RayCluster`.
pub(crate) fn equip(object: &mut Value) {
    let (ray, own_name) = (
        pods::container(&object["spec"]["headGroupSpec"]["template"]),
        object_name(name(object)),
    );
    let dashboard = format!("http://localhost:{}", pods::dashboard_port(object));
    let env: Vec<_> = pods::variables([("RAYLIFT_DASHBOARD", dashboard)])
        .into_iter()
        .chain(auth::token_variable(object))
        .collect();
    let mut container = json!({
        "name": CONTAINER,
        "image": ray["image"],
        "command": ["python3", "-I", "-u", "/etc/raylift/autostop/autostop.py", "/etc/raylift/token"],
        "env": env,
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"cpu": "200m", "memory": "256Mi"}},
        "volumeMounts": [
            {"name": VOLUMES[0], "mountPath": "/etc/raylift/autostop", "readOnly": true},
            {"name": VOLUMES[1], "mountPath": "/etc/raylift/token", "readOnly": true},
        ],
    });
    fill(
        &mut container,
        ["imagePullPolicy", "securityContext"].map(|key| (key, ray[key].clone())),
    );
    // It must see the commands and shells in Ray's container.
    let addition = json!({"spec": {"shareProcessNamespace": true, "containers": [{}, container], "volumes": [
        {"name": VOLUMES[0], "configMap": {"name": own_name}},
        {"name": VOLUMES[1], "secret": {"secretName": own_name}},
    ]}});
    pods::add(&mut object["spec"]["headGroupSpec"]["template"], &addition);
}

/// Undoes [`equip`].
pub(crate) fn remove_from(object: &mut Value) {
    let Some(pod) = object
        .pointer_mut("/spec/headGroupSpec/template/spec")
        .and_then(Value::as_object_mut)
    else {
        return;
    };
    for list in pod.values_mut().filter_map(Value::as_array_mut) {
        list.retain(|item| !VOLUMES.contains(&text(&item["name"])));
    }
    pod.retain(|key, value| key != "shareProcessNamespace" && *value != json!([]));
}

/// The objects that a cluster with the container may have, by name alone.
pub(crate) fn names(cluster: &str) -> Vec<Value> {
    let own = KINDS
        .into_iter()
        .map(|kind| kind.object(&object_name(cluster), None));
    own.chain([SECRET.object(&jobs_name(cluster), None)])
        .collect()
}

pub(crate) fn objects(cluster: &Cluster, namespace: &str) -> Vec<Value> {
    let (own_name, jobs_name, typed) = (
        object_name(&cluster.name),
        jobs_name(&cluster.name),
        typed(cluster),
    );
    let object = |kind: Kind, name: &str| {
        let mut object = kind.object(name, Some(namespace));
        object["metadata"]["labels"] = json!({OWNER: owner(&cluster.name, namespace)});
        object
    };
    let [account, mut role, mut binding, mut config, mut token] =
        KINDS.map(|kind| object(kind, &own_name));
    let (top, stops) = (
        WrapperVersion::wanted(cluster).map_or(RAY_CLUSTER, WrapperVersion::kind),
        typed["action"] == "stop",
    );
    let may = |kind: Kind, name: &str, verb| json!({"apiGroups": [kind.group()], "resources": [kind.plural], "resourceNames": [name], "verbs": [verb]});
    let jobs = is_for_run(cluster).then(|| object(SECRET, &jobs_name));
    let may_end = may(top, &cluster.name, if stops { "patch" } else { "delete" });
    role["rules"] = [may_end]
        .into_iter()
        .chain(jobs.as_ref().map(|_| may(SECRET, &jobs_name, "patch")))
        .collect();
    binding["roleRef"] = json!({"apiGroup": ROLE.group(), "kind": ROLE.name, "name": own_name});
    binding["subjects"] = json!([{"kind": ACCOUNT.name, "name": own_name, "namespace": namespace}]);
    // A pod has one service account, and the head's own may be the user's or the autoscaler's.
    token["type"] = "kubernetes.io/service-account-token".into();
    token["metadata"]["annotations"] = json!({"kubernetes.io/service-account.name": own_name});
    let idle = typed["idle_minutes"]
        .as_f64()
        .or(cluster.config["raylift"]["for_run"]["idle_minutes"].as_f64());
    let settings = json!({
        "action": if stops { "stop" } else { "delete" },
        "idle_minutes": idle,
        "least_nodes": 1 + cluster.node_types.values().map(|node_type| node_type.min_workers).sum::<u32>(),
        "boot_timeout_s": cluster.config["raylift"]["boot_timeout_s"].as_f64().unwrap_or(900.0),
        "max_age_minutes": typed["max_age_minutes"],
        "cluster": format!("/apis/{}/namespaces/{namespace}/{}/{}", top.version, top.plural, cluster.name),
        "jobs": jobs.as_ref().map(|_| format!("/api/v1/namespaces/{namespace}/secrets/{jobs_name}")),
    });
    config["data"] =
        json!({"settings": settings.to_string(), "autostop.py": include_str!("autostop.py")});
    [account, role, binding, config, token]
        .into_iter()
        .chain(jobs)
        .collect()
}

/// What `autostop.py` has written.
#[derive(Deserialize)]
struct Index {
    reason: String,
    at_limit: bool,
    jobs: Vec<Value>,
}

pub(crate) fn stored_jobs(cluster: &Cluster) -> Result<Option<Stored>> {
    if !is_wanted(cluster) {
        return Ok(None);
    }
    let secret = Api::of(cluster)?
        .get(SECRET, &jobs_name(&cluster.name))?
        .known()?
        .unwrap_or_default();
    let Some(index) = tls::read(&secret, "index") else {
        return Ok(None);
    };
    let Index {
        reason,
        at_limit,
        jobs,
    } = serde_json::from_str(&index)?;
    let job = |(at, details): (usize, &Value)| StoredJob {
        details: details.to_string(),
        log: tls::read(&secret, &format!("log-{at}")).unwrap_or_default(),
        log_offset: details["log_offset"].as_u64().unwrap_or(0),
    };
    Ok(Some(Stored {
        jobs: jobs.iter().enumerate().map(job).collect(),
        reason,
        at_limit,
    }))
}
