//! A tenant's mounted files. An upload is a tar archive with one file or directory at its top.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::ship::is_digest;
use raylift_sys::files;
use tar::EntryType;

use super::Tenant;

const MAX_ENTRIES: usize = 200_000;
const MAX_DEPTH: usize = 64;
/// What even an empty file takes of a disk.
const BLOCK_BYTES: u64 = 4096;
/// The time between an upload and the `up` that names it.
const UNUSED_FOR: Duration = Duration::from_secs(3600);

/// Returns the bytes that it takes. Nothing is written but in a directory that it has just made, so
/// no entry can pass through a link.
fn unpack(archive: File, root: &Path, room: u64) -> io::Result<u64> {
    let (mut archive, mut directories, mut bytes) = (tar::Archive::new(archive), HashSet::new(), 0);
    for (number, entry) in archive.entries()?.enumerate() {
        let mut entry = entry?;
        let path: PathBuf = entry.path()?.components().collect();
        let is_plain = path
            .components()
            .all(|part| matches!(part, Component::Normal(_)));
        let depth = path.components().count();
        if number == MAX_ENTRIES || depth > MAX_DEPTH {
            return Err(io::Error::other(format!(
                "it has more than {MAX_ENTRIES} entries, or is more than {MAX_DEPTH} deep"
            )));
        } else if !is_plain
            || !(if number == 0 {
                depth == 1
            } else {
                path.parent()
                    .is_some_and(|parent| directories.contains(parent))
            })
        {
            return Err(io::Error::other(
                "it must have one entry at its top, and each other after its directory",
            ));
        }
        bytes += entry
            .size()
            .saturating_add(BLOCK_BYTES)
            .min(room.saturating_add(1));
        if bytes > room {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        match entry.header().entry_type() {
            EntryType::Directory => {
                std::fs::create_dir(root.join(&path)).map(|()| _ = directories.insert(path))?
            }
            EntryType::Regular => {
                let mode = if entry.header().mode()? & 0o100 == 0 {
                    0o644
                } else {
                    0o755
                };
                io::copy(
                    &mut entry,
                    &mut File::options()
                        .write(true)
                        .create_new(true)
                        .mode(mode)
                        .open(root.join(path))?,
                )?;
            }
            // It is copied to the nodes as a link, and never followed here.
            EntryType::Symlink if number > 0 => {
                std::os::unix::fs::symlink(entry.link_name()?.unwrap_or_default(), root.join(path))?
            }
            _ => {
                return Err(io::Error::other(
                    "it may have only files and directories, and symbolic links below its top",
                ));
            }
        }
    }
    if bytes == 0 {
        Err(io::Error::other("it is empty"))
    } else {
        Ok(bytes)
    }
}

impl Tenant {
    fn upload_path(&self, digest: &str) -> Result<PathBuf> {
        let wrong = || {
            Error::new(
                ErrorKind::Usage,
                "an upload's name is `sha256:` and 64 hexadecimal digits",
            )
        };
        is_digest(digest)
            .then(|| self.runtime.env().uploads().join(digest))
            .ok_or_else(wrong)
    }

    /// Also keeps it for another while.
    pub(crate) async fn has_upload(&self, digest: &str) -> Result<bool> {
        let (_alone, path) = (self.uploads.lock().await, self.upload_path(digest)?);
        Ok(path.exists()
            && File::open(path.with_extension("bytes"))
                .and_then(|size| size.set_modified(SystemTime::now()))
                .is_ok())
    }

    fn unused_upload_quota(&self) -> Result<u64> {
        let sizes = files::entries(&self.runtime.env().uploads())?
            .into_iter()
            .filter(|path| path.extension().is_some_and(|ending| ending == "bytes"));
        let used: u64 = sizes
            .filter_map(|path| std::fs::read_to_string(path).ok()?.parse::<u64>().ok())
            .sum();
        Ok((u64::from(self.runtime.policy().limits.upload_mib) << 20).saturating_sub(used))
    }

    fn out_of_room(&self, room: u64) -> Error {
        let limit = self.runtime.policy().limits.upload_mib;
        let used = u64::from(limit) - (room >> 20).min(limit.into());
        Error::new(ErrorKind::Quota, format!("the tenant's limit on `upload_mib` is {limit}, with {used} in use"))
            .hint("`rsync_exclude` leaves files out, and an upload that no cluster uses goes after an hour")
    }

    /// The caller holds `uploads`.
    pub(crate) async fn store_upload(&self, digest: &str, mut archive: File) -> Result<()> {
        let room = self.unused_upload_quota()?;
        let (path, full) = (self.upload_path(digest)?, self.out_of_room(room));
        files::in_background(move || {
            let draft = tempfile::tempdir_in(path.with_file_name(""))?;
            let bytes = archive
                .rewind()
                .and_then(|()| unpack(archive, draft.path(), room))
                .map_err(|error| match error.kind() {
                    io::ErrorKind::QuotaExceeded => full,
                    io::ErrorKind::StorageFull => error.into(),
                    _ => Error::new(
                        ErrorKind::Usage,
                        format!("cannot unpack the upload: {error}"),
                    ),
                })?;
            files::write_private(&path.with_extension("bytes"), bytes.to_string().as_bytes())?;
            Ok(if path.exists() {
                Ok(())
            } else {
                fs_err::rename(draft.path(), path)
            }?)
        })
        .await
    }

    pub(crate) async fn drop_unused_uploads(&self) -> Result<()> {
        // In this order, since an operation hands its uploads on to a record.
        let (_alone, pending, runtime) = (
            self.uploads.lock().await,
            self.operations.uploads(),
            self.runtime.clone(),
        );
        files::in_background(move || {
            let is_fresh = |path: &PathBuf| {
                path.with_extension("bytes")
                    .metadata()
                    .and_then(|found| found.modified())
                    .is_ok_and(|time| time.elapsed().unwrap_or_default() < UNUSED_FOR)
            };
            let old: Vec<_> = files::entries(&runtime.env().uploads())?
                .into_iter()
                .filter(|path| !is_fresh(path))
                .collect();
            let used: HashSet<_> = if old.is_empty() {
                HashSet::new()
            } else {
                runtime
                    .uploads_in_use()?
                    .into_iter()
                    .chain(pending)
                    .collect()
            };
            let unused = old.iter().filter(|path| {
                path.file_stem()
                    .is_none_or(|digest| !used.contains(&*digest.to_string_lossy()))
            });
            Ok(unused.into_iter().try_for_each(|path| {
                if path.is_dir() {
                    fs_err::remove_dir_all(path)
                } else {
                    fs_err::remove_file(path)
                }
            })?)
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    /// Each entry is a kind, a path and a link's target. The paths are written past the checks of the `tar` crate.
    fn unpacked(entries: &[(EntryType, &str, &str)]) -> io::Result<u64> {
        let (mut archive, root) = (tempfile::tempfile()?, tempfile::tempdir()?);
        for (kind, path, target) in entries {
            let mut header = tar::Header::new_old();
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
            header.set_entry_type(*kind);
            header.set_size(0);
            header.set_mode(0o4755);
            header.set_cksum();
            archive.write_all(header.as_bytes())?;
        }
        archive
            .rewind()
            .and_then(|()| unpack(archive, root.path(), 3 * BLOCK_BYTES))
    }

    #[test]
    fn nothing_is_written_outside_or_through_a_link() {
        let (top, file, link) = (
            (EntryType::Directory, "a/", ""),
            |path| (EntryType::Regular, path, ""),
            |path| (EntryType::Symlink, path, "/tmp"),
        );
        assert_eq!(
            unpacked(&[top, file("a/b"), link("a/c")]).unwrap(),
            3 * BLOCK_BYTES
        );
        let refused: [&[_]; 11] = [
            &[],
            &[link("a")],
            &[file("/a")],
            &[file("../a")],
            &[top, file("b")],
            &[top, file("a/../b")],
            &[top, link("a/b"), file("a/b/c")],
            &[top, link("a/b"), file("a/b")],
            &[top, (EntryType::Link, "a/b", "/etc/passwd")],
            &[top, (EntryType::Fifo, "a/b", "")],
            &[top, file("a/b"), file("a/c"), file("a/d")],
        ];
        refused
            .iter()
            .for_each(|entries| assert!(unpacked(entries).is_err(), "{entries:?}"));
    }
}
