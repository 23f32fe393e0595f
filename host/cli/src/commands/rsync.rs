use clap::Args;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::count;
use raylift_core::transfer::FileAction;
use raylift_remote::node::transfer::Downloaded;
use raylift_runtime::{Nodes, Uploaded};
use serde_json::json;

use super::ClusterArg;
use crate::context::Context;

/// Beyond these, only `--json` names each file.
const FILES_NAMED: usize = 20;

#[derive(Args)]
pub(crate) struct RsyncArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// What to copy [default: every path in `file_mounts`]
    #[arg(requires = "target")]
    source: Option<String>,
    /// Where to put it
    target: Option<String>,
    /// Every node, which is the default for uploading the mounts. When copying down, each gets a directory of its name under TARGET
    #[arg(short = 'A', long, conflicts_with = "node")]
    all_nodes: bool,
    /// The node with this name or address
    #[arg(long, aliases = ["node-ip", "ip-address"])]
    node: Option<String>,
    /// Also replace files that have changed at the destination. A node keeps its versions in its trash, and this machine does not
    #[arg(long)]
    overwrite: bool,
}

impl RsyncArgs {
    fn nodes(&self, all_by_default: bool) -> Nodes {
        match &self.node {
            Some(node) => Nodes::One(node.clone()),
            None if self.all_nodes || all_by_default => Nodes::All,
            None => Nodes::Head,
        }
    }

    fn paths(&self) -> Option<(&str, &str)> {
        self.source.as_deref().zip(self.target.as_deref())
    }
}

fn listed(heading: &str, lines: Vec<String>) -> String {
    let named: String = lines
        .iter()
        .take(FILES_NAMED)
        .map(|line| format!("  {line}\n"))
        .collect();
    let more = if lines.len() > FILES_NAMED {
        format!("  and {} more\n", lines.len() - FILES_NAMED)
    } else {
        String::new()
    };
    format!("{heading} {}\n{named}{more}", count(lines.len(), "file"))
}

pub(super) async fn up(context: &Context, args: RsyncArgs) -> Result<u8> {
    let cluster = args.cluster.node_access(context).await?;
    let uploaded = match args.paths() {
        Some((local, remote)) => {
            cluster
                .upload_path(&args.nodes(false), local, remote)
                .await?
        }
        None => {
            cluster
                .upload_mounts(&args.nodes(true), args.overwrite)
                .await?
        }
    };
    context.progress.note(format!(
        "uploaded to {}",
        count(uploaded.nodes.len(), "node")
    ));
    Ok(context.result(&uploaded, || kept_files(&uploaded)))
}

pub(super) fn kept_files(uploaded: &Uploaded) -> String {
    let kept = uploaded
        .files
        .iter()
        .filter(|change| change.action == FileAction::Keep);
    let kept: Vec<_> = kept
        .map(|change| raylift_core::text::neutralise(&change.path))
        .collect();
    match kept.is_empty() {
        true => String::new(),
        false => {
            listed("kept the nodes' own version of", kept)
                + "`rsync-up --overwrite` replaces those that you have too"
        }
    }
}

pub(super) fn report(Downloaded { copied, skipped }: &Downloaded) -> String {
    let mut text = listed("copied", copied.clone());
    if !skipped.is_empty() {
        text += &listed(
            "skipped",
            skipped
                .iter()
                .map(|one| format!("{}: {}", one.path, one.reason.explain()))
                .collect(),
        );
        text += "`--overwrite` replaces local changes with the node's version";
    }
    text
}

pub(super) async fn down(context: &Context, args: RsyncArgs) -> Result<u8> {
    if args.all_nodes && args.source.is_none() {
        return Err(Error::new(
            ErrorKind::Usage,
            "the nodes' mounts would overwrite each other",
        )
        .hint("give a source and a target, or one node"));
    }
    let cluster = args.cluster.node_access(context).await?;
    let nodes = cluster.nodes(&args.nodes(false)).await?;
    let download = async {
        match args.paths() {
            Some(paths) => {
                cluster
                    .download_path(&nodes, paths, args.all_nodes, args.overwrite)
                    .await
            }
            None => cluster.download_mounts(&nodes[0], args.overwrite).await,
        }
    };
    let downloaded = download.await?;
    let names: Vec<_> = nodes.iter().map(|node| &node.name).collect();
    let document =
        json!({"nodes": names, "copied": downloaded.copied, "skipped": downloaded.skipped});
    Ok(context.result(&document, || report(&downloaded)))
}
