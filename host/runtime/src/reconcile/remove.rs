//! Terminating machines.

use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};
use raylift_core::api::{Error, ErrorKind, Result, RunEnv, UpRequest};
use raylift_core::plan::{Action, Goal, MachineState, Step};
use raylift_core::tags;
use raylift_ray::gcs::Gcs;
use raylift_remote::node::job_files::JobFiles;
use raylift_remote::node::processes::Stop;
use raylift_remote::node::{Shell, docker};
use raylift_remote::scripts;
use raylift_sys::{files, lock};
use tokio::time::Instant;

use super::Reconciliation;
use crate::cluster::Cluster;
use crate::machines::activity::commands_on;
use crate::machines::controllers::remove_controller_from;
use crate::machines::job_files::{job_files_size, keep_job_files};
use crate::machines::left_behind::left_behind;
use crate::machines::node::NodeHandle;
use crate::machines::observe::LocatedMachine;

/// More would wait in the GCS's queue until they ran out of time.
const DRAINS_AT_ONCE: usize = 32;

/// A new machine may get this one's id, and will not have its host key.
async fn unpin(found: &LocatedMachine) -> Result<()> {
    for shell in (0..found.machine.hosts.len()).filter_map(|host| found.shell(host)) {
        if let Some(connection) = shell.transport.as_ssh() {
            connection.retire().await?;
            found.location.capabilities.host.ssh.forget(connection);
            files::optional(fs_err::remove_file(&connection.pin))?;
        }
    }
    Ok(())
}

impl Reconciliation {
    /// Leaves a host that stays on with nothing of the cluster's running, and without its token.
    async fn vacate(&self, found: &LocatedMachine, host: usize) -> Result<()> {
        let Some(shell) = found.shell(host) else {
            return Ok(());
        };
        docker::remove_container(&shell).await?;
        shell
            .stop(Stop::Everything, &found.ray_identity(host), RunEnv::Host)
            .await?;
        if self.desired.goal == Goal::Down && !shell.transport.is_local() {
            let left = left_behind(&shell, &found.location.config).await?;
            lock(&self.left_behind).extend(left);
        }
        let mut script = scripts::SPREAD_LEAVE.to_owned()
            + r#"for old in "$state"/transfer-*; do leave_transfer "$old"; done
            "#;
        if found.machine.is_head() {
            // Only now, so that its autostop still covers a `down` that is killed while Ray runs.
            if self.desired.goal == Goal::Down && !self.cluster.opened.is_controller {
                self.cluster
                    .reporter
                    .tolerate(remove_controller_from(&self.cluster, &shell).await);
            }
            // A controller that never arrived whole has nobody else to remove it.
            script += r#"[ -e "$state/controller/order.json" ] || rm -rf "$state/controller"
                rm -rf "$state"/{token,applied.json,deferred}
                "#;
        }
        shell
            .state_script(&(script + scripts::LEAVE), &[], b"")
            .await?
            .or_fail("remove Ray's token")
            .map(drop)
    }

    /// Tells Ray that the machine goes, so that it places no more work there and retries what is lost.
    async fn drain(&self, gcs: Option<&Gcs>, step: &Step, found: &LocatedMachine) -> Result<()> {
        let forced = step.action != Action::Retire;
        if !forced && commands_on([found]).await.may_be_running() {
            lock(&self.pending)
                .running_commands
                .insert(found.machine.id.clone());
            return Err(Error::new(
                ErrorKind::Cancelled,
                "a command is still running on it, so it stays",
            ));
        }
        let Some(gcs) = gcs else { return Ok(()) };
        for id in &found.ray_ids {
            match gcs.drain(id, forced, &step.reason).await {
                _ if forced => {}
                Ok(true) => {}
                Ok(false) => {
                    return Err(Error::new(
                        ErrorKind::Cancelled,
                        "Ray has work for it after all, so it stays",
                    ));
                }
                Err(error) => return Err(error.context("cannot drain it")),
            }
        }
        Ok(())
    }

    async fn drain_and_keep_files(
        &self,
        gcs: Option<&Gcs>,
        head: Option<&Shell>,
        step: &Step,
        found: &LocatedMachine,
    ) -> Result<()> {
        let Some(head) = head.filter(|_| found.has_run_ray()) else {
            return self.drain(gcs, step, found).await;
        };
        // This comes first, since a drained worker cannot stay.
        let _turn = match step.action {
            Action::Retire => self.wait_for_room(head, step, found).await?,
            _ => None,
        };
        self.drain(gcs, step, found).await?;
        keep_job_files(&self.cluster, head, &step.name, found).await;
        Ok(())
    }

