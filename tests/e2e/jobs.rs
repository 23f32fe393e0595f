//! `job` and `run`, with real Ray.

use raylift_rig::{Need, Outcome, User, signal, test, until};
use serde_json::json;

use crate::user;

/// On the running cluster `c`.
pub(crate) fn exercise(user: &User) {
    user.write("app/main.py", "import os, sys, helper\nprint(helper.WORD, os.environ['MODE'], sys.argv[1:], sorted(os.listdir()))\nsys.exit(7)");
    user.write("app/.gitignore", "*.big\n");
    user.write("app/data.big", "");
    user.write("lib/helper.py", "WORD = 'grüße'");
    user.write(
        "env.yaml",
        "\u{feff}env_vars:\r\n  MODE: fast\r\npy_modules: [lib/helper.py]\r\n",
    );
    let flags = "job submit c --working-dir app --runtime-env env.yaml --submission-id one -- python main.py";
    let args: Vec<_> = flags.split(' ').chain(["a b", "$HOME"]).collect();
    let failed = user
        .run_args(&args)
        .exits(7)
        .says("job `one` failed with exit status 7");
    assert!(
        failed
            .stdout
            .contains("grüße fast ['a b', '$HOME'] ['.gitignore', '.raylift', 'main.py']"),
        "{failed:?}"
    );
    user.run_args(&args)
        .exits(1)
        .says("already has a job `one`");
    user.run("job logs c one").ok().says("grüße");

    let id = user
        .run_args(&[
            "job",
            "submit",
            "c",
            "--no-wait",
            "--",
            "echo begun; sleep 600",
        ])
        .ok()
        .stdout;
    let id = id.trim();
    let follower = user.spawn(&format!("job logs c {id} --follow"));
    until("it runs", || {
        user.run(&format!("job logs c {id}"))
            .stdout
            .contains("\nbegun")
            || user
                .run(&format!("job logs c {id}"))
                .stdout
                .starts_with("begun")
    });
    assert_eq!(
        user.run(&format!("job status c {id} --json")).ok().json()["status"],
        "RUNNING"
    );
    user.run(&format!("job stop c {id}"))
        .ok()
        .says("was stopped");
    Outcome::from(follower.wait_with_output().unwrap())
        .ok()
        .says("begun");
    user.run("job list c")
        .ok()
        .says("one")
        .says("failed")
        .says("stopped");
    user.run("job status c ../nope")
        .exits(1)
        .says("has no job `../nope`");
    assert_eq!(
        user.run("job submit c --json -- true").ok().json()["status"],
        "SUCCEEDED"
    );
    user.run_args(&[
        "job",
        "submit",
        "c",
        "--runtime-env-json",
        r#"{"env_vars": {"A": 1}}"#,
        "--",
        "true",
    ])
    .exits(2)
    .says("env_vars");
}

fn head_only(user: &User) {
    user.describe(
        &json!({"cluster_name": "c", "provider": {"type": "localhost"}, "max_workers": 0}),
    );
}

#[test]
fn jobs_run_with_their_files_and_pass_on_their_status() {
    test(&[Need::Ray], || {
        let user = user();
        head_only(&user);
        user.run("job list c.yaml").exits(1).says("is not running");
        user.up();
        exercise(&user);
        user.run("run c.yaml -y -- true")
            .exits(1)
            .says("exists, and `run` would remove it");
        assert_eq!(user.status("c")["state"], "ready");
        user.run("down c -y").ok();
    });
}

#[test]
fn a_slip_in_a_job_shows_before_anything_is_made() {
    let user = user();
    head_only(&user);
    user.write("env.yaml", "pip: [a\n");
    for (flags, says) in [
        ("--working-dir nope", "cannot use `nope` as `working_dir`"),
        ("--runtime-env env.yaml", "env.yaml`, line 1"),
        ("--runtime-env-json [hunter2]", "not a JSON object"),
        ("--submission-id ../x", "cannot be a job's id"),
    ] {
        user.run(&format!("run c.yaml -y {flags} -- true"))
            .exits(2)
            .says(says)
            .never_says("hunter2");
    }
    user.run("run c.yaml -- true")
        .exits(2)
        .says("pass `-y`")
        .never_says("is removed");
    assert_eq!(user.run("list --json").json(), json!([]));
}

#[test]
fn run_removes_its_cluster_after_success_failure_and_ctrl_c() {
    test(&[Need::Full, Need::Ray], || {
        let user = user();
        head_only(&user);
        let is_gone = || {
            assert_eq!(
                (user.node_processes(), user.run("list --json").json()),
                (vec![], json!([]))
            )
        };
        let third_time = format!(
            "echo try >>{0}; [ $(wc -l <{0}) = 3 ] || exit 9",
            user.path("tries").display()
        );
        user.run_args(&[
            "run",
            "c.yaml",
            "-y",
            "--max-retries",
            "1",
            "--",
            &third_time,
        ])
        .exits(9)
        .says("-retry1` failed");
        is_gone();
        let result = user
            .run_args(&["run", "c.yaml", "-y", "--json", "--", &third_time])
            .ok()
            .json();
        assert_eq!(
            (&result["job"]["status"], &result["removed"]),
            (&json!("SUCCEEDED"), &json!(true))
        );
        is_gone();

        let script = format!("touch {}; sleep 600", user.path("begun").display());
        let mut command = user.command(&["run", "c.yaml", "-y", "--", &script]);
        let run = command
            .stderr(std::process::Stdio::piped())
            .spawn()
            .unwrap();
        until("the job runs", || user.path("begun").exists());
        signal(run.id(), "INT");
        Outcome::from(run.wait_with_output().unwrap())
            .exits(130)
            .says("cluster `c` is removed");
        is_gone();

        user.describe(&json!({"cluster_name": "c", "provider": {"type": "localhost"}, "setup_commands": ["false"]}));
        user.run("run c.yaml -y -- true")
            .exits(1)
            .says("exited with status 1")
            .never_says("left running");
        is_gone();
    });
}

#[test]
fn of_two_runs_at_once_one_is_refused_and_leaves_the_other_alone() {
    test(&[Need::Full, Need::Ray], || {
        let user = user();
        head_only(&user);
        let both = [(); 2].map(|()| user.spawn("run c.yaml -y -- sleep 3"));
        let [one, other] = both.map(|run| Outcome::from(run.wait_with_output().unwrap()));
        let (ran, refused) = if one.status == Some(0) {
            (one, other)
        } else {
            (other, one)
        };
        ran.ok().says("succeeded");
        refused
            .exits(1)
            .says("exists, and `run` would remove it")
            .never_says("is removed");
    });
}
