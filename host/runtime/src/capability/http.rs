//! HTTP, with the grant checked on every hop and on every address that a name resolves to.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use futures_util::{StreamExt, stream};
use percent_encoding::percent_decode_str;
use raylift_core::grants::{Permitted, tree_of};
use raylift_core::text::{MASK, shorten};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue, LOCATION};
use reqwest::{Client, Method, StatusCode};

use super::{Capabilities, Fault, answer};
use crate::credentials::{Credential, Tls};
use crate::error::chain;
use crate::launcher::lock;
use crate::network::MAX_REDIRECTS;
use crate::plugin::sandbox::Sandbox;
use crate::plugin::v1::imports::{http, types};
use crate::process::api::Api;
use crate::{Error, ErrorKind, Launcher, Result};

const AT_ONCE: usize = 64;
const MAX_ORIGINS: usize = 256;
/// A shorter credential could be part of any reply.
const HIDDEN_FROM_BYTES: usize = 8;
/// With these a request could speak to another host, or be read as two.
const HOST_HEADERS: [&str; 6] =
    ["host", "content-length", "transfer-encoding", "connection", "upgrade", "proxy-authorization"];

#[derive(Debug)]
struct Inward(IpAddr);

impl std::fmt::Display for Inward {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "it resolves to {}, which is not granted", self.0)
    }
}

impl std::error::Error for Inward {}

/// Resolves once, so that the addresses that were checked are the ones that are used.
pub(crate) async fn resolve(
    permitted: &Permitted,
) -> Result<Vec<SocketAddr>, Box<dyn std::error::Error + Send + Sync>> {
    let url = permitted.url();
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let found = tokio::net::lookup_host((host, url.port_or_known_default().unwrap_or_default())).await?;
    match found.partition::<Vec<_>, _>(|address| permitted.admits(address.ip())) {
        (admitted, refused) if admitted.is_empty() && !refused.is_empty() => Err(Inward(refused[0].ip()).into()),
        (admitted, _) => Ok(admitted),
    }
}

struct Resolver(Permitted);

impl Resolve for Resolver {
    fn resolve(&self, _: Name) -> Resolving {
        let permitted = self.0.clone();
        Box::pin(async move { Ok(Box::new(resolve(&permitted).await?.into_iter()) as Addrs) })
    }
}

/// One client for each origin, so that connections outlast calls.
#[derive(Default)]
pub(crate) struct Clients(Mutex<HashMap<url::Origin, (Option<Tls>, Client)>>);

impl Clients {
    pub(crate) fn clear(&self) {
        lock(&self.0).clear();
    }

    fn get(&self, launcher: &Launcher, permitted: &Permitted, tls: Option<&Tls>) -> Result<Client> {
        let (mut clients, origin) = (lock(&self.0), permitted.url().origin());
        if let Some((_, client)) = clients.get(&origin).filter(|(made_with, _)| made_with.as_ref() == tls) {
            return Ok(client.clone());
        }
        let mut builder = launcher.client_builder(permitted.url())?;
        // The operator's proxy resolves names itself, so only the name is checked there.
        // A tenant's builder has a resolver with its present policy.
        if launcher.proxy_for(permitted.url()).is_none() && launcher.tenancy.is_none() {
            builder = builder.dns_resolver(Arc::new(Resolver(permitted.clone())));
        }
        if let Some(mut config) = tls.map(|tls| tls.config(&launcher.authorities()?)).transpose()? {
            config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
            builder = builder.tls_backend_preconfigured(config);
        }
        let client = builder.build().map_err(|error| Error::new(ErrorKind::Local, chain(&error)))?;
        // A pattern of hosts has no end of origins.
        if clients.len() >= MAX_ORIGINS {
            clients.clear();
        }
        clients.insert(origin, (tls.cloned(), client.clone()));
        Ok(client)
    }
}

pub(super) fn header(name: &str, value: &str) -> Result<(HeaderName, HeaderValue)> {
    let refused = || Error::new(ErrorKind::Denied, format!("may not send the header `{name}` with that value"));
    let parsed = HeaderName::try_from(name).ok().filter(|name| !HOST_HEADERS.contains(&name.as_str()));
    parsed.zip(HeaderValue::try_from(value).ok()).ok_or_else(refused)
}

