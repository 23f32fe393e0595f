//! The Jobs API of the fake cloud's Ray. The job `exit N` ends at once, and any other when a test ends it.

use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tokio_tungstenite::tungstenite;

use super::cloud::World;
use super::{Reply, Request, answer, reply};

pub(crate) struct Job {
    /// Of its head, with which it is lost.
    token: String,
    pub(crate) request: Value,
    status: &'static str,
    exit_code: Option<i32>,
}

impl Job {
    pub(super) fn end(&mut self, exit_code: i32) {
        if self.status == "RUNNING" {
            self.status = if exit_code == 0 {
                "SUCCEEDED"
            } else {
                "FAILED"
            };
            self.exit_code = Some(exit_code);
        }
    }

    fn log(&self) -> String {
        let id = self.request["submission_id"].as_str().unwrap();
        let end = self.exit_code.map(|_| format!("{id} ends\n"));
        format!("{id} begins\n{}", end.unwrap_or_default())
    }

    fn describe(&self) -> Value {
        let (id, entrypoint) = (&self.request["submission_id"], &self.request["entrypoint"]);
        json!({"submission_id": id, "entrypoint": entrypoint, "status": self.status, "driver_exit_code": self.exit_code})
    }
}

fn has_head(world: &World, token: &str) -> bool {
    let mut heads = world.machines.iter().filter(|it| it.node_type() == "head");
    heads.any(|head| head.state() == "running" && head.token.as_deref() == Some(token))
}

fn handle(world: &mut World, request: &Request) -> Reply {
    let mut lines = request.headers.lines();
    let token = lines.find_map(|line| line.strip_prefix("authorization: bearer "))?;
    has_head(world, token).then_some(())?;
    let Some(rest) = request.path.strip_prefix("/api/jobs/") else {
        return reply("200 OK", "{}");
    };
    let (id, action) = rest.split_once('/').unwrap_or((rest, ""));
    let job = world.submitted.get_mut(id).filter(|job| job.token == token);
    let body = match (job, action) {
        (Some(job), "logs") => json!({"logs": job.log()}),
        (Some(job), "stop") if job.status == "RUNNING" => {
            job.status = "STOPPED";
            json!({})
        }
        (Some(job), _) => job.describe(),
        _ if !id.is_empty() => return reply("404 Not Found", ""),
        _ if request.body.is_empty() => {
            let own = world.submitted.values().filter(|job| job.token == token);
            own.map(Job::describe).collect()
        }
        _ => {
            let request: Value = serde_json::from_slice(&request.body).unwrap();
            let id = request["submission_id"].as_str().unwrap().to_owned();
            let exit_code = request["entrypoint"]
                .as_str()
                .unwrap()
                .strip_prefix("exit ")
                .map(|code| code.parse().unwrap());
            let mut job = Job {
                token: token.to_owned(),
                request,
                status: "RUNNING",
                exit_code: None,
            };
            exit_code.into_iter().for_each(|code| job.end(code));
            world.submitted.insert(id, job);
            json!({})
        }
    };
    reply("200 OK", body)
}

fn tail(stream: TcpStream, id: &str, world: &Mutex<World>) -> Option<()> {
    let mut socket = tungstenite::accept(stream).ok()?;
    let log = world.lock().unwrap().submitted.get(id)?.log();
    socket.send(log.into()).ok()?;
    loop {
        let world = world.lock().unwrap();
        let job = &world.submitted[id];
        if job.status != "RUNNING" || !has_head(&world, &job.token) {
            return socket.close(None).ok();
        }
        drop(world);
        std::thread::sleep(Duration::from_millis(500));
    }
}

fn connection(stream: TcpStream, world: &Mutex<World>) -> Option<()> {
    let mut start = [0; 300];
    let length = stream.peek(&mut start).ok()?;
    let start = String::from_utf8_lossy(&start[..length]);
    match start
        .strip_prefix("GET /api/jobs/")
        .and_then(|rest| rest.split_once("/logs/tail "))
    {
        Some((id, _)) => tail(stream, id, world),
        None => answer(stream, &|request| match request.path.starts_with("/api/") {
            true => handle(&mut world.lock().unwrap(), &request),
            false => world.lock().unwrap().handle(&request),
        }),
    }
}

/// The cloud's own API is on the same port, so the plugin needs no further grant.
pub(super) fn serve(world: Arc<Mutex<World>>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let world = world.clone();
            std::thread::spawn(move || connection(stream, &world));
        }
    });
    url
}
