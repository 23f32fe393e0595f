//! Publishing a plugin, and installing it from where it is published.

mod lock;
mod refusals;
pub(crate) mod routes;

use raylift_rig::{Hosts, Need, Registry, User, test, until};
use serde_json::{Value, json};

use crate::user;

/// A real registry, and a publisher whose key its users' settings require.
struct Organisation {
    registry: Registry,
    publisher: User,
    settings: Value,
}

impl Organisation {
    fn on(registry: Registry) -> Self {
        let publisher = user();
        let key = publisher
            .sh("for key in key other; do ssh-keygen -qt ed25519 -N '' -f $key; done; cat key.pub")
            .ok()
            .stdout;
        let allow = json!({"http": ["${config:provider.url}"], "credentials": {"api": ["https://api.test"]}});
        let settings = json!({"registry": format!("{}/tools", registry.host), "signing_keys": [key], "plugins": {"fake": {"allow": allow}}});
        let organisation = Self {
            registry,
            publisher,
            settings,
        };
        organisation.enrol(&organisation.publisher);
        organisation
    }

    fn new() -> Self {
        Self::on(Registry::start(user()))
    }

    fn enrol(&self, user: &User) {
        self.registry.log_in(user);
        user.write("system.yaml", self.settings.to_string());
    }

    fn colleague(&self) -> User {
        let user = user();
        self.enrol(&user);
        user
    }

    /// Leaves it as the publisher's `f.wasm`, and gives its digest.
    fn sign(&self, version: &str, key: &str) -> String {
        self.publisher.write(
            "f.wasm",
            crate::variant("fake", &json!({"version": version})),
        );
        self.publisher
            .run(&format!("plugin sign f.wasm --key {key} --json"))
            .ok()
            .json()["digest"]
            .as_str()
            .unwrap()
            .into()
    }

    fn publish(&self, version: &str) -> String {
        let digest = self.sign(version, "key");
        self.publisher.run("plugin push f.wasm").ok().says(&digest);
        digest
    }
}

/// The test plugin must be built before the network is gone.
fn with_registry(body: impl FnOnce()) {
    crate::component("fake");
    test(&Registry::NEEDS, body);
}

/// The version that cluster files get where they ask for none.
fn installed(user: &User) -> String {
    user.run("plugin inspect fake --json").ok().json()["version"]
        .as_str()
        .unwrap()
        .into()
}

#[test]
fn the_page_works_word_for_word() {
    test(
        &[&[Need::Full, Need::Hosts, Need::Ray][..], &Registry::NEEDS].concat(),
        || {
            let (hosts, registry, url) = (
                Hosts::start(2),
                Registry::start(user()),
                "http://10.88.0.1:8700",
            );
            let addresses = hosts
                .iter()
                .map(|host| &*host.ip)
                .collect::<Vec<_>>()
                .join(" ");
            let [mut publisher, colleague] =
                [(); 2].map(|()| crate::providers::author(&addresses, url));
            publisher
                .variables
                .push(("REGISTRY".into(), registry.host.clone()));
            let page = crate::source("docs/guides/ship-a-provider.md");
            let follow = |user: &User, title: &str| {
                let section = page
                    .split("\n## ")
                    .find(|section| section.starts_with(title))
                    .unwrap();
                let script: String = section
                    .split("```sh\n")
                    .skip(1)
                    .map(|block| block.split("```").next().unwrap())
                    .collect();
                registry.log_in(user);
                user.sh(&format!("set -e; cd acme\n{script}")).ok()
            };
            publisher
                .sh("raylift plugin new acme && cd acme && raylift plugin build")
                .ok();
            publisher.sh("cd acme; SERVICE_TOKEN=hunter2 python3 service.py $SERVICE_URL $HOSTS &>service.log &").ok();
            until("the service listens", || {
                std::net::TcpStream::connect("10.88.0.1:8700").is_ok()
            });
            let hand_over = |from: &str, user: &User, to: &str| {
                user.write(to, std::fs::read(publisher.path(from)).unwrap())
            };

            follow(&publisher, "1.");
            [&publisher, &colleague]
                .iter()
                .for_each(|user| hand_over("acme/settings.yaml", user, "system.yaml"));
            follow(&publisher, "2.")
                .says("is published at oci://127.0.0.1:5000/raylift/acme:0.1.0");
            follow(&publisher, "3.").says("pinned `acme` 0.1.0");
            ["acme/cluster.yaml", "acme/raylift.lock"]
                .iter()
                .for_each(|file| hand_over(file, &colleague, file));
            colleague
                .run_with_input(&["secret", "set", "SERVICE_TOKEN"], "hunter2")
                .ok();
            follow(&colleague, "4.")
                .says("approved by your organisation")
                .says("the task ran on host2")
                .says("cluster `trial` is removed");
            assert!(!colleague.has_stored(Registry::PASSWORD));
            assert!(
                hosts
                    .iter()
                    .all(|host| !host.processes().concat().contains("ray"))
            );
        },
    );
}

