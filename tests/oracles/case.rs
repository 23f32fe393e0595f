//! A case of `scheduler.py`, as the planner takes it.

use std::time::Duration;

use raylift_core::plan::{Desired, Goal, MachineState, Node, NodeRole, Observed, Presence};
use raylift_core::scale::{Demand, HostResources, Offer};
use serde::de::DeserializeOwned;
use serde_json::Value;

fn read<T: DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).expect("the case is well formed")
}

pub(crate) fn situation(case: &Value) -> (Desired, Observed, Demand) {
    let role = |(name, spec): (&String, &Value)| NodeRole {
        node_type: name.clone(),
        min: read(&spec["min"]),
        max: read(&spec["max"]),
        offer: Offer {
            hosts: vec![read(&spec["resources"])],
            labels: read(&spec["labels"]),
            idle_timeout: Duration::MAX,
            priority: 0,
        },
        ..NodeRole::default()
    };
    let desired = Desired {
        goal: Goal::Autoscale,
        workers: case["types"]
            .as_object()
            .into_iter()
            .flatten()
            .map(role)
            .collect(),
        max_workers: read(&case["max_workers"]),
        expects_ray: true,
        // Ray applies this limit after its scheduler.
        upscaling_speed: 1e6,
        ..Desired::default()
    };
    let mut demand: Demand = read(&case["demand"]);
    let mut nodes = vec![Node {
        id: "head".into(),
        head: true,
        ray: Presence::Alive,
        ..Node::default()
    }];
    demand
        .hosts
        .insert("head".into(), vec![HostResources::default()]);
    for (node, slot) in case["nodes"].as_array().into_iter().flatten().zip(1..) {
        let (id, node_type) = (format!("i-{slot}"), read::<String>(&node["type"]));
        let (spec, mut state) = (
            &case["types"][&node_type],
            (MachineState::Pending, Presence::Missing),
        );
        if !node["available"].is_null() {
            let (total, available, labels) = (
                read(&spec["resources"]),
                read(&node["available"]),
                read(&spec["labels"]),
            );
            demand.hosts.insert(
                id.clone(),
                vec![HostResources {
                    total,
                    available,
                    labels,
                    ..HostResources::default()
                }],
            );
            state = (MachineState::Running, Presence::Alive);
        }
        nodes.push(Node {
            name: id.clone(),
            id,
            node_type,
            slot,
            state: state.0,
            ray: state.1,
            ..Node::default()
        });
    }
    (
        desired,
        Observed {
            nodes,
            ..Observed::default()
        },
        demand,
    )
}
