//! Refusing to undo what someone else has applied to the cluster.

use futures_util::future::try_join_all;
use raylift_core::hash::sha256_hex;
use raylift_core::plan::{Action, MachineState, Plan, Step};
use raylift_core::stamps::StepDigests;
use raylift_core::text::{quoted, shorten};

use super::approval::conflict;
use super::head::AppliedConfig;
use super::observe::View;
use super::run::{MountScan, Reconciliation};
use super::{Cluster, ClusterFile};
use crate::node::mounts::Mount;
use crate::node::transfer::{Transfer, history};
use crate::{Error, Launcher, Result};

const OVERWRITE: &str = "get their version, or replace it with `--overwrite`";

impl Launcher {
    /// A server has one record for all members, so only the client knows which mounts its user has seen.
    pub fn check_uploads_are_current(&self, name: &str, file: &ClusterFile) -> Result<()> {
        let record = self.store.record(name)?.filter(|record| !record.removed);
        let Some((record, known)) = record.zip(file.earlier_uploads.as_ref()) else { return Ok(()) };
        let is_replaced = |(typed, digest): &(&String, &String)| {
            file.uploads.get(*typed).is_some_and(|new| new != *digest) && !known.contains(digest)
        };
        match record.spec.uploads.iter().find(is_replaced) {
            Some((typed, _)) => Err(conflict(
                format!("cluster `{name}` has a version of `{typed}` that was not uploaded from this machine"),
                OVERWRITE,
            )),
            None => Ok(()),
        }
    }
}

impl Cluster {
    /// Tells this user's state directory from any other.
    pub(super) fn client_id(&self) -> String {
        let home = sha256_hex(self.launcher.env.dirs.state.as_os_str().as_encoded_bytes());
        format!("{} {}", self.actor(), &home[..8])
    }

    /// The digest of the config that this machine last applied, and the generation that the head had then.
    fn last_applied(&self) -> Result<Option<(String, u32)>> {
        let record = self.launcher.store.record(self.name().as_str())?.filter(|_| self.namesake.is_none());
        Ok(record.map(|record| (record.applied_digest, record.generation)).filter(|(digest, _)| !digest.is_empty()))
    }

    /// Whether the nodes' mounts are at this digest.
    pub(super) fn has_files(&self, view: &View, digest: &str) -> bool {
        match view.head_files.applied.as_ref().and_then(|applied| applied.synced.as_ref()) {
            Some(synced) => synced.digest == digest,
            None => {
                let wanted = self.role(true, &self.config().head_node_type, digest).stamps.files;
                view.head().is_some_and(|(head, _)| head.applied.files == wanted)
            }
        }
    }

    /// Fails where an upload would put back files that someone else has changed.
    pub(super) async fn check_files_are_current(&self, view: &View, scan: &MountScan) -> Result<()> {
        let (Some(applied), Some(shell)) = (&view.head_files.applied, view.head_shell()) else { return Ok(()) };
        let (is_own, by) = match &applied.synced {
            Some(synced) => (synced.by == self.client_id(), synced.by.rsplit_once(' ').unwrap_or_default().0),
            None => (self.last_applied()?.is_some_and(|(digest, _)| digest == applied.digest), applied.by.as_str()),
        };
        let has_none = view.head().is_some_and(|(head, _)| head.applied.files.is_empty());
        if is_own || has_none || self.has_files(view, &scan.digest) {
            return Ok(());
        }
        let (transfer, by) =
            (Transfer { shell: &shell, config: self.config() }, shorten(&self.launcher.clean(by), 100));
        for mount in &scan.mounts {
            let own = history::uploaded(&self.launcher.env.dirs, &self.slug(), mount)?;
            if own.cluster.is_empty() {
                let message = format!("{by} has uploaded other files to cluster `{}` than you have", self.name());
                return Err(conflict(message, OVERWRITE));
            }
            if let reverted @ [_, ..] = &transfer.reverted(mount, &own).await?[..] {
                let files = quoted(reverted.iter().take(5));
                return Err(conflict(format!("{by} has changed {files} since your last upload"), OVERWRITE));
            }
        }
        Ok(())
    }

