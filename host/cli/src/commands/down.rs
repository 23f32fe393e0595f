use std::sync::atomic::Ordering;

use clap::Args;
use raylift_runtime::Result;
use raylift_runtime::cluster::{DownOptions, Exec, Nodes, ProtectedWork, Purpose};

use super::{Naming, interruptible, target};
use crate::context::Context;

/// Remove a cluster, from every place in which it has been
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
    /// Allow removing a cluster that another user made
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
    /// Fail where the cluster is not from an `up` with this word
    #[arg(long, hide = true)]
    made_for: Option<String>,
}

pub(super) async fn run(context: &Context, args: DownArgs) -> Result<u8> {
    context.progress.plan_is_result.store(args.dry_run && !context.json, Ordering::Relaxed);
    let cluster = target(context, args.cluster.as_deref(), args.naming.open(context, Purpose::Use)).await?;
    if let Some((id, cluster)) = args.after.as_ref().zip(cluster.here()) {
        let exec = Exec { id: Some(id.clone()), marks_end: true, ..Exec::default() };
        return cluster.remove_after(id, &args.after_on.map_or(Nodes::Head, Nodes::One), &exec).await.map(|()| 0);
    }
    if let Some(word) = &args.made_for {
        cluster.require_made_for(word).await?;
    }
    let options = DownOptions {
        dry_run: args.dry_run,
        workers_only: args.workers_only,
        keep_min_workers: args.keep_min_workers,
        adopt: args.adopt,
        forget: args.forget,
        spare: ProtectedWork::Nothing,
        confirm: context.confirm(args.yes),
    };
    let removal = interruptible(context, &cluster, cluster.down(&options)).await?;
    Ok(context.result(&removal, || {
        let outcome = match (args.workers_only || args.keep_min_workers, removal.changed) {
            _ if args.dry_run && !removal.plan.is_empty() => return String::new(),
            _ if !removal.complete => "is forgotten",
            (true, true) => "has lost those workers, and its head is still running",
            (true, false) => "has no worker to remove",
            (false, true) => "is removed",
            (false, false) => "does not exist",
        };
        let searched: String = removal.searched.iter().map(|location| format!("\n  searched: {location}")).collect();
        format!("cluster `{}` {outcome}{searched}", removal.name)
    }))
}
