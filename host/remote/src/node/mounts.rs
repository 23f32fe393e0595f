//! `file_mounts`: which files they hold, a digest of those, and copying them on this machine.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::Config;
use raylift_core::hash::{digest, sha256_hex};
use raylift_core::tenancy::MAX_UPLOAD_BYTES;
use raylift_core::transfer::{Content, Contents, Entry, UploadRecord};
use raylift_sys::{Dirs, files};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::filters::{Filters, is_excluded};
use super::transfer::{PackedPatch, history, join, plain, relative_to};

#[derive(Clone)]
pub struct Mount {
    /// On the node. For a file it has the file's name, unless it is a directory that exists there.
    pub target: String,
    pub source: PathBuf,
    /// Only for a single file.
    pub file_name: Option<String>,
    pub mode: u32,
    filters: Filters,
    /// What the filters let through, relative to `source`.
    entries: Arc<BTreeMap<PathBuf, std::fs::Metadata>>,
    /// Those of them that a `!` line takes back, which rsync's own filters would leave out.
    pub(super) taken_back: Arc<Vec<PathBuf>>,
    /// Those that are to be copied. This and the next two are empty until [`read_all`] has run.
    pub files: Arc<BTreeMap<PathBuf, Entry>>,
    /// The version that a download last put at each of them.
    pub downloaded: Arc<Contents>,
    /// The paths below the target that other mounts provide.
    of_others: BTreeSet<PathBuf>,
    /// A digest of `files`. Unlike the one that colleagues compare, it covers directories and all of each mode.
    pub(crate) version: String,
    pub(crate) patch: Option<Arc<PackedPatch>>,
}

/// Lists the mounts. `resolve` turns a path as typed into one on this machine.
pub fn scan(config: &Config, resolve: impl Fn(&str) -> PathBuf) -> Result<Vec<Mount>> {
    let mount = |(target, typed): (&String, &String)| {
        let path = resolve(typed);
        let source = path.canonicalize().map_err(|error| {
            Error::new(ErrorKind::InvalidConfig, format!("cannot mount `{}` at `{target}`: {error}", path.display()))
                .hint("in `file_mounts` the key is the path on the node, and the value is the path on this machine")
        })?;
        Mount::of(config, target, source, &path)
    };
    config.file_mounts.iter().map(mount).collect()
}

/// A tar archive with one entry at its top, whose bytes depend only on the names, contents and modes.
pub fn pack(path: &Path, excludes: &[String], filters: &[String]) -> io::Result<Vec<u8>> {
    let (source, name) = (
        path.canonicalize()?,
        Path::new(path.file_name().unwrap_or("files".as_ref())),
    );
    let mut entries = vec![(PathBuf::new(), fs_err::metadata(&source)?)];
    if source.is_dir() {
        Filters::new(excludes, filters).walk(
            &source,
            Path::new(""),
            &mut entries,
            &mut Vec::new(),
        )?;
    }
    if entries
        .iter()
        .map(|(_, found)| found.len() + 1024)
        .sum::<u64>()
        > MAX_UPLOAD_BYTES
    {
        return Err(io::Error::other(format!(
            "a server takes up to {} MiB for one mount",
            MAX_UPLOAD_BYTES >> 20
        )));
    }
    let mut archive = tar::Builder::new(Vec::new());
    archive.mode(tar::HeaderMode::Deterministic);
    archive.follow_symlinks(false);
    archive.sparse(false);
    entries.iter().try_for_each(|(below, _)| {
        archive.append_path_with_name(join(&source, below), join(name, below))
    })?;
    archive.into_inner()
}

/// Reads the mounts' files, and returns a digest of the targets and their contents. It leaves out where
/// the files are on this machine and when they were written, so that a colleague's copy has the same one.
pub fn read_all(mounts: &mut [Mount], dirs: &Dirs) -> Result<String> {
    let mut digests = BTreeMap::new();
    for mount in mounts.iter_mut() {
        digests.insert(
            mount.target.trim_end_matches('/').to_owned(),
            mount.read(dirs)?,
        );
    }
    // Where two mounts have a file at one path, the later one's is copied.
    for later in 1..mounts.len() {
        let (before, after) = mounts.split_at_mut(later);
        for earlier in before {
            after[0]
                .of_others
                .extend(earlier.paths_below(&after[0].target));
            for path in after[0].paths_below(&earlier.target) {
                if earlier
                    .files
                    .get(&path)
                    .is_some_and(|entry| entry.content != Content::Directory)
                {
                    Arc::make_mut(&mut earlier.files).remove(&path);
                }
                earlier.of_others.insert(path);
            }
        }
    }
    mounts.iter_mut().for_each(Mount::set_version);
    Ok(digest(&json!(digests)))
}

