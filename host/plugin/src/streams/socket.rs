//! A WebSocket whose messages each start with the number of a channel.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{SinkExt, StreamExt};
use raylift_core::api::{Error, ErrorKind, Result, chain};
use raylift_core::text::shorten;
use serde_json::Value;
use tokio::time::{sleep, timeout};
use tokio_tungstenite::tungstenite::{self, Message};

use super::Output;
use crate::capabilities::websocket::{WebSocket, open_websocket};
use crate::managed::{Channels, SocketRoute};
use crate::sandbox::Guest;

/// Load balancers close a connection that has been quiet for a minute.
const PING_AFTER: Duration = Duration::from_secs(15);
/// Several pings have then had no answer.
const LOST_AFTER: Duration = Duration::from_secs(60);
/// Beyond this, input that the command has not read can hold up the pings behind it.
const FITS_IN_A_PIPE: usize = 32 << 10;
const CLOSES_WITHIN: Duration = Duration::from_secs(5);
const MAX_ENDING_BYTES: usize = 16 << 10;

pub(super) fn message(channel: u8, data: &[u8]) -> Message {
    Message::binary([&[channel], data].concat())
}

pub(super) struct Socket {
    stream: WebSocket,
    pub(super) channels: Channels,
}

#[derive(Default)]
pub(super) struct Ended {
    pub(super) ending: Vec<u8>,
    pub(super) has_output: bool,
}

fn refusal(guest: &Guest, error: tungstenite::Error) -> Error {
    let tungstenite::Error::Http(response) = error else {
        return Error::new(
            ErrorKind::Transient,
            format!("cannot open a stream to the node: {}", chain(&error)),
        );
    };
    let (status, body) = (response.status(), response.into_body().unwrap_or_default());
    let (reply, text) = (
        serde_json::from_slice::<Value>(&body).unwrap_or_default(),
        String::from_utf8_lossy(&body),
    );
    let words = shorten(
        &guest
            .reporter
            .clean(reply["message"].as_str().unwrap_or(&text).trim()),
        600,
    );
    let kind = match status.as_u16() {
        401 | 403 => ErrorKind::Denied,
        404 => ErrorKind::NotFound,
        429 | 500.. => ErrorKind::Transient,
        _ => ErrorKind::NodeFailed,
    };
    Error::new(
        kind,
        format!("a stream to the node is refused ({status}): {words}"),
    )
}

impl Socket {
    pub(super) async fn open(
        guest: &Guest,
        described: SocketRoute,
        time_limit: Duration,
    ) -> Result<Self> {
        let capabilities = guest.capabilities()?;
        let opened = open_websocket(
            capabilities,
            &described.route,
            &described.protocols,
            time_limit,
        )
        .await?;
        Ok(Self {
            stream: opened.map_err(|error| refusal(guest, error))?,
            channels: described.channels,
        })
    }

    /// Returns once the socket has closed. The end of `messages` closes it.
    pub(super) async fn carry(
        self,
        mut messages: BoxStream<'static, Message>,
        output: &Output,
        errors: Option<&Output>,
    ) -> Ended {
        let ((mut sink, mut source), channels, mut ended) =
            (self.stream.split(), self.channels, Ended::default());
        let sent = AtomicUsize::new(0);
        let send = async {
            loop {
                let next = timeout(PING_AFTER, messages.next())
                    .await
                    .unwrap_or(Some(Message::Ping(Bytes::new())));
                let Some(next) = next else { break };
                sent.fetch_add(next.len(), Ordering::Relaxed);
                if sink.send(next).await.is_err() {
                    // What has arrived is still to be read.
                    return std::future::pending().await;
                }
            }
            let _ = sink.close().await;
            sleep(CLOSES_WITHIN).await;
        };
        let receive = async {
            let mut to_skip = [usize::from(channels.preamble); 256];
            let mut sent_before = 0;
            loop {
                let received = timeout(LOST_AFTER, source.next()).await;
                let sent = sent.load(Ordering::Relaxed);
                // Pings are sent only while there is no input to send.
                let has_pinged = std::mem::replace(&mut sent_before, sent) == sent;
                let bytes = match received {
                    Ok(Some(Ok(Message::Binary(bytes)))) => bytes,
                    Ok(Some(Ok(_))) => continue,
                    Err(_) if !has_pinged || sent > FITS_IN_A_PIPE => continue,
                    _ => break,
                };
                let Some(&channel) = bytes.first() else {
                    continue;
                };
                let skipped = to_skip[usize::from(channel)].min(bytes.len() - 1);
                to_skip[usize::from(channel)] -= skipped;
                let data = bytes.slice(1 + skipped..);
                // A reader that has gone wants no more.
                if channel == channels.output && !data.is_empty() {
                    ended.has_output = true;
                    let _ = output.send(Ok(data)).await;
                } else if let Some(errors) = errors.filter(|_| Some(channel) == channels.errors) {
                    let _ = errors.send(Ok(data)).await;
                } else if channel == channels.ending && ended.ending.len() < MAX_ENDING_BYTES {
                    ended.ending.extend(data);
                }
            }
        };
        tokio::select! {
            () = send => {}
            () = receive => {}
        }
        ended
    }
}
