//! These run natively, against scripted replies: `cargo test`.

use raylift_sdk::testing::FakeHost;

use super::*;

const CLUSTER: &str = "https://ray.example/clusters/a%20b";

fn cluster(host: &FakeHost) -> Cluster<'_, Service> {
    host.cluster(
        json!({"cluster_name": "a b", "provider": {"url": "https://ray.example", "image": "new"}}),
    )
}

#[test]
fn a_cluster_that_is_not_found_is_absent() {
    let host = FakeHost::default();
    host.expect_http("GET", CLUSTER, 404, json!("no such cluster"));
    assert_eq!(
        Service::observe(&cluster(&host), Purpose::Status)
            .unwrap()
            .state,
        State::Absent
    );
}

#[test]
fn a_new_image_waits_for_leave_to_restart() {
    let host = FakeHost::default();
    let live = json!({"spec": {"image": "old", "workers": 2}, "tags": {}, "version": 7, "state": "running"});
    host.expect_http("GET", CLUSTER, 200, live);
    let snapshot = Service::observe(&cluster(&host), Purpose::Plan)
        .unwrap()
        .snapshot;
    let mut changes = Service::diff(&cluster(&host), &snapshot).unwrap();
    assert_eq!(
        changes.remove(0),
        Change::field(Effect::Restart, "image", "old", "new")
    );

    host.expect_http("PUT", CLUSTER, 200, json!(null));
    Service::apply(
        &cluster(&host),
        &Order {
            snapshot,
            changes,
            ..Order::default()
        },
    )
    .unwrap();
    assert_eq!(
        host.bodies()[1],
        json!({"spec": {"image": "old", "workers": 0}, "tags": {}, "version": 7})
    );
}
