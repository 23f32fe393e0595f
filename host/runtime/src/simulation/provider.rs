//! A provider that is as awkward as the contract in `wit/machines.wit` allows.

use std::time::Duration;

use async_trait::async_trait;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::plan::MachineState;
use raylift_core::tags::{self, Tags};
use raylift_plugin::machine::{
    Access, CallProgress, Discovered, Host, Machine, Machines, Prepared, Unit,
};
use serde_json::Value;
use tokio::time::Instant;

use super::world::{FakeMachine, LIST_LAG, SharedWorld, World};

/// The longest that a machine takes to boot or to go.
const SETTLES_WITHIN: Duration = Duration::from_secs(1);

impl SharedWorld {
    /// A call that may be throttled, fail before its effect, or lose its reply.
    async fn call<T>(&self, name: &str, effect: impl FnOnce(&mut World) -> Result<T>) -> Result<T> {
        self.step().await;
        let outcome = {
            let mut world = self.lock();
            let errors = world.faults.errors;
            match world.chance(errors).then(|| world.random.u8(..4)) {
                _ if world.broken == Some(name) => Err(Error::new(ErrorKind::Denied, "not today")),
                Some(0) => Err(Error::new(ErrorKind::Throttled, "slow down")),
                Some(1) => Err(Error::new(ErrorKind::Transient, "the request was lost")),
                Some(_) => effect(&mut world)
                    .and(Err(Error::new(ErrorKind::Transient, "the reply was lost"))),
                None => effect(&mut world),
            }
        };
        self.step().await;
        outcome
    }

    /// A call that may also say that it is pending before it has its effect.
    async fn change<T>(
        &self,
        name: &str,
        effect: impl FnOnce(&mut World) -> Result<T>,
    ) -> Result<CallProgress<T>> {
        self.call(name, |world| {
            if world.endless != Some(name) && !world.chance(world.faults.errors) {
                return effect(world).map(CallProgress::Done);
            }
            let (message, wait) = ("almost there".into(), Duration::from_millis(500));
            Ok(CallProgress::Pending {
                message,
                wait,
                state: "{}".into(),
                queued: false,
            })
        })
        .await
    }
}

fn create(world: &mut World, unit: &Unit) -> Result<String> {
    let now = Instant::now();
    if let Some(existing) = world
        .machines
        .iter()
        .find(|machine| machine.tags[tags::NAME] == unit.name)
    {
        // On a platform that goes by keys alone, this would be a second machine.
        let (id, is_doubled) = (
            existing.id.clone(),
            existing.key != unit.key && existing.is_live(),
        );
        world.check(!(is_doubled && world.checks_keys), || {
            format!("`{}` was created again with a new key", unit.name)
        });
        return Ok(id);
    }
    if world
        .full
        .iter()
        .any(|full| *full == unit.node_type || Some(*full) == unit.zone.as_deref())
    {
        return Err(Error::new(
            ErrorKind::NoCapacity,
            "the zone has no such machine left",
        ));
    }
    let place =
        |tags: &Tags| [tags::KIND, tags::NODE_TYPE, tags::SLOT].map(|key| tags[key].clone());
    let is_doubled = world
        .live()
        .any(|machine| place(&machine.tags) == place(&unit.tags));
    world.check(!is_doubled, || format!("`{}` has two machines", unit.name));
    for name in ["", &unit.node_type].into_iter().filter(|_| !unit.head) {
        let counts = |one: &&FakeMachine| {
            !one.is_head() && (name.is_empty() || one.tags[tags::NODE_TYPE] == name)
        };
        let has_room = world.live().filter(counts).count() < world.maximums[name];
        world.check(has_room, || {
            format!("`{}` passes the maximum of `{name}`", unit.name)
        });
    }
    world.ever_created += 1;
    let machine = FakeMachine {
        id: format!("i-{}", world.ever_created),
        // None is the start of another, so a text can be searched for it.
        ip: format!("10.0.{}.1", world.ever_created),
        key: unit.key.clone(),
        zone: unit.zone.clone(),
        tags: unit.tags.clone(),
        state: MachineState::Pending,
        settles_at: now + world.delay(SETTLES_WITHIN),
        listed_at: now + world.delay(LIST_LAG),
        booting: None,
        boot_script: unit.boot.clone(),
        ray: None,
        is_set_up: false,
        applied: String::new(),
        lease: Default::default(),
    };
    world.machines.push(machine);
    Ok(format!("i-{}", world.ever_created))
}

