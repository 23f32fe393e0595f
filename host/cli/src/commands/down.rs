use std::sync::atomic::Ordering;

use clap::Args;
use raylift_core::api::{DownRequest, Removal, Result};
use raylift_runtime::{Exec, Nodes, Purpose};

use super::{Naming, interruptible};
use crate::context::Context;

/// Remove a cluster
#[derive(Args)]
pub(crate) struct DownArgs {
    /// A cluster file, or the name of a known cluster [default: the one that a bare `up` makes]
    #[arg(value_hint = clap::ValueHint::FilePath)]
    cluster: Option<String>,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// Show what would be removed, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    naming: Naming,
    /// Keep the head
    #[arg(long)]
    workers_only: bool,
    /// Keep the head, and each type's `min_workers`
    #[arg(long)]
    keep_min_workers: bool,
    /// Also delete the machines that `cache_stopped_nodes` would keep, with their disks
    #[arg(long)]
    delete: bool,
    /// Allow removing a cluster that another user made, or that belongs to a run of another machine
    #[arg(long)]
    adopt: bool,
    /// Drop the local record even if some nodes could not be removed
    #[arg(long, conflicts_with_all = ["workers_only", "keep_min_workers"])]
    forget: bool,
    /// First wait for the command with this id. It serves `--stop` with `--tmux` or `--screen`.
    #[arg(long, hide = true)]
    after: Option<String>,
    /// The node of that command [default: the head]
    #[arg(long, hide = true, requires = "after")]
    after_on: Option<String>,
    /// Fail where the cluster is not from an `up` with this run id
    #[arg(long, hide = true)]
    made_for: Option<String>,
}

pub(super) async fn run(context: &Context, args: DownArgs) -> Result<u8> {
    context
        .progress
        .plan_is_result
        .store(args.dry_run && !context.json, Ordering::Relaxed);
    let cluster = super::open(
        context,
        args.cluster.as_deref(),
        args.naming.open(context, Purpose::Use),
    )
    .await?;
    if let Some(id) = &args.after {
        let exec = Exec {
            id: Some(id.clone()),
            marks_end: true,
            ..Exec::default()
        };
        let remove = async |request| cluster.down(&request, None).await.map(drop);
        return cluster
            .node_access()
            .await?
            .remove_after(
                id,
                &args.after_on.map_or(Nodes::Head, Nodes::One),
                &exec,
                remove,
            )
            .await
            .map(|()| 0);
    }
    let options = DownRequest {
        dry_run: args.dry_run,
        workers_only: args.workers_only,
        keep_min_workers: args.keep_min_workers,
        delete: args.delete,
        adopt: args.adopt,
        forget: args.forget,
        made_for: args.made_for,
        ..DownRequest::default()
    };
    let removal = interruptible(
        context,
        &*cluster,
        cluster.down(&options, context.confirm(args.yes).as_ref()),
    )
    .await?;
    Ok(context.result(&removal, || describe(&removal, &options)))
}

fn describe(removal: &Removal, request: &DownRequest) -> String {
    let outcome = match (request.keeps_head(), removal.changed) {
        _ if request.dry_run && !removal.plan.is_empty() => return String::new(),
        _ if !removal.complete => "is forgotten",
        (true, true) => "has lost those workers, and its head is still running",
        (true, false) => "has no worker to remove",
        (false, _) if !removal.stopped.is_empty() => "is stopped",
        (false, true) => "is removed",
        (false, false) => "does not exist",
    };
    let mut text = format!("cluster `{}` {outcome}", removal.name);
    for (label, items) in [
        ("searched", &removal.searched),
        ("left on the hosts", &removal.left),
        ("stopped", &removal.stopped),
        ("still billed", &removal.billed),
    ] {
        text.extend(items.iter().map(|item| format!("\n  {label}: {item}")));
    }
    text
}
