//! The GCS of the fake cloud's Ray. It lists each machine that has booted with the head's token.

use std::sync::{Arc, Mutex};

use prost::Message;
use raylift_runtime::ray::proto;

use super::cloud::{Machine, World};

fn token_of(machine: &Machine) -> Option<&str> {
    machine.unit["boot"].as_str()?.split_once("RAY_AUTH_TOKEN=")?.1.get(..64)
}

/// None where the token is refused.
fn answer(world: &World, method: &str, token: &str) -> Option<Vec<u8>> {
    let is_head = |machine: &Machine| machine.unit["tags"]["ray-node-type"] == "head";
    let joined =
        || world.machines.iter().filter(|machine| machine.state() == "running" && token_of(machine) == Some(token));
    joined().find(|machine| is_head(machine))?;
    Some(match method {
        "GetAllNodeInfo" => {
            let node = |machine: &Machine| proto::GcsNodeInfo { instance_id: machine.id.clone(), ..Default::default() };
            let node_info_list =
                joined().filter(|machine| is_head(machine) || !world.workers_never_join).map(node).collect();
            proto::GetAllNodeInfoReply { status: None, node_info_list }.encode_to_vec()
        }
        "GetAllJobInfo" => {
            let job =
                |entrypoint: &&str| proto::JobTableData { entrypoint: (*entrypoint).into(), ..Default::default() };
            proto::GetAllJobInfoReply { status: None, job_info_list: world.jobs.iter().map(job).collect() }
                .encode_to_vec()
        }
        _ => Vec::new(),
    })
}

async fn connection(stream: tokio::net::TcpStream, world: Arc<Mutex<World>>) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let mut connection = h2::server::handshake(stream).await.ok()?;
    loop {
        let (request, mut respond) = connection.accept().await?.ok()?;
        let token =
            request.headers().get("authorization").and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        let message =
            answer(&world.lock().unwrap(), request.uri().path().rsplit('/').next()?, token.unwrap_or_default());
        let mut body = respond
            .send_response(http::Response::builder().header("content-type", "application/grpc").body(()).ok()?, false)
            .ok()?;
        if let Some(message) = &message {
            body.send_data([&[0], &(message.len() as u32).to_be_bytes()[..], message].concat().into(), false).ok()?;
        }
        let status = http::HeaderValue::from_static(if message.is_some() { "0" } else { "16" });
        body.send_trailers([(http::HeaderName::from_static("grpc-status"), status)].into_iter().collect()).ok()?;
        // Dropping the request before it is read would reset the stream.
        tokio::spawn(async move {
            let mut body = request.into_body();
            while let Some(Ok(_)) = body.data().await {}
        });
    }
}

pub(super) fn serve(world: Arc<Mutex<World>>) -> String {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    listener.set_nonblocking(true).unwrap();
    std::thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(connection(stream, world.clone()));
            }
        });
    });
    url
}
