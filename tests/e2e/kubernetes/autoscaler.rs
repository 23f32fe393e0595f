//! What `render` prints, as Ray's own autoscaler for KubeRay reads it.

use raylift_core::yaml;
use raylift_rig::{Kubernetes, Need, Outcome, User, checkout, ray_venv};
use serde_json::{Value, json};

fn as_ray_reads(user: &User, clusters: &[Value]) -> Vec<Value> {
    user.write("clusters.json", json!(clusters).to_string());
    let mut python = user.program(ray_venv().unwrap().join("bin/python"));
    python
        .arg("-B")
        .arg(checkout().join("tests/oracles/kuberay_autoscaler.py"))
        .arg("clusters.json");
    serde_json::from_str(&Outcome::of(&mut python).ok().stdout).unwrap()
}

fn render(user: &User, file: &str) -> Value {
    user.run_args(&["render", file, "--json"]).ok().json()[0].take()
}

#[test]
fn it_finds_the_resources_and_bounds_of_the_file() {
    raylift_rig::test(&[Need::Ray], || {
        let user = crate::user();
        let mut file = Kubernetes::cluster(json!({}), 1);
        file["available_node_types"]["gpu"] = json!({
            "resources": {"CPU": 4, "GPU": 2, "x": 3}, "labels": {"zone": "a"}, "idle_timeout_s": 90, "max_workers": 5,
            "node_config": {"hosts": 2},
        });
        user.describe(&file);
        let example = checkout()
            .join("examples/kubernetes.yaml")
            .display()
            .to_string();
        let own = render(&user, "c.yaml");
        assert_eq!(own["spec"]["autoscalerOptions"]["version"], "v2");
        let found = as_ray_reads(&user, &[render(&user, &example), own]);
        let summary = |one: &Value| {
            json!([
                one["min_workers"],
                one["max_workers"],
                one["resources"],
                one["labels"],
                one["idle_timeout_s"]
            ])
        };
        assert_eq!(
            [
                &found[0]["headgroup"],
                &found[0]["worker"],
                &found[1]["w"],
                &found[1]["gpu"]
            ]
            .map(summary),
            [
                json!([0, 0, {"CPU": 0, "memory": 8_u64 << 30}, {}, null]),
                json!([1, 4, {"CPU": 4, "memory": 16_u64 << 30}, {}, null]),
                json!([1, 1, {"CPU": 1}, {}, null]),
                json!([0, 10, {"CPU": 4, "GPU": 2, "x": 3}, {"zone": "a"}, 90.0]),
            ]
        );
    });
}

#[test]
fn it_finds_the_same_in_an_imported_sample_as_in_the_sample() {
    raylift_rig::test(&[Need::Ray, Need::Shared("corpus/kuberay")], || {
        let (user, mut clusters) = (crate::user(), Vec::new());
        for entry in std::fs::read_dir(checkout().join("../shared/corpus/kuberay")).unwrap() {
            let path = entry.unwrap().path();
            if path.extension().unwrap() == "yaml" {
                let sample = yaml::documents(&std::fs::read(&path).unwrap())
                    .unwrap()
                    .into_iter();
                clusters.extend(sample.filter(|one| one["kind"] == "RayCluster"));
                user.write(
                    "c.yaml",
                    user.run_args(&["import", path.to_str().unwrap()])
                        .ok()
                        .stdout,
                );
                clusters.push(render(&user, "c.yaml"));
            }
        }
        // The parser needs the list, which a sample with no autoscaler may lack.
        for cluster in clusters
            .iter_mut()
            .filter(|one| one["spec"]["enableInTreeAutoscaling"] != true)
        {
            cluster["spec"]
                .as_object_mut()
                .unwrap()
                .entry("workerGroupSpecs")
                .or_insert(json!([]));
        }
        let found = as_ray_reads(&user, &clusters);
        assert_eq!(found.len(), 24);
        for (pair, cluster) in found.chunks(2).zip(clusters.iter().step_by(2)) {
            assert!(
                pair[0].is_object() && pair[0] == pair[1],
                "{}: {pair:?}",
                cluster["metadata"]["name"]
            );
        }
    });
}

#[test]
fn what_would_crash_it_is_refused() {
    let user = crate::user();
    let (cpu, scales) = (
        json!({"resources": {"CPU": 1}}),
        json!({"resources": {"CPU": 1}, "max_workers": 2}),
    );
    for (types, provider, words) in [
        (
            json!({"head": cpu, "w": {"resources": {"GPU": 1}, "max_workers": 2}}),
            json!({}),
            "how many CPUs `w` has",
        ),
        (
            json!({"head": {}, "w": scales}),
            json!({}),
            "how many CPUs `head` has",
        ),
        (
            json!({"head": cpu}),
            json!({"autoscaling": true}),
            "needs a worker type",
        ),
        (
            json!({"head": cpu, "headgroup": scales}),
            json!({}),
            "would take this worker type for the head",
        ),
        (
            json!({"head": {"resources": {"CPU": 0.5}}}),
            json!({}),
            "CPU",
        ),
        (
            json!({"head": cpu, "w": {"idle_timeout_s": 5}}),
            json!({}),
            "no autoscaler",
        ),
        (
            json!({"head": cpu, "ray.worker": cpu}),
            json!({"queue": {"name": "q"}}),
            "a dot in its name",
        ),
    ] {
        let mut file = Kubernetes::cluster(provider, 1);
        file["available_node_types"] = types;
        user.describe(&file);
        user.run("validate c.yaml").exits(2).says(words);
    }
    user.write(
        "c.yaml",
        "{cluster_name: c, max_workers: 3, provider: {type: kubernetes, image: ray}}",
    );
    user.run("validate c.yaml")
        .exits(2)
        .says("how many CPUs a node has");
}
