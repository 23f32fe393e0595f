//! The log of a node's set-up, which stays on this computer after the node is gone.

use std::collections::VecDeque;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Mutex;

use fs_err::os::unix::fs::OpenOptionsExt;
use raylift_core::names::{ClusterName, slug};
use raylift_core::text::shorten;

use crate::event::{Event, Phase};
use crate::launcher::lock;
use crate::{Dirs, Launcher, files};

const TAIL_LINES: usize = 15;
/// A log that has grown past this is set aside when the next run starts.
const ROTATE_AT_BYTES: u64 = 8 << 20;
const MAX_BYTES_PER_RUN: usize = 64 << 20;

pub(crate) fn directory(dirs: &Dirs, cluster: &ClusterName) -> PathBuf {
    dirs.state.join("logs").join(slug(cluster.as_str(), 60))
}

pub(crate) fn file_name(node: &str) -> String {
    let plain =
        node.len() <= 100 && !node.starts_with('.') && node.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
    format!("{}.log", if plain { node.to_owned() } else { slug(node, 100) })
}

pub(crate) struct SetupLog {
    launcher: Launcher,
    pub(crate) node: String,
    pub(crate) path: PathBuf,
    state: Mutex<State>,
}

struct State {
    /// None where the disk refuses, which must not stop a launch.
    file: Option<fs_err::File>,
    written: usize,
    tail: VecDeque<String>,
}

impl SetupLog {
    pub(crate) fn open(launcher: &Launcher, cluster: &ClusterName, node: &str) -> Self {
        let directory = directory(&launcher.env.dirs, cluster);
        let path = directory.join(file_name(node));
        let open = || {
            files::private_dir(&directory)?;
            if path.metadata().is_ok_and(|found| found.len() > ROTATE_AT_BYTES) {
                fs_err::rename(&path, path.with_extension("old"))?;
            }
            Ok(fs_err::OpenOptions::new().create(true).append(true).mode(0o600).open(&path)?)
        };
        let state = State { file: launcher.tolerate(open()), written: 0, tail: VecDeque::new() };
        Self { launcher: launcher.clone(), node: node.to_owned(), path, state: Mutex::new(state) }
    }

    /// `text` is clean already.
    pub(crate) fn write(&self, text: &str) {
        let mut state = lock(&self.state);
        state.written += text.len();
        let full = state.written > self.launcher.env.byte_limit(MAX_BYTES_PER_RUN);
        state.file.take_if(|file| {
            writeln!(file, "{}", if full { "(the rest is not logged)" } else { text }).is_err() || full
        });
    }

    /// Starts a step.
    pub(crate) fn step(&self, phase: Phase, detail: &str, command: Option<&str>) {
        let detail = command.map_or(detail.to_owned(), |command| format!("{detail}: {command}"));
        let detail = self.launcher.clean(&detail);
        lock(&self.state).tail.clear();
        self.write(&format!("==> {detail}"));
        self.launcher.step(&self.node, phase, &shorten(detail.lines().next().unwrap_or_default(), 200), command);
    }

    pub(crate) fn output(&self, line: &str) {
        let line = self.launcher.clean(line);
        self.write(&line);
        let mut state = lock(&self.state);
        if state.tail.len() == TAIL_LINES {
            state.tail.pop_front();
        }
        state.tail.push_back(shorten(&line, 400));
        drop(state);
        self.launcher.emit(Event::Output { node: self.node.clone(), line });
    }

    /// The end of the present step's output.
    pub(crate) fn tail(&self) -> Vec<String> {
        lock(&self.state).tail.iter().cloned().collect()
    }
}
