//! Telling a user whose job waits that the workers for it fail.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use raylift_runtime::ClusterService;
use raylift_sys::backoff::Backoff;
use tokio::time::{Instant, sleep};

use crate::context::Context;

/// A failure shortly before the job may still be holding its node type back.
const RECENT_SECONDS: u64 = 60;

/// Warns of each new way in which the autoscaler's workers fail.
pub(super) async fn watch(context: &Context, cluster: &dyn ClusterService) -> Infallible {
    let (started, mut told) = (Instant::now(), HashSet::new());
    let mut backoff = Backoff::new(Duration::from_secs(4), Duration::from_secs(20));
    loop {
        sleep(backoff.next_wait()).await;
        // The job's own connection tells of a cluster that cannot be reached.
        for failure in cluster.failures().await.unwrap_or_default() {
            let is_recent = failure.seconds_ago < started.elapsed().as_secs() + RECENT_SECONDS;
            if is_recent && told.insert(failure.message.lines().next().map(str::to_owned)) {
                let message = format!(
                    "node `{}` has failed: {}",
                    failure.node,
                    failure.message.replace('\n', "\n  ")
                );
                let hint = format!(
                    "`{} logs {} --node {}` has its whole log",
                    context.program(),
                    raylift_core::shell::quote(cluster.name()),
                    failure.node
                );
                context.reporter.warn(message, Some(&hint));
            }
        }
    }
}

/// Does that while `work` runs.
pub(super) async fn while_watching<T>(
    context: &Context,
    cluster: &dyn ClusterService,
    work: impl Future<Output = T>,
) -> T {
    tokio::select! {
        outcome = work => outcome,
        never = watch(context, cluster) => match never {},
    }
}
