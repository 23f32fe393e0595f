//! The user's ssh config and startup files, odd mounts and bad networks, with trivial commands in place of Ray.

use std::io::{BufRead, BufReader};
use std::time::Duration;

use raylift_rig::{Need, Outcome, sh, test, until};
use serde_json::json;

use crate::ssh::{traced, traces};

#[test]
fn aliases_forwards_chatty_startup_files_and_a_noexec_disk_do_no_harm() {
    test(&[Need::Hosts], || {
        let (hosts, user, mut cluster) = traced(2);
        let config = "Host first\n HostName 10.88.0.11\nHost second\n HostName 10.88.0.12\n Port 2222\n\
            Host *\n User rig\n LocalForward 9999 localhost:22\n ExitOnForwardFailure yes\n PermitLocalCommand yes\n LocalCommand echo local\n";
        std::fs::write("/run/rig/laptop/.ssh/config", config).unwrap();
        let _taken = std::net::TcpListener::bind("127.0.0.1:9999").unwrap();
        for host in hosts.iter() {
            host.root("cd /home/rig; printf '%s\\n' 'echo welcome' 'export MINE=yes' '[[ $- == *i* ]] && exec sh' true >.bashrc; echo 'exec sh' >.bash_profile");
        }
        hosts[0].root("mount -o remount,bind,noexec /var/tmp");
        cluster["provider"] =
            json!({"type": "onprem", "head_ip": "first", "worker_ips": ["first", "second"]});
        cluster["auth"].as_object_mut().unwrap().remove("ssh_user");
        cluster["raylift"]["autoscaler"] = json!("head");
        cluster["worker_start_ray_commands"] = json!(["echo $RAY_HEAD_IP $MINE >>~/trace"]);
        cluster["file_mounts"] = json!({"~/project": "project"});
        user.write("project/a", "1");
        user.describe(&cluster);
        user.up();
        assert_eq!(traces(&hosts), ["setup start", "setup 10.88.0.11 yes"]);
        assert_eq!(user.status("c")["controller"]["running"], true);

        let ran = user
            .run_with_input(&["exec", "c", "cat project/a -; exit 3"], "2")
            .exits(3);
        assert_eq!((&*ran.stdout, &*ran.stderr), ("12", ""));
        user.run("rsync-down c ~/project/a back").ok();

        hosts[1].root("echo 'exec true' >/home/rig/.bashrc");
        let ran = user.run("exec c --node second true");
        assert_ne!(ran.status, Some(0), "{ran:?}");
        hosts[1].root(": >/home/rig/.bashrc");
        user.run("down c -y")
            .ok()
            .says("left on the hosts: ~/project (a mount)");
        assert_eq!(hosts[0].root("cd /home/rig; find .local/state/raylift/controllers .cache -mindepth 1 2>/dev/null; true"), "");
    });
}

#[test]
fn edits_reach_every_node_before_a_command_or_as_they_are_saved() {
    test(&[Need::Hosts], || {
        let (hosts, user, mut cluster) = traced(2);
        cluster["file_mounts"] = json!({"~/project": "project"});
        user.write("project/a", "1");
        user.describe(&cluster);
        user.run("exec c.yaml --sync true")
            .exits(1)
            .says("is not running");
        user.up();
        let have = |text: &str| hosts.iter().all(|host| host.read("project/a") == text);

        user.write("project/a", "two");
        let up = user.run("up c.yaml").ok();
        assert_eq!(
            (&*up.stdout, &*up.stderr),
            (
                "cluster `c` is ready; copied the changed files to 2 nodes\n",
                ""
            )
        );
        user.write("project/a", "three");
        assert_eq!(
            user.run_args(&["exec", "c", "--sync", "cat project/a"])
                .ok()
                .stdout,
            "three"
        );
        assert!(have("three"));

        Outcome::of(&mut crate::python::script(&user, "syncing.py")).ok();

        let mut watch = user.spawn("sync c --watch");
        for text in ["four", "the fifth"] {
            user.write("project/a", text);
            until("every node has the edit", || have(text));
        }
        watch.kill().and_then(|()| watch.wait()).unwrap();
    });
}

