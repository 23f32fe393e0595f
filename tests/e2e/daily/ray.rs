//! Jobs, their results and the autoscaler's failures, with real Ray.

use std::io::{BufRead, BufReader};

use raylift_rig::{Hosts, Need, Outcome, User, sh, test, until};
use serde_json::{Value, json};

use super::read;
use crate::user;

const WRITES: &str = "import os, ray, socket
def write():
    os.makedirs('out', exist_ok=True)
    for name in ['out/same', 'out/' + socket.gethostname()]:
        with open(name, 'w') as file:
            file.write(socket.gethostname())
write()
ray.get(ray.remote(num_cpus=1)(write).remote())
";

/// The head has no CPU, so that every task needs a worker.
fn scaling(hosts: &Hosts, min_workers: u32) -> Value {
    let mut cluster = hosts.ray_cluster("c");
    cluster["head_start_ray_commands"] =
        json!(["ray start --head --port=6379 --num-cpus=0 --object-store-memory=100000000"]);
    (cluster["min_workers"], cluster["idle_timeout_minutes"]) = (json!(min_workers), json!(0.05));
    cluster
}

fn workers(user: &User) -> usize {
    user.status("c")["nodes"].as_array().unwrap().len() - 1
}

#[test]
fn a_jobs_files_are_fetched_also_from_a_worker_that_has_left() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let (hosts, user) = (Hosts::start(2), user());
        let mut cluster = scaling(&hosts, 0);
        cluster["worker_setup_commands"] = json!(["cat ~/mended"]);
        cluster["rsync_exclude"] = json!(["out"]);
        cluster["raylift"] = json!({"autostop": {"action": "delete", "idle_minutes": 30}});
        user.describe(&cluster);
        user.write("app/job.py", WRITES);
        user.up();
        user.run("job logs c")
            .exits(1)
            .says("no job has been submitted");

        let mut job = user.spawn("job submit c --working-dir app --download out -- python job.py");
        let mut said = BufReader::new(job.stderr.take().unwrap())
            .lines()
            .map(Result::unwrap);
        assert!(said.any(|line| line.contains("cat: /home/rig/mended: No such file")));
        user.run("status c")
            .ok()
            .says("command: cat ~/mended")
            .says("mended: No such file")
            .says("it is not idle, because of");
        user.run("logs c --node worker-1")
            .ok()
            .says("mended: No such file");
        hosts[1].root("touch /home/rig/mended");
        let said: Vec<_> = said.collect();
        assert!(job.wait().unwrap().success(), "{said:?}");
        let files = |at: &str| {
            ["same", "same.worker-1", "host1", "host2"]
                .map(|name| read(&user, &format!("{at}/out/{name}")))
        };
        assert_eq!(files("app"), ["host1", "host2", "host1", "host2"]);

        until("the worker has left", || workers(&user) == 0);
        hosts[1].root("rm -rf /tmp/ray");
        let downloaded = user.run("job download c --to later --json").ok().json();
        assert_eq!(
            (files("later"), &downloaded["lost"]),
            (files("app"), &json!([]))
        );
        assert!(!user.path("later/job.py").exists());
        user.write("later/out/same", "mine");
        user.run("job download c --to later -p out")
            .exits(1)
            .says("`later/out/same` is kept");
        user.run("job download c --to later -p out --overwrite")
            .ok();
        assert_eq!(files("later"), files("app"));
        user.run("job download c -p missing")
            .exits(1)
            .says("wrote nothing at `missing`");

        user.run_args(&["job", "submit", "c", "--", r"printf 'a\377b\n'; echo after"])
            .ok()
            .says("a\u{fffd}b\nafter\n");
        user.run("job logs c").ok().says("a\u{fffd}b\nafter\n");
        user.run("job list c").ok().says("@laptop");

        let mut tunnel = user.spawn("tunnel c -p 2200:22");
        let exports: Vec<_> = BufReader::new(tunnel.stdout.take().unwrap())
            .lines()
            .take(3)
            .map(Result::unwrap)
            .collect();
        user.sh(&format!("{}; ray job list", exports.join("; ")))
            .ok()
            .says("python job.py");
        for _ in 0..2 {
            user.sh("head -c 7 </dev/tcp/127.0.0.1/2200")
                .ok()
                .says("SSH-2.0");
            hosts[0].root("pkill -u rig sshd");
        }
        tunnel.kill().and_then(|()| tunnel.wait()).unwrap();

        hosts[0].root("pkill -9 gcs_server");
        user.run("job list c")
            .ok()
            .says("python job.py")
            .says("Ray is not running on the head");
        let events = user.run("logs c --events --json").ok().json();
        assert_ne!(
            events[0]["time"],
            events.as_array().unwrap().last().unwrap()["time"]
        );
    });
}

