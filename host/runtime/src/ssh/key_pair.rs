//! Key pairs that plugins name. The private halves stay here.

use std::path::PathBuf;

use raylift_core::names::slug;

use super::not_run;
use crate::{Environment, Error, ErrorKind, Result, files};

const MAX_PAIRS: usize = 200;

/// Where `ray up` has left a key of this name for this provider. Older versions add `.pem`.
fn from_ray(env: &Environment, plugin: &str, name: &str) -> Option<PathBuf> {
    let is_rays = name.starts_with(&format!("ray-autoscaler_{plugin}_")) && !name.contains('/');
    ["", ".pem"]
        .map(|extension| env.home.join(format!(".ssh/{name}{extension}")))
        .into_iter()
        .find(|path| is_rays && path.is_file())
}

pub(crate) fn path(env: &Environment, plugin: &str, name: &str) -> PathBuf {
    let own = env.dirs.data.join("keys").join(plugin).join(slug(name, 60)).join("key");
    from_ray(env, plugin, name).filter(|_| !own.exists()).unwrap_or(own)
}

pub(crate) async fn public_half(env: &Environment, plugin: &str, name: &str) -> Result<String> {
    let key = path(env, plugin, name);
    if Some(&key) == from_ray(env, plugin, name).as_ref() {
        let derived = env.command("ssh-keygen").args(["-y", "-P", "", "-f"]).arg(&key).output().await;
        let output = derived.map_err(|error| not_run("ssh-keygen", &error))?;
        let said = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        let unusable = || {
            Error::new(ErrorKind::Local, format!("cannot use Ray's key `{}`: {}", key.display(), said(&output.stderr)))
        };
        return output.status.success().then(|| said(&output.stdout)).ok_or_else(unusable);
    }
    let directory = key.parent().expect("the path has a directory");
    if !key.exists() {
        if files::entries(&directory.with_file_name(""))?.len() >= MAX_PAIRS {
            return Err(Error::new(ErrorKind::Denied, format!("it has its limit of {MAX_PAIRS} SSH keys")));
        }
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
