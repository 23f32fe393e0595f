//! Setting up, sharing and removing clusters on real sshd hosts, with trivial commands in place of Ray.

use std::process::Stdio;

use raylift_rig::{Hosts, Need, Outcome, User, ray_venv, signal, test, until};
use serde_json::{Value, json};

use crate::user;

pub(crate) fn traced(count: usize) -> (Hosts, User, Value) {
    let (hosts, user) = (Hosts::start(count), user());
    let cluster = hosts.traced_cluster("c");
    user.describe(&cluster);
    (hosts, user, cluster)
}

pub(crate) fn traces(hosts: &Hosts) -> Vec<String> {
    hosts.iter().map(|host| host.take_trace()).collect()
}

pub(crate) fn claimed(hosts: &Hosts) -> Vec<bool> {
    hosts.iter().map(|host| host.is_claimed()).collect()
}

pub(crate) fn colleague(cluster: &Value) -> User {
    let (user, mut cluster) = (user(), cluster.clone());
    cluster["auth"]["ssh_private_key"] = json!(Hosts::COLLEAGUES_KEY);
    user.describe(&cluster);
    user
}

#[test]
fn set_up_runs_in_rays_order_with_rays_variables() {
    test(&[Need::Hosts], || {
        let (hosts, user, mut cluster) = traced(3);
        hosts[1].root(
            "printf 'case $- in *i*) ;; *) return ;; esac\\nexport FROM_RC=rc' >/home/rig/.bashrc",
        );
        user.write("m", "mounted");
        cluster["provider"] = json!({"type": "onprem", "head_ip": "host1", "external_head_ip": hosts[0].ip, "worker_ips": [hosts[1].ip]});
        cluster["head_node_type"] = json!("h");
        cluster["available_node_types"] = json!({
            "h": {}, "cpu": {"min_workers": 1},
            "gpu": {"node_config": {"hosts": [hosts[2].ip]}, "resources": {"GPU": 2}, "labels": {"a": "b c"}, "worker_setup_commands": ["echo own >>~/trace"]},
        });
        (cluster["file_mounts"], cluster["cluster_synced_files"]) =
            (json!({"~/in/": "m"}), json!(["~/made here", "~/absent"]));
        cluster["initialization_commands"] = json!(["cat in/m >>~/trace; echo >>~/trace"]);
        cluster["head_setup_commands"] = json!(["sleep 0.3; echo from-head >'made here'"]);
        cluster["worker_setup_commands"] =
            json!(["echo $RAY_HEAD_IP $FROM_RC $(cat made*) $(test -t 0 && echo tty) >>~/trace"]);
        cluster["worker_start_ray_commands"] = json!([
            "echo $RAY_CLOUD_INSTANCE_ID $RAY_NODE_TYPE_NAME $RAY_OVERRIDE_RESOURCES $RAY_OVERRIDE_LABELS >>~/trace"
        ]);
        cluster["head_start_ray_commands"] =
            json!(["echo $RAY_AUTH_MODE $RAY_USAGE_STATS_ENABLED >>~/trace"]);
        user.describe(&cluster);
        assert_eq!(
            user.run("up c.yaml -y --json --disable-usage-stats")
                .ok()
                .plan(),
            "create head, create cpu-1, create gpu-1"
        );
        let expected = [
            "mounted setup token 0",
            "mounted setup host1 rc from-head tty 10.88.0.12 cpu",
            r#"mounted own 10.88.0.13 gpu {"GPU":2} {"a":"b c"}"#,
        ];
        assert_eq!(traces(&hosts), expected);
        assert!(
            hosts
                .iter()
                .all(|host| host.read(".ray/auth_token").len() == 64
                    && host.read(".ray/auth_token") == hosts[0].read(".ray/auth_token"))
        );
        assert!(!user.has_stored(&hosts[0].read(".ray/auth_token")));
        assert_eq!(user.run("get-head-ip c").ok().stdout, "10.88.0.11\n");

        hosts[1].root("rm /home/rig/made*");
        user.run("up c.yaml -y --rerun-setup --use-normal-shells")
            .ok();
        assert_eq!(hosts[1].take_trace(), "mounted setup host1 from-head");

        // With no flag, usage reports stay off. `--start` needs no sound file for a cluster that runs.
        traces(&hosts);
        user.run("up c.yaml -y --restart-only").ok();
        assert_eq!(hosts[0].take_trace(), "token 0");
        user.write("c.yaml", "provider: [");
        user.run("exec c.yaml --start true").ok();
        user.describe(&cluster);
    });
}

