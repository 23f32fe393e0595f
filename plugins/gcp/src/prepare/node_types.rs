//! What the plugin adds to each node type: its network, its zones and its accelerators.

use raylift_sdk::Cluster;
use serde_json::{Value, json};

use super::subnet::has_network;
use crate::Gcp;
use crate::api::{items, last_part, text};
use crate::config::{self, NodeConfig, ON_DEMAND};
use crate::tpu::Slice;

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
        ["g2", ..] | ["g4", _, "48"] => 1,
        ["g4", _, "96"] => 2,
        ["g4", _, "192"] => 4,
        ["g4", _, "384"] => 8,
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
