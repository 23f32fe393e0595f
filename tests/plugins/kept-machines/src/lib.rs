//! A provider with every optional interface, whose machines are only notes in the host's database.

use std::collections::BTreeMap;

use raylift_sdk::managed::State;
use raylift_sdk::{
    Access, Cluster, Created, Discover, Found, Host, Import, Imported, Machine, MachineState,
    Machines, NoConfig, Prepared, Provider, Result, Step, Suspend, Tags, Unit,
};
use serde_json::{Value, json};

/// By id, whether it runs, and its tags.
type World = BTreeMap<String, (bool, Tags)>;

pub struct Kept;

raylift_sdk::export!(Kept: Machines, Suspend, Discover, Import);

fn world(cluster: &Cluster<Kept>) -> Result<World> {
    // So that the compiler keeps every import of the host.
    let note = std::hint::black_box(cluster.host).state("world");
    Ok(serde_json::from_str(note.as_deref().unwrap_or("{}"))?)
}

fn change(cluster: &Cluster<Kept>, edit: impl FnOnce(&mut World)) -> Result<Step<()>> {
    let mut world = world(cluster)?;
    edit(&mut world);
    cluster
        .host
        .set_state("world", Some(&json!(world).to_string()))
        .map(Step::Done)
}

fn switch(cluster: &Cluster<Kept>, ids: &[String], on: bool) -> Result<Step<()>> {
    change(cluster, |world| {
        world
            .iter_mut()
            .filter(|(id, _)| ids.contains(id))
            .for_each(|(_, one)| one.0 = on)
    })
}

impl Provider for Kept {
    type Config = NoConfig;
    type NodeConfig = NoConfig;

    fn location(_: &Cluster<Self>) -> String {
        "the notes".into()
    }

    fn prepare(cluster: &Cluster<Self>, _: bool) -> Result<Step<Prepared>> {
        Ok(match cluster.resume {
            None => Step::pending("once more", 0, json!(1)),
            Some(_) => Step::Done(Prepared {
                account: Some("keeper".into()),
                ..Prepared::default()
            }),
        })
    }
}

impl Machines for Kept {
    fn list(cluster: &Cluster<Self>, _: bool) -> Result<Vec<Machine>> {
        let machine = |(id, (runs, tags)): (String, (bool, Tags))| {
            let machine = Machine::new(&id, Some("192.0.2.1"), Access::None).with_tags(tags);
            if runs {
                machine
            } else {
                machine.with_state(MachineState::Stopped, "it is off")
            }
        };
        Ok(world(cluster)?.into_iter().map(machine).collect())
    }

    fn create(cluster: &Cluster<Self>, units: &[Unit<NoConfig>]) -> Result<Step<Created>> {
        change(cluster, |world| {
            world.extend(
                units
                    .iter()
                    .map(|unit| (unit.name.clone(), (true, unit.tags.clone()))),
            )
        })?;
        Ok(Step::Done(
            units.iter().map(|unit| Ok(unit.name.clone())).collect(),
        ))
    }

    fn set_tags(cluster: &Cluster<Self>, id: &str, tags: &Tags) -> Result<Step<()>> {
        change(cluster, |world| {
            world
                .get_mut(id)
                .into_iter()
                .for_each(|one| one.1.extend(tags.clone()))
        })
    }

    fn terminate(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>> {
        change(cluster, |world| world.retain(|id, _| !ids.contains(id)))
    }
}

impl Suspend for Kept {
    fn stop(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>> {
        switch(cluster, ids, false)
    }

    fn start(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>> {
        switch(cluster, ids, true)
    }
}

impl Discover for Kept {
    fn clusters(_: &dyn Host, _: &Value) -> Result<Vec<Found>> {
        let (name, reason) = ("stray".into(), Some("in line".into()));
        Ok(vec![Found {
            name,
            provider: json!({}),
            state: State::Queued,
            reason,
            tags: Tags::new(),
            machines: Some(7),
        }])
    }
}

impl Import for Kept {
    fn from_cluster(_: &dyn Host, name: &str, _: &Value) -> Result<Imported> {
        Self::from_objects(vec![json!({"name": name})])
    }

    fn from_objects(objects: Vec<Value>) -> Result<Imported> {
        let config =
            json!({"cluster_name": objects[0]["name"], "provider": {"type": "kept-machines"}});
        Ok(Imported {
            config,
            skipped: vec!["all the rest".into()],
        })
    }
}
