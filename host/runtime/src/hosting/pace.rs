//! Keeping one tenant's plugins from taking the processors or the memory.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};
use std::task::ready;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};

use crate::launcher::lock;

/// A call that mostly waits for its platform never computes for this long at a stretch.
const LONG: Duration = Duration::from_millis(4);
/// A tenant's long stretches together get a quarter of one processor.
const SLOWDOWN: u32 = 4;

pub(crate) struct Lane {
    calls: Mutex<Arc<Semaphore>>,
    /// Until when its share is spoken for.
    booked: Mutex<Instant>,
    /// The bytes of all its instances.
    pub(crate) memory: AtomicUsize,
}

fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

impl Lane {
    pub(super) fn new(calls: u16) -> Self {
        Self {
            calls: Mutex::new(Arc::new(Semaphore::new(calls.into()))),
            booked: Mutex::new(Instant::now()),
            memory: AtomicUsize::new(0),
        }
    }

    pub(super) fn resize(&self, calls: u16) {
        *lock(&self.calls) = Arc::new(Semaphore::new(calls.into()));
    }

    fn book(&self, stretch: Duration) -> Instant {
        let mut booked = lock(&self.booked);
        *booked = (*booked).max(Instant::now()) + stretch * SLOWDOWN;
        *booked
    }

    /// Runs one call of a plugin, which yields at each tick of the engine's clock.
    pub(crate) async fn run<T>(&self, call: impl Future<Output = T>) -> T {
        let calls = lock(&self.calls).clone();
        let _turn = calls.acquire().await;
        if *lock(&self.booked) > Instant::now() {
            sleep_until(self.book(LONG / SLOWDOWN)).await;
        }
        let (mut call, mut rest) = (pin!(call), None);
        poll_fn(|context| {
            if let Some(rest) = &mut rest {
                ready!(Future::poll(std::pin::Pin::new(rest), context));
            }
            let (start, polled) = (thread_time(), call.as_mut().poll(context));
            let stretch = thread_time().saturating_sub(start);
            rest = (stretch > LONG).then(|| Box::pin(sleep_until(self.book(stretch))));
            polled
        })
        .await
    }
}
