//! Any cluster's autoscaler starts Ray again, and comes back after a reboot.

use std::time::Duration;

use raylift_rig::{Hosts, Need, User, test, until};
use serde_json::json;

use crate::user;

fn until_restarted(user: &User, times: usize, nodes: usize) {
    let start = std::time::Instant::now();
    until("Ray is back", || {
        std::thread::sleep(Duration::from_secs(1));
        let status = user.run("status c --json").json();
        assert!(
            start.elapsed().as_secs() < 90,
            "{status}\n{:?}",
            user.run("monitor c --json")
        );
        let restarts = user
            .run("monitor c --json")
            .stdout
            .matches("Ray has ended on it")
            .count();
        (restarts, &status["state"], &status["ray"]["alive_nodes"])
            == (times, &json!("ready"), &json!(nodes))
    });
    user.run("wait c").ok();
}

/// One job that has ended, and one that runs.
fn submit_jobs(user: &User) {
    user.run("job submit c --submission-id done -- echo first$((1+1))")
        .ok();
    let long = [
        "job",
        "submit",
        "c",
        "--no-wait",
        "--submission-id=long",
        "--",
        "echo second$((1+1)); sleep 600",
    ];
    user.run_args(&long).ok();
    until("it has begun", || {
        user.run("job logs c long").stdout.contains("second2")
    });
    // The autoscaler looks every three seconds.
    std::thread::sleep(Duration::from_secs(5));
}

fn check_earlier_jobs(user: &User) {
    user.run("job submit c --submission-id new -- true").ok();
    let listed = user.run("job list c --json").ok().json();
    let listed: Vec<_> = listed
        .as_array()
        .unwrap()
        .iter()
        .map(|job| json!([job["id"], job["status"]]))
        .collect();
    assert_eq!(
        json!(listed),
        json!([
            ["done", "SUCCEEDED"],
            ["long", "FAILED"],
            ["new", "SUCCEEDED"]
        ])
    );
    user.run("job logs c done").ok().says("first");
    user.run("job logs c long -f").ok().says("second2");
    user.run("job status c long")
        .ok()
        .says("Ray ended on the head");
    user.run("status c").ok().says("Ray had ended on it");
}

#[test]
fn ray_comes_back_after_it_dies_and_after_a_reboot_with_its_earlier_jobs() {
    test(
        &[Need::Full, Need::Hosts, Need::Ray, Need::Program("crontab")],
        || {
            let (hosts, user) = (Hosts::start(2), user());
            hosts[0].start_cron();
            hosts[0].root("echo '0 0 1 1 * true' | crontab -u rig -");
            let mut cluster = hosts.ray_cluster("c");
            cluster["raylift"] = json!({"autostop": {"action": "delete", "idle_minutes": 30}});
            user.describe(&cluster);
            user.up();
            submit_jobs(&user);
            hosts[0].root("pkill -KILL -x gcs_server");
            until_restarted(&user, 1, 2);
            check_earlier_jobs(&user);
            assert_eq!(user.up(), "");

            hosts[0].crash();
            hosts[0].start_cron();
            until_restarted(&user, 2, 2);
            user.run("status c")
                .ok()
                .says("after 30 min without work")
                .never_says("reboot");
            user.run("job logs c done").ok().says("first");
            user.run("down c -y").ok();
            assert_eq!(hosts[0].root("crontab -u rig -l"), "0 0 1 1 * true\n");
        },
    );
}

#[test]
fn ray_comes_back_on_this_machine() {
    test(&[Need::Full, Need::Ray], || {
        let user = user();
        user.describe(
            &json!({"cluster_name": "c", "provider": {"type": "localhost"}, "max_workers": 0}),
        );
        user.up();
        submit_jobs(&user);
        user.sh("pkill -KILL -x gcs_server").ok();
        until_restarted(&user, 1, 1);
        check_earlier_jobs(&user);
        user.run("down c -y").ok();
        assert_eq!(user.node_processes(), []);
    });
}
