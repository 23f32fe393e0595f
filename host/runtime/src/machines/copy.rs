//! `rsync-up` and `rsync-down`.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use futures_util::future::join_all;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::Config;
use raylift_core::transfer::FileChange;
use raylift_remote::node::Shell;
use raylift_remote::node::mounts::{self, Mount};
use raylift_remote::node::spread::Spread;
use raylift_remote::node::transfer::{Downloaded, Transfer, UploadOptions};
use raylift_sys::{Environment, Reporter, files};
use serde::Serialize;
use tokio::sync::watch;

use super::mounts::{MountScan, find_mounts, keeps_pristine_copies, scan_mounts};
use super::node::NodeHandle;
use super::nodes::Nodes;
use super::observe::{ObserveOptions, observe};
use super::sync::LockedCluster;
use super::uploads::{may_lack_records, record_earlier_upload};
use crate::cluster::Cluster;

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

/// What a copy needs to know of its cluster.
#[derive(Clone, Copy)]
pub(crate) struct Copier<'a> {
    pub(crate) env: &'a Arc<Environment>,
    pub(crate) reporter: &'a Reporter,
    pub(crate) config: &'a Config,
}

impl<'a> Copier<'a> {
    pub(crate) fn of<P>(cluster: &'a Cluster<P>) -> Self {
        Self {
            env: &cluster.env,
            reporter: &cluster.reporter,
            config: cluster.config(),
        }
    }

    fn on(self, node: &'a str, shell: &'a Shell) -> Transfer<'a> {
        Transfer {
            node,
            ..Transfer::new(shell, self.config)
        }
    }
}

pub(super) struct Destination<'a> {
    /// The others may get their files from the first, which is the head if that is among them.
    pub(super) nodes: &'a [(String, Shell)],
    /// The first also keeps an untouched copy of each mount.
    pub(super) has_pristine_copies: bool,
}

pub(super) async fn upload_to(
    copier: Copier<'_>,
    Destination {
        nodes,
        has_pristine_copies,
    }: Destination<'_>,
    mounts: &[Mount],
    options: UploadOptions,
) -> Result<Uploaded> {
    let limit = copier.config.raylift.command_timeout();
    let spread = nodes
        .first()
        .and_then(|(_, first)| Spread::new(first, nodes.len() - 1, limit));
    let (first_is_done, mut uploads) = (watch::Sender::new(false), Vec::new());
    for (index, (name, shell)) in nodes.iter().enumerate() {
        let transfer = Transfer {
            spread: spread.as_ref(),
            head_has_pristine_copy: has_pristine_copies,
            ..copier.on(name, shell)
        };
        let first_is_done = &first_is_done;
        let upload = async move {
            let (mut changes, mut unfinished) = (Vec::new(), Vec::new());
            for mount in mounts {
                let patched = transfer.patch(mount, options).await?;
                changes.extend(patched.changes);
                unfinished.extend((!patched.is_complete).then_some(mount));
            }
            // The first node goes alone, since the others may share its disk or fetch from it.
            if index > 0 && !unfinished.is_empty() {
                drop(first_is_done.subscribe().wait_for(|is_done| *is_done).await);
            }
            for mount in unfinished {
                changes.extend(transfer.upload(mount, options, None).await?);
                if !options.removes {
                    transfer.record_in_enclosing_mount(mount).await?;
                }
            }
            if index == 0 && has_pristine_copies {
                for mount in mounts {
                    transfer.update_pristine_copy(mount).await?;
                }
            }
            Result::<_>::Ok(changes)
        };
        uploads.push(async move {
            let outcome = upload.await;
            first_is_done
                .send_if_modified(|is_done| index == 0 && !std::mem::replace(is_done, true));
            outcome.map_err(|error| error.context(format!("node `{name}`")))
        });
    }
    let files = all_or_first(join_all(uploads).await)?
        .into_iter()
        .flatten()
        .collect();
    Ok(Uploaded {
        nodes: nodes.iter().map(|(name, _)| name.clone()).collect(),
        files,
    })
}

pub(super) fn shells_of(nodes: &[NodeHandle]) -> Result<Vec<(String, Shell)>> {
    nodes
        .iter()
        .map(|node| Ok((node.name.clone(), node.shell()?.clone())))
        .collect()
}

/// As for rsync, a directory goes into `remote`, and with a final slash only its contents do. What
/// the node has changed is replaced, since the user has named it, and saved in the node's trash.
pub(crate) async fn upload_path(
    copier: Copier<'_>,
    nodes: &[NodeHandle],
    local: &str,
    remote: &str,
) -> Result<Uploaded> {
    let nodes = shells_of(nodes)?;
    let source = copier.env.local()?.resolve(local).canonicalize();
    let source = source
        .map_err(|error| Error::new(ErrorKind::Usage, format!("cannot read `{local}`: {error}")))?;
    let goes_inside = source.is_dir() && !local.ends_with('/') && !local.ends_with("/.");
    let target = match Path::new(local).file_name().filter(|_| goes_inside) {
        Some(name) => format!("{}/{}", remote.trim_end_matches('/'), name.display()),
        None => remote.to_owned(),
    };
    let (config, env, local) = (copier.config.clone(), copier.env.clone(), local.to_owned());
    let mounts = files::in_background(move || {
        let mut mounts = [Mount::of(&config, &target, source, local.as_ref())?];
        mounts::read_all(&mut mounts, &env.dirs).map(|_| mounts)
    });
    upload_to(
        copier,
        Destination {
            nodes: &nodes,
            has_pristine_copies: false,
        },
        &mounts.await?,
        UploadOptions {
            overwrites: true,
            ..UploadOptions::default()
        },
    )
    .await
}

/// Copies every mount. With `overwrite` it also replaces the nodes' own edits and a colleague's upload.
pub(crate) async fn upload_mounts(
    cluster: &Cluster,
    which: &Nodes,
    overwrite: bool,
) -> Result<Uploaded> {
    let (locked, scan) = LockedCluster::take_during(cluster, scan_mounts(cluster)).await?;
    locked.sync(cluster, &scan, which, overwrite).await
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
        Copier::of(cluster)
            .on("head", head)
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
    copier: Copier<'_>,
    mounts: &[Mount],
    node: &NodeHandle,
    overwrite: bool,
) -> Result<Downloaded> {
    let mut all = Downloaded::default();
    for mount in mounts {
        let downloaded = copier
            .on(&node.name, node.shell()?)
            .download_mount(&mount.target, &mount.source, overwrite)
            .await;
        all.extend(downloaded.map_err(|error| error.context(format!("node `{}`", node.name)))?);
    }
    Ok(all)
}

/// With `gathers`, each node gets a directory of its name under `local`, and only one needs to have the path.
pub(crate) async fn download_path(
    copier: Copier<'_>,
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
        let downloaded = copier
            .on(&node.name, node.shell()?)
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
            .for_each(|missing| drop(copier.reporter.tolerate(missing)));
    }
    let mut all = Downloaded::default();
    all_or_first(results)?
        .into_iter()
        .for_each(|downloaded| all.extend(downloaded));
    Ok(all)
}
