use std::path::Path;

use clap::Args;
use raylift_core::shell::quote;
use raylift_runtime::cluster::{Direction, Exec, Nodes, RunEnv};
use raylift_runtime::{Error, ErrorKind, Result};

use super::ClusterArg;
use super::exec::RunArgs;
use crate::context::Context;

/// Copy a Python script to the head, run it there, and pass on its exit status
#[derive(Args)]
pub(crate) struct SubmitArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    #[arg(value_hint = clap::ValueHint::FilePath)]
    script: String,
    /// The script's arguments; put `--` before any that raylift also has
    #[arg(allow_hyphen_values = true)]
    script_args: Vec<String>,
    /// The script's arguments as one piece of shell text
    #[arg(long, hide = true, allow_hyphen_values = true, conflicts_with = "script_args")]
    args: Option<String>,
    #[command(flatten)]
    run: RunArgs,
    /// More arguments for screen
    #[arg(long, value_name = "ARGS", requires = "screen", allow_hyphen_values = true)]
    extra_screen_args: Option<String>,
}

pub(super) async fn run(context: &Context, args: SubmitArgs) -> Result<u8> {
    let script = Path::new(&args.script);
    let name = script.file_name().filter(|_| script.is_file()).map(|name| name.to_string_lossy());
    let name =
        name.ok_or_else(|| Error::new(ErrorKind::Usage, format!("the script `{}` is not a file", args.script)))?;
    let cluster = args.run.session.open(context, &args.cluster).await?;
    let head = cluster.node(&Nodes::Head).await?;
    cluster.copy(&head, Direction::Up, Some((&args.script, &format!("~/{name}")))).await?;

    let arguments =
        args.args.unwrap_or_else(|| args.script_args.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" "));
    let command = format!("\"$(command -v python || echo python3)\" ~/{} {arguments}", quote(&name));
    let session = &args.run.session;
    let exec = Exec {
        detach: session.multiplexer(args.extra_screen_args),
        ..session.exec(context, command, RunEnv::Container)
    };
    args.run.finish(context, &args.cluster, &cluster, head, exec).await
}
