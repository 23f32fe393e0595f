//! What needs no service. The end-to-end tests have the rest.

use raylift_sdk::managed::{Effect, State};
use raylift_sdk::testing::FakeHost;
use serde_json::json;

use super::*;

fn errors(mut config: Value) -> Vec<String> {
    config["head_node_type"] = "head".into();
    Anyscale::normalize(&FakeHost::default().cluster(config))
        .errors()
        .into_iter()
        .map(str::to_owned)
        .collect()
}

#[test]
fn what_contradicts_itself_is_refused() {
    let provider = |section: Value| errors(json!({"provider": section}));
    assert_eq!(
        provider(json!({"environment": "a:0", "compute": "b:new"})),
        ["/provider/environment", "/provider/compute"]
    );
    assert_eq!(
        provider(json!({"environment": "a", "ray_source": {"commit": "abcd"}})),
        ["/provider/ray_source"]
    );
    assert_eq!(
        provider(json!({"ray_version": "2.40.0"})),
        ["/provider/ray_version"]
    );
    assert_eq!(
        provider(json!({"autosuspend_minutes": 0})),
        ["/provider/autosuspend_minutes"]
    );
    assert_eq!(
        provider(json!({"autosuspend_minutes": false, "environment": "a:2"})),
        [""; 0]
    );
    assert_eq!(errors(json!({"max_workers": 2})), ["/max_workers"]);
    let types = json!({"head": {"node_config": {"use_spot": true}}});
    assert_eq!(
        errors(json!({"provider": {"compute": "a"}, "available_node_types": types})).len(),
        3
    );
}

#[test]
fn node_types_become_a_compute_config() {
    let config = json!({"max_workers": 3, "head_node_type": "head", "available_node_types": {
        "head": {"node_config": {"instance_type": "m5.large"}, "resources": {"CPU": 0}},
        "gpu": {"node_config": {"instance_type": "g5", "use_spot": true}, "resources": {"GPU": 1, "disk": 2}, "max_workers": 3},
    }});
    let wanted = json!({
        "head_node_type": {"name": "head", "instance_type": "m5.large", "resources": {"cpu": 0}},
        "worker_node_types": [{
            "name": "gpu", "instance_type": "g5", "use_spot": true, "min_workers": 0, "max_workers": 3,
            "resources": {"gpu": 1, "custom_resources": {"disk": 2}},
        }],
        "max_workers": 3,
    });
    assert_eq!(
        compute::described(&FakeHost::default().cluster(config)),
        Some(wanted)
    );
}

#[test]
fn the_files_max_workers_limits_all_types_together() {
    let described = |limits: &[u32]| {
        let types: Vec<_> = limits
            .iter()
            .map(|most| json!({"max_workers": most}))
            .collect();
        let inline =
            json!({"head_node_type": {"name": "h"}, "worker_node_types": types, "max_workers": 4});
        compute::described(&FakeHost::default().cluster(json!({"provider": {"compute": inline}})))
            .unwrap()
    };
    assert_eq!(
        described(&[9])["worker_node_types"],
        json!([{"max_workers": 4}])
    );
    assert_eq!(described(&[1, 3])["flags"], Value::Null);
    let (both, counted) = (
        described(&[4, 4]),
        json!({"max_workers": 4, "resources": {"custom_resources": {"raylift-worker": 1}}}),
    );
    assert_eq!(both["worker_node_types"], json!([counted, counted]));
    assert_eq!(
        both["flags"],
        json!({"max_resources": {"raylift-worker": 4}})
    );
}

#[test]
fn a_state_that_is_new_to_the_plugin_is_unknown_and_left_alone() {
    let host = FakeHost::default();
    let workspace = |name| json!({"id": "w", "name": name, "project_id": "p", "creator_email": "a", "cluster_id": "s"});
    let session = json!({"id": "s", "name": "s", "state": "Hibernating", "creator": {"email": "a"}, "cloud": {"id": "c", "name": "c"}});
    let list = "experimental_workspaces/?name=test&project_id=p&tag_filter=raylift%3Atrue&count=50";
    for (path, reply) in [
        (
            list,
            json!({"results": [workspace("test-2")], "metadata": {"next_paging_token": "2"}}),
        ),
        (
            &format!("{list}&paging_token=2"),
            json!({"results": [workspace("test")]}),
        ),
        ("decorated_sessions/s", json!({"result": session})),
        (
            "tags/resource?resource_type=workspace&resource_id=w",
            json!({"result": {"tags": []}}),
        ),
    ] {
        host.expect_http(
            "GET",
            &format!("https://a.example/api/v2/{path}"),
            200,
            reply,
        );
    }
    let mut cluster = host.cluster::<Anyscale>(json!({}));
    cluster.data = json!({"host": "https://a.example", "project_id": "p", "project_name": "p", "cloud_id": "c"});
    let seen = Anyscale::observe(&cluster, Purpose::Plan).unwrap();
    assert_eq!(
        (seen.state, seen.reason.as_deref()),
        (State::Unknown, Some("Anyscale calls it Hibernating"))
    );
    assert_eq!(Anyscale::diff(&cluster, &seen.snapshot).unwrap(), []);
    assert_eq!(
        Anyscale::diff(&cluster, &Snapshot::default()).unwrap()[0].effect,
        Effect::Create
    );
}
