//! What Ray says of the machines.

use std::collections::HashMap;

use futures_util::future::OptionFuture;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::Config;
use raylift_core::digests::StepDigests;
use raylift_core::plan::{MachineState, Presence};
use raylift_core::tags;
use raylift_plugin::machine::Host;
use raylift_ray::gcs::autoscaler::ResourceState;
use raylift_ray::gcs::{AliveNode, Gcs};
use serde_json::Value;

use super::head::connect_to_head;
use super::observe::{LocatedMachine, View};
use crate::cluster::Cluster;

#[derive(Clone, Default)]
pub(crate) struct RayLoad {
    /// None where Ray does not say.
    pub(crate) resources: Option<ResourceState>,
    pub(crate) has_serve: bool,
}

impl RayLoad {
    pub(crate) async fn ask(gcs: &Gcs) -> Self {
        let (resources, has_serve) = tokio::join!(gcs.read(), gcs.has_serve());
        Self {
            resources: resources.ok(),
            has_serve: has_serve.unwrap_or(false),
        }
    }
}

pub(crate) async fn ask_ray(cluster: &Cluster, view: &mut View, with_load: bool) -> Result<()> {
    let alive = match view.head() {
        Some((node, found)) if node.state == MachineState::Running => {
            let (files, gcs) = connect_to_head(
                cluster,
                &found.machine,
                found.shell(0).as_ref(),
                view.machines.values().any(LocatedMachine::is_from_ray),
            )
            .await;
            view.head_files = files;
            async {
                view.gcs = gcs?;
                if let Some(gcs) = &view.gcs {
                    let load = OptionFuture::from(with_load.then(|| RayLoad::ask(gcs)));
                    let (alive, load) = tokio::join!(gcs.alive_nodes(), load);
                    view.load = load;
                    alive
                } else {
                    Ok(Vec::new())
                }
            }
            .await
        }
        Some((node, _)) if node.state == MachineState::Unknown => {
            Err(Error::new(ErrorKind::Transient, "the head cannot be asked"))
        }
        _ => Ok(Vec::new()),
    };
    match alive {
        Err(error) if error.kind == ErrorKind::Local => return Err(error),
        alive => match_ray(cluster, view, alive),
    }
    Ok(())
}

pub(crate) fn match_ray(cluster: &Cluster, view: &mut View, alive: Result<Vec<AliveNode>>) {
    let alive = alive
        .inspect_err(|error| view.observed.ray_trouble = Some(error.message.clone()))
        .ok();
    view.alive_nodes = alive.as_ref().map(Vec::len);
    // An older `ray up` gave its nodes no ids, and any gives all the hosts of a slice the same one.
    let named = |node: AliveNode| match node.instance_id.is_empty() {
        true => vec![(node.ip, node.id)],
        false => {
            vec![
                (
                    format!("{} at {}", node.instance_id, node.ip),
                    node.id.clone(),
                ),
                (node.instance_id, node.id),
            ]
        }
    };
    let alive: Option<HashMap<_, _>> =
        alive.map(|nodes| nodes.into_iter().flat_map(named).collect());
    let (mut launched, mut digests) = (None, HashMap::new());
    for (node, found) in view
        .observed
        .nodes
        .iter_mut()
        .zip(view.machines.values_mut())
    {
        let (machine, from_ray) = (&found.machine, found.is_from_ray());
        let id = |(index, host): (usize, &Host)| {
            let (alive, ip) = (alive.as_ref()?, host.ip.as_ref());
            let by_both = || {
                alive.get(&format!(
                    "{} at {}",
                    machine.id,
                    ip.filter(|_| machine.hosts.len() > 1)?
                ))
            };
            let by_address = || alive.get(ip.filter(|_| from_ray || machine.outlives)?);
            let own = || alive.get(&machine.instance_id(index));
            if index == 0 {
                by_both().or_else(own)
            } else {
                own().or_else(by_both)
            }
            .or_else(by_address)
            .cloned()
        };
        let ids: Vec<_> = machine.hosts.iter().enumerate().filter_map(id).collect();
        let is_new = !from_ray && machine.tag(tags::STATUS) == Some(tags::UNINITIALIZED);
        node.ray = match &alive {
            // Nobody can have given work to a head that has never been reached.
            None if node.head && is_new && machine.state == MachineState::Running => {
                Presence::Missing
            }
            None => Presence::Unknown,
            Some(_) if !ids.is_empty() && ids.len() == machine.hosts.len() => Presence::Alive,
            // Its idle hosts have left already, and the others are finishing their work.
            Some(_) if node.expiring && !ids.is_empty() => Presence::Alive,
            Some(_) => Presence::Missing,
        };
        found.ray_ids = ids;
        if from_ray && node.ray != Presence::Missing {
            let launched = launched
                .get_or_insert_with(|| launched_by_ray(cluster, view.head_files.from_ray.as_ref()));
            let of_ray = || StepDigests {
                launch: String::new(),
                files: String::new(),
                ..StepDigests::wanted(
                    launched,
                    node.head,
                    &node.node_type,
                    "",
                    cluster.location.manifest(),
                )
            };
            node.applied = digests
                .entry((node.head, node.node_type.clone()))
                .or_insert_with(of_ray)
                .clone();
            // The file may have been edited since.
            found
                .gcs
                .iter_mut()
                .for_each(|(_, port)| *port = launched.ports(None, None).gcs);
        }
    }
}

/// The config with which `ray up` set the nodes up. Where the head does not say, it is taken to
/// be this one, since a wrong guess the other way would end running jobs.
fn launched_by_ray(cluster: &Cluster, from_ray: Option<&Value>) -> Config {
    let own = &cluster.location.spec.config;
    let Some(mut json) = from_ray.filter(|json| json.is_object()).cloned() else {
        return own.clone();
    };
    // Where the file is silent, Ray's defaults and the plugin's differ in words but not in effect.
    for (key, _) in cluster
        .location
        .manifest()
        .defaults
        .iter()
        .filter(|(key, default)| own.json()[key] == **default)
    {
        json[key] = own.json()[key].clone();
    }
    // Ray writes in the resources that its provider finds.
    for (name, node_type) in json["available_node_types"]
        .as_object_mut()
        .into_iter()
        .flatten()
    {
        if let (Some(resources), Some(own)) = (
            node_type
                .get_mut("resources")
                .and_then(Value::as_object_mut),
            own.available_node_types.get(name),
        ) {
            let prepared = &cluster.config().available_node_types[name].resources;
            resources.retain(|key, _| {
                own.resources.contains_key(key)
                    || !(key.ends_with("-head") || prepared.contains_key(key))
            });
        }
    }
    if let Some(mounts) = json["file_mounts"].as_object_mut() {
        mounts.retain(|target, _| {
            own.file_mounts.contains_key(target) || !target.ends_with("/.ray/auth_token")
        });
    }
    Config::try_from(json).unwrap_or_else(|_| own.clone())
}
