//! Key pairs that plugins name. The private halves stay here.

use std::path::PathBuf;

use raylift_core::names::slug;

use super::not_run;
use crate::{Environment, Error, ErrorKind, Result, files};

pub(crate) fn path(env: &Environment, plugin: &str, name: &str) -> PathBuf {
    env.dirs.data.join("keys").join(plugin).join(slug(name, 60)).join("key")
}

pub(crate) async fn public_half(env: &Environment, plugin: &str, name: &str) -> Result<String> {
    let key = path(env, plugin, name);
    let directory = key.parent().expect("the path has a directory");
    if !key.exists() {
        // The pair appears whole, and of two that race the first stays.
        let draft = directory.with_extension(files::random_hex::<4>());
        files::private_dir(&draft)?;
        let keygen = env
            .command("ssh-keygen")
            .args(["-q", "-t", "ed25519", "-N", "", "-C", "raylift", "-f"])
            .arg(draft.join("key"))
            .output();
        let output = keygen.await.map_err(|error| not_run("ssh-keygen", &error))?;
        if !output.status.success() || fs_err::rename(&draft, directory).is_err() {
            fs_err::remove_dir_all(&draft)?;
        }
        if !key.exists() {
            return Err(Error::new(
                ErrorKind::Local,
                format!("cannot make an SSH key: {}", String::from_utf8_lossy(&output.stderr).trim()),
            ));
        }
    }
    Ok(fs_err::read_to_string(key.with_extension("pub"))?.trim().to_owned())
}
