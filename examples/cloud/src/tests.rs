//! These run natively, against scripted replies: `cargo test`.

use raylift_sdk::testing::FakeHost;

use super::*;

const API: &str = "https://vms.example";

fn cluster(host: &FakeHost) -> Cluster<'_, Cloud> {
    host.cluster(json!({"provider": {"url": API}}))
}

#[test]
fn a_create_is_pending_until_every_operation_is_done() {
    let host = FakeHost::default();
    let (mut cluster, units) = (cluster(&host), [Unit::default(), Unit::default()]);
    for id in ["a", "b"] {
        host.expect_http(
            "POST",
            &format!("{API}/vms"),
            202,
            json!({"id": id, "done": false}),
        );
    }
    let Ok(Step::Pending { state, .. }) = Cloud::create(&cluster, &units) else {
        panic!("it should be pending")
    };

    cluster.resume = Some(state);
    host.expect_http(
        "GET",
        &format!("{API}/operations/a"),
        200,
        json!({"id": "a", "done": true, "vm": "vm-1"}),
    );
    host.expect_http(
        "GET",
        &format!("{API}/operations/b"),
        200,
        json!({"id": "b", "done": true, "error": "no capacity"}),
    );
    let Ok(Step::Done(results)) = Cloud::create(&cluster, &units) else {
        panic!("it should be done")
    };
    let results: Vec<_> = results
        .into_iter()
        .map(|result| result.map_err(|error| error.kind))
        .collect();
    assert_eq!(results, [Ok("vm-1".to_owned()), Err(ErrorKind::NoCapacity)]);
}

#[test]
fn a_page_that_fails_fails_the_list() {
    let host = FakeHost::default();
    let first = format!("{API}/vms?cluster=test");
    host.expect_http("GET", &first, 200, json!({"vms": [], "next": "vm-1"}));
    host.expect_http(
        "GET",
        &format!("{first}&after=vm-1"),
        503,
        json!("try later"),
    );
    assert_eq!(
        Cloud::list(&cluster(&host), false).unwrap_err().kind,
        ErrorKind::Transient
    );
}
