//! Copying files with `tar`, for a node that rsync cannot reach.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{self, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::shorten;
use raylift_core::transfer::is_inside;
use raylift_sys::{Meter, files};
use tar::EntryType;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::io::{InspectReader, InspectWriter};

use super::join;
use super::node_files::NodeFiles;
use crate::node::input::Input;
use crate::node::mounts::Mount;
use crate::transport::{Session, script_line};

const LIST: &str = r#"cd -- "$1" && find . -mindepth 1 -type d,f,l -printf '%y%P\0'"#;
const UNPACK: &str = r#"mkdir -p -m "$2" -- "$1" && cd -- "$1" && tar --no-same-owner -xzpf -"#;
/// The status 1 says that a file grew while it was read, as a log does.
const PACK: &str =
    r#"cd -- "$1" || exit; tar --null --no-recursion --hard-dereference -czf - -T -; [ $? -le 1 ]"#;

/// `entries` are each a local path and its name in the archive.
fn pack(entries: &[(PathBuf, PathBuf)]) -> io::Result<std::fs::File> {
    let mut archive = tar::Builder::new(GzEncoder::new(tempfile::tempfile()?, Compression::fast()));
    archive.follow_symlinks(false);
    for (source, name) in entries {
        // An editor's temporary file may be gone since the scan.
        files::optional(archive.append_path_with_name(source, name))?;
    }
    let mut file = archive.into_inner()?.finish()?;
    file.rewind()?;
    Ok(file)
}

/// `place_of` gives the local path of each entry that was asked for. No file is ever half there. Links come last, the
/// deepest first, so that nothing is written through one that the node has sent.
fn unpack(archive: impl io::Read, place_of: impl Fn(&Path) -> Option<PathBuf>) -> io::Result<()> {
    let (mut archive, mut links) = (tar::Archive::new(GzDecoder::new(archive)), Vec::new());
    for entry in archive.entries()? {
        let mut entry = entry?;
        let Some(place) = entry.path()?.strip_prefix(".").ok().and_then(&place_of) else {
            continue;
        };
        match entry.header().entry_type() {
            EntryType::Directory => {
                if place.symlink_metadata().is_ok_and(|found| !found.is_dir()) {
                    fs_err::remove_file(&place)?;
                }
                fs_err::create_dir_all(&place)?;
            }
            EntryType::Symlink => links.extend(
                entry
                    .link_name()?
                    .map(|target| (place, target.into_owned())),
            ),
            EntryType::Regular => put(&place, |draft| entry.unpack(draft).map(drop))?,
            _ => {}
        }
    }
    links.sort();
    links.iter().rev().try_for_each(|(place, target)| {
        put(place, |draft| std::os::unix::fs::symlink(target, draft))
    })
}

fn put(place: &Path, write: impl FnMut(&Path) -> io::Result<()>) -> io::Result<()> {
    let parent = place.parent().unwrap_or(place);
    fs_err::create_dir_all(parent)?;
    let draft = tempfile::Builder::new().make_in(parent, write)?;
    fs_err::rename(draft.path(), place)
}

