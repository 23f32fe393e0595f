//! The way to one computer, and running the host's own scripts there.

use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use raylift_core::shell::{Variables, quote};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::time::timeout;

use crate::process::ProcessTree;
use crate::process::supervisor::exit_code;
use crate::ssh::{Connection, not_run};
use crate::{Error, ErrorKind, Result};

/// Printed before a script's own output, since start-up files may print too.
const MARK: &str = "raylift-output";
const MAX_OUTPUT_BYTES: u64 = 4 << 20;
/// For a list of files, which takes about 150 bytes for each.
pub(super) const MAX_BULK_BYTES: u64 = 512 << 20;
const LOCAL_TIMEOUT: Duration = Duration::from_secs(60);
/// The status with which ssh reports a failure of its own.
pub(crate) const SSH_FAILED: i32 = 255;

#[derive(Clone)]
pub(crate) enum Link {
    Ssh(Arc<Connection>),
    Local { tree: ProcessTree, env: Variables },
}

pub(crate) struct Output<T = String> {
    pub(crate) status: i32,
    pub(crate) stdout: T,
    pub(crate) stderr: String,
}

impl<T> Output<T> {
    /// The standard output of a script that had to succeed.
    pub(crate) fn or_fail(self, doing: &str) -> Result<T> {
        if self.status == 0 {
            return Ok(self.stdout);
        }
        let said = raylift_core::text::neutralise(self.stderr.trim());
        Err(Error::new(
            ErrorKind::NodeFailed,
            format!("cannot {doing} (status {}): {}", self.status, raylift_core::text::shorten(&said, 1000)),
        ))
    }
}

/// A script that is running, with its output read up to the mark.
pub(crate) struct Session {
    pub(crate) child: Child,
    pub(crate) input: ChildStdin,
    pub(crate) output: BufReader<ChildStdout>,
}

impl Session {
    /// None at the end of the output.
    pub(crate) async fn line(&mut self) -> Option<String> {
        let mut line = Vec::new();
        let read = (&mut self.output).take(4096).read_until(b'\n', &mut line).await.ok()?;
        (read > 0).then(|| String::from_utf8_lossy(&line).trim_end().to_owned())
    }
}

async fn read_bytes(from: impl AsyncRead + Unpin, limit: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    // What was read before an error is all that there is.
    let _ = from.take(limit).read_to_end(&mut bytes).await;
    bytes
}

async fn read_all(from: impl AsyncRead + Unpin) -> String {
    String::from_utf8_lossy(&read_bytes(from, MAX_OUTPUT_BYTES).await).into_owned()
}

/// Gives a process its input, and returns its status, up to `limit` bytes of its output, and its errors.
pub(super) async fn communicate(mut child: Child, input: &[u8], limit: u64) -> Result<(ExitStatus, Vec<u8>, String)> {
    let (mut stdin, stdout, stderr) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let write = async move {
        // A script need not read its input.
        let _ = stdin.as_mut().expect("the input is piped").write_all(input).await;
    };
    let ((), stdout, stderr, status) = tokio::join!(
        write,
        read_bytes(stdout.expect("the output is piped"), limit),
        read_all(stderr.expect("the output is piped")),
        child.wait()
    );
    Ok((status?, stdout, stderr))
}

/// The shell line that runs a bash script with these arguments.
pub(super) fn script_line(script: &str, args: &[&str]) -> String {
    let args: String = args.iter().map(|arg| format!(" {}", quote(arg))).collect();
    format!("bash -c {} raylift{args}", quote(&format!("echo; echo {MARK}\n{script}")))
}

impl Link {
    pub(crate) async fn open(&self) -> Result<()> {
        match self {
            Self::Ssh(connection) => connection.open().await,
            Self::Local { tree, .. } if tree.home().is_dir() => Ok(()),
            Self::Local { tree, .. } => {
                Err(Error::new(ErrorKind::NotFound, format!("`{}` is gone", tree.home().display())))
            }
        }
    }

