use clap::Args;
use futures_util::future::join_all;
use raylift_runtime::cluster::{Direction, Node, Nodes};
use raylift_runtime::{Error, ErrorKind, Result};

use super::ClusterArg;
use crate::context::Context;

#[derive(Args)]
pub(crate) struct RsyncArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// What to copy [default: every path in `file_mounts`]
    #[arg(requires = "target")]
    source: Option<String>,
    /// Where to put it
    target: Option<String>,
    /// Every node. When copying down, each gets a directory of its name under TARGET
    #[arg(short = 'A', long, conflicts_with = "node")]
    all_nodes: bool,
    /// The node with this name or address
    #[arg(long, aliases = ["node-ip", "ip-address"])]
    node: Option<String>,
}

pub(super) async fn run(context: &Context, args: RsyncArgs, direction: Direction) -> Result<u8> {
    let gathers = args.all_nodes && direction == Direction::Down;
    if gathers && args.source.is_none() {
        return Err(Error::new(ErrorKind::Usage, "the nodes' mounts would overwrite each other")
            .hint("give a source and a target, or one node"));
    }
    let cluster = args.cluster.open(context).await?;
    let nodes = cluster
        .nodes(&if args.all_nodes { Nodes::All } else { args.node.clone().map_or(Nodes::Head, Nodes::One) })
        .await?;
    let copy = async |node: &Node| {
        let Some((source, target)) = args.source.as_deref().zip(args.target.as_deref()) else {
            return cluster.copy(node, direction, None).await;
        };
        let own = format!("{target}/{}/", node.name.replace('/', "_"));
        let paths = match direction {
            Direction::Up => (source, target),
            Direction::Down if gathers => (own.as_str(), source),
            Direction::Down => (target, source),
        };
        cluster.copy(node, direction, Some(paths)).await
    };
    let mut errors = join_all(nodes.iter().map(copy)).await.into_iter().filter_map(Result::err);
    if let Some(mut first) = errors.next() {
        first.message.extend(errors.map(|other| format!("\n{other}")));
        return Err(first);
    }
    let names: Vec<_> = nodes.iter().map(|node| &node.name).collect();
    Ok(context.result(&serde_json::json!({"nodes": names}), String::new))
}
