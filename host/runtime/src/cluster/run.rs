//! `up` and `down`: the loop, with a goal.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use raylift_core::config::references::secrets_in;
use raylift_core::plan::{Desired, Goal, Line, Restart};
use serde::Serialize;

use super::converge::{Converge, Outcome};
use super::memory::Memory;
use super::{Cluster, Open, Purpose, Status, prepare};
use crate::node::mounts::{self, Mount};
use crate::{Error, ErrorKind, Result, files, secrets};

/// Puts a yes-or-no question to the user. It may block.
pub type Confirm = Arc<dyn Fn(&str) -> Result<bool> + Send + Sync>;

#[derive(Clone, Default)]
pub struct UpOptions {
    pub dry_run: bool,
    pub restart: Restart,
    pub rerun_setup: bool,
    /// Leave to change a cluster that another user made.
    pub adopt: bool,
    pub interrupt_jobs: bool,
    /// Leave to undo what was applied from another computer.
    pub overwrite: bool,
    pub normal_shells: bool,
    pub disable_usage_stats: bool,
    /// With none, the answer is yes.
    pub confirm: Option<Confirm>,
}

#[derive(Clone, Default)]
pub struct DownOptions {
    pub dry_run: bool,
    pub workers_only: bool,
    /// Implies `workers_only`, since workers are of no use without their head.
    pub keep_min_workers: bool,
    pub adopt: bool,
    /// Drop the record even where something could not be reached.
    pub forget: bool,
    pub confirm: Option<Confirm>,
}

/// What `up` did, or with a dry run would do.
#[derive(Debug, Serialize)]
pub struct Summary {
    pub name: String,
    pub changed: bool,
    pub plan: Vec<Line>,
    pub address: Option<String>,
    pub dashboard: Option<String>,
    pub status: Status,
}

/// What `down` did.
#[derive(Debug, Serialize)]
pub struct Removal {
    pub name: String,
    pub changed: bool,
    pub plan: Vec<Line>,
    /// False where `forget` gave up on something.
    pub complete: bool,
    /// Every location that was searched.
    pub searched: Vec<String>,
}

/// What the loop and its tasks share.
pub(super) struct Run {
    pub(super) cluster: Cluster,
    pub(super) desired: Desired,
    pub(super) options: UpOptions,
    pub(super) mounts: Vec<Mount>,
    pub(super) memory: Mutex<Memory>,
    /// Tells this run's marks on the nodes from an earlier one's.
    pub(super) nonce: String,
}

impl Run {
    pub(super) fn new(cluster: &Cluster, desired: Desired, options: UpOptions, mounts: Vec<Mount>) -> Arc<Self> {
        Arc::new(Self {
            cluster: cluster.clone(),
            desired,
            options,
            mounts,
            memory: Mutex::default(),
            nonce: files::random_hex::<6>(),
        })
    }

    pub(super) fn is_up(&self) -> bool {
        matches!(self.desired.goal, Goal::Up { .. })
    }
}

impl Cluster {
    pub(super) fn mounts(&self) -> Result<Vec<Mount>> {
        mounts::scan(self.config(), |typed| self.site.spec.path(&self.launcher.env, typed))
    }

    pub(super) fn secret_names(&self) -> BTreeSet<String> {
        secrets_in(self.config().json(), "").into_iter().map(|(_, name)| name).collect()
    }

    /// Fails before anything is made, and not halfway through a node's set-up.
    pub(super) fn check_secrets(&self) -> Result<()> {
        self.secret_names()
            .iter()
            .try_for_each(|name| self.launcher.secret(name).map(drop).ok_or_else(|| secrets::missing(name)))
    }

    /// Makes the cluster match its file. On one that does, it changes nothing.
    pub async fn up(&self, options: &UpOptions) -> Result<Summary> {
        let mut outcome = self.converge_up(options.clone()).await?;
        if let (true, Some(entry)) = (outcome.contradicted, &self.cache_entry) {
            self.launcher.note("the provider contradicts the config cache, so the cluster is prepared again");
            files::optional(fs_err::remove_file(entry))?;
            let open = Open { purpose: Purpose::Launch, no_config_cache: true, ..Open::default() };
            let (site, cache_entry) =
                prepare::prepare(&self.launcher, self.site.spec.clone(), self.site.given.clone(), &open).await?;
            let again = Self { site: Arc::new(site), cache_entry, ..self.clone() }
                .converge_up(UpOptions { confirm: None, ..options.clone() })
                .await?;
            outcome = Outcome { plan: outcome.plan, changed: true, ..again };
        }
        let view = outcome.view?;
        let status = self.report(&view).await;
        Ok(Summary {
            name: self.name().to_string(),
            changed: outcome.changed,
            plan: outcome.plan,
            address: status.address.clone(),
            dashboard: status.dashboard.clone(),
            status,
        })
    }

    async fn converge_up(&self, options: UpOptions) -> Result<Outcome> {
        let cluster = self.clone();
        let scan = move || {
            cluster.mounts().and_then(|mounts| Ok((mounts::digest_of(&mounts, &cluster.launcher.env.dirs)?, mounts)))
        };
        let (digest, mounts) = files::in_background(scan).await?;
        let desired = self.desired(Goal::Up { restart: options.restart, rerun_setup: options.rerun_setup }, &digest);
        let elsewhere = self.recorded_sites(true, false)?;
        Ok(Converge::new(Run::new(self, desired, options, mounts), elsewhere).finish().await)
    }

    /// Removes the cluster from every place in which it has been. It needs no local write.
    pub async fn down(&self, options: &DownOptions) -> Result<Removal> {
        let (launcher, name) = (&self.launcher, self.name().as_str());
        let goal = if options.workers_only || options.keep_min_workers {
            Goal::Shrink { keep_min: options.keep_min_workers }
        } else {
            Goal::Down
        };
        let leave = UpOptions {
            dry_run: options.dry_run,
            adopt: options.adopt,
            confirm: options.confirm.clone(),
            ..UpOptions::default()
        };
        let elsewhere = launcher.tolerate(self.recorded_sites(false, true)).unwrap_or_default();
        let outcome =
            Converge::new(Run::new(self, self.desired(goal, ""), leave, Vec::new()), elsewhere).finish().await;

        let declined = |error: &Error| matches!(error.kind, ErrorKind::Cancelled | ErrorKind::Usage);
        let done = outcome.view.as_ref().map_or_else(|error| options.forget && !declined(error), |_| true);
        // A record of this name may be of a cluster on another provider.
        let recorded = launcher
            .store
            .record(name)
            .ok()
            .flatten()
            .is_some_and(|record| record.spec.plugin == self.provider() && !record.removed);
        if done && recorded && goal == Goal::Down && !options.dry_run {
            launcher.tolerate(launcher.store.forget(name).and_then(|()| self.forget_local_token()));
        }
        let complete = outcome.view.is_ok();
        match outcome.view {
            Err(error) if done => {
                launcher.warn(format!("forgot the cluster, but some of it may still be running: {error}"), None)
            }
            other => drop(other?),
        }
        Ok(Removal {
            name: name.to_owned(),
            changed: outcome.changed,
            plan: outcome.plan,
            complete,
            searched: outcome.searched,
        })
    }
}
