//! Kueue and MCAD.

use raylift_rig::{Kubernetes, Need};
use serde_json::json;

use super::{KUBERAY, add_queue, comes_to_be, images, names, test, up};

#[test]
fn kueue_s_flavour_stays_and_a_missing_queue_is_named() {
    test(&[Need::Full], &[KUBERAY, "kueue"], |kube, user| {
        add_queue(kube);
        let with = |queue, flags| {
            up(
                user,
                &Kubernetes::cluster(json!({"queue": queue}), 1),
                flags,
            )
        };
        with(json!({"name": "tean"}), "")
            .exits(2)
            .says("there is no LocalQueue `tean` in namespace lab")
            .says("`team`");
        kube.log_in(user, "admin");
        with(json!({"name": "team", "priority_class": "x"}), "")
            .exits(2)
            .says("there is no WorkloadPriorityClass `x`");
        kube.log_in(user, "dev");
        assert_eq!(names(kube, "rayclusters"), "");

        with(json!({"name": "team", "priority_class": "urgent"}), "").ok();
        assert_eq!(user.up(), "");
        let mut file = Kubernetes::cluster(
            json!({"queue": {"name": "team", "priority_class": "urgent"}}),
            1,
        );
        file["provider"]["labels"] = json!({"a": "b"});
        up(user, &file, "").ok().says("labels.a");
        let live = kube.get("raycluster c");
        assert_eq!(
            (
                &live["spec"]["suspend"],
                &live["metadata"]["labels"]["kueue.x-k8s.io/priority-class"]
            ),
            (&json!(false), &json!("urgent"))
        );
        assert_eq!(
            live["spec"]["workerGroupSpecs"][0]["template"]["spec"]["nodeSelector"],
            json!({"flavour": "f"})
        );
        up(user, &Kubernetes::cluster(json!({}), 1), "--update")
            .exits(1)
            .says("the queue team -> no queue");

        // An older Kueue has only the version before.
        kube.set(json!({"paused": true}));
        let unserve = r#"[{"op": "replace", "path": "/spec/versions/1/served", "value": false}]"#;
        kube.admin(&format!("for kind in workloads localqueues; do kubectl patch crd $kind.kueue.x-k8s.io --type json -p '{unserve}'; done
            while kubectl get --raw /apis/kueue.x-k8s.io/v1beta2/localqueues; do sleep 0.1; done"));
        up(user, &file, "").ok().says("needed no change");
    });
}

#[test]
fn a_wrapped_cluster_queues_and_is_made_anew_for_an_edit() {
    test(&[Need::Full], &[KUBERAY, "appwrapper"], |kube, user| {
        kube.admin("kubectl create priorityclass high --value 70");
        let mut file = Kubernetes::cluster(
            json!({"appwrapper": {"priority_class": "high", "machine_types": ["m5", "g4"]}}),
            1,
        );
        up(user, &file, "")
            .exits(1)
            .says(r#"cannot get resource "priorityclasses""#);
        kube.admin("kubectl create clusterrole classes --verb get --resource priorityclasses; kubectl create clusterrolebinding dev --clusterrole classes --user dev");
        up(
            user,
            &Kubernetes::cluster(json!({"appwrapper": {"priority_class": "low"}}), 1),
            "",
        )
        .exits(2)
        .says("there is no PriorityClass `low`");
        up(
            user,
            &Kubernetes::cluster(json!({"appwrapper": {}, "spec": {"typo": 1}}), 1),
            "",
        )
        .exits(2)
        .says(".spec.typo");

        kube.set(json!({"paused": true, "has_room": false}));
        up(user, &file, "--no-wait").ok().says("is queued");
        comes_to_be(user, "queued", "pending: MCAD has given it no status yet");
        kube.set(json!({"paused": false}));
        comes_to_be(
            user,
            "queued",
            "Insufficient resources to dispatch AppWrapper",
        );
        user.run("list --provider kubernetes --queued")
            .ok()
            .says("Insufficient resources")
            .says("dev");
        user.run("stop c -y").exits(2).says("has not dispatched");
        file["provider"]["image"] = "ray:2".into();
        up(user, &file, "--no-wait")
            .ok()
            .says("update")
            .never_says("restart");
        let wrapper = kube.get("appwrapper c");
        assert_eq!(
            (
                &wrapper["spec"]["priority"],
                &wrapper["metadata"]["labels"]["orderedinstance"]
            ),
            (&json!(70), &json!("m5_g4"))
        );

        kube.set(json!({"has_room": true}));
        user.run("wait c").ok();
        assert_eq!(
            (images(kube), user.up()),
            ("ray:2 ray:2".into(), String::new())
        );
        user.sh(
            "raylift import c --provider kubernetes >imported.yaml && raylift up imported.yaml -y",
        )
        .ok()
        .says("needed no change");
        file["available_node_types"]["w"]["min_workers"] = 2.into();
        up(user, &file, "")
            .exits(1)
            .says("the cluster queues again");
        up(user, &file, "--update").ok();
        assert_eq!(
            (images(kube), user.up()),
            ("ray:2 ray:2 ray:2".into(), String::new())
        );
        user.run("down c -y").ok();
        assert_eq!(names(kube, "appwrappers,rayclusters,pods"), "");
    });
}

#[test]
fn a_wrapper_takes_more_fields_and_mcad_s_own_backoff_is_no_edit() {
    test(&[Need::Full], &[KUBERAY, "appwrapper"], |kube, user| {
        let with = |spec| {
            up(
                user,
                &Kubernetes::cluster(json!({"appwrapper": {"spec": spec}}), 1),
                "",
            )
        };
        let waiting = |seconds| json!({"schedulingSpec": {"minAvailable": 2, "requeuing": {"timeInSeconds": seconds}}});
        with(json!({"resources": {}}))
            .exits(2)
            .says("raylift sets `resources` itself");
        with(json!({"schedulingSpec": {"typo": 1}}))
            .exits(2)
            .says(".typo");
        with(waiting(60)).ok();
        assert_eq!(
            kube.get("appwrapper c")["spec"]["schedulingSpec"]["minAvailable"],
            2
        );
        let grown = json!({"spec": {"schedulingSpec": {"requeuing": {"initialTimeInSeconds": 60, "timeInSeconds": 120}}}});
        kube.admin(&format!(
            "kubectl patch appwrapper c --type merge --patch '{grown}'"
        ));
        assert_eq!(user.up(), "");
        with(waiting(30))
            .exits(1)
            .says("timeInSeconds")
            .says("the cluster queues again");
    });
}

#[test]
fn python_follows_a_cluster_through_its_queue() {
    test(&[Need::Full], &[KUBERAY, "kueue"], |kube, user| {
        add_queue(kube);
        let file = Kubernetes::cluster(json!({"queue": {"name": "team"}}), 1).to_string();
        for stage in ["queued", "admitted"] {
            kube.set(json!({"has_room": stage == "admitted"}));
            raylift_rig::Outcome::of(
                crate::python::script(user, "on_kubernetes.py").args([stage, &file]),
            )
            .ok();
        }
    });
}

#[test]
fn kueue_undoes_no_edit_and_nothing_waits_for_ever() {
    test(&[Need::Full], &[KUBERAY, "kueue"], |kube, user| {
        add_queue(kube);
        let mut file = Kubernetes::cluster(json!({"queue": {"name": "team"}}), 1);
        let selector =
            || kube.get("pods -l ray.io/group=w")["items"][0]["spec"]["nodeSelector"].take();
        up(user, &file, "").ok();
        // Alone, and beside an edit for which Kueue itself suspends the cluster.
        for (pool, image) in [("a", "ray:1"), ("b", "ray:2")] {
            file["available_node_types"]["w"]["node_config"] =
                json!({"node_selector": {"pool": pool}, "image": image});
            up(user, &file, "--update")
                .ok()
                .says("the cluster queues again");
            assert_eq!(selector(), json!({"flavour": "f", "pool": pool}));
            user.sh("raylift stop c -y && raylift start c -y").ok();
            assert_eq!(
                (selector(), user.up()),
                (json!({"flavour": "f", "pool": pool}), String::new())
            );
        }

        kube.set(json!({"deactivated_for": ["DeactivatedDueToMaximumExecutionTimeExceeded", "it ran for too long"]}));
        kube.admin(r#"kubectl patch $(kubectl get workloads -o name) --type merge -p '{"spec": {"active": false}}'"#);
        comes_to_be(user, "stopped", "it ran for too long");
        kube.set(json!({"deactivated_for": null}));

        file["available_node_types"]["w"]["resources"]["CPU"] = 90.into();
        up(user, &file, "--update")
            .exits(1)
            .says("cannot admit it")
            .says("maximum capacity (8)");
        file["available_node_types"]["w"]["resources"]["CPU"] = 2.into();
        up(user, &file, "--update").ok();

        user.run("down c -y").ok();
        kube.set(json!({"paused": true}));
        file["raylift"] = json!({"boot_timeout_s": 30});
        up(user, &file, "--no-wait").ok();
        comes_to_be(user, "starting", "Kueue has made no Workload");
        user.run("stop c -y").exits(2).says("none to deactivate");
    });
}

#[test]
fn an_elastic_cluster_stops_while_it_waits_to_grow_and_takes_a_new_group() {
    test(&[Need::Full], &[KUBERAY, "kueue"], |kube, user| {
        add_queue(kube);
        kube.ask("install_webhooks", json!({"wrapper_version": "v1beta1"}));
        let mut file = Kubernetes::cluster(
            json!({"queue": {"name": "team"}, "annotations": {"kueue.x-k8s.io/elastic-job": "true"}}),
            1,
        );
        up(user, &file, "").ok();
        file["available_node_types"]["more"] = json!({"resources": {"CPU": 1}, "min_workers": 1});
        up(user, &file, "")
            .exits(1)
            .says("the cluster queues again");
        up(user, &file, "--update").ok().says("3 nodes");
        assert_eq!(user.up(), "");

        kube.set(json!({"has_room": false}));
        file["available_node_types"]["w"]["min_workers"] = 2.into();
        up(user, &file, "--no-wait").ok();
        raylift_rig::until("it has a second Workload", || {
            names(kube, "workloads").contains(' ')
        });
        user.run("stop c -y").ok();
        kube.set(json!({"has_room": true}));
        comes_to_be(user, "stopped", "not active");
        assert_eq!(images(kube), "");
        user.run("start c -y").ok().says("4 nodes");
    });
}

#[test]
fn today_s_appwrapper_queues_stops_and_is_made_anew_for_an_edit() {
    test(
        &[Need::Full],
        &[KUBERAY, "kueue", "codeflare-appwrapper"],
        |kube, user| {
            add_queue(kube);
            kube.ask("install_webhooks", json!({"wrapper_version": "v1beta2"}));
            up(
                user,
                &Kubernetes::cluster(json!({"appwrapper": {"machine_types": ["m5"]}}), 1),
                "",
            )
            .exits(2)
            .says("`version: v1beta2`");
            let mut file =
                Kubernetes::cluster(json!({"appwrapper": {}, "queue": {"name": "team"}}), 1);
            file["raylift"] = json!({"autostop": {"action": "delete", "idle_minutes": 30}});
            kube.set(json!({"has_room": false}));
            up(user, &file, "--no-wait").ok();
            comes_to_be(user, "queued", "insufficient unused quota");
            user.run("list --provider kubernetes --queued")
                .ok()
                .says("insufficient unused quota");
            file["provider"]["image"] = "ray:2".into();
            up(user, &file, "--no-wait").ok().never_says("restart");
            kube.set(json!({"has_room": true}));
            user.run("wait c").ok();
            assert_eq!(
                (images(kube), user.up()),
                ("ray:2 ray:2".into(), String::new())
            );
            user.sh("raylift import c --provider kubernetes >imported.yaml && raylift up imported.yaml -y").ok().says("needed no change");

            file["provider"]["image"] = "ray:3".into();
            up(user, &file, "--update")
                .ok()
                .says("the cluster queues again");
            user.run("stop c -y").ok();
            assert_eq!(names(kube, "appwrappers,rayclusters,pods"), "c");
            user.run("start c -y").ok();
            assert_eq!(images(kube), "ray:3 ray:3");
            user.run("down c -y").ok();

            // With no queue, the API server's kind is used.
            user.describe(&Kubernetes::cluster(json!({"appwrapper": {}}), 1));
            user.run("plugin test c.yaml -y").ok().never_says("skip");
            assert_eq!(names(kube, "appwrappers,rayclusters,pods,secrets"), "");
        },
    );
}
