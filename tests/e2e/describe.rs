//! What an installed copy offers: its schema, whole configs, manual pages and the demo.

use std::path::PathBuf;

use raylift_rig::{Need, Outcome, User, checkout, test};

use crate::python::script;
use crate::user;

const SCHEMA: &str = "docs/cluster.schema.json";

fn refused(user: &User, files: &[PathBuf]) -> String {
    Outcome::of(
        script(user, "check_schema.py")
            .arg(checkout().join(SCHEMA))
            .args(files),
    )
    .ok()
    .stdout
}

/// Those under a directory that raylift accepts.
fn valid_files(user: &User, directory: &str) -> Vec<PathBuf> {
    let found = user
        .sh(&format!(
            "find '{}' -name '*.yaml'",
            checkout().join(directory).display()
        ))
        .ok()
        .stdout;
    found
        .lines()
        .filter(|path| user.run_args(&["validate", path]).status == Some(0))
        .map(PathBuf::from)
        .collect()
}

#[test]
fn the_published_schema_knows_the_providers() {
    test(&[Need::Ray], || {
        let user = user();
        let mut files = valid_files(&user, "examples");
        assert_eq!(files.len(), 9);
        for (name, text) in [
            (
                "loose",
                "provider:\n  type: localhost\n  dashboard_port: ${env:P}\nraylift: {autoscaler: off}\nsetup_commands:",
            ),
            (
                "private",
                "provider: {type: acme, any: 1}\navailable_node_types: {a: , b: {node_config: }}",
            ),
            ("top", "provider: {type: localhost}\nmax_workers: many"),
            (
                "section",
                "provider: {type: kubernetes, queue: {nam: a, name: b}}",
            ),
            (
                "node",
                "provider: {type: localhost}\navailable_node_types: {a: {node_config: {env: 1}}}",
            ),
        ] {
            user.write(name, text);
            files.push(user.path(name));
        }
        let wrong = "top $.max_workers\nsection $.provider.queue\nnode $.available_node_types.a.node_config.env\n";
        assert_eq!(refused(&user, &files), wrong);
    });
}

#[test]
fn real_files_fit_the_schema_and_mean_the_same_when_filled_in() {
    test(&[Need::Full, Need::Ray, Need::Shared("corpus")], || {
        let user = user();
        let files = valid_files(&user, "../shared/corpus");
        assert!(files.len() >= 10, "{files:?}");
        assert_eq!(refused(&user, &files), "");
        for file in files.iter().map(|path| path.to_str().unwrap()) {
            user.write("whole.yaml", user.run_args(&["config", file]).ok().stdout);
            let merged =
                |file| user.run_args(&["validate", file, "--json"]).ok().json()["config"].take();
            assert_eq!(merged("whole.yaml"), merged(file), "{file}");
        }
    });
}

#[test]
fn each_command_has_a_manual_page() {
    let user = user();
    user.run("man pages").ok();
    user.sh("cat pages/raylift-up.1 pages/raylift-job-submit.1")
        .ok()
        .says(r"\-\-dry\-run")
        .says(r"\-\-working\-dir");
}

#[test]
fn the_demo_runs_the_main_job_and_leaves_nothing() {
    test(&[Need::Full, Need::Ray], || {
        let user = user();
        user.run("demo").ok().says("tasks reported from 3 nodes");
        assert_eq!(
            (user.node_processes(), user.run("list --json").stdout.trim()),
            (Vec::new(), "[]")
        );
    });
}
