//! Where a plugin comes from, and which of its versions will do.

use std::fmt;
use std::sync::LazyLock;

use regex_lite::Regex;
use semver::{Version, VersionReq};
use url::Url;

use crate::text::{neutralise, shorten};

/// From the OCI distribution specification.
static REFERENCE: LazyLock<Regex> = LazyLock::new(|| {
    let (host, part) = (
        r"[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-fA-F:]+\]",
        r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*",
    );
    let reference = r"(?::([A-Za-z0-9_][A-Za-z0-9._-]{0,127})|@(sha256:[0-9a-f]{64}))?";
    Regex::new(&format!(
        r"^((?:{host})(?::[0-9]{{1,5}})?)((?:/{part})*)/?{reference}$"
    ))
    .expect("the pattern is valid")
});
const MAX_BYTES: usize = 2000;

pub fn is_digest(text: &str) -> bool {
    let is_hex =
        |hex: &str| hex.len() == 64 && hex.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f'));
    text.strip_prefix("sha256:").is_some_and(is_hex)
}

fn shown(text: &str) -> String {
    shorten(&neutralise(text), 100)
}

/// A place in an OCI registry.
#[derive(Debug, Clone, PartialEq)]
pub struct Repository {
    /// With its port, if it has one.
    pub host: String,
    /// Empty for a whole registry.
    pub path: String,
}

impl Repository {
    /// `HOST/PATH`, with or without `oci://`, and its tag or digest.
    pub fn parse(text: &str) -> Result<(Self, Option<String>), String> {
        let found = REFERENCE
            .captures(text.strip_prefix("oci://").unwrap_or(text))
            .filter(|_| text.len() <= MAX_BYTES);
        let found = found.filter(|found| Url::parse(&format!("https://{}", &found[1])).is_ok());
        // It may hold a password, so it is not repeated.
        let found = found
            .ok_or("a place in a registry is `oci://HOST/PATH` in lower case, and perhaps `:TAG` or `@sha256:…`")?;
        let reference = found
            .get(3)
            .or(found.get(4))
            .map(|reference| reference.as_str().to_owned());
        Ok((
            Self {
                host: found[1].to_lowercase(),
                path: found[2].trim_start_matches('/').to_owned(),
            },
            reference,
        ))
    }

    #[must_use]
    pub fn join(&self, name: &str) -> Self {
        Self {
            host: self.host.clone(),
            path: format!("{}/{name}", self.path)
                .trim_start_matches('/')
                .to_owned(),
        }
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "oci://{}/{}", self.host, self.path)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum PluginSource {
    File(String),
    Https(Url),
    /// With a tag, or the digest of a manifest. Without, the tags are its versions.
    Oci(Repository, Option<String>),
}

impl PluginSource {
    /// A query may hold a secret, so no lock has it, and two sources could not be told apart.
    pub(crate) fn in_a_file(text: &str) -> Result<Self, String> {
        match Self::parse(text)? {
            Self::Https(url) if url.query().is_some() => {
                Err("in a cluster file, a plugin's URL cannot have a query".into())
            }
            source => Ok(source),
        }
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        match text.split_once("://").map(|(scheme, _)| scheme) {
            _ if text.is_empty() || text.len() > MAX_BYTES || text.contains(char::is_control) => {
                Err(format!(
                    "a plugin's source is one line of up to {MAX_BYTES} bytes"
                ))
            }
            None => Ok(Self::File(text.to_owned())),
            Some("oci") => match Repository::parse(text)? {
                (repository, _) if repository.path.is_empty() => {
                    Err(format!("`{repository}` names no repository"))
                }
                (repository, reference) => Ok(Self::Oci(repository, reference)),
            },
            Some("https") => match Url::parse(text) {
                Ok(url) if url.username().is_empty() && url.password().is_none() => {
                    Ok(Self::Https(url))
                }
                Ok(_) => Err(
                    "a plugin's URL may have no user or password; use a registry for a private one"
                        .into(),
                ),
                Err(error) => Err(format!("the plugin's URL is invalid: {error}")),
            },
            Some(scheme) => Err(format!(
                "a plugin comes from a file, `https://` or `oci://`, not `{}://`",
                shown(scheme)
            )),
        }
    }
}

/// Without a URL's query, which may hold a secret.
impl fmt::Display for PluginSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.fmt(f),
            Self::Https(url) => write!(
                f,
                "{}{}",
                &url[..url::Position::AfterPath],
                url.query().map_or("", |_| "?…")
            ),
            Self::Oci(repository, None) => repository.fmt(f),
            Self::Oci(repository, Some(digest)) if is_digest(digest) => {
                write!(f, "{repository}@{digest}")
            }
            Self::Oci(repository, Some(tag)) => write!(f, "{repository}:{tag}"),
        }
    }
}

/// Which versions will do. By default, any.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Requirement(Option<(String, VersionReq)>);

impl Requirement {
    /// `1.2.3` is that version and `1.2` any `1.2.x`. With an operator, it is read as Cargo reads it.
    pub fn parse(text: &str) -> Result<Self, String> {
        let is_bare = text.starts_with(|c: char| c.is_ascii_digit())
            && !text.split('.').any(|part| ["*", "x"].contains(&part));
        let read = VersionReq::parse(&format!("{}{text}", if is_bare { "=" } else { "" }));
        let wrong = |_| {
            format!(
                "`{}` is not a version such as `1.2.3`, `1.2` or `>=1.2, <2`",
                shown(text)
            )
        };
        Ok(Self(Some((text.to_owned(), read.map_err(wrong)?))))
    }

    pub fn admits(&self, version: &str) -> bool {
        Version::parse(version).is_ok_and(|version| {
            self.0
                .as_ref()
                .is_none_or(|(_, wanted)| wanted.matches(&version))
        })
    }

    /// The newest that will do. One that is not released yet must be asked for.
    pub fn best<T>(
        &self,
        all: impl IntoIterator<Item = T>,
        version: impl Fn(&T) -> String,
    ) -> Option<T> {
        let numbered = all
            .into_iter()
            .filter_map(|each| Some((Version::parse(&version(&each)).ok()?, each)));
        let fitting = numbered.filter(|(version, _)| self.admits(&version.to_string()));
        let rank =
            |version: &Version| (self.0.is_some() || version.pre.is_empty(), version.clone());
        fitting
            .max_by_key(|(version, _)| rank(version))
            .map(|(_, best)| best)
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.as_ref().map_or("*", |(typed, _)| typed).fmt(f)
    }
}

/// What a user or a cluster file asks for.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Wanted {
    /// None where the source alone says what it is.
    pub name: Option<String>,
    /// None for the registry of the settings.
    pub source: Option<PluginSource>,
    pub version: Requirement,
}
