//! The command line's contract, with no cluster.

use serde_json::json;

use crate::fake::{Cloud, reply, serve};
use crate::{example, user};

#[test]
fn validate_shows_each_problem_in_its_place() {
    let user = user();
    user.write(
        "c.yaml",
        "\u{feff}cluster_name: 例\r\nprovider: {type: localhost, ray_verison: 2.61.0}\r\ninitial_workers: 2\r\n",
    );
    assert_eq!(
        user.run("validate c.yaml").exits(2).stderr,
        "error: unknown key `ray_verison`
  --> c.yaml:2:29
   2 | provider: {type: localhost, ray_verison: 2.61.0}
     |                             ^^^^^^^^^^^
hint: did you mean `ray_version`?

error: `initial_workers` is not a key of today's cluster files
  --> c.yaml:3:1
   3 | initial_workers: 2
     | ^^^^^^^^^^^^^^^
hint: use `min_workers` in a node type

error: `c.yaml` has 2 errors
"
    );
    let report = user.run("validate c.yaml --json").exits(2).json();
    let first = &report["diagnostics"][0];
    assert_eq!(
        json!([
            report["valid"],
            first["severity"],
            first["path"],
            first["line"]
        ]),
        json!([false, "error", "provider.ray_verison", 2])
    );
}

#[test]
fn validate_gives_the_merged_config_and_reads_no_key_or_mount() {
    let user = user();
    user.write("c.yaml", "provider: {type: local, head_ip: h, worker_ips: [w]}\nauth: {ssh_private_key: /none}\nfile_mounts: {/a: /none}\nsetup_commands: ['echo ${secret:S}']");
    let config = &user.run("validate c.yaml --json").ok().json()["config"];
    assert_eq!(
        json!([config["max_workers"], config["worker_setup_commands"]]),
        json!([1, ["echo ${secret:S}"]])
    );
}

#[test]
fn what_init_writes_is_valid_and_is_not_overwritten() {
    let user = user();
    for provider in ["localhost", "onprem"] {
        user.run(&format!("init {provider}.yaml --provider {provider}"))
            .ok();
        assert_eq!(
            user.run(&format!("validate {provider}.yaml --json"))
                .ok()
                .json()["diagnostics"],
            json!([])
        );
    }
    user.run("init onprem.yaml").exits(2).says("exists already");
}

#[test]
fn with_json_a_failure_is_one_document_too() {
    let user = user();
    user.write("tag.yaml", "a: [!b, c]");
    for (args, kind) in [
        ("status nothing.yaml", "usage"),
        ("job", "usage"),
        ("up --no-such-flag", "usage"),
        ("up tag.yaml", "invalid_config"),
        ("list --events-fd 9", "usage"),
    ] {
        let error = &user
            .run(&format!("{args} --json"))
            .exits(2)
            .never_says("panicked")
            .json()["error"];
        assert!(
            error["kind"] == kind && error["message"].is_string() && error.get("hint").is_some(),
            "{args}: {error}"
        );
    }
    // The Python package reports a failure itself.
    for args in [
        "up --no-such-flag",
        "up tag.yaml",
        "validate tag.yaml",
        "up tag.yaml --timings",
    ] {
        user.run(&format!("{args} --json --quiet-failure"))
            .exits(2)
            .says("\"error\"")
            .never_says("error:");
    }
}

#[test]
fn whatever_a_name_does_not_lead_to_is_not_found() {
    let user = Cloud::start().user("ann");
    user.up();
    for args in [
        "status nothing",
        "plugin inspect nothing",
        "list --provider nothing",
        "secret remove nothing",
    ] {
        assert_eq!(
            user.run(&format!("{args} --json")).exits(1).json()["error"]["kind"],
            "not_found",
            "{args}"
        );
    }
    for args in [
        "exec c.yaml --node nothing true",
        "logs c.yaml --node nothing",
    ] {
        assert_eq!(
            user.run(&format!("{args} --json")).exits(1).json()["error"]["kind"],
            "not_found",
            "{args}"
        );
    }
}

#[test]
fn a_mistake_in_the_flags_has_the_form_of_any_error() {
    let user = user();
    let mistake = user
        .run("up --timing --json")
        .exits(2)
        .says("error: unexpected argument `--timing` found\n");
    assert!(
        mistake.json()["error"]["hint"]
            .as_str()
            .unwrap()
            .contains("`--timings`")
    );
    mistake
        .says("\nhint: the form is `raylift up")
        .never_says("tip:");
    user.run("wait c --timeout soon")
        .exits(2)
        .says("`soon`")
        .says("give seconds, or a time such as 5m");
    user.run("status")
        .exits(2)
        .says("were not provided: <CLUSTER>");
    assert_eq!(
        user.run("--json job").exits(2).json()["error"]["message"],
        "a command is missing"
    );
    user.run("job").exits(2).says("Submit a job");
    for time in ["90", "5m", "18446744073709551615"] {
        user.run(&format!("wait nothing --timeout {time}"))
            .exits(1)
            .says("known cluster");
    }
}

#[test]
fn a_file_may_be_a_url() {
    let url = serve(|request| {
        if request.path.starts_with("/c.yaml") {
            Some(("200 OK".into(), example("localhost.yaml")))
        } else {
            reply("404 Not Found", "")
        }
    });
    assert_eq!(
        user()
            .run(&format!("up {url}/c.yaml --dry-run --json"))
            .ok()
            .plan(),
        "create head, create worker-1 worker-2"
    );
    user()
        .run(&format!("up {url}/none?key=hunter2"))
        .exits(2)
        .says("404")
        .never_says("hunter2");
}

#[test]
fn a_secret_is_kept_in_a_private_file_and_never_repeated() {
    let user = user();
    user.run_with_input(&["secret", "set", "A"], "value\r\n")
        .ok();
    assert_eq!(
        user.sh("cd raylift/config/secrets; stat -c %a A; cat A")
            .stdout,
        "600\nvalue"
    );
    for args in [
        "secret set B hunter2",
        "secret set B=hunter2",
        "secret set ../B",
    ] {
        user.run(args).exits(2).never_says("hunter2");
    }
    assert_eq!(user.run("secret list --json").ok().json(), json!(["A"]));
    user.run("secret remove A").ok();
    user.run("secret remove A").exits(1);
}

#[test]
fn completions_load_in_bash() {
    assert_eq!(user().sh("eval \"$(raylift completions bash)\"; COMP_WORDS=(raylift val); COMP_CWORD=1; _raylift raylift val raylift; echo $COMPREPLY").ok().stdout, "validate\n");
}

#[test]
fn a_slip_in_the_settings_is_named_with_its_line() {
    let user = user();
    user.write("raylift/config/settings.yaml", "limits:\n  memory: 1\n");
    user.run("list")
        .exits(2)
        .says("settings.yaml`, line 2: limits.memory: unknown field");
    user.write("raylift/config/settings.yaml", "limit: {}\n");
    user.run("list").exits(2).says("(did you mean `limits`?)");
    user.write("raylift/config/settings.yaml", "limits:\n\tmemory: 1\n");
    user.run("list")
        .exits(2)
        .says("line 2")
        .says("indent with spaces");
}

#[test]
fn a_file_that_names_no_ray_gets_the_pinned_one() {
    let (user, pinned) = (
        user(),
        include_str!("../../plugins/localhost/ray-version").trim(),
    );
    user.write(
        "c.yaml",
        "provider: {type: gcp, project_id: a-project, region: us-west1, availability_zone: us-west1-a}",
    );
    user.run("config c.yaml")
        .ok()
        .says(&format!("ray[default]=={pinned}"));
}
