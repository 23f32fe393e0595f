//! HTTP, with the grant checked on every hop and on every address that a name resolves to.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use percent_encoding::percent_decode_str;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::body;
use raylift_core::grants::Permitted;
use raylift_core::manifest::{service_of, tree_of};
use raylift_core::text::{MASK, Secret, shorten};
use raylift_remote::process::api::Api;
use raylift_sys::lock;
use raylift_sys::network::{MAX_REDIRECTS, Network, Tls, UngrantedAddress, send_failure};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue, LOCATION};
use reqwest::{Client, Method, StatusCode};

use super::{Capabilities, Fault};
use crate::bindings::raylift::provider::http;
use crate::credentials::{Credential, header};

const MAX_ORIGINS: usize = 256;
/// A shorter credential could be part of any reply.
const HIDDEN_FROM_BYTES: usize = 8;

/// One client for each origin, so that connections outlast calls.
#[derive(Default)]
pub struct Clients(Mutex<HashMap<url::Origin, (Option<Tls>, Client)>>);

impl Clients {
    pub fn clear(&self) {
        lock(&self.0).clear();
    }

    pub(super) fn get(
        &self,
        network: &Network,
        permitted: &Permitted,
        tls: Option<&Tls>,
    ) -> Result<Client> {
        let (mut clients, origin) = (lock(&self.0), permitted.url().origin());
        if let Some((_, client)) = clients
            .get(&origin)
            .filter(|(made_with, _)| made_with.as_ref() == tls)
        {
            return Ok(client.clone());
        }
        let client = network.granted_client(permitted, tls)?;
        // A pattern of hosts has no end of origins.
        if clients.len() >= MAX_ORIGINS {
            clients.clear();
        }
        clients.insert(origin, (tls.cloned(), client.clone()));
        Ok(client)
    }
}

/// A server that repeats a request must not show the plugin its credential.
fn without(mut response: http::Response, credential: &str) -> http::Response {
    if credential.len() < HIDDEN_FROM_BYTES {
        return response;
    }
    response
        .headers
        .iter_mut()
        .for_each(|(_, value)| *value = value.replace(credential, MASK));
    let clean = |chunk: std::str::Utf8Chunk<'_>| {
        [
            chunk.valid().replace(credential, MASK).as_bytes(),
            chunk.invalid(),
        ]
        .concat()
    };
    http::Response {
        body: response.body.utf8_chunks().flat_map(clean).collect(),
        ..response
    }
}

impl Capabilities {
    /// Builds a request with the plugin's own headers, and has the named credential authorise it. Also returns that credential.
    pub(super) async fn request(
        &self,
        (method, permitted): (Method, &Permitted),
        own: &[(String, String)],
        body: &[u8],
        credential: Option<&str>,
    ) -> Result<(reqwest::Request, Option<Credential>)> {
        let mut request = reqwest::Request::new(method, permitted.url().clone());
        *request.headers_mut() = own
            .iter()
            .map(|(name, value)| header(name, value))
            .collect::<Result<HeaderMap>>()?;
        *request.body_mut() = Some(body.to_vec().into());
        let Some(name) = credential else {
            return Ok((request, None));
        };
        let wanted = self.grants.credential(name)?;
        self.grants
            .bind(name, permitted, self.credentials.is_given(name))?;
        let credential = self.credentials.for_request(name, wanted).await?;
        credential.authorize(wanted, &mut request)?;
        Ok((request, Some(credential)))
    }

