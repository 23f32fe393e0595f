//! `login` and `logout`.

use std::time::Duration;

use clap::Args;
use raylift_core::api::people::{SignInMethods, TerminalSecret};
use raylift_core::api::server::{Named, NewToken, Token};
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_sys::{files, random_hex};
use reqwest::Method;
use serde_json::json;

use super::secret::read_value;
use crate::client::{Client, ServerLogin};
use crate::context::Context;

const APPROVE_WITHIN_S: u32 = 600;

/// Use a server from now on, by single sign-on or with a token
#[derive(Args)]
pub(crate) struct LoginArgs {
    /// Such as https://raylift.example.com
    url: String,
    /// Sign in with a browser, which may be on another machine [default on a terminal, if the server has single sign-on]
    #[arg(long)]
    sso: bool,
    /// Read a token from standard input or a hidden prompt
    #[arg(long, conflicts_with = "sso")]
    with_token: bool,
}

async fn by_single_sign_on(server: &Client) -> Result<String> {
    let secret = TerminalSecret {
        secret: random_hex::<32>(),
    };
    let (url, code) = (server.url(), secret.code());
    crate::output::err(format!(
        "open {url}/#/-/approve/{code} in any browser, and check that it shows the code {code}"
    ));
    for _ in 0..APPROVE_WITHIN_S {
        match server
            .call::<NewToken>(Method::POST, "/v1/sign-in/collect", &secret)
            .await
        {
            Err(error) if error.kind == ErrorKind::NotFound => {
                tokio::time::sleep(Duration::from_secs(1)).await
            }
            collected => return Ok(collected?.secret),
        }
    }
    Err(Error::new(
        ErrorKind::Timeout,
        "the code was not approved within ten minutes",
    )
    .hint("run `raylift login` again"))
}

pub(super) async fn run(context: &Context, args: LoginArgs) -> Result<u8> {
    let mut login = ServerLogin {
        url: args.url,
        token: "unread".into(),
        tenant: None,
    };
    let server = Client::new(&context.local.catalog(), login.clone())?;
    login.url = server.url().to_owned();
    let offers_sso = async || {
        server
            .get::<SignInMethods>("/v1/sign-in")
            .await
            .map(|methods| methods.single_sign_on)
    };
    if args.sso && !offers_sso().await? {
        return Err(
            Error::new(ErrorKind::Usage, "this server has no single sign-on")
                .hint("ask an admin for a token, and leave out `--sso`"),
        );
    }
    login.token = match args.sso
        || !args.with_token && context.can_ask() && offers_sso().await.unwrap_or(false)
    {
        true => by_single_sign_on(&server).await?,
        false => read_value(&format!("Token for {}: ", login.url))?
            .expose()
            .trim()
            .to_owned(),
    };
    let token: Token = Client::new(&context.local.catalog(), login.clone())?
        .get("/v1/me")
        .await?;
    // Any tenant's admin can add a user, so none of several tenants is chosen for them.
    let token = match context
        .tenant
        .as_ref()
        .and_then(|name| token.roles.get_key_value(name))
    {
        Some((name, role)) => Token {
            tenant: Some(name.clone()),
            role: *role,
            ..token.clone()
        },
        None if token.roles.len() > 1 => Token {
            tenant: None,
            ..token
        },
        None => token,
    };
    login.tenant.clone_from(&token.tenant);
    files::write_private(
        &ServerLogin::path(context.local.env()),
        format!("{:#}\n", json!(login)).as_bytes(),
    )?;
    let of = token
        .tenant
        .as_ref()
        .map(|tenant| format!(" of tenant `{tenant}`"))
        .or((token.roles.len() > 1)
            .then(|| " in one of several tenants, which `--tenant` chooses".into()))
        .unwrap_or_default();
    Ok(context.result(&json!({"url": login.url, "token": token}), || {
        format!(
            "logged in to {} as `{}`, {}{of}, until {}\ncommands now go there, unless you add `--no-server`",
            login.url, token.account(), token.role, token.expires
        )
    }))
}

pub(super) async fn log_out(context: &Context) -> Result<u8> {
    let end_session = async {
        let login =
            serde_json::from_slice(&std::fs::read(ServerLogin::path(context.local.env())).ok()?)
                .ok()?;
        let server = Client::new(&context.local.catalog(), login).ok()?;
        server
            .get::<Token>("/v1/me")
            .await
            .ok()
            .filter(|token| token.session)?;
        server.delete::<Named>("/v1/me").await.ok()
    };
    let has_ended = tokio::time::timeout(Duration::from_secs(5), end_session)
        .await
        .is_ok_and(|ended| ended.is_some());
    let changed =
        files::optional(fs_err::remove_file(ServerLogin::path(context.local.env())))?.is_some();
    Ok(context.result(&json!({"changed": changed}), || {
        if has_ended {
            "logged out, and the session has ended"
        } else if changed {
            "logged out; the token itself holds until it is revoked"
        } else {
            "you were not logged in"
        }
        .into()
    }))
}
