//! What the user typed for a cluster, and the bytes behind it.

use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use raylift_core::api::{ClusterFile, Error, ErrorKind, Result};
use raylift_core::config::DEFAULT_FILE;
use raylift_core::hash::sha256_hex;
use raylift_core::text::{closest, neutralise, quoted, shorten};
use raylift_core::yaml;
use raylift_plugin::catalog::Catalog;
use raylift_sys::{Environment, UserScope, network};

use crate::spec::FileOrigin;
use crate::store::Store;

/// What names a cluster.
#[derive(Debug, Clone)]
pub enum ClusterSource {
    File(PathBuf),
    Url(url::Url),
    /// A cluster that this machine has launched.
    Name(String),
    /// A file that a server was sent.
    Uploaded(Arc<ClusterFile>),
    /// A head and two workers on this machine.
    Default,
}

impl ClusterSource {
    pub fn is_input(&self) -> bool {
        matches!(self, Self::File(path) if path == Path::new("/dev/stdin"))
    }

    /// The whole path of a source that is a file on a disk.
    pub(crate) fn file(&self, env: &Environment) -> Option<PathBuf> {
        let Self::File(path) = self else { return None };
        let file = env.local().ok()?.working_dir.join(path).canonicalize().ok();
        file.filter(|file| file.is_file() && !file.starts_with("/dev/fd"))
    }

    /// The value of a `${env:NAME}` in it.
    pub(crate) fn variable(&self, env: &Environment, name: &str) -> Option<String> {
        match self {
            Self::Uploaded(sent) => sent.variables.get(name).cloned(),
            _ => env.variable(name),
        }
    }

    pub(crate) fn origin<'a>(
        &self,
        env: &Environment,
        variables: impl IntoIterator<Item = &'a String>,
    ) -> FileOrigin {
        let path = match self {
            Self::Uploaded(sent) => sent.path.clone(),
            Self::Url(url) => Some(network::label(url)),
            _ => self.file(env).map(|file| file.display().to_string()),
        };
        let hashed = |name: &String| {
            Some((
                name.clone(),
                sha256_hex(self.variable(env, name)?)[..16].to_owned(),
            ))
        };
        FileOrigin {
            path,
            variables: variables.into_iter().filter_map(hashed).collect(),
        }
    }

    pub(crate) fn label(&self) -> String {
        match self {
            _ if self.is_input() => "the input".into(),
            Self::File(path) => path.display().to_string(),
            Self::Url(url) => network::label(url),
            Self::Name(name) => name.clone(),
            Self::Uploaded(sent) => sent
                .label
                .as_deref()
                .map_or("the cluster file".into(), |label| {
                    shorten(&neutralise(label), 300)
                }),
            Self::Default => "the default cluster file".into(),
        }
    }
}

/// Reads a `CLUSTER` argument: a URL, a file or the name of a known cluster.
pub(crate) fn parse_source(user: &UserScope, store: &Store, typed: &str) -> Result<ClusterSource> {
    if let Some(url) = url::Url::parse(typed)
        .ok()
        .filter(|url| ["http", "https"].contains(&url.scheme()))
    {
        return Ok(ClusterSource::Url(url));
    }
    let path = user.working_dir.join(typed);
    if path.exists() && !path.is_dir() {
        return Ok(ClusterSource::File(typed.into()));
    }
    if store.record(typed)?.is_some() {
        return Ok(ClusterSource::Name(typed.to_owned()));
    }
    let known: Vec<_> = store
        .clusters()?
        .iter()
        .map(|spec| spec.config.cluster_name.to_string())
        .collect();
    let hint = match closest(typed, known.iter().map(String::as_str)) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None if known.is_empty() => {
            "give the path of a cluster file; `raylift init` writes one".into()
        }
        None => format!("the known clusters are {}", quoted(&known)),
    };
    let is_path = typed.contains('/')
        || [".yaml", ".yml", ".json"]
            .iter()
            .any(|ending| typed.ends_with(ending));
    let kind = if is_path {
        ErrorKind::Usage
    } else {
        ErrorKind::NotFound
    };
    Err(Error::new(
        kind,
        format!(
            "`{}` is neither a file nor a known cluster",
            neutralise(typed)
        ),
    )
    .hint(hint))
}

/// The bytes of a cluster file.
pub(crate) async fn read_source(catalog: &Catalog, source: &ClusterSource) -> Result<Vec<u8>> {
    let unreadable = |why: String| {
        Error::new(
            ErrorKind::Usage,
            format!("cannot read `{}`: {why}", source.label()),
        )
    };
    match (source, catalog.env.local()) {
        (ClusterSource::Uploaded(sent), _) => Ok(sent.text.clone().into()),
        (_, Err(_)) => Err(unreadable(
            "a server reads only the file that it is sent".into(),
        )),
        (ClusterSource::File(path), Ok(user)) => {
            let mut bytes = Vec::new();
            // On macOS, /dev/stdin is where the last reader left it. A pipe cannot be rewound.
            let file = std::fs::File::open(user.working_dir.join(path))
                .inspect(|mut file| drop(file.rewind()));
            let read = file.and_then(|file| {
                file.take(yaml::MAX_BYTES as u64 + 1)
                    .read_to_end(&mut bytes)
            });
            read.map(|_| bytes)
                .map_err(|error| unreadable(error.to_string()))
        }
        (ClusterSource::Url(url), _) => catalog
            .network
            .download(url, yaml::MAX_BYTES)
            .await
            .map_err(|error| unreadable(error.message.clone())),
        (ClusterSource::Default, _) => Ok(DEFAULT_FILE.into()),
        (ClusterSource::Name(_), _) => Err(unreadable("it is a cluster's name, not a file".into())),
    }
}
