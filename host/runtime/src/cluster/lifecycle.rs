//! `up` and `down`: the loop, with a goal.

use std::sync::Arc;

use raylift_core::config::controller::Autoscaler;
use raylift_core::plan::{Desired, Goal};

use super::converge::{Converge, Outcome};
use super::run::{MountScan, Reconciliation};
use super::strays::Strays;
use super::{Cluster, Confirm, DownOptions, OpenOptions, Purpose, Removal, Summary, UpOptions, prepare};
use crate::spec::ClusterSpec;
use crate::{Error, ErrorKind, Result, files, ssh};

pub(super) const MAY_BE_RUNNING: &str = "some of the cluster may still be running";

impl DownOptions {
    /// `forget` does not override a no to the question, or a mistake in the command.
    pub(super) fn gives_up_after(&self, error: &Error) -> bool {
        self.forget && !self.dry_run && !matches!(error.kind, ErrorKind::Cancelled | ErrorKind::Usage)
    }
}

impl Removal {
    pub(super) fn of(cluster: &Cluster, outcome: Outcome) -> Self {
        let Outcome { changed, plan, searched, view, .. } = outcome;
        Self { name: cluster.name().to_string(), changed, plan, complete: view.is_ok(), searched }
    }
}

impl Cluster {
    /// Makes the cluster match its file. On one that does, it changes nothing.
    pub async fn up(&self, options: &UpOptions) -> Result<Summary> {
        self.refuse_namesake().await?;
        if let Some(gone) = self.namesake.as_ref().filter(|_| !options.dry_run) {
            let gone = self.launcher.open_recorded(ClusterSpec::clone(gone)).await?;
            gone.dismiss_here().await.and_then(|()| gone.forget())?;
            return Self { namesake: None, ..self.clone() }.launch(options).await;
        }
        self.launch(options).await
    }

    async fn launch(&self, options: &UpOptions) -> Result<Summary> {
        let summary = self.converge_or_apply(options).await;
        // What `prepare` started is of no use without a node.
        if summary.is_err() && !options.dry_run && self.site.spec.is_volatile() && !self.exists().await.unwrap_or(true)
        {
            self.launcher.tolerate(self.clear_trees().await);
        }
        summary
    }

    pub(super) async fn clear_trees(&self) -> Result<()> {
        self.site.powers.forest.clear().await
    }

    async fn converge_or_apply(&self, options: &UpOptions) -> Result<Summary> {
        self.refuse_if_moved().await?;
        if self.is_managed() {
            return self.managed_up(options).await;
        } else if options.no_wait {
            self.require_controller("`--no-wait`")?;
        }
        let mut outcome = self.converge_up(options.clone()).await?;
        if outcome.contradicted
            && let Some(prepared) = self.prepared_again(Purpose::Launch, options.confirm.clone()).await?
        {
            let again = prepared.converge_up(UpOptions { asks_only_if_destructive: true, ..options.clone() }).await?;
            outcome = Outcome { plan: outcome.plan, changed: true, ..again };
        }
        Ok(Summary::new(outcome.changed, outcome.plan, self.report(&outcome.view?).await))
    }

    /// For a provider that has contradicted `prepare`. None where its result cannot have gone stale.
    pub(super) async fn prepared_again(&self, purpose: Purpose, confirm: Option<Confirm>) -> Result<Option<Self>> {
        if let Some(entry) = &self.cache_entry {
            self.launcher.note("the provider contradicts the config cache, so the cluster is prepared again");
            files::optional(fs_err::remove_file(entry))?;
        } else if !self.site.spec.is_volatile() {
            return Ok(None);
        }
        let open = OpenOptions { purpose, confirm, no_config_cache: true, ..OpenOptions::default() };
        let (site, cache_entry) =
            prepare::prepare(&self.launcher, self.site.spec.clone(), self.site.given.clone(), &open).await?;
        Ok(Some(Self { site: Arc::new(site), cache_entry, ..self.clone() }))
    }

    /// What was last applied from this computer. A record of this name may be of a cluster on another provider.
    pub(super) fn recorded(&self) -> Option<ClusterSpec> {
        let record = self.launcher.store.record(self.name().as_str()).ok().flatten();
        record
            .filter(|record| record.spec.plugin == self.provider() && !record.removed && self.namesake.is_none())
            .map(|record| record.spec)
    }

