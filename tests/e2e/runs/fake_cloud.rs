//! The record, recovery and fallbacks, against the fake cloud and its Jobs API.

use raylift_rig::{Need, Outcome, Server, User, signal, until};
use serde_json::{Value, json};

use super::{detach, kill_watcher, outcomes, status, until_logged};
use crate::fake::Cloud;

/// In namespaces, so that no watcher outlives a test.
fn test(needs: &[Need], body: impl FnOnce()) {
    crate::component("fake");
    raylift_rig::test(&[needs, &[Need::Namespaces]].concat(), body);
}

/// `c.yaml` is in the zone `a`, and `b.yaml`, which is cheaper, in `b`.
fn describe(cloud: &Cloud, user: &User, token: Option<&str>) {
    for (file, zone, price) in [("c.yaml", "a", 360), ("b.yaml", "b", 36)] {
        let mut cluster = cloud.cluster_for_jobs(1);
        cluster["cluster_name"] = json!("c");
        cluster["provider"]["zone"] = json!(zone);
        cluster["raylift"] = json!({"autoscaler": "here", "prices": {"head": price, "w": 0}});
        if let Some(token) = token {
            cluster["provider"]["token"] = json!(token);
        }
        user.write(file, cluster.to_string());
    }
}

fn start() -> (Cloud, User) {
    let cloud = Cloud::start();
    let user = cloud.user("ann");
    cloud.world().is_kind = true;
    describe(&cloud, &user, None);
    (cloud, user)
}

fn fill(cloud: &Cloud, is_full: bool) {
    cloud.world().full = Vec::from_iter(is_full.then_some("head"));
}

fn files(run: &Value) -> Vec<&str> {
    let attempts = run["attempts"].as_array().unwrap().iter();
    attempts
        .map(|attempt| attempt["file"].as_str().unwrap())
        .collect()
}

fn lose_a_head_and_finish(cloud: &Cloud, user: &User, cluster: &str, interrupt: impl FnOnce(&str)) {
    let flags = r#"--submission-id j --runtime-env-json {"env_vars":{"KEY":"hunter2"}}"#;
    let id = detach(user, flags, "train");
    until_logged(user, &id, "j begins");
    interrupt(&id);
    cloud.lose_head(cluster);
    until_logged(user, &id, "j-retry1 begins");
    assert_eq!((cloud.live().len(), cloud.world().ever_created), (2, 4));
    cloud.end_jobs(7);
    let run = user.run(&format!("runs wait {id} --json")).exits(7).json();
    assert_eq!(
        (&run["state"], &run["exit_code"], outcomes(&run)),
        (&json!("failed"), &json!(7), vec!["machines_lost", "failed"])
    );
    assert_eq!((cloud.live(), &run["removed"]), (vec![], &json!(true)));
    let logs = user
        .run(&format!("runs logs {id}"))
        .ok()
        .says("the log of attempt 1 may be incomplete");
    assert_eq!(logs.stdout, "j begins\nj-retry1 begins\nj-retry1 ends\n");
    let variables =
        |job: &str| cloud.world().submitted[job].request["runtime_env"]["env_vars"].clone();
    assert_eq!(
        variables("j"),
        json!({"KEY": "hunter2", "RAYLIFT_RUN_ID": id, "RAYLIFT_CHECKPOINT_DIR": run["checkpoints"]})
    );
    assert_eq!(variables("j"), variables("j-retry1"));
    user.run("runs list").ok().says(&id).says("failed");
    assert_eq!(
        user.run(&format!("runs cancel {id} --json")).ok().json()["state"],
        "failed"
    );
}

#[test]
fn a_lost_head_is_replaced_after_the_watcher_was_killed_and_the_record_stays() {
    test(&[], || {
        let (cloud, user) = start();
        lose_a_head_and_finish(&cloud, &user, "c", |id| kill_watcher(&user, id));
        until("no secret is kept", || !user.has_stored("hunter2"));
        let run = user.run("runs list --json").json()[0].take();
        user.run("runs status ../x")
            .exits(1)
            .says("there is no run");
        user.run(&format!("runs remove {} -y", run["id"].as_str().unwrap()))
            .ok();
        assert_eq!(user.run("runs list --json").json(), json!([]));
    });
}

