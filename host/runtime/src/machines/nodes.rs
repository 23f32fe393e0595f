//! Using a running cluster: commands, files and tunnels. These need only access, and take no lock.

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::plan::MachineState;
use raylift_core::shell::Variables;
use raylift_core::tags;
use raylift_core::text::quoted;
use raylift_plugin::machine::Access;
use raylift_remote::transport::Local;

use super::head::running_ports;
use super::node::NodeHandle;
use super::observe::{ObserveOptions, observe};
use crate::cluster::Cluster;

/// Which of a cluster's nodes.
#[derive(Debug, Clone, PartialEq)]
pub enum Nodes {
    Head,
    Workers,
    All,
    /// By its name, its id or an address.
    One(String),
}

pub(crate) async fn select_nodes(cluster: &Cluster, which: &Nodes) -> Result<Vec<NodeHandle>> {
    let view = observe(
        cluster,
        &ObserveOptions {
            head_only: *which == Nodes::Head,
            skip_ray: true,
            ..ObserveOptions::default()
        },
    )
    .await?;
    let (_, head) = view.head().ok_or_else(|| cluster.not_running())?;
    let ports = running_ports(cluster.config(), &head.machine);
    let mut nodes = Vec::new();
    for (node, found) in view.observed.nodes.iter().zip(view.machines.values()) {
        for index in 0..found.machine.hosts.len().max(1) {
            let host = found.machine.hosts.get(index);
            let name = if index == 0 {
                node.name.clone()
            } else {
                format!("{}.{index}", node.name)
            };
            let ip = host.and_then(|host| host.ip.clone()).unwrap_or_default();
            let address = if let Some(Access::Ssh { address, .. }) = host.map(|host| &host.access) {
                address.clone()
            } else {
                ip.clone()
            };
            let chosen = match which {
                Nodes::Head => node.head && index == 0 && nodes.is_empty(),
                Nodes::Workers => !node.head,
                Nodes::All => true,
                Nodes::One(typed) => {
                    nodes.is_empty() && [&name, &node.id, &ip, &address].contains(&typed)
                }
            };
            if !chosen {
                continue;
            }
            // A `localhost` node whose Ray has died still has its directory and its logs.
            if node.state != MachineState::Running
                && !(node.state == MachineState::Failed && cluster.is_local())
            {
                let error = found
                    .machine
                    .unavailable(node.reason.as_deref().unwrap_or("it is not running"));
                let error = error.context(format!("node `{name}` is not available"));
                if matches!(which, Nodes::Head | Nodes::One(_)) {
                    return Err(error);
                }
                cluster.reporter.warn(&error.message, error.hint.as_deref());
                nodes.push(NodeHandle {
                    name,
                    head: node.head,
                    address,
                    dashboard_port: ports.dashboard,
                    shell: None,
                    found: None,
                    served: None,
                    env: Vec::new(),
                });
                continue;
            }
            let mut env = Variables::new();
            // A Ray that `ray up` started may be too old for tokens to be on.
            if head.machine.tag(tags::GCS_PORT).is_some() || !cluster.config().uses_token() {
                env.push((
                    "RAY_AUTH_MODE".into(),
                    if cluster.config().uses_token() {
                        "token"
                    } else {
                        "disabled"
                    }
                    .into(),
                ));
            }
            let head_ip = head.machine.ip().filter(|_| cluster.is_local());
            env.extend(head_ip.map(|ip| ("RAY_ADDRESS".into(), format!("{ip}:{}", ports.gcs))));
            nodes.push(NodeHandle {
                name,
                head: node.head,
                address,
                dashboard_port: ports.dashboard,
                shell: found.shell(index),
                found: Some((found.clone(), index)),
                served: None,
                env,
            });
        }
    }
    match which {
        Nodes::One(typed) if nodes.is_empty() => Err(Error::new(
            ErrorKind::NotFound,
            format!("cluster `{}` has no node `{typed}`", cluster.name()),
        )
        .hint(format!(
            "its nodes are {}",
            quoted(view.observed.nodes.iter().map(|node| &node.name))
        ))),
        _ => Ok(nodes),
    }
}

pub(crate) async fn select_node(cluster: &Cluster, which: &Nodes) -> Result<NodeHandle> {
    let none = || {
        Error::new(
            ErrorKind::NotFound,
            format!("cluster `{}` has no such node", cluster.name()),
        )
    };
    select_nodes(cluster, which)
        .await?
        .into_iter()
        .next()
        .ok_or_else(none)
}

/// The variables with which a program on this machine connects to a cluster on it.
pub(crate) async fn client_env(cluster: &Cluster) -> Result<Vec<(String, String)>> {
    let head = select_node(cluster, &Nodes::Head).await?;
    let access = head
        .found
        .as_ref()
        .map(|(found, host)| &found.machine.hosts[*host].access);
    let (Some(Access::Local { client_env, .. }), Some(Local { tree, .. })) =
        (access, head.shell()?.transport.as_local())
    else {
        return Err(needs_tunnel(cluster.name().as_str()));
    };
    let token = cluster.config().uses_token().then(|| {
        (
            "RAY_AUTH_TOKEN_PATH".to_owned(),
            tree.home().join(".ray/auth_token").display().to_string(),
        )
    });
    Ok(client_env
        .iter()
        .chain(&head.env)
        .cloned()
        .chain(token)
        .collect())
}

pub fn needs_tunnel(cluster: &str) -> Error {
    let message =
        format!("cluster `{cluster}` runs on other machines, and is reached through a tunnel");
    let name = raylift_core::shell::quote(cluster);
    Error::new(ErrorKind::Usage, message).hint(format!(
        "`raylift tunnel {name} --client` opens one, and prints its variables"
    ))
}
