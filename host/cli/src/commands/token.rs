use std::time::Duration;

use clap::Subcommand;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use raylift_core::api::Result;
use raylift_core::api::server::{NewToken, Role, Token, TokenRequest};
use reqwest::Method;

use crate::client::escape;
use crate::context::Context;
use crate::render;

/// Make and revoke a server's tokens; with no tenant, those of its operators
#[derive(Subcommand)]
pub(crate) enum TokenCommand {
    /// Make a token, and print it this once
    Create {
        /// Whose it is, or what it is for
        name: String,
        #[arg(long, default_value = "member", value_parser = role())]
        role: Role,
        /// Such as 90 (seconds), 8h or 30d, and up to 366d
        #[arg(long, value_name = "TIME", default_value = "90d", value_parser = super::duration)]
        lifetime: Duration,
    },
    /// List the tokens, without their secrets
    List,
    /// End a token at once
    Revoke { id: String },
}

fn role() -> impl TypedValueParser<Value = Role> {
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
    ]
}

pub(super) async fn run(context: &Context, command: TokenCommand) -> Result<u8> {
    let server = context.require_server()?;
    let path = if server.tenant().await?.is_some() {
        "~/tokens"
    } else {
        "/v1/tokens"
    };
    Ok(match command {
        TokenCommand::Create {
            name,
            role,
            lifetime,
        } => {
            let request = TokenRequest {
                name,
                role,
                lifetime_s: Some(lifetime.as_secs().try_into().unwrap_or(u32::MAX)),
            };
            let made: NewToken = server.call(Method::POST, path, &request).await?;
            context.progress.note(format!(
                "token {} is for `{}`, as {}, until {}",
                made.token.id, made.token.name, made.token.role, made.token.expires
            ));
            context.result(&made, || made.secret.clone())
        }
        TokenCommand::List => {
            let tokens: Vec<Token> = server.all(path, usize::MAX).await?;
            context.result(&tokens, || {
                render::listing(&["ID", "NAME", "ROLE", "EXPIRES"], tokens.iter().map(row))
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
