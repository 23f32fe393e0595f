//! A tenant's private SSH keys. They are stored encrypted, and since `ssh` needs a file, each has a
//! plain copy in the server's runtime directory while the server runs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use raylift_core::api::Result;
use raylift_sys::{Cipher, Environment, TenantScope, files};

const ENCRYPTED: &str = "key.encrypted";

fn plain_copies(env: &Environment) -> PathBuf {
    env.runtime_path("keys", 16).with_extension("keys")
}

/// `pair` is a key pair's directory, `keys/OWNER/NAME`.
fn label(pair: &Path) -> String {
    let name = |path: &Path| {
        path.file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    };
    format!(
        "ssh-key.{}.{}",
        name(pair.parent().unwrap_or(pair)),
        name(pair)
    )
}

pub(crate) fn plain_copy(env: &Environment, pair: &Path) -> PathBuf {
    plain_copies(env).join(label(pair))
}

/// Writes the encrypted form of `private` into `directory`, which is or will become `pair`.
pub fn store(cipher: &Cipher, pair: &Path, directory: &Path, private: &str) -> Result<()> {
    let path = directory.join(ENCRYPTED);
    files::write_private(&path, cipher.close(&label(pair), private).as_bytes())?;
    Ok([&path, directory]
        .iter()
        .try_for_each(|written| fs_err::File::open(written)?.sync_all())?)
}

/// Makes the plain copies. A key that was stored as plain text, as in version 0.1, is encrypted first.
pub fn unlock(env: &Environment) -> Result<()> {
    let Some(TenantScope { cipher, .. }) = env.tenant().map(Arc::as_ref) else {
        return Ok(());
    };
    for owner in files::entries(&env.dirs.data.join("keys"))? {
        for pair in files::entries(&owner)? {
            if let Some(private) = files::optional(fs_err::read_to_string(pair.join("key")))? {
                store(cipher, &pair, &pair, &private)?;
                fs_err::remove_file(pair.join("key"))?;
            }
            if let Some(stored) = files::optional(fs_err::read_to_string(pair.join(ENCRYPTED)))? {
                // One that does not open is an interrupted draft, or damaged. Only its own logins fail.
                let Ok(private) = cipher.open(&label(&pair), &stored) else {
                    continue;
                };
                env.check_runtime_dir()?;
                files::write_private(&plain_copy(env, &pair), private.as_bytes())?;
            }
        }
    }
    Ok(())
}

pub fn remove_plain_copies(env: &Environment) {
    let _ = std::fs::remove_dir_all(plain_copies(env));
}
