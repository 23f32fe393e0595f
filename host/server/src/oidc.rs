//! Signing in with OpenID Connect: the authorization code flow, with PKCE.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use openidconnect::core::{
    CoreAuthenticationFlow, CoreClient, CoreGenderClaim, CoreJweContentEncryptionAlgorithm,
    CoreJwsSigningAlgorithm, CoreProviderMetadata,
};
use openidconnect::{
    AdditionalClaims, AsyncHttpClient, AuthorizationCode, ClientId, ClientSecret, CsrfToken,
    EndpointMaybeSet, EndpointNotSet, EndpointSet, HttpRequest, HttpResponse, IdToken, IssuerUrl,
    Nonce, OAuth2TokenResponse, PkceCodeChallenge, PkceCodeVerifier, RedirectUrl, Scope,
    TokenResponse, UserInfoClaims,
};
use raylift_core::api::server::Role;
use raylift_core::api::{Error, ErrorKind, Result, chain};
use raylift_core::text::{neutralise, shorten};
use raylift_sys::network::Network;
use raylift_sys::settings::Settings;
use raylift_sys::{Environment, unix_time};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::users::{Roles, SERVER, user_name};

const MAX_REPLY_BYTES: usize = 1 << 20;
const FINISH_WITHIN_S: u64 = 900;

/// The file of `--oidc`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OidcConfig {
    issuer: IssuerUrl,
    client_id: String,
    client_secret: Option<String>,
    /// The dashboard's address, to which the provider sends the browser back.
    redirect_url: RedirectUrl,
    /// Besides `openid`.
    scopes: Option<Vec<String>>,
    name_claim: Option<String>,
    groups_claim: Option<String>,
    /// For each group, its role in each tenant.
    #[serde(default)]
    groups: BTreeMap<String, Roles>,
    #[serde(default)]
    operator_groups: Vec<String>,
    session_hours: Option<u32>,
}

impl OidcConfig {
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let config: Self = raylift_core::yaml::from_bytes(bytes)?;
        let is_private = |url: &openidconnect::url::Url| {
            url.scheme() == "https"
                || url.scheme() == "http"
                    && matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"))
        };
        if !(is_private(config.issuer.url()) && is_private(config.redirect_url.url())) {
            Err("`issuer` and `redirect_url` must start with `https://`, or with `http://` only for this machine".into())
        } else if config
            .groups
            .values()
            .flatten()
            .any(|(tenant, role)| tenant == SERVER || *role == Role::Operator)
        {
            Err("`groups` gives the roles `viewer`, `member` and `admin` in tenants, and operators go in `operator_groups`".into())
        } else if !(1..=720).contains(&config.session_hours()) {
            Err("`session_hours` must be from 1 to 720".into())
        } else {
            Ok(config)
        }
    }

    pub(crate) fn session_hours(&self) -> u32 {
        self.session_hours.unwrap_or(24)
    }

    fn claim_names(&self) -> [&str; 2] {
        [
            self.name_claim.as_deref().unwrap_or("email"),
            self.groups_claim.as_deref().unwrap_or("groups"),
        ]
    }

    fn identity(&self, claims: &Value) -> Result<Identity> {
        let [name_claim, groups_claim] = self.claim_names();
        let name = claims[name_claim].as_str().ok_or_else(|| {
            Error::new(
                ErrorKind::Denied,
                format!("the identity provider has sent no `{name_claim}`"),
            )
            .hint("the operator can set `scopes` and `name_claim`")
        })?;
        if name_claim == "email" && claims["email_verified"] == false {
            return Err(Error::new(
                ErrorKind::Denied,
                "the identity provider has not verified your email address",
            ));
        }
        let groups = claims[groups_claim]
            .as_array()
            .map_or(std::slice::from_ref(&claims[groups_claim]), Vec::as_slice);
        let mut roles = Roles::new();
        for group in groups.iter().filter_map(Value::as_str) {
            for (tenant, role) in self.groups.get(group).into_iter().flatten() {
                roles
                    .entry(tenant.clone())
                    .and_modify(|had| *had = (*had).max(*role))
                    .or_insert(*role);
            }
            if self.operator_groups.iter().any(|known| known == group) {
                roles.insert(SERVER.into(), Role::Operator);
            }
        }
        Ok(Identity {
            name: user_name(name)?,
            subject: format!("{} {}", self.issuer.as_str(), claims["sub"]),
            roles,
        })
    }
}

pub(crate) struct Identity {
    pub(crate) name: String,
    pub(crate) subject: String,
    pub(crate) roles: Roles,
}

/// A sign-in that has begun. The browser holds it, encrypted, so the server keeps nothing for strangers.
#[derive(Serialize, Deserialize)]
pub(crate) struct Begun {
    state: String,
    nonce: String,
    verifier: String,
    time: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct OtherClaims(Map<String, Value>);

impl AdditionalClaims for OtherClaims {}

type Client = CoreClient<
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointMaybeSet,
    EndpointMaybeSet,
>;

/// With the operator's proxy and CA certificates.
struct Http(Network);

impl<'c> AsyncHttpClient<'c> for Http {
    type Error = Error;
    type Future = BoxFuture<'c, Result<HttpResponse>>;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        async move {
            let (parts, body) = request.into_parts();
            let url = parts
                .uri
                .to_string()
                .parse()
                .map_err(|error| failure(&error))?;
            let reply = self
                .0
                .transfer((parts.method, url), parts.headers, &body, MAX_REPLY_BYTES)
                .await?;
            let mut response = HttpResponse::new(reply.body);
            (*response.status_mut(), *response.headers_mut()) = (reply.status, reply.headers);
            Ok(response)
        }
        .boxed()
    }
}

