//! Packing a directory or a file as the zip that Ray's runtime environments take.

use std::io::{self, Cursor};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ignore::WalkBuilder;
use ignore::gitignore::GitignoreBuilder;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::quoted;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

/// What Ray's dashboard accepts.
pub(super) const MAX_BYTES: u64 = 100 << 20;
/// Past this, no directory is worth compressing to find out.
const MAX_UNPACKED_BYTES: u64 = 500 << 20;
const ALWAYS_LEFT_OUT: [&str; 5] = ["/.raylift", ".git", ".venv", "venv", "__pycache__"];

fn unreadable(root: &Path, error: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Usage,
        format!("cannot pack `{}`: {error}", root.display()),
    )
}

fn too_large(root: &Path, mut files: Vec<(u64, PathBuf)>) -> Error {
    files.sort_by(|one, other| other.cmp(one));
    let largest = quoted(
        files
            .iter()
            .take(3)
            .map(|(_, path)| path.strip_prefix(root).unwrap_or(path).display()),
    );
    unreadable(
        root,
        format_args!("Ray takes at most {} MiB", MAX_BYTES >> 20),
    )
    .hint(format!(
        "its largest files are {largest}; leave some out with `.rayignore` or `excludes`"
    ))
}

/// Each with its size, and the directories with none. Links are followed, as Ray follows them.
fn entries(root: &Path, excludes: &[String]) -> Result<Vec<(u64, PathBuf)>, ignore::Error> {
    let mut patterns = GitignoreBuilder::new(root);
    for pattern in ALWAYS_LEFT_OUT
        .into_iter()
        .chain(excludes.iter().map(String::as_str))
    {
        patterns.add_line(None, pattern)?;
    }
    let patterns = patterns.build()?;
    let mut walk = WalkBuilder::new(root);
    walk.standard_filters(false)
        .git_ignore(true)
        .require_git(false)
        .add_custom_ignore_filename(".rayignore");
    walk.follow_links(true).sort_by_file_path(Path::cmp);
    walk.filter_entry(move |entry| {
        !patterns
            .matched(entry.path(), entry.path().is_dir())
            .is_ignore()
    });
    let (mut found, mut total) = (Vec::new(), 0);
    for entry in walk.build() {
        let entry = match entry {
            // A link that leads nowhere, such as an editor's lock.
            Err(error)
                if error
                    .io_error()
                    .is_some_and(|error| error.kind() == io::ErrorKind::NotFound) =>
            {
                continue;
            }
            other => other?,
        };
        let metadata = entry.metadata()?;
        if metadata.is_file() || metadata.is_dir() {
            let size = if metadata.is_file() {
                metadata.len()
            } else {
                0
            };
            total += size;
            found.push((size, entry.into_path()));
        }
        if total > MAX_UNPACKED_BYTES {
            break;
        }
    }
    Ok(found)
}

/// The same files give the same bytes, so Ray is sent them once. With `named`, the zip holds `root`
/// itself and not only what is in it. `last_directory` is added as an empty one, after all else.
pub(super) fn pack(
    root: &Path,
    named: bool,
    excludes: &[String],
    last_directory: Option<&str>,
) -> Result<Vec<u8>> {
    let found = entries(root, excludes).map_err(|error| unreadable(root, error))?;
    if found.iter().map(|(size, _)| size).sum::<u64>() > MAX_UNPACKED_BYTES {
        return Err(too_large(root, found));
    }
    let base = if named {
        root.parent().unwrap_or(root)
    } else {
        root
    };
    let write = || -> io::Result<Vec<u8>> {
        let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
        for (_, path) in found.iter().filter(|(_, path)| path != base) {
            let name = path.strip_prefix(base).unwrap_or(path).to_string_lossy();
            let metadata = fs_err::metadata(path)?;
            let mode = if metadata.permissions().mode() & 0o100 != 0 {
                0o755
            } else {
                0o644
            };
            let options = SimpleFileOptions::DEFAULT.unix_permissions(mode);
            if metadata.is_dir() {
                zip.add_directory(name, options)?;
            } else {
                zip.start_file(
                    name,
                    options.compression_method(zip::CompressionMethod::Deflated),
                )?;
                io::copy(&mut fs_err::File::open(path)?, &mut zip)?;
            }
        }
        if let Some(name) = last_directory {
            zip.add_directory(name, SimpleFileOptions::DEFAULT.unix_permissions(0o755))?;
        }
        Ok(zip.finish()?.into_inner())
    };
    match write().map_err(|error| unreadable(root, error))? {
        bytes if bytes.len() as u64 > MAX_BYTES => Err(too_large(root, found)),
        bytes => Ok(bytes),
    }
}
