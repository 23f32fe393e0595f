//! What a zone offers, and what Google no longer does.

use raylift_rig::{Google, test, until};
use serde_json::json;

use super::{QUICK, down_leaves_nothing, machine, made, slice, start};

#[test]
fn a_zone_that_lacks_a_machine_type_a_gpu_or_tpus_is_passed_over() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(4, 1);
        google.set(json!({"not_offered": ["us-west1-a n2-standard-2", "us-west1-b nvidia-l4"], "zones_without_tpus": ["us-west1-a"]}));
        user.run("up c.yaml -y")
            .exits(2)
            .says("does not exist in zone");

        cluster["provider"]["fallback_zones"] = json!(["us-west1-b", "us-west1-c"]);
        let types = &mut cluster["available_node_types"];
        types["tpu"] = slice(1);
        types["vm"]["node_config"]["guestAccelerators"] =
            json!([{"acceleratorType": "nvidia-l4", "acceleratorCount": 1}]);
        user.describe(&cluster);
        user.up();
        for (part, zone) in [
            ("head", "us-west1-b"),
            ("vm-1", "us-west1-c"),
            ("/nodes/", "us-west1-b"),
        ] {
            assert!(machine(&google, part).0.contains(zone), "{part}");
        }
        down_leaves_nothing(&google, &user);
    });
}

#[test]
fn a_spot_e2_that_falls_back_keeps_its_time_limit_and_may_migrate() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(2, 1);
        let limit =
            json!({"maxRunDuration": {"seconds": "3600"}, "instanceTerminationAction": "DELETE"});
        let node = &mut cluster["available_node_types"]["vm"]["node_config"];
        (node["machineType"], node["scheduling"]) = ("e2-standard-2".into(), limit.clone());
        node["scheduling"]["provisioningModel"] = "SPOT".into();
        node["scheduling"]["onHostMaintenance"] = "TERMINATE".into();
        cluster["provider"]["on_demand_fallback"] = true.into();
        user.describe(&cluster);
        google.set(json!({"exhausted": ["us-west1-a spot"]}));
        user.up();
        assert_eq!(machine(&google, "vm-1").1["scheduling"], limit);
        down_leaves_nothing(&google, &user);
    });
}

#[test]
fn flex_start_outlasts_the_boot_timeout_and_a_queued_tpu_moves_to_the_next_zone() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(4, 1);
        cluster["raylift"]["boot_timeout_s"] = 8.into();
        cluster["provider"]["fallback_zones"] = json!(["us-west1-b"]);
        cluster["provider"]["queue_wait_s"] = 10.into();
        let types = &mut cluster["available_node_types"];
        types["vm"]["node_config"]["scheduling"] = json!({"provisioningModel": "FLEX_START"});
        types["tpu"] = slice(1);
        types["tpu"]["node_config"]["queuedResource"] = true.into();
        user.describe(&cluster);
        google.set(json!({"full_queues": ["us-west1-a"]}));
        let up = user.spawn("up c.yaml -y");
        until("the TPU has moved", || {
            google
                .names()
                .iter()
                .any(|name| name.contains("us-west1-b/nodes/"))
        });
        assert!(
            machine(&google, "/queuedResources/")
                .0
                .contains("us-west1-b")
        );
        assert_eq!(machine(&google, "vm-1").1["status"], "PENDING");
        google.ask("admit", json!({}));
        raylift_rig::Outcome::from(up.wait_with_output().unwrap()).ok();
        assert_eq!(made(&google), 3);
        down_leaves_nothing(&google, &user);
    });
}

#[test]
fn the_retired_default_image_is_exchanged_for_new_machines_and_replaces_no_head() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(2, 0);
        for key in ["available_node_types", "head_node_type"] {
            cluster.as_object_mut().unwrap().shift_remove(key);
        }
        user.describe(&cluster);
        user.up();
        google.set(json!({"missing_images": ["common-cpu"]}));
        user.run("up c.yaml -y --no-config-cache")
            .ok()
            .says("has retired the image family")
            .says("needed no change");
        user.run("up c.yaml -y --min-workers 1").ok();
        let disks = google.state()["disks"].take();
        let images = disks.as_object().unwrap().values().map(|disk| {
            disk["sourceImage"]
                .as_str()
                .unwrap()
                .rsplit('/')
                .next()
                .unwrap()
        });
        assert_eq!(
            Vec::from_iter(images),
            ["common-cpu", "ubuntu-2404-lts-amd64"]
        );
        assert_eq!(
            google.hosts.iter().next().unwrap().take_trace(),
            "setup start"
        );
        down_leaves_nothing(&google, &user);
    });
}

#[test]
fn the_gpu_example_makes_a_machine_that_google_accepts() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(2, 0);
        let example = raylift_core::yaml::documents(&crate::example("gcp-gpu.yaml"))
            .unwrap()
            .remove(0);
        cluster["available_node_types"] = example["available_node_types"].clone();
        cluster["provider"] = Google::provider();
        cluster["provider"]["availability_zone"] = example["provider"]["availability_zone"].clone();
        user.describe(&cluster);
        user.run("up c.yaml -y --min-workers 1").ok();
        assert_eq!(
            machine(&google, "l4-1").1["scheduling"],
            json!({"onHostMaintenance": "TERMINATE"})
        );
        down_leaves_nothing(&google, &user);
    });
}

#[test]
fn the_default_setup_gets_a_released_ray_on_the_image_that_has_none() {
    use raylift_rig::{Hosts, Need};

    test(
        &[Need::Hosts, Need::Ray, Google::NEED, crate::daily::UV],
        || {
            let google = Google::with_hosts(Hosts::start_with(1, None, false));
            google.set(json!({"missing_images": ["common-cpu"]}));
            // The index's Ray only prints its version, so `up` waits for it in vain.
            let options = json!({"autoscaler": "off", "join_timeout_s": 1});
            let file = json!({"cluster_name": "c", "provider": Google::provider(), "auth": {"ssh_user": "rig"}, "raylift": options});
            let mut user = super::person(&google, "first", &file);
            crate::daily::start_index(&mut user, &[]);
            let local = user.sh("ray --version").ok().stdout;
            let version = local.split_whitespace().last().unwrap();
            user.write("made-up", format!("pip 1\nray {version}\n"));
            user.run("up c.yaml -y")
                .says(&format!("and Ray {version}"))
                .never_says("pip: command not found");
            assert_eq!(
                user.run("exec c ray").ok().stdout,
                format!("ray {version}\n")
            );
            down_leaves_nothing(&google, &user);
        },
    );
}
