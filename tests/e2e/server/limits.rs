//! A tenant's limits, at launch and at scale-up.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use raylift_rig::until;
use serde_json::{Value, json};

use super::{customer, policy, start};
use crate::fake::{Cloud, reply, serve};

#[test]
fn twenty_racing_launches_never_pass_a_limit() {
    let (server, cloud) = (start(), Cloud::start());
    let lab = customer(&server, "lab", json!({"nodes": 10}), &cloud);
    std::thread::scope(|scope| {
        for number in 0..20 {
            let (server, file) = (&server, cloud.cluster(2));
            scope.spawn(move || server.launch("lab", &format!("c{number}"), &file));
        }
    });
    let (done, refused): (Vec<_>, Vec<_>) = server
        .ended("lab")
        .into_iter()
        .partition(|one| one["state"] == "done");
    assert_eq!(
        (done.len(), cloud.world().ever_created),
        (3, 9),
        "{refused:?}"
    );
    for operation in refused {
        let message = operation["error"]["message"].as_str().unwrap();
        assert!(
            message.contains("limit on `nodes` is 10, with 9 in use"),
            "{message}"
        );
    }
    assert_eq!(
        lab.run("list --json").ok().json().as_array().unwrap().len(),
        3
    );
    lab.run("audit")
        .ok()
        .says("refused")
        .says("limit on `nodes`");
    lab.run(&format!("down {} -y", done[0]["cluster"].as_str().unwrap()))
        .ok();
    lab.up();
}

#[test]
fn each_limit_is_named_with_what_is_in_use() {
    let (server, cloud) = (start(), Cloud::start());
    let (lab, mut file) = (
        customer(&server, "lab", json!({}), &cloud),
        cloud.cluster(1),
    );
    file["available_node_types"]["head"]["resources"] = json!({"CPU": 2});
    file["available_node_types"]["w"]["resources"] = json!({"CPU": 1});
    file["available_node_types"]["w"]["node_config"] = json!({"size": "big"});
    lab.describe(&file);
    // The file understates its worker, and the operator's table counts.
    let prices = json!([{"node_config": {"size": "big"}, "hourly": 3, "cpus": 8, "accelerators": 1}, {"hourly": 0.5}]);
    let limit = |limits: Value| {
        server.set_policy(
            "lab",
            &json!({"allow": policy(json!({}))["allow"], "limits": limits, "prices": prices}),
        )
    };
    limit(json!({}));
    lab.up();
    for (name, most, used) in [
        ("clusters", 1, 1.0),
        ("nodes", 3, 2.0),
        ("cpus", 19, 10.0),
        ("accelerators", 1, 1.0),
        ("hourly", 6, 3.5),
    ] {
        limit(json!({name: most}));
        lab.run("up c.yaml -y -n second")
            .says(&format!("limit on `{name}` is {most}, with {used} in use"));
    }
    assert_eq!(cloud.world().ever_created, 2);

    // An edit that passes a limit costs no machine, and one that is not carried out frees no room.
    limit(json!({"cpus": 10}));
    file["available_node_types"]["head"]["node_config"] = json!({"size": "big"});
    lab.describe(&file);
    lab.run("up c.yaml -y").exits(1).says("would make it 16");
    (
        file["available_node_types"]["head"]["node_config"],
        file["available_node_types"]["w"]["node_config"],
    ) = (json!({}), json!({}));
    lab.describe(&file);
    cloud.world().broken = Some("terminate");
    lab.run("up c.yaml -y").exits(1).says("not today");
    until("a list has been taken in", || {
        lab.status("default")["nodes"].as_array().unwrap().len() == 2
    });
    lab.run("up c.yaml -y -n second")
        .says("limit on `cpus` is 10, with 10 in use");
    assert_eq!((cloud.live().len(), cloud.world().ever_created), (2, 2));

    limit(json!({"requests_per_second": 1}));
    let refused = (0..50)
        .map(|_| server.call(&lab.token, "GET /v1/me", &Value::Null))
        .find(|(status, _)| *status == 429);
    assert!(
        refused
            .unwrap()
            .1
            .to_string()
            .contains("`requests_per_second` is 1")
    );
}

