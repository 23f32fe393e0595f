//! The controller with real Ray, on this machine and on the head of SSH hosts.

use std::path::Path;

use raylift_rig::{Hosts, Need, Outcome, User, signal, test, until};
use serde_json::{Value, json};

use crate::user;

const OLD_RAY: Need = Need::Variable("RAYLIFT_TEST_OLD_RAY");

/// A cluster's hosts, or none on this machine.
struct Rig {
    user: User,
    hosts: Option<Hosts>,
    cluster: Value,
}

impl Rig {
    /// The head has no CPU. There is room for two `cpu` workers and one `disk`.
    fn new(hosts: Option<Hosts>) -> Self {
        let user = user();
        let local = json!({"cluster_name": "c", "provider": {"type": "localhost"}});
        let mut cluster = hosts.as_ref().map_or(local, |hosts| hosts.ray_cluster("c"));
        cluster["available_node_types"] = json!({
            "head": {"resources": {"CPU": 0}, "max_workers": 0},
            "cpu": {"resources": {"CPU": 1}, "min_workers": 0, "max_workers": 2},
            "disk": {"resources": {"CPU": 1, "disk": 1}, "labels": {"tier": "gold"}, "min_workers": 0, "max_workers": 1},
        });
        (cluster["head_node_type"], cluster["idle_timeout_minutes"]) = (json!("head"), json!(0.05));
        cluster["file_mounts"] = json!({"~/work.py": "work.py"});
        cluster["worker_setup_commands"] =
            json!(["test -e work.py && echo ${secret:WORD} >>~/trace"]);
        user.write("work.py", include_str!("work.py"));
        user.run_with_input(&["secret", "set", "WORD"], "open 'sesame'")
            .ok();
        user.describe(&cluster);
        Self {
            user,
            hosts,
            cluster,
        }
    }

    fn on_hosts(venv: &Path) -> Self {
        Self::new(Some(Hosts::start_with(4, Some(venv), false)))
    }