    /// Runs a shell line on the computer. The flags are for ssh.
    pub(crate) fn command(&self, flags: &[&str], line: &str) -> Command {
        match self {
            Self::Ssh(connection) => connection.command(flags, line),
            Self::Local { tree, env } => {
                let mut command = tree.environment().command("bash");
                tree.enter(command.args(["--norc", "-c", line]), Some(env));
                command
            }
        }
    }

    /// Fails at once if the node has just failed to answer, so that it does not cost another timeout.
    pub(crate) fn recall_failure(&self) -> Result<()> {
        match self {
            Self::Ssh(connection) => connection.recall_failure(),
            Self::Local { .. } => Ok(()),
        }
    }

    /// How long a script that does little may take.
    pub(crate) fn patience(&self) -> Duration {
        match self {
            Self::Ssh(connection) => 2 * connection.login.timeout,
            Self::Local { .. } => LOCAL_TIMEOUT,
        }
    }

    /// The error for a computer that does not answer as it should.
    pub(crate) fn lost(&self, printed: &str) -> Error {
        match self {
            Self::Ssh(connection) => connection.failed(printed),
            Self::Local { .. } => {
                Error::new(ErrorKind::NodeFailed, format!("a command on this computer failed: {}", printed.trim()))
            }
        }
    }

    pub(super) fn spawn(&self, flags: &[&str], line: &str) -> Result<Child> {
        let mut command = self.command(flags, line);
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        spawned.map_err(|error| not_run(&command.as_std().get_program().to_string_lossy(), &error))
    }

    pub(crate) async fn script(&self, script: &str, args: &[&str], input: &[u8]) -> Result<Output> {
        self.capture(&script_line(script, args), input, self.patience()).await
    }

    /// Runs a line that has a [`script_line`] in it.
    pub(super) async fn capture(&self, line: &str, input: &[u8], limit: Duration) -> Result<Output> {
        let Output { status, stdout, stderr } = self.capture_bytes(line, input, limit, MAX_OUTPUT_BYTES).await?;
        Ok(Output { status, stdout: String::from_utf8_lossy(&stdout).into_owned(), stderr })
    }

    pub(super) async fn capture_bytes(
        &self,
        line: &str,
        input: &[u8],
        limit: Duration,
        max_bytes: u64,
    ) -> Result<Output<Vec<u8>>> {
        self.open().await?;
        let _turn = if let Self::Ssh(connection) = self { Some(connection.session().await) } else { None };
        let run = communicate(self.spawn(&["-T"], line)?, input, max_bytes);
        let (status, mut stdout, stderr) = timeout(limit, run).await.map_err(|_| self.lost("it does not answer"))??;
        let (status, mark) = (exit_code(status), format!("\n{MARK}\n"));
        match stdout.windows(mark.len()).position(|window| window == mark.as_bytes()) {
            _ if status == SSH_FAILED => Err(self.lost(&stderr)),
            Some(at) => Ok(Output { status, stdout: stdout.split_off(at + mark.len()), stderr }),
            // The script never started, which must not read as a success with no output.
            None => {
                let stderr = format!("{}{stderr}", String::from_utf8_lossy(&stdout));
                Ok(Output { status: status.max(1), stdout: Vec::new(), stderr })
            }
        }
    }

    pub(crate) async fn session(&self, script: &str, args: &[&str]) -> Result<Session> {
        self.start(&script_line(script, args)).await
    }

    /// Starts a line that has a [`script_line`] in it.
    pub(super) async fn start(&self, line: &str) -> Result<Session> {
        self.open().await?;
        let mut child = self.spawn(&["-T"], line)?;
        let (input, output) =
            (child.stdin.take().expect("the input is piped"), child.stdout.take().expect("the output is piped"));
        let stderr = tokio::spawn(read_all(child.stderr.take().expect("the output is piped")));
        let mut session = Session { child, input, output: BufReader::new(output) };
        let started = async {
            while let Some(line) = session.line().await {
                if line == MARK {
                    return Ok(());
                }
            }
            Err(stderr.await.unwrap_or_default())
        };
        match timeout(self.patience(), started).await {
            Ok(Ok(())) => Ok(session),
            Ok(Err(printed)) => Err(self.lost(&printed)),
            Err(_) => Err(self.lost("it does not answer")),
        }
    }
}
