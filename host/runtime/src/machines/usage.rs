//! What a tenant's machines count as against its limits.

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::plan::{Action, MachineState, Origin, Step};
use raylift_core::tags;
use raylift_core::tenancy::Usage;

use super::observe::{LocatedMachine, View};
use super::requested::{requested_usage, slot_of};
use crate::cluster::Cluster;
use crate::cluster::messages::not_adopted;
use crate::hosting::quota::Reservation;

pub(crate) fn adds_a_machine(step: &Step) -> bool {
    matches!(step.action, Action::Create | Action::Resume)
}

fn tagged_size(found: &LocatedMachine) -> Usage {
    found
        .machine
        .tag(tags::SIZE)
        .and_then(Usage::from_tag)
        .unwrap_or_default()
}

fn unmeasured(why: String) -> Error {
    Error::new(ErrorKind::Quota, why)
}

pub(crate) fn check_is_own(cluster: &Cluster, view: &View) -> Result<()> {
    let is_foreign = view.owner.is_some()
        || view
            .observed
            .nodes
            .iter()
            .any(|node| node.origin == Origin::Foreign);
    // Its controller goes on with the others.
    if cluster.is_hosted() && is_foreign && !cluster.opened.is_controller {
        Err(not_adopted(&cluster.platform_name()))
    } else {
        Ok(())
    }
}

pub(crate) fn node_size(cluster: &Cluster, node_type: &str) -> Result<Usage> {
    let quotes = cluster.location.spec.quotes.as_ref();
    cluster
        .env
        .policy()
        .size(
            cluster.location.manifest(),
            cluster.config(),
            quotes,
            node_type,
        )
        .map_err(unmeasured)
}

/// So that no later edit of the file makes the machine count as less.
pub(crate) fn size_tag(cluster: &Cluster, node_type: &str) -> Option<(String, String)> {
    Some((
        tags::SIZE.to_owned(),
        cluster
            .is_hosted()
            .then(|| node_size(cluster, node_type).ok())??
            .to_tag(),
    ))
}

fn usage_of(cluster: &Cluster, view: &View) -> Usage {
    let nodes = view
        .observed
        .nodes
        .iter()
        .zip(view.machines.values())
        .filter(|(node, _)| node.counts());
    nodes.fold(Usage::default(), |usage, (node, found)| match node.state {
        MachineState::Terminating => usage,
        MachineState::Stopped => usage.max(Usage::CLUSTER),
        _ => {
            usage.max(Usage::CLUSTER)
                + node_size(cluster, &node.node_type)
                    .unwrap_or(Usage::NODE)
                    .max(tagged_size(found))
        }
    })
}

/// Room for the machines that there are, and those that the steps add.
pub(crate) fn reserve_quota<'a>(
    cluster: &Cluster,
    view: &View,
    steps: impl IntoIterator<Item = &'a Step>,
    dry: bool,
) -> Result<Option<Reservation>> {
    let Some(hosting) = &cluster.hosting else {
        return Ok(None);
    };
    let (mut added, mut refilled) = (Usage::default(), Vec::new());
    for step in steps {
        if adds_a_machine(step) {
            let found = step.id.as_ref().and_then(|id| view.node(id));
            let was = found
                .map(|(_, found)| tagged_size(found))
                .unwrap_or_default();
            added = added + node_size(cluster, &step.node_type)?.max(was);
            refilled.push(slot_of(step));
        } else if step.action == Action::Replace && !cluster.opened.is_controller {
            // Before the old machine goes. It counts at the larger of the two sizes already.
            node_size(cluster, &step.node_type)?;
        }
    }
    if !refilled.is_empty() || !cluster.opened.is_controller {
        let requested = requested_usage(cluster, &refilled)?;
        let wanted = usage_of(cluster, view).max(requested).max(Usage::CLUSTER) + added;
        hosting.quota.reserve_quota(
            cluster.name().as_str(),
            hosting.requester.as_ref(),
            wanted,
            dry,
        )
    } else {
        Ok(None)
    }
}

pub(crate) fn account(cluster: &Cluster, view: &View) {
    if let Some(hosting) = cluster.hosting.as_ref().filter(|_| view.owner.is_none()) {
        // A host that cannot be asked may still be a node, and one that is being removed is still billed.
        let nodes = view.observed.nodes.iter().zip(view.machines.values());
        let unsure =
            nodes.filter(|(node, _)| !node.counts() || node.state == MachineState::Terminating);
        let (name, certain) = (cluster.name().as_str(), usage_of(cluster, view));
        let possible = unsure.fold(certain, |usage, (node, found)| {
            usage.max(Usage::CLUSTER)
                + node_size(cluster, &node.node_type)
                    .unwrap_or(Usage::NODE)
                    .max(tagged_size(found))
        });
        let Ok(requested) = requested_usage(cluster, &[]) else {
            return;
        };
        let seen = certain
            .max(hosting.quota.counted_part(name, possible))
            .max(requested);
        hosting
            .quota
            .account(name, seen, view.asked, cluster.list_lag());
    }
}
