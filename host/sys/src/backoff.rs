//! How long to wait before looking or trying again.

use std::time::Duration;

use raylift_core::api::{Error, ErrorKind};
use tokio::time::sleep;

/// With the backoff, about 25 seconds of trying.
pub const MAX_RETRIES: u32 = 9;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(120);
/// A server that has just come back refuses everyone until it has read their rights.
const DOUBTS: u32 = 4;
const BETWEEN_DOUBTS: Duration = Duration::from_secs(1);

/// Up to a quarter more or less, so that loops which start together do not stay in step.
pub fn jittered(wait: Duration) -> Duration {
    wait.mul_f64(0.75 + fastrand::f64() / 2.0)
}

/// Waits that double up to a ceiling, with jitter so that many callers spread out.
pub struct Backoff {
    next: Duration,
    ceiling: Duration,
}

impl Backoff {
    pub fn new(first: Duration, ceiling: Duration) -> Self {
        Self {
            next: first,
            ceiling,
        }
    }

    pub fn next_wait(&mut self) -> Duration {
        let wait = jittered(self.next);
        self.next = (self.next * 2).min(self.ceiling);
        wait
    }
}

pub struct Retries {
    left: u32,
    backoff: Backoff,
    /// How many refusals are still to be doubted.
    doubts: u32,
}

impl Retries {
    pub fn new(left: u32) -> Self {
        Self {
            left,
            backoff: Backoff::new(Duration::from_millis(50), Duration::from_secs(10)),
            doubts: 0,
        }
    }

    /// For a server that has just answered, and may have restarted since.
    pub fn doubting(left: u32) -> Self {
        Self {
            doubts: DOUBTS,
            ..Self::new(left)
        }
    }

    /// Waits, and returns whether to try again.
    pub async fn allow(&mut self, error: &Error) -> bool {
        let Some(wait) = self.wait_after(error) else {
            return false;
        };
        tracing::debug!("trying again after: {error}");
        sleep(wait).await;
        true
    }

    fn wait_after(&mut self, error: &Error) -> Option<Duration> {
        self.doubts = if error.kind == ErrorKind::Transient {
            DOUBTS
        } else {
            self.doubts
        };
        let is_doubted = error.kind == ErrorKind::Denied && self.doubts > 0;
        if !(error.is_retryable() || is_doubted) || self.left == 0 {
            return None;
        }
        self.doubts -= u32::from(is_doubted);
        self.left -= 1;
        let asked =
            Duration::from_millis(error.retry_after_ms.unwrap_or(0).into()).min(MAX_RETRY_AFTER);
        Some(if is_doubted {
            BETWEEN_DOUBTS
        } else {
            self.backoff.next_wait().max(asked)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn throttled(retry_after_ms: Option<u32>) -> Error {
        let mut error = Error::new(ErrorKind::Throttled, "slow down");
        error.retry_after_ms = retry_after_ms;
        error
    }

    #[test]
    fn jitter_spreads_waits_evenly_around_their_length() {
        fastrand::seed(1);
        let mut each_second = [0; 40];
        for _ in 0..1000 {
            each_second[jittered(Duration::from_secs(32)).as_secs() as usize] += 1;
        }
        assert_eq!(each_second[..24], [0; 24]);
        assert!(
            each_second[24..]
                .iter()
                .all(|count| (40..90).contains(count)),
            "{each_second:?}"
        );
    }

    #[test]
    fn waits_grow_until_the_tries_run_out() {
        let mut tries = Retries::new(MAX_RETRIES);
        let waits: Vec<_> = std::iter::from_fn(|| tries.wait_after(&throttled(None))).collect();
        assert_eq!(waits.len(), MAX_RETRIES as usize);
        assert!(
            waits[..8].is_sorted() && waits[8] <= Duration::from_millis(12_500),
            "{waits:?}"
        );
    }

    #[test]
    fn a_platforms_own_wait_is_kept_up_to_a_limit() {
        let wait = |asked| Retries::new(1).wait_after(&throttled(Some(asked)));
        assert_eq!(
            (wait(7000), wait(u32::MAX)),
            (Some(Duration::from_secs(7)), Some(MAX_RETRY_AFTER))
        );
    }

    #[test]
    fn a_refusal_is_doubted_only_after_silence() {
        let (mut tries, refusal) = (
            Retries::new(MAX_RETRIES),
            Error::new(ErrorKind::Denied, "no"),
        );
        assert_eq!(tries.wait_after(&refusal), None);
        tries.wait_after(&Error::new(ErrorKind::Transient, "no answer"));
        assert_eq!(
            std::iter::from_fn(|| tries.wait_after(&refusal)).count(),
            DOUBTS as usize
        );
    }
}
