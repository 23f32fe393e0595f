//! What earlier releases compiled and stored, and upgrading under a live cluster.
//!
//! Each directory of `tests/fixtures` was made once, by `cargo xtask fixtures NAME`, and is never changed.

use std::path::{Path, PathBuf};

use raylift_rig::{Hosts, Need, Outcome, Server, User, checkout, sh, test, until};
use serde_json::json;

use crate::fake::{reply, serve};
use crate::ssh_ray::{assert_job_is_running, start_job};
use crate::user;

const KINDS: [&str; 2] = ["machines", "managed"];

fn make(fixture: &Path) {
    let (user, packages) = (
        user(),
        ["raylift-test-kept-machines", "raylift-test-kept-managed"],
    );
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("plugins");
    user.write(
        "imports.wasm",
        &raylift_pack::build(&checkout(), &["raylift-test-kept-imports"], &target).unwrap()[0],
    );
    for (kind, component) in KINDS
        .iter()
        .zip(raylift_pack::build(&checkout(), &packages, &target).unwrap())
    {
        user.write(&format!("{kind}.wasm"), component);
        let options = format!("{{wait_for_ray: false, plugin: {{source: {kind}.wasm}}}}");
        let file = format!(
            "cluster_name: {kind}\nprovider: {{type: kept-{kind}}}\nmin_workers: 1\nmax_workers: 1\nraylift: {options}\n"
        );
        user.write(&format!("{kind}.yaml"), file);
        user.run(&format!("plugin install {kind}.yaml --grant"))
            .ok();
        user.run(&format!("up {kind}.yaml -y --locked")).ok();
    }
    let server = Server::start(crate::user(), "--listen 127.0.0.1:0");
    let lab = server.tenant(
        "lab",
        &json!({"allow": {"plugins": true}, "limits": {"nodes": 3}}),
    );
    lab.run_args(&[
        "plugin",
        "install",
        "--grant",
        &user.path("machines.wasm").to_string_lossy(),
    ])
    .ok();
    lab.run_with_input(&["secret", "set", "WORD"], "sesame")
        .ok();
    let options = json!({"wait_for_ray": false});
    lab.describe(&json!({"provider": {"type": "kept-machines"}, "min_workers": 1, "setup_commands": ["echo ${secret:WORD}"], "raylift": options}));
    lab.up();
    let place = fixture.display();
    server
        .operator
        .sh(&format!("mkdir '{place}' && raylift backup '{place}/server.tar.gz' && cp server/key '{place}/server.key'"))
        .ok();
    user.sh(&format!(
        "cp *.wasm m*.yaml raylift.lock raylift/state/raylift.db '{place}'"
    ))
    .ok();
}

fn fixtures() -> Vec<PathBuf> {
    static MADE: std::sync::Once = std::sync::Once::new();
    let all = checkout().join("tests/fixtures");
    MADE.call_once(|| {
        // A test that runs again in its namespaces finds it made.
        std::env::var_os("RAYLIFT_TEST_NEW_FIXTURE")
            .filter(|_| !raylift_rig::is_isolated())
            .into_iter()
            .for_each(|name| make(&all.join(name)))
    });
    let found: Vec<_> = std::fs::read_dir(all)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert!(!found.is_empty());
    found
}

