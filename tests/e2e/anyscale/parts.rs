//! Environments and compute configs.

use raylift_rig::{Anyscale, test};
use serde_json::{Value, json};

use super::{QUICK, actions, only_cluster, start, up};

fn count(anyscale: &Anyscale, what: &str) -> u64 {
    anyscale.state()[what].as_u64().unwrap()
}

fn environment(anyscale: &Anyscale) -> String {
    let cluster = only_cluster(anyscale);
    format!(
        "{}:{}",
        cluster["environment"].as_str().unwrap(),
        cluster["revision"]
    )
}

#[test]
fn an_inline_environment_is_built_once_and_its_secrets_stay_hidden() {
    test(QUICK, || {
        let (anyscale, user) = start();
        let inline = |package: &str| {
            let python = json!({"pip_packages": [package]});
            json!({"environment": {"name": "a:b", "base_image": "i", "python": python, "env_vars": {"KEY": "${secret:KEY}"}}})
        };
        let builds = count(&anyscale, "builds");
        user.run_with_input(&["secret", "set", "KEY"], "hunter2")
            .ok();
        up(&user, inline("torch"), "")
            .ok()
            .says("the build of environment `a-b:1` is")
            .says("/v2/container-images/apt_");
        assert_eq!(
            (
                user.up(),
                &only_cluster(&anyscale)["contents"]["env_vars"]["KEY"]
            ),
            (String::new(), &json!("hunter2"))
        );

        user.run_with_input(&["secret", "set", "KEY"], "hunter3")
            .ok();
        let edited = up(&user, inline("jax"), "--update -v")
            .ok()
            .never_says("hunter");
        edited
            .says(r#"["torch"] -> ["jax"]"#)
            .says("environment.env_vars.KEY");
        assert_eq!(environment(&anyscale), "a-b:2");
        user.run("down c -y").ok();
        user.up();
        assert_eq!(
            (count(&anyscale, "builds"), user.has_stored("hunter")),
            (builds + 2, false)
        );
    });
}

#[test]
fn ray_is_built_from_source_once_unless_that_is_forced() {
    test(QUICK, || {
        let (anyscale, user) = start();
        let source = |force| json!({"ray_source": {"pull_request": 77, "commit": "abc123", "force_rebuild": force}});
        for _ in 0..2 {
            user.run("down c.yaml -y").ok();
            up(&user, source(false), "").ok();
            assert_eq!(environment(&anyscale), "ray-build-77-abc123:1");
        }
        let steps = only_cluster(&anyscale)["contents"]["post_build_cmds"].to_string();
        assert!(
            steps.contains("pull/77/head") && steps.contains("checkout abc123"),
            "{steps}"
        );
        anyscale.fault("POST /api/v2/builds/", json!(["lose"]));
        for revision in [2, 3] {
            up(&user, source(true), "--update")
                .ok()
                .says("`force_rebuild` is set");
            assert_eq!(
                environment(&anyscale),
                format!("ray-build-77-abc123:{revision}")
            );
        }
    });
}

#[test]
fn a_build_that_fails_or_is_cancelled_gives_its_log_and_link() {
    test(QUICK, || {
        let (anyscale, user) = start();
        for (step, words) in [
            ("false", "failed: a step exited with status 1"),
            ("cancel", "was cancelled"),
        ] {
            let inline = json!({"environment": {"name": step, "base_image": "i", "post_build_cmds": ["make", step]}});
            up(&user, inline, "")
                .exits(1)
                .says(words)
                .says("RUN make")
                .says("/versions/bld_");
            up(&user, json!({"environment": step}), "")
                .exits(1)
                .says(words);
        }
        assert_eq!(actions(&anyscale), "");
    });
}

#[test]
fn equal_compute_configs_are_registered_once() {
    test(QUICK, || {
        let (anyscale, user) = start();
        let mut derived =
            Anyscale::cluster(json!({"python_version": "3.11", "ray_version": "2.40.0"}));
        let default = derived.clone();
        let mut inline = derived.clone();
        inline["provider"]["compute"] =
            json!({"head_node_type": {"name": "h", "instance_type": "inline"}});
        derived["head_node_type"] = "h".into();
        derived["available_node_types"] = json!({
            "h": {"node_config": {"instance_type": "derived"}, "resources": {"CPU": 0}},
            "w": {"node_config": {"instance_type": "g5", "use_spot": true}, "resources": {"GPU": 1, "x": 2}, "min_workers": 2},
        });
        let cases: [(&Value, _); 3] = [
            (&default, "m5.2xlarge"),
            (&inline, "inline"),
            (&derived, "derived"),
        ];
        for (file, head) in cases {
            let computes = count(&anyscale, "computes");
            user.describe(file);
            for _ in 0..2 {
                user.run("down c.yaml -y").ok();
                assert_eq!(
                    [user.up(), user.up(), environment(&anyscale)],
                    ["create c", "", "default-image:1"]
                );
            }
            assert_eq!(
                only_cluster(&anyscale)["compute"]["head_node_type"]["instance_type"],
                head
            );
            assert_eq!(count(&anyscale, "computes"), computes + 1);
        }
        assert_eq!(user.status("c")["nodes"].as_array().unwrap().len(), 3);
        user.run("up c.yaml --dry-run --min-workers 1")
            .ok()
            .says("compute.worker_node_types.w.min_workers")
            .says("2 -> 1");
    });
}
