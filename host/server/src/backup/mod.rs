//! A backup of a running server, as a compressed tar archive that is encrypted with the server's key.

mod cipher;

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use raylift_core::api::{Error, ErrorKind, Result, chain};
use raylift_sys::{Cipher, files};
use rusqlite::Connection;

use crate::database::{self, Database};
use crate::options::{KEY_FILE, ServerOptions, key};

type Archive = tar::Builder<GzEncoder<File>>;

fn add_database(archive: &mut Archive, directory: &Path, name: &Path) -> Result<()> {
    let scratch = tempfile::tempdir_in(directory.join("cache"))?;
    let (copy, db) = (
        scratch.path().join("copy"),
        Connection::open(directory.join(name)).map_err(database::failure)?,
    );
    db.execute("VACUUM INTO ?", [copy.to_string_lossy()])
        .map_err(database::failure)?;
    Ok(archive.append_path_with_name(copy, name)?)
}

/// A log may grow meanwhile, so the size is that of what was read.
fn add_file(archive: &mut Archive, path: &Path, name: &Path) -> std::io::Result<()> {
    let (found, mut header) = (path.symlink_metadata()?, tar::Header::new_gnu());
    if !found.is_file() {
        return archive.append_path_with_name(path, name);
    }
    let contents = std::fs::read(path)?;
    header.set_metadata(&found);
    header.set_size(contents.len() as u64);
    archive.append_data(&mut header, name, &contents[..])
}

/// The server's database comes first, so an operation that ends meanwhile is only done again.
pub(crate) fn make(directory: &Path, cipher: &Cipher) -> Result<File> {
    files::private_dir(&directory.join("cache"))?;
    let mut archive = tar::Builder::new(GzEncoder::new(
        tempfile::tempfile_in(directory.join("cache"))?,
        Compression::fast(),
    ));
    archive.follow_symlinks(false);
    add_database(&mut archive, directory, database::FILE.as_ref())?;
    for tenant in files::entries(&directory.join("tenants"))? {
        let name = |path: &Path| {
            path.strip_prefix(directory)
                .expect("it was found there")
                .to_owned()
        };
        let databases = ["state/raylift.db", "state/ledger.db"].map(|own| tenant.join(own));
        for own in databases.iter().filter(|own| own.exists()) {
            add_database(&mut archive, directory, &name(own))?;
        }
        let is_wanted = |path: &Path| {
            let is_part_of = |own: &std::path::PathBuf| {
                path.as_os_str()
                    .as_encoded_bytes()
                    .starts_with(own.as_os_str().as_encoded_bytes())
            };
            path != tenant.join("cache") && !databases.iter().any(is_part_of)
        };
        for entry in walkdir::WalkDir::new(&tenant)
            .into_iter()
            .filter_entry(|entry| is_wanted(entry.path()))
        {
            files::optional(
                entry
                    .map_err(Into::into)
                    .and_then(|entry| add_file(&mut archive, entry.path(), &name(entry.path()))),
            )?;
        }
    }
    let (mut plain, mut file) = (
        archive.into_inner()?.finish()?,
        tempfile::tempfile_in(directory.join("cache"))?,
    );
    plain.rewind()?;
    cipher::encrypt(cipher, plain, &file)?;
    Ok(file.rewind().map(|()| file)?)
}

/// The archive in a backup. Those of version 0.1 are not encrypted.
fn archive_in(backup: &Path, cipher: &Cipher, scratch: &Path) -> std::io::Result<File> {
    let (mut file, mut start) = (File::open(backup)?, Vec::new());
    (&file)
        .take(cipher::MAGIC.len() as u64)
        .read_to_end(&mut start)?;
    if start == cipher::MAGIC {
        let plain = tempfile::tempfile_in(scratch)?;
        cipher::decrypt(cipher, &file, &plain)?;
        file = plain;
    }
    file.rewind().map(|()| file)
}

/// Into a directory that has at most the key. It is left as it was unless the whole backup can be read, and the key fits.
pub async fn restore(backup: &Path, options: &ServerOptions) -> Result<()> {
    let directory = &options.directory;
    if files::entries(directory)?
        .iter()
        .any(|path| !path.ends_with(KEY_FILE))
    {
        return Err(Error::new(
            ErrorKind::Conflict,
            format!("`{}` is not empty", directory.display()),
        )
        .hint("restore into a new directory"));
    }
    files::private_dir(directory)?;
    let (draft, cipher) = (
        tempfile::tempdir_in(directory)?,
        key(&options.key_path(), false)?,
    );
    let unpack = || {
        let mut archive =
            tar::Archive::new(GzDecoder::new(archive_in(backup, &cipher, draft.path())?));
        archive.unpack(draft.path())?;
        // The checksum is at the very end.
        std::io::copy(&mut archive.into_inner(), &mut std::io::sink())?;
        draft
            .path()
            .join(database::FILE)
            .metadata()
            .map_err(|_| std::io::Error::other("it is not a server's backup"))
    };
    unpack().map_err(|error| {
        Error::new(
            ErrorKind::Usage,
            format!("cannot restore `{}`: {}", backup.display(), chain(&error)),
        )
    })?;
    Database::open(&draft.path().join(database::FILE), &cipher).await?;
    for tenant in files::entries(&draft.path().join("tenants"))? {
        raylift_runtime::mark_runs_as_restored(&tenant.join("state"))?;
    }
    Ok(["tenants", database::FILE].iter().try_for_each(|name| {
        files::optional(fs_err::rename(
            draft.path().join(name),
            directory.join(name),
        ))
        .map(drop)
    })?)
}
