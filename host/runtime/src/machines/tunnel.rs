//! Ports on this machine that lead to a node's, such as that of Ray's client server.

use std::convert::Infallible;
use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_remote::transport::Dialed;
use raylift_sys::network::{Stream, Tls};
use raylift_sys::{PrivatePort, Reporter, files, lock};
use tempfile::NamedTempFile;
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};

use super::head::{HeadFiles, dial_head, port_of, read_head};
use super::node::NodeHandle;
use super::nodes::client_env;
use super::observe::{LocatedMachine, ObserveOptions, observe};
use super::work::running_head;
use crate::cluster::Cluster;

const RECONNECTS_FOR: Duration = Duration::from_secs(60);
const BUFFER_BYTES: usize = 128 << 10;
const DEFAULT_CLIENT_PORT: u16 = 10001;

/// Leads to the head's Ray Client server, where there is no other way to it.
pub struct ClientTunnel {
    /// What `ray.init()` needs in its environment, `RAY_ADDRESS` included.
    pub variables: Vec<(String, String)>,
    serving: BoxFuture<'static, Result<Infallible>>,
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
    let port = typed.or(port_of(head.machine.client.as_ref()));
    let (port, shell) = (port.unwrap_or(DEFAULT_CLIENT_PORT), head.shell(0));
    if dial_head(cluster, &head.machine, shell.as_ref(), port, None)
        .await?
        .is_none()
    {
        let message = format!("Ray's client server is not listening on port {port} of the head");
        return Err(Error::new(ErrorKind::NotFound, message).hint("it needs `ray[client]` there"));
    }
    let HeadFiles { token, tls, .. } = read_head(cluster, shell.as_ref(), false).await?;
    let token = token.filter(|_| cluster.config().uses_token());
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
    let mut needed = Vec::from_iter(
        token
            .as_ref()
            .map(|token| ("RAY_AUTH_TOKEN_PATH", token.expose())),
    );
    if let Some(Tls {
        identity: Some((certificate, key)),
        authority: Some(authority),
        ..
    }) = &tls
    {
        variables.push(("RAY_USE_TLS".to_owned(), "1".to_owned()));
        needed.extend([
            ("RAY_TLS_SERVER_CERT", certificate.as_str()),
            ("RAY_TLS_SERVER_KEY", key.expose()),
            ("RAY_TLS_CA_CERT", authority),
        ]);
    }
    let mut lent = Vec::new();
    for (name, contents) in needed {
        let file = lend(cluster, contents)?;
        variables.push((name.to_owned(), file.path().display().to_string()));
        lent.push(file);
    }
    let cluster = cluster.clone();
    Ok(ClientTunnel::served_by(variables, async move {
        // The token and the TLS files are removed with the tunnel.
        let _lent = lent;
        forward_to(&cluster, &head, &listener, port).await
    }))
}

/// Returns whether the node has refused the connection, which a stream may say only once it is read.
async fn join_streams(mut near: TcpStream, far: Box<dyn Stream>) -> bool {
    let buffered = |from| BufReader::with_capacity(BUFFER_BYTES, from);
    let ((mut from_node, mut to_node), (from_client, mut to_client)) =
        (tokio::io::split(far), near.split());
    let mut from_client = buffered(from_client);
    // An SSH session cannot be closed in one direction, and would stay after its client has gone.
    tokio::select! {
        biased;
        copied = tokio::io::copy(&mut from_node, &mut to_client) => {
            copied.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
        }
        _ = tokio::io::copy_buf(&mut from_client, &mut to_node) => false,
    }
}

