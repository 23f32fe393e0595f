//! What needs no API server. The end-to-end tests have the rest.

use raylift_sdk::managed::State;
use raylift_sdk::testing::FakeHost;
use serde_json::json;

use super::*;
use crate::merge::{quantity, shape, three_way};

fn errors(provider: Value, worker: Value) -> Vec<String> {
    let mut config = json!({"provider": {"image": "i"}, "head_node_type": "h", "available_node_types": {"h": {}, "w": worker}});
    merge::overlay(&mut config["provider"], &provider);
    for name in ["h", "w"] {
        config["available_node_types"][name]["resources"]["CPU"] = 1.into();
    }
    let found = Kubernetes::normalize(&FakeHost::default().cluster(config));
    found
        .errors()
        .into_iter()
        .map(|path| path.rsplit('/').next().unwrap().to_owned())
        .collect()
}

#[test]
fn what_cannot_work_is_refused() {
    let (none, range) = (json!({}), json!({"max_workers": 2}));
    assert_eq!(errors(none.clone(), range.clone()), [""; 0]);
    assert_eq!(
        errors(
            json!({"image": null}),
            json!({"node_config": {"image": "i"}})
        ),
        ["h"]
    );
    assert_eq!(errors(json!({"queue": {"name": "q"}}), range), ["queue"]);
    assert_eq!(
        errors(json!({"server": "https://a", "context": "b"}), none.clone()),
        ["context", "server"]
    );
    assert_eq!(
        errors(json!({"ingress": {}, "expose_client": true}), none.clone()),
        ["ingress", "expose_client"]
    );
    assert_eq!(
        errors(
            json!({"spec": {"suspend": true}}),
            json!({"resources": {"$(x)": 1}})
        ),
        ["suspend", "resources"]
    );
    assert_eq!(
        errors(none, json!({"node_config": {"limits": {"memory": "8 GB"}}})),
        ["limits"]
    );
}

#[test]
fn quantities_are_read_as_kubernetes_reads_them() {
    let read = ["500m", "2Gi", "1e3", "1E", "1.5", "-1", "inf", "Gi", ""]
        .map(|text| quantity(&text.into()));
    assert_eq!(
        read,
        [
            Some(0.5),
            Some(2147483648.0),
            Some(1e3),
            Some(1e18),
            Some(1.5),
            None,
            None,
            None,
            None
        ]
    );
}

#[test]
fn a_merge_keeps_what_others_have_added_and_drops_what_the_file_has() {
    let (own, added) = (json!({"key": "own"}), json!({"key": "flavour"}));
    let last = json!({"tolerations": [own], "nodeSelector": {"a": "1"}, "containers": [
        {"name": "ray", "args": ["a", "b"], "env": [{"name": "A", "value": "1"}], "resources": {"limits": {"cpu": "1000m"}}},
    ]});
    let live = json!({"tolerations": [own, added], "nodeSelector": {"a": "1", "pool": "x"}, "containers": [
        {"name": "ray", "args": ["a", "b"], "env": [{"name": "B"}, {"name": "A", "value": "1"}], "resources": {"limits": {"cpu": "1"}}},
        {"name": "sidecar"},
    ]});
    assert_eq!(three_way(&shape(&last), &last, &live, ""), live);
    assert_eq!(three_way(&Value::Null, &last, &live, ""), live);
    let wanted = json!({"containers": [{"name": "ray", "args": ["b"], "stdin": false}]});
    let merged = json!({"tolerations": [added], "nodeSelector": {"pool": "x"}, "containers": [
        {"name": "ray", "args": ["b"], "env": [{"name": "B"}]},
        {"name": "sidecar"},
    ]});
    assert_eq!(three_way(&shape(&last), &wanted, &live, ""), merged);
}

#[test]
fn a_cluster_that_says_ready_is_judged_by_its_pods() {
    let cluster = json!({"spec": {"headGroupSpec": {}}, "status": {"state": "ready"}});
    assert_eq!(
        Live {
            cluster,
            ..Live::default()
        }
        .verdict()
        .0,
        State::Starting
    );
    let failed = json!({"spec": {}, "status": {"state": "failed", "reason": "exceeded quota"}});
    let reason = Some("KubeRay calls it failed: exceeded quota".to_owned());
    assert_eq!(
        Live {
            cluster: failed,
            ..Live::default()
        }
        .verdict(),
        (State::Failed, reason)
    );
}

