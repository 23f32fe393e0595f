//! Whether the firewall lets in SSH, and Ray's traffic between the nodes.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use raylift_sdk::{Check, Cluster};
use serde_json::Value;

use super::{problem, unchecked};
use crate::Gcp;
use crate::api::{Api, Failure, items, last_part, part_after, text};
use crate::config::{self, NodeConfig};
use crate::prepare::subnet;

/// IAP's tunnels come from these addresses.
const IAP: &str = "35.235.240.0/20";
/// The GCS, the object manager, the ends of the workers' range, and one that the system may choose.
const RAY_PORTS: [u16; 5] = [6379, 8076, 10002, 19999, 45000];

#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Range(&'a str),
    /// The other machines, in this range.
    Nodes(&'a str),
    /// The user's own address is not known, so a rule for any range that could hold it will do.
    User {
        is_inside: bool,
    },
}

/// The network tags and service accounts by which rules choose a machine.
pub(crate) struct Target(pub(crate) Vec<Value>);

fn range(text: &str) -> Option<(Ipv4Addr, u32)> {
    let (address, bits) = text.split_once('/').unwrap_or((text, "32"));
    Some((
        address.parse().ok()?,
        bits.parse().ok().filter(|bits| *bits <= 32)?,
    ))
}

fn contains(outer: &str, inner: &str) -> bool {
    range(outer)
        .zip(range(inner))
        .is_some_and(|((outer, bits), (inner, own))| {
            bits <= own && u64::from(outer.to_bits() ^ inner.to_bits()) >> (32 - bits) == 0
        })
}

fn has_port(protocols: &Value, port: u16) -> bool {
    items(protocols).iter().any(|one| {
        let protocol = one["IPProtocol"]
            .as_str()
            .unwrap_or(text(&one["ipProtocol"]));
        let holds = |ports: &Value| {
            let (first, last) = text(ports)
                .split_once('-')
                .unwrap_or((text(ports), text(ports)));
            first.parse().is_ok_and(|first: u16| first <= port)
                && last.parse().is_ok_and(|last: u16| port <= last)
        };
        let ports = items(&one["ports"]);
        ["all", "tcp", "6"].contains(&protocol) && (ports.is_empty() || ports.iter().any(holds))
    })
}

impl Source<'_> {
    fn is_in(self, ranges: &Value, allows: bool) -> bool {
        items(ranges).iter().map(text).any(|given| match self {
            Self::Range(own) | Self::Nodes(own) => contains(given, own),
            Self::User { .. } if !allows => given == "0.0.0.0/0",
            Self::User { is_inside } => {
                given != IAP
                    && range(given).is_some_and(|(address, _)| is_inside || !address.is_private())
            }
        })
    }
}

impl Target {
    fn of(cluster: &Cluster<Gcp>, name: &str, node: &NodeConfig) -> Self {
        let node = Value::from(node.clone());
        let tags = [&node["tags"]["items"], &node["tags"]]
            .into_iter()
            .flat_map(items);
        let role = if name == config::head_type(cluster) {
            "head_account"
        } else {
            "worker_account"
        };
        let accounts = [&node["serviceAccounts"][0]["email"], &cluster.data[role]];
        Self(tags.chain(accounts).cloned().collect())
    }

    fn is_named(&self, rule: &Value, keys: [&str; 2]) -> Option<bool> {
        let mut names = keys
            .into_iter()
            .flat_map(|key| items(&rule[key]))
            .peekable();
        names.peek()?;
        Some(names.any(|name| self.0.contains(name)))
    }

    /// Whether the first rule that applies allows the traffic. None where no rule decides.
    fn decide(&self, rules: &Value, source: Source, port: u16) -> Option<bool> {
        let mut rules: Vec<_> = items(rules).iter().collect();
        rules.retain(|rule| {
            rule["disabled"] != true
                && rule["direction"] != "EGRESS"
                && self.is_named(rule, ["targetTags", "targetServiceAccounts"]) != Some(false)
        });
        // Of two rules with one priority, the one that denies comes first.
        rules.sort_by_key(|rule| {
            (
                rule["priority"].as_u64().unwrap_or(1000),
                rule["denied"].is_null(),
            )
        });
        let applying = rules.into_iter().find_map(|rule| {
            let (verdict, protocols, ranges) = match rule["action"].as_str() {
                Some(action) => (
                    (action != "goto_next").then_some(action != "deny"),
                    &rule["match"]["layer4Configs"],
                    &rule["match"]["srcIpRanges"],
                ),
                None if rule["denied"].is_null() => {
                    (Some(true), &rule["allowed"], &rule["sourceRanges"])
                }
                None => (Some(false), &rule["denied"], &rule["sourceRanges"]),
            };
            let by_name = matches!(source, Source::Nodes(_))
                && self.is_named(rule, ["sourceTags", "sourceServiceAccounts"]) == Some(true);
            (has_port(protocols, port) && (by_name || source.is_in(ranges, verdict != Some(false))))
                .then_some(verdict)
        });
        applying.flatten()
    }

