//! What a download may overwrite.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::{Content, Contents, UploadRecord, below, is_git_index, repository_of};

pub struct DownloadInput<'a> {
    pub node: &'a Contents,
    /// What is here at the same paths, and all that is in their repositories.
    pub local: &'a Contents,
    pub record: &'a UploadRecord,
    /// The version that a download last put at a local path.
    pub downloaded: &'a Contents,
    /// Whether an uploaded file that is missing here was deleted on purpose.
    pub respects_deletions: bool,
    pub overwrites: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SkipReason {
    ChangedLocally,
    DeletedLocally,
    /// One side has a directory where the other has something else.
    DifferentKind,
}

impl SkipReason {
    pub fn explain(self) -> &'static str {
        match self {
            Self::ChangedLocally => "it has changed here, or came from somewhere else",
            Self::DeletedLocally => "it was deleted here",
            Self::DifferentKind => "it is a directory on only one side",
        }
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Download {
    pub fetch: Vec<PathBuf>,
    /// Files of a repository that is replaced as a whole, which the node's repository does not have.
    pub remove: Vec<PathBuf>,
    /// The files to tell the user of. A repository counts as one.
    pub copied: Vec<PathBuf>,
    pub skipped: Vec<(PathBuf, SkipReason)>,
}

impl DownloadInput<'_> {
    /// The node's `.git` directories that have files.
    pub fn repositories(node: &Contents) -> BTreeSet<&Path> {
        let files = node
            .iter()
            .filter(|(_, content)| **content != Content::Directory);
        files
            .filter_map(|(path, _)| repository_of(path).filter(|root| root != path))
            .collect()
    }

    /// Whether this local version is only a copy of one that a node was given or has made.
    fn is_copy(&self, path: &Path, here: &Content) -> bool {
        self.record.has(path, here) || self.downloaded.get(path) == Some(here)
    }

    pub fn plan(&self) -> Download {
        let (mut download, repositories) = (Download::default(), Self::repositories(self.node));
        let mut blocked = BTreeSet::new();
        for (path, there) in self.node {
            if path.ancestors().any(|above| blocked.contains(above)) {
                continue;
            }
            let (here, is_directory) = (self.local.get(path), *there == Content::Directory);
            let is_upload = self.record.has(path, there) && !self.overwrites;
            let skip = match here {
                Some(here) if is_directory != (*here == Content::Directory) => {
                    Some(SkipReason::DifferentKind)
                }
                _ if repositories.contains(path.as_path()) => {
                    self.plan_repository(path, &mut download);
                    blocked.insert(path.as_path());
                    continue;
                }
                Some(here) if here == there && *here != Content::Unread => continue,
                // Any file in it brings the directory back.
                None if is_upload && self.respects_deletions && is_directory => continue,
                None if is_upload && self.respects_deletions => Some(SkipReason::DeletedLocally),
                Some(here) if !self.overwrites && (is_upload || !self.is_copy(path, here)) => {
                    Some(SkipReason::ChangedLocally)
                }
                _ => None,
            };
            if let Some(reason) = skip {
                download.skipped.push((path.clone(), reason));
                blocked.insert(path.as_path());
            } else {
                download.fetch.push(path.clone());
                download
                    .copied
                    .extend((!is_directory).then(|| path.clone()));
            }
        }
        download
    }

    /// A repository is kept or replaced as a whole, since a mixture of two is neither.
    fn plan_repository(&self, root: &Path, download: &mut Download) {
        let counts = |(path, content): &(&PathBuf, &Content)| {
            **content != Content::Directory && !is_git_index(path)
        };
        let files = |side| below(side, root).filter(counts);
        if files(self.local).eq(files(self.node)) {
            return;
        }
        let is_upload = self.record.has_repository(below(self.node, root));
        let skip = match files(self.local).next() {
            _ if self.overwrites => None,
            None => (is_upload && self.respects_deletions).then_some(SkipReason::DeletedLocally),
            Some(_) => {
                let is_copy = files(self.local).all(|(path, here)| self.is_copy(path, here));
                (is_upload || !is_copy).then_some(SkipReason::ChangedLocally)
            }
        };
        if let Some(reason) = skip {
            return download.skipped.push((root.to_owned(), reason));
        }
        let differing =
            below(self.node, root).filter(|(path, there)| self.local.get(*path) != Some(there));
        download
            .fetch
            .extend(differing.map(|(path, _)| path.clone()));
        let extra = files(self.local).filter(|(path, _)| !self.node.contains_key(*path));
        download.remove.extend(extra.map(|(path, _)| path.clone()));
        download.copied.push(root.to_owned());
    }
}
