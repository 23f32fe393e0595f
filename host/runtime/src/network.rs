//! The host's own HTTP, with the authorities and the proxy of the settings.

use std::sync::Arc;
use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use raylift_core::tenancy::Policy;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::{HeaderMap, LOCATION};
use reqwest::{Certificate, Client, ClientBuilder, Method, Proxy, StatusCode, redirect};
use tokio::net::TcpStream;
use tower::Service;
use url::Url;

use crate::error::chain;
use crate::{Error, ErrorKind, Launcher, Result, hosting};

pub(crate) const MAX_REDIRECTS: usize = 5;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(1800);
const LOOPBACK: &str = "localhost,127.0.0.0/8,::1";

/// Without its user and its query, which may hold a secret.
pub(crate) fn label(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

pub(crate) struct Reply {
    /// Of the server that gave it, after any redirects.
    pub(crate) origin: url::Origin,
    pub(crate) status: StatusCode,
    pub(crate) headers: HeaderMap,
    /// It is cut off one byte past the limit.
    pub(crate) body: Vec<u8>,
}

struct PolicyResolver(Arc<Policy>);

impl Resolve for PolicyResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let policy = self.0.clone();
        Box::pin(async move {
            Ok(Box::new(
                hosting::resolve(&policy, name.as_str()).await?.into_iter().map(|ip| std::net::SocketAddr::new(ip, 0)),
            ) as Addrs)
        })
    }
}

fn intercept(proxy: &str, exceptions: &str, url: &Url) -> Option<Intercept> {
    let matcher = Matcher::builder().https(proxy).no(format!("{LOOPBACK},{exceptions}")).build();
    matcher.intercept(&url.origin().ascii_serialization().parse().ok()?)
}

fn through(proxy: &str, exceptions: &str, url: &Url) -> Option<Proxy> {
    intercept(proxy, exceptions, url).and_then(|_| Proxy::https(proxy).ok())
}

impl Launcher {
    /// The settings' certificates, as PEM.
    pub(crate) fn authorities(&self) -> Result<Vec<u8>> {
        let read = |path: &std::path::PathBuf| {
            let wrong = |why: String| {
                Error::new(ErrorKind::InvalidConfig, format!("the `ca_bundle` `{}` {why}", path.display()))
            };
            let text = std::fs::read(path).map_err(|error| wrong(format!("cannot be read: {error}")))?;
            let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
            match Certificate::from_pem_bundle(text) {
                Ok(found) if !found.is_empty() => Ok([text, b"\n"].concat()),
                _ => Err(wrong("has no certificate in PEM".into())),
            }
        };
        Ok(self.settings.ca_bundles.iter().map(read).collect::<Result<Vec<_>>>()?.concat())
    }

    /// That of the settings, which is only for https. No variable can put one in a plugin's way.
    pub(crate) fn proxy_for(&self, url: &Url) -> Option<Proxy> {
        through(self.settings.proxy.as_ref()?.as_str(), &self.settings.no_proxy.join(","), url)
    }

    /// A tunnel to the host of `url`. None where the settings have no proxy for it.
    pub(crate) async fn connect_by_proxy(&self, url: &Url) -> std::io::Result<Option<TcpStream>> {
        let proxy = self.settings.proxy.as_ref();
        let Some(proxy) = proxy.and_then(|proxy| intercept(proxy.as_str(), &self.settings.no_proxy.join(","), url))
        else {
            return Ok(None);
        };
        let tunnel = Tunnel::new(proxy.uri().clone(), HttpConnector::new());
        let mut tunnel = proxy.basic_auth().into_iter().fold(tunnel, |tunnel, login| tunnel.with_auth(login.clone()));
        let target = url.origin().ascii_serialization().parse().map_err(std::io::Error::other)?;
        Ok(Some(tunnel.call(target).await.map_err(std::io::Error::other)?.into_inner()))
    }

