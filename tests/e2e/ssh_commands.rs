//! The commands for a running cluster, on real sshd hosts.

use std::io::Read;
use std::net::TcpStream;

use raylift_rig::{Hosts, Need, test, until};
use serde_json::json;

use crate::ssh::traced;

#[test]
fn exec_passes_on_streams_and_status() {
    test(&[Need::Hosts], || {
        let (hosts, user, _) = traced(3);
        user.run("exec c.yaml true")
            .exits(1)
            .says("cluster `c` is not running");
        user.up();
        let outcome = user
            .run_with_input(
                &["exec", "c", "cat; echo problem >&2; exit 9"],
                "from stdin",
            )
            .exits(9);
        assert_eq!(
            (outcome.stdout.as_str(), outcome.stderr.as_str()),
            ("from stdin", "problem\n")
        );
        let all = user
            .run_args(&[
                "exec",
                "c",
                "--all-nodes",
                "hostname; [ $HOSTNAME != host2 ]",
            ])
            .exits(1);
        all.says("head | host1")
            .says("worker-2 | host3")
            .says("node `worker-1`: exit status 1");
        assert_eq!(
            user.run("exec c --node 10.88.0.13 --json hostname")
                .ok()
                .json()["nodes"][0]["stdout"],
            "host3\n"
        );
        assert_eq!(
            user.run("get-worker-ips c").ok().stdout,
            "10.88.0.12\n10.88.0.13\n"
        );
        assert_eq!(
            user.sh("raylift ssh-config c >config && ssh -F config c-worker-1 hostname")
                .ok()
                .stdout,
            "host2\n"
        );

        let mut abandoned = user.spawn("exec c -- sleep 600");
        until("the command runs", || {
            hosts[0]
                .processes()
                .iter()
                .any(|line| line.ends_with(" sleep 600"))
        });
        abandoned.kill().and_then(|()| abandoned.wait()).unwrap();
        until("it has ended with its connection", || {
            hosts[0].processes().is_empty()
        });

        user.write("s.py", "import sys; print(*sys.argv[1:])");
        assert_eq!(
            user.run("submit c.yaml s.py a --rate 1 -n c b -- --stop")
                .ok()
                .stdout,
            "a --rate 1 b --stop\n"
        );

        user.run("kill-random-node c -y --hard")
            .ok()
            .says("with IP 10.88.0.1");
        assert_eq!(
            user.status("c")["reason"],
            "`local.cluster.node` has 1 of 2 workers"
        );
        user.run("teardown c -y --workers-only").ok();
        assert_eq!(
            hosts
                .iter()
                .map(|host| host.is_claimed())
                .collect::<Vec<_>>(),
            [true, false, false]
        );
        user.run_args(&["exec", "c", "--start", "--stop", "exit 4"])
            .exits(4)
            .never_says("create");
        assert!(hosts.iter().all(|host| !host.is_claimed()));
    });
}

#[test]
fn tmux_and_screen_detach_and_attach_finds_them() {
    test(
        &[Need::Hosts, Need::Program("tmux"), Need::Program("screen")],
        || {
            let (hosts, user, mut cluster) = traced(1);
            hosts[0].root("mkdir -m 777 /run/screen");
            cluster["setup_commands"] = json!(["false"]);
            user.describe(&cluster);
            user.run("up c.yaml -y").exits(1);
            let tmux = |args: &str| user.sh(&format!("tmux -S socket {args}")).ok().stdout;
            let sees = |args: &str, text: &str| {
                tmux(&format!("new -d -s {text} raylift attach c {args}"));
                until(text, || {
                    tmux(&format!("capture-pane -p -t {text}")).contains(text)
                });
            };
            sees("", "rig@host1");
            for multiplexer in ["tmux", "screen"] {
                user.run_args(&[
                    "exec",
                    "c",
                    &format!("--{multiplexer}"),
                    &format!("echo in-{multiplexer}"),
                ])
                .ok()
                .says(&format!("attach c --{multiplexer}"));
                sees(&format!("--{multiplexer}"), &format!("in-{multiplexer}"));
            }
            sees("--tmux --new", "1]");
            user.run("attach c --new").exits(2);

            user.run_args(&[
                "exec",
                "c",
                "--tmux",
                "--stop",
                "until [ -e go ]; do sleep 0.1; done",
            ])
            .ok();
            assert!(hosts[0].is_claimed());
            hosts[0].root("touch /home/rig/go");
            until("the cluster is removed", || !hosts[0].is_claimed());
        },
    );
}

#[test]
fn ports_are_forwarded_for_as_long_as_the_command_runs() {
    test(&[Need::Hosts, Need::Ray], || {
        let (_hosts, user, _) = traced(1);
        user.up();
        let read = |port: u16| {
            let mut text = String::new();
            TcpStream::connect(("127.0.0.1", port))
                .and_then(|mut stream| stream.read_to_string(&mut text))
                .map_or(String::new(), |_| text)
        };
        // `dashboard` makes connections of its own, so their number is not known.
        user.write("serve.py", "import os, select, socket\ns = socket.create_server(('127.0.0.1', 8265))\nwhile not os.path.exists(os.path.expanduser('~/done')):\n for _ in select.select([s], [], [], 0.1)[0]:\n  with s.accept()[0] as c: c.send(b'hello')");
        let (mut submit, mut dashboard) = (
            user.spawn("submit c serve.py -p 8265"),
            user.spawn("dashboard c --port 9000"),
        );
        for port in [8265, 9000] {
            until("the tunnel answers", || read(port) == "hello");
        }
        user.run("dashboard c --port 9000")
            .exits(1)
            .says("cannot listen on port 9000");
        user.run_args(&["exec", "c", "touch ~/done"]).ok();
        assert!(submit.wait().unwrap().success());
        dashboard.kill().and_then(|()| dashboard.wait()).unwrap();
        until("the tunnels are closed", || {
            [8265, 9000]
                .iter()
                .all(|port| TcpStream::connect(("127.0.0.1", *port)).is_err())
        });
    });
}

