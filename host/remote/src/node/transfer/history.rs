//! What this machine remembers of its own copies. Losing it only makes later copies more careful.

use std::io::Read;
use std::path::{Path, PathBuf};

use raylift_core::api::Result;
use raylift_core::hash::sha256_hex;
use raylift_core::transfer::{Content, Contents, Entry, UploadRecord};
use raylift_sys::{Dirs, files};

use super::join;
use crate::node::mounts::Mount;

fn directory(dirs: &Dirs) -> PathBuf {
    dirs.state.join("copies")
}

fn read(path: &Path) -> Result<UploadRecord> {
    Ok(UploadRecord::parse(
        &files::optional(fs_err::read(path))?.unwrap_or_default(),
    ))
}

/// A record's paths are relative, so these start at the root directory.
fn key(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

/// Stands in an entry's mode, which downloads have no use for.
fn source_number(node: &str) -> u32 {
    u32::from_str_radix(&sha256_hex(node)[..8], 16).expect("a digest is hexadecimal")
}

/// The version that a download last put at each path below `root`, from one node or from any.
pub fn downloaded(dirs: &Dirs, root: &Path, node: Option<&str>) -> Result<Contents> {
    let mut entries = read(&directory(dirs).join("downloads"))?
        .within(key(root))
        .entries;
    if let Some(source) = node.map(source_number) {
        entries.retain(|_, versions| versions.iter().all(|version| version.mode == source));
    }
    Ok(entries
        .into_iter()
        .filter_map(|(path, mut versions)| Some((path, versions.pop()?.content)))
        .collect())
}

pub(super) fn add_downloaded(
    dirs: &Dirs,
    root: &Path,
    node: &str,
    mut contents: Contents,
) -> Result<()> {
    contents.retain(|_, content| !matches!(content, Content::Directory | Content::Unread));
    if contents.is_empty() {
        return Ok(());
    }
    files::private_dir(&directory(dirs))?;
    let path = directory(dirs).join("downloads");
    let lock = std::fs::File::create(path.with_extension("lock"))?;
    lock.lock()?;
    let mut record = read(&path)?;
    record
        .entries
        .retain(|path, _| Path::new("/").join(path).symlink_metadata().is_ok());
    for (path, content) in contents {
        record.entries.insert(
            key(&join(root, &path)).to_owned(),
            vec![Entry {
                content,
                mode: source_number(node),
            }],
        );
    }
    Ok(files::write_private(&path, &record.to_bytes())?)
}

fn upload_path(dirs: &Dirs, cluster: &str, mount: &Mount) -> PathBuf {
    directory(dirs).join(&sha256_hex(format!("{cluster}\n{}", mount.target))[..32])
}

/// The files of this mount when this machine last applied it.
pub fn uploaded(dirs: &Dirs, cluster: &str, mount: &Mount) -> Result<UploadRecord> {
    read(&upload_path(dirs, cluster, mount))
}

/// The version of those files. It stands in the place of the cluster, at the start of the record.
pub(super) fn uploaded_version(dirs: &Dirs, cluster: &str, mount: &Mount) -> Option<String> {
    let (file, mut start) = (
        std::fs::File::open(upload_path(dirs, cluster, mount)).ok()?,
        Vec::new(),
    );
    file.take(100).read_to_end(&mut start).ok()?;
    Some(UploadRecord::parse(&start).cluster).filter(|version| !version.is_empty())
}

/// The stored record, unless another command has just replaced it.
pub(super) fn uploaded_bytes(
    dirs: &Dirs,
    cluster: &str,
    mount: &Mount,
    version: &str,
) -> Option<Vec<u8>> {
    let bytes = std::fs::read(upload_path(dirs, cluster, mount)).ok()?;
    (UploadRecord::parse(&bytes[..bytes.len().min(100)]).cluster == version).then_some(bytes)
}

pub fn set_uploaded(dirs: &Dirs, cluster: &str, mount: &Mount) {
    if uploaded_version(dirs, cluster, mount).as_ref() != Some(&mount.version) {
        let entries = mount
            .files
            .iter()
            .map(|(path, entry)| (path.clone(), vec![entry.clone()]));
        let record = UploadRecord {
            cluster: mount.version.clone(),
            entries: entries.collect(),
            version: String::new(),
        };
        files::write_cache(&upload_path(dirs, cluster, mount), &record.to_bytes());
    }
}
