//! What a tenant's managed cluster counts as against its limits.

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::plan::ClusterState;
use raylift_core::tenancy::Usage;
use raylift_plugin::provider::PluginProvider;
use raylift_sys::Environment;
use tokio::time::Instant;

use crate::cluster::ManagedCluster;
use crate::hosting::quota::Reservation;
use crate::hosting::requested::RequestedMachine;
use crate::location::Location;
use crate::machines::requested::{Requests, requested_usage};
use crate::spec::ClusterSpec;

/// At its largest, by its file or by one that the platform may still have.
fn largest(env: &Environment, location: &Location<PluginProvider>) -> Result<Usage> {
    let most = env
        .policy()
        .most(location.manifest(), &location.config)
        .map_err(|why| Error::new(ErrorKind::Quota, why))?;
    Ok(most.max(location.spec.was.unwrap_or_default()))
}

/// The record for a cluster that may not have all of its file yet.
pub(crate) fn unsettled_spec(cluster: &ManagedCluster) -> Result<ClusterSpec> {
    let recorded = cluster
        .store
        .record(cluster.name().as_str())?
        .filter(|record| !record.removed && cluster.is_hosted());
    let recorded = recorded.and_then(|record| {
        cluster
            .connector
            .connect(record.spec, Default::default(), false)
            .ok()
    });
    let was = recorded.and_then(|location| largest(&cluster.env, &location).ok());
    Ok(ClusterSpec {
        was,
        ..cluster.location.spec.clone()
    })
}

/// Reserves quota for the cluster at its largest. With `dry`, it only checks that there is enough.
pub(crate) fn reserve_largest(cluster: &ManagedCluster, dry: bool) -> Result<Option<Reservation>> {
    let Some(hosting) = &cluster.hosting else {
        return Ok(None);
    };
    let sized_by = cluster
        .location
        .spec
        .prepared
        .as_ref()
        .and_then(|prepared| prepared.sized_by.as_ref());
    if let Some((what, limit)) = sized_by.zip(cluster.env.policy().limit_on_size()) {
        let why = format!(
            "the tenant has a limit on `{limit}`, and this cluster's size is left to {what}"
        );
        return Err(
            Error::new(ErrorKind::Quota, why).hint("describe it with `available_node_types`")
        );
    }
    let (name, usage) = (
        cluster.name().as_str(),
        largest(&cluster.env, &cluster.location)?,
    );
    hosting
        .quota
        .reserve_quota(name, hosting.requester.as_ref(), usage, dry)
}

/// With a tenant's own plugin, the cluster counts from the request to run it until the request to stop or delete it.
pub(super) fn set_requested(cluster: &ManagedCluster, runs: bool) -> Result<()> {
    match Requests::of(cluster) {
        Some(requests) if runs => {
            let size = Usage {
                clusters: 0.0,
                ..largest(&cluster.env, &cluster.location)?
            };
            requests.add(&[RequestedMachine {
                size,
                ..RequestedMachine::default()
            }])
        }
        Some(requests) => requests.remove(|_| true),
        None => Ok(()),
    }
}

pub(crate) fn account_managed(cluster: &ManagedCluster, state: ClusterState, asked: Instant) {
    let Some(hosting) = &cluster.hosting else {
        return;
    };
    let usage = match state {
        ClusterState::Absent => Ok(Usage::default()),
        ClusterState::Stopped => Ok(Usage::CLUSTER),
        _ => largest(&cluster.env, &cluster.location),
    };
    let requested = requested_usage(cluster, &[]);
    if let Ok(usage) = usage.and_then(|usage| Ok(usage.max(requested?))) {
        hosting
            .quota
            .account(cluster.name().as_str(), usage, asked, cluster.list_lag());
    }
}
