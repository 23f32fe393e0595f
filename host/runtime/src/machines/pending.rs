//! What one run has done that the provider's list may not show yet.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use raylift_core::plan::{MachineState, Touched};
use raylift_core::tags::{self, Tags};
use raylift_plugin::machine::Machine;
use tokio::time::Instant;

/// A machine that is as it was this long after it was terminated, stopped or started is told again.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(2);
/// Starts the id of a machine that is only asked for.
const ASKED_FOR: &str = "asked for ";

#[derive(Default)]
pub(crate) struct PendingChanges {
    /// The cluster that it acts on, of those with this name.
    pub(crate) cluster_id: Option<String>,
    /// The names of the workers that start by themselves, and were last created while the head was still starting.
    pub(crate) created_early: HashSet<String>,
    /// All by machine id.
    pub(crate) touched: HashMap<String, Touched>,
    /// Made or powered on by this run, so no work can have been on it before.
    pub(crate) created: HashSet<String>,
    /// Those of them that were only powered on, whose disks are older than this run.
    pub(crate) resumed: HashSet<String>,
    /// Ray calls them idle, but a command that raylift started is running there.
    pub(crate) running_commands: HashSet<String>,
    /// Idle workers with files of jobs, and when the head was last found to have no room for those.
    pub(crate) holding_files: HashMap<String, Instant>,
    /// The version of the mounted files that it last got.
    pub(crate) files: HashMap<String, String>,
    tags: HashMap<String, Tags>,
    unlisted: HashMap<String, (Instant, Tags)>,
    terminated: HashMap<String, Instant>,
    /// With the state that it is leaving.
    switched: HashMap<String, (Instant, MachineState)>,
    /// By node name, the creates with no known outcome, each with the time at which its call ended.
    asked_for: HashMap<String, (Option<Instant>, Tags)>,
    /// The units that are now known to exist or to be gone.
    pub(crate) settled: Vec<String>,
    /// By node type and zone, when it last had no capacity.
    pub(crate) full_zones: HashMap<(String, String), Instant>,
    /// The machines that failed last, the latest at the end.
    pub(crate) avoid: Vec<String>,
}

pub(crate) fn is_only_asked_for(id: &str) -> bool {
    id.starts_with(ASKED_FOR)
}

fn place(tags: &Tags) -> [Option<&String>; 3] {
    [tags::KIND, tags::NODE_TYPE, tags::SLOT].map(|key| tags.get(key))
}

impl PendingChanges {
    /// From now on it counts as a machine, so that changing demand cannot give its place away.
    pub(crate) fn ask_for(&mut self, name: &str, tags: Tags) {
        self.asked_for.insert(name.to_owned(), (None, tags));
    }

    pub(crate) fn answered(&mut self, name: &str, may_yet_arrive: bool) {
        match self.asked_for.get_mut(name) {
            Some((ended, _)) if may_yet_arrive => *ended = Some(Instant::now()),
            _ => drop(self.asked_for.remove(name)),
        }
    }

    pub(crate) fn create(&mut self, id: &str, tags: &Tags) {
        // A host that was a node before has the same id again.
        self.touched.remove(id);
        self.tags.remove(id);
        self.terminated.remove(id);
        self.switched.remove(id);
        self.created.insert(id.to_owned());
        self.unlisted
            .insert(id.to_owned(), (Instant::now(), tags.clone()));
    }

    pub(crate) fn tag(&mut self, id: &str, tags: &Tags) {
        self.tags
            .entry(id.to_owned())
            .or_default()
            .extend(tags.clone());
    }

    pub(crate) fn terminate(&mut self, id: &str) {
        self.terminated.insert(id.to_owned(), Instant::now());
    }

    pub(crate) fn switch(&mut self, id: &str, on: bool) {
        let from = if on {
            MachineState::Stopped
        } else {
            MachineState::Running
        };
        self.switched.insert(id.to_owned(), (Instant::now(), from));
        self.touched.remove(id);
        self.created.extend(on.then(|| id.to_owned()));
        self.resumed.extend(on.then(|| id.to_owned()));
    }

    /// Drops the corrections, once the list has caught up and others may change the cluster.
    pub(crate) fn trust_the_list(&mut self) {
        (self.tags, self.terminated, self.switched) = Default::default();
    }

    /// For a run that has just got the lock. Whoever held it may have changed the tags that this run set before.
    pub(crate) fn forget_tags(&mut self) {
        self.tags.clear();
    }

    pub(crate) fn awaits_the_list(&self) -> bool {
        !self.unlisted.is_empty() || !self.asked_for.is_empty()
    }

    /// Forgets the machines that are gone, which a controller would else collect for ever.
    pub(crate) fn retain(&mut self, exists: impl Fn(&str) -> bool) {
        self.touched.retain(|id, _| exists(id));
        self.created.retain(|id| exists(id));
        self.resumed.retain(|id| exists(id));
        self.running_commands.retain(|id| exists(id));
        self.holding_files.retain(|id, _| exists(id));
        self.files.retain(|id, _| exists(id));
        self.tags.retain(|id, _| exists(id));
    }

    /// Corrects a list that was asked for at `asked`, and may be up to `lag` old. Returns the
    /// machines that it should have but does not.
    pub(crate) fn correct<'a>(
        &mut self,
        listed: impl Iterator<Item = &'a mut Machine>,
        asked: Instant,
        lag: Duration,
    ) -> Vec<Machine> {
        let unit = |tags: &Tags| tags.get(tags::NAME).cloned();
        let is_recent = |at: &Instant| asked < *at + lag.max(ASK_AGAIN_AFTER);
        self.terminated.retain(|_, at| is_recent(at));
        self.switched.retain(|_, (at, _)| is_recent(at));
        let mut places = HashSet::new();
        for machine in listed {
            self.settled.extend(
                self.unlisted
                    .remove(&machine.id)
                    .and_then(|(_, tags)| unit(&tags)),
            );
            machine
                .tags
                .extend(self.tags.get(&machine.id).cloned().unwrap_or_default());
            if self.terminated.contains_key(&machine.id) {
                machine.state = MachineState::Terminating;
            } else if self
                .switched
                .get(&machine.id)
                .is_some_and(|(_, from)| *from == machine.state)
            {
                machine.state = MachineState::Pending;
            }
            places.insert(place(&machine.tags));
        }
        let vanished = self.unlisted.extract_if(|_, (at, _)| asked > *at + lag);
        self.settled
            .extend(vanished.filter_map(|(_, (_, tags))| unit(&tags)));
        places.extend(self.unlisted.values().map(|(_, tags)| place(tags)));
        self.asked_for.retain(|_, (ended, tags)| {
            !places.contains(&place(tags)) && ended.is_none_or(|at| asked <= at + lag)
        });

        let machine = |id, state, tags: &Tags| Machine {
            id,
            state,
            tags: tags.clone(),
            ..Machine::default()
        };
        let state = |id| {
            if self.terminated.contains_key(id) {
                MachineState::Terminating
            } else {
                MachineState::Pending
            }
        };
        let made = self
            .unlisted
            .iter()
            .map(|(id, (_, tags))| machine(id.clone(), state(id), tags));
        let asked_for = self.asked_for.iter();
        made.chain(asked_for.map(|(name, (_, tags))| {
            machine(format!("{ASKED_FOR}{name}"), MachineState::Queued, tags)
        }))
        .collect()
    }
}
