//! The jobs that a controller has noted, which Ray forgets when it restarts.

use raylift_core::api::Result;
use raylift_core::config::controller::Autoscaler;
use raylift_core::hash::sha256_hex;
use raylift_ray::jobs::Job;
use serde_json::Value;

use super::controllers::controller_channel;
use crate::cluster::Cluster;

/// In a controller's directory. It has the list in `all.json`, and a file for each log.
pub(crate) const DIRECTORY: &str = "jobs";
pub(crate) const LIST: &str = "all.json";

pub(crate) fn log_name(id: &str) -> String {
    format!("{}.log", &sha256_hex(id)[..32])
}

async fn read(cluster: &Cluster, name: &str) -> Result<String> {
    match cluster.autoscaler() {
        Autoscaler::Off => Ok(String::new()),
        _ => {
            controller_channel(cluster)
                .await?
                .call_with("past", &[name])
                .await
        }
    }
}

/// Each as it was last seen.
pub(crate) async fn past_jobs(cluster: &Cluster) -> Result<Vec<Job>> {
    let mut all: Value = serde_json::from_str(&read(cluster, LIST).await?).unwrap_or_default();
    cluster.reporter.clean_all(&mut all);
    Ok(serde_json::from_value(all).unwrap_or_default())
}

pub(crate) async fn past_job_log(cluster: &Cluster, id: &str) -> Result<String> {
    read(cluster, &log_name(id)).await
}
