use clap::Args;
use raylift_runtime::Result;
use serde_json::{Value, json};

use super::ClusterArg;
use crate::context::Context;

/// Show the output of each node's set-up, also after the node is gone
#[derive(Args)]
pub(crate) struct LogsArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// One node, such as `head` or `worker-2` [default: all]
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

pub(super) async fn run(context: &Context, args: LogsArgs) -> Result<u8> {
    let cluster = args.cluster.open(context).await?;
    if args.events {
        let events = cluster.events()?;
        let events = last(&events, args.lines);
        return Ok(context.result(&events, || events.iter().map(describe).collect()));
    }
    let (mut logs, mut text) = (Vec::new(), String::new());
    for (node, path) in cluster.logs(args.node.as_deref())? {
        let log = String::from_utf8_lossy(&fs_err::read(&path)?).into_owned();
        let lines: Vec<_> = log.lines().collect();
        let lines = last(&lines, args.lines);
        let prefix = if args.node.is_some() { String::new() } else { format!("{node} | ") };
        text.extend(lines.iter().map(|line| format!("{prefix}{line}\n")));
        logs.push(json!({"node": node, "path": path.to_string_lossy(), "lines": lines}));
    }
    Ok(context.result(&logs, || text))
}
