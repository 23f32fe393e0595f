//! What a cluster costs. A price that is not known is never taken for zero.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::plan::{Action, Desired, MachineState, Node, Observed, Plan};

/// What one machine costs in an hour.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Price {
    pub hourly: Option<f64>,
    /// For a spot type whose machines may be created on demand instead.
    pub on_demand: Option<f64>,
}

impl Price {
    pub fn in_file(config: &Config, node_type: &str) -> Self {
        Self {
            hourly: config.raylift.prices.get(node_type).copied(),
            on_demand: config.raylift.on_demand_prices.get(node_type).copied(),
        }
    }
}

/// The prices that a plugin has looked up.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Quotes {
    /// A digest of the plugin, location and node types that they are for.
    pub key: String,
    /// Seconds since 1970.
    pub time: u64,
    /// By node type.
    pub prices: BTreeMap<String, Price>,
    /// Why some are missing.
    pub trouble: Option<String>,
}

impl Quotes {
    /// The most that a machine of this type may cost.
    pub fn highest(&self, node_type: &str) -> Option<f64> {
        let price = self.prices.get(node_type)?;
        Some(price.hourly?.max(price.on_demand.unwrap_or_default()))
    }
}

/// The prices by which a cluster's plan, status and `max_cost` all go.
#[derive(Debug, Clone, Default)]
pub struct Prices {
    /// A type that cannot fall back has its usual price as its on-demand one.
    by_type: BTreeMap<String, Price>,
    /// When the plugin looked up its prices, if any of them is in use.
    pub quoted_at: Option<u64>,
}

impl Prices {
    /// `own` gives the user's or the operator's price of a node type, which beats the plugin's.
    pub fn new(
        config: &Config,
        own: impl Fn(&str) -> Price,
        quotes: Option<&Quotes>,
        falls_back: impl Fn(&str) -> bool,
    ) -> Self {
        let mut prices = Self::default();
        for name in config.available_node_types.keys() {
            let quoted = quotes.and_then(|quotes| quotes.prices.get(name));
            let (own, quoted) = (own(name), quoted.copied().unwrap_or_default());
            let hourly = own.hourly.or(quoted.hourly);
            if hourly.is_none() {
                continue;
            } else if own.hourly.is_none() {
                prices.quoted_at = quotes.map(|quotes| quotes.time);
            }
            let otherwise = if falls_back(name) {
                quoted.on_demand
            } else {
                hourly
            };
            let on_demand = own.on_demand.or(otherwise);
            prices
                .by_type
                .insert(name.clone(), Price { hourly, on_demand });
        }
        prices
    }

    pub fn is_empty(&self) -> bool {
        self.by_type.is_empty()
    }

    /// The node types that may get a machine, and whose price is not fully known.
    pub fn unpriced(&self, config: &Config) -> Vec<String> {
        let types = config.available_node_types.iter();
        types
            .filter(|(name, of_type)| of_type.max_workers > 0 || **name == config.head_node_type)
            .filter(|(name, _)| self.highest(name).is_none())
            .map(|(name, _)| name.clone())
            .collect()
    }

    fn of_type(&self, node_type: &str, on_demand: bool) -> Option<f64> {
        let price = self.by_type.get(node_type)?;
        if on_demand {
            price.on_demand
        } else {
            price.hourly
        }
    }

    fn of(&self, node: &Node) -> Option<f64> {
        self.of_type(&node.node_type, node.on_demand)
    }

    fn highest(&self, node_type: &str) -> Option<f64> {
        Some(
            self.of_type(node_type, true)?
                .max(self.of_type(node_type, false)?),
        )
    }
}

fn total(each: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    // An empty sum of floats is minus zero.
    Some(each.sum::<Option<f64>>()? + 0.0)
}

/// One in an unknown state may well be billed.
fn billed(observed: &Observed) -> impl Iterator<Item = &Node> {
    observed.nodes.iter().filter(|node| {
        node.counts() && !matches!(node.state, MachineState::Queued | MachineState::Stopped)
    })
}

/// For an hour of the machines that there are.
pub fn hourly(prices: &Prices, observed: &Observed) -> Option<f64> {
    total(billed(observed).map(|node| prices.of(node))).filter(|_| !prices.is_empty())
}

/// For an hour of those whose price is known. `max_cost` still holds beside a machine of a type that the file has dropped.
pub fn hourly_at_least(prices: &Prices, observed: &Observed) -> f64 {
    billed(observed)
        .filter_map(|node| prices.of(node))
        .sum::<f64>()
        + 0.0
}

/// For an hour of the machines that there are once the plan is carried out.
pub fn planned(prices: &Prices, observed: &Observed, plan: &Plan) -> Option<f64> {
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
    let staying = observed.nodes.iter().filter(stays);
    total(staying.map(|node| prices.of(node)).chain(new))
}

