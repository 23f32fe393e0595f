//! Changing a cluster's machines: observe, plan, act, and again.
//!
//! [`executor`] runs a plan's steps as tasks. [`up`], [`teardown`] and [`autoscale`] each have their own loop and
//! state around it.

mod approval;
pub(crate) mod autoscale;
mod bundle;
mod colleagues;
mod controller_key;
pub(crate) mod create;
mod environment;
pub(crate) mod executor;
mod failures;
mod foreground;
mod install;
mod power;
mod progress;
mod records;
pub(crate) mod remove;
mod start;
mod start_env;
pub(crate) mod teardown;
pub(crate) mod up;
mod update;
mod waits;

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use raylift_core::api::UpRequest;
use raylift_core::plan::{Desired, Goal, Line, Plan};
use raylift_core::transfer::FileChange;
use raylift_remote::node::spread::SharedSpread;
use raylift_remote::node::transfer::UploadOptions;
use raylift_sys::{files, lock};

use self::environment::SharedEnvironment;
use crate::cluster::Cluster;
use crate::confirm::Confirm;
use crate::machines::mounts::MountScan;
use crate::machines::pending::PendingChanges;
use crate::python::UvFinder;
use crate::spec::{ClusterSpec, SavedFlags};

/// What the loop and its tasks share.
pub(crate) struct Reconciliation {
    pub(crate) cluster: Cluster,
    pub(crate) desired: Desired,
    pub(crate) options: UpRequest,
    /// With none, the answer is yes.
    pub(crate) confirm: Option<Confirm>,
    pub(crate) scan: Mutex<Arc<MountScan>>,
    pub(crate) pending: Mutex<PendingChanges>,
    /// Held while the controller is installed, and true once that has gone well.
    pub(crate) installing: Arc<tokio::sync::Mutex<bool>>,
    /// Tells this run's marks on the nodes from an earlier one's.
    pub(crate) nonce: String,
    /// By node, what copying the mounts would do besides replacing raylift's own files.
    pub(crate) file_changes: Mutex<HashMap<String, Vec<FileChange>>>,
    /// This run has updated the head's untouched copy of the mounts.
    pub(crate) has_pristine_copies: AtomicBool,
    /// The public key of the controller on the head, once it has been seen.
    pub(crate) controller_key: Mutex<Option<String>>,
    environment: SharedEnvironment,
    spread: SharedSpread,
    /// What stays on the hosts that this run has given back.
    pub(crate) left_behind: Mutex<BTreeSet<String>>,
    /// Held while a worker's job files are copied to the head.
    saving_job_files: tokio::sync::Mutex<()>,
}

impl Reconciliation {
    pub(crate) fn new(
        cluster: &Cluster,
        desired: Desired,
        options: UpRequest,
        confirm: Option<Confirm>,
        scan: MountScan,
    ) -> Arc<Self> {
        Arc::new(Self {
            cluster: cluster.clone(),
            desired,
            options,
            confirm,
            scan: Mutex::new(Arc::new(scan)),
            pending: Mutex::default(),
            installing: Arc::default(),
            nonce: files::random_hex::<6>(),
            file_changes: Mutex::default(),
            has_pristine_copies: AtomicBool::new(false),
            controller_key: Mutex::default(),
            environment: SharedEnvironment::new(UvFinder::new(
                cluster.env.clone(),
                cluster.connector.catalog().network,
            )),
            spread: SharedSpread::default(),
            left_behind: Mutex::default(),
            saving_job_files: tokio::sync::Mutex::default(),
        })
    }

    /// The plan as it is shown.
    pub(crate) fn lines(&self, plan: &Plan) -> Vec<Line> {
        let (mut lines, changes) = (plan.lines(), lock(&self.file_changes));
        for line in &mut lines {
            let files: BTreeSet<_> = line
                .nodes
                .iter()
                .filter_map(|node| changes.get(node))
                .flatten()
                .collect();
            line.files = files.into_iter().cloned().collect();
        }
        lines
    }

    pub(crate) fn upload_options(&self) -> UploadOptions {
        let from_head = self
            .cluster
            .location
            .spec
            .on_head
            .as_ref()
            .is_some_and(|head| head.pristine.is_none());
        UploadOptions {
            removes: true,
            overwrites: false,
            from_head,
        }
    }

    pub(crate) fn is_up(&self) -> bool {
        matches!(self.desired.goal, Goal::Up { .. })
    }

    /// Whether it is the controller's own run.
    pub(crate) fn is_autoscaling(&self) -> bool {
        self.desired.goal == Goal::Autoscale
    }

    pub(crate) fn removes(&self) -> bool {
        !self.is_up() && !self.is_autoscaling()
    }

    /// What is kept of it for later commands.
    pub(crate) fn spec(&self) -> ClusterSpec {
        let UpRequest {
            normal_shells,
            one_job,
            disable_usage_stats,
            ..
        } = self.options;
        ClusterSpec {
            flags: SavedFlags {
                one_job,
                normal_shells,
                disable_usage_stats,
            },
            ..self.cluster.location.spec.clone()
        }
    }

    pub(crate) fn scan(&self) -> Arc<MountScan> {
        lock(&self.scan).clone()
    }
}