#[test]
fn a_colleague_installs_by_name_with_no_question_and_updates() {
    with_registry(|| {
        let organisation = Organisation::new();
        let (publisher, user) = (&organisation.publisher, organisation.colleague());
        user.run("plugin install fake").exits(1).says("404");
        let digest = organisation.publish("1.0.0");
        publisher
            .run("plugin push f.wasm")
            .ok()
            .says("published already");
        organisation.publish("2.0.0-rc.1");
        let found = user.run("plugin install fake --json").ok().json();
        assert_eq!(
            (&found["digest"], &found["source"]),
            (&json!(digest), &json!("oci://127.0.0.1:5000/tools/fake"))
        );
        let granted = found["powers"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|power| power["granted"] == true);
        let granted: Vec<_> = granted
            .map(|power| power["power"].as_str().unwrap())
            .collect();
        assert_eq!(
            granted,
            [
                "http:${config:provider.url}",
                "credential:api=https://api.test"
            ],
            "only what the settings give"
        );

        user.run("plugin update").ok().says("1.0.0 is the newest");
        organisation.publish("1.1.0");
        user.run("plugin update")
            .ok()
            .says("1.0.0 is updated to 1.1.0");
        user.run("plugin install fake@1.0")
            .exits(2)
            .says("--replace");
        user.run("plugin install fake@3")
            .exits(1)
            .says("no version that fits `3`")
            .says("`1.1.0`");
        assert_eq!(installed(&user), "1.1.0");
        assert_eq!(
            user.run("plugin versions fake").ok().stdout,
            "2.0.0-rc.1\n1.1.0\n1.0.0\n"
        );
        let inspected = user
            .run("plugin inspect oci://127.0.0.1:5000/tools/fake:1.0.0")
            .ok();
        inspected
            .says("`fake` 1.0.0")
            .says("provider.zone (string, required)");

        // The same layout as other tools for Wasm read.
        let link = "registry/docker/registry/v2/repositories/tools/fake/_manifests/tags/1.0.0/current/link";
        let read = |digest: &str| {
            serde_json::from_slice::<Value>(
                &std::fs::read(organisation.registry.blob(digest)).unwrap(),
            )
            .unwrap()
        };
        let manifest_digest =
            std::fs::read_to_string(organisation.registry.keeper.path(link)).unwrap();
        let manifest = read(&manifest_digest);
        assert_eq!(
            manifest["config"]["mediaType"],
            "application/vnd.wasm.config.v0+json"
        );
        assert_eq!(
            (
                &manifest["layers"][0]["mediaType"],
                &manifest["layers"][0]["digest"]
            ),
            (&json!("application/wasm"), &json!(digest))
        );
        let config = read(manifest["config"]["digest"].as_str().unwrap());
        assert_eq!(
            (&config["os"], &config["layerDigests"]),
            (&json!("wasip2"), &json!([digest]))
        );
        assert!(
            config["component"]["exports"]
                .to_string()
                .contains("raylift:provider/machines@")
        );

        let outsider = crate::user();
        let place = format!("oci://127.0.0.1:5000/tools/fake@{manifest_digest}");
        outsider
            .run(&format!("plugin install {place}"))
            .exits(1)
            .says("401")
            .says("docker login 127.0.0.1:5000");
        organisation.registry.log_in(&outsider);
        outsider
            .run(&format!("plugin install {place}"))
            .exits(2)
            .says("signed by SHA256:")
            .says("pass `--grant`");
        outsider
            .run(&format!("plugin install {place} --grant"))
            .ok();
        assert_eq!(installed(&outsider), "1.0.0");
    });
}

#[test]
fn openssh_verifies_a_signature_and_a_second_key_adds_its_own() {
    with_registry(|| {
        let (user, body) = (user(), crate::component("fake"));
        user.write("f.wasm", &body);
        user.write("body", &body);
        user.sh("ssh-keygen -qt ed25519 -N '' -f a && ssh-keygen -qt ecdsa -N '' -f b && ssh-keygen -qt rsa -b 2048 -N '' -f c").ok();
        user.run("plugin sign f.wasm --key a").ok();
        let added =
            String::from_utf8_lossy(&std::fs::read(user.path("f.wasm")).unwrap()[body.len()..])
                .into_owned();
        user.write("sig", &added[added.find("-----BEGIN").unwrap()..]);
        user.sh(
            "echo me $(cat a.pub) >allowed && ssh-keygen -Y verify -f allowed -I me -n raylift-plugin -s sig <body",
        )
        .ok();
        user.run("plugin sign f.wasm --key c")
            .exits(2)
            .says("Ed25519 and ECDSA");
        user.run("plugin sign f.wasm --key b").ok();
        let signers = user.run("plugin sign f.wasm --key a --json").ok().json()["signed_by"].take();
        let expected = user
            .sh("for key in b a; do ssh-keygen -lf $key | cut -d' ' -f2; done")
            .ok()
            .stdout;
        assert_eq!(signers, json!(expected.lines().collect::<Vec<_>>()));
    });
}
