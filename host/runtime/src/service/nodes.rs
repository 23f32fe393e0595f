//! Commands, files and ports on a cluster's nodes, over a direct connection.

use std::convert::Infallible;
use std::time::Duration;

use raylift_core::api::{DownRequest, ErrorKind, Result};
use raylift_ray::jobs::Job;
use raylift_remote::node::transfer::Downloaded;
use raylift_sys::PrivatePort;
use tokio::time::sleep;

use crate::backend::Backend;
use crate::cluster::Cluster;
use crate::machines::controllers::while_in_use;
use crate::machines::copy::{Uploaded, download_mounts, download_path, upload_mounts, upload_path};
use crate::machines::deferred::{CHECK_EVERY, await_command, defer_removal, renew};
use crate::machines::job_files::{JobDownload, JobDownloaded, download_job_files};
use crate::machines::node::{Exec, NodeHandle};
use crate::machines::nodes::{Nodes, select_node, select_nodes};
use crate::machines::refresh::watch_mounts;
use crate::machines::tunnel::forward_port;
use crate::reconcile::remove::kill;

const RETRY_AFTER: Duration = Duration::from_secs(10);

/// A cluster whose nodes this process can log in to.
#[derive(Clone)]
pub struct NodeAccess(pub(super) Cluster);

impl NodeAccess {
    pub fn name(&self) -> &str {
        self.0.name().as_str()
    }

    /// Whether the head is on this machine.
    pub fn is_local(&self) -> bool {
        self.0.is_local()
    }

    pub async fn nodes(&self, which: &Nodes) -> Result<Vec<NodeHandle>> {
        select_nodes(&self.0, which).await
    }

    pub async fn node(&self, which: &Nodes) -> Result<NodeHandle> {
        select_node(&self.0, which).await
    }

    /// Stops Ray on a worker, or with `hard` terminates its machine.
    pub async fn kill(&self, node: &NodeHandle, hard: bool, adopt: bool) -> Result<()> {
        kill(&self.0, node, hard, adopt).await
    }

    pub async fn upload_path(&self, which: &Nodes, local: &str, remote: &str) -> Result<Uploaded> {
        upload_path(&self.0, which, local, remote).await
    }

    pub async fn upload_mounts(&self, which: &Nodes, overwrite: bool) -> Result<Uploaded> {
        self.while_in_use(upload_mounts(&self.0, which, overwrite))
            .await
    }

    pub fn has_mounts(&self) -> bool {
        !self.0.config().file_mounts.is_empty()
    }

    /// Copies the mounts now and whenever they change, and passes on each outcome.
    pub async fn watch_mounts(&self, report: impl FnMut(Result<Uploaded>)) -> Infallible {
        watch_mounts(&self.0, report).await
    }

    pub async fn download_job_files(
        &self,
        job: &Job,
        wanted: &JobDownload,
    ) -> Result<JobDownloaded> {
        self.while_in_use(download_job_files(&self.0, job, wanted))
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
        self.while_in_use(download_path(&self.0, nodes, paths, gathers, overwrite))
            .await
    }

    pub async fn download_mounts(&self, node: &NodeHandle, overwrite: bool) -> Result<Downloaded> {
        self.while_in_use(download_mounts(&self.0, node, overwrite))
            .await
    }

    /// Forwards the connections to `listener` to a port of the head, until the listener fails.
    pub async fn forward(&self, listener: PrivatePort, port: u16) -> Result<Infallible> {
        forward_port(&self.0, listener, port).await
    }

    /// While `work` runs, autostop does not take the cluster for idle.
    pub async fn while_in_use<T>(&self, work: impl Future<Output = T>) -> T {
        while_in_use(&self.0, work).await
    }

    /// Records that the cluster is to be removed after a command. The caller then runs [`Self::remove_after`] in a
    /// process of its own.
    pub async fn defer_removal(&self, id: &str, command: &str) -> Result<()> {
        defer_removal(&self.0, id, command).await
    }

    /// Waits for the command with this id, and then removes the cluster. It outlasts a lost connection.
    pub async fn remove_after(&self, id: &str, node: &Nodes, exec: &Exec) -> Result<()> {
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
                    return Backend::Machines(self.0.clone())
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
