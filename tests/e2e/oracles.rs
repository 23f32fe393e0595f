//! raylift against the programs that it must agree with.

#[path = "../oracles/case.rs"]
mod case;

use std::path::PathBuf;

use raylift_core::config::Config;
use raylift_core::hash::ray_launch_hash;
use raylift_core::plan::{Action, plan};
use raylift_core::scale::Need as Wanted;
use raylift_core::yaml::Document;
use raylift_rig::{Need, checkout, skip, test};
use serde_json::{Value, json};

use crate::user;

/// Public cluster files, each with what Ray makes of it. They are not part of the repository.
pub(crate) fn corpus() -> Option<Vec<(PathBuf, Value)>> {
    let directory = checkout().join("../shared/corpus/ray");
    let Ok(expected) = std::fs::read(directory.join("expected.json")) else {
        skip("the corpus of cluster files in ../shared");
        return None;
    };
    let expected: Value = serde_json::from_slice(&expected).unwrap();
    Some(
        expected["files"]
            .as_object()
            .unwrap()
            .iter()
            .map(|(name, outcome)| (directory.join(name), outcome.clone()))
            .collect(),
    )
}

/// In the form of `expected.json`.
pub(crate) fn outline(config: &Config) -> Value {
    let limits = config.available_node_types.iter().map(|(name, found)| {
        (
            name.clone(),
            json!({"min_workers": found.min_workers, "max_workers": found.max_workers}),
        )
    });
    let head = &config.json()["available_node_types"][&config.head_node_type]["node_config"];
    json!({
        "valid": true,
        "cluster_name": config.cluster_name,
        "provider_type": config.provider_type(),
        "head_node_type": config.head_node_type,
        "max_workers": config.max_workers,
        "node_types": Value::Object(limits.collect()),
        "head_setup_commands": config.head_setup_commands.len(),
        "worker_setup_commands": config.worker_setup_commands.len(),
        "head_launch_hash": ray_launch_hash(head, &config.json()["auth"], |_| String::new()),
    })
}

#[test]
fn the_corpus_files_for_local_are_read_as_ray_reads_them() {
    let (Some(corpus), user) = (corpus(), user()) else {
        return;
    };
    let local: Vec<_> = corpus
        .iter()
        .filter(|(path, _)| path.to_string_lossy().contains("local-"))
        .collect();
    assert!(local.len() > 10);
    for (path, expected) in local {
        let report = user
            .run_args(&["validate", "--json", path.to_str().unwrap()])
            .json();
        let mut expected = expected.clone();
        // Its one worker is the head, which Ray counts twice.
        if path.ends_with("local-rllib-tutorial.yaml") {
            expected["max_workers"] = json!(0);
            expected["node_types"]["local.cluster.node"] =
                json!({"min_workers": 0, "max_workers": 0});
        }
        if expected["valid"] == true {
            assert_eq!(
                outline(&Config::try_from(report["config"].clone()).unwrap()),
                expected,
                "{path:?}"
            );
            continue;
        }
        let hints: Vec<_> = report["diagnostics"]
            .as_array()
            .unwrap()
            .iter()
            .map(|found| format!("{} {}", found["message"], found["hint"]))
            .collect();
        let advice = match path.file_name().unwrap().to_str().unwrap() {
            "local-llm-inference-2.yaml" => {
                assert_eq!(
                    report["config"]["max_workers"], 0,
                    "a head alone is understood"
                );
                continue;
            }
            "local-dibb.yaml" => "fill in this placeholder",
            "local-ray-tutorials.yaml" => "list each type by name under `available_node_types`",
            _ => "needs `provider`",
        };
        assert!(
            report["valid"] == false && hints.concat().contains(advice),
            "{path:?}: {hints:?}"
        );
    }
}

#[test]
fn scalars_and_launch_hashes_agree_with_the_installed_ray() {
    test(&[Need::Ray], || {
        let pieces = [
            "0", "1", "7", "9", "59", ".", "_", ":", "e", "E+", "e-", "x", "b", "-", "+", "yes",
            "No", "~", "é", "😀", "f",
        ];
        let mut random = fastrand::Rng::with_seed(3);
        let scalar = |_| {
            (0..random.usize(1..6))
                .map(|_| pieces[random.usize(..pieces.len())])
                .collect::<String>()
        };
        let documents: Vec<_> = (0..5000)
            .map(scalar)
            .map(|text| format!("k: {text}"))
            .collect();
        let user = user();
        user.write("documents.json", json!(documents).to_string());
        user.write(
            "oracle.py",
            "import json, yaml\nfrom ray.autoscaler._private.util import hash_launch_conf\ndef one(text):\n try: return hash_launch_conf(yaml.safe_load(text), {})\n \
             except Exception: return None\nprint(json.dumps([one(text) for text in json.load(open('documents.json'))]))",
        );
        let hashes = user.sh("python oracle.py").ok().json();
        let mut compared = 0;
        for (text, expected) in documents
            .iter()
            .zip(hashes.as_array().unwrap())
            .filter(|(_, hash)| hash.is_string())
        {
            let value = Document::parse(text.as_bytes()).unwrap().to_value();
            // JSON has no infinity, so a float that overflows stays text.
            if !value["k"].as_str().is_some_and(|text| {
                text.contains('.')
                    && text
                        .replace('_', "")
                        .parse::<f64>()
                        .is_ok_and(f64::is_infinite)
            }) {
                assert_eq!(
                    ray_launch_hash(&value, &json!({}), |_| String::new()),
                    *expected,
                    "{text} was read as {value}"
                );
                compared += 1;
            }
        }
        assert!(compared > 4000);
    });
}

