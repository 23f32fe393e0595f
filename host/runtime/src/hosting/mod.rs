//! What a server keeps for each tenant: its quota, its controllers and its audit hook.

pub(crate) mod quota;
pub(crate) mod tasks;

use std::path::Path;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use raylift_core::api::{Error, Result};

use self::quota::QuotaTracker;
use self::tasks::ControllerTasks;
use crate::location::Connector;

/// Is told what the controller of a cluster is about to do, or which limit holds it back.
pub type AuditHook = Box<dyn Fn(&str, Result<String, &Error>) + Send + Sync>;

/// Makes the controller whose files are in a directory.
pub(crate) type ControllerFactory =
    fn(&Connector, &Arc<Hosting>, &Path) -> Result<BoxFuture<'static, ()>>;

pub(crate) struct Hosting {
    pub(crate) quota: Arc<QuotaTracker>,
    pub(crate) controllers: ControllerTasks,
    /// Of its runs.
    pub(crate) watchers: ControllerTasks,
    pub(crate) new_controller: ControllerFactory,
    pub(crate) audit: AuditHook,
}

impl Hosting {
    pub(crate) fn start_controller(
        self: &Arc<Self>,
        connector: &Connector,
        directory: &Path,
    ) -> Result<()> {
        self.controllers.spawn(
            directory,
            (self.new_controller)(connector, self, directory)?,
        );
        Ok(())
    }
}
