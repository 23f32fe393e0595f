//! The two life cycles. A command chooses between them here, once.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use raylift_core::api::{
    DownRequest, Error, ErrorKind, Removal, Result, Status, Summary, UpRequest,
};
use raylift_core::plan::ClusterState;
use raylift_core::shell::quote;
use raylift_core::text::{count, quoted};
use raylift_plugin::provider::PluginProvider;
use raylift_ray::jobs::Jobs;
use tokio::time::{Instant, sleep};

use crate::cluster::messages::work_lines;
use crate::cluster::{Cluster, ManagedCluster, Opened};
use crate::confirm::Confirm;
use crate::hosting::Hosting;
use crate::location::{Connector, Location};
use crate::machines::activity::{Commands, commands_on};
use crate::machines::controllers::{remove_local_controller, require_controller};
use crate::machines::observe::{ObserveOptions, observe};
use crate::machines::status::{has_machines, machines_status, or_unknown};
use crate::machines::work::{head_dashboard, require_head_made_for};
use crate::managed::ray::{list_running_jobs, managed_dashboard};
use crate::managed::remove::managed_down;
use crate::managed::up::managed_up;
use crate::managed::{check_is_managed_for, locate, managed_status, observe_managed};
use crate::reconcile::{self, teardown};
use crate::spec::ClusterSpec;

/// Ray lists a driver for a moment after its process has ended.
const SETTLES_WITHIN: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(crate) enum Backend {
    /// The provider gives machines, and raylift starts and scales Ray on them.
    Machines(Cluster),
    Managed(ManagedCluster),
}

/// Evaluates an expression that suits both kinds of cluster.
macro_rules! either {
    ($backend:expr, $cluster:ident => $body:expr) => {
        match $backend {
            Backend::Machines($cluster) => $body,
            Backend::Managed($cluster) => $body,
        }
    };
}

impl Backend {
    pub(crate) fn new(
        connector: &Connector,
        hosting: Option<&Arc<Hosting>>,
        location: Location<PluginProvider>,
        opened: Opened,
    ) -> Self {
        match location.is_managed() {
            true => Self::Managed(Cluster::new(connector, hosting, location, opened)),
            false => Self::Machines(Cluster::new(connector, hosting, location.convert(), opened)),
        }
    }

    pub(crate) fn name(&self) -> &str {
        either!(self, cluster => cluster.name().as_str())
    }

    pub(crate) fn spec(&self) -> &ClusterSpec {
        either!(self, cluster => &cluster.location.spec)
    }

    pub(crate) fn is_local(&self) -> bool {
        either!(self, cluster => cluster.is_local())
    }

    pub(crate) fn is_hosted(&self) -> bool {
        either!(self, cluster => cluster.is_hosted())
    }

    pub(crate) async fn jobs(&self) -> Result<Jobs> {
        let dashboard = match self {
            Self::Machines(cluster) => head_dashboard(cluster).await?,
            Self::Managed(cluster) => managed_dashboard(cluster).await?,
        };
        Ok(either!(self, cluster => Jobs::new(&cluster.env, &cluster.reporter, dashboard)))
    }

    pub(crate) fn ssh_key(&self) -> Option<&Path> {
        either!(self, cluster => cluster.location.capabilities.login.key.as_deref())
    }

    pub(crate) fn opened_mut(&mut self) -> &mut Opened {
        either!(self, cluster => &mut cluster.opened)
    }

    pub(crate) fn check_can_suspend(&self) -> Result<()> {
        either!(self, cluster => cluster.check_can_suspend())
    }

    pub(crate) fn check_secrets(&self) -> Result<()> {
        either!(self, cluster => cluster.check_secrets())
    }

    /// For what only a controller of raylift's can do.
    pub(crate) fn with_controller(&self, what: &str) -> Result<&Cluster> {
        match self {
            Self::Machines(cluster) => require_controller(cluster, what).map(|()| cluster),
            Self::Managed(cluster) => {
                let message = format!(
                    "{what} needs raylift's autoscaler, and `{}` scales its clusters itself",
                    cluster.provider()
                );
                Err(Error::new(ErrorKind::Usage, message))
            }
        }
    }

    /// Whether it exists, in the file's location or in one that this machine has on record.
    pub(crate) async fn exists(&self) -> Result<bool> {
        match self {
            Self::Machines(cluster) => has_machines(cluster).await,
            Self::Managed(cluster) => Ok(locate(cluster).await?.1.exists()),
        }
    }

    /// The names of the nodes that the provider lists. Ray is not asked.
    pub(crate) async fn machine_names(&self) -> Result<Vec<String>> {
        match self {
            Self::Machines(cluster) => {
                let view = observe(cluster, &ObserveOptions::LIST).await?;
                Ok(view
                    .observed
                    .nodes
                    .into_iter()
                    .map(|node| match node.state {
                        raylift_core::plan::MachineState::Queued => {
                            format!("{} (queued)", node.name)
                        }
                        _ => node.name,
                    })
                    .collect())
            }
            Self::Managed(cluster) => {
                let seen = observe_managed(cluster).await?;
                let whole =
                    (seen.exists() && seen.nodes.is_empty()).then(|| cluster.name().to_string());
                Ok(seen
                    .nodes
                    .into_iter()
                    .map(|node| node.id)
                    .chain(whole)
                    .collect())
            }
        }
    }

    /// Drops the record and the local controller of a cluster that is gone.
    pub(crate) async fn forget(&self) -> Result<()> {
        if let Self::Machines(cluster) = self {
            remove_local_controller(cluster).await?;
        }
        either!(self, cluster => cluster.forget())
    }

