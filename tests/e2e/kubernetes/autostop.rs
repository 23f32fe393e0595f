//! A cluster that ends by itself. The stand-in runs the real script, under its own service account.

use std::time::Duration;

use raylift_rig::{Kubernetes, Need, checkout, signal, until};
use serde_json::{Value, json};

use super::{KUBERAY, comes_to_be, names, pods, test, up, withdraw};

const OWN: &str = "rayclusters,pods,secrets,configmaps,roles,rolebindings,serviceaccounts,ingresses -l raylift.dev/cluster";

fn with_autostop(provider: Value, autostop: Value) -> Value {
    let mut file = Kubernetes::cluster(provider, 1);
    file["raylift"] = json!({"autostop": autostop});
    file
}

#[test]
fn an_idle_cluster_removes_itself_and_work_keeps_it() {
    test(&[Need::Full], &[KUBERAY], |kube, user| {
        let provider = json!({"ingress": {"domain": "apps.test"}, "ray_version": "2.61.0"});
        let idle = |minutes| {
            with_autostop(
                provider.clone(),
                json!({"action": "delete", "idle_minutes": minutes}),
            )
        };
        let outlasts_the_limit = || {
            std::thread::sleep(Duration::from_secs(6));
            assert_eq!(names(kube, "rayclusters"), "c");
        };
        up(user, &idle(0.5), "")
            .ok()
            .says("delete after 0.5 minutes without work");
        let account = "--as system:serviceaccount:lab:c-raylift-autostop";
        let may = |what: &str| kube.admin(&format!("kubectl auth can-i {account} {what} || :"));
        assert_eq!(
            ["delete raycluster/c", "delete raycluster/d", "get secrets"].map(may),
            ["yes\n", "no\n", "no\n"]
        );
        kube.ask("add_job", json!({"entrypoint": "train"}));
        user.sh("raylift import c --provider kubernetes >imported.yaml && raylift up imported.yaml -y && cat imported.yaml")
            .ok()
            .says("needed no change")
            .never_says("shareProcessNamespace");

        let before = pods(kube);
        up(user, &idle(0.05), "").ok().never_says("restart");
        kube.ask("refresh_volumes", json!({}));
        std::thread::sleep(Duration::from_secs(8));
        outlasts_the_limit();
        let mut command = user.spawn("exec c -- sleep 7773");
        until("it runs", || {
            user.sh("pgrep -fx 'sleep 7773'").status == Some(0)
        });
        kube.ask("end_jobs", json!({}));
        outlasts_the_limit();
        assert_eq!(pods(kube), before);
        signal(command.id(), "INT");
        command.wait().unwrap();
        until("it is gone, with all of its objects", || {
            names(kube, "rayclusters,pods").is_empty() && names(kube, OWN).is_empty()
        });

        let aged = with_autostop(json!({}), json!({"action": "stop", "max_age_minutes": 0.1}));
        up(user, &aged, "").ok();
        kube.ask("add_job", json!({"entrypoint": "train"}));
        comes_to_be(
            user,
            "stopped",
            "suspended by autostop, since it had reached its `max_age_minutes`",
        );
        user.run("start c -y").ok();
        user.run("down c -y").ok();
        assert_eq!(names(kube, OWN), "");
    });
}

#[test]
fn a_killed_run_leaves_no_cluster_and_loses_no_outcome() {
    test(&[Need::Full, Need::Ray], &[KUBERAY], |kube, user| {
        kube.set(json!({"real_ray": true}));
        let mut file = Kubernetes::cluster(json!({}), 0);
        file["raylift"] = json!({"autostop": {"action": "delete", "idle_minutes": 0.25}});
        user.describe(&file);
        let go = user.path("go").display().to_string();
        let job = format!(
            "echo begun; until [ -e {go} ]; do sleep 0.1; done; seq 4000000; echo ended; exit 3"
        );
        let mut client = user
            .command(&["run", "c.yaml", "-y", "--", "sh", "-c", &job])
            .spawn()
            .unwrap();
        until("the job runs", || {
            user.sh("grep -rqx begun raylift/state/runs").status == Some(0)
        });
        user.sh("RAYLIFT_HOME=$PWD/elsewhere; cp -r raylift $RAYLIFT_HOME; rm -r $RAYLIFT_HOME/state; raylift down c.yaml --dry-run && raylift down c.yaml -y")
            .exits(1)
            .says("warning: cluster `c` belongs to run")
            .says("error: cluster `c` belongs to run");
        client.kill().and_then(|()| client.wait()).unwrap();
        user.write("go", "");
        until("the cluster is gone", || {
            names(kube, "rayclusters,pods").is_empty() && names(kube, OWN) == "c-raylift-jobs"
        });

        let run = || user.run("runs list --json").ok().json()[0].take();
        until("the run is over", || run()["active"] == false);
        assert_eq!(
            (&run()["state"], &run()["exit_code"], names(kube, OWN)),
            (&json!("failed"), &json!(3), String::new())
        );
        user.run(&format!("runs logs {}", run()["id"].as_str().unwrap()))
            .says("begun\n")
            .says("could not keep")
            .says("4000000\nended");

        // A file with no autostop gets one for the run, where the user may make its Role.
        user.describe(&Kubernetes::cluster(json!({}), 0));
        user.run("run c.yaml --dry-run --detach -- true")
            .ok()
            .says("removes itself once it is idle");
        withdraw(kube, "roles");
        user.run("run c.yaml -y --no-config-cache -- echo fine")
            .ok()
            .says("cannot remove itself")
            .says("fine");
    });
}

#[test]
fn a_cluster_whose_workers_are_still_awaited_is_not_idle() {
    test(&[Need::Full], &[KUBERAY], |kube, user| {
        let mut file = with_autostop(json!({}), json!({"action": "delete", "idle_minutes": 0.02}));
        file["raylift"]["boot_timeout_s"] = 20.into();
        let worker = file["available_node_types"]
            .as_object_mut()
            .unwrap()
            .values_mut()
            .next_back()
            .unwrap();
        worker["resources"]["CPU"] = 200.into();
        up(user, &file, "--no-wait").ok();
        std::thread::sleep(Duration::from_secs(10));
        assert_eq!(names(kube, "rayclusters"), "c");
        until("it gives up", || names(kube, "rayclusters").is_empty());
    });
}

#[test]
fn the_end_of_a_long_log_is_read_in_parts() {
    let status = std::process::Command::new("python3")
        .arg("-B")
        .arg(checkout().join("tests/python/end_of_log.py"))
        .env("PYTHONPATH", checkout().join("plugins/kubernetes/src"))
        .status();
    assert!(status.unwrap().success());
}
