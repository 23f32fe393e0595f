//! `login` and `logout`.

use clap::Args;
use raylift_core::api::Result;
use raylift_core::api::server::Token;
use raylift_sys::files;
use serde_json::json;

use super::secret::read_value;
use crate::client::{Client, ServerLogin};
use crate::context::Context;

/// Use a server from now on, with a token from standard input or a hidden prompt
#[derive(Args)]
pub(crate) struct LoginArgs {
    /// Such as https://raylift.example.com
    url: String,
}

pub(super) async fn run(context: &Context, args: LoginArgs) -> Result<u8> {
    let mut login = ServerLogin {
        url: args.url,
        token: "unread".into(),
        tenant: None,
    };
    login.url = Client::new(&context.local.catalog(), login.clone())?
        .url()
        .to_owned();
    login.token = read_value(&format!("Token for {}: ", login.url))?
        .expose()
        .trim()
        .to_owned();
    let token: Token = Client::new(&context.local.catalog(), login.clone())?
        .get("/v1/me")
        .await?;
    login.tenant.clone_from(&token.tenant);
    files::write_private(
        &ServerLogin::path(context.local.env()),
        format!("{:#}\n", json!(login)).as_bytes(),
    )?;
    let of = token
        .tenant
        .as_ref()
        .map(|tenant| format!(" of tenant `{tenant}`"))
        .unwrap_or_default();
    Ok(context.result(&json!({"url": login.url, "token": token}), || {
        format!(
            "logged in to {} as `{}`, {}{of}, until {}\ncommands now go there, unless you add `--no-server`",
            login.url, token.name, token.role, token.expires
        )
    }))
}

pub(super) fn log_out(context: &Context) -> Result<u8> {
    let changed =
        files::optional(fs_err::remove_file(ServerLogin::path(context.local.env())))?.is_some();
    Ok(context.result(&json!({"changed": changed}), || {
        if changed {
            "logged out; the token itself holds until it is revoked"
        } else {
            "you were not logged in"
        }
        .into()
    }))
}
