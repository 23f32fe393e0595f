//! Runs on Compute Engine whose job ends while the laptop is off.

use raylift_rig::{Google, User, test, until};
use serde_json::{Value, json};

use super::{SLOW, machine, made, start};
use crate::runs::ray::WRITES_RESULTS;
use crate::runs::{detach, kill_watcher, outcomes};

fn finish_alone(google: &Google, user: &User, mut cluster: Value, flags: &str) -> String {
    let commands = google.hosts.ray_cluster("c");
    for key in ["head_start_ray_commands", "worker_start_ray_commands"] {
        cluster[key] = commands[key].clone();
    }
    cluster.as_object_mut().unwrap().remove("raylift");
    user.describe(&cluster);
    user.write("app/job.sh", WRITES_RESULTS);
    let id = detach(
        user,
        &format!("--working-dir app --download out {flags}"),
        "bash job.sh",
    );
    kill_watcher(user, &id);
    google
        .hosts
        .iter()
        .for_each(|host| drop(host.root("touch /home/rig/go")));
    id
}

#[track_caller]
fn collect(google: &Google, user: &User, id: &str) {
    assert_eq!(
        outcomes(&user.run(&format!("runs wait {id} --json")).ok().json()),
        ["succeeded"]
    );
    assert_eq!(user.sh("cat app/out/id").ok().stdout.trim(), id);
    user.run(&format!("runs logs {id}")).ok().says("finished");
    assert_eq!(google.names(), [""; 0]);
}

#[test]
fn the_head_stops_with_the_results_blocks_no_new_run_and_goes_once_they_are_collected() {
    test(SLOW, || {
        let (google, user, cluster) = start(2, 1);
        let id = finish_alone(&google, &user, cluster, "");
        until("only a stopped head is left", || {
            google.names().len() == 1 && machine(&google, "head").1["status"] == "TERMINATED"
        });
        google.set(json!({"exhausted": ["us-west1-a"]}));
        user.run("run c.yaml --dry-run -- true")
            .ok()
            .says("an earlier run still has the name `c`");
        until("it says what it waits for", || {
            user.run(&format!("runs status {id}"))
                .stdout
                .contains("cannot be collected yet")
        });
        google.set(json!({"exhausted": []}));
        collect(&google, &user, &id);
        assert_eq!(made(&google), 2);
    });
}

#[test]
fn a_bucket_keeps_the_results_and_the_cluster_removes_itself() {
    test(SLOW, || {
        let (google, mut user, cluster) = start(1, 0);
        user.variables.push((
            "STORAGE_EMULATOR_HOST".into(),
            format!("{}/storage", Google::url()),
        ));
        let id = finish_alone(&google, &user, cluster, "--bucket gs://kept/runs");
        until("the cluster is gone", || google.names().is_empty());
        collect(&google, &user, &id);
    });
}
