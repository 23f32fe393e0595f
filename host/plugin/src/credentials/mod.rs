//! Finding the credentials that plugins name. This is the only module that may know a platform,
//! and only how to log in to it.

mod aws;
mod certificate;
pub mod docker;
pub(crate) mod google;
mod kube;
mod oauth2;
mod on_head;
mod program;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::references::{Syntax, expand_secrets, expand_secrets_in};
use raylift_core::grants::Permitted;
use raylift_core::hash::sha256_hex;
use raylift_core::manifest::{
    CredentialKind, CredentialRequest, Manifest, Servers, TokenFile, select,
};
use raylift_core::text::Secret;
use raylift_core::yaml;
use raylift_sys::network::{Network, Tls};
use raylift_sys::settings::{CredentialSource, Settings};
use raylift_sys::{Environment, Reporter, Scope, Secrets, files, lock, secrets};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;

/// A command's token may expire, so it is asked for again after this long.
const REUSE_FOR: Duration = Duration::from_secs(300);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);

/// By credential, which of the user's logins a cluster was launched with.
pub type Pins = BTreeMap<String, String>;

#[derive(Clone)]
pub struct Credential {
    /// Empty where a certificate is all that it takes.
    pub value: Secret,
    /// Where it came from, in words.
    pub source: String,
    lasts: Duration,
    /// Asking again may give another value.
    pub(crate) renewable: bool,
    /// What goes with it in each request.
    pub headers: Vec<(&'static str, String)>,
    /// Its own server, and how to connect to that. With an empty one it is for all the credential's hosts.
    tls: Option<(String, Tls)>,
    /// An AWS login has no value to attach. It signs.
    pub(crate) aws: Option<aws::Signer>,
}

/// Whether a cluster file's credential lasts only hours, which is too short for a controller to end a cluster with.
pub fn soon_expires(given: &Secret) -> bool {
    serde_json::from_str::<Value>(given.expose()).is_ok_and(|given| {
        given["type"] == "credentials_token" || given["aws_session_token"].is_string()
    })
}

/// Where logins are found. A user's are in files, variables and programs, and a tenant's only in its secrets.
#[derive(Clone)]
pub struct LoginSources {
    pub env: Arc<Environment>,
    pub settings: Arc<Settings>,
    pub secrets: Secrets,
    pub network: Network,
    pub reporter: Reporter,
}

impl Credential {
    /// Called for each hop and each retry.
    pub fn authorize(
        &self,
        wanted: &CredentialRequest,
        request: &mut reqwest::Request,
    ) -> Result<()> {
        if wanted.kind == CredentialKind::Certificate && request.url().scheme() != "https" {
            let message = format!(
                "a client certificate needs https, and cannot be shown to `{}`",
                request.url().origin().ascii_serialization()
            );
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        if !self.value.expose().is_empty() {
            let (name, mut value) = header(
                &wanted.header,
                &format!("{}{}", wanted.prefix, self.value.expose()),
            )?;
            value.set_sensitive(true);
            request.headers_mut().insert(name, value);
        }
        let more = self
            .headers
            .iter()
            .map(|(name, value)| header(name, value))
            .collect::<Result<HeaderMap>>()?;
        request.headers_mut().extend(more);
        Ok(())
    }

    pub(crate) fn tls_for(&self, url: &url::Url) -> Option<&Tls> {
        let (server, tls) = self.tls.as_ref()?;
        let is_its_own =
            server.is_empty() || url::Url::parse(server).ok()?.origin() == url.origin();
        (url.scheme() == "https" && is_its_own).then_some(tls)
    }
}

/// What a plugin may know of a credential.
#[derive(Default)]
pub struct Description {
    pub server: Option<String>,
    pub namespace: Option<String>,
    pub account: Option<String>,
}

/// What a cluster file gives as a credential, with its secrets filled in. A mapping comes as JSON.
pub fn expand(secrets: &Secrets, given: &Secret) -> Result<String> {
    let lookup = |name: &str| secrets.reveal(name);
    let expanded = match serde_json::from_str(given.expose()) {
        Ok(mut mapping @ Value::Object(_)) => {
            expand_secrets_in(&mut mapping, &lookup).map(|()| mapping.to_string())
        }
        _ => expand_secrets(given.expose(), Syntax::Text, lookup),
    };
    expanded.map_err(|name| secrets::missing(&name))
}

/// A server's URL, with nothing in it that could be secret.
fn address(typed: &str) -> Option<String> {
    let url = url::Url::parse(typed.trim())
        .ok()
        .filter(|url| ["http", "https"].contains(&url.scheme()))?;
    Some(format!(
        "{}{}",
        url.origin().ascii_serialization(),
        url.path().trim_end_matches('/')
    ))
}

enum Login {
    /// One that is given as text, which the settings may also do for Google.
    Token,
    Google(google::GoogleLogin),
    Kube(kube::KubeLogin),
    Aws(Box<aws::AwsLogin>),
}

pub struct Credentials {
    sources: LoginSources,
    plugin: String,
    /// The `provider` section, under that key.
    config: Value,
    /// From the cluster file.
    given: BTreeMap<String, Secret>,
    pub pins: Pins,
    pub servers: Servers,
    found: Mutex<BTreeMap<String, (Instant, Credential)>>,
    /// The values in `found`, which can be read while a login is under way.
    known: std::sync::Mutex<BTreeMap<String, Vec<Secret>>>,
    /// For each OAuth2 client: where its secret may be sent, or why it may not.
    pub(crate) token_endpoints: BTreeMap<String, Result<Permitted>>,
    /// Those that the plugin has used to list machines, and so needs on a head too.
    pub(crate) used_to_list: std::sync::Mutex<BTreeSet<String>>,
}

impl Credentials {
    /// Runs nothing. A login that cannot be read has no server, and gives its error when it is used.
    pub fn new(
        sources: LoginSources,
        manifest: &Manifest,
        config: &Value,
        given: BTreeMap<String, Secret>,
        pins: Pins,
    ) -> Self {
        let mut new = Self {
            sources,
            plugin: manifest.name.clone(),
            config: serde_json::json!({"provider": config["provider"]}),
            servers: Servers::new(),
            found: Mutex::default(),
            known: Default::default(),
            token_endpoints: BTreeMap::new(),
            used_to_list: Default::default(),
            given,
            pins,
        };
        for (name, request) in &manifest.requests.credentials {
            if request.kind == CredentialKind::Kubeconfig
                && let Ok(Login::Kube(login)) = new.login(name, request)
            {
                new.servers.insert(name.clone(), login.server);
                new.pins
                    .extend(login.context.map(|context| (name.clone(), context)));
            } else if let Ok(Some(server)) = new.server(request) {
                new.servers.insert(name.clone(), server);
            }
        }
        new
    }

