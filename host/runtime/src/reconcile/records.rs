//! What a run writes down, on this machine and on the head.

use std::collections::HashSet;
use std::sync::Arc;

use raylift_core::api::Result;
use raylift_core::config::Config;
use raylift_core::tags;
use raylift_core::text::shorten;
use raylift_plugin::machine::Prepared;
use raylift_remote::node::setup::Guard;
use raylift_sys::lock;
use serde_json::Value;

use super::Reconciliation;
use crate::cluster::Cluster;
use crate::cluster::lock::ClusterLock;
use crate::location::Location;
use crate::machines::controllers::plugin_versions;
use crate::machines::head::AppliedLocation;
use crate::machines::observe::View;
use crate::machines::probe::controlling_machine;
use crate::machines::uploads::{may_lack_records, record_earlier_upload, remember_upload};
use crate::machines::usage::reserve_quota;
use crate::spec::ClusterSpec;

/// The locations, besides its own, in which a cluster may have machines.
#[derive(Default)]
pub(crate) struct OtherLocations {
    pub(crate) elsewhere: Vec<Arc<Location>>,
    /// Those that the head lists, and that cannot be searched from here or are another version's words for this one.
    ignored: HashSet<String>,
}

/// A head may say where to look, but never how to log in.
async fn location_of(cluster: &Cluster, place: &AppliedLocation) -> Option<Location> {
    let mut json = cluster.location.spec.config.json().clone();
    for key in ["provider", "available_node_types", "head_node_type"] {
        json[key] = place.config[key].clone();
    }
    let names_secret = json["provider"].to_string().contains("${secret:");
    let config = Config::try_from(json).ok().filter(|_| !names_secret)?;
    let prepared = cluster
        .location
        .spec
        .prepared
        .clone()
        .map(|prepared| Prepared {
            node_types: Value::Null,
            ..prepared
        });
    let mut spec = ClusterSpec {
        config,
        location: place.location.clone(),
        prepared,
        ..cluster.location.spec.clone()
    };
    // Another version of the plugin may have written it.
    if !cluster.location.plugin.builtin {
        let plugin = cluster.connector.plugin(&spec).ok()?;
        spec.read_by = None;
        let (migrated, location) = cluster.connector.migrate(&spec, &plugin).await.ok()?;
        spec = migrated;
        if location == cluster.location.spec.location {
            spec.location = location;
        }
    }
    cluster
        .connector
        .connect(spec, Default::default(), false)
        .ok()
        .map(Location::convert)
}

impl OtherLocations {
    pub(crate) fn new(elsewhere: Vec<Arc<Location>>) -> Self {
        Self {
            elsewhere,
            ignored: HashSet::new(),
        }
    }

    /// Takes in the locations that the head knows and this machine does not. Returns whether there were any.
    pub(crate) async fn learn_locations(&mut self, cluster: &Cluster, view: &View) -> bool {
        let before = self.elsewhere.len();
        let places = view
            .head_files
            .applied
            .as_ref()
            .map_or(&[][..], |applied| &applied.places);
        for place in &places[..places.len().min(16)] {
            let is_known = std::iter::once(&cluster.location)
                .chain(&self.elsewhere)
                .any(|location| location.spec.location == place.location);
            if is_known || self.ignored.contains(&place.location) {
                continue;
            } else if let Some(location) = Box::pin(location_of(cluster, place)).await {
                match location.spec.location == cluster.location.spec.location {
                    true => drop(self.ignored.insert(place.location.clone())),
                    false => self.elsewhere.push(Arc::new(location)),
                }
                continue;
            }
            self.ignored.insert(place.location.clone());
            let location = shorten(&place.location, 200);
            let message = format!(
                "the head says that the cluster has also been in {location}, which cannot be searched from here"
            );
            cluster.reporter.warn(
                message,
                Some("`raylift status` with the file of that time shows what is left there"),
            );
        }
        self.elsewhere.len() > before
    }

