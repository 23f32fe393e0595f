//! The life cycle of a cluster whose platform starts and scales Ray itself.
//!
//! The plugin says what is there and what differs. The host gets the user's leave, retries, waits,
//! and asks Ray whether it is true.

mod naming;
mod ray;
mod remove;
mod up;

use raylift_core::names::slug;
use raylift_core::plan::{ClusterState, Line};
use raylift_core::tags;

use super::approval::conflict;
use super::{Cluster, Status};
use crate::Result;
use crate::event::{Event, Proposal};
use crate::plugin::managed::{Observation, ObservePurpose};

impl Observation {
    pub(super) fn is_running(&self) -> bool {
        matches!(self.state, ClusterState::Ready | ClusterState::Degraded)
    }

    fn exists(&self) -> bool {
        self.state != ClusterState::Absent
    }
}

impl Cluster {
    pub(super) async fn look(&self) -> Result<Observation> {
        self.site.provider.observe(ObservePurpose::Status, false).await
    }

    /// This cluster in each other place that the local record knows.
    fn elsewhere(&self, any_plugin: bool) -> Result<Vec<Self>> {
        let at = |site| Self { site, cache_entry: None, ..self.clone() };
        Ok(self.other_sites(any_plugin, false)?.into_iter().map(at).collect())
    }

    /// The cluster where its file puts it, or else where it was launched.
    pub(super) async fn locate(&self) -> Result<(Self, Observation)> {
        let seen = self.look().await?;
        if !seen.exists() {
            for cluster in self.launcher.tolerate(self.elsewhere(false)).unwrap_or_default() {
                let location = &cluster.site.spec.location;
                let there =
                    cluster.look().await.map_err(|error| error.context(format!("it was launched in {location}")))?;
                if there.exists() {
                    self.launcher.note(format!("using {location}, where the cluster was launched"));
                    return Ok((cluster, there));
                }
            }
        }
        Ok((self.clone(), seen))
    }

    /// A second cluster of this name would leave the first running with no record. Between places of
    /// machines, the planner sees to that.
    pub(super) async fn refuse_if_moved(&self) -> Result<()> {
        for there in self.elsewhere(true)?.iter().filter(|there| self.is_managed() || there.is_managed()) {
            let (name, location) = (self.name(), &there.site.spec.location);
            let hint = format!("use another `--cluster-name`, or first remove it: `raylift down {name}`");
            let unknown = |error: crate::Error| {
                error.context(format!("cluster `{name}` may still be in {location}")).hint(format!("{hint} --forget"))
            };
            if !there.machines().await.map_err(unknown)?.is_empty() {
                return Err(conflict(
                    format!("cluster `{name}` is in {location}, but the file now puts it elsewhere"),
                    &hint,
                ));
            }
        }
        Ok(())
    }

    pub(super) async fn managed_status(&self) -> Result<Status> {
        let (asked, (cluster, seen)) = (tokio::time::Instant::now(), self.locate().await?);
        cluster.account_managed(seen.state, asked);
        Ok(cluster.with_ray(&seen).await)
    }

    fn check_owner(&self, seen: &Observation, adopt: bool) -> Result<()> {
        self.check_is_of(&self.creator(), seen, adopt)
    }

    /// A record has the account that launched the cluster, and the user may have logged in as another since.
    async fn check_present_owner(&self, seen: &Observation, adopt: bool) -> Result<()> {
        let account = if adopt || self.is_hosted() { None } else { self.site.provider.prepare(true).await.ok() };
        let account = account.and_then(|prepared| prepared.account).map(|account| slug(&account, 63));
        self.check_is_of(&account.unwrap_or_else(|| self.creator()), seen, adopt)
    }

    fn check_is_of(&self, user: &str, seen: &Observation, adopt: bool) -> Result<()> {
        let is_recorded = || {
            self.launcher
                .store
                .record(self.name().as_str())
                .is_ok_and(|found| found.is_some_and(|found| !found.removed))
        };
        if self.is_hosted() {
            // Where the platform keeps no tags, only the record tells.
            let is_own = match seen.tags.contains_key(tags::FORMAT) {
                true => seen.tags.get(tags::CREATOR) == Some(&self.creator()),
                false => is_recorded(),
            };
            return if is_own || !seen.exists() { Ok(()) } else { Err(self.not_adopted()) };
        }
        let creator = seen.tags.get(tags::CREATOR).filter(|creator| !creator.is_empty());
        match creator.filter(|creator| !adopt && slug(creator, 63) != user) {
            Some(owner) => Err(self.made_by(owner)),
            None => Ok(()),
        }
    }

    /// Fails where the cluster exists, and was not made for this job.
    pub(super) fn check_is_managed_for(&self, wanted: &str, seen: &Observation) -> Result<()> {
        // Where the platform keeps no tags, only this computer knows.
        let recorded = self.launcher.store.record(self.name().as_str())?.map(|record| record.applied_digest);
        let made_for = seen.tags.get(tags::RUN).or(recorded.as_ref());
        if seen.exists() && made_for.is_none_or(|word| word != wanted) { Err(self.not_for_run()) } else { Ok(()) }
    }

    /// A line of a plan that is about the whole cluster.
    fn whole(&self, action: &'static str, reason: impl Into<String>) -> Line {
        let nodes = vec![self.name().to_string()];
        Line {
            action,
            node_type: String::new(),
            count: 1,
            reason: reason.into(),
            nodes,
            field: None,
            files: Vec::new(),
        }
    }

    /// Of a cluster that exists.
    fn proposal(&self, plan: &[Line]) -> Proposal {
        let (cluster, provider) = (self.name().to_string(), self.provider().to_owned());
        Proposal { cluster, provider, plan: plan.to_vec(), ..Proposal::default() }
    }

    /// For a plan that ends or restarts the cluster.
    fn destructive_proposal(&self, plan: &[Line], seen: &Observation, interrupted_jobs: Vec<String>) -> Proposal {
        let creator = seen.tags.get(tags::CREATOR).filter(|creator| !creator.is_empty());
        let (location, launched_by) =
            (Some(self.site.spec.location.clone()), creator.map(|name| self.launcher.clean(name)));
        Proposal { location, launched_by, interrupted_jobs, ..self.proposal(plan) }
    }

    fn propose(&self, plan: &[Line]) {
        self.launcher.emit(Event::Plan(self.proposal(plan)));
    }

    /// The log is a convenience, and `down` must work on a full disk.
    fn keep_journal(&self) {
        let _ = self.launcher.store.append_events(self.name().as_str(), &self.launcher.take_journal());
    }
}
