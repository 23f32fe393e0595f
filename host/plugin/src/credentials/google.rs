//! Logging in to Google: finding a credential, and trading it for access tokens.
//!
//! The crates for this read the process's own variables and have fixed addresses, and the library
//! must be handed both.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use data_encoding::BASE64URL_NOPAD;
use raylift_core::api::{Error, ErrorKind, Result, chain};
use raylift_core::hash::digest;
use raylift_core::text::{Secret, shorten};
use raylift_sys::{Scope, files, secrets};
use reqwest::{Method, RequestBuilder};
use rustls::SignatureScheme;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};

use super::{Credential, LoginSources};

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const LOG_IN: &str = "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS to a service account's key file";
/// A token is renewed this long before it would expire.
const MARGIN: Duration = Duration::from_secs(120);
const MAX_REPLY_BYTES: usize = 1 << 20;

enum GoogleSource {
    Token(Secret),
    /// As in a file of application default credentials.
    Document(Value),
    /// The server's address.
    Metadata(String),
}

pub(super) struct GoogleLogin {
    sources: LoginSources,
    source: GoogleSource,
    /// Where it came from, in words.
    origin: String,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn wrong(origin: &str, problem: &str) -> Error {
    Error::new(
        ErrorKind::InvalidConfig,
        format!("cannot use the Google credential from {origin}: {problem}"),
    )
}

/// The error has only the place, since the text around it is secret.
fn parse(origin: &str, bytes: &[u8]) -> Result<Value> {
    let text =
        raylift_core::yaml::decode(bytes).map_err(|problem| wrong(origin, &problem.message))?;
    serde_json::from_str(&text)
        .map_err(|error| wrong(origin, &format!("it is not JSON, at line {}", error.line())))
}

/// Only a machine of Google's has the server. Elsewhere its address may be anyone's.
fn is_on_google() -> bool {
    std::fs::read_to_string("/sys/class/dmi/id/product_name")
        .is_ok_and(|name| name.starts_with("Google"))
}

fn form(request: RequestBuilder, pairs: &[(&str, &str)]) -> RequestBuilder {
    let body = url::form_urlencoded::Serializer::new(String::new())
        .extend_pairs(pairs)
        .finish();
    request
        .header("content-type", "application/x-www-form-urlencoded")
        .body(body)
}

impl GoogleLogin {
    /// `given` is the cluster file's `gcp_credentials`. Without it, the order is Google's own.
    pub(super) fn find(sources: &LoginSources, given: Option<&str>) -> Result<Self> {
        let (source, origin) = given.map_or_else(|| Self::ambient(sources), Self::given)?;
        if let GoogleSource::Document(document) = &source {
            let keys = ["private_key", "refresh_token", "client_secret"];
            let values = [document, &document["source_credentials"]]
                .into_iter()
                .flat_map(|part| keys.map(|key| part[key].as_str()));
            values
                .flatten()
                .for_each(|value| sources.reporter.hide(&Secret::new(value)));
        }
        Ok(Self {
            sources: sources.clone(),
            source,
            origin,
        })
    }

    pub(super) fn of_token(sources: &LoginSources, token: &Secret) -> Self {
        Self {
            sources: sources.clone(),
            source: GoogleSource::Token(token.clone()),
            origin: "the settings".into(),
        }
    }

    fn given(given: &str) -> Result<(GoogleSource, String)> {
        let origin = "the cluster file";
        let section = serde_json::from_str::<Value>(given).unwrap_or_default();
        let source = match (text(&section["type"]), &section["credentials"]) {
            ("credentials_token", Value::String(token)) => {
                GoogleSource::Token(Secret::new(token.trim()))
            }
            ("service_account", key @ (Value::String(_) | Value::Object(_))) => {
                let mut key = key
                    .as_str()
                    .map_or_else(|| Ok(key.clone()), |key| parse(origin, key.as_bytes()))?;
                // Other types read local files, and a file chooses no address to which this machine connects.
                let fields = key
                    .as_object_mut()
                    .ok_or_else(|| wrong(origin, "it is not a service account's key"))?;
                fields.insert("type".into(), "service_account".into());
                fields.shift_remove("token_uri");
                GoogleSource::Document(key)
            }
            _ => {
                return Err(wrong(
                    origin,
                    "it needs `credentials`, and a `type` of `service_account` or `credentials_token`",
                ));
            }
        };
        Ok((source, origin.into()))
    }

