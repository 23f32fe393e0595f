//! Sessions: signing in from a browser, handing a session to a terminal, and signing out.

use std::time::{Duration, Instant, SystemTime};

use axum::http::StatusCode;
use raylift_core::api::people::{
    SignInMethods, SignInReturn, SignInStarted, TerminalApproval, TerminalSecret,
};
use raylift_core::api::server::{Named, NewToken, Token};
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_sys::lock;
use serde_json::json;

use super::guard::Call;
use super::io::{ApiError, ApiResult, Json};
use crate::oidc::Oidc;
use crate::state::Server;
use crate::time::timestamp;
use crate::users::SERVER;

/// Each makes requests to the identity provider, for anyone who asks.
const SIGN_INS_A_SECOND: f64 = 20.0;
const COLLECT_WITHIN: Duration = Duration::from_secs(60);
const TICKET: &str = "sign-in";

fn oidc(server: &Server) -> Result<&Oidc> {
    let oidc = server.oidc.as_ref().ok_or_else(|| {
        Error::new(ErrorKind::NotFound, "this server has no single sign-on")
            .hint("ask an admin for a token")
    })?;
    let busy = || {
        Error::new(
            ErrorKind::Throttled,
            "too many people are signing in at once",
        )
    };
    server
        .sign_ins
        .take(SIGN_INS_A_SECOND)
        .then_some(oidc)
        .ok_or_else(busy)
}

fn unauthorized(error: Error) -> ApiError {
    ApiError {
        status: StatusCode::UNAUTHORIZED,
        error,
    }
}

async fn new_session(
    server: &Server,
    user: &str,
    expires: String,
    how: &str,
) -> ApiResult<Json<NewToken>> {
    let made = server.tokens.make_session(user, expires).await?;
    for scope in server.users.roles(user).keys() {
        let tenant = Some(scope.as_str()).filter(|scope| *scope != SERVER);
        server
            .database
            .audit(
                tenant,
                &made.token.actor(),
                "session.create",
                "",
                "done",
                how,
            )
            .await?;
    }
    Ok(Json(made))
}

pub(super) fn own_token(call: &Call) -> Result<Token> {
    let token = call.server.tokens.live(&call.principal().token_id);
    token.ok_or_else(|| Error::new(ErrorKind::Denied, "the token has ended"))
}

pub(super) fn own_session(call: &Call) -> ApiResult<Token> {
    Some(own_token(call)?)
        .filter(|token| token.session)
        .ok_or_else(|| {
            ApiError::usage(
                "this is only for a session from single sign-on, and you have used a token",
            )
        })
}

pub(super) async fn me(call: Call, (): ()) -> ApiResult<Json<Token>> {
    let (mut token, principal) = (own_token(&call)?, call.principal());
    if token.session {
        token.roles = call.server.users.roles(token.account());
        token.roles.remove(SERVER);
    }
    Ok(Json(Token {
        tenant: principal.tenant.clone(),
        role: principal.role,
        ..token
    }))
}

pub(super) async fn sign_out(call: Call, (): ()) -> ApiResult<Json<Named>> {
    let session = own_session(&call)?;
    call.server
        .tokens
        .revoke_all(|token| token.id == session.id)
        .await?;
    Ok(Json(Named {
        name: session.account().to_owned(),
    }))
}

pub(super) async fn methods(call: Call, (): ()) -> ApiResult<Json<SignInMethods>> {
    Ok(Json(SignInMethods {
        single_sign_on: call.server.oidc.is_some(),
    }))
}

pub(super) async fn start(call: Call, (): ()) -> ApiResult<Json<SignInStarted>> {
    let (url, begun) = oidc(&call.server)?.start().await.map_err(unauthorized)?;
    Ok(Json(SignInStarted {
        url,
        ticket: call.server.cipher.close(TICKET, &json!(begun).to_string()),
    }))
}

pub(super) async fn finish(
    call: Call,
    Json(returned): Json<SignInReturn>,
) -> ApiResult<Json<NewToken>> {
    let (server, oidc) = (&call.server, oidc(&call.server)?);
    let begun = server
        .cipher
        .open(TICKET, &returned.ticket)
        .ok()
        .and_then(|text| serde_json::from_str(&text).ok());
    let begun = begun.ok_or_else(|| ApiError::usage("the ticket is not from this server"))?;
    let mut identity = oidc
        .finish(begun, returned.code, &returned.state)
        .await
        .map_err(unauthorized)?;
    identity
        .roles
        .retain(|scope, _| scope == SERVER || server.tenants.get(scope).is_ok());
    let roles = server
        .users
        .sign_in(&identity.name, &identity.subject, identity.roles)
        .await
        .map_err(unauthorized)?;
    if roles.is_empty() {
        let error = Error::new(
            ErrorKind::Denied,
            format!("`{}` has no role on this server", identity.name),
        );
        return Err(unauthorized(
            error.hint("ask a tenant's admin to run `raylift user set`"),
        ));
    }
    let expires =
        timestamp(SystemTime::now() + Duration::from_secs(3600) * oidc.config.session_hours());
    new_session(server, &identity.name, expires, "in a browser").await
}

pub(super) async fn approve(
    call: Call,
    Json(TerminalApproval { code }): Json<TerminalApproval>,
) -> ApiResult<Json<Named>> {
    let session = own_session(&call)?;
    let mut approvals = lock(&call.server.approvals);
    approvals.retain(|_, (time, earlier)| {
        time.elapsed() < COLLECT_WITHIN && earlier.token_id != session.id
    });
    approvals
        .entry(raylift_core::text::shorten(&code, 40))
        .or_insert((Instant::now(), call.principal().clone()));
    Ok(Json(Named {
        name: session.account().to_owned(),
    }))
}

/// The new session ends with the one that has approved it, so that sessions cannot renew each other for ever.
pub(super) async fn collect(
    call: Call,
    Json(secret): Json<TerminalSecret>,
) -> ApiResult<Json<NewToken>> {
    let approval = lock(&call.server.approvals).remove(&secret.code());
    let session = approval
        .filter(|(time, _)| time.elapsed() < COLLECT_WITHIN)
        .and_then(|(_, principal)| call.server.tokens.live(&principal.token_id));
    let session = session
        .ok_or_else(|| Error::new(ErrorKind::NotFound, "nobody has approved this code yet"))?;
    new_session(
        &call.server,
        session.account(),
        session.expires.clone(),
        "for a terminal",
    )
    .await
}
