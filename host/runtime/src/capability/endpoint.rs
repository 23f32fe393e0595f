//! The host's own connections to a URL that a plugin names, under that plugin's grants.

use std::sync::Arc;
use std::time::Duration;

use raylift_core::text::Secret;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::Capabilities;
use super::http::{header, resolve};
use crate::Result;
use crate::credentials::Tls;
use crate::plugin::managed::UrlRoute;
use crate::ray::Stream;
use crate::ray::dashboard::{HttpConnection, MAX_REPLY_BYTES};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// In a route's header, it stands for the route's credential.
const CREDENTIAL: &str = "${credential}";

impl Capabilities {
    /// The token in a route's `X-Ray-Authorization` header.
    pub(crate) async fn ray_token(&self, route: &UrlRoute) -> Result<Option<Secret>> {
        let header = route.headers.iter().find(|(name, _)| name.eq_ignore_ascii_case("x-ray-authorization"));
        match (header.and_then(|(_, value)| value.expose().strip_prefix("Bearer ")), &route.credential) {
            (Some(CREDENTIAL), Some(name)) => {
                let login = self.credentials.get(name, self.grants.credential(name)?).await?;
                Ok(Some(login.value.clone()).filter(|token| !token.expose().is_empty()))
            }
            (token, _) => Ok(token.map(Secret::new)),
        }
    }

    /// With `renew`, the credential is one that has just been refused.
    pub(crate) async fn connect(&self, route: &UrlRoute, renew: bool, patience: Duration) -> Result<HttpConnection> {
        let permitted = self.permit(&route.url, route.credential.as_deref())?;
        let (url, name) = (permitted.url(), route.credential.as_deref());
        let own: Vec<_> = route.headers.iter().map(|(name, value)| (name.clone(), value.expose().to_owned())).collect();
        let (mut headers, mut credential) = self.headers(&own, name, &permitted).await?;
        if let Some((name, stale)) = name.zip(credential.as_ref()).filter(|(_, stale)| renew && stale.renewable) {
            self.credentials.discard(name, &stale.value).await;
            (headers, credential) = self.headers(&own, Some(name), &permitted).await?;
        }
        for (name, value) in own.iter().filter(|(_, value)| value.contains(CREDENTIAL)) {
            let login = credential.as_ref().map_or("", |credential| credential.value.expose());
            let (name, value) = header(name, &value.replace(CREDENTIAL, login))?;
            headers.insert(name, value);
        }
        let tls = credential.as_ref().and_then(|credential| credential.tls_for(url));
        let config = || tls.unwrap_or(&Tls::default()).config(&self.launcher.authorities()?);
        let config = (url.scheme() == "https").then(config).transpose()?;
        let open = async {
            let stream = match self.launcher.connect_by_proxy(url).await? {
                Some(stream) => stream,
                None => TcpStream::connect(&*resolve(&permitted).await?).await?,
            };
            stream.set_nodelay(true)?;
            let Some(config) = config else { return Ok::<Box<dyn Stream>, BoxError>(Box::new(stream)) };
            let host = ServerName::try_from(url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned())?;
            Ok(Box::new(TlsConnector::from(Arc::new(config)).connect(host, stream).await?))
        };
        let stream = timeout(patience, open).await.unwrap_or_else(|late| Err(late.into()));
        Ok(HttpConnection {
            stream: stream.map_err(|error| self.failure(&permitted, &*error))?,
            host: url[url::Position::BeforeHost..url::Position::AfterPort].to_owned(),
            prefix: url.path().trim_end_matches('/').to_owned(),
            max_reply_bytes: self.launcher.env.byte_limit(MAX_REPLY_BYTES),
            headers,
        })
    }
}
