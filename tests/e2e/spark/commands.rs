//! From the command line, where the plugin starts a Spark application of its own.

use raylift_rig::{Need, Spark, User, checkout, sh, signal, until};
use serde_json::{Value, json};

use super::on_spark;

fn cluster(name: &str, worker: Value) -> Value {
    json!({
        "cluster_name": name,
        "provider": {"type": "spark", "master": Spark::MASTER, "conf": {"spark.executor.memory": "512m"}},
        "available_node_types": {"head": {}, "worker": worker},
        "head_node_type": "head",
    })
}

/// The id and address of each worker that Ray lists.
fn workers(user: &User, cluster: &str) -> Vec<(String, String)> {
    let status = user.status(cluster);
    let alive = status["nodes"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|node| node["kind"] == "worker" && node["ray"] == "alive");
    alive
        .map(|node| {
            (
                node["id"].as_str().unwrap().into(),
                node["ip"].as_str().unwrap_or_default().into(),
            )
        })
        .collect()
}

/// What a task on each worker says of itself.
fn survey(user: &User, cluster: &str) -> Vec<Value> {
    let script = checkout().join("tests/python/spark_survey.py");
    let said = user
        .sh(&format!(
            "eval \"$(raylift env {cluster})\"; python {}",
            script.display()
        ))
        .ok()
        .stdout;
    serde_json::from_str(said.lines().last().unwrap()).unwrap()
}

#[test]
fn a_cluster_comes_up_scales_outlives_an_executor_and_goes() {
    on_spark(&[Need::Full], |spark, user| {
        let mut file = cluster(
            "c",
            json!({"resources": {"CPU": 2, "GPU": 1}, "min_workers": 2, "max_workers": 3}),
        );
        file["provider"]["conf"]["spark.executor.resource.gpu.amount"] = json!(2);
        file["provider"]["conf"]["spark.executorEnv.WORD"] = json!("it's ${secret:WORD}");
        file["worker_setup_commands"] = json!(["echo word: ${secret:WORD}"]);
        (
            file["provider"]["collect_log_to_path"],
            file["idle_timeout_minutes"],
        ) = (json!("/var/tmp/logs"), json!(0.02));
        user.describe(&file);
        user.run_with_input(&["secret", "set", "WORD"], "open = sesame")
            .ok();
        user.run("up c.yaml --dry-run")
            .ok()
            .says("would prepare: a Spark application");
        assert_eq!(spark.master()["activeapps"], json!([]));
        user.run("up c.yaml -y")
            .ok()
            .says("is ready with 3 nodes")
            .says("a worker has under 4 CPUs (2)");
        assert_eq!(user.up(), "");
        assert!(!user.has_stored("sesame") && !sh("ps -ewwo args").contains("sesame"));
        until("the worker's log is there, without the secret", || {
            user.run("logs c --node worker-1")
                .stdout
                .contains("word: ***")
        });

        user.run_args(&[
            "exec",
            "c",
            "python -c 'import ray; ray.init(); ray.autoscaler.sdk.request_resources(num_cpus=6)'",
        ])
        .ok();
        until("a third worker has joined", || {
            workers(user, "c").len() == 3
        });
        // Two of the three share a host.
        let found = survey(user, "c");
        let distinct = |keys: &[&str]| {
            let values = found.iter().map(|worker| {
                keys.iter()
                    .map(|key| worker[key].to_string())
                    .collect::<String>()
            });
            values.collect::<std::collections::BTreeSet<_>>().len()
        };
        assert_eq!(
            [
                distinct(&["host"]),
                distinct(&["host", "gpus"]),
                distinct(&["directory"])
            ],
            [2, 3, 3],
            "{found:?}"
        );
        assert!(
            found
                .iter()
                .all(|worker| worker["gpus"].as_str().unwrap().len() == 1
                    && worker["word"] == "it's open = sesame")
        );
        user.run("request-resources c --clear").ok();
        until("the third worker has left", || {
            user.status("c")["nodes"].as_array().unwrap().len() == 3
        });

        let (lost, ip) = workers(user, "c").remove(0);
        let host = spark.hosts.iter().find(|host| host.ip == ip).unwrap();
        host.root("kill -KILL $(pgrep -f '[C]oarseGrainedExecutorBackend')");
        until("the lost worker is replaced", || {
            let now = workers(user, "c");
            now.len() == 2
                && now.iter().all(|(id, _)| *id != lost)
                && user.status("c")["state"] == "ready"
        });
        assert_eq!(
            survey(user, "c").len(),
            2,
            "a task that Spark ran again has not joined"
        );

        user.run("down c -y").ok();
        assert_eq!(sh("ls /tmp | grep -c pymp- || true").trim(), "0");
        let logs = "ls /var/tmp/logs/ray-*-logs/*/*/raylet.out 2>/dev/null | wc -l";
        let on_hosts: u32 = spark
            .hosts
            .iter()
            .map(|host| host.root(logs).trim().parse::<u32>().unwrap())
            .sum();
        assert!(sh(logs).trim() == "1" && on_hosts >= 4, "{on_hosts}");
    });
}

