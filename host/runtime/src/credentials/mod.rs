//! Finding the credentials that plugins name. This is the only module that may know a platform,
//! and only how to log in to it.

mod google;

use std::collections::BTreeMap;
use std::time::Duration;

use raylift_core::config::references::{Syntax, expand_secrets, expand_secrets_in};
use raylift_core::hash::sha256_hex;
use raylift_core::manifest::{CredentialKind, CredentialRequest};
use raylift_core::text::Secret;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::settings::Source;
use crate::{Error, ErrorKind, Launcher, Result, secrets};

/// A command's token may expire, so it is asked for again after this long.
const REUSE_FOR: Duration = Duration::from_secs(300);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(crate) struct Credential {
    pub(crate) value: Secret,
    /// Where it came from, in words.
    pub(crate) source: String,
    lasts: Duration,
    /// Asking again may give another value.
    pub(crate) renewable: bool,
    /// What goes with it in each request.
    pub(crate) headers: Vec<(&'static str, String)>,
}

/// A bare Google token lasts about an hour, which is too short for a controller to end a cluster with.
pub(crate) fn soon_expires(given: &Secret) -> bool {
    serde_json::from_str::<serde_json::Value>(given.expose()).is_ok_and(|given| given["type"] == "credentials_token")
}

/// What a cluster file gives as a credential, with its secrets filled in. A mapping comes as JSON.
pub(crate) fn expand(launcher: &Launcher, given: &Secret) -> Result<String> {
    let lookup = |name: &str| launcher.secret(name);
    let expanded = match serde_json::from_str(given.expose()) {
        Ok(mut mapping @ serde_json::Value::Object(_)) => {
            expand_secrets_in(&mut mapping, &lookup).map(|()| mapping.to_string())
        }
        _ => expand_secrets(given.expose(), Syntax::Text, lookup),
    };
    expanded.map_err(|name| secrets::missing(&name))
}

pub(crate) struct Credentials {
    launcher: Launcher,
    plugin: String,
    /// From the cluster file.
    given: BTreeMap<String, Secret>,
    found: Mutex<BTreeMap<String, (Instant, Credential)>>,
}

impl Credentials {
    pub(crate) fn new(launcher: &Launcher, plugin: &str, given: BTreeMap<String, Secret>) -> Self {
        Self { launcher: launcher.clone(), plugin: plugin.to_owned(), given, found: Mutex::default() }
    }

    pub(crate) fn is_given(&self, name: &str) -> bool {
        self.given.contains_key(name)
    }

    /// The cluster file beats the settings, which beat the manifest's variable.
    fn source(&self, name: &str, request: &CredentialRequest) -> Option<Source> {
        let configured =
            self.launcher.settings.plugins.get(&self.plugin).and_then(|settings| settings.credentials.get(name));
        configured.cloned().or_else(|| request.env.clone().map(Source::Env))
    }

    /// None for a plain token, which the settings may give for any credential.
    fn google(&self, name: &str, request: &CredentialRequest) -> Result<Option<google::Login>> {
        let given = self.given.get(name).map(|given| expand(&self.launcher, given)).transpose()?;
        let applies =
            request.kind == CredentialKind::Google && (given.is_some() || self.source(name, request).is_none());
        applies.then(|| google::Login::find(&self.launcher, given.as_deref())).transpose()
    }

    /// Tells one user's credential from another's, and is no secret.
    pub(crate) async fn identity(&self, name: &str, request: &CredentialRequest) -> Result<String> {
        match self.google(name, request)? {
            Some(login) => Ok(login.identity()),
            None => Ok(sha256_hex(self.get(name, request).await?.value.expose())),
        }
    }

    /// The account and the default project, where its kind has them.
    pub(crate) async fn describe(
        &self,
        name: &str,
        request: &CredentialRequest,
    ) -> Result<(Option<String>, Option<String>)> {
        let token = self.get(name, request).await?.value;
        match self.google(name, request)? {
            Some(login) => login.describe(&token).await,
            None if request.kind == CredentialKind::Google => {
                google::Login::of_token(&self.launcher, &token).describe(&token).await
            }
            None => Ok((None, None)),
        }
    }

    /// For a value that a server has refused. One that has been renewed since stays.
    pub(crate) async fn discard(&self, name: &str, refused: &Secret) {
        self.found.lock().await.retain(|known, (_, credential)| known != name || credential.value != *refused);
    }

    pub(crate) async fn get(&self, name: &str, request: &CredentialRequest) -> Result<Credential> {
        let mut found = self.found.lock().await;
        if let Some((_, credential)) = found.get(name).filter(|(at, credential)| at.elapsed() < credential.lasts) {
            return Ok(credential.clone());
        }
        let credential = match self.google(name, request)? {
            Some(login) => login.token().await?,
            None => self.token(name, request).await?,
        };
        self.launcher.hide(&credential.value);
        found.insert(name.to_owned(), (Instant::now(), credential.clone()));
        Ok(credential)
    }

    async fn token(&self, name: &str, request: &CredentialRequest) -> Result<Credential> {
        let renewable = !self.is_given(name) && matches!(self.source(name, request), Some(Source::Command(_)));
        let (value, source) = match (self.given.get(name), self.source(name, request)) {
            (Some(given), _) => (Some(expand(&self.launcher, given)?), "the cluster file".to_owned()),
            (None, Some(Source::Env(variable))) => {
                (self.launcher.env.variable(&variable), format!("the variable `{variable}`"))
            }
            (None, Some(Source::Secret(secret))) => (self.launcher.secret(&secret), format!("the secret `{secret}`")),
            (None, Some(Source::Command(words))) => (Some(self.run(&words).await?), "a command".to_owned()),
            (None, None) => (None, format!("`plugins.{}.credentials.{name}` in settings.yaml", self.plugin)),
        };
        let missing = || {
            Error::new(ErrorKind::NotFound, format!("the credential `{name}` is not set"))
                .hint(format!("it is read from {source}"))
        };
        let value = value
            .map(|value| Secret::new(value.trim()))
            .filter(|value| !value.expose().is_empty())
            .ok_or_else(missing)?;
        Ok(Credential { value, source, lasts: REUSE_FOR, renewable, headers: Vec::new() })
    }

    async fn run(&self, words: &[String]) -> Result<String> {
        let (program, args) = words
            .split_first()
            .ok_or_else(|| Error::new(ErrorKind::InvalidConfig, "a credential's command is empty"))?;
        let failed = |why: String| Error::new(ErrorKind::Denied, format!("cannot get a token from `{program}`: {why}"));
        let output = timeout(COMMAND_TIMEOUT, self.launcher.env.command(program).args(args).output()).await;
        match output.map_err(|_| failed("it did not end".into()))?.map_err(|error| failed(error.to_string()))? {
            output if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
            output => Err(failed(String::from_utf8_lossy(&output.stderr).trim().to_owned())),
        }
    }
}
