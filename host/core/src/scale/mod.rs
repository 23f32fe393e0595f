//! How many workers of which types the demand needs, and which are no longer needed.

mod demand;
mod pack;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::demand::describe_group;
pub use self::demand::{
    ACCELERATORS, Condition, Demand, HostResources, Request, describe, is_of_group,
};
use self::pack::{Bin, Fill, Kind, Names, all_placed, place};
use crate::nodes::{Desired, MachineState, Node, NodeRole, Observed};
pub use crate::resources::{Labels, Offer, Resources};

/// However small the cluster, `upscaling_speed` lets this many nodes be on their way.
const LEAST_AT_ONCE: usize = 5;
/// What Ray finds on any host by itself.
const DETECTED: [&str; 3] = ["CPU", "memory", "object_store_memory"];

/// A part of the [`Demand`], by its index there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Request(usize),
    Group(usize),
    Floor,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    /// No machine of any type could hold it.
    NoType,
    Maximum,
    /// The types that could hold it have just failed.
    SetAside,
}

impl Obstacle {
    pub fn explain(self) -> &'static str {
        match self {
            Self::NoType => "no node type can hold it",
            Self::Maximum => "`max_workers` is reached",
            Self::SetAside => "the types that could hold it have just failed",
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Unmet {
    pub need: Need,
    pub count: u64,
    pub obstacle: Obstacle,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Decision {
    /// The machines to add to the minimums, each as its index among the worker roles and its cause.
    pub launch: Vec<(usize, Need)>,
    /// The machines to drain and remove, by id, with their type's idle timeout.
    pub idle: HashMap<String, Duration>,
    pub unmet: Vec<Unmet>,
}

impl Need {
    /// Unlike its description, this stays the same while the number of tasks changes.
    pub fn name(self, demand: &Demand) -> String {
        match self {
            Self::Request(index) => demand.requests[index].0.to_string(),
            _ => self.describe(demand),
        }
    }

    pub fn describe(self, demand: &Demand) -> String {
        match self {
            Self::Request(index) => format!(
                "{} × {}",
                demand.requests[index].1, demand.requests[index].0
            ),
            Self::Group(index) => describe_group(&demand.groups[index]),
            Self::Floor => format!("the request for {}", describe(counted(&demand.floor))),
        }
    }
}

fn counted(requests: &[(Request, u64)]) -> impl Iterator<Item = (&Request, u64)> {
    requests.iter().map(|(request, number)| (request, *number))
}

/// A type from which machines can be had.
struct CapacitySource<'a> {
    role: &'a NodeRole,
    empty: Bin<'a>,
    room: usize,
    backing_off: bool,
}

struct Scaler<'a> {
    sources: Vec<CapacitySource<'a>>,
    /// Under the total maximum.
    room: usize,
    bins: Vec<Bin<'a>>,
    /// Each with its source, and the request that it was first chosen for.
    launched: Vec<(usize, &'a Request)>,
}

/// A machine of this type that is not running yet.
fn empty_bin<'a>(role: &'a NodeRole, demand: &Demand, names: &Names<'a>) -> Bin<'a> {
    let (offer, seen) = (
        &role.offer,
        demand
            .seen
            .get(&role.node_type)
            .map_or(&[][..], Vec::as_slice),
    );
    let host = |index: usize| {
        let mut learned = seen.get(index).cloned().unwrap_or_default();
        learned.total.extend(
            offer
                .hosts
                .get(index)
                .or(offer.hosts.first())
                .cloned()
                .unwrap_or_default(),
        );
        learned.labels.extend(offer.labels.clone());
        learned
            .labels
            .entry("ray.io/node-group".into())
            .or_insert_with(|| role.node_type.clone());
        // One machine of a type that nobody has seen is taken to hold all such work. What it has is
        // known once it joins, and the rest is launched then.
        let mut unknown = Vec::new();
        if seen.is_empty() {
            unknown.extend(
                DETECTED
                    .iter()
                    .filter(|name| !learned.total.contains_key(**name)),
            );
            unknown.extend(learned.total.is_empty().then_some("GPU"));
        }
        names.host(
            &learned.total,
            &learned.total,
            &unknown,
            Cow::Owned(learned.labels),
            &[],
        )
    };
    Bin::new(
        (0..offer.hosts.len().max(seen.len()).max(1))
            .map(host)
            .collect(),
    )
}

impl<'a> Scaler<'a> {
    /// Places requests on the machines that there are, and then on new ones. With `whole`, nothing
    /// changes unless all of them find a place.
    fn meet(&mut self, kinds: &mut [Kind<'a>], whole: bool) -> bool {
        let (bins, launched) = (self.bins.len(), self.launched.len());
        let before = place(&mut self.bins, kinds);
        self.launch(kinds);
        let met = all_placed(kinds);
        if whole && !met {
            before.into_iter().for_each(|(at, bin)| self.bins[at] = bin);
            self.bins.truncate(bins);
            for (source, _) in self.launched.drain(launched..) {
                self.sources[source].room += 1;
                self.room += 1;
            }
        }
        met
    }

    fn launch(&mut self, kinds: &mut [Kind<'a>]) {
        let try_on = |source: &CapacitySource<'a>, kinds: &[Kind]| {
            source.empty.fill(kinds).map(|fill| (fill.score(), fill))
        };
        let mut fills: Vec<Option<(_, Fill)>> = self
            .sources
            .iter()
            .map(|source| try_on(source, kinds))
            .collect();
        // Types that tie take turns, which spreads a launch over their pools of capacity.
        let mut last_used = vec![0; fills.len()];
        while self.room > 0 {
            let open = || {
                fills
                    .iter()
                    .zip(&self.sources)
                    .enumerate()
                    .filter(|(_, (_, source))| source.room > 0)
            };
            // Plain work waits out a plain type's pause, and does not take an accelerator meanwhile.
            let plain_paused = open().any(|(_, (fill, source))| {
                source.backing_off
                    && fill
                        .as_ref()
                        .is_some_and(|(score, _)| score.spares_accelerators)
            });
            let ranks = open().filter_map(|(at, (fill, source))| {
                let (score, _) = fill
                    .as_ref()
                    .filter(|(score, _)| score.spares_accelerators || !plain_paused)?;
                (!source.backing_off).then_some((
                    *score,
                    source.role.offer.priority,
                    Reverse((last_used[at], at)),
                ))
            });
            let Some((_, _, Reverse((_, best)))) = ranks.max() else {
                return;
            };
            let Some((_, fill)) = fills[best].clone() else {
                return;
            };
            self.launched.push((best, kinds[fill.taken[0].0].request));
            self.bins.push(fill.commit(kinds));
            (self.room, self.sources[best].room) = (self.room - 1, self.sources[best].room - 1);
            last_used[best] = self.launched.len();
            for (fill, source) in fills.iter_mut().zip(&self.sources) {
                if fill.as_ref().is_some_and(|(_, fill)| !fill.holds(kinds)) {
                    *fill = try_on(source, kinds);
                }
            }
        }
    }

    /// `emptied` are the cluster's machines with no work on them.
    fn obstacle(&self, kinds: &[Kind], emptied: &[Bin]) -> Obstacle {
        let suited = |kind: &Kind| -> Vec<&CapacitySource> {
            self.sources
                .iter()
                .filter(|source| source.role.max > 0 && source.empty.has_capacity_for(kind))
                .collect()
        };
        let mut waiting = kinds.iter().filter(|kind| kind.left > 0);
        if waiting.clone().any(|kind| {
            suited(kind).is_empty() && !emptied.iter().any(|bin| bin.has_capacity_for(kind))
        }) {
            Obstacle::NoType
        } else if self.room > 0
            && waiting.any(|kind| suited(kind).iter().any(|source| source.room > 0))
        {
            if self.sources.iter().any(|source| source.backing_off) {
                Obstacle::SetAside
            } else {
                Obstacle::Maximum
            }
        } else {
            Obstacle::Maximum
        }
    }
}

/// Whether it runs Ray, or will.
fn is_capacity(node: &Node) -> bool {
    matches!(
        node.state,
        MachineState::Queued
            | MachineState::Pending
            | MachineState::Running
            | MachineState::Unknown
    )
}

pub fn decide(desired: &Desired, observed: &Observed, demand: &Demand) -> Decision {
    let mut names = Names::default();
    desired
        .workers
        .iter()
        .flat_map(|role| &role.offer.hosts)
        .for_each(|resources| names.add(resources));
    let singles = || counted(&demand.requests).filter(|(request, _)| !request.is_inside_group());
    let all = singles()
        .chain(counted(&demand.floor))
        .map(|(request, _)| request)
        .chain(demand.groups.iter().flatten());
    all.for_each(|request| names.add_request(request));

    let source = |role| CapacitySource {
        role,
        empty: empty_bin(role, demand, &names),
        room: role.max as usize,
        backing_off: demand.backing_off.contains(&role.node_type),
    };
    let mut scaler = Scaler {
        sources: desired.workers.iter().map(source).collect(),
        room: desired.max_workers as usize,
        bins: Vec::new(),
        launched: Vec::new(),
    };
    let by_type: HashMap<_, _> = desired
        .workers
        .iter()
        .zip(0..)
        .map(|(role, at)| (&role.node_type, at))
        .collect();
    let mut joined = Vec::new();
    // The machines that are on their way, by source.
    let mut coming = vec![0; desired.workers.len()];
    let mut present = vec![0; desired.workers.len()];
    for node in observed.nodes.iter().filter(|node| node.counts()) {
        let source = by_type.get(&node.node_type).copied().filter(|_| !node.head);
        // A machine keeps its place until it is gone, whatever its state.
        scaler.room = scaler.room.saturating_sub((!node.head).into());
        source.into_iter().for_each(|at: usize| present[at] += 1);
        match (demand.hosts.get(&node.id), source) {
            _ if !is_capacity(node) => {}
            (Some(live), _) => {
                let hosts = live.iter().map(
                    |HostResources {
                         total,
                         available,
                         labels,
                         marks,
                         ..
                     }| {
                        names.host(total, available, &[], Cow::Borrowed(labels), marks)
                    },
                );
                scaler.bins.push(Bin::new(hosts.collect()));
                joined.push((node, source, live));
            }
            (None, Some(at)) => coming[at] += 1,
            (None, None) => {}
        }
    }
    let on_their_way: usize = coming.iter().sum();
    for (at, source) in scaler.sources.iter_mut().enumerate() {
        let missing = (source.role.min as usize).saturating_sub(present[at]);
        source.room = source.room.saturating_sub(present[at] + missing);
        scaler.room = scaler.room.saturating_sub(missing);
        let expected = coming[at] + if source.backing_off { 0 } else { missing };
        scaler
            .bins
            .extend(std::iter::repeat_n(&source.empty, expected).cloned());
    }

    let mut short = Vec::new();
    let mut causes = Vec::new();
    let mut floor = names.kinds(counted(&demand.floor));
    if !scaler.meet(&mut floor, true) {
        short.push((Need::Floor, 1, floor));
    }
    causes.resize(scaler.launched.len(), Need::Floor);
    let for_floor = causes.len();
    scaler.bins.iter_mut().for_each(Bin::count_running_work);

    let mut groups: Vec<_> = demand.groups.iter().enumerate().collect();
    groups.sort_by_cached_key(|(_, group)| {
        Reverse((
            group
                .iter()
                .filter(|request| request.apart.is_some() || request.together.is_some())
                .count(),
            group.len(),
        ))
    });
    for (index, group) in groups {
        let mut kinds = names.kinds(group.iter().map(|request| (request, 1)));
        if !scaler.meet(&mut kinds, true) {
            short.push((Need::Group(index), 1, kinds));
        }
        causes.resize(scaler.launched.len(), Need::Group(index));
    }

    let mut kinds = names.kinds(singles());
    scaler.meet(&mut kinds, false);
    let index_of: HashMap<_, _> = demand
        .requests
        .iter()
        .enumerate()
        .map(|(index, (request, _))| (std::ptr::from_ref(request), index))
        .collect();
    let need = |request: &Request| Need::Request(index_of[&std::ptr::from_ref(request)]);
    causes.extend(
        scaler.launched[causes.len()..]
            .iter()
            .map(|(_, request)| need(request)),
    );
    short.extend(
        kinds
            .into_iter()
            .filter(|kind| kind.left > 0)
            .map(|kind| (need(kind.request), kind.left, vec![kind])),
    );

    let mut launch: Vec<_> = scaler
        .launched
        .iter()
        .map(|(source, _)| *source)
        .zip(causes)
        .collect();
    let at_once = ((desired.upscaling_speed * joined.len() as f64) as usize).max(LEAST_AT_ONCE);
    launch.truncate(for_floor.max(at_once.saturating_sub(on_their_way)));

    let idle = idle(desired, &joined, &scaler.bins);
    let mut emptied = std::mem::take(&mut scaler.bins);
    emptied.truncate(if short.is_empty() { 0 } else { joined.len() });
    emptied.iter_mut().for_each(Bin::empty);
    let unmet = short.iter().map(|(need, count, kinds)| Unmet {
        need: *need,
        count: *count,
        obstacle: scaler.obstacle(kinds, &emptied),
    });
    Decision {
        launch,
        idle,
        unmet: unmet.collect(),
    }
}

/// `joined` are the first of `bins`. The longest idle go first, for as long as the minimum allows.
fn idle(
    desired: &Desired,
    joined: &[(&Node, Option<usize>, &Vec<HostResources>)],
    bins: &[Bin],
) -> HashMap<String, Duration> {
    let mut serving = vec![0; desired.workers.len()];
    let mut candidates = Vec::new();
    for ((node, source, hosts), bin) in joined.iter().zip(bins) {
        // A machine that cannot be asked may be dead, and must not stand in for one that works.
        let Some(source) =
            source.filter(|_| !hosts.is_empty() && node.state == MachineState::Running)
        else {
            continue;
        };
        serving[source] += 1;
        let idle = hosts.iter().map(|host| host.idle).min().flatten();
        let overdue = idle.filter(|idle| *idle > desired.workers[source].offer.idle_timeout);
        if let Some(idle) = overdue.filter(|_| !bin.needed) {
            candidates.push((Reverse((idle, node.slot)), source, &node.id));
        }
    }
    candidates.sort_unstable();
    let mut chosen = HashMap::new();
    for (_, source, id) in candidates {
        if serving[source] > desired.workers[source].min {
            serving[source] -= 1;
            chosen.insert(id.clone(), desired.workers[source].offer.idle_timeout);
        }
    }
    chosen
}
