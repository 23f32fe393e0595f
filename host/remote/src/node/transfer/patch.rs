//! Uploading a small change in one round trip, however large the mount is.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use raylift_core::api::{Result, RunEnv};
use raylift_core::hash::sha256_hex;
use raylift_core::transfer::{Content, FileChange, NodeChanges, Patch, TRASH_DAYS};
use raylift_sys::Dirs;

use super::node_files::{field, room_request};
use super::upload::changes;
use super::{Transfer, UploadOptions, history};
use crate::node::mounts::Mount;
use crate::scripts;

/// Beyond this, rsync's sending only the changed parts of a file is worth its round trips.
const MAX_BYTES: u64 = 1 << 20;
/// In a larger mount a patch looks for what the node has removed, and not for what it has edited.
pub(super) const EDITS_FOUND_UP_TO_FILES: usize = 5000;

/// What has changed in a mount since this machine last uploaded it.
pub(crate) struct PackedPatch {
    patch: Patch,
    pub(super) old_version: String,
    pub(super) archive: Vec<u8>,
    /// Without the files, for only asking whether the patch applies.
    question: Vec<u8>,
}

pub struct Patched {
    pub changes: Vec<FileChange>,
    /// Otherwise the node has changes of its own, which need the full comparison.
    pub is_complete: bool,
}

fn append(
    archive: &mut tar::Builder<Vec<u8>>,
    path: &Path,
    (mode, time): (u32, i64),
    bytes: &[u8],
) -> io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(bytes.len() as u64);
    header.set_mode(mode);
    header.set_mtime(time.max(0) as u64);
    archive.append_data(&mut header, path, bytes)
}

fn start_archive(patch: &Patch) -> io::Result<tar::Builder<Vec<u8>>> {
    let mut archive = tar::Builder::new(Vec::new());
    archive.follow_symlinks(false);
    let pair = |(path, content): (&PathBuf, &Option<Content>)| {
        let text = content.as_ref().map(Content::to_text).unwrap_or_default();
        [text.as_bytes(), b"\0./", path.as_os_str().as_bytes(), b"\0"].concat()
    };
    for (name, bytes) in [
        ("expected", patch.expected.iter().flat_map(pair).collect()),
        (
            "room",
            room_request(&patch.upload, &patch.upload.record, None),
        ),
        ("entries", patch.record_suffix()),
    ] {
        append(&mut archive, name.as_ref(), (0o600, 0), &bytes)?;
    }
    Ok(archive)
}

/// None where a file is no longer the one that was scanned.
fn pack(mount: &Mount, patch: &Patch) -> io::Result<Option<Vec<u8>>> {
    let mut archive = start_archive(patch)?;
    archive.append_dir("files", &mount.source)?;
    for (path, entry) in patch
        .expected
        .keys()
        .filter_map(|path| mount.files.get_key_value(path))
    {
        let (source, name) = (mount.source.join(path), Path::new("files").join(path));
        match &entry.content {
            Content::File(hash) => {
                let bytes = fs_err::read(&source)?;
                if sha256_hex(&bytes) != *hash {
                    return Ok(None);
                }
                append(
                    &mut archive,
                    &name,
                    (entry.mode, fs_err::metadata(&source)?.mtime()),
                    &bytes,
                )?;
            }
            content if crate::node::mounts::content_of(&source)? != *content => return Ok(None),
            _ => archive.append_path_with_name(source, name)?,
        }
    }
    archive.into_inner().map(Some)
}

impl PackedPatch {
    pub(crate) fn of(mount: &Mount, dirs: &Dirs, cluster: &str) -> Option<Self> {
        let old_version = history::uploaded_version(dirs, cluster, mount)
            .filter(|_| mount.file_name.is_none())?;
        let patch = match old_version == mount.version {
            true => Patch::default(),
            false => Patch::between(
                &history::uploaded_bytes(dirs, cluster, mount, &old_version)?,
                &mount.files,
                |path| mount.leaves_out(path),
            )?,
        };
        let bytes: u64 = patch
            .upload
            .send
            .iter()
            .map(|path| mount.size_of(path))
            .sum();
        let archive = (bytes <= MAX_BYTES).then(|| pack(mount, &patch))?.ok()??;
        Some(Self {
            question: start_archive(&patch)
                .and_then(tar::Builder::into_inner)
                .ok()?,
            patch,
            old_version,
            archive,
        })
    }
}

fn parse_changes(mut output: &[u8]) -> NodeChanges {
    let mut changes = NodeChanges::default();
    while let Ok([kind, name @ ..]) = field(&mut output) {
        let path = Path::new(OsStr::from_bytes(name));
        let path = path.strip_prefix(".").unwrap_or(path).to_owned();
        match kind {
            b'c' => changes.files.push(path),
            b'd' => changes.directories.push(path),
            _ => drop(changes.listed.insert(path)),
        }
    }
    changes
}

impl Transfer<'_> {
    /// None where the node needs the full comparison, and nothing has been changed. Without `applies` it only asks.
    pub(super) async fn try_patch(
        &self,
        mount: &Mount,
        options: UploadOptions,
        applies: bool,
    ) -> Result<Option<Patched>> {
        let (path, place) = self.locate(&mount.target);
        let is_usual = options.removes && !options.overwrites && !options.from_head;
        let packed = mount
            .patch
            .as_ref()
            .filter(|_| is_usual && self.shell.transport.as_ssh().is_some());
        let Some(packed) = packed else {
            return Ok(None);
        };
        let (old, new) = (
            self.version(&packed.old_version),
            self.version(&mount.version),
        );
        let args = [
            "patch",
            &path,
            &old,
            &new,
            if applies { "apply" } else { "check" },
            &TRASH_DAYS.to_string(),
            if mount.files.len() <= EDITS_FOUND_UP_TO_FILES {
                "with-files"
            } else {
                ""
            },
        ];
        let parts = [
            scripts::PATHS,
            scripts::MAKE_ROOM,
            scripts::COMMIT,
            scripts::PLACE,
            scripts::PATCH,
        ];
        let place = if self.shell.container.is_some() {
            place
        } else {
            RunEnv::Host
        };
        let output = self
            .call(
                place,
                &path,
                &parts,
                &args,
                if applies {
                    &packed.archive
                } else {
                    &packed.question
                },
            )
            .await?;
        let mut rest = output.as_slice();
        let (Ok(b"applies"), Ok(trash)) = (field(&mut rest), field(&mut rest)) else {
            return Ok(None);
        };
        let changes = changes(mount, &packed.patch.upload);
        if !trash.is_empty() {
            self.tell_of_trash(&changes, &String::from_utf8_lossy(trash));
        }
        let is_complete = !packed.patch.misses(&mount.files, &parse_changes(rest));
        Ok(Some(Patched {
            changes,
            is_complete,
        }))
    }

    /// Unlike a full upload, this is safe on many nodes at once even if they share a disk.
    pub async fn patch(&self, mount: &Mount, options: UploadOptions) -> Result<Patched> {
        let patched = self.try_patch(mount, options, true).await?;
        Ok(patched.unwrap_or(Patched {
            changes: Vec::new(),
            is_complete: false,
        }))
    }

    /// Another cluster's upload of the same files is another version, since a cluster removes only what it has uploaded.
    pub(super) fn version(&self, of_files: &str) -> String {
        sha256_hex(format!("{}\n{of_files}", self.shell.cluster_slug))[..32].to_owned()
    }
}
