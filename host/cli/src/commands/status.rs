use std::io::IsTerminal;
use std::time::Duration;

use clap::Args;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::plan::ClusterState;
use raylift_runtime::ClusterService;

use super::{ClusterArg, unless_interrupted};
use crate::context::Context;
use crate::{output, render};

/// Show a cluster's nodes, resource usage and pending work
#[derive(Args)]
pub(crate) struct StatusArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// Go on showing it, until Ctrl-C or until the cluster is gone
    #[arg(short, long)]
    watch: bool,
    /// With --watch, the time between two checks
    #[arg(long, value_name = "SECONDS", default_value_t = 2, requires = "watch", value_parser = clap::value_parser!(u32).range(1..))]
    interval: u32,
}

pub(super) async fn run(context: &Context, args: StatusArgs) -> Result<u8> {
    if args.watch && context.json {
        return Err(Error::new(ErrorKind::Usage, "`--watch` has no JSON form")
            .hint("run `status --json` as often as you need"));
    }
    let cluster = args.cluster.open(context).await?;
    if args.watch {
        return unless_interrupted(watch(&*cluster, args.interval))
            .await?
            .unwrap_or(Ok(0));
    }
    let status = cluster.status().await?;
    Ok(context.result(&status, || render::status(&status)))
}

async fn watch(cluster: &dyn ClusterService, interval: u32) -> Result<u8> {
    let (mut shown, mut existed) = (String::new(), false);
    loop {
        let status = cluster.status().await?;
        let text = render::status(&status);
        if text != shown {
            let clear = if std::io::stdout().is_terminal() {
                "\x1b[H\x1b[2J"
            } else {
                ""
            };
            if !output::write(format!("{clear}{}\n\n", text.trim_end())) {
                return Ok(0);
            }
            shown = text;
        }
        if std::mem::replace(&mut existed, status.state != ClusterState::Absent) && !existed {
            return Ok(0);
        }
        tokio::time::sleep(Duration::from_secs(interval.into())).await;
    }
}
