//! The state that the fakes share, the faults that they inject, and the rules that must always hold.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fastrand::Rng;
use raylift_core::config::Config;
use raylift_core::plan::MachineState;
use raylift_core::tags::{self, Tags};
use raylift_sys::lock;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

/// The longest that a new machine is missing from the list.
pub(super) const LIST_LAG: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct FakeMachine {
    pub(super) id: String,
    pub(super) ip: String,
    /// The idempotency key of its create.
    pub(super) key: String,
    pub(super) zone: Option<String>,
    pub(super) tags: Tags,
    pub(super) state: MachineState,
    /// When it stops being pending or terminating.
    pub(super) settles_at: Instant,
    pub(super) listed_at: Instant,
    /// A boot script that is yet to find its head.
    pub(super) booting: Option<String>,
    pub(super) boot_script: Option<String>,
    /// Which start of the head's Ray its own Ray belongs to, and when it joined.
    pub(super) ray: Option<(u32, Instant)>,
    pub(super) is_set_up: bool,
    /// A head's `applied.json`.
    pub(super) applied: String,
    /// A head's lock, which each waiter has a clone of.
    pub(super) lease: Arc<tokio::sync::Mutex<()>>,
}

impl FakeMachine {
    pub(super) fn is_head(&self) -> bool {
        self.tags[tags::KIND] == "head"
    }

    pub(super) fn is_live(&self) -> bool {
        self.state != MachineState::Terminating
    }
}

/// Each is a probability.
#[derive(Default, Clone, Copy)]
pub(super) struct Faults {
    /// Of each call to the provider, half of them after it has had its effect.
    pub(super) errors: f64,
    /// Of each command on a host.
    pub(super) lost_connections: f64,
    /// At each step, that a node dies.
    pub(super) deaths: f64,
}

pub(super) struct World {
    pub(super) random: Rng,
    pub(super) machines: Vec<FakeMachine>,
    pub(super) faults: Faults,
    /// Each call has a step before its effect, and one after it.
    pub(super) steps: usize,
    interrupt: Option<(usize, Arc<Notify>)>,
    pub(super) violations: Vec<String>,
    /// By node type, and under the empty name for all workers.
    pub(super) maximums: HashMap<String, usize>,
    pub(super) ever_created: usize,
    /// Off where several machines launch the cluster, since each has its own keys.
    pub(super) checks_keys: bool,
    pub(super) ray_starts: u32,

    pub(super) workers_start_themselves: bool,
    pub(super) workers_never_join: bool,
    /// The provider's call that always fails.
    pub(super) broken: Option<&'static str>,
    /// The provider's call that stays pending for ever.
    pub(super) endless: Option<&'static str>,
    /// The node types and zones that have no capacity.
    pub(super) full: Vec<&'static str>,
    /// A machine that is powered on is stopped again at once.
    pub(super) stops_again: bool,

    /// Each needs one CPU, and the oldest workers run them.
    pub(super) tasks: usize,
    pub(super) tasks_changed: Instant,
    pub(super) jobs: Vec<&'static str>,
    pub(super) ray_is_silent: bool,
    pub(super) ray_refuses_drains: bool,
    pub(super) reported: raylift_ray::proto::AutoscalingState,
}

impl World {
    pub(super) fn live(&self) -> impl Iterator<Item = &FakeMachine> {
        self.machines.iter().filter(|machine| machine.is_live())
    }

    pub(super) fn ids(&self) -> Vec<&str> {
        self.live().map(|machine| machine.id.as_str()).collect()
    }

    pub(super) fn workers(&self) -> usize {
        self.live().filter(|machine| !machine.is_head()).count()
    }

    pub(super) fn machine(&mut self, id: &str) -> Option<&mut FakeMachine> {
        self.machines.iter_mut().find(|machine| machine.id == id)
    }

    /// The head, while Ray runs on it.
    pub(super) fn ray_head(&self) -> Option<&FakeMachine> {
        self.live()
            .find(|machine| machine.is_head() && machine.ray.is_some())
    }

    /// The head comes first.
    pub(super) fn ray_nodes(&self) -> impl Iterator<Item = &FakeMachine> {
        let start = |machine: &FakeMachine| machine.ray.map(|(start, _)| start);
        let current = self.ray_head().and_then(start);
        let workers = self
            .live()
            .filter(move |one| !one.is_head() && current.is_some() && start(one) == current);
        self.ray_head().into_iter().chain(workers)
    }

    /// What a worker's Ray becomes when a command or a boot script with this text starts it.
    pub(super) fn join(&self, script: &str) -> Option<(u32, Instant)> {
        let head = self
            .ray_head()
            .filter(|head| script.contains(&head.ip) && !self.workers_never_join)?;
        head.ray.map(|(start, _)| (start, Instant::now()))
    }