    /// The cluster file's, if it has one.
    pub(crate) fn region(&self) -> Option<&str> {
        self.config["provider"]["region"].as_str()
    }

    pub fn known(&self) -> Vec<Secret> {
        lock(&self.known).values().flatten().cloned().collect()
    }

    pub(crate) fn is_given(&self, name: &str) -> bool {
        self.given.contains_key(name)
    }

    fn server(&self, request: &CredentialRequest) -> Result<Option<String>> {
        let Some(server) = &request.server else {
            return Ok(None);
        };
        let typed = match &self.sources.env.scope {
            Scope::Tenant(_) => self
                .sources
                .secrets
                .get(&server.env)?
                .map(|typed| typed.expose().to_owned()),
            Scope::User(user) => user.variable(&server.env).filter(|typed| !typed.is_empty()),
        };
        let wrong = || {
            Error::new(
                ErrorKind::Usage,
                format!("the variable `{}` is not a URL", server.env),
            )
        };
        address(typed.as_ref().unwrap_or(&server.default))
            .map(Some)
            .ok_or_else(wrong)
    }

    /// The cluster file beats the settings, which beat the manifest's variable. A tenant has a secret of that name in its place.
    fn source(&self, name: &str, request: &CredentialRequest) -> Option<CredentialSource> {
        let configured = self
            .sources
            .settings
            .plugins
            .get(&self.plugin)
            .and_then(|settings| settings.credentials.get(name));
        configured.cloned().or_else(|| {
            request
                .env
                .clone()
                .map(if self.sources.env.tenant().is_some() {
                    CredentialSource::Secret
                } else {
                    CredentialSource::Env
                })
        })
    }

    fn login(&self, name: &str, request: &CredentialRequest) -> Result<Login> {
        let given = self
            .given
            .get(name)
            .map(|given| expand(&self.sources.secrets, given))
            .transpose()?;
        Ok(match request.kind {
            CredentialKind::Google if given.is_some() || self.source(name, request).is_none() => {
                Login::Google(google::GoogleLogin::find(&self.sources, given.as_deref())?)
            }
            CredentialKind::Kubeconfig => {
                let section = request
                    .section
                    .as_ref()
                    .and_then(|path| select(&self.config, path).pop());
                let (section, pinned) = (
                    section.unwrap_or(&Value::Null),
                    self.pins.get(name).map(String::as_str),
                );
                Login::Kube(kube::KubeLogin::find(
                    &self.sources,
                    section,
                    given,
                    pinned,
                )?)
            }
            CredentialKind::Aws => {
                let region = self.config["provider"]["region"].as_str();
                let login = aws::AwsLogin::find(&self.sources, given.as_deref(), region)?;
                Login::Aws(Box::new(login))
            }
            CredentialKind::Token
            | CredentialKind::Google
            | CredentialKind::Oauth2
            | CredentialKind::Certificate => Login::Token,
        })
    }