    /// Workers with job files take turns, so that they do not all count on the same free space on the head.
    async fn wait_for_room(
        &self,
        shell: &Shell,
        step: &Step,
        found: &LocatedMachine,
    ) -> Result<Option<tokio::sync::MutexGuard<'_, ()>>> {
        let size @ 1.. = job_files_size(&self.cluster, &step.name, found).await else {
            return Ok(None);
        };
        let (turn, config) = (self.saving_job_files.lock().await, self.cluster.config());
        if (JobFiles { shell, config }).has_room(size).await? {
            return Ok(Some(turn));
        }
        lock(&self.pending)
            .holding_files
            .insert(found.machine.id.clone(), Instant::now());
        let message = format!(
            "the head's disk has no room for the {} MiB that jobs wrote there, so it stays",
            size.div_ceil(1024)
        );
        Err(Error::new(ErrorKind::Cancelled, message))
    }

    /// Drains, and then terminates or stops. `head` is there if it stays, and keeps what jobs have written. One result for each machine.
    pub(crate) async fn remove(
        &self,
        removals: &[(Step, LocatedMachine)],
        gcs: Option<&Gcs>,
        head: Option<&Shell>,
    ) -> Vec<Result<()>> {
        let mut results = Vec::new();
        for some in removals.chunks(DRAINS_AT_ONCE) {
            results.extend(
                join_all(
                    some.iter()
                        .map(|(step, found)| self.drain_and_keep_files(gcs, head, step, found)),
                )
                .await,
            );
        }
        let (cached, terminated): (Vec<_>, Vec<_>) = (0..removals.len())
            .filter(|at| results[*at].is_ok())
            .partition(|at| self.caches(&removals[*at]));
        let machines: Vec<_> = terminated
            .iter()
            .map(|at| removals[*at].1.clone())
            .collect();
        let (cache_outcomes, outcomes) = tokio::join!(
            self.cache(cached.iter().map(|at| &removals[*at].1).collect()),
            self.terminate(&machines)
        );
        let places = cached.into_iter().chain(terminated);
        for (at, outcome) in places.zip(cache_outcomes.into_iter().chain(outcomes)) {
            results[at] = outcome;
        }
        results
    }

    fn caches(&self, (step, found): &(Step, LocatedMachine)) -> bool {
        let is_cacheable = self.desired.caches_machines && found.machine.cacheable;
        step.action == Action::Suspend || (step.action == Action::Retire && is_cacheable)
    }

    /// One result for each machine. One that could not be cleaned is kept, so that it is not lost.
    pub(crate) async fn terminate(&self, machines: &[LocatedMachine]) -> Vec<Result<()>> {
        let clean = |found: &'_ LocatedMachine| {
            let hosts = if found.machine.outlives && found.machine.state != MachineState::Failed {
                found.machine.hosts.len()
            } else {
                0
            };
            let found = found.clone();
            async move {
                match try_join_all((0..hosts).map(|host| self.vacate(&found, host))).await {
                    // A host that is down must not hold its place against a successor.
                    Err(error) if self.is_autoscaling() && error.is_retryable() => Ok(()),
                    other => other.map(drop),
                }
            }
        };
        let mut results = join_all(machines.iter().map(clean)).await;

        let mut waiting: Vec<_> = (0..machines.len())
            .filter(|at| results[*at].is_ok())
            .collect();
        while let Some(location) = waiting.first().map(|at| machines[*at].location.clone()) {
            let batch: Vec<_> = waiting
                .extract_if(.., |at| Arc::ptr_eq(&machines[*at].location, &location))
                .collect();
            let ids: Vec<_> = batch
                .iter()
                .map(|at| machines[*at].machine.id.clone())
                .collect();
            let outcome = location.provider.terminate(&ids).await;
            if outcome.is_ok() {
                self.stop_counting(&Vec::from_iter(batch.iter().map(|at| &machines[*at])));
            }
            for at in batch {
                let found = &machines[at];
                if outcome.is_ok() {
                    lock(&self.pending).terminate(&found.machine.id);
                    if !found.machine.outlives {
                        self.cluster.reporter.tolerate(unpin(found).await);
                    }
                }
                results[at] = outcome.clone();
            }
        }
        results
    }
}

/// Stops Ray on a worker, or with `hard` terminates its machine.
pub(crate) async fn kill(
    cluster: &Cluster,
    node: &NodeHandle,
    hard: bool,
    adopt: bool,
) -> Result<()> {
    let (found, host) = node.found.as_ref().ok_or_else(|| node.unavailable())?;
    if let Some(owner) = found
        .machine
        .tag(tags::CREATOR)
        .filter(|creator| !adopt && *creator != cluster.creator())
    {
        return Err(Error::new(
            ErrorKind::Conflict,
            format!("cluster `{}` was made by `{owner}`", cluster.name()),
        )
        .hint("allow it with `--adopt`"));
    }
    if hard {
        let run = Reconciliation::new(
            cluster,
            cluster.desired(Goal::Down, ""),
            UpRequest::default(),
            None,
            Default::default(),
        );
        return run
            .terminate(std::slice::from_ref(found))
            .await
            .into_iter()
            .collect();
    }
    node.shell()?
        .stop(Stop::Node, &found.ray_identity(*host), RunEnv::Container)
        .await
}