#[test]
fn text_and_secrets_arrive_as_typed() {
    test(&[Need::Hosts], || {
        let (hosts, mut user, mut cluster) = traced(1);
        let odd = "a b 'c' \"d\" $e `f` é日本;*";
        user.write(&format!("{odd}/{odd}"), "mounted");
        user.variables.push(("ODD".into(), odd.into()));
        user.run_with_input(&["secret", "set", "S"], &format!("hunter2 {odd}"))
            .ok();
        (cluster["cluster_name"], cluster["file_mounts"]) =
            (json!(odd), json!({format!("~/{odd}"): odd}));
        cluster["setup_commands"] = json!([
            "printf '%s\\n' ${env:ODD} \"${secret:S}\" | tee typed; ps -ww -eo args >processes"
        ]);
        user.describe(&cluster);
        user.run("up c.yaml -y -v")
            .ok()
            .says("the variable `ODD`, the secret `S`")
            .never_says("hunter2");
        assert_eq!(
            (
                hosts[0].read(&format!("{odd}/{odd}")),
                hosts[0].read("typed")
            ),
            ("mounted".into(), format!("{odd}\nhunter2 {odd}\n"))
        );
        assert!(
            !hosts[0].read("processes").contains("hunter2")
                && hosts[0]
                    .root("grep -rl hunter2 /tmp /var/tmp || true")
                    .is_empty()
        );

        assert_eq!(
            user.run_args(&["exec", odd, "--", "printf", "%s", odd])
                .ok()
                .stdout,
            odd
        );
        user.write(
            &format!("{odd}.py"),
            "import sys; print(sys.argv[1:] == ['-x', open('typed').readline()[:-1]])",
        );
        assert_eq!(
            user.run_args(&["submit", odd, &format!("{odd}.py"), "--", "-x", odd])
                .ok()
                .stdout,
            "True\n"
        );
        user.run_args(&[
            "rsync-up",
            odd,
            &format!("{odd}/{odd}"),
            &format!("/tmp/{odd}/up"),
        ])
        .ok();
        user.run_args(&[
            "rsync-down",
            odd,
            &format!("/tmp/{odd}/up"),
            &format!("{odd}/down"),
        ])
        .ok();
        assert_eq!(
            std::fs::read_to_string(user.path(&format!("{odd}/down"))).unwrap(),
            "mounted"
        );
        user.run_args(&["down", odd, "-y"]).ok();
        assert_eq!(claimed(&hosts), [false]);
    });
}

#[test]
fn a_bad_host_holds_up_no_other_and_the_next_up_does_only_what_is_missing() {
    test(&[Need::Hosts], || {
        let (hosts, user, mut cluster) = traced(5);
        cluster["raylift"] =
            json!({"wait_for_ray": false, "connect_timeout_s": 3, "command_timeout_s": 5});
        cluster["worker_setup_commands"] = json!([
            "[ ! -e hang ] || read -p 'Continue? '",
            "[ ! -e fail ] || { echo no disk; exit 3; }"
        ]);
        user.describe(&cluster);
        hosts[1].set_plugged_in(false);
        hosts[2].root("touch /home/rig/hang");
        hosts[3].root("touch /home/rig/fail");
        let failed = user
            .run("up c.yaml -y")
            .exits(1)
            .says("3 nodes failed")
            .says("cannot reach `10.88.0.12` over SSH");
        failed
            .says("setup command 2 of 3 did not end within 5 s")
            .says("Continue?")
            .says("setup command 3 of 3 exited with status 3")
            .says("no disk");
        assert_eq!(
            traces(&hosts),
            ["setup start", "", "setup", "setup", "setup start"]
        );
        until("the command that hung has ended", || {
            hosts[2].processes().is_empty()
        });

        hosts[1].set_plugged_in(true);
        hosts[2..4]
            .iter()
            .for_each(|host| drop(host.root("rm -f /home/rig/{hang,fail}")));
        user.up();
        assert_eq!(
            traces(&hosts),
            ["", "setup start", "setup start", "setup start", ""]
        );

        // Frozen, and not unplugged: the connection is there, and nothing answers.
        hosts[4].root("pkill -STOP sshd");
        user.run("down c -y")
            .exits(1)
            .says("10.88.0.15")
            .says("`--forget`");
        assert_eq!(
            (
                claimed(&hosts),
                user.run("list --json").json()[0]["name"].clone()
            ),
            (vec![false, false, false, false, true], json!("c"))
        );
        hosts[4].root("pkill -CONT sshd");
        user.run("down c -y").ok();
        assert_eq!(
            (claimed(&hosts), user.run("list --json").json()),
            (vec![false; 5], json!([]))
        );
    });
}