/// For an hour of the dearest cluster that the limits allow.
pub fn most(prices: &Prices, desired: &Desired) -> Option<f64> {
    let roles = desired.workers.iter().filter(|role| role.max > 0);
    let mut roles = roles
        .map(|role| Some((prices.highest(&role.node_type)?, role)))
        .collect::<Option<Vec<_>>>()?;
    roles.sort_by(|one, other| other.0.total_cmp(&one.0));
    let mut spare = desired
        .max_workers
        .saturating_sub(desired.workers.iter().map(|role| role.min).sum());
    let workers = roles.into_iter().map(|(price, role)| {
        let more = role.max.saturating_sub(role.min).min(spare);
        spare -= more;
        Some(price * f64::from(role.min + more))
    });
    total(workers.chain([prices.highest(&desired.head.node_type)]))
}

/// For an hour of the head and the minimum of workers, at their usual prices.
pub fn least(prices: &Prices, desired: &Desired) -> Option<f64> {
    let workers = desired.workers.iter().filter(|role| role.min > 0);
    let workers =
        workers.map(|role| Some(prices.of_type(&role.node_type, false)? * f64::from(role.min)));
    total(workers.chain([prices.of_type(&desired.head.node_type, false)]))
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
    use crate::config::{Draft, Overrides};
    use crate::manifest::Manifest;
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

    fn config() -> Config {
        let types = "{h: {max_workers: 0}, a: {max_workers: 9}, b: {max_workers: 3}, unused: {max_workers: 0}}";
        let file = format!(
            "{{provider: {{type: p}}, head_node_type: h, max_workers: 6, available_node_types: {types}}}"
        );
        let mut draft = Draft::parse(file.as_bytes(), &Overrides::default(), &|_| None).unwrap();
        draft.merge(&Manifest::parse(b"{name: p, version: 1.0.0}").unwrap());
        draft.finish().config.unwrap()
    }

    fn table(rows: &[(&str, f64, Option<f64>)]) -> BTreeMap<String, Price> {
        let row = |&(name, hourly, on_demand): &(&str, f64, _)| {
            let hourly = Some(hourly);
            (name.to_owned(), Price { hourly, on_demand })
        };
        rows.iter().map(row).collect()
    }

    /// `a` can fall back to on-demand machines.
    fn prices(own: &[(&str, f64, Option<f64>)], quoted: &[(&str, f64, Option<f64>)]) -> Prices {
        let (own, prices) = (table(own), table(quoted));
        let quotes = Quotes {
            prices,
            time: 7,
            ..Quotes::default()
        };
        let own = |name: &str| own.get(name).copied().unwrap_or_default();
        Prices::new(&config(), own, Some(&quotes), |name| name == "a")
    }

    fn running(nodes: &[(&str, bool)]) -> Observed {
        let node = |&(node_type, on_demand): &(&str, bool)| Node {
            node_type: node_type.into(),
            on_demand,
            ..Node::default()
        };
        Observed {
            nodes: nodes.iter().map(node).collect(),
            ..Observed::default()
        }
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
            workers: vec![role("a", 2, 9), role("b", 0, 3), role("unused", 0, 0)],
            max_workers: 6,
            ..Desired::default()
        };
        let known = [("h", 0.5, None), ("a", 1.0, Some(2.0)), ("b", 10.0, None)];
        assert_eq!(most(&prices(&known, &[]), &desired), Some(0.5 + 6.0 + 30.0));
        assert_eq!(most(&prices(&known[..2], &[]), &desired), None);
        assert_eq!(least(&prices(&known[..2], &[]), &desired), Some(2.5));
    }

    #[test]
    fn own_prices_beat_the_plugins_type_by_type() {
        let quoted = [("h", 9.0, None), ("a", 9.0, Some(4.0))];
        let nodes = running(&[("a", false), ("a", true), ("h", false)]);
        let mixed = prices(&[("a", 1.0, None)], &quoted);
        assert_eq!(
            (hourly(&mixed, &nodes), mixed.quoted_at),
            (Some(14.0), Some(7))
        );
        let own = prices(&[("a", 1.0, Some(2.0)), ("h", 0.0, None)], &quoted);
        assert_eq!((hourly(&own, &nodes), own.quoted_at), (Some(3.0), None));
    }

    #[test]
    fn a_missing_price_is_unknown_and_not_zero() {
        let prices = prices(&[("h", 1.0, None), ("a", 2.0, None)], &[]);
        assert_eq!(prices.unpriced(&config()), ["a", "b"]);
        assert_eq!(
            hourly(&prices, &running(&[("h", false), ("a", false)])),
            Some(3.0)
        );
        for unknown in [("b", false), ("a", true)] {
            assert_eq!(hourly(&prices, &running(&[("h", false), unknown])), None);
        }
        assert_eq!(hourly(&Prices::default(), &running(&[])), None);
    }
}
