//! Looking at clusters, and what comes before a launch.

use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use futures_util::TryStreamExt;
use raylift_core::api::nodes::DoctorRequest;
use raylift_core::api::people::ClusterOverview;
use raylift_core::api::server::{Match, Named, NodeLog, Page};
use raylift_core::api::{ClusterFile, Error, ErrorKind, Listing, Status, Validation};
use raylift_core::config::Overrides;
use raylift_core::tenancy::MAX_UPLOAD_BYTES;
use raylift_runtime::{ClusterService, ClusterSource, Diagnosis, OpenOptions, Purpose, Service};
use raylift_sys::files;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};
use tokio::io::AsyncWriteExt;

use super::guard::Call;
use super::io::{ApiError, ApiResult, Json, Paging, Query, UploadBody, steady};
use crate::listen::TIMEOUT;
use crate::options::hide_directory;

/// For all the logs of one reply.
const MAX_LOG_BYTES: u64 = 16 << 20;

pub(super) async fn list(
    call: Call,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<Listing>>> {
    let tenant = call.tenant()?;
    let names = tenant.runtime.cluster_names(
        paging.after.as_deref().unwrap_or_default(),
        paging.limit()? + 1,
    )?;
    let Page { items, next } = paging.of(names, String::clone)?;
    Ok(Json(Page {
        items: tenant.service().list_named(&items).await?,
        next,
    }))
}

pub(super) async fn overview(call: Call, (): ()) -> ApiResult<Json<Vec<ClusterOverview>>> {
    let runtime = call.tenant()?.runtime.clone();
    Ok(Json(
        files::in_background(move || runtime.overview()).await?,
    ))
}

pub(super) async fn status(call: Call, (): ()) -> ApiResult<Json<Status>> {
    Ok(Json(
        call.tenant()?
            .cluster(call.param("cluster"))
            .await?
            .status()
            .await?,
    ))
}

pub(super) async fn config(call: Call, (): ()) -> ApiResult<Json<Value>> {
    let mut file = call
        .tenant()?
        .service()
        .full_file(
            &ClusterSource::Name(call.param("cluster").into()),
            &Default::default(),
        )
        .await?;
    file["auth"]
        .as_object_mut()
        .map(|auth| auth.remove("ssh_private_key"));
    Ok(Json(file))
}

pub(super) async fn matches(call: Call, Json(file): Json<ClusterFile>) -> ApiResult<Json<Match>> {
    let matches = call
        .tenant()?
        .service()
        .is_recorded(call.param("cluster"), file)
        .await?;
    Ok(Json(Match { matches }))
}

pub(super) async fn validate(
    call: Call,
    Json(file): Json<ClusterFile>,
) -> ApiResult<Json<Validation>> {
    Ok(Json(
        call.tenant()?
            .service()
            .validate(&ClusterSource::Uploaded(Arc::new(file)))
            .await?,
    ))
}

pub(super) async fn doctor(
    call: Call,
    Json(request): Json<DoctorRequest>,
) -> ApiResult<Json<Diagnosis>> {
    let name = call.param("cluster").to_owned();
    let options = OpenOptions {
        purpose: Purpose::DryRun,
        overrides: Overrides {
            cluster_name: Some(name.clone()),
            ..Overrides::default()
        },
        ..OpenOptions::default()
    };
    let source = request.file.map_or(ClusterSource::Name(name), |file| {
        ClusterSource::Uploaded(Arc::new(file))
    });
    let cluster = call
        .tenant()?
        .service()
        .open_local(&source, &options)
        .await?;
    let (mut diagnosis, directory) = (cluster.diagnose().await, &call.server.options.directory);
    for check in &mut diagnosis.checks {
        for text in check.hint.iter_mut().chain([&mut check.message]) {
            *text = hide_directory(directory, text);
        }
    }
    Ok(Json(diagnosis))
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Logs {
    /// By default, all.
    node: Option<String>,
    /// Only the last so many of each.
    lines: Option<u32>,
}

fn tail(path: &Path, bytes: u64, lines: Option<u32>) -> std::io::Result<Vec<String>> {
    let (mut file, mut text) = (std::fs::File::open(path)?, Vec::new());
    let start = file.seek(SeekFrom::Start(
        file.metadata()?.len().saturating_sub(bytes),
    ))?;
    file.take(bytes).read_to_end(&mut text)?;
    let all: Vec<_> = String::from_utf8_lossy(&text)
        .lines()
        .skip((start > 0).into())
        .map(str::to_owned)
        .collect();
    Ok(all[all.len().saturating_sub(lines.unwrap_or(u32::MAX) as usize)..].to_vec())
}

pub(super) async fn logs(call: Call, Query(asked): Query<Logs>) -> ApiResult<Json<Vec<NodeLog>>> {
    let paths = call
        .tenant()?
        .cluster(call.param("cluster"))
        .await?
        .log_files(asked.node.as_deref())?;
    let each = MAX_LOG_BYTES / paths.len().max(1) as u64;
    let read = move |(node, path): (String, std::path::PathBuf)| {
        Ok(NodeLog {
            node,
            lines: tail(&path, each, asked.lines)?,
        })
    };
    files::in_background(move || paths.into_iter().map(read).collect::<ApiResult<_>>())
        .await
        .map(Json)
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub(super) struct Events {
    /// The controller's last 1000, in place of the operations'.
    controller: bool,
}

pub(super) async fn events(
    call: Call,
    Query(Events { controller }): Query<Events>,
) -> ApiResult<Json<Vec<Value>>> {
    let cluster = call.tenant()?.cluster(call.param("cluster")).await?;
    if controller {
        return Ok(Json(
            files::in_background(move || cluster.controller_events(1000)).await?,
        ));
    }
    Ok(Json(cluster.events().await?))
}

pub(super) async fn past_jobs(call: Call, (): ()) -> ApiResult<Json<Vec<Value>>> {
    let jobs = call
        .tenant()?
        .cluster(call.param("cluster"))
        .await?
        .past_jobs()
        .await?;
    Ok(Json(
        jobs.iter().map(|job| serde_json::json!(job)).collect(),
    ))
}

pub(super) async fn past_job_log(call: Call, (): ()) -> ApiResult<Json<String>> {
    let cluster = call.tenant()?.cluster(call.param("cluster")).await?;
    Ok(Json(cluster.past_job_log(call.param("job")).await?))
}

pub(super) async fn has_upload(call: Call, (): ()) -> ApiResult<Json<Named>> {
    match call.tenant()?.has_upload(call.param("digest")).await? {
        true => Ok(Json(Named {
            name: call.param("digest").into(),
        })),
        false => Err(Error::new(ErrorKind::NotFound, "there is no such upload").into()),
    }
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct NoQuery {}

pub(super) async fn upload(
    call: Call,
    UploadBody(_, body): UploadBody<NoQuery>,
) -> ApiResult<Json<Named>> {
    let (tenant, digest) = (call.tenant()?, call.param("digest"));
    let _turn = (tenant.stream()?, tenant.uploads.lock().await);
    files::private_dir(&tenant.runtime.env().uploads())?;
    let mut archive =
        tokio::fs::File::from_std(tempfile::tempfile_in(tenant.runtime.env().uploads())?);
    let (mut chunks, mut hasher) = (steady(body, MAX_UPLOAD_BYTES, TIMEOUT), Sha256::new());
    while let Some(chunk) = chunks.try_next().await? {
        hasher.update(&chunk);
        archive.write_all(&chunk).await?;
    }
    archive.flush().await?;
    if digest
        != format!(
            "sha256:{}",
            data_encoding::HEXLOWER.encode(&hasher.finalize())
        )
    {
        return Err(ApiError::usage(
            "an upload's name must be `sha256:` and the digest of its bytes",
        ));
    }
    tenant
        .store_upload(digest, archive.into_std().await)
        .await?;
    Ok(Json(Named {
        name: digest.into(),
    }))
}
