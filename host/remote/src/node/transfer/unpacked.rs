//! Downloading from a directory on this machine, by the same rules as from a node.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use raylift_core::api::Result;
use raylift_core::transfer::{Content, Contents, DownloadInput, UploadRecord};
use raylift_sys::{Environment, files};

use super::download::{Downloaded, read_local};
use super::history;
use crate::node::mounts::content_of;

/// Nothing is written through a link, and no file is ever half there.
fn place(from: &Path, to: &Path, content: &Content) -> Result<()> {
    let parent = to.parent().unwrap_or(to);
    fs_err::create_dir_all(parent)?;
    let draft = match content {
        Content::Directory => return Ok(fs_err::create_dir_all(to)?),
        Content::Link(target) => {
            tempfile::Builder::new().make_in(parent, |path| symlink(target, path))?
        }
        _ => tempfile::Builder::new().make_in(parent, |path| fs_err::copy(from, path).map(drop))?,
    };
    Ok(draft.persist(to).map_err(|failure| failure.error)?)
}

/// Copies what `wanted` accepts of `from` into `to`. It replaces earlier downloads of the same `origin`, and keeps
/// any other version unless `overwrites` is set.
pub fn copy_unpacked(
    env: &Environment,
    (from, to): (&Path, &Path),
    wanted: impl Fn(&Path) -> bool,
    (origin, overwrites): (&str, bool),
) -> Result<Downloaded> {
    fs_err::create_dir_all(to)?;
    let (root, mut node) = (fs_err::canonicalize(to)?, Contents::new());
    for entry in walkdir::WalkDir::new(from).min_depth(1) {
        let full = entry.map_err(std::io::Error::from)?.into_path();
        let path = full.strip_prefix(from).unwrap_or(&full).to_owned();
        if wanted(&path) {
            node.insert(path, content_of(&full)?);
        }
    }
    let parents = node.keys().flat_map(|path| path.ancestors().skip(1));
    let parents: Vec<PathBuf> = parents
        .filter(|path| *path != Path::new(""))
        .map(Path::to_owned)
        .collect();
    node.extend(parents.into_iter().map(|path| (path, Content::Directory)));
    let from_anywhere = history::downloaded(&env.dirs, &root, None)?;
    let local = read_local(|_| false, &root, &node, &from_anywhere)?;
    let plan = DownloadInput {
        node: &node,
        local: &local,
        record: &UploadRecord::default(),
        downloaded: &history::downloaded(&env.dirs, &root, Some(origin))?,
        respects_deletions: false,
        overwrites,
    }
    .plan();
    for (path, content) in plan
        .fetch
        .iter()
        .filter_map(|path| node.get_key_value(path))
    {
        place(&from.join(path), &root.join(path), content)?;
    }
    for path in &plan.remove {
        files::optional(fs_err::remove_file(root.join(path)))?;
    }
    let fetched: std::collections::HashSet<_> = plan.fetch.iter().collect();
    node.retain(|path, content| fetched.contains(path) || local.get(path) == Some(content));
    history::add_downloaded(&env.dirs, &root, origin, node)?;
    Ok(Downloaded::of(&plan, &root, &env.local()?.working_dir))
}
