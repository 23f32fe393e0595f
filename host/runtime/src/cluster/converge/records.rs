//! What a run writes down, here and on the head, and whom it tells, before it changes anything.

use std::sync::Arc;

use raylift_core::config::Config;
use raylift_core::plan::{Action, Step};
use raylift_core::text::shorten;
use serde_json::Value;

use super::Converge;
use crate::Result;
use crate::cluster::controller::ControllerInstaller;
use crate::cluster::head::AppliedLocation;
use crate::cluster::observe::View;
use crate::cluster::site::Location;
use crate::event::Phase;
use crate::launcher::lock;
use crate::node::RunEnv;
use crate::node::processes::Stop;
use crate::node::setup::Guard;
use crate::plugin::machine::Prepared;
use crate::spec::ClusterSpec;

impl Converge {
    /// A head may say where to look, but never how to log in.
    fn site_of(&self, place: &AppliedLocation) -> Option<Location> {
        let cluster = &self.run.cluster;
        let mut json = cluster.site.spec.config.json().clone();
        for key in ["provider", "available_node_types", "head_node_type"] {
            json[key] = place.config[key].clone();
        }
        let names_secret = json["provider"].to_string().contains("${secret:");
        let config = Config::try_from(json).ok().filter(|_| !names_secret)?;
        let prepared =
            cluster.site.spec.prepared.clone().map(|prepared| Prepared { node_types: Value::Null, ..prepared });
        let spec = ClusterSpec { config, location: place.location.clone(), prepared, ..cluster.site.spec.clone() };
        Location::new(&cluster.launcher, spec, Default::default(), false).ok()
    }

    /// Takes in the places that the head knows and this computer does not. Says whether there were any.
    pub(super) fn learn_places(&mut self, view: &View) -> bool {
        let (cluster, before) = (&self.run.cluster, self.elsewhere.len());
        for place in view.head_files.applied.iter().flat_map(|applied| &applied.places).take(16) {
            let mut known = std::iter::once(&cluster.site).chain(&self.elsewhere);
            if known.any(|site| site.spec.location == place.location) || self.out_of_reach.contains(&place.location) {
                continue;
            } else if let Some(site) = self.site_of(place) {
                self.elsewhere.push(Arc::new(site));
                continue;
            }
            self.out_of_reach.insert(place.location.clone());
            let location = shorten(&place.location, 200);
            let message = format!(
                "the head says that the cluster has also been in {location}, which cannot be searched from here"
            );
            cluster
                .launcher
                .warn(message, Some("`raylift status` with the file of that time shows what is left there"));
        }
        self.elsewhere.len() > before
    }

    fn former_places(&self) -> Vec<&ClusterSpec> {
        self.elsewhere.iter().filter(|site| !site.vacated).map(|site| &site.spec).collect()
    }

    /// `is_done` says that every node has this run's files.
    async fn record_on_head(&self, view: &View, former: &[&ClusterSpec], is_done: bool) -> Result<()> {
        let (cluster, digest) = (&self.run.cluster, self.run.digest());
        let Some(shell) = view.head_shell() else { return Ok(()) };
        let previous = view.head_files.applied.clone().unwrap_or_default();
        let specs: Vec<_> = former
            .iter()
            .copied()
            .filter(|spec| spec.plugin == cluster.provider())
            .chain([&cluster.site.spec])
            .collect();
        let generation = previous.generation.saturating_add((previous.digest != digest).into());
        let synced = previous.synced.clone().filter(|_| !is_done);
        if generation != previous.generation
            || synced.is_some() != previous.synced.is_some()
            || previous.controller != cluster.controlling_computer()
            || !previous.places.iter().map(|place| &place.location).eq(specs.iter().map(|spec| &spec.location))
        {
            self.lock.confirm().await?;
            previous.next(generation, &digest, cluster, &specs).with_synced(synced).write(&shell).await?;
        }
        cluster.launcher.store.set_generation(cluster.name().as_str(), generation, &digest)
    }

    /// Remembers a cluster that is as it should be, so that its name works on this computer too.
    pub(super) async fn record_success(&self, view: &View) -> Result<()> {
        let (cluster, store) = (&self.run.cluster, &self.run.cluster.launcher.store);
        if !self.run.is_up() {
            return Ok(());
        }
        // An edit that has changed no machine may still change what each counts as.
        cluster.claim(view, [], false)?;
        store.save(&self.run.spec(), &[])?;
        let scan = self.run.scan();
        // The nodes that this run has created have their records.
        if lock(&self.run.memory).created.is_empty() && cluster.may_lack_records(&scan.mounts) {
            cluster.launcher.tolerate(cluster.record_earlier_upload(view, &scan).await);
        }
        cluster.remember_upload(&scan);
        if !self.elsewhere.is_empty() {
            store.vacate_all_but(cluster.name().as_str(), &cluster.site.spec.location)?;
        }
        match view.head_files.applied.as_ref().filter(|applied| applied.digest == self.run.digest()) {
            _ if self.lock.is_held() => self.record_on_head(view, &[], true).await,
            Some(applied) => store.set_generation(cluster.name().as_str(), applied.generation, &applied.digest),
            None => Ok(()),
        }
    }

    /// What must be on record, or stopped, before the first change under a lock.
    pub(super) async fn before_changes(&mut self, changes: &[&Step], view: &View) -> Result<()> {
        let run = self.run.clone();
        let store = &run.cluster.launcher.store;
        if run.is_up() {
            store.save(&run.spec(), &self.former_places())?;
        } else if store
            .record(run.cluster.name().as_str())
            .is_ok_and(|record| record.is_none_or(|record| record.removed))
        {
            // A `down` that fails leaves a record to come back to, but does not depend on one.
            let _ = store.save(&run.cluster.site.spec, &self.former_places());
        }
        // Again, since an `up` that held the lock may have armed another.
        if run.ends_scaling() && !std::mem::replace(&mut self.told_controller, true) {
            run.cluster.pause_controller(view, run.desired.goal).await;
        }
        if !self.lock.is_held() {
            return Ok(());
        }
        let from_ray = view.head().map(|(_, found)| found).filter(|found| found.is_from_ray());
        if let Some((shell, head)) = view.head_shell().zip(from_ray) {
            run.cluster.launcher.progress("head", Phase::SettingUp, "stopping Ray's own autoscaler");
            match shell.stop(Stop::Monitor, &head.ray_identity(0), RunEnv::Container).await {
                Err(error) if run.is_up() && view.gcs.is_some() => return Err(error),
                _ => {}
            }
        }
        if !run.is_up() {
            return Ok(());
        }
        self.record_on_head(view, &self.former_places(), false).await?;
        // At once, so that autostop covers a run that is killed. The last step tells of any failure.
        let comes_now = changes.iter().any(|step| step.action == Action::Control);
        if view.observed.controller_due.is_some() && !std::mem::replace(&mut self.told_controller, true) && !comes_now {
            let (arming, mut armed) =
                (ControllerInstaller::new(&run, view, &self.lock), run.arming.clone().lock_owned().await);
            self.tasks.spawn(async move {
                *armed = arming.arm().await.inspect_err(|error| tracing::debug!("{error}")).is_ok();
                Vec::new()
            });
        }
        Ok(())
    }
}
