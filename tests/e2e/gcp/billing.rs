//! What is billed, public or destroyed without the user's knowledge.

use raylift_rig::{Google, Need, test, until};
use serde_json::{Value, json};

use super::{QUICK, down_leaves_nothing, machine, made, person, slice, start};

#[test]
fn start_asks_before_it_replaces_a_head_or_changes_the_project() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(1, 0);
        user.run("exec c.yaml --start true")
            .exits(2)
            .says("which outlast the cluster?");
        user.run("exec c.yaml --start -y true").ok();
        google.fault("instances.list", json!([503, 503, 503, 503, 503, 503]));
        cluster["available_node_types"]["head"]["node_config"]["machineType"] =
            json!("n2-standard-4");
        user.describe(&cluster);
        user.run("exec c.yaml --start -y true");
        user.run("stop c -y").ok();
        user.run("exec c.yaml --start true")
            .exits(2)
            .says("replace");
        assert_eq!(made(&google), 1);
        user.run("exec c --start -y true").ok();
        assert_eq!(made(&google), 2);
    });
}

#[test]
fn stop_deletes_a_slice_that_cannot_be_stopped_and_says_so() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(3, 0);
        cluster["available_node_types"]["tpu"] = slice(1);
        user.describe(&cluster);
        user.up();
        user.run("stop c -y")
            .ok()
            .says("it cannot be stopped, so it is deleted");
        assert_eq!(
            (google.names().len(), &machine(&google, "head").1["status"]),
            (1, &json!("TERMINATED"))
        );
        assert_eq!(
            user.run("start c -y --json").ok().plan(),
            "power-on head, create tpu-1"
        );
    });
}

#[test]
fn a_new_machine_boots_a_new_disk_and_one_that_stays_is_named() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(2, 1);
        let disks = || {
            google.state()["disks"]
                .as_object()
                .unwrap()
                .keys()
                .cloned()
                .collect::<Vec<_>>()
        };
        cluster["available_node_types"]["vm"]["node_config"]["disks"][0]["autoDelete"] =
            json!(false);
        user.describe(&cluster);
        for kept in 1..=2 {
            user.up();
            let disk = machine(&google, "vm-1").1["disks"][0]["source"]
                .as_str()
                .unwrap()
                .to_owned();
            let name = disk.rsplit('/').next().unwrap();
            user.run("down c -y").ok().says(&format!(
                "gcloud compute disks delete {name} --zone us-west1-a"
            ));
            assert!(
                disks().len() == kept && disks().iter().all(|disk| disk.contains("vm-1")),
                "{:?}",
                disks()
            );
        }
    });
}

#[test]
fn a_machine_that_fell_back_counts_at_its_on_demand_price() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(2, 1);
        cluster["provider"]["on_demand_fallback"] = json!(true);
        cluster["available_node_types"]["vm"]["node_config"]["scheduling"] =
            json!({"provisioningModel": "SPOT"});
        cluster["raylift"] = json!({"wait_for_ray": false, "autoscaler": "here", "prices": {"head": 1, "vm": 2}, "autostop": {"action": "delete", "max_cost": 1000}});
        user.describe(&cluster);
        user.run("up c.yaml -y")
            .exits(2)
            .says("nothing could enforce `max_cost`")
            .says("on_demand_prices");
        cluster["raylift"]["on_demand_prices"] = json!({"vm": 10});
        user.describe(&cluster);
        google.set(json!({"exhausted": ["us-west1-a spot"]}));
        user.up();
        assert_eq!(user.status("c")["cost"]["hourly"], 11.0);
        down_leaves_nothing(&google, &user);
    });
}