pub(super) fn content_of(path: &Path) -> io::Result<Content> {
    Ok(match fs_err::symlink_metadata(path)? {
        found if found.is_dir() => Content::Directory,
        found if found.is_symlink() => {
            Content::Link(fs_err::read_link(path)?.display().to_string())
        }
        found if found.is_file() => Content::File(files::sha256_of(fs_err::File::open(path)?)?),
        _ => Content::Unread,
    })
}

/// It differs after any change of the file.
type Fingerprint = [u8; 40];
const HASH_BYTES: usize = 64;

fn fingerprint(found: &std::fs::Metadata) -> Fingerprint {
    let parts = [
        found.dev(),
        found.ino(),
        found.len(),
        found.ctime() as u64,
        found.ctime_nsec() as u64,
    ];
    let parts = parts.map(u64::to_le_bytes);
    parts.as_flattened().try_into().expect("it has five parts")
}

impl Mount {
    /// `source` is `typed` with its links resolved. A file that is put into a directory keeps the
    /// name by which it was typed.
    pub fn of(config: &Config, target: &str, source: PathBuf, typed: &Path) -> Result<Self> {
        let (metadata, filters) = (
            fs_err::metadata(&source)?,
            Filters::new(&config.rsync_exclude, &config.rsync_filter),
        );
        let file_name = (!metadata.is_dir())
            .then(|| typed.file_name().unwrap_or_default().display().to_string());
        let (mode, mut entries, mut taken_back) = (metadata.mode(), Vec::new(), Vec::new());
        match file_name {
            None => filters
                .clone()
                .walk(&source, Path::new(""), &mut entries, &mut taken_back)?,
            Some(_) => entries.push((PathBuf::new(), metadata)),
        }
        let target = match file_name
            .as_ref()
            .filter(|_| target.ends_with('/') || target == "~")
        {
            Some(name) => format!("{}/{name}", target.trim_end_matches('/')),
            None => target.to_owned(),
        };
        let (files, downloaded, of_others) = Default::default();
        Ok(Self {
            target,
            source,
            file_name,
            mode,
            filters,
            entries: Arc::new(BTreeMap::from_iter(entries)),
            taken_back: Arc::new(taken_back),
            files,
            downloaded,
            of_others,
            version: String::new(),
            patch: None,
        })
    }

    /// One of its directories, to send files from.
    pub fn part(&self, directory: &Path) -> Self {
        let below = self.entries.iter().filter_map(|(path, found)| {
            Some((path.strip_prefix(directory).ok()?.to_owned(), found.clone()))
        });
        Self {
            source: self.source.join(directory),
            entries: Arc::new(below.collect()),
            ..self.clone()
        }
    }

    pub fn bytes(&self) -> u64 {
        self.entries.values().map(std::fs::Metadata::len).sum()
    }

    /// Its paths that land below another target, relative to that.
    fn paths_below(&self, other: &str) -> Vec<PathBuf> {
        let (own, other) = (plain(&self.target), plain(other));
        let paths = self
            .entries
            .keys()
            .take_while(|_| own.starts_with(&other) || other.starts_with(&own));
        paths
            .filter_map(|path| Some(relative_to(&join(&own, path), &other)?.to_owned()))
            .collect()
    }

    /// Whether a path is missing from the mount for another reason than that it was deleted.
    pub(crate) fn leaves_out(&self, path: &Path) -> bool {
        is_excluded(&self.filters, &self.source, path) || self.of_others.contains(path)
    }

    fn read(&mut self, dirs: &Dirs) -> Result<String> {
        // A file is read again only when the system says that it changed. The cache has each fingerprint and its hash.
        let name = sha256_hex(self.source.as_os_str().as_encoded_bytes());
        let cache = dirs
            .cache
            .join("mounts")
            .join(name)
            .with_extension("hashes");
        let cached = std::fs::read(&cache).unwrap_or_default();
        let known: HashMap<_, _> = cached
            .chunks_exact(size_of::<Fingerprint>() + HASH_BYTES)
            .map(|pair| pair.split_at(size_of::<Fingerprint>()))
            .collect();
        // A file that was just written could change again within the clock's resolution.
        let settled_before = SystemTime::now() - Duration::from_secs(2);
        let (mut settled, mut all, mut files) = (
            Vec::with_capacity(cached.len()),
            Sha256::new(),
            Vec::with_capacity(self.entries.len()),
        );
        for (relative, found) in self.entries.iter() {
            let version = fingerprint(found);
            let content = match known.get(&version[..]).filter(|_| found.is_file()) {
                Some(hash) => Content::File(String::from_utf8_lossy(hash).into_owned()),
                None if found.is_dir() => Content::Directory,
                None => match files::optional(content_of(&join(&self.source, relative)))? {
                    Some(content) => content,
                    None => continue,
                },
            };
            let executable = if found.mode() & 0o100 == 0 { "0" } else { "64" };
            let mut add = |kind, text| {
                [
                    &relative.to_string_lossy(),
                    "\0",
                    executable,
                    "\0",
                    kind,
                    text,
                    "\0",
                ]
                .iter()
                .for_each(|part| all.update(part));
            };
            match &content {
                Content::File(hash) => add("", hash),
                Content::Link(to) => add("link ", to),
                Content::Directory | Content::Unread => {}
            }
            if let Content::File(hash) = &content
                && found.modified().is_ok_and(|time| time < settled_before)
            {
                settled.extend(version);
                settled.extend(hash.as_bytes());
            }
            files.push((
                relative.clone(),
                Entry {
                    content,
                    mode: found.mode() & 0o7777,
                },
            ));
        }
        if settled != cached {
            files::write_cache(&cache, &settled);
        }
        self.files = Arc::new(BTreeMap::from_iter(files));
        self.downloaded = Arc::new(history::downloaded(dirs, &self.source, None)?);
        Ok(data_encoding::HEXLOWER.encode(&all.finalize()))
    }

