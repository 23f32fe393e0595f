use clap::{ArgGroup, Args};
use raylift_core::api::{Error, ErrorKind, Result, RunEnv};
use raylift_runtime::{Exec, Nodes};

use super::ClusterArg;
use super::exec::SessionArgs;
use super::ports::while_forwarding;
use super::remote::{attached, exit_code};
use crate::context::Context;

/// Open a shell on the head, even if its setup failed
#[derive(Args)]
#[command(group(ArgGroup::new("multiplexer").args(["screen", "tmux"])))]
pub(crate) struct AttachArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    #[command(flatten)]
    session: SessionArgs,
    /// Start a new screen or tmux session, even if there is one
    #[arg(short = 'N', long, requires = "multiplexer")]
    new: bool,
    /// Attach to the node with this name or address
    #[arg(long, alias = "node-ip")]
    node: Option<String>,
}

pub(super) async fn run(context: &Context, args: AttachArgs) -> Result<u8> {
    if context.json {
        return Err(Error::new(ErrorKind::Usage, "a shell has no JSON form").hint("use `exec`"));
    }
    let command = match (args.session.tmux, args.session.screen, args.new) {
        // By default tmux starts a login shell, which would reset `PATH` and so leave the Python environment.
        (true, _, true) => r#"tmux new ${VIRTUAL_ENV:+"${SHELL:-bash}"}"#,
        (true, _, false) => {
            r#"tmux attach 2>/dev/null || tmux new ${VIRTUAL_ENV:+"${SHELL:-bash}"}"#
        }
        (_, true, true) => "screen -L",
        (_, true, false) => "screen -L -xRR",
        _ => "\"${SHELL:-bash}\"",
    };
    let target = args.session.open(context, &args.cluster).await?;
    let cluster = target.node_access().await?;
    let node = cluster
        .node(&args.node.map_or(Nodes::Head, Nodes::One))
        .await?;
    // A shell that is left open is no job for `down` to end.
    let exec = Exec {
        id: None,
        ..args.session.exec(context, command.into(), RunEnv::Auto)
    };
    cluster
        .while_in_use(while_forwarding(
            &node,
            &args.session.port_forward,
            attached(&node, &exec),
        ))
        .await
        .map(exit_code)
}
