//! What other versions of raylift, and other programs, depend on. Each file of `tests/golden` pins one such thing.
//!
//! A deliberate addition rewrites them with `RAYLIFT_TEST_REWRITE=1`. A changed digest, tag or name would replace or
//! orphan the nodes of live clusters.

use raylift_rig::{User, checkout, until};
use serde_json::{Value, json};

use crate::{source, user, user_without_ray};

#[track_caller]
fn assert_golden(name: &str, actual: &Value) {
    let path = checkout().join("tests/golden").join(name);
    let actual = format!("{actual:#}\n");
    if std::env::var_os("RAYLIFT_TEST_REWRITE").is_some() {
        std::fs::write(&path, &actual).unwrap();
    }
    let expected = std::fs::read_to_string(&path).unwrap();
    let difference = expected
        .lines()
        .zip(actual.lines())
        .enumerate()
        .find(|(_, (old, new))| old != new);
    assert!(
        expected == actual,
        "`{}` differs; the first difference is {difference:?}",
        path.display()
    );
}

/// Reads a JSON file that raylift has stored, without the paths and the version of this run.
fn stored(user: &User, path: &str) -> Value {
    let root = user.runtime_dir().with_file_name("");
    let text = user.sh(&format!("cat {path}")).ok().stdout;
    let text = text
        .replace(root.to_str().unwrap(), "/ROOT/")
        .replace(checkout().to_str().unwrap(), "/CHECKOUT")
        .replace(env!("CARGO_PKG_VERSION"), "VERSION");
    serde_json::from_str(&text).unwrap()
}

/// Descriptions are prose, and may be reworded.
fn remove_prose(value: &mut Value) {
    match value {
        Value::Object(entries) => {
            entries.retain(|key, value| {
                !(["description", "summary"].contains(&key.as_str()) && value.is_string())
            });
            entries.values_mut().for_each(remove_prose);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_prose),
        _ => {}
    }
}

/// Schemas may gain optional fields, and the document may gain routes and schemas. Nothing else may differ.
fn assert_only_adds(old: &Value, new: &Value, path: &str) {
    let (Some(old_keys), Some(new_keys)) = (old.as_object(), new.as_object()) else {
        return assert_eq!(old, new, "at {path}");
    };
    let may_grow = ["/properties", "/paths", "/components/schemas"]
        .iter()
        .any(|ending| path.ends_with(ending));
    assert!(
        may_grow || old_keys.len() == new_keys.len(),
        "at {path}, {old} has become {new}"
    );
    old_keys
        .iter()
        .for_each(|(key, value)| assert_only_adds(value, &new[key], &format!("{path}/{key}")));
}

#[test]
fn the_openapi_document_keeps_its_routes_and_schemas() {
    let mut document = user().run("serve --openapi").ok().json();
    document["info"]["version"].take();
    remove_prose(&mut document);
    document.sort_all_objects();
    if std::env::var_os("RAYLIFT_TEST_REWRITE").is_some() {
        assert_golden("openapi.json", &document);
    }
    assert_only_adds(
        &serde_json::from_str(&source("tests/golden/openapi.json")).unwrap(),
        &document,
        "",
    );
}

#[test]
fn a_controllers_files_and_the_tags_of_machines_keep_their_form() {
    let user = user();
    let plugin = checkout().join("tests/fixtures/0.1.0/machines.wasm");
    user.run_args(&["plugin", "install", "--grant", plugin.to_str().unwrap()])
        .ok();
    user.describe(&json!({
        "cluster_name": "golden",
        "provider": {"type": "kept-machines"},
        "available_node_types": {
            "head": {"resources": {"CPU": 2}, "node_config": {}},
            "gpu worker": {"min_workers": 1, "max_workers": 3, "resources": {"GPU": 1}, "node_config": {}},
        },
        "head_node_type": "head",
        "setup_commands": ["echo set up"],
        "raylift": {"wait_for_ray": false, "autoscaler": "here", "autostop": {"action": "delete", "max_age_minutes": 600}},
    }));
    user.up();
    let directory = "raylift/state/controllers/kept-machines/golden";
    let notes = format!("{directory}/notes.json");
    until("the autoscaler is running", || {
        user.path(&notes).exists() && stored(&user, &notes)["trouble"].is_null()
    });

    let mut notes = stored(&user, &notes);
    assert!(notes["ends_at"].take().is_u64());
    assert_golden("notes.json", &notes);
    assert_golden(
        "order.json",
        &stored(&user, &format!("{directory}/order.json")),
    );
    assert_golden(
        "armed.json",
        &stored(&user, &format!("{directory}/armed.json")),
    );

    let database = rusqlite::Connection::open(user.path("raylift/state/raylift.db")).unwrap();
    let text = |query: &str| {
        database
            .query_row(query, [], |row| row.get::<_, String>(0))
            .unwrap()
    };
    assert_golden(
        "tags.json",
        &serde_json::from_str(&text("SELECT value FROM plugin_state WHERE key = 'world'")).unwrap(),
    );
    user.run("down c.yaml -y").ok();
}

#[test]
fn the_applied_config_and_the_digests_of_set_up_steps_keep_their_form() {
    let user = user_without_ray();
    user.write("project/main.py", "print(1)\n");
    user.describe(&json!({
        "cluster_name": "golden",
        "provider": {"type": "localhost"},
        "file_mounts": {"~/project": "project"},
        "initialization_commands": ["echo initialize"],
        "setup_commands": ["echo set up"],
        "head_start_ray_commands": ["setsid sleep 600 &"],
        "raylift": {"wait_for_ray": false, "autoscaler": "off"},
    }));
    user.up();
    let find = |name: &str| format!("$(find {} -name {name})", user.runtime_dir().display());
    let mut applied = stored(&user, &find("applied.json"));
    for key in ["by", "launched_by"] {
        assert!(applied[key].take().as_str().unwrap().contains('@'));
    }
    assert_golden("applied.json", &applied);

    let tags = stored(&user, &find("note"))["tags"].take();
    let is_digest = |key: &str| {
        ["launch", "files", "container", "setup", "start"]
            .iter()
            .any(|step| key.contains(step))
    };
    let digests = tags
        .as_object()
        .unwrap()
        .clone()
        .into_iter()
        .filter(|(key, _)| is_digest(key));
    assert_golden("step-digests.json", &Value::Object(digests.collect()));
    user.run("down c.yaml -y").ok();
}

/// A head may be running these scripts as another version sent them.
#[test]
fn the_scripts_that_two_versions_share_keep_their_code() {
    let path = |name: &str| {
        raylift_rig::sh(&format!(
            "cd '{}' && find host -name {name}",
            checkout().display()
        ))
    };
    let digest = |name: &str| {
        let script = source(path(name).trim());
        let code: Vec<_> = script
            .lines()
            .filter(|line| !line.trim_start().starts_with('#'))
            .collect();
        (
            name.to_owned(),
            json!(raylift_core::hash::sha256_hex(code.join("\n"))),
        )
    };
    assert_golden(
        "scripts.json",
        &Value::Object(
            ["controller.sh", "lease.sh"]
                .map(digest)
                .into_iter()
                .collect(),
        ),
    );
}
