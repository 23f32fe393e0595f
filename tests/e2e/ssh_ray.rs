//! Real Ray on real sshd hosts.

use std::path::Path;

use raylift_rig::{Hosts, Need, User, test, until};
use serde_json::json;

use crate::{example, user};

const JOB: &str = "import os, ray, time
ray.init()
tick = ray.remote(lambda: time.sleep(0.2))
while not os.path.exists('stop'):
    ray.get(tick.remote())
    open('ticks', 'a').write('.')
";

pub(crate) fn start_job(hosts: &Hosts, user: &User) {
    user.write("job.py", JOB);
    user.run("rsync-up c.yaml job.py ~/").ok();
    user.run_args(&["exec", "c.yaml", "setsid python job.py >job.log 2>&1 &"])
        .ok();
    assert_job_is_running(hosts);
}

#[track_caller]
pub(crate) fn assert_job_is_running(hosts: &Hosts) {
    let before = hosts[0].read("ticks").len();
    until("the job ticks", || {
        hosts[0].read("ticks").len() > before + 1
    });
}

fn monitors(hosts: &Hosts) -> usize {
    hosts[0]
        .processes()
        .iter()
        .filter(|line| line.contains("/autoscaler/") && line.contains("monitor.py"))
        .count()
}

#[track_caller]
fn down_leaves_nothing(hosts: &Hosts, user: &User) {
    hosts[0].root("touch /home/rig/stop");
    user.run("down c.yaml -y").ok();
    // The connections that Ray's autoscaler shared end by themselves, ten seconds after their last use.
    let is_ray = |line: &&String| {
        (line.contains("ray") || line.contains("gcs_server")) && !line.ends_with("[mux]")
    };
    for host in hosts.iter() {
        assert_eq!(
            host.processes().iter().filter(is_ray).collect::<Vec<_>>(),
            [""; 0]
        );
    }
}

#[test]
fn a_ray_up_file_works_unedited_and_edits_spare_a_running_job() {
    test(&[Need::Hosts, Need::Ray], || {
        let (hosts, user) = (Hosts::start(2), user());
        let mut cluster = hosts.ray_cluster("c");
        user.write("where.py", example("where.py"));
        cluster["file_mounts"] = json!({"~/where.py": "where.py"});
        user.describe(&cluster);
        assert_eq!(
            user.run("up c.yaml -y --json").ok().json()["address"],
            "10.88.0.11:6379"
        );
        assert_eq!((user.up(), monitors(&hosts)), (String::new(), 0));
        user.run("submit c where.py")
            .ok()
            .says("tasks reported from 2 nodes");

        start_job(&hosts, &user);
        user.write("where.py", "");
        assert_eq!(user.up(), "sync-files head worker-1");
        cluster["setup_commands"] = json!(["echo new >>~/trace"]);
        cluster["worker_start_ray_commands"]
            .as_array_mut()
            .unwrap()
            .push(json!("true"));
        user.describe(&cluster);
        user.run("up c.yaml -y")
            .exits(1)
            .says("would end 1 running job: `python job.py`");
        assert_eq!(
            user.run("up c.yaml -y --json --no-restart")
                .ok()
                .says("takes effect at the next `up`")
                .plan(),
            "setup head worker-1"
        );
        assert_job_is_running(&hosts);
        hosts[0].root("touch /home/rig/stop");
        assert_eq!(
            user.run("up c.yaml -y --json --interrupt-jobs").ok().plan(),
            "restart worker-1"
        );
        down_leaves_nothing(&hosts, &user);
    });
}

#[test]
fn a_dead_worker_and_a_dead_head_are_brought_back() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let (hosts, user) = (Hosts::start(2), user());
        let mut cluster = hosts.ray_cluster("c");
        // Forwarding is often forbidden, and must not make Ray look dead.
        hosts[0].root("echo 'AllowTcpForwarding no' >>/etc/ssh/sshd_config; pkill -HUP -o sshd");
        until("sshd is back", || {
            hosts[0].sshd_log().matches("listening on 0.0.0.0").count() == 4
        });
        (cluster["auth_mode"], cluster["raylift"]) =
            (json!("disabled"), json!({"autoscaler": "off"}));
        user.describe(&cluster);
        user.up();
        user.run("kill-random-node c -y").ok();
        until("Ray misses the worker", || {
            user.status("c")["state"] == "degraded"
        });
        assert_eq!(user.up(), "start worker-1");

        hosts[0].root("pkill -KILL -u rig");
        assert_eq!(user.status("c")["state"], "failed");
        assert_eq!(
            user.run("up c.yaml -y --json")
                .ok()
                .says("its jobs, actors and objects are lost")
                .plan(),
            "start head worker-1"
        );
        user.run_args(&["exec", "c", "ray status"])
            .ok()
            .says("2.0 CPU");
        down_leaves_nothing(&hosts, &user);
    });
}

