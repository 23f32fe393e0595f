//! Giving a running cluster work: jobs, and requests for resources. These take no lock.

use raylift_core::plan::MachineState;
use raylift_core::scale::Resources;

use super::Cluster;
use super::head::running_ports;
use super::observe::{Found, Look, View};
use crate::ray::dashboard::Dashboard;
use crate::ray::jobs::Jobs;
use crate::{Error, ErrorKind, Result};

impl Cluster {
    pub(super) fn not_running(&self) -> Error {
        Error::new(ErrorKind::NotFound, format!("cluster `{}` is not running", self.name()))
            .hint("start it with `raylift up`, given the same file or name")
    }

    pub(super) fn running_head<'a>(&self, view: &'a View) -> Result<&'a Found> {
        match view.head().ok_or_else(|| self.not_running())? {
            (node, found) if node.state == MachineState::Running => Ok(found),
            (node, _) => {
                let why = node.reason.as_deref().unwrap_or("it is not running");
                Err(Error::new(ErrorKind::NodeFailed, format!("node `head` is not available: {why}")))
            }
        }
    }

    /// Ray's Jobs API. Each request opens its own way to the head.
    pub async fn jobs(&self) -> Result<Jobs> {
        let view = self.observe(&Look { head_only: true, skip_ray: true, ..Look::default() }).await?;
        let head = self.running_head(&view)?.clone();
        let token = self.read_head(head.shell(0).as_ref(), false).await?.token;
        let cluster = self.clone();
        let dial = move || {
            let (cluster, head) = (cluster.clone(), head.clone());
            Box::pin(async move {
                let (machine, port) = (&head.machine, running_ports(cluster.config(), &head.machine).dashboard);
                cluster.dial(machine, head.shell(0).as_ref(), port, machine.dashboard.as_ref()).await
            }) as _
        };
        Ok(Jobs { launcher: self.launcher.clone(), dashboard: Dashboard { dial: Box::new(dial), token } })
    }

    /// Keeps the cluster large enough for these bundles, each so many times, until the next request.
    pub async fn request_resources(&self, bundles: Vec<(Resources, u64)>) -> Result<()> {
        let view = self.observe(&Look { head_only: true, ..Look::default() }).await?;
        self.running_head(&view)?;
        let silent = || {
            let why = view.observed.ray_trouble.as_deref().unwrap_or("Ray is not running on the head");
            Error::new(ErrorKind::NodeFailed, why)
        };
        view.gcs.as_ref().ok_or_else(silent)?.set_floor(bundles).await?;
        if !view.observed.controller_runs {
            self.launcher
                .warn("no controller is at work, so nothing acts on the request", Some("see `raylift status`"));
        }
        Ok(())
    }
}
