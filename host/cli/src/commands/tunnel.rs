use std::collections::BTreeMap;

use clap::Args;
use raylift_core::api::Result;
use raylift_core::shell::quote;
use raylift_ray::jobs::STAND_IN_TOKEN;
use raylift_runtime::NodeAccess;
use raylift_sys::{PrivatePort, random_hex};
use serde_json::{Map, Value, json};

use super::ports::{first_error, listen, port_pair};
use super::{ClusterArg, as_job, unless_interrupted};
use crate::context::Context;

/// Let Ray's own clients on this machine reach a cluster, and forward other ports, until Ctrl-C
#[derive(Args)]
pub(crate) struct TunnelArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// Also forward this port from this machine to the head, or LOCAL:REMOTE, where 0 picks a free one; may be repeated
    #[arg(short, long, value_name = "PORT", value_parser = port_pair)]
    port_forward: Vec<(u16, u16)>,
    /// Also forward the Ray Client port for `ray.init()`, and print the cluster's Ray and Python versions
    #[arg(long)]
    client: bool,
    /// Put no secret in the dashboard's URL, for a client that takes only a host and a port; only your own processes can then connect
    #[arg(long)]
    open: bool,
}

pub(super) async fn run(context: &Context, args: TunnelArgs) -> Result<u8> {
    let cluster = args.cluster.open(context).await?;
    as_job::refuse(
        &*cluster,
        &[("--port-forward", !args.port_forward.is_empty())],
    )
    .await?;
    let nodes = cluster.optional_node_access().await?;
    let listeners = listen(
        &args.port_forward,
        nodes.as_ref().is_some_and(NodeAccess::is_local),
    )
    .await?;
    let mut ports = BTreeMap::from_iter(
        args.port_forward
            .iter()
            .map(|(local, remote)| (*remote, *local)),
    );
    for (listener, remote) in &listeners {
        ports.insert(*remote, listener.address()?.port());
    }
    let (jobs, listener) = (cluster.jobs().await?, PrivatePort::bind(0).await?);
    let listener = if args.open {
        listener
    } else {
        listener.guarded_by_secret()
    };
    let prefix = if args.open {
        String::new()
    } else {
        format!("/{}", random_hex::<16>())
    };
    let url = format!("http://{}{prefix}", listener.address()?);
    let client = match args.client {
        true => Some(cluster.client_tunnel().await?),
        false => None,
    };
    // A Ray with no dashboard still takes clients, and checks their versions itself.
    let versions = if args.client {
        jobs.versions().await.ok()
    } else {
        None
    };
    let for_jobs = [
        ("RAY_API_SERVER_ADDRESS", url.as_str()),
        ("RAY_DASHBOARD_ADDRESS", &url),
    ]
    .into_iter();
    let for_jobs = for_jobs.chain(
        client
            .is_none()
            .then_some(("RAY_AUTH_TOKEN", STAND_IN_TOKEN)),
    );
    let for_jobs = for_jobs.map(|(name, value)| (name.to_owned(), value.to_owned()));
    let variables = for_jobs.chain(client.iter().flat_map(|client| client.variables.clone()));
    let object: Map<_, _> = variables
        .clone()
        .map(|(name, value)| (name, Value::from(value)))
        .collect();
    context
        .result(&json!({"name": cluster.name(), "dashboard": url, "variables": object, "versions": versions, "ports": ports}), || {
            variables.map(|(name, value)| format!("export {name}={}\n", quote(&value))).collect()
        });
    for (remote, local) in ports.iter().filter(|_| !context.json) {
        context.progress.note(format!(
            "127.0.0.1:{local} leads to port {remote} of the head"
        ));
    }
    let forwards = listeners
        .into_iter()
        .filter_map(|(listener, port)| Some(nodes.as_ref()?.forward(listener, port)));
    let serve = async {
        tokio::select! {
            error = first_error(forwards) => error,
            Err(error) = jobs.relay(listener, prefix) => error,
            Some(Err(error)) = async { Some(client?.serve().await) } => error,
        }
    };
    // Stdout has had its one document.
    Ok(unless_interrupted(serve)
        .await?
        .map_or(0, |error| crate::output::explain(&error)))
}
