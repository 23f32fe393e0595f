//! `file_mounts`: which files they hold, a digest of those, and copying them on this computer.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use raylift_core::config::Config;
use raylift_core::filter::Exclude;
use raylift_core::hash::{digest, sha256_hex};
use raylift_core::shell::under_home;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::{Dirs, Error, ErrorKind, Result, files};

#[derive(Clone)]
pub(crate) struct Mount {
    /// On the node. For a file it has the file's name.
    pub(crate) target: String,
    pub(crate) source: PathBuf,
    pub(crate) is_directory: bool,
    /// What the filters let through, relative to `source`, parents first.
    entries: Vec<(PathBuf, std::fs::Metadata)>,
}

/// Lists the mounts. `resolve` turns a path as typed into one on this computer.
pub(crate) fn scan(config: &Config, resolve: impl Fn(&str) -> PathBuf) -> Result<Vec<Mount>> {
    let mount = |(target, typed): (&String, &String)| {
        let path = resolve(typed);
        let source = path.canonicalize().map_err(|error| {
            Error::new(ErrorKind::InvalidConfig, format!("cannot mount `{}` at `{target}`: {error}", path.display()))
                .hint("in `file_mounts` the key is the path on the node, and the value is the path on this computer")
        })?;
        Mount::of(config, target, source, &path)
    };
    config.file_mounts.iter().map(mount).collect()
}

/// Each exclude comes with the length of the path of the directory that it belongs to.
fn walk(
    root: &Path,
    below: &Path,
    mut excludes: Vec<(usize, Exclude)>,
    filters: &[String],
    found: &mut Vec<(PathBuf, std::fs::Metadata)>,
) -> io::Result<()> {
    let text_of =
        |path: &Path| if path.as_os_str().is_empty() { String::new() } else { format!("/{}", path.to_string_lossy()) };
    for filter in filters {
        let text = files::optional(fs_err::read(root.join(below).join(filter)))?.unwrap_or_default();
        excludes.extend(
            Exclude::parse_file(&String::from_utf8_lossy(&text))
                .into_iter()
                .map(|exclude| (text_of(below).len(), exclude)),
        );
    }
    for path in files::entries(&root.join(below))? {
        let (relative, metadata) = (below.join(path.file_name().unwrap_or_default()), fs_err::symlink_metadata(&path)?);
        let (text, is_directory) = (text_of(&relative), metadata.is_dir());
        let special = !(is_directory || metadata.is_file() || metadata.is_symlink());
        if special || excludes.iter().any(|(start, exclude)| exclude.matches(&text[*start..], is_directory)) {
            continue;
        }
        found.push((relative.clone(), metadata));
        if is_directory {
            walk(root, &relative, excludes.clone(), filters, found)?;
        }
    }
    Ok(())
}

/// A tar archive with one entry at its top, whose bytes depend only on the names, contents and modes.
pub(crate) fn pack(path: &Path, excludes: &[String], filters: &[String]) -> io::Result<Vec<u8>> {
    let (source, name) = (path.canonicalize()?, Path::new(path.file_name().unwrap_or("files".as_ref())));
    let mut entries = vec![(PathBuf::new(), fs_err::metadata(&source)?)];
    if source.is_dir() {
        let excludes = excludes.iter().filter_map(|pattern| Exclude::parse(pattern)).map(|exclude| (0, exclude));
        walk(&source, Path::new(""), excludes.collect(), filters, &mut entries)?;
    }
    if entries.iter().map(|(_, found)| found.len() + 1024).sum::<u64>() > crate::hosting::MAX_UPLOAD_BYTES {
        return Err(io::Error::other(format!(
            "a server takes up to {} MiB for one mount",
            crate::hosting::MAX_UPLOAD_BYTES >> 20
        )));
    }
    let mut archive = tar::Builder::new(Vec::new());
    archive.mode(tar::HeaderMode::Deterministic);
    archive.follow_symlinks(false);
    archive.sparse(false);
    entries
        .iter()
        .try_for_each(|(below, _)| archive.append_path_with_name(under(&source, below), under(name, below)))?;
    archive.into_inner()
}

/// A digest of the targets and their contents. It leaves out where the files are on this computer
/// and when they were written, so that a colleague's copy has the same one.
pub(crate) fn digest_of(mounts: &[Mount], dirs: &Dirs) -> Result<String> {
    let digests = mounts.iter().map(|mount| Ok((mount.target.trim_end_matches('/'), mount.digest(dirs)?)));
    Ok(digest(&json!(digests.collect::<Result<BTreeMap<_, _>>>()?)))
}

