//! Real Ray on the instances, with the autoscaler on the head.

use raylift_rig::{Aws, Hosts, User, test, until};
use serde_json::{Value, json};

use super::{SLOW, down_leaves_nothing, each, groups, make_spot, person, start};

pub(super) fn with_ray(aws: &Aws, user: &User, cluster: &mut Value) {
    let commands = aws.hosts.ray_cluster("c");
    for key in ["head_start_ray_commands", "worker_start_ray_commands"] {
        cluster[key] = commands[key].clone();
    }
    cluster["file_mounts"] = json!({"~/work.py": "work.py"});
    cluster.as_object_mut().unwrap().remove("raylift");
    user.write("work.py", include_str!("../work.py"));
    user.describe(cluster);
}

#[track_caller]
fn until_alive(user: &User, count: u64) {
    until("Ray lists its nodes", || {
        std::thread::sleep(std::time::Duration::from_millis(500));
        user.run("status c.yaml --json").json()["ray"]["alive_nodes"] == count
    });
}

#[test]
fn a_cluster_scales_up_for_a_job_replaces_a_spot_worker_and_scales_down() {
    test(SLOW, || {
        let (aws, user, mut cluster) = start(4, 0);
        make_spot(&mut cluster);
        cluster["max_workers"] = json!(2);
        cluster["idle_timeout_minutes"] = json!(0.1);
        with_ray(&aws, &user, &mut cluster);
        user.up();
        user.run("job submit c --no-wait -- python work.py burst")
            .ok();
        until_alive(&user, 3);
        aws.ask("interrupt", json!({"instance": each(&aws, "id")[1]}));
        until("it has a successor", || aws.made() == 4);
        until_alive(&user, 3);
        user.run_args(&["exec", "c", "touch ~/stop"]).ok();
        until("the workers are gone", || aws.instances().len() == 1);
        assert_eq!(aws.made(), 4);
        down_leaves_nothing(&aws, &user);
    });
}

#[test]
fn idle_workers_are_stopped_and_used_again_and_run_leaves_nothing() {
    test(SLOW, || {
        let (aws, user, mut cluster) = start(3, 0);
        cluster["provider"]["cache_stopped_nodes"] = json!(true);
        cluster["idle_timeout_minutes"] = json!(0.1);
        with_ray(&aws, &user, &mut cluster);
        // The provider's own start commands.
        for key in ["head_start_ray_commands", "worker_start_ray_commands"] {
            cluster.as_object_mut().unwrap().remove(key);
        }
        user.describe(&cluster);
        user.up();
        for _ in 0..2 {
            user.run("job submit c -- python work.py spread")
                .ok()
                .says("types: vm vm");
            until("the workers are stopped", || {
                each(&aws, "state") == ["running", "stopped", "stopped"]
            });
            assert_eq!(
                (aws.made(), &user.status("c")["state"]),
                (3, &json!("ready"))
            );
        }
        user.run("down c -y --delete").ok();
        user.run("run c.yaml -y -- python work.py spread")
            .ok()
            .says("types: vm vm");
        assert_eq!((aws.instances(), groups(&aws)), (vec![], vec![]));
    });
}

/// A head and a worker.
fn launch_with_ray_up(caches_stopped_nodes: bool) -> (Aws, User) {
    let aws = Aws::start_with(Hosts::start(3), &["policies"]);
    let mut cluster = Aws::cluster("c", 1);
    cluster["provider"]["cache_stopped_nodes"] = json!(caches_stopped_nodes);
    let mut user = person(&aws, "ann", &cluster);
    aws.equip_ray(&mut user);
    aws.ask("add_image", json!({"image": "ami-0a"}));
    for node_type in ["head", "vm"] {
        super::node_config(&mut cluster, node_type)["ImageId"] = json!("ami-0a");
    }
    // Ray's provider cannot cope with a list that lags.
    aws.set(json!({"lag": 0}));
    with_ray(&aws, &user, &mut cluster);
    user.sh("ray up c.yaml -y --disable-usage-stats").ok();
    until_alive(&user, 2);
    until("Ray has recorded them", || {
        aws.instances()
            .iter()
            .all(|it| it["tags"]["ray-node-status"] == "up-to-date")
    });
    (aws, user)
}

#[test]
fn the_instances_that_ray_down_has_stopped_are_started_again() {
    test(SLOW, || {
        let (aws, user) = launch_with_ray_up(true);
        user.sh("ray down c.yaml -y").ok();
        until("they have stopped", || {
            each(&aws, "state") == ["stopped"; 2]
        });
        user.up();
        until_alive(&user, 2);
        assert_eq!((aws.made(), user.up()), (2, String::new()));
        user.run("down c.yaml -y --delete").ok();
        assert_eq!(aws.instances(), [] as [Value; 0]);
    });
}

#[test]
fn a_cluster_from_ray_up_is_taken_over_and_nothing_restarts() {
    test(SLOW, || {
        let (aws, user) = launch_with_ray_up(false);
        let ids = each(&aws, "id");
        aws.take_log();
        aws.hosts.iter().for_each(|host| drop(host.take_trace()));

        let plan = user
            .run("up c.yaml -y --json")
            .ok()
            .says("stop Ray's own autoscaler")
            .plan();
        assert_eq!(
            (plan, user.up()),
            ("adopt head, adopt vm-1".into(), String::new())
        );
        aws.hosts
            .iter()
            .for_each(|host| assert_eq!(host.take_trace(), ""));
        user.run("job submit c -- python work.py spread")
            .ok()
            .says("types: vm vm");
        assert_eq!((&each(&aws, "id")[..2], aws.made()), (&ids[..], 3));
        let names_rays_role =
            |call: &Value| call["input"].to_string().contains("ray-autoscaler-v1");
        assert_eq!(aws.take_log().into_iter().find(names_rays_role), None);
        user.run("down c.yaml -y").ok();
        assert_eq!((aws.instances().len(), groups(&aws).len()), (0, 1));
    });
}
