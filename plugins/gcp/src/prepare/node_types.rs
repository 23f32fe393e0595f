//! What the plugin adds to each node type: its network, its zones and its accelerators.

use raylift_sdk::http::Request;
use raylift_sdk::{Cluster, Error, ErrorKind, Level, Result};
use serde_json::{Value, json};

use crate::Gcp;
use crate::api::{Api, items, last_part, text};
use crate::config::ON_DEMAND;
use crate::config::{self, NodeConfig};
use crate::private::ChosenSubnet;
use crate::tpu::Slice;

/// A template has a network of its own.
fn has_network(node: &NodeConfig) -> bool {
    let keys: &[&str] = if config::is_tpu(node) {
        &["networkConfig", "networkConfigs"]
    } else {
        &["networkInterfaces", "sourceInstanceTemplate"]
    };
    keys.iter().any(|key| node.contains_key(*key))
}

pub(super) fn needs_subnet(cluster: &Cluster<Gcp>) -> bool {
    !cluster
        .node_types
        .values()
        .all(|node_type| has_network(&node_type.node_config))
}

/// The default network's, or else the first that machines can use. `first` is the first page of `list`.
pub(super) fn subnet(
    api: &Api,
    cluster: &Cluster<Gcp>,
    list: Request,
    first: Value,
) -> Result<ChosenSubnet> {
    let more = Some(text(&first["nextPageToken"])).filter(|token| !token.is_empty());
    let mut pages = more.map_or(Ok(Vec::new()), |_| api.lists(&[list]).remove(0))?;
    pages.push(first);
    let usable = pages.iter().flat_map(|page| items(&page["items"]));
    let usable: Vec<_> = usable
        .filter(|subnet| {
            matches!(
                text(&subnet["purpose"]),
                "" | "PRIVATE" | "PRIVATE_RFC_1918"
            )
        })
        .collect();
    let hint =
        "give `networkInterfaces` for each instance type, and `networkConfig` for each TPU type";
    let chosen = usable
        .iter()
        .find(|subnet| last_part(&subnet["network"]) == "default")
        .or(usable.first());
    let chosen = chosen.ok_or_else(|| {
        Error::new(
            ErrorKind::InvalidConfig,
            "the project has no subnet in this region",
        )
        .hint(hint)
    })?;
    if last_part(&chosen["network"]) != "default" {
        let name = text(&chosen["name"]);
        api.host.log(
            Level::Warning,
            &format!("there is no default network here, so the subnet `{name}` is used; to choose, {hint}"),
        );
    }
    let node_types = cluster
        .node_types
        .iter()
        .filter(|(_, node_type)| !has_network(&node_type.node_config));
    Ok(ChosenSubnet {
        link: text(&chosen["selfLink"]).to_owned(),
        network: last_part(&chosen["network"]).to_owned(),
        node_types: node_types.map(|(name, _)| name.clone()).collect(),
    })
}

/// Those that are attached, or that come with the machine type.
pub(crate) fn gpus(node: &NodeConfig) -> u64 {
    let count = |accelerator: &Value| {
        accelerator["acceleratorCount"]
            .as_u64()
            .or_else(|| text(&accelerator["acceleratorCount"]).parse().ok())
    };
    let attached: u64 = node
        .get("guestAccelerators")
        .map_or(&[][..], items)
        .iter()
        .filter_map(count)
        .sum();
    let built_in = match node
        .get("machineType")
        .map_or("", last_part)
        .split('-')
        .collect::<Vec<_>>()[..]
    {
        [series, _, size, ..] if series.starts_with('a') => size
            .strip_suffix('g')
            .and_then(|count| count.parse().ok())
            .unwrap_or(0),
        ["g2", _, "24"] => 2,
        ["g2", _, "48"] => 4,
        ["g2", _, "96"] => 8,
        ["g2", ..] => 1,
        _ => 0,
    };
    attached.max(built_in)
}

pub(super) fn patches(cluster: &Cluster<Gcp>, subnet: Option<&str>) -> Value {
    let mut patches = json!({});
    for (name, node_type) in &cluster.node_types {
        let (node, patch) = (&node_type.node_config, &mut patches[name]);
        let zones = cluster.provider.zones();
        let on_demand = zones.iter().filter(|_| config::falls_back(cluster, node));
        patch["zones"] = zones
            .iter()
            .map(|zone| (*zone).to_owned())
            .chain(on_demand.map(|zone| format!("{zone}{ON_DEMAND}")))
            .collect();
        match subnet.filter(|_| !has_network(node)) {
            Some(subnet) if config::is_tpu(node) => {
                patch["node_config"] = json!({"networkConfig": {"subnetwork": subnet}})
            }
            Some(subnet) => {
                let external = json!({"name": "External NAT", "type": "ONE_TO_ONE_NAT"});
                patch["node_config"] = json!({"networkInterfaces": [{"subnetwork": subnet, "accessConfigs": [external]}]});
            }
            None => {}
        }
        if let (true, Ok(slice)) = (config::is_tpu(node), Slice::of(node)) {
            patch["resources"] = json!({"TPU": slice.chips_per_host});
            patch["host_resources"] = (0..slice.hosts)
                .map(|index| json!({slice.head_resource(): u8::from(index == 0)}))
                .collect();
        } else if gpus(node) > 0 && !node_type.resources.contains_key("GPU") {
            // Only for the controller. Ray itself counts the GPUs that work.
            patch["host_resources"] = json!([{"GPU": gpus(node)}]);
        }
    }
    patches
}
