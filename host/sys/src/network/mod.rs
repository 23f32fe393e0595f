//! The host's own HTTP, with the CA certificates and the proxy of the settings.

mod resolve;
mod tls;

pub use self::resolve::{BoxError, UngrantedAddress, resolve_allowed, resolve_granted};
pub use self::tls::Tls;

use std::sync::Arc;
use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use raylift_core::api::{Error, ErrorCode, ErrorKind, Result, chain};
use raylift_core::grants::Permitted;
use raylift_core::text::decode_text;
use reqwest::header::{HeaderMap, LOCATION};
use reqwest::{Certificate, Client, ClientBuilder, Method, Proxy, StatusCode, redirect};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tower::Service;
use url::Url;

use self::resolve::{GrantResolver, PolicyResolver};
use crate::environment::Environment;
use crate::settings::Settings;

/// A connection of any kind.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

pub const MAX_REDIRECTS: usize = 5;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(1800);
const LOOPBACK: &str = "localhost,127.0.0.0/8,::1";

/// Without its user and its query, which may hold a secret.
pub fn label(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

/// Why a request has had no reply. Trying again would change nothing about a certificate.
pub fn send_failure(url: &Url, error: &(dyn std::error::Error + 'static)) -> Error {
    let (origin, words) = (url.origin().ascii_serialization(), chain(error));
    // `io::Error` hides rustls's type from `source`.
    if words.contains("invalid peer certificate") {
        let hint = match words.contains("UnknownIssuer") {
            true => {
                "name the certificate of its authority in your login, or in `ca_bundle` in settings.yaml"
            }
            false => "check the address, and the server's certificate",
        };
        let error = Error::new(
            ErrorKind::Denied,
            format!("cannot trust `{origin}`: {words}"),
        );
        error.hint(hint).with_code(ErrorCode::NotPermitted)
    } else if [
        "CertificateRequired",
        "UnknownCA",
        "BadCertificate",
        "CertificateExpired",
    ]
    .iter()
    .any(|alert| words.contains(&format!("alert: {alert}")))
    {
        Error::new(
            ErrorKind::Denied,
            format!("`{origin}` needs a client certificate that it trusts: {words}"),
        )
    } else {
        Error::new(
            ErrorKind::Transient,
            format!("no reply from `{origin}`: {words}"),
        )
    }
}

pub struct Reply {
    /// Of the server that gave it, after any redirects.
    pub origin: url::Origin,
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// It is cut off one byte past the limit.
    pub body: Vec<u8>,
}

fn intercept(proxy: &str, exceptions: &str, url: &Url) -> Option<Intercept> {
    let matcher = Matcher::builder()
        .https(proxy)
        .no(format!("{LOOPBACK},{exceptions}"))
        .build();
    matcher.intercept(&url.origin().ascii_serialization().parse().ok()?)
}

fn through(proxy: &str, exceptions: &str, url: &Url) -> Option<Proxy> {
    intercept(proxy, exceptions, url).and_then(|_| Proxy::https(proxy).ok())
}

#[derive(Clone)]
pub struct Network {
    env: Arc<Environment>,
    settings: Arc<Settings>,
}

impl Network {
    pub fn new(env: &Arc<Environment>, settings: &Arc<Settings>) -> Self {
        Self {
            env: env.clone(),
            settings: settings.clone(),
        }
    }

    /// Connects to the host of `url` through the proxy, to an address that is allowed, and with TLS for https.
    /// `grant` is the plugin's, where a plugin has named the URL.
    pub async fn connect(
        &self,
        url: &Url,
        grant: Option<&Permitted>,
        tls: &Tls,
    ) -> Result<Box<dyn Stream>, BoxError> {
        let config = (url.scheme() == "https")
            .then(|| tls.config(&self.ca_certificates()?))
            .transpose()?;
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let port = url.port_or_known_default().unwrap_or_default();
        let stream = match (
            self.connect_by_proxy(url, tls).await?,
            grant,
            self.env.tenant(),
        ) {
            (Some(tunnel), ..) => tunnel,
            (None, Some(grant), _) => TcpStream::connect(&*resolve_granted(grant).await?).await?,
            (None, None, Some(tenant)) => {
                TcpStream::connect((resolve_allowed(&tenant.policy(), host).await?[0], port))
                    .await?
            }
            (None, None, None) => TcpStream::connect((host, port)).await?,
        };
        stream.set_nodelay(true)?;
        let Some(config) = config else {
            return Ok(Box::new(stream));
        };
        let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
        Ok(Box::new(
            connector
                .connect(host.to_owned().try_into()?, stream)
                .await?,
        ))
    }

    /// An HTTP client for a plugin, which reaches only the origin and the addresses that are granted.
    pub fn granted_client(&self, grant: &Permitted, tls: Option<&Tls>) -> Result<Client> {
        let mut builder = self.client_builder(grant.url())?;
        // A proxy resolves names itself, so only the name is checked there. A tenant's builder has a resolver already.
        if let Some(proxy) = tls.and_then(|tls| tls.proxy.as_ref()) {
            let unusable =
                |_| Error::new(ErrorKind::InvalidConfig, "the login's proxy is not a URL");
            builder = builder
                .no_proxy()
                .proxy(Proxy::all(proxy.expose()).map_err(unusable)?);
        } else if self.proxy_for(grant.url()).is_none() && self.env.tenant().is_none() {
            builder = builder.dns_resolver(Arc::new(GrantResolver(grant.clone())));
        }
        if let Some(mut config) = tls
            .map(|tls| tls.config(&self.ca_certificates()?))
            .transpose()?
        {
            config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
            builder = builder.tls_backend_preconfigured(config);
        }
        builder
            .build()
            .map_err(|error| Error::new(ErrorKind::Local, chain(&error)))
    }

    /// The settings' certificates, as PEM.
    pub fn ca_certificates(&self) -> Result<Vec<u8>> {
        let read = |path: &std::path::PathBuf| {
            let wrong = |why: String| {
                Error::new(
                    ErrorKind::InvalidConfig,
                    format!("the `ca_bundle` `{}` {why}", path.display()),
                )
            };
            let text =
                std::fs::read(path).map_err(|error| wrong(format!("cannot be read: {error}")))?;
            let text = decode_text(&text).unwrap_or_default();
            match Certificate::from_pem_bundle(text.as_bytes()) {
                Ok(found) if !found.is_empty() => Ok((text + "\n").into_bytes()),
                _ => Err(wrong("has no certificate in PEM".into())),
            }
        };
        Ok(self
            .settings
            .ca_bundles
            .iter()
            .map(read)
            .collect::<Result<Vec<_>>>()?
            .concat())
    }

    /// That of the settings, which is only for https.
    fn proxy_for(&self, url: &Url) -> Option<Proxy> {
        through(
            self.settings.proxy.as_ref()?.as_str(),
            &self.settings.no_proxy.join(","),
            url,
        )
    }

    /// That of the user's `HTTPS_PROXY`, unless the settings have one or `NO_PROXY` has this URL.
    pub fn proxy_of_variables(&self, url: &Url) -> Option<String> {
        let variable = |name: &str| {
            self.env
                .variable(name)
                .or_else(|| self.env.variable(&name.to_uppercase()))
        };
        let proxy = variable("https_proxy").filter(|_| self.settings.proxy.is_none())?;
        intercept(&proxy, &variable("no_proxy").unwrap_or_default(), url).map(|_| proxy)
    }

    /// A tunnel to the host of `url`. None where neither the login nor the settings have a proxy for it.
    async fn connect_by_proxy(&self, url: &Url, tls: &Tls) -> Result<Option<TcpStream>, BoxError> {
        let (host, port) = (
            url.host_str().unwrap_or_default(),
            url.port_or_known_default().unwrap_or_default(),
        );
        let target = format!("{}://{host}:{port}", url.scheme()).parse()?;
        let proxy = match (&tls.proxy, &self.settings.proxy) {
            (Some(own), _) => Matcher::builder()
                .all(own.expose())
                .build()
                .intercept(&target),
            (None, Some(proxy)) => {
                intercept(proxy.as_str(), &self.settings.no_proxy.join(","), url)
            }
            (None, None) => None,
        };
        let Some(proxy) = proxy else {
            return Ok(None);
        };
        if proxy
            .uri()
            .scheme_str()
            .is_some_and(|scheme| scheme.starts_with("socks"))
        {
            let mut connector = HttpConnector::new();
            connector.enforce_http(false);
            let mut socks = SocksV5::new(proxy.uri().clone(), connector);
            if let Some((user, password)) = proxy.raw_auth() {
                socks = socks.with_auth(user.into(), password.into());
            }
            return Ok(Some(socks.call(target).await?.into_inner()));
        }
        let tunnel = Tunnel::new(proxy.uri().clone(), HttpConnector::new());
        let mut tunnel = proxy
            .basic_auth()
            .into_iter()
            .fold(tunnel, |tunnel, login| tunnel.with_auth(login.clone()));
        Ok(Some(tunnel.call(target).await?.into_inner()))
    }

    /// For this URL's origin alone, so it follows no redirect.
    pub fn client_builder(&self, url: &Url) -> Result<ClientBuilder> {
        // It fails only when it was done before.
        #[allow(
            deprecated,
            reason = "`ring` has no post-quantum key exchange, but builds with any C compiler"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let builder = Client::builder()
            .no_proxy()
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(REQUEST_TIMEOUT);
        let builder = builder
            .user_agent(concat!("raylift/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none());
        let builder = match self.env.tenant() {
            Some(tenancy) => builder.dns_resolver(Arc::new(PolicyResolver(tenancy.policy()))),
            None => builder,
        };
        if url.scheme() != "https" {
            // Reading the system's certificates takes longer than a plain request.
            return Ok(builder.tls_certs_only([]));
        }
        let builder = builder.tls_certs_merge(
            Certificate::from_pem_bundle(&self.ca_certificates()?).unwrap_or_default(),
        );
        Ok(self
            .proxy_for(url)
            .into_iter()
            .fold(builder, ClientBuilder::proxy))
    }

    /// A download also takes the proxy of the user's variables.
    fn transfer_client(&self, url: &Url) -> Result<Client> {
        let ambient = self
            .proxy_of_variables(url)
            .and_then(|proxy| Proxy::https(proxy).ok());
        let builder = ambient
            .into_iter()
            .fold(self.client_builder(url)?, ClientBuilder::proxy);
        let builder = builder
            .timeout(TRANSFER_TIMEOUT)
            .read_timeout(REQUEST_TIMEOUT);
        builder
            .build()
            .map_err(|error| Error::new(ErrorKind::Local, chain(&error)))
    }

    /// Follows the redirects of a GET, but not out of https, and takes no header to another origin.
    pub async fn transfer(
        &self,
        (method, mut url): (Method, Url),
        mut headers: HeaderMap,
        body: &[u8],
        limit: usize,
    ) -> Result<Reply> {
        for _ in 0..=MAX_REDIRECTS {
            let failed = |doing: &str, error: reqwest::Error| {
                let words = chain(&error.without_url());
                match words.contains("invalid peer certificate") {
                    true => Error::new(
                        ErrorKind::Denied,
                        format!("cannot trust `{}`: {words}", label(&url)),
                    )
                    .hint(
                        "name your organisation's CA certificate in `ca_bundle` in settings.yaml",
                    ),
                    false => Error::new(
                        ErrorKind::Transient,
                        format!("{doing} `{}`: {words}", label(&url)),
                    ),
                }
            };
            let request = self
                .transfer_client(&url)?
                .request(method.clone(), url.clone())
                .headers(headers.clone());
            let request = if method == Method::GET {
                request
            } else {
                request
                    .header("content-length", body.len())
                    .body(body.to_vec())
            };
            let mut response = request
                .send()
                .await
                .map_err(|error| failed("no reply from", error))?;
            let next = response
                .headers()
                .get(LOCATION)
                .and_then(|next| url.join(next.to_str().ok()?).ok());
            if let Some(next) =
                next.filter(|_| response.status().is_redirection() && method == Method::GET)
            {
                if next.scheme() != "https" && next.scheme() != url.scheme() {
                    return Err(Error::new(
                        ErrorKind::Denied,
                        format!("`{}` redirects out of https", label(&url)),
                    ));
                }
                headers = if next.origin() == url.origin() {
                    headers
                } else {
                    HeaderMap::new()
                };
                url = next;
                continue;
            }
            let mut reply = Reply {
                origin: url.origin(),
                status: response.status(),
                headers: response.headers().clone(),
                body: Vec::new(),
            };
            while reply.body.len() <= limit
                && let Some(chunk) = response
                    .chunk()
                    .await
                    .map_err(|error| failed("the download broke off from", error))?
            {
                reply.body.extend_from_slice(&chunk);
            }
            reply.body.truncate(limit + 1);
            return Ok(reply);
        }
        Err(Error::new(
            ErrorKind::Other,
            format!("gave up after {MAX_REDIRECTS} redirects"),
        ))
    }

    /// What is larger than `limit` is cut off one byte past it.
    pub async fn download(&self, url: &Url, limit: usize) -> Result<Vec<u8>> {
        let reply = self
            .transfer((Method::GET, url.clone()), HeaderMap::new(), &[], limit)
            .await?;
        let kind = match reply.status.as_u16() {
            200 => return Ok(reply.body),
            401 | 403 => ErrorKind::Denied,
            404 | 410 => ErrorKind::NotFound,
            _ => ErrorKind::Other,
        };
        Err(Error::new(
            kind,
            format!("`{}` answers {}", label(url), reply.status),
        ))
    }
}