#[test]
fn a_killed_keeper_leaves_no_ray_and_logs_that_cannot_be_collected_stay() {
    on_spark(&[Need::Full], |spark, user| {
        let mut file = cluster(
            "c",
            json!({"resources": {"CPU": 4}, "min_workers": 1, "max_workers": 1}),
        );
        (file["provider"]["collect_log_to_path"], file["raylift"]) =
            (json!("/run/rig/bin/logs"), json!({"autoscaler": "off"}));
        user.describe(&file);
        user.up();
        let on_hosts = |script: &str| {
            spark
                .hosts
                .iter()
                .map(|host| host.root(script))
                .collect::<String>()
        };
        on_hosts("pkill -KILL -f '[n]ode.py keep' || true");
        until("its Ray has gone", || {
            on_hosts("pgrep -x raylet || true").is_empty() && workers(user, "c").is_empty()
        });
        user.up();
        assert_eq!(on_hosts("pgrep -x raylet || true").lines().count(), 1);
        signal(
            sh("pgrep -f ' [.]raylift/node.py keep'")
                .trim()
                .parse()
                .unwrap(),
            "KILL",
        );
        until("the head's Ray has gone", || {
            sh("pgrep -x gcs_server || true").is_empty()
        });
        user.up();

        let down = user.run("down c -y").ok();
        // The keeper of a task that had to be cancelled ends a moment after it.
        let kept = || on_hosts("ls /tmp/ray-*-uncollected/logs/raylet.out 2>/dev/null || true");
        until("each worker's logs are kept", || {
            kept().lines().count() == 3
        });
        kept().lines().fold(down, |down, path| {
            down.says(path.trim_end_matches("/logs/raylet.out"))
        });
        on_hosts("rm -rf /tmp/ray-*-uncollected");
    });
}

#[test]
fn two_clusters_share_the_spark_cluster_and_one_takes_every_slot() {
    on_spark(&[Need::Full], |_, user| {
        for (name, worker) in [
            ("a", json!({"resources": {"CPU": 1}, "min_workers": 2})),
            ("b", json!({"max_workers": -1})),
        ] {
            let mut file = cluster(name, worker);
            file["provider"]["conf"]["spark.cores.max"] = json!(4);
            user.describe(&file);
            let launched = user.run("up c.yaml -y").ok().says("is ready with 3 nodes");
            // Only `b` leaves its size to raylift.
            assert_eq!(
                launched.stderr.contains("a worker gets 2 of the 4 CPUs"),
                name == "b",
                "{}",
                launched.stderr
            );
        }
        user.run("up c.yaml -y").ok().says("needed no change");
        assert_eq!([survey(user, "a").len(), survey(user, "b").len()], [2, 2]);
        user.run("down a -y").ok();
        assert_eq!(survey(user, "b").len(), 2);
        user.run("down b -y").ok();
    });
}

