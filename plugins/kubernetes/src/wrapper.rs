//! The two kinds of `AppWrapper`, which share one name: MCAD's, and today's, which Kueue admits.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::Cluster;
use crate::api::{Kind, Place, RAY_CLUSTER, WRAPPER, WRAPPER_V2, items, name};
use crate::config::WrapperVersion as Version;
use crate::manifest::{QUEUE, pods_of, queue_labels};
use crate::merge::overlay;
use crate::pods::{self, fill};

pub(crate) const MACHINE_TYPES: &str = "orderedinstance";

impl Version {
    pub(crate) fn of(object: &Value) -> Option<Self> {
        [Self::V1beta1, Self::V1beta2].into_iter().find(|version| {
            object["kind"] == WRAPPER.name && object["apiVersion"] == version.kind().version
        })
    }

    /// The one that the file's cluster is to have.
    pub(crate) fn wanted(cluster: &Cluster) -> Option<Self> {
        let served = || Place::deserialize(&cluster.data).ok()?.wrapper_version;
        cluster.provider.appwrapper.as_ref()?;
        Some(
            Self::typed(cluster)
                .or_else(served)
                .unwrap_or(Self::V1beta1),
        )
    }

    /// The one that the file itself asks for.
    pub(crate) fn typed(cluster: &Cluster) -> Option<Self> {
        let config = cluster.provider.appwrapper.as_ref()?;
        let needs_mcad = config.priority.is_some() || !config.machine_types.is_empty();
        let implied = cluster.provider.queue.as_ref().map(|_| Self::V1beta2);
        config
            .version
            .or(implied)
            .or(needs_mcad.then_some(Self::V1beta1))
    }

    pub(crate) fn kind(self) -> Kind {
        match self {
            Self::V1beta1 => WRAPPER,
            Self::V1beta2 => WRAPPER_V2,
        }
    }
}

pub(crate) fn is_wrapper(object: &Value) -> bool {
    Version::of(object).is_some()
}

pub(crate) fn is_current(object: &Value) -> bool {
    Version::of(object) == Some(Version::V1beta2)
}

/// The objects that a wrapper holds.
pub(crate) fn contents(wrapper: &Value) -> impl Iterator<Item = &Value> {
    let (list, key) = match is_current(wrapper) {
        true => (&wrapper["spec"]["components"], "template"),
        false => (
            &wrapper["spec"]["resources"]["GenericItems"],
            "generictemplate",
        ),
    };
    items(list).iter().map(move |item| &item[key])
}

/// The `RayCluster` among them. With no name, any will do.
pub(crate) fn held<'a>(wrapper: &'a Value, cluster: Option<&str>) -> Option<&'a Value> {
    contents(wrapper)
        .find(|one| one["kind"] == RAY_CLUSTER.name && cluster.is_none_or(|own| name(one) == own))
}

/// What MCAD must find room for.
fn pod_resources(object: &Value) -> Value {
    let room = |group: &Value, pods: u64| {
        let resources = &pods::container(&group["template"])["resources"];
        let amounts = |key: &str| json!({"requests": resources[key].as_object().cloned().unwrap_or_default()});
        // Where only a limit is set, Kubernetes requests as much.
        let mut room = json!({"replicas": pods, "requests": {}});
        overlay(&mut room, &amounts("limits"));
        fill(&mut room, [("limits", resources["limits"].clone())]);
        overlay(&mut room, &amounts("requests"));
        room
    };
    let workers = items(&object["spec"]["workerGroupSpecs"])
        .iter()
        .map(|group| room(group, pods_of(group, false)));
    [room(&object["spec"]["headGroupSpec"], 1)]
        .into_iter()
        .chain(workers)
        .collect()
}

/// Puts the cluster into its wrapper, whose other contents stay.
pub(crate) fn around(mut wrapper: Value, object: &Value) -> Value {
    let at = contents(&wrapper)
        .position(|one| one["kind"] == RAY_CLUSTER.name && name(one) == name(object));
    let is_current = is_current(&wrapper);
    let (list, new) = match is_current {
        true => (&mut wrapper["spec"]["components"], json!({})),
        false => (
            &mut wrapper["spec"]["resources"]["GenericItems"],
            json!({"replicas": 1}),
        ),
    };
    if at.is_none() {
        *list = json!([new]);
    }
    let item = &mut list[at.unwrap_or(0)];
    if is_current {
        item["template"] = object.clone();
    } else {
        item["custompodresources"] = pod_resources(object);
        item["generictemplate"] = object.clone();
    }
    wrapper
}

/// The file's wrapper, without its contents. `priority` is its class's value.
pub(crate) fn empty(cluster: &Cluster, object: &Value, priority: Option<i32>) -> Option<Value> {
    let (config, version) = cluster
        .provider
        .appwrapper
        .as_ref()
        .zip(Version::wanted(cluster))?;
    let mut wrapper = version
        .kind()
        .object(&cluster.name, object["metadata"]["namespace"].as_str());
    let mut labels = queue_labels(&cluster.provider);
    if !config.machine_types.is_empty() {
        labels.insert(MACHINE_TYPES.into(), config.machine_types.join("_"));
    }
    fill(&mut wrapper["metadata"], [("labels", json!(labels))]);
    wrapper["spec"] = json!({});
    overlay(&mut wrapper["spec"], &config.spec.clone().into());
    let priority = config
        .priority
        .or(priority)
        .filter(|_| version == Version::V1beta1);
    fill(&mut wrapper["spec"], [("priority", json!(priority))]);
    Some(wrapper)
}

/// Takes out what Kueue set when it admitted an earlier wrapper, so that this one queues.
pub(crate) fn as_new(mut wrapper: Value) -> Value {
    if is_current(&wrapper) {
        wrapper["spec"]["suspend"] = wrapper["metadata"]["labels"][QUEUE].is_string().into();
        let components = wrapper["spec"]["components"]
            .as_array_mut()
            .into_iter()
            .flatten();
        for component in components.filter_map(Value::as_object_mut) {
            component.retain(|key, _| key != "podSetInfos");
        }
    }
    wrapper
}

/// MCAD lengthens this wait in the `spec` itself, which is no edit of the file.
pub(crate) fn keep_backoff(wanted: &mut Value, live: &Value) {
    let requeuing = &live["spec"]["schedulingSpec"]["requeuing"];
    let wait = wanted.pointer_mut("/spec/schedulingSpec/requeuing/timeInSeconds");
    if let Some(wait) = wait.filter(|wait| **wait == requeuing["initialTimeInSeconds"]) {
        *wait = requeuing["timeInSeconds"].clone();
    }
}
