//! Installing plugins, granting them permissions, and the conformance suite on broken ones.

use raylift_rig::{Need, Outcome, User, signal, test, until};
use serde_json::{Value, json};

use crate::fake::Cloud;
use crate::{component, user};

/// The `fake` plugin with text swapped for other text of the same length.
fn edited(edits: &[(&str, &str)]) -> Vec<u8> {
    let mut bytes = component("fake");
    edits
        .iter()
        .for_each(|(old, new)| crate::overwrite(&mut bytes, old, new));
    bytes
}

/// Someone with the component in a file, and a cluster file that gives the token.
fn newcomer(cloud: &Cloud) -> (User, Value) {
    let (user, mut cluster) = (user(), cloud.cluster(1));
    cluster["provider"]["token"] = json!("token-of-ann");
    user.describe(&cluster);
    user.write("f.wasm", component("fake"));
    (user, cluster)
}

fn granted(user: &User) -> Vec<String> {
    let powers = user.run("plugin inspect fake --json").ok().json()["powers"]
        .as_array()
        .unwrap()
        .clone();
    powers
        .iter()
        .filter(|power| power["granted"] == true)
        .map(|power| power["power"].as_str().unwrap().into())
        .collect()
}

fn installed(user: &raylift_rig::User) -> usize {
    user.run("plugin list --json")
        .json()
        .as_array()
        .unwrap()
        .iter()
        .filter(|plugin| plugin["builtin"] == false)
        .count()
}

#[test]
fn installing_asks_in_plain_words_and_a_new_version_that_wants_more_asks_again() {
    let (user, _) = newcomer(&Cloud::start());
    user.run("plugin install f.wasm -y")
        .exits(2)
        .says("connect to the address that a cluster file gives in `provider.url`")
        .says("or your variable `FAKE_TOKEN`")
        .says("head_start_ray_commands: ray start --head")
        .says("pass `--grant`");
    user.run("validate c.yaml").exits(2);
    user.run("plugin install f.wasm --grant")
        .ok()
        .says("`fake` 1.0.0 is installed");
    user.run("plugin install f.wasm")
        .ok()
        .says("installed already");
    user.run("validate c.yaml").ok();
    user.run("plugin revoke fake http:${config:provider.gcs}")
        .ok();

    user.write(
        "same.wasm",
        edited(&[("list_lag_ms: 150", "list_lag_ms: 151")]),
    );
    user.run("plugin install same.wasm --grant")
        .exits(2)
        .says("Replace the installed `fake` 1.0.0")
        .says("--replace");
    user.write(
        "newer.wasm",
        edited(&[("version: 1.0.0", "version: 1.1.0")]),
    );
    user.run("plugin install newer.wasm")
        .exits(2)
        .says("pass `-y`");
    user.run("plugin install newer.wasm -y")
        .ok()
        .says("in place of 1.0.0");
    user.run("plugin install f.wasm --grant")
        .exits(2)
        .says("--replace");

    for (old, new, says) in [
        (
            "env: FAKE_TOKEN",
            "env: BANK_TOKEN",
            "(new) have the credential `api`",
        ),
        (
            "[ray start --head]",
            "[rm -rf ~/.ssh/* ]",
            "(new) head_start_ray_commands: rm -rf",
        ),
    ] {
        user.write(
            "greedy.wasm",
            edited(&[("version: 1.0.0", "version: 2.0.0"), (old, new)]),
        );
        user.run("plugin install greedy.wasm -y")
            .exits(2)
            .says(says)
            .says("pass `--grant`");
    }
    user.run("plugin install greedy.wasm --grant").ok();
    assert_eq!(
        granted(&user),
        [
            "http:${config:provider.url}",
            "credential:api=${config:provider.url}"
        ],
        "what was revoked stays so"
    );
}

