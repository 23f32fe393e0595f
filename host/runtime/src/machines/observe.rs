//! Finding out what exists: from the provider's machines to the cluster's nodes.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex};

use futures_util::future::BoxFuture;
use futures_util::future::try_join_all;
use indexmap::IndexMap;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::digests::StepDigests;
use raylift_core::names::{node_name, slug};
use raylift_core::plan::{MachineState, Node, Observed, Origin, Presence};
use raylift_core::tags;
use raylift_core::text::quoted;
use raylift_plugin::machine::Machine;
use raylift_ray::gcs::Gcs;
use raylift_remote::node::Shell;
use raylift_remote::node::processes::RayIdentity;
use raylift_sys::lock;
use tokio::time::Instant;

use super::head::{HeadFiles, running_ports};
use super::pending::PendingChanges;
use super::presence::{RayLoad, ask_ray};
use super::probe::{controller_probe, probe_local_controller};
use crate::cluster::Cluster;
use crate::controller::channel::ControllerProbe;
use crate::location::Location;

/// A machine, and the location whose provider listed it.
#[derive(Clone)]
pub(crate) struct LocatedMachine {
    pub(crate) machine: Machine,
    pub(crate) location: Arc<Location>,
    /// The ids of those of its hosts that Ray lists as alive.
    pub(crate) ray_ids: Vec<Vec<u8>>,
    /// The head's address and the port of its GCS, where they are known.
    pub(crate) gcs: Option<(String, u16)>,
}

/// What the providers said at one time.
#[derive(Clone)]
pub(crate) struct MachineList {
    machines: IndexMap<String, LocatedMachine>,
    unreached: Vec<String>,
    pub(crate) asked: Instant,
}

impl LocatedMachine {
    fn new(machine: Machine, location: &Arc<Location>) -> Self {
        Self {
            machine,
            location: location.clone(),
            ray_ids: Vec::new(),
            gcs: None,
        }
    }

    /// `ray up` started it, and raylift has not taken it over.
    pub(crate) fn is_from_ray(&self) -> bool {
        self.machine.tag(tags::CLUSTER_ID).is_none() && !self.is_unconfirmed()
    }

    pub(crate) fn has_run_ray(&self) -> bool {
        self.machine
            .tag(tags::START)
            .is_some_and(|digest| !digest.is_empty())
            || !self.ray_ids.is_empty()
            || self.is_from_ray()
    }

    pub(crate) fn ray_identity(&self, host: usize) -> RayIdentity {
        let (instance_id, head) = (
            self.machine.instance_id(host),
            self.machine.is_head() && host == 0,
        );
        let started = self.machine.tag(tags::START).is_some();
        RayIdentity {
            instance_id,
            head,
            started,
            unmarked: self.is_from_ray(),
            gcs: self.gcs.clone(),
        }
    }

    /// The connection to each of its hosts that has one, with that host's name.
    pub(crate) fn named_shells(&self, name: &str) -> Vec<(String, Shell)> {
        let named = |host| {
            Some((
                if host == 0 {
                    name.to_owned()
                } else {
                    format!("{name}.{host}")
                },
                self.shell(host)?,
            ))
        };
        (0..self.machine.hosts.len()).filter_map(named).collect()
    }

    pub(crate) fn shell(&self, host: usize) -> Option<Shell> {
        self.location.shell(&self.machine, host)
    }

    fn is_unconfirmed(&self) -> bool {
        self.machine.state == MachineState::Unknown && self.machine.tag(tags::CLUSTER_ID).is_none()
    }
}

#[derive(Default)]
pub(crate) struct ObserveOptions<'a> {
    /// Where else the cluster has been.
    pub(crate) elsewhere: &'a [Arc<Location>],
    pub(crate) pending: Option<&'a Mutex<PendingChanges>>,
    pub(crate) head_only: bool,
    pub(crate) skip_ray: bool,
    /// Take another user's machines for ones to adopt.
    pub(crate) adopt: bool,
    /// Hosts that cannot be asked count also where the file no longer names them.
    pub(crate) sweep: bool,
    /// The machines that `cache_stopped_nodes` keeps count as nodes.
    pub(crate) with_cached: bool,
    /// Also ask Ray for what `status` shows, which then costs no round trip of its own.
    pub(crate) with_load: bool,
}

