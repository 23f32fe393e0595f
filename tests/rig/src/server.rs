//! `raylift serve`, with its operator and tenants.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Child;

use serde_json::{Value, json};

use crate::{User, signal, until};

pub struct Server {
    /// Runs it in `server`, and is logged in as its operator.
    pub operator: User,
    pub process: Child,
    pub url: String,
}

/// A tenant's admin, who is logged in.
pub struct Tenant {
    user: User,
    pub token: String,
}

impl std::ops::Deref for Tenant {
    type Target = User;

    fn deref(&self) -> &User {
        &self.user
    }
}

/// Starts it, and gives its address.
fn listen(operator: &User, flags: &str) -> (Child, String) {
    let log = std::fs::File::create(operator.path("server.log")).unwrap();
    let mut command = operator.command(&["serve", "--directory", "server"]);
    let mut process = command
        .args(flags.split_whitespace())
        .env("FAKE_TOKEN", Server::SECRET)
        .stderr(log)
        .spawn()
        .unwrap();
    let mut url = None;
    until("the server listens", || {
        let log = std::fs::read_to_string(operator.path("server.log")).unwrap();
        assert!(process.try_wait().unwrap().is_none(), "{log}");
        let mut lines = log
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        url = lines.find_map(|line| line["url"].as_str().map(str::to_owned));
        url.is_some()
    });
    (process, url.unwrap())
}

impl Server {
    /// A variable of the server's own, which no tenant may learn.
    pub const SECRET: &str = "token-of-the-operator";

    pub fn start(operator: User, flags: &str) -> Self {
        // It shares the other tests' compiled plugins.
        if !flags.contains("--restore") {
            operator.sh("mkdir -pm 700 server server/cache && cp -P raylift/cache/compiled server/cache").ok();
        }
        let (process, url) = listen(&operator, flags);
        let server = Self {
            operator,
            process,
            url,
        };
        server
            .operator
            .run_with_input(&["login", &server.url], &server.token())
            .ok();
        server
    }

    pub fn token(&self) -> String {
        std::fs::read_to_string(self.operator.path("server/operator-token"))
            .unwrap()
            .trim()
            .to_owned()
    }

    pub fn address(&self) -> &str {
        self.url.split_once("://").unwrap().1
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.operator.path("server.log")).unwrap()
    }

    pub fn end(&mut self, by: &str) -> Option<i32> {
        signal(self.process.id(), by);
        self.process.wait().unwrap().code()
    }

    pub fn start_again(&mut self, flags: &str) {
        self.process = listen(
            &self.operator,
            &format!("--listen {} --ray-port 0 {flags}", self.address()),
        )
        .0;
    }

    pub fn set_policy(&self, tenant: &str, policy: &Value) {
        self.operator.write("policy.yaml", policy.to_string());
        self.operator
            .run(&format!("tenant set {tenant} policy.yaml -y"))
            .ok();
    }

    pub fn new_token(&self, tenant: &str, role: &str) -> String {
        let made = self.operator.run(&format!(
            "token create {role}-of-{tenant} --role {role} --tenant {tenant} --json"
        ));
        made.ok().json()["secret"].as_str().unwrap().to_owned()
    }

    pub fn tenant(&self, name: &str, policy: &Value) -> Tenant {
        self.set_policy(name, policy);
        let (user, token) = (
            User::new(&self.operator.binary),
            self.new_token(name, "admin"),
        );
        user.run_with_input(&["login", &self.url], &token)
            .ok()
            .says("admin");
        Tenant { user, token }
    }

    /// The status and the body. `line` is a method and a path.
    pub fn send(&self, line: &str, headers: &str, body: &[u8]) -> (u16, String) {
        let (mut stream, mut reply) = (TcpStream::connect(self.address()).unwrap(), Vec::new());
        let (host, length) = (self.address(), body.len());
        let head =
            format!("{line} HTTP/1.0\r\nhost: {host}\r\n{headers}content-length: {length}\r\n\r\n");
        // A refusal may come, and close the connection, at any point of the head or the body.
        let _ = (
            stream.write_all(&[head.as_bytes(), body].concat()),
            stream.read_to_end(&mut reply),
        );
        let reply = String::from_utf8_lossy(&reply);
        let (head, body) = reply
            .split_once("\r\n\r\n")
            .unwrap_or_else(|| panic!("no reply to {line}"));
        (head[9..12].parse().unwrap(), body.to_owned())
    }

    pub fn call(&self, token: &str, line: &str, body: &Value) -> (u16, Value) {
        let headers =
            format!("authorization: Bearer {token}\r\ncontent-type: application/json\r\n");
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let (status, text) = self.send(line, &headers, body.as_bytes());
        (
            status,
            serde_json::from_str(&text).unwrap_or(Value::String(text)),
        )
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        let (status, reply) = self.call(
            &self.token(),
            &format!("GET /v1/tenants/{path}"),
            &Value::Null,
        );
        assert_eq!(status, 200, "{reply}");
        reply
    }

    /// Asks for a launch with its name as the idempotency key, and gives the operation's id.
    pub fn launch(&self, tenant: &str, name: &str, file: &Value) -> String {
        let headers = format!(
            "authorization: Bearer {}\r\nidempotency-key: {name}\r\ncontent-type: application/json\r\n",
            self.token()
        );
        let body = json!({"file": {"text": file.to_string()}}).to_string();
        let (status, reply) = self.send(
            &format!("POST /v1/tenants/{tenant}/clusters/{name}/up"),
            &headers,
            body.as_bytes(),
        );
        assert_eq!(status, 202, "{reply}");
        serde_json::from_str::<Value>(&reply).unwrap()["id"]
            .as_str()
            .unwrap()
            .to_owned()
    }

    /// The operations of a tenant, once all have ended.
    pub fn ended(&self, tenant: &str) -> Vec<Value> {
        let all = || {
            self.get(&format!("{tenant}/operations?limit=1000"))["items"]
                .as_array()
                .unwrap()
                .clone()
        };
        until("the operations have ended", || {
            all().iter().all(|operation| !operation["ended"].is_null())
        });
        all()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
        if std::thread::panicking() {
            self.log()
                .lines()
                .filter(|line| !line.contains("\"INFO\""))
                .for_each(|line| eprintln!("{line}"));
        }
    }
}
