//! A plugin that breaks the rules gets an error that names it, and the host goes on.

use std::sync::{Arc, Mutex};

use raylift_rig::{Outcome, User};
use serde_json::{Value, json};

use crate::fake::{Cloud, reply, serve};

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
            "/huge" => reply("200 OK", "x".repeat(3 << 20)),
            _ => {
                reply("200 OK", if request.headers.contains("x-token: hunter2") { "with the token" } else { "granted" })
            }
        });
        let mut user = crate::user();
        user.write("granted/file", "inside");
        user.write("outside", "outside");
        user.sh("ln -s ../outside granted/link").ok();
        user.variables.extend(
            [("GRANTED", "g"), ("REQUESTED", "r"), ("HOSTILE_TOKEN", "hunter2")]
                .map(|(name, value)| (name.into(), value.into())),
        );
        let trial = Self { user, url, other, reached_other };
        trial.allow(json!({"http": [trial.url], "credentials": {"api": [trial.url]}, "env": ["GRANTED", "HOME"], "files": [{"path": "~/granted"}]}), json!({}));
        trial
    }

    fn allow(&self, allow: Value, credentials: Value) {
        self.allow_within(allow, credentials, json!({"memory_mib": 32, "reply_mib": 2}));
    }

    fn allow_within(&self, allow: Value, credentials: Value, limits: Value) {
        let settings = json!({"plugins": {"hostile": {"allow": allow, "credentials": credentials}}, "limits": limits});
        crate::install(&self.user, "hostile", &settings.to_string(), |_| {});
    }

    fn attempt(&self, what: &str, on: &str) -> Outcome {
        self.user.describe(&json!({"cluster_name": "c", "provider": {"type": "hostile", "try": what, "on": on, "url": self.url, "other": self.other}}));
        self.user.run("status c.yaml --json")
    }

    #[track_caller]
    fn gets(&self, what: &str, on: &str, expected: &str) {
        assert_eq!(self.attempt(what, on).ok().json()["nodes"][0]["reason"], expected);
    }

    #[track_caller]
    fn is_refused(&self, what: &str, on: &str, why: &str) -> Outcome {
        self.attempt(what, on).exits(1).says("plugin `hostile` 6.6.6").says(why)
    }
}

#[test]
fn a_plugin_that_passes_a_limit_or_crashes_is_ended() {
    let trial = Trial::new();
    trial.is_refused("allocate", "", "memory limit of 32 MiB");
    trial.is_refused("log", "", "logged past its limit");
    trial.is_refused("reply", "", "more than its limit of 2 MiB");
    trial.is_refused("fetch", &format!("{}/huge", trial.url), "more than 2 MiB");
    trial.is_refused("state", "70000", "64 KiB of state");
    trial.is_refused("trap", "", "crashed");
    trial.is_refused("panic", "", "on purpose").says("src/lib.rs:");
    trial.gets("state", "2", "Some(\"xx\")");
    trial.gets("escape", "", "␛]0;title␇");
    trial.allow_within(json!({}), json!({}), json!({"compute_ms": 300}));
    trial.is_refused("loop", "", "computed past its time limit");
    trial.allow_within(json!({}), json!({}), json!({"call_ms": 2000}));
    trial.is_refused("sleep", "", "no answer within its time limit");
}

#[test]
fn only_a_granted_host_is_reached_even_by_redirect() {
    let trial = Trial::new();
    trial.gets("fetch", &format!("{}/near", trial.url), "granted");
    trial
        .is_refused("fetch", &trial.other, &format!("may not connect to `{}`", trial.other))
        .says("raylift plugin grant hostile http:http://127.0.0.1:");
    trial.is_refused("fetch", &format!("{}/away", trial.url), "after a redirect: may not connect");
    trial.is_refused("fetch", &format!("{}/circle", trial.url), "5 redirects");
    trial.is_refused("host-header", &trial.url, "the header `Host`");
    assert_eq!(trial.reached_other.lock().unwrap().len(), 0);
}

