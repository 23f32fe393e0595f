//! `rsync-up` and `rsync-down`.

use std::collections::BTreeSet;
use std::path::Path;

use futures_util::future::join_all;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::manifest::Reach;
use raylift_core::plan::{MachineState, Presence};
use raylift_core::transfer::FileChange;
use raylift_remote::node::Shell;
use raylift_remote::node::mounts::{self, Mount};
use raylift_remote::node::transfer::{Downloaded, Transfer, UploadOptions};
use raylift_sys::files;
use serde::Serialize;

use super::head::Synced;
use super::mounts::{MountScan, find_mounts, keeps_pristine_copies, scan_mounts};
use super::node::NodeHandle;
use super::nodes::{Nodes, select_nodes};
use super::observe::{ObserveOptions, View, observe};
use super::uploads::{
    check_files_are_current, has_files, may_lack_records, record_earlier_upload, remember_upload,
};
use super::work::running_head;
use crate::cluster::Cluster;
use crate::cluster::lock::{lease, lock_locally};

/// What an upload did.
#[derive(Debug, Default, Serialize)]
pub struct Uploaded {
    pub nodes: Vec<String>,
    pub files: BTreeSet<FileChange>,
}

/// One error with the messages of all.
fn all_or_first<T>(results: Vec<Result<T>>) -> Result<Vec<T>> {
    let mut errors = results.iter().filter_map(|result| result.as_ref().err());
    match errors.next().cloned() {
        Some(mut first) => {
            first
                .message
                .extend(errors.map(|other| format!("\n{other}")));
            Err(first)
        }
        None => results.into_iter().collect(),
    }
}

fn transfer_on<'a, P>(cluster: &'a Cluster<P>, shell: &'a Shell) -> Transfer<'a> {
    Transfer {
        shell,
        config: cluster.config(),
    }
}

/// The first node goes alone, since the others may share its disk.
async fn upload_to<P>(
    cluster: &Cluster<P>,
    nodes: &[(String, Shell)],
    mounts: &[Mount],
    options: UploadOptions,
) -> Result<Uploaded> {
    let upload = async |(name, shell): &(String, Shell)| {
        let mut changes = Vec::new();
        for mount in mounts {
            let (transfer, on_node) = (transfer_on(cluster, shell), |error: Error| {
                error.context(format!("node `{name}`"))
            });
            changes.extend(
                transfer
                    .upload(name, mount, options, None)
                    .await
                    .map_err(on_node)?,
            );
            if !options.removes {
                transfer
                    .record_in_enclosing_mount(mount)
                    .await
                    .map_err(on_node)?;
            }
        }
        Ok(changes)
    };
    let (first, others) = nodes.split_at(nodes.len().min(1));
    let mut results = Vec::new();
    for group in [first, others] {
        let mut uploads = Vec::new();
        uploads.extend(group.iter().map(&upload));
        results.extend(join_all(uploads).await);
    }
    let files = all_or_first(results)?.into_iter().flatten().collect();
    Ok(Uploaded {
        nodes: nodes.iter().map(|(name, _)| name.clone()).collect(),
        files,
    })
}

fn shells_of(nodes: &[NodeHandle]) -> Result<Vec<(String, Shell)>> {
    nodes
        .iter()
        .map(|node| Ok((node.name.clone(), node.shell()?.clone())))
        .collect()
}

