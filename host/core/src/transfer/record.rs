//! The record of what raylift last uploaded to one path on a node.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use super::{below, is_git_index};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Content {
    Directory,
    /// With the SHA-256 of its bytes.
    File(String),
    Link(String),
    /// Something that was not read, or could not be.
    Unread,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub content: Content,
    pub mode: u32,
}

/// It is stored as pairs of an entry and a path, each ended by a NUL. An upload appends its entries
/// before it begins, so after an interruption a path has every version that the node may hold.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct UploadRecord {
    /// The cluster that uploaded the files. Only that one may remove them.
    pub cluster: String,
    pub entries: BTreeMap<PathBuf, Vec<Entry>>,
    /// Names the local files whose upload was the last to end well. It is stored last, so anything appended voids it.
    pub version: String,
}

/// Whether a path that a node has named stays inside the directory that is copied.
pub fn is_inside(path: &Path) -> bool {
    path.components()
        .all(|part| matches!(part, Component::Normal(_)))
}

impl Content {
    /// Reads `d`, `f` and a hash, or `l` and a link's target.
    pub fn parse(text: &str) -> Self {
        match text.split_at_checked(1) {
            Some(("d", _)) => Self::Directory,
            Some(("f", hash)) => Self::File(hash.to_owned()),
            Some(("l", target)) => Self::Link(target.to_owned()),
            _ => Self::Unread,
        }
    }

    pub fn to_text(&self) -> String {
        match self {
            Self::Directory => "d".to_owned(),
            Self::File(hash) => format!("f{hash}"),
            Self::Link(target) => format!("l{target}"),
            Self::Unread => "?".to_owned(),
        }
    }
}

fn pairs(mut bytes: &[u8]) -> impl Iterator<Item = (Cow<'_, str>, &Path)> {
    let mut field = move || {
        let found = CStr::from_bytes_until_nul(bytes).ok()?.to_bytes();
        bytes = &bytes[found.len() + 1..];
        Some(found)
    };
    std::iter::from_fn(move || {
        Some((
            String::from_utf8_lossy(field()?),
            Path::new(OsStr::from_bytes(field()?)),
        ))
    })
}

fn parse_entry(text: &str, path: &Path) -> Option<Entry> {
    let (mode, content) = text.split_once(' ')?;
    let mode = u32::from_str_radix(mode, 8)
        .ok()
        .filter(|_| is_inside(path))?;
    Some(Entry {
        content: Content::parse(content),
        mode,
    })
}

/// The entries of a stored record in their order, which for a large one is much quicker than parsing it.
pub(super) fn stored_entries(bytes: &[u8]) -> impl Iterator<Item = (&Path, Entry)> {
    pairs(bytes).filter_map(|(text, path)| Some((path, parse_entry(&text, path)?)))
}

impl UploadRecord {
    /// What cannot be read is left out, since a file with no entry is never lost.
    pub fn parse(bytes: &[u8]) -> Self {
        let mut record = Self::default();
        for (text, path) in pairs(bytes) {
            record.version.clear();
            match (parse_entry(&text, path), text.split_once(' ')) {
                (Some(entry), _) => record.add(path, entry),
                (_, Some(("cluster", name))) => record.cluster = name.to_owned(),
                (_, Some(("version", version))) => record.version = version.to_owned(),
                _ if text == "forget" => drop(record.entries.remove(path)),
                _ => {}
            }
        }
        record
    }

    /// Appended to a stored record, this removes the entries of these paths.
    pub(super) fn forgetting(paths: &[PathBuf]) -> Vec<u8> {
        let pair = |path: &PathBuf| [b"forget\0", path.as_os_str().as_bytes(), b"\0"].concat();
        paths.iter().flat_map(pair).collect()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        if !self.cluster.is_empty() {
            bytes.extend(format!("cluster {}\0\0", self.cluster).as_bytes());
        }
        for (path, entries) in &self.entries {
            for entry in entries {
                bytes.extend(format!("{:o} {}\0", entry.mode, entry.content.to_text()).as_bytes());
                bytes.extend(path.as_os_str().as_bytes());
                bytes.push(0);
            }
        }
        if !self.version.is_empty() {
            bytes.extend(format!("version {}\0\0", self.version).as_bytes());
        }
        bytes
    }

    pub fn add(&mut self, path: &Path, entry: Entry) {
        let entries = self.entries.entry(path.to_owned()).or_default();
        if !entries.contains(&entry) {
            entries.push(entry);
        }
    }

    /// Whether raylift put this version there.
    pub fn has(&self, path: &Path, content: &Content) -> bool {
        let entries = self.entries.get(path).into_iter().flatten();
        *content != Content::Unread && entries.into_iter().any(|entry| entry.content == *content)
    }

    /// Whether the last upload ended well, with this version.
    pub fn has_only(&self, path: &Path, content: &Content) -> bool {
        self.entries
            .get(path)
            .is_some_and(|entries| entries.iter().all(|entry| entry.content == *content))
    }

    /// The part that is about `root`, with paths relative to it.
    #[must_use]
    pub fn within(&self, root: &Path) -> Self {
        let relative = |(path, entries): (&PathBuf, &Vec<Entry>)| {
            Some((path.strip_prefix(root).ok()?.to_owned(), entries.clone()))
        };
        Self {
            cluster: self.cluster.clone(),
            entries: below(&self.entries, root).filter_map(relative).collect(),
            version: String::new(),
        }
    }

    /// Whether a repository holds nothing but what was uploaded.
    pub(super) fn has_repository<'a>(
        &self,
        mut files: impl Iterator<Item = (&'a PathBuf, &'a Content)>,
    ) -> bool {
        files.all(|(path, content)| {
            *content == Content::Directory || is_git_index(path) || self.has(path, content)
        })
    }
}
