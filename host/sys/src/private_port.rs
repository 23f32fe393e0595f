//! A port on loopback that only this user can use. Any user of a machine can connect to such a port,
//! so each connection's owner is looked up.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::{TcpListener, TcpStream};

use crate::os;

pub struct PrivatePort {
    listener: TcpListener,
    checks_owner: bool,
}

impl PrivatePort {
    /// With 0, the system chooses the port.
    pub async fn bind(port: u16) -> io::Result<Self> {
        Ok(Self {
            listener: TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?,
            checks_owner: true,
        })
    }

    /// For a service that asks each client for a secret, which the user may also give to a container.
    #[must_use]
    pub fn guarded_by_secret(self) -> Self {
        Self {
            checks_owner: false,
            ..self
        }
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// The next connection of this user's, or of root's. Others are closed.
    pub async fn accept(&self) -> io::Result<TcpStream> {
        loop {
            let ((stream, peer), own) = (self.listener.accept().await?, self.address()?);
            if !self.checks_owner
                || tokio::task::spawn_blocking(move || os::is_own_connection(peer, own)).await?
            {
                let _ = stream.set_nodelay(true);
                return Ok(stream);
            }
            tracing::warn!("refused a connection to {own} from another user of this machine");
        }
    }
}