    /// It has only keys that name no file and no address.
    fn of_tenant(sources: &LoginSources) -> Result<(GoogleSource, String)> {
        let (name, origin) = ("GOOGLE_APPLICATION_CREDENTIALS", "the tenant's secret");
        let stored = sources
            .secrets
            .get(name)?
            .ok_or_else(|| secrets::missing(name))?;
        let document = parse(origin, stored.expose().as_bytes())?;
        if !["service_account", "authorized_user"].contains(&text(&document["type"])) {
            return Err(wrong(
                origin,
                "a server takes only the types `service_account` and `authorized_user`",
            ));
        }
        let keys = "type project_id quota_project_id private_key private_key_id client_email client_id client_secret refresh_token";
        let kept = keys
            .split(' ')
            .filter_map(|key| Some((key.to_owned(), document.get(key)?.clone())));
        Ok((
            GoogleSource::Document(Value::Object(kept.collect())),
            origin.into(),
        ))
    }

    fn ambient(sources: &LoginSources) -> Result<(GoogleSource, String)> {
        let user = match &sources.env.scope {
            Scope::User(user) => user,
            Scope::Tenant(_) => return Self::of_tenant(sources),
        };
        let variable = |name| user.variable(name).filter(|value| !value.is_empty());
        if let Some(path) = variable("GOOGLE_APPLICATION_CREDENTIALS") {
            let origin = format!("`{path}` (GOOGLE_APPLICATION_CREDENTIALS)");
            let bytes = std::fs::read(user.resolve(&path))
                .map_err(|error| wrong(&origin, &error.to_string()))?;
            return Ok((GoogleSource::Document(parse(&origin, &bytes)?), origin));
        }
        let directory =
            user.resolve(&variable("CLOUDSDK_CONFIG").unwrap_or("~/.config/gcloud".into()));
        let path = directory.join("application_default_credentials.json");
        if let Some(bytes) = files::optional(fs_err::read(&path))? {
            let origin = format!("`{}`", path.display());
            return Ok((GoogleSource::Document(parse(&origin, &bytes)?), origin));
        }
        match variable("GCE_METADATA_HOST")
            .or_else(|| is_on_google().then(|| "169.254.169.254".into()))
        {
            Some(host) => Ok((
                GoogleSource::Metadata(host),
                "this machine's service account".into(),
            )),
            None => {
                Err(Error::new(ErrorKind::NotFound, "you are not logged in to Google").hint(LOG_IN))
            }
        }
    }

    /// The same for as long as the login is, and found without a request.
    pub(super) fn identity(&self) -> String {
        digest(&match &self.source {
            GoogleSource::Token(token) => json!(token.expose()),
            GoogleSource::Document(document) => document.clone(),
            GoogleSource::Metadata(host) => json!([host, self.sources.env.hostname]),
        })
    }

    fn oauth(&self, document: &Value, path: &str) -> String {
        let named = || {
            Some(format!(
                "{}/{path}",
                text(&document["token_uri"]).strip_suffix("/token")?
            ))
        };
        let overridden = self
            .sources
            .env
            .google_oauth_url()
            .map(|root| format!("{}/{path}", root.trim_end_matches('/')));
        overridden
            .or_else(named)
            .unwrap_or(format!("https://oauth2.googleapis.com/{path}"))
    }

    fn request(&self, method: Method, address: &str) -> Result<RequestBuilder> {
        let url = url::Url::parse(address).map_err(|error| {
            wrong(
                &self.origin,
                &format!("an address in it is invalid: {error}"),
            )
        })?;
        let client = self.sources.network.client_builder(&url)?.build();
        Ok(client
            .map_err(|error| Error::new(ErrorKind::Local, chain(&error)))?
            .request(method, url))
    }

    fn metadata(&self, host: &str, path: &str) -> Result<RequestBuilder> {
        Ok(self
            .request(
                Method::GET,
                &format!("http://{host}/computeMetadata/v1/{path}"),
            )?
            .header("Metadata-Flavor", "Google"))
    }

