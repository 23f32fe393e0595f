//! The usual commands, through a server.

use raylift_rig::{Outcome, checkout, signal, until};
use serde_json::json;

use super::{customer, start};
use crate::fake::Cloud;

#[test]
fn the_commands_work_through_a_server_and_leave_a_record() {
    let (server, cloud) = (start(), Cloud::start());
    let lab = customer(&server, "lab", json!({}), &cloud);
    lab.run("validate c.yaml").ok();
    assert_eq!(
        lab.run("up c.yaml --dry-run --json").ok().plan(),
        "create head, create w-1 w-2"
    );
    lab.run("up c.yaml").exits(2).says("no terminal");
    let answer = |word: &str, command: &str| {
        lab.sh(&format!(
            "echo {word} | script -qec 'raylift {command}' /dev/null"
        ))
    };
    answer("n", "up c.yaml")
        .exits(1)
        .says("outlast the cluster?")
        .never_says("+ create");
    answer("'y\nn'", "up c.yaml")
        .exits(1)
        .says("+ create")
        .says("Apply this plan?");
    assert_eq!(cloud.world().ever_created, 0);

    assert_eq!(lab.up(), "create head, create w-1 w-2");
    assert_eq!((lab.up(), cloud.live().len()), (String::new(), 3));
    assert_eq!(
        cloud.world().machines[0].unit["tags"]["ray-cluster-name"],
        "lab-default"
    );
    assert_eq!(lab.status("default")["state"], "ready");
    assert_eq!(lab.run("list --json").ok().json()[0]["name"], "default");
    assert_eq!(lab.run("list --json --no-server").ok().json(), json!([]));
    assert_eq!(
        lab.run("tenant show --json").ok().json()["usage"]["nodes"],
        3
    );
    lab.run("attach default")
        .exits(2)
        .says("no way to run commands");
    lab.run("demo").exits(2).says("--no-server");
    lab.sh("RAYLIFT_SERVER=http://127.0.0.1:1 RAYLIFT_TOKEN=t raylift list")
        .exits(1)
        .says("pass `--no-server`");
    lab.run("plugin list")
        .ok()
        .says("fake")
        .never_says("localhost")
        .never_says("spark");

    answer("y", "stop default").ok().says("[y/N]");
    assert_eq!(lab.status("default")["state"], "stopped");
    lab.run("start default -y").ok();
    assert_eq!(
        (&lab.status("default")["state"], cloud.world().ever_created),
        (&json!("ready"), 3)
    );
    server
        .operator
        .run("tenant remove lab -y")
        .exits(1)
        .says("has clusters");
    lab.run("down default -y").ok();
    assert_eq!(
        (cloud.live().len(), &server.get("lab")["usage"]["nodes"]),
        (0, &json!(0))
    );

    lab.run("tenant list").says("`operator`");
    let audit = lab
        .run("audit")
        .ok()
        .says("admin-of-lab")
        .says("cluster.up")
        .says("cluster.down")
        .says("secret.set");
    audit.says("refused").never_says("token-of-lab");
    for secret in ["token-of-lab", &lab.token] {
        server
            .operator
            .sh(&format!("grep -rlF -e '{secret}' server server.log"))
            .exits(1);
    }
    for change in ["DELETE FROM audit", "UPDATE audit SET actor = action"] {
        let script =
            format!("import sqlite3; sqlite3.connect('server/server.db').execute('{change}')");
        Outcome::of(server.operator.program("python3").args(["-c", &script]))
            .exits(1)
            .says("append-only");
    }
    server.operator.run("tenant remove lab -y").ok();
    lab.run("list").says("token").never_says("default");
}

