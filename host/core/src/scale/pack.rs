//! Fitting requests onto machines.
//!
//! Equal requests are placed by the count and resources are numbered, so the cost follows the kinds
//! of request and the machines, and not the number of requests.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::HashMap;

use super::demand::{ACCELERATORS, Request};
use crate::resources::{Labels, Resources};

/// Ray counts resources in these steps.
const STEPS: f64 = 10_000.0;
/// For a resource that a type's machines will have in an amount that nobody knows yet.
const PLENTY: i64 = i64::MAX / 4;
/// Every node has one of each of these. They carry Ray Serve's limit of replicas on a node.
const IMPLICIT: &str = "node:__internal_implicit_resource_";
/// With more machines than this, they are filled in order, and not the best first.
const RANKED_UP_TO: usize = 64;

fn steps(amount: f64) -> i64 {
    ((amount * STEPS).round() as i64).clamp(0, PLENTY)
}

/// Numbers the resources and marks that matter. The others, such as each node's own, are left out.
#[derive(Default)]
pub(super) struct Names<'a> {
    resources: HashMap<&'a str, u32>,
    implicit: Vec<u32>,
    marks: HashMap<&'a str, u32>,
}

impl<'a> Names<'a> {
    pub(super) fn add(&mut self, resources: &'a Resources) {
        for name in resources.keys() {
            let next = self.resources.len() as u32;
            if *self.resources.entry(name).or_insert(next) == next && name.starts_with(IMPLICIT) {
                self.implicit.push(next);
            }
        }
    }

    pub(super) fn add_request(&mut self, request: &'a Request) {
        self.add(&request.resources);
        let next = self.marks.len() as u32;
        request
            .apart
            .iter()
            .for_each(|mark| _ = self.marks.entry(mark).or_insert(next));
    }

    /// In the order in which they are placed: the hardest to place first.
    pub(super) fn kinds(
        &self,
        requests: impl IntoIterator<Item = (&'a Request, u64)>,
    ) -> Vec<Kind<'a>> {
        let mut kinds = Vec::<Kind>::new();
        for (request, left) in requests.into_iter().filter(|(_, number)| *number > 0) {
            let needs = request
                .resources
                .iter()
                .map(|(name, amount)| (self.resources[name.as_str()], steps(*amount)));
            let needs = needs.filter(|(_, amount)| *amount > 0);
            let joins = |kind: &&mut Kind| {
                request.together.is_some()
                    && (&kind.request.together, &kind.request.selectors)
                        == (&request.together, &request.selectors)
            };
            if let Some(last) = kinds
                .last_mut()
                .filter(|last| last.request == request && request.together.is_none())
            {
                last.left = last.left.saturating_add(left);
            } else if let Some(kind) = kinds
                .iter_mut()
                .filter(|_| request.together.is_some())
                .find(joins)
            {
                for (resource, amount) in needs {
                    match kind.needs.iter_mut().find(|(known, _)| *known == resource) {
                        Some((_, sum)) => *sum = (*sum + amount).min(PLENTY),
                        None => kind.needs.push((resource, amount)),
                    }
                }
            } else {
                let apart = request.apart.as_deref().map(|mark| self.marks[mark]);
                kinds.push(Kind {
                    request,
                    needs: needs.collect(),
                    apart,
                    left,
                });
            }
        }
        kinds.sort_by_cached_key(|kind| {
            let request = kind.request;
            let amounts: Vec<_> = request
                .resources
                .iter()
                .map(|(name, amount)| (name, steps(*amount)))
                .collect();
            Reverse((
                request.apart.is_some() || request.together.is_some(),
                request.selectors.first().map_or(0, Vec::len),
                kind.needs.len(),
                kind.needs
                    .iter()
                    .fold(0, |sum: i64, (_, amount)| sum.saturating_add(*amount)),
                amounts,
            ))
        });
        kinds
    }

