//! A command on a cluster's nodes, with no input and no terminal. It ends when its caller leaves.

use std::process::Stdio;
use std::time::Duration;

use data_encoding::BASE64;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use raylift_runtime::cluster::{Exec, NodeHandle, Nodes};
use raylift_runtime::{Error, ErrorKind, Result};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::mpsc::{self, Sender};

use super::guard::Call;
use super::io::{ApiError, ApiResult, Json, Lines};
use super::operations::HEARTBEAT;
use crate::wire::ExecRequest;

const NODES_AT_ONCE: usize = 32;
const MAX_COMMAND_BYTES: usize = 16 << 10;
/// Of one stream of one node.
const MAX_OUTPUT_BYTES: u64 = 256 << 20;
const LONGEST: Duration = Duration::from_secs(24 * 3600);
/// As for ssh, where the command's own status is not known.
const UNREACHABLE: i32 = 255;

/// Says whether it has stopped at the limit.
async fn pass_on(from: Option<impl AsyncRead + Unpin>, node: &str, stream: &str, events: &Sender<Value>) -> bool {
    let (mut from, mut bytes) = (from.expect("the output is piped").take(MAX_OUTPUT_BYTES), Vec::new());
    loop {
        bytes.reserve(1 << 14);
        let more = matches!(from.read_buf(&mut bytes).await, Ok(1..));
        // The rest of a character may be yet to come.
        let cut = bytes.utf8_chunks().last().filter(|_| more).map_or(0, |chunk| chunk.invalid().len());
        let piece: Vec<_> = bytes.drain(..bytes.len() - cut).collect();
        let mut event =
            json!({"event": "text", "node": node, "stream": stream, "text": String::from_utf8_lossy(&piece)});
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
            let mut child = node.command(&exec).await?.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
            let (stdout, stderr) = (
                pass_on(child.stdout.take(), &node.name, "stdout", &events),
                pass_on(child.stderr.take(), &node.name, "stderr", &events),
            );
            let (stdout_is_cut, stderr_is_cut, status) = tokio::join!(stdout, stderr, child.wait());
            if stdout_is_cut || stderr_is_cut {
                let message = format!("its output was cut off at the server's limit of {} MiB", MAX_OUTPUT_BYTES >> 20);
                return Err(Error::new(ErrorKind::Quota, message));
            }
            Result::Ok(status?.code().unwrap_or(UNREACHABLE))
        };
        let (status, error): (_, Option<Error>) =
            status.await.map_or_else(|error| (UNREACHABLE, Some(error)), |status| (status, None));
        let _ = events.send(json!({"event": "exit", "node": node.name, "status": status, "error": error})).await;
    }
    .boxed()
}

pub(super) async fn exec(call: Call, Json(request): Json<ExecRequest>) -> ApiResult<Lines> {
    if request.command.len() > MAX_COMMAND_BYTES || request.command.contains('\0') {
        return Err(ApiError::usage(format!("a command is text of up to {} KiB", MAX_COMMAND_BYTES >> 10)));
    }
    let tenant = call.tenant()?;
    let (place, cluster) = (tenant.stream()?, tenant.cluster(call.param("cluster")).await?);
    let nodes = cluster
        .nodes(&if request.all_nodes { Nodes::All } else { request.node.map_or(Nodes::Head, Nodes::One) })
        .await?;
    // The command may hold a secret, so the audit log has only where it ran.
    call.note(format!("on {}", raylift_core::text::quoted(nodes.iter().map(|node| &node.name))));
    let exec = Exec {
        command: format!(":\n{}", request.command),
        id: Some(raylift_runtime::random_hex::<8>()),
        run_env: request.run_env,
        ..Exec::default()
    };
    let (events, mut receiver) = mpsc::channel(16);
    let runs: Vec<_> = nodes.into_iter().map(|node| run(node, exec.clone(), events.clone())).collect();
    tokio::spawn(async move {
        let beat = async {
            while call.server.tokens.is_live(&call.token().id) && events.send(json!({"event": "alive"})).await.is_ok() {
                tokio::time::sleep(HEARTBEAT).await;
            }
        };
        let all = async {
            cluster.while_in_use(stream::iter(runs).buffer_unordered(NODES_AT_ONCE).count()).await;
            events.send(json!({"event": "end"})).await
        };
        tokio::select! {
            _ = tokio::time::timeout(LONGEST, all) => {}
            () = beat => {}
            () = events.closed() => {}
        }
        drop(place);
    });
    Ok(Lines::of(stream::poll_fn(move |context| receiver.poll_recv(context)).map(|event| event.to_string())))
}
