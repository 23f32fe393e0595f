//! A host that is reached over SSH.

use std::ffi::OsString;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use async_trait::async_trait;
use raylift_core::api::{Error, Result};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::process::Command;
use tokio::sync::{SemaphorePermit, watch};
use tokio::time::timeout;

use super::script::{MARK, Session};
use super::{CopyTarget, Dialed, Process, Terminal, TerminalSize, Transport};
use crate::scripts;
use crate::ssh::Connection;

#[async_trait]
impl Transport for Connection {
    async fn open(&self) -> Result<()> {
        self.connect().await
    }

    fn command(&self, line: &str, terminal: Terminal) -> Result<Command> {
        Ok(match terminal {
            Terminal::Yes => self
                .with_own_terminal(line)
                .unwrap_or_else(|| self.ssh(&["-tt"], line)),
            Terminal::No => self.ssh(&["-T"], line),
        })
    }

    fn run_in_terminal(&self, line: &str, sizes: watch::Receiver<TerminalSize>) -> Result<Process> {
        // The input is someone else's, who must not be able to give this ssh commands.
        let ssh = self.ssh(&["-tt", "-oEscapeChar=none"], line);
        Ok(super::pty::spawn(ssh, sizes)?)
    }

    async fn dial(&self, ip: Option<&str>, port: u16, _: Duration) -> Result<Dialed> {
        let args = [ip.unwrap_or("127.0.0.1"), &port.to_string()];
        let mut session = (self as &dyn Transport)
            .session(scripts::DIAL, &args)
            .await?;
        Ok(
            match timeout(self.time_limit(), session.line())
                .await
                .ok()
                .flatten()
                .as_deref()
            {
                Some("open") => Dialed::Open(Box::new(Tunnel(session))),
                Some("refused") => Dialed::Refused,
                other => Dialed::Failed(other.unwrap_or("no answer").to_owned()),
            },
        )
    }

    async fn copy(&self, rsync: &mut Command, target: CopyTarget<'_>) -> Result<OsString> {
        self.connect().await?;
        // rsync splits this itself, and takes a doubled quote for one.
        let options: String = self
            .options()
            .iter()
            .map(|option| format!(" '{}'", option.replace('\'', "''")))
            .collect();
        // What the user's startup files print would break rsync's protocol.
        let filter = format!(
            r#"set -o pipefail; ssh "$@" | {{ while read -r line && [ "$line" != {MARK} ]; do :; done; exec cat; }}"#
        );
        rsync
            .arg("--blocking-io")
            .arg(format!("--rsh=bash --norc -c '{filter}' ssh -T{options}"))
            .arg(format!("--rsync-path=echo; echo {MARK}; {}", target.server));
        let host = self.destination();
        let host = if host.contains(':') {
            format!("[{host}]")
        } else {
            host
        };
        Ok(format!("{host}:./{}", target.name).into())
    }

    fn time_limit(&self) -> Duration {
        2 * self.login.timeout
    }

    fn lost(&self, printed: &str) -> Error {
        self.failed(printed)
    }

    async fn timed_out(&self) -> Error {
        // A shared connection outlasts a network cut, and after one may take as long again to go on.
        let _ = timeout(Duration::from_secs(1), self.retire()).await;
        self.failed("it does not answer")
    }

    fn recall_failure(&self) -> Result<()> {
        self.recent_failure().map_or(Ok(()), Err)
    }

    async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        Some(self.session_permit().await)
    }

    fn as_ssh(&self) -> Option<&Connection> {
        Some(self)
    }
}

/// A port on the head, through the input and output of a script there.
struct Tunnel(Session);

impl AsyncRead for Tunnel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.output).poll_read(context, buffer)
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0.input).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.input).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.input).poll_shutdown(context)
    }
}
