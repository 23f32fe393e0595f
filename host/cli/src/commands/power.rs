//! `stop` and `start`.

use std::sync::atomic::Ordering;

use clap::Args;
use raylift_core::api::{PowerRequest, Result};
use raylift_core::shell::quote;
use raylift_runtime::{ClusterService, Confirm};

use super::{ClusterArg, interruptible, up};
use crate::context::Context;

#[derive(Args)]
pub(crate) struct PowerArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// Show the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Allow it on a cluster that another user made; `stop` also needs this for a run of another machine
    #[arg(long)]
    adopt: bool,
}

impl PowerArgs {
    async fn open(
        &self,
        context: &Context,
    ) -> Result<(Box<dyn ClusterService>, PowerRequest, Option<Confirm>)> {
        context
            .progress
            .plan_is_result
            .store(self.dry_run && !context.json, Ordering::Relaxed);
        let request = PowerRequest {
            dry_run: self.dry_run,
            adopt: self.adopt,
            ..PowerRequest::default()
        };
        Ok((
            self.cluster.open(context).await?,
            request,
            context.confirm(self.yes),
        ))
    }
}

pub(super) async fn stop(context: &Context, args: PowerArgs) -> Result<u8> {
    let (cluster, options, confirm) = args.open(context).await?;
    let stopped =
        interruptible(context, &*cluster, cluster.stop(&options, confirm.as_ref())).await?;
    let (program, name) = (context.program(), quote(&stopped.name));
    let kept = if cluster.local().is_some_and(|cluster| cluster.is_managed()) {
        ""
    } else {
        "; its disks are kept, and may still be billed"
    };
    let delete = if stopped.stopped.is_empty() {
        ""
    } else {
        " --delete"
    };
    Ok(context.result(&stopped, || match (stopped.plan.is_empty(), args.dry_run) {
        (true, _) => format!("cluster `{}` has no running nodes", stopped.name),
        (false, true) => String::new(),
        (false, false) => format!(
            "cluster `{}` is stopped{kept}\n`{program} start {name}` starts it again, and `{program} down {name}{delete}` removes it",
            stopped.name
        ),
    }))
}

pub(super) async fn start(context: &Context, args: PowerArgs) -> Result<u8> {
    let (cluster, options, confirm) = args.open(context).await?;
    let summary = interruptible(
        context,
        &*cluster,
        cluster.start(&options, confirm.as_ref()),
    )
    .await?;
    let has_shell = !context.json && cluster.node_access().await.is_ok();
    Ok(context.result(&summary, || {
        if args.dry_run {
            String::new()
        } else {
            up::closing(context, (&*cluster, has_shell), &summary)
        }
    }))
}
