use std::net::{Ipv4Addr, TcpListener};

use clap::Args;
use raylift_core::shell::quote;
use raylift_runtime::cluster::{Exec, Nodes};
use raylift_runtime::{Error, ErrorKind, Result};

use super::remote::attached;
use super::{ClusterArg, as_job, unless_interrupted};
use crate::context::Context;
use crate::output::err;
use crate::target::Target;

/// Open a tunnel to Ray's dashboard, until Ctrl-C
#[derive(Args)]
pub(crate) struct DashboardArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// The port on this computer
    #[arg(short, long, default_value_t = 8265)]
    port: u16,
    /// The port on the head [default: the one that Ray was started with]
    #[arg(long, value_name = "PORT")]
    remote_port: Option<u16>,
}

fn listen(port: u16) -> Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).map_err(|error| {
        Error::new(ErrorKind::Local, format!("cannot listen on port {port}: {error}"))
            .hint("choose another with `--port`")
    })
}

async fn relay(context: &Context, cluster: &Target, args: &DashboardArgs) -> Result<u8> {
    as_job::refuse(cluster, &[("--remote-port", args.remote_port.is_some())])?;
    let (jobs, listener) = (cluster.jobs().await?, listen(args.port)?);
    let url = format!("http://{}", listener.local_addr()?);
    listener.set_nonblocking(true)?;
    context.result(&serde_json::json!({"dashboard": url}), || url.clone());
    err("until Ctrl-C, anyone on this computer can use the dashboard there as you");
    unless_interrupted(jobs.relay(listener.try_into()?, String::new())).await?.transpose().map(|_| 0)
}

pub(super) async fn run(context: &Context, args: DashboardArgs) -> Result<u8> {
    let target = args.cluster.target(context).await?;
    let Some(cluster) = target.here().filter(|_| target.has_shells()) else {
        return relay(context, &target, &args).await;
    };
    let head = cluster.node(&Nodes::Head).await?;
    let remote = args.remote_port.unwrap_or(head.dashboard_port);
    let port = if cluster.is_local() { remote } else { listen(args.port)?.local_addr()?.port() };
    let url = format!("http://127.0.0.1:{port}");
    context.result(&serde_json::json!({"dashboard": url}), || url.clone());
    if head.uses_token() {
        err(format!(
            "it asks for Ray's token: {} exec {} 'cat ~/.ray/auth_token'",
            context.program(),
            quote(cluster.name().as_str())
        ));
    }
    if cluster.is_local() {
        return Ok(0);
    }
    err("the tunnel stays open until Ctrl-C");
    attached(&head, &Exec { forwards: vec![(port, remote)], ..Exec::default() }).await
}
