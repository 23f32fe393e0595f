//! Replacing a plugin while it has a cluster.

use raylift_rig::{User, checkout};
use serde_json::json;

use super::{cluster, install};
use crate::fake::Cloud;
use crate::user;

fn needs_rack(component: &mut [u8]) {
    crate::overwrite(component, "needs-nothing", "needs-a-rack");
}

fn launched(cloud: &Cloud) -> User {
    let user = user();
    install(&user, json!({}), |_| {});
    user.describe(&cluster(cloud));
    user.up();
    user
}

#[test]
fn a_cluster_that_the_new_version_cannot_read_is_removed_by_the_old_one() {
    for is_from_first_release in [false, true] {
        let cloud = Cloud::start();
        let user = launched(&cloud);
        if is_from_first_release {
            let database =
                rusqlite::Connection::open(user.path("raylift/state/raylift.db")).unwrap();
            let forget =
                |table| format!("UPDATE {table} SET spec = json_remove(spec, '$.read_by');");
            database
                .execute_batch(&["clusters", "locations"].map(forget).concat())
                .unwrap();
        }
        install(&user, json!({"version": "1.1.0"}), |_| {})
            .says("`c`: it can read the stored config");
        user.run("status c").ok().never_says("stays with");
        install(&user, json!({"version": "2.0.0"}), needs_rack)
            .says("`c` stays with its version")
            .says("missing field `rack`");
        user.run("status c")
            .ok()
            .says("is ready")
            .says("stays with `fake` 1.0.0");
        user.run("down c.yaml -y").ok();
        assert!(cloud.live().is_empty());
    }
}

#[test]
fn an_edited_file_moves_the_cluster_to_the_new_version_with_its_machines() {
    let cloud = Cloud::start();
    let (user, mut file) = (launched(&cloud), cluster(&cloud));
    install(&user, json!({"version": "2.0.0"}), needs_rack);
    file["provider"]["rack"] = json!("top");
    user.describe(&file);
    user.run("up c.yaml -y").ok();
    user.run("status c")
        .ok()
        .never_says("stays with")
        .never_says("runs version");
    assert_eq!(cloud.world().ever_created, 2);

    user.run("plugin remove fake --force").ok();
    user.write("f.wasm", "another build");
    let said = user
        .run("down c -y")
        .exits(1)
        .says("needs the plugin `fake` 2.0.0")
        .stderr;
    let remedy = said
        .split_once("get it back with `")
        .unwrap()
        .1
        .split('`')
        .next()
        .unwrap();
    user.sh(&format!("{remedy} --grant && raylift down c -y"))
        .ok();
    assert!(cloud.live().is_empty());
}

#[test]
fn a_server_keeps_the_version_that_a_cluster_needs() {
    let (server, cloud) = (
        raylift_rig::Server::start(user(), "--listen 127.0.0.1:0"),
        Cloud::start(),
    );
    let lab = server.tenant(
        "lab",
        &json!({"allow": {"networks": ["127.0.0.1/32"], "plugins": true}}),
    );
    install(&lab, json!({}), |_| {});
    lab.describe(&cluster(&cloud));
    lab.up();
    install(&lab, json!({"version": "2.0.0"}), needs_rack).says("`c` stays with its version");
    lab.run("plugin inspect fake").ok().says("provider.rack");
    lab.run("down c -y").ok();
    assert!(cloud.live().is_empty());
}

/// This plugin keeps its machines in its notes.
#[test]
fn notes_are_erased_with_their_cluster() {
    let (user, plugin) = (
        user(),
        checkout().join("tests/fixtures/0.1.0/machines.wasm"),
    );
    user.run_args(&["plugin", "install", "--grant", plugin.to_str().unwrap()])
        .ok();
    user.describe(&json!({
        "provider": {"type": "kept-machines"},
        "available_node_types": {"head": {"max_workers": 0}},
        "head_node_type": "head",
        "raylift": {"wait_for_ray": false},
    }));
    user.up();
    assert!(user.has_stored("ray-node-name"));
    user.run("down c.yaml -y").ok();
    user.run("status c.yaml").ok();
    assert!(!user.has_stored("ray-node-name"));
}
