//! The autoscaler's plan for a head whose Ray has ended.

use super::{Action, Desired, MachineState, Node, Observed, Plan, Step, Work};

/// Starts Ray again on the head and on every running worker that had it. None where the head is not set up as the
/// autoscaler's own config wants it, which only `up` can mend.
pub fn restart_ray(desired: &Desired, observed: &Observed, head: &Node) -> Option<Plan> {
    let (applied, wanted) = (&head.applied, &desired.head.digests);
    let is_set_up = (&applied.files, &applied.container, &applied.setup)
        == (&wanted.files, &wanted.container, &wanted.setup);
    let start = Action::Update(Work {
        start: true,
        ..Work::default()
    });
    let step = |node: &Node, action, reason: &str| Step {
        action,
        id: Some(node.id.clone()),
        name: node.name.clone(),
        ..Step::create(node.head, &node.node_type, node.slot, reason.to_owned())
    };
    let rejoin = |node: &Node| {
        let role = desired
            .workers
            .iter()
            .find(|role| role.node_type == node.node_type)?;
        let action = if role.self_starting {
            Action::Replace
        } else {
            start
        };
        let had_ray = node.state == MachineState::Running && !node.applied.start.is_empty();
        (had_ray && !node.head).then(|| step(node, action, "the head's Ray starts anew"))
    };
    let workers = observed.nodes.iter().filter_map(rejoin);
    let steps = [step(head, start, "Ray has ended on it")]
        .into_iter()
        .chain(workers);
    (is_set_up && !desired.head.self_starting).then(|| Plan {
        steps: steps.collect(),
        ..Plan::default()
    })
}
