use clap::Args;
use raylift_core::api::Result;
use raylift_core::shell::quote;
use raylift_sys::{PrivatePort, random_hex};
use serde_json::{Map, Value, json};

use super::{ClusterArg, unless_interrupted};
use crate::context::Context;

/// Let Ray's own clients on this machine reach a cluster, until Ctrl-C
#[derive(Args)]
pub(crate) struct TunnelArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// Also open a way for `ray.init()`, and ask for the cluster's versions
    #[arg(long)]
    client: bool,
    /// Put no secret in the dashboard's URL, for a client that takes only a host and a port; only your own processes can then connect
    #[arg(long)]
    open: bool,
}

pub(super) async fn run(context: &Context, args: TunnelArgs) -> Result<u8> {
    let cluster = args.cluster.open(context).await?;
    if args.client {
        context.require_no_server("`--client`, and so `ray.init()`,")?;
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
    let client = match cluster.local().filter(|_| args.client) {
        Some(cluster) => Some(cluster.client_tunnel().await?),
        None => None,
    };
    // A Ray with no dashboard still takes clients, and checks their versions itself.
    let versions = if args.client {
        jobs.versions().await.ok()
    } else {
        None
    };
    let for_jobs = [("RAY_API_SERVER_ADDRESS".to_owned(), url.clone())].into_iter();
    let variables = for_jobs.chain(client.iter().flat_map(|client| client.variables.clone()));
    let object: Map<_, _> = variables
        .clone()
        .map(|(name, value)| (name, Value::from(value)))
        .collect();
    context
        .result(&json!({"name": cluster.name(), "dashboard": url, "variables": object, "versions": versions}), || {
            variables.map(|(name, value)| format!("export {name}={}\n", quote(&value))).collect()
        });
    let serve = async {
        tokio::select! {
            Err(error) = jobs.relay(listener, prefix) => error,
            Some(Err(error)) = async { Some(client?.serve().await) } => error,
        }
    };
    // Stdout has had its one document.
    Ok(unless_interrupted(serve)
        .await?
        .map_or(0, |error| crate::output::explain(&error)))
}
