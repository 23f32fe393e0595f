//! `render` and `import`.

use raylift_core::yaml;
use raylift_rig::{Kubernetes, Need, checkout};
use serde_json::{Value, json};

use super::{KUBERAY, OLD_KUBERAY, names, test};

/// A file with every key that makes or changes an object.
fn everything(mut provider: Value) -> Value {
    let common = json!({
        "namespace": "lab", "image_pull_secrets": ["pull"], "ray_version": "2.61.0", "env": {"A": "no", "B": "$HOME é"},
        "volumes": [{"name": "v", "emptyDir": {}}], "volume_mounts": [{"name": "v", "mountPath": "/v"}],
        "tolerations": [{"operator": "Exists"}], "labels": {"a": "1"}, "annotations": {"kueue.x-k8s.io/elastic-job": "true"},
        "spec": {"autoscalerOptions": {"upscalingMode": "Conservative"}},
    });
    raylift_core::config::fill_in(&mut provider, &common);
    let mut file = Kubernetes::cluster(provider, 1);
    file["idle_timeout_minutes"] = 2.into();
    file["available_node_types"]["gpu"] = json!({"resources": {"CPU": 4, "GPU": 2, "x": 1}, "max_workers": 3, "node_config": {
        "requests": {"cpu": 0.5, "memory": "1Gi"}, "limits": {"memory": "2G"}, "labels": {"b": "2"}, "ray_start_params": {"verbose": true},
        "template": {"spec": {"containers": [{"name": "main", "env": [{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]}, {"name": "side", "image": "s"}]}},
    }});
    file["available_node_types"]["tpu"] = json!({"resources": {"CPU": 4, "TPU": 4}, "min_workers": 1, "node_config": {"hosts": 2, "node_selector": {"t": "2x2x2"}}});
    // The oldest KubeRay has no token.
    file["auth_mode"] = "disabled".into();
    file
}

#[test]
fn every_object_passes_strict_validation_on_both_versions_of_kuberay() {
    test(&[Need::Full], &["appwrapper", "openshift"], |kube, user| {
        kube.set(json!({"paused": true}));
        kube.admin("kubectl create priorityclass high --value 70");
        kube.log_in(user, "admin");
        let options = json!({"name": "n", "host": "h.test", "path": "/ray", "path_type": "Exact", "class": "c", "tls_secret": "s"});
        let providers = [
            json!({"queue": {"name": "q", "priority_class": "p"}, "ingress": options}),
            json!({"appwrapper": {"priority_class": "high", "machine_types": ["a"]}, "ingress": {"domain": "a.test"}, "expose_client": true}),
            json!({"route": {"domain": "a.test", "oauth": true}, "expose_client": true}),
            json!({"route": {}}),
        ];
        let mut checked = 0;
        for version in [OLD_KUBERAY, KUBERAY] {
            kube.admin("kubectl delete crd rayclusters.ray.io --ignore-not-found");
            kube.install(&[version]);
            for provider in &providers {
                user.describe(&everything(provider.clone()));
                let text = user.run("render c.yaml").ok().stdout;
                let mut objects = yaml::documents(text.as_bytes()).unwrap();
                assert_eq!(json!(objects), user.run("render c.yaml --json").json());
                user.write("objects.yaml", text);
                let flags = "--server-side --validate=strict --dry-run=server";
                checked += kube
                    .admin(&format!(
                        "kubectl apply {flags} -f {}",
                        user.path("objects.yaml").display()
                    ))
                    .lines()
                    .count();
                let main = objects.remove(0);
                let cluster = main
                    .pointer("/spec/resources/GenericItems/0/generictemplate")
                    .unwrap_or(&main);
                let groups = [&cluster["spec"]["headGroupSpec"]]
                    .into_iter()
                    .chain(cluster["spec"]["workerGroupSpecs"].as_array().unwrap());
                let pod = |group: &Value| json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": group["template"]["spec"]});
                let items: Vec<_> = groups.map(pod).chain([cluster.clone()]).collect();
                kube.apply(
                    "--dry-run=server",
                    &json!({"apiVersion": "v1", "kind": "List", "items": items}),
                );
            }
        }
        assert_eq!(checked, 2 * 14);
        user.run("render c.yaml").ok();
        user.describe(&everything(providers[2].clone()));
        user.run("render c.yaml")
            .ok()
            .says("the Secret `ca-secret-c` is left out");
        kube.admin(&format!(
            "cd {}\n{}",
            user.path("").display(),
            Kubernetes::from_docs("create secret")
        ));
    });
}

#[test]
fn node_types_become_groups_with_no_login() {
    let user = crate::user();
    user.run("init --provider kubernetes").ok();
    user.run("validate cluster.yaml").ok().never_says("warning");
    user.describe(&everything(json!({"env": {"KEY": "${secret:KEY}"}})));
    let spec = user.run("render c.yaml --json").ok().json()[0]["spec"].take();
    let [gpu, tpu] = [1, 2].map(|at| &spec["workerGroupSpecs"][at]);
    let (main, limits) = (
        &gpu["template"]["spec"]["containers"][0],
        "/template/spec/containers/0/resources/limits",
    );
    assert_eq!(
        gpu["rayStartParams"],
        json!({"num-cpus": "4", "num-gpus": "2", "resources": r#""{\"x\":1}""#, "verbose": "true"})
    );
    assert_eq!(
        main["resources"]["requests"],
        json!({"cpu": "0.5", "memory": "1Gi", "nvidia.com/gpu": "2"})
    );
    assert_eq!(
        (
            &main["name"],
            &main["env"][0]["value"],
            &main["env"][2]["valueFrom"]["secretKeyRef"]["name"]
        ),
        (&json!("main"), &json!(null), &json!("c-raylift-env"))
    );
    assert_eq!(
        (&tpu["numOfHosts"], tpu.pointer(limits)),
        (&json!(2), Some(&json!({"cpu": "4", "google.com/tpu": "4"})))
    );
    assert_eq!(
        (
            &spec["enableInTreeAutoscaling"],
            &spec["autoscalerOptions"]["idleTimeoutSeconds"]
        ),
        (&json!(true), &json!(120))
    );

    user.write(
        "c.yaml",
        "cluster_name: My_Cluster\nprovider: {type: kubernetes, imag: a}\ndocker: {image: a, container_name: b}",
    );
    user.run("validate c.yaml")
        .exits(2)
        .says("did you mean `image`?")
        .says("`docker` means nothing to `kubernetes`");
    user.run("import c.yaml")
        .exits(2)
        .says("the file has no `RayCluster`");
}

/// Without what says nothing.
pub(super) fn essence(value: &Value) -> Value {
    let is_blank = |value: &Value| [json!(null), json!({}), json!([])].contains(value);
    match value {
        Value::Object(entries) => entries
            .iter()
            .map(|(key, value)| (key, essence(value)))
            .filter(|(_, value)| !is_blank(value))
            .collect(),
        Value::Array(items) => items.iter().map(essence).collect(),
        other => other.clone(),
    }
}

#[test]
fn kuberay_s_samples_come_back_whole_and_are_left_alone() {
    test(
        &[Need::Full, Need::Shared("corpus/kuberay")],
        &[KUBERAY],
        |kube, user| {
            kube.set(json!({"paused": true}));
            let mut seen = 0;
            for path in std::fs::read_dir(checkout().join("../shared/corpus/kuberay"))
                .unwrap()
                .map(|entry| entry.unwrap().path())
            {
                if path.extension().unwrap() != "yaml" {
                    continue;
                }
                let (own, others): (Vec<_>, _) = yaml::documents(&std::fs::read(&path).unwrap())
                    .unwrap()
                    .into_iter()
                    .partition(|one| one["kind"] == "RayCluster");
                let imported = user.run_args(&["import", path.to_str().unwrap()]).ok();
                assert_eq!(
                    imported.stderr.matches("skipped: ").count(),
                    others.len(),
                    "{}",
                    imported.stderr
                );
                user.write("c.yaml", &imported.stdout);
                // Every sample that names its Ray has one that takes a token.
                let mut expected = json!(own);
                let spec = &mut expected[0]["spec"];
                if spec["rayVersion"].is_string() {
                    spec["authOptions"]["mode"] = "token".into();
                }
                assert_eq!(
                    essence(&user.run("render c.yaml --json").ok().json()),
                    essence(&expected),
                    "{path:?}"
                );

                kube.apply("", &own[0]);
                let (name, before) = (
                    own[0]["metadata"]["name"].as_str().unwrap(),
                    kube.get("rayclusters")["items"].take(),
                );
                user.write(
                    "live.yaml",
                    user.run(&format!("import {name} --provider kubernetes"))
                        .ok()
                        .stdout,
                );
                for file in ["c.yaml", "live.yaml"] {
                    assert_eq!(
                        user.run(&format!("up {file} -y --no-wait --json"))
                            .ok()
                            .json()["changed"],
                        false,
                        "{path:?}"
                    );
                }
                assert_eq!(kube.get("rayclusters")["items"], before);
                user.run("down c.yaml -y")
                    .exits(1)
                    .says("was made by `kubectl`");
                user.run("down c.yaml -y --adopt").ok();
                seen += 1;
            }
            assert_eq!((seen, names(kube, "rayclusters")), (12, String::new()));

            // Text in a manifest is no reference to a variable or a secret of the user's.
            let mut odd =
                Kubernetes::cluster(json!({"env": {"A": "$${env:HOME} $${secret:KEY}"}}), 0);
            odd["available_node_types"]["head"]["max_workers"] = 1.into();
            user.describe(&odd);
            user.run("up c.yaml -y --no-wait").ok();
            user.sh("raylift import c --provider kubernetes >live.yaml && raylift up live.yaml -y --no-wait")
            .ok()
            .says("needed no change");
            assert!(
                kube.get("raycluster c")
                    .to_string()
                    .contains(r#""${env:HOME} ${secret:KEY}""#)
            );
        },
    );
}
