//! The host's own connections to a URL that a plugin names, under that plugin's grants.

use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::Secret;
use raylift_sys::network::Stream;
use tokio::time::timeout;
use url::Url;

use super::Capabilities;
use crate::credentials::header;
use crate::managed::UrlRoute;

/// A connection to a URL, and the headers that each request on it needs.
pub struct Endpoint {
    pub stream: Box<dyn Stream>,
    pub url: Url,
    pub headers: reqwest::header::HeaderMap,
}

/// In a route's header, it stands for the route's credential.
const CREDENTIAL: &str = "${credential}";

impl Capabilities {
    /// The token in a route's `X-Ray-Authorization` header.
    pub async fn ray_token(&self, route: &UrlRoute) -> Result<Option<Secret>> {
        let header = route
            .headers
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case("x-ray-authorization"));
        match (
            header.and_then(|(_, value)| value.expose().strip_prefix("Bearer ")),
            &route.credential,
        ) {
            (Some(CREDENTIAL), Some(name)) if self.host.env.tenant().is_some() => {
                let message = format!(
                    "this cluster's Ray takes the tenant's credential `{name}` as its token, and a server gives no credential out"
                );
                Err(Error::new(ErrorKind::Denied, message)
                    .hint("submit a job, or use `--no-server` with a login of your own"))
            }
            (Some(CREDENTIAL), Some(name)) => {
                let login = self
                    .credentials
                    .get(name, self.grants.credential(name)?)
                    .await?;
                Ok(Some(login.value.clone()).filter(|token| !token.expose().is_empty()))
            }
            (token, _) => Ok(token.map(Secret::new)),
        }
    }

    /// With `renew`, the credential is one that has just been refused.
    pub async fn connect(
        &self,
        route: &UrlRoute,
        renew: bool,
        time_limit: Duration,
    ) -> Result<Endpoint> {
        let permitted = self.permit(&route.url, route.credential.as_deref())?;
        let (url, name) = (permitted.url(), route.credential.as_deref());
        let own: Vec<_> = route
            .headers
            .iter()
            .map(|(name, value)| (name.clone(), value.expose().to_owned()))
            .collect();
        let authorized = || self.request((reqwest::Method::GET, &permitted), &own, b"", name);
        let (mut request, mut credential) = authorized().await?;
        if let Some((name, stale)) = name
            .zip(credential.as_ref())
            .filter(|(_, stale)| renew && stale.renewable)
        {
            self.credentials.discard(name, &stale.value).await;
            (request, credential) = authorized().await?;
        }
        let mut headers = std::mem::take(request.headers_mut());
        for (name, value) in own.iter().filter(|(_, value)| value.contains(CREDENTIAL)) {
            let login = credential
                .as_ref()
                .map_or("", |credential| credential.value.expose());
            let (name, value) = header(name, &value.replace(CREDENTIAL, login))?;
            headers.insert(name, value);
        }
        let tls = credential
            .as_ref()
            .and_then(|credential| credential.tls_for(url))
            .cloned()
            .unwrap_or_default();
        let stream = timeout(
            time_limit,
            self.host.network().connect(url, Some(&permitted), &tls),
        )
        .await;
        let stream = stream
            .unwrap_or_else(|late| Err(late.into()))
            .map_err(|error| self.failure(&permitted, &*error))?;
        Ok(Endpoint {
            stream,
            url: url.clone(),
            headers,
        })
    }
}
