//! Key pairs that plugins name. The private halves stay here.

use std::path::{Path, PathBuf};

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::names::slug;
use raylift_sys::{Environment, Tool, files, not_run};

use super::tenant_keys;

const MAX_PAIRS: usize = 200;
/// A name that starts with this is only looked for, and never generated.
const ONLY_FROM_RAY: &str = "ray:";

/// Where `ray up` has left a key of this name for this provider. Older versions add `.pem`.
fn from_ray(env: &Environment, plugin: &str, name: &str) -> Option<PathBuf> {
    let home = &env.local().ok()?.home;
    let name = name.strip_prefix(ONLY_FROM_RAY).unwrap_or(name);
    let extensions: &[&str] = match plugin {
        _ if name.contains('/') => &[],
        _ if name.starts_with(&format!("ray-autoscaler_{plugin}_")) => &["", ".pem"],
        // Ray's first provider names the file for the key pair alone, which a cluster file may choose.
        "aws" => &[".pem"],
        _ => &[],
    };
    let path = |extension| home.join(format!(".ssh/{name}{extension}"));
    extensions.iter().map(path).find(|path| path.is_file())
}

fn directory(env: &Environment, plugin: &str, name: &str) -> PathBuf {
    env.dirs.data.join("keys").join(plugin).join(slug(name, 60))
}

/// The private key, as `ssh` reads it.
pub fn path(env: &Environment, plugin: &str, name: &str) -> PathBuf {
    let directory = directory(env, plugin, name);
    if env.tenant().is_some() {
        return tenant_keys::plain_copy(env, &directory);
    }
    from_ray(env, plugin, name)
        .filter(|_| !directory.join("key").exists())
        .unwrap_or(directory.join("key"))
}

/// The pair appears whole, and of two that race the first stays.
async fn generate(env: &Environment, directory: &Path) -> Result<()> {
    if files::entries(&directory.with_file_name(""))?.len() >= MAX_PAIRS {
        return Err(Error::new(
            ErrorKind::Denied,
            format!("it has its limit of {MAX_PAIRS} SSH keys"),
        ));
    }
    env.check_runtime_dir()?;
    let scratch = tempfile::tempdir_in(&env.dirs.runtime)?;
    let mut keygen = env.tool(Tool::SshKeygen);
    keygen
        .args(["-q", "-t", "ed25519", "-N", "", "-C", "raylift", "-f"])
        .arg(scratch.path().join("key"));
    let output = keygen
        .output()
        .await
        .map_err(|error| not_run("ssh-keygen", &error))?;
    if !output.status.success() {
        let message = format!(
            "cannot make an SSH key: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
        return Err(Error::new(ErrorKind::Local, message));
    }
    let (draft, read) = (directory.with_extension(files::random_hex::<4>()), |name| {
        fs_err::read_to_string(scratch.path().join(name))
    });
    files::write_private(&draft.join("key.pub"), read("key.pub")?.as_bytes())?;
    match env.tenant() {
        Some(tenant) => tenant_keys::store(&tenant.cipher, directory, &draft, &read("key")?)?,
        None => files::write_private(&draft.join("key"), read("key")?.as_bytes())?,
    }
    if fs_err::rename(&draft, directory).is_err() {
        fs_err::remove_dir_all(&draft)?;
    }
    Ok(())
}

pub async fn public_half(env: &Environment, plugin: &str, name: &str) -> Result<String> {
    let key = path(env, plugin, name);
    if Some(&key) == from_ray(env, plugin, name).as_ref() {
        let derived = env
            .tool(Tool::SshKeygen)
            .args(["-y", "-P", "", "-f"])
            .arg(&key)
            .output()
            .await;
        let output = derived.map_err(|error| not_run("ssh-keygen", &error))?;
        let said = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        let unusable = || {
            Error::new(
                ErrorKind::Local,
                format!(
                    "cannot use Ray's key `{}`: {}",
                    key.display(),
                    said(&output.stderr)
                ),
            )
        };
        return output
            .status
            .success()
            .then(|| said(&output.stdout))
            .ok_or_else(unusable);
    }
    if let Some(name) = name.strip_prefix(ONLY_FROM_RAY) {
        let message = format!("`ray up` has left no key `{name}` on this machine");
        return Err(Error::new(ErrorKind::NotFound, message));
    }
    let directory = directory(env, plugin, name);
    if !directory.join("key.pub").exists() {
        generate(env, &directory).await?;
    }
    tenant_keys::unlock(env)?;
    Ok(fs_err::read_to_string(directory.join("key.pub"))?
        .trim()
        .to_owned())
}

/// No plugin can have this name, so none can ask for the tenant's key.
const KEY_OWNER: &str = "_tenant";

/// The key with which a server logs in to a tenant's hosts.
pub(crate) fn tenant_key(env: &Environment) -> PathBuf {
    path(env, KEY_OWNER, "key")
}

pub async fn tenant_public_key(env: &Environment) -> Result<String> {
    public_half(env, KEY_OWNER, "key").await
}
