//! What one run has done that the provider's list may not show yet.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use raylift_core::plan::{MachineState, Touched};
use raylift_core::tags::Tags;
use tokio::time::Instant;

use crate::plugin::machine::Machine;

/// A machine that is still running this long after it was terminated is terminated again.
const TERMINATE_AGAIN_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Memory {
    /// All by machine id.
    pub(super) touched: HashMap<String, Touched>,
    pub(super) created: HashSet<String>,
    tags: HashMap<String, Tags>,
    unlisted: HashMap<String, (Instant, Tags)>,
    terminated: HashMap<String, Instant>,
    /// The units that are now known to exist or to be gone.
    pub(super) settled: Vec<String>,
}

impl Memory {
    pub(super) fn create(&mut self, id: &str, tags: &Tags) {
        // A host that was a node before has the same id again.
        self.touched.remove(id);
        self.tags.remove(id);
        self.terminated.remove(id);
        self.created.insert(id.to_owned());
        self.unlisted.insert(id.to_owned(), (Instant::now(), tags.clone()));
    }

    pub(super) fn tag(&mut self, id: &str, tags: &Tags) {
        self.tags.entry(id.to_owned()).or_default().extend(tags.clone());
    }

    pub(super) fn terminate(&mut self, id: &str) {
        self.terminated.insert(id.to_owned(), Instant::now());
    }

    /// Corrects a list that was asked for at `asked`, and may be up to `lag` old. Gives the
    /// machines that it should have but does not.
    pub(super) fn correct<'a>(
        &mut self,
        listed: impl Iterator<Item = &'a mut Machine>,
        asked: Instant,
        lag: Duration,
    ) -> Vec<Machine> {
        let unit = |tags: &Tags| tags.get(raylift_core::tags::NAME).cloned();
        for machine in listed {
            self.settled.extend(self.unlisted.remove(&machine.id).and_then(|(_, tags)| unit(&tags)));
            machine.tags.extend(self.tags.get(&machine.id).cloned().unwrap_or_default());
            if self.terminated.get(&machine.id).is_some_and(|at| asked < *at + lag.max(TERMINATE_AGAIN_AFTER)) {
                machine.state = MachineState::Terminating;
            }
        }
        let vanished = self.unlisted.extract_if(|_, (at, _)| asked > *at + lag);
        self.settled.extend(vanished.filter_map(|(_, (_, tags))| unit(&tags)));
        let pending = |(id, (_, tags)): (&String, &(Instant, Tags))| Machine {
            id: id.clone(),
            state: MachineState::Pending,
            tags: tags.clone(),
            ..Machine::default()
        };
        self.unlisted.iter().map(pending).collect()
    }
}
