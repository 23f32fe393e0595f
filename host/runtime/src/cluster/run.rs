//! `up` and `down`: the loop, with a goal.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use raylift_core::config::references::secrets_in;
use raylift_core::plan::{Desired, Goal, Line, Restart};
use raylift_core::shell::under_home;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::converge::{Converge, Outcome};
use super::memory::Memory;
use super::{Cluster, Open, Purpose, Status, prepare};
use crate::launcher::lock;
use crate::node::docker;
use crate::node::mounts::{self, Mount};
use crate::{Error, ErrorKind, Result, files, secrets, ssh};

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
    /// Leave to restart a managed cluster that differs from its file.
    pub update: bool,
    /// Leave to undo what was applied from another computer.
    pub overwrite: bool,
    pub normal_shells: bool,
    pub disable_usage_stats: bool,
    /// Return once the head runs, and leave the workers to the controller.
    pub no_wait: bool,
    /// A word of the caller's, with which a new cluster is marked. One that has another is a conflict.
    pub made_for: Option<String>,
    /// The cluster is for one job, and removes itself if it is left idle.
    pub one_job: bool,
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
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Summary {
    pub name: String,
    pub changed: bool,
    pub plan: Vec<Line>,
    pub address: Option<String>,
    pub dashboard: Option<String>,
    pub status: Status,
}

impl Summary {
    pub(super) fn new(changed: bool, plan: Vec<Line>, status: Status) -> Self {
        let (name, address, dashboard) = (status.name.clone(), status.address.clone(), status.dashboard.clone());
        Self { name, changed, plan, address, dashboard, status }
    }
}

/// What `down` or `stop` did.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Removal {
    pub name: String,
    pub changed: bool,
    pub plan: Vec<Line>,
    /// False where `forget` gave up on something.
    pub complete: bool,
    /// Every location that was searched.
    pub searched: Vec<String>,
}

impl Removal {
    pub(super) fn of(cluster: &Cluster, outcome: Outcome) -> Self {
        let Outcome { changed, plan, searched, view, .. } = outcome;
        Self { name: cluster.name().to_string(), changed, plan, complete: view.is_ok(), searched }
    }
}

/// The mounted files at one time.
#[derive(Default)]
pub(super) struct Scan {
    pub(super) mounts: Vec<Mount>,
    pub(super) digest: String,
}

/// What the loop and its tasks share.
pub(super) struct Run {
    pub(super) cluster: Cluster,
    pub(super) desired: Desired,
    pub(super) options: UpOptions,
    pub(super) scan: Mutex<Arc<Scan>>,
    pub(super) memory: Mutex<Memory>,
    /// Held while the controller is armed, and true once that has gone well.
    pub(super) arming: Arc<tokio::sync::Mutex<bool>>,
    /// Tells this run's marks on the nodes from an earlier one's.
    pub(super) nonce: String,
}

impl Run {
    pub(super) fn new(cluster: &Cluster, desired: Desired, options: UpOptions, scan: Scan) -> Arc<Self> {
        Arc::new(Self {
            cluster: cluster.clone(),
            desired,
            options,
            scan: Mutex::new(Arc::new(scan)),
            memory: Mutex::default(),
            arming: Arc::default(),
            nonce: files::random_hex::<6>(),
        })
    }

    pub(super) fn is_up(&self) -> bool {
        matches!(self.desired.goal, Goal::Up { .. })
    }

    /// Whether it is the controller's own run.
    pub(super) fn keeps(&self) -> bool {
        self.desired.goal == Goal::Keep
    }

    pub(super) fn removes(&self) -> bool {
        !self.is_up() && !self.keeps()
    }

    /// Whether a controller would undo what it does.
    pub(super) fn ends_scaling(&self) -> bool {
        self.removes() && self.desired.goal != Goal::Shrink { keep_min: true } && !self.cluster.is_controller
    }

    pub(super) fn scan(&self) -> Arc<Scan> {
        lock(&self.scan).clone()
    }
}

impl Cluster {
    pub(super) fn mounts(&self) -> Result<Vec<Mount>> {
        let (config, env) = (self.config(), &self.launcher.env);
        let Some(head) = &self.site.spec.on_head else {
            return mounts::scan(config, |typed| self.site.spec.path(env, typed));
        };
        let in_container = config.recipe(true, &config.head_node_type).container.is_some();
        let mount = |target: &String| {
            let path = match under_home(target) {
                _ if in_container => docker::staging_path(config, target).into(),
                Some(rest) => env.home.join(rest),
                None => PathBuf::from(target),
            };
            Mount::of(config, target, fs_err::canonicalize(&path)?, &path)
        };
        head.mounts.iter().map(mount).collect()
    }

