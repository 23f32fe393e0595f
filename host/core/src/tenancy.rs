//! What a server's operator allows a tenant, and how clusters count against that.

use std::collections::BTreeMap;
use std::ops::{Add, Mul};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::budget::Budget;
use crate::config::Config;
use crate::cost::Quotes;
use crate::grants::Allowance;
use crate::manifest::Manifest;
use crate::scale::ACCELERATORS;

/// The most that a tenant may upload, or receive over one WebSocket.
pub const MAX_UPLOAD_BYTES: u64 = 512 << 20;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    pub allow: Allowance,
    pub limits: Limits,
    /// The first that fits a node type is its price.
    pub prices: Vec<Price>,
    #[serde(skip_serializing_if = "is_default")]
    pub budget: Budget,
    /// For each user and each service account.
    #[serde(skip_serializing_if = "is_default")]
    pub per_user: UserLimits,
    /// By name. Each key that is given replaces that of `per_user`.
    #[serde(skip_serializing_if = "is_default")]
    pub users: BTreeMap<String, UserLimits>,
    /// A member cannot change a colleague's cluster, even with `--adopt`.
    #[serde(skip_serializing_if = "is_default")]
    pub forbid_adopt: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// One that is null does not apply.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UserLimits {
    pub clusters: Option<u32>,
    pub nodes: Option<u32>,
    pub cpus: Option<u32>,
    pub accelerators: Option<u32>,
    pub hourly: Option<f64>,
    /// The user's own budget.
    pub monthly: Option<f64>,
}

/// Of the first five, one that is null does not apply.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub clusters: Option<u32>,
    pub nodes: Option<u32>,
    pub cpus: Option<u32>,
    pub accelerators: Option<u32>,
    /// By the operator's prices, and else by those that a built-in plugin looks up.
    pub hourly: Option<f64>,
    pub requests_per_second: u32,
    /// More of them at once wait for their turn.
    pub plugin_calls: u16,
    /// For all the mounted files together.
    pub upload_mib: u32,
}

impl Default for Limits {
    fn default() -> Self {
        let (clusters, nodes, cpus, accelerators, hourly) = Default::default();
        Self {
            clusters,
            nodes,
            cpus,
            accelerators,
            hourly,
            requests_per_second: 50,
            plugin_calls: 32,
            upload_mib: 2048,
        }
    }
}

/// What the operator knows of one kind of machine. It counts as no smaller than this, whatever a file says.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Price {
    /// Null for any.
    pub provider: Option<String>,
    /// Keys that a node type's `node_config` must have, with these values. One that is null it must not have.
    pub node_config: Map<String, Value>,
    pub hourly: f64,
    pub cpus: Option<u32>,
    pub accelerators: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "TenantUsage")]
pub struct Usage {
    #[serde(serialize_with = "whole")]
    #[schemars(with = "u64")]
    pub clusters: f64,
    #[serde(serialize_with = "whole")]
    #[schemars(with = "u64")]
    pub nodes: f64,
    pub cpus: f64,
    pub accelerators: f64,
    pub hourly: f64,
    /// The nodes that `hourly` leaves out, since they have no price.
    #[serde(default, serialize_with = "whole")]
    #[schemars(with = "u64")]
    pub unpriced_nodes: f64,
}

/// The amounts are added up alike, but some of them are counts.
fn whole<S: serde::Serializer>(count: &f64, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_u64(*count as u64)
}

impl Usage {
    pub const CLUSTER: Self = Self {
        clusters: 1.0,
        nodes: 0.0,
        cpus: 0.0,
        accelerators: 0.0,
        hourly: 0.0,
        unpriced_nodes: 0.0,
    };
    /// One of which nothing more is known.
    pub const NODE: Self = Self {
        clusters: 0.0,
        nodes: 1.0,
        unpriced_nodes: 1.0,
        ..Self::CLUSTER
    };
    pub const NAMES: [&str; 5] = ["clusters", "nodes", "cpus", "accelerators", "hourly"];

    /// Those that can have a limit.
    pub fn amounts(self) -> [f64; 5] {
        [
            self.clusters,
            self.nodes,
            self.cpus,
            self.accelerators,
            self.hourly,
        ]
    }

    fn combine(self, other: Self, operation: impl Fn(f64, f64) -> f64) -> Self {
        // Rounded, so that three machines at 0.1 fit a limit of 0.3.
        let both = |one, other| (operation(one, other).min(1e15) * 1e6).round() / 1e6;
        Self {
            clusters: both(self.clusters, other.clusters),
            nodes: both(self.nodes, other.nodes),
            cpus: both(self.cpus, other.cpus),
            accelerators: both(self.accelerators, other.accelerators),
            hourly: both(self.hourly, other.hourly),
            unpriced_nodes: both(self.unpriced_nodes, other.unpriced_nodes),
        }
    }

