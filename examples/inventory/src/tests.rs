//! These run natively, against scripted replies: `cargo test`.

use raylift_sdk::testing::FakeHost;
use serde_json::Value;

use super::*;

const LEASES: &str = "https://hosts.example/leases";

fn cluster(host: &FakeHost) -> Cluster<'_, Service> {
    host.cluster(json!({"cluster_name": "a b", "provider": {"url": "https://hosts.example/"}}))
}

fn lease(id: &str, state: &str) -> Value {
    json!({"id": id, "address": "192.0.2.1", "state": state, "tags": {}})
}

#[test]
fn every_page_is_listed() {
    let host = FakeHost::default();
    let first = format!("{LEASES}?cluster=a%20b");
    host.expect_http(
        "GET",
        &first,
        200,
        json!({"leases": [lease("1", "ready")], "next": "1"}),
    );
    host.expect_http(
        "GET",
        &format!("{first}&after=1"),
        200,
        json!({"leases": [lease("2", "odd")]}),
    );
    let states: Vec<_> = Service::list(&cluster(&host), false)
        .unwrap()
        .iter()
        .map(|machine| machine.state)
        .collect();
    assert_eq!(states, [MachineState::Running, MachineState::Unknown]);
}

#[test]
fn each_unit_gets_its_own_result() {
    let host = FakeHost::default();
    host.expect_http("POST", LEASES, 201, lease("1", "preparing"));
    host.expect_http("POST", LEASES, 409, json!("no host is free"));
    let units = ["one", "two"].map(|name| Unit {
        name: name.into(),
        ..Unit::default()
    });
    let Ok(Step::Done(results)) = Service::create(&cluster(&host), &units) else {
        panic!("it should be done")
    };
    let results: Vec<_> = results
        .into_iter()
        .map(|result| result.map_err(|error| error.kind))
        .collect();
    assert_eq!(results, [Ok("1".to_owned()), Err(ErrorKind::NoCapacity)]);
    assert_eq!(host.bodies()[1]["name"], "two");
}

#[test]
fn terminating_what_is_gone_is_no_error() {
    let host = FakeHost::default();
    host.expect_http(
        "DELETE",
        &format!("{LEASES}/1"),
        404,
        json!("no such lease"),
    );
    assert_eq!(
        Service::terminate(&cluster(&host), &["1".into()]).unwrap(),
        Step::Done(())
    );
}
