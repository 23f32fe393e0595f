//! A cluster that this process looks after.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use raylift_core::api::nodes::{Bundle, RayClient};
use raylift_core::api::server::NodeLog;
use raylift_core::api::{
    DownRequest, ExecRequest, NodeKind, PowerRequest, RecentFailure, Removal, Result, Status,
    Summary, UpRequest, WaitOptions,
};
use raylift_core::shell::Variables;
use raylift_plugin::machine::Check;
use raylift_ray::jobs::{Job, Jobs};
use raylift_sys::files;
use serde_json::Value;
use tokio::time::timeout;

use super::nodes::NodeAccess;
use super::{ClusterService, Execution, LeftRunning, exec};
use crate::backend::Backend;
use crate::cluster::Cluster;
use crate::confirm::Confirm;
use crate::doctor::{Diagnosis, OwnRay, check_machines, check_managed};
use crate::machines::client::{ClientTunnel, machines_ray_client};
use crate::machines::controllers::{controller_failures, keep_in_use, monitor};
use crate::machines::job_history::{past_job_log, past_jobs};
use crate::machines::mounts::scan_mounts;
use crate::machines::node::NodeHandle;
use crate::machines::nodes::{Nodes, client_env};
use crate::machines::refresh::{refresh_mounts, serving};
use crate::machines::sync::LockedCluster;
use crate::machines::work::{request_resources, wait_until_ready};
use crate::managed::client::{managed_client_env, managed_ray_client};
use crate::managed::ray::until_ready;
use crate::managed::remove::managed_stop;
use crate::managed::up::managed_start;
use crate::managed::{locate, observe_managed};
use crate::open::Opener;
use crate::reconcile::teardown;
use crate::reconcile::up::as_launched;
use crate::results::quota::waits_for_quota;
use crate::run_store::RunStore;
use crate::spec::ClusterSpec;

#[derive(Clone)]
pub struct LocalCluster {
    pub(super) opener: Opener,
    pub(super) backend: Backend,
}

impl LocalCluster {
    pub fn provider(&self) -> &str {
        &self.backend.spec().plugin
    }

    /// Whether its head is on this machine.
    pub fn is_local(&self) -> bool {
        self.backend.is_local()
    }

    /// Whether its platform starts and scales Ray itself.
    pub fn is_managed(&self) -> bool {
        matches!(self.backend, Backend::Managed(_))
    }

    pub fn require_controller(&self, what: &str) -> Result<()> {
        self.backend.with_controller(what).map(drop)
    }

    /// Tells a run that has this cluster, once the user has agreed to end that, so the run does not replace it.
    fn releasing_runs(&self, confirm: Option<&Confirm>) -> Option<Confirm> {
        let runs =
            RunStore::new(&self.opener.connector.env.dirs).on_cluster(self.name(), self.provider());
        let confirm = confirm.cloned();
        if runs.is_empty() {
            return confirm;
        }
        let reporter = self.opener.connector.reporter.clone();
        Some(Arc::new(move |question| {
            for run in &runs {
                let id = &run.id;
                let hint = match run.read().is_ok_and(|record| waits_for_quota(run, &record)) {
                    true => format!(
                        "the cluster has the only copy of its results, and `raylift runs status {id}` shows how to get them"
                    ),
                    false => format!("`raylift runs cancel {id}` would first store its results"),
                };
                reporter.warn(format!("this ends run `{id}`"), Some(&hint));
            }
            let agrees = confirm.as_ref().map_or(Ok(true), |ask| ask(question))?;
            // A full disk must not keep anyone from removing a cluster.
            runs.iter()
                .filter(|_| agrees)
                .for_each(|run| _ = reporter.tolerate(run.ask_to_release()));
            Ok(agrees)
        }))
    }

    /// What `ray.init()` needs, for a cluster that is not on this machine.
    pub async fn ray_client(&self) -> Result<RayClient> {
        match &self.backend {
            Backend::Machines(cluster) => machines_ray_client(cluster).await,
            Backend::Managed(cluster) => managed_ray_client(cluster).await,
        }
    }

    /// The checks of `doctor` that do not depend on the Ray of the user's machine.
    pub async fn diagnose(&self) -> Diagnosis {
        match &self.backend {
            Backend::Machines(cluster) => check_machines(cluster).await,
            Backend::Managed(cluster) => check_managed(cluster).await,
        }
    }

