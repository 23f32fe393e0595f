//! Starting, following and cancelling operations.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use raylift_core::api::server::{Answer, Operation, Page, Role};
use raylift_core::api::{DownRequest, Error, ErrorKind, PowerRequest, UpRequest};
use raylift_core::names::ClusterName;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::guard::Call;
use super::io::{Accepted, ApiError, ApiResult, Json, Lines, Paging, Query};
use crate::access::{access_ends, has_access};
use crate::operations::OperationRequest;

/// So that a proxy keeps a quiet stream open, and a client notices one that is lost.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(15);

async fn submit(call: Call, order: OperationRequest) -> ApiResult<Accepted> {
    let (tenant, name) = (
        call.tenant()?,
        ClusterName::parse(call.param("cluster")).map_err(ApiError::usage)?,
    );
    let key = call
        .headers
        .get("idempotency-key")
        .map(|key| String::from_utf8_lossy(key.as_bytes()).into_owned());
    if key.as_ref().is_some_and(|key| key.len() > 200) {
        return Err(ApiError::usage("an idempotency key has up to 200 bytes"));
    }
    Ok(Accepted(
        call.server
            .operations
            .submit(
                &tenant,
                call.principal(),
                name.as_str(),
                order,
                key.filter(|key| !key.is_empty()),
            )
            .await?,
    ))
}

pub(super) async fn up(call: Call, Json(request): Json<UpRequest>) -> ApiResult<Accepted> {
    if request
        .made_for
        .as_ref()
        .is_some_and(|word| word.len() > 40 || !word.chars().all(|c| c.is_ascii_alphanumeric()))
    {
        return Err(ApiError::usage(
            "`made_for` has up to 40 letters and digits",
        ));
    }
    submit(call, OperationRequest::Up(Box::new(request))).await
}

pub(super) async fn down(call: Call, Json(request): Json<DownRequest>) -> ApiResult<Accepted> {
    if request.forget && call.principal().role < Role::Operator {
        return Err(Error::new(
            ErrorKind::Denied,
            "`--forget` needs the role `operator`, since what is left would count against no limit",
        )
        .into());
    }
    submit(call, OperationRequest::Down(request)).await
}

pub(super) async fn stop(call: Call, Json(request): Json<PowerRequest>) -> ApiResult<Accepted> {
    submit(call, OperationRequest::Stop(request)).await
}

pub(super) async fn start(call: Call, Json(request): Json<PowerRequest>) -> ApiResult<Accepted> {
    submit(call, OperationRequest::Start(request)).await
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "Listing")]
pub(super) struct OperationQuery {
    /// By default, 100.
    #[schemars(range(min = 1, max = 1000))]
    limit: Option<u32>,
    /// The `next` of the page before.
    after: Option<String>,
    cluster: Option<String>,
}

pub(super) async fn list(
    call: Call,
    Query(OperationQuery {
        limit,
        after,
        cluster,
    }): Query<OperationQuery>,
) -> ApiResult<Json<Page<Operation>>> {
    let paging = Paging { limit, after };
    let found = call
        .server
        .operations
        .list(
            &*call.tenant()?,
            cluster,
            paging.before()?,
            paging.limit()? + 1,
        )
        .await?;
    Ok(Json(Page::of(
        found
            .into_iter()
            .map(|(number, operation)| (number.to_string(), operation))
            .collect(),
        paging.limit()?,
    )))
}

pub(super) async fn show(call: Call, (): ()) -> ApiResult<Json<Operation>> {
    Ok(Json(
        call.server
            .operations
            .get(&*call.tenant()?, call.param("operation"))
            .await?
            .0,
    ))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub(super) struct Following {
    /// The `number` of the last event that the caller has.
    after: u64,
}

fn lines<'a>(
    events: impl IntoIterator<Item = &'a (u64, String)>,
    after: u64,
    operation: &Operation,
) -> Vec<String> {
    let end = operation
        .ended
        .as_ref()
        .map(|_| json!({"event": "end", "operation": operation}).to_string());
    events
        .into_iter()
        .filter(|(number, _)| *number > after)
        .map(|(_, line)| line.clone())
        .chain(end)
        .collect()
}

pub(super) async fn follow(
    call: Call,
    Query(Following { after }): Query<Following>,
) -> ApiResult<Lines> {
    let tenant = call.tenant()?;
    let Some(live) = tenant.operations.get(call.param("operation")) else {
        let (operation, events) = call
            .server
            .operations
            .get(&tenant, call.param("operation"))
            .await?;
        return Ok(Lines::of(stream::iter(lines(&events, after, &operation))));
    };
    let mut feed = live.feed.subscribe();
    feed.mark_changed();
    let batches = stream::unfold(
        Some((call, feed, after, tenant.stream()?)),
        |state| async move {
            let (call, mut feed, after, place) = state?;
            let is_quiet = tokio::select! {
                changed = tokio::time::timeout(HEARTBEAT, feed.changed()) => changed.is_err(),
                () = call.server.stopped() => return None,
                () = access_ends(&call.server, call.principal()) => return None,
            };
            let (batch, after, goes_on) = {
                let feed = feed.borrow_and_update();
                (
                    lines(&feed.events, after, &feed.operation),
                    feed.events
                        .back()
                        .map_or(0, |(number, _)| *number)
                        .max(after),
                    feed.operation.ended.is_none(),
                )
            };
            let alive = is_quiet.then(|| json!({"event": "alive"}).to_string());
            has_access(&call.server, call.principal()).then(|| {
                (
                    batch.into_iter().chain(alive),
                    goes_on.then_some((call, feed, after, place)),
                )
            })
        },
    );
    Ok(Lines::of(batches.flat_map(stream::iter)))
}

pub(super) async fn answer(
    call: Call,
    Json(Answer { yes }): Json<Answer>,
) -> ApiResult<Json<Operation>> {
    let (tenant, id) = (call.tenant()?, call.param("operation"));
    let (operation, live) = (
        call.server.operations.get(&tenant, id).await?.0,
        tenant.operations.get(id),
    );
    call.principal()
        .check_owns("operation", operation.user.as_deref())?;
    let live = live
        .filter(|_| operation.question.is_some())
        .ok_or_else(|| Error::new(ErrorKind::Conflict, "the operation waits for no answer"))?;
    if let Some(question) = live.question().filter(|_| yes) {
        call.server
            .operations
            .record_agreement(id, question)
            .await?;
    }
    live.answer(yes)?;
    call.note(format!(
        "{} {}",
        operation.question.unwrap_or_default(),
        if yes { "yes" } else { "no" }
    ));
    Ok(Json(live.operation()))
}

/// Answers once it has ended, as cancelled or otherwise.
pub(super) async fn cancel(call: Call, (): ()) -> ApiResult<Json<Operation>> {
    if let Some(live) = call.tenant()?.operations.get(call.param("operation")) {
        call.principal()
            .check_owns("operation", live.operation().user.as_deref())?;
        live.cancel(format!("cancelled by {}", call.principal().user));
        live.ended().await;
    }
    show(call, ()).await
}