/// Each connection is dialed afresh, and waits out an outage, so the port outlasts a lost connection.
pub(crate) async fn forward<F>(
    reporter: &Reporter,
    listener: &PrivatePort,
    port: u16,
    dial: impl Fn(bool) -> F + Clone + Send + 'static,
) -> Result<Infallible>
where
    F: Future<Output = Result<Option<Box<dyn Stream>>>> + Send,
{
    let last_trouble = Arc::new(Mutex::new(None));
    loop {
        let (near, reporter, dial, last_trouble) = (
            listener.accept().await?,
            reporter.clone(),
            dial.clone(),
            last_trouble.clone(),
        );
        let report = move |trouble: Option<String>| {
            match (
                std::mem::replace(&mut *lock(&last_trouble), trouble.clone()),
                trouble,
            ) {
                (before, now) if before == now => {}
                (_, Some(trouble)) => reporter.warn(trouble, None),
                (_, None) => reporter.note(format!("port {port} answers again")),
            };
        };
        tokio::spawn(async move {
            let (deadline, mut is_retry) = (Instant::now() + RECONNECTS_FOR, false);
            loop {
                match dial(std::mem::replace(&mut is_retry, true)).await {
                    Ok(Some(far)) => {
                        report(None);
                        if !join_streams(near, far).await {
                            return;
                        }
                        break;
                    }
                    Ok(None) => break,
                    Err(error) if error.is_retryable() && Instant::now() < deadline => {
                        report(Some(format!("reconnecting: {error}")))
                    }
                    Err(error) => return report(Some(error.message.clone())),
                }
                sleep(Duration::from_secs(1)).await;
            }
            report(Some(format!("nothing listens on port {port} of the node")));
        });
    }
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
    let shared = Arc::new((cluster.clone(), Mutex::new(head.clone())));
    let dial = move |is_retry: bool| {
        let shared = shared.clone();
        async move {
            let (cluster, head) = &*shared;
            // It may have been replaced, or have started again with another address.
            if is_retry
                && let Ok(view) = observe(cluster, &ObserveOptions::HEAD).await
                && let Ok(found) = running_head(cluster, &view)
            {
                *lock(head) = found.clone();
            }
            let head = lock(head).clone();
            dial_head(cluster, &head.machine, head.shell(0).as_ref(), port, None).await
        }
    };
    forward(&cluster.reporter, listener, port, dial).await
}

impl NodeHandle {
    /// Leads the connections to `listener` to a port of this node, until the listener fails.
    pub async fn forward(&self, listener: PrivatePort, port: u16) -> Result<Infallible> {
        let (shell, ip) = (
            self.shell()?,
            self.found
                .as_ref()
                .and_then(|(found, host)| found.machine.hosts[*host].ip.clone()),
        );
        let transport = shell.transport.clone();
        let dial = move |_| {
            let (transport, ip) = (transport.clone(), ip.clone());
            async move {
                match transport
                    .dial(ip.as_deref(), port, transport.time_limit())
                    .await?
                {
                    Dialed::Open(stream) => Ok(Some(stream)),
                    Dialed::Refused => Ok(None),
                    Dialed::Failed(why) => Err(Error::new(ErrorKind::Transient, why)),
                }
            }
        };
        forward(&shell.reporter, &listener, port, dial).await
    }
}

fn lend(cluster: &Cluster, contents: &str) -> Result<NamedTempFile> {
    let directory = cluster.env.dirs.state.join("clients");
    files::private_dir(&directory)?;
    let mut file = NamedTempFile::new_in(directory)?;
    file.write_all(contents.as_bytes())?;
    Ok(file)
}

impl ClientTunnel {
    /// For a cluster that is reached without a tunnel.
    pub(crate) fn direct(variables: Vec<(String, String)>) -> Self {
        Self::served_by(variables, std::future::pending())
    }

    pub(crate) fn served_by(
        variables: Vec<(String, String)>,
        serving: impl Future<Output = Result<Infallible>> + Send + 'static,
    ) -> Self {
        Self {
            variables,
            serving: Box::pin(serving),
        }
    }

    /// Ends only where the listener fails.
    pub async fn serve(self) -> Result<Infallible> {
        self.serving.await
    }
}
