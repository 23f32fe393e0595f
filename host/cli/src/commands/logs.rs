use clap::Args;
use raylift_runtime::Result;
use raylift_server::wire::NodeLog;
use serde_json::{Value, json};

use super::ClusterArg;
use crate::client::escape;
use crate::context::Context;
use crate::target::Target;

/// Show the output of each node's set-up, also after the node is gone
#[derive(Args)]
pub(crate) struct LogsArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// Only this node, such as `head` or `worker-2`
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Only the last so many lines of each log
    #[arg(long, value_name = "N")]
    lines: Option<usize>,
    /// Show what each run did, in place of the commands' output
    #[arg(long, conflicts_with = "node")]
    events: bool,
}

fn last<T>(items: &[T], wanted: Option<usize>) -> &[T] {
    &items[items.len().saturating_sub(wanted.unwrap_or(usize::MAX))..]
}

fn describe(event: &Value) -> String {
    let steps = event["plan"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|line| format!("{} {}", line["action"].as_str().unwrap_or_default(), line["count"]));
    let words = ["time", "event", "node", "message", "detail"]
        .into_iter()
        .filter_map(|key| event[key].as_str().map(str::to_owned));
    words.chain(steps).collect::<Vec<_>>().join("  ") + "\n"
}

/// Each with its file, where that is on this computer.
async fn logs(target: &Target, node: Option<&str>) -> Result<Vec<(NodeLog, Option<String>)>> {
    let read = |(node, path): (String, std::path::PathBuf)| {
        let lines = String::from_utf8_lossy(&fs_err::read(&path)?).lines().map(str::to_owned).collect();
        Ok((NodeLog { node, lines }, Some(path.display().to_string())))
    };
    match target {
        Target::Here(cluster) => cluster.logs(node)?.into_iter().map(read).collect(),
        Target::There(remote) => {
            let query = node.map(|node| format!("?node={}", escape(node))).unwrap_or_default();
            Ok(remote.get::<Vec<_>>(&format!("/logs{query}")).await?.into_iter().map(|log| (log, None)).collect())
        }
    }
}

pub(super) async fn run(context: &Context, args: LogsArgs) -> Result<u8> {
    let target = args.cluster.target(context).await?;
    if args.events {
        let events = match &target {
            Target::Here(cluster) => cluster.events()?,
            Target::There(remote) => remote.get("/events").await?,
        };
        let events = last(&events, args.lines);
        return Ok(context.result(&events, || events.iter().map(describe).collect()));
    }
    let (mut shown, mut text) = (Vec::new(), String::new());
    for (NodeLog { node, lines }, path) in logs(&target, args.node.as_deref()).await? {
        let lines = last(&lines, args.lines);
        let prefix = if args.node.is_some() { String::new() } else { format!("{node} | ") };
        text.extend(lines.iter().map(|line| format!("{prefix}{line}\n")));
        shown.push(json!({"node": node, "path": path, "lines": lines}));
    }
    Ok(context.result(&shown, || text))
}
