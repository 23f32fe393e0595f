use clap::Args;
use raylift_core::api::{Listing, Result};
use raylift_core::config::fill_in;
use raylift_core::plan::ClusterState;
use raylift_core::text::neutralise;
use serde_json::{Value, json};

use crate::context::Context;
use crate::render;

/// List the clusters that this machine knows, or that a provider finds
#[derive(Args)]
pub(crate) struct ListArgs {
    /// Ask this provider for all its clusters, whoever made them
    #[arg(long, value_name = "NAME")]
    provider: Option<String>,
    /// A key of the `provider` section that says where to look, such as project_id=lab; may be repeated
    #[arg(long, value_name = "KEY=VALUE", requires = "provider", value_parser = setting)]
    set: Vec<Value>,
    /// Only those that wait in a queue
    #[arg(long)]
    queued: bool,
}

/// The settings as one section. The last one wins.
pub(super) fn section(settings: &[Value]) -> Value {
    let mut section = json!({});
    settings
        .iter()
        .rev()
        .for_each(|setting| fill_in(&mut section, setting));
    section
}

/// A dot in the key leads into a mapping.
pub(super) fn setting(text: &str) -> Result<Value, &'static str> {
    let (path, value) = text
        .split_once('=')
        .filter(|(path, _)| path.len() < 200)
        .ok_or("write KEY=VALUE")?;
    let value = value.parse::<bool>().map_or(value.into(), Value::from);
    Ok(path
        .rsplit('.')
        .fold(value, |inner: Value, key| json!({key: inner})))
}

fn row(cluster: &Listing, has_owners: bool) -> Vec<String> {
    let nodes = cluster.nodes.map_or("?".into(), |nodes| nodes.to_string());
    let mut row = vec![
        cluster.name.clone(),
        cluster.provider.clone(),
        render::state(cluster.state),
        nodes,
    ];
    row.extend(has_owners.then(|| cluster.owner.clone().unwrap_or_default()));
    if let Some(location) = &cluster.location {
        row.extend([
            cluster.creator.clone().unwrap_or("(not raylift)".into()),
            neutralise(&location.to_string()),
        ]);
    }
    row.extend(
        cluster
            .reason
            .iter()
            .flat_map(|reason| reason.lines().next())
            .map(str::to_owned),
    );
    row
}

pub(super) async fn run(context: &Context, args: ListArgs) -> Result<u8> {
    let mut clusters = match &args.provider {
        Some(name) => {
            context.require_no_server("`--provider`")?;
            context.local.discover(name, &section(&args.set)).await?
        }
        None => context.service()?.list().await?,
    };
    clusters.retain(|cluster| !args.queued || cluster.state == ClusterState::Queued);
    if clusters.is_empty() && !context.json {
        let kind = if args.queued {
            "queued cluster"
        } else {
            "cluster"
        };
        let none = |name| format!("`{name}` has no {kind} there");
        let who = if context.server()?.is_some() {
            "the tenant has"
        } else {
            "this machine knows"
        };
        context
            .progress
            .note(args.provider.map_or(format!("{who} no {kind}"), none));
        return Ok(0);
    }
    let has_owners = clusters.iter().any(|cluster| cluster.owner.is_some());
    let found: &[&str] = if has_owners {
        &["OWNER"]
    } else if clusters.iter().any(|cluster| cluster.location.is_some()) {
        &["CREATOR", "WHERE"]
    } else {
        &[]
    };
    let heading = render::heading(&[&["NAME", "PROVIDER", "STATE", "NODES"], found].concat());
    let rows: Vec<_> = [heading]
        .into_iter()
        .chain(clusters.iter().map(|cluster| row(cluster, has_owners)))
        .collect();
    Ok(context.result(&clusters, || render::table("", &rows)))
}