    /// Fails where the login cannot be read, and so names no server.
    pub fn check(&self, name: &str, request: &CredentialRequest) -> Result<()> {
        self.login(name, request)
            .and_then(|_| self.server(request))
            .map(drop)
    }

    /// Tells one user's credential from another's, and is no secret.
    pub async fn identity(&self, name: &str, request: &CredentialRequest) -> Result<String> {
        Ok(match self.login(name, request)? {
            Login::Google(login) => login.identity(),
            Login::Kube(login) => login.identity(),
            Login::Aws(login) => login.identity(),
            Login::Token => {
                let server = self.servers.get(name).map_or("", String::as_str);
                let given = match request.kind {
                    CredentialKind::Oauth2 | CredentialKind::Certificate => {
                        self.token(name, request).await?
                    }
                    _ => self.get(name, request).await?,
                };
                sha256_hex(format!("{server}{}", given.value.expose()))
            }
        })
    }

    pub async fn describe(&self, name: &str, request: &CredentialRequest) -> Result<Description> {
        let token = self.get(name, request).await?.value;
        let google = match self.login(name, request)? {
            Login::Google(login) => login,
            Login::Token if request.kind == CredentialKind::Google => {
                google::GoogleLogin::of_token(&self.sources, &token)
            }
            Login::Token => {
                return Ok(Description {
                    server: self.server(request)?,
                    ..Description::default()
                });
            }
            Login::Aws(login) => {
                return Ok(Description {
                    namespace: login.region,
                    ..Description::default()
                });
            }
            Login::Kube(kube::KubeLogin {
                server, namespace, ..
            }) => {
                return Ok(Description {
                    server: Some(server),
                    namespace,
                    account: None,
                });
            }
        };
        let (account, namespace) = google.describe(&token).await?;
        Ok(Description {
            server: None,
            namespace,
            account,
        })
    }

    /// For a value that a server has refused. One that has been renewed since stays.
    pub(crate) async fn discard(&self, name: &str, refused: &Secret) {
        kube::forget_issued(refused);
        oauth2::forget_issued(refused);
        self.found
            .lock()
            .await
            .retain(|known, (_, credential)| known != name || credential.value != *refused);
    }

    /// To a plugin, `not-found` from a request means that a machine is gone. A login that is missing must not read so.
    pub(crate) async fn for_request(
        &self,
        name: &str,
        request: &CredentialRequest,
    ) -> Result<Credential> {
        self.get(name, request).await.map_err(|mut error| {
            if error.kind == ErrorKind::NotFound {
                error.kind = ErrorKind::Denied;
            }
            error
        })
    }

    pub async fn get(&self, name: &str, request: &CredentialRequest) -> Result<Credential> {
        let mut found = self.found.lock().await;
        if let Some((_, credential)) = found
            .get(name)
            .filter(|(at, credential)| at.elapsed() < credential.lasts)
            .filter(|(_, credential)| {
                credential
                    .aws
                    .as_ref()
                    .is_none_or(|aws| aws.keys.are_fresh())
            })
        {
            return Ok(credential.clone());
        }
        let mut sent = Vec::new();
        let credential = match self.login(name, request)? {
            Login::Google(login) => login.token().await?,
            Login::Kube(login) => login.credential(&self.sources).await?,
            Login::Aws(login) => Box::pin(login.credential()).await?,
            Login::Token => {
                let given = self.token(name, request).await?;
                self.sources.reporter.hide(&given.value);
                Box::pin(self.log_in(name, request, given, &mut sent)).await?
            }
        };
        self.sources.reporter.hide(&credential.value);
        let session_token = credential
            .aws
            .as_ref()
            .and_then(|aws| aws.keys.session_token.as_ref());
        sent.push(session_token.unwrap_or(&credential.value).clone());
        lock(&self.known).insert(name.to_owned(), sent);
        found.insert(name.to_owned(), (Instant::now(), credential.clone()));
        Ok(credential)
    }

