//! What the user typed for a cluster, and the bytes behind it.

use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use raylift_core::config::DEFAULT_FILE;
use raylift_core::text::{closest, neutralise, quoted, shorten};
use raylift_core::yaml;

use super::ClusterFile;
use crate::{Error, ErrorKind, Launcher, Result, network};

/// What names a cluster.
#[derive(Debug, Clone)]
pub enum ClusterSource {
    File(PathBuf),
    Url(url::Url),
    /// A cluster that this computer has launched.
    Name(String),
    /// A file that a server was sent.
    Uploaded(Arc<ClusterFile>),
    /// A head and two workers on this computer.
    Default,
}

impl ClusterSource {
    pub fn is_input(&self) -> bool {
        matches!(self, Self::File(path) if path == Path::new("/dev/stdin"))
    }

    pub(super) fn label(&self) -> String {
        match self {
            _ if self.is_input() => "the input".into(),
            Self::File(path) => path.display().to_string(),
            Self::Url(url) => network::label(url),
            Self::Name(name) => name.clone(),
            Self::Uploaded(sent) => {
                sent.label.as_deref().map_or("the cluster file".into(), |label| shorten(&neutralise(label), 300))
            }
            Self::Default => "the default cluster file".into(),
        }
    }
}

impl Launcher {
    /// Reads a `CLUSTER` argument: a URL, a file or the name of a known cluster.
    pub fn source(&self, typed: &str) -> Result<ClusterSource> {
        if let Some(url) = url::Url::parse(typed).ok().filter(|url| ["http", "https"].contains(&url.scheme())) {
            return Ok(ClusterSource::Url(url));
        }
        let path = self.env.working_dir.join(typed);
        if path.exists() && !path.is_dir() {
            return Ok(ClusterSource::File(typed.into()));
        }
        if self.store.record(typed)?.is_some() {
            return Ok(ClusterSource::Name(typed.to_owned()));
        }
        let known: Vec<_> = self.store.clusters()?.iter().map(|spec| spec.config.cluster_name.to_string()).collect();
        let hint = match closest(typed, known.iter().map(String::as_str)) {
            Some(meant) => format!("did you mean `{meant}`?"),
            None if known.is_empty() => "give the path of a cluster file; `raylift init` writes one".into(),
            None => format!("the known clusters are {}", quoted(&known)),
        };
        let is_path = typed.contains('/') || [".yaml", ".yml", ".json"].iter().any(|ending| typed.ends_with(ending));
        let kind = if is_path { ErrorKind::Usage } else { ErrorKind::NotFound };
        Err(Error::new(kind, format!("`{}` is neither a file nor a known cluster", neutralise(typed))).hint(hint))
    }

    pub(super) async fn read(&self, source: &ClusterSource) -> Result<Vec<u8>> {
        let unreadable = |why: String| Error::new(ErrorKind::Usage, format!("cannot read `{}`: {why}", source.label()));
        match source {
            ClusterSource::Uploaded(sent) => Ok(sent.text.clone().into()),
            _ if self.env.confined => Err(unreadable("a server reads only the file that it is sent".into())),
            ClusterSource::File(path) => {
                let mut bytes = Vec::new();
                let file = std::fs::File::open(self.env.working_dir.join(path));
                // On macOS, /dev/stdin is where the last reader left it. A pipe cannot be rewound.
                file.inspect(|mut file| drop(file.rewind()))
                    .and_then(|file| file.take(yaml::MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
                    .map_err(|error| unreadable(error.to_string()))?;
                Ok(bytes)
            }
            ClusterSource::Url(url) => {
                self.download(url, yaml::MAX_BYTES).await.map_err(|error| unreadable(error.message.clone()))
            }
            ClusterSource::Default => Ok(DEFAULT_FILE.into()),
            ClusterSource::Name(_) => Err(unreadable("it is a cluster's name, not a file".into())),
        }
    }

    /// The whole path of a source that is a file on a disk.
    pub(super) fn file_of(&self, source: &ClusterSource) -> Option<PathBuf> {
        let ClusterSource::File(path) = source else { return None };
        let file = self.env.working_dir.join(path).canonicalize().ok();
        file.filter(|file| file.is_file() && !file.starts_with("/dev/fd"))
    }
}
