//! The few paths that differ between two uploads, for a node that is known to have got the earlier one.
//!
//! A patch covers only what [`UploadInput::plan`](super::UploadInput::plan) does where the node has not changed those paths.
//! The node checks that, and any other case is left to the full comparison.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::record::stored_entries;
use super::{Content, Entry, FileAction, Upload, UploadRecord, is_git_index, repository_of};

const MAX_PATHS: usize = 200;

#[derive(Debug, Default)]
pub struct Patch {
    /// What the node must have at each path, where none means nothing.
    pub expected: BTreeMap<PathBuf, Option<Content>>,
    /// Its record has only the entries that are sent.
    pub upload: Upload,
    forgotten: Vec<PathBuf>,
}

impl Patch {
    /// `earlier` is a stored record of the local files at the last upload.
    pub fn between(
        earlier: &[u8],
        local: &BTreeMap<PathBuf, Entry>,
        is_excluded: impl Fn(&Path) -> bool,
    ) -> Option<Self> {
        let mut patch = Self::default();
        let (mut olds, mut news) = (stored_entries(earlier).peekable(), local.iter().peekable());
        loop {
            let order = match (olds.peek(), news.peek()) {
                (None, None) => break,
                (Some((old, _)), Some((new, _))) if old.as_os_str() == new.as_os_str() => {
                    Ordering::Equal
                }
                (Some((old, _)), Some((new, _))) => (*old).cmp(new.as_path()),
                (Some(_), None) => Ordering::Less,
                (None, Some(_)) => Ordering::Greater,
            };
            match (
                olds.next_if(|_| order.is_le()),
                news.next_if(|_| order.is_ge()),
            ) {
                (Some((_, old)), Some((_, new))) if old == *new => {}
                (Some((path, _)), None) if is_excluded(path) => return None,
                (Some((path, old)), new) => {
                    patch.add(path, Some(old.content), new.map(|(_, new)| new))?
                }
                (None, new) => patch.add(new?.0, None, Some(new?.1))?,
            }
        }
        // An empty mount removes nothing.
        if local
            .values()
            .all(|entry| entry.content == Content::Directory)
        {
            return None;
        }
        let parents = patch
            .expected
            .keys()
            .flat_map(|path| path.ancestors().skip(1));
        for parent in BTreeSet::from_iter(parents.map(Path::to_owned)) {
            if parent != Path::new("") {
                patch
                    .expected
                    .entry(parent)
                    .or_insert(Some(Content::Directory));
            }
        }
        patch.upload.empty_directories.reverse();
        Some(patch)
    }

    fn add(&mut self, path: &Path, old: Option<Content>, new: Option<&Entry>) -> Option<()> {
        if repository_of(path).is_some() {
            return (is_git_index(path) && old.is_some() && new.is_some()).then_some(());
        }
        let is_directory = |content: &Content| *content == Content::Directory;
        match (
            old.as_ref().map(is_directory),
            new.map(|new| is_directory(&new.content)),
        ) {
            (Some(true), Some(true)) => return Some(()),
            (Some(was), Some(is)) if was != is => return None,
            (Some(true), None) => self.upload.empty_directories.push(path.to_owned()),
            (_, None) => {
                self.upload.trash.push(path.to_owned());
                self.upload
                    .changes
                    .push((FileAction::Trash, path.to_owned()));
            }
            (_, Some(_)) => self.upload.send(path, new?),
        }
        self.forgotten.push(path.to_owned());
        self.expected.insert(path.to_owned(), old);
        (self.expected.len() <= MAX_PATHS).then_some(())
    }

    /// What is appended to the node's record once the patch is applied. The node adds the new version.
    pub fn record_suffix(&self) -> Vec<u8> {
        [
            UploadRecord::forgetting(&self.forgotten),
            self.upload.record.to_bytes(),
        ]
        .concat()
    }

    /// Whether the node has changed or removed an uploaded file that this patch is not about, so that the full comparison
    /// has something to restore or report.
    pub fn misses(&self, local: &BTreeMap<PathBuf, Entry>, node: &NodeChanges) -> bool {
        let counts = |path: &Path| {
            !self.upload.record.entries.contains_key(path)
                && repository_of(path).is_none_or(|root| root == path)
        };
        let is_gone = |directory: &PathBuf| {
            super::below(local, directory).any(|(path, _)| {
                path.parent() == Some(directory) && !node.listed.contains(path) && counts(path)
            })
        };
        node.files
            .iter()
            .any(|path| local.contains_key(path) && counts(path))
            || node.directories.iter().any(is_gone)
    }
}

