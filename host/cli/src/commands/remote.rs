//! A user's command on nodes: with this process's terminal, or with its output gathered.

use std::io::{IsTerminal, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};

use futures_util::StreamExt;
use raylift_core::api::Result;
use raylift_runtime::{Exec, NodeHandle};
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncReadExt, duplex};
use tokio::signal::unix::{SignalKind, signal};

use crate::context::Context;
use crate::output::{self, err};
use crate::spool::{Spool, take_text};

const NODES_AT_ONCE: usize = 128;
/// A longer line is printed in pieces.
const MAX_LINE_BYTES: usize = 64 << 10;
/// What ssh exits with where it cannot reach a host.
pub(super) const UNREACHABLE: u8 = 255;

pub(super) fn exit_code(status: ExitStatus) -> u8 {
    status
        .code()
        .or(status.signal().map(|signal| 128 + signal))
        .and_then(|code| code.try_into().ok())
        .unwrap_or(1)
}

async fn with_own_streams(node: &NodeHandle, exec: &Exec) -> Result<ExitStatus> {
    let mut command = node.command(exec).await?;
    let (connection, mut child) = (
        node.shared_connection(),
        command.stdin(Stdio::inherit()).spawn()?,
    );
    // Ctrl-C is for the command, which gets it from the terminal too.
    let mut interrupt = signal(SignalKind::interrupt())?;
    let status = loop {
        tokio::select! {
            status = child.wait() => break status?,
            _ = interrupt.recv() => {
                let pid = child.id().and_then(|pid| rustix::process::Pid::from_raw(pid.cast_signed()));
                if let Some(pid) = pid.filter(|_| !std::io::stdin().is_terminal()) {
                    let _ = rustix::process::kill_process(pid, rustix::process::Signal::INT);
                }
            }
        }
    };
    node.check_connection(status, connection)
        .await
        .map(|()| status)
}

/// Runs a command with this process's own input and output.
pub(super) async fn attached(node: &NodeHandle, exec: &Exec) -> Result<ExitStatus> {
    let outcome = if exec.terminal && node.is_streamed() {
        super::terminal::run(node, exec).await
    } else if exec.terminal || node.is_local() {
        with_own_streams(node, exec).await
    } else {
        let (stdout, stderr) = (tokio::io::stdout(), tokio::io::stderr());
        let run = async {
            match node.is_streamed() {
                true => {
                    node.run_with_input(exec, tokio::io::stdin(), stdout, stderr)
                        .await
                }
                false => node.run(exec, Stdio::inherit(), stdout, stderr).await,
            }
        };
        let mut interrupt = signal(SignalKind::interrupt())?;
        tokio::select! {
            biased;
            _ = interrupt.recv() => Ok(ExitStatus::from_raw(SignalKind::interrupt().as_raw_value())),
            outcome = run => outcome,
        }
    };
    match outcome {
        Err(error) if error.is_retryable() => {
            output::explain(&error);
            Ok(ExitStatus::from_raw(i32::from(UNREACHABLE) << 8))
        }
        outcome => outcome,
    }
}

/// One stream of one node's command. It is printed line by line, or with `--json` kept whole.
#[derive(Serialize)]
#[serde(transparent)]
struct Gathered {
    kept: Spool,
    #[serde(skip)]
    name: &'static str,
    #[serde(skip)]
    unended: String,
}

impl Gathered {
    fn new(context: &Context, name: &'static str) -> Self {
        Self {
            kept: context.spool(),
            name,
            unended: String::new(),
        }
    }

    /// Returns whether anyone is still reading.
    fn print(&self, text: &str) -> bool {
        match self.name {
            "stdout" => output::write(text),
            _ => std::io::stderr().write_all(text.as_bytes()).is_ok(),
        }
    }

