//! `--port-forward`.

use futures_util::future::select_all;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_runtime::NodeHandle;
use raylift_sys::PrivatePort;

/// The port on this machine, and the one on the node.
pub(super) fn port_pair(text: &str) -> Result<(u16, u16), &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    match (local.parse(), remote.parse()) {
        (Ok(local), Ok(remote @ 1..)) => Ok((local, remote)),
        _ => Err("give a port from 1 to 65535, or two as LOCAL:REMOTE"),
    }
}

/// Returns each listener with its node's port. A node on this machine needs none for the same port.
pub(super) async fn listen(
    pairs: &[(u16, u16)],
    is_local: bool,
) -> Result<Vec<(PrivatePort, u16)>> {
    let mut listeners = Vec::new();
    for &(local, remote) in pairs
        .iter()
        .filter(|(local, remote)| !is_local || local != remote)
    {
        let listener = PrivatePort::bind(local).await.map_err(|error| {
            Error::new(
                ErrorKind::Local,
                format!("cannot listen on port {local}: {error}"),
            )
            .hint(format!("choose another with `-p LOCAL:{remote}`"))
        })?;
        listeners.push((listener, remote));
    }
    Ok(listeners)
}

/// Ends only with the first error.
pub(super) async fn first_error<F: Future<Output = Result<std::convert::Infallible>>>(
    forwards: impl IntoIterator<Item = F>,
) -> Error {
    let forwards: Vec<_> = forwards.into_iter().map(Box::pin).collect();
    if forwards.is_empty() {
        return std::future::pending().await;
    }
    let (Err(error), ..) = select_all(forwards).await;
    error
}

/// Forwards ports to the node for as long as `work` runs.
pub(super) async fn while_forwarding<T>(
    node: &NodeHandle,
    pairs: &[(u16, u16)],
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let forwards = listen(pairs, node.is_local())
        .await?
        .into_iter()
        .map(|(listener, port)| node.forward(listener, port));
    tokio::select! {
        outcome = work => outcome,
        error = first_error(forwards) => Err(error),
    }
}
