//! `config`, `schema`, `completions` and `man`: descriptions for other tools.

use std::path::Path;

use clap::{Args, CommandFactory};
use raylift_core::api::Result;
use raylift_core::yaml;
use raylift_runtime::Purpose;
use serde_json::json;

use super::{Cli, ClusterArg};
use crate::context::Context;
use crate::output;

/// Print a cluster's file with every default filled in
#[derive(Args)]
pub(crate) struct ConfigArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// First let the provider make what a launch needs, such as an SSH key
    #[arg(long)]
    prepare: bool,
}

pub(super) async fn config(context: &Context, args: ConfigArgs) -> Result<u8> {
    let open = args.cluster.naming.open(
        context,
        if args.prepare {
            Purpose::Launch
        } else {
            Purpose::Use
        },
    );
    let file = context
        .service()?
        .full_file(&super::source(context, &args.cluster.cluster)?, &open)
        .await?;
    Ok(context.result(&file, || yaml::to_string(&file)))
}

pub(super) async fn schema(context: &Context) -> Result<u8> {
    output::json(&context.local.schema().await?);
    Ok(0)
}

pub(super) fn completions(context: &Context, shell: clap_complete::Shell) -> u8 {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "raylift", &mut script);
    let script = String::from_utf8_lossy(&script);
    context.result(&json!({"script": script}), || script.to_string())
}

pub(super) fn man(context: &Context, directory: &Path) -> Result<u8> {
    fs_err::create_dir_all(directory)?;
    clap_mangen::generate_to(super::help::documented(), directory)?;
    Ok(context.result(&json!({"path": directory}), String::new))
}
