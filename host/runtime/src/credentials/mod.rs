//! Finding the credentials that plugins name. This is the only module that may know a platform,
//! and only how to log in to it.

use std::collections::BTreeMap;
use std::time::Duration;

use raylift_core::config::references::{Syntax, expand_secrets};
use raylift_core::manifest::CredentialRequest;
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

    pub(crate) async fn get(&self, name: &str, request: &CredentialRequest) -> Result<Credential> {
        let mut found = self.found.lock().await;
        if let Some((_, credential)) = found.get(name).filter(|(at, _)| at.elapsed() < REUSE_FOR) {
            return Ok(credential.clone());
        }
        let (value, source) = match (self.given.get(name), self.source(name, request)) {
            (Some(given), _) => {
                let value = expand_secrets(given.expose(), Syntax::Text, |secret| self.launcher.secret(secret));
                (Some(value.map_err(|secret| secrets::missing(&secret))?), "the cluster file".to_owned())
            }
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
        self.launcher.hide(&value);
        let credential = Credential { value, source };
        found.insert(name.to_owned(), (Instant::now(), credential.clone()));
        Ok(credential)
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
