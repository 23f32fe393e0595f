//! Instances and slices, with trivial commands in place of Ray.

use raylift_rig::{Google, test, until};
use serde_json::{Value, json};

use super::{QUICK, down_leaves_nothing, machine, made, person, slice, start};

fn traces(google: &Google) -> Vec<String> {
    google.hosts.iter().map(|host| host.take_trace()).collect()
}

#[test]
fn the_plugin_passes_the_conformance_suite() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(0, 0);
        let tpu = json!({"acceleratorType": "v2-8", "runtimeVersion": "tpu-ubuntu2204-base"});
        user.run("plugin test c.yaml -y").ok().never_says("skipped");
        for node_type in ["head", "vm"] {
            cluster["available_node_types"][node_type]["node_config"] = tpu.clone();
        }
        user.describe(&cluster);
        user.run("plugin test c.yaml -y").ok().never_says("skipped");
        assert_eq!(google.names(), [""; 0]);
    });
}

#[test]
fn instances_stop_and_start_and_cached_ones_are_used_again() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(3, 2);
        cluster["provider"]["cache_stopped_nodes"] = json!(true);
        user.describe(&cluster);
        user.up();
        assert_eq!(traces(&google), ["setup start"; 3]);
        user.run("stop c -y").ok();
        assert_eq!(
            (
                &machine(&google, "head").1["status"],
                &user.status("c")["state"]
            ),
            (&json!("TERMINATED"), &json!("stopped"))
        );
        let stopped = google.names();
        google.set(json!({"exhausted": ["us-west1-a"]}));
        user.run("start c -y").exits(1);
        assert_eq!(
            google.names(),
            stopped,
            "a start that fails removes nothing"
        );
        google.set(json!({"exhausted": []}));
        user.run("start c -y").ok();
        assert_eq!(traces(&google), ["start"; 3]);
        google.ask("preempt", json!({"name": machine(&google, "vm-1").0}));
        assert_eq!(
            (user.up(), traces(&google).concat()),
            ("power-on vm-1".into(), "start".into())
        );

        user.run("down c -y")
            .ok()
            .says("its disks are still billed");
        assert_eq!(machine(&google, "vm-2").1["status"], "TERMINATED");
        user.up();
        assert_eq!(
            (made(&google), traces(&google)),
            (3, vec!["start".to_owned(); 3])
        );
        user.run("down c -y").ok();
        cluster["provider"]["cache_stopped_nodes"] = json!(false);
        user.describe(&cluster);
        down_leaves_nothing(&google, &user);
    });
}

#[test]
fn a_slice_is_one_unit_and_is_replaced_whole() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(3, 0);
        cluster["available_node_types"]["tpu"] = slice(1);
        cluster["worker_start_ray_commands"] =
            json!(["echo $TPU_WORKER_ID $RAY_OVERRIDE_RESOURCES >>~/trace"]);
        user.describe(&cluster);
        assert_eq!(user.up(), "create head, create tpu-1");
        let resources =
            |trace: &str| serde_json::from_str::<Value>(trace.rsplit(' ').next().unwrap()).unwrap();
        let started: Vec<_> = traces(&google)
            .into_iter()
            .filter(|trace| trace.contains("TPU"))
            .collect();
        assert!(
            started[0].starts_with("setup 0") && started[1].starts_with("setup 1"),
            "{started:?}"
        );
        assert_eq!(
            resources(&started[0]),
            json!({"CPU": 1, "TPU": 4, "TPU-v4-16-head": 1})
        );
        assert_eq!(
            resources(&started[1])["TPU-v4-16-head"]
                .as_f64()
                .unwrap_or(0.0),
            0.0
        );

        google.ask("preempt", json!({"name": machine(&google, "tpu-1").0}));
        user.run("status c").says("PREEMPTED");
        user.up();
        assert_eq!(
            (made(&google), &machine(&google, "/nodes/").1["state"]),
            (3, &json!("READY"))
        );
        assert_eq!(
            traces(&google)
                .iter()
                .filter(|trace| trace.starts_with("setup"))
                .count(),
            2
        );
        down_leaves_nothing(&google, &user);
    });
}