fn under(root: &Path, relative: &Path) -> PathBuf {
    if relative.as_os_str().is_empty() { root.to_owned() } else { root.join(relative) }
}

impl Mount {
    /// Of all that it holds, each with a NUL after it.
    pub(crate) fn paths(&self) -> Vec<u8> {
        let paths =
            self.entries.iter().map(|(path, _)| path.as_os_str().as_encoded_bytes()).filter(|path| !path.is_empty());
        paths.flat_map(|path| path.iter().chain(b"\0")).copied().collect()
    }

    /// `source` is `typed` with its links resolved. A file that is put into a directory keeps the
    /// name by which it was typed.
    pub(crate) fn of(config: &Config, target: &str, source: PathBuf, typed: &Path) -> Result<Self> {
        let mut mount = Self { target: target.to_owned(), is_directory: source.is_dir(), source, entries: Vec::new() };
        if mount.is_directory {
            let excludes =
                config.rsync_exclude.iter().filter_map(|pattern| Exclude::parse(pattern)).map(|exclude| (0, exclude));
            walk(&mount.source, Path::new(""), excludes.collect(), &config.rsync_filter, &mut mount.entries)?;
        } else {
            mount.entries.push((PathBuf::new(), fs_err::metadata(&mount.source)?));
            if target.ends_with('/') || target == "~" {
                mount.target = format!(
                    "{}/{}",
                    target.trim_end_matches('/'),
                    typed.file_name().unwrap_or_default().to_string_lossy()
                );
            }
        }
        Ok(mount)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.entries.iter().map(|(_, metadata)| metadata.len()).sum()
    }

    fn digest(&self, dirs: &Dirs) -> Result<String> {
        // A file is read again only when the system says that it changed.
        let cache = dirs.cache.join("mounts").join(sha256_hex(self.source.as_os_str().as_encoded_bytes()));
        let known: BTreeMap<String, String> =
            std::fs::read(&cache).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
        let (mut settled, mut all) = (BTreeMap::new(), Sha256::new());
        for (relative, found) in self.entries.iter().filter(|(_, found)| !found.is_dir()) {
            let path = under(&self.source, relative);
            let version =
                format!("{} {} {} {}.{}", found.dev(), found.ino(), found.len(), found.ctime(), found.ctime_nsec());
            let contents = match known.get(&version) {
                Some(hash) => hash.clone(),
                None if found.is_symlink() => format!("link {}", fs_err::read_link(&path)?.display()),
                None => files::sha256_of(fs_err::File::open(&path)?)?,
            };
            all.update(format!("{}\0{}\0{contents}\0", relative.display(), found.mode() & 0o100));
            // A file that was just written could change again within the clock's resolution.
            if found.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > Duration::from_secs(2))) {
                settled.insert(version, contents);
            }
        }
        if settled != known {
            files::write_cache(&cache, json!(settled).to_string().as_bytes());
        }
        Ok(data_encoding::HEXLOWER.encode(&all.finalize()))
    }

    /// Copies to a node on this computer, which so needs no rsync.
    pub(crate) fn copy_to(&self, home: &Path) -> io::Result<()> {
        let target = under_home(&self.target).map_or_else(|| PathBuf::from(&self.target), |rest| home.join(rest));
        if target.canonicalize().is_ok_and(|target| target == self.source) {
            return Ok(());
        }
        if target.starts_with(&self.source) {
            return Err(io::Error::other(format!("cannot copy `{}` into itself", self.source.display())));
        }
        let target = if !self.is_directory && target.is_dir() {
            target.join(self.source.file_name().unwrap_or_default())
        } else {
            target
        };
        fs_err::create_dir_all(if self.is_directory { &target } else { target.parent().unwrap_or(home) })?;
        for (relative, found) in &self.entries {
            let (from, to) = (under(&self.source, relative), under(&target, relative));
            if found.is_dir() {
                fs_err::create_dir_all(&to)?;
            } else if !to.symlink_metadata().is_ok_and(|there| {
                (there.len(), there.mode(), there.modified().ok()) == (found.len(), found.mode(), found.modified().ok())
            }) {
                // Other nodes may be writing to the same absolute path.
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
        }
        Ok(())
    }
}
