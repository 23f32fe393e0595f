//! The work that a cluster is doing: Ray's jobs, and the commands that raylift has started on its nodes.

use futures_util::future::join_all;
use raylift_core::api::Result;
use raylift_core::plan::MachineState;
use raylift_remote::node::Shell;
use raylift_remote::node::processes::RunningCommand;

use super::observe::{LocatedMachine, View};

/// The commands that raylift has started on some machines, and that are still running.
#[derive(Default)]
pub(crate) struct Commands {
    pub(crate) running: Vec<String>,
    /// A host did not answer, and Ray does not know it to be gone.
    pub(crate) is_incomplete: bool,
}

impl Commands {
    pub(crate) fn may_be_running(&self) -> bool {
        self.is_incomplete || !self.running.is_empty()
    }
}

async fn ask(shell: &Shell) -> Result<Vec<RunningCommand>> {
    shell.transport.recall_failure()?;
    shell.running_commands().await
}

pub(crate) async fn commands_on<'a>(
    machines: impl IntoIterator<Item = &'a LocatedMachine>,
) -> Commands {
    let (mut shells, mut is_alive) = (Vec::new(), Vec::new());
    for found in machines
        .into_iter()
        .filter(|found| found.machine.state == MachineState::Running)
    {
        shells.extend((0..found.machine.hosts.len()).filter_map(|host| found.shell(host)));
        is_alive.resize(shells.len(), !found.ray_ids.is_empty());
    }
    let lists = join_all(shells.iter().map(ask)).await;
    let is_incomplete = lists
        .iter()
        .zip(is_alive)
        .any(|(list, is_alive)| list.is_err() && is_alive);
    let mut commands: Vec<_> = lists
        .into_iter()
        .flatten()
        .flatten()
        .map(|found| (found.id, found.text))
        .collect();
    // One that runs on every node counts once.
    commands.sort();
    commands.dedup();
    Commands {
        running: commands.into_iter().map(|(_, text)| text).collect(),
        is_incomplete,
    }
}

impl View {
    /// The entry points of the jobs that have not ended, or why they are not known.
    pub(crate) async fn running_jobs(&self) -> Result<Vec<String>, String> {
        match (&self.gcs, &self.observed.ray_trouble) {
            (Some(gcs), _) => gcs
                .jobs()
                .await
                .map(|jobs| jobs.running)
                .map_err(|error| error.message.clone()),
            (None, Some(trouble)) => Err(trouble.clone()),
            (None, None) => Ok(Vec::new()),
        }
    }
}