    /// Runs a command with no input and no terminal. Dropping the result ends it.
    pub async fn exec(&self, request: &ExecRequest) -> Result<Execution> {
        exec::start(NodeAccess::of(&self.backend)?, request).await
    }

    async fn launch(
        &self,
        backend: Backend,
        request: &UpRequest,
        confirm: Option<&Confirm>,
    ) -> Result<Summary> {
        self.opener
            .take_name(backend, request.dry_run)
            .await?
            .up(request, confirm)
            .await
    }

    /// Brings a running cluster's mounts up to date, and applies no other edit. Returns false if it is not running.
    pub(super) async fn refresh_if_running(&self, request: &UpRequest) -> Result<bool> {
        let cluster = match &self.backend {
            Backend::Machines(cluster) => cluster,
            Backend::Managed(cluster) => return Ok(observe_managed(cluster).await?.is_running()),
        };
        let Some(view) = serving(cluster).await? else {
            return Ok(false);
        };
        if cluster.config().file_mounts.is_empty() {
            return Ok(true);
        }
        let Some(recorded) = cluster.recorded().filter(|_| cluster.is_hosted()) else {
            return refresh_mounts(cluster, &view).await.map(|()| true);
        };
        // The server's autoscaler reads the uploads that the record names.
        let mut uploads = recorded.uploads.clone();
        uploads.extend(
            cluster
                .location
                .spec
                .uploads
                .clone()
                .into_iter()
                .filter(|(typed, _)| recorded.uploads.contains_key(typed)),
        );
        let has_changed = uploads != recorded.uploads;
        let spec = ClusterSpec {
            uploads,
            ..recorded
        };
        let cluster: Cluster = cluster.at(cluster.location_at(spec, false)?.convert());
        if !has_changed {
            return refresh_mounts(&cluster, &view).await.map(|()| true);
        }
        let (locked, scan) = LockedCluster::take_during(&cluster, scan_mounts(&cluster)).await?;
        // Under the lock, so that no worker is set up from the old files afterwards.
        cluster.store.save(&cluster.location.spec, &[])?;
        locked
            .sync(&cluster, &scan, &Nodes::All, request.overwrite)
            .await?;
        Ok(true)
    }
}

#[async_trait]
impl ClusterService for LocalCluster {
    fn name(&self) -> &str {
        self.backend.name()
    }

    fn local(&self) -> Option<&LocalCluster> {
        Some(self)
    }

    async fn up(&self, request: &UpRequest, confirm: Option<&Confirm>) -> Result<Summary> {
        self.launch(self.backend.clone(), request, confirm).await
    }

    async fn start_for_command(
        &self,
        request: &UpRequest,
        confirm: Option<&Confirm>,
    ) -> Result<()> {
        if self.refresh_if_running(request).await? {
            Ok(())
        } else {
            self.up(request, confirm).await.map(drop)
        }
    }

    async fn down(&self, request: &DownRequest, confirm: Option<&Confirm>) -> Result<Removal> {
        let confirm = if request.keeps_head() {
            confirm.cloned()
        } else {
            self.releasing_runs(confirm)
        };
        self.backend.down(request, confirm.as_ref()).await
    }

    async fn stop(&self, request: &PowerRequest, confirm: Option<&Confirm>) -> Result<Removal> {
        self.backend.check_can_suspend()?;
        let confirm = self.releasing_runs(confirm);
        let confirm = confirm.as_ref();
        match &self.backend {
            Backend::Machines(cluster) => teardown::stop(cluster, &request.into(), confirm).await,
            Backend::Managed(cluster) => managed_stop(cluster, &request.into(), confirm).await,
        }
    }

    async fn start(&self, request: &PowerRequest, confirm: Option<&Confirm>) -> Result<Summary> {
        self.backend.check_can_suspend()?;
        match &self.backend {
            Backend::Machines(cluster) => {
                let (cluster, request) = as_launched(cluster, request.into()).await?;
                self.launch(Backend::Machines(cluster), &request, confirm)
                    .await
            }
            Backend::Managed(cluster) => managed_start(cluster, &request.into(), confirm).await,
        }
    }

