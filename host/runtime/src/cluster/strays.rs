//! Machines of a cluster in places that neither its file nor this machine's records name.

use std::collections::HashSet;
use std::sync::Arc;

use raylift_core::config::Config;
use raylift_core::tags;

use super::Cluster;
use super::site::Location;
use crate::plugin::machine::{Discovered, Machine};
use crate::spec::ClusterSpec;
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Strays {
    /// Where more of this cluster's machines are.
    pub(super) sites: Vec<Arc<Location>>,
    /// Where this user has a cluster of the same name with a head of its own. It is not removed.
    pub(super) namesakes: Vec<String>,
    /// This cluster has a head too, so those are not its own.
    pub(super) has_head: bool,
}

fn ids(machines: &[Machine]) -> HashSet<&String> {
    machines.iter().map(|machine| &machine.id).collect()
}

impl Cluster {
    fn site_for(&self, found: &Discovered) -> Result<Arc<Location>> {
        let mut json = self.site.spec.config.json().clone();
        for (key, value) in found.provider.as_object().into_iter().flatten() {
            json["provider"][key] = value.clone();
        }
        let config = Config::try_from(json).map_err(|error| Error::new(ErrorKind::Plugin, error.to_string()))?;
        let spec = ClusterSpec { config, location: found.provider.to_string(), ..self.site.spec.clone() };
        self.site_at(spec, false)
    }

    /// Asks a provider that can discover clusters. `known` are the other places that will be searched anyway.
    pub(super) async fn find_strays(&self, known: &[Arc<Location>]) -> Result<Strays> {
        let (name, mut strays) = (self.platform_name(), Strays::default());
        let mut found = self.site.provider.discover(&self.site.provider_section).await?.unwrap_or_default();
        found.retain(|found| found.name == name.as_str());
        if found.is_empty() {
            return Ok(strays);
        }
        let mut seen = Vec::new();
        for site in std::iter::once(&self.site).chain(known) {
            seen.extend(site.provider.list(false, false).await?);
        }
        strays.has_head = seen.iter().any(Machine::is_head);
        for found in found {
            let site = self.site_for(&found)?;
            let mut machines = site.provider.list(false, false).await?;
            machines.retain(|machine| machine.tag(tags::CREATOR) == found.creator.as_deref());
            let (there, is_mine) = (ids(&machines), found.creator == Some(self.creator()));
            if there.is_subset(&ids(&seen)) {
                continue;
            }
            let has_other_head = machines.iter().any(|machine| machine.is_head() && !ids(&seen).contains(&machine.id));
            if !has_other_head && (is_mine || !there.is_disjoint(&ids(&seen))) {
                strays.sites.push(site);
            } else if is_mine {
                strays.namesakes.push(site.spec.location.clone());
            }
        }
        Ok(strays)
    }
}
