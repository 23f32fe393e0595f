//! From a node type to its pod template and the flags of its `ray start`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::Cluster;
use crate::api::{items, name, text};
use crate::config::{Scalar, Texts};
use crate::merge::overlay;

pub(crate) const DASHBOARD_PORT: u16 = 8265;
pub(crate) const CLIENT_PORT: u16 = 10001;

/// KubeRay takes a pod's first container for Ray's.
pub(crate) fn container(template: &Value) -> &Value {
    &template["spec"]["containers"][0]
}

/// The head's spec, and then each worker group of a `RayCluster`.
pub(crate) fn groups(object: &Value) -> impl Iterator<Item = &Value> {
    [&object["spec"]["headGroupSpec"]]
        .into_iter()
        .chain(items(&object["spec"]["workerGroupSpecs"]))
}

fn declared_ports(object: &Value) -> &[Value] {
    items(&container(&object["spec"]["headGroupSpec"]["template"])["ports"])
}

/// Where the head listens: by the flag of `ray start`, or else by the container's port of this name.
fn head_port(object: &Value, flag: &str, name: &str) -> Option<u16> {
    let declared = || {
        declared_ports(object)
            .iter()
            .find(|port| port["name"] == name)?["containerPort"]
            .as_u64()?
            .try_into()
            .ok()
    };
    text(&object["spec"]["headGroupSpec"]["rayStartParams"][flag])
        .parse()
        .ok()
        .or_else(declared)
}

pub(crate) fn dashboard_port(object: &Value) -> u16 {
    head_port(object, "dashboard-port", "dashboard").unwrap_or(DASHBOARD_PORT)
}

pub(crate) fn client_port(object: &Value) -> u16 {
    head_port(object, "ray-client-server-port", "client").unwrap_or(CLIENT_PORT)
}

/// KubeRay's Service has Ray's default ports only while the head declares none.
pub(crate) fn is_on_head_service(object: &Value, port: u16) -> bool {
    match declared_ports(object) {
        [] => [DASHBOARD_PORT, CLIENT_PORT].contains(&port),
        declared => declared.iter().any(|one| one["containerPort"] == port),
    }
}

pub(crate) fn container_name(is_head: bool) -> &'static str {
    if is_head { "ray-head" } else { "ray-worker" }
}

