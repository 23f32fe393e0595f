//! What `up`, `down`, `stop` and `start` take and give.

use raylift_core::plan::{Line, Restart};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Confirm, ProtectedWork, Status};
use crate::spec::SavedFlags;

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
    /// Ask only about a plan that ends, replaces or restarts something.
    pub asks_only_if_destructive: bool,
    /// With none, the answer is yes.
    pub confirm: Option<Confirm>,
}

impl UpOptions {
    pub(super) fn with(self, SavedFlags { normal_shells, disable_usage_stats }: SavedFlags) -> Self {
        Self { normal_shells, disable_usage_stats: disable_usage_stats || self.disable_usage_stats, ..self }
    }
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
    pub spare: ProtectedWork,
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