/// As for rsync, a directory goes into `remote`, and with a final slash only its contents do. What
/// the node has changed is replaced, since the user has named it, and saved in the node's trash.
pub(crate) async fn upload_path<P>(
    cluster: &Cluster<P>,
    nodes: &[NodeHandle],
    local: &str,
    remote: &str,
) -> Result<Uploaded> {
    let nodes = shells_of(nodes)?;
    let source = cluster.env.local()?.resolve(local).canonicalize();
    let source = source
        .map_err(|error| Error::new(ErrorKind::Usage, format!("cannot read `{local}`: {error}")))?;
    let goes_inside = source.is_dir() && !local.ends_with('/') && !local.ends_with("/.");
    let target = match Path::new(local).file_name().filter(|_| goes_inside) {
        Some(name) => format!("{}/{}", remote.trim_end_matches('/'), name.display()),
        None => remote.to_owned(),
    };
    let (config, env, local) = (
        cluster.config().clone(),
        cluster.env.clone(),
        local.to_owned(),
    );
    let mounts = files::in_background(move || {
        let mut mounts = [Mount::of(&config, &target, source, local.as_ref())?];
        mounts::read_all(&mut mounts, &env.dirs).map(|_| mounts)
    });
    upload_to(
        cluster,
        &nodes,
        &mounts.await?,
        UploadOptions {
            overwrites: true,
            ..UploadOptions::default()
        },
    )
    .await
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

/// Copies every mount. With `overwrite` it also replaces the nodes' own edits and a colleague's upload.
pub(crate) async fn upload_mounts(
    cluster: &Cluster,
    which: &Nodes,
    overwrite: bool,
) -> Result<Uploaded> {
    let view = observe(cluster, &ObserveOptions::HEAD).await?;
    sync_mounts(
        cluster,
        &view,
        &scan_mounts(cluster).await?,
        which,
        overwrite,
    )
    .await
}

pub(crate) async fn sync_mounts(
    cluster: &Cluster,
    view: &View,
    scan: &MountScan,
    which: &Nodes,
    overwrite: bool,
) -> Result<Uploaded> {
    let no_way = || {
        Error::new(
            ErrorKind::Usage,
            format!("`{}` gives no way to copy files", cluster.provider()),
        )
    };
    let head = running_head(cluster, view)?.shell(0).ok_or_else(no_way)?;
    let leases = cluster.location.manifest().reach == Reach::Ssh;
    let _lock = if leases {
        lease(cluster, &head).await?
    } else {
        lock_locally(cluster).await?
    };
    let view = observe(cluster, &ObserveOptions::default()).await?;
    if !overwrite {
        check_files_are_current(cluster, &view, scan).await?;
    }
    let is_all = *which == Nodes::All;
    let nodes = if is_all {
        running_shells(cluster, &view)?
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
            applied.with_synced(synced).write(&head).await
        }
        None => Ok(()),
    };
    let is_news = !has_files(cluster, &view, &scan.digest);
    if is_news {
        record("").await?;
    }
    let options = UploadOptions {
        removes: true,
        overwrites: overwrite,
        from_head: false,
    };
    let uploaded = upload_to(cluster, &nodes, &scan.mounts, options).await?;
    if is_all {
        update_pristine_copies(cluster, &head, scan).await?;
    }
    if is_all && is_news {
        record(&scan.digest).await?;
    }
    remember_upload(cluster, scan);
    Ok(uploaded)
}

pub(crate) async fn update_pristine_copies(
    cluster: &Cluster,
    head: &Shell,
    scan: &MountScan,
) -> Result<()> {
    for mount in scan
        .mounts
        .iter()
        .filter(|_| keeps_pristine_copies(cluster))
    {
        transfer_on(cluster, head)
            .update_pristine_copy(mount)
            .await?;
    }
    Ok(())
}

/// Without a record, a download would take every local file that differs for an edit.
pub(crate) async fn record_before_download(cluster: &Cluster) -> Result<()> {
    if find_mounts(cluster).is_ok_and(|mounts| may_lack_records(cluster, &mounts)) {
        let view = observe(cluster, &ObserveOptions::default()).await?;
        record_earlier_upload(cluster, &view, &scan_mounts(cluster).await?).await?;
    }
    Ok(())
}

/// Copies every mount back to its source.
pub(crate) async fn download_mounts(
    cluster: &Cluster,
    node: &NodeHandle,
    overwrite: bool,
) -> Result<Downloaded> {
    cluster
        .reporter
        .tolerate(record_before_download(cluster).await);
    let mut all = Downloaded::default();
    for mount in find_mounts(cluster)? {
        let downloaded = transfer_on(cluster, node.shell()?)
            .download_mount(&mount.target, &mount.source, overwrite)
            .await;
        all.extend(downloaded.map_err(|error| error.context(format!("node `{}`", node.name)))?);
    }
    Ok(all)
}

/// With `gathers`, each node gets a directory of its name under `local`, and only one needs to have the path.
pub(crate) async fn download_path<P>(
    cluster: &Cluster<P>,
    nodes: &[NodeHandle],
    (remote, local): (&str, &str),
    gathers: bool,
    overwrite: bool,
) -> Result<Downloaded> {
    let download = async |node: &NodeHandle| {
        let own = if gathers {
            format!("{local}/{}/", node.name.replace('/', "_"))
        } else {
            local.to_owned()
        };
        let downloaded = transfer_on(cluster, node.shell()?)
            .download_path(remote, &own, overwrite)
            .await;
        downloaded.map_err(|error| error.context(format!("node `{}`", node.name)))
    };
    let mut results = join_all(nodes.iter().map(download)).await;
    if results.iter().any(Result::is_ok) {
        let lacks_it = |result: &mut Result<_>| {
            result
                .as_ref()
                .is_err_and(|error| error.kind == ErrorKind::NotFound)
        };
        results
            .extract_if(.., lacks_it)
            .for_each(|missing| drop(cluster.reporter.tolerate(missing)));
    }
    let mut all = Downloaded::default();
    all_or_first(results)?
        .into_iter()
        .for_each(|downloaded| all.extend(downloaded));
    Ok(all)
}
