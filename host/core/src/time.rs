//! The time, as decisions are told it.

use std::time::Duration;

#[derive(Debug, Clone, Copy)]
pub struct Now {
    /// Since the controller started, by a clock that never goes back.
    pub uptime: Duration,
    /// Seconds since 1970.
    pub unix: u64,
}

impl Now {
    /// The time since an earlier `uptime`.
    pub fn since(self, earlier: Duration) -> Duration {
        self.uptime.saturating_sub(earlier)
    }

    /// For a controller that started in 1970.
    #[cfg(test)]
    pub(crate) fn at(seconds: u64) -> Self {
        Self {
            uptime: Duration::from_secs(seconds),
            unix: seconds,
        }
    }
}