impl ObserveOptions<'_> {
    /// Only lists the machines.
    pub(crate) const LIST: Self = Self {
        elsewhere: &[],
        pending: None,
        head_only: false,
        skip_ray: true,
        adopt: false,
        sweep: false,
        with_cached: false,
        with_load: false,
    };
    /// Only lists the head.
    pub(crate) const HEAD: Self = Self {
        head_only: true,
        ..Self::LIST
    };
}

pub(crate) struct View {
    /// By id, in the order of `observed.nodes`.
    pub(crate) machines: IndexMap<String, LocatedMachine>,
    pub(crate) observed: Observed,
    /// Stopped machines that are kept for later use, and are not nodes.
    pub(crate) cached: Vec<Machine>,
    pub(crate) cluster_id: String,
    /// The creator, where that is another user.
    pub(crate) owner: Option<String>,
    pub(crate) head_files: HeadFiles,
    /// The cluster's controller on this machine.
    pub(crate) local_controller: ControllerProbe,
    pub(crate) gcs: Option<Gcs>,
    pub(crate) load: Option<RayLoad>,
    /// None where Ray could not be asked.
    pub(crate) alive_nodes: Option<usize>,
    /// Why hosts that the file no longer names could not be asked.
    pub(crate) unreached: Vec<String>,
    pub(crate) asked: Instant,
}

impl View {
    pub(crate) fn head(&self) -> Option<(&Node, &LocatedMachine)> {
        let heads = self
            .observed
            .nodes
            .iter()
            .zip(self.machines.values())
            .filter(|(node, _)| node.head);
        heads.min_by_key(|(node, _)| {
            (
                node.state != MachineState::Running,
                node.ray != Presence::Alive,
                &node.id,
            )
        })
    }

    /// The connection to run commands on the head, once it has one.
    pub(crate) fn head_shell(&self) -> Option<Shell> {
        self.head()
            .filter(|(node, _)| node.state == MachineState::Running)?
            .1
            .shell(0)
    }

    pub(crate) fn node(&self, id: &str) -> Option<(&Node, &LocatedMachine)> {
        let (index, _, found) = self.machines.get_full(id)?;
        Some((&self.observed.nodes[index], found))
    }
}

/// A host that was replaced while it could not be reached comes back with its successor's name.
fn make_names_unique(nodes: &mut [Node]) {
    let mut present: Vec<_> = nodes
        .iter_mut()
        .filter(|node| node.state != MachineState::Terminating)
        .collect();
    present.sort_by_key(|node| {
        (
            !node.head,
            node.state != MachineState::Running,
            node.applied.start.is_empty(),
        )
    });
    let mut taken = HashSet::new();
    for node in present {
        if !taken.insert(node.name.clone()) {
            node.name = format!("{}-{}", node.name, slug(&node.id, 30));
        }
    }
}

/// The other locations in which the local record knows of machines.
pub(crate) fn recorded_locations(
    cluster: &Cluster,
    any_plugin: bool,
    with_vacated: bool,
) -> Result<Vec<Arc<Location>>> {
    let mut locations = Vec::new();
    for (spec, vacated) in cluster.other_locations(any_plugin, with_vacated)? {
        let location = cluster.location_at(spec, vacated)?;
        locations.extend((!location.is_managed()).then(|| Arc::new(location.convert())));
    }
    Ok(locations)
}

pub(crate) async fn list_machines(
    cluster: &Cluster,
    observe_options: &ObserveOptions<'_>,
) -> Result<MachineList> {
    let (asked, mut unreached) = (Instant::now(), Vec::new());
    let locations: Vec<_> = std::iter::once(&cluster.location)
        .chain(observe_options.elsewhere)
        .collect();
    let lists = try_join_all(locations.iter().map(|location| async {
        let (head_only, persist) = (observe_options.head_only, observe_options.pending.is_some());
        match location.provider.list(head_only, persist).await {
            // It was seen empty, and the version of the plugin that could read its config may be gone.
            Err(error) if location.vacated && error.kind == ErrorKind::InvalidConfig => {
                Ok(Vec::new())
            }
            listed => listed,
        }
    }))
    .await?;
    let (mut machines, own) = (IndexMap::new(), cluster.platform_name());
    for (index, (location, list)) in locations.into_iter().zip(lists).enumerate() {
        let ours = |machine: &Machine| {
            machine
                .tag(tags::CLUSTER)
                .is_none_or(|name| name == own.as_str())
                && machine.tag(tags::KIND) != Some("unmanaged")
        };
        for machine in list.into_iter().filter(ours) {
            let mut found = LocatedMachine::new(machine, location);
            found.machine.misplaced |= index > 0;
            match machines.entry(found.machine.id.clone()) {
                indexmap::map::Entry::Occupied(_) => {}
                _ if index > 0
                    && found.is_unconfirmed()
                    && (location.vacated || !observe_options.sweep) =>
                {
                    unreached.extend(found.machine.reason)
                }
                vacant => drop(vacant.or_insert(found)),
            }
        }
    }
    Ok(MachineList {
        machines,
        unreached,
        asked,
    })
}