fn failure(error: &(impl std::error::Error + 'static)) -> Error {
    Error::new(
        ErrorKind::Denied,
        format!(
            "cannot sign in with the identity provider: {}",
            shorten(&neutralise(&chain(error)), 300)
        ),
    )
}

pub(crate) struct Oidc {
    pub(crate) config: OidcConfig,
    http: Http,
}

impl Oidc {
    pub(crate) fn new(config: OidcConfig, env: &Environment) -> Result<Self> {
        let network = Network::new(
            &Arc::new(env.clone()),
            &Arc::new(Settings::load(&env.dirs)?),
        );
        Ok(Self {
            config,
            http: Http(network),
        })
    }

    /// The provider's keys are read each time, since it may have replaced them.
    async fn client(&self) -> Result<Client> {
        let config = &self.config;
        let metadata = CoreProviderMetadata::discover_async(config.issuer.clone(), &self.http)
            .await
            .map_err(|error| failure(&error))?;
        let (id, secret) = (
            ClientId::new(config.client_id.clone()),
            config.client_secret.clone().map(ClientSecret::new),
        );
        Ok(CoreClient::from_provider_metadata(metadata, id, secret)
            .set_redirect_uri(config.redirect_url.clone()))
    }

    /// Returns where to send the browser.
    pub(crate) async fn start(&self) -> Result<(String, Begun)> {
        let (client, (challenge, verifier)) =
            (self.client().await?, PkceCodeChallenge::new_random_sha256());
        let scopes = self
            .config
            .scopes
            .clone()
            .unwrap_or(vec!["email".into(), "profile".into()]);
        let (url, state, nonce) = client
            .authorize_url(
                CoreAuthenticationFlow::AuthorizationCode,
                CsrfToken::new_random,
                Nonce::new_random,
            )
            .add_scopes(scopes.into_iter().map(Scope::new))
            .set_pkce_challenge(challenge)
            .url();
        let begun = Begun {
            state: state.secret().clone(),
            nonce: nonce.secret().clone(),
            verifier: verifier.secret().clone(),
            time: unix_time(),
        };
        Ok((url.into(), begun))
    }

    pub(crate) async fn finish(&self, begun: Begun, code: String, state: &str) -> Result<Identity> {
        if begun.state != state || unix_time() > begun.time + FINISH_WITHIN_S {
            return Err(Error::new(
                ErrorKind::Denied,
                "this sign-in has expired, or was begun elsewhere",
            )
            .hint("sign in again"));
        }
        let client = self.client().await?;
        let exchange = client
            .exchange_code(AuthorizationCode::new(code))
            .map_err(|error| failure(&error))?;
        let exchange = exchange.set_pkce_verifier(PkceCodeVerifier::new(begun.verifier));
        let tokens = exchange
            .request_async(&self.http)
            .await
            .map_err(|error| failure(&error))?;
        let text = tokens
            .id_token()
            .map(ToString::to_string)
            .unwrap_or_default();
        let id_token: IdToken<
            OtherClaims,
            CoreGenderClaim,
            CoreJweContentEncryptionAlgorithm,
            CoreJwsSigningAlgorithm,
        > = text.parse().map_err(|_| {
            Error::new(
                ErrorKind::Denied,
                "the identity provider has sent no ID token",
            )
        })?;
        let verified = id_token
            .into_claims(&client.id_token_verifier(), &Nonce::new(begun.nonce))
            .map_err(|error| failure(&error))?;
        let mut claims = json!(verified);
        // Many providers put these only in the user's info.
        if self
            .config
            .claim_names()
            .iter()
            .any(|name| claims[name].is_null())
            && let Ok(request) = client.user_info(
                tokens.access_token().clone(),
                Some(verified.subject().clone()),
            )
        {
            let info: UserInfoClaims<OtherClaims, CoreGenderClaim> = request
                .request_async(&self.http)
                .await
                .map_err(|error| failure(&error))?;
            raylift_core::config::fill_in(&mut claims, &json!(info));
        }
        self.config.identity(&claims)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(more: &str) -> Result<OidcConfig, String> {
        OidcConfig::parse(
            format!("{{client_id: a, redirect_url: 'https://raylift.test/', {more}}}").as_bytes(),
        )
    }

    #[test]
    fn the_highest_role_of_any_group_counts_and_an_unverified_address_is_refused() {
        let config = config("issuer: 'https://id.test', groups: {all: {a: viewer, b: viewer}, leads: {a: admin}}, operator_groups: [ops]").unwrap();
        let identity = |groups: Value, verified: bool| {
            config.identity(&json!({"sub": "1", "email": "Lead@id.test", "email_verified": verified, "groups": groups}))
        };
        let lead = identity(json!(["leads", "all", "other"]), true).unwrap();
        assert_eq!(
            (&*lead.name, json!(lead.roles)),
            ("lead@id.test", json!({"a": "admin", "b": "viewer"}))
        );
        assert_eq!(
            identity(json!("ops"), true).unwrap().roles[SERVER],
            Role::Operator
        );
        assert!(identity(json!(["leads"]), false).is_err());
    }

    #[test]
    fn a_config_that_would_send_secrets_in_the_clear_or_hide_an_operator_is_refused() {
        assert!(
            config("issuer: 'http://id.test'")
                .err()
                .unwrap()
                .contains("https://")
        );
        assert!(
            config("issuer: 'https://id.test', groups: {all: {a: operator}}")
                .err()
                .unwrap()
                .contains("operator_groups")
        );
    }
}
