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
            "n1-standard-8",
            "g4-standard-192",
        ]
        .map(gpus),
        [4, 2, 0, 4]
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

#[test]
fn a_v7x_is_refused_offline() {
    for name in ["tpu7x-16", "v7x-8"] {
        assert!(
            Slice::of_type(name)
                .unwrap_err()
                .1
                .contains("Compute Engine")
        );
    }
}

#[test]
fn refusals_that_another_zone_may_not_share_count_as_no_capacity() {
    for (status, error) in [
        (
            400,
            json!({"code": 9, "message": "Insufficient reserved capacity."}),
        ),
        (
            400,
            json!({"code": 3, "message": "update is not supported while in state PREEMPTED"}),
        ),
        (
            400,
            json!({"errors": [{"code": "UNSUPPORTED_OPERATION", "message": "Instance failed to start due to preemption."}]}),
        ),
        (503, json!({"errors": [{"reason": "insufficientCapacity"}]})),
        (
            403,
            json!({"errors": [{"code": "RESOURCE_OPERATION_RATE_EXCEEDED"}]}),
        ),
    ] {
        assert_eq!(
            Failure::of(status, &error).error.kind,
            ErrorKind::NoCapacity,
            "{error}"
        );
    }
    let mistake = json!({"code": 3, "message": "A preemptible node cannot be reserved"});
    assert_eq!(
        Failure::of(400, &mistake).error.kind,
        ErrorKind::InvalidConfig
    );
}

#[test]
fn a_quota_per_minute_is_retried_once_it_is_refilled() {
    let host = raylift_sdk::testing::FakeHost::default();
    let error = json!({"error": {"message": "Quota exceeded for limit 'Queries per minute'"}});
    host.expect_http(
        "GET",
        "https://compute.googleapis.com/compute/v1/projects/p",
        403,
        error,
    );
    let api = crate::api::Api {
        host: &host,
        project: "p",
        endpoints: &Default::default(),
    };
    let error = api.one(api.compute("GET", &[])).unwrap_err().error;
    // The fake clock is 20 s past a full minute.
    assert_eq!(
        (error.kind, error.retry_after_ms),
        (ErrorKind::Throttled, Some(41_000))
    );
}

#[test]
fn the_first_firewall_rule_that_applies_decides() {
    use crate::doctor::firewall::{Source, Target};

    let rule = |verb: &str, range: &str, more: Value| {
        let mut rule = node(
            json!({verb: [{"IPProtocol": "tcp", "ports": ["20-30"]}], "sourceRanges": [range]}),
        );
        rule.extend(node(more));
        Value::from(rule)
    };
    let (target, nodes) = (Target(vec!["ray".into()]), Source::Nodes("10.1.0.0/20"));
    let reaches =
        |rules: Value, source| target.is_reached(&json!({"firewalls": rules}), source, 22);
    let open = rule("allowed", "10.0.0.0/8", json!({}));
    assert!(reaches(json!([open]), nodes));
    assert!(!reaches(json!([open]), Source::User { is_inside: false }));
    assert!(reaches(json!([open]), Source::User { is_inside: true }));
    assert!(!reaches(
        json!([open, rule("denied", "0.0.0.0/0", json!({}))]),
        nodes
    ));
    assert!(reaches(
        json!([rule("denied", "0.0.0.0/0", json!({"priority": 2000})), open]),
        nodes
    ));
    for (range, more, expected) in [
        ("10.1.0.0/24", json!({}), false),
        ("10.0.0.0/8", json!({"disabled": true}), false),
        ("10.0.0.0/8", json!({"targetTags": ["web"]}), false),
        ("10.0.0.0/8", json!({"targetTags": ["web", "ray"]}), true),
        ("192.0.2.0/24", json!({"sourceTags": ["ray"]}), true),
    ] {
        assert_eq!(
            reaches(json!([rule("allowed", range, more)]), nodes),
            expected
        );
    }
    for (action, expected) in [("deny", false), ("goto_next", true)] {
        let all = json!({"srcIpRanges": ["0.0.0.0/0"], "layer4Configs": [{"ipProtocol": "all"}]});
        let policy = json!({"type": "HIERARCHY", "rules": [{"action": action, "match": all}]});
        let effective = json!({"firewalls": [open], "firewallPolicys": [policy]});
        assert_eq!(target.is_reached(&effective, nodes, 22), expected);
    }
}
