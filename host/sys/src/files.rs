//! Writing files that only their owner can read, whole or not at all.

use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use sha2::{Digest, Sha256};

fn naming(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(
        error.kind(),
        format!("cannot write `{}`: {error}", path.display()),
    )
}

pub fn private_dir(path: &Path) -> io::Result<()> {
    std::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .map_err(|error| naming(path, &error))
}

pub fn write_private(path: &Path, contents: &[u8]) -> io::Result<()> {
    replace(path, contents, false)
}

/// The same for a file that must outlast a loss of power.
pub fn write_durable(path: &Path, contents: &[u8]) -> io::Result<()> {
    replace(path, contents, true)
}

fn replace(path: &Path, contents: &[u8], syncs: bool) -> io::Result<()> {
    let directory = path.parent().unwrap_or(Path::new("."));
    private_dir(directory)?;
    let write = || {
        let mut draft = tempfile::NamedTempFile::new_in(directory)?;
        draft.write_all(contents)?;
        if syncs {
            draft.as_file().sync_all()?;
        }
        draft.persist(path)?;
        if syncs {
            std::fs::File::open(directory)?.sync_all()?;
        }
        Ok(())
    };
    write().map_err(|error| naming(path, &error))
}

/// For a file of the user's project, which keeps its mode or gets the usual one.
pub fn write_shared(path: &Path, contents: &[u8]) -> io::Result<()> {
    let path = &path.canonicalize().unwrap_or(path.to_owned());
    let mode = path
        .metadata()
        .map_or(PermissionsExt::from_mode(0o666), |found| {
            found.permissions()
        });
    let write = || {
        let mut draft = tempfile::Builder::new()
            .permissions(mode)
            .tempfile_in(path.with_file_name("."))?;
        draft.write_all(contents)?;
        draft
            .persist(path)
            .map(drop)
            .map_err(|failure| failure.error)
    };
    write().map_err(|error| naming(path, &error))
}

/// Writes a cache entry. Without one raylift is only slower, so failure is no error.
pub fn write_cache(path: &Path, contents: &[u8]) {
    if let Err(error) = write_private(path, contents) {
        tracing::debug!("{error}");
    }
}

/// Turns "no such file" into nothing.
pub fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
            ) =>
        {
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// The paths in a directory, in order. A missing one has none.
pub fn entries(directory: &Path) -> io::Result<Vec<std::path::PathBuf>> {
    let listed = optional(fs_err::read_dir(directory))?.into_iter().flatten();
    let mut paths = listed
        .map(|entry| Ok(entry?.path()))
        .collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// Removes the oldest of these files until the rest fit in so many bytes.
pub fn keep_newest(paths: Vec<std::path::PathBuf>, mut room: u64) {
    let dated = |path: std::path::PathBuf| {
        path.metadata()
            .ok()
            .map(|found| (found.modified().ok(), found.len(), path))
    };
    let mut all: Vec<_> = paths.into_iter().filter_map(dated).collect();
    all.sort();
    for (_, bytes, path) in all.into_iter().rev() {
        if bytes > room {
            let _ = std::fs::remove_file(path);
        }
        room = room.saturating_sub(bytes);
    }
}

/// For work on files of any size, which must not hold up heartbeats or Ctrl-C.
pub async fn in_background<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

/// For work that blocks where it cannot be awaited. A server's other tasks go on meanwhile.
pub fn aside<T>(work: impl FnOnce() -> T) -> T {
    match tokio::runtime::Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(tokio::runtime::RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
        _ => work(),
    }
}

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    bytes
}

/// `N` bytes that nobody can guess.
pub fn random_hex<const N: usize>() -> String {
    data_encoding::HEXLOWER.encode(&random_bytes::<N>())
}

pub fn random_uuid() -> String {
    uuid::Builder::from_random_bytes(random_bytes())
        .into_uuid()
        .to_string()
}

pub fn sha256_of(mut from: impl io::Read) -> io::Result<String> {
    let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 64 << 10]);
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(data_encoding::HEXLOWER.encode(&hasher.finalize())),
            length => hasher.update(&buffer[..length]),
        }
    }
}

#[test]
fn the_oldest_files_make_room() {
    let directory = tempfile::tempdir().unwrap();
    for (seconds, name) in [(3, "a"), (1, "b"), (2, "c")] {
        let mut file = std::fs::File::create(directory.path().join(name)).unwrap();
        file.write_all(b"12").unwrap();
        file.set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_secs(seconds))
            .unwrap();
    }
    keep_newest(entries(directory.path()).unwrap(), 5);
    assert_eq!(
        entries(directory.path()).unwrap(),
        ["a", "c"].map(|name| directory.path().join(name))
    );
}
