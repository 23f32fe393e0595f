//! The event stream as the user sees it: a live line for each node in a terminal, and plain lines
//! anywhere else.

use std::collections::HashMap;
use std::fs::File;
use std::io::{IsTerminal, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use console::{Style, style};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use raylift_core::api::{Event, Phase, Proposal, TransferProgress};
use raylift_sys::lock;

use crate::options::{Global, LogStyle};
use crate::output::{err, out};
use crate::render;
use crate::timings::Timings;
use crate::transfers::Transfers;

pub(crate) struct Progress {
    events: Option<File>,
    live: Option<MultiProgress>,
    rows: Mutex<HashMap<String, Row>>,
    transfers: Transfers,
    started: Instant,
    pub(crate) verbose: bool,
    pub(crate) shows_output: AtomicBool,
    /// For a dry run, whose plan is its result.
    pub(crate) plan_is_result: AtomicBool,
    /// The plan only copies files, so nothing of it stays on the screen.
    is_brief: AtomicBool,
    /// The plans, notes and warnings so far, for a command that has asked to have them kept.
    pub(crate) shown: Mutex<Option<Vec<Event>>>,
    /// None unless the user has asked for them.
    pub(crate) timings: Mutex<Option<Timings>>,
}

struct Row {
    bar: ProgressBar,
    step: String,
    done: bool,
}

/// The row for what is not about one node.
const GENERAL: &str = "";

fn row_style(mark: &str) -> ProgressStyle {
    let template = format!("  {mark} {{prefix:<12.bold}} {{elapsed:>3.dim}}  {{wide_msg}}");
    ProgressStyle::with_template(&template)
        .expect("the template is valid")
        .tick_chars("⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏ ")
}

impl Progress {
    pub(crate) fn new(global: &Global, events: Option<File>) -> Self {
        let terminal = std::io::stderr().is_terminal()
            && std::env::var_os("TERM").is_some_and(|name| name != "dumb");
        let live = terminal && global.log_style != LogStyle::Record && global.verbose == 0;
        let (shows_output, plan_is_result) =
            (AtomicBool::new(global.verbose > 0), AtomicBool::new(false));
        Self {
            events,
            live: live.then(MultiProgress::new),
            rows: Mutex::default(),
            transfers: Transfers::default(),
            started: Instant::now(),
            verbose: global.verbose > 0,
            shows_output,
            plan_is_result,
            timings: Mutex::default(),
            shown: Mutex::default(),
            is_brief: AtomicBool::new(false),
        }
    }

    /// Keeps the live lines out of the way of other output.
    pub(crate) fn suspend<T>(&self, work: impl FnOnce() -> T) -> T {
        match &self.live {
            Some(live) => live.suspend(work),
            None => work(),
        }
    }

    pub(crate) fn note(&self, text: impl std::fmt::Display) {
        self.suspend(|| err(text));
    }

    /// Writes an event to `--events-fd`.
    pub(crate) fn pass_on(&self, event: &impl serde::Serialize) {
        if let Some(mut file) = self.events.as_ref() {
            // A listener that has left must not stop a launch.
            let _ = file.write_all(format!("{}\n", serde_json::json!(event)).as_bytes());
        }
    }

    /// Passes on what the user's own command or job wrote, which `--json` otherwise holds back until the end.
    pub(crate) fn pass_on_text(&self, node: &str, stream: &str, text: &str) {
        if !text.is_empty() {
            self.pass_on(
                &serde_json::json!({"event": "text", "node": node, "stream": stream, "text": text}),
            );
        }
    }

    pub(crate) fn show(&self, event: &Event) {
        if self.verbose || !matches!(event, Event::Trace { .. }) {
            self.pass_on(event);
        }
        if let (Some(shown), Event::Plan(_) | Event::Note { .. } | Event::Warning { .. }) =
            (&mut *lock(&self.shown), event)
        {
            shown.push(event.clone());
        }
        match event {
            Event::Note { message } => {
                self.note(format!("{} {message}", style("note:").for_stderr().bold()))
            }
            Event::Warning { message, hint } => {
                self.note(format!(
                    "{} {message}",
                    style("warning:").for_stderr().yellow().bold()
                ));
                hint.iter().for_each(|hint| self.note(render::hint(hint)));
            }
            Event::Login { host, asking: true } => {
                self.note(format!(
                    "`{host}` asks for a password or a second factor. You need to answer only once."
                ));
                if let Some(live) = &self.live {
                    let _ = live.clear();
                    live.set_draw_target(indicatif::ProgressDrawTarget::hidden());
                }
            }
            Event::Login { asking: false, .. } => {
                if let Some(live) = &self.live {
                    live.set_draw_target(indicatif::ProgressDrawTarget::stderr());
                }
            }
            Event::Plan(plan) if self.plan_is_result.load(Ordering::Relaxed) => {
                out(render::proposal(plan, &Style::new()))
            }
            Event::Plan(plan) if plan.only_copies_files() && !self.verbose => {
                self.is_brief.store(true, Ordering::Relaxed)
            }
            Event::Plan(plan) => self.show_plan(plan),

            Event::Trace { plugin, message } if self.verbose => {
                self.note(format!("plugin {plugin} | {message}"))
            }
            Event::Waiting { message } => self.step(GENERAL, Phase::Waiting, message),
            Event::Node {
                node,
                phase,
                detail,
                ..
            } => self.step(node, *phase, detail),
            Event::Output { node, line } if self.shows_output.load(Ordering::Relaxed) => {
                self.note(format!("{node} | {line}"))
            }
            Event::Output { node, line } => {
                if let Some(row) = lock(&self.rows).get(node) {
                    let step = row.step.split(':').next().unwrap_or_default();
                    row.bar.set_message(format!(
                        "{step}: {}",
                        style(line.trim().replace('\t', " ")).for_stderr().dim()
                    ));
                }
            }
            Event::Transfer(transfer) => self.show_transfer(transfer),
            _ => {}
        }
    }

    fn show_transfer(&self, transfer: &TransferProgress) {
        if let Some(timings) = lock(&self.timings).as_mut().filter(|_| transfer.done) {
            timings.add_transfer(transfer);
        }
        let subject = if transfer.node.is_empty() {
            String::new()
        } else {
            format!("{}: ", transfer.node)
        };
        let line = format!("{subject}{transfer}");
        self.transfers
            .show(transfer, &line, self.live.as_ref(), self.started);
    }

    fn show_plan(&self, plan: &Proposal) {
        self.is_brief.store(false, Ordering::Relaxed);
        self.note(format!(
            "{}\n",
            render::proposal(plan, &Style::new().for_stderr())
        ));
    }

    /// Begins a step that has no event.
    pub(crate) fn time(&self, step: &str) {
        lock(&self.timings)
            .iter_mut()
            .for_each(|timings| timings.enter(None, Some(step)));
    }

    fn step(&self, node: &str, phase: Phase, detail: &str) {
        let detail = detail.lines().next().unwrap_or_default();
        if let Some(timings) = lock(&self.timings).as_mut() {
            let is_done = matches!(
                phase,
                Phase::Ready | Phase::Removed | Phase::Stopped | Phase::Failed
            );
            timings.enter(
                (node != GENERAL).then_some(node),
                (!is_done).then_some(detail),
            );
        }
        let Some(live) = &self.live else {
            if self.is_brief.load(Ordering::Relaxed) && node != GENERAL && phase != Phase::Failed {
                return;
            }
            let subject = if node == GENERAL {
                String::new()
            } else {
                format!("{node}: ")
            };
            let failed = if phase == Phase::Failed {
                "failed: "
            } else {
                ""
            };
            return err(format!(
                "[{:5.1}s] {subject}{failed}{detail}",
                self.started.elapsed().as_secs_f32()
            ));
        };
        let mut rows = lock(&self.rows);
        if let Some(general) = (node != GENERAL).then(|| rows.remove(GENERAL)).flatten() {
            live.remove(&general.bar);
        }
        // With more nodes than lines, those that are done make room for those that are not.
        if rows.len() + 4 > console::Term::stderr().size().0.into() {
            rows.extract_if(|_, row| row.done)
                .for_each(|(_, row)| live.remove(&row.bar));
        }
        let row = rows.entry(node.to_owned()).or_insert_with(|| {
            let bar = live.add(ProgressBar::new_spinner().with_prefix(node.to_owned()));
            Row {
                bar,
                step: String::new(),
                done: false,
            }
        });
        (row.step, row.done) = (
            detail.to_owned(),
            matches!(phase, Phase::Ready | Phase::Removed | Phase::Stopped),
        );
        row.bar.set_message(detail.to_owned());
        if row.done || phase == Phase::Failed {
            let mark = if row.done {
                style("✓").green()
            } else {
                style("✗").red()
            };
            row.bar.set_style(row_style(&mark.for_stderr().to_string()));
            row.bar.disable_steady_tick();
            row.bar.tick();
        } else {
            row.bar.set_style(row_style("{spinner:.cyan}"));
            row.bar.enable_steady_tick(Duration::from_millis(120));
        }
    }

    /// Leaves the last state of each node on the screen.
    pub(crate) fn finish(&self) {
        let rows = std::mem::take(&mut *lock(&self.rows));
        let is_brief = self.is_brief.swap(false, Ordering::Relaxed);
        for (node, row) in &rows {
            if node == GENERAL || is_brief {
                row.bar.finish_and_clear()
            } else {
                row.bar.abandon()
            }
        }
        if !is_brief && rows.keys().any(|node| node != GENERAL) {
            drop(rows);
            err("\n");
        }
    }
}