    async fn converge_up(&self, mut options: UpOptions) -> Result<Outcome> {
        options.disable_usage_stats |= self.recorded().is_some_and(|spec| spec.flags.disable_usage_stats);
        let scan = self.scan().await?;
        let goal = Goal::Up { restart: options.restart, rerun_setup: options.rerun_setup };
        // Before it is set up, a worker has the controller's own key only if the controller has created it.
        let controller_creates =
            options.no_wait && self.site.installs_controller_key() && self.autoscaler() == Autoscaler::Head;
        let no_wait = options.no_wait && !controller_creates;
        let desired = Desired { no_wait, controller_creates, ..self.desired(goal, &scan.digest) };
        let elsewhere = self.recorded_sites(true, false)?;
        Ok(self
            .while_in_use(Converge::new(Reconciliation::new(self, desired, options, scan), elsewhere).finish())
            .await)
    }

    /// The loop for a goal that only takes away.
    pub(super) fn ending(&self, goal: Goal, options: &DownOptions) -> Converge {
        let leave = UpOptions {
            dry_run: options.dry_run,
            adopt: options.adopt,
            confirm: options.confirm.clone(),
            ..UpOptions::default()
        };
        let places = if goal == Goal::Stop { Ok(Vec::new()) } else { self.other_places(false, true) };
        let (mut elsewhere, mut unsearched) = (Vec::new(), None);
        for (spec, vacated) in self.launcher.tolerate(places).unwrap_or_default() {
            let context = format!("cannot search {}, where the cluster was before", spec.location);
            match self.site_at(spec, vacated).map_err(|error| error.context(context)) {
                Ok(site) => elsewhere.extend((!site.is_managed()).then_some(site)),
                Err(error) if goal == Goal::Down && !vacated && !options.dry_run => unsearched = Some(error),
                Err(error) => self.launcher.warn(&error.message, None),
            }
        }
        let mut converge =
            Converge::new(Reconciliation::new(self, self.desired(goal, ""), leave, MountScan::default()), elsewhere);
        converge.unsearched = unsearched;
        converge
    }

    pub(super) fn forget(&self) -> Result<()> {
        let (store, name) = (&self.launcher.store, self.name().as_str());
        self.recorded().map_or(Ok(()), |_| {
            store.forget(name)?;
            self.launcher.release(name)?;
            if self.is_hosted() {
                files::optional(fs_err::remove_dir_all(ssh::pins(
                    &self.launcher.env,
                    self.provider(),
                    &self.site.powers.login,
                )))?;
            }
            self.forget_local_token()
        })
    }

    pub(super) fn warn_of_giving_up(&self, error: &Error) {
        let is_said = error.message.starts_with(MAY_BE_RUNNING);
        let error = if is_said { error.clone() } else { error.clone().context(MAY_BE_RUNNING) };
        self.launcher.warn(format!("the record is dropped, but {}", error.message), None);
    }

    /// Removes the cluster from every place in which it has been. It needs no local write.
    pub async fn down(&self, options: &DownOptions) -> Result<Removal> {
        self.require_idle(&options.spare).await?;
        if self.is_managed() {
            return self.managed_down(options).await;
        }
        let launcher = &self.launcher;
        let goal = if options.workers_only || options.keep_min_workers {
            Goal::Shrink { keep_min: options.keep_min_workers }
        } else {
            Goal::Down
        };
        let mut ending = self.ending(goal, options);
        let strays = self.find_strays(&ending.elsewhere).await;
        let strays = strays.unwrap_or_else(|error| {
            let error = error.context("cannot look for the cluster's machines in other places");
            if error.may_pass() && goal == Goal::Down && !options.dry_run {
                ending.unsearched = Some(error);
            } else {
                launcher.warn(&error.message, None);
            }
            Strays::default()
        });
        ending.elsewhere.extend(strays.sites);
        let outcome = ending.finish().await;
        if let (Some(location), Ok(_)) = (strays.namesakes.first(), &outcome.view) {
            let message = format!("you have a cluster `{}` at {location}, where this file does not look", self.name());
            let hint = "it was left running; to remove it, put those settings under `provider` and run `down` again";
            if !strays.has_head {
                return Err(Error::new(ErrorKind::Conflict, message).hint(hint));
            }
            launcher.warn(message, Some(hint));
        }
        let failure = outcome.view.as_ref().err();
        if let Some(error) = failure.filter(|error| goal != Goal::Down || !options.gives_up_after(error)) {
            return Err(error.clone());
        }
        if goal == Goal::Down && !options.dry_run {
            launcher.tolerate(self.dismiss_here().await);
            launcher.tolerate(self.forget());
        }
        if let (Ok(view), Goal::Shrink { keep_min: false }, false) = (&outcome.view, goal, options.dry_run)
            && self.pause_controller(view, goal).await
        {
            launcher.note("the controller adds no worker until the next `up`");
        }
        failure.into_iter().for_each(|error| self.warn_of_giving_up(error));
        Ok(Removal::of(self, outcome))
    }
}
