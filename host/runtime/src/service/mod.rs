//! What every command does, behind two traits.
//!
//! [`LocalService`] does it from this process, for a user or for a server's tenant. The command line has a second
//! implementation, which asks a server. Commands, files and ports on the nodes are in [`NodeAccess`].

mod cluster;
mod describe;
mod exec;
mod import;
mod listing;
mod local;
mod logs;
mod nodes;
mod plugins;

use std::convert::Infallible;
use std::path::PathBuf;

use async_trait::async_trait;
use raylift_core::api::nodes::Bundle;
use raylift_core::api::server::NodeLog;
use raylift_core::api::{
    DownRequest, ErrorCode, Listing, NodeKind, PowerRequest, RecentFailure, Removal, Result,
    Status, Summary, UpRequest, Validation, WaitOptions,
};
use raylift_core::manifest::Permission;
use raylift_core::shell::Variables;
use raylift_core::text::Secret;
use raylift_plugin::PluginInfo;
use raylift_plugin::catalog::{Candidate, Inspection, InstallPlan};
use raylift_plugin::machine::Check;
use raylift_ray::jobs::{Job, Jobs};
use serde_json::Value;

pub use self::cluster::LocalCluster;
pub use self::exec::Execution;
pub use self::local::LocalService;
pub use self::nodes::NodeAccess;
use crate::confirm::Confirm;
use crate::load::OpenOptions;
use crate::load::source::ClusterSource;
use crate::machines::client::ClientTunnel;

#[async_trait]
pub trait Service: Send + Sync {
    async fn open(
        &self,
        source: &ClusterSource,
        options: &OpenOptions,
    ) -> Result<Box<dyn ClusterService>>;

    /// For `--start`: the cluster, with its mounts brought up to date, if it is running and that can be told without
    /// opening it for a launch.
    async fn open_if_running(
        &self,
        source: &ClusterSource,
        options: &OpenOptions,
        request: &UpRequest,
    ) -> Result<Option<Box<dyn ClusterService>>>;

    /// The known clusters, as their providers see them now.
    async fn list(&self) -> Result<Vec<Listing>>;

    async fn validate(&self, source: &ClusterSource) -> Result<Validation>;

    /// A cluster file that means the same as `source`, with every default filled in.
    async fn full_file(&self, source: &ClusterSource, options: &OpenOptions) -> Result<Value>;

    async fn secret_names(&self) -> Result<Vec<String>>;

    async fn set_secret(&self, name: &str, value: &Secret) -> Result<()>;

    async fn remove_secret(&self, name: &str) -> Result<()>;

    async fn list_plugins(&self) -> Result<Vec<PluginInfo>>;

    async fn inspect_plugin(&self, name: &str) -> Result<Inspection>;

    /// What installing a plugin would change.
    async fn plan_install(&self, candidate: &Candidate) -> Result<InstallPlan>;

    async fn install_plugin(&self, candidate: &Candidate, grant: bool) -> Result<Inspection>;

    /// Returns the plugin's own name. Without `force`, it fails while a cluster may need the plugin.
    async fn remove_plugin(&self, name: &str, force: bool) -> Result<String>;

    /// With no permissions named, it grants all that the plugin requests.
    async fn grant(&self, plugin: &str, permissions: &[Permission]) -> Result<Inspection>;

    /// With no permissions named, it revokes all.
    async fn revoke(&self, plugin: &str, permissions: &[Permission]) -> Result<Inspection>;
}

/// One cluster, which may not exist. Where `confirm` is none, the answer to every question is yes.
#[async_trait]
pub trait ClusterService: Send + Sync {
    fn name(&self) -> &str;

    /// None where a server looks after the cluster.
    fn local(&self) -> Option<&LocalCluster>;

    /// Makes the cluster match its file.
    async fn up(&self, request: &UpRequest, confirm: Option<&Confirm>) -> Result<Summary>;

    /// For `--start`: a running cluster only gets its mounts, and any other is brought up.
    async fn start_for_command(&self, request: &UpRequest, confirm: Option<&Confirm>)
    -> Result<()>;

    async fn down(&self, request: &DownRequest, confirm: Option<&Confirm>) -> Result<Removal>;

    async fn stop(&self, request: &PowerRequest, confirm: Option<&Confirm>) -> Result<Removal>;

    /// Starts a stopped cluster as it was launched. Only `up` applies an edit.
    async fn start(&self, request: &PowerRequest, confirm: Option<&Confirm>) -> Result<Summary>;

    /// What goes on after a change has been interrupted.
    async fn left_running(&self) -> LeftRunning;

    /// A provider that cannot be asked makes the state `unknown`, and is no error.
    async fn status(&self) -> Result<Status>;

    async fn wait(&self, options: WaitOptions) -> Result<Status>;

    /// The nodes that the controller has lately failed to add or has lost, the latest last.
    async fn failures(&self) -> Result<Vec<RecentFailure>> {
        Ok(self
            .status()
            .await?
            .controller
            .map(|controller| controller.failures)
            .unwrap_or_default())
    }

    /// The addresses of the running heads or workers.
    async fn addresses(&self, kind: NodeKind) -> Result<Vec<String>>;

    /// The output of each node's set-up, with its file if that is on this machine.
    async fn logs(&self, node: Option<&str>) -> Result<Vec<(NodeLog, Option<PathBuf>)>>;

    /// What earlier commands did, the oldest first.
    async fn events(&self) -> Result<Vec<Value>>;

    /// Passes on the controller's last events. With `follow`, it goes on for as long as there is a controller.
    async fn monitor(
        &self,
        last: usize,
        follow: bool,
        on_event: &mut (dyn FnMut(Value) + Send),
    ) -> Result<()>;

    async fn jobs(&self) -> Result<Jobs>;

    /// The jobs that the autoscaler has noted, each as it last saw it. Ray may have forgotten them.
    async fn past_jobs(&self) -> Result<Vec<Job>>;

    /// The end of such a job's log.
    async fn past_job_log(&self, id: &str) -> Result<String>;

    /// Fails with [`ErrorCode::NoNodeAccess`] where the provider gives none.
    async fn node_access(&self) -> Result<NodeAccess>;

    /// Keeps the cluster large enough for these bundles, until the next request.
    async fn request_resources(&self, bundles: &[Bundle]) -> Result<()>;

    /// The variables with which a program on this machine connects to a local or a managed cluster.
    async fn client_env(&self) -> Result<Variables>;

    async fn client_tunnel(&self) -> Result<ClientTunnel>;

    /// Checks tools, credentials and hosts, and changes nothing.
    async fn doctor(&self) -> Result<Vec<Check>>;

    /// While this runs, autostop does not take the cluster for idle.
    async fn keep_in_use(&self) -> Infallible;
}

pub enum LeftRunning {
    /// Those that the provider lists, if it could be asked.
    Nodes(Option<Vec<String>>),
    /// A server's, if it is known to have begun.
    Operation(Option<String>),
}

impl dyn ClusterService + '_ {
    /// While `work` runs, autostop does not take the cluster for idle.
    pub async fn while_in_use<T>(&self, work: impl Future<Output = T>) -> T {
        tokio::select! {
            outcome = work => outcome,
            never = self.keep_in_use() => match never {},
        }
    }

    /// None where the provider gives none.
    pub async fn optional_node_access(&self) -> Result<Option<NodeAccess>> {
        match self.node_access().await {
            Err(error) if error.code == Some(ErrorCode::NoNodeAccess) => Ok(None),
            found => found.map(Some),
        }
    }
}
