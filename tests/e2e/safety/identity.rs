//! A command acts on the cluster that it names, and says truly what is left.

use raylift_rig::{Hosts, Need, test, until};
use serde_json::json;

use crate::fake::Cloud;
use crate::ssh::{claimed, traced};

#[test]
fn a_file_with_the_same_name_and_other_hosts_is_another_cluster() {
    test(&[Need::Hosts], || {
        let (hosts, user, mut prod) = traced(4);
        prod.as_object_mut().unwrap().remove("cluster_name");
        let mut other = prod.clone();
        prod["provider"]["worker_ips"] = json!([hosts[1].ip]);
        other["provider"] = json!({"type": "local", "head_ip": hosts[2].ip, "worker_ips": []});
        user.write("prod.yaml", prod.to_string());
        user.write("test.yaml", other.to_string());
        user.run("up prod.yaml -y").ok();

        assert_eq!(user.status("test.yaml")["state"], "absent");
        user.run("down test.yaml -y").ok().says("does not exist");
        user.run("exec test.yaml true").exits(1);
        user.run("up test.yaml -y")
            .exits(1)
            .says("prod.yaml")
            .says("--cluster-name");
        assert_eq!(
            (claimed(&hosts), &user.status("default")["state"]),
            (vec![true, true, false, false], &json!("ready"))
        );

        user.run_args(&["exec", "prod.yaml", "--", "true"]).ok();
        let mut command = user.spawn("exec prod.yaml -- sleep 600");
        until("it runs", || {
            hosts[0]
                .processes()
                .iter()
                .any(|line| line.ends_with(" sleep 600"))
        });
        user.run("down prod.yaml")
            .exits(2)
            .says(&hosts[1].ip)
            .says("launched by")
            .says("sleep 600");
        command.kill().and_then(|()| command.wait()).unwrap();

        // The same file with other hosts is still the same cluster.
        prod["provider"] = json!({"type": "local", "head_ip": hosts[3].ip, "worker_ips": []});
        user.write("prod.yaml", prod.to_string());
        user.run("down prod.yaml -y").ok().says("is removed");
        assert_eq!(claimed(&hosts), [false; 4]);
    });
}

#[test]
fn a_file_with_the_same_name_in_another_location_is_another_cluster() {
    let cloud = Cloud::start();
    let (user, mut other) = (cloud.user("first"), cloud.cluster(2));
    other["provider"]["zone"] = json!("b");
    user.write("test.yaml", other.to_string());
    user.up();
    assert_eq!(user.status("test.yaml")["state"], "absent");
    user.run("down test.yaml -y").ok().says("does not exist");
    user.run("stop test.yaml -y");
    assert_eq!(
        (cloud.live().len(), &user.status("default")["state"]),
        (3, &json!("ready"))
    );
    user.run("down c.yaml -y").ok();
}

#[test]
fn a_deferred_removal_shows_in_status_and_ends_with_its_launch() {
    test(&[Need::Hosts, Need::Program("tmux")], || {
        let (hosts, user, _) = traced(1);
        let waiters = || {
            raylift_rig::sh("pgrep -fc '[d]own --yes --after' || true")
                .trim()
                .to_owned()
        };
        user.up();
        user.run_args(&[
            "exec",
            "c",
            "--tmux",
            "--stop",
            "until [ -e go ]; do sleep 0.1; done",
        ])
        .ok();
        user.run("status c")
            .ok()
            .says("removes the cluster once `until [ -e go ]");
        assert_eq!(waiters(), "1");
        user.run("down c -y").ok();
        user.up();
        hosts[0].root("touch /home/rig/go");
        until("the waiter has ended", || waiters() == "0");
        user.run("status c")
            .ok()
            .says("is ready")
            .never_says("removes the cluster");
    });
}

#[test]
fn a_worker_that_comes_back_after_its_replacement_has_a_name_of_its_own() {
    test(&[Need::Hosts], || {
        let (hosts, user, mut cluster) = traced(3);
        (cluster["min_workers"], cluster["max_workers"]) = (json!(1), json!(1));
        cluster["raylift"] =
            json!({"wait_for_ray": false, "autoscaler": "off", "connect_timeout_s": 1});
        user.describe(&cluster);
        user.up();
        hosts[1].set_plugged_in(false);
        user.run("up c.yaml -y");
        hosts[1].set_plugged_in(true);
        assert_eq!(claimed(&hosts), [true; 3]);
        user.run("rsync-down c /etc/ssh/key.pub all -A").ok();
        assert_eq!(user.sh("cat all/*/key.pub | sort -u | wc -l").stdout, "3\n");
    });
}

#[test]
fn list_does_not_say_that_there_is_no_cluster_where_it_cannot_look() {
    crate::user()
        .run("list --provider onprem")
        .exits(1)
        .says("cannot look for clusters")
        .says("status FILE");
}

#[test]
fn a_killed_down_does_not_leave_a_cluster_that_looks_ready() {
    let cloud = Cloud::start();
    let (user, mut cluster) = (cloud.user("first"), cloud.cluster(1));
    cluster["raylift"] = json!({"autoscaler": "here"});
    user.describe(&cluster);
    user.up();
    cloud.world().broken = Some("terminate");
    user.run("down c.yaml -y").exits(1);
    cloud.world().broken = None;
    let status = user.run("status c.yaml").ok().says("degraded");
    status.says("a `down` or `stop` has begun and not ended");
    user.up();
    let status = user.status("c.yaml");
    assert_eq!(
        (&status["state"], &status["controller"]["running"]),
        (&json!("ready"), &json!(true))
    );
    user.run("down c.yaml -y").ok();
}

#[test]
fn a_head_whose_var_tmp_was_emptied_is_still_known_and_removed() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let (hosts, user) = (Hosts::start(1), crate::user());
        user.describe(&hosts.ray_cluster("c"));
        user.up();
        crate::ssh_ray::start_job(&hosts, &user);
        let empty = || hosts[0].root("find /var/tmp -mindepth 1 -delete");
        empty();
        user.up();
        crate::ssh_ray::assert_job_is_running(&hosts);
        empty();
        user.run("down c.yaml -y").ok().says("is removed");
        until("Ray has ended", || {
            !hosts[0]
                .processes()
                .iter()
                .any(|line| line.contains("/ray/") || line.contains("__controller"))
        });
    });
}
