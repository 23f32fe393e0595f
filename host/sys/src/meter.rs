//! Reporting how far a transfer has got.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::body::{Body, Bytes, Frame, SizeHint};
use raylift_core::api::{Event, TransferProgress};

use crate::{Reporter, lock};

/// A transfer that is quicker only reports its end.
const FIRST_AFTER: Duration = Duration::from_secs(1);
const EVERY: Duration = Duration::from_millis(500);

pub struct Meter {
    reporter: Reporter,
    started: Instant,
    /// With the time of the next report.
    state: Mutex<(TransferProgress, Duration)>,
}

impl Meter {
    pub fn start(reporter: &Reporter, node: &str, what: &str, total: Option<u64>) -> Self {
        let progress = TransferProgress {
            node: reporter.clean(node),
            what: reporter.clean(what),
            total,
            ..TransferProgress::default()
        };
        Self {
            reporter: reporter.clone(),
            started: Instant::now(),
            state: Mutex::new((progress, FIRST_AFTER)),
        }
    }

    pub fn set(&self, bytes: u64) {
        self.update(|progress| progress.bytes = bytes);
    }

    pub fn add(&self, bytes: u64) {
        self.update(|progress| progress.bytes += bytes);
    }

    pub fn update(&self, change: impl FnOnce(&mut TransferProgress)) {
        let (elapsed, mut state) = (self.started.elapsed(), lock(&self.state));
        let (progress, due) = &mut *state;
        change(progress);
        if progress.done || elapsed >= *due {
            *due = elapsed + EVERY;
            progress.seconds = elapsed.as_millis() as f64 / 1e3;
            self.reporter.emit(Event::Transfer(progress.clone()));
        }
    }
}

/// A transfer that fails or is given up ends too.
impl Drop for Meter {
    fn drop(&mut self) {
        if lock(&self.state).0.bytes > 0 || self.started.elapsed() >= FIRST_AFTER {
            self.update(|progress| progress.done = true);
        }
    }
}

/// The body of an HTTP request, which counts what the connection has taken of it.
#[derive(Clone)]
pub struct MeteredBody {
    pub bytes: Bytes,
    pub meter: Option<Arc<Meter>>,
}

impl Body for MeteredBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let length = self.bytes.len().min(64 << 10);
        self.meter.iter().for_each(|meter| meter.add(length as u64));
        Poll::Ready((length > 0).then(|| Ok(Frame::data(self.bytes.split_to(length)))))
    }

    fn is_end_stream(&self) -> bool {
        self.bytes.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.bytes.len() as u64)
    }
}