#[test]
fn the_servers_controller_scales_up_to_the_limit_and_stops_an_idle_cluster() {
    let (server, cloud) = (start(), Cloud::start());
    let (lab, mut file) = (
        customer(&server, "lab", json!({"nodes": 3}), &cloud),
        cloud.cluster(0),
    );
    file["available_node_types"]["head"]["resources"] = json!({"CPU": 0});
    file["available_node_types"]["w"]["resources"] = json!({"CPU": 1});
    lab.describe(&file);
    lab.up();
    cloud.world().ray.set_tasks(6);
    until("it says why it stops", || {
        lab.run("monitor default --no-follow")
            .stdout
            .contains("limit on `nodes` is 3")
    });
    until("it has used its room", || cloud.live().len() == 3);
    assert_eq!(cloud.world().ever_created, 3);
    server.set_policy("lab", &policy(json!({"nodes": 5})));
    until("it has used the new room", || cloud.live().len() == 5);

    cloud.world().ray.set_tasks(0);
    file["raylift"] = json!({"autostop": {"idle_minutes": 0.02, "action": "delete"}});
    lab.describe(&file);
    lab.up();
    until("it has ended", || {
        cloud.live().is_empty() && server.get("lab")["usage"]["nodes"] == 0
    });
    assert_eq!(cloud.world().ever_created, 5);
    lab.run("audit")
        .ok()
        .says("controller")
        .says("create w-")
        .says("the cluster is removed now");
}

#[test]
fn plugin_calls_past_the_limit_wait_their_turn() {
    let (server, cloud) = (start(), Cloud::start());
    let lab = customer(&server, "lab", json!({"plugin_calls": 2}), &cloud);
    // The calls that have arrived, and how many of them may be answered.
    let gate = Arc::new((AtomicUsize::new(0), AtomicUsize::new(0)));
    let shared = gate.clone();
    let url = serve(move |_| {
        let number = shared.0.fetch_add(1, SeqCst);
        until("it is let through", || shared.1.load(SeqCst) > number);
        reply("403 Forbidden", "not today")
    });
    lab.run(&format!("plugin grant fake credential:api={url}"))
        .ok();
    let mut file = cloud.cluster(0);
    file["provider"]["url"] = json!(url);
    (0..6).for_each(|number| drop(server.launch("lab", &format!("c{number}"), &file)));
    until("two have arrived", || gate.0.load(SeqCst) >= 2);
    // Another tenant is not held up, and its launch gives a third call the time to slip through.
    customer(&server, "other", json!({}), &cloud).up();
    assert_eq!(gate.0.load(SeqCst), 2);
    gate.1.store(usize::MAX, SeqCst);
    assert!(server.ended("lab").iter().all(|one| {
        one["error"]["message"]
            .as_str()
            .unwrap()
            .contains("not today")
    }));
}

#[test]
fn uploads_have_a_limit_and_an_empty_policy_lifts_none() {
    let server = start();
    let lab = server.tenant("lab", &json!({"limits": {"upload_mib": 1}}));
    lab.write("data/big", vec![b'x'; 2 << 20]);
    let provider = json!({"type": "local", "head_ip": "127.0.0.2"});
    lab.describe(&json!({"provider": provider, "auth": {"ssh_user": "ann"}, "file_mounts": {"~/data": "data"}}));
    for text in ["", "# limits: {}\n"] {
        server.operator.write("policy.yaml", text);
        server
            .operator
            .run("tenant set lab policy.yaml")
            .exits(2)
            .says("is empty");
    }
    lab.run("up c.yaml -y")
        .exits(1)
        .says("limit on `upload_mib` is 1, with 0 in use");
    assert_eq!(
        server
            .operator
            .sh("find server/tenants -name big")
            .ok()
            .stdout,
        ""
    );
}

#[test]
fn a_machine_that_a_tenants_plugin_hides_counts_until_it_is_deleted() {
    let (server, cloud) = (start(), Cloud::start());
    let (lab, mut file) = (
        customer(&server, "lab", json!({"nodes": 4}), &cloud),
        cloud.cluster(2),
    );
    file["raylift"] = json!({"autoscaler": "off"});
    lab.describe(&file);
    lab.up();
    let hidden = cloud.live();
    cloud.world().unlisted = hidden.clone();
    until("it lists nothing", || {
        lab.status("default")["state"] == "absent"
    });
    std::thread::sleep(std::time::Duration::from_millis(300));
    lab.status("default");
    lab.run("up c.yaml -y -n more")
        .exits(1)
        .says("limit on `nodes` is 4, with 3 in use");

    lab.up();
    until("the hidden ones are gone", || {
        cloud.live().iter().all(|id| !hidden.contains(id))
    });
    let live = cloud.live();
    assert_eq!(live.len(), 3);
    // One that is said to have stopped by itself counts until `stop` has asked for that.
    cloud
        .world()
        .machines
        .iter_mut()
        .for_each(|machine| machine.state = Some("stopped"));
    lab.run("stop default -y").ok();
    until("they no longer count", || {
        lab.status("default")["state"] == "stopped" && server.get("lab")["usage"]["nodes"] == 0
    });
    lab.run("start default -y").ok();
    assert_eq!(cloud.live(), live);
    cloud.world().unlisted = live;
    lab.run("down default -y").ok();
    until("all are gone", || cloud.live().is_empty());
    assert_eq!(server.get("lab")["usage"]["nodes"], 0);
}
