//! What one run of the loop works from.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use raylift_core::config::controller::Autoscaler;
use raylift_core::config::references::secrets_in;
use raylift_core::plan::{Desired, Goal, Line, Plan};
use raylift_core::shell::under_home;
use raylift_core::transfer::FileChange;

use super::memory::PendingChanges;
use super::{Cluster, UpOptions};
use crate::launcher::lock;
use crate::node::docker;
use crate::node::mounts::{self, Mount};
use crate::node::transfer::{UploadOptions, pristine_directory};
use crate::spec::{ClusterSpec, SavedFlags};
use crate::{Result, files, secrets};

/// The mounted files at one time.
#[derive(Default)]
pub(super) struct MountScan {
    pub(super) mounts: Vec<Mount>,
    pub(super) digest: String,
}

/// What the loop and its tasks share.
pub(super) struct Reconciliation {
    pub(super) cluster: Cluster,
    pub(super) desired: Desired,
    pub(super) options: UpOptions,
    pub(super) scan: Mutex<Arc<MountScan>>,
    pub(super) memory: Mutex<PendingChanges>,
    /// Held while the controller is armed, and true once that has gone well.
    pub(super) arming: Arc<tokio::sync::Mutex<bool>>,
    /// Tells this run's marks on the nodes from an earlier one's.
    pub(super) nonce: String,
    /// By node, what copying the mounts would do besides replacing raylift's own files.
    pub(super) file_changes: Mutex<HashMap<String, Vec<FileChange>>>,
    /// This run has updated the head's untouched copy of the mounts.
    pub(super) has_pristine_copies: AtomicBool,
    /// The public key of the controller on the head, once it has been seen.
    pub(super) controller_key: Mutex<Option<String>>,
}

impl Reconciliation {
    pub(super) fn new(cluster: &Cluster, desired: Desired, options: UpOptions, scan: MountScan) -> Arc<Self> {
        Arc::new(Self {
            cluster: cluster.clone(),
            desired,
            options,
            scan: Mutex::new(Arc::new(scan)),
            memory: Mutex::default(),
            arming: Arc::default(),
            nonce: files::random_hex::<6>(),
            file_changes: Mutex::default(),
            has_pristine_copies: AtomicBool::new(false),
            controller_key: Mutex::default(),
        })
    }

    /// The plan as it is shown.
    pub(super) fn lines(&self, plan: &Plan) -> Vec<Line> {
        let (mut lines, changes) = (plan.lines(), lock(&self.file_changes));
        for line in &mut lines {
            let files: BTreeSet<_> = line.nodes.iter().filter_map(|node| changes.get(node)).flatten().collect();
            line.files = files.into_iter().cloned().collect();
        }
        lines
    }

    pub(super) fn upload_options(&self) -> UploadOptions {
        let from_head = self.cluster.site.spec.on_head.as_ref().is_some_and(|head| head.pristine.is_none());
        UploadOptions { removes: true, overwrites: false, from_head }
    }

    pub(super) fn is_up(&self) -> bool {
        matches!(self.desired.goal, Goal::Up { .. })
    }

    /// Whether it is the controller's own run.
    pub(super) fn keeps(&self) -> bool {
        self.desired.goal == Goal::Autoscale
    }

    pub(super) fn removes(&self) -> bool {
        !self.is_up() && !self.keeps()
    }

    /// Whether a controller would undo what it does.
    pub(super) fn ends_scaling(&self) -> bool {
        self.removes() && self.desired.goal != Goal::Shrink { keep_min: true } && !self.cluster.is_controller
    }

    /// What is kept of it for later commands.
    pub(super) fn spec(&self) -> ClusterSpec {
        let UpOptions { normal_shells, disable_usage_stats, .. } = self.options;
        ClusterSpec { flags: SavedFlags { normal_shells, disable_usage_stats }, ..self.cluster.site.spec.clone() }
    }

    pub(super) fn scan(&self) -> Arc<MountScan> {
        lock(&self.scan).clone()
    }
}

impl Cluster {
    /// Whether the head has an untouched copy of the mounts for new workers. A continuous sync is
    /// a request for the head's own edits.
    pub(super) fn keeps_pristine_copies(&self) -> bool {
        let config = self.config();
        self.autoscaler() == Autoscaler::Head && config.max_workers > 0 && !config.file_mounts_sync_continuously
    }

    pub(super) fn mounts(&self) -> Result<Vec<Mount>> {
        let (config, env) = (self.config(), &self.launcher.env);
        let Some(head) = &self.site.spec.on_head else {
            return mounts::scan(config, |typed| self.site.spec.path(env, typed));
        };
        let in_container = config.recipe(true, &config.head_node_type).container.is_some();
        let mount = |target: &String| {
            let pristine = head.pristine.as_ref().map(|node| env.resolve(&pristine_directory(node, target)));
            let single = pristine.as_ref().map(|directory| files::entries(&directory.with_added_extension("file")));
            let path = match under_home(target) {
                _ if let Some(path) = single.transpose()?.and_then(|mut files| files.pop()).or(pristine) => path,
                _ if in_container => docker::staging_path(config, target).into(),
                Some(rest) => env.home.join(rest),
                None => PathBuf::from(target),
            };
            Mount::of(config, target, fs_err::canonicalize(&path)?, &path)
        };
        head.mounts.iter().map(mount).collect()
    }

    pub(super) async fn scan(&self) -> Result<MountScan> {
        let cluster = self.clone();
        files::in_background(move || {
            let mut mounts = cluster.mounts()?;
            Ok(MountScan { digest: mounts::read_all(&mut mounts, &cluster.launcher.env.dirs)?, mounts })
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
