//! A command on a cluster's nodes, with its output as events.

use std::process::Stdio;

use data_encoding::BASE64;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt, stream};
use raylift_core::api::{Error, ErrorKind, ExecRequest, Result};
use raylift_sys::random_hex;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, duplex};
use tokio::sync::mpsc::{self, Sender};

use super::NodeAccess;
use crate::machines::node::{Exec, NodeHandle};
use crate::machines::nodes::Nodes;

const NODES_AT_ONCE: usize = 32;

/// Of one stream of one node.
const MAX_OUTPUT_BYTES: u64 = 256 << 20;

/// As for ssh, where the command's own status is not known.
const UNREACHABLE: i32 = 255;

/// A command that is running on some nodes.
pub struct Execution {
    pub nodes: Vec<String>,
    /// `text` events, an `exit` for each node, and then `end`.
    pub events: BoxStream<'static, Value>,
}

/// Returns whether it has stopped at the limit.
async fn pass_on(
    from: impl AsyncRead + Unpin,
    node: &str,
    stream: &str,
    events: &Sender<Value>,
) -> bool {
    let (mut from, mut bytes) = (from.take(MAX_OUTPUT_BYTES), Vec::new());
    loop {
        bytes.reserve(1 << 14);
        let more = matches!(from.read_buf(&mut bytes).await, Ok(1..));
        // The rest of a character may be yet to come.
        let cut = bytes
            .utf8_chunks()
            .last()
            .filter(|_| more)
            .map_or(0, |chunk| chunk.invalid().len());
        let piece: Vec<_> = bytes.drain(..bytes.len() - cut).collect();
        let mut event = json!({"event": "text", "node": node, "stream": stream, "text": String::from_utf8_lossy(&piece)});
        if str::from_utf8(&piece).is_err() {
            event["base64"] = BASE64.encode(&piece).into();
        }
        if (!piece.is_empty() && events.send(event).await.is_err()) || !more {
            return from.limit() == 0;
        }
    }
}

fn run(node: NodeHandle, exec: Exec, events: Sender<Value>) -> BoxFuture<'static, ()> {
    async move {
        let status = async {
            let ((to_stdout, stdout), (to_stderr, stderr)) = (duplex(1 << 16), duplex(1 << 16));
            let (stdout_is_cut, stderr_is_cut, status) = tokio::join!(
                pass_on(stdout, &node.name, "stdout", &events),
                pass_on(stderr, &node.name, "stderr", &events),
                node.run(&exec, Stdio::null(), to_stdout, to_stderr)
            );
            if stdout_is_cut || stderr_is_cut {
                let message = format!(
                    "its output was cut off at the server's limit of {} MiB",
                    MAX_OUTPUT_BYTES >> 20
                );
                return Err(Error::new(ErrorKind::Quota, message));
            }
            Result::Ok(status?.code().unwrap_or(UNREACHABLE))
        };
        let (status, error): (_, Option<Error>) = status
            .await
            .map_or_else(|error| (UNREACHABLE, Some(error)), |status| (status, None));
        let _ = events
            .send(json!({"event": "exit", "node": node.name, "status": status, "error": error}))
            .await;
    }
    .boxed()
}

pub(super) async fn start(cluster: NodeAccess, request: &ExecRequest) -> Result<Execution> {
    let which = if request.all_nodes {
        Nodes::All
    } else {
        request.node.clone().map_or(Nodes::Head, Nodes::One)
    };
    let nodes = cluster.nodes(&which).await?;
    let names = nodes.iter().map(|node| node.name.clone()).collect();
    let exec = Exec {
        command: format!(":\n{}", request.command),
        id: Some(random_hex::<8>()),
        run_env: request.run_env,
        ..Exec::default()
    };
    let (events, mut receiver) = mpsc::channel(16);
    let runs: Vec<_> = nodes
        .into_iter()
        .map(|node| run(node, exec.clone(), events.clone()))
        .collect();
    let work = async move {
        cluster
            .while_in_use(stream::iter(runs).buffer_unordered(NODES_AT_ONCE).count())
            .await;
        let _ = events.send(json!({"event": "end"})).await;
        stream::empty()
    };
    let events = stream::select(
        stream::poll_fn(move |context| receiver.poll_recv(context)),
        work.flatten_stream(),
    );
    Ok(Execution {
        nodes: names,
        events: events.boxed(),
    })
}
