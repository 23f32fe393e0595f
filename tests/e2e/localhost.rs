//! The `localhost` provider, with real Ray and with trivial commands in its place.

use raylift_rig::{Need, Outcome, User, is_isolated, sh, signal, test, until};
use serde_json::{Value, json};

use crate::{example, user};

/// A user with no Ray, and a cluster whose "Ray" is a daemon that detaches and drops its environment.
fn without_ray() -> (User, Value) {
    let user = crate::user_without_ray();
    let start = ["echo start >>~/trace; setsid env -i sleep 600 &"];
    let cluster = json!({
        "cluster_name": "c", "provider": {"type": "localhost"}, "min_workers": 2, "raylift": {"wait_for_ray": false},
        "setup_commands": ["echo setup >>~/trace"], "head_start_ray_commands": start, "worker_start_ray_commands": start,
    });
    user.describe(&cluster);
    (user, cluster)
}

fn count(user: &User, name: &str) -> usize {
    user.node_processes()
        .iter()
        .filter(|(_, found)| found == name)
        .count()
}

fn ids(status: &Value) -> Vec<Value> {
    status["nodes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|node| node["id"].clone())
        .collect()
}

#[test]
fn the_main_job_runs_on_real_ray() {
    test(&[Need::Ray], || {
        let user = user();
        user.write("where.py", example("where.py"));
        let summary = user
            .run("up -y")
            .ok()
            .says("cluster `demo` is ready with 3 nodes")
            .stdout;
        user.run("submit demo where.py")
            .ok()
            .says("tasks reported from 3 nodes");

        let as_printed = summary
            .split_once("Connect from Python:\n")
            .unwrap()
            .1
            .split_once("\n\n")
            .unwrap()
            .0;
        user.sh(as_printed).ok().says("'CPU': 3.0");
        let dashboard = user.status("demo")["dashboard"]
            .as_str()
            .unwrap()
            .to_owned();
        let fetch = format!(
            "import urllib.request as r; print(r.urlopen('{dashboard}/api/authentication_mode').read()); r.urlopen('{dashboard}/api/jobs/')"
        );
        user.sh(&format!("python -c \"{fetch}\""))
            .says("token")
            .says("HTTP Error 401");

        // systemd-tmpfiles leaves alone a directory that it cannot lock.
        let runtime = std::fs::File::open(user.runtime_dir()).unwrap();
        assert!(runtime.try_lock().is_err());

        let before = user.status("demo");
        assert_eq!(user.run("up --json").ok().json()["changed"], false);
        assert_eq!(
            user.run("up -y --json --min-workers 3").ok().plan(),
            "create worker-3"
        );
        assert_eq!(ids(&user.status("demo"))[..3], ids(&before));

        let raylet = user
            .node_processes()
            .into_iter()
            .filter(|(_, name)| name == "raylet")
            .max()
            .unwrap()
            .0;
        signal(raylet, "KILL");
        until("the loss shows", || {
            user.run("monitor demo --no-follow")
                .stdout
                .contains("replace worker-")
        });
        until("the autoscaler has made it good", || {
            user.status("demo")["state"] == "ready"
        });
        assert_eq!(user.run("up -y --json --min-workers 3").ok().plan(), "");
        until("Ray lists the new node and not the old", || {
            user.status("demo")["ray"]["alive_nodes"] == 4
        });

        if is_isolated() {
            let listening = sh("ss -Hltun | awk '{print $5}'");
            assert!(
                listening
                    .lines()
                    .all(|address| address.contains("127.0.0.1")),
                "{listening}"
            );
            // With no route out, each try at an outside address is counted.
            assert_eq!(
                sh(
                    "awk '/^Ip: [0-9]/ {print $13}' /proc/net/snmp; awk '/Ip6OutNoRoutes/ {print $2}' /proc/net/snmp6"
                ),
                "0\n0\n"
            );
        }
        user.run("down -y").ok();
        assert_eq!(user.node_processes(), []);
    });
}

#[test]
fn two_clusters_and_a_ray_of_the_users_own_leave_each_other_alone() {
    test(&[Need::Full, Need::Ray, Need::Namespaces], || {
        let user = user();
        user.write("where.py", example("where.py"));
        user.sh("RAY_AUTH_MODE=disabled ray start --head --num-cpus=0 --include-dashboard=false >/dev/null 2>&1").ok();
        let both = ["a", "b"].map(|name| user.spawn(&format!("up -y -n {name} --min-workers 1")));
        both.into_iter()
            .for_each(|up| drop(Outcome::from(up.wait_with_output().unwrap()).ok()));
        for name in ["a", "b"] {
            let own = user.status(name)["address"].as_str().unwrap().to_owned();
            user.run(&format!("job submit {name} -- printenv RAY_ADDRESS"))
                .ok()
                .says(&own);
        }
        user.run("down a -y").ok();
        user.run("submit b where.py").ok().says("from 2 nodes");

        // A driver is a job, and so is a submitted command that never calls `ray.init`.
        user.run_args(&["exec", "b", "ray job submit --no-wait -- sleep 600"])
            .ok();
        user.run("up -y -n b --min-workers 0 --max-workers 0")
            .exits(1)
            .says("1 running job: `sleep 600`");
        assert_eq!(
            user.run("up -y -n b --min-workers 1 --restart-only --json")
                .ok()
                .plan(),
            "restart head, restart worker-1"
        );
        user.run("submit b where.py").ok().says("from 2 nodes");
        user.run("down b -y").ok();
        assert_eq!(user.node_processes(), []);
        user.sh("RAY_AUTH_MODE=disabled ray health-check").ok();
    });
}

#[test]
fn without_ray_on_path_it_is_installed_with_progress() {
    test(
        &[Need::Full, Need::Variable("RAYLIFT_TEST_WHEELS"), Need::Ray],
        || {
            let mut user = user();
            user.sh("mkdir bin && ln -s \"$(realpath \"$(command -v python3)\")\" bin/python3")
                .ok();
            user.variables[0].1 = format!(
                "{}:{}",
                user.path("bin").display(),
                user.variables[0].1.split_once(':').unwrap().1
            );
            user.variables.push(("PIP_NO_INDEX".into(), "1".into()));
            user.run("up -y --min-workers 1")
                .exits(1)
                .says("could not install Ray 2.61.0")
                .says("No matching distribution");

            user.variables.push((
                "PIP_FIND_LINKS".into(),
                std::env::var("RAYLIFT_TEST_WHEELS").unwrap(),
            ));
            let summary = user
                .run("up -y --min-workers 1")
                .ok()
                .says("installing Ray 2.61.0: Installing collected packages")
                .stdout;
            user.sh(summary
                .split_once("Connect from Python:\n")
                .unwrap()
                .1
                .split_once("\n\n")
                .unwrap()
                .0)
                .ok()
                .says("'CPU': 2.0");
            user.run("down -y").ok();
        },
    );
}

#[test]
fn each_edit_takes_its_own_step_and_down_leaves_nothing() {
    let (user, mut cluster) = without_ray();
    let trace = || {
        user.run_args(&[
            "exec",
            "c",
            "--node",
            "worker-2",
            "echo $(cat trace ~/d*/*); : >trace",
        ])
        .ok()
        .stdout
    };
    user.write("data/a 'b' $c é", "one");
    user.write("data/skipped.tmp", "no");
    (cluster["file_mounts"], cluster["rsync_exclude"]) =
        (json!({"~/d d": "data"}), json!(["*.tmp"]));
    user.describe(&cluster);
    user.up();
    assert_eq!(trace(), "setup start one\n");

    user.write("data/skipped.tmp", "still no");
    assert_eq!(user.up(), "");
    user.write("data/a 'b' $c é", "two");
    assert_eq!(
        (user.up(), trace()),
        (
            "sync-files head, sync-files worker-1 worker-2".into(),
            "two\n".into()
        )
    );
    cluster["worker_setup_commands"] = json!(["true"]);
    user.describe(&cluster);
    assert_eq!(
        (user.up(), trace()),
        ("setup worker-1 worker-2".into(), "setup two\n".into())
    );
    cluster["worker_start_ray_commands"]
        .as_array_mut()
        .unwrap()
        .push(json!("true"));
    user.describe(&cluster);
    assert_eq!(
        (user.up(), trace(), count(&user, "sleep")),
        ("start worker-1 worker-2".into(), "start two\n".into(), 3)
    );

    assert_eq!(
        user.run_args(&["exec", "c", "--json", "sleep 600 & printf hi; exit 7"])
            .exits(7)
            .json()["nodes"][0]["stdout"],
        "hi"
    );
    user.sh("ln -s raylift link; cd data; RAYLIFT_HOME=../link raylift status c")
        .ok()
        .says("is ready");
    user.write("c.yaml", "broken: [");
    user.run("status c.yaml")
        .ok()
        .says("using the config that was last applied")
        .says("is ready");
    user.describe(&cluster);
    user.sh("rm -r raylift/state").ok();
    user.run("down c.yaml -y").ok();
    assert_eq!(user.node_processes(), []);
    assert_eq!(
        user.sh(&format!(
            "find {} -mindepth 1 -type d",
            user.runtime_dir().display()
        ))
        .stdout,
        ""
    );
}

#[test]
fn a_failing_setup_command_is_named_and_only_it_is_run_again() {
    let (user, mut cluster) = without_ray();
    let flag = user.path("fixed");
    cluster["worker_setup_commands"] = json!([format!(
        "[[ $PWD != *worker-2* || -e {} ]] || {{ echo token ${{secret:S}}; echo it broke >&2; exit 7; }}",
        flag.display()
    )]);
    user.describe(&cluster);
    user.run_with_input(&["secret", "set", "S"], "hunter2 'x'")
        .ok();
    let failed = user
        .run("up c.yaml -y -v")
        .exits(1)
        .says("worker-2 | it broke")
        .never_says("hunter2");
    failed
        .says("error: node `worker-2`: setup command 2 of 2 exited with status 7")
        .says("last output:\n    token ***\n    it broke");
    user.run("up c.yaml -y -v --redirect-command-output")
        .exits(1)
        .never_says("worker-2 | ");
    assert_eq!(user.status("c")["state"], "degraded");
    user.write("fixed", "");
    assert_eq!(user.up(), "setup worker-2");
    user.run("down c -y").ok();
    user.run("logs c --node worker-2").ok().says("it broke");
    user.run("logs c --events").ok().says("worker-2  removed");
    assert!(!user.has_stored("hunter2"));
}

#[test]
fn a_kill_after_every_event_leaves_no_duplicate_and_no_leak() {
    test(&[Need::Full], || {
        let (user, _) = without_ray();
        for events in 1.. {
            let killed_up = user.kill_after_events("up c.yaml -y", events);
            user.up();
            until("a killed run's commands have ended", || {
                count(&user, "sleep") == 3
            });
            assert_eq!(ids(&user.status("c")).len(), 3, "event {events}");
            user.kill_after_events("down c.yaml -y", events);
            user.run("down c.yaml -y").ok();
            assert_eq!(user.node_processes(), [], "event {events}");
            if !killed_up {
                return assert!(events > 10);
            }
        }
    });
}

#[test]
fn ctrl_c_ends_the_running_command() {
    let (user, mut cluster) = without_ray();
    cluster["setup_commands"] = json!(["tail -f /dev/null"]);
    user.describe(&cluster);
    let up = user.spawn("up c.yaml -y");
    until("the setup runs", || count(&user, "tail") == 3);
    let second = user
        .spawn("down c.yaml --dry-run")
        .wait_with_output()
        .unwrap();
    Outcome::from(second).ok().says("- terminate");
    signal(up.id(), "INT");
    Outcome::from(up.wait_with_output().unwrap())
        .exits(130)
        .says("left running: `head`, `worker-1`, `worker-2`");
    until("the setup has ended", || user.node_processes().is_empty());
}

#[test]
fn a_terminal_gets_a_question_and_live_progress() {
    test(&[Need::Program("tmux")], || {
        let (user, mut cluster) = without_ray();
        cluster["worker_setup_commands"] = json!([format!(
            "echo halfway; until [ -e {} ]; do sleep 0.05; done",
            user.path("go").display()
        )]);
        user.describe(&cluster);
        let tmux = |args: &str| user.sh(&format!("tmux -S socket {args}")).ok().stdout;
        let shows = |text: &str| until(text, || tmux("capture-pane -p").contains(text));
        tmux("new -d -x 100 -y 40 'raylift up c.yaml; sleep 60'");
        shows("Apply this plan? [y/N]");
        tmux("send-keys y Enter");
        shows("setup command 2 of 2: halfway");
        user.write("go", "");
        shows("raylift down c");
        assert_eq!(tmux("capture-pane -p").matches('✓').count(), 3);

        tmux("kill-server");
    });
}

#[test]
fn the_provider_section_and_the_heads_own_port_reach_the_nodes() {
    let (user, mut cluster) = without_ray();
    (
        cluster["head_start_ray_commands"],
        cluster["worker_start_ray_commands"],
    ) = (
        json!([": ray start --head --port=7000"]),
        json!(["echo $RAY_GCS_PORT >port"]),
    );
    user.describe(&cluster);
    user.up();
    assert_eq!(
        user.run("exec c --node worker-1 cat port").ok().stdout,
        "7000\n"
    );

    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    cluster["provider"]["dashboard_port"] = json!(taken.local_addr().unwrap().port());
    user.describe(&cluster);
    user.run("up c.yaml -y")
        .exits(1)
        .says("! replace  head")
        .says("another program is using port");

    cluster["provider"] = json!({"type": "localhost", "ray_version": "2.9.0"});
    (cluster["head_node_type"], cluster["available_node_types"]) = (
        json!("h"),
        json!({"h": {"node_config": {"env": {"a-b": ""}}}}),
    );
    user.describe(&cluster);
    user.run("validate c.yaml")
        .exits(2)
        .says("`a-b` cannot be a variable")
        .says("2.40 is the oldest");
}
