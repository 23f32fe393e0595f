//! Specs that the API server stores and KubeRay then refuses.
//!
//! KubeRay says so only in an Event. It changes neither the pods nor the status, and makes no new pod.

use raylift_sdk::http::Request;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::{Api, EVENT, items, text};
use crate::{auth, pods};

#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub(crate) struct Refusal {
    /// It changes when KubeRay repeats the Event.
    event_version: String,
    /// The `resourceVersion` of the `RayCluster` that was refused.
    pub(crate) cluster_version: String,
    pub(crate) message: String,
}

pub(crate) fn request(api: &Api, cluster: &str) -> Request {
    let selector =
        format!("involvedObject.kind=RayCluster,involvedObject.name={cluster},type=Warning");
    api.request("GET", EVENT, "")
        .query("fieldSelector", selector)
}

pub(crate) fn among(events: &Value, cluster: &Value) -> Vec<Refusal> {
    // The same reason is also used for mere warnings, whose message differs.
    let is_refusal = |event: &&Value| {
        event["involvedObject"]["uid"] == cluster["metadata"]["uid"]
            && text(&event["reason"]).starts_with("InvalidRayCluster")
            && text(&event["message"]).contains(" is invalid")
    };
    let refusal = |event: &Value| Refusal {
        event_version: text(&event["metadata"]["resourceVersion"]).to_owned(),
        cluster_version: text(&event["involvedObject"]["resourceVersion"]).to_owned(),
        message: text(&event["message"]).to_owned(),
    };
    items(&events["items"])
        .iter()
        .filter(is_refusal)
        .map(refusal)
        .collect()
}

/// What KubeRay would refuse in the head's or a worker group's spec.
pub(crate) fn of_group(group: &Value) -> Option<&'static str> {
    let params = &group["rayStartParams"];
    let sets_resources = ["num-cpus", "num-gpus", "memory", "resources"]
        .iter()
        .any(|key| !params[key].is_null());
    if !params["labels"].is_null() {
        Some(
            "KubeRay refuses `labels` in `ray_start_params`; write them under the node type's `labels`",
        )
    } else if sets_resources
        && group["resources"]
            .as_object()
            .is_some_and(|own| !own.is_empty())
    {
        Some("KubeRay refuses `group.resources` beside the node type's own `resources`; keep one")
    } else {
        None
    }
}

/// What KubeRay would refuse in the rest of a `RayCluster`'s spec.
pub(crate) fn of_spec(spec: &Value) -> Option<&'static str> {
    let (options, version) = (
        &spec["authOptions"],
        auth::version(text(&spec["rayVersion"])),
    );
    let (has_token, by_login) = (
        options["mode"] == "token",
        options["enableK8sTokenAuth"] == true,
    );
    let variables = items(&pods::container(&spec["headGroupSpec"]["template"])["env"]);
    let sets = |name: &str| variables.iter().any(|variable| variable["name"] == name);
    let has_own_timeouts = items(&spec["workerGroupSpecs"])
        .iter()
        .any(|group| group["idleTimeoutSeconds"].is_number());
    let has_redis_options = spec["gcsFaultToleranceOptions"].is_object();
    if has_token && version < Some(auth::FIRST_VERSION) {
        Some("KubeRay gives a token only to a cluster whose `ray_version` is 2.52.0 or newer")
    } else if has_token
        && variables
            .iter()
            .any(|it| it["name"] == "RAY_AUTH_MODE" && it["value"] == "disabled")
    {
        Some("the head's variable `RAY_AUTH_MODE` would turn off the token that the file asks for")
    } else if by_login
        && (!has_token || version < Some([2, 55]) || options["secretName"].is_string())
    {
        Some(
            "`enableK8sTokenAuth` needs `auth_mode: token`, a `ray_version` of 2.55.0 or newer, and no `secretName`",
        )
    } else if has_own_timeouts
        && spec["autoscalerOptions"]["version"] != "v2"
        && !sets("RAY_enable_autoscaler_v2")
    {
        Some(
            "KubeRay takes a worker type's own idle timeout only with `autoscalerOptions.version: v2`",
        )
    } else if has_redis_options && (sets("REDIS_PASSWORD") || sets("RAY_REDIS_ADDRESS")) {
        Some(
            "with `gcsFaultToleranceOptions`, KubeRay refuses `REDIS_PASSWORD` and `RAY_REDIS_ADDRESS` in the head's `env`",
        )
    } else {
        None
    }
}
