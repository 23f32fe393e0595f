//! Whatever goes wrong, no machine is made twice and none is left.

use raylift_rig::{Google, test, until};
use serde_json::json;

use super::{QUICK, down_leaves_nothing, machine, made, slice, start};

#[test]
fn throttling_outages_lost_replies_and_an_expired_token_make_no_duplicate() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(5, 2);
        cluster["available_node_types"]["tpu"] = slice(1);
        user.describe(&cluster);
        google.fault(
            "instances.insert",
            json!([429, "lose", 503, "expire", "lose"]),
        );
        google.fault("nodes.create", json!([503, "lose"]));
        google.fault("zoneOperations.get", json!([503, 429, "lose", "expire"]));
        google.fault("instances.list", json!(["none", 429, "none", 503]));
        google.fault("setLabels", json!(["lose", 429]));
        google.fault("setIamPolicy", json!(["lose"]));
        google.fault("setCommonInstanceMetadata", json!([503, "lose"]));
        user.up();
        assert_eq!(
            (made(&google), google.names().len(), user.up()),
            (4, 4, String::new())
        );
        google.fault("delete", json!(["lose", 429, 503, "expire"]));
        down_leaves_nothing(&google, &user);
    });
}

#[test]
fn other_zones_are_tried_and_on_demand_only_on_request() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(2, 1);
        cluster["provider"]["fallback_zones"] = json!(["us-west1-b"]);
        cluster["available_node_types"]["vm"]["node_config"]["scheduling"] =
            json!([{"preemptible": true}]);
        cluster["available_node_types"]["vm"]["node_config"]["guestAccelerators"] = json!([{"acceleratorType": "zones/us-west1-a/acceleratorTypes/nvidia-l4", "acceleratorCount": 1}]);
        user.describe(&cluster);
        google.set(json!({"exhausted": ["us-west1-a", "us-west1-b spot"]}));
        user.run("up c.yaml -y")
            .exits(1)
            .says("does not have enough resources");
        assert!(machine(&google, "/instances/").0.contains("us-west1-b"));
        cluster["provider"]["on_demand_fallback"] = json!(true);
        user.describe(&cluster);
        assert_eq!(user.up(), "create vm-1");
        assert_eq!(
            (made(&google), &machine(&google, "vm-1").1["scheduling"]),
            (2, &json!({"onHostMaintenance": "TERMINATE"}))
        );
        down_leaves_nothing(&google, &user);
    });
}

#[test]
fn a_launch_that_is_killed_in_a_create_is_finished_or_removed_even_from_an_edited_zone() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(3, 2);
        let kill_at = |count: usize| {
            google.set(json!({"operation_time": 1}));
            let mut up = user.spawn("up c.yaml -y");
            until("it is creating", || google.names().len() >= count);
            up.kill().and_then(|()| up.wait()).unwrap();
            google.set(json!({"operation_time": 0.2}));
        };
        kill_at(1);
        kill_at(2);
        user.up();
        assert_eq!((made(&google), google.names().len()), (3, 3));
        down_leaves_nothing(&google, &user);

        kill_at(1);
        cluster["provider"]["availability_zone"] = json!("us-west1-c");
        user.describe(&cluster);
        user.run("up c.yaml -y").exits(1).says("us-west1-a");
        down_leaves_nothing(&google, &user);
    });
}

fn queued(google: &Google) -> bool {
    google
        .names()
        .iter()
        .any(|name| name.contains("/queuedResources/"))
}

#[test]
fn a_queued_slice_joins_when_it_arrives_and_never_arrives_after_down() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(3, 0);
        cluster["available_node_types"]["tpu"] = slice(1);
        cluster["available_node_types"]["tpu"]["node_config"]["queuedResource"] = json!(true);
        cluster["available_node_types"]["tpu"]["node_config"]["schedulingConfig"] =
            json!({"spot": true});
        user.describe(&cluster);
        google.set(json!({"queue_is_open": false}));
        let mut up = user.spawn("up c.yaml -y");
        until("it is queued", || queued(&google));
        assert_eq!(machine(&google, "/queuedResources/").1["spot"], json!({}));
        user.run("status c").says("WAITING_FOR_RESOURCES");
        google.set(json!({"queue_is_open": true}));
        assert!(up.wait().unwrap().success());
        assert_eq!(
            google
                .hosts
                .iter()
                .map(|host| host.take_trace())
                .collect::<Vec<_>>(),
            ["setup start"; 3]
        );
        down_leaves_nothing(&google, &user);

        google.set(json!({"queue_is_open": false}));
        let mut up = user.spawn("up c.yaml -y");
        until("it is queued", || queued(&google));
        up.kill().and_then(|()| up.wait()).unwrap();
        // It arrives between the list and the request to delete it.
        google.fault("queuedResources.delete", json!([503, 503]));
        let down = user.spawn("down c.yaml -y");
        until("it is being removed", || {
            google.state()["faults"].as_array().unwrap().len() < 2
        });
        google.set(json!({"queue_is_open": true}));
        assert!(down.wait_with_output().unwrap().status.success());
        assert_eq!(google.names(), [""; 0]);
    });
}

#[test]
fn a_slice_tries_other_zones_and_an_api_that_is_off_hides_no_instance() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(3, 0);
        cluster["provider"]["fallback_zones"] = json!(["us-west1-b"]);
        cluster["available_node_types"]["tpu"] = slice(1);
        user.describe(&cluster);
        google.set(json!({"disabled": ["cloudresourcemanager"]}));
        user.run("up c.yaml -y")
            .exits(1)
            .says("gcloud services enable");
        google.set(json!({"disabled": ["tpu"]}));
        user.run("up c.yaml -y")
            .exits(1)
            .says("gcloud services enable");
        down_leaves_nothing(&google, &user);

        google.set(json!({"disabled": [], "exhausted": ["us-west1-a"]}));
        user.up();
        assert!(machine(&google, "/nodes/").0.contains("us-west1-b"));
        down_leaves_nothing(&google, &user);
    });
}