    pub(super) fn failure(
        &self,
        permitted: &Permitted,
        error: &(dyn std::error::Error + 'static),
    ) -> Error {
        let mut sources = std::iter::successors(Some(error), |error| error.source());
        if let Some(refusal) = sources
            .clone()
            .find_map(|source| source.downcast_ref::<Error>())
        {
            return refusal.clone();
        }
        match sources.find_map(|source| source.downcast_ref::<UngrantedAddress>()) {
            Some(UngrantedAddress(address)) => {
                self.grants.refuse_address(permitted, *address).into()
            }
            None => send_failure(permitted.url(), error),
        }
    }

    /// Headers and bodies stay out, since they may hold what is secret.
    pub(super) fn trace(
        &self,
        method: &Method,
        url: &url::Url,
        credential: Option<&str>,
        outcome: &Result<reqwest::Response>,
        start: Instant,
    ) {
        // Decoded, so that a secret in it is known for one.
        let target = percent_decode_str(&url[url::Position::BeforePath..url::Position::AfterQuery])
            .decode_utf8_lossy();
        let (origin, target) = (
            url.origin().ascii_serialization(),
            shorten(&self.host.reporter.clean(&target), 500),
        );
        let with = credential
            .map(|name| format!(" with the credential `{name}`"))
            .unwrap_or_default();
        let outcome = outcome.as_ref().map_or_else(
            |error| error.message.clone(),
            |response| response.status().to_string(),
        );
        self.host.reporter.trace(
            &self.plugin,
            format!(
                "{method} {origin}{target}{with}: {outcome} ({} ms)",
                start.elapsed().as_millis()
            ),
        );
    }

    fn trace_body(&self, what: &str, headers: &[(String, String)], body: &[u8]) {
        let kind = headers
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case("content-type"));
        if !body.is_empty() {
            let reporter = &self.host.reporter;
            let shown = body::describe(kind.map_or("", |(_, kind)| kind), body, |text| {
                reporter.clean(text)
            });
            reporter.trace(&self.plugin, format!("  {what} {shown}"));
        }
    }

    /// With `-vv`, it shows the two bodies.
    pub(crate) async fn send(
        &self,
        request: http::Request,
        received: &AtomicUsize,
    ) -> Result<http::Response> {
        let sent = tracing::enabled!(tracing::Level::DEBUG)
            .then(|| (request.headers.clone(), request.body.clone()));
        let response = self.fetch_or_fault(request, received).await;
        if let Some((headers, body)) = sent {
            self.trace_body("sent", &headers, &body);
            response
                .iter()
                .for_each(|reply| self.trace_body("received", &reply.headers, &reply.body));
        }
        response
    }

    async fn fetch_or_fault(
        &self,
        request: http::Request,
        received: &AtomicUsize,
    ) -> Result<http::Response> {
        match self.strike(|fault| {
            fault != Fault::LostReply || !["GET", "HEAD"].contains(&request.method.as_str())
        }) {
            None => return self.fetch(request, received).await,
            Some(Fault::Status(status)) => {
                return Ok(http::Response {
                    status,
                    headers: Vec::new(),
                    body: b"a test".to_vec(),
                });
            }
            Some(Fault::LostReply) => drop(self.fetch(request, received).await?),
            Some(Fault::Silence) => {}
        }
        Err(Error::new(ErrorKind::Transient, "no reply, as a test"))
    }

    /// No redirect is followed, and no credential but the tree's own token is sent.
    async fn call_tree(
        &self,
        method: Method,
        target: (&str, &str),
        request: &http::Request,
        received: &AtomicUsize,
    ) -> Result<http::Response> {
        let mut token = String::new();
        let permitted = self.grants.permit_tree(target, || {
            let silent = || {
                Error::new(
                    ErrorKind::NotFound,
                    format!("the tree `{}` is not listening", target.0),
                )
            };
            let api = Api::listening(&self.trees()?.tree(target.0)?.home())?.ok_or_else(silent)?;
            token = api.token;
            Ok::<_, Error>(api.port)
        })?;
        let (url, client) = (
            permitted.url(),
            self.host
                .clients
                .get(&self.host.network(), &permitted, None)?,
        );
        let (call, _) = self
            .request(
                (method.clone(), &permitted),
                &request.headers,
                &request.body,
                None,
            )
            .await?;
        let call = reqwest::RequestBuilder::from_parts(client, call).bearer_auth(token);
        let (start, response) = (Instant::now(), call.send().await);
        let response = response.map_err(|error| self.failure(&permitted, &error.without_url()));
        self.trace(&method, url, None, &response, start);
        self.read(response?, &permitted, received).await
    }

