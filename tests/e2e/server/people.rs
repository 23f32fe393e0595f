//! Users: whose a cluster is, their limits and budgets, and removing them.

use std::io::{Read, Write};

use raylift_rig::{Server, Tenant, User, until};
use serde_json::{Value, json};

use super::{customer, policy, start};
use crate::fake::Cloud;

/// A member who is logged in, and their token.
fn member(server: &Server, lab: &Tenant, cloud: &Cloud, name: &str) -> (User, String) {
    lab.run(&format!("user set {name} --role member")).ok();
    let (user, token) = (
        crate::user(),
        lab.run(&format!("token create laptop --user {name}"))
            .ok()
            .stdout,
    );
    user.run_with_input(&["login", &server.url], &token)
        .ok()
        .says(name);
    user.describe(&cloud.cluster(1));
    (user, token.trim().to_owned())
}

fn set_rules(server: &Server, mut rules: Value) {
    raylift_core::config::fill_in(&mut rules, &policy(json!({})));
    server.set_policy("lab", &rules);
}

#[test]
fn a_colleagues_cluster_takes_adopt_and_counts_against_its_owners_limits() {
    let (mut server, cloud) = (start(), Cloud::start());
    let lab = customer(&server, "lab", json!({}), &cloud);
    let [first, second] = ["first", "second"].map(|name| member(&server, &lab, &cloud, name).0);
    let owner = || lab.run("list --json").ok().json()[0]["owner"].clone();
    set_rules(
        &server,
        json!({"per_user": {"nodes": 3}, "users": {"second": {"nodes": 1}}}),
    );
    first.up();
    first
        .run("up c.yaml -y -n more")
        .exits(1)
        .says("for `first` the limit on `nodes` is 3, with 2 in use");
    server.end("KILL");
    server.start_again("");
    for command in ["up c.yaml", "down default", "stop default", "start default"] {
        second
            .run(&format!("{command} -y"))
            .exits(1)
            .says("belongs to `first`")
            .says("--adopt");
    }
    second
        .run("up c.yaml -y --adopt")
        .exits(1)
        .says("for `second` the limit on `nodes` is 1");
    set_rules(&server, json!({"forbid_adopt": true}));
    second
        .run("down default -y --adopt")
        .exits(1)
        .says("forbids `--adopt`");
    lab.run("up default -y").ok();
    assert_eq!((owner(), cloud.live().len()), (json!("first"), 2));

    set_rules(&server, json!({}));
    second.run("up c.yaml -y --adopt").ok();
    assert_eq!(owner(), "second");
    first
        .run("down default -y")
        .exits(1)
        .says("belongs to `second`");
    second.run("down default -y").ok();

    first.describe(&cloud.cluster_for_jobs(0));
    let run = first
        .run("run c.yaml -y --detach --json -- sleep 1000")
        .ok()
        .json();
    let id = run["id"].as_str().unwrap();
    assert_eq!(run["submitted_by"], "first");
    until("the run has a cluster", || owner() == "first");
    second
        .run(&format!("runs cancel {id}"))
        .exits(1)
        .says("belongs to `first`");
    first.run(&format!("runs cancel {id}")).ok();
}

