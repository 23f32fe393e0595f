//! A cluster file that names its plugin, and `raylift.lock`.

use raylift_rig::User;
use serde_json::{Value, json};

use super::{Organisation, installed, with_registry};
use crate::fake::Cloud;

fn describe(user: &User, cloud: &Cloud, plugin: Value) {
    let mut cluster = cloud.cluster(1);
    (cluster["provider"]["token"], cluster["raylift"]) = (
        json!("token-of-ann"),
        json!({"plugin": plugin, "autoscaler": "off"}),
    );
    cluster["available_node_types"]["w"]["max_workers"] = json!(1);
    user.describe(&cluster);
}

fn lock(user: &User) -> String {
    std::fs::read_to_string(user.path("raylift.lock")).unwrap()
}

#[test]
fn a_lock_gives_every_colleague_the_same_bytes_also_offline() {
    with_registry(|| {
        let (mut organisation, cloud) = (Organisation::new(), Cloud::start());
        organisation.settings["plugins"] =
            serde_json::from_str::<Value>(&cloud.settings()).unwrap()["plugins"].take();
        let (ann, ci) = (organisation.colleague(), organisation.colleague());
        let first = organisation.publish("1.0.0");
        [&ann, &ci]
            .iter()
            .for_each(|user| describe(user, &cloud, json!({"version": "1"})));
        for command in ["up c.yaml -y", "validate c.yaml", "status c.yaml"] {
            ann.run(command).exits(2).says("raylift plugin install");
        }
        ann.run("plugin install c.yaml --locked")
            .exits(2)
            .says("has no pin");
        assert!(!ann.path("raylift/data/plugins").exists() && !ann.path("raylift.lock").exists());
        ann.run("plugin install c.yaml")
            .ok()
            .says("pinned `fake` 1.0.0");
        assert!(lock(&ann).contains(&first));

        let second = organisation.publish("1.1.0");
        organisation.publish("2.0.0");
        ci.write(
            "raylift.lock",
            format!("\u{feff}{}", lock(&ann).replace('\n', "\r\n")),
        );
        ci.run("plugin install fake").ok();
        assert_eq!(
            ci.run("plugin install c.yaml --locked --json").ok().json()["digest"],
            first
        );
        assert_eq!(installed(&ci), "2.0.0", "other files keep their version");
        assert_eq!(
            ann.run("plugin update c.yaml --json").ok().json()[0]["digest"],
            second
        );
        assert!(lock(&ann).contains(&second) && !lock(&ann).contains(&first));

        organisation.registry.stop();
        let before = lock(&ci);
        ci.run("plugin install c.yaml --locked").ok();
        ci.run("up c.yaml -y --locked").ok();
        for pulled in [lock(&ann), "<<<<<<< HEAD".into()] {
            ci.write("raylift.lock", pulled);
            ["default", "c.yaml"]
                .iter()
                .for_each(|cluster| assert_eq!(ci.status(cluster)["state"], "ready"));
        }
        ci.write("raylift.lock", &before);
        ci.write("raylift/config/settings.yaml", "limits: {memory_mib: 0}");
        ci.run("down default -y")
            .exits(1)
            .says("plugin `fake` 1.0.0");
        ci.sh("rm raylift/config/settings.yaml && raylift down default -y")
            .ok();
        describe(&ci, &cloud, json!({"version": "2"}));
        ci.run("up c.yaml -y --locked")
            .exits(2)
            .says("has no pin for `fake` 2");
        assert_eq!(lock(&ci), before);
        ci.write("raylift.lock", before.replace("digest", "digets"));
        ci.run("up c.yaml -y").exits(2).says("raylift.lock`, line");
    });
}

