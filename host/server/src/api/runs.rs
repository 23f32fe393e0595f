//! Runs, which the server watches and keeps the records of.

use std::sync::{Arc, Mutex};

use axum::response::Response;
use raylift_core::api::server::{Named, Page};
use raylift_core::api::{Event, Run, RunCursor, RunOutput, RunRequest, RunStarted};
use raylift_runtime::{LocalRuns, NewRun, Requester, Runs};
use raylift_sys::{Reporter, files, lock};
use schemars::JsonSchema;
use serde::Deserialize;

use super::guard::Call;
use super::io::{ApiResult, Json, Paging, Query, send_file};
use crate::operations::ownership::warn_of_budgets;

pub(super) async fn start(
    call: Call,
    Json(request): Json<RunRequest>,
) -> ApiResult<Json<RunStarted>> {
    let (tenant, events) = (call.tenant()?, Arc::new(Mutex::new(Vec::new())));
    let sink = events.clone();
    let reporter = Reporter::new(Box::new(move |event| {
        lock(&sink).extend((!matches!(event, Event::Trace { .. })).then(|| event.clone()));
    }));
    let name = &call.principal().account;
    warn_of_budgets(&tenant, Some(name), &reporter)?;
    let requester = Requester {
        name: name.clone(),
        adopts: false,
    };
    let (_turn, service) = (
        tenant.stream()?,
        tenant.runtime.service_for(reporter, Some(requester)),
    );
    let env = service.env().clone();
    let mut new = files::in_background(move || NewRun::received(&env, request)).await?;
    new.submission = new.submission.by(name);
    let run = LocalRuns::of(&service).start_run(new, None).await?;
    call.note(run.as_ref().map_or("only a plan".into(), |run| {
        format!("run `{}` on `{}`", run.id, run.name)
    }));
    let events = std::mem::take(&mut *lock(&events));
    Ok(Json(RunStarted { run, events }))
}

pub(super) async fn list(call: Call, Query(paging): Query<Paging>) -> ApiResult<Json<Page<Run>>> {
    let runs = call.tenant()?.runtime.runs().list_runs().await?;
    Ok(Json(paging.of(runs, |run| {
        format!("{:012}-{}", run.created, run.id)
    })?))
}

pub(super) async fn show(call: Call, (): ()) -> ApiResult<Json<Run>> {
    Ok(Json(
        call.tenant()?.runtime.runs().run(call.param("run")).await?,
    ))
}

pub(super) async fn output(
    call: Call,
    Query(from): Query<RunCursor>,
) -> ApiResult<Json<RunOutput>> {
    Ok(Json(
        call.tenant()?
            .runtime
            .runs()
            .run_output(call.param("run"), from)
            .await?,
    ))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub(super) struct Cancelling {
    /// Also for a run whose results exceed `upload_mib`, and so are lost with its cluster.
    discard_results: bool,
}

pub(super) async fn cancel(
    call: Call,
    Query(Cancelling { discard_results }): Query<Cancelling>,
) -> ApiResult<Json<Run>> {
    let (runs, id) = (call.tenant()?.runtime.runs(), call.param("run"));
    call.principal()
        .check_owns("run", runs.run(id).await?.owner.as_deref())?;
    Ok(Json(runs.cancel_run(id, discard_results).await?))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub(super) struct Removing {
    /// Also for a run that is not over. Its cluster is left as it is.
    forget: bool,
}

pub(super) async fn remove(
    call: Call,
    Query(Removing { forget }): Query<Removing>,
) -> ApiResult<Json<Named>> {
    call.tenant()?
        .runtime
        .runs()
        .remove_run(call.param("run"), forget)
        .await?;
    Ok(Json(Named {
        name: call.param("run").into(),
    }))
}

pub(super) async fn files(call: Call, (): ()) -> ApiResult<Response> {
    let tenant = call.tenant()?;
    let (turn, file) = (
        tenant.stream()?,
        tenant.runtime.runs().run_files(call.param("run"))?,
    );
    send_file(file, turn)
}

/// A colleague's copy does not count, since the owner may still have none.
pub(super) async fn confirm_download(call: Call, (): ()) -> ApiResult<Json<Run>> {
    let (runs, id) = (call.tenant()?.runtime.runs(), call.param("run"));
    let owner = runs.run(id).await?.owner;
    if owner.is_none_or(|owner| owner == call.principal().account) {
        runs.confirm_download(id)?;
    }
    Ok(Json(runs.run(id).await?))
}
