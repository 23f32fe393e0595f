//! The cluster file: which hosts there are, and which node type each may be.

use std::collections::BTreeSet;

use raylift_sdk::{Cluster, Normalized};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Onprem;

/// The one node type that Ray gives a `local` cluster, for its head and its workers.
pub(crate) const RAY_NODE_TYPE: &str = "local.cluster.node";

#[derive(Deserialize, JsonSchema)]
pub struct Config {
    /// The head's address, as the workers reach it.
    pub(crate) head_ip: Option<String>,
    /// The head's address for SSH from this computer, where that is another.
    pub(crate) external_head_ip: Option<String>,
    /// The workers' addresses, for the node types that list no `hosts` of their own.
    #[serde(default)]
    pub(crate) worker_ips: Option<Vec<String>>,
    /// `HOST:PORT` of Ray's coordinator service, which lends hosts to several clusters.
    pub(crate) coordinator_address: Option<String>,
    /// Ignore `external_head_ip`.
    #[serde(default)]
    pub(crate) use_internal_ips: bool,
}

#[derive(Default, Deserialize, JsonSchema)]
pub struct NodeConfig {
    /// The hosts of this node type. Editing the list replaces no other host.
    #[serde(default)]
    pub(crate) hosts: Vec<String>,
}

/// A host that the file names.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub(crate) host: &'a str,
    /// Where SSH reaches it.
    pub(crate) address: &'a str,
    pub(crate) head: bool,
    /// The type whose list it is in, or none for the head and `worker_ips`.
    pub(crate) node_type: Option<&'a str>,
}

impl Place<'_> {
    pub(crate) fn fits(&self, cluster: &Cluster<Onprem>, head: bool, node_type: &str) -> bool {
        let has_own_hosts = cluster
            .node_types
            .get(node_type)
            .is_some_and(|found| !found.node_config.hosts.is_empty());
        self.head == head
            && (head
                || self
                    .node_type
                    .map_or(!has_own_hosts, |own| own == node_type))
    }
}

/// Each host once, the head first.
pub(crate) fn places<'a>(cluster: &'a Cluster<Onprem>) -> Vec<Place<'a>> {
    let provider = &cluster.provider;
    let external = provider
        .external_head_ip
        .as_deref()
        .filter(|_| !provider.use_internal_ips && !cluster.on_head);
    let head = provider.head_ip.as_deref().map(|host| Place {
        host,
        address: external.unwrap_or(host),
        head: true,
        node_type: None,
    });
    let worker = |host: &'a String, node_type| Place {
        host,
        address: host,
        head: false,
        node_type,
    };
    let mut places = Vec::from_iter(head);
    for (name, node_type) in &cluster.node_types {
        places.extend(
            node_type
                .node_config
                .hosts
                .iter()
                .map(|host| worker(host, Some(name.as_str()))),
        );
    }
    places.extend(
        provider
            .worker_ips
            .iter()
            .flatten()
            .map(|host| worker(host, None)),
    );
    let mut seen = BTreeSet::new();
    let is_heads_other_name =
        |place: &Place| !place.head && provider.external_head_ip.as_deref() == Some(place.host);
    places.retain(|place| !is_heads_other_name(place) && seen.insert(place.host));
    places
}

pub(crate) fn normalize(cluster: &Cluster<Onprem>) -> Normalized {
    let mut found = Normalized::default();
    let (provider, config) = (&cluster.provider, &cluster.config);
    let (min, max) = (
        config["min_workers"].as_u64(),
        config["max_workers"].as_u64(),
    );
    if provider.coordinator_address.is_some() {
        if cluster.node_types.is_empty() {
            if max.is_none() {
                found.error(
                    "/provider/coordinator_address",
                    "a cluster from a coordinator needs a limit",
                    "add a top-level `max_workers`",
                );
            }
            found.node_types = one_type(min.unwrap_or(0), max.or(min).unwrap_or(0));
        }
        return found;
    }
    if provider.head_ip.is_none() {
        found.error(
            "/provider",
            "`head_ip` is missing",
            "give `head_ip` and `worker_ips`, or a `coordinator_address`",
        );
    }
    check_hosts(cluster, &mut found);
    if !cluster.node_types.is_empty() {
        found.node_types = limits_from_hosts(cluster);
        return found;
    }
    let hosts = places(cluster).iter().filter(|place| !place.head).count() as u64;
    for (key, value) in [("min_workers", min), ("max_workers", max)] {
        if let Some(value) = value.filter(|value| *value > hosts) {
            let message =
                format!("`{key}` is {value}, but `worker_ips` has only {hosts}: using {hosts}");
            found.warning(&format!("/{key}"), message, "");
        }
    }
    let max = max.unwrap_or(hosts).min(hosts);
    found.node_types = one_type(min.unwrap_or(max).min(hosts), max);
    found
}

fn one_type(min: u64, max: u64) -> Value {
    json!({
        "available_node_types": {RAY_NODE_TYPE: {"node_config": {}, "resources": {}, "min_workers": min, "max_workers": max}},
        "head_node_type": RAY_NODE_TYPE,
        "max_workers": max,
    })
}

/// A type with its own hosts uses them all, as `worker_ips` does, unless the file sets a limit.
fn limits_from_hosts(cluster: &Cluster<Onprem>) -> Value {
    let places = places(cluster);
    let mut types = json!({});
    for name in cluster.node_types.keys() {
        let hosts = places
            .iter()
            .filter(|place| place.node_type == Some(name))
            .count() as u64;
        if hosts > 0 {
            let max = cluster.config["available_node_types"][name]["max_workers"]
                .as_u64()
                .unwrap_or(hosts);
            types[name] = json!({"min_workers": max.min(hosts), "max_workers": hosts});
        }
    }
    json!({"available_node_types": types})
}

fn check_hosts(cluster: &Cluster<Onprem>, found: &mut Normalized) {
    let provider = &cluster.provider;
    let mut named = Vec::from_iter(
        provider
            .head_ip
            .iter()
            .map(|host| ("/provider/head_ip".to_owned(), host)),
    );
    let mut list = |path: String, hosts| {
        let hosts: &Vec<String> = hosts;
        named.extend(
            hosts
                .iter()
                .enumerate()
                .map(|(index, host)| (format!("{path}/{index}"), host)),
        );
    };
    for (name, node_type) in &cluster.node_types {
        let name = name.replace('~', "~0").replace('/', "~1");
        list(
            format!("/available_node_types/{name}/node_config/hosts"),
            &node_type.node_config.hosts,
        );
    }
    if let Some(hosts) = &provider.worker_ips {
        list("/provider/worker_ips".into(), hosts);
    }
    let mut seen = BTreeSet::new();
    for (path, host) in named {
        let plain = host
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || ".-_:".contains(c));
        if host.is_empty() || host.starts_with('-') || !plain || host.matches(':').count() == 1 {
            let hint = "the user and the port belong in `auth.ssh_user` and `auth.ssh_port`";
            found.error(
                &path,
                format!("`{host}` is not a host name or an IP address"),
                hint,
            );
        } else if !seen.insert(host) {
            found.warning(
                &path,
                format!("`{host}` is listed twice, and can be only one node"),
                "remove it here",
            );
        }
    }
}
