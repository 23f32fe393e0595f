//! From a `RayCluster` to a cluster file. What has no key of its own stays in Kubernetes' keys.

use raylift_sdk::{Error, ErrorKind, Host, Imported, Result};
use serde_json::{Map, Value, json};

use crate::api::{RAY_CLUSTER, items, name, text};
use crate::config::Wrapper;
use crate::live::{AUTOSTOP, EXPOSURE, Live, RESTART, note};
use crate::manifest::{PRIORITY, QUEUE};
use crate::pods::{container, container_name, fill};
use crate::wrapper::{self, MACHINE_TYPES};

/// Takes a value out, and with it each mapping around it that it leaves empty.
fn take(object: &mut Value, path: &[&str]) -> Value {
    let Some((key, rest)) = path.split_first() else {
        return object.take();
    };
    let Some(inner) = (if object.is_array() {
        object.get_mut(0)
    } else {
        object.get_mut(key)
    }) else {
        return Value::Null;
    };
    let taken = take(inner, rest);
    if inner.is_null() || (!taken.is_null() && *inner == json!({})) {
        object
            .as_object_mut()
            .map(|entries| entries.shift_remove(*key));
    }
    taken
}

fn title(object: &Value) -> String {
    format!(
        "{} `{}`",
        object["kind"].as_str().unwrap_or("an object of no kind"),
        name(object)
    )
}

fn node_type(mut group: Value, is_head: bool, shared_image: &Value) -> Value {
    let mut template = take(&mut group, &["template"]);
    take(&mut template, &["metadata", "annotations", RESTART]);
    take(&mut template, &["metadata", "creationTimestamp"]);
    let mut of_ray = |path: &[&str]| {
        take(
            &mut template,
            &[&["spec", "containers", "0"], path].concat(),
        )
    };
    let (image, requests, limits) = (
        of_ray(&["image"]),
        of_ray(&["resources", "requests"]),
        of_ray(&["resources", "limits"]),
    );
    if container(&template)["name"] == container_name(is_head) {
        take(&mut template, &["spec", "containers", "0", "name"]);
    }
    if template["spec"]["containers"] == json!([{}]) {
        take(&mut template, &["spec", "containers"]);
    }
    let (mut of_type, mut config) = (json!({}), json!({}));
    fill(
        &mut config,
        [
            (
                "image",
                if image == *shared_image {
                    Value::Null
                } else {
                    image
                },
            ),
            ("requests", requests),
            ("limits", limits),
            ("hosts", take(&mut group, &["numOfHosts"])),
            (
                "node_selector",
                take(&mut template, &["spec", "nodeSelector"]),
            ),
            ("ray_start_params", take(&mut group, &["rayStartParams"])),
        ],
    );
    if !is_head {
        let min = take(&mut group, &["minReplicas"]).as_u64().unwrap_or(0);
        let max = take(&mut group, &["maxReplicas"])
            .as_u64()
            .unwrap_or(i32::MAX as u64);
        of_type = json!({"min_workers": min, "max_workers": max});
        for key in ["groupName", "scaleStrategy"]
            .into_iter()
            .chain((group["replicas"] == min).then_some("replicas"))
        {
            take(&mut group, &[key]);
        }
    }
    fill(&mut config, [("group", group), ("template", template)]);
    fill(&mut of_type, [("node_config", config)]);
    of_type
}

fn wrapper_section(wrapper: &Value, object: &Value, skipped: &mut Vec<String>) -> Value {
    if name(wrapper) != name(object) {
        skipped.push(format!(
            "the name of {}: raylift gives a new wrapper its cluster's",
            title(wrapper)
        ));
    }
    let others = wrapper::contents(wrapper);
    skipped.extend(
        others
            .filter(|other| *other != object)
            .map(|other| format!("{}, in the wrapper", title(other))),
    );
    let is_other = |key: &&String| !Wrapper::OWNED.contains(&key.as_str());
    let keys = wrapper["spec"].as_object().into_iter().flat_map(Map::keys);
    skipped.extend(
        keys.filter(is_other)
            .map(|key| format!("the wrapper's `spec.{key}`, which can go in `appwrapper.spec`")),
    );
    let (mut section, types) = (
        json!({}),
        wrapper["metadata"]["labels"][MACHINE_TYPES].as_str(),
    );
    let types = types.map(|types| types.split('_').collect::<Vec<_>>());
    fill(
        &mut section,
        [
            (
                "version",
                json!(wrapper::is_current(wrapper).then_some("v1beta2")),
            ),
            ("priority", wrapper["spec"]["priority"].clone()),
            ("machine_types", json!(types)),
        ],
    );
    section
}