#[test]
fn each_job_has_its_own_files_also_after_ray_restarts() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let (hosts, user) = (Hosts::start(1), user());
        user.describe(&hosts.ray_cluster("c"));
        user.run("up c.yaml -y")
            .ok()
            .never_says("no authentication");
        user.write("app/job.sh", "echo $1 >>out");
        for (id, flags) in [
            ("a", ""),
            ("b", ""),
            ("c", " --share-directory"),
            ("d", " --share-directory"),
        ] {
            user.run(&format!(
                "job submit c --working-dir app --submission-id {id}{flags} -- bash job.sh {id}"
            ))
            .ok();
        }
        let wrote = |id: &str, to: &str| {
            user.run(&format!("job download c {id} --to {to}")).ok();
            read(&user, &format!("{to}/out"))
        };
        assert_eq!([wrote("a", "1"), wrote("d", "2")], ["a\n", "c\nd\n"]);

        let history = "cat /var/tmp/raylift*/*/controller/jobs/all.json || true";
        until("the autoscaler has noted the jobs", || {
            hosts[0].root(history).matches("SUCCEEDED").count() == 4
        });
        user.run("up c.yaml -y --restart-only").ok();
        assert_eq!([wrote("a", "3"), wrote("b", "4")], ["a\n", "b\n"]);
        hosts[0].root("rm -r /tmp/ray/session_latest/runtime_resources/working_dir_files");
        user.run("job download c a")
            .exits(1)
            .says("no node has the working directory of job `a`");
    });
}

#[test]
fn an_idle_worker_stays_until_the_head_has_room_for_what_a_job_wrote_there() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let (hosts, user) = (Hosts::start(2), user());
        user.describe(&scaling(&hosts, 0));
        user.up();
        let kept = "$(echo /home/rig/.local/state/raylift/nodes/*)/job-files";
        hosts[0].root(&format!(
            "mkdir -p {kept} && mount -t tmpfs -o size=1m tmpfs {kept}"
        ));
        let write = "head -c 2M /dev/urandom >model";
        let job = format!(
            "import os, ray; ray.get(ray.remote(num_cpus=1)(lambda: os.system('{write}')).remote())"
        );
        user.write("app/job.py", job);
        user.run("job submit c --working-dir app -- python job.py")
            .ok();
        until("the autoscaler says why the worker stays", || {
            let events = user.run("monitor c --no-follow").stdout;
            events.contains("has no room for the 3 MiB")
        });
        assert_eq!(user.status("c")["ray"]["alive_nodes"], 2);

        hosts[0].root(&format!("mount -o remount,size=16m {kept}"));
        until("the worker has left", || workers(&user) == 0);
        user.run("job download c --to later").ok();
        assert_eq!(user.path("later/model").metadata().unwrap().len(), 2 << 20);
    });
}

#[test]
fn a_dead_worker_is_not_kept_in_place_of_a_healthy_one() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let (hosts, user) = (Hosts::start(3), user());
        user.describe(&scaling(&hosts, 1));
        user.up();
        user.run("request-resources c --num-cpus 2").ok();
        until("both workers have joined", || {
            user.status("c")["ray"]["alive_nodes"] == 3
        });
        let raylet = || hosts[2].root("pgrep -x raylet || true");
        let healthy = raylet();
        // The worker that has been idle for longer is the one to go.
        let busy = "import ray; ray.get(ray.remote(resources={'node:10.88.0.12': 0.01})(lambda: 0).remote())";
        user.run_args(&["exec", "c", "--", "python", "-c", busy])
            .ok();
        user.write("app/a", "");
        user.run("job submit c --working-dir app -- true").ok();
        hosts[1].root("pkill -9 raylet; mv /tmp/ray /tmp/gone");
        user.run("request-resources c --clear").ok();
        until("one worker is left", || {
            workers(&user) == 1 && user.status("c")["ray"]["alive_nodes"] == 2
        });
        assert_eq!(raylet(), healthy);
        user.run("job download c")
            .ok()
            .says("`worker-1` was removed, and any files that jobs wrote there are lost");
    });
}

