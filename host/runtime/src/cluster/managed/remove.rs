//! `down` and `stop` for a managed cluster.

use raylift_core::plan::{ClusterState, Line};

use super::up::UNIT;
use crate::cluster::lifecycle::MAY_BE_RUNNING;
use crate::cluster::question::{Question, ask};
use crate::cluster::wait::Poller;
use crate::cluster::{Cluster, DownOptions, Removal};
use crate::event::Event;
use crate::plugin::managed::Observation;
use crate::{Error, ErrorKind, Result};

impl Cluster {
    fn removal(&self, plan: Vec<Line>, changed: bool, complete: bool) -> Removal {
        Removal {
            name: self.name().to_string(),
            changed,
            plan,
            complete,
            searched: vec![self.site.spec.location.clone()],
        }
    }

    /// Shows the plan, and fails without leave. Says whether to go on.
    async fn may_end(&self, plan: &[Line], seen: &Observation, options: &DownOptions, verb: &str) -> Result<bool> {
        let interrupted_jobs = self.running_jobs(seen).await;
        self.launcher.emit(Event::Plan(self.destructive_proposal(plan, seen, interrupted_jobs)));
        if options.dry_run {
            self.launcher.tolerate(self.check_present_owner(seen, options.adopt).await);
            return Ok(false);
        }
        self.check_present_owner(seen, options.adopt).await?;
        ask(options.confirm.as_ref(), Question::new(format!("{verb} cluster `{}`?", self.name()), []))
            .await
            .map(|()| true)
    }

    pub(in crate::cluster) async fn until_state(&self, wanted: ClusterState) -> Result<()> {
        let mut vigil = Poller::new(self, Some(self.config().raylift.boot_timeout()));
        loop {
            let seen = self.site.provider.observe_again().await?;
            // A stopped one may still have nodes on their way out.
            if !seen.exists() || (seen.state == wanted && seen.nodes.is_empty()) {
                return Ok(());
            }
            vigil.rest(seen.state, seen.reason.as_deref()).await?;
        }
    }

    pub(in crate::cluster) async fn managed_stop(&self, options: &DownOptions) -> Result<Removal> {
        let _lock = self.lock_unless(options.dry_run).await?;
        let (cluster, seen) = self.locate().await?;
        // The platform may not yet show the start that an interrupted `up` has asked for.
        let is_settled = self.launcher.store.intents(self.name().as_str()).unwrap_or_default().is_empty();
        if !seen.exists() || (seen.state == ClusterState::Stopped && seen.nodes.is_empty() && is_settled) {
            return Ok(cluster.removal(Vec::new(), false, true));
        }
        let plan = vec![self.whole("power-off", "its nodes end, and its settings are kept")];
        let goes_on = cluster.may_end(&plan, &seen, options, "Stop").await?;
        if goes_on {
            cluster.site.provider.power(false, &[]).await?;
            cluster.until_state(ClusterState::Stopped).await?;
            self.launcher.tolerate(self.launcher.store.settle(self.name().as_str(), &[UNIT.into()]));
            self.keep_journal();
        }
        Ok(cluster.removal(plan, goes_on, true))
    }

    async fn remove_whole(&self, options: &DownOptions) -> Result<Removal> {
        let _lock = self.lock_unless(options.dry_run).await?;
        let (cluster, seen) = self.locate().await?;
        let plan = Vec::from_iter(
            seen.exists().then(|| self.whole("terminate", format!("in {}", cluster.site.spec.location))),
        );
        let goes_on =
            if seen.exists() { cluster.may_end(&plan, &seen, options, "Remove").await? } else { !options.dry_run };
        if goes_on {
            let gone = async {
                cluster.site.provider.delete().await?;
                cluster.until_state(ClusterState::Absent).await
            };
            gone.await.map_err(|error| error.context(MAY_BE_RUNNING))?;
            // The record may be of another cluster of this name, which is still in its own place.
            let record = self.launcher.store.record(self.name().as_str()).ok().flatten();
            let is_own =
                !seen.exists() || record.is_none_or(|record| record.spec.location == cluster.site.spec.location);
            if is_own {
                self.launcher.tolerate(self.forget().and_then(|()| self.forget_client()));
            }
            if seen.exists() {
                self.keep_journal();
            }
        }
        Ok(cluster.removal(plan, goes_on && seen.exists(), true))
    }

    pub(in crate::cluster) async fn managed_down(&self, options: &DownOptions) -> Result<Removal> {
        if options.workers_only || options.keep_min_workers {
            let message = format!("`{}` keeps the workers that the file asks for", self.provider());
            return Err(
                Error::new(ErrorKind::Usage, message).hint("lower `min_workers` and `max_workers`, and run `up`")
            );
        }
        match self.remove_whole(options).await {
            Err(error) if options.gives_up_after(&error) => {
                self.launcher.tolerate(self.forget().and_then(|()| self.forget_client()));
                self.warn_of_giving_up(&error);
                Ok(self.removal(Vec::new(), false, false))
            }
            outcome => outcome,
        }
    }
}
