//! What every request passes through: who is asking, whether they may, and the record of it.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::extract::{FromRequestParts, RawPathParams, Request};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use raylift_core::api::server::Role;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_sys::lock;
use schemars::SchemaGenerator;
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;

use super::io::{ApiError, ApiResult, Input, Responder};
use crate::access::principal_of;
use crate::anonymous::AnonymousConnection;
use crate::database::audit;
use crate::options::without_paths;
use crate::state::Server;
use crate::tenants::Tenant;
use crate::tokens::Principal;

/// Of the refusals that anyone can cause without end, the audit log takes this many a second.
pub(super) const FLOOD_RECORDS: f64 = 1.0;

#[derive(Clone, Copy)]
pub(super) enum RouteAccess {
    Anyone,
    /// With at least this role.
    Token(Role),
}

type Describe = fn(&mut SchemaGenerator) -> Value;
type Handle = Box<dyn Fn(Call, Request) -> BoxFuture<'static, ApiResult<Response>> + Send + Sync>;

pub(super) struct ApiRoute<H = (Handle, [Describe; 2])> {
    pub(super) method: Method,
    pub(super) path: String,
    pub(super) access: RouteAccess,
    /// Its name in the OpenAPI document, the logs and the metrics.
    pub(super) id: &'static str,
    pub(super) summary: &'static str,
    /// Its successes are in the audit log too.
    audited: bool,
    pub(super) handler: H,
}

impl ApiRoute<()> {
    pub(super) fn builder(
        line: &str,
        access: RouteAccess,
        id: &'static str,
        summary: &'static str,
    ) -> Self {
        let (method, path) = line
            .split_once(' ')
            .expect("a route is a method and a path");
        let (method, path) = (
            method.parse().expect("the method is valid"),
            path.replace('~', "/v1/tenants/{tenant}"),
        );
        Self {
            audited: method != Method::GET,
            method,
            path,
            access,
            id,
            summary,
            handler: (),
        }
    }

    pub(super) fn audited(self) -> Self {
        Self {
            audited: true,
            ..self
        }
    }

    /// For a POST that only reads, or that anyone can send.
    pub(super) fn unaudited(self) -> Self {
        Self {
            audited: false,
            ..self
        }
    }

    pub(super) fn to<
        I: Input,
        O: Responder + 'static,
        F: Future<Output = ApiResult<O>> + Send + 'static,
    >(
        self,
        handler: fn(Call, I) -> F,
    ) -> ApiRoute {
        let handle: Handle = Box::new(move |call, request| {
            async move { Ok(handler(call, I::read(request).await?).await?.respond()) }.boxed()
        });
        let Self {
            method,
            path,
            access,
            id,
            summary,
            audited,
            ..
        } = self;
        ApiRoute {
            method,
            path,
            access,
            id,
            summary,
            audited,
            handler: (handle, [I::describe, O::describe]),
        }
    }
}

/// A request that has passed the guard.
#[derive(Clone)]
pub(super) struct Call {
    pub(super) server: Arc<Server>,
    pub(super) headers: HeaderMap,
    principal: Option<Principal>,
    params: Vec<(String, String)>,
    /// What the route adds to its record in the audit log.
    detail: Arc<Mutex<String>>,
    /// Among the tenant's requests that are under way.
    place: Option<Arc<OwnedSemaphorePermit>>,
}

impl Call {
    pub(super) fn principal(&self) -> &Principal {
        self.principal.as_ref().expect("the route needs a token")
    }

    pub(super) fn optional(&self, name: &str) -> Option<&str> {
        self.params
            .iter()
            .find(|(known, _)| known == name)
            .map(|(_, value)| value.as_str())
    }

    pub(super) fn param(&self, name: &str) -> &str {
        self.optional(name).expect("the route has the parameter")
    }

    pub(super) fn tenant(&self) -> ApiResult<Arc<Tenant>> {
        Ok(self.server.tenants.get(self.param("tenant"))?)
    }

    /// The tenant of a route that is there for tenants and for the whole server.
    pub(super) fn scope(&self) -> ApiResult<Option<&str>> {
        self.optional("tenant")
            .map(|name| self.tenant().map(|_| name))
            .transpose()
    }

    /// For what outlasts its reply, and so is no longer a request that is under way.
    pub(super) fn detached(&self) -> Self {
        Self {
            place: None,
            ..self.clone()
        }
    }

    pub(super) fn note(&self, detail: String) {
        *lock(&self.detail) = detail;
    }

    fn own_tenant(&self) -> Option<Arc<Tenant>> {
        self.server
            .tenants
            .get(self.principal.as_ref()?.tenant.as_ref()?)
            .ok()
    }