/// Sets the keys whose values are not empty.
pub(crate) fn fill(object: &mut Value, fields: impl IntoIterator<Item = (&'static str, Value)>) {
    for (key, value) in fields
        .into_iter()
        .filter(|(_, value)| ![Value::Null, json!({}), json!([])].contains(value))
    {
        object[key] = value;
    }
}

pub(crate) fn variables(
    env: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
) -> Vec<Value> {
    env.into_iter()
        .map(|(name, value)| json!({"name": name.into(), "value": value.into()}))
        .collect()
}

fn texts(values: &BTreeMap<String, Scalar>) -> Texts {
    values
        .iter()
        .map(|(key, value)| (key.clone(), value.text()))
        .collect()
}

/// What the node offers to Ray is also asked of Kubernetes, unless the file says otherwise.
fn resources(cluster: &Cluster, node_type: &str) -> Value {
    let of_type = &cluster.node_types[node_type];
    let (mut requests, mut limits) = (
        texts(&of_type.node_config.requests),
        texts(&of_type.node_config.limits),
    );
    for (resource, word, name) in [
        ("CPU", "cpu", "cpu"),
        ("GPU", "gpu", "nvidia.com/gpu"),
        ("TPU", "tpu", "google.com/tpu"),
    ] {
        let is_named = requests
            .keys()
            .chain(limits.keys())
            .any(|key| key.contains(word) || (word == "gpu" && key.contains("/mig-")));
        if let Some(amount) = of_type
            .resources
            .get(resource)
            .filter(|amount| **amount > 0.0 && !is_named)
        {
            requests.insert(name.into(), amount.to_string());
            limits.insert(name.into(), amount.to_string());
        }
    }
    let mut resources = json!({});
    fill(
        &mut resources,
        [("requests", json!(requests)), ("limits", json!(limits))],
    );
    resources
}

pub(crate) fn start_params(cluster: &Cluster, node_type: &str) -> Texts {
    let of_type = &cluster.node_types[node_type];
    let (mut params, mut custom) = (Texts::new(), serde_json::Map::new());
    for (resource, amount) in &of_type.resources {
        let flag = match resource.as_str() {
            "CPU" => "num-cpus",
            "GPU" => "num-gpus",
            "memory" => "memory",
            "object_store_memory" => "object-store-memory",
            _ => {
                custom.insert(resource.clone(), (*amount as u64).into());
                continue;
            }
        };
        params.insert(flag.into(), amount.to_string());
    }
    if !custom.is_empty() {
        // In quotes, for the shell into which KubeRay pastes it.
        params.insert(
            "resources".into(),
            json!(Value::from(custom).to_string()).to_string(),
        );
    }
    params.extend(texts(&of_type.node_config.ray_start_params));
    params
}

/// What MCAD and InstaScale need of each pod.
fn dispatch(cluster: &Cluster, spec: &mut Value) {
    let Some(wrapper) = &cluster.provider.appwrapper else {
        return;
    };
    fill(spec, [("priorityClassName", json!(wrapper.priority_class))]);
    if !wrapper.machine_types.is_empty() {
        // InstaScale labels the machines that it gets with the wrapper's name.
        let terms = json!([{"matchExpressions": [{"key": cluster.name, "operator": "In", "values": [cluster.name]}]}]);
        spec["affinity"] = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
    }
}

/// `addition` is a part of a template, whose first container is Ray's whatever it is called there.
pub(crate) fn add(template: &mut Value, addition: &Value) {
    if let Some(name) = container(addition)["name"].as_str() {
        template["spec"]["containers"][0]["name"] = name.into();
    }
    let mut addition = addition.clone();
    if let Some(first) = addition
        .pointer_mut("/spec/containers/0")
        .and_then(Value::as_object_mut)
    {
        first.insert("name".into(), container(template)["name"].clone());
    }
    overlay(template, &addition);
}

pub(crate) fn template(cluster: &Cluster, node_type: &str, is_head: bool) -> Value {
    let (all, own) = (
        &cluster.provider,
        &cluster.node_types[node_type].node_config,
    );
    let both = |common: &[_], own: &[_]| json!(common.iter().chain(own).collect::<Vec<_>>());
    let image = own.image.as_ref().or(all.image.as_ref());
    let mut ray = json!({"name": container_name(is_head), "image": image});
    let env: Texts = all
        .env
        .iter()
        .chain(&own.env)
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect();
    let mounts = both(&all.volume_mounts, &own.volume_mounts);
    fill(
        &mut ray,
        [
            ("resources", resources(cluster, node_type)),
            ("env", variables(env).into()),
            ("volumeMounts", mounts),
        ],
    );

    let mut spec = json!({"containers": [ray]});
    fill(
        &mut spec,
        [
            (
                "imagePullSecrets",
                all.image_pull_secrets
                    .iter()
                    .map(|name| json!({"name": name}))
                    .collect(),
            ),
            ("volumes", both(&all.volumes, &own.volumes)),
            ("tolerations", both(&all.tolerations, &own.tolerations)),
            ("nodeSelector", json!(own.node_selector)),
        ],
    );
    dispatch(cluster, &mut spec);
    let mut template = if own.labels.is_empty() {
        json!({"spec": spec})
    } else {
        json!({"metadata": {"labels": own.labels}, "spec": spec})
    };
    let typed = Value::from(own.template.clone());
    // What is no pod template is left for the API server to refuse, in its own words.
    let is_mergeable = ["", "/spec", "/spec/containers/0", "/metadata"]
        .iter()
        .all(|at| typed.pointer(at).is_none_or(Value::is_object))
        && typed.pointer("/spec/containers").is_none_or(|list| {
            items(list)
                .iter()
                .skip(1)
                .all(|one| !text(&one["name"]).is_empty())
                && list.is_array()
        });
    if is_mergeable {
        add(&mut template, &typed)
    } else {
        return typed;
    }
    template
}

/// Of a `RayCluster`. KubeRay 1.1 cuts the name, and does not report it.
pub(crate) fn head_service(object: &Value) -> String {
    let typed = object["spec"]["headGroupSpec"]["headService"]["metadata"]["name"].as_str();
    let service = typed.map_or(format!("{}-head-svc", name(object)), str::to_owned);
    match object["status"]["head"]["serviceName"].as_str() {
        Some(reported) => reported.to_owned(),
        None if object["status"]["head"].is_object() => short(&service),
        None => service,
    }
}

/// As KubeRay shortens the names that it derives.
pub(crate) fn short(name: &str) -> String {
    let kept = name.get(name.len().saturating_sub(50)..).unwrap_or(name);
    kept.strip_prefix(|c: char| c.is_ascii_digit() || c.is_ascii_punctuation())
        .map_or(kept.to_owned(), |rest| format!("r{rest}"))
}