#[test]
fn a_budget_warns_then_refuses_new_machines_and_can_stop_those_that_run() {
    let (mut server, cloud) = (start(), Cloud::start());
    let lab = customer(&server, "lab", json!({}), &cloud);
    let (user, _) = member(&server, &lab, &cloud, "=first");
    let set_budget = |server: &Server, budget: Value, of_user: Value| {
        set_rules(
            server,
            json!({"prices": [{"hourly": 3600}], "budget": budget, "users": {"=first": {"monthly": of_user}}}),
        );
    };
    set_rules(&server, json!({"budget": {"monthly": 10}}));
    user.run("up c.yaml -y").exits(1).says("no price");
    set_budget(&server, json!({"monthly": 1e6}), Value::Null);
    user.run("up c.yaml -y").ok().never_says("budget");
    lab.run("up c.yaml -y -n other").ok();
    set_budget(&server, json!({"monthly": 1e6, "warn_at": 0}), Value::Null);
    user.run("up c.yaml -y")
        .ok()
        .says("of a monthly budget of 1000000.00");

    set_budget(&server, json!({}), json!(0.01));
    user.run("up c.yaml -y -n more")
        .exits(1)
        .says("`=first` has spent")
        .says("no machine is added");
    user.run("up c.yaml -y --min-workers 2")
        .exits(1)
        .says("no machine is added");
    assert_eq!(cloud.world().ever_created, 5);
    let mut rules = policy(json!({}));
    rules["budget"] = json!({"monthly": 0.01, "when_spent": "delete"});
    server.operator.write("lower.yaml", rules.to_string());
    server
        .operator
        .run("tenant set lab lower.yaml")
        .exits(2)
        .says("would delete")
        .says("`other`");
    assert!(!server.get("lab").to_string().contains("delete"));
    set_budget(&server, json!({"when_spent": "stop"}), json!(0.01));
    until("the budget has stopped it", || {
        server.get("lab")["usage"]["nodes"] == 3
    });
    assert_eq!(
        ["default", "other"].map(|name| lab.status(name)["state"].clone()),
        ["stopped", "ready"]
    );
    user.run("start default -y")
        .exits(1)
        .says("no machine is added");
    set_budget(
        &server,
        json!({"monthly": 0.01, "when_spent": "delete"}),
        Value::Null,
    );
    until("the budget has deleted it", || {
        server.get("lab")["usage"]["nodes"] == 0
    });
    lab.run("audit")
        .ok()
        .says("budget.spent")
        .says("cluster.stop");

    // Each node costs one a second, and the figures outlast a kill.
    server.ended("lab");
    let rows = lab.run("usage --by user --json").ok().json()["rows"].take();
    let [cost, hours] = ["cost", "node_hours"].map(|key| rows[0][key].as_f64().unwrap());
    assert!(
        rows[0]["user"] == "=first" && cost > 0.01 && (cost - hours * 3600.0).abs() < 1e-6,
        "{rows}"
    );
    server.end("KILL");
    server.start_again("");
    assert_eq!(
        server.operator.run("usage --by user --json").ok().json()["rows"],
        rows
    );
    lab.run("usage --csv").ok().says("\nlab,'=first,default,");
    lab.run("usage --month 2020-01")
        .ok()
        .says("the cost in 2020-01 is 0.00");
    lab.run("usage --month January").exits(2).says("2027-01");
}

#[test]
fn removing_a_user_ends_their_tokens_and_streams_and_a_new_tenant_has_no_users() {
    let (server, cloud) = (start(), Cloud::start());
    let lab = customer(&server, "lab", json!({}), &cloud);
    let (user, token) = member(&server, &lab, &cloud, "first");
    let ask = |token: &str| {
        let body = json!({"file": {"text": cloud.cluster(0).to_string()}, "ask": true});
        server
            .call(token, "POST /v1/tenants/lab/clusters/c/up", &body)
            .1["id"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let id = ask(&lab.token);
    user.run(&format!("operation cancel {id}"))
        .exits(1)
        .says("belongs to `admin-of-lab`");
    let mut stream = std::net::TcpStream::connect(server.address()).unwrap();
    write!(stream, "GET /v1/tenants/lab/operations/{id}/events HTTP/1.0\r\nauthorization: Bearer {token}\r\n\r\n").unwrap();
    stream.read_exact(&mut [0]).unwrap();

    user.run("token create longer")
        .exits(2)
        .says("only for a session");
    lab.run("user set boss --role admin").ok();
    let boss = lab
        .run("token create laptop --user boss --role admin")
        .ok()
        .stdout;
    server.call(
        boss.trim(),
        "POST /v1/tenants/lab/tokens",
        &json!({"name": "spare", "role": "admin"}),
    );
    lab.run("user remove boss -y")
        .ok()
        .says("they made a token for `spare`");
    server.operator.run("user remove boss -y").ok();
    lab.run("user set boss --role admin")
        .exits(1)
        .says("removed from the whole server");

    lab.run("user set first --role viewer").ok();
    user.run("up c.yaml -y")
        .exits(1)
        .says("needs the role `member`");
    lab.run("token create high --user first")
        .exits(2)
        .says("does not have the role `member`");
    lab.run("user set first --role operator")
        .exits(2)
        .says("for the whole server");
    lab.run("user remove first -y").ok();
    stream
        .set_read_timeout(Some(std::time::Duration::from_secs(120)))
        .unwrap();
    stream.read_to_end(&mut Vec::new()).unwrap();
    assert!(server.get(&format!("lab/operations/{id}"))["ended"].is_null());
    lab.run("user set first --role member").ok();
    user.run("list").exits(1).says("revoked");

    lab.run(&format!("operation cancel {id}")).ok();
    server.operator.run("tenant remove lab -y").ok();
    assert_eq!(
        server
            .tenant("lab", &json!({}))
            .run("user list --json")
            .ok()
            .json(),
        json!([])
    );
}
