//! HTTP and WebSocket to Ray's dashboard, over any stream that reaches it.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use raylift_core::api::{Error, ErrorKind, Result, chain};
use raylift_core::text::{Secret, shorten};
use raylift_sys::network::{Network, Stream, Tls};
use raylift_sys::{Environment, MeteredBody};
use serde::Deserialize;
use serde_json::Value;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use url::Url;

/// A job's whole log comes as one reply.
pub const MAX_REPLY_BYTES: usize = 512 << 20;
const TIMEOUT: Duration = Duration::from_secs(60);
/// An upload gets a second more for each of these.
const SLOWEST_BYTES_A_SECOND: u64 = 50_000;

/// A connection, and what each request on it needs.
pub struct HttpConnection {
    pub stream: Box<dyn Stream>,
    pub host: String,
    /// The path of the dashboard's root, with no slash at its end.
    pub prefix: String,
    pub headers: HeaderMap,
    pub max_reply_bytes: usize,
}

impl HttpConnection {
    /// To the dashboard's own port.
    pub fn direct(stream: Box<dyn Stream>, token: Option<&Secret>, env: &Environment) -> Self {
        let bearer = token.and_then(|token| format!("Bearer {}", token.expose()).parse().ok());
        let headers = bearer
            .map(|value| (header::AUTHORIZATION, value))
            .into_iter()
            .collect();
        Self {
            stream,
            host: "localhost".into(),
            prefix: String::new(),
            headers,
            max_reply_bytes: env.byte_limit(MAX_REPLY_BYTES),
        }
    }

    /// For a dashboard whose root is at this URL, such as behind a proxy.
    #[must_use]
    pub fn at(self, url: &Url) -> Self {
        let host = url[url::Position::BeforeHost..url::Position::AfterPort].to_owned();
        Self {
            host,
            prefix: url.path().trim_end_matches('/').to_owned(),
            ..self
        }
    }

    pub(super) fn identify(&self, headers: &mut HeaderMap) {
        // Ray 2.40 fails on a request without one.
        headers
            .entry(header::USER_AGENT)
            .or_insert(HeaderValue::from_static("raylift"));
        headers.extend(HeaderMap::from_iter(
            self.host.parse().ok().map(|host| (header::HOST, host)),
        ));
        headers.extend(self.headers.clone());
    }
}

/// Returns none where nothing listens. Its argument says that the last credential was refused.
pub type Dial = Box<
    dyn Fn(bool) -> Pin<Box<dyn Future<Output = Result<Option<HttpConnection>>> + Send>>
        + Send
        + Sync,
>;

pub struct Dashboard(pub Dial);

/// A live node, as the dashboard lists it.
#[derive(Deserialize)]
pub struct DashboardNode {
    pub node_id: String,
    pub node_ip: String,
    #[serde(default)]
    pub is_head_node: bool,
}

pub(super) fn silent(error: &(dyn std::error::Error + 'static)) -> Error {
    Error::new(
        ErrorKind::Transient,
        format!("Ray's dashboard does not answer: {}", chain(error)),
    )
}

impl Dashboard {
    /// One behind a URL that takes a bearer token, such as a server's relay.
    pub fn at_url(env: &Arc<Environment>, network: &Network, url: Url, token: Secret) -> Self {
        let shared = Arc::new((env.clone(), network.clone(), url, token));
        Self(Box::new(move |_| {
            let shared = shared.clone();
            Box::pin(async move {
                let (env, network, url, token) = &*shared;
                let stream = network
                    .connect(url, None, &Tls::default())
                    .await
                    .map_err(|error| silent(&*error))?;
                Ok(Some(
                    HttpConnection::direct(stream, Some(token), env).at(url),
                ))
            })
        }))
    }

    pub(super) async fn connect(&self, renew: bool) -> Result<HttpConnection> {
        (self.0)(renew).await?.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, "Ray's dashboard, which runs the jobs, is not listening on the head").hint(
                "it needs `ray[default]`, and no `--include-dashboard=false`; `raylift status` shows whether Ray runs",
            )
        })
    }

    /// `path` is percent-encoded already.
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
    ) -> Result<(StatusCode, Bytes)> {
        self.send_metered(
            method,
            path,
            MeteredBody {
                bytes: body.into(),
                meter: None,
            },
        )
        .await
    }

    pub(crate) async fn send_metered(
        &self,
        method: Method,
        path: &str,
        body: MeteredBody,
    ) -> Result<(StatusCode, Bytes)> {
        match exchange(
            self.connect(false).await?,
            method.clone(),
            path,
            body.clone(),
        )
        .await?
        {
            (StatusCode::UNAUTHORIZED, _) => {
                exchange(self.connect(true).await?, method, path, body).await
            }
            reply => Ok(reply),
        }
    }

    pub async fn socket(&self, path: &str) -> Result<WebSocketStream<Box<dyn Stream>>> {
        let way = self.connect(false).await?;
        let url = format!("ws://{}{}{path}", way.host, way.prefix);
        let mut request = url.into_client_request().map_err(|error| silent(&error))?;
        way.identify(request.headers_mut());
        // A server has one open for each of its runs.
        let config = WebSocketConfig::default().read_buffer_size(4096);
        let opened = tokio::time::timeout(
            TIMEOUT,
            tokio_tungstenite::client_async_with_config(request, way.stream, Some(config)),
        )
        .await;
        Ok(opened
            .map_err(|late| silent(&late))?
            .map_err(|error| silent(&error))?
            .0)
    }

    /// The error quotes the reply, which the caller must clean.
    pub async fn alive_nodes(&self, time_limit: Duration) -> Result<Vec<DashboardNode>> {
        // The most that Ray gives.
        let path =
            "/api/v0/nodes?limit=10000&filter_keys=state&filter_predicates=%3D&filter_values=ALIVE";
        let reply =
            tokio::time::timeout(time_limit, self.send(Method::GET, path, Vec::new())).await;
        let (status, body) = reply.map_err(|late| silent(&late))??;
        let mut reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        let nodes = reply
            .pointer_mut("/data/result/result")
            .and_then(|nodes| Vec::deserialize(nodes.take()).ok());
        nodes.filter(|_| status.is_success()).ok_or_else(|| {
            let refused = [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&status);
            let text = String::from_utf8_lossy(&body);
            let words = reply["message"]
                .as_str()
                .unwrap_or(text.lines().next().unwrap_or_default());
            let kind = if refused {
                ErrorKind::Denied
            } else {
                ErrorKind::Transient
            };
            Error::new(
                kind,
                format!(
                    "the way to Ray's dashboard answers {status}: {}",
                    shorten(words, 400)
                ),
            )
        })
    }
}

async fn exchange(
    way: HttpConnection,
    method: Method,
    path: &str,
    body: MeteredBody,
) -> Result<(StatusCode, Bytes)> {
    let limit = TIMEOUT + Duration::from_secs(body.bytes.len() as u64 / SLOWEST_BYTES_A_SECOND);
    let request = Request::builder()
        .method(method)
        .uri(format!("{}{path}", way.prefix));
    let mut request = request.body(body).map_err(|error| silent(&error))?;
    way.identify(request.headers_mut());
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(way.stream))
        .await
        .map_err(|error| silent(&error))?;
    let exchange = async {
        let (head, body) = sender
            .send_request(request)
            .await
            .map_err(|error| silent(&error))?
            .into_parts();
        let body = Limited::new(body, way.max_reply_bytes)
            .collect()
            .await
            .map_err(|error| silent(&*error))?;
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
