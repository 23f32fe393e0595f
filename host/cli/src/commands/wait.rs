use std::time::Duration;

use clap::Args;
use raylift_core::api::{Result, WaitOptions};

use super::ClusterArg;
use crate::context::Context;
use crate::render;

/// Wait until a cluster is ready and its dashboard answers
#[derive(Args)]
pub(crate) struct WaitArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// Give up after this long, such as 90 (seconds) or 5m [default: the file's boot timeout, or 900 through a server, without time in a queue]
    #[arg(long, value_name = "TIME", value_parser = super::duration)]
    timeout: Option<Duration>,
    /// Do not wait for the dashboard
    #[arg(long)]
    no_dashboard: bool,
}

pub(super) async fn run(context: &Context, args: WaitArgs) -> Result<u8> {
    let options = WaitOptions {
        timeout: args.timeout,
        dashboard: !args.no_dashboard,
    };
    let status = args.cluster.open(context).await?.wait(options).await?;
    Ok(context.result(&status, || render::status(&status)))
}
