//! Time, memory and size.

use serde_json::json;

use super::Trial;
use crate::fake::Cloud;

#[test]
fn a_plugin_that_passes_a_limit_or_crashes_is_ended() {
    let trial = Trial::new();
    trial.is_refused("allocate", "", "memory limit of 32 MiB");
    trial.is_refused("log", "", "logged past its limit");
    trial.is_refused("reply", "", "more than its limit of 2 MiB");
    trial.is_refused("fetch", &format!("{}/huge", trial.url), "more than 2 MiB");
    trial.is_refused("handles", "", "resource table");
    trial.is_refused("print", "", "");
    trial.is_refused("random", "", "more than 4096 random bytes");
    trial.is_refused("state", "70000", "64 KiB of state");
    trial.is_refused("trap", "", "crashed");
    trial
        .is_refused("panic", "", "on purpose")
        .says("src/lib.rs:");
    trial.gets("state", "2", "Some(\"xx\")");
    trial.allow_within(json!({}), json!({}), json!({"compute_ms": 300}));
    trial.is_refused("loop", "", "computed past its time limit");
    trial.allow_within(json!({}), json!({}), json!({"call_ms": 2000}));
    trial.is_refused("sleep", "", "no answer within its time limit");
}

#[test]
fn one_command_outlives_a_plugin_that_crashes_in_it() {
    let (cloud, trial) = (Cloud::start(), Trial::new());
    let user = cloud.user("ann");
    user.up();
    user.describe(&json!({"cluster_name": "here", "provider": {"type": "localhost"}, "raylift": {"wait_for_ray": false}, "head_start_ray_commands": []}));
    user.sh("mkdir bin && touch bin/ray && chmod +x bin/ray && PATH=$PWD/bin:$PATH raylift up c.yaml -y").ok();
    std::fs::copy(
        trial.user.path("raylift/data/plugins/hostile.wasm"),
        user.path("raylift/data/plugins/hostile.wasm"),
    )
    .unwrap();
    user.describe(
        &json!({"cluster_name": "bad", "provider": {"type": "hostile", "try": "nothing"}}),
    );
    user.run("up c.yaml -y")
        .exits(1)
        .says("plugin `hostile` 6.6.6: its reply has an invalid number of results");
    user.sh("sed -i 's/\"try\":\"nothing\"/\"try\":\"panic\"  /g' raylift/state/raylift.db")
        .ok();

    let listed = user.run("list --json").ok().says("on purpose").json();
    let states: Vec<_> = listed
        .as_array()
        .unwrap()
        .iter()
        .map(|cluster| cluster["state"].as_str().unwrap())
        .collect();
    assert_eq!(states, ["unknown", "ready", "ready"]);
    user.run("down here -y").ok();
}