/// Ray's launcher leaves one of the listed workers out, so it is given one host more.
fn take_over(venv: &Path) {
    let (hosts, mut user) = (Hosts::start_with(3, Some(venv), false), user());
    user.variables[0]
        .1
        .insert_str(0, &format!("{}/bin:", venv.display()));
    let mut cluster = hosts.ray_cluster("c");
    cluster["setup_commands"] = json!(["echo setup >>~/trace"]);
    user.describe(&cluster);
    user.sh("ray up c.yaml -y --disable-usage-stats").ok();
    until("Ray lists it", || {
        user.status("c.yaml")["ray"]["alive_nodes"].as_u64() >= Some(2)
    });
    start_job(&hosts, &user);
    assert_eq!(
        (monitors(&hosts), hosts[0].take_trace()),
        (1, "setup".into())
    );

    let plan = user
        .run("up c.yaml -y --json")
        .ok()
        .says("stop Ray's own autoscaler")
        .plan();
    assert!(plan.starts_with("adopt head, adopt worker-1"), "{plan}");
    assert_job_is_running(&hosts);
    assert_eq!(
        (monitors(&hosts), hosts[0].take_trace(), user.up()),
        (0, String::new(), String::new())
    );
    assert_eq!(user.status("c")["ray"]["alive_nodes"], 3);
    user.run("up c.yaml -y --max-workers 0")
        .exits(1)
        .says("1 running job");
    down_leaves_nothing(&hosts, &user);
}

#[test]
fn a_cluster_from_ray_up_is_taken_over_under_a_running_job() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        take_over(&raylift_rig::ray_venv().unwrap())
    });
}

#[test]
fn the_oldest_supported_ray_is_taken_over_too() {
    test(
        &[
            Need::Full,
            Need::Hosts,
            Need::Variable("RAYLIFT_TEST_OLD_RAY"),
        ],
        || take_over(std::env::var("RAYLIFT_TEST_OLD_RAY").unwrap().as_ref()),
    );
}

#[test]
fn the_oldest_supported_ray_runs_in_containers() {
    test(
        &[
            Need::Full,
            Need::Hosts,
            Need::Variable("RAYLIFT_TEST_OLD_RAY"),
        ],
        || {
            let (hosts, user) = (
                Hosts::start_with(
                    2,
                    Some(std::env::var("RAYLIFT_TEST_OLD_RAY").unwrap().as_ref()),
                    false,
                ),
                user(),
            );
            crate::docker::install_engine("docker");
            let mut cluster = hosts.ray_cluster("c");
            cluster["docker"] = json!({"container_name": "box", "image": "ray:1"});
            user.write("where.py", example("where.py"));
            user.describe(&cluster);
            user.run("up c.yaml -y")
                .ok()
                .says("Ray 2.40.0 has no authentication");
            assert_eq!(monitors(&hosts), 0);
            cluster["docker"]["image"] = json!("ray:2");
            user.describe(&cluster);
            user.run("up c.yaml -y --no-restart")
                .exits(1)
                .says("its container changed");
            assert_eq!(user.up(), "recreate-container head worker-1");
            user.run("submit c where.py")
                .ok()
                .says("a task ran on local.cluster.node");
            down_leaves_nothing(&hosts, &user);
        },
    );
}

#[test]
fn a_ray_that_is_too_old_is_refused_before_its_monitor_is_stopped() {
    test(
        &[
            Need::Full,
            Need::Hosts,
            Need::Variable("RAYLIFT_TEST_TOO_OLD_RAY"),
        ],
        || {
            let venv = std::env::var("RAYLIFT_TEST_TOO_OLD_RAY").unwrap();
            let (hosts, mut user) = (Hosts::start_with(1, Some(venv.as_ref()), false), user());
            user.variables[0].1.insert_str(0, &format!("{venv}/bin:"));
            user.describe(&hosts.ray_cluster("c"));
            user.sh("ray up c.yaml -y --disable-usage-stats").ok();
            user.run("up c.yaml -y")
                .exits(1)
                .says("the head runs Ray 2.20.0, and raylift needs 2.40 or newer");
            assert_eq!((monitors(&hosts), hosts[0].is_claimed()), (1, false));
            down_leaves_nothing(&hosts, &user);
        },
    );
}

#[test]
fn a_head_with_another_processor_gets_the_build_that_the_package_carries() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let (hosts, user) = (Hosts::start(1), user());
        let other = if cfg!(target_arch = "aarch64") {
            "x86_64"
        } else {
            "aarch64"
        };
        // Only bash believes it, so the same build serves.
        hosts[0].root(&format!(
            "sed -i '1i SetEnv HOSTTYPE={other}' /etc/ssh/sshd_config; pkill -HUP -o sshd"
        ));
        until("sshd is back", || {
            hosts[0].sshd_log().matches("listening on 0.0.0.0").count() == 4
        });
        user.describe(&hosts.ray_cluster("c"));
        user.sh("cp $(which raylift) own; ./own up c.yaml -y")
            .exits(2)
            .says("`raylift.controller_binary`");
        user.sh(&format!("ln own raylift-linux-{other}; ./own up c.yaml -y"))
            .ok();
        assert_eq!(user.status("c")["controller"]["running"], true);
    });
}
