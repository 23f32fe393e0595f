//! How Kueue treats an edit of a `RayCluster` that it has a Workload for.

use serde_json::{Value, json};

use crate::api::items;
use crate::manifest::{ELASTIC, pods_of};
use crate::pods;

const ELASTIC_GATE: &str = "kueue.x-k8s.io/elastic-job";
/// When Kueue suspends a cluster, it puts these back as its Workload has them.
const RESTORED: [&str; 5] = [
    "/template/spec/nodeSelector",
    "/template/spec/tolerations",
    "/template/spec/schedulingGates",
    "/template/metadata/labels",
    "/template/metadata/annotations",
];

/// Whether the edit would be undone, unless the Workload is replaced.
pub(crate) fn would_undo(before: &Value, after: &Value) -> bool {
    let differs =
        |old: &Value, new: &Value| RESTORED.iter().any(|at| old.pointer(at) != new.pointer(at));
    pods::groups(before).any(|old| {
        pods::groups(after).any(|new| old["groupName"] == new["groupName"] && differs(old, new))
    })
}

/// Whether Kueue itself suspends the cluster for the edit, and queues it again.
pub(crate) fn requeues(before: &Value, after: &Value) -> bool {
    let is_elastic = after["metadata"]["annotations"][ELASTIC] == "true";
    let compared = |group: &Value| match (&group["template"]["spec"], is_elastic) {
        (_, true) => group["groupName"].clone(),
        (pod, false) => json!([
            group["groupName"],
            pods_of(group, false),
            pod["containers"],
            pod["initContainers"]
        ]),
    };
    !pods::groups(before)
        .map(compared)
        .eq(pods::groups(after).map(compared))
}

/// Kueue adds its scheduling gate only to a new cluster, and then refuses a group that lacks it.
pub(crate) fn gate_new_groups(merged: &mut Value) {
    let gate = json!({"name": ELASTIC_GATE});
    let has_gate =
        |group: &Value| items(&group["template"]["spec"]["schedulingGates"]).contains(&gate);
    if !has_gate(&merged["spec"]["headGroupSpec"]) {
        return;
    }
    let groups = merged["spec"]
        .get_mut("workerGroupSpecs")
        .and_then(Value::as_array_mut);
    for group in groups
        .into_iter()
        .flatten()
        .filter(|group| !has_gate(group))
    {
        let gates = &mut group["template"]["spec"]["schedulingGates"];
        *gates = items(gates).iter().chain([&gate]).cloned().collect();
    }
}
