use clap::Subcommand;
use raylift_core::api::people::{User, UserRequest};
use raylift_core::api::server::{Role, Token};
use raylift_core::api::{Event, Result};
use reqwest::Method;

use crate::client::escape;
use crate::context::Context;
use crate::render;

/// Manage a tenant's users
///
/// For an operator who gives no --tenant, these are the users of the whole server.
#[derive(Subcommand)]
pub(crate) enum UserCommand {
    /// List the users, with their roles
    List,
    /// Add a user or change their role, and undo a removal
    Set {
        /// As the identity provider names them, which is usually an email address
        name: String,
        /// [default: the role that their groups give]
        #[arg(long, value_parser = super::token::role())]
        role: Option<Role>,
    },
    /// Remove a user, and end their sessions, tokens and open streams; their clusters stay
    Remove {
        name: String,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
    },
}

fn role(user: &User) -> String {
    match user.role {
        Some(role) if user.from_groups => format!("{role}, by group"),
        Some(role) => role.to_string(),
        None if user.removed => "removed".into(),
        None => "none".into(),
    }
}

pub(super) async fn run(context: &Context, command: UserCommand) -> Result<u8> {
    let server = context.require_server()?;
    let path = server.scoped("users").await?;
    let place = server
        .tenant()
        .await?
        .map_or("the whole server".into(), |tenant| {
            format!("tenant `{tenant}`")
        });
    Ok(match command {
        UserCommand::List => {
            let users: Vec<User> = server.all(&path, usize::MAX).await?;
            let row = |user: &User| {
                vec![
                    user.name.clone(),
                    role(user),
                    user.signed_in.clone().unwrap_or("never".into()),
                ]
            };
            context.result(&users, || {
                render::listing(&["NAME", "ROLE", "SIGNED IN"], users.iter().map(row))
            })
        }
        UserCommand::Set { name, role: wanted } => {
            let user: User = server
                .call(
                    Method::PUT,
                    &format!("{path}/{}", escape(&name)),
                    &UserRequest { role: wanted },
                )
                .await?;
            context.result(&user, || {
                format!("the role of `{}` in {place} is {}", user.name, role(&user))
            })
        }
        UserCommand::Remove { name, yes } => {
            context.require(
                yes,
                &format!("Remove `{name}` from {place}, and revoke their tokens?"),
                "-y",
            )?;
            let user: User = server.delete(&format!("{path}/{}", escape(&name))).await?;
            // An admin who has removed themselves can no longer look.
            let tokens: Vec<Token> = server
                .all(&server.scoped("tokens").await?, usize::MAX)
                .await
                .unwrap_or_default();
            for token in tokens.iter().filter(|token| {
                token.made_by.as_ref() == Some(&user.name) && token.revoked.is_none()
            }) {
                context.progress.show(&Event::Warning {
                    message: format!(
                        "they made a token for `{}`, as {}, which still works",
                        token.account(),
                        token.role
                    ),
                    hint: Some(format!(
                        "if they may have kept it, run `raylift token revoke {}`",
                        token.id
                    )),
                });
            }
            context.result(&user, || format!("`{}` is removed from {place}; `raylift list` shows whether they have clusters left", user.name))
        }
    })
}