    async fn left_running(&self) -> LeftRunning {
        LeftRunning::Nodes(
            timeout(Duration::from_secs(5), self.backend.machine_names())
                .await
                .ok()
                .and_then(Result::ok),
        )
    }

    async fn status(&self) -> Result<Status> {
        self.backend.status().await
    }

    async fn wait(&self, options: WaitOptions) -> Result<Status> {
        match &self.backend {
            Backend::Machines(cluster) => wait_until_ready(cluster, options).await,
            Backend::Managed(cluster) => {
                let (cluster, seen) = locate(cluster).await?;
                until_ready(&cluster, seen, options).await
            }
        }
    }

    async fn failures(&self) -> Result<Vec<RecentFailure>> {
        match &self.backend {
            Backend::Machines(cluster) => controller_failures(cluster).await,
            Backend::Managed(_) => Ok(Vec::new()),
        }
    }

    async fn addresses(&self, kind: NodeKind) -> Result<Vec<String>> {
        let nodes = self
            .node_access()
            .await?
            .nodes(if kind == NodeKind::Head {
                &Nodes::Head
            } else {
                &Nodes::Workers
            })
            .await?;
        Ok(nodes
            .into_iter()
            .filter(NodeHandle::is_available)
            .map(|node| node.address)
            .collect())
    }

    async fn logs(&self, node: Option<&str>) -> Result<Vec<(NodeLog, Option<PathBuf>)>> {
        self.read_logs(node).await
    }

    async fn events(&self) -> Result<Vec<Value>> {
        let (store, name) = (self.opener.connector.store.clone(), self.name().to_owned());
        files::in_background(move || store.events(&name)).await
    }

    async fn monitor(
        &self,
        last: usize,
        follow: bool,
        on_event: &mut (dyn FnMut(Value) + Send),
    ) -> Result<()> {
        monitor(
            self.backend.with_controller("`monitor`")?,
            last,
            follow,
            on_event,
        )
        .await
    }

    async fn jobs(&self) -> Result<Jobs> {
        self.backend.jobs().await
    }

    async fn past_jobs(&self) -> Result<Vec<Job>> {
        match &self.backend {
            Backend::Machines(cluster) => past_jobs(cluster).await,
            Backend::Managed(_) => Ok(Vec::new()),
        }
    }

    async fn past_job_log(&self, id: &str) -> Result<String> {
        past_job_log(
            self.backend.with_controller("the log of an earlier job")?,
            id,
        )
        .await
    }

    async fn node_access(&self) -> Result<NodeAccess> {
        NodeAccess::of(&self.backend)
    }

    async fn request_resources(&self, bundles: &[Bundle]) -> Result<()> {
        let Backend::Machines(cluster) = &self.backend else {
            return Err(self
                .node_access()
                .await?
                .only_for_machines("`request-resources`"));
        };
        let bundles = bundles
            .iter()
            .map(|bundle| (bundle.resources.clone(), bundle.count));
        let bundles = bundles.collect();
        request_resources(cluster, bundles).await
    }

    async fn client_env(&self) -> Result<Variables> {
        match &self.backend {
            Backend::Machines(cluster) => client_env(cluster).await,
            Backend::Managed(cluster) => managed_client_env(cluster).await,
        }
    }

    async fn client_tunnel(&self) -> Result<ClientTunnel> {
        if self.is_local() {
            return self.client_env().await.map(ClientTunnel::direct);
        }
        let (client, cluster) = (self.ray_client().await?, self.clone());
        let forward = |listener, port| async move {
            cluster.node_access().await?.forward(listener, port).await
        };
        ClientTunnel::open(&self.opener.connector.env, &client, forward).await
    }

    async fn doctor(&self) -> Result<Vec<Check>> {
        let user = self.opener.connector.env.local()?;
        let (diagnosis, own) = tokio::join!(self.diagnose(), OwnRay::find(user));
        Ok(own.compare(diagnosis, self.is_local()))
    }

    async fn keep_in_use(&self) -> Infallible {
        match &self.backend {
            Backend::Machines(cluster) => keep_in_use(cluster).await,
            Backend::Managed(_) => std::future::pending().await,
        }
    }
}
