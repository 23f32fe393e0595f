//! Waiting until a cluster can take work.

use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::Config;
use raylift_core::plan::ClusterState;
use raylift_core::text::span;
use raylift_sys::Reporter;
use raylift_sys::backoff::Backoff;
use tokio::time::{Instant, sleep};

/// The pace and the deadline of one wait.
pub(crate) struct Poller<'a> {
    reporter: &'a Reporter,
    config: &'a Config,
    timeout: Option<Duration>,
    since: Instant,
    backoff: Backoff,
    shown: String,
}

impl<'a> Poller<'a> {
    pub(crate) fn new(
        reporter: &'a Reporter,
        config: &'a Config,
        timeout: Option<Duration>,
    ) -> Self {
        let backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(3));
        Self {
            reporter,
            config,
            timeout,
            since: Instant::now(),
            backoff,
            shown: String::new(),
        }
    }

    /// Says how things stand where that is news, and waits for the next check.
    pub(crate) async fn rest(&mut self, state: ClusterState, reason: Option<&str>) -> Result<()> {
        let words = format!(
            "{state}{}",
            reason
                .map(|reason| format!(": {reason}"))
                .unwrap_or_default()
        );
        if state == ClusterState::Queued && self.timeout.is_none() {
            self.since = Instant::now();
        }
        let limit = self.timeout.unwrap_or(self.config.raylift.boot_timeout());
        let Some(left) = limit.checked_sub(self.since.elapsed()) else {
            let message = format!(
                "after {}, cluster `{}` is {words}",
                span(limit),
                self.config.cluster_name
            );
            return Err(Error::new(ErrorKind::Timeout, message));
        };
        if words != self.shown {
            self.reporter.waiting(&words);
            self.shown = words;
        }
        sleep(self.backoff.next_wait().min(left)).await;
        Ok(())
    }
}
