//! Where a launch spent its time, by the events that it gave.

use std::collections::HashMap;
use std::time::Instant;

use raylift_core::api::TransferProgress;
use raylift_core::text::shorten;
use serde::Serialize;

use crate::render;

#[derive(Serialize)]
pub(crate) struct Span {
    /// None for what is not about one node.
    node: Option<String>,
    step: String,
    /// Seconds since the command began.
    start: f64,
    seconds: f64,
    /// Only for a transfer, which runs beside a node's steps.
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<u64>,
}

pub(crate) struct Timings {
    started: Instant,
    spans: Vec<Span>,
    /// By node, the span that has not ended.
    open: HashMap<Option<String>, usize>,
}

impl Timings {
    pub(crate) fn new() -> Self {
        let first = Span {
            node: None,
            step: "reading the file and preparing".into(),
            start: 0.0,
            seconds: 0.0,
            bytes: None,
        };
        Self {
            started: Instant::now(),
            spans: vec![first],
            open: [(None, 0)].into(),
        }
    }

    fn now(&self) -> f64 {
        self.started.elapsed().as_millis() as f64 / 1e3
    }

    fn close(&mut self, node: &Option<String>, now: f64) {
        if let Some(at) = self.open.remove(node) {
            self.spans[at].seconds = ((now - self.spans[at].start) * 1e3).round() / 1e3;
        }
    }

    /// With no step, the node is done.
    pub(crate) fn enter(&mut self, node: Option<&str>, step: Option<&str>) {
        let (node, now) = (node.map(str::to_owned), self.now());
        if self
            .open
            .get(&node)
            .is_some_and(|at| Some(&*self.spans[*at].step) == step)
        {
            return;
        }
        self.close(&None, now);
        self.close(&node, now);
        let (node, step) = match step {
            Some(step) => (node, step),
            None if self.open.is_empty() => (None, "checking the result"),
            None => return,
        };
        self.open.insert(node.clone(), self.spans.len());
        self.spans.push(Span {
            node,
            step: step.to_owned(),
            start: now,
            seconds: 0.0,
            bytes: None,
        });
    }

    pub(crate) fn add_transfer(&mut self, ended: &TransferProgress) {
        self.spans.push(Span {
            node: Some(ended.node.clone()).filter(|node| !node.is_empty()),
            step: format!("transfer of {ended}"),
            start: ((self.now() - ended.seconds).max(0.0) * 1e3).round() / 1e3,
            seconds: ended.seconds,
            bytes: Some(ended.bytes),
        });
    }

    pub(crate) fn finish(mut self) -> Vec<Span> {
        let (now, open): (_, Vec<_>) = (self.now(), self.open.keys().cloned().collect());
        open.iter().for_each(|node| self.close(node, now));
        self.spans
            .sort_by(|one, other| one.start.total_cmp(&other.start));
        self.spans
    }
}

/// Nodes are set up at once, so it shows the head and the worker that ended last.
pub(crate) fn table(spans: &[Span]) -> String {
    let end = |span: &Span| span.start + span.seconds;
    let workers = spans
        .iter()
        .filter(|span| span.node.as_ref().is_some_and(|node| node != "head"));
    let last = workers
        .max_by(|one, other| end(one).total_cmp(&end(other)))
        .and_then(|span| span.node.as_ref());
    let is_shown = |span: &&Span| {
        span.node
            .as_ref()
            .is_none_or(|node| node == "head" || Some(node) == last)
    };
    let row = |span: &Span| {
        let (from, took) = (
            format!("{:6.2} s", span.start),
            format!("{:6.2} s", span.seconds),
        );
        vec![
            from,
            took,
            span.node.clone().unwrap_or_default(),
            shorten(&span.step, 100),
        ]
    };
    let heading = ["    FROM", "    TOOK", "NODE", "STEP"]
        .map(String::from)
        .to_vec();
    let rows: Vec<_> = [heading]
        .into_iter()
        .chain(spans.iter().filter(is_shown).map(row))
        .collect();
    let total = spans.iter().map(end).fold(0.0, f64::max);
    format!(
        "where the time went, {total:.2} s in all:\n{}",
        render::table("  ", &rows)
    )
}
