//! `file_mounts`: which files they hold, a digest of those, and copying them on this machine.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::Config;
use raylift_core::filter::Exclude;
use raylift_core::hash::{digest, sha256_hex};
use raylift_core::tenancy::MAX_UPLOAD_BYTES;
use raylift_core::transfer::{Content, Contents, Entry, UploadRecord};
use raylift_sys::{Dirs, files};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::transfer::{history, join, plain, relative_to};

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
}

/// `rsync_exclude` and `rsync_filter`, as they apply in one directory.
#[derive(Clone)]
struct Filters {
    excludes: Vec<Exclude>,
    /// Each comes with the length of the path of the directory that it belongs to. The last that matches decides.
    from_files: Vec<(usize, Exclude)>,
    file_names: Vec<String>,
    /// The only patterns that apply inside a `.git` directory, which a pattern such as `build/` would break.
    for_repositories: Vec<Exclude>,
}

pub(crate) fn is_for_repositories(pattern: &str) -> bool {
    pattern.contains(".git")
}

fn slashed(path: &Path) -> String {
    if path.as_os_str().is_empty() {
        String::new()
    } else {
        format!("/{}", path.to_string_lossy())
    }
}

impl Filters {
    fn new(excludes: &[String], file_names: &[String]) -> Self {
        let for_repositories = excludes
            .iter()
            .filter(|pattern| is_for_repositories(pattern));
        let for_repositories = for_repositories
            .filter_map(|pattern| Exclude::parse(pattern))
            .collect();
        let excludes = excludes
            .iter()
            .filter_map(|pattern| Exclude::parse(pattern));
        Self {
            from_files: Vec::new(),
            excludes: excludes.collect(),
            file_names: file_names.to_vec(),
            for_repositories,
        }
    }

    /// Adds the patterns of a directory's own filter files.
    fn enter(mut self, root: &Path, directory: &Path) -> io::Result<Self> {
        for name in &self.file_names {
            let text =
                files::optional(fs_err::read(root.join(directory).join(name)))?.unwrap_or_default();
            let own = Exclude::parse_file(name, &String::from_utf8_lossy(&text));
            self.from_files.extend(
                own.into_iter()
                    .map(|exclude| (slashed(directory).len(), exclude)),
            );
        }
        Ok(self)
    }

    fn exclude(&self, path: &Path, is_directory: bool) -> bool {
        let text = slashed(path);
        if path
            .ancestors()
            .skip(1)
            .any(|above| above.ends_with(".git"))
        {
            return self
                .for_repositories
                .iter()
                .any(|exclude| exclude.matches(&text, is_directory));
        }
        self.excludes
            .iter()
            .any(|exclude| exclude.matches(&text, is_directory))
            || self
                .deciding_line(&text, is_directory)
                .is_some_and(|line| !line.is_negated)
    }

    fn deciding_line(&self, path: &str, is_directory: bool) -> Option<&Exclude> {
        let mut lines = self.from_files.iter().rev();
        lines
            .find(|(start, line)| line.matches(&path[*start..], is_directory))
            .map(|(_, line)| line)
    }

