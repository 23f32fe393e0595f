//! `--start`: making a cluster ready for a command, without applying anything destructive unasked.

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::plan::{MachineState, Presence};

use super::copy::sync_mounts;
use super::mounts::scan_mounts;
use super::nodes::Nodes;
use super::observe::{ObserveOptions, View, observe};
use super::uploads::has_files;
use crate::cluster::Cluster;

/// The view of a cluster whose head can be given work. What cannot be found out is an error, and never a no.
pub(crate) async fn serving(cluster: &Cluster) -> Result<Option<View>> {
    let view = observe(
        cluster,
        &ObserveOptions {
            head_only: true,
            ..ObserveOptions::default()
        },
    )
    .await?;
    let Some((head, found)) = view.head() else {
        return Ok(None);
    };
    let is_serving = match (head.state, head.ray) {
        (MachineState::Unknown, _) => {
            let reason = head.reason.as_deref().unwrap_or("its state is unknown");
            return Err(found
                .machine
                .unavailable(reason)
                .context("node `head` is not available"));
        }
        (MachineState::Running, _) if !cluster.config().raylift.wait_for_ray => {
            !head.applied.start.is_empty()
        }
        (MachineState::Running, Presence::Unknown) if !head.applied.start.is_empty() => {
            let reason = view
                .observed
                .ray_trouble
                .as_deref()
                .unwrap_or("Ray does not answer");
            return Err(
                Error::new(ErrorKind::Transient, reason).context("node `head` is not available")
            );
        }
        (state, ray) => state == MachineState::Running && ray == Presence::Alive,
    };
    Ok(is_serving.then_some(view))
}

/// Copies the mounts to a running cluster if they have changed, and applies no other edit.
pub(crate) async fn refresh_mounts(cluster: &Cluster, view: &View) -> Result<()> {
    let scan = scan_mounts(cluster).await?;
    if has_files(cluster, view, &scan.digest) {
        return Ok(());
    }
    sync_mounts(cluster, view, &scan, &Nodes::All, false)
        .await
        .map(drop)
        .map_err(|error| match error.kind {
            ErrorKind::Conflict => {
                error.hint("get their version, or first run `raylift rsync-up --overwrite`")
            }
            _ => error,
        })
}
