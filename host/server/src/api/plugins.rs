//! A tenant's plugins.

use raylift_core::api::server::{Named, Page, PermissionsRequest};
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::manifest::Permission;
use raylift_core::text::quoted;
use raylift_plugin::catalog::{Inspection, InstallPlan};
use raylift_runtime::{LocalService, Service};
use raylift_sys::files;
use schemars::JsonSchema;
use serde::Deserialize;

use super::guard::Call;
use super::io::{ApiResult, Json, Paging, Query, UploadBody, whole};

/// A plugin in Python takes about 20 MiB.
const MAX_BYTES: u64 = 64 << 20;
const MAX_PLUGINS: usize = 32;

/// Reading a plugin takes a while.
async fn aside<T: Send + 'static>(
    call: &Call,
    work: impl FnOnce(&LocalService) -> Result<T> + Send + 'static,
) -> ApiResult<T> {
    let service = call.tenant()?.service();
    Ok(files::in_background(move || work(&service)).await?)
}

fn shown(inspection: Inspection) -> Inspection {
    Inspection {
        path: None,
        ..inspection
    }
}

pub(super) async fn list(
    call: Call,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<Inspection>>> {
    let all = aside(&call, |service| {
        let mut names: Vec<_> = service
            .catalog()
            .plugins
            .list()?
            .into_iter()
            .flatten()
            .map(|info| info.name)
            .collect();
        names.sort();
        let is_usable = |plugin: &Inspection| {
            !plugin
                .permissions
                .iter()
                .any(|one| matches!(one.permission, Permission::Process(_)))
        };
        Ok(names
            .iter()
            .filter_map(|name| service.catalog().inspect_plugin(name).ok())
            .filter(is_usable)
            .map(shown)
            .collect::<Vec<_>>())
    });
    paging
        .of(all.await?, |inspection| inspection.info.name.clone())
        .map(Json)
}

pub(super) async fn inspect(call: Call, (): ()) -> ApiResult<Json<Inspection>> {
    let service = call.tenant()?.service();
    Ok(Json(shown(
        service.inspect_plugin(call.param("plugin")).await?,
    )))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub(super) struct Installing {
    /// Only say what would change.
    dry_run: bool,
    /// Also replace the same or a newer version.
    replace: bool,
}

pub(super) async fn install(
    call: Call,
    UploadBody(asked, body): UploadBody<Installing>,
) -> ApiResult<Json<InstallPlan>> {
    let tenant = call.tenant()?;
    let _turn = (tenant.stream()?, tenant.plugins.lock().await);
    let bytes = whole(body, MAX_BYTES).await?;
    let dry_run = asked.dry_run;
    let mut candidate = aside(&call, move |service| {
        service.catalog().uploaded_candidate(bytes)
    })
    .await?;
    candidate.offer = tenant.service().plan_install(&candidate).await?;
    let offer = aside(&call, move |service| {
        let installed = service
            .catalog()
            .plugins
            .list()?
            .into_iter()
            .flatten()
            .filter(|info| !info.builtin)
            .count();
        if candidate.replaces.is_none() && installed >= MAX_PLUGINS {
            return Err(Error::new(
                ErrorKind::Quota,
                format!("the tenant has its limit of {MAX_PLUGINS} plugins"),
            ));
        } else if asked.dry_run {
            return Ok(candidate.offer);
        } else if candidate.replaces.is_some()
            && !(asked.replace || candidate.is_upgrade() || candidate.is_installed())
        {
            return Err(
                Error::new(ErrorKind::Conflict, "the installed version is not older")
                    .hint("pass `--replace`"),
            );
        }
        candidate.offer.inspection = shown(service.install_now(&candidate, true)?);
        Ok(candidate.offer)
    });
    let (offer, done) = (
        offer.await?,
        if dry_run {
            "only inspected"
        } else {
            "installed"
        },
    );
    call.note(format!(
        "{done} {} {} {}",
        offer.inspection.info.name, offer.inspection.info.version, offer.inspection.info.digest
    ));
    Ok(Json(offer))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub(super) struct Removing {
    /// Even though a cluster may still need it.
    force: bool,
}

pub(super) async fn remove(
    call: Call,
    Query(Removing { force }): Query<Removing>,
) -> ApiResult<Json<Named>> {
    let tenant = call.tenant()?;
    let _turn = tenant.plugins.lock().await;
    Ok(Json(Named {
        name: tenant
            .service()
            .remove_plugin(call.param("plugin"), force)
            .await?,
    }))
}

async fn change(
    call: Call,
    permissions: PermissionsRequest,
    is_granted: bool,
) -> ApiResult<Json<Inspection>> {
    let (tenant, name) = (call.tenant()?, call.param("plugin").to_owned());
    let _turn = tenant.plugins.lock().await;
    call.note(if permissions.permissions.is_empty() {
        "all".into()
    } else {
        quoted(&permissions.permissions)
    });
    let service = tenant.service();
    let changed = if is_granted {
        service.grant(&name, &permissions.permissions)
    } else {
        service.revoke(&name, &permissions.permissions)
    };
    Ok(Json(shown(changed.await?)))
}

pub(super) async fn grant(
    call: Call,
    Json(permissions): Json<PermissionsRequest>,
) -> ApiResult<Json<Inspection>> {
    change(call, permissions, true).await
}

pub(super) async fn revoke(
    call: Call,
    Json(permissions): Json<PermissionsRequest>,
) -> ApiResult<Json<Inspection>> {
    change(call, permissions, false).await
}