#[test]
fn every_releases_plugins_lock_and_database_open_and_run() {
    for fixture in fixtures() {
        let user = user();
        user.sh(&format!(
            "cp '{}'/* . && mkdir raylift/state && mv raylift.db raylift/state",
            fixture.display()
        ))
        .ok();
        for kind in KINDS {
            user.run(&format!("plugin install {kind}.yaml --locked --grant"))
                .ok();
            assert_eq!(user.status(kind)["state"], "ready");
            assert_eq!(
                user.run(&format!("up {kind}.yaml --locked --adopt --json"))
                    .ok()
                    .plan(),
                "",
                "{kind}"
            );
        }
        user.run("logs machines --events").ok().says("worker-1");
        let grown = |kind| {
            user.run(&format!(
                "up {kind}.yaml -y --adopt --min-workers 2 --max-workers 2 --json"
            ))
            .ok()
            .plan()
        };
        assert_eq!(KINDS.map(grown), ["create worker-2", "update managed"]);
        user.run("stop machines -y").ok();
        assert_eq!(user.status("machines")["nodes"][0]["reason"], "it is off");
        user.run("start machines -y").ok();
        user.run("list --provider kept-machines")
            .ok()
            .says("stray")
            .says("queued")
            .says("in line");
        user.write("objects.yaml", "name: old");
        user.run("import objects.yaml --provider kept-machines")
            .ok()
            .says("cluster_name: old")
            .says("all the rest");
        user.run("render managed.yaml").ok().says("size: 1");
        user.run("plugin test managed.yaml -y").ok().says("passes");
        KINDS.iter().for_each(|kind| {
            drop(
                user.run(&format!("down {kind} -y --adopt"))
                    .ok()
                    .says("is removed"),
            )
        });
    }
}

#[test]
fn every_releases_plugin_can_call_every_import() {
    let fixtures = fixtures();
    test(&[Need::Program("ssh-keygen")], || {
        let url = serve(|request| reply("200 OK", request.headers.contains("the-api-token")));
        for fixture in fixtures {
            let mut user = user();
            user.variables.extend([
                ("GREETING".into(), "hello".into()),
                ("API_TOKEN".into(), "the-api-token".into()),
            ]);
            user.run_args(&[
                "plugin",
                "install",
                "--grant",
                &fixture.join("imports.wasm").to_string_lossy(),
            ])
            .ok();
            user.run(&format!("plugin grant kept-imports credential:api={url}"))
                .ok();
            let mut cluster =
                json!({"provider": {"type": "kept-imports", "url": url, "host": "granted"}});
            user.describe(&cluster);
            let results = [
                "now-ms: true",
                "random: 7",
                r#"variable: Some("hello")"#,
                r#"get-state: Some("value")"#,
                r#"send: (200, "true")"#,
                "describe: None",
                "run: Err(ErrorKind::Denied)",
                r#"key-pair: Some("ssh-ed25519")"#,
                "paths: true",
                "which: true",
                "free-ports: 2",
                "is-port-free: true",
                r#"trees: [("tree", "2")]"#,
                "kill: 0",
            ];
            results
                .into_iter()
                .fold(user.run("up c.yaml --dry-run").ok(), Outcome::says);
            cluster["provider"]["panic"] = json!("on purpose");
            user.describe(&cluster);
            user.run("up c.yaml --dry-run")
                .exits(1)
                .says("panicked")
                .says("on purpose");
        }
    });
}

#[test]
fn the_first_releases_plugin_links_every_function_of_its_interface() {
    let component = std::fs::read(checkout().join("tests/fixtures/0.1.0/imports.wasm")).unwrap();
    let interface = crate::source("wit/capabilities.wit");
    let functions: Vec<_> = interface
        .lines()
        .filter_map(|line| Some(line.split_once(": func(")?.0.trim()))
        .collect();
    assert_eq!(
        functions.len(),
        19,
        "a later function belongs in a later fixture"
    );
    for function in functions {
        // A name is stored after its length.
        let name = [&[function.len() as u8], function.as_bytes()].concat();
        assert!(
            component.windows(name.len()).any(|window| window == name),
            "`{function}` is not imported"
        );
    }
}

const RELEASED: &str = "RAYLIFT_TEST_RELEASED";

#[test]
fn a_detached_job_of_the_last_release_is_retried_and_its_cluster_removed() {
    test(
        &[Need::Full, Need::Hosts, Need::Ray, Need::Variable(RELEASED)],
        || {
            let (hosts, user, released) =
                (Hosts::start(1), user(), std::env::var(RELEASED).unwrap());
            user.describe(&hosts.ray_cluster("c"));
            user.write(
                "app/job.sh",
                "until [ -e ~/go ]; do sleep 0.1; done; echo try >>~/trace; false",
            );
            user.sh(&format!("'{released}' run c.yaml -y --detach --max-retries 1 --working-dir app -- bash job.sh")).ok();
            assert_eq!(user.up(), "controller head");
            hosts[0].root("touch /home/rig/go");
            raylift_rig::until("the cluster is gone", || !hosts[0].is_claimed());
            assert_eq!(hosts[0].take_trace(), "try try");
        },
    );
}

