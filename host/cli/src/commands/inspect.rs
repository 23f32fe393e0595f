//! The commands that only print what they find.

use raylift_core::names::slug;
use raylift_core::shell::quote;
use raylift_runtime::Result;
use raylift_runtime::cluster::{Node, Nodes};
use serde_json::{Map, Value, json};

use super::ClusterArg;
use crate::context::Context;

pub(super) async fn env(context: &Context, cluster: ClusterArg) -> Result<u8> {
    let variables = cluster.open(context).await?.client_env().await?;
    let object: Map<_, _> = variables.iter().map(|(name, value)| (name.clone(), Value::from(value.as_str()))).collect();
    // A token in the variable would beat the one in the file.
    let exports = variables.iter().map(|(name, value)| format!("export {name}={}\n", quote(value)));
    Ok(context.result(&object, || exports.chain(["unset RAY_AUTH_TOKEN".to_owned()]).collect()))
}

pub(super) async fn head_ip(context: &Context, cluster: ClusterArg) -> Result<u8> {
    let head = cluster.open(context).await?.node(&Nodes::Head).await?;
    Ok(context.result(&json!({"ip": head.address}), || head.address.clone()))
}

pub(super) async fn worker_ips(context: &Context, cluster: ClusterArg) -> Result<u8> {
    let workers = cluster.open(context).await?.nodes(&Nodes::Workers).await?;
    let addresses: Vec<_> = workers.into_iter().filter(Node::is_available).map(|node| node.address).collect();
    Ok(context.result(&json!({"ips": addresses}), || addresses.join("\n")))
}

pub(super) async fn ssh_config(context: &Context, cluster: ClusterArg) -> Result<u8> {
    let cluster = cluster.open(context).await?;
    let plain = |text: &str| {
        if text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) {
            text.to_owned()
        } else {
            slug(text, 60)
        }
    };
    let mut text = String::new();
    for node in cluster.nodes(&Nodes::All).await?.iter().filter(|node| node.is_available()) {
        text += &format!("Host {}-{}\n", plain(cluster.name().as_str()), plain(&node.name));
        text.extend(node.ssh_config()?.iter().map(|(name, value)| format!("  {name} {value}\n")));
        text.push('\n');
    }
    Ok(context.result(&json!({"ssh_config": text}), || text.clone()))
}
