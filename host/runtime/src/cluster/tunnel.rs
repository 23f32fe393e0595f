//! The way from a Python on this computer into a cluster's Ray.

use std::convert::Infallible;
use std::io::Write;
use std::net::Ipv4Addr;

use tempfile::NamedTempFile;
use tokio::net::TcpListener;

use super::Cluster;
use super::observe::{Found, Look};
use crate::{Error, ErrorKind, Result, files};

const DEFAULT_CLIENT_PORT: u16 = 10001;

/// Leads to the head's Ray Client server, where there is no other way to it.
pub struct ClientTunnel {
    /// What `ray.init()` needs in its environment, `RAY_ADDRESS` included.
    pub variables: Vec<(String, String)>,
    over_ssh: Option<OverSsh>,
}

struct OverSsh {
    cluster: Cluster,
    head: Found,
    port: u16,
    listener: TcpListener,
    /// It is removed with the tunnel.
    _token: Option<NamedTempFile>,
}

impl Cluster {
    pub async fn client_tunnel(&self) -> Result<ClientTunnel> {
        if self.is_managed() || self.is_local() {
            return Ok(ClientTunnel { variables: self.client_env().await?, over_ssh: None });
        }
        let view = self.observe(&Look { head_only: true, skip_ray: true, ..Look::default() }).await?;
        let head = self.running_head(&view)?.clone();
        let typed = self.config().head_start().and_then(|start| start.value("--ray-client-server-port")?.parse().ok());
        let (port, shell) = (typed.unwrap_or(DEFAULT_CLIENT_PORT), head.shell(0));
        if self.dial(&head.machine, shell.as_ref(), port, None).await?.is_none() {
            let message = format!("Ray's client server is not listening on port {port} of the head");
            return Err(Error::new(ErrorKind::NotFound, message).hint("it needs `ray[client]` there"));
        }
        let token = self.read_head(shell.as_ref(), false).await?.token.filter(|_| self.config().uses_token());
        let token = token.map(|token| self.lend(token.expose())).transpose()?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let mut variables = vec![
            ("RAY_ADDRESS".to_owned(), format!("ray://{}", listener.local_addr()?)),
            ("RAY_AUTH_MODE".to_owned(), if token.is_some() { "token" } else { "disabled" }.to_owned()),
        ];
        variables.extend(token.iter().map(|file| ("RAY_AUTH_TOKEN_PATH".into(), file.path().display().to_string())));
        let over_ssh = OverSsh { cluster: self.clone(), head, port, listener, _token: token };
        Ok(ClientTunnel { variables, over_ssh: Some(over_ssh) })
    }

    fn lend(&self, token: &str) -> Result<NamedTempFile> {
        let directory = self.launcher.env.dirs.state.join("clients");
        files::private_dir(&directory)?;
        let mut file = NamedTempFile::new_in(directory)?;
        file.write_all(token.as_bytes())?;
        Ok(file)
    }
}

impl ClientTunnel {
    /// Ends only where the listener fails.
    pub async fn serve(self) -> Result<Infallible> {
        let Some(tunnel) = &self.over_ssh else { return std::future::pending().await };
        loop {
            let (mut near, _) = tunnel.listener.accept().await?;
            near.set_nodelay(true)?;
            let (cluster, head, port) = (tunnel.cluster.clone(), tunnel.head.clone(), tunnel.port);
            tokio::spawn(async move {
                let far = cluster.dial(&head.machine, head.shell(0).as_ref(), port, None).await;
                tokio::io::copy_bidirectional(&mut near, &mut cluster.launcher.tolerate(far)??).await.ok()
            });
        }
    }
}
