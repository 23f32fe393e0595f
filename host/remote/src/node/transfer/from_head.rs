//! Giving a worker its files from the head's copy, so that they leave this machine only once.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use raylift_core::api::{Error, ErrorKind, Result, RunEnv};
use raylift_core::shell::under_home;
use raylift_core::transfer::{Content, Entry, UploadRecord};

use super::node_files::{NodeFiles, escaped, field, parse_hashes};
use super::{Transfer, join, pristine_directory};
use crate::node::mounts::Mount;
use crate::node::spread::Spread;
use crate::scripts;

/// A mount's files that are to be sent.
#[derive(Clone, Copy)]
pub(super) struct Outgoing<'a> {
    pub(super) mount: &'a Mount,
    /// The directory in the mount to which the paths are relative.
    pub(super) below: &'a Path,
    /// The versions that the node's record will name.
    pub(super) intended: &'a UploadRecord,
}

impl Outgoing<'_> {
    fn entry(&self, path: &Path) -> Option<&Entry> {
        let path = join(self.below, path);
        let intended = self
            .intended
            .entries
            .get(&path)
            .and_then(|entries| entries.first());
        intended.or(self.mount.files.get(&path))
    }

    pub(super) fn bytes(&self, paths: &[PathBuf]) -> u64 {
        paths
            .iter()
            .map(|path| self.mount.size_of(&join(self.below, path)))
            .sum()
    }
}

fn name_of(path: &Path) -> Vec<u8> {
    [b"./", path.as_os_str().as_bytes()].concat()
}

/// Splits paths into those that the head has in the wanted version, by the output of `pack.sh`, and the others.
fn split_by_listing(
    mut listing: &[u8],
    outgoing: Outgoing<'_>,
    paths: Vec<PathBuf>,
) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let mut kinds = HashMap::new();
    while let kind @ [_, ..] = field(&mut listing)? {
        kinds.insert(field(&mut listing)?, String::from_utf8_lossy(kind));
    }
    let hashes = parse_hashes(listing);
    let is_same = |path: &PathBuf| {
        let name = match outgoing.mount.file_name {
            Some(_) => kinds.keys().next()?.to_vec(),
            None => name_of(path),
        };
        let (kind, entry) = (kinds.get(&name[..])?, outgoing.entry(path)?);
        Some(match &entry.content {
            Content::Directory => *kind == format!("d {:o} ", entry.mode),
            Content::Link(target) => {
                kind.starts_with('l') && kind.splitn(3, ' ').nth(2) == Some(target)
            }
            Content::File(hash) => {
                *kind == format!("f {:o} ", entry.mode)
                    && *hashes.get(&escaped(&name)[..])? == hash.as_bytes()
            }
            Content::Unread => false,
        })
    };
    Ok(paths
        .into_iter()
        .partition(|path| is_same(path) == Some(true)))
}

impl NodeFiles<'_> {
    /// Returns the paths that are still to be sent.
    pub(super) async fn fetch_from_head(
        &self,
        outgoing: Outgoing<'_>,
        paths: Vec<PathBuf>,
    ) -> Vec<PathBuf> {
        let Transfer {
            shell,
            spread,
            node,
            ..
        } = self.transfer;
        let spread = spread
            .filter(|spread| self.is_on_host() && spread.suits(shell, outgoing.bytes(&paths)));
        let Some(spread) = spread else {
            return paths;
        };
        let what = format!("`{}`", outgoing.mount.target);
        let rest = self
            .fetch_through(spread, outgoing, paths.clone(), &what)
            .await;
        let Some(rest) = spread.or_directly(node, &what, rest) else {
            return paths;
        };
        if spread.suits(shell, outgoing.bytes(&rest)) {
            let why = Error::new(ErrorKind::Conflict, "the head has other versions of them");
            spread.or_directly::<()>(node, &format!("some files of {what}"), Err(why));
        }
        rest
    }

    async fn fetch_through(
        &self,
        spread: &Spread,
        outgoing: Outgoing<'_>,
        mut paths: Vec<PathBuf>,
        what: &str,
    ) -> Result<Vec<PathBuf>> {
        let (transfer, mount) = (self.transfer, outgoing.mount);
        let source = match transfer.head_has_pristine_copy && mount.file_name.is_none() {
            true => pristine_directory(&spread.head.node_directory(), &mount.target),
            false => {
                Transfer::new(&spread.head, transfer.config)
                    .locate(&mount.target)
                    .0
            }
        };
        let source = under_home(&source).map_or(source.clone(), |rest| format!("./{rest}"));
        let source = join(source.as_ref(), outgoing.below).display().to_string();
        let (script, mut rest) = (scripts::joined(&[scripts::PACK]), Vec::new());
        let parcel = loop {
            let list: Vec<u8> = paths
                .iter()
                .flat_map(|path| [name_of(path), vec![0]].concat())
                .collect();
            let args = [&source, mount.file_name.as_deref().unwrap_or_default()];
            let parcel = spread.make_on_head(&script, &args, &list).await?;
            let parcel = parcel
                .ok_or_else(|| Error::new(ErrorKind::NodeFailed, "the head has packed nothing"))?;
            let (same, other) = split_by_listing(&parcel.printed, outgoing, paths)?;
            if other.is_empty() {
                break parcel;
            }
            let is_hopeless =
                !rest.is_empty() || !spread.suits(transfer.shell, outgoing.bytes(&same));
            rest.extend(other);
            if is_hopeless {
                rest.extend(same);
                rest.sort();
                return Ok(rest);
            }
            paths = same;
        };
        let archive = spread
            .deliver(transfer.shell, &parcel, transfer.node, what)
            .await?;
        let mode = format!(
            "{:o}",
            self.file_name
                .as_ref()
                .map_or(mount.mode & 0o777 | 0o700, |_| 0o755)
        );
        // A container holds a mounted file by its inode.
        let flag = if self.place == RunEnv::Host {
            "--inplace"
        } else {
            ""
        };
        let name = self.file_name.as_deref().unwrap_or_default();
        let args = [
            "place_archive",
            &archive,
            &self.directory,
            &mode,
            name,
            flag,
        ];
        self.call(&[scripts::PLACE], &args, b"").await?;
        Ok(rest)
    }
}