#[test]
fn a_colleague_sees_the_same_cluster_and_another_cluster_is_refused() {
    test(&[Need::Hosts], || {
        let (hosts, user, mut cluster) = traced(4);
        cluster["provider"]["worker_ips"] = json!([hosts[1].ip, hosts[2].ip]);
        cluster["file_mounts"] = json!({"~/data": "data"});
        let other = colleague(&cluster);
        [&user, &other]
            .iter()
            .for_each(|user| user.write("data/file", "same"));
        user.describe(&cluster);
        let both = [&user, &other].map(|user| user.spawn("up c.yaml -y"));
        both.into_iter()
            .for_each(|up| drop(Outcome::from(up.wait_with_output().unwrap()).ok()));
        assert_eq!(
            traces(&hosts)[..3],
            ["setup start"; 3],
            "two launchers at once set each host up once"
        );

        let job = colleague(&cluster);
        job.write("data/file", "same");
        assert_eq!(job.status("c.yaml")["state"], "ready");
        assert_eq!(job.run("exec c.yaml hostname").ok().stdout, "host1\n");
        assert_eq!(job.run("up c.yaml --json").ok().json()["changed"], false);

        other.write("data/file", "newer");
        other.up();
        user.run("up c.yaml -y")
            .exits(1)
            .says("has changed cluster `c` since you applied this file");
        user.run("up c.yaml -y --overwrite").ok();
        assert_eq!(hosts[2].read("data/file"), "same");

        job.run("up c.yaml -y -n second")
            .exits(1)
            .says("`10.88.0.11` belongs to cluster `c`");
        job.run("down c.yaml -y -n second").ok();
        // Nor does a cluster of the same name with another head get this one's worker.
        cluster["provider"] =
            json!({"type": "local", "head_ip": hosts[3].ip, "worker_ips": [hosts[1].ip]});
        let namesake = colleague(&cluster);
        namesake.write("data/file", "");
        namesake
            .run("up c.yaml -y")
            .exits(1)
            .says("`10.88.0.12` belongs to another cluster `c`, whose head is `10.88.0.11`");
        namesake.run("down c.yaml -y").ok();
        assert_eq!(claimed(&hosts), [true, true, true, false]);
    });
}

#[test]
fn hosts_that_leave_the_file_are_still_cleaned() {
    test(&[Need::Hosts], || {
        let (hosts, user, mut cluster) = traced(4);
        cluster["worker_start_ray_commands"] =
            json!(["nohup sleep 600 >/dev/null 2>&1 & sleep 0.2"]);
        user.describe(&cluster);
        user.up();
        assert_eq!(hosts[3].processes().len(), 1);
        cluster["provider"]["worker_ips"] = json!([hosts[1].ip, hosts[2].ip]);
        user.describe(&cluster);
        assert_eq!(
            (user.up(), hosts[3].processes().len()),
            ("terminate worker-3".into(), 0)
        );

        cluster["provider"] =
            json!({"type": "local", "head_ip": "host1", "worker_ips": ["host2", "host3"]});
        user.describe(&cluster);
        assert_eq!(user.up(), "", "another spelling is the same host");
        assert_eq!(
            user.run("up c.yaml -y --json --rerun-setup").ok().plan(),
            "setup head worker-1 worker-2"
        );

        let mut moved = cluster.clone();
        moved["provider"] = json!({"type": "local", "head_ip": hosts[3].ip, "worker_ips": []});
        user.describe(&moved);
        user.run("up c.yaml -y")
            .exits(1)
            .says("the file now puts it elsewhere");

        // This machine has no record, so only the head knows of the host that left the file.
        cluster["provider"]["worker_ips"] = json!([hosts[1].ip]);
        colleague(&cluster).run("down c.yaml -y").ok();
        assert_eq!(
            (claimed(&hosts), hosts[2].processes().len()),
            (vec![false; 4], 0)
        );

        user.run("down c -y").ok();
        user.describe(&cluster);
        user.up();
        user.describe(&moved);
        user.run("down c.yaml -y")
            .ok()
            .says("searched: hosts host1, 10.88.0.12");
        assert_eq!(claimed(&hosts), [false; 4]);
    });
}

