//! What one run of the loop works from.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use raylift_core::config::references::secrets_in;
use raylift_core::plan::{Desired, Goal};
use raylift_core::shell::under_home;

use super::memory::Memory;
use super::{Cluster, UpOptions};
use crate::launcher::lock;
use crate::node::docker;
use crate::node::mounts::{self, Mount};
use crate::spec::{KeptFlags, Spec};
use crate::{Result, files, secrets};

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

    /// What is kept of it for later commands.
    pub(super) fn spec(&self) -> Spec {
        let UpOptions { normal_shells, disable_usage_stats, .. } = self.options;
        Spec { flags: KeptFlags { normal_shells, disable_usage_stats }, ..self.cluster.site.spec.clone() }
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
}
