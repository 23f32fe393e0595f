//! The Events of a pod, which say more than its status of why it has not started.

use raylift_sdk::Result;
use raylift_sdk::http::Request;
use serde_json::Value;

use super::{Pod, status};
use crate::api::{Api, EVENT, items, text};

/// Each takes a request, and the pods of one group mostly wait for the same reason.
const PODS_EXPLAINED: usize = 3;

pub(crate) fn request(api: &Api, pod: &str) -> Request {
    api.request("GET", EVENT, "").query(
        "fieldSelector",
        format!("involvedObject.kind=Pod,involvedObject.name={pod}"),
    )
}

pub(crate) fn time(event: &Value) -> &str {
    let times = [
        &event["series"]["lastObservedTime"],
        &event["lastTimestamp"],
        &event["eventTime"],
        &event["metadata"]["creationTimestamp"],
    ];
    times
        .into_iter()
        .find_map(Value::as_str)
        .unwrap_or_default()
}

/// The latest is last. The node autoscaler gives its refusal as a normal Event.
pub(crate) fn warnings<'a>(events: &'a Value, pod: &Pod) -> Vec<&'a Value> {
    let is_warning = |event: &&Value| {
        event["involvedObject"]["uid"] == *pod.metadata.uid
            && (event["type"] == "Warning" || event["reason"] == "NotTriggerScaleUp")
    };
    let mut found: Vec<_> = items(&events["items"]).iter().filter(is_warning).collect();
    found.sort_by_key(|event| time(event));
    found
}

/// Whether an Event is about the step at which the pod stands now, and says more than its status.
fn explains(event: &Value, pod: &Pod) -> bool {
    let reason = text(&event["reason"]);
    match pod.waiting().map(|waiting| text(&waiting["reason"])) {
        Some("ImagePullBackOff") => text(&event["message"]).starts_with("Failed to pull"),
        Some(_) => false,
        None if !pod.is_scheduled() => ["NotTriggerScaleUp", "FailedScaleUp"].contains(&reason),
        None => {
            !pod.has_started()
                && [
                    "FailedMount",
                    "FailedAttachVolume",
                    "FailedCreatePodSandBox",
                ]
                .contains(&reason)
        }
    }
}

/// Gives the first pods that are pending their `cause`.
pub(crate) fn explain(api: &Api, pods: &mut [Pod]) -> Result<()> {
    let mut pending: Vec<_> = pods
        .iter_mut()
        .filter(|pod| pod.status["phase"] == "Pending" && !pod.is_leaving())
        .collect();
    pending.sort_by_key(|pod| (!pod.is_head(), pod.trouble().is_none()));
    pending.truncate(PODS_EXPLAINED);
    let requests: Vec<_> = pending
        .iter()
        .map(|pod| (EVENT, request(api, &pod.metadata.name)))
        .collect();
    for (pod, reply) in pending.into_iter().zip(api.read_all(&requests)?) {
        let events = reply
            .then(|found| found.json::<Value>())?
            .optional()
            .unwrap_or_default();
        pod.cause = warnings(&events, pod)
            .into_iter()
            .rfind(|event| explains(event, pod))
            .map(status::words);
    }
    Ok(())
}

/// Why KubeRay last could not make a pod or another object for this cluster.
pub(crate) fn failure_to_create(events: &Value, cluster: &Value) -> Option<String> {
    let is_failure = |event: &&Value| {
        event["involvedObject"]["uid"] == cluster["metadata"]["uid"]
            && text(&event["reason"]).starts_with("FailedToCreate")
    };
    items(&events["items"])
        .iter()
        .filter(is_failure)
        .max_by_key(|event| time(event))
        .map(status::words)
}
