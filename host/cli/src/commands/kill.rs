use clap::Args;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_runtime::{NodeHandle, Nodes};

use super::ClusterArg;
use crate::context::Context;

/// Stop Ray on a random worker, to test how a program copes
#[derive(Args)]
pub(crate) struct KillArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// Terminate the machine too
    #[arg(long)]
    hard: bool,
    /// Allow it on a cluster that another user made
    #[arg(long)]
    adopt: bool,
}

pub(super) async fn run(context: &Context, args: KillArgs) -> Result<u8> {
    let cluster = args.cluster.node_access(context).await?;
    cluster.require_machines("`kill-random-node`")?;
    let workers: Vec<_> = cluster
        .nodes(&Nodes::Workers)
        .await?
        .into_iter()
        .filter(NodeHandle::is_available)
        .collect();
    let worker = fastrand::choice(&workers).ok_or_else(|| {
        Error::new(
            ErrorKind::NotFound,
            format!("cluster `{}` has no workers", cluster.name()),
        )
    })?;
    context.require(
        args.yes,
        &format!("Kill `{}`, with any work on it?", worker.name),
        "-y",
    )?;
    cluster.kill(worker, args.hard, args.adopt).await?;
    Ok(context.result(
        &serde_json::json!({"node": worker.name, "ip": worker.address}),
        || format!("killed node `{}` with IP {}", worker.name, worker.address),
    ))
}