    /// `unknown` are resources that it may have in any amount.
    pub(super) fn host(
        &self,
        total: &Resources,
        available: &Resources,
        unknown: &[&str],
        labels: Cow<'a, Labels>,
        marks: &[String],
    ) -> PackedHost<'a> {
        let stock = |resource, name: &str, total, available| Stock {
            resource,
            total,
            available,
            free: total,
            accelerator: total != PLENTY && ACCELERATORS.contains(&name),
            asked: false,
        };
        let mut stocks = Vec::new();
        for (name, amount) in total.iter().filter(|(_, amount)| **amount > 0.0) {
            let number = self.resources.get(name.as_str()).copied();
            if number.is_some() || ACCELERATORS.contains(&name.as_str()) {
                let available = available.get(name).map_or(0, |amount| steps(*amount));
                stocks.push(stock(
                    number.unwrap_or(u32::MAX),
                    name,
                    steps(*amount),
                    available,
                ));
            }
        }
        let assumed = unknown
            .iter()
            .filter_map(|name| Some((*self.resources.get(name)?, PLENTY)));
        for (resource, amount) in
            assumed.chain(self.implicit.iter().map(|resource| (*resource, steps(1.0))))
        {
            if stocks.iter().all(|known| known.resource != resource) {
                stocks.push(stock(resource, "", amount, amount));
            }
        }
        let marks = marks
            .iter()
            .filter_map(|mark| self.marks.get(mark.as_str()).copied())
            .collect();
        PackedHost {
            stocks,
            labels,
            marks,
        }
    }
}

/// Equal requests, and how many of them have no place yet.
#[derive(Clone)]
pub(super) struct Kind<'a> {
    pub(super) request: &'a Request,
    needs: Vec<(u32, i64)>,
    apart: Option<u32>,
    pub(super) left: u64,
}

#[derive(Clone)]
struct Stock {
    resource: u32,
    total: i64,
    /// What running work leaves.
    available: i64,
    /// What the requests that were placed here leave.
    free: i64,
    accelerator: bool,
    asked: bool,
}

#[derive(Clone)]
pub(super) struct PackedHost<'a> {
    stocks: Vec<Stock>,
    labels: Cow<'a, Labels>,
    marks: Vec<u32>,
}

impl PackedHost<'_> {
    fn capacity_for(&self, kind: &Kind) -> u64 {
        let mut room = if kind.apart.is_some() {
            kind.left.min(1)
        } else {
            kind.left
        };
        for (resource, amount) in &kind.needs {
            match self.stocks.iter().find(|stock| stock.resource == *resource) {
                Some(stock) if room > 0 && stock.free >= *amount => {
                    room = room.min((stock.free / amount) as u64)
                }
                _ => return 0,
            }
        }
        let barred = kind.apart.is_some_and(|mark| self.marks.contains(&mark))
            || (!kind.request.selectors.is_empty() && kind.request.preference(&self.labels) == 0);
        if barred { 0 } else { room }
    }
}

/// One machine, with one machine or several.
#[derive(Clone, Default)]
pub(super) struct Bin<'a> {
    pub(super) hosts: Vec<PackedHost<'a>>,
    /// Some request counts on it.
    pub(super) needed: bool,
    preference: usize,
}

/// A machine with as many requests on it as fit.
#[derive(Clone)]
pub(super) struct Fill<'a> {
    bin: Bin<'a>,
    /// Each kind's index, and how many of it.
    pub(super) taken: Vec<(usize, u64)>,
}

/// Greater is better. The order of its parts is the one by which Ray's own scheduler chooses.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Score {
    label_preference: usize,
    pub(super) spares_accelerators: bool,
    resources_used: usize,
    /// The bits of floats that are not negative, which sort as the floats do.
    least_use: u64,
    mean_use: u64,
}

impl<'a> Bin<'a> {
    pub(super) fn new(hosts: Vec<PackedHost<'a>>) -> Self {
        Self {
            hosts,
            ..Self::default()
        }
    }

    fn stocks(&self) -> impl Iterator<Item = &Stock> {
        self.hosts.iter().flat_map(|host| &host.stocks)
    }

    /// From here on, requests get only what running work leaves.
    pub(super) fn count_running_work(&mut self) {
        for stock in self.hosts.iter_mut().flat_map(|host| &mut host.stocks) {
            (stock.free, stock.asked) = (stock.available, false);
        }
        self.preference = 0;
    }

    /// As it would be with no work on it.
    pub(super) fn empty(&mut self) {
        for host in &mut self.hosts {
            host.stocks
                .iter_mut()
                .for_each(|stock| stock.free = stock.total);
            host.marks.clear();
        }
    }

    pub(super) fn has_capacity_for(&self, kind: &Kind) -> bool {
        self.hosts.iter().any(|host| host.capacity_for(kind) > 0)
    }

    fn has_accelerator(&self) -> bool {
        self.stocks().any(|stock| stock.accelerator)
    }