#[test]
fn the_gcs_messages_match_rays_descriptors() {
    test(&[Need::Ray], || {
        let read = |file| crate::source(&format!("host/ray/src/{file}"));
        let source = (read("proto.rs") + &read("proto/autoscaler.rs")).replace("btree_map", "map");
        let mut declared = Vec::new();
        for message in source.split("pub struct ").skip(1) {
            for field in message.split("#[prost(").skip(1) {
                let word = |text: &str| {
                    text.split(|c: char| !c.is_alphanumeric() && c != '_')
                        .next()
                        .unwrap()
                        .to_owned()
                };
                let after = |marker: &str| word(field.split_once(marker).unwrap().1);
                let repeated =
                    field.starts_with("map") || field.lines().next().unwrap().contains("repeated");
                declared.push(format!(
                    "{}.{} {} {} {repeated}",
                    word(message),
                    after("pub "),
                    after("tag = \""),
                    word(field).replace("map", "message")
                ));
            }
        }
        let user = user();
        user.write(
            "oracle.py",
            "from ray.core.generated import autoscaler_pb2, common_pb2, gcs_pb2, gcs_service_pb2\nkinds = {3: 'int64', 5: 'int32', 8: 'bool', 9: 'string', 11: 'message', 12: 'bytes', 14: 'int32'}\n\
             for module in autoscaler_pb2, common_pb2, gcs_pb2, gcs_service_pb2:\n for message in module.DESCRIPTOR.message_types_by_name.values():\n  for f in message.fields:\n   \
             print(f'{message.name}.{f.name}', f.number, kinds.get(f.type), str(f.is_repeated).lower())",
        );
        let real = user.sh("python oracle.py").ok().stdout;
        assert!(declared.len() > 70);
        declared.iter().for_each(|field| {
            assert!(real.lines().any(|line| line == field), "Ray has no {field}")
        });
    });
}

#[test]
fn scaling_meets_all_that_rays_scheduler_meets_with_no_more_nodes() {
    test(&[Need::Ray], || {
        let script = checkout().join("tests/oracles/scheduler.py");
        let cases = user()
            .sh(&format!("python '{}' cases 500", script.display()))
            .ok()
            .json();
        let (mut ours, mut theirs, mut wrong) = (0, 0, Vec::new());
        for (seed, case) in cases.as_array().unwrap().iter().enumerate() {
            let ((desired, observed, demand), ray) = (case::situation(case), &case["ray"]);
            let plan = plan(&desired, &observed, Some(&demand));
            let launched = plan
                .steps
                .iter()
                .filter(|step| step.action == Action::Create)
                .count() as u64;
            let left_by_ray = |need| match need {
                Wanted::Request(index) => ray["requests"][index].as_u64().unwrap(),
                Wanted::Group(index) => ray["groups"]
                    .as_array()
                    .unwrap()
                    .contains(&json!(index))
                    .into(),
                Wanted::Floor => (ray["floor"] == true).into(),
            };
            if plan
                .unmet
                .iter()
                .any(|unmet| unmet.count > left_by_ray(unmet.need))
            {
                wrong.push(format!(
                    "case {seed} leaves {:?}, and Ray {ray}",
                    plan.unmet
                ));
            }
            if launched > ray["launched"].as_u64().unwrap() {
                wrong.push(format!(
                    "case {seed} launches {launched} and leaves {:?}, and Ray {ray}",
                    plan.unmet
                ));
            }
            (ours, theirs) = (ours + launched, theirs + ray["launched"].as_u64().unwrap());
        }
        assert!(wrong.is_empty(), "{}", wrong.join("\n"));
        assert!(
            theirs > 1000 && ours <= theirs,
            "raylift launches {ours} nodes, and Ray {theirs}"
        );
    });
}

#[test]
fn mounts_leave_out_what_rsync_leaves_out() {
    test(&[Need::Program("rsync")], || {
        let user = user();
        for file in [
            "a.py",
            "a.pyc",
            ".git/x",
            "src/.git/y",
            "src/a.py",
            "src/b/a.py",
            "src/b/c.log",
            "build/o",
            "src/build",
            "d/build/o",
            "d/k1",
            "d/kx",
            "é/ü",
        ] {
            user.write(&format!("data/{file}"), "");
        }
        user.write("data/src/.ignore", "# comment\n/a.py\n*.log\n!c.log\n");
        user.sh("mkdir bin && touch bin/ray && chmod +x bin/ray")
            .ok();
        for pattern in [
            "**/.git",
            "**/.git/**",
            "*.py?",
            "/a.py",
            "build/",
            "b/a.py",
            "/src/*",
            "src/**/a.py",
            "d/***",
            "k[0-9]",
            "k[!0-9]",
            "é",
        ] {
            user.describe(&json!({
                "provider": {"type": "localhost"}, "raylift": {"wait_for_ray": false}, "head_start_ray_commands": [],
                "file_mounts": {"~/copy": "data"}, "rsync_exclude": [pattern], "rsync_filter": [".ignore"],
            }));
            let ours = user.sh("PATH=$PWD/bin:$PATH raylift up c.yaml -y >/dev/null && raylift exec c.yaml 'cd copy; find . | sort' && raylift down c.yaml -y >/dev/null");
            let theirs = user.sh(&format!("rm -rf copy; rsync -a --exclude='{pattern}' --filter='dir-merge,- .ignore' data/ copy && cd copy && find . | sort"));
            assert_eq!(ours.ok().stdout, theirs.ok().stdout, "{pattern}");
        }
    });
}