/// `top` is a `RayCluster`, or a wrapper that holds one.
fn convert(top: &Value, mut skipped: Vec<String>) -> Result<Imported> {
    let held = wrapper::held(top, None);
    let mut object = held.unwrap_or(top).clone();
    let mut provider = json!({"type": "kubernetes"});
    let namespace = [&object, top]
        .map(|one| one["metadata"]["namespace"].as_str())
        .into_iter()
        .flatten()
        .next();
    fill(&mut provider, [("namespace", json!(namespace))]);
    if held.is_some() {
        provider["appwrapper"] = wrapper_section(top, &object, &mut skipped);
    }
    let autostop: Value = note(top, AUTOSTOP);
    if autostop.is_object() {
        crate::autostop::remove_from(&mut object);
    }
    let (head, groups) = (
        take(&mut object, &["spec", "headGroupSpec"]),
        take(&mut object, &["spec", "workerGroupSpecs"]),
    );
    let is_sound = |group: &Value| container(&group["template"]).is_object();
    if name(&object).is_empty()
        || !is_sound(&head)
        || !items(&groups)
            .iter()
            .all(|group| is_sound(group) && group["groupName"].is_string())
    {
        let message = format!(
            "{} lacks a name, or a group of it lacks a name or a container",
            title(&object)
        );
        return Err(Error::new(ErrorKind::InvalidConfig, message));
    }
    if take(&mut object, &["spec", "suspend"]) == true
        && !object["metadata"]["labels"][QUEUE].is_string()
    {
        skipped.push("`spec.suspend`: `up` starts the cluster, and `stop` suspends it".into());
    }
    let image = container(&head["template"])["image"].clone();
    let has_range = items(&groups).iter().any(|group| {
        group["minReplicas"].as_u64().unwrap_or(0)
            < group["maxReplicas"].as_u64().unwrap_or(u64::MAX)
    });
    let scales = object["spec"]["enableInTreeAutoscaling"] == true;
    if scales {
        take(&mut object, &["spec", "enableInTreeAutoscaling"]);
    }
    let mut queue = json!({});
    if wrapper::is_current(top) && top["metadata"]["labels"][QUEUE].is_string() {
        fill(
            &mut queue,
            [("name", QUEUE), ("priority_class", PRIORITY)]
                .map(|(key, label)| (key, top["metadata"]["labels"][label].clone())),
        );
    } else if object["metadata"]["labels"][QUEUE].is_string() {
        fill(
            &mut queue,
            [("name", QUEUE), ("priority_class", PRIORITY)]
                .map(|(key, label)| (key, take(&mut object, &["metadata", "labels", label]))),
        );
    }
    let mut annotations = take(&mut object, &["metadata", "annotations"]);
    let is_bookkeeping = |key: &str| {
        key.starts_with("raylift.dev/") || key == "kubectl.kubernetes.io/last-applied-configuration"
    };
    annotations
        .as_object_mut()
        .into_iter()
        .for_each(|all| all.retain(|key, _| !is_bookkeeping(key)));
    let kept = ["finalizers", "ownerReferences"]
        .into_iter()
        .filter(|key| !top["metadata"][key].is_null());
    skipped.extend(kept.map(|key| format!("`metadata.{key}`")));
    fill(
        &mut provider,
        [
            ("image", image.clone()),
            ("ray_version", take(&mut object, &["spec", "rayVersion"])),
            (
                "autoscaling",
                (scales != has_range).then_some(scales).into(),
            ),
            ("queue", queue),
            ("labels", take(&mut object, &["metadata", "labels"])),
            ("annotations", annotations),
            ("spec", take(&mut object, &["spec"])),
        ],
    );
    crate::merge::overlay(&mut provider, &note::<Map<_, _>>(top, EXPOSURE).into());

    let is_free = |name: &String| {
        items(&groups)
            .iter()
            .all(|group| group["groupName"] != **name)
    };
    let head_name = (0..)
        .map(|more| format!("head{}", "-node".repeat(more)))
        .find(is_free)
        .unwrap_or_default();
    let mut types = Map::from_iter([(head_name.clone(), node_type(head, true, &image))]);
    for group in items(&groups) {
        if types
            .insert(
                text(&group["groupName"]).to_owned(),
                node_type(group.clone(), false, &image),
            )
            .is_some()
        {
            skipped.push(format!(
                "an earlier group `{}`, since two have that name",
                text(&group["groupName"])
            ));
        }
    }
    let mut config = json!({"cluster_name": name(&object), "provider": provider, "available_node_types": types, "head_node_type": head_name});
    if autostop.is_object() {
        config["raylift"] = json!({"autostop": autostop});
    }
    Ok(Imported { config, skipped })
}

pub(crate) fn from_objects(objects: Vec<Value>) -> Result<Imported> {
    // `kubectl get -o yaml` gives a `List`.
    let objects: Vec<_> = objects
        .iter()
        .flat_map(|one| {
            one.get("items")
                .unwrap_or(one)
                .as_array()
                .map_or(std::slice::from_ref(one), Vec::as_slice)
        })
        .collect();
    let is_cluster =
        |one: &&Value| one["kind"] == RAY_CLUSTER.name || wrapper::held(one, None).is_some();
    let none = || {
        Error::new(
            ErrorKind::InvalidConfig,
            "the file has no `RayCluster`, and no `AppWrapper` with one",
        )
    };
    let at = objects.iter().position(is_cluster).ok_or_else(none)?;
    convert(
        objects[at],
        objects
            .iter()
            .enumerate()
            .filter(|(index, _)| *index != at)
            .map(|(_, other)| title(other))
            .collect(),
    )
}

pub(crate) fn from_cluster(host: &dyn Host, name: &str, section: &Value) -> Result<Imported> {
    let (api, config) = crate::discover::login(host, section)?;
    let live = if crate::check::is_label(name) && !api.namespace.is_empty() {
        // As a wrapped one, it is found even while it waits.
        Live::read(&api, name, true).or_else(|_| Live::read(&api, name, false))?
    } else {
        Live::default()
    };
    if live.top().is_null() {
        let error = Error::new(
            ErrorKind::NotFound,
            format!(
                "there is no cluster `{name}` in namespace {}",
                api.namespace
            ),
        );
        return Err(
            error.hint("`raylift list --provider kubernetes` shows them, and `--set namespace=NAME` looks elsewhere")
        );
    }
    let is_foreign = |door: &&Value| door["metadata"]["labels"][crate::expose::OWNER].is_null();
    let doors = live
        .doors
        .iter()
        .filter(is_foreign)
        .map(|door| format!("the Ingress or Route `{}`", crate::api::name(door)));
    let mut imported = convert(live.top(), doors.collect())?;
    fill(
        &mut imported.config["provider"],
        [
            ("context", json!(config.context)),
            ("kubeconfig", json!(config.kubeconfig)),
        ],
    );
    Ok(imported)
}
