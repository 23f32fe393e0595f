//! The logins that `docker login` keeps, for OCI registries.

use std::process::Stdio;

use data_encoding::BASE64;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::Secret;
use raylift_core::yaml;
use raylift_sys::{UserScope, files};
use serde_json::Value;
use tokio::io::AsyncWriteExt;

use super::COMMAND_TIMEOUT;

/// The user that stands for a refresh token, in place of a password.
pub(crate) const TOKEN_USER: &str = "<token>";
const HUB: &str = "https://index.docker.io/v1/";

pub struct RegistryLogin {
    pub user: String,
    pub password: Secret,
}

fn login(user: &Value, password: &Value) -> Option<RegistryLogin> {
    Some(RegistryLogin {
        user: user.as_str()?.to_owned(),
        password: Secret::new(password.as_str().filter(|text| !text.is_empty())?),
    })
}

async fn from_helper(env: &UserScope, helper: &str, server: &str) -> Result<Option<RegistryLogin>> {
    let program = format!("docker-credential-{helper}");
    let failed = |why: String| {
        Error::new(
            ErrorKind::Denied,
            format!("cannot get a login from `{program}`: {why}"),
        )
    };
    let mut command = env.command(&program);
    command
        .arg("get")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let ask = async {
        let mut child = command.spawn()?;
        // It may fail before it reads, and then says why.
        let _ = child
            .stdin
            .take()
            .expect("the input is piped")
            .write_all(server.as_bytes())
            .await;
        child.wait_with_output().await
    };
    let output = tokio::time::timeout(COMMAND_TIMEOUT, ask)
        .await
        .map_err(|_| failed("it did not end".into()))?;
    match output.map_err(|error| failed(error.to_string()))? {
        output if output.status.success() => {
            let found: Value = serde_json::from_slice(&output.stdout)
                .map_err(|_| failed("it printed no JSON".into()))?;
            Ok(login(&found["Username"], &found["Secret"]))
        }
        output if output.stdout.starts_with(b"credentials not found") => Ok(None),
        output => Err(failed(
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
                .trim()
                .to_owned(),
        )),
    }
}

pub async fn find(env: &UserScope, host: &str) -> Result<Option<RegistryLogin>> {
    let directory = env
        .variable("DOCKER_CONFIG")
        .filter(|path| !path.is_empty());
    let path = env
        .resolve(directory.as_deref().unwrap_or("~/.docker"))
        .join("config.json");
    let Some(bytes) = files::optional(fs_err::read(&path))? else {
        return Ok(None);
    };
    let config = yaml::decode(&bytes)
        .ok()
        .and_then(|text| serde_json::from_str::<Value>(&text).ok());
    let config = config.ok_or_else(|| {
        Error::new(
            ErrorKind::InvalidConfig,
            format!("`{}` is not JSON", path.display()),
        )
    })?;
    let server = if host == "docker.io" { HUB } else { host };
    if let Some(helper) = config["credHelpers"][server]
        .as_str()
        .or(config["credsStore"].as_str())
        .filter(|name| !name.is_empty())
    {
        return from_helper(env, helper, server).await;
    }
    // Older versions of Docker wrote whole URLs.
    let is_for_host = |key: &str| {
        key == server
            || key
                .split_once("://")
                .and_then(|(_, rest)| rest.split('/').next())
                == Some(host)
    };
    let Some((_, entry)) = config["auths"]
        .as_object()
        .into_iter()
        .flatten()
        .find(|(key, _)| is_for_host(key))
    else {
        return Ok(None);
    };
    let packed = || {
        let pair =
            String::from_utf8(BASE64.decode(entry["auth"].as_str()?.as_bytes()).ok()?).ok()?;
        pair.split_once(':')
            .and_then(|(user, password)| login(&user.into(), &password.into()))
    };
    Ok(login(&TOKEN_USER.into(), &entry["identitytoken"])
        .or_else(packed)
        .or_else(|| login(&entry["username"], &entry["password"])))
}
