//! What a cluster costs, by the prices in its file.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::config::Options;
use crate::plan::{Action, Desired, MachineState, Node, Observed, Plan};

/// What one machine costs in an hour, by node type.
#[derive(Debug, Clone, Copy)]
pub struct Prices<'a> {
    pub usual: &'a BTreeMap<String, f64>,
    /// For spot types whose machines can be created on demand instead.
    pub on_demand: &'a BTreeMap<String, f64>,
}

impl<'a> Prices<'a> {
    /// None for a cluster file that has no prices.
    pub fn from_file(options: &'a Options) -> Option<Self> {
        (!options.prices.is_empty()).then_some(Self {
            usual: &options.prices,
            on_demand: &options.on_demand_prices,
        })
    }

    fn of_type(self, node_type: &str, on_demand: bool) -> f64 {
        let fallback = self.on_demand.get(node_type).filter(|_| on_demand);
        fallback
            .or(self.usual.get(node_type))
            .copied()
            .unwrap_or(0.0)
    }

    fn of(self, node: &Node) -> f64 {
        self.of_type(&node.node_type, node.on_demand)
    }

    fn highest(self, node_type: &str) -> f64 {
        self.of_type(node_type, true)
            .max(self.of_type(node_type, false))
    }
}

fn total(each: impl Iterator<Item = f64>) -> f64 {
    // An empty sum of floats is minus zero.
    each.sum::<f64>() + 0.0
}

/// One in an unknown state may well be billed.
fn is_billed(node: &Node) -> bool {
    node.counts() && !matches!(node.state, MachineState::Queued | MachineState::Stopped)
}

/// For an hour of the machines that there are.
pub fn hourly(prices: Prices, observed: &Observed) -> f64 {
    total(
        observed
            .nodes
            .iter()
            .filter(|node| is_billed(node))
            .map(|node| prices.of(node)),
    )
}

/// For an hour of the machines that there are once the plan is carried out.
pub fn planned(prices: Prices, observed: &Observed, plan: &Plan) -> f64 {
    let ids = |actions: &[Action]| -> HashSet<_> {
        plan.steps
            .iter()
            .filter(|step| actions.contains(&step.action))
            .filter_map(|step| step.id.as_ref())
            .collect()
    };
    let (leaving, resumed) = (
        ids(&[Action::Terminate, Action::Retire, Action::Suspend]),
        ids(&[Action::Resume, Action::Replace]),
    );
    let stays = |node: &&Node| match node.state {
        MachineState::Terminating => false,
        MachineState::Stopped => resumed.contains(&node.id),
        _ => node.counts() && !leaving.contains(&node.id),
    };
    let new = plan
        .steps
        .iter()
        .filter(|step| step.action == Action::Create)
        .map(|step| prices.of_type(&step.node_type, false));
    total(
        observed
            .nodes
            .iter()
            .filter(stays)
            .map(|node| prices.of(node))
            .chain(new),
    )
}

/// For an hour of the dearest cluster that the limits allow.
pub fn most(prices: Prices, desired: &Desired) -> f64 {
    let mut roles: Vec<_> = desired
        .workers
        .iter()
        .map(|role| (prices.highest(&role.node_type), role))
        .collect();
    roles.sort_by(|one, other| other.0.total_cmp(&one.0));
    let mut spare = desired
        .max_workers
        .saturating_sub(desired.workers.iter().map(|role| role.min).sum());
    let workers = roles.into_iter().map(|(price, role)| {
        let more = role.max.saturating_sub(role.min).min(spare);
        spare -= more;
        price * f64::from(role.min + more)
    });
    prices.highest(&desired.head.node_type) + total(workers)
}

/// The spend up to a moment, and the rate since. Times are seconds by one clock.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Meter {
    spent: f64,
    hourly: f64,
    since: u64,
}

impl Meter {
    pub fn new(hourly: f64, since: u64) -> Self {
        Self {
            spent: 0.0,
            hourly,
            since,
        }
    }

    /// A time in which nobody looked counts at the last known rate.
    pub fn spent(&self, now: u64) -> f64 {
        self.spent + self.hourly * now.saturating_sub(self.since) as f64 / 3600.0
    }

    pub fn set_rate(&mut self, hourly: f64, now: u64) {
        if hourly != self.hourly {
            *self = Self {
                spent: self.spent(now),
                hourly,
                since: now,
            };
        }
    }

    /// When the spend reaches `limit` at this rate.
    pub fn reaches(&self, limit: f64) -> Option<u64> {
        let seconds = (limit - self.spent).max(0.0) / self.hourly * 3600.0;
        (self.spent >= limit)
            .then_some(self.since)
            .or((self.hourly > 0.0).then(|| self.since.saturating_add(seconds.ceil() as u64)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::NodeRole;

    #[test]
    fn the_meter_adds_each_rate_for_its_own_time() {
        let mut meter = Meter::new(2.0, 100);
        meter.set_rate(10.0, 1900);
        assert_eq!(
            (
                meter.spent(1900 + 720),
                meter.reaches(6.0),
                meter.reaches(0.5)
            ),
            (3.0, Some(3700), Some(1900))
        );
        meter.set_rate(0.0, 1900);
        assert_eq!(meter.reaches(6.0), None);
    }

    #[test]
    fn the_most_keeps_the_minimums_and_fills_up_with_the_dearest() {
        let role = |name: &str, min, max| NodeRole {
            node_type: name.into(),
            min,
            max,
            ..NodeRole::default()
        };
        let desired = Desired {
            head: role("h", 0, 0),
            workers: vec![role("a", 2, 9), role("b", 0, 3)],
            max_workers: 6,
            ..Desired::default()
        };
        let prices = [("h", 0.5), ("a", 1.0), ("b", 10.0)]
            .map(|(name, price)| (name.to_owned(), price))
            .into();
        assert_eq!(
            most(
                Prices {
                    usual: &prices,
                    on_demand: &BTreeMap::new()
                },
                &desired
            ),
            0.5 + 3.0 + 30.0
        );
    }

    #[test]
    fn a_spot_machine_that_fell_back_costs_its_on_demand_price() {
        let (usual, on_demand) = (
            [("vm".to_owned(), 1.0)].into(),
            [("vm".to_owned(), 4.0)].into(),
        );
        let node = |on_demand| Node {
            node_type: "vm".into(),
            state: MachineState::Running,
            on_demand,
            ..Node::default()
        };
        let observed = Observed {
            nodes: vec![node(false), node(true)],
            ..Observed::default()
        };
        assert_eq!(
            hourly(
                Prices {
                    usual: &usual,
                    on_demand: &on_demand
                },
                &observed
            ),
            5.0
        );
    }
}
