//! Commands, files and ports on a cluster's nodes, over a direct connection.

use std::convert::Infallible;
use std::time::Duration;

use raylift_core::api::{DownRequest, Error, ErrorKind, Result};
use raylift_ray::jobs::Job;
use raylift_remote::node::transfer::Downloaded;
use raylift_sys::PrivatePort;
use tokio::time::sleep;

use crate::backend::Backend;
use crate::cluster::Cluster;
use crate::machines::controllers::{keep_in_use, while_in_use};
use crate::machines::copy::{
    Uploaded, download_mounts, download_path, record_before_download, upload_mounts, upload_path,
};
use crate::machines::deferred::{CHECK_EVERY, await_command, defer_removal, renew};
use crate::machines::job_files::{JobDownload, JobDownloaded, download_job_files};
use crate::machines::node::{Exec, NodeHandle};
use crate::machines::nodes::{Nodes, select_nodes};
use crate::machines::refresh::watch_mounts;
use crate::machines::tunnel::forward_port;
use crate::managed::no_node_access;
use crate::managed::nodes::ManagedNodes;
use crate::reconcile::remove::kill;

const DEFERRED: &str = "`--stop` with a multiplexer";
const RETRY_AFTER: Duration = Duration::from_secs(10);

/// A cluster whose nodes this process can log in to.
#[derive(Clone)]
pub struct NodeAccess(Way);

#[derive(Clone)]
enum Way {
    Machines(Cluster),
    Managed(ManagedNodes),
}

impl NodeAccess {
    pub(super) fn of(backend: &Backend) -> Result<Self> {
        Ok(Self(match backend {
            Backend::Machines(cluster) => Way::Machines(cluster.clone()),
            Backend::Managed(cluster) => {
                Way::Managed(ManagedNodes::of(cluster).ok_or_else(|| no_node_access(cluster))?)
            }
        }))
    }

    /// `what` is the user's word for something that a managed cluster lacks.
    pub(super) fn machines(&self, what: &str) -> Result<&Cluster> {
        match &self.0 {
            Way::Machines(cluster) => Ok(cluster),
            Way::Managed(nodes) => Err(Error::new(
                ErrorKind::Usage,
                format!(
                    "{what} does not work on `{}`, whose platform runs the nodes",
                    nodes.cluster.provider()
                ),
            )),
        }
    }

    /// Fails for a managed cluster.
    pub fn require_machines(&self, what: &str) -> Result<()> {
        self.machines(what).map(drop)
    }

    pub fn name(&self) -> &str {
        match &self.0 {
            Way::Machines(cluster) => cluster.name().as_str(),
            Way::Managed(nodes) => nodes.cluster.name().as_str(),
        }
    }

    /// Whether the head is on this machine.
    pub fn is_local(&self) -> bool {
        matches!(&self.0, Way::Machines(cluster) if cluster.is_local())
    }

    /// Why the platform lets the user run no command on the nodes.
    pub async fn exec_denied(&self) -> Result<Option<Error>> {
        match &self.0 {
            Way::Machines(_) => Ok(None),
            Way::Managed(nodes) => nodes.exec_denied().await,
        }
    }

    pub async fn nodes(&self, which: &Nodes) -> Result<Vec<NodeHandle>> {
        match &self.0 {
            Way::Machines(cluster) => select_nodes(cluster, which).await,
            Way::Managed(nodes) => nodes.select(which).await,
        }
    }

    pub async fn node(&self, which: &Nodes) -> Result<NodeHandle> {
        let none = || {
            Error::new(
                ErrorKind::NotFound,
                format!("cluster `{}` has no such node", self.name()),
            )
        };
        self.nodes(which).await?.into_iter().next().ok_or_else(none)
    }

    /// Stops Ray on a worker, or with `hard` terminates its machine.
    pub async fn kill(&self, node: &NodeHandle, hard: bool, adopt: bool) -> Result<()> {
        kill(self.machines("`kill-random-node`")?, node, hard, adopt).await
    }

    pub async fn upload_path(&self, which: &Nodes, local: &str, remote: &str) -> Result<Uploaded> {
        let nodes = self.nodes(which).await?;
        match &self.0 {
            Way::Machines(cluster) => upload_path(cluster, &nodes, local, remote).await,
            Way::Managed(managed) => upload_path(&managed.cluster, &nodes, local, remote).await,
        }
    }

    pub async fn upload_mounts(&self, which: &Nodes, overwrite: bool) -> Result<Uploaded> {
        self.while_in_use(upload_mounts(self.with_mounts()?, which, overwrite))
            .await
    }

