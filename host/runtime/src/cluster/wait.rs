//! Waiting until a cluster can take work.

use std::time::Duration;

use raylift_core::plan::ClusterState;
use raylift_core::text::span;
use tokio::time::{Instant, sleep};

use super::{Cluster, Status};
use crate::backoff::Backoff;
use crate::{Error, ErrorKind, Result};

#[derive(Debug, Clone, Copy)]
pub struct WaitOptions {
    /// With none, the file's `boot_timeout_s`, toward which time in a queue does not count.
    pub timeout: Option<Duration>,
    /// Also wait until Ray's dashboard answers.
    pub dashboard: bool,
}

/// The pace and the deadline of one wait.
pub(super) struct Poller<'a> {
    cluster: &'a Cluster,
    timeout: Option<Duration>,
    since: Instant,
    backoff: Backoff,
    shown: String,
}

impl<'a> Poller<'a> {
    pub(super) fn new(cluster: &'a Cluster, timeout: Option<Duration>) -> Self {
        let backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(3));
        Self { cluster, timeout, since: Instant::now(), backoff, shown: String::new() }
    }

    /// Says how things stand where that is news, and waits for the next look.
    pub(super) async fn rest(&mut self, state: ClusterState, reason: Option<&str>) -> Result<()> {
        let words = format!("{state}{}", reason.map(|reason| format!(": {reason}")).unwrap_or_default());
        if state == ClusterState::Queued && self.timeout.is_none() {
            self.since = Instant::now();
        }
        let limit = self.timeout.unwrap_or(self.cluster.config().raylift.boot_timeout());
        let Some(left) = limit.checked_sub(self.since.elapsed()) else {
            let message = format!("after {}, cluster `{}` is {words}", span(limit), self.cluster.name());
            return Err(Error::new(ErrorKind::Timeout, message));
        };
        if words != self.shown {
            self.cluster.launcher.waiting(&words);
            self.shown = words;
        }
        sleep(self.backoff.next().min(left)).await;
        Ok(())
    }
}

impl Cluster {
    /// Fails for a state that waiting does not end.
    pub(super) fn check_on_its_way(&self, state: ClusterState, reason: Option<&str>) -> Result<()> {
        self.bare_status(state, reason.map(str::to_owned)).check_on_its_way()
    }

    /// Gives the status once the cluster is ready. It changes nothing.
    pub async fn wait(&self, options: WaitOptions) -> Result<Status> {
        if self.is_managed() {
            let (cluster, seen) = self.locate().await?;
            return cluster.until_ready(seen, options).await;
        }
        let mut vigil = Poller::new(self, options.timeout);
        loop {
            let mut status = self.status().await?;
            self.check_on_its_way(status.state, status.reason.as_deref())?;
            if status.state == ClusterState::Ready {
                let patience = self.config().raylift.connect_timeout();
                let answer = async { self.head_dashboard().await?.alive_nodes(patience).await };
                let Some(Err(error)) = (if options.dashboard { Some(answer.await) } else { None }) else {
                    return Ok(status);
                };
                (status.state, status.reason) = (ClusterState::Starting, Some(self.launcher.clean(&error.message)));
            }
            vigil.rest(status.state, status.reason.as_deref()).await?;
        }
    }
}