    /// Each worker that Ray lists, by name, and each other in brackets.
    fn workers(&self) -> String {
        let status = self.user.status("c");
        let name = |node: &Value| {
            let name = node["name"].as_str().unwrap();
            if node["ray"] == "alive" {
                name.to_owned()
            } else {
                format!("({name})")
            }
        };
        status["nodes"]
            .as_array()
            .unwrap()
            .iter()
            .skip(1)
            .map(name)
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[track_caller]
    fn until_workers(&self, names: &str) {
        until(&format!("the workers are `{names}`"), || {
            std::thread::sleep(std::time::Duration::from_millis(300));
            self.workers() == names
        });
    }

    fn exec(&self, command: &str) -> Outcome {
        self.user.run_args(&["exec", "c", command])
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        assert_eq!(self.user.node_processes(), []);
        for host in self.hosts.iter().flat_map(|hosts| hosts.iter()) {
            until("its processes have ended", || {
                !host
                    .processes()
                    .iter()
                    .any(|line| line.contains("ray") || line.contains("ssh"))
            });
            assert!(!host.is_claimed() && !host.read(".ssh/authorized_keys").contains("raylift"));
            assert_eq!(
                host.root("grep -rls sesame /var/tmp; ls -d /var/tmp/raylift-*/{c/controller,.run*} 2>/dev/null; :"),
                ""
            );
        }
    }

    fn down(&self) {
        self.user.run("down c -y").ok();
        self.assert_nothing_is_left();
    }

    fn burst(&self) {
        let user = &self.user;
        assert_eq!(user.up(), "create head");
        // Nothing of this machine's runs from here until the cluster has grown.
        user.run_args(&[
            "job",
            "submit",
            "c",
            "--no-wait",
            "--submission-id",
            "burst",
            "--",
            "python ~/work.py burst",
        ])
        .ok();
        if let Some(hosts) = &self.hosts {
            until("a host is taken", || {
                hosts[1..].iter().any(|host| host.is_claimed())
            });
        }
        until("the burst has begun", || !self.workers().is_empty());
        while self.workers() != "cpu-1 cpu-2 disk-1" {
            assert_eq!(user.up(), "", "`up` in mid-burst");
        }
        until("what is left waits", || {
            user.status("c")["ray"]["pending"][0]["obstacle"] == "maximum"
        });
        self.exec("ray status")
            .ok()
            .says("3.0/3.0 CPU")
            .says("2 cpu")
            .says("1 disk");

        user.run_args(&["exec", "c", "--node", "cpu-2", "rm trace; kill -KILL $(grep -lsx raylet /proc/[0-9]*/comm | cut -d / -f 3 | while read p; do grep -qz \"^HOME=$HOME$\" /proc/$p/environ && echo $p; done)"]).ok();
        until("it is replaced", || {
            user.run("exec c --node cpu-2 cat trace").stdout == "open 'sesame'\n"
        });
        self.until_workers("cpu-1 cpu-2 disk-1");
        user.run("monitor c --no-follow")
            .ok()
            .says("terminate cpu-2: ")
            .says("× {CPU: 1}")
            .never_says("sesame");

        self.exec("touch stop").ok();
        user.run("job logs c burst -f").ok().says("types:");
        self.until_workers("");
        assert!(!user.has_stored("sesame"));
    }

    fn shapes(&self) {
        let user = &self.user;
        self.exec("python work.py spread")
            .ok()
            .says("types: cpu cpu");
        self.until_workers("");
        self.exec("python work.py custom").ok().says("types: disk");
        // On a busy machine, its idle timeout may have passed already.
        let workers = self.workers();
        assert!(
            ["disk-1", "(disk-1)", ""].contains(&workers.as_str()),
            "{workers}"
        );

        user.run("request-resources c --num-cpus 2")
            .ok()
            .says("capacity for 2 × {CPU: 1}");
        until("the request is met", || {
            user.status("c")["ray"]["usage"][0]
                == json!({"resource": "CPU", "used": 0.0, "total": 2.0})
        });
        user.run("request-resources c --clear").ok();
        self.until_workers("");
    }
}

#[test]
fn on_this_computer_a_burst_scales_from_zero_to_the_maximum_and_back() {
    test(&[Need::Full, Need::Ray], || {
        let rig = Rig::new(None);
        rig.burst();
        rig.down();
    });
}

#[test]
fn on_this_computer_each_demand_brings_its_own_type() {
    test(&[Need::Full, Need::Ray], || {
        let rig = Rig::new(None);
        let user = &rig.user;
        user.up();
        rig.exec("python work.py labelled").ok().says("types: disk");
        rig.until_workers("");
        rig.shapes();
        user.run(r#"request-resources c --bundles [{"CPU":64}]"#)
            .ok();
        until("it is explained", || {
            user.run("status c")
                .stdout
                .contains("1 × {CPU: 64} (no node type can hold it)")
        });
        user.run_args(&[
            "job",
            "submit",
            "c",
            "--no-wait",
            "--",
            "python ~/work.py impossible",
        ])
        .ok();
        until("it is explained", || {
            user.run("monitor c --no-follow")
                .stdout
                .contains("unobtainium: 1}: no node type can hold it")
        });
        until("Ray tells its driver", || {
            user.run("job list c --json")
                .json()
                .as_array()
                .unwrap()
                .iter()
                .any(|job| {
                    user.run(&format!("job logs c {}", job["id"].as_str().unwrap()))
                        .stdout
                        .contains("tasks with infeasible resource requests")
                })
        });
        assert_eq!(rig.workers(), "");
        rig.down();
    });
}

#[test]
fn from_the_head_of_ssh_hosts_it_scales_and_heals() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let rig = Rig::on_hosts(&raylift_rig::ray_venv().unwrap());
        rig.burst();
        rig.shapes();
        rig.down();
    });
}

#[test]
fn the_oldest_supported_ray_scales_and_runs_jobs() {
    test(&[Need::Full, Need::Hosts, OLD_RAY], || {
        let rig = Rig::on_hosts(std::env::var("RAYLIFT_TEST_OLD_RAY").unwrap().as_ref());
        rig.burst();
        rig.shapes();
        crate::jobs::exercise(&rig.user);
        rig.down();
    });
}