    /// For this URL's origin alone, so it follows no redirect.
    pub fn client_builder(&self, url: &Url) -> Result<ClientBuilder> {
        // It fails only when it was done before.
        #[allow(deprecated, reason = "`ring` has no post-quantum key exchange, but builds with any C compiler")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let builder = Client::builder().no_proxy().connect_timeout(CONNECT_TIMEOUT).timeout(REQUEST_TIMEOUT);
        let builder =
            builder.user_agent(concat!("raylift/", env!("CARGO_PKG_VERSION"))).redirect(redirect::Policy::none());
        let builder = match &self.tenancy {
            Some(tenancy) => builder.dns_resolver(Arc::new(PolicyResolver(tenancy.policy()))),
            None => builder,
        };
        if url.scheme() != "https" {
            // Reading the system's certificates takes longer than a plain request.
            return Ok(builder.tls_certs_only([]));
        }
        let builder = builder.tls_certs_merge(Certificate::from_pem_bundle(&self.authorities()?).unwrap_or_default());
        Ok(self.proxy_for(url).into_iter().fold(builder, ClientBuilder::proxy))
    }

    /// A download also takes the proxy of the user's variables.
    fn transfer_client(&self, url: &Url) -> Result<Client> {
        let variable = |name: &str| self.env.variable(name).or_else(|| self.env.variable(&name.to_uppercase()));
        let ambient = variable("https_proxy").filter(|_| self.settings.proxy.is_none());
        let ambient = ambient.and_then(|proxy| through(&proxy, &variable("no_proxy").unwrap_or_default(), url));
        let builder = ambient.into_iter().fold(self.client_builder(url)?, ClientBuilder::proxy);
        let builder = builder.timeout(TRANSFER_TIMEOUT).read_timeout(REQUEST_TIMEOUT);
        builder.build().map_err(|error| Error::new(ErrorKind::Local, chain(&error)))
    }

    /// Follows the redirects of a GET, but not out of https, and takes no header to another origin.
    pub(crate) async fn transfer(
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
                    true => Error::new(ErrorKind::Denied, format!("cannot trust `{}`: {words}", label(&url)))
                        .hint("name your organisation's authority in `ca_bundle` in settings.yaml"),
                    false => Error::new(ErrorKind::Transient, format!("{doing} `{}`: {words}", label(&url))),
                }
            };
            let request = self.transfer_client(&url)?.request(method.clone(), url.clone()).headers(headers.clone());
            let request = if method == Method::GET {
                request
            } else {
                request.header("content-length", body.len()).body(body.to_vec())
            };
            let mut response = request.send().await.map_err(|error| failed("no reply from", error))?;
            let next = response.headers().get(LOCATION).and_then(|next| url.join(next.to_str().ok()?).ok());
            if let Some(next) = next.filter(|_| response.status().is_redirection() && method == Method::GET) {
                if next.scheme() != "https" && next.scheme() != url.scheme() {
                    return Err(Error::new(ErrorKind::Denied, format!("`{}` redirects out of https", label(&url))));
                }
                headers = if next.origin() == url.origin() { headers } else { HeaderMap::new() };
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
                && let Some(chunk) =
                    response.chunk().await.map_err(|error| failed("the download broke off from", error))?
            {
                reply.body.extend_from_slice(&chunk);
            }
            reply.body.truncate(limit + 1);
            return Ok(reply);
        }
        Err(Error::new(ErrorKind::Other, format!("gave up after {MAX_REDIRECTS} redirects")))
    }

    /// What is larger than `limit` is cut off one byte past it.
    pub(crate) async fn download(&self, url: &Url, limit: usize) -> Result<Vec<u8>> {
        let reply = self.transfer((Method::GET, url.clone()), HeaderMap::new(), &[], limit).await?;
        let kind = match reply.status.as_u16() {
            200 => return Ok(reply.body),
            401 | 403 => ErrorKind::Denied,
            404 | 410 => ErrorKind::NotFound,
            _ => ErrorKind::Other,
        };
        Err(Error::new(kind, format!("`{}` answers {}", label(url), reply.status)))
    }
}
