//! Keeping a running cluster's mounts current, for `--start`, `--sync` and `sync --watch`. No other edit is applied.

use std::convert::Infallible;
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::plan::{MachineState, Presence};
use raylift_remote::node::changes::Changes;
use tokio::time::{Instant, sleep, timeout};

use super::controllers::while_in_use;
use super::copy::Uploaded;
use super::mounts::{MountScan, scan_mounts};
use super::nodes::Nodes;
use super::observe::{ObserveOptions, View, observe};
use super::sync::LockedCluster;
use super::uploads::has_files;
use crate::cluster::Cluster;

const LOOK_EVERY: Duration = Duration::from_millis(300);
const SETTLES_AFTER: Duration = Duration::from_millis(10);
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
    let (mut synced, mut changes, mut has_heard) = (None, Changes::default(), false);
    loop {
        let started = Instant::now();
        let (mut pause, mut is_watched) = (Duration::ZERO, false);
        let scan = async {
            let scan = scan_mounts(cluster).await?;
            (pause, is_watched) = (started.elapsed(), changes.watch(&scan.mounts));
            Ok(scan)
        };
        let copy = async {
            let is_new = |scan: &MountScan| synced.as_ref() != Some(&scan.digest);
            let (locked, scan) = if has_heard {
                LockedCluster::take_during(cluster, scan).await?
            } else {
                let Some(scan) = Some(scan.await?).filter(is_new) else {
                    return Ok(None);
                };
                (LockedCluster::take(cluster).await?, scan)
            };
            if !is_new(&scan) {
                return Ok(None);
            }
            let uploaded =
                while_in_use(cluster, locked.sync(cluster, &scan, &Nodes::All, false)).await?;
            Ok(Some((uploaded, scan.digest)))
        };
        let outcome: Result<_> = copy.await;
        // A journal that nothing stores would grow for ever.
        cluster.reporter.take_journal();
        match outcome {
            Ok(None) => {}
            Ok(Some((uploaded, digest))) => {
                synced = Some(digest);
                report(Ok(uploaded));
            }
            Err(error) => {
                (synced, has_heard) = (None, false);
                report(Err(error));
                sleep(RETRY_AFTER).await;
                continue;
            }
        }
        // Looking takes at most a fifth of the time, and much less where the system tells of changes.
        let pause = (4 * pause).max(LOOK_EVERY) * if is_watched { 5 } else { 1 };
        has_heard = timeout(pause, changes.next()).await.is_ok();
        // An editor saves in several steps.
        sleep(SETTLES_AFTER).await;
    }
}

/// Copies the mounts to a running cluster if they have changed, and applies no other edit.
pub(crate) async fn refresh_mounts(cluster: &Cluster, view: &View) -> Result<()> {
    let scan = scan_mounts(cluster).await?;
    if has_files(cluster, view, &scan.digest) {
        return Ok(());
    }
    LockedCluster::take(cluster)
        .await?
        .sync(cluster, &scan, &Nodes::All, false)
        .await
        .map(drop)
        .map_err(|error| match error.kind {
            ErrorKind::Conflict => {
                error.hint("get their version, or first run `raylift rsync-up --overwrite`")
            }
            _ => error,
        })
}