/// Many people call their cluster `default`. This user's own comes first, and else the only one.
fn choose_cluster(
    cluster: &Cluster,
    machines: &mut IndexMap<String, LocatedMachine>,
    observe_options: &ObserveOptions<'_>,
) -> Result<(String, Option<String>)> {
    let me = cluster.creator();
    let mut creators = BTreeMap::<String, String>::new();
    for machine in machines.values().map(|found| &found.machine) {
        let Some(id) = machine.tag(tags::CLUSTER_ID) else {
            continue;
        };
        // An interrupted `--adopt` leaves both names, and has made it this user's.
        if creators.get(id) != Some(&me) {
            creators.insert(
                id.to_owned(),
                machine.tag(tags::CREATOR).unwrap_or("unknown").to_owned(),
            );
        }
    }
    // Once the run's cluster is gone, another of its name must not take its place.
    if let Some(chosen) = observe_options
        .pending
        .and_then(|pending| lock(pending).cluster_id.clone())
    {
        creators.retain(|id, creator| *id == chosen || *creator == me);
    }
    let (id, creator) = match creators
        .iter()
        .find(|(_, creator)| **creator == me)
        .or(creators.first_key_value().filter(|_| creators.len() == 1))
    {
        Some((id, creator)) => (id.clone(), creator.clone()),
        None if creators.is_empty() => (cluster.platform_name().id(&me), me.clone()),
        None => {
            let message = format!(
                "several users have a cluster `{}`: {}",
                cluster.name(),
                quoted(creators.values())
            );
            return Err(Error::new(ErrorKind::Conflict, message)
                .hint("choose another name with `--cluster-name`"));
        }
    };
    if let Some(pending) = observe_options.pending.filter(|_| !creators.is_empty()) {
        lock(pending).cluster_id = Some(id.clone());
    }
    machines.retain(|_, found| {
        found
            .machine
            .tag(tags::CLUSTER_ID)
            .is_none_or(|other| other == id)
    });
    Ok((id, Some(creator).filter(|creator| *creator != me)))
}

/// Its future is boxed, as are the other large ones that many callers await. Otherwise the compiler proves anew for each
/// caller that all of it is `Send`, which takes minutes.
pub(crate) fn observe<'a>(
    cluster: &'a Cluster,
    observe_options: &'a ObserveOptions<'a>,
) -> BoxFuture<'a, Result<View>> {
    Box::pin(async move {
        let mut view = identify_nodes(
            cluster,
            list_machines(cluster, observe_options).await?,
            observe_options,
        )?;
        if !observe_options.skip_ray {
            let (asked, here) = tokio::join!(
                ask_ray(cluster, &mut view, observe_options.with_load),
                probe_local_controller(cluster)
            );
            asked?;
            view.local_controller = here?;
            view.observed.controller_runs =
                controller_probe(cluster, &view).is_some_and(ControllerProbe::is_at_work);
        }
        Ok(view)
    })
}

