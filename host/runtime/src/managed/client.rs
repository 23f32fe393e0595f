//! What a Ray client on this machine needs to connect to a managed cluster.

use std::path::PathBuf;

use std::time::Duration;

use raylift_core::api::nodes::RayClient;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::shell::Variables;
use raylift_plugin::managed::{Observation, ObservePurpose};
use raylift_sys::files;
use tokio::io::AsyncReadExt;

use super::nodes::HeadPort;
use super::{locate, require_running};
use crate::cluster::ManagedCluster;
use crate::machines::client::client_variables;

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

/// `port` is that of a stream to the head, where one is to be used.
async fn ray_client(
    cluster: &ManagedCluster,
    seen: &Observation,
    port: Option<u16>,
) -> Result<RayClient> {
    if port.is_none() && seen.client.is_none() {
        let message = format!("`{}` gives no address for a Ray client", cluster.provider());
        return Err(Error::new(ErrorKind::NotFound, message));
    }
    let token = match &seen.client_route {
        Some(route) => cluster.location.capabilities.ray_token(route).await?,
        None => None,
    };
    Ok(RayClient {
        port,
        address: seen.client.clone(),
        managed: true,
        token: token.map(|token| token.expose().to_owned()),
        tls: seen
            .client_tls
            .as_ref()
            .map(|files| files.each_ref().map(|pem| pem.expose().to_owned())),
    })
}

pub(crate) async fn managed_client_env(cluster: &ManagedCluster) -> Result<Variables> {
    let (cluster, seen) = observe_for_client(cluster).await?;
    let client = ray_client(&cluster, &seen, None).await?;
    client_variables(
        &client,
        seen.client.as_deref().unwrap_or_default(),
        &client_directory(&cluster),
    )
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
pub(crate) async fn managed_ray_client(cluster: &ManagedCluster) -> Result<RayClient> {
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
    ray_client(&cluster, &seen, port.and(seen.client_port)).await
}
