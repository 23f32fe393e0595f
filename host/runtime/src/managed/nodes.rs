//! The nodes of a managed cluster whose provider describes streams to them.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, TryStreamExt, stream};
use raylift_core::api::server::NodeLog;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::quoted;
use raylift_plugin::managed::{AccessNode, NodeList};
use raylift_plugin::streams::{StreamedNode, connect_to_port};
use raylift_remote::node::Shell;
use raylift_sys::network::Stream;
use raylift_sys::{PrivatePort, lock};
use tokio::sync::OnceCell;

use super::locate;
use crate::cluster::ManagedCluster;
use crate::machines::node::NodeHandle;
use crate::machines::nodes::Nodes;
use crate::machines::tunnel::forward;

const LOGS_AT_ONCE: usize = 8;

/// They are listed once.
#[derive(Clone)]
pub(crate) struct ManagedNodes {
    pub(crate) cluster: ManagedCluster,
    listed: Arc<OnceCell<(ManagedCluster, NodeList)>>,
}

/// The cluster where it is, and at least one node.
async fn list(cluster: &ManagedCluster) -> Result<(ManagedCluster, NodeList)> {
    let listed = cluster.location.provider.list_nodes().await?;
    if !listed.nodes.is_empty() {
        return Ok((cluster.clone(), listed));
    }
    let (cluster, seen) = Box::pin(locate(cluster)).await?;
    let listed = cluster.location.provider.list_nodes().await?;
    if listed.nodes.is_empty() {
        cluster
            .bare_status(seen.state, seen.reason.clone())
            .check_on_its_way()?;
        return Err(super::not_ready(&cluster, &seen));
    }
    Ok((cluster, listed))
}

fn name_of(node: &AccessNode) -> &str {
    if node.head { "head" } else { &node.id }
}

fn choose<'a>(
    cluster: &ManagedCluster,
    all: &'a [AccessNode],
    which: &Nodes,
) -> Result<Vec<&'a AccessNode>> {
    let is_chosen = |node: &&AccessNode| match which {
        Nodes::Head => node.head,
        Nodes::Workers => !node.head,
        Nodes::All => true,
        Nodes::One(typed) => {
            [Some(name_of(node)), Some(&node.id), node.ip.as_deref()].contains(&Some(typed))
        }
    };
    let mut chosen: Vec<_> = all.iter().filter(is_chosen).collect();
    // A head that is being replaced is listed beside the new one.
    chosen.sort_by_key(|node| (!node.head, node.unavailable.is_some()));
    let wanted = match which {
        Nodes::Workers | Nodes::All => return Ok(chosen),
        Nodes::Head => "head",
        Nodes::One(typed) => typed,
    };
    let missing = || {
        Error::new(
            ErrorKind::NotFound,
            format!("cluster `{}` has no node `{wanted}`", cluster.name()),
        )
        .hint(format!("its nodes are {}", quoted(all.iter().map(name_of))))
    };
    Ok(vec![chosen.first().ok_or_else(missing)?])
}

fn handle(cluster: &ManagedCluster, node: &AccessNode) -> NodeHandle {
    let transport = StreamedNode {
        guest: cluster.location.provider.guest.clone(),
        node: node.clone(),
        time_limit: cluster.config().raylift.connect_timeout(),
    };
    let shell = Shell {
        // The platform gives a command the variables of Ray's own process, and a login shell would reset `PATH`.
        login: false,
        cluster_slug: cluster.slug(),
        node: raylift_core::names::slug(&node.id, 200),
        ..Shell::new(&cluster.env, &cluster.reporter, Arc::new(transport))
    };
    NodeHandle {
        name: name_of(node).to_owned(),
        head: node.head,
        address: node.ip.clone().unwrap_or_default(),
        dashboard_port: 0,
        shell: node.unavailable.is_none().then_some(shell),
        found: None,
        served: None,
        env: Vec::new(),
    }
}

impl ManagedNodes {
    pub(crate) fn of(cluster: &ManagedCluster) -> Option<Self> {
        cluster.location.plugin.has_node_access.then(|| Self {
            cluster: cluster.clone(),
            listed: Arc::default(),
        })
    }

