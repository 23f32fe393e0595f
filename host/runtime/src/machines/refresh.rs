//! Keeping a running cluster's mounts current, for `--start`, `--sync` and `sync --watch`. No other edit is applied.

use std::convert::Infallible;
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::plan::{MachineState, Presence};
use tokio::time::{Instant, sleep};

use super::controllers::while_in_use;
use super::copy::{Uploaded, sync_mounts};
use super::mounts::scan_mounts;
use super::nodes::Nodes;
use super::observe::{ObserveOptions, View, observe};
use super::uploads::has_files;
use crate::cluster::Cluster;

const LOOK_EVERY: Duration = Duration::from_millis(300);
const RETRY_AFTER: Duration = Duration::from_secs(3);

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

/// Copies the mounts whenever they change, and passes on each outcome. A failure is tried again.
pub(crate) async fn watch_mounts(
    cluster: &Cluster,
    mut report: impl FnMut(Result<Uploaded>),
) -> Infallible {
    let mut synced = None;
    loop {
        let started = Instant::now();
        let scan = scan_mounts(cluster).await;
        // Looking takes at most a fifth of the time.
        let mut pause = (4 * started.elapsed()).max(LOOK_EVERY);
        let outcome = match scan {
            Ok(scan) if synced.as_ref() == Some(&scan.digest) => None,
            Ok(scan) => {
                let copy = async {
                    sync_mounts(
                        cluster,
                        &observe(cluster, &ObserveOptions::HEAD).await?,
                        &scan,
                        &Nodes::All,
                        false,
                    )
                    .await
                };
                let outcome = while_in_use(cluster, copy).await;
                // A journal that nothing stores would grow for ever.
                cluster.reporter.take_journal();
                synced = outcome.is_ok().then(|| scan.digest.clone());
                Some(outcome)
            }
            Err(error) => Some(Err(error)),
        };
        if let Some(outcome) = outcome {
            pause = if outcome.is_ok() {
                pause
            } else {
                pause.max(RETRY_AFTER)
            };
            report(outcome);
        }
        sleep(pause).await;
    }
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