    pub fn has_mounts(&self) -> bool {
        matches!(&self.0, Way::Machines(cluster) if !cluster.config().file_mounts.is_empty())
    }

    fn with_mounts(&self) -> Result<&Cluster> {
        self.machines("`file_mounts`")
            .map_err(|error| error.hint("give `rsync-up` or `rsync-down` a source and a target"))
    }

    /// Copies the mounts now and whenever they change, and passes on each outcome.
    pub async fn watch_mounts(&self, report: impl FnMut(Result<Uploaded>)) -> Infallible {
        match &self.0 {
            Way::Machines(cluster) => watch_mounts(cluster, report).await,
            Way::Managed(_) => std::future::pending().await,
        }
    }

    pub async fn download_job_files(
        &self,
        job: &Job,
        wanted: &JobDownload,
    ) -> Result<JobDownloaded> {
        self.while_in_use(download_job_files(
            self.machines("downloading a job's files")?,
            job,
            wanted,
        ))
        .await
    }

    /// `paths` are the remote and the local one. With `gathers`, each node gets a local directory of its name.
    pub async fn download_path(
        &self,
        nodes: &[NodeHandle],
        paths: (&str, &str),
        gathers: bool,
        overwrite: bool,
    ) -> Result<Downloaded> {
        match &self.0 {
            Way::Machines(cluster) => {
                let download = async {
                    cluster
                        .reporter
                        .tolerate(record_before_download(cluster).await);
                    download_path(cluster, nodes, paths, gathers, overwrite).await
                };
                while_in_use(cluster, download).await
            }
            Way::Managed(managed) => {
                download_path(&managed.cluster, nodes, paths, gathers, overwrite).await
            }
        }
    }

    pub async fn download_mounts(&self, node: &NodeHandle, overwrite: bool) -> Result<Downloaded> {
        self.while_in_use(download_mounts(self.with_mounts()?, node, overwrite))
            .await
    }

    /// Forwards the connections to `listener` to a port of the head, until the listener fails.
    pub async fn forward(&self, listener: PrivatePort, port: u16) -> Result<Infallible> {
        match &self.0 {
            Way::Machines(cluster) => forward_port(cluster, listener, port).await,
            Way::Managed(nodes) => nodes.head_port(port).await?.serve(listener).await,
        }
    }

    /// While `work` runs, autostop does not take the cluster for idle.
    pub async fn while_in_use<T>(&self, work: impl Future<Output = T>) -> T {
        let keep_in_use = async {
            match &self.0 {
                Way::Machines(cluster) => keep_in_use(cluster).await,
                Way::Managed(_) => std::future::pending().await,
            }
        };
        tokio::select! {
            outcome = work => outcome,
            never = keep_in_use => match never {},
        }
    }

    /// Records that the cluster is to be removed after a command. The caller then runs [`Self::remove_after`] in a
    /// process of its own.
    pub async fn defer_removal(&self, id: &str, command: &str) -> Result<()> {
        defer_removal(self.machines(DEFERRED)?, id, command).await
    }

    /// Waits for the command with this id, and then removes the cluster. It outlasts a lost connection.
    pub async fn remove_after(&self, id: &str, node: &Nodes, exec: &Exec) -> Result<()> {
        self.require_machines(DEFERRED)?;
        let mut has_ended = false;
        loop {
            let attempt = async {
                let head = self.node(&Nodes::Head).await?.shell()?.clone();
                has_ended = match self.node(node).await {
                    _ if has_ended => true,
                    Err(error) if error.kind == ErrorKind::NotFound => false,
                    node => await_command(&head, &node?, exec, id).await?,
                };
                if has_ended && renew(&head, id).await? {
                    let request = DownRequest {
                        unless_busy: true,
                        ..DownRequest::default()
                    };
                    return Backend::Machines(self.machines(DEFERRED)?.clone())
                        .down(&request, None)
                        .await
                        .map(drop);
                }
                head.state_script(r#"rm -f "$deferred/$1""#, &[id], b"")
                    .await
                    .map(drop)
            };
            match attempt.await {
                Err(error) if error.kind == ErrorKind::Conflict => sleep(CHECK_EVERY).await,
                // A head that is gone, stopped or failed has ended the command with it.
                Err(error)
                    if !matches!(error.kind, ErrorKind::NotFound | ErrorKind::NodeFailed) =>
                {
                    sleep(RETRY_AFTER).await
                }
                outcome => return outcome,
            }
        }
    }
}
