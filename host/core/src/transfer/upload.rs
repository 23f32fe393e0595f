//! What an upload sends, what it moves to the trash, and what it leaves alone.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::{
    Content, Contents, Entry, FileAction, UploadRecord, below, is_fetched, is_git_index,
    repository_of,
};

pub struct UploadInput<'a> {
    pub cluster: &'a str,
    pub local: &'a BTreeMap<PathBuf, Entry>,
    pub record: &'a UploadRecord,
    /// The version that a download last put at a local path.
    pub downloaded: &'a Contents,
    /// Whether a path that is not in `local` is left out on purpose, and so was not deleted.
    pub is_excluded: &'a (dyn Fn(&Path) -> bool + Sync),
    /// Whether files that were deleted locally leave the node too.
    pub removes: bool,
    /// Whether files that only the node changed are replaced too.
    pub overwrites: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct Upload {
    pub send: Vec<PathBuf>,
    /// These are copied to the trash, and then overwritten.
    pub save: Vec<PathBuf>,
    /// These are moved to the trash.
    pub trash: Vec<PathBuf>,
    /// These are removed if they are empty by then. The deepest come first.
    pub empty_directories: Vec<PathBuf>,
    /// What the user is told. A repository counts as one file.
    pub changes: Vec<(FileAction, PathBuf)>,
    /// The record, once all of it is done.
    pub record: UploadRecord,
}

