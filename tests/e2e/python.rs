//! The Python package, from the checkout. `cargo xtask dist --check` tries the wheel.

use std::process::Command;

use raylift_rig::{Hosts, Need, Outcome, User, checkout, ray_venv, test};
use serde_json::{Value, json};

use crate::{example, user, user_without_ray};

const JUPYTER: &str = "RAYLIFT_TEST_JUPYTER";

/// Runs a script of `tests/python`, with an interpreter that has Ray if there is one.
pub(crate) fn script(user: &User, name: &str) -> Command {
    let mut command =
        user.program(ray_venv().map_or("python3".into(), |venv| venv.join("bin/python")));
    command
        .env("PYTHONPATH", checkout().join("python"))
        .env("PYTHONDONTWRITEBYTECODE", "1");
    command.arg(checkout().join("tests/python").join(name));
    command
}

fn read(user: &User, name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(user.path(name)).unwrap()).unwrap()
}

#[test]
fn errors_blocks_commands_interrupts_and_ray_s_signatures() {
    test(
        &[Need::Ray, Need::Program("rsync"), Need::Program("script")],
        || {
            let user = user();
            Outcome::of(&mut script(&user, "without_ray.py"))
                .ok()
                .says("Ran 14 tests")
                .never_says("Warning");
            assert_eq!(user.node_processes(), []);
        },
    );
}

#[test]
fn jobs_and_clients_work_on_the_calling_interpreter() {
    test(&[Need::Ray, Need::Program("rsync")], || {
        let types = json!({"head": {"resources": {"CPU": 1}}});
        let cluster = json!({"cluster_name": "c", "provider": {"type": "localhost"}, "available_node_types": types, "head_node_type": "head"});
        // The `ray` on PATH does nothing.
        Outcome::of(script(&user_without_ray(), "with_ray.py").arg(cluster.to_string())).ok();
    });
}

#[test]
fn jobs_and_clients_work_through_ssh() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let (hosts, user) = (Hosts::start(1), user());
        Outcome::of(script(&user, "with_ray.py").arg(hosts.ray_cluster("c").to_string())).ok();
        assert_eq!(
            std::fs::read_dir(user.path("raylift/state/clients"))
                .unwrap()
                .count(),
            0
        );
    });
}

#[test]
fn the_readme_s_block_runs() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let (hosts, user) = (Hosts::start(1), user());
        let readme = crate::source("README.md");
        user.write("block.py", crate::reference::blocks(&readme, "python")[0]);
        user.write("rack.yaml", hosts.ray_cluster("rack").to_string());
        let saves = "os.mkdir('results'); open('results/score', 'w').close()";
        user.write(
            "train.py",
            format!("{}{saves}", crate::source("examples/where.py")),
        );
        // The test's home has raylift's cache, which is too large to upload.
        user.write(".rayignore", "/raylift\n");
        Outcome::of(&mut script(&user, user.path("block.py").to_str().unwrap()))
            .ok()
            .says("tasks reported from 1");
        assert!(user.path("results/score").exists() && !hosts[0].is_claimed());
    });
}

/// What `for_ray_sdk.py` sees on two SSH hosts, with this in place of its import.
fn seen_with(import: &str) -> (Value, Value) {
    let (hosts, user) = (Hosts::start(2), user());
    let mut cluster = hosts.ray_cluster("c");
    cluster["initialization_commands"] = json!(["echo first"]);
    (cluster["setup_commands"], cluster["head_setup_commands"]) =
        (json!(["echo all"]), json!(["echo head"]));
    let text = crate::source("tests/python/for_ray_sdk.py");
    user.write(
        "script.py",
        text.replace("from ray.autoscaler import sdk", import),
    );
    let mut command = script(&user, user.path("script.py").to_str().unwrap());
    Outcome::of(
        command
            .arg(cluster.to_string())
            .env("RAY_USAGE_STATS_ENABLED", "0"),
    )
    .ok();
    assert!(
        hosts[0]
            .processes()
            .iter()
            .all(|line| !line.contains("gcs_server"))
    );
    (read(&user, "seen.json"), read(&user, "workers.json"))
}

fn expected() -> Value {
    let events = json!([
        ["up_started", null],
        ["cluster_booting_started", null],
        ["acquiring_new_head_node", null],
        ["head_node_acquired", null],
        ["ssh_control_acquired", null],
        ["run_initialization_cmd", null],
        ["run_initialization_cmd", "echo first"],
        ["run_setup_cmd", null],
        ["run_setup_cmd", "echo all"],
        ["run_setup_cmd", "echo head"],
        ["start_ray_runtime", null],
        ["start_ray_runtime_completed", null],
        ["cluster_booting_completed", null],
    ]);
    json!({
        "events": events, "keys": [["cluster_config", "event_name"], ["event_name", "head_node_id"]],
        "names": ["c", "c"], "user": "rig", "head": "10.88.0.11", "output": "b'hi'", "back": "TEXT",
    })
}

#[test]
fn a_script_for_ray_s_sdk_runs_with_its_import_changed() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        assert_eq!(
            seen_with("from raylift import sdk"),
            (expected(), json!(["10.88.0.12"]))
        );
    });
}

/// Ray lists no workers here, since only its head knows of them.
#[test]
fn ray_s_own_sdk_sees_the_same() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        assert_eq!(seen_with("from ray.autoscaler import sdk").0, expected());
    });
}

#[test]
fn the_example_notebook_runs_and_shows_tables() {
    test(&[Need::Full, Need::Ray, Need::Variable(JUPYTER)], || {
        let user = user();
        ["notebook.ipynb", "where.py"]
            .iter()
            .for_each(|name| user.write(&format!("work/{name}"), example(name)));
        let path = format!(
            "{}:{}",
            checkout().join("python").display(),
            std::env::var(JUPYTER).unwrap()
        );
        let mut command = script(&user, "run_notebook.py");
        Outcome::of(
            command
                .arg("notebook.ipynb")
                .env("PYTHONPATH", path)
                .current_dir(user.path("work")),
        )
        .ok()
        .says(r#">worker-1</td><td style="text-align: left">ready</td>"#)
        .says(r#">State</th><td style="text-align: left">ready</td>"#)
        .says("tasks reported from 2 nodes")
        .says("\n285\n");
        assert_eq!(user.node_processes(), []);
    });
}