#[test]
fn two_users_clusters_of_one_name_stay_apart_and_both_are_found() {
    test(QUICK, || {
        let (google, first, mut cluster) = start(4, 1);
        cluster["provider"]["fallback_zones"] = json!(["us-west1-b"]);
        first.describe(&cluster);
        first.up();
        let (firsts, onlooker) = (google.names(), person(&google, "second", &cluster));
        for args in [
            "down c.yaml -y",
            "up c.yaml -y --max-workers 0 --min-workers 0",
        ] {
            onlooker
                .run(args)
                .exits(1)
                .says("was made by `first-example-com");
        }
        // This one cannot see the first's, and is made in a zone that the first looks at.
        cluster["provider"]["availability_zone"] = json!("us-west1-b");
        let second = person(&google, "second", &cluster);
        assert_eq!(
            (second.up(), first.up(), google.names().len()),
            ("create head, create vm-1".into(), String::new(), 4)
        );

        let endpoints = ["compute", "tpu"]
            .map(|name| format!("--set endpoints.{name}={}/{name}", Google::url()))
            .join(" ");
        let found = person(&google, "first", &cluster)
            .run(&format!(
                "list --provider gcp --json --set project_id=lab-project {endpoints}"
            ))
            .ok()
            .json();
        let row = |one: &Value| {
            format!(
                "{} {} {} {}",
                one["name"], one["state"], one["nodes"], one["location"]["availability_zone"]
            )
        };
        let mut rows: Vec<_> = found.as_array().unwrap().iter().map(row).collect();
        rows.sort();
        assert_eq!(
            rows,
            [
                r#""c" "ready" 2 "us-west1-a""#,
                r#""c" "ready" 2 "us-west1-b""#
            ]
        );
        assert_ne!(found[0]["creator"], found[1]["creator"]);
        first.run("down c -y").ok();
        assert!(
            google.names().len() == 2 && google.names().iter().all(|name| !firsts.contains(name))
        );
        down_leaves_nothing(&google, &second);
    });
}

#[test]
fn costs_are_shown_and_the_head_ends_the_cluster_at_its_limit() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(2, 1);
        let token =
            google.ask("login", json!({"email": "first@example.com"}))["access_token"].take();
        cluster["provider"]["gcp_credentials"] =
            json!({"type": "credentials_token", "credentials": token});
        cluster["raylift"] = json!({"wait_for_ray": false, "autoscaler": "head", "prices": {"head": 1800, "vm": 1800}, "autostop": {"action": "delete", "max_cost": 1e6, "max_age_minutes": 45}});
        user.describe(&cluster);
        user.run("up c.yaml -y")
            .ok()
            .says("costs 3600.00 an hour, and up to 9000.00 at full scale");
        let scheduling =
            json!({"maxRunDuration": {"seconds": "3600"}, "instanceTerminationAction": "DELETE"});
        assert_eq!(machine(&google, "vm-1").1["scheduling"], scheduling);
        until("some is spent", || {
            user.status("c")["cost"]["spent"].as_f64() >= Some(2.0)
        });
        user.run("status c")
            .ok()
            .says("3600.00 an hour, ")
            .says("at a cost of 1000000.00");

        let mut longer = cluster.clone();
        longer["raylift"]["autostop"]["max_age_minutes"] = json!(600);
        user.describe(&longer);
        assert_eq!(user.status("c.yaml")["state"], "ready");
        user.run("up c.yaml -y")
            .exits(2)
            .says("created with `max_age_minutes: 45`");

        cluster["raylift"]["autostop"]["max_cost"] =
            json!(user.status("c")["cost"]["spent"].as_f64().unwrap() + 20.0);
        user.describe(&cluster);
        user.up();
        google.take_log();
        until("nothing is left", || google.names().is_empty());
        let is_delete = |call: &Value| call["method"] == "compute.instances.delete";
        let callers: Vec<_> = google
            .take_log()
            .into_iter()
            .filter(is_delete)
            .map(|call| call["caller"].clone())
            .collect();
        assert_eq!(
            callers,
            ["ray-autoscaler-sa-v1@lab-project.iam.gserviceaccount.com"; 2]
        );
    });
}
