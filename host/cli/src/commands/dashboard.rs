use clap::Args;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::shell::quote;
use raylift_runtime::{ClusterService, Nodes};
use raylift_sys::PrivatePort;

use super::{ClusterArg, as_job, unless_interrupted};
use crate::context::Context;
use crate::output::err;

/// Open a tunnel to Ray's dashboard, until Ctrl-C
#[derive(Args)]
pub(crate) struct DashboardArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// The port on this machine
    #[arg(short, long, default_value_t = 8265)]
    port: u16,
    /// The port on the head [default: the one that Ray was started with]
    #[arg(long, value_name = "PORT")]
    remote_port: Option<u16>,
}

const STAYS_OPEN: &str =
    "the tunnel stays open until Ctrl-C, and other users of this machine cannot use it";

async fn listen(port: u16) -> Result<PrivatePort> {
    PrivatePort::bind(port).await.map_err(|error| {
        Error::new(
            ErrorKind::Local,
            format!("cannot listen on port {port}: {error}"),
        )
        .hint("choose another with `--port`")
    })
}

async fn relay(
    context: &Context,
    cluster: &dyn ClusterService,
    args: &DashboardArgs,
) -> Result<u8> {
    as_job::refuse(cluster, &[("--remote-port", args.remote_port.is_some())]).await?;
    let (jobs, listener) = (cluster.jobs().await?, listen(args.port).await?);
    let url = format!("http://{}", listener.address()?);
    context.result(&serde_json::json!({"dashboard": url}), || url.clone());
    err(STAYS_OPEN);
    unless_interrupted(jobs.relay(listener, String::new()))
        .await?
        .transpose()
        .map(|_| 0)
}

pub(super) async fn run(context: &Context, args: DashboardArgs) -> Result<u8> {
    let target = args.cluster.open(context).await?;
    // The relay adds the user's login and Ray's token, which the user of a managed cluster or a server may not have at hand.
    let is_relayed =
        args.remote_port.is_none() && target.local().is_none_or(|cluster| cluster.is_managed());
    let Some(cluster) = target.optional_node_access().await?.filter(|_| !is_relayed) else {
        return relay(context, &*target, &args).await;
    };
    let head = cluster.node(&Nodes::Head).await?;
    let remote = args.remote_port.unwrap_or(head.dashboard_port);
    let listener = if cluster.is_local() {
        None
    } else {
        Some(listen(args.port).await?)
    };
    let port = listener
        .as_ref()
        .map(PrivatePort::address)
        .transpose()?
        .map_or(remote, |address| address.port());
    let url = format!("http://127.0.0.1:{port}");
    context.result(&serde_json::json!({"dashboard": url}), || url.clone());
    if head.uses_token() {
        err(format!(
            "it asks for Ray's token: {} exec {} 'cat $RAY_AUTH_TOKEN_PATH'",
            context.program(),
            quote(cluster.name())
        ));
    }
    let Some(listener) = listener else {
        return Ok(0);
    };
    err(STAYS_OPEN);
    unless_interrupted(cluster.forward(listener, remote))
        .await?
        .transpose()
        .map(|_| 0)
}
