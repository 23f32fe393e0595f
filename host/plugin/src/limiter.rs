//! Keeping one tenant's plugins from taking the processors or the memory.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::ready;
use std::time::Duration;

use raylift_sys::files::aside;
use raylift_sys::lock;
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};

/// A call that mostly waits for its platform never computes for this long in a short while.
const LONG: Duration = Duration::from_millis(4);
/// Once a call has computed for long, it rests after each stretch of this length, so that they do not run together.
const SHORT: Duration = Duration::from_micros(400);
/// A call may compute for one part in so many of its time, and nothing adds up.
const FREE_PART: u32 = 64;
/// A tenant's long stretches together get an eighth of one processor.
const SLOWDOWN: u32 = 8;
/// While the system frees an instance's memory, no other instance can be made. That takes about 70 µs for each MiB.
const LARGE_MIB: usize = 64;
/// So a tenant's large instances hold up the others for under one part in 200 of the time.
const REST_FOR_A_MIB: Duration = Duration::from_millis(20);

pub struct PluginLimiter {
    calls: Mutex<Arc<Semaphore>>,
    /// Until when its share is spoken for.
    booked: Mutex<Instant>,
    /// The bytes of all its instances.
    memory: AtomicUsize,
}

fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime)
        .try_into()
        .unwrap_or_default()
}

/// What a call has computed lately. On a busy server no single stretch of a loop is long, since the clock ticks on
/// while other threads run.
#[derive(Default)]
struct ComputeMeter(Duration);

impl ComputeMeter {
    /// For a stretch in the time that has `passed` since the last. Returns the sum once that is long.
    fn add(&mut self, stretch: Duration, passed: Duration) -> Option<Duration> {
        self.0 = self.0.saturating_sub(passed / FREE_PART) + stretch;
        (self.0 > LONG).then(|| std::mem::take(&mut self.0))
    }
}

impl PluginLimiter {
    pub fn new(calls: u16) -> Self {
        Self {
            calls: Mutex::new(Arc::new(Semaphore::new(calls.into()))),
            booked: Mutex::new(Instant::now()),
            memory: AtomicUsize::new(0),
        }
    }

    pub fn resize(&self, calls: u16) {
        *lock(&self.calls) = Arc::new(Semaphore::new(calls.into()));
    }

    fn book(&self, time: Duration) -> Instant {
        let mut booked = lock(&self.booked);
        *booked = (*booked).max(Instant::now()) + time;
        *booked
    }

    /// Returns the bytes that its instances now have.
    pub fn grow(&self, bytes: usize) -> usize {
        self.memory.fetch_add(bytes, Ordering::Relaxed) + bytes
    }

    /// For an instance of this size that has ended.
    pub fn free(&self, bytes: usize) {
        self.memory.fetch_sub(bytes, Ordering::Relaxed);
        if let Some(excess) = (bytes >> 20).checked_sub(LARGE_MIB) {
            self.book(REST_FOR_A_MIB.mul_f64(excess as f64));
        }
    }

    /// Runs one call of a plugin, which yields at each tick of the engine's clock.
    pub async fn run<T>(&self, call: impl Future<Output = T>) -> T {
        let calls = lock(&self.calls).clone();
        let _turn = calls.acquire().await;
        // It books nothing yet, or a steady flow of short calls would keep the queue from ever emptying.
        let booked = *lock(&self.booked);
        if booked > Instant::now() {
            sleep_until(booked).await;
        }
        let (mut call, mut rest, mut was_long) = (pin!(call), None, false);
        let (mut meter, mut last) = (ComputeMeter::default(), Instant::now());
        poll_fn(|context| {
            if let Some(rest) = &mut rest {
                ready!(Future::poll(std::pin::Pin::new(rest), context));
            }
            let (start, mut poll) = (thread_time(), || call.as_mut().poll(context));
            // One long stretch foretells another, for which the tasks of this thread should not wait.
            let polled = if was_long { aside(poll) } else { poll() };
            let passed = std::mem::replace(&mut last, Instant::now()).elapsed();
            let long = match thread_time().saturating_sub(start) {
                stretch if was_long && stretch > SHORT => Some(stretch),
                stretch => meter.add(stretch, passed),
            };
            rest = long.map(|long| Box::pin(sleep_until(self.book(long * SLOWDOWN))));
            was_long |= long.is_some();
            polled
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_stretches_add_up_unless_the_call_mostly_waits() {
        let long_in_all = |stretch_ms, every_ms| {
            let (mut meter, ms) = (ComputeMeter::default(), Duration::from_millis);
            (0..100)
                .filter_map(|_| meter.add(ms(stretch_ms), ms(every_ms)))
                .sum::<Duration>()
                .as_millis()
        };
        assert_eq!(
            [long_in_all(5, 5), long_in_all(3, 64), long_in_all(1, 64)],
            [500, 250, 0]
        );
    }

    #[tokio::test]
    async fn a_short_call_waits_for_its_tenants_rest_and_does_not_prolong_it() {
        let limiter = PluginLimiter::new(1);
        let rested = limiter.book(Duration::from_millis(50));
        assert!(limiter.run(async { Instant::now() }).await >= rested);
        assert_eq!(*lock(&limiter.booked), rested);
    }

    #[test]
    fn only_a_large_instance_makes_its_tenant_rest() {
        let limiter = PluginLimiter::new(1);
        assert_eq!(
            [limiter.grow(64 << 20), limiter.grow(256 << 20)],
            [64 << 20, 320 << 20]
        );
        limiter.free(64 << 20);
        assert!(*lock(&limiter.booked) <= Instant::now());
        let start = Instant::now();
        limiter.free(256 << 20);
        assert!(*lock(&limiter.booked) >= start + Duration::from_millis(3839));
        assert_eq!(limiter.grow(0), 0);
    }
}
