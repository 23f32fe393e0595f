//! Giving a running cluster work: jobs, and requests for resources. These take no lock.

use raylift_core::plan::MachineState;
use raylift_core::scale::Resources;
use raylift_core::tags;

use super::Cluster;
use super::head::running_ports;
use super::observe::{LocatedMachine, ObserveOptions, View};
use crate::ray::dashboard::{Dashboard, HttpConnection};
use crate::ray::jobs::Jobs;
use crate::{Error, ErrorKind, Result};

pub(super) fn not_running(name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("cluster `{name}` is not running"))
        .hint("start it with `raylift up`, given the same file or name")
}

impl Cluster {
    pub(super) fn not_running(&self) -> Error {
        not_running(self.name().as_str())
    }

    pub(super) fn running_head<'a>(&self, view: &'a View) -> Result<&'a LocatedMachine> {
        match view.head().ok_or_else(|| self.not_running())? {
            (node, found) if node.state == MachineState::Running => Ok(found),
            (node, _) => {
                let why = node.reason.as_deref().unwrap_or("it is not running");
                Err(Error::new(ErrorKind::NodeFailed, format!("node `head` is not available: {why}")))
            }
        }
    }

    pub(super) fn not_for_run(&self) -> Error {
        let message = format!("cluster `{}` exists, and `run` would remove it afterwards", self.name());
        Error::new(ErrorKind::Conflict, message).hint("use `job submit`, or another `--cluster-name`")
    }

    /// Fails where the head is not the one that was made for this job.
    pub(super) fn check_is_for(&self, word: Option<&str>, view: &View) -> Result<()> {
        match word.zip(view.head().filter(|(node, _)| node.counts())) {
            Some((word, (_, head))) if head.machine.tag(tags::RUN) != Some(word) => Err(self.not_for_run()),
            _ => Ok(()),
        }
    }

    /// Fails with a conflict where the cluster has a head that was not made for this word.
    pub async fn require_made_for(&self, word: &str) -> Result<()> {
        if self.is_managed() {
            return self.check_is_managed_for(word, &self.locate().await?.1);
        }
        let elsewhere = self.recorded_sites(true, false)?;
        self.check_is_for(
            Some(word),
            &self
                .observe(&ObserveOptions { elsewhere: &elsewhere, skip_ray: true, ..ObserveOptions::default() })
                .await?,
        )
    }

    /// Ray's Jobs API. Each request opens its own way to the head.
    pub async fn jobs(&self) -> Result<Jobs> {
        let dashboard = if self.is_managed() { self.managed_dashboard().await? } else { self.head_dashboard().await? };
        Ok(Jobs { launcher: self.launcher.clone(), dashboard, patience: Jobs::PATIENCE })
    }

    pub(super) async fn head_dashboard(&self) -> Result<Dashboard> {
        let view =
            self.observe(&ObserveOptions { head_only: true, skip_ray: true, ..ObserveOptions::default() }).await?;
        let head = self.running_head(&view)?.clone();
        let (cluster, token) = (self.clone(), self.read_head(head.shell(0).as_ref(), false).await?.token);
        Ok(Dashboard(Box::new(move |_| {
            let (cluster, head, token) = (cluster.clone(), head.clone(), token.clone());
            Box::pin(async move {
                let (machine, port) = (&head.machine, running_ports(cluster.config(), &head.machine).dashboard);
                let stream = cluster.dial(machine, head.shell(0).as_ref(), port, machine.dashboard.as_ref()).await?;
                Ok(stream.map(|stream| HttpConnection::direct(stream, token.as_ref(), &cluster.launcher.env)))
            })
        })))
    }

    /// Keeps the cluster large enough for these bundles, each so many times, until the next request.
    pub async fn request_resources(&self, bundles: Vec<(Resources, u64)>) -> Result<()> {
        let view = self.observe(&ObserveOptions { head_only: true, ..ObserveOptions::default() }).await?;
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