    pub(crate) fn former_locations(&self) -> Vec<&ClusterSpec> {
        self.elsewhere
            .iter()
            .filter(|location| !location.vacated)
            .map(|location| &location.spec)
            .collect()
    }
}

impl Reconciliation {
    /// `is_done` says that every node has this run's files.
    pub(crate) async fn record_on_head(
        &self,
        held: &ClusterLock,
        view: &View,
        former: &[&ClusterSpec],
        is_done: bool,
    ) -> Result<()> {
        let (cluster, digest) = (&self.cluster, self.digest());
        let Some(shell) = view.head_shell() else {
            return Ok(());
        };
        let previous = view.head_files.applied.clone().unwrap_or_default();
        let specs: Vec<_> = former
            .iter()
            .copied()
            .filter(|spec| spec.plugin == cluster.provider())
            .chain([&cluster.location.spec])
            .collect();
        let generation = previous
            .generation
            .saturating_add((previous.digest != digest).into());
        let synced = previous.synced.clone().filter(|_| !is_done);
        if generation != previous.generation
            || synced.is_some() != previous.synced.is_some()
            || previous.controller != controlling_machine(cluster)
            || !previous
                .places
                .iter()
                .map(|place| &place.location)
                .eq(specs.iter().map(|spec| &spec.location))
        {
            held.confirm().await?;
            previous
                .next(generation, &digest, cluster, &specs)
                .with_synced(synced)
                .write(&shell)
                .await?;
        }
        cluster
            .store
            .set_generation(cluster.name().as_str(), generation, &digest)
    }

    /// Remembers a cluster that is as it should be, so that its name works on this machine too.
    pub(crate) async fn record_success(
        &self,
        held: &ClusterLock,
        has_moved: bool,
        view: &View,
    ) -> Result<()> {
        let (cluster, store) = (&self.cluster, &self.cluster.store);
        // An edit that has changed no machine may still change what each counts as.
        reserve_quota(cluster, view, [], false)?;
        store.save(
            &ClusterSpec {
                rolled_back_from: None,
                ..self.spec()
            },
            &[],
        )?;
        let versions = plugin_versions(cluster, view);
        if let Some(versions) = versions.filter(|versions| versions.behind) {
            cluster
                .reporter
                .warn(versions.describe(), Some(versions.hint()));
        }
        let scan = self.scan();
        // The nodes that this run has created have their records.
        if lock(&self.pending).created.is_empty() && may_lack_records(cluster, &scan.mounts) {
            cluster
                .reporter
                .tolerate(record_earlier_upload(cluster, view, &scan).await);
        }
        remember_upload(cluster, &scan);
        if has_moved {
            store.vacate_all_but(cluster.name().as_str(), &cluster.location.spec.location)?;
        }
        match view
            .head_files
            .applied
            .as_ref()
            .filter(|applied| applied.digest == self.digest())
        {
            _ if held.is_held() => self.record_on_head(held, view, &[], true).await,
            Some(applied) => {
                store.set_generation(cluster.name().as_str(), applied.generation, &applied.digest)
            }
            None => Ok(()),
        }
    }

    /// Drops the idempotency keys of the creates whose outcome is known.
    pub(crate) fn settle_intents(&self, view: &View, of_earlier_runs: bool) {
        let (store, name) = (&self.cluster.store, self.cluster.name().as_str());
        let mut settled = std::mem::take(&mut lock(&self.pending).settled);
        // An earlier run may have been killed before it saw its machines.
        if of_earlier_runs {
            let listed: HashSet<_> = view
                .machines
                .values()
                .filter_map(|found| found.machine.tag(tags::NAME))
                .collect();
            settled.extend(
                store
                    .intents(name)
                    .unwrap_or_default()
                    .into_iter()
                    .filter(|unit| listed.contains(unit.as_str())),
            );
        }
        if let Err(error) = store.settle(name, &settled) {
            tracing::debug!("{error}");
        }
    }
}