#[test]
fn a_credential_goes_only_to_the_hosts_that_it_is_bound_to() {
    let trial = Trial::new();
    let allow = |bound: &str| json!({"http": [trial.url, trial.other], "credentials": {"api": [bound]}});
    trial.allow(allow(&trial.url), json!({}));
    trial.gets("credential", &format!("{}/near", trial.url), "with the token");
    trial.is_refused("credential", &trial.other, "may not send the credential `api`");
    trial.gets("credential", &format!("{}/away", trial.url), "the other server");
    assert!(matches!(trial.reached_other.lock().unwrap().as_slice(), [headers] if !headers.contains("hunter2")));

    trial.allow(allow(&trial.url), json!({"api": {"command": ["echo", "hunter2"]}}));
    trial.gets("credential", &trial.url, "with the token");
    trial.allow(allow("${config:provider.url}"), json!({}));
    trial.is_refused("credential", &trial.url, "may not send the credential `api`");
}

#[test]
fn files_and_variables_stop_at_the_grant() {
    let trial = Trial::new();
    trial.gets("read", "file", "inside");
    for path in ["../outside", "link", "/etc/passwd"] {
        trial.is_refused("read", path, "cannot read");
    }
    trial.gets("variable", "GRANTED", r#"Some("g") [("GRANTED", "g")]"#);
    for name in ["REQUESTED", "HOME", "HOSTILE_TOKEN"] {
        trial.gets("variable", name, r#"None [("GRANTED", "g")]"#);
    }
    trial.user.sh("rm -r granted && ln -s raylift/config granted").ok();
    trial.is_refused("read", "settings.yaml", "overlaps raylift's own files");
}

#[test]
fn without_a_grant_there_is_no_power() {
    let trial = Trial::new();
    trial.allow(json!({}), json!({}));
    trial.is_refused("read", "file", "no directory");
    trial.is_refused("fetch", &trial.url, "may not connect");
    trial.is_refused("spawn", "", "may not run `true`");
    trial.is_refused("ssh", "127.0.0.1", "may not use SSH");
    trial.is_refused("access", "127.0.0.1", "does not agree with the `reach`");
}

#[test]
fn one_command_outlives_a_plugin_that_crashes_in_it() {
    let (cloud, trial) = (Cloud::start(), Trial::new());
    let user = cloud.user("ann");
    user.up();
    user.describe(&json!({"cluster_name": "here", "provider": {"type": "localhost"}, "raylift": {"wait_for_ray": false}, "head_start_ray_commands": []}));
    user.sh("mkdir bin && touch bin/ray && chmod +x bin/ray && PATH=$PWD/bin:$PATH raylift up c.yaml -y").ok();
    std::fs::copy(trial.user.path("raylift/data/plugins/hostile.wasm"), user.path("raylift/data/plugins/hostile.wasm"))
        .unwrap();
    user.describe(&json!({"cluster_name": "bad", "provider": {"type": "hostile", "try": "nothing"}}));
    user.run("up c.yaml -y").exits(1).says("plugin `hostile` 6.6.6: its reply has an invalid number of results");
    user.sh("sed -i 's/\"try\":\"nothing\"/\"try\":\"panic\"  /g' raylift/state/raylift.db").ok();

    let listed = user.run("list --json").ok().says("on purpose").json();
    let states: Vec<_> = listed.as_array().unwrap().iter().map(|cluster| cluster["state"].as_str().unwrap()).collect();
    assert_eq!(states, ["unknown", "ready", "ready"]);
    user.run("down here -y").ok();
}

#[test]
fn a_damaged_compile_cache_is_a_miss_and_a_file_that_is_no_plugin_is_named() {
    let user = crate::user();
    user.write("c.yaml", crate::example("localhost.yaml"));
    user.run("validate c.yaml").ok();
    user.sh("cd raylift/cache && mv compiled shared && cp -rL shared compiled").ok();
    user.sh(
        "for entry in raylift/cache/compiled/*; do printf damage | dd of=$entry bs=1 seek=70000 conv=notrunc; done",
    )
    .ok();
    user.write("raylift/data/plugins/junk.wasm", "junk");
    user.run("validate c.yaml").ok();
    let listed = user.run("plugin list --json").ok().says("junk.wasm`: it is not a WebAssembly component").json();
    assert_eq!((&listed[0]["name"], &listed[0]["builtin"]), (&json!("localhost"), &json!(true)));
}
