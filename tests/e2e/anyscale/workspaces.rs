//! Whose a workspace is, its image, and the clusters that are no workspaces.

use raylift_rig::{Anyscale, test};
use serde_json::json;

use super::{QUICK, actions, only_cluster, start, up};

fn arrange(anyscale: &Anyscale, name: &str, kind: &str) {
    anyscale.ask(
        "arrange",
        json!({"name": name, "state": "Running", "kind": kind}),
    );
}

#[test]
fn a_workspace_that_raylift_did_not_make_is_changed_only_with_adopt() {
    test(QUICK, || {
        let (anyscale, user) = start();
        arrange(&anyscale, "c", "foreign");
        assert_eq!(user.up(), "");
        for words in ["down c -y", "stop c -y", "down c.yaml -y"] {
            user.run(words)
                .exits(1)
                .says("was not made by raylift")
                .says("--adopt");
        }
        up(&user, json!({"autosuspend_minutes": 5}), "")
            .exits(1)
            .says("--adopt");
        user.run("run c.yaml -y -- true")
            .exits(1)
            .says("`run` would remove it");
        assert_eq!(
            (actions(&anyscale), &only_cluster(&anyscale)["idle_timeout"]),
            (String::new(), &json!(45))
        );
        user.run("down c -y --adopt")
            .ok()
            .says("this deletes the files that are saved in it");
        assert_eq!(actions(&anyscale), "terminate delete");

        arrange(&anyscale, "c", "kuberay");
        user.run("status c.yaml").says("runs on KubeRay");
        (0..2).for_each(|_| arrange(&anyscale, "c", "own"));
        user.run("down c.yaml -y --adopt")
            .exits(1)
            .says("has 2 workspaces `c`");
        assert_eq!(actions(&anyscale), "terminate delete");
    });
}

#[test]
fn a_cluster_of_the_first_release_is_found_left_running_and_removed() {
    test(QUICK, || {
        let (anyscale, user) = start();
        for (name, kind) in [
            ("c", "foreign"),
            ("c", "bare"),
            ("mine", "own"),
            ("theirs", "foreign"),
            ("batch", "job"),
        ] {
            arrange(&anyscale, name, kind);
        }
        let listed = user.run("list --provider anyscale --json").ok().json();
        assert_eq!(
            Vec::from_iter(listed.as_array().unwrap().iter().map(|one| &one["name"])),
            ["mine", "c"]
        );
        assert_eq!(
            (user.up(), actions(&anyscale)),
            (String::new(), String::new())
        );
        user.run("job list c").ok();
        assert_eq!(
            user.run("status c.yaml -n batch --json").json()["state"],
            "absent"
        );
        user.run("down c -y").ok().never_says("files");
        assert_eq!(actions(&anyscale), "terminate delete");
        assert_eq!(anyscale.state()["clusters"].as_array().unwrap().len(), 4);
    });
}

#[test]
fn an_image_or_a_containerfile_is_registered_once_and_not_by_a_plan() {
    test(QUICK, || {
        let (anyscale, user) = start();
        let builds = || anyscale.state()["builds"].as_u64().unwrap();
        for file in [
            json!({"image_uri": "registry.test/a:1", "registry_login_secret": "login"}),
            json!({"containerfile": "FROM anyscale/ray:2.61.0\nRUN true\n"}),
            json!({"containerfile": "FROM ubuntu\n", "ray_version": "2.61.0"}),
        ] {
            let before = builds();
            up(&user, file.clone(), "--dry-run").ok();
            assert_eq!(builds(), before);
            up(&user, file, "--update").ok();
            assert_eq!(user.up(), "");
            user.sh("raylift import c --provider anyscale --set project=lab >c.yaml")
                .ok();
            assert_eq!(user.up(), "");
            user.run("down c -y").ok();
            user.up();
            assert_eq!(builds(), before + 1);
        }
        up(&user, json!({"containerfile": "./Containerfile"}), "")
            .exits(2)
            .says("and not its path");
        up(&user, json!({"image_uri": "a", "environment": "b"}), "")
            .exits(2)
            .says("keep one");
    });
}

#[test]
fn a_workspace_that_takes_the_name_while_down_asks_is_left_alone() {
    test(
        &[QUICK, &[raylift_rig::Need::Program("script")]].concat(),
        || {
            let (anyscale, user) = start();
            arrange(&anyscale, "c", "own");
            let answer = "until [ -e answer ]; do sleep 0.05; done; echo y";
            std::thread::scope(|scope| {
                let down = scope.spawn(|| {
                    user.sh(&format!(
                        "({answer}) | script -qefc 'raylift down c.yaml' screen"
                    ))
                });
                raylift_rig::until("it asks", || {
                    user.sh("grep -qs 'and delete its files' screen").status == Some(0)
                });
                anyscale.ask("reset", json!({}));
                arrange(&anyscale, "c", "foreign");
                user.write("answer", "");
                down.join().unwrap().exits(1).says("has been replaced");
            });
            assert_eq!(actions(&anyscale), "");
        },
    );
}
