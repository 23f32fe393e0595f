//! Machines of a cluster in locations that neither its file nor this machine's records name.

use std::collections::HashSet;
use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::Config;
use raylift_core::tags;
use raylift_plugin::machine::{Discovered, Machine};

use crate::cluster::Cluster;
use crate::location::Location;
use crate::spec::ClusterSpec;

#[derive(Default)]
pub(crate) struct Strays {
    /// Where more of this cluster's machines are.
    pub(crate) locations: Vec<Arc<Location>>,
    /// Where this user has a cluster of the same name with a head of its own. It is not removed.
    pub(crate) same_name_locations: Vec<String>,
    /// This cluster has a head too, so those are not its own.
    pub(crate) has_head: bool,
}

fn ids(machines: &[Machine]) -> HashSet<&String> {
    machines.iter().map(|machine| &machine.id).collect()
}

fn location_for(cluster: &Cluster, found: &Discovered) -> Result<Arc<Location>> {
    let mut json = cluster.location.spec.config.json().clone();
    for (key, value) in found.provider.as_object().into_iter().flatten() {
        json["provider"][key] = value.clone();
    }
    let config =
        Config::try_from(json).map_err(|error| Error::new(ErrorKind::Plugin, error.to_string()))?;
    let spec = ClusterSpec {
        config,
        location: found.provider.to_string(),
        ..cluster.location.spec.clone()
    };
    Ok(Arc::new(cluster.location_at(spec, false)?.convert()))
}

/// Asks a provider that can discover clusters. `known` are the other locations that will be searched anyway.
pub(crate) async fn find_strays(cluster: &Cluster, known: &[Arc<Location>]) -> Result<Strays> {
    let (name, mut strays) = (cluster.platform_name(), Strays::default());
    let mut found = cluster
        .location
        .provider
        .discover(&cluster.location.provider_section)
        .await?
        .unwrap_or_default();
    found.retain(|found| found.name == name.as_str());
    if found.is_empty() {
        return Ok(strays);
    }
    let mut seen = Vec::new();
    for location in std::iter::once(&cluster.location).chain(known) {
        seen.extend(location.provider.list(false, false).await?);
    }
    strays.has_head = seen.iter().any(Machine::is_head);
    for found in found {
        let location = location_for(cluster, &found)?;
        let mut machines = location.provider.list(false, false).await?;
        machines.retain(|machine| machine.tag(tags::CREATOR) == found.creator.as_deref());
        let (there, is_mine) = (ids(&machines), found.creator == Some(cluster.creator()));
        if there.is_subset(&ids(&seen)) {
            continue;
        }
        let has_other_head = machines
            .iter()
            .any(|machine| machine.is_head() && !ids(&seen).contains(&machine.id));
        if !has_other_head && (is_mine || !there.is_disjoint(&ids(&seen))) {
            strays.locations.push(location);
        } else if is_mine {
            strays
                .same_name_locations
                .push(location.spec.location.clone());
        }
    }
    Ok(strays)
}