    pub(crate) async fn status(&self) -> Result<Status> {
        let status = match self {
            Self::Machines(cluster) => or_unknown(cluster, machines_status(cluster).await),
            Self::Managed(cluster) => or_unknown(cluster, managed_status(cluster).await),
        }?;
        if status.state == ClusterState::Absent
            && either!(self, cluster => cluster.recorded()).is_none()
        {
            let _ = either!(self, cluster => cluster.store.erase_plugin_state(self.spec()));
        }
        Ok(status)
    }

    /// A second cluster of this name would leave the first running with no record. Between two locations that both
    /// have machines, the planner sees to that.
    async fn refuse_if_moved(&self) -> Result<()> {
        for (spec, vacated) in either!(self, cluster => cluster.other_locations(true, false)?) {
            let there = either!(self, cluster => {
                Self::new(&cluster.connector, cluster.hosting.as_ref(), cluster.location_at(spec, vacated)?, Opened::default())
            });
            if let (Self::Machines(_), Self::Machines(_)) = (self, &there) {
                continue;
            }
            let (name, location) = (self.name(), &there.spec().location);
            let hint =
                format!("use another `--cluster-name`, or first remove it: `raylift down {name}`");
            let unknown = |error: Error| {
                error
                    .context(format!("cluster `{name}` may still be in {location}"))
                    .hint(format!("{hint} --forget"))
            };
            if !there.machine_names().await.map_err(unknown)?.is_empty() {
                let message = format!(
                    "cluster `{name}` is in {location}, but the file now puts it elsewhere"
                );
                return Err(Error::conflict(message, &hint));
            }
        }
        Ok(())
    }

    pub(crate) fn up<'a>(
        &'a self,
        request: &'a UpRequest,
        confirm: Option<&'a Confirm>,
    ) -> BoxFuture<'a, Result<Summary>> {
        Box::pin(async move {
            let launch = async {
                self.refuse_if_moved().await?;
                match self {
                    Self::Machines(cluster) => {
                        Box::pin(reconcile::up::up(cluster, request, confirm)).await
                    }
                    Self::Managed(cluster) => Box::pin(managed_up(cluster, request, confirm)).await,
                }
            };
            let summary = launch.await;
            // What `prepare` has started is of no use without a node.
            if summary.is_err()
                && !request.dry_run
                && self.spec().is_volatile()
                && !self.exists().await.unwrap_or(true)
            {
                either!(self, cluster => cluster.reporter.tolerate(cluster.location.capabilities.clear_trees().await));
            }
            summary
        })
    }

    pub(crate) fn down<'a>(
        &'a self,
        request: &'a DownRequest,
        confirm: Option<&'a Confirm>,
    ) -> BoxFuture<'a, Result<Removal>> {
        Box::pin(async move {
            if let Some(run_id) = &request.made_for {
                self.require_made_for(run_id).await?;
            }
            if request.unless_busy {
                self.require_idle(request.own_job.as_deref()).await?;
            }
            match self {
                Self::Machines(cluster) => {
                    Box::pin(teardown::down(cluster, request, confirm)).await
                }
                Self::Managed(cluster) => Box::pin(managed_down(cluster, request, confirm)).await,
            }
        })
    }

    /// Fails with a conflict where the cluster exists, and was not made for this run.
    pub(crate) async fn require_made_for(&self, run_id: &str) -> Result<()> {
        match self {
            Self::Machines(cluster) => require_head_made_for(cluster, run_id).await,
            Self::Managed(cluster) => {
                check_is_managed_for(cluster, run_id, &locate(cluster).await?.1)
            }
        }
    }

    /// With `own_job`, neither jobs with that entry point count, nor work that cannot be found out.
    async fn other_work(&self, own_job: Option<&str>) -> Result<Vec<String>> {
        let (jobs, commands) = match self {
            Self::Machines(cluster) => {
                let view = observe(cluster, &ObserveOptions::default()).await?;
                let machines: Vec<_> = view.machines.values().collect();
                tokio::join!(view.running_jobs(), commands_on(machines))
            }
            Self::Managed(cluster) => {
                let (cluster, seen) = locate(cluster).await?;
                (
                    list_running_jobs(&cluster, &seen).await,
                    Commands::default(),
                )
            }
        };
        let jobs = match own_job {
            Some(own) => Ok(jobs
                .into_iter()
                .flatten()
                .filter(|job| job != own)
                .collect()),
            None => jobs,
        };
        let unknown = (commands.is_incomplete && own_job.is_none())
            .then(|| "(a node does not answer)".to_owned());
        let reporter = either!(self, cluster => &cluster.reporter);
        Ok(work_lines(reporter, jobs, commands.running)
            .into_iter()
            .chain(unknown)
            .collect())
    }

    async fn require_idle(&self, own_job: Option<&str>) -> Result<()> {
        let deadline = Instant::now() + SETTLES_WITHIN;
        while let work @ [_, ..] = &self.other_work(own_job).await?[..] {
            if Instant::now() > deadline {
                let (name, jobs) = (self.name(), count(work.len(), "other job"));
                let message = format!(
                    "cluster `{name}` is left running, since it has {jobs}: {}",
                    quoted(work)
                );
                return Err(Error::conflict(
                    message,
                    &format!("remove it with `raylift down {}`", quote(name)),
                ));
            }
            sleep(SETTLES_WITHIN / 6).await;
        }
        Ok(())
    }
}
