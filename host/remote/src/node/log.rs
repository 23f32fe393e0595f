//! The log of a node's set-up, which stays on this machine after the node is gone.

use std::collections::VecDeque;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Mutex;

use fs_err::os::unix::fs::OpenOptionsExt;
use raylift_core::api::{Event, Phase};
use raylift_core::names::{ClusterName, slug};
use raylift_core::text::shorten;
use raylift_sys::{Dirs, Environment, Reporter, files, lock};

const TAIL_LINES: usize = 15;
/// A log that has grown past this is rotated when the next run starts.
const ROTATE_AT_BYTES: u64 = 8 << 20;
const MAX_BYTES_PER_RUN: usize = 64 << 20;

pub fn directory(dirs: &Dirs, cluster: &ClusterName) -> PathBuf {
    dirs.state.join("logs").join(slug(cluster.as_str(), 60))
}

pub fn file_name(node: &str) -> String {
    let plain = node.len() <= 100
        && !node.starts_with('.')
        && node
            .chars()
            .all(|c| c.is_alphanumeric() || "-_.".contains(c));
    format!(
        "{}.log",
        if plain {
            node.to_owned()
        } else {
            slug(node, 100)
        }
    )
}

pub struct SetupLog {
    reporter: Reporter,
    max_bytes: usize,
    pub node: String,
    pub path: PathBuf,
    state: Mutex<State>,
}

struct State {
    /// None where the disk refuses, which must not stop a launch.
    file: Option<fs_err::File>,
    written: usize,
    tail: VecDeque<String>,
}

impl SetupLog {
    pub fn open(env: &Environment, reporter: &Reporter, cluster: &ClusterName, node: &str) -> Self {
        let directory = directory(&env.dirs, cluster);
        let path = directory.join(file_name(node));
        let open = || {
            files::private_dir(&directory)?;
            if path
                .metadata()
                .is_ok_and(|found| found.len() > ROTATE_AT_BYTES)
            {
                fs_err::rename(&path, path.with_extension("old"))?;
            }
            Ok(fs_err::OpenOptions::new()
                .create(true)
                .append(true)
                .mode(0o600)
                .open(&path)?)
        };
        let state = State {
            file: reporter.tolerate(open()),
            written: 0,
            tail: VecDeque::new(),
        };
        Self {
            reporter: reporter.clone(),
            max_bytes: env.byte_limit(MAX_BYTES_PER_RUN),
            node: node.to_owned(),
            path,
            state: Mutex::new(state),
        }
    }

    /// `text` is clean already.
    pub fn write(&self, text: &str) {
        let mut state = lock(&self.state);
        state.written += text.len();
        let full = state.written > self.max_bytes;
        state.file.take_if(|file| {
            writeln!(
                file,
                "{}",
                if full {
                    "(the rest is not logged)"
                } else {
                    text
                }
            )
            .is_err()
                || full
        });
    }

    /// Starts a step.
    pub fn step(&self, phase: Phase, detail: &str, command: Option<&str>) {
        let detail = command.map_or(detail.to_owned(), |command| format!("{detail}: {command}"));
        let detail = self.reporter.clean(&detail);
        lock(&self.state).tail.clear();
        self.write(&format!("==> {detail}"));
        self.reporter.step(
            &self.node,
            phase,
            &shorten(detail.lines().next().unwrap_or_default(), 200),
            command,
        );
    }

    pub fn output(&self, line: &str) {
        let line = self.reporter.clean(line);
        self.write(&line);
        let mut state = lock(&self.state);
        if state.tail.len() == TAIL_LINES {
            state.tail.pop_front();
        }
        state.tail.push_back(shorten(&line, 400));
        drop(state);
        self.reporter.emit(Event::Output {
            node: self.node.clone(),
            line,
        });
    }

    /// The end of the present step's output.
    pub fn tail(&self) -> Vec<String> {
        lock(&self.state).tail.iter().cloned().collect()
    }
}
