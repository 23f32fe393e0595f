//! Commands, files and ports on a cluster's nodes, over a direct connection or through a server.

use std::convert::Infallible;
use std::time::Duration;

use raylift_core::api::nodes::KillRequest;
use raylift_core::api::{DownRequest, Error, ErrorKind, Result};
use raylift_core::config::Config;
use raylift_ray::jobs::Job;
use raylift_remote::node::transfer::Downloaded;
use raylift_sys::PrivatePort;
use tokio::time::sleep;

use crate::backend::Backend;
use crate::cluster::Cluster;
use crate::machines::controllers::keep_in_use;
use crate::machines::copy::{
    Copier, Uploaded, download_mounts, download_path, record_before_download, upload_mounts,
    upload_path,
};
use crate::machines::deferred::{CHECK_EVERY, await_command, defer_removal, renew};
use crate::machines::job_files::{JobDownload, JobDownloaded, download_job_files};
use crate::machines::mounts::find_mounts;
use crate::machines::node::{Exec, NodeHandle};
use crate::machines::nodes::{Nodes, select_nodes};
use crate::machines::refresh::watch_mounts;
use crate::machines::served::ServedNodes;
use crate::machines::tunnel::forward_port;
use crate::managed::no_node_access;
use crate::managed::nodes::ManagedNodes;
use crate::reconcile::remove::kill;

const DEFERRED: &str = "`--stop` with a multiplexer";
const RETRY_AFTER: Duration = Duration::from_secs(10);

/// A cluster whose nodes this process can reach.
#[derive(Clone)]
pub struct NodeAccess(Way);

#[derive(Clone)]
enum Way {
    Machines(Cluster),
    Managed(ManagedNodes),
    Served(ServedNodes),
}

impl From<ServedNodes> for NodeAccess {
    fn from(nodes: ServedNodes) -> Self {
        Self(Way::Served(nodes))
    }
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

    /// Whether its platform runs the nodes.
    pub fn is_managed(&self) -> bool {
        match &self.0 {
            Way::Machines(_) => false,
            Way::Managed(_) => true,
            Way::Served(nodes) => nodes.is_managed,
        }
    }

    pub fn provider(&self) -> &str {
        match &self.0 {
            Way::Machines(cluster) => cluster.provider(),
            Way::Managed(nodes) => nodes.cluster.provider(),
            Way::Served(nodes) => &nodes.provider,
        }
    }

    pub(super) fn only_for_machines(&self, what: &str) -> Error {
        let message = format!(
            "{what} does not work on `{}`, whose platform runs the nodes",
            self.provider()
        );
        Error::new(ErrorKind::Usage, message)
    }

    /// Fails for a managed cluster. `what` is the user's word for what that lacks.
    pub fn require_machines(&self, what: &str) -> Result<()> {
        match self.is_managed() {
            true => Err(self.only_for_machines(what)),
            false => Ok(()),
        }
    }

    pub fn name(&self) -> &str {
        match &self.0 {
            Way::Machines(cluster) => cluster.name().as_str(),
            Way::Managed(nodes) => nodes.cluster.name().as_str(),
            Way::Served(nodes) => &nodes.name,
        }
    }