#[test]
fn a_frozen_up_loses_the_lock_and_does_no_harm_when_it_wakes() {
    test(&[Need::Full, Need::Hosts], || {
        let (hosts, user, mut cluster) = traced(2);
        let other = colleague(&cluster);
        cluster["setup_commands"] = json!([
            "touch waiting; until [ -e go ]; do sleep 0.1; done",
            "echo stale >>~/trace"
        ]);
        user.describe(&cluster);
        let frozen = user.spawn("up c.yaml -y");
        until("its setup runs", || {
            hosts
                .iter()
                .all(|host| host.home().join("waiting").exists())
        });
        signal(frozen.id(), "STOP");
        other.run("up c.yaml -y").ok().says(&format!(
            "waiting for root@laptop (process {})",
            frozen.id()
        ));

        hosts
            .iter()
            .for_each(|host| drop(host.root("touch /home/rig/go")));
        signal(frozen.id(), "CONT");
        Outcome::from(frozen.wait_with_output().unwrap())
            .exits(1)
            .says("lock was lost")
            .says("has changed cluster `c`");
        assert_eq!(
            (traces(&hosts), other.up()),
            (vec!["setup start".into(); 2], String::new())
        );
    });
}

#[test]
fn a_kill_after_every_event_converges_on_hosts() {
    test(&[Need::Full, Need::Hosts], || {
        let (hosts, user, _) = traced(3);
        for events in 1.. {
            let killed_up = user.kill_after_events("up c.yaml -y", events);
            user.up();
            assert!(
                traces(&hosts)
                    .iter()
                    .all(|trace| trace.starts_with("setup") && trace.ends_with("start")),
                "event {events}"
            );
            assert_eq!(
                (
                    user.status("c")["nodes"].as_array().unwrap().len(),
                    user.up()
                ),
                (3, String::new()),
                "event {events}"
            );
            user.kill_after_events("down c.yaml -y", events);
            user.run("down c.yaml -y").ok();
            assert_eq!(claimed(&hosts), [false; 3], "event {events}");
            if !killed_up {
                return assert!(events > 10);
            }
        }
    });
}

#[test]
fn a_worker_with_another_ray_is_told_how_to_find_each_version() {
    test(&[Need::Hosts], || {
        let (_hosts, user, mut cluster) = traced(2);
        cluster["worker_start_ray_commands"] =
            json!(["printf 'RuntimeError: Version %s: 2.40.0' mismatch; exit 1"]);
        user.describe(&cluster);
        user.run("up c.yaml -y")
            .exits(1)
            .says("2.40.0")
            .says("`raylift doctor` lists each node's");
    });
}

#[test]
fn of_hosts_that_share_a_home_one_is_set_up_first() {
    test(&[Need::Hosts], || {
        let (hosts, user) = (Hosts::start_with(3, None, true), user());
        let mut cluster = hosts.traced_cluster("c");
        cluster["setup_commands"] =
            json!(["[ -e installed ] || { echo install >>trace; sleep 0.5; touch installed; }"]);
        user.describe(&cluster);
        user.run("up c.yaml -y")
            .ok()
            .says("which has the same home directory");
        assert_eq!(
            (hosts[0].take_trace(), user.up()),
            ("install start start start".into(), String::new())
        );
    });
}

#[test]
fn rays_coordinator_lends_the_hosts() {
    test(&[Need::Hosts, Need::Ray], || {
        let (hosts, user, mut cluster) = traced(3);
        let ips: Vec<_> = hosts.iter().map(|host| host.ip.as_str()).collect();
        let mut coordinator = user.program(ray_venv().unwrap().join("bin/python"));
        coordinator.args([
            "-m",
            "ray.autoscaler.local.coordinator_server",
            "--ips",
            &ips.join(","),
            "--host",
            "10.88.0.1",
            "--port",
            "7000",
        ]);
        let mut coordinator = coordinator
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        until("the coordinator listens", || {
            std::net::TcpStream::connect("10.88.0.1:7000").is_ok()
        });
        cluster["provider"] = json!({"type": "local", "coordinator_address": "10.88.0.1:7000"});
        (cluster["min_workers"], cluster["max_workers"]) = (json!(1), json!(2));
        user.describe(&cluster);
        assert_eq!(
            (user.up(), user.up()),
            ("create head, create worker-1".into(), String::new())
        );
        user.run("up c.yaml -y -n second")
            .exits(1)
            .says("has no free host");
        user.run("down c -y").ok();
        assert_eq!(
            user.run("up c.yaml -y -n second --json").ok().plan(),
            "create worker-1"
        );
        assert_eq!(
            traces(&hosts),
            ["setup start setup start", "setup start", "setup start"]
        );
        coordinator
            .kill()
            .and_then(|()| coordinator.wait())
            .unwrap();
    });
}
