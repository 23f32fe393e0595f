//! The commands that only print what they find.

use raylift_core::api::{Error, ErrorKind, NodeKind, Result};
use raylift_core::names::slug;
use raylift_core::shell::quote;
use raylift_runtime::Nodes;
use serde_json::{Map, Value, json};

use super::ClusterArg;
use crate::context::Context;

pub(super) async fn env(context: &Context, cluster: ClusterArg) -> Result<u8> {
    let variables = cluster.open(context).await?.client_env().await?;
    let object: Map<_, _> = variables
        .iter()
        .map(|(name, value)| (name.clone(), Value::from(value.as_str())))
        .collect();
    // A token in the variable would beat the one in the file.
    let exports = variables
        .iter()
        .map(|(name, value)| format!("export {name}={}\n", quote(value)));
    Ok(context.result(&object, || {
        exports.chain(["unset RAY_AUTH_TOKEN".to_owned()]).collect()
    }))
}

pub(super) async fn head_ip(context: &Context, cluster: ClusterArg) -> Result<u8> {
    let target = cluster.open(context).await?;
    let none = || {
        Error::new(
            ErrorKind::NotFound,
            format!("cluster `{}` has no running head", target.name()),
        )
    };
    let address = target
        .addresses(NodeKind::Head)
        .await?
        .into_iter()
        .next()
        .ok_or_else(none)?;
    Ok(context.result(&json!({"ip": address}), || address.clone()))
}

pub(super) async fn worker_ips(context: &Context, cluster: ClusterArg) -> Result<u8> {
    let addresses = cluster
        .open(context)
        .await?
        .addresses(NodeKind::Worker)
        .await?;
    Ok(context.result(&json!({"ips": addresses}), || addresses.join("\n")))
}

pub(super) async fn ssh_config(context: &Context, cluster: ClusterArg) -> Result<u8> {
    let cluster = cluster.node_access(context).await?;
    let plain = |text: &str| {
        if text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        {
            text.to_owned()
        } else {
            slug(text, 60)
        }
    };
    let mut text = String::new();
    for node in cluster
        .nodes(&Nodes::All)
        .await?
        .iter()
        .filter(|node| node.is_available())
    {
        text += &format!("Host {}-{}\n", plain(cluster.name()), plain(&node.name));
        let settings = match node.user_on_server().await? {
            Some(user) => {
                super::proxy::ssh_settings(context, cluster.name(), &node.name, &user).await?
            }
            None => node.ssh_config()?,
        };
        text.extend(
            settings
                .iter()
                .map(|(name, value)| format!("  {name} {value}\n")),
        );
        text.push('\n');
    }
    Ok(context.result(&json!({"ssh_config": text}), || text.clone()))
}