#[test]
fn an_operation_outlasts_its_client_and_can_be_cancelled() {
    let (server, cloud) = (start(), Cloud::start());
    let lab = customer(&server, "lab", json!({}), &cloud);
    cloud.world().new_state = Some("pending");
    let client = lab.spawn("up c.yaml -y");
    until("there is a machine", || !cloud.live().is_empty());
    signal(client.id(), "KILL");
    client.wait_with_output().unwrap();
    let mut world = cloud.world();
    world.new_state = None;
    world
        .machines
        .iter_mut()
        .for_each(|machine| machine.state = None);
    drop(world);
    let operation = &server.ended("lab")[0];
    assert_eq!(
        (&operation["state"], cloud.live().len()),
        (&json!("done"), 3)
    );
    let events = server.get(&format!(
        "lab/operations/{}/events",
        operation["id"].as_str().unwrap()
    ));
    assert!(["plan", "node", "end"].iter().all(|kind| {
        events
            .as_str()
            .unwrap()
            .contains(&format!("\"event\":\"{kind}\""))
    }));

    cloud.world().new_state = Some("pending");
    let id = server.launch("lab", "second", &cloud.cluster(0));
    assert_eq!(server.launch("lab", "second", &cloud.cluster(0)), id);
    until("it has a head", || cloud.live().len() == 4);
    lab.run(&format!("operation cancel {id}")).ok();
    assert_eq!(server.ended("lab")[0]["state"], "cancelled");
    lab.run("down second -y").ok();
    assert_eq!(cloud.live().len(), 3);

    let first = server.get("lab/operations?limit=2");
    let rest = server.get(&format!(
        "lab/operations?limit=2&after={}",
        first["next"].as_str().unwrap()
    ));
    assert_eq!(
        (&rest["items"][0]["id"], &rest["next"]),
        (&operation["id"], &json!(null))
    );
}

#[test]
fn the_python_api_goes_through_the_server() {
    let (server, cloud) = (start(), Cloud::start());
    let lab = customer(&server, "lab", json!({}), &cloud);
    let python = |code: &str| {
        let mut command = lab.program("python3");
        command.args([
            "-Bc",
            &format!("import raylift\ncluster = raylift.Cluster('c.yaml')\n{code}"),
        ]);
        Outcome::of(command.env("PYTHONPATH", checkout().join("python"))).ok()
    };
    python("cluster.up()\nprint(cluster.status().state)").says("ready");
    assert_eq!(
        server.get("lab/clusters/default")["nodes"]
            .as_array()
            .unwrap()
            .len(),
        3
    );
    python("cluster.down()");
    assert_eq!(cloud.live().len(), 0);
}

#[test]
fn slips_are_refused_or_named_and_a_files_plugin_is_the_uploaded_one() {
    let (server, cloud) = (start(), Cloud::start());
    let lab = customer(&server, "lab", json!({}), &cloud);
    server
        .operator
        .run("token create boss --tenant lab --role operator")
        .exits(2)
        .says("the whole server");
    server
        .operator
        .run("token create bob")
        .exits(2)
        .says("`--tenant`");
    for (policy, words) in [
        ("limits: {hourly: 5}", "a launch is refused unless"),
        ("prices: [{provider: gpc, hourly: 2}]", "no provider `gpc`"),
    ] {
        server.operator.write("other.yaml", policy);
        server
            .operator
            .run("tenant set other other.yaml")
            .ok()
            .says(words);
    }
    server
        .operator
        .run("tenant show other")
        .ok()
        .says("2 an hour");

    let mut cluster = cloud.cluster(0);
    cluster["raylift"] = json!({"plugin": {"source": "fake.wasm", "version": "9"}});
    lab.describe(&cluster);
    lab.run("up c.yaml -y")
        .exits(2)
        .says("a tenant's admin uploads it");
    cluster["raylift"] = json!({"plugin": {"source": "fake.wasm"}});
    lab.describe(&cluster);
    assert_eq!(lab.up(), "create head");
    lab.write("hosts.yaml", "provider: {type: local, head_ip: 127.0.0.1}");
    lab.run("up hosts.yaml -y -n hosts")
        .exits(1)
        .says("`allow.ssh`");
}
