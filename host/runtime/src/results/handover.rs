//! What a run's watcher tells the cluster's controller, which sees to the job while the watcher is away.

use std::convert::Infallible;
use std::time::Duration;

use raylift_core::api::Result;
use serde_json::json;
use tokio::time::sleep;

use super::Assignment;
use crate::archive::Archive;
use crate::cluster::Cluster;
use crate::controller::channel::{ControllerChannel, ControllerProbe};
use crate::machines::controllers::{beat, controller_channel};

const BEAT: Duration = Duration::from_secs(5);

/// It comes before the job is submitted, so no job ever runs without it.
pub(crate) async fn hand_over(
    cluster: &Cluster,
    assignment: &Assignment,
    packages: &[(String, Vec<u8>)],
) -> Result<()> {
    let mut bundle = Archive::new();
    for (name, contents) in packages {
        bundle.add(&format!("job/{name}"), contents)?;
    }
    bundle.add_json("job.json", json!(assignment))?;
    let (bundle, limit) = (bundle.finish()?, cluster.config().raylift.command_timeout());
    let sent = async {
        let channel = controller_channel(cluster).await?;
        channel
            .send("add", &[&bundle.len().to_string()], &bundle, limit)
            .await?;
        match channel {
            ControllerChannel::Head(_) => channel.send("accept", &[], b"", limit).await.map(drop),
            _ => Ok(()),
        }
    };
    sent.await
        .map_err(|error| error.context("cannot hand the job to the autoscaler"))
}

/// For a cluster that stays for its other work. With `removes`, the controller removes it as soon as that has ended.
pub(crate) async fn take_back(cluster: &Cluster, removes: bool) -> Result<()> {
    let args: &[&str] = if removes { &["removes"] } else { &[] };
    controller_channel(cluster)
        .await?
        .call_with("collected", args)
        .await
        .map(drop)
}

/// The limit of the file's for which the controller has stopped the job, if it has.
pub(crate) async fn reached_limit(cluster: &Cluster) -> Result<Option<String>> {
    let shown = controller_channel(cluster).await?.call("show").await?;
    Ok(ControllerProbe::parse(shown.lines())
        .notes
        .reached_limit
        .map(|why| cluster.reporter.clean(&why)))
}

/// While this runs, the controller knows that the watcher is there.
pub(crate) async fn keep_watch(cluster: &Cluster) -> Infallible {
    loop {
        let Err(error) = Box::pin(beat(cluster, "watched", BEAT)).await;
        tracing::debug!("cannot reach the autoscaler: {error}");
        sleep(BEAT).await;
    }
}
