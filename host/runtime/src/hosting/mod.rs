//! What a server keeps for each tenant: its quota, its controllers and its audit hook.

pub(crate) mod ledger;
pub(crate) mod quota;
pub(crate) mod requested;
pub(crate) mod tasks;

use std::path::Path;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use raylift_core::api::{Error, Result};
use tokio::sync::Semaphore;

use self::quota::{QuotaTracker, Requester};
use self::tasks::ControllerTasks;
use crate::location::Connector;

pub(crate) const RUNS_ENDING_AT_ONCE: usize = 200;

/// Is told what the controller of a cluster is about to do, or which limit holds it back.
pub type AuditHook = Arc<dyn Fn(&str, Result<String, &Error>) + Send + Sync>;

/// Makes the controller whose files are in a directory.
pub(crate) type ControllerFactory =
    fn(&Connector, &Arc<Hosting>, &Path) -> Result<BoxFuture<'static, ()>>;

#[derive(Clone)]
pub(crate) struct Hosting {
    /// None where the server acts by itself.
    pub(crate) requester: Option<Requester>,
    pub(crate) quota: Arc<QuotaTracker>,
    pub(crate) controllers: Arc<ControllerTasks>,
    /// Of its runs.
    pub(crate) watchers: Arc<ControllerTasks>,
    /// A run holds a permit while it collects its results or removes its cluster, which take the most memory.
    pub(crate) ending_runs: Arc<Semaphore>,
    pub(crate) new_controller: ControllerFactory,
    pub(crate) audit: AuditHook,
}

impl Hosting {
    pub(crate) fn on_behalf_of(&self, requester: Option<Requester>) -> Arc<Self> {
        Arc::new(Self {
            requester,
            ..self.clone()
        })
    }

    pub(crate) fn start_controller(&self, connector: &Connector, directory: &Path) -> Result<()> {
        self.controllers.spawn(
            directory,
            (self.new_controller)(connector, &self.on_behalf_of(None), directory)?,
        );
        Ok(())
    }
}
