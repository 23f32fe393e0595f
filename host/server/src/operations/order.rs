//! What an operation is to do, and doing it.

use std::sync::Arc;

use raylift_core::config::Overrides;
use raylift_runtime::cluster::{ClusterSource, Confirm, DownOptions, OpenOptions, ProtectedWork, Purpose, UpOptions};
use raylift_runtime::{Launcher, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::wire::{DownRequest, OperationOptions, PowerRequest, UpRequest};

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum OperationRequest {
    Up(Box<UpRequest>),
    Down(DownRequest),
    Stop(PowerRequest),
    Start(PowerRequest),
}

async fn up(launcher: &Launcher, name: &str, request: UpRequest, confirm: Option<Confirm>) -> Result<Value> {
    let UpRequest { file, leave, min_workers, max_workers, no_config_cache, .. } = request.clone();
    let open = OpenOptions {
        purpose: if leave.dry_run { Purpose::DryRun } else { Purpose::Launch },
        overrides: Overrides { cluster_name: Some(name.to_owned()), min_workers, max_workers },
        no_config_cache,
        confirm: confirm.clone(),
        ..OpenOptions::default()
    };
    if let Some(file) = file.as_ref().filter(|_| !request.overwrite && !leave.dry_run) {
        launcher.check_uploads_are_current(name, file)?;
    }
    let source = file.map_or(ClusterSource::Name(name.to_owned()), |file| ClusterSource::Uploaded(Arc::new(file)));
    let options = UpOptions {
        dry_run: leave.dry_run,
        restart: request.restart,
        rerun_setup: request.rerun_setup,
        adopt: false,
        interrupt_jobs: request.interrupt_jobs,
        update: request.update,
        overwrite: request.overwrite,
        normal_shells: request.normal_shells,
        disable_usage_stats: request.disable_usage_stats,
        no_wait: request.no_wait,
        made_for: request.made_for,
        one_job: request.one_job,
        asks_only_if_destructive: request.for_command,
        confirm,
    };
    if request.for_command
        && let Ok(cluster) = launcher.open(&source, &OpenOptions { purpose: Purpose::Use, ..open.clone() }).await
        && cluster.refresh_if_running(&options).await?
    {
        return Ok(json!({"name": name}));
    }
    Ok(json!(launcher.open(&source, &open).await?.up(&options).await?))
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

    pub(crate) fn leave(&mut self) -> &mut OperationOptions {
        match self {
            Self::Up(request) => &mut request.leave,
            Self::Down(DownRequest { leave, .. })
            | Self::Stop(PowerRequest { leave })
            | Self::Start(PowerRequest { leave }) => leave,
        }
    }

    pub(super) fn uploads(&self) -> Vec<String> {
        let Self::Up(request) = self else { return Vec::new() };
        request.file.iter().flat_map(|file| file.uploads.values().cloned()).collect()
    }

    /// It may be repeated, as after a kill.
    pub(super) async fn perform(mut self, launcher: &Launcher, name: &str, confirm: Option<Confirm>) -> Result<Value> {
        let dry_run = self.leave().dry_run;
        launcher.try_hosts_afresh(name);
        if let Self::Up(request) = self {
            return up(launcher, name, *request, confirm).await;
        }
        let cluster = launcher.open(&ClusterSource::Name(name.to_owned()), &OpenOptions::default()).await?;
        let removal = match self {
            Self::Down(DownRequest {
                workers_only, keep_min_workers, forget, made_for, unless_busy, own_job, ..
            }) => {
                let spare = if unless_busy {
                    own_job.map_or(ProtectedWork::AnyWork, ProtectedWork::WorkOtherThan)
                } else {
                    ProtectedWork::Nothing
                };
                if let Some(word) = made_for {
                    cluster.require_made_for(&word).await?;
                }
                let removal = cluster
                    .down(&DownOptions {
                        dry_run,
                        workers_only,
                        keep_min_workers,
                        forget,
                        spare,
                        confirm,
                        adopt: false,
                    })
                    .await?;
                if !workers_only && !keep_min_workers {
                    return Ok(json!(removal));
                }
                removal
            }
            Self::Stop(_) => cluster.stop(&DownOptions { dry_run, confirm, ..DownOptions::default() }).await?,
            _ => return Ok(json!(cluster.start(&UpOptions { dry_run, confirm, ..UpOptions::default() }).await?)),
        };
        // A look frees the room that the machines had.
        let _ = cluster.status().await;
        Ok(json!(removal))
    }
}
