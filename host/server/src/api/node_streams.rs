//! A WebSocket to a command or a port of a node. It ends when its caller leaves, or loses access.

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper_util::rt::TokioIo;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_remote::transport::websocket::{Socket, Wanted, accept_key};
use raylift_remote::transport::{Process, Terminal, TerminalSize};
use raylift_runtime::{ClusterService, NodeHandle, Nodes};
use tokio::sync::watch;

use super::guard::Call;
use super::io::{ApiError, ApiResult};
use crate::access::access_ends;
use crate::options::without_paths;

/// Linux takes an argument of 128 KiB, and ssh's has escapes.
const MAX_LINE_BYTES: usize = 100 << 10;

async fn start(
    node: &NodeHandle,
    line: &str,
    sizes: Option<watch::Receiver<TerminalSize>>,
) -> Result<Process> {
    if line.is_empty() || line.len() > MAX_LINE_BYTES || line.contains('\0') {
        let message = format!("a command is text of up to {} KiB", MAX_LINE_BYTES >> 10);
        return Err(Error::new(ErrorKind::Usage, message));
    }
    let (transport, node) = (node.shell()?.transport.clone(), node.clone());
    transport.open().await?;
    let process = match sizes {
        Some(sizes) => transport.run_in_terminal(line, sizes)?,
        None => transport.run(line, Terminal::No)?,
    };
    let (connection, status) = (node.shared_connection(), process.status);
    let checked = async move {
        let status = status.await?;
        let exited = std::os::unix::process::ExitStatusExt::from_raw(status << 8);
        node.check_connection(exited, connection)
            .await
            .map_err(std::io::Error::other)?;
        Ok(status)
    };
    Ok(Process {
        status: Box::pin(checked),
        ..process
    })
}

async fn serve(call: &Call, node: &NodeHandle, socket: Socket, wanted: Wanted) {
    let (socket, error) = match wanted {
        Wanted::Port(port) => match node.dial(port).await {
            Ok(dialed) => return socket.serve_port(dialed).await,
            Err(error) => (socket, error),
        },
        Wanted::Command { line, terminal } => {
            let sizes = terminal.map(watch::Sender::new);
            match start(node, &line, sizes.as_ref().map(watch::Sender::subscribe)).await {
                Ok(process) => return socket.serve(process, sizes).await,
                Err(error) => (socket, error),
            }
        }
    };
    if let Ok(tenant) = call.tenant() {
        tenant.nodes.forget(call.param("cluster"));
    }
    socket
        .fail(without_paths(&call.server.options.directory, error))
        .await;
}

pub(super) async fn connect(call: Call, request: Request) -> ApiResult<Response> {
    let (tenant, cluster, name) = (call.tenant()?, call.param("cluster"), call.param("node"));
    let key = call.headers.get(header::SEC_WEBSOCKET_KEY);
    let key = accept_key(
        key.ok_or_else(|| ApiError::usage("this route is a WebSocket"))?
            .as_bytes(),
    );
    let place = tenant.stream()?;
    let found = match tenant.nodes.get(cluster, name) {
        Some(found) => found,
        None => {
            let access = tenant.cluster(cluster).await?.node_access().await?;
            let node = access.node(&Nodes::One(name.to_owned())).await?;
            tenant.nodes.insert(cluster, name, (access, node))
        }
    };
    // A stream does not count among the requests that are under way.
    let call = call.detached();
    tokio::spawn(async move {
        let (_place, (access, node)) = (place, &*found);
        let work = async {
            let upgraded = hyper::upgrade::on(request).await.ok()?;
            let (socket, wanted) = Socket::accept(TokioIo::new(upgraded)).await?;
            access
                .while_in_use(serve(&call, node, socket, wanted))
                .await;
            Some(())
        };
        tokio::select! {
            _ = work => {}
            () = access_ends(&call.server, call.principal()) => {}
            () = call.server.stopped() => {}
        }
    });
    let headers = [
        (header::CONNECTION, "upgrade".to_owned()),
        (header::UPGRADE, "websocket".to_owned()),
        (header::SEC_WEBSOCKET_ACCEPT, key),
    ];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}
