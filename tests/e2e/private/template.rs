//! One provider from `plugin new --kind cloud`, through several versions, with real Ray.

use raylift_rig::{Hosts, Need, User, test, until};

use crate::providers::author;

const SECRET: &str = "secret-of-the-client";

/// The second version needs a `region`, which also is part of its location.
const ADD_REGION: &str = r#"
sed -i 's/^version: .*/version: 0.2.0/' plugin.yaml
sed -i 's|^    url: String,|&\n    region: String,|
    s|format!("the API at {}", |format!("{} at {}", cluster.provider.region, |
    s|^        let first = |        println!("notes: {:?}", cluster.host.state("form"));\n&|' src/lib.rs"#;

const ADD_MIGRATION: &str = r#"
sed -i 's/Cloud: Machines)/Cloud: Machines, Migrate)/' src/lib.rs
cat >>src/lib.rs <<'END'
impl raylift_sdk::Migrate for Cloud {
    fn config(_: &str, config: &mut serde_json::Value, _: &mut serde_json::Value) -> Result<()> {
        config["provider"].as_object_mut().unwrap().entry("region").or_insert("north".into());
        Ok(())
    }

    fn state(from: &str, notes: &mut std::collections::BTreeMap<String, String>) -> Result<()> {
        notes.entry("form".into()).and_modify(|form| *form += &format!(", migrated from {from}"));
        Ok(())
    }
}
END"#;

/// The first version leaves a note for the second to migrate.
const KEEP_A_NOTE: &str = r#"sed -i 's|^        let start = |        cluster.host.set_state("form", Some("old"))?;\n&|' src/lib.rs"#;

#[test]
fn a_provider_from_the_template_is_upgraded_and_rolled_back_while_a_job_runs() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let hosts = Hosts::start(3);
        let addresses = hosts
            .iter()
            .map(|host| &*host.ip)
            .collect::<Vec<_>>()
            .join(" ");
        let [user, colleague] = [(); 2].map(|()| author(&addresses, "http://10.88.0.1:8700"));
        let project = user.path("acme").display().to_string();
        let sh = |user: &User, script: &str| user.sh(&format!("set -e; cd {project}; {script}"));
        let build = |edits: &str, name: &str| {
            sh(
                &user,
                &format!("{edits}\nraylift plugin build; cp acme.wasm {name}.wasm"),
            )
            .ok()
        };
        let head_has = |version: &str| {
            let armed = hosts[0].root("cat /var/tmp/raylift-*/*/controller/armed.json");
            assert!(
                armed.contains(&format!(r#""plugin_version":"{version}""#)),
                "{armed}"
            );
        };

        user.run("plugin new acme --kind cloud").ok();
        sh(
            &user,
            &format!(
                "SERVICE_SECRET={SECRET} python3 service.py $SERVICE_URL $HOSTS &>~/service.log &"
            ),
        )
        .ok();
        for user in [&user, &colleague] {
            user.run_with_input(&["secret", "set", "SERVICE_SECRET"], SECRET)
                .ok();
        }
        sh(&user, "cargo test; raylift plugin test --grant -y")
            .ok()
            .says("2 passed")
            .says("passes 17 rules");
        sh(&user, "sed 's/^  type: .*/&\\n  region: north/' cluster.yaml >new.yaml; cp cluster.yaml old.yaml").ok();
        build(KEEP_A_NOTE, "first");
        build(ADD_REGION, "without-migration");
        build(ADD_MIGRATION, "second");
        let uses_clock = r#"sed -i 's/cluster.host.state("form")/std::time::SystemTime::now()/' src/lib.rs; raylift plugin build"#;
        sh(&user, uses_clock)
            .exits(1)
            .says("`cluster.host.now_ms()`");

        sh(
            &user,
            "raylift plugin install first.wasm --grant; raylift validate new.yaml",
        )
        .exits(2)
        .says("`region`");
        sh(&user, "raylift up cluster.yaml -y").ok();
        let job = "import os, ray, time\n@ray.remote\ndef wait():\n    open('/tmp/began', 'a').write('.')\n    while not os.path.exists('/tmp/go'): time.sleep(0.2)\nray.get(wait.remote())";
        user.run_args(&[
            "job",
            "submit",
            "trial",
            "--no-wait",
            "--submission-id",
            "long",
            "--",
            "python",
            "-c",
            job,
        ])
        .ok();
        let began = || hosts[1].root("cat /tmp/began 2>/dev/null || true");
        until("the autoscaler has logged in and added a worker", || {
            !began().is_empty()
        });

        sh(&user, "raylift plugin install second.wasm -y")
            .ok()
            .says("`trial`: it can read the stored config");
        let difference = "the autoscaler runs version 0.1.0 of the plugin, and you have 0.2.0";
        user.run("status trial -v")
            .ok()
            .says(difference)
            .says(r#"notes: Some("old, migrated from 0.1.0")"#);
        sh(
            &user,
            "cp new.yaml cluster.yaml; raylift doctor cluster.yaml",
        )
        .says(difference);
        sh(&user, "raylift up cluster.yaml -y").ok();
        head_has("0.2.0");

        let behind = sh(
            &colleague,
            "raylift plugin install first.wasm --grant; raylift up old.yaml -y",
        )
        .ok();
        behind
            .says("runs version 0.2.0 of the plugin, and you have 0.1.0")
            .never_says("rolled back");
        head_has("0.2.0");

        sh(&user, "raylift plugin install first.wasm --replace")
            .ok()
            .says("`trial` stays with its version");
        sh(
            &user,
            "cp old.yaml cluster.yaml; raylift up cluster.yaml -y",
        )
        .ok()
        .says("rolled back");
        head_has("0.1.0");
        sh(&user, "raylift up cluster.yaml -y")
            .ok()
            .never_says("rolled back")
            .never_says("runs version");

        // An old checkout of a pinned file is only behind, unless its user says otherwise.
        sh(
            &user,
            "raylift plugin install second.wasm -y; raylift up new.yaml -y",
        )
        .ok();
        head_has("0.2.0");
        let pin = r#"{ cat old.yaml; echo 'raylift: {plugin: {source: first.wasm, version: "0.1"}}'; } >pinned.yaml"#;
        sh(&colleague, &format!("{pin}; raylift plugin install pinned.yaml --grant; raylift up pinned.yaml --locked -y")).ok().says("--overwrite");
        head_has("0.2.0");
        sh(&colleague, "raylift up pinned.yaml --locked -y --overwrite")
            .ok()
            .says("rolled back");
        head_has("0.1.0");
        sh(&user, "raylift up new.yaml -y").ok();
        sh(
            &user,
            "raylift plugin install pinned.yaml --grant; raylift up pinned.yaml --locked -y",
        )
        .ok()
        .says("rolled back");
        head_has("0.1.0");

        hosts[1].root("touch /tmp/go");
        user.run("job logs trial long -f").ok();
        user.run("job status trial long").ok().says("succeeded");
        assert_eq!(began(), ".");
        let secrets = format!("-rlE '{SECRET}|vm-token-[0-9a-f]'");
        assert_eq!(
            hosts[0].root(&format!(
                "grep {secrets} --exclude-dir=secrets /var/tmp /home/rig || true"
            )),
            ""
        );

        sh(
            &user,
            "raylift plugin install first.wasm --replace; raylift up cluster.yaml -y",
        )
        .ok();
        sh(
            &user,
            "raylift plugin install without-migration.wasm -y; raylift down trial -y",
        )
        .ok()
        .says("stays with `acme` 0.1.0");
        sh(&colleague, "raylift status old.yaml")
            .ok()
            .says("absent");
        for user in [&user, &colleague] {
            assert!(!user.has_stored(SECRET) && !user.has_stored("vm-token-"));
        }
        assert!(
            hosts
                .iter()
                .all(|host| !host.processes().concat().contains("ray"))
        );
    });
}