/// Says which node each machine is. Ray is yet to be asked.
pub(crate) fn identify_nodes(
    cluster: &Cluster,
    listed: MachineList,
    observe_options: &ObserveOptions<'_>,
) -> Result<View> {
    let MachineList {
        mut machines,
        unreached,
        asked,
    } = listed;
    let is_removed = |machine: &Machine| match machine.tag(tags::CLUSTER_ID) {
        // Also where the file no longer asks to keep it.
        Some(_) => observe_options.with_cached || (observe_options.sweep && !machine.cacheable),
        // Ray has stopped it, so only the user may delete it.
        None => observe_options.with_cached && !cluster.opened.is_controller,
    };
    let mut cached: Vec<_> = machines
        .extract_if(.., |_, found| {
            found.machine.cached && !is_removed(&found.machine)
        })
        .map(|(_, found)| found.machine)
        .collect();
    if let Some(pending) = observe_options.pending {
        let unlisted = lock(pending).correct(
            machines.values_mut().map(|found| &mut found.machine),
            asked,
            cluster.list_lag(),
        );
        machines.extend(unlisted.into_iter().map(|machine| {
            (
                machine.id.clone(),
                LocatedMachine::new(machine, &cluster.location),
            )
        }));
    }
    let (cluster_id, owner) = choose_cluster(cluster, &mut machines, observe_options)?;
    cached.retain(|machine| {
        // One that this run has just started again may still be listed as stopped.
        !machines.contains_key(&machine.id)
            && (machine.tag(tags::CLUSTER_ID)).is_none_or(|id| id == cluster_id)
    });
    let slot = |found: &LocatedMachine| {
        found
            .machine
            .tag(tags::SLOT)
            .and_then(|slot| slot.parse::<u32>().ok())
    };
    machines.sort_by_cached_key(|id, found| {
        (
            !found.machine.is_head(),
            found.machine.node_type().to_owned(),
            slot(found).unwrap_or(u32::MAX),
            id.clone(),
        )
    });

    // A machine that `ray up` made has no slot, and gets the lowest that is free.
    let mut taken: HashSet<_> = machines
        .values()
        .filter_map(|found| Some((found.machine.node_type(), slot(found)?)))
        .collect();
    let me = cluster.creator();
    let mut nodes = Vec::with_capacity(machines.len());
    for found in machines.values() {
        let machine = &found.machine;
        let (head, node_type) = (machine.is_head(), machine.node_type());
        let origin = match machine.tag(tags::CLUSTER_ID) {
            _ if found.is_unconfirmed() => Origin::Unconfirmed,
            Some(_) if !observe_options.adopt || machine.tag(tags::CREATOR) == Some(&me) => {
                Origin::Ours
            }
            _ => Origin::Foreign,
        };
        let unnamed = origin == Origin::Unconfirmed;
        let slot = slot(found)
            .or_else(|| {
                (1..)
                    .take_while(|_| !head && !unnamed)
                    .find(|slot| taken.insert((node_type, *slot)))
            })
            .unwrap_or(0);
        let failed = machine.tag(tags::STATUS) == Some(tags::UPDATE_FAILED)
            && machine.state == MachineState::Running;
        nodes.push(Node {
            id: machine.id.clone(),
            name: if unnamed && !head {
                machine.id.clone()
            } else {
                node_name(head, node_type, slot)
            },
            node_type: node_type.to_owned(),
            state: machine.state,
            reason: machine
                .reason
                .clone()
                .or(failed.then(|| "its last set-up failed".into())),
            misplaced: machine.misplaced,
            cannot_stop: machine.cannot_stop,
            cacheable: machine.cacheable,
            expiring: machine.time_limit.is_some_and(|limit| {
                !machine.is_head()
                    && limit.seconds_left <= limit.notice_seconds + asked.elapsed().as_secs()
            }),
            on_demand: machine.on_demand,
            applied: StepDigests::from_tags(&machine.tags),
            touched: observe_options
                .pending
                .and_then(|pending| lock(pending).touched.get(&machine.id).copied())
                .unwrap_or_default(),
            ray: Presence::Missing,
            behind: false,
            head,
            slot,
            origin,
        });
    }
    make_names_unique(&mut nodes);
    let head = machines
        .values()
        .map(|found| &found.machine)
        .find(|machine| machine.is_head());
    let port = head.map_or(cluster.config().ports(None, None).gcs, |head| {
        running_ports(cluster.config(), head).gcs
    });
    let address = head.and_then(Machine::ip).map(str::to_owned);
    for found in machines.values_mut() {
        found.gcs = found
            .machine
            .tag(tags::JOINED)
            .map(str::to_owned)
            .or(address.clone())
            .map(|host| (host, port));
    }
    Ok(View {
        machines,
        observed: Observed {
            nodes,
            ..Observed::default()
        },
        cached,
        cluster_id,
        owner,
        head_files: HeadFiles::default(),
        local_controller: ControllerProbe::default(),
        gcs: None,
        load: None,
        alive_nodes: Some(0),
        unreached,
        asked,
    })
}