#[test]
fn rsync_goes_to_the_head_a_node_or_all() {
    test(&[Need::Hosts], || {
        let (hosts, user, mut cluster) = traced(2);
        (cluster["file_mounts"], cluster["rsync_filter"]) =
            (json!({"~/data": "data"}), json!([".gitignore"]));
        [("a", "1"), ("b.tmp", "no"), (".gitignore", "*.tmp")]
            .iter()
            .for_each(|(name, text)| user.write(&format!("data/{name}"), text));
        user.describe(&cluster);
        user.up();
        let seen = || {
            hosts
                .iter()
                .map(|host| host.read("data/a") + &host.read("data/b.tmp"))
                .collect::<String>()
        };
        for (text, args, expected) in [
            ("2", "rsync-up c", "22"),
            ("3", "rsync_up c --node 10.88.0.12", "23"),
            ("4", "rsync-up c data ~ -A", "44"),
            ("5", "rsync-up c data/ ~/data", "54"),
        ] {
            user.write("data/a", text);
            user.run(args).ok();
            assert_eq!(seen(), expected, "{args}");
        }
        hosts
            .iter()
            .for_each(|host| drop(host.root("hostname >/home/rig/data/a")));
        user.run("rsync-down c").ok();
        user.run("rsync-down c ~/data/a all --all-nodes").ok();
        assert_eq!(
            user.sh("cat data/a all/head/a all/worker-1/a").ok().stdout,
            "host1\nhost1\nhost2\n"
        );
        user.run("rsync-down c ~/none here")
            .exits(1)
            .says("No such file");
        user.run("rsync-up c data").exits(2);
    });
}

#[test]
fn dumps_hold_each_nodes_logs_and_say_so() {
    test(&[Need::Hosts], || {
        let (hosts, user, _) = traced(2);
        user.up();
        let plant = "mkdir -p /tmp/ray/session_latest/logs; hostname >/tmp/ray/session_latest/logs/raylet.out";
        hosts.iter().for_each(|host| drop(host.root(plant)));
        user.sh(plant).ok();
        let log = |archive: &str, node: &str| {
            user.sh(&format!(
                "tar -xzOf {archive} {node}.tar.gz | tar -xzO ./logs/raylet.out"
            ))
            .ok()
            .stdout
        };
        user.run("cluster-dump c -o all.tgz --no-pip")
            .ok()
            .says("the archive holds Ray's logs")
            .never_says("Python packages");
        assert_eq!(
            log("all.tgz", "head") + &log("all.tgz", "worker-1"),
            "host1\nhost2\n"
        );
        user.run("cluster-dump c --node worker-1 -o worker.tgz --no-pip")
            .ok();
        user.sh("tar -tzf worker.tgz")
            .ok()
            .says("worker-1.tar.gz")
            .never_says("head");
        user.run("env c")
            .exits(2)
            .says("`raylift tunnel c --client`");
        user.run(&format!(
            "cluster-dump --host 10.88.0.12 -U rig -K {} -o one.tgz --no-pip",
            Hosts::KEY
        ))
        .ok();
        assert_eq!(
            log("one.tgz", "10.88.0.12") + &log("one.tgz", "this-computer"),
            "host2\nlaptop\n"
        );
        assert_eq!(
            user.sh("raylift local-dump --stream --no-pip | tar -xzO ./logs/raylet.out")
                .ok()
                .stdout,
            "laptop\n"
        );
    });
}

#[test]
fn doctor_names_what_a_launch_would_trip_on_and_creates_nothing() {
    test(&[Need::Hosts, Need::Ray], || {
        let (hosts, user) = (Hosts::start(3), crate::user());
        let mut cluster = hosts.ray_cluster("c");
        user.describe(&cluster);
        user.run("doctor c.yaml")
            .ok()
            .says("Ray 2.61.0 on Python 3");

        hosts[1].set_plugged_in(false);
        hosts[2].root("cd /home/rig; mkdir -p old/ray-2.9.0.dist-info; echo 'Version: 2.9.0' >old/ray-2.9.0.dist-info/METADATA; echo 'export PYTHONPATH=~/old' >.bashrc");
        (cluster["file_mounts"], cluster["raylift"]) =
            (json!({"~/a": "absent"}), json!({"connect_timeout_s": 1}));
        user.describe(&cluster);
        let checks = user
            .run("doctor c.yaml --json")
            .exits(1)
            .says("older than Ray 2.40")
            .json();
        let failed = checks["checks"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|check| check["verdict"] == "error");
        assert_eq!(
            failed
                .map(|check| check["subject"].as_str().unwrap())
                .collect::<Vec<_>>(),
            ["file mounts", "10.88.0.12", "10.88.0.13", "versions"]
        );
        assert!(hosts.iter().all(|host| !host.is_claimed()));
    });
}