    /// Version 0.1 kept no upload records. They can be made up for a node whose tag says that it was sent these files.
    pub(super) async fn record_earlier_upload(&self, view: &View, scan: &MountScan) -> Result<()> {
        if view.head_files.applied.as_ref().is_some_and(|applied| applied.synced.is_some()) {
            return Ok(());
        }
        let mut shells = Vec::new();
        for (node, found) in view.observed.nodes.iter().zip(view.machines.values()) {
            let wanted = self.role(node.head, &node.node_type, &scan.digest).stamps.files;
            if node.state == MachineState::Running && node.applied.files == wanted {
                shells.extend(found.named_shells("").into_iter().map(|(_, shell)| shell));
            }
        }
        for mount in &scan.mounts {
            let mut records = Vec::new();
            for shell in &shells {
                records.push(async move { Transfer { shell, config: self.config() }.record_as_uploaded(mount).await });
            }
            try_join_all(records).await?;
        }
        Ok(())
    }

    /// Whether this machine has a mount that it has not uploaded since version 0.1.
    pub(super) fn may_lack_records(&self, mounts: &[Mount]) -> bool {
        let is_unknown = |mount| {
            history::uploaded(&self.launcher.env.dirs, &self.slug(), mount).is_ok_and(|own| own.cluster.is_empty())
        };
        !self.is_hosted() && mounts.iter().any(is_unknown)
    }

    pub(super) fn remember_upload(&self, scan: &MountScan) {
        for mount in scan.mounts.iter().filter(|_| !self.is_hosted()) {
            history::set_uploaded(&self.launcher.env.dirs, &self.slug(), mount, &scan.digest);
        }
    }
}

impl Reconciliation {
    /// Whether a step replaces something that an earlier `up` has finished.
    fn undoes(&self, step: &Step, view: &View) -> bool {
        let Some((node, _)) = step.id.as_ref().and_then(|id| view.node(id)) else { return false };
        // After an `rsync-up`, the tag for the files is outdated.
        let has_files = self.cluster.has_files(view, &self.scan().digest);
        let parts = |stamps: &StepDigests| {
            let files = if has_files { String::new() } else { stamps.files.clone() };
            StepDigests { files, ..stamps.clone() }.to_tags().into_values()
        };
        let mut pairs = parts(&node.applied).zip(parts(&self.role(step).stamps));
        let is_finished = !node.applied.start.is_empty();
        is_finished && (step.action == Action::Terminate || pairs.any(|(had, wanted)| !had.is_empty() && had != wanted))
    }

    /// Fails where the plan would undo what was applied from another machine, unless `--overwrite` allows that.
    pub(super) async fn check_colleagues(&self, plan: &Plan, view: &View) -> Result<()> {
        let (cluster, name) = (&self.cluster, self.cluster.name());
        let adopts = self.options.adopt && view.owner.is_some();
        let Some(applied) = view.head_files.applied.as_ref().filter(|_| !self.options.overwrite && !adopts) else {
            return Ok(());
        };
        let refuse = |applied: &AppliedConfig, what: &str| -> Error {
            let by = shorten(&cluster.launcher.clean(&applied.by), 100);
            conflict(format!("{by} has {what}"), "get their file, or undo their change with `--overwrite`")
        };
        match cluster.last_applied()? {
            _ if applied.digest == self.digest() => {}
            // The file is as this machine last applied it, so all that it would do is undo their work.
            Some((digest, generation)) if digest == self.digest() && generation < applied.generation => {
                return Err(refuse(applied, &format!("changed cluster `{name}` since you applied this file")));
            }
            None if plan.steps.iter().any(|step| self.undoes(step, view)) => {
                let what = format!(
                    "applied other files or settings to cluster `{name}`, and you have applied none from this machine"
                );
                return Err(refuse(applied, &what));
            }
            _ => {}
        }
        cluster.check_files_are_current(view, &self.scan()).await
    }
}