    /// One machine's, in millionths, within the 63 characters of a tag.
    pub fn to_tag(self) -> String {
        let parts: Vec<_> = self.amounts()[1..]
            .iter()
            .map(|amount| ((amount * 1e6).round().min(1e15 - 1.0) as u64).to_string())
            .collect();
        parts.join("-")
    }

    pub fn from_tag(tag: &str) -> Option<Self> {
        let parts: Vec<u64> = tag
            .split('-')
            .map(|part| part.parse().ok())
            .collect::<Option<_>>()?;
        let [nodes, cpus, accelerators, hourly] = <[u64; 4]>::try_from(parts)
            .ok()?
            .map(|part| part as f64 / 1e6);
        Some(Self {
            nodes,
            cpus,
            accelerators,
            hourly,
            ..Self::default()
        })
    }

    #[must_use]
    pub fn max(self, other: Self) -> Self {
        self.combine(other, f64::max)
    }

    #[must_use]
    pub fn min(self, other: Self) -> Self {
        self.combine(other, f64::min)
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, f64::add)
    }
}

impl Mul<u32> for Usage {
    type Output = Self;

    fn mul(self, count: u32) -> Self {
        self.combine(self, |amount, _| amount * f64::from(count))
    }
}

impl Limits {
    /// In the order of [`Usage::NAMES`].
    pub fn amounts(&self) -> [Option<f64>; 5] {
        let [clusters, nodes, cpus, accelerators] =
            [self.clusters, self.nodes, self.cpus, self.accelerators]
                .map(|limit| limit.map(f64::from));
        [clusters, nodes, cpus, accelerators, self.hourly]
    }

    /// Whether a cluster that has `held` may have `wanted`. What does not grow is never refused.
    pub fn check(&self, others: Usage, held: Usage, wanted: Usage) -> Result<(), String> {
        check_growth(
            "the tenant's",
            self.amounts(),
            others + held,
            others + wanted,
        )
    }
}

fn check_growth(
    whose: &str,
    limits: [Option<f64>; 5],
    now: Usage,
    then: Usage,
) -> Result<(), String> {
    let (now, then) = (now.amounts(), then.amounts());
    let passes =
        |at: &usize| then[*at] > now[*at] && limits[*at].is_some_and(|limit| then[*at] > limit);
    let Some(at) = (0..now.len()).find(passes) else {
        return Ok(());
    };
    let (name, limit) = (Usage::NAMES[at], limits[at].unwrap_or_default());
    Err(format!(
        "{whose} limit on `{name}` is {limit}, with {} in use, and this would make it {}",
        now[at], then[at]
    ))
}

impl UserLimits {
    /// In the order of [`Usage::NAMES`].
    pub fn amounts(&self) -> [Option<f64>; 5] {
        let Self {
            clusters,
            nodes,
            cpus,
            accelerators,
            hourly,
            ..
        } = *self;
        Limits {
            clusters,
            nodes,
            cpus,
            accelerators,
            hourly,
            ..Limits::default()
        }
        .amounts()
    }

    /// As [`Limits::check`], for the clusters of one user.
    pub fn check(
        &self,
        user: &str,
        others: Usage,
        held: Usage,
        wanted: Usage,
    ) -> Result<(), String> {
        check_growth(
            &format!("for `{user}` the"),
            self.amounts(),
            others + held,
            others + wanted,
        )
    }
}

impl Policy {
    pub fn limits_of(&self, user: &str) -> UserLimits {
        let in_any_case = || {
            self.users
                .iter()
                .find(|(name, _)| name.to_lowercase() == user)
                .map(|(_, limits)| limits)
        };
        let (own, all) = (
            self.users
                .get(user)
                .or_else(in_any_case)
                .copied()
                .unwrap_or_default(),
            self.per_user,
        );
        UserLimits {
            clusters: own.clusters.or(all.clusters),
            nodes: own.nodes.or(all.nodes),
            cpus: own.cpus.or(all.cpus),
            accelerators: own.accelerators.or(all.accelerators),
            hourly: own.hourly.or(all.hourly),
            monthly: own.monthly.or(all.monthly),
        }
    }

    fn user_limits(&self) -> impl Iterator<Item = &UserLimits> {
        self.users.values().chain([&self.per_user])
    }

