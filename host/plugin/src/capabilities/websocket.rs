//! Opening a WebSocket at a URL that a plugin names, under that plugin's grants.

use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_sys::network::Stream;
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::{WebSocketStream, tungstenite};

use super::Capabilities;
use super::endpoint::Endpoint;
use crate::managed::UrlRoute;

const MAX_MESSAGE_BYTES: usize = 4 << 20;

pub(crate) type WebSocket = WebSocketStream<Box<dyn Stream>>;

async fn handshake(
    Endpoint {
        stream,
        url,
        headers,
    }: Endpoint,
    protocols: &[String],
) -> tungstenite::Result<WebSocket> {
    let mut request =
        format!("ws://{}", &url[url::Position::BeforeHost..]).into_client_request()?;
    request.headers_mut().extend(headers);
    if !protocols.is_empty() {
        request
            .headers_mut()
            .insert("sec-websocket-protocol", protocols.join(", ").parse()?);
    }
    // A server has one open for each of its runs.
    let config = WebSocketConfig::default()
        .read_buffer_size(32 << 10)
        .max_frame_size(Some(MAX_MESSAGE_BYTES))
        .max_message_size(Some(MAX_MESSAGE_BYTES));
    Ok(
        tokio_tungstenite::client_async_with_config(request, stream, Some(config))
            .await?
            .0,
    )
}

/// The inner error is the server's refusal. A credential that has expired is renewed once.
pub(crate) async fn open_websocket(
    capabilities: &Capabilities,
    route: &UrlRoute,
    protocols: &[String],
    time_limit: Duration,
) -> Result<tungstenite::Result<WebSocket>> {
    let late = |_| {
        Error::new(
            ErrorKind::Transient,
            "a stream to the node did not open in time",
        )
    };
    let mut renews = false;
    loop {
        let endpoint = capabilities.connect(route, renews, time_limit).await?;
        match timeout(time_limit, handshake(endpoint, protocols))
            .await
            .map_err(late)?
        {
            Err(tungstenite::Error::Http(response)) if response.status() == 401 && !renews => {
                renews = true
            }
            outcome => return Ok(outcome),
        }
    }
}
