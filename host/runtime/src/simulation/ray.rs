//! Ray's GCS, as the world has it. Each worker has one CPU.

use std::sync::Arc;

use async_trait::async_trait;
use prost::Message;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_ray::gcs::{Gcs, Rpc};
use raylift_ray::proto;

use super::world::{FakeMachine, SharedWorld, World};

/// A connection, which ends with the Ray that it was made to.
struct FakeGcs {
    world: SharedWorld,
    start: u32,
}

pub(super) fn connect(world: &SharedWorld) -> Gcs {
    let start = world.lock().ray_starts;
    Gcs::new(Arc::new(FakeGcs {
        world: world.clone(),
        start,
    }))
}

fn resource_state(world: &World) -> proto::ClusterResourceState {
    let cpus = |amount: f64| [("CPU".to_owned(), amount)].into();
    let node = |(index, machine): (usize, &FakeMachine)| {
        let (is_idle, (_, joined)) = (index > world.tasks, machine.ray.unwrap());
        proto::NodeState {
            node_id: machine.id.clone().into(),
            instance_id: machine.id.clone(),
            total_resources: cpus(f64::from(index > 0)),
            available_resources: cpus(f64::from(is_idle)),
            status: if is_idle { proto::IDLE } else { proto::RUNNING },
            idle_duration_ms: joined.max(world.tasks_changed).elapsed().as_millis() as i64,
            ..Default::default()
        }
    };
    let node_states: Vec<_> = world.ray_nodes().enumerate().map(node).collect();
    let request = Some(proto::ResourceRequest {
        resources_bundle: cpus(1.0),
        ..Default::default()
    });
    let count = world.tasks.saturating_sub(node_states.len() - 1) as i64;
    let pending_resource_requests =
        Vec::from_iter((count > 0).then_some(proto::ResourceRequestByCount { request, count }));
    proto::ClusterResourceState {
        node_states,
        pending_resource_requests,
        ..Default::default()
    }
}

fn drain(world: &mut World, request: &proto::DrainNodeRequest) -> bool {
    let id = str::from_utf8(&request.node_id).unwrap();
    let is_busy = world
        .ray_nodes()
        .take(world.tasks + 1)
        .any(|machine| machine.id == id);
    let is_accepted = request.reason == proto::PREEMPTION || !(is_busy || world.ray_refuses_drains);
    if let Some(machine) = world.machine(id).filter(|_| is_accepted) {
        machine.ray = None;
    }
    is_accepted
}

#[async_trait]
impl Rpc for FakeGcs {
    async fn call(&self, method: &str, request: Vec<u8>) -> Result<Vec<u8>> {
        let mut world = self.world.lock();
        if world.ray_is_silent || world.ray_head().is_none() || world.ray_starts != self.start {
            return Err(Error::new(ErrorKind::Transient, "Ray does not answer"));
        }
        Ok(match method.rsplit('/').next().unwrap() {
            "GetAllNodeInfo" => {
                let node = |machine: &FakeMachine| proto::GcsNodeInfo {
                    node_id: machine.id.clone().into(),
                    instance_id: machine.id.clone(),
                    ..Default::default()
                };
                let node_info_list = world.ray_nodes().map(node).collect();
                proto::GetAllNodeInfoReply {
                    status: None,
                    node_info_list,
                }
                .encode_to_vec()
            }
            "GetAllJobInfo" => {
                let job = |command: &&str| proto::JobTableData {
                    entrypoint: (*command).into(),
                    ..Default::default()
                };
                let job_info_list = world.jobs.iter().map(job).collect();
                proto::GetAllJobInfoReply {
                    status: None,
                    job_info_list,
                }
                .encode_to_vec()
            }
            "GetClusterResourceState" => {
                let cluster_resource_state = Some(resource_state(&world));
                proto::GetClusterResourceStateReply {
                    cluster_resource_state,
                }
                .encode_to_vec()
            }
            "ReportAutoscalingState" => {
                let request = proto::ReportAutoscalingStateRequest::decode(&request[..]).unwrap();
                world.reported = request.autoscaling_state.unwrap();
                Vec::new()
            }
            "DrainNode" => {
                let is_accepted = drain(
                    &mut world,
                    &proto::DrainNodeRequest::decode(&request[..]).unwrap(),
                );
                proto::DrainNodeReply { is_accepted }.encode_to_vec()
            }
            _ => Vec::new(),
        })
    }
}
