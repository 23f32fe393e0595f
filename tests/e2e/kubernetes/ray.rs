//! Real Ray behind the API server.

use raylift_rig::{Kubernetes, Need};
use serde_json::json;

use super::{KUBERAY, add_queue, comes_to_be, images, names, test, up};

const COUNT: &str = "import ray; ray.init(); print(sum(node['Alive'] for node in ray.nodes()), 'nodes,', ray.cluster_resources()['x'])";

#[test]
fn queued_admitted_used_scaled_suspended_resumed_and_removed_with_only_the_role() {
    test(
        &[Need::Full, Need::Ray],
        &[KUBERAY, "kueue"],
        |kube, user| {
            add_queue(kube);
            kube.set(json!({"real_ray": true, "has_room": false}));
            let mut file = Kubernetes::cluster(
                json!({"queue": {"name": "team", "priority_class": "urgent"}, "ray_version": "2.61.0"}),
                0,
            );
            (
                file["auth_mode"],
                file["available_node_types"]["head"]["resources"]["x"],
            ) = ("token".into(), 3.into());
            up(user, &file, "--no-wait").ok();
            comes_to_be(
                user,
                "queued",
                "queueing in `team`: couldn't assign flavors to pod set head: insufficient unused quota",
            );
            user.run("list --provider kubernetes --queued")
                .ok()
                .says("insufficient unused quota");
            user.run("job list c").exits(1).says("is queued");

            kube.set(json!({"has_room": true}));
            user.run("wait c").ok().says("1 live node");
            user.write("work/count.py", COUNT);
            user.run("job submit c --working-dir work -v -- python count.py")
                .ok()
                .says("1 nodes, 3.0")
                .never_says("-token");

            file["available_node_types"]["w"]["min_workers"] = 1.into();
            up(user, &file, "--update")
                .ok()
                .says("the cluster queues again")
                .says("ready with 2 nodes");
            user.run("stop c -y").ok();
            assert_eq!(
                (
                    images(kube),
                    &kube.get("workloads")["items"][0]["spec"]["active"]
                ),
                (String::new(), &json!(false))
            );
            comes_to_be(user, "stopped", "suspended");
            user.run("start c -y").ok().says("ready with 2 nodes");
            user.run("submit c work/count.py").ok().says("2 nodes, 3.0");
            user.run("exec c -- ray status").ok().says("Node status");
            user.run("down c -y").ok();
            assert_eq!(names(kube, "rayclusters,pods,workloads"), "");
        },
    );
}

#[test]
fn the_main_job_and_a_client_need_only_port_forward_and_outlast_a_dropped_stream() {
    test(&[Need::Ray], &[KUBERAY], |kube, user| {
        kube.set(json!({"real_ray": true}));
        assert_eq!(
            kube.admin("kubectl auth can-i get services --subresource proxy --as dev || :"),
            "no\n"
        );
        let mut file = Kubernetes::cluster(json!({"ray_version": "2.61.0"}), 1);
        (
            file["auth_mode"],
            file["available_node_types"]["w"]["resources"]["x"],
        ) = ("token".into(), 1.into());
        up(user, &file, "").ok();
        user.write("work/count.py", COUNT);
        user.write("work/data", vec![b'x'; 3 << 20]);
        user.run("job submit c --working-dir work -- python count.py")
            .ok()
            .says("2 nodes, 1.0");

        let mut client = crate::python::script(user, "connect_on_kubernetes.py");
        let client = raylift_rig::Dialogue::start(&mut client);
        assert_eq!(client.say(&json!("before")), "before");
        kube.ask("drop_streams", json!({}));
        assert_eq!(client.say(&json!("after")), "after");
    });
}

#[test]
fn a_client_connects_over_tls_and_jobs_go_through_the_ingress() {
    test(&[Need::Full, Need::Ray], &[KUBERAY], |kube, user| {
        kube.set(json!({"real_ray": true}));
        kube.resolve("ray-dashboard-c-lab.apps.test");
        super::allow_only_proxy(kube);
        let mut file = Kubernetes::cluster(
            json!({"ingress": {"domain": "apps.test"}, "expose_client": true}),
            1,
        );
        (
            file["auth_mode"],
            file["available_node_types"]["w"]["resources"]["x"],
        ) = ("disabled".into(), 1.into());
        up(user, &file, "").ok();
        assert_eq!(
            user.run_args(&["exec", "c", "echo $RAY_USE_TLS; exit 4"])
                .exits(4)
                .stdout,
            "1\n"
        );
        assert!(
            kube.take_log()
                .iter()
                .any(|request| request.to_string().contains("/logs/tail"))
        );

        // By default it has a token, which the client needs too.
        file.as_object_mut().unwrap().remove("auth_mode");
        file["provider"]["ray_version"] = "2.61.0".into();
        user.run("down c -y").ok();
        up(user, &file, "").ok();
        // No ingress controller passes TLS through here, so the client's host name leads to the head's own port.
        let head = user.status("c")["nodes"][0]["ip"].take();
        kube.admin(&format!(
            "echo {} rayclient-c-lab.apps.test >>/etc/hosts",
            head.as_str().unwrap()
        ));
        user.write("count.py", COUNT);
        user.sh(
            r#"eval "$(raylift env c)"; export RAY_ADDRESS=${RAY_ADDRESS%443}10001
            python count.py"#,
        )
        .ok()
        .says("2 nodes, 1.0");
    });
}
