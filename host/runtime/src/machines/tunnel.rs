//! The way from a Python on this machine into a cluster's Ray.

use std::convert::Infallible;
use std::io::Write;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_sys::{PrivatePort, files};
use tempfile::NamedTempFile;

use super::head::{dial_head, read_head};
use super::nodes::client_env;
use super::observe::{LocatedMachine, ObserveOptions, observe};
use super::work::running_head;
use crate::cluster::Cluster;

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

pub(crate) async fn client_tunnel(cluster: &Cluster) -> Result<ClientTunnel> {
    if cluster.is_local() {
        return Ok(ClientTunnel::direct(client_env(cluster).await?));
    }
    let view = observe(cluster, &ObserveOptions::HEAD).await?;
    let head = running_head(cluster, &view)?.clone();
    let typed = cluster
        .config()
        .head_start()
        .and_then(|start| start.value("--ray-client-server-port")?.parse().ok());
    let (port, shell) = (typed.unwrap_or(DEFAULT_CLIENT_PORT), head.shell(0));
    if dial_head(cluster, &head.machine, shell.as_ref(), port, None)
        .await?
        .is_none()
    {
        let message = format!("Ray's client server is not listening on port {port} of the head");
        return Err(Error::new(ErrorKind::NotFound, message).hint("it needs `ray[client]` there"));
    }
    let token = read_head(cluster, shell.as_ref(), false)
        .await?
        .token
        .filter(|_| cluster.config().uses_token());
    let token = token
        .map(|token| lend_token(cluster, token.expose()))
        .transpose()?;
    let listener = PrivatePort::bind(0).await?;
    let mut variables = vec![
        (
            "RAY_ADDRESS".to_owned(),
            format!("ray://{}", listener.address()?),
        ),
        (
            "RAY_AUTH_MODE".to_owned(),
            if token.is_some() { "token" } else { "disabled" }.to_owned(),
        ),
    ];
    variables.extend(token.iter().map(|file| {
        (
            "RAY_AUTH_TOKEN_PATH".into(),
            file.path().display().to_string(),
        )
    }));
    let over_ssh = OverSsh {
        cluster: cluster.clone(),
        head,
        port,
        listener,
        _token: token,
    };
    Ok(ClientTunnel {
        variables,
        over_ssh: Some(over_ssh),
    })
}

/// Leads the connections to `listener` to a port of the head, until the listener fails.
pub(crate) async fn forward_port(
    cluster: &Cluster,
    listener: PrivatePort,
    port: u16,
) -> Result<Infallible> {
    let view = observe(cluster, &ObserveOptions::HEAD).await?;
    forward_to(cluster, running_head(cluster, &view)?, &listener, port).await
}

async fn forward_to(
    cluster: &Cluster,
    head: &LocatedMachine,
    listener: &PrivatePort,
    port: u16,
) -> Result<Infallible> {
    loop {
        let (mut near, cluster, head) = (listener.accept().await?, cluster.clone(), head.clone());
        tokio::spawn(async move {
            let far = dial_head(&cluster, &head.machine, head.shell(0).as_ref(), port, None).await;
            let (mut from_head, mut to_head) = tokio::io::split(cluster.reporter.tolerate(far)??);
            let (mut from_client, mut to_client) = near.split();
            // An SSH session cannot be closed in one direction, and would stay after its client has gone.
            tokio::select! {
            copied = tokio::io::copy(&mut from_client, &mut to_head) => copied.ok(),
            copied = tokio::io::copy(&mut from_head, &mut to_client) => copied.ok(),
            }
        });
    }
}

fn lend_token(cluster: &Cluster, token: &str) -> Result<NamedTempFile> {
    let directory = cluster.env.dirs.state.join("clients");
    files::private_dir(&directory)?;
    let mut file = NamedTempFile::new_in(directory)?;
    file.write_all(token.as_bytes())?;
    Ok(file)
}

impl ClientTunnel {
    /// For a cluster that is reached without a tunnel.
    pub(crate) fn direct(variables: Vec<(String, String)>) -> Self {
        Self {
            variables,
            over_ssh: None,
        }
    }

    /// Ends only where the listener fails.
    pub async fn serve(self) -> Result<Infallible> {
        let Some(tunnel) = &self.over_ssh else {
            return std::future::pending().await;
        };
        forward_to(&tunnel.cluster, &tunnel.head, &tunnel.listener, tunnel.port).await
    }
}