#[test]
fn a_server_goes_on_with_its_runs_after_a_kill_and_keeps_them_from_other_tenants() {
    test(&[], || {
        let (cloud, mut server) = (
            Cloud::start(),
            Server::start(crate::user(), "--listen 127.0.0.1:0"),
        );
        cloud.world().is_kind = true;
        let policy = json!({"allow": {"networks": ["127.0.0.1/32"], "plugins": true}});
        let (ann, bob) = (server.tenant("ann", &policy), server.tenant("bob", &policy));
        ann.write("fake.wasm", crate::component("fake"));
        ann.run("plugin install --grant fake.wasm").ok();
        describe(&cloud, &ann, Some("token-of-ann"));
        lose_a_head_and_finish(&cloud, &ann, "ann-c", |id| {
            bob.run(&format!("runs status {id}"))
                .exits(1)
                .says("there is no run");
            server.end("KILL");
            server.start_again("");
        });
        assert_eq!(bob.run("runs list --json").json(), json!([]));
        ann.write("app/main.py", "");
        let ended = ann.run_args(&[
            "run",
            "c.yaml",
            "-y",
            "--working-dir",
            "app",
            "--",
            "exit 3",
        ]);
        let ended = ended.exits(3).says("create").says("cluster `c` is removed");
        assert!(ended.stdout.ends_with(" ends\n"), "{ended:?}");
        // Only the operator's prices count.
        assert_eq!(ann.run("runs list --json").json()[1]["cost"], Value::Null);
        ann.run("audit").ok().says("run.start");
    });
}

#[test]
fn a_restored_server_does_not_repeat_a_run_that_has_ended_since_the_backup() {
    test(&[], || {
        let cloud = Cloud::start();
        let mut server = Server::start(crate::user(), "--listen 127.0.0.1:0");
        cloud.world().is_kind = true;
        let policy = json!({"allow": {"networks": ["127.0.0.1/32"], "plugins": true}});
        let ann = server.tenant("ann", &policy);
        ann.write("fake.wasm", crate::component("fake"));
        ann.run("plugin install --grant fake.wasm").ok();
        describe(&cloud, &ann, Some("token-of-ann"));
        let id = detach(&ann, "--submission-id j", "train");
        until_logged(&ann, &id, "j begins");
        server.operator.run("backup saved").ok();
        let mut restore = || {
            server.end("KILL");
            let empty = "find server -mindepth 1 ! -path server/key -delete";
            server.operator.sh(empty).ok();
            server.start_again("--restore saved");
        };

        // A run whose cluster is still there goes on.
        restore();
        cloud.end_jobs(0);
        ann.run(&format!("runs wait {id}")).ok();

        restore();
        let waited = ann.run(&format!("runs wait {id} --json")).exits(1);
        let run = waited.says("restored from a backup").json();
        assert_eq!(outcomes(&run), ["unknown"]);
        assert_eq!(cloud.world().ever_created, 2);
    });
}

#[test]
fn another_account_does_not_take_the_cluster_for_lost() {
    test(&[], || {
        let (cloud, user) = start();
        let id = detach(&user, "", "train");
        kill_watcher(&user, &id);
        // To that account, the list is empty.
        let machines = std::mem::take(&mut cloud.world().machines);
        let as_bob = || {
            Outcome::of(
                user.command(&["runs", "status", &id])
                    .env("FAKE_TOKEN", "token-of-bob"),
            )
        };
        until("it says so", || {
            as_bob()
                .stdout
                .contains("not the one that launched the cluster")
        });
        cloud.world().machines = machines;
        cloud.end_jobs(0);
        user.run(&format!("runs wait {id}")).ok();
        assert_eq!((cloud.live(), cloud.world().ever_created), (vec![], 2));
    });
}

#[test]
fn a_run_waits_for_capacity_up_to_its_limit_and_tries_each_file_in_order() {
    test(&[], || {
        let (cloud, user) = start();
        let plan = user
            .run("run c.yaml --fallback b.yaml --cheapest --dry-run -- train")
            .ok();
        plan.says("choice 1 is `b.yaml`")
            .says("from 36.00 an hour")
            .says("costs 360.00 an hour");
        assert_eq!(user.run("runs list --json").json(), json!([]));

        fill(&cloud, true);
        let refused = user
            .run("run c.yaml --fallback b.yaml -y --json --capacity-timeout 0 -- train")
            .exits(1)
            .json();
        assert_eq!(
            (&refused["error"]["kind"], files(&refused)),
            (&json!("no_capacity"), vec!["c.yaml", "b.yaml"])
        );
        assert_eq!(cloud.live(), [""; 0]);

        let id = detach(
            &user,
            "--fallback b.yaml --cheapest --capacity-timeout 6",
            "exit 0",
        );
        assert_eq!(status(&user, &id)["state"], "pending");
        fill(&cloud, false);
        let run = user.run(&format!("runs wait {id} --json")).ok().json();
        assert_eq!(
            (files(&run), outcomes(&run)),
            (vec!["c.yaml", "b.yaml"], vec!["no_capacity", "succeeded"])
        );
        assert_eq!(cloud.live(), [""; 0]);
    });
}

