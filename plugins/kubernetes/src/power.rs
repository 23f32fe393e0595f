//! `stop` and `start`: suspending a cluster, which ends its pods and keeps all else.

use raylift_sdk::{Error, ErrorKind, Result, Step};
use serde_json::{Value, json};

use crate::Cluster;
use crate::api::Api;
use crate::live::Live;

pub(crate) fn set(api: &Api, live: &Live, on: bool) -> Result<()> {
    if live.is_queued() {
        // Kueue would undo a change of `suspend`. This way it also frees the quota.
        return api.patch(&live.workload, &json!({"spec": {"active": on}}));
    }
    // KubeRay resumes only for a `false`, and not when the field is removed.
    api.patch(&live.cluster, &json!({"spec": {"suspend": !on}}))
}

pub(crate) fn switch(cluster: &Cluster, on: bool) -> Result<Step<()>> {
    let api = Api::of(cluster)?;
    let live = Live::read(&api, &cluster.name, cluster.provider.appwrapper.is_some())?;
    live.require_free()?;
    if live.top().is_null() {
        return Err(Error::new(
            ErrorKind::NotFound,
            "the cluster no longer exists",
        ));
    } else if live.cluster.is_null() {
        let error = Error::new(
            ErrorKind::InvalidConfig,
            "MCAD has not dispatched the cluster, and cannot hold or retry it",
        );
        return Err(error.hint("`raylift down` takes it out of the queue"));
    } else if live.is_queued() && live.workload.is_null() {
        return Ok(Step::pending(
            "waiting for Kueue to make the cluster's workload",
            500,
            Value::Null,
        ));
    }
    set(&api, &live, on).map(Step::Done)
}
