//! Users, their own tokens, and what they have used.

use raylift_core::api::people::{UsageReport, User, UserRequest};
use raylift_core::api::server::{NewToken, Page, Token, TokenRequest};
use raylift_core::api::{Error, ErrorKind};
use raylift_runtime::Month;
use raylift_sys::files;
use schemars::JsonSchema;
use serde::Deserialize;

use super::admin;
use super::guard::Call;
use super::io::{ApiError, ApiResult, Json, Paging, Query};
use super::sign_in::own_session;
use crate::users::{SERVER, user_name};

pub(super) async fn users(call: Call, Query(paging): Query<Paging>) -> ApiResult<Json<Page<User>>> {
    paging
        .of(
            call.server.users.of(call.scope()?.unwrap_or(SERVER)),
            |user| user.name.clone(),
        )
        .map(Json)
}

pub(super) async fn set_user(
    call: Call,
    Json(UserRequest { role }): Json<UserRequest>,
) -> ApiResult<Json<User>> {
    call.note(role.map_or("by their groups".into(), |role| format!("as {role}")));
    let (name, scope) = (
        user_name(call.param("user"))?,
        call.scope()?.unwrap_or(SERVER),
    );
    Ok(Json(call.server.users.set(&name, scope, role).await?))
}

pub(super) async fn remove_user(call: Call, (): ()) -> ApiResult<Json<User>> {
    let (name, scope, server) = (user_name(call.param("user"))?, call.scope()?, &call.server);
    let user = server.users.remove(&name, scope.unwrap_or(SERVER)).await?;
    // A session stays for the user's other tenants, and gives nothing in this one.
    let has_no_role = server.users.roles(&name).is_empty();
    server
        .tokens
        .revoke_all(|token| {
            token.user.as_ref() == Some(&name)
                && (has_no_role || !token.session && token.tenant.as_deref() == scope)
        })
        .await?;
    Ok(Json(user))
}

fn own_name(call: &Call) -> ApiResult<String> {
    super::sign_in::own_token(call)?.user.ok_or_else(|| {
        ApiError::usage("a service account has no tokens of its own, and an admin makes them")
    })
}

fn own_tokens(call: &Call) -> ApiResult<Vec<Token>> {
    let (name, mut tokens) = (own_name(call)?, call.server.tokens.of(call.scope()?));
    tokens.retain(|token| token.user.as_ref() == Some(&name));
    Ok(tokens)
}

pub(super) async fn my_tokens(
    call: Call,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<Token>>> {
    paging
        .of(own_tokens(&call)?, |token| token.id.clone())
        .map(Json)
}

pub(super) async fn make_my_token(
    call: Call,
    Json(request): Json<TokenRequest>,
) -> ApiResult<Json<NewToken>> {
    // A token that could make others would outlast its own expiry and revocation.
    let (name, role) = (
        own_session(&call)?.account().to_owned(),
        call.principal().role,
    );
    if request.role > role || request.user.as_ref().is_some_and(|user| *user != name) {
        return Err(Error::new(
            ErrorKind::Denied,
            format!("you can make tokens only for yourself, with a role up to `{role}`"),
        )
        .into());
    }
    admin::make_token(
        call,
        Json(TokenRequest {
            user: Some(name),
            ..request
        }),
    )
    .await
}

pub(super) async fn revoke_my_token(call: Call, (): ()) -> ApiResult<Json<Token>> {
    if own_tokens(&call)?
        .iter()
        .all(|token| token.id != call.param("token"))
    {
        return Err(
            Error::new(ErrorKind::NotFound, "you have no token with that id")
                .hint("`raylift token list` shows the ids")
                .into(),
        );
    }
    admin::revoke_token(call, ()).await
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct UsageQuery {
    /// Such as `2027-01`. By default, the current month of UTC.
    month: Option<String>,
}

pub(super) async fn usage(
    call: Call,
    Query(asked): Query<UsageQuery>,
) -> ApiResult<Json<UsageReport>> {
    let month = asked
        .month
        .map_or(Ok(Month::current()), |name| Month::named(&name))?;
    let is_of_one = call.scope()?.is_some();
    let tenants = if is_of_one {
        vec![call.tenant()?]
    } else {
        call.server.tenants.all()
    };
    let report = files::in_background(move || {
        let mut all = UsageReport {
            month: month.name.clone(),
            ..UsageReport::default()
        };
        for tenant in tenants {
            let own = tenant.runtime.usage_report(&month)?;
            all.rows.extend(own.rows);
            all.days.resize(own.days.len(), 0.0);
            all.days
                .iter_mut()
                .zip(own.days)
                .for_each(|(sum, cost)| *sum += cost);
            if is_of_one && month.name == Month::current().name {
                all.budgets = tenant.runtime.budgets()?;
            }
        }
        Ok::<_, Error>(all)
    });
    Ok(Json(report.await?))
}
