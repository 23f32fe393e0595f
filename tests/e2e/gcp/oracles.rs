//! The public GCP files, beside what Ray makes of them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use raylift_core::config::Config;
use raylift_rig::{Google, test};
use serde_json::{Value, json};

use super::{SLOW, down_leaves_nothing, start};
use crate::oracles::{corpus, outline};

fn files() -> Option<Vec<(PathBuf, Value)>> {
    let mut files = corpus()?;
    files.retain(|(path, expected)| {
        expected["provider_type"] == "gcp" || path.to_string_lossy().contains("/gcp-")
    });
    assert!(files.len() > 15);
    Some(files)
}

#[test]
fn the_corpus_files_merge_and_hash_as_in_ray() {
    let (Some(files), user) = (files(), crate::user()) else {
        return;
    };
    for (path, expected) in files {
        let report = user
            .run_args(&["validate", "--json", path.to_str().unwrap()])
            .json();
        let merged = Config::try_from(report["config"].clone())
            .ok()
            .filter(|_| report["valid"] == true);
        assert_eq!(
            merged.as_ref().map(outline),
            Some(expected).filter(|expected| expected["valid"] == true),
            "{path:?}: {}",
            report["diagnostics"]
        );
    }
}

/// By node type, without the differences that `docs/reference/providers/gcp.md` lists.
fn creates(google: &Google) -> BTreeMap<String, Value> {
    let is_create = |call: &Value| {
        call["method"] == "compute.instances.insert"
            || call["method"] == "tpu.projects.locations.nodes.create"
    };
    let outline = |mut call: Value| {
        call["query"]
            .as_object_mut()
            .unwrap()
            .retain(|key, _| !["alt", "requestId", "nodeId"].contains(&key.as_str()));
        let body = call["body"].as_object_mut().unwrap();
        body.shift_remove("name");
        for disk in body
            .get_mut("disks")
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten()
        {
            disk["initializeParams"]
                .as_object_mut()
                .map(|params| params.shift_remove("diskName"));
            disk["autoDelete"] = (disk["autoDelete"] != false).into();
        }
        let is_launchers = |key: &str| {
            key.starts_with("raylift-")
                || ["ray-node-name", "ray-node-status", "ray-launch-config"].contains(&key)
        };
        body["labels"]
            .as_object_mut()
            .unwrap()
            .retain(|key, _| !is_launchers(key));
        if let Some(Value::Array(parts)) = body.get("scheduling") {
            body["scheduling"] = Value::Object(
                parts
                    .iter()
                    .flat_map(|part| part.as_object().unwrap().clone())
                    .collect(),
            );
        }
        if let Some(Value::Object(scheduling)) = body.get_mut("scheduling") {
            scheduling.retain(|key, value| key != "onHostMaintenance" || value != "TERMINATE");
        }
        body.retain(|key, value| key != "scheduling" || *value != json!({}));
        let node_type = body["labels"]["ray-user-node-type"]
            .as_str()
            .unwrap()
            .to_owned();
        (
            node_type,
            json!([call["method"], call["values"], call["query"], call["body"]]),
        )
    };
    google
        .take_log()
        .into_iter()
        .filter(is_create)
        .map(outline)
        .collect()
}

#[test]
fn the_create_requests_are_those_of_rays_provider() {
    test(SLOW, || {
        let Some(files) = files() else { return };
        let (google, mut user, trivial) = start(1, 0);
        google.redirect_ray(&mut user);
        google.ask("edit_project", json!({"networks": ["default"]}));
        google.set(json!({"operation_time": 0, "page_size": 500, "unknown_fields": true}));
        // One is only a collection of YAML's scalars, and describes no machine.
        for (path, expected) in files.iter().filter(|(path, expected)| {
            expected["valid"] == true && !path.ends_with("synthetic-yaml11.yaml")
        }) {
            // Its machines are as the file has them, and only the head is let through.
            let file = user
                .run_args(&["validate", "--json", path.to_str().unwrap()])
                .json()["config"]
                .take();
            let mut cluster = trivial.clone();
            cluster["available_node_types"] = file["available_node_types"].clone();
            (cluster["head_node_type"], cluster["max_workers"]) =
                (expected["head_node_type"].clone(), json!(50));
            for (name, node_type) in cluster["available_node_types"].as_object_mut().unwrap() {
                let count = json!(u8::from(expected["head_node_type"] != *name));
                *node_type = json!({"node_config": node_type["node_config"], "resources": {}, "min_workers": count, "max_workers": count});
            }
            cluster["provider"]["availability_zone"] =
                file["provider"]["availability_zone"].clone();
            cluster["provider"]["region"] = file["provider"]["availability_zone"]
                .as_str()
                .unwrap()
                .rsplit_once('-')
                .unwrap()
                .0
                .into();
            user.describe(&cluster);
            google.set(json!({"quota": 0}));
            user.sh("python $PYTHONPATH/launch.py 1 c.yaml").ok();
            let rays = creates(&google);
            google.set(json!({"quota": 1}));
            let outcome = user.run("up c.yaml -y");
            assert_eq!(
                rays.len(),
                cluster["available_node_types"].as_object().unwrap().len()
            );
            assert_eq!(creates(&google), rays, "{path:?}: {}", outcome.stderr);
            down_leaves_nothing(&google, &user);
        }
    });
}