impl NodeFiles<'_> {
    async fn run_tar(
        &self,
        script: &str,
        args: &[&str],
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) -> Result<()> {
        let (shell, args) = (
            self.transfer.shell,
            [&[self.directory.as_str()], args].concat(),
        );
        let (session, errors) = shell
            .transport
            .start_with_errors(&script_line(script, &args))
            .await?;
        let Session {
            mut input,
            mut output,
            status,
        } = session;
        // A `tar` that stops reading says why itself.
        let send = async move { drop(tokio::io::copy(&mut from, &mut input).await) };
        let receive = async move {
            tokio::io::copy_buf(&mut output, &mut to).await?;
            to.flush().await
        };
        let ((), received, status) = tokio::join!(send, receive, status);
        if received.and(status)? == 0 {
            return Ok(());
        }
        let said = shorten(
            &shell
                .reporter
                .clean(errors.await.unwrap_or_default().trim()),
            2000,
        );
        Err(Error::new(
            ErrorKind::NodeFailed,
            format!("cannot copy `{}`\n{said}", self.root().display()),
        ))
    }

    /// Each path below the directory, with whether it is a directory.
    pub(super) async fn list_with_find(&self) -> Result<Vec<(PathBuf, bool)>> {
        let limit = self.transfer.config.raylift.command_timeout();
        let printed = self
            .transfer
            .shell
            .bulk_script(
                LIST,
                &[&self.directory],
                Input::Bytes(b""),
                self.place,
                limit,
            )
            .await?;
        let mut listed = std::collections::BTreeMap::new();
        for (kind, name) in printed
            .split(|byte| *byte == 0)
            .filter_map(<[u8]>::split_first)
        {
            let path = Path::new(OsStr::from_bytes(name));
            if is_inside(path) {
                listed.entry(path.to_owned()).or_insert(*kind == b'd');
                // A node that left a parent out would get past the check for a link in its place.
                listed.extend(
                    path.ancestors()
                        .skip(1)
                        .map(|parent| (parent.to_owned(), true)),
                );
            }
        }
        listed.remove(Path::new(""));
        Ok(listed.into_iter().collect())
    }

    pub(super) async fn send_archive(
        &self,
        mount: &Mount,
        paths: Vec<PathBuf>,
        meter: &Meter,
    ) -> Result<()> {
        let (entries, mode) = match &self.file_name {
            Some(name) => (vec![(mount.source.clone(), PathBuf::from(name))], 0o755),
            None => {
                let paths = paths
                    .into_iter()
                    .filter(|path| !path.as_os_str().is_empty());
                (
                    paths.map(|path| (mount.source.join(&path), path)).collect(),
                    mount.mode & 0o777 | 0o700,
                )
            }
        };
        let archive = files::in_background(move || pack(&entries)).await?;
        let size = archive.metadata()?.len();
        meter.update(|progress| progress.total = Some(size));
        self.run_tar(
            UNPACK,
            &[&format!("{mode:o}")],
            InspectReader::new(tokio::fs::File::from_std(archive), |bytes| {
                meter.add(bytes.len() as u64)
            }),
            tokio::io::sink(),
        )
        .await
    }

    pub(super) async fn fetch_archive(
        &self,
        paths: &[PathBuf],
        local: &Path,
        meter: &Meter,
    ) -> Result<()> {
        let names: BTreeSet<PathBuf> = match &self.file_name {
            Some(name) => [name.into()].into(),
            None => paths
                .iter()
                .filter(|path| !path.as_os_str().is_empty())
                .cloned()
                .collect(),
        };
        let list: Vec<u8> = names
            .iter()
            .flat_map(|name| [b"./", name.as_os_str().as_bytes(), b"\0"].concat())
            .collect();
        let mut archive = tempfile::tempfile()?;
        self.run_tar(
            PACK,
            &[],
            &list[..],
            InspectWriter::new(tokio::fs::File::from_std(archive.try_clone()?), |bytes| {
                meter.add(bytes.len() as u64)
            }),
        )
        .await?;
        archive.rewind()?;
        let (local, is_one_file) = (local.to_owned(), self.file_name.is_some());
        let place_of = move |name: &Path| {
            names
                .contains(name)
                .then(|| join(&local, if is_one_file { Path::new("") } else { name }))
        };
        Ok(files::in_background(move || unpack(io::BufReader::new(archive), place_of)).await?)
    }
}

#[test]
fn a_node_cannot_write_through_a_link_or_send_what_was_not_asked_for() {
    let (local, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for (name, link) in [
        ("./a", Some(outside.path())),
        ("./a/b", None),
        ("./unasked", None),
    ] {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        if let Some(target) = link {
            header.set_entry_type(EntryType::Symlink);
            header.set_link_name(target).unwrap();
        }
        header.set_size(0);
        header.set_mode(0o644);
        header.set_mtime(1);
        header.set_cksum();
        archive.append(&header, io::empty()).unwrap();
    }
    let bytes = archive.into_inner().unwrap().finish().unwrap();
    let unpacked = unpack(&bytes[..], |name| {
        name.starts_with("a").then(|| local.path().join(name))
    });
    assert!(
        unpacked.is_err()
            && local.path().join("a/b").is_file()
            && !local.path().join("unasked").exists()
    );
    assert_eq!(std::fs::read_dir(outside.path()).unwrap().count(), 0);
}
