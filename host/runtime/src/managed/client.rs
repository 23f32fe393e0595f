//! What a Ray client on this machine needs to connect to a managed cluster.

use std::path::PathBuf;

use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_plugin::managed::{Observation, ObservePurpose};
use raylift_sys::{PrivatePort, files};
use tokio::io::AsyncReadExt;

use super::nodes::HeadPort;
use super::{locate, require_running};
use crate::cluster::ManagedCluster;
use crate::machines::tunnel::ClientTunnel;

fn client_directory(cluster: &ManagedCluster) -> PathBuf {
    cluster.env.dirs.state.join("clients").join(cluster.slug())
}

pub(crate) fn forget_client(cluster: &ManagedCluster) -> Result<()> {
    if cluster.opened.same_name_record.is_some() {
        return Ok(());
    }
    Ok(files::optional(fs_err::remove_dir_all(client_directory(cluster))).map(drop)?)
}

async fn observe_for_client(cluster: &ManagedCluster) -> Result<(ManagedCluster, Observation)> {
    let cluster = locate(cluster).await?.0;
    let seen = cluster
        .location
        .provider
        .observe(ObservePurpose::Client, false)
        .await?;
    require_running(&cluster, &seen)?;
    Ok((cluster, seen))
}

async fn variables(
    cluster: &ManagedCluster,
    seen: &Observation,
    address: Option<String>,
) -> Result<Vec<(String, String)>> {
    let missing = || {
        Error::new(
            ErrorKind::NotFound,
            format!("`{}` gives no address for a Ray client", cluster.provider()),
        )
    };
    let mut variables = vec![
        (
            "RAY_ADDRESS".to_owned(),
            address.or(seen.client.clone()).ok_or_else(missing)?,
        ),
        (
            "RAY_USE_TLS".into(),
            u8::from(seen.client_tls.is_some()).to_string(),
        ),
    ];
    let places = [
        ("RAY_TLS_CA_CERT", "ca.crt"),
        ("RAY_TLS_SERVER_CERT", "tls.crt"),
        ("RAY_TLS_SERVER_KEY", "tls.key"),
    ];
    for ((variable, name), pem) in places.into_iter().zip(seen.client_tls.iter().flatten()) {
        let path = client_directory(cluster).join(name);
        files::write_private(&path, pem.expose().as_bytes())?;
        variables.push((variable.into(), path.display().to_string()));
    }
    if let Some(route) = &seen.client_route
        && let Some(token) = cluster.location.capabilities.ray_token(route).await?
    {
        let path = client_directory(cluster).join("auth_token");
        files::write_private(&path, token.expose().as_bytes())?;
        variables.push(("RAY_AUTH_MODE".into(), "token".into()));
        variables.push(("RAY_AUTH_TOKEN_PATH".into(), path.display().to_string()));
    }
    Ok(variables)
}

pub(crate) async fn managed_client_env(cluster: &ManagedCluster) -> Result<Vec<(String, String)>> {
    let (cluster, seen) = observe_for_client(cluster).await?;
    variables(&cluster, &seen, None).await
}

/// That nothing listens shows only at the first read. A gRPC server speaks first, unless it uses TLS.
async fn probe(port: &HeadPort) -> Result<()> {
    let mut stream = port.connect().await?;
    match tokio::time::timeout(Duration::from_secs(1), stream.read_u8()).await {
        Ok(Err(error)) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
            let message = "Ray's client server is not listening on the head";
            Err(Error::new(ErrorKind::NotFound, message).hint("it needs `ray[client]` there"))
        }
        _ => Ok(()),
    }
}

/// Through a stream where there is one, and otherwise to the platform's own address.
pub(crate) async fn managed_client_tunnel(cluster: &ManagedCluster) -> Result<ClientTunnel> {
    let (cluster, seen) = observe_for_client(cluster).await?;
    let mut port = seen
        .head_id()
        .zip(seen.client_port)
        .map(|(head, port)| HeadPort::new(&cluster, head, port));
    if let Some(wanted) = &port
        && let Err(error) = probe(wanted).await
    {
        if error.kind != ErrorKind::Denied {
            return Err(error);
        }
        cluster.reporter.warn(
            format!("the client must reach the cluster by itself, since {error}"),
            None,
        );
        port = None;
    }
    let Some(port) = port else {
        return variables(&cluster, &seen, None)
            .await
            .map(ClientTunnel::direct);
    };
    let listener = PrivatePort::bind(0).await?;
    let variables = variables(
        &cluster,
        &seen,
        Some(format!("ray://{}", listener.address()?)),
    )
    .await?;
    Ok(ClientTunnel::served_by(variables, port.serve(listener)))
}
