//! Logins, wrong names, and a service that fails.

use raylift_rig::test;
use serde_json::json;

use super::{QUICK, actions, describe, only_cluster, start, up};

#[test]
fn each_wrong_name_gives_one_clear_message() {
    test(QUICK, || {
        let (anyscale, user) = start();
        let cases = [
            (
                json!({"environment": "bas"}),
                "there is no environment `bas`",
            ),
            (
                json!({"environment": "base:9"}),
                "environment `base` has no revision 9",
            ),
            (
                json!({"environment": "base", "compute": "small:3"}),
                "there is no compute config `small:3`",
            ),
            (
                json!({"environment": "base", "compute": "old"}),
                "compute config `old` is archived",
            ),
            (
                json!({"environment": "base", "cloud": "mars"}),
                "there is no cloud `mars`",
            ),
            (
                json!({"python_version": "3.6", "ray_version": "9.0.0"}),
                "no default environment for Ray 9.0.0 on Python 3.6",
            ),
            (json!({}), "a new cluster needs an environment"),
        ];
        for (provider, words) in cases {
            assert_eq!(
                up(&user, provider, "")
                    .exits(2)
                    .says(words)
                    .stderr
                    .matches("error")
                    .count(),
                1
            );
        }
        for (project, words) in [
            ("labs", "there is no project `labs`"),
            ("default", "there are 2 projects `default`"),
        ] {
            user.describe(
                &json!({"cluster_name": "c", "provider": {"type": "anyscale", "project": project}}),
            );
            user.run("up c.yaml -y").exits(2).says(words);
        }
        assert_eq!(
            (actions(&anyscale), user.run("list --json").json()),
            (String::new(), json!([]))
        );
    });
}

#[test]
fn the_token_is_found_as_anyscale_s_command_finds_it() {
    test(QUICK, || {
        let (_anyscale, user) = start();
        let status = |before: &str| {
            user.sh(&format!("{before} raylift status c.yaml -v"))
                .never_says("aph0_")
        };
        status("ANYSCALE_CLI_TOKEN=aph0_wrong")
            .exits(1)
            .says("refuses the token")
            .says("anyscale login");
        user.write(
            ".anyscale/credentials.json",
            "\u{feff}{\r\n\"cli_token\": \"aph0_first\"}\r\n",
        );
        status("").ok();
        user.run("doctor c.yaml")
            .ok()
            .says("from `~/.anyscale/credentials.json`");
        user.write(".anyscale/credentials.json", "aph0_first");
        status("").exits(1).says("is not JSON with a `cli_token`");
        status("rm -r .anyscale;")
            .exits(1)
            .says("`ANYSCALE_CLI_TOKEN`, or else `~/.anyscale/credentials.json`");
        status("ANYSCALE_CLI_TOKEN=aph0_first").ok();

        // A host that only the file names gets only a token that the file gives.
        let (host, elsewhere) = ("http://localhost:8610", "ANYSCALE_CLI_TOKEN=aph0_first");
        describe(&user, json!({"host": host}));
        status(elsewhere)
            .exits(1)
            .says("may not send the credential `api` to `http://localhost:8610`");
        describe(&user, json!({"host": host, "token": "aph0_second"}));
        status("").ok();
        describe(&user, json!({"host": host}));
        user.run(&format!("plugin grant anyscale credential:api={host}"))
            .ok();
        status(elsewhere).ok();
    });
}

#[test]
fn lost_replies_and_failing_calls_make_no_second_anything() {
    test(QUICK, || {
        let (anyscale, user) = start();
        let before = anyscale.state();
        for route in [
            "POST /api/v2/application_templates/",
            "POST /api/v2/experimental_workspaces/",
            "/stop",
            "DELETE",
        ] {
            anyscale.fault(route, json!([503, "lose"]));
        }
        anyscale.fault("POST /api/v2/compute_templates/", json!(["none", "lose"]));
        anyscale.fault("decorated_sessions", json!([429, 502, "lose"]));
        anyscale.set(json!({"notice_time": 0}));
        up(&user, json!({"environment": {"base_image": "i"}}), "").ok();
        assert_eq!(
            (actions(&anyscale), &only_cluster(&anyscale)["state"]),
            ("create start".into(), &json!("Running"))
        );
        for what in ["builds", "computes"] {
            assert_eq!(anyscale.state()[what], before[what].as_u64().unwrap() + 1);
        }
        anyscale.fault("/start", json!(["lose"]));
        up(&user, json!({"environment": "base"}), "--update").ok();
        anyscale.fault("experimental_workspaces", json!([503, 503, 503, 503, 503]));
        assert_eq!(user.status("c")["state"], "unknown");
        user.run("down c -y").ok();
        assert_eq!(
            actions(&anyscale),
            "create start terminate start terminate delete"
        );
    });
}

#[test]
fn a_run_that_is_killed_anywhere_is_finished_by_the_next() {
    test(QUICK, || {
        let (anyscale, user) = start();
        describe(&user, json!({"environment": {"base_image": "i"}}));
        for events in 1.. {
            anyscale.ask("reset", json!({}));
            let was_killed = user.kill_after_events("up c.yaml -y", events);
            user.up();
            assert_eq!(only_cluster(&anyscale)["state"], "Running");
            if !was_killed {
                return assert!(events > 4);
            }
        }
    });
}

#[test]
fn a_failed_start_or_stop_says_why_and_can_be_tried_again() {
    test(QUICK, || {
        let (anyscale, user) = start();
        anyscale
            .set(json!({"start_error": "no m5.xlarge is left", "stop_error": "the cloud is down"}));
        let failed = user
            .run("up c.yaml -y")
            .exits(1)
            .says("no m5.xlarge is left");
        assert_eq!(failed.stderr.matches("no m5.xlarge").count(), 1);
        assert_eq!(user.status("c")["state"], "failed");
        user.run("down c -y")
            .exits(1)
            .says("may still be running")
            .says("the cloud is down");
        user.run("down c -y --forget")
            .ok()
            .says("the record is dropped, but some of the cluster may still be running");
        assert_eq!(user.run("list --json").ok().json(), json!([]));
        anyscale.set(json!({"start_error": null, "stop_error": null, "start_time": 1000}));
        user.run("up c.yaml -y --no-wait").ok().says("is starting");
        user.run("up c --dry-run")
            .ok()
            .says("wait  c  launching the head");
        user.run("wait c --timeout 1")
            .exits(1)
            .says("is starting: launching the head");
        anyscale.set(json!({"start_time": 0}));
        user.run("wait c").ok();
        user.run("down c -y").ok();

        // The cached project has been deleted, and another has its name.
        anyscale.ask("replace_project", json!({}));
        user.run("up c.yaml -y")
            .ok()
            .says("contradicts the config cache");
        assert_eq!(only_cluster(&anyscale)["project_id"], "prj_new");
    });
}
