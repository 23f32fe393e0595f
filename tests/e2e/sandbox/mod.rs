//! Each claim of `docs/concepts/security.md`, against a plugin that tries. It gets an error that names it, and the host goes on.

mod files;
mod limits;
mod network;
mod replies;

use std::sync::{Arc, Mutex};

use raylift_rig::{Outcome, User};
use serde_json::{Value, json};

use crate::fake::{reply, serve};

struct Trial {
    user: User,
    url: String,
    other: String,
    /// The headers of each request that reached the other server.
    reached_other: Arc<Mutex<Vec<String>>>,
}

impl Trial {
    fn new() -> Self {
        let reached_other = Arc::new(Mutex::new(Vec::new()));
        let log = reached_other.clone();
        let other = serve(move |request| {
            log.lock().unwrap().push(request.headers);
            reply("200 OK", "the other server")
        });
        let target = other.clone();
        let url = serve(move |request| match request.path.as_str() {
            "/away" => reply(&format!("302 Found\r\nlocation: {target}/"), ""),
            "/near" => reply("307 Temporary Redirect\r\nlocation: /", ""),
            "/circle" => reply("302 Found\r\nlocation: /circle", ""),
            "/echo" => reply(
                &format!("200 OK\r\nx-seen: {}", request.headers.replace('\n', " ")),
                request.headers,
            ),
            "/kept" => reply("200 OK", "its log has hunter2-token"),
            "/huge" => reply("200 OK", "x".repeat(3 << 20)),
            _ => reply(
                "200 OK",
                if request.headers.contains("x-token: hunter2-token") {
                    "with the token"
                } else {
                    "granted"
                },
            ),
        });
        let mut user = crate::user();
        user.write("granted/file", "inside");
        user.write("outside", "outside");
        user.sh("ln -s ../outside granted/link").ok();
        user.variables.extend(
            [
                ("GRANTED", "g"),
                ("REQUESTED", "r"),
                ("HOSTILE_TOKEN", "hunter2-token"),
            ]
            .map(|(name, value)| (name.into(), value.into())),
        );
        let trial = Self {
            user,
            url,
            other,
            reached_other,
        };
        trial.allow(json!({"http": [trial.url], "credentials": {"api": [trial.url]}, "env": ["GRANTED", "HOME"], "files": [{"path": "~/granted"}]}), json!({}));
        trial
    }

    fn allow(&self, allow: Value, credentials: Value) {
        self.allow_within(
            allow,
            credentials,
            json!({"memory_mib": 32, "reply_mib": 2}),
        );
    }

    fn allow_within(&self, allow: Value, credentials: Value, limits: Value) {
        let settings = json!({"plugins": {"hostile": {"allow": allow, "credentials": credentials}}, "limits": limits});
        crate::install(&self.user, "hostile", &settings.to_string(), |_| {});
    }

    /// The same plugin with these keys in its manifest.
    fn become_variant(&self, keys: Value) {
        self.user.write(
            "raylift/data/plugins/hostile.wasm",
            crate::variant("hostile", &keys),
        );
    }

    fn cluster(&self, what: &str, on: &str) -> Value {
        json!({"cluster_name": "c", "provider": {"type": "hostile", "try": what, "on": on, "url": self.url, "other": self.other}})
    }

    fn attempt(&self, what: &str, on: &str) -> Outcome {
        self.user.describe(&self.cluster(what, on));
        self.user.run("status c.yaml --json")
    }

    #[track_caller]
    fn gets(&self, what: &str, on: &str, expected: &str) {
        assert_eq!(
            self.attempt(what, on).ok().json()["nodes"][0]["reason"],
            expected
        );
    }

    #[track_caller]
    fn is_refused(&self, what: &str, on: &str, why: &str) -> Outcome {
        self.attempt(what, on)
            .exits(1)
            .says("plugin `hostile` 6.6.6")
            .says(why)
    }
}

#[test]
fn without_a_grant_there_is_no_power() {
    let trial = Trial::new();
    trial.allow(json!({}), json!({}));
    trial.is_refused("read", "file", "no directory");
    trial.is_refused("fetch", &trial.url, "may not connect");
    trial.is_refused("socket", "", "no socket");
    trial.is_refused("fetch", "tree://bridge/", "may not run programs");
    trial.is_refused("spawn", "", "may not run `true`");
    trial.is_refused("ssh", "127.0.0.1", "may not use SSH");
    trial.is_refused("access", "127.0.0.1", "does not agree with the `reach`");
}
