//! What happens to a cluster while `up` waits for a build or a start.

use std::io::{BufRead, BufReader};

use raylift_rig::{Outcome, User, signal, test};
use serde_json::{Value, json};

use super::{QUICK, actions, arrange, describe, only_cluster, person, start, up};

/// Runs `up`, and does `meanwhile` with its process id once it has shown these words.
fn during(user: &User, provider: Value, words: &str, meanwhile: impl FnOnce(u32)) -> Outcome {
    describe(user, provider);
    let mut child = user.spawn("up c.yaml -y --update --events-fd 1");
    let mut events = BufReader::new(child.stdout.take().unwrap())
        .lines()
        .map_while(Result::ok);
    assert!(events.any(|event| event.contains(words)));
    meanwhile(child.id());
    events.for_each(drop);
    child.wait_with_output().unwrap().into()
}

fn needing(package: &str) -> Value {
    json!({"environment": {"base_image": "anyscale/ray:2.9.0-py39", "python": {"pip_packages": [package]}}})
}

#[test]
fn a_build_ends_no_new_job_and_brings_no_removed_cluster_back() {
    test(QUICK, || {
        let (anyscale, user) = start();
        arrange(&anyscale, "Running");
        let mut failing = needing("a");
        (
            failing["environment"]["post_build_cmds"],
            failing["autosuspend_minutes"],
        ) = (json!(["false"]), "off".into());
        let before = only_cluster(&anyscale);
        up(&user, failing, "--update").exits(1).says("build");
        assert_eq!(only_cluster(&anyscale), before);

        let build = |package, meanwhile: &dyn Fn()| {
            anyscale.set(json!({"build_time": 600}));
            during(&user, needing(package), "the build of", |_| {
                meanwhile();
                anyscale.set(json!({"build_time": 0}));
            })
        };
        build("b", &|| {
            drop(anyscale.ask("add_job", json!({"entrypoint": "train"})))
        })
        .exits(1)
        .says("would end 1");
        assert_eq!(actions(&anyscale), "");

        anyscale.ask("reset", json!({}));
        arrange(&anyscale, "Running");
        build("c", &|| {
            drop(person(&anyscale, "first").run("down c.yaml -y").ok())
        })
        .exits(1)
        .says("stopped or removed");
        assert_eq!(anyscale.state()["clusters"], json!([]));
    });
}

#[test]
fn down_stop_and_start_wait_for_an_up_on_the_same_machine() {
    test(QUICK, || {
        let (anyscale, user) = start();
        for command in ["stop", "start", "down"] {
            anyscale.ask("reset", json!({}));
            arrange(&anyscale, "Running");
            anyscale.set(json!({"build_time": 600}));
            during(&user, needing(command), "the build of", |up| {
                let mut second = user.spawn(&format!("{command} c.yaml -y --events-fd 1"));
                let first = BufReader::new(second.stdout.take().unwrap())
                    .lines()
                    .next()
                    .unwrap()
                    .unwrap();
                assert!(
                    first.contains("waiting") && actions(&anyscale).is_empty(),
                    "{command}: {first}"
                );
                second.kill().and_then(|()| second.wait()).unwrap();
                signal(up, "KILL");
            });
        }
    });
}

#[test]
fn stop_reaches_a_start_that_does_not_show_yet() {
    test(QUICK, || {
        let (anyscale, user) = start();
        arrange(&anyscale, "Terminated");
        anyscale.set(json!({"notice_time": 3}));
        during(&user, json!({}), "asking Anyscale to start", |process| {
            signal(process, "INT")
        })
        .exits(130);
        user.run("stop c -y").ok().says("is stopped");
        assert_eq!(actions(&anyscale), "start terminate");
    });
}