#[test]
fn a_long_clusters_service_is_named_as_kuberay_names_it() {
    let name = "a".repeat(53);
    let service =
        |status: Value| pods::head_service(&json!({"metadata": {"name": name}, "status": status}));
    assert_eq!(
        service(json!({"head": {"serviceName": "reported"}})),
        "reported"
    );
    assert_eq!(
        service(json!({"head": {}})),
        format!("{}-head-svc", &name[..41])
    );
    assert_eq!(service(Value::Null), format!("{name}-head-svc"));
}

#[test]
fn a_ray_that_wants_a_token_gets_one_or_is_told_to_do_without() {
    let modes = |provider: Value, auth_mode: Option<&str>| {
        let types = json!({"h": {}, "w": {"max_workers": 2}});
        let config = json!({"provider": provider, "auth_mode": auth_mode, "head_node_type": "h", "available_node_types": types});
        let object = manifest::wanted(&FakeHost::default().cluster(config))
            .unwrap()
            .cluster;
        let disabled = json!({"name": "RAY_AUTH_MODE", "value": "disabled"}).to_string();
        (
            auth::has_token(&object),
            object.to_string().matches(&disabled).count(),
        )
    };
    let image = |name: &str| json!({"image": name});
    assert_eq!(modes(image("rayproject/ray:2.61.0-gpu"), None), (true, 0));
    assert_eq!(
        modes(json!({"image": "own", "ray_version": "3.0.0"}), None),
        (true, 0)
    );
    assert_eq!(modes(image("own"), None), (false, 0));
    // The head, the workers and the autoscaler.
    for name in ["rayproject/ray:2.61.0", "own"] {
        assert_eq!(modes(image(name), Some("disabled")), (false, 3));
    }
    assert_eq!(modes(image("rayproject/ray:2.51.0"), None), (false, 0));
    assert_eq!(modes(image("rayproject/ray:2.52.0"), None), (true, 0));
    assert_eq!(
        modes(image("rayproject/ray:2.60.0"), Some("disabled")),
        (false, 0)
    );
    for (version, has_token) in [("2.60.0", false), ("2.61.0", true)] {
        let behind_oauth = json!({"image": "own", "ray_version": version, "namespace": "lab", "route": {"oauth": true}});
        assert_eq!(modes(behind_oauth, None), (has_token, 0));
    }
    let by_hand = json!({"image": "rayproject/ray:2.61.0", "env": {"RAY_AUTH_MODE": "disabled"}});
    assert_eq!(modes(by_hand, None), (false, 2));
}

#[test]
fn a_dashboard_is_not_exposed_with_a_token_that_is_turned_off() {
    let is_refused = |more: Value, auth_mode: Option<&str>| {
        let mut provider = json!({"image": "rayproject/ray:2.61.0", "namespace": "lab", "ingress": {"domain": "apps.test"}});
        merge::overlay(&mut provider, &more);
        let config = json!({"provider": provider, "auth_mode": auth_mode, "head_node_type": "h", "available_node_types": {"h": {}}});
        let wanted = manifest::wanted(&FakeHost::default().cluster(config)).unwrap();
        (wanted.is_unprotected, auth::has_token(&wanted.cluster))
    };
    let mode = |mode: &str| json!({"env": {"RAY_AUTH_MODE": mode}});
    assert_eq!(is_refused(mode("disabled"), None), (true, false));
    assert_eq!(is_refused(mode("disabled"), Some("token")), (true, false));
    assert_eq!(
        is_refused(mode("disabled"), Some("disabled")),
        (false, false)
    );
    assert_eq!(is_refused(mode("token"), None), (false, true));
    let only_a_secret = json!({"spec": {"authOptions": {"secretName": "own"}}});
    assert_eq!(is_refused(only_a_secret, None), (false, true));
}
