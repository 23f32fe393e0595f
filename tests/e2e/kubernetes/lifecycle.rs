//! A bare cluster, from `up` to `down`.

use raylift_rig::{Kubernetes, Need, User};
use serde_json::json;

use super::{KUBERAY, OLD_KUBERAY, comes_to_be, images, names, pods, test, up};

fn edits(kube: &Kubernetes, user: &mut User) {
    let mut file = Kubernetes::cluster(json!({"env": {"A": "hunter2"}}), 1);
    up(user, &file, "--dry-run")
        .ok()
        .says("create")
        .says("namespace lab, no queue");
    assert_eq!(names(kube, "rayclusters"), "");
    user.run("up c.yaml -y")
        .ok()
        .says("ready with 2 nodes")
        .says("ray://c-head-svc.lab.svc:10001")
        .says("dashboard_address=");
    let version = kube.get("raycluster c")["metadata"]["generation"].take();
    assert_eq!(
        (
            user.up(),
            &kube.get("raycluster c")["metadata"]["generation"]
        ),
        (String::new(), &version)
    );

    // Others add fields, also inside the list that an apply replaces whole.
    let added = json!([
        {"op": "add", "path": "/metadata/labels", "value": {"theirs": "1"}},
        {"op": "add", "path": "/spec/workerGroupSpecs/0/template/spec/containers/0/env/-", "value": {"name": "THEIRS", "value": "1"}},
    ]);
    kube.admin(&format!(
        "kubectl patch raycluster c --type json -p '{added}'"
    ));
    assert_eq!(user.up(), "");
    let first = pods(kube);
    file["available_node_types"]["w"]["min_workers"] = 2.into();
    up(user, &file, "")
        .ok()
        .says("workers.w.replicas")
        .says("1 -> 2")
        .says("ready with 3 nodes");
    assert!(first.iter().all(|pod| pods(kube).contains(pod)));

    file["available_node_types"]["w"]["node_config"] = json!({"image": "ray:2"});
    up(user, &file, "")
        .exits(1)
        .says("ray:1 -> ray:2 (its pods restart)")
        .says("`--update`");
    file["available_node_types"]["w"]["min_workers"] = 1.into();
    up(user, &file, "--no-restart").ok().says("left as it is");
    assert_eq!(images(kube), "ray:1 ray:1");
    kube.ask("add_job", json!({"entrypoint": "train"}));
    up(user, &file, "--update")
        .exits(1)
        .says("would end 1 running job");
    up(user, &file, "--update --interrupt-jobs").ok();
    assert_eq!(
        (images(kube), &pods(kube)[0]),
        ("ray:1 ray:2".into(), &first[0])
    );

    (file["provider"]["image"], file["provider"]["env"]) = ("ray:3".into(), json!({}));
    up(user, &file, "--update --interrupt-jobs")
        .ok()
        .says("removed; all pods restart")
        .never_says("hunter2");
    let live = kube.get("raycluster c");
    let env = &live["spec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["env"];
    assert_eq!(
        (env, &live["metadata"]["labels"]),
        (
            &json!([{"name": "THEIRS", "value": "1"}]),
            &json!({"theirs": "1"})
        )
    );
    assert_eq!(
        (images(kube), user.up()),
        ("ray:3 ray:2".into(), String::new())
    );

    // An autoscaler's choice stands, and a group that is gone takes its pods along.
    file["available_node_types"] = json!({"head": {"resources": {"CPU": 0}}, "v": {"resources": {"CPU": 1}, "min_workers": 1, "max_workers": 3, "node_config": {"hosts": 2}}});
    up(user, &file, "--update")
        .ok()
        .says("enableInTreeAutoscaling")
        .says("removed, with its pods");
    kube.admin(r#"kubectl patch raycluster c --type json -p '[{"op": "add", "path": "/spec/workerGroupSpecs/0/replicas", "value": 2}]'"#);
    file["available_node_types"]["v"]["max_workers"] = 4.into();
    up(user, &file, "").ok().never_says("v.replicas");
    assert_eq!(
        (images(kube), user.up()),
        (["ray:3"; 5].join(" "), String::new())
    );

    user.run("stop c -y").ok();
    assert_eq!(
        (images(kube), &user.status("c")["reason"]),
        (String::new(), &json!("suspended"))
    );
    file["provider"]["image"] = "ray:4".into();
    up(user, &file, "").ok().says("start").never_says("restart");
    assert!(images(kube).starts_with("ray:4 ray:4 ray:4"));

    let colleague = crate::user();
    kube.log_in(&colleague, "other");
    colleague.describe(&file);
    colleague
        .run("down c.yaml -y")
        .exits(1)
        .says("was made by `dev`");
    user.run("down c -y").ok();
    assert_eq!(names(kube, "rayclusters,pods"), "");
}

#[test]
fn each_edit_takes_the_least_step_and_keeps_what_others_own() {
    test(&[Need::Full], &[KUBERAY], edits);
}

#[test]
fn the_same_holds_on_the_oldest_kuberay() {
    test(&[Need::Full], &[OLD_KUBERAY], edits);
}

#[test]
fn what_is_missing_is_named_first_and_what_is_wrong_is_the_reason() {
    test(&[Need::Full], &[], |kube, user| {
        let with = |provider| up(user, &Kubernetes::cluster(provider, 1), "");
        with(json!({}))
            .exits(2)
            .says("lacks the CRD `rayclusters.ray.io`")
            .says("KubeRay");
        assert_eq!(user.status("c.yaml")["state"], "absent");
        kube.install(&[KUBERAY]);
        with(json!({"queue": {"name": "team"}}))
            .exits(2)
            .says("lacks the CRD `localqueues.kueue.x-k8s.io`");
        with(json!({"appwrapper": {}}))
            .exits(2)
            .says("lacks the CRD `appwrappers.workload.codeflare.dev`");
        with(json!({"route": {}, "ray_version": "2.61.0"}))
            .exits(2)
            .says("lacks the CRD `routes.route.openshift.io`");
        with(json!({"ingress": {"domain": "a.test"}, "ray_version": "2.61.0", "spec": {"rayVersoin": "1"}}))
            .exits(2)
            .says(".spec.rayVersoin");
        with(json!({"namespace": "other"}))
            .exits(1)
            .says(r#"cannot get resource "rayclusters""#);
        kube.admin("kubectl create role viewer -n other --verb get,list --resource rayclusters,pods; kubectl create rolebinding dev -n other --role viewer --user dev");
        with(json!({"namespace": "other"}))
            .exits(1)
            .says(r#"User "dev" cannot patch resource "rayclusters""#);
        assert_eq!(
            (
                names(kube, "rayclusters,ingresses -A"),
                user.run("list --json").json()
            ),
            (String::new(), json!([]))
        );

        kube.set(json!({"paused": true}));
        let mut file = Kubernetes::cluster(json!({"image": "missing"}), 1);
        up(user, &file, "--no-wait").ok();
        comes_to_be(
            user,
            "starting",
            "pending: KubeRay has given it no status yet",
        );
        kube.set(json!({"paused": false}));
        comes_to_be(
            user,
            "starting",
            r#"Back-off pulling image missing; Failed: Failed to pull image "missing": manifest unknown"#,
        );
        user.run("wait c --timeout 1")
            .exits(1)
            .says("after 1")
            .says("ImagePullBackOff");

        (
            file["provider"]["image"],
            file["available_node_types"]["w"]["resources"]["CPU"],
        ) = ("ray:1".into(), 999.into());
        up(user, &file, "--update --no-wait").ok();
        comes_to_be(
            user,
            "degraded",
            "Unschedulable: 0/3 nodes are available: 3 Insufficient cpu; NotTriggerScaleUp: pod didn't trigger scale-up",
        );
        user.run("down c -y").ok();
        let volumes = json!({"volumes": [{"name": "absent", "secret": {"secretName": "s"}}]});
        up(user, &Kubernetes::cluster(volumes, 0), "--no-wait").ok();
        comes_to_be(user, "starting", "FailedMount: MountVolume.SetUp failed");
        user.run("logs c")
            .ok()
            .says("head | --- warning FailedMount");
        user.run("down c -y").ok();

        // The API server's own admission refuses the pods.
        kube.admin(r#"kubectl create quota q --hard pods=0; kubectl patch quota q --subresource status -p '{"status": {"hard": {"pods": 0}, "used": {"pods": 0}}}'"#);
        with(json!({}))
            .exits(1)
            .says("has failed")
            .says("exceeded quota");
        user.run("list --provider kubernetes")
            .ok()
            .says("failed")
            .says("exceeded quota");
        kube.admin("kubectl delete quota q");
        comes_to_be(user, "ready", "");
        user.run("wait c --no-dashboard").ok();
    });
}

#[test]
fn it_passes_the_suite_bare_queued_and_wrapped() {
    test(
        &[Need::Full],
        &[KUBERAY, "kueue", "appwrapper"],
        |kube, user| {
            super::add_queue(kube);
            let exposed = json!({"ingress": {"domain": "apps.test"}, "expose_client": true, "ray_version": "2.61.0"});
            for provider in [
                exposed,
                json!({"queue": {"name": "team"}}),
                json!({"appwrapper": {}}),
            ] {
                user.describe(&Kubernetes::cluster(provider, 1));
                user.run("plugin test c.yaml -y")
                    .ok()
                    .says("passes 15 rules")
                    .never_says("skip");
            }
            assert_eq!(
                names(kube, "rayclusters,appwrappers,ingresses,secrets,pods"),
                ""
            );
        },
    );
}

#[test]
fn a_restart_that_is_killed_anywhere_still_reaches_the_pods() {
    test(&[Need::Full], &[KUBERAY], |kube, user| {
        user.up();
        for events in 1..6 {
            user.describe(&Kubernetes::cluster(
                json!({"image": format!("ray:1.{events}")}),
                1,
            ));
            user.kill_after_events("up c.yaml -y --update --interrupt-jobs -v", events * 8);
            user.run("up c.yaml -y --update --interrupt-jobs").ok();
            assert_eq!(images(kube), format!("ray:1.{events} ray:1.{events}"));
        }
        // As after a kill between the apply and the deletes.
        kube.admin(r#"kubectl annotate pod -l ray.io/node-type=worker raylift.dev/restart=earlier --overwrite"#);
        comes_to_be(user, "degraded", "is from an earlier config");
        user.run("up c.yaml -y --update")
            .ok()
            .says("restart  Pod c-w-");
    });
}
