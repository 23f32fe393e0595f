//! From a token to who is asking, and with which role.

use std::time::Duration;

use raylift_core::api::server::Token;
use raylift_core::api::{Error, ErrorKind, Result};

use crate::state::Server;
use crate::tokens::Principal;
use crate::users::SERVER;

/// A session acts in the tenant that is `asked` for, if its user has a role there, and else in their first.
pub(crate) fn principal_of(
    server: &Server,
    token: &Token,
    asked: Option<&str>,
) -> Result<Principal> {
    let Some(user) = &token.user else {
        return Ok(Principal::from(token));
    };
    let roles = server.users.roles(user);
    let scope = match token.session {
        false => token.tenant.as_deref(),
        true if roles.contains_key(SERVER) => None,
        true => asked
            .filter(|tenant| roles.contains_key(*tenant))
            .or(roles.keys().next().map(String::as_str)),
    };
    let role = roles
        .get(SERVER)
        .or(scope.and_then(|tenant| roles.get(tenant)))
        .copied();
    let role = role.ok_or_else(|| {
        Error::new(ErrorKind::Denied, format!("`{user}` has no role here"))
            .hint("sign in again, or ask an admin")
    })?;
    Ok(Principal {
        tenant: scope.map(str::to_owned),
        role: if token.session {
            role
        } else {
            role.min(token.role)
        },
        ..Principal::from(token)
    })
}

/// Whether they may still do all that they could when their request began.
pub(crate) fn has_access(server: &Server, principal: &Principal) -> bool {
    let now = server
        .tokens
        .live(&principal.token_id)
        .and_then(|token| principal_of(server, &token, principal.tenant.as_deref()).ok());
    now.is_some_and(|now| {
        now.role >= principal.role && (now.tenant.is_none() || now.tenant == principal.tenant)
    })
}

pub(crate) async fn access_ends(server: &Server, principal: &Principal) {
    while has_access(server, principal) {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