    /// Takes the maximums of the file that a command is about to apply.
    pub(super) fn allow(&mut self, config: &Config) {
        let types = config
            .available_node_types
            .iter()
            .map(|(name, one)| (name.clone(), one.max_workers as usize));
        self.maximums = types
            .chain([(String::new(), config.max_workers as usize)])
            .collect();
    }

    pub(super) fn check(&mut self, holds: bool, rule: impl FnOnce() -> String) {
        if !holds {
            self.violations.push(rule());
        }
    }

    pub(super) fn chance(&mut self, probability: f64) -> bool {
        self.random.f64() < probability
    }

    pub(super) fn delay(&mut self, longest: Duration) -> Duration {
        longest.mul_f64(self.random.f64())
    }

    /// Lets happen what is due by now.
    fn advance(&mut self) {
        let now = Instant::now();
        self.machines
            .retain(|machine| machine.is_live() || machine.settles_at > now);
        for index in 0..self.machines.len() {
            let joined = self.machines[index]
                .booting
                .as_deref()
                .and_then(|script| self.join(script));
            let is_listed = self
                .ray_nodes()
                .any(|node| node.id == self.machines[index].id);
            let machine = &mut self.machines[index];
            match machine.state {
                MachineState::Pending if machine.settles_at <= now => {
                    (machine.state, machine.booting) =
                        (MachineState::Running, machine.boot_script.clone());
                }
                MachineState::Running if joined.is_some() => {
                    (machine.ray, machine.booting) = (joined, None)
                }
                // As on Spark, a machine that starts by itself ends with its Ray.
                MachineState::Running
                    if machine.boot_script.is_some() && machine.booting.is_none() && !is_listed =>
                {
                    machine.state = MachineState::Failed;
                }
                MachineState::Running => {}
                _ => (machine.ray, machine.booting) = (None, None),
            }
        }
    }

    /// Preempts a machine, or ends its Ray.
    fn kill_a_node(&mut self, spares_head: bool) {
        let is_preemption = self.random.bool();
        let mut running: Vec<_> = self
            .machines
            .iter_mut()
            .filter(|one| one.state == MachineState::Running)
            .collect();
        running.retain(|machine| !(spares_head && machine.is_head()));
        if let Some(machine) = self.random.choice(running) {
            machine.ray = None;
            if is_preemption {
                machine.state = MachineState::Failed;
            }
        }
    }
}

#[derive(Clone)]
pub(super) struct SharedWorld(Arc<Mutex<World>>);

impl SharedWorld {
    pub(super) fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(World {
            random: Rng::with_seed(seed),
            machines: Vec::new(),
            faults: Faults::default(),
            steps: 0,
            interrupt: None,
            violations: Vec::new(),
            maximums: HashMap::new(),
            ever_created: 0,
            checks_keys: true,
            ray_starts: 0,
            workers_start_themselves: false,
            workers_never_join: false,
            broken: None,
            endless: None,
            full: Vec::new(),
            stops_again: false,
            tasks: 0,
            tasks_changed: Instant::now(),
            jobs: Vec::new(),
            ray_is_silent: false,
            ray_refuses_drains: false,
            reported: Default::default(),
        })))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, World> {
        let mut world = lock(&self.0);
        world.advance();
        world
    }

    pub(super) fn set_tasks(&self, tasks: usize) {
        let mut world = self.lock();
        (world.tasks, world.tasks_changed) = (tasks, Instant::now());
    }

    /// Some time passes, in which a node may die and the command may be interrupted.
    pub(super) async fn step(&self) {
        let delay = {
            let mut world = self.lock();
            world.steps += 1;
            let Faults { deaths, .. } = world.faults;
            if world.chance(deaths) {
                // No autoscaler can replace the head, so it dies only while there is no work.
                let spares_head = world.tasks > 0 || world.chance(0.7);
                world.kill_a_node(spares_head);
            }
            world
                .interrupt
                .iter()
                .filter(|(step, _)| *step == world.steps)
                .for_each(|(_, signal)| signal.notify_one());
            Duration::from_millis(1) + world.delay(Duration::from_millis(80))
        };
        sleep(delay).await;
    }

    /// Drops a command after so many steps, as a kill would. None if that has happened.
    pub(super) async fn interrupt_after<T>(
        &self,
        steps: usize,
        command: impl Future<Output = T>,
    ) -> Option<T> {
        let signal = Arc::new(Notify::new());
        {
            let mut world = self.lock();
            world.interrupt = Some((world.steps + steps, signal.clone()));
        }
        tokio::select! {
            biased;
            () = signal.notified() => None,
            outcome = command => Some(outcome),
        }
    }
}