#[test]
fn down_from_another_machine_finds_the_other_zones_and_spares_another_region() {
    test(QUICK, || {
        let (google, user, plain) = start(3, 1);
        let with = |keys: Value| {
            let mut cluster = plain.clone();
            cluster["provider"]
                .as_object_mut()
                .unwrap()
                .extend(keys.as_object().unwrap().clone());
            cluster
        };
        let mut far = with(json!({"availability_zone": "us-east1-b", "region": "us-east1"}));
        far["available_node_types"]["vm"]["min_workers"] = json!(0);
        person(&google, "first", &far).up();
        let spared = google.names();

        let mut spread = with(json!({"fallback_zones": ["us-west1-b"]}));
        spread["available_node_types"]["vm"]["node_config"]["scheduling"] =
            json!({"provisioningModel": "SPOT"});
        user.describe(&spread);
        google.set(json!({"exhausted": ["us-west1-a spot"]}));
        user.up();
        user.run("stop c -y").ok();
        google.fault("aggregatedList", json!([503, 503, 503, 503, 503]));
        person(
            &google,
            "first",
            &with(json!({"availability_zone": "us-west1-c"})),
        )
        .run("down c.yaml -y")
        .exits(1)
        .says("cannot look for");
        let elsewhere = person(
            &google,
            "first",
            &with(json!({"availability_zone": "us-west1-c"})),
        );
        elsewhere
            .run("down c.yaml -y")
            .exits(1)
            .says("us-west1-a")
            .says("left running");
        person(&google, "first", &plain)
            .run("down c.yaml -y")
            .ok()
            .says("us-west1-b");
        assert_eq!(google.names(), spared);
    });
}

#[test]
fn internal_addresses_mean_no_public_ones_and_need_nat() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(3, 1);
        let public =
            |name| !machine(&google, name).1["networkInterfaces"][0]["accessConfigs"].is_null();
        user.up();
        // A running cluster is not replaced, and its new workers can still download.
        cluster["provider"]["use_internal_ips"] = json!(true);
        cluster["available_node_types"]["vm"]["min_workers"] = json!(2);
        user.describe(&cluster);
        assert_eq!((user.up(), public("vm-2")), ("create vm-2".into(), true));
        down_leaves_nothing(&google, &user);

        user.run("up c.yaml -y")
            .exits(2)
            .says("has no Cloud NAT")
            .says("gcloud compute routers nats create");
        assert_eq!(google.names(), [""; 0]);
        google.set(json!({"nat_networks": ["apart", "default"]}));
        user.up();
        assert_eq!(["head", "vm-1", "vm-2"].map(public), [false; 3]);
    });
}

#[test]
fn the_head_logs_in_to_workers_with_a_key_of_its_own() {
    test(&[QUICK, &[Need::Full]].concat(), || {
        let (google, user, mut cluster) = start(2, 1);
        cluster["raylift"]["autoscaler"] = json!("head");
        user.describe(&cluster);
        user.up();
        let line = user
            .sh("sed -n 4p $(find raylift/data/keys -name key)")
            .ok()
            .stdout;
        assert_eq!(
            google.hosts[0].root(&format!(
                "grep -rlF '{}' /home/rig /var/tmp /tmp || true",
                line.trim()
            )),
            ""
        );

        user.run("kill-random-node c -y --hard").ok();
        until("the head has set up another", || {
            made(&google) == 3 && user.status("c")["state"] == "ready"
        });
        let keys = machine(&google, "vm-").1["metadata"]["items"][0]["value"].take();
        assert!(
            keys.as_str().unwrap().ends_with(" raylift-controller"),
            "{keys}"
        );
        assert!(
            !google.state()["projects"][Google::PROJECT]
                .to_string()
                .contains("raylift-controller")
        );

        // A cached worker is older than the next head's key.
        cluster["provider"]["cache_stopped_nodes"] = json!(true);
        user.describe(&cluster);
        user.up();
        user.run("down c -y").ok();
        cluster["available_node_types"]["head"]["node_config"]["machineType"] =
            json!("n2-standard-4");
        user.describe(&cluster);
        user.run("up c.yaml -y --no-wait").ok();
        until("the new head has started it", || {
            user.status("c")["state"] == "ready"
        });
        assert_eq!(made(&google), 4, "{}", google.state()["made"]);
        assert_ne!(
            machine(&google, "vm-").1["metadata"]["items"][0]["value"],
            keys
        );
        cluster["provider"]["cache_stopped_nodes"] = json!(false);
        user.describe(&cluster);
        down_leaves_nothing(&google, &user);
    });
}
