//! A cluster's nodes, for the commands that use them from a user's machine.

use std::sync::{Arc, Mutex};

use raylift_core::api::nodes::{
    AccessInfo, KillRequest, NodeList, NodeQuery, RayClient, ResourceRequest, Warning,
};
use raylift_core::api::server::{Named, Role};
use raylift_core::api::{Event, NodeKind};
use raylift_runtime::{
    ClusterService, ClusterSource, NodeAccess, Nodes, OpenOptions, describe_node,
};
use raylift_sys::{Reporter, lock};
use serde_json::json;

use super::guard::Call;
use super::io::{ApiError, ApiResult, Json, Query};
use crate::operations::check_may_change;

const MAX_BUNDLES: usize = 10_000;

type Warnings = Arc<Mutex<Vec<Warning>>>;

/// The cluster of the request, and the warnings that using it gives.
async fn open(call: &Call) -> ApiResult<(raylift_runtime::LocalCluster, Warnings)> {
    let warnings = Warnings::default();
    let kept = Arc::downgrade(&warnings);
    let reporter = Reporter::new(Box::new(move |event| {
        if let (Event::Warning { message, hint }, Some(kept)) = (event, kept.upgrade()) {
            lock(&kept).push(Warning {
                message: message.clone(),
                hint: hint.clone(),
            });
        }
    }));
    let (service, source) = (
        call.tenant()?.runtime.service(reporter),
        ClusterSource::Name(call.param("cluster").into()),
    );
    Ok((
        service.open_local(&source, &OpenOptions::default()).await?,
        warnings,
    ))
}

async fn node_access(call: &Call) -> ApiResult<NodeAccess> {
    Ok(call
        .tenant()?
        .cluster(call.param("cluster"))
        .await?
        .node_access()
        .await?)
}

fn check_owner(call: &Call, adopt: bool) -> raylift_core::api::Result<()> {
    let principal = call.principal();
    let member = (principal.role < Role::Admin).then_some(principal.account.as_str());
    call.tenant().map_or(Ok(()), |tenant| {
        check_may_change(&tenant, call.param("cluster"), member, adopt)
    })
}

pub(super) async fn access(call: Call, (): ()) -> ApiResult<Json<AccessInfo>> {
    let access = node_access(&call).await?;
    Ok(Json(AccessInfo {
        provider: access.provider().to_owned(),
        managed: access.is_managed(),
        config: json!(access.config()),
        not_owner: check_owner(&call, false).err(),
    }))
}

pub(super) async fn list(call: Call, Query(query): Query<NodeQuery>) -> ApiResult<Json<NodeList>> {
    let which = match (query.node, query.kind) {
        (Some(node), _) => Nodes::One(node),
        (None, Some(NodeKind::Head)) => Nodes::Head,
        (None, Some(_)) => Nodes::Workers,
        (None, None) => Nodes::All,
    };
    let (cluster, warnings) = open(&call).await?;
    let (access, tenant) = (cluster.node_access().await?, call.tenant()?);
    let (nodes, exec_denied) = (access.nodes(&which).await?, access.exec_denied().await?);
    // Of two heads the first is the newer, and it must be the one that stays.
    for node in nodes.iter().rev().filter(|node| node.is_available()) {
        tenant.nodes.insert(
            call.param("cluster"),
            &node.name,
            (access.clone(), node.clone()),
        );
    }
    let warnings = std::mem::take(&mut *lock(&warnings));
    Ok(Json(NodeList {
        nodes: nodes.iter().map(describe_node).collect(),
        exec_denied,
        warnings,
    }))
}

pub(super) async fn kill(call: Call, Json(request): Json<KillRequest>) -> ApiResult<Json<Named>> {
    let tenant = call.tenant()?;
    check_owner(&call, request.adopt)?;
    let access = node_access(&call).await?;
    let node = access.node(&Nodes::One(call.param("node").into())).await?;
    if node.head {
        return Err(ApiError::usage("only a worker can be killed"));
    }
    access.kill(&node, request.hard, false).await?;
    tenant.nodes.forget(call.param("cluster"));
    Ok(Json(Named { name: node.name }))
}

pub(super) async fn request_resources(
    call: Call,
    Json(request): Json<ResourceRequest>,
) -> ApiResult<Json<Vec<Warning>>> {
    let mut amounts = request
        .bundles
        .iter()
        .flat_map(|bundle| bundle.resources.values());
    if request.bundles.len() > MAX_BUNDLES || amounts.any(|amount| *amount <= 0.0) {
        return Err(ApiError::usage(format!(
            "a request has up to {MAX_BUNDLES} kinds of bundle, with amounts that are above 0"
        )));
    }
    let (cluster, warnings) = open(&call).await?;
    cluster.request_resources(&request.bundles).await?;
    call.note(json!(request.bundles).to_string());
    Ok(Json(std::mem::take(&mut *lock(&warnings))))
}

pub(super) async fn ray_client(call: Call, (): ()) -> ApiResult<Json<RayClient>> {
    let cluster = call.tenant()?.cluster(call.param("cluster")).await?;
    Ok(Json(cluster.ray_client().await?))
}