#[test]
fn the_plugin_passes_the_suite() {
    on_spark(&[Need::Full], |_, user| {
        let mut file = cluster("c", json!({"min_workers": 1}));
        file["provider"]["conf"]["spark.cores.max"] = json!(4);
        user.describe(&file);
        user.run("plugin test c.yaml -y")
            .ok()
            .says("plugin `spark` passes 16 rules, and skips `lost-reply`, `suspend`");
    });
}

#[test]
fn what_goes_wrong_is_said_and_holds_no_cores() {
    on_spark(&[Need::Full], |spark, user| {
        let up = |edit: &dyn Fn(&mut Value)| {
            let mut file = cluster("c", json!({"resources": {"CPU": 4}, "min_workers": 1}));
            file["raylift"] = json!({"autoscaler": "off"});
            edit(&mut file);
            user.describe(&file);
            user.run("up c.yaml -y")
        };
        let is_idle = || user.node_processes().is_empty() && spark.master()["coresused"] == 0;
        up(&|file| file["provider"]["conf"]["spark.executor.memory"] = json!("lots"))
            .exits(1)
            .says("Executor memory must be a positive number");
        let strict = |file: &mut Value| {
            file["provider"]["strict_mode"] = json!(true);
            file["available_node_types"]["worker"]["resources"]["memory"] = json!(1e9);
        };
        up(&strict).exits(2).says("under 10 GiB of heap");
        up(&|file| file["provider"]["master"] = json!("local[2]"))
            .exits(2)
            .says("Spark has none in local mode");
        user.describe(&cluster("c", json!({})));
        user.run("up c.yaml").exits(2).says("-y");
        until("no application is left", is_idle);

        up(&|file| {
            file["available_node_types"]["worker"]["node_config"] =
                json!({"options": {"no_such": 1}})
        })
        .exits(1)
        .says("node `worker-1`: its commands exited with status 2 on `host")
        .says("--no-such");
        up(&|file| {
            file["available_node_types"]["worker"]["min_workers"] = json!(3);
            file["provider"]["slot_timeout_s"] = json!(20);
        })
        .exits(1)
        .says("only 2 of 3 workers fit");
        assert_eq!(workers(user, "c").len(), 2);
        up(&|file| file["provider"]["conf"]["spark.cores.max"] = json!(4))
            .exits(2)
            .says("cannot take new ones");
        assert_eq!(workers(user, "c").len(), 2);
        user.run("down c.yaml -y").ok();
    });
}

#[test]
fn ray_ends_with_its_driver_and_up_brings_both_back() {
    on_spark(&[Need::Full], |spark, user| {
        user.describe(&cluster("c", json!({"min_workers": 1})));
        for (pattern, with) in [
            ("[S]parkSubmit", "KILL"),
            ("^python.* /.*[b]ridge.py", "TERM"),
        ] {
            user.run("up c.yaml -y").ok().says("is ready with 2 nodes");
            signal(
                sh(&format!("pgrep -f '{pattern}'")).trim().parse().unwrap(),
                with,
            );
            until("only the autoscaler is left", || {
                spark
                    .leftovers()
                    .iter()
                    .all(|line| line.contains("controller"))
                    && spark.master()["coresused"] == 0
            });
            user.run("status c")
                .says("failed")
                .says("its Spark driver has ended");
        }
        user.run("down c -y").ok();
    });
}

#[test]
fn ray_s_own_file_is_read_as_ray_reads_it() {
    let (Some(corpus), user) = (crate::oracles::corpus(), crate::user()) else {
        return;
    };
    let (path, expected) = corpus
        .iter()
        .find(|(_, expected)| expected["provider_type"] == "spark")
        .unwrap();
    let config = user
        .run_args(&["validate", "--json", path.to_str().unwrap()])
        .ok()
        .json()["config"]
        .take();
    assert_eq!(
        crate::oracles::outline(&config.try_into().unwrap()),
        *expected
    );
}