    /// `is_last` also passes on a line that has no end. Returns whether anyone is still reading.
    fn push(&mut self, context: &Context, node: &str, text: &str, is_last: bool) -> bool {
        self.unended += text;
        // A progress bar redraws itself after a carriage return.
        let ends: &[char] = if context.json { &['\n', '\r'] } else { &['\n'] };
        let whole = match self.unended.rfind(ends) {
            Some(at) if !is_last => at + 1,
            None if !is_last && self.unended.len() < MAX_LINE_BYTES => 0,
            _ => self.unended.len(),
        };
        let piece: String = self.unended.drain(..whole).collect();
        if context.json {
            context.progress.pass_on_text(node, self.name, &piece);
            self.kept.push(&piece);
            return true;
        }
        self.print(
            &piece
                .lines()
                .map(|line| format!("{node} | {}\n", line.trim_end_matches('\r')))
                .collect::<String>(),
        )
    }

    async fn read(&mut self, context: &Context, node: &str, mut from: impl AsyncRead + Unpin) {
        let mut pending = Vec::new();
        loop {
            pending.reserve(MAX_LINE_BYTES);
            if !matches!(from.read_buf(&mut pending).await, Ok(1..)) {
                self.push(context, node, &String::from_utf8_lossy(&pending), true);
                return;
            } else if !self.push(context, node, &take_text(&mut pending), false) {
                return;
            }
        }
    }
}

#[derive(Serialize)]
pub(super) struct Captured {
    node: String,
    status: u8,
    stdout: Gathered,
    stderr: Gathered,
    /// Why the command has no status of its own.
    #[serde(skip)]
    error: Option<String>,
}

impl Captured {
    fn new(context: &Context, node: &str) -> Self {
        let (stdout, stderr) = (
            Gathered::new(context, "stdout"),
            Gathered::new(context, "stderr"),
        );
        Self {
            node: node.to_owned(),
            status: UNREACHABLE,
            stdout,
            stderr,
            error: None,
        }
    }

    /// Of a command that ran as a job, whose streams Ray merges.
    pub(super) fn of_job(context: &Context, status: u8, output: Spool) -> Self {
        let mut captured = Self {
            status,
            ..Self::new(context, "head")
        };
        captured.stdout.kept = output;
        captured
    }

    fn fail(&mut self, message: String) {
        self.stderr.kept.push(&message);
        self.error = Some(message);
    }
}

/// The status is that of the first node on which the command failed.
pub(super) async fn on_each(context: &Context, nodes: &[NodeHandle], exec: &Exec) -> Result<u8> {
    let capture = async |node: &NodeHandle| {
        let mut captured = Captured::new(context, &node.name);
        let ((to_stdout, stdout), (to_stderr, stderr)) =
            (duplex(MAX_LINE_BYTES), duplex(MAX_LINE_BYTES));
        let (outcome, (), ()) = tokio::join!(
            node.run(exec, Stdio::null(), to_stdout, to_stderr),
            captured.stdout.read(context, &node.name, stdout),
            captured.stderr.read(context, &node.name, stderr),
        );
        match outcome {
            Ok(status) => captured.status = exit_code(status),
            Err(error) => captured.fail(error.message.clone()),
        }
        captured
    };
    let results: Vec<_> = futures_util::stream::iter(nodes)
        .map(capture)
        .buffered(NODES_AT_ONCE)
        .collect()
        .await;
    conclude(context, &results)
}

/// With `--json`, writes the document. Returns the status of the first node on which the command failed.
pub(super) fn document(context: &Context, nodes: &[Captured]) -> Result<u8> {
    #[derive(Serialize)]
    struct Document<'a> {
        status: u8,
        nodes: &'a [Captured],
    }
    nodes
        .iter()
        .try_for_each(|node| node.stdout.kept.check().and(node.stderr.kept.check()))?;
    let status = nodes
        .iter()
        .map(|node| node.status)
        .find(|status| *status != 0)
        .unwrap_or(0);
    context.result(&Document { status, nodes }, String::new);
    Ok(status)
}

fn conclude(context: &Context, results: &[Captured]) -> Result<u8> {
    for failed in results
        .iter()
        .filter(|result| result.status != 0 && !context.json)
    {
        err(failed
            .error
            .clone()
            .unwrap_or_else(|| format!("node `{}`: exit status {}", failed.node, failed.status)));
    }
    document(context, results)
}