#[test]
fn a_terminal_is_asked_before_anything_is_granted() {
    component("fake");
    test(&[Need::Program("script")], || {
        let user = user();
        user.write("f.wasm", component("fake"));
        let answer = |keys: &str| {
            user.sh(&format!(
                "echo {keys} | script -qec 'raylift plugin install f.wasm' /dev/null"
            ))
        };
        answer("n")
            .exits(1)
            .says("Grant this, and install it? [y/N]");
        user.run("plugin inspect fake")
            .exits(1)
            .says("there is no plugin `fake`");
        answer("y").ok();
        assert_eq!(granted(&user).len(), 3);
    });
}

#[test]
fn a_refusal_names_its_grant_and_a_plugin_in_use_is_not_removed() {
    let cloud = Cloud::start();
    let (mut user, mut cluster) = newcomer(&cloud);
    user.run("plugin install f.wasm --grant").ok();
    user.run("up c.yaml -y -v")
        .ok()
        .says("/list with the credential `api`: 200 OK")
        .never_says("token-of");
    user.run("status c.yaml").ok().never_says("200 OK");
    user.run("plugin remove fake")
        .exits(1)
        .says("only `fake` can remove the machines of `default`");

    // The user's own token goes to no host that only a cluster file has chosen.
    cluster["provider"].as_object_mut().unwrap().remove("token");
    user.describe(&cluster);
    user.variables
        .push(("FAKE_TOKEN".into(), "token-of-ann".into()));
    let refused = user
        .run("status c.yaml --no-config-cache --json")
        .exits(1)
        .json();
    user.sh(refused["error"]["hint"]
        .as_str()
        .unwrap()
        .split('`')
        .nth(1)
        .unwrap())
        .ok()
        .says("It may:");
    assert_eq!(user.status("c.yaml")["state"], "ready");

    user.run("plugin grant fake ssh")
        .exits(2)
        .says("does not request `ssh`");
    user.run("plugin grant fake root")
        .exits(2)
        .says("write http:URL");
    user.run("plugin revoke fake")
        .ok()
        .says("It requests, but may not:");
    user.run("status c.yaml").exits(1).says("may not connect");
    user.run("plugin remove fake").exits(1);
    user.run("plugin grant fake").ok();
    cloud.user("ann").run("down c.yaml -y").ok();
    user.sh(refused["error"]["hint"]
        .as_str()
        .unwrap()
        .split('`')
        .nth(1)
        .unwrap())
        .ok();
    user.run("plugin remove fake").ok();
    assert_eq!(
        user.sh("ls raylift/config/grants raylift/data/plugins | grep fake")
            .stdout,
        ""
    );
    user.run("plugin remove local")
        .exits(2)
        .says("`onprem` is built in");
}

#[test]
fn what_is_not_a_plugin_for_this_raylift_is_refused_with_the_reason() {
    let user = user();
    let refused = |bytes: Vec<u8>| {
        user.write("f.wasm", bytes);
        user.run("plugin install f.wasm --grant").exits(1)
    };
    refused(edited(&[(
        "name: fake\nversion: 1.0.0\nreach: none",
        "name: local\nversion: 1.0.0\n#each:none",
    )]))
    .says("belongs to the built-in plugin `onprem`");
    refused(b"#!/bin/sh".into()).says("not a WebAssembly component");
    refused(component("fake")[..5000].into()).says("it is damaged");

    refused(edited(&[("@1.1.0", "@0.1.0")]))
        .says("built for interface 0.1.0")
        .says("plugin build");
    let mut future = edited(&[("/machines@1.1.0", "/machines@1.3.0")]);
    refused(future.clone())
        .says("built for interface 1.3.0")
        .says("shows interface 1.3.0 or newer");
    raylift_pack::add_section(&mut future, "raylift:built-with", b"7.2.0");
    refused(future.clone()).says("it needs raylift 7.2.0");
    assert_eq!(installed(&user), 0);

    user.write("raylift/data/plugins/fake.wasm", future);
    user.write("c.yaml", "provider: {type: fake}");
    user.run("up c.yaml")
        .exits(1)
        .says("it needs raylift 7.2.0");
    user.write("f.wasm", component("fake"));
    user.run("plugin install f.wasm --grant")
        .exits(2)
        .says("Replace the installed `fake.wasm`");
    user.run("plugin remove fake").ok();
}

