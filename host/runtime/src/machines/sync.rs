//! Bringing the mounts of a running cluster up to date, under its lock.

use std::time::Duration;

use futures_util::future::{Either, select};
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::manifest::Reach;
use raylift_core::plan::{MachineState, Presence};
use raylift_remote::node::Shell;
use raylift_remote::node::transfer::UploadOptions;
use tokio::time::sleep;

use super::copy::{Copier, Destination, Uploaded, shells_of, upload_to};
use super::head::{Synced, read_head};
use super::mounts::{MountScan, keeps_pristine_copies};
use super::nodes::{Nodes, select_nodes};
use super::observe::{ObserveOptions, View, observe};
use super::uploads::{check_files_are_current, has_files, remember_upload};
use super::work::running_head;
use crate::cluster::Cluster;
use crate::cluster::lock::{ClusterLock, lock_locally, take_lease};

/// How long the lock is held for a scan that has not ended.
const SCAN_AWAITED_FOR: Duration = Duration::from_secs(2);

/// A cluster that nobody else is changing, as it is now.
pub(crate) struct LockedCluster {
    lock: ClusterLock,
    head: Shell,
    view: View,
}

/// Every host that is set up. One that is off or on its way gets the files when it starts.
fn running_shells(cluster: &Cluster, view: &View) -> Result<Vec<(String, Shell)>> {
    let mut shells = Vec::new();
    for (node, found) in view.observed.nodes.iter().zip(view.machines.values()) {
        if node.state == MachineState::Running {
            shells.extend(found.named_shells(&node.name));
            continue;
        }
        let error = found
            .machine
            .unavailable(node.reason.as_deref().unwrap_or("it is not running"));
        let error = error.context(format!("node `{}` does not get the files now", node.name));
        if node.ray == Presence::Alive {
            return Err(error);
        }
        cluster.reporter.warn(&error.message, error.hint.as_deref());
    }
    Ok(shells)
}

impl LockedCluster {
    pub(crate) async fn take(cluster: &Cluster) -> Result<Self> {
        let mut view = observe(cluster, &ObserveOptions::LIST).await?;
        let no_way = || {
            Error::new(
                ErrorKind::Usage,
                format!("`{}` gives no way to copy files", cluster.provider()),
            )
        };
        let head = running_head(cluster, &view)?.shell(0).ok_or_else(no_way)?;
        let (lock, applied) = match cluster.location.manifest().reach {
            Reach::Ssh => {
                let leased = take_lease(cluster, &head, true).await?;
                (leased.lock, (!leased.has_waited).then_some(leased.applied))
            }
            _ => (lock_locally(cluster).await?, None),
        };
        // Nobody can set up a machine in the moment between the list and a lock that was free.
        match applied {
            Some(applied) => view.head_files.applied = serde_json::from_slice(&applied).ok(),
            None => {
                let (listed, files) = tokio::join!(
                    observe(cluster, &ObserveOptions::LIST),
                    read_head(cluster, Some(&head), false)
                );
                view = View {
                    head_files: files?,
                    ..listed?
                };
            }
        }
        // Only Ray knows whether a node that cannot be reached is still at work.
        if view
            .observed
            .nodes
            .iter()
            .any(|node| node.state != MachineState::Running)
        {
            view = observe(cluster, &ObserveOptions::default()).await?;
        }
        Ok(Self { lock, head, view })
    }

    /// Takes the lock while the mounts are scanned, since on a large mount and a long link both take about as long.
    pub(crate) async fn take_during(
        cluster: &Cluster,
        scan: impl Future<Output = Result<MountScan>>,
    ) -> Result<(Self, MountScan)> {
        let take = || Self::take(cluster);
        let (scan, taking) = (std::pin::pin!(scan), std::pin::pin!(take()));
        let (locked, mut scan) = match select(scan, taking).await {
            Either::Left((scan, taking)) => {
                let scan = scan?;
                return Ok((taking.await?, scan));
            }
            Either::Right((locked, scan)) => (locked?, scan),
        };
        tokio::select! {
            scan = &mut scan => return Ok((locked, scan?)),
            () = sleep(SCAN_AWAITED_FOR) => drop(locked),
        }
        let scan = scan.await?;
        Ok((take().await?, scan))
    }

    /// Copies every mount. With `overwrite` it also replaces the nodes' own edits and a colleague's upload.
    pub(crate) async fn sync(
        self,
        cluster: &Cluster,
        scan: &MountScan,
        which: &Nodes,
        overwrite: bool,
    ) -> Result<Uploaded> {
        let (view, is_all) = (&self.view, *which == Nodes::All);
        if !overwrite {
            check_files_are_current(cluster, view, scan).await?;
        }
        let nodes = if is_all {
            running_shells(cluster, view)?
        } else {
            shells_of(&select_nodes(cluster, which).await?)?
        };
        // The nodes' tags tell of the last `up`, so the next one must know that they are outdated.
        let record = async |digest: &str| match view
            .head_files
            .applied
            .clone()
            .filter(|_| !scan.mounts.is_empty())
        {
            Some(applied) => {
                let synced = Some(Synced {
                    digest: digest.to_owned(),
                    by: cluster.client_id(),
                });
                let applied = applied.with_synced(synced);
                match &self.lock {
                    ClusterLock::Lease(lease) => {
                        lease
                            .write_applied(&serde_json::json!(applied).to_string())
                            .await
                    }
                    _ => applied.write(&self.head).await,
                }
            }
            None => Ok(()),
        };
        let is_news = !has_files(cluster, view, &scan.digest);
        if is_news {
            record("").await?;
        }
        let options = UploadOptions {
            removes: true,
            overwrites: overwrite,
            from_head: false,
        };
        let destination = Destination {
            nodes: &nodes,
            has_pristine_copies: is_all && keeps_pristine_copies(cluster),
        };
        let uploaded = upload_to(Copier::of(cluster), destination, &scan.mounts, options).await?;
        if is_all && is_news {
            record(&scan.digest).await?;
        }
        remember_upload(cluster, scan);
        Ok(uploaded)
    }
}
