//! Runs that outlive their clusters, and heads that lose their Ray. Those on a cloud are with that cloud's tests.

mod fake_cloud;
pub(crate) mod ray;
mod restart;

use std::time::Duration;

use raylift_rig::{User, signal, until};
use serde_json::Value;

/// Starts a detached run of `c.yaml`, and returns its id.
#[track_caller]
pub(crate) fn detach(user: &User, flags: &str, command: &str) -> String {
    let words = "run c.yaml -y --detach --json"
        .split(' ')
        .chain(flags.split_whitespace());
    let run = user
        .run_args(&words.chain(["--", command]).collect::<Vec<_>>())
        .ok()
        .json();
    run["id"].as_str().unwrap().to_owned()
}

#[track_caller]
pub(crate) fn status(user: &User, id: &str) -> Value {
    user.run(&format!("runs status {id} --json")).ok().json()
}

/// The outcome of each attempt that has one.
pub(crate) fn outcomes(run: &Value) -> Vec<&str> {
    let attempts = run["attempts"].as_array().unwrap().iter();
    attempts
        .filter_map(|attempt| attempt["outcome"].as_str())
        .collect()
}

#[track_caller]
pub(crate) fn until_logged(user: &User, id: &str, text: &str) {
    until(&format!("the log has `{text}`"), || {
        std::thread::sleep(Duration::from_millis(500));
        let run = status(user, id);
        assert!(
            run["ended"].is_null(),
            "{run}\n{}",
            user.run(&format!("runs logs {id}")).stdout
        );
        user.run(&format!("runs logs {id}")).stdout.contains(text)
    });
}

fn watchers(user: &User, id: &str) -> Vec<u32> {
    // A minimal system has no `pgrep`.
    let search = format!(
        "cd /proc; grep -lsz '^__watch$' [0-9]*/cmdline | xargs -r grep -lsz '^{id}$' | cut -d/ -f1"
    );
    let found = user.sh(&search).stdout;
    found.lines().map(|pid| pid.parse().unwrap()).collect()
}

/// As if the laptop were switched off. The next command switches it on.
pub(crate) fn kill_watcher(user: &User, id: &str) {
    until("it has one watcher", || watchers(user, id).len() == 1);
    signal(watchers(user, id)[0], "KILL");
    until("it has none", || watchers(user, id).is_empty());
}
