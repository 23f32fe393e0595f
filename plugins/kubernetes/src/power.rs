//! `stop` and `start`: suspending a cluster, which ends its pods and keeps all else.

use raylift_sdk::{Error, ErrorKind, Result, Step};
use serde_json::{Value, json};

use crate::api::{Api, text};
use crate::live::{AUTOSTOPPED, Live, OUTDATED};
use crate::{Cluster, wrapper};

/// How often to look for a Workload that Kueue has not made.
const LOOKS_FOR_WORKLOAD: u64 = 20;

pub(crate) fn set(api: &Api, live: &Live, on: bool) -> Result<()> {
    if !live.is_queued() {
        // KubeRay resumes only for a `false`, and not when the field is removed.
        let patch =
            json!({"metadata": {"annotations": {AUTOSTOPPED: null}}, "spec": {"suspend": !on}});
        return api.patch(live.suspendable(), &patch);
    }
    // Kueue would undo a change of `suspend`. This way it also frees the quota.
    for workload in live
        .workloads
        .iter()
        .filter(|workload| workload["spec"]["active"] != on)
    {
        let outdated = text(&live.cluster["metadata"]["annotations"][OUTDATED]);
        match on && outdated.contains(text(&workload["metadata"]["uid"])) {
            true => api.delete_all([workload])?,
            false => api
                .patch(workload, &json!({"spec": {"active": on}}))
                .or_else(Error::allow_not_found)?,
        }
    }
    Ok(())
}

pub(crate) fn switch(cluster: &Cluster, on: bool) -> Result<Step<()>> {
    let api = Api::of(cluster)?;
    let live = Live::read(&api, &cluster.name, cluster.provider.appwrapper.is_some())?;
    let looks = cluster.resume.as_ref().and_then(Value::as_u64).unwrap_or(0);
    let stuck = |message| {
        Err(Error::new(ErrorKind::InvalidConfig, message)
            .hint("`raylift down` takes it out of the queue"))
    };
    live.require_free()?;
    if live.top().is_null() {
        return Err(Error::new(
            ErrorKind::NotFound,
            "the cluster no longer exists",
        ));
    } else if live.cluster.is_null() && !wrapper::is_current(&live.wrapper) {
        return stuck("MCAD has not dispatched the cluster, and cannot hold or retry it");
    } else if live.is_queued() && live.workloads.is_empty() {
        return match looks < LOOKS_FOR_WORKLOAD {
            true => Ok(Step::pending(
                "waiting for Kueue to make the cluster's Workload",
                500,
                json!(looks + 1),
            )),
            false => {
                stuck("Kueue has made no Workload for the cluster, so there is none to deactivate")
            }
        };
    }
    set(&api, &live, on)?;
    // Kueue may replace the deactivated Workloads of an elastic cluster with an active one.
    Ok(match on || !live.is_queued() || live.has_left_queue() {
        true => Step::Done(()),
        false => Step::pending("waiting for Kueue to suspend the cluster", 250, json!(0)),
    })
}
