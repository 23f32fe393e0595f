//! Running raylift's own scripts over any transport.

use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::shell::quote;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::{Exit, Process, Reader, Terminal, Transport, Writer};

/// Printed before a script's own output, since start-up files may print too.
pub(super) const MARK: &str = "raylift-output";
const MAX_OUTPUT_BYTES: u64 = 4 << 20;
/// For a list of files, which takes about 150 bytes for each.
pub(crate) const MAX_BULK_BYTES: u64 = 512 << 20;
/// The status with which ssh reports a failure of its own.
pub const SSH_FAILED: i32 = 255;

pub struct Output<T = String> {
    pub status: i32,
    pub stdout: T,
    pub stderr: String,
}

impl<T> Output<T> {
    /// The standard output of a script that had to succeed.
    pub fn or_fail(self, doing: &str) -> Result<T> {
        if self.status == 0 {
            return Ok(self.stdout);
        }
        let said = raylift_core::text::neutralise(self.stderr.trim());
        Err(Error::new(
            ErrorKind::NodeFailed,
            format!(
                "cannot {doing} (status {}): {}",
                self.status,
                raylift_core::text::shorten(&said, 1000)
            ),
        ))
    }
}

/// A script that is running, with its output read up to the mark.
pub struct Session {
    pub input: Writer,
    pub output: BufReader<Reader>,
    /// Dropping it ends the script.
    pub status: Exit,
}

impl From<Process> for Session {
    fn from(
        Process {
            input,
            output,
            status,
            ..
        }: Process,
    ) -> Self {
        Self {
            input,
            output: BufReader::new(output),
            status,
        }
    }
}

impl Session {
    /// None at the end of the output.
    pub async fn line(&mut self) -> Option<String> {
        let mut line = Vec::new();
        let read = (&mut self.output)
            .take(4096)
            .read_until(b'\n', &mut line)
            .await
            .ok()?;
        (read > 0).then(|| String::from_utf8_lossy(&line).trim_end().to_owned())
    }
}

pub(crate) async fn read_bytes(from: impl AsyncRead + Unpin, limit: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    // What was read before an error is all that there is.
    let _ = from.take(limit).read_to_end(&mut bytes).await;
    bytes
}

async fn read_all(from: impl AsyncRead + Unpin) -> String {
    String::from_utf8_lossy(&read_bytes(from, MAX_OUTPUT_BYTES).await).into_owned()
}

/// Gives a process its input, and returns its status, up to `limit` bytes of its output, and its errors.
pub(crate) async fn communicate(
    process: Process,
    input: &[u8],
    limit: u64,
) -> Result<(i32, Vec<u8>, String)> {
    let Process {
        input: mut stdin,
        output,
        errors,
        status,
    } = process;
    let write = async move {
        // A script need not read its input.
        let _ = stdin.write_all(input).await;
    };
    let ((), stdout, stderr, status) =
        tokio::join!(write, read_bytes(output, limit), read_all(errors), status);
    Ok((status?, stdout, stderr))
}

/// The shell line that runs a bash script with these arguments.
pub fn script_line(script: &str, args: &[&str]) -> String {
    let args: String = args.iter().map(|arg| format!(" {}", quote(arg))).collect();
    format!(
        "bash -c {} raylift{args}",
        quote(&format!("echo; echo {MARK}\n{script}"))
    )
}

impl dyn Transport {
    pub async fn script(&self, script: &str, args: &[&str], input: &[u8]) -> Result<Output> {
        self.capture(&script_line(script, args), input, self.time_limit())
            .await
    }

    /// Runs a line that has a [`script_line`] in it.
    pub async fn capture(&self, line: &str, input: &[u8], limit: Duration) -> Result<Output> {
        let Output {
            status,
            stdout,
            stderr,
        } = self
            .capture_bytes(line, input, limit, MAX_OUTPUT_BYTES)
            .await?;
        Ok(Output {
            status,
            stdout: String::from_utf8_lossy(&stdout).into_owned(),
            stderr,
        })
    }

    pub(crate) async fn capture_bytes(
        &self,
        line: &str,
        input: &[u8],
        limit: Duration,
        max_bytes: u64,
    ) -> Result<Output<Vec<u8>>> {
        self.open().await?;
        let _turn = self.turn().await;
        let run = communicate(self.run(line, Terminal::No)?, input, max_bytes);
        let Ok(ended) = timeout(limit, run).await else {
            return Err(self.timed_out().await);
        };
        let (status, mut stdout, stderr) = ended?;
        let mark = format!("\n{MARK}\n");
        match stdout
            .windows(mark.len())
            .position(|window| window == mark.as_bytes())
        {
            _ if status == SSH_FAILED => Err(self.lost(&stderr)),
            Some(at) => Ok(Output {
                status,
                stdout: stdout.split_off(at + mark.len()),
                stderr,
            }),
            // The script never started, which must not read as a success with no output.
            None => {
                let stderr = format!("{}{stderr}", String::from_utf8_lossy(&stdout));
                Ok(Output {
                    status: status.max(1),
                    stdout: Vec::new(),
                    stderr,
                })
            }
        }
    }

    pub async fn session(&self, script: &str, args: &[&str]) -> Result<Session> {
        self.start(&script_line(script, args)).await
    }

    /// Starts a line that has a [`script_line`] in it.
    pub async fn start(&self, line: &str) -> Result<Session> {
        Ok(self.start_with_errors(line).await?.0)
    }

    /// Also returns what it prints as errors, once it has ended.
    pub async fn start_with_errors(&self, line: &str) -> Result<(Session, JoinHandle<String>)> {
        self.open().await?;
        let Process {
            input,
            output,
            errors,
            status,
        } = self.run(line, Terminal::No)?;
        let stderr = tokio::spawn(read_all(errors));
        let mut session = Session {
            input,
            output: BufReader::new(output),
            status,
        };
        let started = async {
            while let Some(line) = session.line().await {
                if line == MARK {
                    return Ok(stderr);
                }
            }
            let printed = stderr.await.unwrap_or_default();
            // Any transport but ssh says in the status why it could not start the line.
            if self.as_ssh().is_none() {
                (&mut session.status).await?;
            }
            Err(self.lost(&printed))
        };
        match timeout(self.time_limit(), started).await {
            Ok(stderr) => stderr.map(|stderr| (session, stderr)),
            Err(_) => Err(self.timed_out().await),
        }
    }
}