/// An open `exec` keeps the cluster, and so does nothing else.
fn autostop(mut rig: Rig) {
    rig.cluster["available_node_types"]["cpu"]["min_workers"] = json!(1);
    rig.cluster["raylift"] = json!({"autostop": {"action": "delete", "idle_minutes": 0.1}});
    rig.user.describe(&rig.cluster);
    let user = &rig.user;
    let is_gone = || user.status("c.yaml")["state"] == "absent";
    user.up();
    rig.exec("sleep 12; echo survived").ok().says("survived");
    user.run("status c")
        .ok()
        .says("removes the cluster after 6 s without work");
    until("it has removed itself", is_gone);
    assert_eq!(user.run("list --json").ok().json(), json!([]));
    rig.assert_nothing_is_left();

    rig.cluster["head_setup_commands"] = json!(["sleep 600"]);
    user.describe(&rig.cluster);
    let mut up = user.spawn("up c.yaml -y");
    until("the autoscaler is armed", || {
        user.status("c.yaml")["controller"]["running"] == true
    });
    signal(up.id(), "KILL");
    up.wait().unwrap();
    assert!(!is_gone());
    until("it has removed what `up` left", is_gone);
    rig.assert_nothing_is_left();
}

#[test]
fn on_this_computer_autostop_removes_everything_also_after_a_killed_up() {
    test(&[Need::Full, Need::Ray], || autostop(Rig::new(None)));
}

#[test]
fn from_the_head_autostop_removes_everything_also_after_a_killed_up() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        autostop(Rig::on_hosts(&raylift_rig::ray_venv().unwrap()))
    });
}

#[test]
fn no_wait_leaves_the_workers_to_the_controller_and_up_mends_a_rebooted_head() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let mut rig = Rig::on_hosts(&raylift_rig::ray_venv().unwrap());
        rig.cluster["available_node_types"]["cpu"]["min_workers"] = json!(1);
        rig.cluster["worker_setup_commands"] = json!(["until [ -e go ]; do sleep 0.1; done"]);
        rig.user.describe(&rig.cluster);
        let (user, hosts) = (&rig.user, rig.hosts.as_ref().unwrap());
        user.run("up c.yaml -y --no-wait").ok().says("is starting");
        assert_eq!(rig.workers(), "(cpu-1)");
        until("Ray is told", || {
            rig.exec("ray status").stdout.contains("cpu, setting up")
        });
        hosts[1].root("touch /home/rig/go");
        rig.until_workers("cpu-1");

        hosts[0].root("pkill -KILL -u rig; rm -rf /tmp/*");
        user.run("status c")
            .ok()
            .says("is failed")
            .says("not running");
        assert_eq!(
            (user.up(), rig.workers()),
            ("start head, start cpu-1".into(), "cpu-1".into())
        );
        assert_eq!(
            (user.status("c")["controller"]["running"].clone(), user.up()),
            (json!(true), String::new())
        );
        rig.down();
    });
}

/// No Ray is needed for these.
#[test]
fn the_head_must_prove_its_reach_and_then_keeps_files_in_sync() {
    test(&[Need::Full, Need::Hosts], || {
        let (hosts, user, colleague) = (Hosts::start(2), user(), user());
        let mut cluster = hosts.traced_cluster("c");
        (
            cluster["raylift"]["autoscaler"],
            cluster["raylift"]["connect_timeout_s"],
        ) = (json!("head"), json!(2));
        (cluster["file_mounts"], cluster["cluster_synced_files"]) =
            (json!({"~/data": "data"}), json!(["~/made"]));
        cluster["file_mounts_sync_continuously"] = json!(true);
        for one in [&user, &colleague] {
            one.write("data/a", "one");
            one.describe(&cluster);
        }
        hosts[0].root(&format!("ip route add unreachable {}", hosts[1].ip));
        user.run("up c.yaml -y")
            .exits(1)
            .says("cannot work from the head: cannot reach `10.88.0.12`")
            .says("`here` or `off`");
        hosts[0].root(&format!("ip route del unreachable {}", hosts[1].ip));
        assert_eq!(
            (user.up(), colleague.up()),
            ("controller head".into(), String::new())
        );
        assert_eq!(
            hosts[0].root(&format!(
                "grep -rlsF \"$(sed -n 4p {})\" /var/tmp /home; :",
                Hosts::KEY
            )),
            "",
            "the user's key stays here"
        );

        user.run_args(&["exec", "c", "echo two >data/a"]).ok();
        until("the mount follows", || hosts[1].read("data/a") == "two\n");
        user.run_args(&["exec", "c", "echo three >made"]).ok();
        until("the head's own file follows", || {
            hosts[1].read("made") == "three\n"
        });

        // It moves to this machine, and then to a colleague's.
        cluster["raylift"]["autoscaler"] = json!("here");
        for one in [&user, &colleague] {
            one.describe(&cluster);
            assert_eq!(one.up(), "controller head");
        }
        assert!(
            !hosts[0]
                .processes()
                .concat()
                .contains("raylift/c/controller")
        );
        // The new autoscaler may be copying files, with a key for that transfer.
        until("no key of raylift's is left", || {
            !hosts[1].read(".ssh/authorized_keys").contains("raylift")
        });
        colleague.write("data/a", "four");
        until("the colleague's mount follows", || {
            hosts.iter().all(|host| host.read("data/a") == "four")
        });
        until("the first has left", || {
            user.run("status c")
                .stdout
                .contains("can be seen only there")
        });
        user.run("down c -y").ok();
        until("the second has left", || {
            !colleague
                .path("raylift/state/controllers/onprem/c/pid")
                .exists()
        });
        assert!(!hosts.iter().any(|host| host.is_claimed()));
    });
}

