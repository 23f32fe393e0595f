//! Hosts that also have other clusters, other Rays and the user's own files.

use raylift_rig::{Hosts, Need, test, until};
use serde_json::json;

use crate::user;

#[test]
fn an_unrelated_ray_outlasts_healing_ray_stop_and_down() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let (hosts, user) = (Hosts::start(2), user());
        let mut cluster = hosts.ray_cluster("c");
        cluster["raylift"] = json!({"autoscaler": "off"});
        user.describe(&cluster);
        user.up();
        let start = "ray start --head --port=7000 --include-dashboard=false --num-cpus=1 --object-store-memory=100000000 --temp-dir=/tmp/own --dashboard-agent-listen-port=0 --min-worker-port=30000 --max-worker-port=30099";
        user.sh(&format!(
            "raylift ssh-config c >config && ssh -F config c-worker-1 'bash -lc \"{start}\" >/dev/null 2>&1'"
        ))
        .ok();
        let raylets = |pattern: &str| {
            hosts[1].root(&format!("pgrep -f 'raylet/[r]aylet .*{pattern}' || true"))
        };
        let own = raylets(":7000");
        assert_ne!(own, "");

        hosts[1].root(&format!("kill -KILL {}", raylets(":6379")));
        until("Ray has lost the worker", || {
            user.status("c")["ray"]["alive_nodes"] == 1
        });
        user.up();
        assert_eq!(
            (
                user.status("c")["ray"]["alive_nodes"].take(),
                raylets(":7000")
            ),
            (json!(2), own.clone())
        );
        user.run("down c -y").ok();
        assert_eq!([raylets(":6379"), raylets(":7000")], [String::new(), own]);
        assert_ne!(hosts[1].root("pgrep -x gcs_server"), "");
    });
}

#[test]
fn clusters_that_share_a_home_keep_their_own_token_and_key() {
    test(&[Need::Full, Need::Hosts], || {
        let (hosts, user) = (Hosts::start_with(4, None, true), user());
        let keys = || hosts[0].read(".ssh/authorized_keys");
        let before = keys();
        for (name, head, worker) in [("a", 0, 1), ("b", 2, 3)] {
            let mut cluster = hosts.traced_cluster(name);
            cluster["provider"] = json!({"type": "local", "head_ip": hosts[head].ip, "worker_ips": [hosts[worker].ip]});
            cluster["raylift"]["autoscaler"] = json!("head");
            user.write(&format!("{name}.yaml"), cluster.to_string());
            user.run(&format!("up {name}.yaml -y")).ok();
        }
        let token = |name, node| {
            user.run_args(&["exec", name, "--node", node, "cat $RAY_AUTH_TOKEN_PATH"])
                .ok()
                .stdout
        };
        let first = token("a", "head");
        assert_eq!(
            [token("a", "worker-1"), hosts[0].read(".ray/auth_token")],
            [first.clone(), first.clone()]
        );
        assert!(
            first.len() == 64
                && token("b", "head") != first
                && token("b", "head") == token("b", "worker-1")
        );

        user.run("down b -y").ok();
        assert_eq!(
            (
                hosts[0].read(".ray/auth_token"),
                keys().matches("raylift-controller-a").count()
            ),
            (first.clone(), 1)
        );
        hosts[1].set_plugged_in(false);
        user.run("down a -y").exits(1);
        hosts[1].set_plugged_in(true);
        user.run("down a -y").ok();
        assert_eq!(
            (
                hosts[0].root(&format!("grep -rl {first} /home/rig || true")),
                keys()
            ),
            (String::new(), before)
        );
    });
}

#[test]
fn the_users_own_token_file_is_never_replaced_or_removed() {
    test(&[Need::Hosts], || {
        let (hosts, user, _) = crate::ssh::traced(2);
        hosts[1].root("cd /home/rig; mkdir .ray; printf mine >.ray/auth_token; chown -R rig .ray");
        user.up();
        user.run_args(&[
            "exec",
            "c",
            "--node",
            "worker-1",
            "cat $RAY_AUTH_TOKEN_PATH",
        ])
        .ok()
        .says(&hosts[0].read(".ray/auth_token"));
        assert_eq!(hosts[1].read(".ray/auth_token"), "mine");
        user.run("down c -y").ok();
        assert_eq!(
            [
                hosts[0].read(".ray/auth_token"),
                hosts[1].read(".ray/auth_token")
            ],
            ["", "mine"]
        );
    });
}