#[test]
fn a_detached_job_of_the_last_release_is_not_started_again_after_a_reboot() {
    test(
        &[Need::Full, Need::Hosts, Need::Ray, Need::Variable(RELEASED)],
        || {
            let (hosts, user, released) =
                (Hosts::start(1), user(), std::env::var(RELEASED).unwrap());
            user.describe(&hosts.ray_cluster("c"));
            user.sh(&format!(
                "'{released}' run c.yaml -y --detach -- 'echo run >>~/runs; sleep 600'"
            ))
            .ok();
            raylift_rig::until("it runs", || hosts[0].read("runs") == "run\n");
            hosts[0].crash();
            user.up();
            raylift_rig::until("it is known to be lost", || {
                user.run("monitor c --no-follow")
                    .stdout
                    .contains("was lost with the head's Ray")
            });
            user.run("status c")
                .says("is ready")
                .never_says("removes the cluster once");
            assert_eq!(hosts[0].read("runs"), "run\n");
        },
    );
}

#[test]
fn a_cluster_of_the_last_release_is_taken_over_with_its_job_and_removed() {
    test(
        &[Need::Full, Need::Hosts, Need::Ray, Need::Variable(RELEASED)],
        || {
            let (hosts, user, released) =
                (Hosts::start(2), user(), std::env::var(RELEASED).unwrap());
            user.describe(&hosts.ray_cluster("c"));
            user.sh(&format!("'{released}' up c.yaml -y")).ok();
            start_job(&hosts, &user);
            let pids = |name: &str| {
                hosts
                    .iter()
                    .map(|host| host.root(&format!("pgrep -f '{name}' || :")))
                    .collect::<Vec<_>>()
            };
            let rays = pids("raylet/[r]aylet|gcs/[g]cs_server");
            assert!(!rays.contains(&String::new()));

            assert_eq!(user.status("c")["state"], "ready");
            assert_eq!(
                (user.up(), user.up()),
                ("controller head".into(), String::new())
            );
            assert_job_is_running(&hosts);
            assert_eq!(pids("raylet/[r]aylet|gcs/[g]cs_server"), rays);

            user.run("down c -y").ok();
            assert_eq!(
                pids("raylet/[r]aylet|gcs/[g]cs_server|[_]_controller").concat(),
                ""
            );
        },
    );
}

#[test]
fn the_last_releases_home_and_server_directory_are_used_where_they_are() {
    test(
        &[Need::Full, Need::Namespaces, Need::Variable(RELEASED)],
        || {
            let (user, released) = (user(), std::env::var(RELEASED).unwrap());
            let fixture = checkout().join("tests/fixtures/0.1.0");
            let options = json!({"wait_for_ray": false});
            let setup = ["echo ${secret:WORD}"];
            user.describe(&json!({"provider": {"type": "kept-machines"}, "min_workers": 1, "setup_commands": setup, "raylift": options}));
            user.write("policy.yaml", "allow: {plugins: true}\nlimits: {nodes: 3}");
            let serve = "raylift serve --directory server 2>log & until grep -qs listening log; do kill -0 %1; sleep 0.1; done";
            let script = |binary: &str, steps: &str| {
                let start = "set -e; trap 'kill $(jobs -p); wait' EXIT; rm -f log; mkdir -p bin";
                user.sh(&format!(
                    "{start}; ln -sf '{binary}' bin/raylift; PATH=~/bin:$PATH; {serve}\n{steps}"
                ))
                .ok()
            };
            let launch = format!(
                "raylift plugin install --grant '{}/machines.wasm'; echo sesame | raylift secret set WORD; raylift up c.yaml -y",
                fixture.display()
            );
            let log_in = "raylift login http://127.0.0.1:8470 <server/operator-token
            raylift tenant set lab policy.yaml; raylift token create ann --role admin --tenant lab >token
            raylift login http://127.0.0.1:8470 <token";
            script(&released, &format!("{launch}\n{log_in}\n{launch}"));

            // The stored login leads to the server. A new worker needs the plugin, its grants and the secret.
            for flag in ["", "--no-server"] {
                let steps = format!(
                "raylift up default --json {flag} >unchanged; raylift down default -y --workers-only {flag}
                raylift up default -y --json {flag} >regrown; raylift down default -y {flag}"
            );
                script(env!("CARGO_BIN_EXE_raylift"), &steps).says("is removed");
                let plans =
                    ["unchanged", "regrown"].map(|file| user.sh(&format!("cat {file}")).plan());
                assert_eq!(plans, ["", "create worker-1"], "{flag}");
            }
        },
    );
}

