//! Prints the milliseconds that one plan takes for this many nodes. `cargo xtask bench plan` runs it.

#![allow(clippy::disallowed_methods, reason = "it measures the core")]

use std::time::Instant;

use raylift_core::digests::StepDigests;
use raylift_core::plan::{
    Desired, Goal, MachineState, Node, NodeRole, Observed, Presence, Restart, plan,
};

#[allow(clippy::print_stdout, reason = "it is a command")]
fn main() {
    let count: u32 = std::env::args()
        .nth(1)
        .and_then(|count| count.parse().ok())
        .expect("give a number of nodes");
    let digest = || "0123456789abcdef0123".to_owned();
    let digests = StepDigests {
        launch: digest(),
        files: digest(),
        container: digest(),
        setup: digest(),
        start: digest(),
    };
    let role = |node_type: String| NodeRole {
        node_type,
        min: count / 10,
        max: count / 10,
        digests: digests.clone(),
        ..NodeRole::default()
    };
    let goal = Goal::Up {
        restart: Restart::AsNeeded,
        rerun_setup: false,
    };
    let workers = (0..10).map(|index| role(format!("type{index}"))).collect();
    let desired = Desired {
        goal,
        head: role("type0".into()),
        workers,
        max_workers: count,
        expects_ray: true,
        ..Desired::default()
    };

    // In no order, with a tenth each missing, failed and out of date.
    let node = |index: u32| {
        let (name, node_type) = (format!("node{index}"), format!("type{}", index % 10));
        let mut node = Node {
            id: name.clone(),
            name,
            head: index == 0,
            node_type,
            slot: index / 10 + 1,
            applied: digests.clone(),
            ray: Presence::Alive,
            ..Node::default()
        };
        match node.slot % 10 {
            2 => return None,
            3 => node.state = MachineState::Failed,
            4 => node.applied.setup = "old".into(),
            _ => {}
        }
        Some(node)
    };
    let mut observed = Observed {
        nodes: (0..count).filter_map(node).collect(),
        ..Observed::default()
    };
    fastrand::Rng::with_seed(1).shuffle(&mut observed.nodes);

    let start = Instant::now();
    let lines = plan(&desired, &observed, None).lines();
    let elapsed = start.elapsed();
    assert!(lines.iter().map(|line| line.count).sum::<usize>() >= count as usize * 3 / 10);
    println!("{}", elapsed.as_secs_f64() * 1e3);
}
