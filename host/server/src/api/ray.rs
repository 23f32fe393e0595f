//! The connection to a cluster's Ray dashboard. All that comes from there is the tenant's, and untrusted.
//!
//! Programs use it under the API, with their token. A browser gets a link to another port, so that
//! the pages have an origin in which the server keeps nothing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use raylift_core::api::server::DashboardLink;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::tenancy::MAX_UPLOAD_BYTES;
use raylift_runtime::ClusterService;
use raylift_sys::{lock, random_hex};

use super::guard::{Call, FLOOD_RECORDS};
use super::io::{ApiError, ApiResult, Json, steady};
use crate::access::{access_ends, has_access};
use crate::anonymous::AnonymousConnection;
use crate::dashboards::{DashboardHandle, Ticket};
use crate::listen::TIMEOUT;
use crate::options::without_paths;
use crate::state::Server;
use crate::tenants::Tenant;
use crate::tokens::Principal;

const TICKET_LASTS: Duration = Duration::from_secs(3600);
const MAX_TICKETS_OF_A_TENANT: usize = 1000;
const REPLY_WITHIN: Duration = Duration::from_secs(600);
/// A client that follows a job connects again.
const SOCKET_LASTS: Duration = Duration::from_secs(3600);
/// No cookie, redirect or wider scope for a service worker is among them.
const PASSED_BACK: [&str; 8] = [
    "content-type",
    "content-length",
    "content-encoding",
    "etag",
    "last-modified",
    "connection",
    "upgrade",
    "sec-websocket-accept",
];

async fn dashboard_of(tenant: &Tenant, name: &str) -> Result<Arc<DashboardHandle>> {
    if let Some(handle) = tenant.dashboards.get(name, "head") {
        return Ok(handle);
    }
    let cluster = tenant.cluster(name).await?;
    let jobs = cluster.jobs().await?;
    Ok(tenant
        .dashboards
        .insert(name, "head", DashboardHandle { cluster, jobs }))
}

/// `skipped` is the number of the path's segments that lead to the dashboard's root.
async fn pass_on(
    (server, principal): (&Arc<Server>, &Principal),
    tenant: &Tenant,
    cluster: &str,
    request: Request,
    skipped: usize,
) -> ApiResult<Response> {
    // It would see the links of other tenants' dashboards, which share the address.
    if request.headers().contains_key("service-worker") {
        return Err(Error::new(
            ErrorKind::Denied,
            "a cluster's dashboard may have no service worker",
        )
        .into());
    }
    let (place, dashboard) = (
        Arc::new(tenant.stream()?),
        dashboard_of(tenant, cluster).await?,
    );
    let whole = request
        .uri()
        .path_and_query()
        .map_or("", |whole| whole.as_str());
    let (target, changes) = (
        format!(
            "/{}",
            whole
                .splitn(skipped + 2, '/')
                .nth(skipped + 1)
                .unwrap_or_default()
        ),
        request.method() != Method::GET,
    );
    let request = request.map(|body| match hyper::body::Body::is_end_stream(&body) {
        true => Body::empty(),
        false => Body::from_stream(
            steady(body, MAX_UPLOAD_BYTES, TIMEOUT).map_err(|failure| failure.error),
        ),
    });
    let (server, principal, kept) = (server.clone(), principal.clone(), place.clone());
    let ends = async move { access_ends(&server, &principal).await }
        .boxed()
        .shared();
    let body_ends = ends.clone();
    let socket_ends = tokio::time::timeout(SOCKET_LASTS, async move {
        let _kept = kept;
        ends.await;
    });
    let sent = tokio::time::timeout(
        REPLY_WITHIN,
        dashboard.jobs.pass_on(request, &target, false, socket_ends),
    );
    // Only watching a cluster does not keep it from its autostop.
    let sent = if changes {
        <dyn ClusterService>::while_in_use(&dashboard.cluster, sent).await
    } else {
        sent.await
    };
    let reply = sent.unwrap_or_else(|_| {
        Err(Error::new(
            ErrorKind::Timeout,
            "Ray's dashboard does not answer",
        ))
    });
    if !reply
        .as_ref()
        .is_ok_and(|reply| reply.status() != StatusCode::UNAUTHORIZED)
    {
        tenant.dashboards.forget(cluster);
    }
    let (parts, body) = reply?.into_parts();
    let body = steady(Body::new(body), MAX_UPLOAD_BYTES, REPLY_WITHIN)
        .map_err(move |failure| (&place, failure.error).1)
        .take_until(body_ends);
    let mut response = (
        parts.status,
        if parts.status.is_informational() {
            Body::empty()
        } else {
            Body::from_stream(body)
        },
    )
        .into_response();
    response.headers_mut().extend(
        parts
            .headers
            .iter()
            .filter(|(name, _)| PASSED_BACK.contains(&name.as_str()))
            .map(|(name, value)| (name.clone(), value.clone())),
    );
    Ok(response)
}