    async fn listed(&self) -> Result<&(ManagedCluster, NodeList)> {
        self.listed
            .get_or_try_init(|| Box::pin(list(&self.cluster)))
            .await
    }

    /// Why the user may not run commands on them.
    pub(crate) async fn exec_denied(&self) -> Result<Option<Error>> {
        Ok(self.listed().await?.1.exec_denied.clone())
    }

    pub(crate) async fn select(&self, which: &Nodes) -> Result<Vec<NodeHandle>> {
        let ((cluster, listed), mut handles) = (self.listed().await?, Vec::new());
        for node in choose(cluster, &listed.nodes, which)? {
            if let Some(why) = &node.unavailable {
                let message = format!("node `{}` is not available: {why}", name_of(node));
                if matches!(which, Nodes::Head | Nodes::One(_)) {
                    return Err(Error::new(ErrorKind::NodeFailed, message)
                        .hint("`raylift logs` shows its log"));
                }
                cluster.reporter.warn(message, None);
            }
            handles.push(handle(cluster, node));
        }
        Ok(handles)
    }

    pub(crate) async fn logs(&self, node: Option<&str>) -> Result<Vec<NodeLog>> {
        let (cluster, listed) = self.listed().await?;
        let which = node.map_or(Nodes::All, |typed| Nodes::One(typed.to_owned()));
        let mut reads = Vec::new();
        for node in choose(cluster, &listed.nodes, &which)? {
            reads.push(read_log(cluster, node));
        }
        stream::iter(reads)
            .buffered(LOGS_AT_ONCE)
            .try_collect()
            .await
    }

    pub(crate) async fn head_port(&self, port: u16) -> Result<HeadPort> {
        let (cluster, listed) = self.listed().await?;
        Ok(HeadPort::new(
            cluster,
            &choose(cluster, &listed.nodes, &Nodes::Head)?[0].id,
            port,
        ))
    }
}

async fn read_log(cluster: &ManagedCluster, node: &AccessNode) -> Result<NodeLog> {
    let text = cluster.location.provider.guest.read_log(node).await?;
    Ok(NodeLog {
        node: name_of(node).to_owned(),
        lines: text.lines().map(str::to_owned).collect(),
    })
}

/// A port of whichever node is the head.
#[derive(Clone)]
pub(crate) struct HeadPort {
    cluster: ManagedCluster,
    head_id: Arc<Mutex<String>>,
    port: u16,
}

impl HeadPort {
    pub(crate) fn new(cluster: &ManagedCluster, head_id: &str, port: u16) -> Self {
        Self {
            cluster: cluster.clone(),
            head_id: Arc::new(Mutex::new(head_id.to_owned())),
            port,
        }
    }

    pub(crate) async fn connect(&self) -> Result<Box<dyn Stream>> {
        let (guest, limit) = (
            &self.cluster.location.provider.guest,
            self.cluster.config().raylift.connect_timeout(),
        );
        let known = lock(&self.head_id).clone();
        let error = match connect_to_port(guest, &known, self.port, limit).await {
            Err(error) if error.kind != ErrorKind::Denied => error,
            outcome => return outcome,
        };
        let nodes = guest.list_nodes().await?.nodes;
        match nodes
            .into_iter()
            .find(|node| node.head && node.unavailable.is_none())
        {
            Some(head) if head.id == known => Err(error),
            Some(head) => {
                lock(&self.head_id).clone_from(&head.id);
                connect_to_port(guest, &head.id, self.port, limit).await
            }
            None => Err(Error::new(
                ErrorKind::Transient,
                "the cluster has no running head just now",
            )),
        }
    }

    /// Leads the connections to `listener` here, until the listener fails.
    pub(crate) async fn serve(self, listener: PrivatePort) -> Result<Infallible> {
        let (reporter, port) = (self.cluster.reporter.clone(), self.port);
        let dial = move |_| {
            let this = self.clone();
            async move { this.connect().await.map(Some) }
        };
        forward(&reporter, &listener, port, dial).await
    }
}
