//! The variables and files with which `ray.init()` on this machine connects to a cluster.

use std::convert::Infallible;
use std::path::Path;

use futures_util::future::BoxFuture;
use raylift_core::api::nodes::RayClient;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::shell::Variables;
use raylift_sys::network::Tls;
use raylift_sys::{Environment, PrivatePort, files};

use super::head::{HeadFiles, dial_head, port_of, read_head};
use super::observe::{ObserveOptions, observe};
use super::work::running_head;
use crate::cluster::Cluster;

const DEFAULT_PORT: u16 = 10001;

/// Leads to the head's Ray Client server, where there is no other way to it.
pub struct ClientTunnel {
    /// What `ray.init()` needs in its environment, `RAY_ADDRESS` included.
    pub variables: Variables,
    serving: BoxFuture<'static, Result<Infallible>>,
}

/// Fails unless the head's client server is listening.
pub(crate) async fn machines_ray_client(cluster: &Cluster) -> Result<RayClient> {
    let view = observe(cluster, &ObserveOptions::HEAD).await?;
    let head = running_head(cluster, &view)?;
    let start = cluster.config().head_start();
    let typed = start.and_then(|start| start.value("--ray-client-server-port")?.parse().ok());
    let port = typed
        .or(port_of(head.machine.client.as_ref()))
        .unwrap_or(DEFAULT_PORT);
    let shell = head.shell(0);
    if dial_head(cluster, &head.machine, shell.as_ref(), port, None)
        .await?
        .is_none()
    {
        let message = format!("Ray's client server is not listening on port {port} of the head");
        return Err(Error::new(ErrorKind::NotFound, message).hint("it needs `ray[client]` there"));
    }
    let HeadFiles { token, tls, .. } = read_head(cluster, shell.as_ref(), false).await?;
    let token = token.filter(|_| cluster.config().uses_token());
    let tls = match tls {
        Some(Tls {
            identity: Some((certificate, key)),
            authority: Some(authority),
            ..
        }) => Some([authority, certificate, key.expose().to_owned()]),
        _ => None,
    };
    Ok(RayClient {
        port: Some(port),
        address: None,
        managed: false,
        token: token.map(|token| token.expose().to_owned()),
        tls,
    })
}

/// Writes the token and the TLS files to `directory`, and returns the variables that name them.
pub fn client_variables(client: &RayClient, address: &str, directory: &Path) -> Result<Variables> {
    let mut variables = vec![("RAY_ADDRESS".to_owned(), address.to_owned())];
    let mut set = |name: &str, value: String| variables.push((name.to_owned(), value));
    if client.managed || client.tls.is_some() {
        set("RAY_USE_TLS", u8::from(client.tls.is_some()).to_string());
    }
    // A platform may have a login of its own, which the user's variables set up.
    if !client.managed || client.token.is_some() {
        set(
            "RAY_AUTH_MODE",
            if client.token.is_some() {
                "token"
            } else {
                "disabled"
            }
            .into(),
        );
    }
    let tls = [
        ("RAY_TLS_CA_CERT", "ca.crt"),
        ("RAY_TLS_SERVER_CERT", "tls.crt"),
        ("RAY_TLS_SERVER_KEY", "tls.key"),
    ];
    let token = client
        .token
        .iter()
        .map(|token| (("RAY_AUTH_TOKEN_PATH", "auth_token"), token));
    for ((variable, name), contents) in tls
        .into_iter()
        .zip(client.tls.iter().flatten())
        .chain(token)
    {
        let path = directory.join(name);
        files::write_private(&path, contents.as_bytes())?;
        set(variable, path.display().to_string());
    }
    Ok(variables)
}

impl ClientTunnel {
    /// For a cluster that is reached without a tunnel.
    pub(crate) fn direct(variables: Variables) -> Self {
        Self {
            variables,
            serving: Box::pin(std::future::pending()),
        }
    }

    /// `forward` leads a listener's connections to a port of the head. The token and the TLS files go with the tunnel.
    pub async fn open<F>(
        env: &Environment,
        client: &RayClient,
        forward: impl FnOnce(PrivatePort, u16) -> F,
    ) -> Result<Self>
    where
        F: Future<Output = Result<Infallible>> + Send + 'static,
    {
        let parent = env.dirs.state.join("clients");
        files::private_dir(&parent)?;
        let directory = tempfile::tempdir_in(parent)?;
        let (address, forwarding) = match client.port {
            Some(port) => {
                let listener = PrivatePort::bind(0).await?;
                (
                    format!("ray://{}", listener.address()?),
                    Some(forward(listener, port)),
                )
            }
            None => (client.address.clone().unwrap_or_default(), None),
        };
        let variables = client_variables(client, &address, directory.path())?;
        let serving = async move {
            let _removed_when_dropped = directory;
            match forwarding {
                Some(forwarding) => forwarding.await,
                None => std::future::pending().await,
            }
        };
        Ok(Self {
            variables,
            serving: Box::pin(serving),
        })
    }

    /// Ends only where the listener fails.
    pub async fn serve(self) -> Result<Infallible> {
        self.serving.await
    }
}
