//! `rsync-up` and `rsync-down`.

use std::collections::BTreeSet;
use std::path::Path;

use futures_util::future::join_all;
use raylift_core::manifest::Reach;
use raylift_core::plan::{MachineState, Presence};
use raylift_core::transfer::FileChange;
use serde::Serialize;

use super::head::Synced;
use super::observe::{ObserveOptions, View};
use super::run::MountScan;
use super::{Cluster, NodeHandle, Nodes};
use crate::node::Shell;
use crate::node::mounts::{self, Mount};
use crate::node::transfer::{Downloaded, Transfer, UploadOptions};
use crate::{Error, ErrorKind, Result, files};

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
            first.message.extend(errors.map(|other| format!("\n{other}")));
            Err(first)
        }
        None => results.into_iter().collect(),
    }
}

impl Cluster {
    fn transfer<'a>(&'a self, shell: &'a Shell) -> Transfer<'a> {
        Transfer { shell, config: self.config() }
    }

    /// The first node goes alone, since the others may share its disk.
    async fn upload(&self, nodes: &[(String, Shell)], mounts: &[Mount], options: UploadOptions) -> Result<Uploaded> {
        let upload = async |(name, shell): &(String, Shell)| {
            let mut changes = Vec::new();
            for mount in mounts {
                let (transfer, on_node) =
                    (self.transfer(shell), |error: Error| error.context(format!("node `{name}`")));
                changes.extend(transfer.upload(name, mount, options, None).await.map_err(on_node)?);
                if !options.removes {
                    transfer.record_in_enclosing_mount(mount).await.map_err(on_node)?;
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
        Ok(Uploaded { nodes: nodes.iter().map(|(name, _)| name.clone()).collect(), files })
    }

    async fn shells(&self, which: &Nodes) -> Result<Vec<(String, Shell)>> {
        self.nodes(which).await?.iter().map(|node| Ok((node.name.clone(), node.shell()?.clone()))).collect()
    }

    /// As for rsync, a directory goes into `remote`, and with a final slash only its contents do. What
    /// the node has changed is replaced, since the user has named it, and saved in the node's trash.
    pub async fn upload_path(&self, which: &Nodes, local: &str, remote: &str) -> Result<Uploaded> {
        let nodes = self.shells(which).await?;
        let source = self.launcher.env.resolve(local).canonicalize();
        let source = source.map_err(|error| Error::new(ErrorKind::Usage, format!("cannot read `{local}`: {error}")))?;
        let goes_inside = source.is_dir() && !local.ends_with('/') && !local.ends_with("/.");
        let target = match Path::new(local).file_name().filter(|_| goes_inside) {
            Some(name) => format!("{}/{}", remote.trim_end_matches('/'), name.display()),
            None => remote.to_owned(),
        };
        let (cluster, local) = (self.clone(), local.to_owned());
        let mounts = files::in_background(move || {
            let mut mounts = [Mount::of(cluster.config(), &target, source, local.as_ref())?];
            mounts::read_all(&mut mounts, &cluster.launcher.env.dirs).map(|_| mounts)
        });
        self.upload(&nodes, &mounts.await?, UploadOptions { overwrites: true, ..UploadOptions::default() }).await
    }

    /// Every host that is set up. One that is off or on its way gets the files when it starts.
    fn running_shells(&self, view: &View) -> Result<Vec<(String, Shell)>> {
        let mut shells = Vec::new();
        for (node, found) in view.observed.nodes.iter().zip(view.machines.values()) {
            if node.state == MachineState::Running {
                shells.extend(found.named_shells(&node.name));
                continue;
            }
            let error = found.machine.unavailable(node.reason.as_deref().unwrap_or("it is not running"));
            let error = error.context(format!("node `{}` does not get the files now", node.name));
            if node.ray == Presence::Alive {
                return Err(error);
            }
            self.launcher.warn(&error.message, error.hint.as_deref());
        }
        Ok(shells)
    }

    /// Copies every mount. With `overwrite` it also replaces the nodes' own edits and a colleague's upload.
    pub async fn upload_mounts(&self, which: &Nodes, overwrite: bool) -> Result<Uploaded> {
        let view =
            self.observe(&ObserveOptions { head_only: true, skip_ray: true, ..ObserveOptions::default() }).await?;
        self.sync(&view, &self.scan().await?, which, overwrite).await
    }

    pub(super) async fn sync(&self, view: &View, scan: &MountScan, which: &Nodes, overwrite: bool) -> Result<Uploaded> {
        let no_way = || Error::new(ErrorKind::Usage, format!("`{}` gives no way to copy files", self.provider()));
        let head = self.running_head(view)?.shell(0).ok_or_else(no_way)?;
        let leases = self.site.manifest().reach == Reach::Ssh;
        let _lock = if leases { self.lease(&head).await? } else { self.lock_locally().await? };
        let view = self.observe(&ObserveOptions::default()).await?;
        if !overwrite {
            self.check_files_are_current(&view, scan).await?;
        }
        let is_all = *which == Nodes::All;
        let nodes = if is_all { self.running_shells(&view)? } else { self.shells(which).await? };
        // The nodes' tags tell of the last `up`, so the next one must know that they are outdated.
        let record = async |digest: &str| match view.head_files.applied.clone().filter(|_| !scan.mounts.is_empty()) {
            Some(applied) => {
                let synced = Some(Synced { digest: digest.to_owned(), by: self.client_id() });
                applied.with_synced(synced).write(&head).await
            }
            None => Ok(()),
        };
        let is_news = !self.has_files(&view, &scan.digest);
        if is_news {
            record("").await?;
        }
        let options = UploadOptions { removes: true, overwrites: overwrite, from_head: false };
        let uploaded = self.upload(&nodes, &scan.mounts, options).await?;
        if is_all {
            self.update_pristine_copies(&head, scan).await?;
        }
        if is_all && is_news {
            record(&scan.digest).await?;
        }
        self.remember_upload(scan);
        Ok(uploaded)
    }

    pub(super) async fn update_pristine_copies(&self, head: &Shell, scan: &MountScan) -> Result<()> {
        for mount in scan.mounts.iter().filter(|_| self.keeps_pristine_copies()) {
            self.transfer(head).update_pristine_copy(mount).await?;
        }
        Ok(())
    }

    /// Without a record, a download would take every local file that differs for an edit.
    async fn record_before_download(&self) -> Result<()> {
        if self.mounts().is_ok_and(|mounts| self.may_lack_records(&mounts)) {
            let view = self.observe(&ObserveOptions::default()).await?;
            self.record_earlier_upload(&view, &self.scan().await?).await?;
        }
        Ok(())
    }

    /// Copies every mount back to its source.
    pub async fn download_mounts(&self, node: &NodeHandle, overwrite: bool) -> Result<Downloaded> {
        self.launcher.tolerate(self.record_before_download().await);
        let mut all = Downloaded::default();
        for mount in self.mounts()? {
            let downloaded = self.transfer(node.shell()?).download_mount(&mount.target, &mount.source, overwrite).await;
            all.extend(downloaded.map_err(|error| error.context(format!("node `{}`", node.name)))?);
        }
        Ok(all)
    }

    /// With `gathers`, each node gets a directory of its name under `local`, and only one needs to have the path.
    pub async fn download_path(
        &self,
        nodes: &[NodeHandle],
        (remote, local): (&str, &str),
        gathers: bool,
        overwrite: bool,
    ) -> Result<Downloaded> {
        self.launcher.tolerate(self.record_before_download().await);
        let download = async |node: &NodeHandle| {
            let own = if gathers { format!("{local}/{}/", node.name.replace('/', "_")) } else { local.to_owned() };
            let downloaded = self.transfer(node.shell()?).download_path(remote, &own, overwrite).await;
            downloaded.map_err(|error| error.context(format!("node `{}`", node.name)))
        };
        let mut results = join_all(nodes.iter().map(download)).await;
        if results.iter().any(Result::is_ok) {
            let lacks_it =
                |result: &mut Result<_>| result.as_ref().is_err_and(|error| error.kind == ErrorKind::NotFound);
            results.extract_if(.., lacks_it).for_each(|missing| drop(self.launcher.tolerate(missing)));
        }
        let mut all = Downloaded::default();
        all_or_first(results)?.into_iter().for_each(|downloaded| all.extend(downloaded));
        Ok(all)
    }
}
