//! Ports on this machine that lead to a node's, such as that of Ray's client server.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use raylift_core::api::Result;
use raylift_remote::transport::Dialed;
use raylift_sys::network::Stream;
use raylift_sys::{PrivatePort, Reporter, lock};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};

use super::head::dial_head;
use super::node::NodeHandle;
use super::observe::{ObserveOptions, observe};
use super::work::running_head;
use crate::cluster::Cluster;

const RECONNECTS_FOR: Duration = Duration::from_secs(60);
const BUFFER_BYTES: usize = 128 << 10;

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
    let head = running_head(cluster, &view)?;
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
    forward(&cluster.reporter, &listener, port, dial).await
}

impl NodeHandle {
    pub async fn dial(&self, port: u16) -> Result<Dialed> {
        let ip = self
            .found
            .as_ref()
            .and_then(|(found, host)| found.machine.hosts[*host].ip.as_deref());
        let transport = &self.shell()?.transport;
        transport.dial(ip, port, transport.time_limit()).await
    }

    /// Leads the connections to `listener` to a port of this node, until the listener fails.
    pub async fn forward(&self, listener: PrivatePort, port: u16) -> Result<Infallible> {
        let node = Arc::new(self.clone());
        let dial = move |_| {
            let node = node.clone();
            async move { node.dial(port).await?.into_stream() }
        };
        forward(&self.shell()?.reporter, &listener, port, dial).await
    }
}
