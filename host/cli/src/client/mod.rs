//! The connection to a server: the login, and requests with it.

pub(crate) mod cluster;
pub(crate) mod nodes;
mod operation;
mod runs;
mod service;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use raylift_core::api::server::{Failed, Page, Token};
use raylift_core::api::{Error, ErrorKind, Result, chain};
use raylift_core::text::{Secret, map_texts, neutralise, quoted};
use raylift_plugin::catalog::Catalog;
use raylift_sys::{Environment, files};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep, timeout};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b':');
/// How long a server that asks for fewer requests is waited for.
const THROTTLED_FOR: Duration = Duration::from_secs(60);
/// A stream has a line every 15 s.
const SILENT_FOR: Duration = Duration::from_secs(60);

/// `server.json`, in the config directory.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ServerLogin {
    pub(crate) url: String,
    pub(crate) token: String,
    pub(crate) tenant: Option<String>,
}

#[derive(Clone)]
pub(crate) struct Client {
    /// Reads the files that are sent, and has the network settings.
    catalog: Catalog,
    /// Ask for `trace` events too.
    verbose: bool,
    login: ServerLogin,
    http: Arc<OnceCell<reqwest::Client>>,
    tenant: Arc<OnceCell<Option<String>>>,
}

/// As one segment of a path, or one value of a query.
pub(crate) fn escape(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

/// A server's text is no more fit for a terminal than a plugin's.
fn read<T: DeserializeOwned>(mut value: Value) -> Result<T> {
    map_texts(&mut value, &neutralise);
    serde_json::from_value(value).map_err(|error| {
        Error::new(
            ErrorKind::Other,
            format!("the server's reply is not as raylift's would be: {error}"),
        )
    })
}

impl ServerLogin {
    pub(crate) fn path(env: &Environment) -> PathBuf {
        env.dirs.config.join("server.json")
    }
}

/// A stream of events, one on each line.
struct EventStream(Response, Vec<u8>);

impl EventStream {
    /// None where the stream has ended or broken off.
    async fn next(&mut self) -> Option<Value> {
        loop {
            if let Some(end) = self.1.iter().position(|byte| *byte == b'\n') {
                return serde_json::from_slice(self.1.drain(..=end).as_slice()).ok();
            }
            self.1
                .extend(timeout(SILENT_FOR, self.0.chunk()).await.ok()?.ok()??);
        }
    }
}

impl Client {
    pub(crate) fn new(catalog: &Catalog, mut login: ServerLogin) -> Result<Self> {
        let url = Url::parse(&login.url).ok().filter(|url| {
            url.username().is_empty() && url.password().is_none() && url.query().is_none()
        });
        let is_here =
            |url: &Url| matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
        let url =
            url.filter(|url| url.scheme() == "https" || (url.scheme() == "http" && is_here(url)));
        let url = url.ok_or_else(|| {
            Error::new(
                ErrorKind::Usage,
                "a server's address is `https://HOST[:PORT]`, or `http://` only for this machine",
            )
        })?;
        login.url = format!(
            "{}{}",
            url.origin().ascii_serialization(),
            url.path().trim_end_matches('/')
        );
        if login.token.is_empty() || !login.token.chars().all(|c| c.is_ascii_graphic()) {
            return Err(Error::new(
                ErrorKind::Usage,
                "a token is one word, which starts with `rl_`",
            ));
        }
        Ok(Self {
            catalog: catalog.clone(),
            verbose: false,
            login,
            http: Arc::default(),
            tenant: Arc::default(),
        })
    }

    /// The variables beat `raylift login`, whose token never goes to another server.
    pub(crate) fn find(
        catalog: &Catalog,
        tenant: Option<String>,
        verbose: bool,
    ) -> Result<Option<Self>> {
        let (variable, path) = (
            |name: &str| catalog.env.variable(name).filter(|value| !value.is_empty()),
            ServerLogin::path(&catalog.env),
        );
        let login = match (
            variable("RAYLIFT_SERVER"),
            files::optional(std::fs::read(&path))?,
        ) {
            (Some(url), _) => {
                let token = variable("RAYLIFT_TOKEN").ok_or_else(|| {
                    Error::new(ErrorKind::Usage, "RAYLIFT_SERVER needs RAYLIFT_TOKEN")
                })?;
                ServerLogin {
                    url,
                    token: token.trim().to_owned(),
                    tenant: None,
                }
            }
            (None, Some(bytes)) => serde_json::from_slice(&bytes).map_err(|_| {
                Error::new(
                    ErrorKind::InvalidConfig,
                    format!("`{}` is damaged", path.display()),
                )
                .hint("run `raylift login` again, or `raylift logout`")
            })?,
            (None, None) if tenant.is_some() => {
                return Err(Error::new(ErrorKind::Usage, "`--tenant` is for a server")
                    .hint("run `raylift login URL` first"));
            }
            (None, None) => return Ok(None),
        };
        Self::new(
            catalog,
            ServerLogin {
                tenant: tenant
                    .or(variable("RAYLIFT_TENANT"))
                    .or(login.tenant.clone()),
                ..login
            },
        )
        .map(|client| Some(Self { verbose, ..client }))
    }

    pub(crate) fn url(&self) -> &str {
        &self.login.url
    }

    fn token(&self) -> Secret {
        Secret::new(&self.login.token)
    }

    /// None for an operator who has named none.
    pub(crate) async fn tenant(&self) -> Result<Option<String>> {
        let ask = async || match &self.login.tenant {
            None => self
                .json::<Token>(self.at(Method::GET, "/v1/me").await?)
                .await
                .and_then(
                    |token| match token.roles.len() > 1 && token.tenant.is_some() {
                        true => Err(Error::new(
                            ErrorKind::Usage,
                            format!(
                                "you have a role in the tenants {}",
                                quoted(token.roles.keys())
                            ),
                        )
                        .hint("choose one with `--tenant`, here or with `raylift login`")),
                        false => Ok(token.tenant),
                    },
                ),
            named => Ok(named.clone()),
        };
        self.tenant.get_or_try_init(ask).await.cloned()
    }

    /// The path of the tenant's `things`, or for an operator who has named none, of the whole server's.
    pub(crate) async fn scoped(&self, things: &str) -> Result<String> {
        Ok(self
            .tenant()
            .await?
            .map_or(format!("/v1/{things}"), |_| format!("~/{things}")))
    }

    /// `~` at the start of a path stands for the tenant.
    async fn expand(&self, path: &str) -> Result<String> {
        let Some(rest) = path.strip_prefix('~') else {
            return Ok(path.to_owned());
        };
        let tenant = self.tenant().await?.ok_or_else(|| {
            Error::new(ErrorKind::Usage, "an operator's token is of no tenant")
                .hint("name one with `--tenant`")
        })?;
        Ok(format!("/v1/tenants/{}{rest}", escape(&tenant)))
    }

    async fn at(&self, method: Method, path: &str) -> Result<RequestBuilder> {
        // A URL takes these for steps up and down.
        if path.split('?').next().is_some_and(|path| {
            path.split('/')
                .skip(1)
                .any(|part| ["", ".", ".."].contains(&part))
        }) {
            return Err(Error::new(
                ErrorKind::Usage,
                "on a server, no name is empty, `.` or `..`",
            ));
        }
        let build = async || {
            let builder = self
                .catalog
                .network
                .client_builder(&self.login.url.parse().expect("it was checked"))?;
            let builder = builder
                .timeout(Duration::from_secs(7 * 24 * 3600))
                .read_timeout(Duration::from_secs(900));
            // The server closes a connection that has been idle for 10 s. A WebSocket needs HTTP/1.1.
            builder
                .http1_only()
                .pool_idle_timeout(Duration::from_secs(5))
                .build()
                .map_err(|error| Error::new(ErrorKind::Local, chain(&error)))
        };
        Ok(self
            .http
            .get_or_try_init(build)
            .await?
            .request(method, format!("{}{path}", self.login.url))
            .bearer_auth(&self.login.token))
    }

    pub(crate) async fn request(&self, method: Method, path: &str) -> Result<RequestBuilder> {
        self.at(method, &self.expand(path).await?).await
    }

    pub(crate) fn silent(&self, error: reqwest::Error) -> Error {
        match chain(&error.without_url()) {
            words if words.contains("invalid peer certificate") => Error::new(
                ErrorKind::Denied,
                format!("cannot trust `{}`: {words}", self.url()),
            )
            .hint("name its CA certificate in `ca_bundle` in settings.yaml"),
            words => Error::new(
                ErrorKind::Transient,
                format!("no reply from `{}`: {words}", self.url()),
            )
            .hint("to work from this machine instead, pass `--no-server` or run `raylift logout`"),
        }
    }

    /// Any status but a success is the server's own error.
    pub(crate) async fn send(&self, request: RequestBuilder) -> Result<Response> {
        self.send_each(|| request.try_clone().expect("no body is a stream"))
            .await
    }

    /// `request` makes the request for each try.
    async fn send_each(&self, request: impl Fn() -> RequestBuilder) -> Result<Response> {
        let start = Instant::now();
        loop {
            let response = request().send().await.map_err(|error| self.silent(error))?;
            let status = response.status();
            if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
                return Ok(response);
            } else if status == StatusCode::TOO_MANY_REQUESTS && start.elapsed() < THROTTLED_FOR {
                sleep(Duration::from_millis(fastrand::u64(500..1500))).await;
                continue;
            }
            let said = serde_json::from_slice(&response.bytes().await.unwrap_or_default())
                .ok()
                .and_then(|value| read::<Failed>(value).ok());
            let kind = if status.is_server_error() {
                ErrorKind::Transient
            } else {
                ErrorKind::Other
            };
            return Err(said.map_or_else(
                || {
                    Error::new(
                        kind,
                        format!("`{}` answers {status}, and not as raylift does", self.url()),
                    )
                },
                |said| said.error,
            ));
        }
    }

    pub(crate) async fn json<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let bytes = self
            .send(request)
            .await?
            .bytes()
            .await
            .map_err(|error| self.silent(error))?;
        read(serde_json::from_slice(&bytes).unwrap_or_default())
    }

    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.json(self.request(Method::GET, path).await?).await
    }

    pub(crate) async fn delete<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.json(self.request(Method::DELETE, path).await?).await
    }

    async fn with_body(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<RequestBuilder> {
        Ok(self
            .request(method, path)
            .await?
            .header("content-type", "application/json")
            .body(json!(body).to_string()))
    }

    pub(crate) async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        self.json(self.with_body(method, path, body).await?).await
    }

    /// Up to `most` items, through as many pages as that takes. `path` may have a query.
    pub(crate) async fn all<T: DeserializeOwned>(&self, path: &str, most: usize) -> Result<Vec<T>> {
        let (mut items, mut after, mark) = (
            Vec::new(),
            String::new(),
            if path.contains('?') { '&' } else { '?' },
        );
        while items.len() < most {
            let page: Page<T> = self
                .get(&format!(
                    "{path}{mark}limit={}{after}",
                    (most - items.len()).min(100)
                ))
                .await?;
            items.extend(page.items);
            let Some(next) = page.next else { break };
            after = format!("&after={}", escape(&next));
        }
        Ok(items)
    }

    async fn lines(&self, request: RequestBuilder) -> Result<EventStream> {
        Ok(EventStream(self.send(request).await?, Vec::new()))
    }
}