/// What has changed on a node since the last upload, by the times of its files.
#[derive(Default)]
pub struct NodeChanges {
    pub files: Vec<PathBuf>,
    pub directories: Vec<PathBuf>,
    /// All that is in those directories.
    pub listed: BTreeSet<PathBuf>,
}

#[cfg(test)]
mod tests {
    use super::super::UploadInput;
    use super::*;

    type Files = BTreeMap<PathBuf, Entry>;

    fn random_files(random: &mut fastrand::Rng) -> Files {
        let mut files = Files::new();
        for name in ["a", "a-b", "d/a", "d/e/a", "d.x", "z/a", "out/a"] {
            let content = match random.u8(..6) {
                0 => continue,
                1 => Content::Link("a".into()),
                hash => Content::File((hash / 3).to_string()),
            };
            let mode = if random.u8(..8) == 0 { 0o755 } else { 0o644 };
            files.insert(name.into(), Entry { content, mode });
            for parent in Path::new(name)
                .ancestors()
                .skip(1)
                .filter(|path| *path != Path::new(""))
            {
                files.insert(
                    parent.into(),
                    Entry {
                        content: Content::Directory,
                        mode: 0o755,
                    },
                );
            }
        }
        files
    }

    fn record_of(files: &Files) -> UploadRecord {
        let mut record = UploadRecord {
            cluster: "c".into(),
            ..UploadRecord::default()
        };
        files
            .iter()
            .for_each(|(path, entry)| record.add(path, entry.clone()));
        record
    }

    #[test]
    fn a_patch_does_what_the_full_comparison_would_on_an_unchanged_node() {
        let mut random = fastrand::Rng::with_seed(7);
        let is_excluded = |path: &Path| path.starts_with("out");
        for _ in 0..500 {
            let (mut old, mut local) = (random_files(&mut random), random_files(&mut random));
            let keeps_excluded = random.u8(..10) == 0;
            old.retain(|path, _| keeps_excluded || !is_excluded(path));
            local.retain(|path, _| !is_excluded(path));
            let record = record_of(&old);
            let Some(patch) = Patch::between(&record.to_bytes(), &local, is_excluded) else {
                assert!(local.is_empty() || keeps_excluded);
                continue;
            };
            assert!(!old.keys().any(|path| is_excluded(path)));
            let node = old
                .iter()
                .map(|(path, entry)| (path.clone(), entry.content.clone()))
                .collect();
            let full = UploadInput {
                cluster: "c",
                local: &local,
                record: &record,
                downloaded: &BTreeMap::new(),
                is_excluded: &is_excluded,
                removes: true,
                overwrites: false,
            }
            .plan(&node);
            assert!(
                patch
                    .expected
                    .iter()
                    .all(|(path, content)| node.get(path) == content.as_ref())
            );
            let stored = [
                record.to_bytes(),
                patch.upload.record.to_bytes(),
                patch.record_suffix(),
            ];
            let record = UploadRecord::parse(&stored.concat());
            assert_eq!(
                Upload {
                    record,
                    ..patch.upload
                },
                full
            );
        }
    }

    #[test]
    fn a_changed_repository_or_kind_of_file_is_left_to_the_full_comparison() {
        let files = |entries: &[(&str, &str)]| -> Files {
            let entry = |content| Entry {
                content: Content::parse(content),
                mode: 0o644,
            };
            entries
                .iter()
                .map(|(path, content)| (path.into(), entry(content)))
                .collect()
        };
        let old = [
            ("a", "f1"),
            ("b", "f1"),
            (".git/HEAD", "f1"),
            (".git/index", "f1"),
        ];
        let has_patch = |change| {
            let local = files(&[&old[..], &[change]].concat());
            Patch::between(&record_of(&files(&old)).to_bytes(), &local, |_| false).is_some()
        };
        assert!(has_patch((".git/index", "f2")));
        assert!(!has_patch((".git/HEAD", "f2")) && !has_patch(("a", "d")));
    }

    #[test]
    fn an_upload_that_was_interrupted_leaves_no_version() {
        let record = record_of(&random_files(&mut fastrand::Rng::with_seed(1)));
        let finished = UploadRecord {
            version: "v".into(),
            ..record.clone()
        };
        assert_eq!(
            UploadRecord::parse(&[finished.to_bytes(), record.to_bytes()].concat()),
            record
        );
    }
}