    /// Turns the text that the user has given into what requests carry. `sent` gets the secrets that a server has seen.
    async fn log_in(
        &self,
        name: &str,
        request: &CredentialRequest,
        given: Credential,
        sent: &mut Vec<Secret>,
    ) -> Result<Credential> {
        if let Some(endpoint) = self.token_endpoints.get(name) {
            let client = oauth2::Client::read(&given)?;
            sent.extend(client.secrets());
            sent.iter()
                .for_each(|secret| self.sources.reporter.hide(secret));
            let (value, lasts) = client
                .token(&self.sources, request, &endpoint.clone()?)
                .await?;
            return Ok(Credential {
                value,
                lasts,
                renewable: true,
                ..given
            });
        } else if request.kind != CredentialKind::Certificate {
            return Ok(given);
        }
        let tls = certificate::read(&given)?;
        tls.identity
            .iter()
            .for_each(|(_, key)| self.sources.reporter.hide(key));
        Ok(Credential {
            value: Secret::new(""),
            tls: Some((String::new(), tls)),
            renewable: false,
            ..given
        })
    }

    async fn token(&self, name: &str, request: &CredentialRequest) -> Result<Credential> {
        let renewable = !self.is_given(name)
            && matches!(
                self.source(name, request),
                Some(CredentialSource::Command(_))
            );
        let (mut value, mut source) = match (self.given.get(name), self.source(name, request)) {
            (Some(given), _) => (
                Some(expand(&self.sources.secrets, given)?),
                "the cluster file".to_owned(),
            ),
            (None, Some(CredentialSource::Env(variable))) => (
                self.sources.env.variable(&variable),
                format!("the variable `{variable}`"),
            ),
            (None, Some(CredentialSource::Secret(secret))) => (
                self.sources.secrets.reveal(&secret),
                format!("the secret `{secret}`"),
            ),
            (None, Some(CredentialSource::Command(words))) => {
                (Some(self.run(&words).await?), "a command".to_owned())
            }
            (None, None) if self.sources.env.tenant().is_some() => {
                (None, "the cluster file".to_owned())
            }
            (None, None) => (
                None,
                format!(
                    "`plugins.{}.credentials.{name}` in settings.yaml",
                    self.plugin
                ),
            ),
        };
        if let Some(file) = request.file.as_ref().filter(|_| {
            value.as_ref().is_none_or(String::is_empty) && self.sources.env.local().is_ok()
        }) {
            value = self.read(file)?;
            source = if value.is_some() {
                format!("`{}`", file.path)
            } else {
                format!("{source}, or else `{}`", file.path)
            };
        }
        let missing = || {
            Error::new(
                ErrorKind::NotFound,
                format!("the credential `{name}` is not set"),
            )
            .hint(format!("it is read from {source}"))
        };
        let value = value
            .map(|value| Secret::new(value.trim()))
            .filter(|value| !value.expose().is_empty())
            .ok_or_else(missing)?;
        Ok(Credential {
            value,
            source,
            lasts: REUSE_FOR,
            renewable,
            headers: Vec::new(),
            tls: None,
            aws: None,
        })
    }

    fn read(&self, TokenFile { path, key }: &TokenFile) -> Result<Option<String>> {
        let Some(bytes) = files::optional(fs_err::read(self.sources.env.local()?.resolve(path)))?
        else {
            return Ok(None);
        };
        let file = yaml::decode(&bytes)
            .ok()
            .and_then(|text| serde_json::from_str::<Value>(&text).ok());
        let wrong = || {
            Error::new(
                ErrorKind::Denied,
                format!("`{path}` is not JSON with a `{key}`"),
            )
            .hint("log in again")
        };
        file.and_then(|file| file[key].as_str().map(str::to_owned))
            .map(Some)
            .ok_or_else(wrong)
    }

    async fn run(&self, words: &[String]) -> Result<String> {
        let (program, args) = words.split_first().ok_or_else(|| {
            Error::new(ErrorKind::InvalidConfig, "a credential's command is empty")
        })?;
        let mut command = self.sources.env.local()?.command(program);
        command.args(args);
        program::output_of(&self.sources.reporter, program, command).await
    }
}

/// With these a request could speak to another host, or be read as two.
const HOST_HEADERS: [&str; 6] = [
    "host",
    "content-length",
    "transfer-encoding",
    "connection",
    "upgrade",
    "proxy-authorization",
];

pub fn header(name: &str, value: &str) -> Result<(HeaderName, HeaderValue)> {
    let refused = || {
        Error::new(
            ErrorKind::Denied,
            format!("may not send the header `{name}` with that value"),
        )
    };
    let parsed = HeaderName::try_from(name)
        .ok()
        .filter(|name| !HOST_HEADERS.contains(&name.as_str()));
    parsed
        .zip(HeaderValue::try_from(value).ok())
        .ok_or_else(refused)
}
