//! OAuth2's client credentials. Tokens are kept only in this process's memory.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use data_encoding::BASE64;
use oauth2::basic::{BasicClient, BasicErrorResponseType, BasicTokenResponse};
use oauth2::{
    AuthType, ClientId, ClientSecret, HttpRequest, HttpResponse, RequestTokenError, Scope,
    TokenResponse, TokenUrl,
};
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::grants::Permitted;
use raylift_core::hash::digest;
use raylift_core::manifest::{CredentialRequest, OAUTH2_FORMS, oauth2_client};
use raylift_core::text::{Secret, shorten};
use raylift_sys::lock;
use raylift_sys::network::{label, send_failure};
use serde_json::json;
use tokio::time::Instant;

use super::{Credential, LoginSources, REUSE_FOR};

const MAX_REPLY_BYTES: usize = 1 << 20;
const LONGEST_USE: Duration = Duration::from_secs(3600);

/// By a digest of the whole request, each with when it is due for renewal. A server opens a cluster anew for each command.
static ISSUED: Mutex<BTreeMap<String, (Instant, Secret)>> = Mutex::new(BTreeMap::new());

pub(super) fn forget_issued(refused: &Secret) {
    lock(&ISSUED).retain(|_, (_, token)| token != refused);
}

pub(super) struct Client {
    client_id: String,
    client_secret: String,
}

impl Client {
    /// From a mapping, or from `ID:SECRET`.
    pub(super) fn read(given: &Credential) -> Result<Self> {
        let text = given.value.expose();
        let value = serde_json::from_str(text).unwrap_or_else(|_| text.into());
        let [client_id, client_secret] = oauth2_client(&value).map_err(|why| {
            let message = format!("cannot use the OAuth2 login from {}: {why}", given.source);
            Error::new(ErrorKind::InvalidConfig, message).hint(OAUTH2_FORMS)
        })?;
        Ok(Self {
            client_id,
            client_secret,
        })
    }

    /// The forms in which the secret is sent.
    pub(super) fn secrets(&self) -> [Secret; 3] {
        let [id, secret] = [&self.client_id, &self.client_secret]
            .map(|text| url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>());
        [
            self.client_secret.clone(),
            BASE64.encode(format!("{id}:{secret}").as_bytes()),
            secret,
        ]
        .map(Secret::new)
    }

    /// Also gives for how long it may be used.
    pub(super) async fn token(
        &self,
        sources: &LoginSources,
        wanted: &CredentialRequest,
        endpoint: &Permitted,
    ) -> Result<(Secret, Duration)> {
        let key = digest(&json!([
            endpoint.url().as_str(),
            self.client_id,
            self.client_secret,
            wanted.scopes,
            wanted.audience
        ]));
        let now = Instant::now();
        if let Some((due, token)) = lock(&ISSUED).get(&key).filter(|(due, _)| *due > now) {
            return Ok((token.clone(), (*due - now).min(REUSE_FOR)));
        }
        // RFC 6749 has every server take the header, but some take only the body.
        let reply = match self
            .ask(sources, wanted, endpoint, AuthType::BasicAuth)
            .await?
        {
            Err(_) => {
                self.ask(sources, wanted, endpoint, AuthType::RequestBody)
                    .await??
            }
            Ok(reply) => reply,
        };
        let token = Secret::new(reply.access_token().secret());
        let lasts = reply
            .expires_in()
            .map_or(REUSE_FOR, |life| life.min(LONGEST_USE).mul_f64(0.8));
        let mut issued = lock(&ISSUED);
        issued.retain(|_, (due, _)| *due > now);
        issued.insert(key, (now + lasts, token.clone()));
        Ok((token, lasts.min(REUSE_FOR)))
    }

    /// The inner error says that the server does not know the client.
    async fn ask(
        &self,
        sources: &LoginSources,
        wanted: &CredentialRequest,
        endpoint: &Permitted,
        how: AuthType,
    ) -> Result<Result<BasicTokenResponse>> {
        let client = BasicClient::new(ClientId::new(self.client_id.clone()))
            .set_client_secret(ClientSecret::new(self.client_secret.clone()))
            .set_auth_type(how)
            .set_token_uri(TokenUrl::from_url(endpoint.url().clone()));
        let mut exchange = client
            .exchange_client_credentials()
            .add_scopes(wanted.scopes.iter().cloned().map(Scope::new));
        if let Some(audience) = &wanted.audience {
            exchange = exchange.add_extra_param("audience", audience);
        }
        let (http, permitted) = (
            sources.network.granted_client(endpoint, None)?,
            endpoint.clone(),
        );
        let send = move |request| send(http.clone(), permitted.clone(), request);
        let place = label(endpoint.url());
        let refusal = |why: String| {
            let message = format!(
                "`{place}` gives the client `{}` no token: {}",
                self.client_id,
                shorten(&why, 300)
            );
            Error::new(ErrorKind::Denied, sources.reporter.clean(&message))
                .hint("check the client's id and secret")
        };
        match exchange.request_async(&send).await {
            Ok(reply) => Ok(Ok(reply)),
            Err(RequestTokenError::Request(error)) => Err(error),
            Err(RequestTokenError::ServerResponse(said)) => match said.error() {
                BasicErrorResponseType::InvalidClient | BasicErrorResponseType::InvalidRequest => {
                    Ok(Err(refusal(said.to_string())))
                }
                _ => Err(refusal(said.to_string())),
            },
            // The body stays out, since it may hold a token.
            Err(_) => Ok(Err(refusal("its reply is not in OAuth2's form".into()))),
        }
    }
}

async fn send(
    http: reqwest::Client,
    endpoint: Permitted,
    request: HttpRequest,
) -> Result<HttpResponse> {
    let (url, (parts, body)) = (endpoint.url(), request.into_parts());
    let failed = |error: reqwest::Error| send_failure(url, &error.without_url());
    let mut response = http
        .post(url.clone())
        .headers(parts.headers)
        .body(body)
        .send()
        .await
        .map_err(failed)?;
    let status = response.status();
    if status.is_server_error() || status == reqwest::StatusCode::TOO_MANY_REQUESTS {
        return Err(Error::new(
            ErrorKind::Transient,
            format!("`{}` answers {status}", label(url)),
        ));
    }
    let mut reply = HttpResponse::new(Vec::new());
    (*reply.status_mut(), *reply.headers_mut()) = (status, response.headers().clone());
    while reply.body().len() < MAX_REPLY_BYTES
        && let Some(chunk) = response.chunk().await.map_err(failed)?
    {
        reply.body_mut().extend_from_slice(&chunk);
    }
    Ok(reply)
}