#[test]
fn exec_leaves_a_server_running() {
    test(&[Need::Hosts], || {
        let (hosts, user, _) = traced(1);
        user.up();
        let server = "nohup bash -c 'while echo tick && echo tock >&2; do echo >>ticks; sleep 0.1; done' & echo started";
        user.run_args(&["exec", "c", server]).ok().says("started");
        user.run_args(&["exec", "c", "-A", "nohup sleep 600 &"])
            .ok();
        until("it has gone on printing", || {
            hosts[0].read("ticks").len() > 15
        });

        user.run("down c --dry-run").ok().never_says("nohup");
    });
}

#[test]
fn exec_keeps_its_memory_small() {
    test(&[Need::Full, Need::Hosts], || {
        let (_hosts, user, _) = traced(1);
        user.up();
        user.write(
            "peak.py",
            "import resource, subprocess, sys\n\
             subprocess.run(sys.argv[1:], check=True)\n\
             print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=open('peak', 'w'))",
        );
        for flag in ["--json", "-A"] {
            let [small, large] = [1000, 70_000_000].map(|bytes| {
                let exec =
                    format!("raylift exec c {flag} 'head -c {bytes} /dev/zero | tr \\\\0 Z'");
                let counted = user.sh(&format!(
                    "set -o pipefail; python3 peak.py {exec} | tr -cd Z | wc -c"
                ));
                assert_eq!(counted.ok().stdout.trim(), bytes.to_string());
                user.sh("cat peak").stdout.trim().parse::<u64>().unwrap()
            });
            assert!(
                large < small + 20_000,
                "{flag}: {large} KiB, and {small} KiB with little output"
            );
        }
    });
}

#[test]
fn exec_rides_out_a_short_network_cut_and_explains_a_long_one() {
    test(&[Need::Full, Need::Hosts], || {
        let (hosts, user, mut cluster) = traced(1);
        let start = || {
            let mut exec = user.command(&[
                "exec",
                "c.yaml",
                "echo begun; until rm go 2>/dev/null; do sleep 0.1; done; echo ended",
            ]);
            let mut exec = exec
                .stdout(std::process::Stdio::piped())
                .stderr(std::process::Stdio::piped())
                .spawn()
                .unwrap();
            BufReader::new(exec.stdout.as_mut().unwrap())
                .read_line(&mut String::new())
                .unwrap();
            hosts[0].set_plugged_in(false);
            exec
        };
        user.up();
        let exec = start();
        std::thread::sleep(Duration::from_secs(25));
        hosts[0].set_plugged_in(true);
        sh(&format!("touch {}/go", hosts[0].home().display()));
        Outcome::from(exec.wait_with_output().unwrap())
            .ok()
            .says("ended");

        cluster["raylift"]["connect_timeout_s"] = json!(2);
        user.describe(&cluster);
        Outcome::from(start().wait_with_output().unwrap())
            .exits(255)
            .says("the connection to node `head` was lost")
            .says("--tmux");
    });
}

#[test]
fn a_gitignore_can_take_files_back_also_for_the_autoscalers_workers() {
    test(&[Need::Hosts], || {
        let (hosts, user, mut cluster) = traced(2);
        (cluster["file_mounts"], cluster["rsync_filter"]) =
            (json!({"~/project": "project"}), json!([".gitignore"]));
        cluster["raylift"]["autoscaler"] = json!("head");
        user.write("project/.gitignore", "/*\n!/src\n*.log\n!keep*.log\n");
        for name in ["data/a", "src/a.py", "src/a.log", "src/keep[1].log"] {
            user.write(&format!("project/{name}"), "");
        }
        user.describe(&cluster);
        user.up();
        let names = |directory: &str| {
            hosts[0].root(&format!("cd /home/rig; find {directory} -path '*src/*' -printf '%f\\n' -o -name data -print | sort"))
        };
        assert_eq!(
            [names("project"), names(".local/state/raylift/nodes")],
            ["a.py\nkeep[1].log\n"; 2]
        );

        user.run("exec c echo service --stop")
            .exits(2)
            .says("put the command in quotes");
        user.sh("raylift exec c 'echo x' >/dev/full")
            .exits(1)
            .says("No space left");
    });
}