#[test]
fn a_file_that_cannot_be_reached_is_passed_over_and_one_that_queues_is_given_up() {
    test(&[Need::Full], || {
        let (cloud, user) = start();
        let mut silent = cloud.cluster_for_jobs(0);
        silent["provider"]["url"] = json!("http://127.0.0.1:1");
        user.write("silent.yaml", silent.to_string());
        user.run("plugin grant fake http:http://127.0.0.1:1 credential:api=http://127.0.0.1:1")
            .ok();
        cloud.world().new_state = Some("queued");
        let run = user
            .command(&[
                "run",
                "silent.yaml",
                "-y",
                "--json",
                "--fallback=c.yaml",
                "--fallback=b.yaml",
                "--queue-timeout=1",
                "--",
                "exit 0",
            ])
            .stdout(std::process::Stdio::piped())
            .stderr(std::process::Stdio::piped())
            .spawn()
            .unwrap();
        until("it is queued", || cloud.world().ever_created > 0);
        cloud.world().new_state = None;
        let run = Outcome::from(run.wait_with_output().unwrap())
            .ok()
            .says("cannot be reached")
            .json();
        assert_eq!(
            (outcomes(&run), cloud.live()),
            (vec!["unreachable", "no_capacity", "succeeded"], vec![])
        );
    });
}

#[test]
fn only_ctrl_c_cancel_down_or_the_timeout_ends_a_healthy_job() {
    test(&[], || {
        let (cloud, user) = start();
        let unkept = "no file of the job's is kept";
        user.run("run c.yaml --dry-run -- train").ok().says(unkept);
        let attached = user.spawn("run c.yaml -y -- train");
        until("it is submitted", || !cloud.world().submitted.is_empty());
        signal(attached.id(), "TERM");
        Outcome::from(attached.wait_with_output().unwrap())
            .exits(130)
            .says("goes on");
        let id = user.run("runs list --json").json()[0]["id"]
            .as_str()
            .unwrap()
            .to_owned();
        user.run(&format!("runs wait {id} --timeout 2"))
            .exits(1)
            .says("has not ended");
        user.run(&format!("runs remove {id} -y"))
            .exits(1)
            .says("is not over");
        let run = user.run(&format!("runs cancel {id} --json")).ok().json();
        assert_eq!(
            (&run["state"], &run["job"]["status"], cloud.live()),
            (&json!("cancelled"), &json!("STOPPED"), vec![])
        );
        // At 360 an hour, each second costs 0.1.
        assert!(
            (0.1..60.0).contains(&run["cost"].as_f64().unwrap()),
            "{run}"
        );

        let id = detach(&user, "", "train");
        user.sh("RAYLIFT_HOME=$PWD/elsewhere; cp -r raylift $RAYLIFT_HOME; rm -r $RAYLIFT_HOME/state; raylift down c.yaml -y")
            .exits(1)
            .says(&format!("belongs to run `{id}` of another machine"));
        user.run("down c -y")
            .ok()
            .says(&format!("this ends run `{id}`"));
        let run = user.run(&format!("runs wait {id} --json")).exits(1).json();
        assert_eq!(
            (&run["state"], cloud.live(), cloud.world().ever_created),
            (&json!("cancelled"), vec![], 4)
        );

        user.run("run c.yaml -y --timeout 3 -- train")
            .exits(1)
            .says("timeout of 3 s");
        assert_eq!(cloud.live(), [""; 0]);
    });
}

#[test]
fn a_failed_run_keeps_its_cluster_for_the_set_time() {
    test(&[], || {
        let (cloud, user) = start();
        let run = |keep: &str| {
            user.run_args(&[
                "run",
                "c.yaml",
                "-y",
                "--json",
                "--max-retries=1",
                keep,
                "--",
                "exit 4",
            ])
        };
        let kept = run("--keep-on-failure=1h")
            .exits(4)
            .says("is kept until")
            .json();
        assert_eq!(
            (outcomes(&kept), &user.status("c")["state"]),
            (vec!["failed"; 2], &json!("ready"))
        );
        let run_id = kept["id"].as_str().unwrap();
        assert_eq!(
            user.run(&format!("runs cancel {run_id} --json"))
                .ok()
                .json()["state"],
            "failed"
        );
        assert_eq!(cloud.live(), [""; 0]);
        run("--keep-on-failure=3").exits(4);
        until("its time is over", || cloud.live().is_empty());
    });
}

#[test]
fn the_files_own_limit_ends_a_run_that_is_not_tried_again() {
    test(&[], || {
        let (cloud, user) = start();
        let mut cluster = cloud.cluster_for_jobs(0);
        cluster["raylift"] =
            json!({"autoscaler": "here", "autostop": {"action": "delete", "max_age_minutes": 0.1}});
        user.describe(&cluster);
        user.run("run c.yaml -y -- train")
            .exits(1)
            .says("maximum age of 6 s");
        assert_eq!((cloud.live(), cloud.world().ever_created), (vec![], 1));
    });
}
