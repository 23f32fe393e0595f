//! Writing a provider: the tutorial, the examples, and the conformance suite on sound plugins.

use std::path::Path;

use raylift_rig::{Hosts, Need, User, checkout, test, until};
use serde_json::json;

use crate::user;

/// Someone with Rust, whose crates are already downloaded, and with the tutorial's variables.
pub(crate) fn author(hosts: &str, url: &str) -> User {
    let (mut user, cargo) = (user(), std::env::var("CARGO").unwrap());
    user.variables[0].1 += &format!(":{}", Path::new(&cargo).parent().unwrap().display());
    let inherited = |name: &str, default: &str| {
        std::env::var(name).unwrap_or(format!("{}/{default}", std::env::var("HOME").unwrap()))
    };
    let variables = [
        ("CARGO_HOME", inherited("CARGO_HOME", ".cargo")),
        ("RUSTUP_HOME", inherited("RUSTUP_HOME", ".rustup")),
        (
            "CARGO_TARGET_DIR",
            format!("{}/projects", env!("CARGO_TARGET_TMPDIR")),
        ),
        ("CARGO_NET_OFFLINE", "true".into()),
        (
            "RAYLIFT_WASM_RUSTC",
            raylift_pack::toolchain::find()
                .unwrap()
                .display()
                .to_string(),
        ),
        ("HOSTS", hosts.into()),
        ("SSH_USER", "rig".into()),
        ("SSH_KEY", Hosts::KEY.into()),
        ("SERVICE_URL", url.into()),
    ];
    user.variables
        .extend(variables.map(|(name, value)| (name.to_owned(), value)));
    user
}

/// The suite logs in to no machine, so these addresses are never used. The service ends with the namespaces.
fn with_service() -> User {
    let user = author("192.0.2.1 192.0.2.2 192.0.2.3", "http://127.0.0.1:8700");
    let service = checkout().join("examples/inventory/service.py");
    user.sh(&format!(
        "SERVICE_TOKEN=hunter2 python3 '{}' $SERVICE_URL $HOSTS &>service.log &",
        service.display()
    ))
    .ok();
    user.run_with_input(&["secret", "set", "SERVICE_TOKEN"], "hunter2")
        .ok();
    until("the service listens", || {
        std::net::TcpStream::connect("127.0.0.1:8700").is_ok()
    });
    user
}

#[test]
fn the_tutorial_works_word_for_word() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let hosts = Hosts::start(3);
        let user = author(
            &hosts
                .iter()
                .map(|host| &*host.ip)
                .collect::<Vec<_>>()
                .join(" "),
            "http://10.88.0.1:8700",
        );
        let page = crate::source("docs/guides/write-a-provider.md");
        let script: String = page
            .split("```sh\n")
            .skip(1)
            .map(|block| block.split("```").next().unwrap())
            .collect();
        user.sh(&format!(
            "mkdir empty; cd empty; trap 'kill %1' ERR; set -e\n{script}"
        ))
        .ok()
        .says("test result: ok. 3 passed")
        .says("plugin `acme` passes 17 rules")
        .says("the task ran on host2")
        .says("create worker-1: for 1 × {CPU: 1}")
        .says("cluster `trial` is removed");
        let log = std::fs::read_to_string(user.path("empty/acme/service.log")).unwrap();
        let from_head = |line: &str| {
            line.starts_with(&hosts[0].ip) && line.contains("\"POST /leases HTTP/1.1\" 201")
        };
        assert!(log.lines().any(from_head), "{log}");
        assert!(
            hosts
                .iter()
                .all(|host| !host.processes().concat().contains("ray"))
        );
    });
}

#[test]
fn the_rust_example_builds_outside_the_workspace_and_passes() {
    test(
        &[Need::Full, Need::Namespaces, Need::Program("python3")],
        || {
            let (user, root) = (with_service(), checkout().display().to_string());
            user.sh(&format!(
            "cp -r '{root}/examples/inventory' . && sed -i 's|\\.\\./\\.\\.|{root}|' inventory/Cargo.toml"
        ))
        .ok();
            let built = user
                .sh("cd inventory/src && raylift plugin build --json")
                .ok()
                .json();
            assert_eq!(built["path"], json!(user.path("inventory/inventory.wasm")));
            user.sh("cd inventory && raylift plugin test --grant -y -v")
                .ok()
                .says("passes 17 rules")
                .says("GET http://127.0.0.1:8700/leases?cluster=test-")
                .never_says("hunter2");
            let lines = std::fs::read_to_string(user.path("inventory/src/lib.rs"))
                .unwrap()
                .lines()
                .count();
            assert!(
                lines < 200,
                "a provider for a simple service has {lines} lines"
            );

            user.sh("cd inventory && echo 'reqests: {}' >>plugin.yaml && raylift plugin build")
                .exits(2)
                .says("plugin.yaml`, line 18");
        },
    );
}

