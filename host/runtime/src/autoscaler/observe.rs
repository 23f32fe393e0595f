//! What the controller sees in each round, and whether it may act on that.

use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result, RunEnv};
use raylift_core::plan::{MachineState, Node};
use raylift_ray::gcs::autoscaler::ResourceState;
use raylift_ray::gcs::{AliveNode, Gcs};
use raylift_sys::backoff::jittered;
use raylift_sys::lock;
use tokio::time::Instant;

use super::{Controller, LIST_EVERY, RETRY_EVERY, TICK, Trouble};
use crate::machines::head::{connect_to_head, dial_head, read_head, running_ports};
use crate::machines::mounts::{find_mounts, scan_mounts};
use crate::machines::observe::{ObserveOptions, View, identify_nodes, list_machines};
use crate::machines::presence::match_ray;
use crate::machines::probe::controlling_machine;
use crate::machines::usage::account;

impl Controller {
    /// The cluster by the last list, which is made anew when that is due, and by Ray at this moment.
    pub(super) async fn observe(&mut self) -> Result<(View, Result<Option<(Gcs, ResourceState)>>)> {
        let run = self.run.clone();
        let (cluster, observe_options) = (
            &run.cluster,
            ObserveOptions {
                pending: Some(&run.pending),
                ..ObserveOptions::default()
            },
        );
        let is_due = Instant::now() >= self.next_list;
        if is_due {
            self.list_error = list_machines(cluster, &observe_options)
                .await
                .map(|listed| self.listed = Some(listed))
                .err();
            // Jitter would ask a shared platform more often than its provider allows.
            let wait = match cluster.location.manifest().quiet_list_interval_s {
                0 => jittered(LIST_EVERY),
                _ => cluster.polite_wait(LIST_EVERY, self.last_change.elapsed()),
            };
            self.next_list = Instant::now() + wait;
        }
        let never = || {
            self.list_error
                .clone()
                .unwrap_or_else(|| Error::new(ErrorKind::Transient, "nothing is listed yet"))
        };
        let mut view = identify_nodes(
            cluster,
            self.listed.clone().ok_or_else(never)?,
            &observe_options,
        )?;
        let ray = self.read_ray(&view, is_due).await;
        if ray.is_err() && self.gcs.take().is_some() {
            self.list_within(TICK);
        }
        let alive = ray.as_ref().map(|ray| {
            ray.iter()
                .flat_map(|(_, reading)| reading.alive())
                .map(AliveNode::from)
                .collect()
        });
        (view.head_files, view.gcs) = (self.head_files.clone(), self.gcs.clone());
        match_ray(cluster, &mut view, alive.map_err(Error::clone));
        if is_due {
            account(cluster, &view);
        }
        Ok((view, ray))
    }

    async fn read_ray(
        &mut self,
        view: &View,
        just_listed: bool,
    ) -> Result<Option<(Gcs, ResourceState)>> {
        let cluster = &self.run.cluster;
        let head = match view.head() {
            Some((node, found)) if node.state == MachineState::Running => found,
            Some((node, _)) if node.state == MachineState::Unknown => {
                return Err(Error::new(
                    ErrorKind::Transient,
                    node.reason.as_deref().unwrap_or("the head cannot be asked"),
                ));
            }
            _ => return Ok(self.gcs.take().and(None)),
        };
        let shell = head.shell(0);
        // A head's set-up may take minutes, and reading its files costs more than a refusal.
        let may_listen = async || {
            let port = running_ports(cluster.config(), &head.machine).gcs;
            !matches!(
                dial_head(
                    cluster,
                    &head.machine,
                    shell.as_ref(),
                    port,
                    head.machine.gcs.as_ref()
                )
                .await,
                Ok(None)
            )
        };
        if self.gcs.is_none()
            && (just_listed || (self.run.desired.expects_ray && may_listen().await))
        {
            let (files, gcs) = connect_to_head(cluster, &head.machine, shell.as_ref(), false).await;
            (self.head_files, self.gcs) = (files, gcs?);
            if let Some(gcs) = &self.gcs {
                gcs.take_over().await?;
                self.health.forget_nodes();
                self.history.look_again();
                (self.reported, self.next_list) = (None, Instant::now());
            }
        } else if just_listed && !self.autoscale.is_busy() {
            self.head_files = read_head(cluster, shell.as_ref(), false).await?;
        }
        let Some(gcs) = self.gcs.clone() else {
            return Ok(None);
        };
        Ok(Some((gcs.clone(), gcs.read().await?)))
    }