impl UploadInput<'_> {
    fn is_deleted(&self, path: &Path) -> bool {
        !self.local.contains_key(path) && !(self.is_excluded)(path)
    }

    /// An empty mount is more likely a disk that is not mounted than a wish to remove everything.
    fn may_remove(&self) -> bool {
        let has_files = self
            .local
            .values()
            .any(|entry| entry.content != Content::Directory);
        self.removes && has_files && self.record.cluster == self.cluster
    }

    /// The `.git` directories that have files here, or had them at the last upload.
    fn repositories(&self) -> BTreeSet<&Path> {
        let local = self
            .local
            .iter()
            .map(|(path, entry)| (path, &entry.content));
        let recorded = self
            .record
            .entries
            .iter()
            .filter_map(|(path, entries)| Some((path, &entries.first()?.content)));
        let files = local
            .chain(recorded)
            .filter(|(_, content)| **content != Content::Directory);
        files
            .filter_map(|(path, _)| repository_of(path).filter(|root| root != path))
            .collect()
    }

    fn has_changed_repository(&self, root: &Path) -> bool {
        let mut files = below(self.local, root).filter(|(path, _)| !is_git_index(path));
        files.any(|(path, entry)| {
            entry.content != Content::Directory && !self.record.has_only(path, &entry.content)
        }) || below(&self.record.entries, root).any(|(path, _)| self.is_deleted(path))
    }

    /// The paths to look at on the node, each with whether the decision depends on its contents.
    pub fn paths_to_inspect(&self) -> Vec<(&Path, bool)> {
        let local = self.local.iter().map(|(path, entry)| {
            (
                path.as_path(),
                self.overwrites || !self.record.has_only(path, &entry.content),
            )
        });
        let may_remove = self.may_remove();
        let deleted = self
            .record
            .entries
            .keys()
            .filter(|path| may_remove && self.is_deleted(path));
        local
            .chain(deleted.map(|path| (path.as_path(), true)))
            .collect()
    }

    /// The repositories that must be listed whole, since they may be replaced.
    pub fn repositories_to_inspect(&self) -> Vec<&Path> {
        self.repositories()
            .into_iter()
            .filter(|root| self.overwrites || self.has_changed_repository(root))
            .collect()
    }

    pub fn plan(&self, node: &Contents) -> Upload {
        let mut upload = Upload {
            record: self.record.clone(),
            ..Upload::default()
        };
        if self.record.cluster != self.cluster {
            upload
                .record
                .entries
                .retain(|path, _| self.local.contains_key(path));
            upload.record.cluster = self.cluster.to_owned();
        }
        let (repositories, may_remove) = (self.repositories(), self.may_remove());
        let is_plain =
            |path: &Path| repository_of(path).is_none_or(|root| !repositories.contains(root));
        let mut displaced = BTreeSet::new();
        for (path, entry) in self.local.iter().filter(|(path, _)| is_plain(path)) {
            let there = node
                .get(path)
                .filter(|_| !path.ancestors().any(|above| displaced.contains(above)));
            if self.plan_file(path, entry, there, &mut upload) {
                displaced.insert(path.as_path());
            }
        }
        for root in &repositories {
            self.plan_repository(root, node, may_remove, &mut upload);
        }
        for path in self
            .record
            .entries
            .keys()
            .filter(|path| may_remove && is_plain(path) && self.is_deleted(path))
        {
            upload.record.entries.remove(path);
            match node
                .get(path)
                .filter(|_| !path.ancestors().any(|above| displaced.contains(above)))
            {
                Some(Content::Directory) => upload.empty_directories.push(path.clone()),
                Some(there) if self.record.has(path, there) => {
                    upload.trash.push(path.clone());
                    upload.changes.push((FileAction::Trash, path.clone()));
                }
                Some(_) => upload.changes.push((FileAction::Keep, path.clone())),
                None => {}
            }
        }
        upload
            .empty_directories
            .sort_by(|one, other| other.cmp(one));
        upload
    }

    /// Returns whether what the node has at this path is moved away.
    fn plan_file(
        &self,
        path: &Path,
        entry: &Entry,
        there: Option<&Content>,
        upload: &mut Upload,
    ) -> bool {
        let content = &entry.content;
        let Some(there) = there else {
            upload.send(path, entry);
            return false;
        };
        let is_directory = *content == Content::Directory;
        if there == content {
            let recorded = self.record.entries.get(path);
            if !is_directory
                && recorded.is_none_or(|entries| entries.iter().any(|old| old.mode != entry.mode))
            {
                upload.send.push(path.to_owned());
            }
            upload
                .record
                .entries
                .insert(path.to_owned(), vec![entry.clone()]);
            return false;
        }
        let node_changed = !self.record.has(path, there);
        let local_changed =
            !self.record.has_only(path, content) && self.downloaded.get(path) != Some(content);
        if is_directory && node_changed && matches!(there, Content::Link(_)) {
            // Someone has linked the directory to another disk, and the files go through the link.
            return false;
        }
        if node_changed && !local_changed && !is_directory && !self.overwrites {
            upload
                .changes
                .extend((*there != Content::Unread).then(|| (FileAction::Keep, path.to_owned())));
            return false;
        }
        let displaces = is_directory || *there == Content::Directory;
        if displaces {
            upload.trash.push(path.to_owned());
        } else if node_changed {
            upload.save.push(path.to_owned());
        }
        if node_changed || displaces {
            // A directory may hold files that only the node has.
            let is_nodes_own = node_changed || *there == Content::Directory;
            upload.changes.push((
                if is_nodes_own {
                    FileAction::Save
                } else {
                    FileAction::Trash
                },
                path.to_owned(),
            ));
        }
        upload.send(path, entry);
        displaces
    }

    /// A repository is kept or replaced as a whole, since a mixture of two is neither.
    fn plan_repository(&self, root: &Path, node: &Contents, may_remove: bool, upload: &mut Upload) {
        let local = || below(self.local, root);
        let on_node = || {
            below(node, root)
                .filter(|(path, _)| self.local.contains_key(*path) || self.is_deleted(path))
        };
        let node_changed = || !self.record.has_repository(on_node());
        if local().all(|(_, entry)| entry.content == Content::Directory) {
            if may_remove && self.is_deleted(root) {
                upload
                    .record
                    .entries
                    .retain(|path, _| !path.starts_with(root));
                if node.contains_key(root) && !node_changed() {
                    upload.trash.push(root.to_owned());
                    upload.changes.push((FileAction::Trash, root.to_owned()));
                }
            }
            return;
        }
        // Directories alone are what a copy leaves that excludes the repository's contents.
        let exists = on_node().any(|(_, there)| *there != Content::Directory);
        if exists && !self.overwrites && !self.has_changed_repository(root) {
            return;
        }
        let is_same = |(path, there): (&PathBuf, &Content)| {
            let here = self.local.get(path).map(|entry| &entry.content);
            *there == Content::Directory || is_git_index(path) || here == Some(there)
        };
        if exists && node_changed() && !on_node().all(is_same) {
            let is_download = |(path, entry): (&PathBuf, &Entry)| {
                entry.content == Content::Directory
                    || is_git_index(path)
                    || path.strip_prefix(root).is_ok_and(is_fetched)
                    || self.downloaded.get(path) == Some(&entry.content)
                    || self.record.has_only(path, &entry.content)
            };
            if !self.overwrites && local().all(is_download) {
                upload.changes.push((FileAction::Keep, root.to_owned()));
                return;
            }
            upload.save.push(root.to_owned());
            upload.changes.push((FileAction::Save, root.to_owned()));
        }
        if node
            .get(root)
            .is_some_and(|there| *there != Content::Directory)
        {
            upload.trash.push(root.to_owned());
        }
        upload
            .record
            .entries
            .retain(|path, _| !path.starts_with(root));
        for (path, there) in on_node().filter(|(path, _)| !self.local.contains_key(*path)) {
            let list = if *there == Content::Directory {
                &mut upload.empty_directories
            } else {
                &mut upload.trash
            };
            list.push(path.clone());
        }
        for (path, entry) in local() {
            if node.get(path) != Some(&entry.content) {
                upload.send.push(path.clone());
            }
            upload
                .record
                .entries
                .insert(path.clone(), vec![entry.clone()]);
        }
    }

    /// The files that someone else has uploaded or removed since `own`, this machine's last upload, and
    /// that this upload would replace or put back.
    pub fn reverted(&self, own: &UploadRecord) -> Vec<PathBuf> {
        let is_stale = |(path, entry): &(&PathBuf, &Entry)| {
            let mut theirs = self
                .record
                .entries
                .get(*path)
                .into_iter()
                .flatten()
                .map(|entry| &entry.content);
            let is_unseen = theirs
                .any(|theirs| !own.has(path, theirs) && self.downloaded.get(*path) != Some(theirs));
            entry.content != Content::Directory
                && (is_unseen || own.has(path, &entry.content))
                && !self.record.has(path, &entry.content)
        };
        let is_unknown = |(path, entries): &(&PathBuf, &Vec<Entry>)| {
            entries
                .iter()
                .any(|entry| entry.content != Content::Directory)
                && !own.entries.contains_key(*path)
                && self.is_deleted(path)
        };
        let stale = self.local.iter().filter(is_stale).map(|(path, _)| path);
        let unknown = self
            .record
            .entries
            .iter()
            .filter(is_unknown)
            .map(|(path, _)| path);
        // Two clones of one repository always differ.
        let paths = stale
            .chain(unknown)
            .filter(|path| repository_of(path).is_none());
        paths
            .filter(|_| !self.record.entries.is_empty())
            .cloned()
            .collect()
    }
}

impl Upload {
    pub(super) fn send(&mut self, path: &Path, entry: &Entry) {
        self.send.push(path.to_owned());
        self.record
            .entries
            .insert(path.to_owned(), vec![entry.clone()]);
    }
}
