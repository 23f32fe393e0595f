//! Creating machines. All of a batch's inserts are sent at once, and each is followed to its end,
//! since only then does Google say that a zone has no capacity.

use raylift_sdk::{Cluster, Created, Error, ErrorKind, MachineState, Result, Step, Unit, tag};
use serde_json::json;

use crate::api::{Api, Failure, pending};
use crate::config::{self, NodeConfig};
use crate::failure::Cause;
use crate::inventory::{self, MARK, PARKED, Resource, id_for, name_for};
use crate::prepare::keys;
use crate::private::{self, ChosenSubnet};
use crate::track::{Next, Progress, Stage};
use crate::{Gcp, body};

/// Gives a parked instance to this unit. Its set-up stays on record, so that is not run again.
fn reuse(api: &Api, cluster: &Cluster<Gcp>, parked: &Resource, unit: &Unit<NodeConfig>) -> Next {
    // The head, and so the autoscaler's key, may be newer than the instance.
    let mut body = json!({"metadata": parked.body["metadata"]});
    keys::add_controller_key(cluster, &mut body, false);
    if body["metadata"] != parked.body["metadata"] {
        return Next::Send(
            parked
                .request(api, "POST", Some("setMetadata"))
                .json(&body["metadata"]),
            None,
        );
    }
    let mut labels = parked.labels();
    labels.retain(|key, _| key != PARKED && key != tag::START);
    labels.extend(
        unit.tags
            .clone()
            .into_iter()
            .chain([(MARK.to_owned(), body::mark(unit))]),
    );
    Next::Send(parked.set_labels(api, &labels), None)
}

/// Google accepts a queued resource in any zone, so only waiting shows that the zone has no capacity.
/// In the last zone it waits for as long as it takes.
fn may_leave_queue(cluster: &Cluster<Gcp>, unit: &Unit<NodeConfig>) -> bool {
    let (node, (zone, on_demand)) = (&unit.node_config, body::zone(cluster, unit));
    let is_last = cluster.provider.zones().last() == Some(&zone)
        && on_demand == config::falls_back(cluster, node);
    !is_last
        && node
            .get("queuedResource")
            .is_some_and(|queued| *queued == true || queued.is_object())
}

/// The insert of a Flex Start instance stays open for up to two hours, while the instance is `PENDING`.
fn accept_pending(
    cluster: &Cluster<Gcp>,
    units: &[Unit<NodeConfig>],
    progress: &mut Progress,
) -> Result<()> {
    let is_flex = |unit: &Unit<NodeConfig>| {
        config::scheduling(&unit.node_config)
            .get("provisioningModel")
            .is_some_and(|model| model == "FLEX_START")
    };
    for (_, stage) in units
        .iter()
        .zip(&mut progress.stages)
        .filter(|(unit, _)| is_flex(unit))
    {
        if let Stage::Wait(_, Some(id)) = &*stage
            && inventory::find(cluster, &[id])?
                .iter()
                .flatten()
                .any(|found| found.status() == "PENDING")
        {
            *stage = Stage::Done(id.clone());
        }
    }
    Ok(())
}

/// With one zone, what it lacks is a mistake in the file. With more, the next may have it.
fn refused(cluster: &Cluster<Gcp>, mut failure: Failure) -> Stage {
    if failure.is_busy() {
        return Stage::Look;
    } else if failure.cause == Cause::NotInZone && cluster.provider.zones().len() > 1 {
        failure.error.kind = ErrorKind::NoCapacity;
    }
    failure.error.into()
}