#[test]
fn the_python_example_passes_with_no_sdk() {
    test(
        &[
            Need::Full,
            Need::Namespaces,
            Need::Variable("RAYLIFT_TEST_COMPONENTIZE"),
        ],
        || {
            let mut user = with_service();
            user.run("plugin new snake --language python").ok();
            user.sh("cd snake && python3 -m unittest && raylift plugin build")
                .exits(1)
                .says("Ran 2 tests")
                .says("pip install componentize-py");
            user.variables[0].1 += &format!(
                ":{}/bin",
                std::env::var("RAYLIFT_TEST_COMPONENTIZE").unwrap()
            );
            user.sh(&format!(
                "cp -r '{}' example",
                checkout().join("examples/inventory-python").display()
            ))
            .ok();
            // One bad value on demand shows how an exception reads, and saves compiling a second component.
            user.sh("cd example && sed -i 's|^def base(.*|&\\n    assert cluster.name != \"boom\", \"it went wrong\"|' app.py && raylift plugin build").ok();
            let file = checkout().join("examples/inventory/cluster.yaml");
            user.sh(&format!("cp '{}' c.yaml", file.display())).ok();
            user.run("plugin test c.yaml --plugin example/inventory.wasm --grant -y")
                .ok()
                .says("passes 17 rules");
            user.run("plugin install example/inventory.wasm --grant")
                .ok();
            user.run("status c.yaml -n boom")
                .exits(1)
                .says("app.py\", line")
                .says("AssertionError: it went wrong");
        },
    );
}

#[test]
fn a_new_project_takes_no_name_or_directory_that_is_taken() {
    let user = user();
    user.run("plugin new local")
        .exits(2)
        .says("belongs to a built-in");
    user.run("plugin new ../up")
        .exits(2)
        .says("start with a letter");
    user.run("plugin new no").ok();
    user.write("no/src/lib.rs", "mine");
    user.run("plugin new no").exits(1).says("exists already");
    user.sh("cat no/src/lib.rs no/plugin.yaml no/raylift/sdk/Cargo.toml; ls no/raylift/wit")
        .ok()
        .says("minename: \"no\"")
        .says("machines.wit")
        .never_says("workspace");
    user.sh("raylift plugin new my-inventory && cat my-inventory/{*.yaml,Cargo.toml}")
        .ok()
        .never_says("my-my");
    user.run("plugin build")
        .exits(2)
        .says("there is no `plugin.yaml` here");
}

#[test]
fn localhost_passes_the_suite() {
    let user = crate::user_without_ray();
    user.write("c.yaml", crate::example("localhost.yaml"));
    user.run("plugin test c.yaml -y")
        .ok()
        .says("plugin `localhost` passes 14 rules");
    assert_eq!(
        user.sh(&format!(
            "find {} -mindepth 1 -type d",
            user.runtime_dir().display()
        ))
        .stdout,
        ""
    );
}

#[test]
fn onprem_passes_the_suite() {
    test(&[Need::Hosts], || {
        let (hosts, user) = (Hosts::start(3), user());
        user.describe(&hosts.cluster("c"));
        user.run("plugin test c.yaml -y")
            .ok()
            .says("plugin `onprem` passes 16 rules");
        assert!(!hosts.iter().any(|host| host.is_claimed()));
    });
}

#[test]
fn a_new_managed_project_passes_and_its_faults_are_caught() {
    test(&[Need::Namespaces, Need::Program("python3")], || {
        let user = author("", "http://127.0.0.1:8700");
        user.run("plugin new acme --kind managed --language python")
            .exits(2)
            .says("only for Rust");
        user.run("plugin new acme --kind managed").ok();
        user.sh("SERVICE_TOKEN=hunter2 python3 acme/service.py $SERVICE_URL &>service.log &")
            .ok();
        user.run_with_input(&["secret", "set", "SERVICE_TOKEN"], "hunter2")
            .ok();
        until("the service listens", || {
            std::net::TcpStream::connect("127.0.0.1:8700").is_ok()
        });
        user.sh("cd acme && raylift plugin test --grant -y")
            .ok()
            .says("passes 13 rules, and skips `discovery`, `suspend`");
        user.sh(
            "cd acme && raylift plugin install acme.wasm --grant && raylift up cluster.yaml -y",
        )
        .ok()
        .says("is ready");
        user.run("up trial -y --min-workers 3")
            .ok()
            .says("workers")
            .says("1 -> 3");
        user.run("down trial -y").ok();
        if std::env::var_os("RAYLIFT_TEST_FULL").is_none() {
            return;
        }
        user.sh("cd acme && cargo test").ok().says("2 passed");
        let faults = [
            (
                "s/ if error.kind == ErrorKind::NotFound//; s/Err(error) => return Ok(Obs/Err(_) => return Ok(Obs/",
                "observe-is-whole",
            ),
            ("s/ErrorKind::Transient/ErrorKind::Other/", "apply-repeats"),
            (
                "s/json!(wanted.workers)/json!(wanted.workers + 1)/",
                "diff-is-empty",
            ),
            ("/tags: live.tags.clone(),/d", "creator"),
            ("s/&cluster.name\\]/\\&cluster.name[..12]]/", "isolation"),
            ("s/.or_else(Error::allow_not_found)//", "isolation"),
        ];
        user.sh("cp acme/src/lib.rs sound.rs").ok();
        for (edit, rule) in faults {
            user.sh(&format!(
                "cd acme && sed '{edit}' ../sound.rs >src/lib.rs && raylift plugin test --grant -y"
            ))
            .exits(1)
            .says(&format!("breaks `{rule}`"));
        }
    });
}
