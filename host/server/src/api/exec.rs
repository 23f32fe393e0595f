//! A command on a cluster's nodes, with no input and no terminal. It ends when its caller leaves.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use raylift_core::api::ExecRequest;
use raylift_core::text::quoted;
use raylift_runtime::Execution;
use serde_json::json;
use tokio::sync::mpsc;

use super::guard::Call;
use super::io::{ApiError, ApiResult, Json, Lines};
use super::operations::HEARTBEAT;
use crate::access::access_ends;

const MAX_COMMAND_BYTES: usize = 16 << 10;
const LONGEST: Duration = Duration::from_secs(24 * 3600);

pub(super) async fn exec(call: Call, Json(request): Json<ExecRequest>) -> ApiResult<Lines> {
    if request.command.len() > MAX_COMMAND_BYTES || request.command.contains('\0') {
        return Err(ApiError::usage(format!(
            "a command is text of up to {} KiB",
            MAX_COMMAND_BYTES >> 10
        )));
    }
    let tenant = call.tenant()?;
    let (place, cluster) = (
        tenant.stream()?,
        tenant.cluster(call.param("cluster")).await?,
    );
    let Execution {
        nodes,
        events: mut output,
    } = cluster.exec(&request).await?;
    // The command may hold a secret, so the audit log has only where it ran.
    call.note(format!("on {}", quoted(nodes)));
    let (events, mut receiver) = mpsc::channel(16);
    tokio::spawn(async move {
        let beat = async {
            while events.send(json!({"event": "alive"})).await.is_ok() {
                tokio::time::sleep(HEARTBEAT).await;
            }
        };
        let all = async {
            while let Some(event) = output.next().await
                && events.send(event).await.is_ok()
            {}
        };
        tokio::select! {
            _ = tokio::time::timeout(LONGEST, all) => {}
            () = beat => {}
            () = access_ends(&call.server, call.principal()) => {}
            () = events.closed() => {}
        }
        drop(place);
    });
    Ok(Lines::of(
        stream::poll_fn(move |context| receiver.poll_recv(context)).map(|event| event.to_string()),
    ))
}
