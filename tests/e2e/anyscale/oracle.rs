//! Anyscale's own client judges what raylift has made, and raylift what the client has made.

use raylift_rig::{Anyscale, Need, Outcome, User, test};
use serde_json::{Value, json};

use super::{actions, describe, only_cluster, start, up};

const NEEDS: &[Need] = &[
    Need::Full,
    Need::Namespaces,
    Anyscale::NEED,
    Anyscale::NEED_CLIENT,
];
const CONTAINERFILE: &str = "FROM anyscale/ray:2.61.0\nRUN pip install torch\n";

fn client(user: &User, words: &str) -> Outcome {
    Outcome::from(Anyscale::client(user, words).output().unwrap()).ok()
}

fn shown(user: &User) -> Value {
    client(user, "get --name c --project lab -v -o json").json()
}

#[test]
fn the_client_shows_what_raylift_has_made_and_changed() {
    test(NEEDS, || {
        let (anyscale, user) = start();
        let file = json!({"image_uri": "registry.test/a/b:1", "compute": "small", "autosuspend_minutes": 30});
        up(&user, file, "").ok();
        let made = shown(&user);
        let facts = |shown: &Value| {
            let config = &shown["config"];
            json!([
                shown["state"],
                config["image_uri"],
                config["compute_config"],
                config["idle_termination_minutes"]
            ])
        };
        assert_eq!(
            facts(&made),
            json!(["RUNNING", "registry.test/a/b:1", "small:2", 30]),
            "{made}"
        );

        up(
            &user,
            json!({"image_uri": "anyscale/image/base:1", "compute": "large"}),
            "--update",
        )
        .ok();
        user.run("stop c -y").ok();
        assert_eq!(
            facts(&shown(&user)),
            json!(["TERMINATED", "anyscale/image/base:1", "large:1", 30])
        );
        assert_eq!(actions(&anyscale), "create start terminate start terminate");
    });
}

#[test]
fn raylift_finds_nothing_to_change_in_what_the_client_has_made() {
    test(NEEDS, || {
        let (anyscale, user) = start();
        let workers = json!([{"instance_type": "g5.xlarge", "min_nodes": 1, "market_type": "PREFER_SPOT", "resources": {"GPU": 1, "x": 2}}]);
        let inline = json!({"head_node": {"instance_type": "m5.large"}, "worker_nodes": workers, "max_resources": {"CPU": 64}});
        user.write("Containerfile", CONTAINERFILE);
        anyscale.set(json!({"build_time": 0, "start_time": 0}));
        for mut file in [
            json!({"image_uri": "registry.test/a/b:1", "ray_version": "2.61.0", "compute_config": inline}),
            json!({"containerfile": "Containerfile", "compute_config": "small:1", "idle_termination_minutes": 10}),
        ] {
            anyscale.ask("reset", json!({}));
            (file["name"], file["project"], file["cloud"]) =
                ("c".into(), "lab".into(), "main".into());
            user.write("workspace.yaml", file.to_string());
            client(&user, "create -f workspace.yaml");
            client(&user, "start --name c --project lab");
            raylift_rig::until("it runs", || only_cluster(&anyscale)["state"] == "Running");

            let mut equal = user
                .run("import workspace.yaml --provider anyscale --json")
                .ok()
                .json()["config"]
                .take();
            if file["containerfile"].is_string() {
                equal["provider"]["containerfile"] = CONTAINERFILE.into();
            }
            user.describe(&equal);
            assert_eq!(user.up(), "", "{equal}");
            user.sh("raylift import c --provider anyscale --set project=lab >c.yaml")
                .ok();
            assert_eq!(user.up(), "");
            describe(&user, json!({"environment": "base"}));
            user.run("up c.yaml -y --update")
                .exits(1)
                .says("was not made by raylift");
            user.run("down c -y --adopt").ok();
            assert_eq!(actions(&anyscale), "create start terminate delete");
        }
    });
}