fn listed(machine: &FakeMachine) -> Machine {
    let access = match machine.boot_script {
        Some(_) => Access::None,
        None => Access::Ssh {
            address: machine.ip.clone(),
            port: None,
        },
    };
    let host = Host {
        ip: Some(machine.ip.clone()),
        access,
        start_env: Vec::new(),
        resources: Default::default(),
    };
    Machine {
        id: machine.id.clone(),
        state: machine.state,
        reason: (machine.state == MachineState::Unknown).then(|| "odd".into()),
        tags: machine.tags.clone(),
        hosts: Vec::from_iter((machine.state != MachineState::Pending).then_some(host)),
        ..Machine::default()
    }
}

#[async_trait]
impl Machines for SharedWorld {
    async fn prepare(&self, _: bool, _: Option<String>) -> Result<CallProgress<Prepared>> {
        self.change("prepare", |_| Ok(Prepared::default())).await
    }

    async fn list(&self, _: bool) -> Result<Vec<Machine>> {
        self.call("list", |world| {
            let mut machines: Vec<_> = world
                .machines
                .iter()
                .filter(|machine| machine.listed_at <= Instant::now())
                .map(listed)
                .collect();
            world.random.shuffle(&mut machines);
            Ok(machines)
        })
        .await
    }

    async fn create(
        &self,
        units: &[Unit],
        _: Option<String>,
    ) -> Result<CallProgress<Vec<Result<String>>>> {
        self.change("create", |world| {
            Ok(units.iter().map(|unit| create(world, unit)).collect())
        })
        .await
    }

    async fn set_tags(&self, id: &str, tags: &Tags, _: Option<String>) -> Result<CallProgress<()>> {
        self.change("set-tags", |world| {
            let machine = world
                .machine(id)
                .ok_or_else(|| Error::new(ErrorKind::NotFound, "no such machine"))?;
            machine.tags.extend(tags.clone());
            Ok(())
        })
        .await
    }

    async fn terminate(&self, ids: &[String], _: Option<String>) -> Result<CallProgress<()>> {
        self.change("terminate", |world| {
            let mut busy = world.ray_nodes().skip(1).take(world.tasks);
            let undrained = busy
                .find(|machine| ids.contains(&machine.id))
                .map(|machine| machine.id.clone());
            drop(busy);
            world.check(undrained.is_none(), || {
                format!("{undrained:?} was terminated with work on it")
            });
            let settles_at = Instant::now() + world.delay(SETTLES_WITHIN);
            for machine in world
                .machines
                .iter_mut()
                .filter(|machine| ids.contains(&machine.id) && machine.is_live())
            {
                (machine.state, machine.settles_at) = (MachineState::Terminating, settles_at);
            }
            Ok(())
        })
        .await
    }

    async fn power(&self, on: bool, ids: &[String], _: Option<String>) -> Result<CallProgress<()>> {
        self.change(if on { "power-on" } else { "power-off" }, |world| {
            let (settles_at, stops_again) = (
                Instant::now() + world.delay(SETTLES_WITHIN),
                world.stops_again,
            );
            for machine in world
                .machines
                .iter_mut()
                .filter(|machine| ids.contains(&machine.id))
            {
                match (on, machine.state) {
                    (true, MachineState::Stopped) if !stops_again => {
                        (machine.state, machine.settles_at) = (MachineState::Pending, settles_at);
                    }
                    (false, MachineState::Running | MachineState::Pending) => {
                        machine.state = MachineState::Stopped
                    }
                    _ => {}
                }
            }
            Ok(())
        })
        .await
    }

    async fn discover(
        &self,
        _: &Value,
        _: Option<String>,
    ) -> Result<Option<(Vec<Discovered>, Option<String>)>> {
        Ok(None)
    }
}