    /// Why it must change nothing. What it does not know for certain is such a reason.
    pub(super) fn reason_to_wait(&self, view: &View) -> Option<Trouble> {
        let (head, desired) = (view.head().map(|(node, _)| node), &self.run.desired);
        if let Some(why) = self
            .list_error
            .as_ref()
            .map(|error| &error.message)
            .or(view.observed.ray_trouble.as_ref())
        {
            return Some(Trouble::Other(why.clone()));
        }
        let is_outdated = view
            .head_files
            .applied
            .as_ref()
            .is_some_and(|applied| applied.digest != self.run.digest());
        Some(match head {
            _ if is_outdated => Trouble::Other("an `up` has begun to apply another config".into()),
            None => Trouble::Other("the provider does not list a head yet".into()),
            // Version 0.1 compares these two texts, so they must not change.
            Some(head) if head.state != MachineState::Running || !head.serves(desired) => {
                Trouble::HeadNotReady("Ray is not running on the head")
            }
            Some(head)
                if head.applied.start.is_empty()
                    || head.applied.files != desired.head.digests.files =>
            {
                Trouble::HeadNotReady("the head is not set up")
            }
            Some(_) if self.directory.join("pause").exists() => {
                Trouble::Other("it is paused".into())
            }
            Some(_) => return None,
        })
    }

    /// Whether the cluster has gone without a `down` from this machine, or has another controller.
    pub(super) async fn is_obsolete(&mut self, view: &View) -> Result<bool> {
        let cluster = self.run.cluster.clone();
        if view
            .head_files
            .applied
            .as_ref()
            .is_some_and(|applied| applied.controller != controlling_machine(&cluster))
        {
            return Ok(self.config.dirs.is_some());
        }
        if view.head().is_some()
            || view.observed.nodes.iter().any(Node::counts)
            || self.list_error.is_some()
        {
            self.empty_since = None;
            return Ok(false);
        }
        // A head that is not in its own provider's list is more likely a slip of the list.
        let time_limit = if self.config.dirs.is_some() {
            RETRY_EVERY / 2
        } else {
            LIST_EVERY
        } + cluster.list_lag();
        let is_sure = view.asked > *self.empty_since.get_or_insert(view.asked) + time_limit;
        // An `up` that is about to make the head holds the lock.
        if is_sure && self.autoscale.take_lock(view).await? {
            self.next_list = Instant::now();
            return Ok(false);
        }
        Ok(is_sure)
    }

    /// Finds the mounted files. With `file_mounts_sync_continuously`, it marks the nodes that lack the latest.
    pub(super) async fn scan(&mut self, view: &mut View) -> Result<()> {
        let (cluster, config) = (&self.run.cluster, self.run.cluster.config());
        let syncs = config.file_mounts_sync_continuously
            && !(config.file_mounts.is_empty() && config.cluster_synced_files.is_empty());
        let may_copy = syncs || self.autoscale.holds_lock() || self.lacks_files;
        // Reading every file is slow, but a mount that has gone must be seen before a machine is made.
        if may_copy
            && (self.last_scan.is_none_or(|at| at.elapsed() >= RETRY_EVERY)
                || find_mounts(cluster).is_err())
        {
            let mut scan = scan_mounts(cluster).await?;
            if let Some(head) = view
                .head_shell()
                .filter(|_| syncs && !config.cluster_synced_files.is_empty())
            {
                let script = r#"cd; set -- "${@/#\~/.}"; { ls -lRA --full-time -- "$@" || ls -lRAT -- "$@"; } 2>/dev/null | cksum"#;
                let paths: Vec<_> = config
                    .cluster_synced_files
                    .iter()
                    .map(String::as_str)
                    .collect();
                scan.digest += &head
                    .script(script, &paths, b"", RunEnv::Container)
                    .await?
                    .stdout;
            }
            (*lock(&self.run.scan), self.last_scan) = (Arc::new(scan), Some(Instant::now()));
        }
        let (pending, scan) = (lock(&self.run.pending), self.run.scan());
        for node in view
            .observed
            .nodes
            .iter_mut()
            .filter(|node| syncs && (!node.head || self.config.dirs.is_some()))
        {
            node.behind = pending.files.get(&node.id) != Some(&scan.digest);
        }
        // A worker that was off during an `rsync-up` gets the files as it starts.
        if view
            .head_files
            .applied
            .as_ref()
            .is_some_and(|applied| applied.synced.is_some())
        {
            let starting = view
                .observed
                .nodes
                .iter_mut()
                .filter(|node| !node.serves(&self.run.desired));
            starting.for_each(|node| node.behind = true);
        }
        Ok(())
    }
}
