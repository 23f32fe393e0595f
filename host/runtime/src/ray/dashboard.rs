//! HTTP and WebSocket to Ray's dashboard, over any stream that reaches it.

use std::pin::Pin;
use std::time::Duration;

use http::{Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use raylift_core::text::Secret;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;

use super::Stream;
use crate::error::chain;
use crate::{Error, ErrorKind, Result};

/// A job's whole log comes as one reply.
const MAX_REPLY_BYTES: usize = 512 << 20;
const TIMEOUT: Duration = Duration::from_secs(60);
/// An upload gets a second more for each of these.
const SLOWEST_BYTES_A_SECOND: u64 = 50_000;

/// Gives none where nothing listens.
pub(crate) type Dial =
    Box<dyn Fn() -> Pin<Box<dyn Future<Output = Result<Option<Box<dyn Stream>>>> + Send>> + Send + Sync>;

pub(crate) struct Dashboard {
    pub(crate) dial: Dial,
    pub(crate) token: Option<Secret>,
}

fn silent(error: &(dyn std::error::Error + 'static)) -> Error {
    Error::new(ErrorKind::Transient, format!("Ray's dashboard does not answer: {}", chain(error)))
}

impl Dashboard {
    async fn connect(&self) -> Result<Box<dyn Stream>> {
        (self.dial)().await?.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, "Ray's dashboard, which runs the jobs, is not listening on the head").hint(
                "it needs `ray[default]`, and no `--include-dashboard=false`; `raylift status` shows whether Ray runs",
            )
        })
    }

    fn identify<B>(&self, request: &mut Request<B>) {
        // Ray 2.40 fails on a request without one.
        request.headers_mut().insert(header::USER_AGENT, header::HeaderValue::from_static("raylift"));
        let bearer = self.token.as_ref().and_then(|token| format!("Bearer {}", token.expose()).parse().ok());
        request.headers_mut().extend(bearer.map(|value| (header::AUTHORIZATION, value)));
    }

    /// `path` is percent-encoded already.
    pub(crate) async fn send(&self, method: Method, path: &str, body: Vec<u8>) -> Result<(StatusCode, Bytes)> {
        let limit = TIMEOUT + Duration::from_secs(body.len() as u64 / SLOWEST_BYTES_A_SECOND);
        let request = Request::builder().method(method).uri(path).header(header::HOST, "localhost");
        let mut request = request.body(Full::new(Bytes::from(body))).map_err(|error| silent(&error))?;
        self.identify(&mut request);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(self.connect().await?))
            .await
            .map_err(|error| silent(&error))?;
        let exchange = async {
            let (head, body) = sender.send_request(request).await.map_err(|error| silent(&error))?.into_parts();
            let body = Limited::new(body, MAX_REPLY_BYTES).collect().await.map_err(|error| silent(&*error))?;
            Ok((head.status, body.to_bytes()))
        };
        let drive = async {
            // Its errors reach the exchange.
            let _ = connection.await;
            tokio::time::sleep(limit).await;
        };
        tokio::select! {
            reply = tokio::time::timeout(limit, exchange) => reply.unwrap_or_else(|late| Err(silent(&late))),
            () = drive => Err(Error::new(ErrorKind::Transient, "Ray's dashboard closed the connection")),
        }
    }

    pub(crate) async fn socket(&self, path: &str) -> Result<WebSocketStream<Box<dyn Stream>>> {
        let mut request = format!("ws://localhost{path}").into_client_request().map_err(|error| silent(&error))?;
        self.identify(&mut request);
        let opened =
            tokio::time::timeout(TIMEOUT, tokio_tungstenite::client_async(request, self.connect().await?)).await;
        Ok(opened.map_err(|late| silent(&late))?.map_err(|error| silent(&error))?.0)
    }
}
