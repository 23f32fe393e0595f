use clap::Args;
use console::style;
use raylift_core::api::Result;
use serde_json::Value;
use tokio::sync::Notify;

use super::{ClusterArg, unless_interrupted};
use crate::context::Context;
use crate::{output, render};

/// Follow what the autoscaler does, with the reason for each decision
///
/// With --json it prints the last events as one list, and ends.
#[derive(Args)]
pub(crate) struct MonitorArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// Start with this many earlier events
    #[arg(long, value_name = "N", default_value_t = 100)]
    lines: u32,
    /// End after the earlier events
    #[arg(long)]
    no_follow: bool,
}

fn describe(event: &Value) -> Vec<String> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let step = |step: &Value| {
        let nodes: Vec<_> = step["nodes"]
            .as_array()
            .into_iter()
            .flatten()
            .map(text)
            .collect();
        let nodes = render::nodes(&nodes, step["count"].as_u64().unwrap_or(0) as usize);
        format!(
            "{} {nodes}: {}",
            style(text(&step["action"])).bold(),
            text(&step["reason"])
        )
    };
    match event["event"].as_str() {
        Some("decision") => event["plan"]
            .as_array()
            .into_iter()
            .flatten()
            .map(step)
            .collect(),
        Some("node") if event["phase"] == "failed" => {
            vec![format!(
                "  {}: {} {}",
                text(&event["node"]),
                style("failed:").red(),
                text(&event["detail"])
            )]
        }
        Some("node") => vec![format!(
            "  {}: {}",
            text(&event["node"]),
            text(&event["detail"])
        )],
        Some("warning") => vec![format!(
            "{} {}",
            style("warning:").yellow(),
            text(&event["message"])
        )],
        _ => vec![text(&event["message"])],
    }
}

pub(super) async fn run(context: &Context, args: MonitorArgs) -> Result<u8> {
    let cluster = args.cluster.open(context).await?;
    let (mut events, unread) = (Vec::new(), Notify::new());
    let mut show = |event: Value| {
        context.progress.pass_on(&event);
        if context.json {
            return events.push(event);
        }
        let time = event["time"]
            .as_str()
            .and_then(|time| time.get(..19))
            .unwrap_or_default()
            .replace('T', " ");
        for line in describe(&event) {
            if !output::write(format!(
                "{}  {}\n",
                style(&time).dim(),
                line.lines().next().unwrap_or_default()
            )) {
                unread.notify_one();
            }
        }
    };
    let follow = cluster.monitor(
        args.lines as usize,
        !args.no_follow && !context.json,
        &mut show,
    );
    tokio::select! {
        outcome = unless_interrupted(follow) => outcome?.transpose().map(drop)?,
        () = unread.notified() => {}
    }
    Ok(context.result(&events, String::new))
}
