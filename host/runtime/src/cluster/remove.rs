//! Terminating machines.

use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};
use raylift_core::plan::MachineState;

use super::observe::Found;
use super::run::Run;
use crate::launcher::lock;
use crate::node::{Link, RunEnv, docker, setup};
use crate::{Result, files};

/// Leaves a computer that stays on with nothing of the cluster's running.
async fn vacate(found: &Found, host: usize) -> Result<()> {
    let Some(shell) = found.shell(host) else { return Ok(()) };
    docker::remove_container(&shell).await?;
    setup::stop_ray(&shell, &found.machine.instance_id(host), RunEnv::Host).await?;
    if found.machine.is_head() {
        shell.state_script(r#"rm -f "$state/token" "$state/applied.json""#, &[], b"").await?;
    }
    Ok(())
}

/// A new machine may get this one's id, and will not have its host key.
async fn unpin(found: &Found) -> Result<()> {
    for shell in (0..found.machine.hosts.len()).filter_map(|host| found.shell(host)) {
        if let Link::Ssh(connection) = shell.link {
            connection.retire().await?;
            files::optional(fs_err::remove_file(&connection.pin))?;
        }
    }
    Ok(())
}

impl Run {
    /// One result for each machine. One that could not be cleaned is kept, so that it is not lost.
    pub(super) async fn terminate(&self, machines: &[Found]) -> Vec<Result<()>> {
        let clean = |found: &'_ Found| {
            let hosts = if found.machine.outlives && found.machine.state != MachineState::Failed {
                found.machine.hosts.len()
            } else {
                0
            };
            let found = found.clone();
            async move { try_join_all((0..hosts).map(|host| vacate(&found, host))).await.map(drop) }
        };
        let mut results = join_all(machines.iter().map(clean)).await;

        let mut waiting: Vec<_> = (0..machines.len()).filter(|at| results[*at].is_ok()).collect();
        while let Some(site) = waiting.first().map(|at| machines[*at].site.clone()) {
            let batch: Vec<_> = waiting.extract_if(.., |at| Arc::ptr_eq(&machines[*at].site, &site)).collect();
            let ids: Vec<_> = batch.iter().map(|at| machines[*at].machine.id.clone()).collect();
            let outcome = site.provider.terminate(&ids).await;
            for at in batch {
                let found = &machines[at];
                if outcome.is_ok() {
                    lock(&self.memory).terminate(&found.machine.id);
                    if !found.machine.outlives {
                        self.cluster.launcher.tolerate(unpin(found).await);
                    }
                }
                results[at] = outcome.clone();
            }
        }
        results
    }
}
