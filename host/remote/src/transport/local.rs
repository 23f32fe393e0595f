//! A node on this machine, which is a process tree with a home directory of its own.

use std::ffi::OsString;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use async_trait::async_trait;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::shell::Variables;
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::time::timeout;

use super::{CopyTarget, Dialed, Terminal, Transport};
use crate::process::ProcessTree;

pub struct Local {
    pub tree: ProcessTree,
    /// The variables of every command on the node.
    pub variables: Variables,
}

/// Connects to a port of the machine on which this process runs.
pub async fn dial_this_host(ip: Option<&str>, port: u16, limit: Duration) -> Result<Dialed> {
    let own = ip
        .and_then(|ip| ip.parse::<IpAddr>().ok())
        .filter(|ip| *ip != Ipv4Addr::LOCALHOST);
    let addresses: Vec<SocketAddr> = [Ipv4Addr::LOCALHOST.into()]
        .into_iter()
        .chain(own)
        .map(|ip| (ip, port).into())
        .collect();
    Dialed::connect(&addresses, limit).await
}

impl Dialed {
    pub async fn connect(addresses: &[SocketAddr], limit: Duration) -> Result<Self> {
        Ok(match timeout(limit, TcpStream::connect(addresses)).await {
            Ok(Ok(stream)) => {
                stream.set_nodelay(true)?;
                Self::Open(Box::new(stream))
            }
            Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => Self::Refused,
            Ok(Err(error)) => Self::Failed(error.to_string()),
            Err(_) => Self::Failed("no answer".into()),
        })
    }
}

#[async_trait]
impl Transport for Local {
    async fn open(&self) -> Result<()> {
        match self.tree.home() {
            home if home.is_dir() => Ok(()),
            home => Err(Error::new(
                ErrorKind::NotFound,
                format!("`{}` is gone", home.display()),
            )),
        }
    }

    fn command(&self, line: &str, _: Terminal) -> Result<Command> {
        let mut command = self.tree.user().command("bash");
        self.tree
            .enter(command.args(["--norc", "-c", line]), Some(&self.variables));
        // Each node has its own tmux and screen, which `down` ends.
        command.env_remove("TMUX");
        command
            .env("TMUX_TMPDIR", self.tree.home().join(".."))
            .env("SCREENDIR", self.tree.home().join("../screen"));
        Ok(command)
    }

    async fn dial(&self, ip: Option<&str>, port: u16, limit: Duration) -> Result<Dialed> {
        dial_this_host(ip, port, limit).await
    }

    async fn copy(&self, _: &mut Command, target: CopyTarget<'_>) -> Result<OsString> {
        Ok(format!("{}/{}", target.directory, target.name).into())
    }

    fn time_limit(&self) -> Duration {
        Duration::from_secs(60)
    }

    fn lost(&self, printed: &str) -> Error {
        Error::new(
            ErrorKind::NodeFailed,
            format!("a command on this machine failed: {}", printed.trim()),
        )
    }

    fn as_local(&self) -> Option<&Local> {
        Some(self)
    }
}