#[test]
fn every_releases_server_is_restored_with_its_tenant() {
    for fixture in fixtures() {
        let (operator, place) = (user(), fixture.display());
        operator
            .sh(&format!("mkdir -m 700 server && cp '{place}/server.key' server/key && cp '{place}/server.tar.gz' ."))
            .ok();
        let server = Server::start(
            operator,
            "--listen 127.0.0.1:0 --restore server.tar.gz --new-operator-token",
        );
        let run = |args: &str| server.operator.run(&format!("{args} --tenant lab")).ok();
        run("tenant show").says("2 of 3");
        run("audit").says("admin-of-lab").says("secret.set");
        assert_eq!(run("up default --json").plan(), "");
        // Its boot script needs the secret.
        run("down default -y --workers-only");
        assert_eq!(run("up default -y --json").plan(), "create worker-1");
        run("down default -y");
    }
}

#[test]
fn a_newer_build_swaps_the_controller_and_restarts_no_node() {
    const NEWER: &str = "RAYLIFT_TEST_NEWER";
    test(
        &[Need::Full, Need::Hosts, Need::Ray, Need::Variable(NEWER)],
        || {
            let (hosts, user) = (Hosts::start(2), user());
            user.describe(&hosts.ray_cluster("c"));
            user.up();
            start_job(&hosts, &user);
            let pids = |name: &str| {
                hosts
                    .iter()
                    .map(|host| host.root(&format!("pgrep -f '{name}' || :")))
                    .collect::<Vec<_>>()
            };
            let (rays, controller) = (
                pids("raylet/[r]aylet|gcs/[g]cs_server"),
                pids("[_]_controller run"),
            );
            assert!(!rays.contains(&String::new()) && !controller[0].is_empty());

            let newer = std::env::var(NEWER).unwrap();
            let version = sh(&format!("'{newer}' --version"));
            assert_ne!(version, user.run("--version").stdout);
            let plan = |user: &User| {
                user.sh(&format!("'{newer}' up c.yaml -y --json"))
                    .ok()
                    .plan()
            };
            assert_eq!(
                (plan(&user), plan(&user)),
                ("controller head".into(), String::new())
            );
            until("the new one has started", || {
                user.run("monitor c --no-follow")
                    .stdout
                    .contains(version.trim())
            });
            assert_job_is_running(&hosts);
            assert_eq!(pids("raylet/[r]aylet|gcs/[g]cs_server"), rays);
            assert_ne!(pids("[_]_controller run"), controller);
            assert_eq!(
                user.up(),
                "",
                "the older build leaves the newer controller alone"
            );

            user.run("kill-random-node c -y").ok();
            until("the new one has healed it", || {
                user.status("c")["state"] == "ready"
                    && pids("raylet/[r]aylet").iter().all(|pid| !pid.is_empty())
                    && pids("raylet/[r]aylet")[1] != rays[1]
            });
            user.run("down c -y").ok();
        },
    );
}
