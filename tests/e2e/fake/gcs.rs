//! The GCS of the fake cloud's Ray. It lists each machine that has booted with the head's token.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use prost::Message;
use raylift_ray::proto;

use super::cloud::{Machine, World};

type Responder = h2::server::SendResponse<prost::bytes::Bytes>;

/// Each worker has one CPU, and the oldest workers run the tasks.
#[derive(Default)]
pub(crate) struct Ray {
    tasks: usize,
    changed: Option<Instant>,
    pub(crate) is_silent: bool,
    pub(crate) drains: usize,
    pub(crate) readings: usize,
    pub(crate) reported: proto::AutoscalingState,
}

impl Ray {
    pub(crate) fn set_tasks(&mut self, tasks: usize) {
        (self.tasks, self.changed) = (tasks, Some(Instant::now()));
    }

    fn state(&self, alive: &[&Machine]) -> proto::ClusterResourceState {
        let cpus = |amount: f64| [("CPU".to_owned(), amount)].into();
        let node = |(index, machine): (usize, &&Machine)| proto::NodeState {
            node_id: machine.id.clone().into(),
            instance_id: machine.id.clone(),
            total_resources: cpus(f64::from(index > 0)),
            available_resources: cpus(f64::from(index > self.tasks)),
            status: if index > self.tasks {
                proto::IDLE
            } else {
                proto::RUNNING
            },
            idle_duration_ms: self
                .changed
                .max(Some(machine.created))
                .unwrap()
                .elapsed()
                .as_millis() as i64,
            ..Default::default()
        };
        let request = Some(proto::ResourceRequest {
            resources_bundle: cpus(1.0),
            ..Default::default()
        });
        let waiting = proto::ResourceRequestByCount {
            request,
            count: self.tasks.saturating_sub(alive.len() - 1) as i64,
        };
        proto::ClusterResourceState {
            node_states: alive.iter().enumerate().map(node).collect(),
            pending_resource_requests: Vec::from_iter((waiting.count > 0).then_some(waiting)),
            ..Default::default()
        }
    }
}

/// The error is a gRPC status.
fn answer(
    world: &mut World,
    method: &str,
    token: &str,
    request: &[u8],
) -> Result<Vec<u8>, &'static str> {
    let is_head = |machine: &Machine| machine.unit["tags"]["ray-node-type"] == "head";
    let has_joined = |machine: &&Machine| {
        machine.state() == "running"
            && !machine.ray_ended
            && machine.token.as_deref() == Some(token)
    };
    let mut alive: Vec<_> = world.machines.iter().filter(has_joined).collect();
    let head = alive
        .iter()
        .position(|machine| is_head(machine))
        .ok_or("16")?;
    alive[..=head].rotate_right(1);
    world.ray.readings +=
        usize::from(method == "GetClusterId" || method == "GetClusterResourceState");
    Ok(match method {
        _ if world.ray.is_silent => return Err("14"),
        "GetAllNodeInfo" => {
            let node = |machine: &Machine| proto::GcsNodeInfo {
                node_id: machine.id.clone().into(),
                instance_id: machine.id.clone(),
                ..Default::default()
            };
            proto::GetAllNodeInfoReply {
                status: None,
                node_info_list: alive.into_iter().map(node).collect(),
            }
            .encode_to_vec()
        }
        "GetAllJobInfo" => {
            let job = |entrypoint: &&str| proto::JobTableData {
                entrypoint: (*entrypoint).into(),
                ..Default::default()
            };
            proto::GetAllJobInfoReply {
                status: None,
                job_info_list: world.jobs.iter().map(job).collect(),
            }
            .encode_to_vec()
        }
        "GetClusterResourceState" => proto::GetClusterResourceStateReply {
            cluster_resource_state: Some(world.ray.state(&alive)),
        }
        .encode_to_vec(),
        "ReportAutoscalingState" => {
            world.ray.reported = proto::ReportAutoscalingStateRequest::decode(request)
                .unwrap()
                .autoscaling_state
                .unwrap();
            Vec::new()
        }
        "DrainNode" => {
            let request = proto::DrainNodeRequest::decode(request).unwrap();
            let is_named = |machine: &Machine| machine.id.as_bytes() == request.node_id;
            let is_busy = alive
                .iter()
                .position(|machine| is_named(machine))
                .is_some_and(|index| index <= world.ray.tasks);
            let is_accepted = request.reason == proto::PREEMPTION || !is_busy;
            world.ray.drains += 1;
            world
                .machines
                .iter_mut()
                .filter(|machine| is_accepted && is_named(machine))
                .for_each(|machine| machine.ray_ended = true);
            proto::DrainNodeReply { is_accepted }.encode_to_vec()
        }
        _ => Vec::new(),
    })
}

async fn call(
    request: http::Request<h2::RecvStream>,
    mut respond: Responder,
    world: Arc<Mutex<World>>,
) -> Option<()> {
    let ((head, mut body), mut bytes) = (request.into_parts(), Vec::new());
    while let Some(chunk) = body.data().await {
        bytes.extend_from_slice(&chunk.as_ref().ok()?[..]);
        body.flow_control()
            .release_capacity(chunk.ok()?.len())
            .ok()?;
    }
    let token = head
        .headers
        .get("authorization")
        .and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let method = head.uri.path().rsplit('/').next()?;
    let message = answer(
        &mut world.lock().unwrap(),
        method,
        token.unwrap_or_default(),
        bytes.get(5..)?,
    );
    let reply = http::Response::builder()
        .header("content-type", "application/grpc")
        .body(())
        .ok()?;
    let mut body = respond.send_response(reply, false).ok()?;
    if let Ok(message) = &message {
        body.send_data(
            [&[0], &(message.len() as u32).to_be_bytes()[..], message]
                .concat()
                .into(),
            false,
        )
        .ok()?;
    }
    let status = http::HeaderValue::from_static(message.err().unwrap_or("0"));
    body.send_trailers(
        [(http::HeaderName::from_static("grpc-status"), status)]
            .into_iter()
            .collect(),
    )
    .ok()
}

async fn connection(stream: tokio::net::TcpStream, world: Arc<Mutex<World>>) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let mut connection = h2::server::handshake(stream).await.ok()?;
    loop {
        let (request, respond) = connection.accept().await?.ok()?;
        tokio::spawn(call(request, respond, world.clone()));
    }
}

pub(super) fn serve(world: Arc<Mutex<World>>) -> String {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    listener.set_nonblocking(true).unwrap();
    std::thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .build()
            .unwrap()
            .block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).unwrap();
                while let Ok((stream, _)) = listener.accept().await {
                    tokio::spawn(connection(stream, world.clone()));
                }
            });
    });
    url
}
