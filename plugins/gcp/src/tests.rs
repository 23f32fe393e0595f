use raylift_sdk::testing::FakeHost;
use raylift_sdk::{ErrorKind, MachineState};
use serde_json::json;

use super::*;
use crate::api::{Failure, Operation};
use crate::inventory::Resource;
use crate::prepare::{iam, keys, node_types};
use crate::tpu::Slice;

fn node(config: Value) -> NodeConfig {
    serde_json::from_value(config).unwrap()
}

/// The paths of the errors in a file with this head, after the name of its type.
fn errors(head: Value) -> Vec<String> {
    let host = FakeHost::default();
    let file = json!({
        "provider": {"project_id": "p", "availability_zone": "us-west1-a"}, "auth": {"ssh_user": "u"},
        "available_node_types": {"h": {"node_config": head}}, "head_node_type": "h",
    });
    Gcp::normalize(&host.cluster(file))
        .errors()
        .iter()
        .map(|path| path.replace("/available_node_types/h/node_config", ""))
        .collect()
}

#[test]
fn each_generation_has_its_chips_and_hosts() {
    let shape = |config: Value| {
        Slice::of(&node(config))
            .map(|slice| (slice.name, slice.hosts, slice.chips_per_host))
            .unwrap()
    };
    for (name, hosts, chips) in [
        ("v2-8", 1, 4),
        ("v3-32", 4, 4),
        ("v4-16", 2, 4),
        ("v5p-8", 1, 4),
        ("v5litepod-1", 1, 1),
        ("v5litepod-8", 1, 8),
        ("v6e-16", 4, 4),
        ("tpu7x-16", 2, 4),
    ] {
        assert_eq!(
            shape(json!({"acceleratorType": name})),
            (name.into(), hosts, chips)
        );
    }
    assert_eq!(
        shape(json!({"acceleratorConfig": {"type": "V4", "topology": "2x2x4"}})),
        ("v4-32".into(), 4, 4)
    );
    assert_eq!(
        shape(json!({"acceleratorConfig": {"type": "V5LITE_POD", "topology": "2x4"}})),
        ("v5litepod-8".into(), 1, 8)
    );
}

#[test]
fn a_wrong_tpu_is_named_offline() {
    let config = |kind: &str, topology: &str| json!({"acceleratorConfig": {"type": kind, "topology": topology}});
    for typed in ["v4", "4-8", "v9-8", "v4-0", "v4-+8"] {
        assert_eq!(
            errors(json!({"acceleratorType": typed})),
            ["/acceleratorType"],
            "{typed}"
        );
    }
    let both = json!({"acceleratorType": "v4-8", "acceleratorConfig": {}});
    for wrong in [
        config("V3", "2x2"),
        config("v4", "2x2x1"),
        config("V4", "2"),
        config("V4", "9999x9999x9999"),
        json!({"acceleratorConfig": {}}),
        both,
    ] {
        assert_eq!(errors(wrong.clone()), ["/acceleratorConfig"], "{wrong}");
    }
    assert_eq!(
        (
            errors(json!({"acceleratorType": "v4-16"})),
            errors(json!({}))
        ),
        (vec![String::new()], vec![String::new()])
    );
    assert_eq!(
        (
            errors(config("V4", "2x2x1")),
            errors(json!({"sourceInstanceTemplate": "t"}))
        ),
        (vec![], vec![])
    );
}

#[test]
fn googles_errors_get_their_kinds() {
    let kind = |status, error: Value| Failure::of(status, &error).error.kind;
    assert_eq!(
        kind(403, json!({"errors": [{"reason": "rateLimitExceeded"}]})),
        ErrorKind::Throttled
    );
    assert_eq!(
        kind(
            429,
            json!({"message": "Quota exceeded for quota metric 'Requests' and limit 'Requests per minute'"})
        ),
        ErrorKind::Throttled
    );
    assert_eq!(
        kind(
            429,
            json!({"message": "Quota limit 'TPUV4CoresPerProjectPerZone' has been exceeded."})
        ),
        ErrorKind::Quota
    );
    assert_eq!(
        kind(403, json!({"errors": [{"code": "QUOTA_EXCEEDED"}]})),
        ErrorKind::Quota
    );
    assert_eq!(
        kind(
            503,
            json!({"errors": [{"code": "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS"}]})
        ),
        ErrorKind::NoCapacity
    );
    let full = json!({"done": true, "error": {"code": 8, "message": "There is no more capacity in the zone"}});
    assert_eq!(
        Operation::outcome(&full).unwrap().unwrap_err().error.kind,
        ErrorKind::NoCapacity
    );
}

#[test]
fn a_conditional_binding_neither_counts_nor_grows() {
    let timed = json!({"role": "a", "members": ["me"], "condition": {"title": "until May"}});
    let mut policy = json!({"version": 3, "etag": "e", "bindings": [timed, {"role": "b", "members": ["you"]}, {"role": "c", "members": ["me"]}]});
    assert_eq!(
        iam::add_member(&mut policy, "me", &["a", "b", "c"]),
        ["a", "b"]
    );
    let after = json!([timed, {"role": "b", "members": ["you", "me"]}, {"role": "c", "members": ["me"]}, {"role": "a", "members": ["me"]}]);
    assert_eq!(
        policy,
        json!({"version": 3, "etag": "e", "bindings": after})
    );
}

#[test]
fn only_the_launchers_older_keys_are_trimmed() {
    let mut lines: Vec<_> = [
        "ann:ssh-rsa A ann@desk",
        "u:ssh-rsa B u",
        "u:ssh-rsa C u",
        "bob:ssh-rsa D",
        "u:ssh-rsa E u",
    ]
    .map(String::from)
    .into();
    assert_eq!(
        (keys::trim(&mut lines), lines.join(", ")),
        (
            2,
            "ann:ssh-rsa A ann@desk, bob:ssh-rsa D, u:ssh-rsa E u".into()
        )
    );
}

#[test]
fn gpus_are_counted_by_machine_type_too() {
    let gpus = |name: &str| node_types::gpus(&node(json!({"machineType": name})));
    assert_eq!(
        [
            "a2-highgpu-4g",
            "zones/z/machineTypes/g2-standard-24",
            "n1-standard-8"
        ]
        .map(gpus),
        [4, 2, 0]
    );
}

#[test]
fn terminated_means_stopped_only_for_an_instance() {
    let state = |tpu, body: Value, queue: &str| {
        Resource {
            tpu,
            body,
            queued: json!({"state": {"state": queue}}),
            ..Resource::default()
        }
        .state()
        .0
    };
    assert_eq!(
        state(false, json!({"status": "TERMINATED"}), ""),
        MachineState::Stopped
    );
    assert_eq!(
        state(true, json!({"state": "TERMINATED"}), ""),
        MachineState::Failed
    );
    assert_eq!(
        state(true, Value::Null, "WAITING_FOR_RESOURCES"),
        MachineState::Queued
    );
    assert_eq!(
        state(true, json!({"state": "DELETING"}), "SUSPENDING"),
        MachineState::Failed
    );
    assert_eq!(
        state(false, json!({"status": "NEW_WORD"}), ""),
        MachineState::Unknown
    );
}