    fn set_version(&mut self) {
        let mut all = Sha256::new();
        for (path, entry) in self.files.iter() {
            let (kind, text) = match &entry.content {
                Content::File(hash) => (b"\0f", hash.as_str()),
                Content::Link(target) => (b"\0l", target.as_str()),
                Content::Directory | Content::Unread => (b"\0d", ""),
            };
            let parts = [
                path.as_os_str().as_encoded_bytes(),
                kind,
                text.as_bytes(),
                b"\0",
                &entry.mode.to_le_bytes(),
            ];
            parts.iter().for_each(|part| all.update(part));
        }
        self.version = data_encoding::HEXLOWER.encode(&all.finalize());
    }

    /// Works out what has changed since this machine last uploaded it to this cluster.
    pub fn prepare_patch(&mut self, dirs: &Dirs, cluster: &str) {
        self.patch = PackedPatch::of(self, dirs, cluster).map(Arc::new);
    }

    pub(crate) fn size_of(&self, path: &Path) -> u64 {
        self.entries
            .get(path)
            .filter(|found| found.is_file())
            .map_or(0, std::fs::Metadata::len)
    }

    pub(super) fn directories(&self) -> impl Iterator<Item = PathBuf> {
        let directories = self.entries.iter().filter(|(_, found)| found.is_dir());
        directories.map(|(path, _)| self.source.join(path))
    }

    /// Whether a new scan would find the same files.
    pub(crate) fn is_unchanged(&self) -> bool {
        let mut now = Vec::new();
        let walked =
            self.filters
                .clone()
                .walk(&self.source, Path::new(""), &mut now, &mut Vec::new());
        let versions = now.iter().map(|(_, found)| fingerprint(found));
        walked.is_ok() && versions.eq(self.entries.values().map(fingerprint))
    }

    /// These files as they are now, since a node may be ready only minutes after the scan.
    pub(crate) fn reread(&self, paths: &[PathBuf]) -> Result<UploadRecord> {
        let mut record = UploadRecord::default();
        for path in paths {
            let (full, mut entry) = (join(&self.source, path), self.files[path].clone());
            let now = files::optional(fs_err::symlink_metadata(&full))?;
            if now.is_some_and(|now| fingerprint(&now) != fingerprint(&self.entries[path])) {
                entry.content = content_of(&full)?;
            }
            record.add(path, entry);
        }
        Ok(record)
    }

    /// Copies to a node on this machine, which so needs no rsync.
    pub(crate) fn copy_to(&self, target: &Path, paths: &[PathBuf]) -> io::Result<()> {
        fs_err::create_dir_all(
            target
                .parent()
                .filter(|_| self.file_name.is_some())
                .unwrap_or(target),
        )?;
        for relative in paths {
            let (from, to) = (join(&self.source, relative), join(target, relative));
            let Some(found) = files::optional(fs_err::symlink_metadata(&from))? else {
                continue;
            };
            if found.is_dir() {
                fs_err::create_dir_all(&to)?;
                continue;
            }
            let draft = to.with_file_name(format!(".raylift-{}", files::random_hex::<4>()));
            if found.is_symlink() {
                fs_err::os::unix::fs::symlink(fs_err::read_link(&from)?, &draft)?;
            } else {
                fs_err::copy(&from, &draft)?;
                std::fs::File::open(&draft)?.set_modified(found.modified()?)?;
                fs_err::set_permissions(&draft, std::fs::Permissions::from_mode(found.mode()))?;
            }
            fs_err::rename(&draft, &to)?;
        }
        Ok(())
    }
}