    fn admit(&mut self, role: Role) -> ApiResult<()> {
        let given = self
            .headers
            .get(header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '));
        let secret = given
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map(|(_, secret)| secret.trim());
        let secret = secret.ok_or_else(|| {
            ApiError::new(
                StatusCode::UNAUTHORIZED,
                ErrorKind::Denied,
                "this needs `Authorization: Bearer TOKEN`",
            )
        })?;
        let token = self.server.tokens.check(secret).map_err(|(error, ended)| {
            self.principal = ended.as_deref().map(Principal::from);
            ApiError {
                status: StatusCode::UNAUTHORIZED,
                error,
            }
        })?;
        let principal = principal_of(&self.server, &token, self.optional("tenant"));
        let principal = principal.map_err(|error| ApiError {
            status: StatusCode::UNAUTHORIZED,
            error,
        })?;
        self.principal = Some(principal.clone());
        self.place = self
            .own_tenant()
            .map(|tenant| tenant.count_request())
            .transpose()?
            .map(Arc::new);
        let denied = |message: String| Err(Error::new(ErrorKind::Denied, message).into());
        match (self.optional("tenant"), &principal.tenant) {
            (Some(asked), Some(own)) if asked != own && token.session => denied(format!(
                "`{}` has no role in that tenant",
                principal.account
            )),
            (Some(asked), Some(own)) if asked != own => {
                denied(format!("the token is only for tenant `{own}`"))
            }
            _ if principal.role < role => denied(format!(
                "this needs the role `{role}`, and the token has `{}`",
                principal.role
            )),
            _ => Ok(()),
        }
    }

    /// A caller's records are its own tenant's, so one tenant cannot write to another's log.
    async fn record(&self, route: &ApiRoute, outcome: Result<StatusCode, &ApiError>) -> Result<()> {
        let (outcome, detail) = match outcome {
            // An operation makes its own records.
            Ok(status) if route.audited && status != StatusCode::ACCEPTED => {
                ("done", lock(&self.detail).clone())
            }
            Err(ApiError {
                status: StatusCode::TOO_MANY_REQUESTS,
                ..
            }) if self.principal.is_none() => return Ok(()),
            Err(ApiError {
                status: StatusCode::UNAUTHORIZED,
                ..
            }) if !self.server.anonymous.take(FLOOD_RECORDS * 5.0) => {
                return Ok(());
            }
            Err(ApiError {
                status: StatusCode::TOO_MANY_REQUESTS,
                ..
            }) if self
                .own_tenant()
                .is_some_and(|tenant| !tenant.floods.take(FLOOD_RECORDS)) =>
            {
                return Ok(());
            }
            Err(ApiError { status, error })
                if route.audited || [401, 403, 429].contains(&status.as_u16()) =>
            {
                (audit::outcome_of(error), error.message.clone())
            }
            _ => return Ok(()),
        };
        let tenant = self
            .principal
            .as_ref()
            .and_then(|token| token.tenant.as_deref().or(self.scope().ok()?));
        let subject: Vec<_> = self
            .params
            .iter()
            .filter(|(name, value)| name != "tenant" || Some(&**value) != tenant)
            .map(|(_, value)| &**value)
            .collect();
        let actor = self
            .principal
            .as_ref()
            .map_or("unknown".into(), |principal| principal.user.clone());
        self.server
            .database
            .audit(
                tenant,
                &actor,
                route.id,
                &subject.join(" "),
                outcome,
                &detail,
            )
            .await
    }
}

async fn pass(server: Arc<Server>, route: Arc<ApiRoute>, request: Request) -> Response {
    let (start, (mut parts, body)) = (Instant::now(), request.into_parts());
    let params = RawPathParams::from_request_parts(&mut parts, &())
        .await
        .ok();
    let owned = params
        .iter()
        .flatten()
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect();
    let mut call = Call {
        server: server.clone(),
        headers: parts.headers.clone(),
        principal: None,
        params: owned,
        detail: Arc::default(),
        place: None,
    };
    let admitted = match route.access {
        RouteAccess::Anyone => Ok(()),
        RouteAccess::Token(role) => call.admit(role),
    };
    if let (Ok(()), Some(_), Some(connection)) = (
        &admitted,
        &call.principal,
        parts.extensions.get::<Arc<AnonymousConnection>>(),
    ) {
        connection.trust();
    }
    let outcome = match admitted.and(params.ok_or_else(|| ApiError::usage("the path is not UTF-8")))
    {
        Ok(_) => (route.handler.0)(call.clone(), Request::from_parts(parts, body)).await,
        Err(failure) => Err(failure),
    };
    let ending = outcome.as_ref().map(Response::status);
    if let Err(error) = call.record(&route, ending).await {
        tracing::error!(route = route.id, "{error}");
    }
    let response = outcome.unwrap_or_else(|ApiError { status, error }| {
        if status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!(route = route.id, "{error}");
        }
        ApiError {
            status,
            error: without_paths(&server.options.directory, error),
        }
        .into_response()
    });
    let (status, took, token) = (
        response.status().as_u16(),
        start.elapsed(),
        call.principal.as_ref(),
    );
    server.metrics.count(route.id, status, took);
    tracing::info!(
        route = route.id,
        status,
        ms = took.as_millis() as u64,
        tenant = token.and_then(|token| token.tenant.as_deref()),
        token = token.map(|token| &*token.token_id),
        "request"
    );
    response
}

/// On a task of its own, so that a client that leaves cannot stop a change halfway.
pub(super) async fn answer(
    server: Arc<Server>,
    route: Arc<ApiRoute>,
    request: Request,
) -> Response {
    let bug = |_| {
        ApiError::from(Error::new(
            ErrorKind::Local,
            "the server has met a bug, which its log shows",
        ))
        .into_response()
    };
    let mut response = tokio::spawn(pass(server, route, request))
        .await
        .unwrap_or_else(bug);
    // Much of what the API gives is a tenant's, and none of it is a page.
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, "sandbox"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response
            .headers_mut()
            .insert(name, HeaderValue::from_static(value));
    }
    response
}
