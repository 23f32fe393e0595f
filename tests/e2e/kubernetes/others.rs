//! What belongs to other clusters and other tools, and what must not be shown.

use raylift_rig::{Kubernetes, Need};
use serde_json::json;

use super::{KUBERAY, images, names, test, up};

#[test]
fn another_s_address_wrapper_and_cluster_are_respected() {
    test(&[Need::Full], &[KUBERAY, "appwrapper"], |kube, user| {
        let mut file = Kubernetes::cluster(
            json!({"ingress": {"host": "ray.apps.test"}, "ray_version": "2.61.0"}),
            0,
        );
        up(user, &file, "--no-wait").ok();
        up(user, &file, "-n d")
            .exits(2)
            .says("has another cluster's dashboard at ray.apps.test");
        // What the file now names may not even be looked at.
        file["provider"] =
            json!({"type": "kubernetes", "image": "ray:1", "route": {"oauth": true}});
        up(user, &file, "")
            .exits(1)
            .says("clusterrolebindings")
            .never_says("has a Role");
        user.run("down c.yaml -y").ok();
        assert_eq!(names(kube, "rayclusters,ingresses"), "");

        user.describe(&Kubernetes::cluster(json!({"appwrapper": {}}), 0));
        let mut wrapper = user.run("render c.yaml --json").ok().json()[0].take();
        wrapper["metadata"]["name"] = "wrap".into();
        kube.apply("", &wrapper);
        user.run("wait c.yaml").ok().says("wrap");
        user.sh("raylift import c --provider kubernetes >c.yaml && grep appwrapper c.yaml")
            .ok();
        assert_eq!(user.up(), "");
        user.run("down c.yaml -y --adopt").ok();
        assert_eq!(names(kube, "appwrappers,rayclusters"), "");

        user.describe(&Kubernetes::cluster(json!({}), 0));
        let mut kept = user.run("render c.yaml --json").ok().json()[0].take();
        kube.set(json!({"paused": true}));
        kept["metadata"]["ownerReferences"] = json!([{"apiVersion": "ray.io/v1", "kind": "RayService", "name": "s", "uid": "1", "controller": true}]);
        kube.apply("", &kept);
        for command in [
            "down c.yaml -y --adopt",
            "up c.yaml -y --adopt --min-workers 1",
        ] {
            user.run(command).exits(1).says("belongs to RayService `s`");
        }
    });
}

#[test]
fn secrets_stay_hidden_and_a_job_outlasts_edits_that_lack_leave() {
    test(&[Need::Full], &[KUBERAY], |kube, user| {
        user.run_with_input(&["secret", "set", "PW"], "hunter2")
            .ok();
        let mut file = Kubernetes::cluster(json!({"annotations": {"a": "is hunter2"}}), 1);
        up(user, &file, "").ok();
        user.run("import c --provider kubernetes")
            .ok()
            .says("is ${secret:PW}")
            .never_says("hunter2");
        file["provider"]["annotations"] = json!({});
        up(user, &file, "")
            .ok()
            .says("annotations")
            .never_says("hunter2");

        kube.ask("add_job", json!({"entrypoint": "train"}));
        file["available_node_types"] =
            json!({"head": {"resources": {"CPU": 0}}, "v": {"min_workers": 2}});
        up(user, &file, "--update")
            .exits(1)
            .says("would end 1 running job");
        up(user, &file, "--no-restart").ok();
        assert_eq!(images(kube), "ray:1 ray:1");
        file["available_node_types"]["v"]["node_config"] =
            json!({"requests": {"cpu": 4}, "limits": {"cpu": 1}});
        up(user, &file, "--update")
            .exits(2)
            .says("the request for `cpu` is above its limit");

        user.describe(&Kubernetes::cluster(
            json!({"env": {"A": "$${secret:PW}"}}),
            0,
        ));
        user.run("render c.yaml")
            .ok()
            .says("${secret:PW}")
            .never_says("$$");
        kube.log_in(user, "other");
        user.run("down c -y").exits(1).says("was made by `dev`");
    });
}
