use clap::Args;
use raylift_core::api::Result;
use raylift_core::api::server::NodeLog;
use serde_json::{Value, json};

use super::ClusterArg;
use crate::context::Context;

/// Show the output of each node's setup, or on Kubernetes each pod's log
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
    let steps = event["plan"].as_array().into_iter().flatten().map(|line| {
        format!(
            "{} {}",
            line["action"].as_str().unwrap_or_default(),
            line["count"]
        )
    });
    let words = ["time", "event", "node", "message", "detail"]
        .into_iter()
        .filter_map(|key| event[key].as_str().map(str::to_owned));
    words.chain(steps).collect::<Vec<_>>().join("  ") + "\n"
}

pub(super) async fn run(context: &Context, args: LogsArgs) -> Result<u8> {
    let target = args.cluster.open(context).await?;
    if args.events {
        let events = target.events().await?;
        let events = last(&events, args.lines);
        return Ok(context.result(&events, || events.iter().map(describe).collect()));
    }
    let (mut shown, mut text) = (Vec::new(), String::new());
    for (NodeLog { node, lines }, path) in target.logs(args.node.as_deref()).await? {
        let lines = last(&lines, args.lines);
        let prefix = if args.node.is_some() {
            String::new()
        } else {
            format!("{node} | ")
        };
        text.extend(lines.iter().map(|line| format!("{prefix}{line}\n")));
        shown.push(json!({"node": node, "path": path, "lines": lines}));
    }
    Ok(context.result(&shown, || text))
}
