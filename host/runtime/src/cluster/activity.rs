//! The work that a cluster is doing: Ray's jobs, and the commands that raylift has started on its nodes.

use std::time::Duration;

use futures_util::future::join_all;
use raylift_core::plan::MachineState;
use raylift_core::shell::quote;
use raylift_core::text::{count, quoted};
use tokio::time::{Instant, sleep};

use super::Cluster;
use super::approval::conflict;
use super::observe::{LocatedMachine, ObserveOptions, View};
use crate::Result;
use crate::node::Shell;
use crate::node::processes::RunningCommand;

/// Ray lists a driver for a moment after its process has ended.
const SETTLES_WITHIN: Duration = Duration::from_secs(3);

/// The work that keeps a cluster from being removed, where the user did not ask for `down` itself.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum ProtectedWork {
    #[default]
    Nothing,
    /// Any job or command. A Ray that cannot be asked may have some.
    AnyWork,
    /// Any that is known to run, apart from jobs with this entry point. The cluster was made for those.
    WorkOtherThan(String),
}

/// The commands that raylift has started on some machines, and that are still running.
#[derive(Default)]
pub(super) struct Commands {
    pub(super) running: Vec<String>,
    /// A host did not answer, and Ray does not know it to be gone.
    is_incomplete: bool,
}

impl Commands {
    pub(super) fn may_be_running(&self) -> bool {
        self.is_incomplete || !self.running.is_empty()
    }
}

async fn ask(shell: &Shell) -> Result<Vec<RunningCommand>> {
    shell.link.recall_failure()?;
    shell.running_commands().await
}

pub(super) async fn commands_on<'a>(machines: impl IntoIterator<Item = &'a LocatedMachine>) -> Commands {
    let (mut shells, mut is_alive) = (Vec::new(), Vec::new());
    for found in machines.into_iter().filter(|found| found.machine.state == MachineState::Running) {
        shells.extend((0..found.machine.hosts.len()).filter_map(|host| found.shell(host)));
        is_alive.resize(shells.len(), !found.ray_ids.is_empty());
    }
    let lists = join_all(shells.iter().map(ask)).await;
    let is_incomplete = lists.iter().zip(is_alive).any(|(list, is_alive)| list.is_err() && is_alive);
    let mut commands: Vec<_> = lists.into_iter().flatten().flatten().map(|found| (found.id, found.text)).collect();
    // One that runs on every node counts once.
    commands.sort();
    commands.dedup();
    Commands { running: commands.into_iter().map(|(_, text)| text).collect(), is_incomplete }
}

impl View {
    /// The entry points of the jobs that have not ended, or why they are not known.
    pub(super) async fn running_jobs(&self) -> Result<Vec<String>, String> {
        match (&self.gcs, &self.observed.ray_trouble) {
            (Some(gcs), _) => gcs.jobs().await.map(|jobs| jobs.running).map_err(|error| error.message.clone()),
            (None, Some(trouble)) => Err(trouble.clone()),
            (None, None) => Ok(Vec::new()),
        }
    }
}

impl Cluster {
    async fn other_work(&self, spare: &ProtectedWork) -> Result<Vec<String>> {
        let (jobs, commands) = if self.is_managed() {
            let (cluster, seen) = self.locate().await?;
            (cluster.list_running_jobs(&seen).await, Commands::default())
        } else {
            let view = self.observe(&ObserveOptions::default()).await?;
            let machines: Vec<_> = view.machines.values().collect();
            tokio::join!(view.running_jobs(), commands_on(machines))
        };
        let jobs = match spare {
            ProtectedWork::WorkOtherThan(own) => Ok(jobs.into_iter().flatten().filter(|job| job != own).collect()),
            _ => jobs,
        };
        let unknown =
            (commands.is_incomplete && *spare == ProtectedWork::AnyWork).then(|| "(a node does not answer)".to_owned());
        Ok(self.work_lines(jobs, commands.running).into_iter().chain(unknown).collect())
    }

    /// Jobs and commands as the user is shown them. A command that is a Ray driver is in both lists.
    pub(super) fn work_lines(&self, jobs: Result<Vec<String>, String>, commands: Vec<String>) -> Vec<String> {
        let mut lines = self.job_lines(jobs);
        let commands: Vec<_> = self.job_lines(Ok(commands)).into_iter().filter(|line| !lines.contains(line)).collect();
        lines.extend(commands);
        lines
    }

    /// Fails with a conflict where the cluster has work that is to be spared.
    pub(super) async fn require_idle(&self, spare: &ProtectedWork) -> Result<()> {
        let deadline = Instant::now() + SETTLES_WITHIN;
        while *spare != ProtectedWork::Nothing
            && let work @ [_, ..] = &self.other_work(spare).await?[..]
        {
            if Instant::now() > deadline {
                let (name, jobs) = (self.name(), count(work.len(), "other job"));
                let message = format!("cluster `{name}` is left running, since it has {jobs}: {}", quoted(work));
                return Err(conflict(message, &format!("remove it with `raylift down {}`", quote(name.as_str()))));
            }
            sleep(SETTLES_WITHIN / 6).await;
        }
        Ok(())
    }
}
