//! The server itself, tenants, tokens, secrets and the audit log.

use std::sync::LazyLock;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use raylift_core::api::server::{
    AuditRecord, Named, NewToken, Page, SecretValue, TenantInfo, Token, TokenRequest,
};
use raylift_core::api::{Error, ErrorKind};
use raylift_core::tenancy::Policy;
use raylift_core::text::{Secret, quoted};
use raylift_runtime::{Service, TenantRuntime};
use raylift_sys::{VERSION, files};
use serde_json::{Value, json};

use super::guard::Call;
use super::io::{ApiResult, Json, Paging, Query, send_file};
use crate::users::{SERVER, user_name};

const MAX_SECRETS: usize = 1000;

pub(super) async fn health(call: Call, (): ()) -> ApiResult<Json<Value>> {
    call.server
        .database
        .run(|db| db.query_row("SELECT count(*) FROM key_check", [], |_| Ok(())))
        .await?;
    Ok(Json(json!({"version": VERSION})))
}

pub(super) async fn metrics(call: Call, (): ()) -> ApiResult<Response> {
    Ok((
        [(
            header::CONTENT_TYPE,
            "application/openmetrics-text; version=1.0.0; charset=utf-8",
        )],
        call.server.metrics.text(&call.server.tenants),
    )
        .into_response())
}

pub(super) async fn openapi(_: Call, (): ()) -> ApiResult<Json<&'static Value>> {
    static DOCUMENT: LazyLock<Value> = LazyLock::new(super::openapi);
    Ok(Json(&DOCUMENT))
}

pub(super) async fn backup(call: Call, (): ()) -> ApiResult<Response> {
    let file = files::in_background(move || {
        crate::backup::make(&call.server.options.directory, &call.server.cipher)
    })
    .await?;
    send_file(file, ())
}

pub(super) async fn audit(
    call: Call,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<AuditRecord>>> {
    let records = call
        .server
        .database
        .audit_records(
            call.scope()?.map(str::to_owned),
            paging.before()?,
            paging.limit()? + 1,
        )
        .await?;
    Ok(Json(Page::of(
        records
            .into_iter()
            .map(|record| (record.id.to_string(), record))
            .collect(),
        paging.limit()?,
    )))
}

pub(super) async fn tokens(
    call: Call,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<Token>>> {
    paging
        .of(call.server.tokens.of(call.scope()?), |token| {
            token.id.clone()
        })
        .map(Json)
}

pub(super) async fn make_token(
    call: Call,
    Json(mut request): Json<TokenRequest>,
) -> ApiResult<Json<NewToken>> {
    if let Some(user) = &mut request.user {
        *user = user_name(user)?;
        let (roles, scope) = (
            call.server.users.roles(user),
            call.scope()?.unwrap_or(SERVER),
        );
        let is_own = *user == call.principal().account;
        // Or an admin could act as an operator who is not a user of the tenant.
        let role = roles.get(scope).or(roles.get(SERVER).filter(|_| is_own));
        if role.is_none_or(|role| *role < request.role) {
            let error = Error::new(
                ErrorKind::Usage,
                format!("`{user}` does not have the role `{}` here", request.role),
            );
            return Err(error.hint("`raylift user set` gives a role").into());
        }
    }
    let made = call
        .server
        .tokens
        .make_token(call.scope()?, request, Some(&call.principal().account))
        .await?;
    call.note(format!(
        "{} as {}, until {}",
        made.token.actor(),
        made.token.role,
        made.token.expires
    ));
    Ok(Json(made))
}

pub(super) async fn revoke_token(call: Call, (): ()) -> ApiResult<Json<Token>> {
    Ok(Json(
        call.server
            .tokens
            .revoke_token(call.scope()?, call.param("token"))
            .await?,
    ))
}

pub(super) async fn tenants(
    call: Call,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<TenantInfo>>> {
    let (
        Page {
            items: tenants,
            next,
        },
        mut items,
    ) = (
        paging.of(call.server.tenants.all(), |tenant| tenant.name.clone())?,
        Vec::new(),
    );
    for tenant in tenants {
        items.push(tenant.describe().await?);
    }
    Ok(Json(Page { items, next }))
}

pub(super) async fn tenant(call: Call, (): ()) -> ApiResult<Json<TenantInfo>> {
    Ok(Json(call.tenant()?.describe().await?))
}

#[derive(Default, serde::Deserialize, schemars::JsonSchema)]
#[serde(default)]
pub(super) struct SetOptions {
    /// Allow a policy whose budget is spent already, so that it stops or deletes running clusters.
    end_clusters: bool,
}

fn check_ends_nothing(runtime: &TenantRuntime, policy: &Policy) -> Result<(), Error> {
    let (ended, verb) = (
        runtime.over_budget(policy)?,
        json!(policy.budget.when_spent),
    );
    if ended.is_empty() {
        return Ok(());
    }
    let message = format!(
        "the budget of this policy is spent, so it would {} {} now",
        verb.as_str().unwrap_or_default(),
        quoted(ended)
    );
    Err(Error::conflict(
        message,
        "to allow that, add `?end_clusters=true`",
    ))
}

pub(super) async fn set_tenant(
    call: Call,
    (Query(options), Json(policy)): (Query<SetOptions>, Json<Policy>),
) -> ApiResult<Json<TenantInfo>> {
    if let (Ok(tenant), false) = (call.tenant(), options.end_clusters) {
        let (runtime, policy) = (tenant.runtime.clone(), policy.clone());
        files::in_background(move || check_ends_nothing(&runtime, &policy)).await?;
    }
    call.note(json!(policy).to_string());
    Ok(Json(
        call.server
            .tenants
            .set(call.param("tenant"), policy, |tenant| {
                call.server.keep_tidy(tenant)
            })
            .await?
            .describe()
            .await?,
    ))
}

pub(super) async fn remove_tenant(call: Call, (): ()) -> ApiResult<Json<Named>> {
    let tenant = call.tenant()?;
    call.server
        .tenants
        .remove(&tenant, &call.server.tokens, &call.server.users)
        .await?;
    Ok(Json(Named {
        name: tenant.name.clone(),
    }))
}

pub(super) async fn secrets(
    call: Call,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<String>>> {
    paging
        .of(
            call.tenant()?.service().secret_names().await?,
            String::clone,
        )
        .map(Json)
}

pub(super) async fn set_secret(
    call: Call,
    Json(SecretValue { value }): Json<SecretValue>,
) -> ApiResult<Json<Named>> {
    let (tenant, name) = (call.tenant()?, call.param("secret").to_owned());
    if tenant
        .service()
        .secret_names()
        .await?
        .iter()
        .filter(|other| **other != name)
        .count()
        >= MAX_SECRETS
    {
        return Err(Error::new(
            ErrorKind::Quota,
            format!("the tenant has its limit of {MAX_SECRETS} secrets"),
        )
        .into());
    }
    tenant
        .service()
        .set_secret(&name, &Secret::new(value))
        .await?;
    tenant.dashboards.clear();
    tenant.nodes.clear();
    Ok(Json(Named { name }))
}

pub(super) async fn remove_secret(call: Call, (): ()) -> ApiResult<Json<Named>> {
    call.tenant()?
        .service()
        .remove_secret(call.param("secret"))
        .await?;
    Ok(Json(Named {
        name: call.param("secret").into(),
    }))
}