#[test]
fn start_commands_may_bring_tls_a_token_an_address_and_a_directory_of_their_own() {
    test(
        &[Need::Full, Need::Hosts, Need::Ray, Need::Program("openssl")],
        || {
            let (hosts, user) = (Hosts::start(2), user());
            user.sh("mkdir tls && cd tls && new='openssl req -nodes -newkey rsa:2048' && $new -x509 -keyout ca.key -out ca.crt -subj /CN=ca &&
            $new -keyout key -subj /CN=ray | openssl x509 -req -CA ca.crt -CAkey ca.key -out crt \
            -extfile <(echo subjectAltName=DNS:localhost,IP:127.0.0.1,IP:10.88.0.11,IP:10.88.0.12)").ok();
            hosts[0].root("ip addr add 10.88.0.99/24 dev eth0");
            let own = "export RAY_AUTH_TOKEN=of-my-own RAY_USE_TLS=1 RAY_TLS_SERVER_CERT=~/tls/crt RAY_TLS_SERVER_KEY=~/tls/key RAY_TLS_CA_CERT=~/tls/ca.crt";
            let small = "--num-cpus=1 --object-store-memory=100000000";
            let mut cluster = hosts.cluster("c");
            cluster["file_mounts"] = json!({"~/tls": "tls"});
            cluster["head_start_ray_commands"] = json!([format!(
                "{own}; ray start --head {small} --dashboard-host=10.88.0.99 --temp-dir=$HOME/elsewhere"
            )]);
            cluster["worker_start_ray_commands"] = json!([format!(
                "{own}; ray start --address=$RAY_HEAD_IP:6379 {small}"
            )]);
            user.describe(&cluster);
            user.up();
            assert_eq!(
                (user.up(), &user.status("c")["controller"]["trouble"]),
                (String::new(), &Value::Null)
            );
            let count = "import ray; ray.init(); print(len(ray.nodes()), 'nodes')";
            assert_eq!(
                user.run_args(&["exec", "c", "-A", "--", "python", "-c", count])
                    .ok()
                    .stdout
                    .matches("2 nodes")
                    .count(),
                2
            );
            user.run_args(&["job", "submit", "c", "--", "python", "-c", count])
                .ok()
                .says("2 nodes");
            user.run("cluster-dump c -o dump.tar.gz").ok();
            for node in ["head", "worker-1"] {
                user.sh(&format!("tar -xOf dump.tar.gz {node}.tar.gz | tar -tz"))
                    .ok()
                    .says("logs/raylet.out");
            }
        },
    );
}

#[test]
fn ipv6_hosts_work_with_the_default_commands_and_workers_outlast_a_slow_head() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let (hosts, user) = (Hosts::start(2), user());
        sh("ip addr add fd88::1/64 dev rig nodad");
        for (host, number) in hosts.iter().zip(11..) {
            host.root(&format!("ip addr add fd88::{number}/64 dev eth0 nodad"));
        }
        let mut cluster = hosts.cluster("c");
        cluster["provider"] =
            json!({"type": "onprem", "head_ip": "fd88::11", "worker_ips": ["fd88::12"]});
        user.describe(&cluster);
        let up = user.spawn("up c.yaml -y");
        hosts[0].root("for try in {1..3000}; do pgrep -x gcs_server && break; sleep 0.02; done; pkill -STOP -x ray; sleep 50; pkill -CONT -x ray");
        Outcome::from(up.wait_with_output().unwrap()).ok();
        user.run("job submit c -- true").ok();
        assert_eq!(user.status("c")["ray"]["alive_nodes"], 2);
    });
}

#[test]
fn run_fetches_the_results_before_it_removes_the_cluster_or_else_keeps_it() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let (hosts, user) = (Hosts::start(1), user());
        let mut cluster = hosts.ray_cluster("c");
        cluster["file_mounts"] = json!({"~/data": "data"});
        user.describe(&cluster);
        user.write("app/job.sh", "cp ~/data/input result");
        let run = "run c.yaml -y --working-dir app --download result -- bash job.sh";
        user.write("data/input", "one");
        user.run(run).ok().says("is removed");
        assert_eq!(read(&user, "app/result"), "one");

        user.write("app/result", "mine");
        user.write("data/input", "second");
        let kept = user
            .run(&run.replace(" -y ", " -y --json "))
            .exits(1)
            .says("--to app --path result --overwrite`")
            .json();
        let id = kept["id"].as_str().unwrap();
        user.run(&format!(
            "runs download {id} --to app --path result --overwrite"
        ))
        .ok();
        assert_eq!(read(&user, "app/result"), "second");

        user.up();

        user.write("data/input", "the third");
        user.run("job submit c --sync --working-dir app --download result -- bash job.sh")
            .ok();
        assert_eq!(read(&user, "app/result"), "the third");
        user.write("data/input", "four");
        user.write("show.py", "print(open('data/input').read())");
        user.run("submit c --sync show.py").ok().says("four");

        let links = "mkdir -p out/1; echo 1 >out/1/a; ln -s $PWD/out/1 out/latest; ln -s ~/data/input out/file; ln -s ~ home; echo 2 >~/data/new";
        user.run_args(&[
            "job",
            "submit",
            "c",
            "--working-dir",
            "app",
            "--download",
            "out",
            "--",
            links,
        ])
        .ok();
        assert_eq!(
            ["latest/a", "file"].map(|name| read(&user, &format!("app/out/{name}"))),
            ["1\n", "four"]
        );
        user.run_args(&["job", "submit", "c", "--", "echo 3 >data/newer"])
            .ok();
        assert_eq!(
            user.run("job download c -p data --to home --json")
                .ok()
                .json()["copied"],
            json!(["home/data/newer"])
        );

        user.run("down c -y").ok();
    });
}