    /// A reply that is not JSON is given as text.
    async fn send(&self, request: RequestBuilder) -> Result<Value> {
        let silent = |error: reqwest::Error| {
            Error::new(
                ErrorKind::Transient,
                format!("cannot log in to Google: {}", chain(&error.without_url())),
            )
        };
        let (mut response, mut bytes) = (request.send().await.map_err(silent)?, Vec::new());
        while let Some(chunk) = response
            .chunk()
            .await
            .map_err(silent)?
            .filter(|_| bytes.len() < MAX_REPLY_BYTES)
        {
            bytes.extend_from_slice(&chunk);
        }
        let reply: Value = serde_json::from_slice(&bytes)
            .unwrap_or_else(|_| String::from_utf8_lossy(&bytes).trim().into());
        let status = response.status();
        if status.is_success() {
            return Ok(reply);
        }
        let words = [
            &reply["error_description"],
            &reply["error"]["message"],
            &reply["error"],
            &reply,
        ]
        .into_iter()
        .find_map(Value::as_str);
        let words = shorten(&self.sources.reporter.clean(words.unwrap_or_default()), 300);
        let message = format!(
            "Google does not accept the login from {}: {words} (HTTP {})",
            self.origin,
            status.as_u16()
        );
        Err(match status.as_u16() {
            429 | 500.. => Error::new(ErrorKind::Transient, message),
            _ => Error::new(ErrorKind::Denied, message).hint(LOG_IN),
        })
    }

    fn assertion(&self, key: &Value, audience: &str) -> Result<String> {
        let unusable = || {
            wrong(
                &self.origin,
                "it needs a `client_email`, and an RSA `private_key` in PEM form",
            )
        };
        let der = PrivateKeyDer::from_pem_slice(text(&key["private_key"]).as_bytes())
            .map_err(|_| unusable())?;
        let signer = rustls::crypto::ring::sign::any_supported_type(&der).ok();
        let signer = signer
            .and_then(|signer| signer.choose_scheme(&[SignatureScheme::RSA_PKCS1_SHA256]))
            .ok_or_else(unusable)?;
        let now = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs();
        let issuer = key["client_email"].as_str().ok_or_else(unusable)?;
        let header = json!({"alg": "RS256", "typ": "JWT", "kid": key["private_key_id"]});
        let claims =
            json!({"iss": issuer, "scope": SCOPE, "aud": audience, "iat": now, "exp": now + 3600});
        let signed = [header, claims]
            .map(|part| BASE64URL_NOPAD.encode(part.to_string().as_bytes()))
            .join(".");
        Ok(format!(
            "{signed}.{}",
            BASE64URL_NOPAD.encode(&signer.sign(signed.as_bytes()).map_err(|_| unusable())?)
        ))
    }

    /// The token of another identity provider, as workload identity federation has it.
    async fn subject_token(&self, source: &Value) -> Result<String> {
        let found = match (source["file"].as_str(), source["url"].as_str()) {
            (Some(path), _) => fs_err::read_to_string(self.sources.env.local()?.resolve(path))
                .map(|text| serde_json::from_str(&text).unwrap_or(text.trim().into()))?,
            (_, Some(url)) if source["environment_id"].is_null() => {
                let headers = source["headers"].as_object().into_iter().flatten();
                self.send(
                    headers.fold(self.request(Method::GET, url)?, |request, (name, value)| {
                        request.header(name, text(value))
                    }),
                )
                .await?
            }
            _ => {
                return Err(wrong(
                    &self.origin,
                    "only a `credential_source` with a `file` or a `url` is supported",
                ));
            }
        };
        Ok(text(
            source["format"]["subject_token_field_name"]
                .as_str()
                .map_or(&found, |field| &found[field]),
        )
        .to_owned())
    }

