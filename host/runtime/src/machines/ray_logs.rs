//! The logs of a node that raylift cannot log in to, which Ray's dashboard passes on.

use raylift_core::api::Result;
use raylift_core::config::references::secrets_in;
use raylift_ray::jobs::Jobs;

use super::observe::{ObserveOptions, observe};
use super::probe::controller_probe;
use super::work::dashboard_of;
use crate::cluster::Cluster;

/// A provider may put the output of a node's commands among Ray's logs, under the first of these names.
const FILES: [&str; 3] = ["raylift-setup.log", "raylet.out", "raylet.err"];
const LINES_OF_EACH: usize = 200;

/// Empty where there is no such node, and none of that name has failed.
pub(crate) async fn logs_through_ray(cluster: &Cluster, name: &str) -> Result<Vec<String>> {
    let (view, mut lines) = (
        observe(cluster, &ObserveOptions::default()).await?,
        Vec::new(),
    );
    let failures = controller_probe(cluster, &view)
        .into_iter()
        .flat_map(|seen| &seen.notes.failures);
    let node = view
        .observed
        .nodes
        .iter()
        .zip(view.machines.values())
        .find(|(node, _)| node.name == name);
    let reasons = failures
        .filter(|failure| failure.node == name)
        .map(|failure| &failure.message);
    for reason in reasons.chain(node.and_then(|(node, _)| node.reason.as_ref())) {
        lines.extend(format!("=== {reason}").lines().map(str::to_owned));
    }
    if let Some(((_, head), id)) = view
        .head()
        .zip(node.and_then(|(_, found)| found.ray_ids.first()))
    {
        let jobs = Jobs::new(
            &cluster.env,
            &cluster.reporter,
            dashboard_of(cluster, head.clone(), view.head_files.token.clone()),
        );
        for file in FILES {
            if let Some(text) = jobs
                .node_log(id, file, LINES_OF_EACH)
                .await
                .filter(|text| !text.is_empty())
            {
                lines.extend(format!("==> {file}\n{text}").lines().map(str::to_owned));
            }
        }
    }
    // The reporter hides only the secrets that it has been shown.
    for (_, name) in secrets_in(cluster.config().json(), "") {
        cluster.secrets.reveal(&name);
    }
    Ok(lines
        .iter()
        .map(|line| cluster.reporter.clean(line))
        .collect())
}
