//! Deciding what a copy may change, by comparing three versions of each file: the local one, the
//! node's, and the one that raylift last uploaded.
//!
//! Paths are relative to the directory that is copied. The empty path stands for a single file.

mod download;
mod patch;
mod record;
#[cfg(test)]
mod tests;
mod upload;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::download::{Download, DownloadInput, SkipReason};
pub use self::patch::{NodeChanges, Patch};
pub use self::record::{Content, Entry, UploadRecord, is_inside};
pub use self::upload::{Upload, UploadInput};

/// What is at each path on one side. A path that does not exist is left out.
pub type Contents = BTreeMap<PathBuf, Content>;

/// How long a node keeps the files that a copy has moved out of the way.
pub const TRASH_DAYS: u32 = 7;
pub const TRASH_DIRECTORY: &str = "~/.local/state/raylift/trash";

/// A file whose version on the node is not simply replaced by the local one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct FileChange {
    pub action: FileAction,
    /// The path on the node.
    pub path: String,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum FileAction {
    /// Both sides changed it. The node's version goes to the trash, and the local one replaces it.
    Save,
    /// It was deleted locally, so it goes to the trash.
    Trash,
    /// Only the node changed it, so it stays.
    Keep,
}

impl FileAction {
    pub fn explain(self) -> String {
        let trash = format!("`{TRASH_DIRECTORY}` for {TRASH_DAYS} days");
        match self {
            Self::Save => format!("the node has another version, which is saved in {trash}"),
            Self::Trash => format!("deleted here, so it is moved to {trash}"),
            Self::Keep => "changed only on the node, so it is kept".to_owned(),
        }
    }
}

/// The `.git` directory that holds this path, or that it is.
fn repository_of(path: &Path) -> Option<&Path> {
    path.ancestors()
        .filter(|above| above.ends_with(".git"))
        .last()
}

/// Git rewrites its index even for `git status`. Staging a change also adds an object, which does count.
fn is_git_index(path: &Path) -> bool {
    path.ends_with("index")
}

/// What `git fetch` writes. A commit also changes a branch or `HEAD`.
fn is_fetched(in_repository: &Path) -> bool {
    ["FETCH_HEAD", "objects", "refs/remotes", "logs"]
        .iter()
        .any(|part| in_repository.starts_with(part))
}

/// The entries at and below `root`.
fn below<'a, T>(
    map: &'a BTreeMap<PathBuf, T>,
    root: &'a Path,
) -> impl Iterator<Item = (&'a PathBuf, &'a T)> {
    map.range(root.to_owned()..)
        .take_while(move |(path, _)| path.starts_with(root))
}
