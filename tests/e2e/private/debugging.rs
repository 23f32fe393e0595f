//! What an author sees of a broken plugin, and what its test leaves.

use raylift_rig::{Outcome, User, signal, until};
use serde_json::json;

use super::{cluster, install};
use crate::fake::Cloud;

const TEST: &str = "plugin test c.yaml --plugin f.wasm --grant -y";

/// The plugin is in a file, and is not installed.
fn author(cloud: &Cloud, bug: &str) -> User {
    let (user, mut file) = (crate::user(), cluster(cloud));
    file["provider"]["bug"] = json!(bug);
    user.describe(&file);
    user.write("f.wasm", crate::component("fake"));
    user
}

#[test]
fn a_test_removes_its_machines_where_list_panics() {
    let cloud = Cloud::start();
    let user = author(&cloud, "list panics");
    user.run(TEST)
        .exits(1)
        .says("too many to count")
        .says("passed   clean-up");
    assert!(cloud.world().ever_created > 0 && cloud.live().is_empty());
    assert_eq!(user.run("list --json").ok().json(), json!([]));
}

#[test]
fn a_test_cleans_up_after_a_double_signal_and_what_a_kill_leaves_has_a_remedy() {
    let cloud = Cloud::start();
    let user = author(&cloud, "");
    cloud.world().new_state = Some("queued");
    let start = || {
        let test = user.spawn(TEST);
        until("it has made machines", || cloud.live().len() == 2);
        test
    };
    let test = start();
    for _ in 0..5 {
        signal(test.id(), "TERM");
    }
    Outcome::from(test.wait_with_output().unwrap()).says("passed   clean-up");
    assert!(cloud.live().is_empty());

    let mut test = start();
    user.run("plugin test --clean-up")
        .ok()
        .says("no test has left anything");
    test.kill().and_then(|()| test.wait()).unwrap();
    let listed = user.run("list --json").ok().json();
    let remedy = listed[0]["reason"]
        .as_str()
        .unwrap()
        .split_once(": ")
        .unwrap()
        .1;
    user.run(&format!("down {} -y", listed[0]["name"].as_str().unwrap()))
        .exits(1)
        .says(remedy);
    // It lists ids, or names if the kill came before the cloud's reply was recorded.
    user.sh(&format!("mv c.yaml moved.yaml; {remedy}"))
        .exits(1)
        .says("may still have `");
    user.sh(&format!("mv moved.yaml c.yaml; cd /; {remedy}"))
        .ok()
        .says("removed `test-");
    assert!(cloud.live().is_empty());
    assert_eq!(user.run("list --json").ok().json(), json!([]));
}

#[test]
fn messages_name_the_real_cause_and_a_trace_has_the_bodies() {
    let cloud = Cloud::start();
    let denied = author(&cloud, "lists elsewhere").run(TEST).exits(1);
    denied
        .says("raylift has denied this")
        .never_says("platform's refusal");

    let user = author(&cloud, "gives hints");
    install(&user, json!({}), |_| {});
    user.run("status c.yaml -v").ok().never_says("sent {");
    let traced = user
        .run("up c.yaml -y -vv")
        .ok()
        .says(r#"sent {"cluster":"c","zone":"a"}"#)
        .says("received [");
    let token_of_ray = user.sh("cat raylift/state/tokens/c").ok().stdout;
    traced
        .says("ray start")
        .never_says(&token_of_ray)
        .never_says("token-of-ann");
    cloud.world().broken = Some("list");
    user.run("status c")
        .says("is unknown")
        .says("hint: ask the operator");
    cloud.world().broken = None;
    user.run("down c -y").ok();

    let page = user.run("plugin inspect f.wasm --markdown").ok().stdout;
    assert!(
        page.contains(
            "| `provider.make_key` | boolean | `false` | Have the host make an SSH key. |"
        ),
        "{page}"
    );
}