    fn walk(
        self,
        root: &Path,
        below: &Path,
        found: &mut BTreeMap<PathBuf, std::fs::Metadata>,
        taken_back: &mut Vec<PathBuf>,
    ) -> io::Result<()> {
        let filters = self.enter(root, below)?;
        let negates = filters.from_files.iter().any(|(_, line)| line.is_negated);
        for path in files::entries(&root.join(below))? {
            let relative = below.join(path.file_name().unwrap_or_default());
            let metadata = fs_err::symlink_metadata(&path)?;
            let is_directory = metadata.is_dir();
            if !(is_directory || metadata.is_file() || metadata.is_symlink())
                || filters.exclude(&relative, is_directory)
            {
                continue;
            }
            found.insert(relative.clone(), metadata);
            if negates
                && filters
                    .deciding_line(&slashed(&relative), is_directory)
                    .is_some()
            {
                taken_back.push(relative.clone());
            }
            if is_directory {
                filters.clone().walk(root, &relative, found, taken_back)?;
            }
        }
        Ok(())
    }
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
    let mut entries = BTreeMap::from([(PathBuf::new(), fs_err::metadata(&source)?)]);
    if source.is_dir() {
        Filters::new(excludes, filters).walk(
            &source,
            Path::new(""),
            &mut entries,
            &mut Vec::new(),
        )?;
    }
    if entries
        .values()
        .map(|found| found.len() + 1024)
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
    entries.keys().try_for_each(|below| {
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
fn fingerprint(found: &std::fs::Metadata) -> String {
    format!(
        "{} {} {} {}.{}",
        found.dev(),
        found.ino(),
        found.len(),
        found.ctime(),
        found.ctime_nsec()
    )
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
        let (mode, mut entries, mut taken_back) = (metadata.mode(), BTreeMap::new(), Vec::new());
        match file_name {
            None => filters
                .clone()
                .walk(&source, Path::new(""), &mut entries, &mut taken_back)?,
            Some(_) => drop(entries.insert(PathBuf::new(), metadata)),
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
            entries: Arc::new(entries),
            taken_back: Arc::new(taken_back),
            files,
            downloaded,
            of_others,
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
        // A file is read again only when the system says that it changed.
        let cache = dirs
            .cache
            .join("mounts")
            .join(sha256_hex(self.source.as_os_str().as_encoded_bytes()));
        let known: BTreeMap<String, String> = std::fs::read(&cache)
            .ok()
            .and_then(|bytes| serde_json::from_slice(&bytes).ok())
            .unwrap_or_default();
        let (mut settled, mut all, mut files) = (BTreeMap::new(), Sha256::new(), BTreeMap::new());
        for (relative, found) in self.entries.iter() {
            let version = fingerprint(found);
            let content = match known.get(&version).filter(|_| found.is_file()) {
                Some(hash) => Content::File(hash.clone()),
                None => content_of(&join(&self.source, relative))?,
            };
            let executable = found.mode() & 0o100;
            match &content {
                Content::File(hash) => {
                    all.update(format!("{}\0{executable}\0{hash}\0", relative.display()))
                }
                Content::Link(to) => {
                    all.update(format!("{}\0{executable}\0link {to}\0", relative.display()))
                }
                Content::Directory | Content::Unread => {}
            }
            // A file that was just written could change again within the clock's resolution.
            if let Content::File(hash) = &content
                && found
                    .modified()
                    .is_ok_and(|time| time.elapsed().is_ok_and(|age| age > Duration::from_secs(2)))
            {
                settled.insert(version, hash.clone());
            }
            files.insert(
                relative.clone(),
                Entry {
                    content,
                    mode: found.mode() & 0o7777,
                },
            );
        }
        if settled != known {
            files::write_cache(&cache, json!(settled).to_string().as_bytes());
        }
        (self.files, self.downloaded) = (
            Arc::new(files),
            Arc::new(history::downloaded(dirs, &self.source, None)?),
        );
        Ok(data_encoding::HEXLOWER.encode(&all.finalize()))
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

fn is_excluded(filters: &Filters, root: &Path, path: &Path) -> bool {
    let (mut filters, mut below) = (filters.clone(), PathBuf::new());
    for part in path {
        // With a filter file that cannot be read, nothing is certain.
        let Ok(entered) = filters.enter(root, &below) else {
            return true;
        };
        filters = entered;
        below.push(part);
        if filters.exclude(&below, true) || filters.exclude(&below, false) {
            return true;
        }
    }
    false
}

/// Returns whether `rsync_exclude` or `rsync_filter` leaves out a path below `root`.
pub(crate) fn exclusions(config: &Config, root: &Path) -> impl Fn(&Path) -> bool {
    let filters = Filters::new(&config.rsync_exclude, &config.rsync_filter);
    move |path| is_excluded(&filters, root, path)
}