    /// `received` counts the bytes of the whole batch.
    async fn fetch(
        &self,
        mut request: http::Request,
        received: &AtomicUsize,
    ) -> Result<http::Response> {
        let method = Method::try_from(request.method.as_str())
            .ok()
            .filter(|method| ![Method::CONNECT, Method::TRACE].contains(method));
        let mut method = method.ok_or_else(|| {
            Error::new(
                ErrorKind::Denied,
                format!("may not use the method `{}`", request.method),
            )
        })?;
        if let Some(target) = tree_of(&request.url) {
            return self.call_tree(method, target, &request, received).await;
        }
        if let Some(target) = service_of(&request.url) {
            return self.call_service(method, target, &request, received).await;
        }
        let (mut renewed, mut sent_values) = (false, Vec::new());
        for hop in 0..=MAX_REDIRECTS {
            let redirected = |error: Error| {
                if hop == usize::from(renewed) {
                    error
                } else {
                    error.context("after a redirect")
                }
            };
            let permitted = self
                .permit(&request.url, request.credential.as_deref())
                .map_err(redirected)?;
            let url = permitted.url();
            let built = self.request(
                (method.clone(), &permitted),
                &request.headers,
                &request.body,
                request.credential.as_deref(),
            );
            let (call, credential) = built.await.map_err(redirected)?;
            sent_values.extend(credential.iter().map(|credential| credential.value.clone()));
            let tls = credential
                .as_ref()
                .and_then(|credential| credential.tls_for(url));
            let sent = self
                .host
                .clients
                .get(&self.host.network(), &permitted, tls)?
                .execute(call);
            let (start, response) = (Instant::now(), sent.await);
            let response = response
                .map_err(|error| redirected(self.failure(&permitted, &error.without_url())));
            self.trace(
                &method,
                url,
                request.credential.as_deref(),
                &response,
                start,
            );
            let response = response?;
            let status = response.status();
            // A token may be revoked early, or have run out while this machine slept.
            let stale = credential
                .as_ref()
                .filter(|credential| credential.renewable && status == StatusCode::UNAUTHORIZED);
            if let (Some(stale), Some(name), false) = (stale, &request.credential, renewed) {
                self.credentials.discard(name, &stale.value).await;
                renewed = true;
                continue;
            }
            let location = response
                .headers()
                .get(LOCATION)
                .and_then(|location| url.join(location.to_str().ok()?).ok());
            let Some(next) = location.filter(|_| status.is_redirection()) else {
                let response = self.read(response, &permitted, received).await?;
                return Ok(self.without_credentials(response, sent_values));
            };
            if status == StatusCode::SEE_OTHER || (method == Method::POST && status.as_u16() <= 302)
            {
                (method, request.body) = (Method::GET, Vec::new());
            }
            if next.origin() != url.origin() {
                // Neither the credential nor any header of the plugin's follows to another host.
                (request.credential, request.headers) = (None, Vec::new());
            }
            request.url = next.into();
        }
        Err(Error::new(
            ErrorKind::Other,
            format!("gave up after {MAX_REDIRECTS} redirects"),
        ))
    }

    pub(super) fn without_credentials(
        &self,
        response: http::Response,
        mut sent: Vec<Secret>,
    ) -> http::Response {
        sent.extend(self.credentials.known());
        sent.iter().fold(response, |response, value| {
            without(response, value.expose())
        })
    }

    pub(super) async fn read(
        &self,
        mut response: reqwest::Response,
        permitted: &Permitted,
        received: &AtomicUsize,
    ) -> Result<http::Response> {
        let limits = self.host.settings.limits();
        let charge = |bytes: usize| match received.fetch_add(bytes, Ordering::Relaxed) + bytes
            > limits.reply_bytes()
        {
            true => Err(Error::new(
                ErrorKind::Denied,
                format!("may not receive more than {} MiB at once", limits.reply_mib),
            )),
            false => Ok(()),
        };
        let text = |(name, value): (&HeaderName, &HeaderValue)| {
            (
                name.to_string(),
                String::from_utf8_lossy(value.as_bytes()).into_owned(),
            )
        };
        let headers: Vec<_> = response.headers().iter().map(text).collect();
        charge(
            headers
                .iter()
                .map(|(name, value)| name.len() + value.len())
                .sum(),
        )?;
        let mut body = Vec::new();
        while let Some(chunk) = response
            .chunk()
            .await
            .map_err(|error| self.failure(permitted, &error.without_url()))?
        {
            charge(chunk.len())?;
            body.extend_from_slice(&chunk);
        }
        Ok(http::Response {
            status: response.status().as_u16(),
            headers,
            body,
        })
    }
}