    async fn exchange(&self, document: &Value) -> Result<Value> {
        let (field, address) = (|key| text(&document[key]), self.oauth(document, "token"));
        let request = match field("type") {
            "service_account" => {
                // The audience is Google's own name for the endpoint, by whichever way it is reached.
                let assertion = self.assertion(document, "https://oauth2.googleapis.com/token")?;
                form(
                    self.request(Method::POST, &address)?,
                    &[
                        ("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"),
                        ("assertion", &assertion),
                    ],
                )
            }
            "authorized_user" => {
                let [id, secret, token] =
                    ["client_id", "client_secret", "refresh_token"].map(|key| (key, field(key)));
                form(
                    self.request(Method::POST, &address)?,
                    &[("grant_type", "refresh_token"), id, secret, token],
                )
            }
            "external_account" => {
                let subject = self.subject_token(&document["credential_source"]).await?;
                self.sources.reporter.hide(&Secret::new(&subject));
                let pairs = [
                    (
                        "grant_type",
                        "urn:ietf:params:oauth:grant-type:token-exchange",
                    ),
                    (
                        "requested_token_type",
                        "urn:ietf:params:oauth:token-type:access_token",
                    ),
                    ("audience", field("audience")),
                    ("scope", SCOPE),
                    ("subject_token", &subject),
                    ("subject_token_type", field("subject_token_type")),
                ];
                form(self.request(Method::POST, field("token_url"))?, &pairs)
            }
            other => {
                return Err(wrong(
                    &self.origin,
                    &format!("its type `{}` is not supported", shorten(other, 40)),
                )
                .hint(LOG_IN));
            }
        };
        self.send(request).await
    }

    pub(super) async fn token(&self) -> Result<Credential> {
        let (reply, document) = match &self.source {
            GoogleSource::Token(token) => (json!({"access_token": token.expose()}), &Value::Null),
            GoogleSource::Metadata(host) => (
                self.send(self.metadata(host, "instance/service-accounts/default/token")?)
                    .await?,
                &Value::Null,
            ),
            GoogleSource::Document(document) => (
                self.exchange(document.get("source_credentials").unwrap_or(document))
                    .await?,
                document,
            ),
        };
        let (mut token, mut seconds) = (
            Secret::new(text(&reply["access_token"])),
            reply["expires_in"].as_u64().unwrap_or(3600),
        );
        self.sources.reporter.hide(&token);
        if let Some(address) = document["service_account_impersonation_url"].as_str() {
            let body =
                json!({"scope": [SCOPE], "lifetime": "3600s", "delegates": document["delegates"]})
                    .to_string();
            let request = self
                .request(Method::POST, address)?
                .bearer_auth(token.expose())
                .header("content-type", "application/json");
            (token, seconds) = (
                Secret::new(text(&self.send(request.body(body)).await?["accessToken"])),
                3600,
            );
        }
        let lasts = Duration::from_secs(seconds.min(24 * 3600));
        Ok(Credential {
            value: token,
            source: self.origin.clone(),
            lasts: lasts.saturating_sub(MARGIN).max(lasts / 2),
            renewable: !matches!(self.source, GoogleSource::Token(_)),
            headers: document["quota_project_id"]
                .as_str()
                .map(|project| ("x-goog-user-project", project.to_owned()))
                .into_iter()
                .collect(),
            tls: None,
            aws: None,
        })
    }

    /// Who it is, and its own project.
    pub(super) async fn describe(
        &self,
        token: &Secret,
    ) -> Result<(Option<String>, Option<String>)> {
        let owned = |value: &Value| {
            value
                .as_str()
                .filter(|text| !text.is_empty())
                .map(str::to_owned)
        };
        let document = match &self.source {
            GoogleSource::Metadata(host) => {
                let ask = async |path| self.send(self.metadata(host, path)?).await;
                let (email, project) = tokio::try_join!(
                    ask("instance/service-accounts/default/email"),
                    ask("project/project-id")
                )?;
                return Ok((owned(&email), owned(&project)));
            }
            GoogleSource::Document(document) => document,
            GoogleSource::Token(_) => &Value::Null,
        };
        let impersonated = text(&document["service_account_impersonation_url"])
            .rsplit('/')
            .next()
            .and_then(|last| last.split_once(':'));
        let mut account = impersonated
            .map(|(email, _)| email.to_owned())
            .or(owned(&document["client_email"]))
            .or(owned(&document["account"]));
        if account.is_none() && document["type"] != "external_account" {
            let request = form(
                self.request(Method::POST, &self.oauth(document, "tokeninfo"))?,
                &[("access_token", token.expose())],
            );
            account = owned(&self.send(request).await?["email"]);
        }
        // Without one every user would be the SSH user, and so the same.
        Ok((
            account.or(Some(format!(
                "{}@{}",
                self.sources.env.user, self.sources.env.hostname
            ))),
            owned(&document["project_id"]).or(owned(&document["quota_project_id"])),
        ))
    }
}
