use clap::{ArgGroup, Args};
use raylift_core::api::Result;
use raylift_core::api::nodes::Bundle;
use raylift_core::scale::{Request, Resources, describe};
use serde_json::json;

use super::ClusterArg;
use crate::context::Context;

/// Keep the cluster large enough for these resources, however little work it has
///
/// A request replaces the last one, also one that a program made with Ray's `request_resources`.
#[derive(Args)]
#[command(group(ArgGroup::new("request").args(["num_cpus", "num_gpus", "bundles", "clear"]).required(true).multiple(true)))]
pub(crate) struct RequestArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// This many CPUs, on any nodes
    #[arg(long, value_name = "N")]
    num_cpus: Option<u32>,
    /// This many GPUs, on any nodes
    #[arg(long, value_name = "N")]
    num_gpus: Option<u32>,
    /// A JSON list of what single nodes must have capacity for, such as '[{"CPU": 4, "GPU": 1}]'
    #[arg(long, value_name = "JSON", value_parser = bundles)]
    bundles: Option<Bundles>,
    /// Take the last request back
    #[arg(long, conflicts_with_all = ["num_cpus", "num_gpus", "bundles"])]
    clear: bool,
}

#[derive(Clone)]
struct Bundles(Vec<Resources>);

fn bundles(text: &str) -> Result<Bundles, String> {
    let bundles: Vec<Resources> = serde_json::from_str(text).map_err(|error| error.to_string())?;
    match bundles
        .iter()
        .position(|bundle| bundle.is_empty() || bundle.values().any(|amount| *amount <= 0.0))
    {
        Some(at) => Err(format!("bundle {} needs amounts that are above 0", at + 1)),
        None => Ok(Bundles(bundles)),
    }
}

pub(super) async fn run(context: &Context, args: RequestArgs) -> Result<u8> {
    let singles = [("CPU", args.num_cpus), ("GPU", args.num_gpus)].into_iter();
    let singles = singles.filter_map(|(name, count)| {
        Some((
            [(name.to_owned(), 1.0)].into(),
            count.filter(|count| *count > 0)?.into(),
        ))
    });
    let listed = args.bundles.map(|bundles| bundles.0).unwrap_or_default();
    let runs = listed
        .chunk_by(|one, other| one == other)
        .map(|run| (run[0].clone(), run.len() as u64));
    let wanted: Vec<(Resources, u64)> = singles.chain(runs).collect();
    let bundle = |(resources, count)| Bundle { resources, count };
    let bundles: Vec<_> = wanted.iter().cloned().map(bundle).collect();
    let cluster = args.cluster.open(context).await?;
    cluster.request_resources(&bundles).await?;

    let requests: Vec<_> = wanted
        .into_iter()
        .map(|(resources, count)| {
            (
                Request {
                    resources,
                    ..Request::default()
                },
                count,
            )
        })
        .collect();
    Ok(context.result(&json!({"bundles": bundles}), || {
        match describe(requests.iter().map(|(request, count)| (request, *count))) {
            none if none.is_empty() => {
                format!("cluster `{}` has no standing request", cluster.name())
            }
            some => format!(
                "cluster `{}` is asked to have capacity for {some}",
                cluster.name()
            ),
        }
    }))
}
