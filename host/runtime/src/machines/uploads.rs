//! Which version of the mounts the nodes have, and who uploaded it.

use futures_util::future::try_join_all;
use raylift_core::api::{ClusterFile, Error, Result};
use raylift_core::plan::MachineState;
use raylift_core::text::{quoted, shorten};
use raylift_remote::node::mounts::Mount;
use raylift_remote::node::transfer::{Transfer, history};

use super::mounts::MountScan;
use super::observe::View;
use crate::cluster::Cluster;
use crate::store::Store;

const OVERWRITE: &str = "get their version, or replace it with `--overwrite`";

/// A server has one record for all members, so only the client knows which mounts its user has seen.
pub(crate) fn check_uploads_are_current(
    store: &Store,
    name: &str,
    file: &ClusterFile,
) -> Result<()> {
    let record = store.record(name)?.filter(|record| !record.removed);
    let Some((record, known)) = record.zip(file.earlier_uploads.as_ref()) else {
        return Ok(());
    };
    let is_replaced = |(typed, digest): &(&String, &String)| {
        file.uploads.get(*typed).is_some_and(|new| new != *digest) && !known.contains(digest)
    };
    match record.spec.uploads.iter().find(is_replaced) {
        Some((typed, _)) => Err(Error::conflict(
            format!(
                "cluster `{name}` has a version of `{typed}` that was not uploaded from this machine"
            ),
            OVERWRITE,
        )),
        None => Ok(()),
    }
}

/// The digest of the config that this machine last applied, and the generation that the head had then.
pub(crate) fn last_applied(cluster: &Cluster) -> Result<Option<(String, u32)>> {
    let record = cluster
        .store
        .record(cluster.name().as_str())?
        .filter(|_| cluster.opened.same_name_record.is_none());
    Ok(record
        .map(|record| (record.applied_digest, record.generation))
        .filter(|(digest, _)| !digest.is_empty()))
}

/// Whether the nodes' mounts are at this digest.
pub(crate) fn has_files(cluster: &Cluster, view: &View, digest: &str) -> bool {
    match view
        .head_files
        .applied
        .as_ref()
        .and_then(|applied| applied.synced.as_ref())
    {
        Some(synced) => synced.digest == digest,
        None => {
            let wanted = cluster
                .role(true, &cluster.config().head_node_type, digest)
                .digests
                .files;
            view.head()
                .is_some_and(|(head, _)| head.applied.files == wanted)
        }
    }
}

/// Fails where an upload would put back files that someone else has changed.
pub(crate) async fn check_files_are_current(
    cluster: &Cluster,
    view: &View,
    scan: &MountScan,
) -> Result<()> {
    let (Some(applied), Some(shell)) = (&view.head_files.applied, view.head_shell()) else {
        return Ok(());
    };
    let (is_own, by) = match &applied.synced {
        Some(synced) => (
            synced.by == cluster.client_id(),
            synced.by.rsplit_once(' ').unwrap_or_default().0,
        ),
        None => (
            last_applied(cluster)?.is_some_and(|(digest, _)| digest == applied.digest),
            applied.by.as_str(),
        ),
    };
    let has_none = view
        .head()
        .is_some_and(|(head, _)| head.applied.files.is_empty());
    if is_own || has_none || has_files(cluster, view, &scan.digest) {
        return Ok(());
    }
    let (transfer, by) = (
        Transfer::new(&shell, cluster.config()),
        shorten(&cluster.reporter.clean(by), 100),
    );
    for mount in &scan.mounts {
        let own = history::uploaded(&cluster.env.dirs, &cluster.slug(), mount)?;
        if own.cluster.is_empty() {
            let message = format!(
                "{by} has uploaded other files to cluster `{}` than you have",
                cluster.name()
            );
            return Err(Error::conflict(message, OVERWRITE));
        }
        if let reverted @ [_, ..] = &transfer.reverted(mount, &own).await?[..] {
            let files = quoted(reverted.iter().take(5));
            return Err(Error::conflict(
                format!("{by} has changed {files} since your last upload"),
                OVERWRITE,
            ));
        }
    }
    Ok(())
}

/// Version 0.1 kept no upload records. They can be made up for a node whose tag says that it was sent these files.
pub(crate) async fn record_earlier_upload(
    cluster: &Cluster,
    view: &View,
    scan: &MountScan,
) -> Result<()> {
    if view
        .head_files
        .applied
        .as_ref()
        .is_some_and(|applied| applied.synced.is_some())
    {
        return Ok(());
    }
    let mut shells = Vec::new();
    for (node, found) in view.observed.nodes.iter().zip(view.machines.values()) {
        let wanted = cluster
            .role(node.head, &node.node_type, &scan.digest)
            .digests
            .files;
        if node.state == MachineState::Running && node.applied.files == wanted {
            shells.extend(found.named_shells("").into_iter().map(|(_, shell)| shell));
        }
    }
    for mount in &scan.mounts {
        let mut records = Vec::new();
        for shell in &shells {
            records.push(async move {
                Transfer::new(shell, cluster.config())
                    .record_as_uploaded(mount)
                    .await
            });
        }
        try_join_all(records).await?;
    }
    Ok(())
}

/// Whether this machine has a mount that it has not uploaded since version 0.1.
pub(crate) fn may_lack_records(cluster: &Cluster, mounts: &[Mount]) -> bool {
    let is_unknown = |mount| {
        history::uploaded(&cluster.env.dirs, &cluster.slug(), mount)
            .is_ok_and(|own| own.cluster.is_empty())
    };
    !cluster.is_hosted() && mounts.iter().any(is_unknown)
}

pub(crate) fn remember_upload(cluster: &Cluster, scan: &MountScan) {
    for mount in scan.mounts.iter().filter(|_| !cluster.is_hosted()) {
        history::set_uploaded(&cluster.env.dirs, &cluster.slug(), mount);
    }
}