    pub fn has_budget(&self) -> bool {
        self.budget.monthly.is_some() || self.user_limits().any(|limits| limits.monthly.is_some())
    }

    /// Whether the tenant or any user is limited in one of [`Usage::NAMES`]. A budget needs prices, as `hourly` does.
    pub fn has_limit_on(&self, name: &str) -> bool {
        let mut all = self
            .user_limits()
            .map(UserLimits::amounts)
            .chain([self.limits.amounts()]);
        all.any(|amounts| {
            Usage::NAMES
                .iter()
                .zip(amounts)
                .any(|(known, limit)| *known == name && limit.is_some())
        }) || (name == "hourly" && self.has_budget())
    }

    /// The first limit that depends on how large a cluster is.
    pub fn limit_on_size(&self) -> Option<&'static str> {
        Usage::NAMES
            .into_iter()
            .skip(1)
            .find(|name| self.has_limit_on(name))
    }

    pub fn check(&self) -> Result<(), String> {
        if self.limits.requests_per_second == 0 || self.limits.plugin_calls == 0 {
            return Err("`requests_per_second` and `plugin_calls` must be at least 1".into());
        }
        let mut amounts = self
            .prices
            .iter()
            .map(|price| price.hourly)
            .chain(
                self.user_limits()
                    .flat_map(|limits| [limits.hourly, limits.monthly])
                    .flatten(),
            )
            .chain(self.budget.monthly)
            .chain(self.limits.hourly);
        if !(0.0..=1.0).contains(&self.budget.warn_at) {
            return Err("`budget.warn_at` is a share from 0 to 1, such as 0.8".into());
        }
        amounts
            .all(|amount| (0.0..=1e12).contains(&amount))
            .then_some(())
            .ok_or("`hourly` and `monthly` must be from 0 to 1e12".into())
    }

    fn price(&self, provider: &Manifest, config: &Config, node_type: &str) -> Option<&Price> {
        let of_type = config.available_node_types.get(node_type)?;
        self.prices.iter().find(|price| {
            price
                .provider
                .as_ref()
                .is_none_or(|name| provider.names().any(|own| own == name))
                && price.node_config.iter().all(|(key, value)| {
                    of_type.node_config.get(key).unwrap_or(&Value::Null) == value
                })
        })
    }

    /// The operator's price of a node type. An entry that gives only a size has none.
    pub fn hourly(&self, provider: &Manifest, config: &Config, node_type: &str) -> Option<f64> {
        Some(self.price(provider, config, node_type)?.hourly).filter(|hourly| *hourly > 0.0)
    }

    /// One machine of a type. It fails where a limit cannot tell how much that is.
    pub fn size(
        &self,
        provider: &Manifest,
        config: &Config,
        quotes: Option<&Quotes>,
        node_type: &str,
    ) -> Result<Usage, String> {
        if !config.available_node_types.contains_key(node_type) {
            return Ok(Usage::NODE);
        }
        let price = self.price(provider, config, node_type);
        let quoted = || quotes?.highest(node_type);
        let hourly = self.hourly(provider, config, node_type).or_else(quoted);
        let hosts = config.offer(node_type).hosts;
        let declared = |names: &[&str]| {
            let amounts = hosts
                .iter()
                .flat_map(|computer| names.iter().filter_map(|name| computer.get(*name)));
            amounts.map(|amount| amount.max(0.0)).reduce(f64::add)
        };
        let cpus = declared(&["CPU"])
            .into_iter()
            .chain(price.and_then(|price| price.cpus).map(f64::from))
            .reduce(f64::max);
        let by_table = [
            ("hourly", self.has_limit_on("hourly") && hourly.is_none()),
            ("cpus", self.has_limit_on("cpus") && !self.prices.is_empty()),
            (
                "accelerators",
                self.has_limit_on("accelerators") && !self.prices.is_empty(),
            ),
        ];
        if let Some((limit, _)) = by_table
            .into_iter()
            .find(|(_, applies)| *applies && price.is_none())
        {
            return Err(format!(
                "the tenant has a limit on `{limit}`, and the operator has no price for `{node_type}`"
            ));
        } else if self.has_limit_on("cpus") && cpus.is_none() {
            return Err(format!(
                "the tenant has a limit on `cpus`, so `{node_type}` needs `resources.CPU`"
            ));
        }
        Ok(Usage {
            clusters: 0.0,
            nodes: hosts.len() as f64,
            cpus: cpus.unwrap_or(0.0),
            accelerators: declared(&ACCELERATORS)
                .unwrap_or(0.0)
                .max(price.map_or(0.0, |price| price.accelerators.into())),
            hourly: hourly.unwrap_or_default(),
            unpriced_nodes: if hourly.is_none() {
                hosts.len() as f64
            } else {
                0.0
            },
        })
    }

    /// A managed cluster at its largest. Not every platform keeps to the total `max_workers`, so each type counts in full.
    pub fn most(&self, provider: &Manifest, config: &Config) -> Result<Usage, String> {
        config
            .available_node_types
            .iter()
            .try_fold(Usage::CLUSTER, |total, (name, of_type)| {
                match of_type
                    .max_workers
                    .saturating_add((*name == config.head_node_type).into())
                {
                    0 => Ok(total),
                    count => Ok(total + self.size(provider, config, None, name)? * count),
                }
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Draft, Overrides};

    fn provider() -> Manifest {
        Manifest::parse(b"{name: a, version: 1.0.0, aliases: [old]}").unwrap()
    }

    fn config(types: &str) -> Config {
        let file =
            format!("{{provider: {{type: a}}, head_node_type: h, available_node_types: {types}}}");
        let mut draft = Draft::parse(file.as_bytes(), &Overrides::default(), &|_| None).unwrap();
        draft.merge(&provider());
        draft.finish().config.unwrap()
    }

    #[test]
    fn a_file_cannot_make_a_machine_count_as_smaller_than_the_operator_knows_it() {
        let policy = "{limits: {hourly: 0.3, cpus: 99}, prices: [{provider: old, node_config: {size: big}, hourly: 0.1, cpus: 8, accelerators: 1}]}";
        let policy: Policy = crate::yaml::from_bytes(policy.as_bytes()).unwrap();
        let big = "node_config: {size: big}";
        let config = config(&format!(
            "{{h: {{{big}, resources: {{CPU: 0}}, max_workers: 0}}, w: {{{big}, resources: {{CPU: 9, TPU: 4}}, max_workers: 2}}, x: {{max_workers: 0}}}}"
        ));
        let most = policy.most(&provider(), &config).unwrap();
        assert_eq!(most.amounts(), [1.0, 3.0, 26.0, 9.0, 0.3]);
        assert!(
            policy
                .size(&provider(), &config, None, "x")
                .unwrap_err()
                .contains("no price for `x`")
        );
        assert_eq!(
            Usage::from_tag(&most.to_tag()),
            Some(Usage {
                clusters: 0.0,
                ..most
            })
        );
        let strict = "{limits: {accelerators: 9}, prices: [{node_config: {size: null}}]}";
        let strict: Policy = crate::yaml::from_bytes(strict.as_bytes()).unwrap();
        assert!(
            strict.size(&provider(), &config, None, "x").is_ok()
                && strict.size(&provider(), &config, None, "w").is_err()
        );

        let none = Usage::default();
        assert_eq!(policy.limits.check(none, none, most), Ok(()));
        assert_eq!(
            policy.limits.check(most, most, most),
            Ok(()),
            "a lowered limit refuses only growth"
        );
        let refusal =
            "the tenant's limit on `hourly` is 0.3, with 0.3 in use, and this would make it 0.6";
        assert_eq!(policy.limits.check(most, none, most).unwrap_err(), refusal);
    }

    #[test]
    fn a_users_own_limits_replace_only_the_keys_that_they_give() {
        let policy = "{per_user: {nodes: 2, clusters: 1}, users: {CI: {nodes: 8, monthly: 5}}}";
        let policy: Policy = crate::yaml::from_bytes(policy.as_bytes()).unwrap();
        let limits = |user| policy.limits_of(user).amounts()[..2].to_vec();
        assert_eq!(
            [limits("ci"), limits("other")],
            [[Some(1.0), Some(8.0)], [Some(1.0), Some(2.0)]]
        );
        let unpriced = policy.size(&provider(), &config("{h: {}}"), None, "h");
        assert!(
            unpriced.unwrap_err().contains("no price for `h`"),
            "it would spend no budget"
        );
    }

    #[test]
    fn the_internet_has_no_private_or_metadata_address() {
        let allowance: Allowance =
            crate::yaml::from_bytes(b"{internet: true, networks: [10.1.0.0/16, 10.2.0.2]}")
                .unwrap();
        assert!(allowance.admits("10.2.0.2".parse().unwrap()));
        let admitted = [
            "8.8.8.8",
            "::ffff:10.1.0.1",
            "10.2.0.1",
            "127.0.0.1",
            "169.254.169.254",
            "::",
        ]
        .map(|text| allowance.admits(text.parse().unwrap()));
        assert_eq!(admitted, [true, true, false, false, false, false]);
    }
}
