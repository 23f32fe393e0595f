use std::net::{Ipv4Addr, TcpListener};

use clap::Args;
use raylift_core::shell::quote;
use raylift_runtime::cluster::{Exec, Nodes};
use raylift_runtime::{Error, ErrorKind, Result};

use super::ClusterArg;
use super::exec::attached;
use crate::context::Context;
use crate::output::err;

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

pub(super) async fn run(context: &Context, args: DashboardArgs) -> Result<u8> {
    let cluster = args.cluster.open(context).await?;
    let head = cluster.node(&Nodes::Head).await?;
    let remote = args.remote_port.unwrap_or(head.dashboard_port);
    let mut port = remote;
    if !cluster.is_local() {
        let taken = |error| {
            Error::new(ErrorKind::Local, format!("cannot listen on port {}: {error}", args.port))
                .hint("choose another with `--port`")
        };
        port = TcpListener::bind((Ipv4Addr::LOCALHOST, args.port)).map_err(taken)?.local_addr()?.port();
    }
    let url = format!("http://127.0.0.1:{port}");
    context.result(&serde_json::json!({"url": url}), || url.clone());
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
