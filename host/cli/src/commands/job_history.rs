//! Ray's jobs, with those that it has forgotten in a restart.

use raylift_core::api::{ErrorKind, Result};
use raylift_ray::jobs::{Job, Jobs};
use raylift_runtime::ClusterService;

use crate::context::Context;

/// The oldest first.
pub(super) async fn all_jobs(context: &Context, cluster: &dyn ClusterService) -> Result<Vec<Job>> {
    let (live, past) = tokio::join!(
        async { cluster.jobs().await?.list().await },
        cluster.past_jobs()
    );
    let mut past = past.unwrap_or_default();
    let mut all = match live {
        Err(error) if raylift_runtime::is_ray_gone(&error) && !past.is_empty() => {
            context.reporter.warn(&error.message, error.hint.as_deref());
            Vec::new()
        }
        live => live?,
    };
    past.retain(|old| all.iter().all(|job| job.id != old.id));
    all.extend(past.into_iter().map(Job::forgotten));
    all.sort_by_key(|job| job.start_time);
    Ok(all)
}

/// The job with this id, or else the latest. It comes with the connection to Ray, if Ray still knows it.
pub(super) async fn find_job(
    cluster: &dyn ClusterService,
    id: Option<&str>,
) -> Result<(Job, Option<Jobs>)> {
    let live = async {
        let jobs = cluster.jobs().await?;
        Result::<_>::Ok((jobs.get_or_latest(id).await?, Some(jobs)))
    };
    match live.await {
        Err(error) if error.kind == ErrorKind::NotFound => {
            let past = cluster.past_jobs().await.unwrap_or_default();
            let found = past
                .into_iter()
                .rfind(|job| id.is_none_or(|id| job.id == id));
            found.map(|job| (job.forgotten(), None)).ok_or(error)
        }
        live => live,
    }
}
