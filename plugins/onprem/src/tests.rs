use raylift_sdk::testing::FakeHost;
use raylift_sdk::{Error, ErrorKind, MachineState, tag};
use serde_json::{Value, json};

use super::*;

fn rack() -> Value {
    json!({"provider": {"head_ip": "h", "worker_ips": ["a", "b"]}})
}

fn worker(name: &str) -> Unit<NodeConfig> {
    Unit {
        name: name.into(),
        tags: [(tag::NAME.into(), name.into())].into(),
        ..Unit::default()
    }
}

fn surveyed(reports: [Result<&str>; 3]) -> FakeHost {
    let host = FakeHost::default();
    for (name, report) in ["h", "a", "b"].into_iter().zip(reports) {
        host.expect_ssh(name, report);
    }
    host
}

#[test]
fn an_unreachable_host_is_unknown_and_a_foreign_one_is_not_listed() {
    let down = Err(Error::new(ErrorKind::Transient, "no route"));
    let ours = "cluster test\ntags {\"ray-node-type\":\"head\",\"x\":\"1\"}\ntags {\"x\":\"2\"}\n";
    let host = surveyed([Ok(ours), Ok("cluster other\n"), down]);
    let [head, b] = Onprem::list(&host.cluster(rack()), false)
        .unwrap()
        .try_into()
        .unwrap();
    assert_eq!((head.tag("x"), head.misplaced), (Some("2"), false));
    assert_eq!((b.id.as_str(), b.state), ("b", MachineState::Unknown));
}

#[test]
fn hosts_from_ray_up_are_known_by_the_head_that_they_joined() {
    let head = "addresses 10.0.0.1\njoined 10.0.0.1:6379\nbootstrap {\"cluster_name\":\"test\",\"provider\":{\"type\":\"local\"}}";
    let host = surveyed([
        Ok(head),
        Ok("joined 10.0.0.1:6379"),
        Ok("joined 10.0.0.9:6379"),
    ]);
    let machines = Onprem::list(&host.cluster(rack()), false).unwrap();
    assert_eq!(
        machines
            .iter()
            .map(|machine| machine.id.as_str())
            .collect::<Vec<_>>(),
        ["h", "a"]
    );
}

#[test]
fn create_claims_a_free_host_and_names_the_owner_of_a_taken_one() {
    let host = surveyed([Ok(""), Ok("cluster other"), Ok("")]);
    host.expect_ssh("b", Ok("cluster test\ntags {\"ray-node-name\":\"w1\"}"));
    let Step::Done(results) =
        Onprem::create(&host.cluster(rack()), &[worker("w1"), worker("w2")]).unwrap()
    else {
        panic!("create should not be pending");
    };
    assert_eq!(results[0].as_ref().unwrap(), "b");
    assert_eq!(
        results[1].as_ref().unwrap_err().message,
        "`a` belongs to cluster `other`"
    );
}

#[test]
fn limits_default_to_the_hosts_and_are_capped_at_them() {
    let limits = |config: Value| {
        let found = Onprem::normalize(&FakeHost::default().cluster(config));
        let node_type = &found.node_types["available_node_types"]["local.cluster.node"];
        (
            node_type["min_workers"].as_u64().unwrap(),
            node_type["max_workers"].as_u64().unwrap(),
        )
    };
    let with = |key: &str, value: u32| {
        let mut config = rack();
        config[key] = value.into();
        config
    };
    assert_eq!(limits(rack()), (2, 2));
    assert_eq!(limits(with("min_workers", 9)), (2, 2));
    assert_eq!(limits(with("min_workers", 0)), (0, 2));
    assert_eq!(limits(with("max_workers", 1)), (1, 1));
}

#[test]
fn a_host_cannot_carry_a_user_a_port_or_an_option() {
    let config = json!({"provider": {"head_ip": "me@h", "worker_ips": ["a:22", "-oX", "fe80::1"]}});
    let found = Onprem::normalize(&FakeHost::default().cluster(config));
    assert_eq!(
        found.errors(),
        [
            "/provider/head_ip",
            "/provider/worker_ips/0",
            "/provider/worker_ips/1"
        ]
    );
}