    fn copier(&self) -> Copier<'_> {
        match &self.0 {
            Way::Machines(cluster) => Copier::of(cluster),
            Way::Managed(nodes) => Copier::of(&nodes.cluster),
            Way::Served(nodes) => nodes.copier(),
        }
    }

    pub fn config(&self) -> &Config {
        self.copier().config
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
            Way::Served(nodes) => nodes.exec_denied().await,
        }
    }

    pub async fn nodes(&self, which: &Nodes) -> Result<Vec<NodeHandle>> {
        match &self.0 {
            Way::Machines(cluster) => select_nodes(cluster, which).await,
            Way::Managed(nodes) => nodes.select(which).await,
            Way::Served(nodes) => nodes.select(which).await,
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
        match &self.0 {
            Way::Machines(cluster) => kill(cluster, node, hard, adopt).await,
            Way::Managed(_) => Err(self.only_for_machines("`kill-random-node`")),
            Way::Served(nodes) => {
                nodes
                    .server
                    .kill(&node.name, KillRequest { hard, adopt })
                    .await
            }
        }
    }

    pub async fn upload_path(&self, which: &Nodes, local: &str, remote: &str) -> Result<Uploaded> {
        upload_path(self.copier(), &self.nodes(which).await?, local, remote).await
    }

    pub async fn upload_mounts(&self, which: &Nodes, overwrite: bool) -> Result<Uploaded> {
        match &self.0 {
            Way::Machines(cluster) => {
                self.while_in_use(upload_mounts(cluster, which, overwrite))
                    .await
            }
            Way::Served(nodes) if !nodes.is_managed => nodes.upload_mounts(which, overwrite).await,
            _ => Err(self.no_mounts()),
        }
    }

    /// Fails for a colleague's cluster on a server.
    pub fn check_may_remove(&self) -> Result<()> {
        match &self.0 {
            Way::Served(nodes) => nodes.not_owner.clone().map_or(Ok(()), Err),
            _ => Ok(()),
        }
    }

    pub fn has_mounts(&self) -> bool {
        !self.is_managed() && !self.config().file_mounts.is_empty()
    }

    fn no_mounts(&self) -> Error {
        self.only_for_machines("`file_mounts`")
            .hint("give `rsync-up` or `rsync-down` a source and a target")
    }

    /// Copies the mounts now and whenever they change, and passes on each outcome.
    pub async fn watch_mounts(&self, report: impl FnMut(Result<Uploaded>)) -> Infallible {
        match &self.0 {
            Way::Machines(cluster) => watch_mounts(cluster, report).await,
            Way::Managed(_) => std::future::pending().await,
            Way::Served(nodes) => nodes.watch_mounts(report).await,
        }
    }

    pub async fn download_job_files(
        &self,
        job: &Job,
        wanted: &JobDownload,
    ) -> Result<JobDownloaded> {
        self.require_machines("downloading a job's files")?;
        let nodes = self.nodes(&Nodes::All).await?;
        self.while_in_use(download_job_files(self.copier(), nodes, job, wanted))
            .await
    }

    async fn while_downloading(
        &self,
        download: impl Future<Output = Result<Downloaded>>,
    ) -> Result<Downloaded> {
        self.while_in_use(async {
            if let Way::Machines(cluster) = &self.0 {
                cluster
                    .reporter
                    .tolerate(record_before_download(cluster).await);
            }
            download.await
        })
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
        self.while_downloading(download_path(
            self.copier(),
            nodes,
            paths,
            gathers,
            overwrite,
        ))
        .await
    }

    pub async fn download_mounts(&self, node: &NodeHandle, overwrite: bool) -> Result<Downloaded> {
        let mounts = match &self.0 {
            Way::Machines(cluster) => find_mounts(cluster)?,
            Way::Served(nodes) if !nodes.is_managed => nodes.find_mounts()?,
            _ => return Err(self.no_mounts()),
        };
        self.while_downloading(download_mounts(self.copier(), &mounts, node, overwrite))
            .await
    }

    /// Forwards the connections to `listener` to a port of the head, until the listener fails.
    pub async fn forward(&self, listener: PrivatePort, port: u16) -> Result<Infallible> {
        match &self.0 {
            Way::Machines(cluster) => forward_port(cluster, listener, port).await,
            Way::Managed(nodes) => nodes.head_port(port).await?.serve(listener).await,
            Way::Served(nodes) => nodes.forward(listener, port).await,
        }
    }

    /// While `work` runs, autostop does not take the cluster for idle.
    pub async fn while_in_use<T>(&self, work: impl Future<Output = T>) -> T {
        let keep_in_use = async {
            match &self.0 {
                Way::Machines(cluster) => keep_in_use(cluster).await,
                // A server sees for itself that a cluster is in use.
                Way::Managed(_) | Way::Served(_) => std::future::pending().await,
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
        self.require_machines(DEFERRED)?;
        defer_removal(self.node(&Nodes::Head).await?.shell()?, id, command).await
    }

    /// Waits for the command with this id, and then calls `remove`. It outlasts a lost connection.
    pub async fn remove_after(
        &self,
        id: &str,
        node: &Nodes,
        exec: &Exec,
        remove: impl AsyncFn(DownRequest) -> Result<()>,
    ) -> Result<()> {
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
                    return remove(request).await;
                }
                head.state_script(r#"rm -f "$deferred/$1""#, &[id], b"")
                    .await
                    .map(drop)
            };
            match attempt.await {
                Err(error) if error.kind == ErrorKind::Conflict => sleep(CHECK_EVERY).await,
                // A server's refusal is final, where a provider's login may be renewed.
                Err(error)
                    if matches!(
                        (&self.0, error.kind),
                        (Way::Served(_), ErrorKind::Denied | ErrorKind::Usage)
                    ) =>
                {
                    return Err(error);
                }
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