pub(super) async fn relay(call: Call, request: Request) -> ApiResult<Response> {
    pass_on(
        (&call.server, call.principal()),
        &*call.tenant()?,
        call.param("cluster"),
        request,
        "v1/tenants/T/clusters/C/ray".split('/').count(),
    )
    .await
}

pub(super) async fn link(call: Call, (): ()) -> ApiResult<Json<DashboardLink>> {
    let (tenant, cluster, server) = (call.tenant()?, call.param("cluster"), &call.server);
    dashboard_of(&tenant, cluster).await?;
    let host = call
        .headers
        .get(header::HOST)
        .and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let own = host.map(|host| {
        format!(
            "{}://{}:{}",
            server.options.scheme(),
            host.host(),
            server.options.ray_listen.port()
        )
    });
    let root = server
        .options
        .ray_url
        .clone()
        .or(own)
        .ok_or_else(|| ApiError::usage("the request has no `Host`"))?;
    let (mut tickets, secret) = (lock(&server.tickets.0), random_hex::<16>());
    tickets.retain(|_, ticket| ticket.made.elapsed() < TICKET_LASTS);
    if tickets
        .values()
        .filter(|ticket| ticket.tenant == tenant.name)
        .count()
        >= MAX_TICKETS_OF_A_TENANT
    {
        return Err(Error::new(ErrorKind::Throttled, "the tenant has too many links").into());
    }
    tickets.insert(
        secret.clone(),
        Ticket {
            made: Instant::now(),
            principal: call.principal().clone(),
            tenant: tenant.name.clone(),
            cluster: cluster.to_owned(),
        },
    );
    Ok(Json(DashboardLink {
        url: format!("{}/{secret}/", root.trim_end_matches('/')),
    }))
}

async fn by_ticket(server: &Arc<Server>, request: Request) -> ApiResult<Response> {
    let secret = request
        .uri()
        .path()
        .trim_start_matches('/')
        .split_once('/')
        .map(|(secret, _)| secret);
    let ticket = secret.and_then(|secret| lock(&server.tickets.0).get(secret).cloned());
    let ticket = ticket.filter(|ticket| {
        ticket.made.elapsed() < TICKET_LASTS && has_access(server, &ticket.principal)
    });
    let action = format!("ray.{}", request.method().as_str().to_lowercase());
    let Some(Ticket {
        principal,
        tenant,
        cluster,
        ..
    }) = ticket
    else {
        let error = Error::new(ErrorKind::Denied, "this link has ended").hint(
            "this port is only for links to Ray's dashboards; the cluster's page has a new one",
        );
        if server.anonymous.take(FLOOD_RECORDS * 5.0) {
            server
                .database
                .audit(None, "unknown", &action, "", "refused", &error.message)
                .await?;
        }
        return Err(error.into());
    };
    request
        .extensions()
        .get::<Arc<AnonymousConnection>>()
        .inspect(|connection| connection.trust());
    if request.method() == Method::OPTIONS {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    let (tenant, actor) = (server.tenants.get(&tenant)?, principal.user.clone());
    let record = |outcome, detail| {
        server.database.audit(
            Some(&tenant.name),
            &actor,
            &action,
            &cluster,
            outcome,
            detail,
        )
    };
    let counted = tenant.count_request();
    match &counted {
        Err(error) if tenant.floods.take(FLOOD_RECORDS) => {
            record("refused", &error.message).await?
        }
        Ok(_) if request.method() != Method::GET => record("accepted", "through a link").await?,
        _ => {}
    }
    let _place = counted.as_ref().map_err(Error::clone)?;
    pass_on((server, &principal), &tenant, &cluster, request, 1).await
}

pub(crate) fn router(server: &Arc<Server>) -> Router {
    let server = server.clone();
    Router::new().fallback(move |request: Request| async move {
        let response = by_ticket(&server, request)
            .await
            .map_err(|failure| ApiError {
                error: without_paths(&server.options.directory, failure.error),
                ..failure
            })
            .into_response();
        super::isolation::isolate(response)
    })
}
