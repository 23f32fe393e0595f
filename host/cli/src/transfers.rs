//! The progress of transfers that take more than a second.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use raylift_core::api::TransferProgress;
use raylift_sys::lock;

use crate::output::err;

/// A hundred nodes fetch at once, and a few of them tell as much.
const SHOWN_AT_ONCE: usize = 4;
const PLAIN_LINE_EVERY: Duration = Duration::from_secs(5);

/// By node and subject: the live line, and when the next plain one is due.
#[derive(Default)]
pub(crate) struct Transfers(Mutex<HashMap<(String, String), (ProgressBar, Instant)>>);

impl Transfers {
    pub(crate) fn show(
        &self,
        transfer: &TransferProgress,
        line: &str,
        live: Option<&MultiProgress>,
        started: Instant,
    ) {
        let (key, mut shown) = (
            (transfer.node.clone(), transfer.what.clone()),
            lock(&self.0),
        );
        let print = || err(format!("[{:5.1}s] {line}", started.elapsed().as_secs_f32()));
        if transfer.done {
            match (shown.remove(&key), live) {
                (Some((bar, _)), Some(live)) => live.remove(&bar),
                (Some(_), None) => print(),
                (None, _) => {}
            }
        } else if shown.len() < SHOWN_AT_ONCE || shown.contains_key(&key) {
            let (bar, due) = shown.entry(key).or_insert_with(|| {
                let style =
                    ProgressStyle::with_template("  ⇅ {wide_msg}").expect("the template is valid");
                let bar = live.map(|live| live.add(ProgressBar::new_spinner().with_style(style)));
                (bar.unwrap_or_else(ProgressBar::hidden), Instant::now())
            });
            bar.set_message(line.to_owned());
            if live.is_none() && Instant::now() >= *due {
                *due = Instant::now() + PLAIN_LINE_EVERY;
                print();
            }
        }
    }
}
