//! Commands, ports and logs on the nodes of a managed cluster.

pub use crate::wit_node_access::exports::raylift::provider::node_access::{Node, NodeList, Socket};
use crate::{Cluster, Provider, Result};

/// Gives users `exec`, `attach`, `rsync-up`, `tunnel`, `logs` and the like on a managed platform. The
/// plugin describes each stream, and the host runs it. `wit/node-access.wit` has the full contract.
pub trait NodeAccess: Provider {
    /// Lists the nodes, whether or not Ray runs on them.
    fn list_nodes(cluster: &Cluster<Self>) -> Result<NodeList>;

    /// Describes a socket that runs a program on a node.
    fn exec(
        cluster: &Cluster<Self>,
        node: &Node,
        command: &[String],
        terminal: bool,
    ) -> Result<Socket>;

    /// Describes a socket that is one connection to a node's port.
    fn forward(cluster: &Cluster<Self>, node_id: &str, port: u16) -> Result<Socket>;

    /// Reads a command's exit status from what arrived on [`Socket::ending`].
    fn read_ending(ending: &[u8]) -> Result<u8>;

    /// The message for [`Socket::resize`].
    fn resize(columns: u16, rows: u16) -> Vec<u8>;

    /// What the platform has logged for a node.
    fn read_log(cluster: &Cluster<Self>, node: &Node) -> Result<String>;
}
