//! What the controller tells the GCS, so that `ray status` and Ray's dashboard stay true.

use std::collections::BTreeMap;

use raylift_core::health::NodeFailure;
use raylift_core::plan::{MachineState, Plan, Presence};
use raylift_core::scale::{Demand, Need, Obstacle};
use raylift_ray::gcs::autoscaler::ResourceState;
use raylift_ray::proto;
use raylift_sys::unix_time;

use crate::machines::observe::View;
use crate::machines::pending::is_only_asked_for;

const FAILURES_SHOWN_FOR_S: u64 = 1800;

pub(crate) fn state(
    view: &View,
    reading: &ResourceState,
    demand: &Demand,
    plan: &Plan,
    failures: &[NodeFailure],
) -> proto::AutoscalingState {
    let mut state = proto::AutoscalingState::default();
    let mut asked_for = BTreeMap::<&str, i32>::new();
    let nodes = view.observed.nodes.iter().zip(view.machines.values());
    for (node, found) in nodes.filter(|(node, _)| !node.head && node.ray != Presence::Alive) {
        let details = match node.state {
            _ if is_only_asked_for(&node.id) => {
                *asked_for.entry(&node.node_type).or_default() += 1;
                continue;
            }
            MachineState::Queued => "queued",
            MachineState::Pending => "starting",
            MachineState::Running => "setting up",
            _ => continue,
        };
        state.pending_instances.push(proto::PendingInstance {
            ray_node_type_name: node.node_type.clone(),
            instance_id: node.id.clone(),
            ip_address: found.machine.ip().unwrap_or_default().to_owned(),
            details: details.to_owned(),
        });
    }
    let request = |(name, count): (&str, i32)| proto::PendingInstanceRequest {
        ray_node_type_name: name.to_owned(),
        count,
    };
    state.pending_instance_requests = asked_for.into_iter().map(request).collect();

    let recent = failures
        .iter()
        .filter(|failure| unix_time().saturating_sub(failure.time) < FAILURES_SHOWN_FOR_S);
    state.failed_instance_requests.extend(recent.map(|failure| {
        proto::FailedInstanceRequest {
            ray_node_type_name: failure.node_type.clone(),
            count: 1,
            reason: failure
                .message
                .lines()
                .next()
                .unwrap_or_default()
                .to_owned(),
            start_ts: failure.time.cast_signed(),
            failed_ts: failure.time.cast_signed(),
        }
    }));

    // Ray may fail work that is called infeasible, so what only waits for capacity is not.
    let (all, raw) = (reading.demand(), &reading.0);
    for unmet in plan
        .unmet
        .iter()
        .filter(|unmet| unmet.obstacle == Obstacle::NoType)
    {
        match unmet.need {
            Need::Request(index) => {
                let at = all
                    .requests
                    .iter()
                    .position(|(request, _)| *request == demand.requests[index].0);
                state
                    .infeasible_resource_requests
                    .extend(at.and_then(|at| raw.pending_resource_requests[at].request.clone()));
            }
            Need::Group(index) => {
                let at = all
                    .groups
                    .iter()
                    .position(|group| *group == demand.groups[index]);
                state
                    .infeasible_gang_resource_requests
                    .extend(at.map(|at| raw.pending_gang_resource_requests[at].clone()));
            }
            Need::Floor => state
                .infeasible_cluster_resource_constraints
                .clone_from(&raw.cluster_resource_constraints),
        }
    }
    state
}