#[test]
fn a_cluster_file_installs_and_grants_only_when_its_user_agrees() {
    with_registry(|| {
        let (organisation, cloud, user) = (Organisation::new(), Cloud::start(), crate::user());
        let digest = organisation.publish("1.0.0");
        organisation.registry.log_in(&user);
        describe(
            &user,
            &cloud,
            json!({"source": "oci://127.0.0.1:5000/tools/fake"}),
        );
        let requests = || {
            std::fs::read_to_string(organisation.registry.keeper.path("registry.log"))
                .unwrap()
                .matches("/tags/list")
                .count()
        };
        user.run("up c.yaml -y").exits(2).says("not installed");
        assert_eq!(requests(), 0, "with nobody to ask, nothing is fetched");
        user.run("plugin install c.yaml -y")
            .exits(2)
            .says("pass `--grant`");
        let answer = |word: &str| {
            user.sh(&format!(
                "echo {word} | script -qec 'raylift up c.yaml -y' /dev/null"
            ))
        };
        answer("n")
            .exits(1)
            .says("or your variable `FAKE_TOKEN`")
            .says("Grant this, and install it?");
        assert!(!user.path("raylift/data/plugins").exists() && !user.path("raylift.lock").exists());
        answer("y").ok();
        assert!(lock(&user).contains(&digest));
        user.run("down c.yaml -y").ok();

        // The tag has moved, and the lock still leads to the first bytes.
        organisation.sign("1.0.0", "other");
        organisation
            .publisher
            .sh("echo {} >system.yaml && raylift plugin push f.wasm oci://127.0.0.1:5000/tools/fake --replace")
            .ok();
        user.run("plugin remove fake").ok();
        assert_eq!(
            user.run("plugin install c.yaml --locked --grant --json")
                .ok()
                .json()["digest"],
            digest
        );

        // The organisation has approved the name, and this is not its plugin.
        let approving = crate::user();
        approving.write(
            "system.yaml",
            json!({"plugins": organisation.settings["plugins"]}).to_string(),
        );
        approving.write("f.wasm", crate::component("fake"));
        describe(&approving, &cloud, json!({"source": "f.wasm"}));
        approving
            .run("plugin install c.yaml")
            .exits(2)
            .says("pass `--grant`");
        describe(
            &approving,
            &cloud,
            json!({"source": "ftp://a/b", "version": "newest"}),
        );
        approving
            .run("validate c.yaml")
            .exits(2)
            .says("not `ftp://`")
            .says("is not a version");
    });
}

#[test]
fn one_files_plugin_gets_neither_the_grants_nor_the_clusters_of_anothers() {
    with_registry(|| {
        let (mut organisation, cloud) = (Organisation::new(), Cloud::start());
        organisation.publish("1.0.0");
        organisation.settings["signing_keys"] = json!([]);
        let user = organisation.colleague();
        user.run("plugin install fake").ok();
        user.write(
            "x.wasm",
            crate::variant("fake", &json!({"version": "1.9.0"})),
        );
        describe(&user, &cloud, json!({"source": "x.wasm"}));
        user.run("plugin install c.yaml -y")
            .exits(2)
            .says("pass `--grant`");
        user.run("plugin install c.yaml --grant").ok();
        user.run("plugin inspect fake").ok().says("x.wasm");
        describe(&user, &cloud, json!({"version": "1"}));
        user.run("status c.yaml")
            .exits(1)
            .says("plugin `fake` 1.0.0");
        for command in ["validate", "render"] {
            user.run(&format!("{command} c.yaml --locked"))
                .exits(2)
                .says("has no pin");
        }
    });
}

#[test]
fn a_key_is_rotated_under_a_running_cluster() {
    with_registry(|| {
        let (mut organisation, cloud) = (Organisation::new(), Cloud::start());
        organisation.settings["plugins"] =
            serde_json::from_str::<Value>(&cloud.settings()).unwrap()["plugins"].take();
        organisation.publish("1.0.0");
        let (user, publisher) = (organisation.colleague(), &organisation.publisher);
        describe(&user, &cloud, json!({"version": "1"}));
        user.sh("raylift plugin install c.yaml && raylift up c.yaml -y")
            .ok();
        publisher
            .sh("raylift plugin sign f.wasm --key other && raylift plugin push f.wasm --replace")
            .ok();
        organisation.settings["signing_keys"] = json!([publisher.sh("cat other.pub").stdout]);
        organisation.enrol(&user);
        user.run("status default")
            .exits(1)
            .says("raylift plugin update");
        user.run("plugin update").ok().says("its new signatures");
        user.run("down default -y").ok();
        user.sh("raylift plugin update c.yaml && raylift validate c.yaml --locked")
            .ok();
    });
}
