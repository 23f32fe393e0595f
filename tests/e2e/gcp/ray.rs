//! Real Ray on the stand-in's machines, with the controller on the head.

use raylift_rig::{Google, User, test, until};
use serde_json::{Value, json};

use super::{SLOW, down_leaves_nothing, machine, made, slice, start};

/// It finds a slice as Ray's users do, by its first host, and then takes all its chips.
const ON_A_SLICE: &str = "import os, ray
from ray.util.placement_group import placement_group
ray.init()
first = ray.get(ray.remote(num_cpus=0, resources={'TPU-v4-16-head': 1})(lambda: os.environ['TPU_WORKER_ID']).remote())
ray.get(placement_group([{'TPU': 4}] * 2, strategy='STRICT_SPREAD').ready())
print('host', first, 'of', ray.cluster_resources()['TPU'], 'chips and', ray.cluster_resources()['TPU-v4-16-head'], 'slice')
";

fn with_ray(google: &Google, user: &User, mut cluster: Value, slices: usize) {
    let commands = google.hosts.ray_cluster("c");
    for key in ["head_start_ray_commands", "worker_start_ray_commands"] {
        cluster[key] = commands[key].clone();
    }
    cluster["available_node_types"]["tpu"] = slice(slices);
    cluster["file_mounts"] = json!({"~/slice.py": "slice.py", "~/work.py": "work.py"});
    cluster.as_object_mut().unwrap().remove("raylift");
    user.write("slice.py", ON_A_SLICE);
    user.write("work.py", include_str!("../work.py"));
    user.describe(&cluster);
}

#[track_caller]
fn until_alive(user: &User, count: u64) {
    until("Ray lists its nodes", || {
        std::thread::sleep(std::time::Duration::from_millis(500));
        user.run("status c.yaml --json").json()["ray"]["alive_nodes"] == count
    });
}

#[test]
fn jobs_scale_up_instances_and_a_slice_which_is_healed_whole() {
    test(SLOW, || {
        let (google, user, cluster) = start(5, 1);
        with_ray(&google, &user, cluster, 0);
        user.up();
        user.run("job submit c -- python work.py spread")
            .ok()
            .says("types: vm vm");
        user.run("job submit c -- python slice.py")
            .ok()
            .says("host 0 of 8.0 chips and 1.0 slice");
        assert_eq!((made(&google), google.names().len()), (4, 4));

        google.ask("preempt", json!({"name": machine(&google, "/nodes/").0}));
        until_alive(&user, 3);
        user.run("job submit c -- python slice.py")
            .ok()
            .says("host 0 of 8.0 chips and 1.0 slice");
        assert_eq!((made(&google), google.names().len()), (5, 4));
        down_leaves_nothing(&google, &user);
    });
}

#[test]
fn a_cluster_from_ray_up_is_taken_over_and_no_machine_is_replaced() {
    test(SLOW, || {
        let (google, mut user, cluster) = start(4, 1);
        with_ray(&google, &user, cluster, 1);
        google.redirect_ray(&mut user);
        // Ray's provider reads only the first page, and sleeps five seconds for an operation that is not done.
        google.set(json!({"page_size": 500, "operation_time": 0}));
        user.sh("ray up c.yaml -y --disable-usage-stats").ok();
        until_alive(&user, 4);
        let is_set_up = |one: &Value| one["labels"]["ray-node-status"] == "up-to-date";
        until("Ray has recorded them", || {
            google.state()["machines"]
                .as_object()
                .unwrap()
                .values()
                .all(is_set_up)
        });
        let names = google.names();
        google
            .hosts
            .iter()
            .for_each(|host| assert!(host.take_trace().starts_with("setup")));
        google.set(json!({"page_size": 2}));

        let plan = user
            .run("up c.yaml -y --json")
            .ok()
            .says("stop Ray's own autoscaler")
            .plan();
        assert!(
            plan.split(", ").all(|step| step.starts_with("adopt")),
            "{plan}"
        );
        user.run("job submit c -- python slice.py")
            .ok()
            .says("host 0 of 8.0 chips");
        assert_eq!(
            (google.names(), made(&google), user.up()),
            (names, 3, String::new())
        );
        google
            .hosts
            .iter()
            .for_each(|host| assert_eq!(host.take_trace(), ""));
        down_leaves_nothing(&google, &user);
    });
}