    /// None where nothing fits. `kinds` is left as it was.
    pub(super) fn fill(&self, kinds: &[Kind]) -> Option<Fill<'a>> {
        let first = kinds.iter().position(|kind| self.has_capacity_for(kind))?;
        let (mut bin, mut taken) = (
            Self {
                needed: true,
                ..self.clone()
            },
            Vec::new(),
        );
        for (index, kind) in kinds.iter().enumerate().skip(first) {
            let mut left = kind.left;
            for host in &mut bin.hosts {
                let number = host.capacity_for(kind).min(left);
                if number == 0 {
                    continue;
                }
                left -= number;
                host.marks.extend(kind.apart);
                for stock in &mut host.stocks {
                    if let Some((_, amount)) = kind
                        .needs
                        .iter()
                        .find(|(resource, _)| *resource == stock.resource)
                    {
                        (stock.free, stock.asked) = (stock.free - amount * number as i64, true);
                    }
                }
                if bin.preference == 0 {
                    bin.preference = kind.request.preference(&host.labels);
                }
            }
            taken.extend((left < kind.left).then_some((index, kind.left - left)));
        }
        Some(Fill { bin, taken })
    }
}

impl<'a> Fill<'a> {
    pub(super) fn score(&self) -> Score {
        // By resource, so that a machine of many hosts scores as one large host.
        let mut sums = Vec::<(u32, f64, f64, bool)>::new();
        for stock in self.bin.stocks().filter(|stock| stock.total != PLENTY) {
            let at = sums
                .iter()
                .position(|sum| sum.0 == stock.resource)
                .unwrap_or_else(|| {
                    sums.push((stock.resource, 0.0, 0.0, false));
                    sums.len() - 1
                });
            sums[at].1 += stock.total as f64 / STEPS;
            sums[at].2 += (stock.total - stock.free).max(0) as f64 / STEPS;
            sums[at].3 |= stock.asked;
        }
        // The cube favours a full small machine over a half-used large one.
        let uses = sums
            .iter()
            .map(|(_, total, used, _)| total * (used / total).powi(3));
        Score {
            label_preference: self.bin.preference,
            spares_accelerators: !self.bin.has_accelerator()
                || self
                    .bin
                    .stocks()
                    .any(|stock| stock.accelerator && stock.asked),
            resources_used: sums.iter().filter(|sum| sum.3).count(),
            least_use: uses.clone().reduce(f64::min).unwrap_or(0.0).to_bits(),
            mean_use: (uses.fold(0.0, |sum, one| sum + one) / sums.len().max(1) as f64).to_bits(),
        }
    }

    /// A fill is the same again for as long as enough is left of each kind that it took.
    pub(super) fn holds(&self, kinds: &[Kind]) -> bool {
        self.taken
            .iter()
            .all(|(index, number)| kinds[*index].left >= *number)
    }

    pub(super) fn commit(self, kinds: &mut [Kind]) -> Bin<'a> {
        self.taken
            .iter()
            .for_each(|(index, number)| kinds[*index].left -= number);
        self.bin
    }
}

pub(super) fn all_placed(kinds: &[Kind]) -> bool {
    kinds.iter().all(|kind| kind.left == 0)
}

/// Places what fits on machines that exist. Returns those that it changed as they were before.
pub(super) fn place<'a>(bins: &mut [Bin<'a>], kinds: &mut [Kind]) -> Vec<(usize, Bin<'a>)> {
    let mut before = Vec::new();
    let mut roomy: Vec<_> = (0..bins.len())
        .filter(|at| kinds.iter().any(|kind| bins[*at].has_capacity_for(kind)))
        .collect();
    if roomy.len() > RANKED_UP_TO {
        roomy.sort_by_cached_key(|at| bins[*at].has_accelerator());
        for at in roomy {
            match bins[at].fill(kinds) {
                Some(fill) => {
                    before.push((at, std::mem::replace(&mut bins[at], fill.commit(kinds))))
                }
                None if all_placed(kinds) => break,
                None => {}
            }
        }
        return before;
    }
    loop {
        let fills = roomy
            .iter()
            .filter_map(|at| Some((*at, bins[*at].fill(kinds)?)));
        let Some((at, fill)) = fills.max_by_key(|(at, fill)| (fill.score(), Reverse(*at))) else {
            return before;
        };
        before.push((at, std::mem::replace(&mut bins[at], fill.commit(kinds))));
        roomy.retain(|other| *other != at);
    }
}