fn failed_rules(outcome: &Outcome) -> Vec<String> {
    let rules = outcome.json()["rules"]
        .as_array()
        .unwrap_or_else(|| panic!("{outcome:?}"))
        .clone();
    rules
        .iter()
        .filter(|rule| rule["verdict"] == "failed")
        .map(|rule| rule["rule"].as_str().unwrap().into())
        .collect()
}

#[test]
fn each_broken_plugin_fails_the_rule_that_it_breaks_and_leaves_no_machine() {
    let broken = [
        (
            "gives up on silence",
            "lost-reply",
            "it answers `no-capacity`",
        ),
        (
            "names by key",
            "create-repeats",
            "with the same name and a new key it gives",
        ),
        (
            "loses tags",
            "create-tags",
            "`raylift-slot` of `i-1` should be `0`, and is missing",
        ),
        ("keeps old tags", "set-tags", "should be ``, and is `two`"),
        (
            "hides errors",
            "list-is-whole",
            "for HTTP 401 it lists 0 of 2",
        ),
        (
            "has one kind of error",
            "typed-errors",
            "for HTTP 401 it answers `other`",
        ),
        (
            "lists by prefix",
            "isolation",
            "the list should have nothing",
        ),
        ("panics", "suspend", "src/lib.rs:"),
        ("terminates all", "terminate", "the list should have `i-1`"),
        ("terminates one", "terminate-batch", "not all are gone"),
        ("minds the gone", "terminate-repeats", "no such machine"),
        (
            "tags the dead",
            "terminate-repeats",
            "succeeds for a machine that is gone",
        ),
    ];
    let check = |(bug, rule, says): (&str, &str, &str)| {
        let cloud = Cloud::start();
        let (user, mut cluster) = newcomer(&cloud);
        (cluster["provider"]["bug"], cluster["raylift"]) =
            (json!(bug), json!({"boot_timeout_s": 5}));
        user.describe(&cluster);
        let outcome = user
            .run("plugin test c.yaml --plugin f.wasm --grant -y --json")
            .exits(1)
            .says(says);
        assert_eq!(
            (failed_rules(&outcome), cloud.live()),
            (vec![rule.to_owned()], vec![]),
            "{bug}"
        );
    };
    std::thread::scope(|scope| {
        broken
            .map(|case| scope.spawn(move || check(case)))
            .map(|thread| thread.join().unwrap())
    });
}

#[test]
fn the_suite_says_first_what_it_makes_and_removes_only_that() {
    let cloud = Cloud::start();
    let (user, mut cluster) = newcomer(&cloud);
    cloud.user("bob").up();
    let args = "plugin test c.yaml --plugin f.wasm";
    user.run(&format!("{args} -y"))
        .exits(2)
        .says("pass `--grant`");
    user.run(&format!("{args} --grant"))
        .exits(2)
        .says("This creates up to 3 machines")
        .says("where: zone a")
        .says("pass `-y`");
    assert_eq!(cloud.world().ever_created, 3);
    user.run(&format!("{args} --grant -y"))
        .ok()
        .says("plugin `fake` passes 18 rules");
    assert_eq!((cloud.live().len(), installed(&user)), (3, 0));

    cloud.world().new_state = Some("queued");
    let stuck = user.spawn(&format!("{args} --grant -y"));
    until("it has made machines", || cloud.live().len() == 5);
    signal(stuck.id(), "INT");
    Outcome::from(stuck.wait_with_output().unwrap())
        .exits(130)
        .says("passed   clean-up");
    assert_eq!(cloud.live(), ["i-1", "i-2", "i-3"]);

    cloud.world().new_state = None;
    cloud.world().quota = Some(4);
    user.run(&format!("{args} --grant -y"))
        .exits(1)
        .says("the platform's refusal blocks `create-is-listed`");
    cloud.world().quota = None;
    (cluster["provider"]["bug"], cluster["raylift"]) =
        (json!("terminates nothing"), json!({"boot_timeout_s": 1}));
    user.describe(&cluster);
    user.run(&format!("{args} --grant -y"))
        .exits(1)
        .says("breaks `terminate`, `clean-up`")
        .says("may still have `i-");
}
