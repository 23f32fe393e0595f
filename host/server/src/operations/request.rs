//! What an operation is to do, and doing it.

use std::sync::Arc;

use raylift_core::api::{DownRequest, Error, PowerRequest, Result, UpRequest};
use raylift_core::config::Overrides;
use raylift_runtime::{ClusterSource, Confirm, LocalService, OpenOptions, Purpose, Service};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum OperationRequest {
    Up(Box<UpRequest>),
    Down(DownRequest),
    Stop(PowerRequest),
    Start(PowerRequest),
}

async fn up(
    service: &LocalService,
    name: &str,
    mut request: UpRequest,
    confirm: Option<Confirm>,
) -> Result<Value> {
    let UpRequest {
        min_workers,
        max_workers,
        no_config_cache,
        dry_run,
        ..
    } = request;
    let open = OpenOptions {
        purpose: if dry_run {
            Purpose::DryRun
        } else {
            Purpose::Launch
        },
        overrides: Overrides {
            cluster_name: Some(name.to_owned()),
            min_workers,
            max_workers,
        },
        no_config_cache,
        confirm,
        ..OpenOptions::default()
    };
    let file = request.file.take();
    if let Some(file) = file.as_ref().filter(|_| !request.overwrite && !dry_run) {
        service.check_uploads_are_current(name, file)?;
    }
    let source = file.map_or(ClusterSource::Name(name.to_owned()), |file| {
        ClusterSource::Uploaded(Arc::new(file))
    });
    let for_use = OpenOptions {
        purpose: Purpose::Use,
        ..open.clone()
    };
    if request.for_command
        && service
            .open_if_running(&source, &for_use, &request)
            .await?
            .is_some()
    {
        return Ok(json!({"name": name}));
    } else if request.only_mounts {
        return Err(Error::not_running(name));
    }
    Ok(json!(
        service
            .open(&source, &open)
            .await?
            .up(&request, open.confirm.as_ref())
            .await?
    ))
}

impl OperationRequest {
    pub(crate) fn action(&self) -> &'static str {
        match self {
            Self::Up(_) => "up",
            Self::Down(_) => "down",
            Self::Stop(_) => "stop",
            Self::Start(_) => "start",
        }
    }

    /// The options that all of them have.
    pub(super) fn common(&self) -> PowerRequest {
        let (dry_run, ask, verbose, adopt) = match self {
            Self::Up(request) => (request.dry_run, request.ask, request.verbose, request.adopt),
            Self::Down(request) => (request.dry_run, request.ask, request.verbose, request.adopt),
            Self::Stop(request) | Self::Start(request) => return request.clone(),
        };
        PowerRequest {
            dry_run,
            ask,
            verbose,
            adopt,
        }
    }

    pub(super) fn uploads(&self) -> Vec<String> {
        let Self::Up(request) = self else {
            return Vec::new();
        };
        request
            .file
            .iter()
            .flat_map(|file| file.uploads.values().cloned())
            .collect()
    }

    /// It may be repeated, as after a kill.
    pub(super) async fn perform(
        mut self,
        service: &LocalService,
        name: &str,
        confirm: Option<Confirm>,
    ) -> Result<Value> {
        // On a server `adopt` is about a colleague's cluster. Machines that the server did not make are never adopted.
        match &mut self {
            Self::Up(request) => request.adopt = false,
            Self::Down(request) => request.adopt = false,
            Self::Stop(request) | Self::Start(request) => request.adopt = false,
        }
        let (source, options) = (ClusterSource::Name(name.to_owned()), OpenOptions::default());
        let (cluster, removal) = match self {
            Self::Up(request) => return up(service, name, *request, confirm).await,
            Self::Start(request) => {
                return Ok(json!(
                    service
                        .open(&source, &options)
                        .await?
                        .start(&request, confirm.as_ref())
                        .await?
                ));
            }
            Self::Stop(request) => {
                let cluster = service.open(&source, &options).await?;
                let removal = cluster.stop(&request, confirm.as_ref()).await?;
                (Some(cluster), removal)
            }
            Self::Down(request) => {
                let cluster = service.open(&source, &options).await?;
                let removal = cluster.down(&request, confirm.as_ref()).await?;
                (request.keeps_head().then_some(cluster), removal)
            }
        };
        if let Some(remaining) = cluster {
            // Listing it frees the quota that the machines had.
            let _ = remaining.status().await;
        }
        Ok(json!(removal))
    }
}
