//! Copying files to and from a node, without losing a version. `raylift_core::transfer` makes the decisions.

mod archive;
mod download;
mod from_head;
pub mod history;
mod node_files;
mod patch;
mod pristine;
mod rsync;
mod unpacked;
mod upload;

use std::path::{Path, PathBuf};

use raylift_core::api::RunEnv;
use raylift_core::config::Config;
use raylift_core::shell::under_home;

pub use self::download::{Downloaded, Skipped};
pub(crate) use self::patch::PackedPatch;
pub use self::patch::Patched;
pub use self::pristine::pristine_directory;
pub use self::unpacked::copy_unpacked;
pub use self::upload::UploadOptions;
use super::docker;
use super::shell::Shell;
use super::spread::Spread;

/// Copies between this machine and one node.
#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    pub shell: &'a Shell,
    pub config: &'a Config,
    /// Its name in messages.
    pub node: &'a str,
    /// Where the head has the files already, the way by which a worker may get them from there.
    pub spread: Option<&'a Spread>,
    pub head_has_pristine_copy: bool,
}

impl<'a> Transfer<'a> {
    pub fn new(shell: &'a Shell, config: &'a Config) -> Self {
        Self {
            shell,
            config,
            node: "",
            spread: None,
            head_has_pristine_copy: false,
        }
    }
}

/// Where the empty path stands for `root` itself.
pub fn join(root: &Path, relative: &Path) -> PathBuf {
    if relative.as_os_str().is_empty() {
        root.to_owned()
    } else {
        root.join(relative)
    }
}

/// A node's path without `~` or a final slash, so that two spellings can be compared.
pub fn plain(path: &str) -> PathBuf {
    Path::new(under_home(path).unwrap_or(path))
        .components()
        .filter(|part| part.as_os_str() != ".")
        .collect()
}

/// The part of `path` that is below `root`. Both are plain.
pub(crate) fn relative_to<'a>(path: &'a Path, root: &Path) -> Option<&'a Path> {
    path.strip_prefix(root).ok().filter(|rest| !rest.has_root())
}

impl Transfer<'_> {
    /// The innermost mount that holds this path, and the rest of the path.
    fn mount_of(&self, remote: &str) -> Option<(&str, PathBuf)> {
        let path = plain(remote);
        let holding = self.config.file_mounts.keys().filter_map(|target| {
            relative_to(&path, &plain(target)).map(|rest| (target.as_str(), rest.to_owned()))
        });
        holding.min_by_key(|(_, rest)| rest.components().count())
    }

    /// The path for a script, and where that runs. A mount is copied on the host, where the container sees it.
    fn locate(&self, remote: &str) -> (String, RunEnv) {
        match self
            .mount_of(remote)
            .filter(|_| self.shell.container.is_some())
        {
            Some((target, rest)) => {
                let staged = docker::staging_path(self.config, target);
                (
                    join(staged.as_ref(), &rest).display().to_string(),
                    RunEnv::Host,
                )
            }
            None => (
                under_home(remote).map_or(remote.to_owned(), |rest| format!("./{rest}")),
                RunEnv::Container,
            ),
        }
    }
}
