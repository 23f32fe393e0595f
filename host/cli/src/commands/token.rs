use std::time::Duration;

use clap::Subcommand;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use raylift_core::api::Result;
use raylift_core::api::server::{NewToken, Role, Token, TokenRequest};
use reqwest::Method;

use crate::client::escape;
use crate::context::Context;
use crate::render;

/// Create and revoke tokens
///
/// For an operator who gives no --tenant, these are the operators' tokens.
#[derive(Subcommand)]
pub(crate) enum TokenCommand {
    /// Make a token, and print it this once
    Create {
        /// What it is for. Unless it is a user's, this names its service account
        name: String,
        /// Make it act as this user [default: you, unless you are an admin]
        #[arg(long, value_name = "NAME")]
        user: Option<String>,
        /// [default: member, or viewer if that is your own]
        #[arg(long, value_parser = role())]
        role: Option<Role>,
        /// Such as 90 (seconds), 8h or 30d, and up to 366d
        #[arg(long, value_name = "TIME", default_value = "90d", value_parser = super::duration)]
        lifetime: Duration,
    },
    /// List the tokens, without their secrets
    List,
    /// End a token at once
    Revoke { id: String },
}

pub(super) fn role() -> impl TypedValueParser<Value = Role> {
    PossibleValuesParser::new(["viewer", "member", "admin", "operator"])
        .try_map(|word| serde_json::from_value::<Role>(word.into()))
}

fn row(token: &Token) -> Vec<String> {
    let revoked = token
        .revoked
        .as_ref()
        .map(|time| format!("revoked at {time}"));
    vec![
        token.id.clone(),
        token.name.clone(),
        token.role.to_string(),
        revoked.unwrap_or(token.expires.clone()),
        token.user.clone().unwrap_or_default(),
    ]
}

pub(super) async fn run(context: &Context, command: TokenCommand) -> Result<u8> {
    let server = context.require_server()?;
    let (me, tenant): (Token, _) = (server.get("/v1/me").await?, server.tenant().await?);
    let own_role = tenant
        .and_then(|tenant| me.roles.get(&tenant).copied())
        .unwrap_or(me.role);
    let has_only_own = me.user.is_some() && me.role < Role::Operator && own_role < Role::Admin;
    let path = &server
        .scoped(if has_only_own { "my-tokens" } else { "tokens" })
        .await?;
    Ok(match command {
        TokenCommand::Create {
            name,
            user,
            role,
            lifetime,
        } => {
            let request = TokenRequest {
                user,
                name,
                role: role.unwrap_or(own_role.min(Role::Member)),
                lifetime_s: Some(lifetime.as_secs().try_into().unwrap_or(u32::MAX)),
            };
            let made: NewToken = server.call(Method::POST, path, &request).await?;
            context.progress.note(format!(
                "token {} is for `{}`, as {}, until {}",
                made.token.id,
                made.token.account(),
                made.token.role,
                made.token.expires
            ));
            context.result(&made, || made.secret.clone())
        }
        TokenCommand::List => {
            let tokens: Vec<Token> = server.all(path, usize::MAX).await?;
            context.result(&tokens, || {
                render::listing(
                    &["ID", "NAME", "ROLE", "EXPIRES", "USER"],
                    tokens.iter().map(row),
                )
            })
        }
        TokenCommand::Revoke { id } => {
            let token: Token = server.delete(&format!("{path}/{}", escape(&id))).await?;
            context.result(&token, || {
                format!("the token of `{}` is revoked", token.name)
            })
        }
    })
}
