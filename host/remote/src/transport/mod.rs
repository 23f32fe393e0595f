//! How commands, ports and files reach one host.

mod local;
mod paced;
mod pty;
pub mod route;
mod script;
mod ssh;
pub mod websocket;

use std::ffi::OsString;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_sys::network::Stream;
use raylift_sys::not_run;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::process::Command;
use tokio::sync::{SemaphorePermit, watch};

pub use self::local::{Local, dial_this_host};
pub use self::script::SSH_FAILED;
pub(crate) use self::script::{MAX_BULK_BYTES, communicate, read_bytes};
pub use self::script::{Output, Session, script_line};
use crate::process::supervisor::exit_code;
use crate::ssh::Connection;

pub type Reader = Box<dyn AsyncRead + Send + Unpin>;
pub type Writer = Box<dyn AsyncWrite + Send + Unpin>;
/// Resolves to an exit status, as a shell reports it.
pub type Exit = BoxFuture<'static, io::Result<i32>>;

#[derive(Clone, Copy, PartialEq)]
pub enum Terminal {
    Yes,
    No,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct TerminalSize {
    pub columns: u16,
    pub rows: u16,
}

/// A command that is running on a host.
pub struct Process {
    pub input: Writer,
    pub output: Reader,
    pub errors: Reader,
    /// Dropping it ends the command.
    pub status: Exit,
}

impl Process {
    pub fn spawn(mut command: Command) -> Result<Self> {
        let spawned = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        let mut child = spawned
            .map_err(|error| not_run(&command.as_std().get_program().to_string_lossy(), &error))?;
        Ok(Self {
            input: Box::new(child.stdin.take().expect("the input is piped")),
            output: Box::new(child.stdout.take().expect("the output is piped")),
            errors: Box::new(child.stderr.take().expect("the errors are piped")),
            status: Box::pin(async move { child.wait().await.map(exit_code) }),
        })
    }
}

/// The outcome of connecting to a port on a host.
pub enum Dialed {
    Open(Box<dyn Stream>),
    /// It is certain that nothing listens there.
    Refused,
    Failed(String),
}

impl Dialed {
    /// None where nothing listens.
    pub fn into_stream(self) -> Result<Option<Box<dyn Stream>>> {
        match self {
            Self::Open(stream) => Ok(Some(stream)),
            Self::Refused => Ok(None),
            Self::Failed(why) => Err(Error::new(ErrorKind::Transient, why)),
        }
    }
}

/// The host's end of a run of rsync.
pub struct CopyTarget<'a> {
    /// The shell line that starts rsync in `directory`, for a transport that must start it.
    pub server: &'a str,
    pub directory: &'a str,
    pub name: &'a str,
}

fn no_program() -> Error {
    Error::new(
        ErrorKind::Usage,
        "no program on this machine can reach the node",
    )
}

#[async_trait]
pub trait Transport: Send + Sync {
    /// Makes sure that the host can be reached.
    async fn open(&self) -> Result<()>;

    /// A local process that runs a shell line on the host, for a caller that gives it a terminal's input and output.
    fn command(&self, _line: &str, _terminal: Terminal) -> Result<Command> {
        Err(no_program())
    }

    /// Starts a shell line on the host.
    fn run(&self, line: &str, terminal: Terminal) -> Result<Process> {
        Process::spawn(self.command(line, terminal)?)
    }

    /// The same in a terminal whose size the caller knows. All that it prints is its output.
    fn run_in_terminal(
        &self,
        line: &str,
        _sizes: watch::Receiver<TerminalSize>,
    ) -> Result<Process> {
        self.run(line, Terminal::Yes)
    }

    /// Connects to a port on the host's loopback address, or else on its own address `ip`.
    async fn dial(&self, ip: Option<&str>, port: u16, limit: Duration) -> Result<Dialed>;

    /// Adds the options with which rsync reaches the host, and returns rsync's name for the target.
    async fn copy(&self, _rsync: &mut Command, _target: CopyTarget<'_>) -> Result<OsString> {
        Err(no_program())
    }

    /// Whether the host is reached through its platform's API, which rsync cannot use. The transport itself then ends an abandoned command.
    fn is_streamed(&self) -> bool {
        false
    }

    /// How long a script that does little may take.
    fn time_limit(&self) -> Duration;

    /// The error for a host that does not answer as it should.
    fn lost(&self, printed: &str) -> Error;

    /// The error for a host that has not answered in time. The next command does not use the same connection.
    async fn timed_out(&self) -> Error {
        self.lost("it does not answer")
    }

    /// Fails at once if the host has just failed to answer, so that it does not cost another timeout.
    fn recall_failure(&self) -> Result<()> {
        Ok(())
    }

    /// Held while a command runs, where only so many may run at once.
    async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        None
    }

    fn as_ssh(&self) -> Option<&Connection> {
        None
    }

    fn as_local(&self) -> Option<&Local> {
        None
    }

    /// Whether the host is this machine.
    fn is_local(&self) -> bool {
        self.as_local().is_some()
    }
}
