//! The way from a Python on this computer into a cluster's Ray.

use std::convert::Infallible;
use std::io::Write;

use tempfile::NamedTempFile;

use super::Cluster;
use super::observe::{LocatedMachine, ObserveOptions};
use crate::{Error, ErrorKind, PrivatePort, Result, files};

const DEFAULT_CLIENT_PORT: u16 = 10001;

/// Leads to the head's Ray Client server, where there is no other way to it.
pub struct ClientTunnel {
    /// What `ray.init()` needs in its environment, `RAY_ADDRESS` included.
    pub variables: Vec<(String, String)>,
    over_ssh: Option<OverSsh>,
}

struct OverSsh {
    cluster: Cluster,
    head: LocatedMachine,
    port: u16,
    listener: PrivatePort,
    /// It is removed with the tunnel.
    _token: Option<NamedTempFile>,
}

impl Cluster {
    pub async fn client_tunnel(&self) -> Result<ClientTunnel> {
        if self.is_managed() || self.is_local() {
            return Ok(ClientTunnel { variables: self.client_env().await?, over_ssh: None });
        }
        let view =
            self.observe(&ObserveOptions { head_only: true, skip_ray: true, ..ObserveOptions::default() }).await?;
        let head = self.running_head(&view)?.clone();
        let typed = self.config().head_start().and_then(|start| start.value("--ray-client-server-port")?.parse().ok());
        let (port, shell) = (typed.unwrap_or(DEFAULT_CLIENT_PORT), head.shell(0));
        if self.dial(&head.machine, shell.as_ref(), port, None).await?.is_none() {
            let message = format!("Ray's client server is not listening on port {port} of the head");
            return Err(Error::new(ErrorKind::NotFound, message).hint("it needs `ray[client]` there"));
        }
        let token = self.read_head(shell.as_ref(), false).await?.token.filter(|_| self.config().uses_token());
        let token = token.map(|token| self.lend(token.expose())).transpose()?;
        let listener = PrivatePort::bind(0).await?;
        let mut variables = vec![
            ("RAY_ADDRESS".to_owned(), format!("ray://{}", listener.address()?)),
            ("RAY_AUTH_MODE".to_owned(), if token.is_some() { "token" } else { "disabled" }.to_owned()),
        ];
        variables.extend(token.iter().map(|file| ("RAY_AUTH_TOKEN_PATH".into(), file.path().display().to_string())));
        let over_ssh = OverSsh { cluster: self.clone(), head, port, listener, _token: token };
        Ok(ClientTunnel { variables, over_ssh: Some(over_ssh) })
    }

    /// Leads the connections to `listener` to a port of the head, until the listener fails.
    pub async fn forward(&self, listener: PrivatePort, port: u16) -> Result<Infallible> {
        let view =
            self.observe(&ObserveOptions { head_only: true, skip_ray: true, ..ObserveOptions::default() }).await?;
        self.forward_to(self.running_head(&view)?, &listener, port).await
    }

    async fn forward_to(&self, head: &LocatedMachine, listener: &PrivatePort, port: u16) -> Result<Infallible> {
        loop {
            let (mut near, cluster, head) = (listener.accept().await?, self.clone(), head.clone());
            tokio::spawn(async move {
                let far = cluster.dial(&head.machine, head.shell(0).as_ref(), port, None).await;
                let (mut from_head, mut to_head) = tokio::io::split(cluster.launcher.tolerate(far)??);
                let (mut from_client, mut to_client) = near.split();
                // An SSH session cannot be closed in one direction, and would stay after its client has gone.
                tokio::select! {
                copied = tokio::io::copy(&mut from_client, &mut to_head) => copied.ok(),
                copied = tokio::io::copy(&mut from_head, &mut to_client) => copied.ok(),
                }
            });
        }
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
        tunnel.cluster.forward_to(&tunnel.head, &tunnel.listener, tunnel.port).await
    }
}