    /// The organisation's policies come first, then the network's rules, and then its own policies.
    pub(crate) fn is_reached(&self, effective: &Value, source: Source, port: u16) -> bool {
        let policies = |of_organisation: bool| {
            let all = items(&effective["firewallPolicys"]).iter();
            all.filter(move |policy| (policy["type"] == "HIERARCHY") == of_organisation)
                .map(|policy| &policy["rules"])
        };
        let mut layers = policies(true)
            .chain([&effective["firewalls"]])
            .chain(policies(false));
        layers
            .find_map(|rules| self.decide(rules, source, port))
            .unwrap_or(false)
    }
}

fn of_subnet(api: &Api, cluster: &Cluster<Gcp>, link: &str) -> Result<[Check; 2], Failure> {
    let subnet = api.one(subnet::request(api, cluster, "GET", link, None))?;
    let (network, own_range) = (last_part(&subnet["network"]), text(&subnet["ipCidrRange"]));
    let project = part_after(text(&subnet["network"]), "projects").unwrap_or(api.project);
    let rules = api.one(api.in_project(project).compute(
        "GET",
        &["global", "networks", network, "getEffectiveFirewalls"],
    ))?;
    let is_open = |source, ports: &[u16]| {
        cluster.node_types.iter().all(|(name, node_type)| {
            let target = Target::of(cluster, name, &node_type.node_config);
            ports
                .iter()
                .all(|port| target.is_reached(&rules, source, *port))
        })
    };
    let check = |subject, is_open: bool, what: &str, rule: &str, allow: &str, range: &str| {
        Check::new(
            subject,
            match is_open {
                true => Ok(format!("the network `{network}` allows {what}")),
                false => problem(
                    format!("the firewall of the network `{network}` does not allow {what}"),
                    format!(
                        "run `gcloud compute firewall-rules create {network}-{rule} --project {project} --network {network} --allow {allow} --source-ranges {range}`"
                    ),
                ),
            },
        )
    };
    let port = cluster.config["auth"]["ssh_port"].as_u64().unwrap_or(22) as u16;
    let is_inside =
        cluster.provider.is_private() || cluster.config["auth"]["ssh_proxy_command"].is_string();
    let (source, what, rule, range) = match cluster.provider.use_iap {
        true => (Source::Range(IAP), "SSH from IAP", "allow-iap-ssh", IAP),
        false => (
            Source::User { is_inside },
            "SSH from outside",
            "allow-ssh",
            "YOUR_ADDRESS/32",
        ),
    };
    let has_ssh = is_open(source, &[port]) || (is_inside && is_open(Source::Range(IAP), &[port]));
    let between = is_open(
        Source::Nodes(own_range),
        &[&RAY_PORTS[..], &[port]].concat(),
    );
    Ok([
        check(
            "firewall for SSH",
            has_ssh,
            what,
            rule,
            &format!("tcp:{port}"),
            range,
        ),
        check(
            "firewall for Ray",
            between,
            "traffic between the nodes",
            "allow-ray",
            "tcp",
            own_range,
        ),
    ])
}

pub(super) fn checks(api: &Api, cluster: &Cluster<Gcp>, subnets: &BTreeSet<String>) -> Vec<Check> {
    if subnets.is_empty() {
        let unknown = problem(
            "this cannot be checked, since no node type names its subnet".into(),
            "add `subnetwork` to `networkInterfaces`".into(),
        );
        return vec![Check::new("firewall", unknown).only_warns()];
    }
    let check = |link: &String| {
        of_subnet(api, cluster, link)
            .map_or_else(|failure| vec![unchecked("firewall", failure)], Vec::from)
    };
    subnets.iter().flat_map(check).collect()
}
