//! OS Login, with which a Google account has one user name and its own SSH keys on all machines.

use raylift_sdk::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use crate::api::{Api, items, text};

pub(super) struct Login {
    /// None until the account's first key is registered.
    pub(super) user: Option<String>,
    /// What was changed, or would be.
    pub(super) change: Option<String>,
}

fn user_name(profile: &Value) -> Option<String> {
    let accounts = items(&profile["posixAccounts"]);
    let account = accounts
        .iter()
        .find(|account| account["primary"] == true)
        .or(accounts.first())?;
    account["username"].as_str().map(str::to_owned)
}

/// Makes sure that the account accepts `key`, which is a type and its material.
pub(super) fn register(api: &Api, key: &str, read_only: bool) -> Result<Login> {
    let email = api.host.credential("google")?.account.ok_or_else(|| {
        Error::new(
            ErrorKind::Denied,
            "the machines use OS Login, and your login does not say whose account it is",
        )
        .hint("log in with `gcloud auth application-default login`, or with a service account")
    })?;
    let profile = api.one(api.os_login("GET", &[&email, "loginProfile"]))?;
    let is_this = |known: &Value| {
        let expiry = text(&known["expirationTimeUsec"]).parse::<u64>();
        text(&known["key"])
            .split_whitespace()
            .take(2)
            .eq(key.split(' '))
            && !expiry.is_ok_and(|expiry| expiry / 1000 < api.host.now_ms())
    };
    let user = user_name(&profile);
    let mut keys = profile["sshPublicKeys"]
        .as_object()
        .into_iter()
        .flat_map(|keys| keys.values());
    if user.is_some() && keys.any(is_this) {
        return Ok(Login { user, change: None });
    }
    let change = Some(format!("register an SSH key for `{email}` with OS Login"));
    if read_only {
        return Ok(Login { user, change });
    }
    let request = api.os_login("POST", &[&format!("{email}:importSshPublicKey")]);
    let imported = api.one(request.json(&json!({"key": format!("{key} raylift")})))?;
    let user = user_name(&imported["loginProfile"]).ok_or_else(|| {
        Error::new(ErrorKind::Denied, format!("OS Login gives `{email}` no user name in this project"))
            .hint("an account from another organisation needs the role `roles/compute.osLoginExternalUser`")
    })?;
    Ok(Login {
        user: Some(user),
        change,
    })
}