    pub(super) async fn scan(&self) -> Result<Scan> {
        let cluster = self.clone();
        files::in_background(move || {
            let mounts = cluster.mounts()?;
            Ok(Scan { digest: mounts::digest_of(&mounts, &cluster.launcher.env.dirs)?, mounts })
        })
        .await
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
            && let Some(prepared) = self.prepared_again(Purpose::Launch).await?
        {
            let again = prepared.converge_up(UpOptions { confirm: None, ..options.clone() }).await?;
            outcome = Outcome { plan: outcome.plan, changed: true, ..again };
        }
        Ok(Summary::new(outcome.changed, outcome.plan, self.report(&outcome.view?).await))
    }

    /// For a provider that has contradicted `prepare`. None where its result cannot have gone stale.
    pub(super) async fn prepared_again(&self, purpose: Purpose) -> Result<Option<Self>> {
        if let Some(entry) = &self.cache_entry {
            self.launcher.note("the provider contradicts the config cache, so the cluster is prepared again");
            files::optional(fs_err::remove_file(entry))?;
        } else if !self.site.spec.is_volatile() {
            return Ok(None);
        }
        let open = Open { purpose, no_config_cache: true, ..Open::default() };
        let (site, cache_entry) =
            prepare::prepare(&self.launcher, self.site.spec.clone(), self.site.given.clone(), &open).await?;
        Ok(Some(Self { site: Arc::new(site), cache_entry, ..self.clone() }))
    }

    async fn converge_up(&self, options: UpOptions) -> Result<Outcome> {
        let scan = self.scan().await?;
        let goal = Goal::Up { restart: options.restart, rerun_setup: options.rerun_setup };
        let desired = Desired { no_wait: options.no_wait, ..self.desired(goal, &scan.digest) };
        let elsewhere = self.recorded_sites(true, false)?;
        Ok(self.while_in_use(Converge::new(Run::new(self, desired, options, scan), elsewhere).finish()).await)
    }

    /// The loop for a goal that only takes away.
    pub(super) fn ending(&self, goal: Goal, options: &DownOptions) -> Converge {
        let leave = UpOptions {
            dry_run: options.dry_run,
            adopt: options.adopt,
            confirm: options.confirm.clone(),
            ..UpOptions::default()
        };
        let elsewhere = if goal == Goal::Stop { Ok(Vec::new()) } else { self.recorded_sites(false, true) };
        let elsewhere = self.launcher.tolerate(elsewhere).unwrap_or_default();
        Converge::new(Run::new(self, self.desired(goal, ""), leave, Scan::default()), elsewhere)
    }

    pub(super) fn forget(&self) -> Result<()> {
        let (store, name) = (&self.launcher.store, self.name().as_str());
        // A record of this name may be of a cluster on another provider.
        let record =
            store.record(name).ok().flatten().filter(|record| record.spec.plugin == self.provider() && !record.removed);
        record.map_or(Ok(()), |_| {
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

    /// Removes the cluster from every place in which it has been. It needs no local write.
    pub async fn down(&self, options: &DownOptions) -> Result<Removal> {
        if self.is_managed() {
            return self.managed_down(options).await;
        }
        let launcher = &self.launcher;
        let goal = if options.workers_only || options.keep_min_workers {
            Goal::Shrink { keep_min: options.keep_min_workers }
        } else {
            Goal::Down
        };
        let outcome = self.ending(goal, options).finish().await;

        let declined = |error: &Error| matches!(error.kind, ErrorKind::Cancelled | ErrorKind::Usage);
        let done = outcome.view.as_ref().map_or_else(|error| options.forget && !declined(error), |_| true);
        if done && goal == Goal::Down && !options.dry_run {
            launcher.tolerate(self.dismiss_here().await);
            launcher.tolerate(self.forget());
        }
        if let (Ok(view), Goal::Shrink { keep_min: false }, false) = (&outcome.view, goal, options.dry_run)
            && self.pause_controller(view).await
        {
            launcher.note("the controller adds no worker until the next `up`");
        }
        match &outcome.view {
            Err(error) if done => {
                launcher.warn(format!("forgot the cluster, but some of it may still be running: {error}"), None)
            }
            other => drop(other.as_ref().map_err(Error::clone)?),
        }
        Ok(Removal::of(self, outcome))
    }
}