#[test]
fn a_controller_that_arrived_in_part_hinders_no_up_and_goes_with_down() {
    test(&[Need::Hosts], || {
        let (hosts, user, mut cluster) = crate::ssh::traced(1);
        let directory = "/var/tmp/raylift-4343/c/controller";
        let stall = format!(
            "mkdir {directory} && cd {directory} && {{ setsid -f sleep 999 >raylift.new 2>bundle.tar; }}"
        );
        for autoscaler in ["off", "head"] {
            cluster["raylift"]["autoscaler"] = json!("off");
            user.describe(&cluster);
            user.up();
            user.run_args(&["exec", "c", &stall]).ok();
            cluster["raylift"]["autoscaler"] = json!(autoscaler);
            user.describe(&cluster);
            assert_eq!(
                user.up(),
                if autoscaler == "head" {
                    "controller head"
                } else {
                    ""
                }
            );
            user.run("down c -y").ok();
            hosts[0].root(&format!("[ ! -e {directory} ]"));
        }
    });
}

#[test]
fn no_controller_is_left_by_a_down_beside_an_up_or_by_autostop_beside_a_dead_spare() {
    test(&[Need::Full, Need::Hosts], || {
        let (hosts, user) = (Hosts::start(3), user());
        let mut cluster = hosts.traced_cluster("c");
        (
            cluster["raylift"]["autoscaler"],
            cluster["raylift"]["connect_timeout_s"],
        ) = (json!("head"), json!(2));
        (cluster["min_workers"], cluster["setup_commands"]) = (json!(1), json!(["sleep 2"]));
        user.describe(&cluster);
        let is_clean = || {
            !hosts[0].processes().concat().contains("__controller")
                && !hosts[1].read(".ssh/authorized_keys").contains("raylift")
        };
        let up = user.spawn("up c.yaml -y");
        until("`up` has the lock", || {
            !hosts[0]
                .root("cat /var/tmp/raylift-*/c/holder 2>/dev/null; :")
                .is_empty()
        });
        user.run("down c.yaml -y").ok();
        Outcome::from(up.wait_with_output().unwrap()).ok();
        assert!(is_clean() && !hosts[0].is_claimed());

        cluster["raylift"]["autostop"] = json!({"action": "delete", "max_age_minutes": 0.25});
        user.describe(&cluster);
        user.up();
        hosts[2].set_plugged_in(false);
        until("it has removed the cluster and itself", || {
            !hosts[0].is_claimed() && is_clean()
        });
    });
}

#[test]
fn with_a_mount_missing_it_buys_nothing_and_still_removes_idle_workers() {
    test(&[Need::Full, Need::Ray], || {
        let rig = Rig::new(None);
        let user = &rig.user;
        user.up();
        user.run("request-resources c --num-cpus 1").ok();
        rig.until_workers("cpu-1");
        user.sh("mv work.py away.py; raylift request-resources c --num-cpus 2")
            .ok();
        until("it says why", || {
            user.run("status c")
                .stdout
                .contains("it can only remove workers, since cannot mount")
        });
        assert_eq!(rig.workers(), "cpu-1");
        user.run("request-resources c --clear").ok();
        rig.until_workers("");
        user.run("down c -y --workers-only")
            .ok()
            .says("adds no worker until the next `up`");
        rig.down();
    });
}