/// A server that repeats a request must not show the plugin its credential.
fn without(mut response: http::Response, credential: &str) -> http::Response {
    if credential.len() < HIDDEN_FROM_BYTES {
        return response;
    }
    response.headers.iter_mut().for_each(|(_, value)| *value = value.replace(credential, MASK));
    let clean =
        |chunk: std::str::Utf8Chunk<'_>| [chunk.valid().replace(credential, MASK).as_bytes(), chunk.invalid()].concat();
    http::Response { body: response.body.utf8_chunks().flat_map(clean).collect(), ..response }
}

impl Capabilities {
    /// Also gives the credential that is among them.
    pub(super) async fn headers(
        &self,
        own: &[(String, String)],
        credential: Option<&str>,
        permitted: &Permitted,
    ) -> Result<(HeaderMap, Option<Credential>)> {
        let mut headers = own.iter().map(|(name, value)| header(name, value)).collect::<Result<HeaderMap>>()?;
        let Some(name) = credential else { return Ok((headers, None)) };
        let wanted = self.grants.credential(name)?;
        self.grants.bind(name, permitted, self.credentials.is_given(name))?;
        let credential = self.credentials.get(name, wanted).await?;
        if !credential.value.expose().is_empty() {
            let (name, mut value) = header(&wanted.header, &format!("{}{}", wanted.prefix, credential.value.expose()))?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        headers
            .extend(credential.headers.iter().map(|(name, value)| header(name, value)).collect::<Result<HeaderMap>>()?);
        Ok((headers, Some(credential)))
    }

    pub(super) fn failure(&self, permitted: &Permitted, error: &(dyn std::error::Error + 'static)) -> Error {
        let (origin, words) = (permitted.url().origin().ascii_serialization(), chain(error));
        let mut sources = std::iter::successors(Some(error), |error| error.source());
        if let Some(refusal) = sources.clone().find_map(|source| source.downcast_ref::<Error>()) {
            return refusal.clone();
        }
        match sources.find_map(|source| source.downcast_ref::<Inward>()) {
            Some(Inward(address)) => self.grants.refuse_address(permitted, *address).into(),
            // `io::Error` hides rustls's type from `source`. Trying again would change nothing.
            None if words.contains("invalid peer certificate") => {
                Error::new(ErrorKind::Denied, format!("cannot trust `{origin}`: {words}"))
                    .hint("check the address, and the certificate authority of your login")
            }
            None => Error::new(ErrorKind::Transient, format!("no reply from `{origin}`: {words}")),
        }
    }

    /// Headers and bodies stay out, since they may hold what is secret.
    fn trace(
        &self,
        method: &Method,
        url: &url::Url,
        credential: Option<&str>,
        outcome: &Result<reqwest::Response>,
        start: Instant,
    ) {
        // Decoded, so that a secret in it is known for one.
        let target = percent_decode_str(&url[url::Position::BeforePath..url::Position::AfterQuery]).decode_utf8_lossy();
        let (origin, target) = (url.origin().ascii_serialization(), shorten(&self.launcher.clean(&target), 500));
        let with = credential.map(|name| format!(" with the credential `{name}`")).unwrap_or_default();
        let outcome =
            outcome.as_ref().map_or_else(|error| error.message.clone(), |response| response.status().to_string());
        self.launcher.trace(
            &self.plugin,
            format!("{method} {origin}{target}{with}: {outcome} ({} ms)", start.elapsed().as_millis()),
        );
    }

    async fn fetch_or_fault(&self, request: http::Request, received: &AtomicUsize) -> Result<http::Response> {
        match self.strike(|fault| fault != Fault::LostReply || !["GET", "HEAD"].contains(&request.method.as_str())) {
            None => return self.fetch(request, received).await,
            Some(Fault::Status(status)) => {
                return Ok(http::Response { status, headers: Vec::new(), body: b"a test".to_vec() });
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
            let silent = || Error::new(ErrorKind::NotFound, format!("the tree `{}` is not listening", target.0));
            let api = Api::listening(&self.forest.tree(target.0)?.home())?.ok_or_else(silent)?;
            token = api.token;
            Ok::<_, Error>(api.port)
        })?;
        let (url, (headers, _)) = (permitted.url(), self.headers(&request.headers, None, &permitted).await?);
        let call =
            self.clients.get(&self.launcher, &permitted, None)?.request(method.clone(), url.clone()).headers(headers);
        let (start, response) = (Instant::now(), call.bearer_auth(token).body(request.body.clone()).send().await);
        let response = response.map_err(|error| self.failure(&permitted, &error.without_url()));
        self.trace(&method, url, None, &response, start);
        self.read(response?, &permitted, received).await
    }

    /// `received` counts the bytes of the whole batch.
    async fn fetch(&self, mut request: http::Request, received: &AtomicUsize) -> Result<http::Response> {
        let method = Method::try_from(request.method.as_str())
            .ok()
            .filter(|method| ![Method::CONNECT, Method::TRACE].contains(method));
        let mut method = method
            .ok_or_else(|| Error::new(ErrorKind::Denied, format!("may not use the method `{}`", request.method)))?;
        if let Some(target) = tree_of(&request.url) {
            return self.call_tree(method, target, &request, received).await;
        }
        let (mut renewed, mut sent_values) = (false, Vec::new());
        for hop in 0..=MAX_REDIRECTS {
            let redirected =
                |error: Error| if hop == usize::from(renewed) { error } else { error.context("after a redirect") };
            let permitted = self.permit(&request.url, request.credential.as_deref()).map_err(redirected)?;
            let url = permitted.url();
            let headers = self.headers(&request.headers, request.credential.as_deref(), &permitted).await;
            let (headers, credential) = headers.map_err(redirected)?;
            sent_values.extend(credential.iter().map(|credential| credential.value.clone()));
            let sent = self
                .clients
                .get(&self.launcher, &permitted, credential.as_ref().and_then(|credential| credential.tls_for(url)))?
                .request(method.clone(), url.clone())
                .headers(headers)
                .body(request.body.clone())
                .send();
            let (start, response) = (Instant::now(), sent.await);
            let response = response.map_err(|error| redirected(self.failure(&permitted, &error.without_url())));
            self.trace(&method, url, request.credential.as_deref(), &response, start);
            let response = response?;
            let status = response.status();
            // A token may be revoked early, or have run out while this computer slept.
            let stale =
                credential.as_ref().filter(|credential| credential.renewable && status == StatusCode::UNAUTHORIZED);
            if let (Some(stale), Some(name), false) = (stale, &request.credential, renewed) {
                self.credentials.discard(name, &stale.value).await;
                renewed = true;
                continue;
            }
            let location = response.headers().get(LOCATION).and_then(|location| url.join(location.to_str().ok()?).ok());
            let Some(next) = location.filter(|_| status.is_redirection()) else {
                let response = self.read(response, &permitted, received).await?;
                sent_values.extend(self.credentials.known());
                return Ok(sent_values.iter().fold(response, |response, value| without(response, value.expose())));
            };
            if status == StatusCode::SEE_OTHER || (method == Method::POST && status.as_u16() <= 302) {
                (method, request.body) = (Method::GET, Vec::new());
            }
            if next.origin() != url.origin() {
                // Neither the credential nor any header of the plugin's follows to another host.
                (request.credential, request.headers) = (None, Vec::new());
            }
            request.url = next.into();
        }
        Err(Error::new(ErrorKind::Other, format!("gave up after {MAX_REDIRECTS} redirects")))
    }

    async fn read(
        &self,
        mut response: reqwest::Response,
        permitted: &Permitted,
        received: &AtomicUsize,
    ) -> Result<http::Response> {
        let limits = self.launcher.settings.limits();
        let charge = |bytes: usize| match received.fetch_add(bytes, Ordering::Relaxed) + bytes > limits.reply_bytes() {
            true => Err(Error::new(
                ErrorKind::Denied,
                format!("may not receive more than {} MiB at once", limits.reply_mib),
            )),
            false => Ok(()),
        };
        let text = |(name, value): (&HeaderName, &HeaderValue)| {
            (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into_owned())
        };
        let headers: Vec<_> = response.headers().iter().map(text).collect();
        charge(headers.iter().map(|(name, value)| name.len() + value.len()).sum())?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| self.failure(permitted, &error.without_url()))? {
            charge(chunk.len())?;
            body.extend_from_slice(&chunk);
        }
        Ok(http::Response { status: response.status().as_u16(), headers, body })
    }
}

impl http::Host for Sandbox {
    async fn send(
        &mut self,
        requests: Vec<http::Request>,
    ) -> wasmtime::Result<Vec<Result<http::Response, types::Error>>> {
        let (powers, received) = (&self.powers(), &AtomicUsize::new(0));
        let fetch =
            |request| async move { answer(async { powers.clone()?.fetch_or_fault(request, received).await }.await) };
        stream::iter(requests).map(fetch).buffered(AT_ONCE).collect::<Vec<_>>().await.into_iter().collect()
    }
}