fn next(
    api: &Api,
    cluster: &Cluster<Gcp>,
    unit: &Unit<NodeConfig>,
    all: &mut Vec<Resource>,
    private: bool,
    queued_since: &mut Option<u64>,
) -> Next {
    let provider = &cluster.provider;
    let has = |resource: &Resource, key: &str| resource.label(key).as_ref() == unit.tags.get(key);
    let is_sound = |resource: &Resource| !unit.avoid.contains(&resource.id());
    let is_own = |resource: &Resource| {
        resource.label(tag::NAME).as_ref() == Some(&unit.name) && has(resource, tag::CLUSTER_ID)
    };
    let from_ray = |resource: &Resource| {
        resource.is_parked(provider)
            && resource.label(tag::CLUSTER_ID).is_none()
            && has(resource, tag::KIND)
            && has(resource, tag::NODE_TYPE)
    };
    let Some(at) = all
        .iter()
        .position(is_own)
        .or_else(|| all.iter().position(from_ray))
    else {
        // The reply to its withdrawal was lost.
        if queued_since.is_some() {
            return Next::Fail(Error::new(ErrorKind::NoCapacity, "the queued TPU is gone"));
        }
        let (name, (zone, _)) = (
            name_for(&unit.name, config::is_tpu(&unit.node_config)),
            body::zone(cluster, unit),
        );
        let id = id_for(&name, zone, &body::mark(unit));
        return Next::Send(
            body::request(api, cluster, unit, private),
            Some(id).filter(|_| !may_leave_queue(cluster, unit)),
        );
    };
    let found = all.swap_remove(at);
    let is_alike = found.label(tag::LAUNCH).is_none() || has(&found, tag::LAUNCH);
    match (found.is_parked(provider), found.state().0) {
        (_, MachineState::Terminating) | (true, MachineState::Pending) => Next::Later,
        (true, MachineState::Stopped)
            if provider.cache_stopped_nodes && is_alike && is_sound(&found) =>
        {
            reuse(api, cluster, &found, unit)
        }
        (true, _) => Next::Send(found.delete(api), None),
        (false, MachineState::Stopped) if found.label(MARK) == Some(body::mark(unit)) => {
            Next::Send(found.request(api, "POST", Some("start")), Some(found.id()))
        }
        (false, MachineState::Queued)
            if may_leave_queue(cluster, unit) && found.zone == body::zone(cluster, unit).0 =>
        {
            let (now, limit) = (api.host.now_ms(), provider.queue_wait_s.unwrap_or(300));
            if now < *queued_since.get_or_insert(now) + 1000 * u64::from(limit) {
                return Next::Later;
            }
            Next::Withdraw(
                found.delete(api),
                format!(
                    "the TPU was still queued in `{}` after {limit} s",
                    found.zone
                ),
            )
        }
        (false, _) => Next::Done(found.id()),
    }
}

/// An operation that has ended has made nothing, and asking again with its id would only repeat its answer.
fn ended_badly(cluster: &Cluster<Gcp>, mut failure: Failure) -> Stage {
    if failure.status == 409 || failure.is_busy() {
        return Stage::Look;
    } else if failure.may_pass() {
        failure.error.kind = if failure.error.kind == ErrorKind::Throttled {
            ErrorKind::Quota
        } else {
            ErrorKind::Other
        };
    }
    refused(cluster, failure)
}

pub(crate) fn create(cluster: &Cluster<Gcp>, units: &[Unit<NodeConfig>]) -> Result<Step<Created>> {
    let (api, mut progress) = (
        Api::of(cluster)?,
        Progress::resume(&cluster.resume, units.len())?,
    );
    progress.poll(&api, |failure| ended_badly(cluster, failure))?;
    accept_pending(cluster, units, &mut progress)?;
    let open = progress.open();
    if !open.is_empty() {
        // A name is unique only within its zone, so all the zones are looked at first.
        let mut all = inventory::list(cluster, false)?;
        let private = private::is_private(cluster, &all, units[0].tags.get(tag::CLUSTER_ID));
        if let Some(subnet) = ChosenSubnet::of(cluster).filter(|_| private && all.is_empty()) {
            subnet.require_nat(&api, cluster)?;
        }
        let steps = open
            .into_iter()
            .map(|at| {
                (
                    at,
                    next(
                        &api,
                        cluster,
                        &units[at],
                        &mut all,
                        private,
                        &mut progress.queued_since[at],
                    ),
                )
            })
            .collect();
        progress.advance(&api, steps, |failure| refused(cluster, failure));
    }
    progress.results().map(Step::Done).or_else(|left| {
        let mut step = pending(
            format!("Google is creating {left} of {}", units.len()),
            progress.round,
            &progress,
        )?;
        // `queue_wait_s` limits this wait, in place of the time that a machine may take to boot.
        if let Step::Pending { queued, .. } = &mut step {
            *queued = progress
                .open()
                .iter()
                .any(|at| progress.queued_since[*at].is_some());
        }
        Ok(step)
    })
}
