//! From `up` to `down`.

use raylift_rig::{Anyscale, Need, test};
use serde_json::json;

use super::{QUICK, actions, arrange, describe, only_cluster, person, start, up};

#[test]
fn a_cluster_is_made_left_alone_stopped_started_and_removed() {
    test(QUICK, || {
        let (anyscale, user) = start();
        user.run("up c.yaml --dry-run")
            .ok()
            .says("+ create")
            .says("it does not exist; environment base:2, compute config small");
        assert_eq!(
            (actions(&anyscale), &user.status("c.yaml")["state"]),
            (String::new(), &json!("absent"))
        );
        let made = user
            .run("up c.yaml -y")
            .ok()
            .says("launching the head")
            .never_says("attach");
        let facts = [
            "Workspace id    expwrk_",
            "base:2",
            "small",
            "120 minutes",
            "600 minutes",
            "/workspaces/expwrk_",
        ];
        facts.into_iter().fold(made, |made, fact| made.says(fact));
        assert_eq!(
            only_cluster(&anyscale)["allow_public_internet_traffic"],
            false
        );

        anyscale.take_log();
        assert_eq!(user.up(), "");
        assert!(
            anyscale
                .take_log()
                .iter()
                .all(|call| !call.to_string().contains("project")),
            "`prepare` is cached"
        );
        let status = user.status("c");
        assert_eq!(
            (&status["state"], &status["ray"]["alive_nodes"]),
            (&json!("ready"), &json!(1))
        );
        assert_eq!(
            (&status["nodes"][0]["ray"], &status["address"]),
            (
                &json!("alive"),
                &json!("anyscale://lab/workspace-cluster-c?cluster_compute=small:2")
            )
        );

        user.run("stop c -y")
            .ok()
            .says("is stopped")
            .never_says("disks");
        user.run("job list c").exits(1).says("is not running");
        user.run("list --provider anyscale")
            .ok()
            .says("stopped")
            .says("first@example.com");
        user.run("up c --dry-run")
            .ok()
            .says("start  c  it is not running: Anyscale calls it Terminated");
        user.run("start c -y").ok().says("is ready");
        user.run("wait c --timeout 5").ok();
        for words in [
            "attach c",
            "rsync-up c a b",
            "exec c --tmux true",
            "down c -y --workers-only",
            "monitor c",
        ] {
            user.run(words).exits(2).says("`anyscale`");
        }
        user.run("down c -y")
            .ok()
            .says("is removed")
            .says("project lab");
        user.run("down c -y").ok().says("does not exist");
        assert_eq!(
            actions(&anyscale),
            "create start terminate start terminate delete"
        );
        assert_eq!(user.run("list --json").json(), json!([]));
        assert!(!user.has_stored("aph0_") && !user.has_stored("cluster-token"));
    });
}

#[test]
fn a_running_cluster_is_restarted_only_with_leave() {
    test(QUICK, || {
        let (anyscale, user) = start();
        arrange(&anyscale, "Running");
        let edit = json!({"environment": "base", "compute": "large", "allow_public_internet_traffic": true, "autosuspend_minutes": "off"});
        let refused = up(&user, edit.clone(), "").exits(1).says("`--update`");
        let fields = [
            "base:2 -> base:3",
            "compute.head_node_type.instance_type",
            "m5.xlarge -> m5.8xlarge",
            "false -> true",
        ];
        fields
            .into_iter()
            .fold(refused, |refused, field| refused.says(field));
        let plan = user.run("up c.yaml --dry-run --json").ok().json()["plan"].take();
        assert_eq!(
            [&plan[0]["action"], &plan[0]["path"], &plan[0]["after"]],
            ["restart", "environment", "base:3"]
        );
        assert_eq!(only_cluster(&anyscale)["idle_timeout"], 45);

        user.run("up c.yaml -y --no-restart")
            .ok()
            .says("left as it is");
        assert_eq!(
            (actions(&anyscale), &only_cluster(&anyscale)["idle_timeout"]),
            (String::new(), &json!(-1))
        );
        anyscale.ask("add_job", json!({"entrypoint": "python train.py"}));
        user.run("up c.yaml -y --update")
            .exits(1)
            .says("would end 1 running job: `python train.py`");
        for command in ["down", "stop"] {
            user.run(&format!("{command} c --dry-run"))
                .ok()
                .says("ends the running job: python train.py");
        }
        user.run("up c.yaml -y --update --interrupt-jobs")
            .ok()
            .says("ready with 2 nodes");
        assert_eq!(
            (actions(&anyscale), user.up()),
            ("terminate start".into(), String::new())
        );

        // What the file leaves out stays as it is.
        let before = only_cluster(&anyscale);
        user.run("stop c -y").ok();
        up(&user, json!({}), "").ok();
        assert_eq!(only_cluster(&anyscale), before);
    });
}

#[test]
fn a_yes_at_the_terminal_restarts_it() {
    test(
        &[Need::Namespaces, Anyscale::NEED, Need::Program("script")],
        || {
            let (anyscale, user) = start();
            arrange(&anyscale, "Running");
            describe(&user, json!({"environment": "base"}));
            for (answer, status, done) in [("n", 1, ""), ("y", 0, "terminate start")] {
                user.sh(&format!(
                    "echo {answer} | script -qec 'raylift up c.yaml' /dev/null"
                ))
                .exits(status)
                .says("Restart cluster `c`?");
                assert_eq!(actions(&anyscale), done);
            }
        },
    );
}

#[test]
fn a_cluster_stays_in_its_cloud_and_project_and_with_its_maker() {
    test(QUICK, || {
        let (anyscale, user) = start();
        user.up();
        for edit in [json!({"cloud": "other"}), json!({"compute": "elsewhere"})] {
            up(&user, edit, "--update")
                .exits(1)
                .says("`cloud`: main -> ")
                .says("stays in its cloud");
        }
        user.describe(
            &json!({"cluster_name": "c", "provider": {"type": "anyscale", "environment": "base"}}),
        );
        user.run("up c.yaml -y")
            .exits(1)
            .says("is in project lab")
            .says("now puts it elsewhere");
        user.run("status c.yaml").ok().says("is ready");
        user.write(
            "local.yaml",
            "{cluster_name: c, provider: {type: localhost}}",
        );
        user.run("up local.yaml -y")
            .exits(1)
            .says("is in project lab");

        let colleague = person(&anyscale, "second");
        assert_eq!(colleague.up(), "");
        colleague
            .run("stop c -y")
            .exits(1)
            .says("was made by `first@example.com`");
        colleague.run("down c -y").exits(1).says("--adopt");
        assert_eq!(actions(&anyscale), "create start");
        user.run("down c.yaml -y").ok().says("is removed");
    });
}

#[test]
fn a_file_without_a_name_gets_the_first_free_one_and_keeps_it() {
    test(QUICK, || {
        let (anyscale, user) = start();
        let taken =
            |name: String| anyscale.ask("arrange", json!({"name": name, "state": "Terminated"}));
        let file = "provider: {type: anyscale, project: lab, environment: base}";
        ["a.yaml", "b.yaml", "c.yaml"]
            .iter()
            .for_each(|name| user.write(name, file));
        let name = |file| {
            user.run(&format!("up {file} -y --json")).ok().json()["name"]
                .as_str()
                .unwrap()
                .to_owned()
        };
        [0, 1, 3]
            .iter()
            .for_each(|number| drop(taken(format!("cluster-{number}"))));
        user.run("status a.yaml")
            .exits(2)
            .says("has launched no cluster");

        // The name is on record before the create, whose outcome this run never learns.
        anyscale.fault("POST /api/v2/experimental_workspaces/", json!(["lose"]));
        anyscale.fault("decorated_sessions/{", json!([403]));
        user.run("up a.yaml -y")
            .exits(1)
            .says("is named `cluster-2`");
        assert_eq!(
            [name("a.yaml"), name("a.yaml"), actions(&anyscale)],
            ["cluster-2", "cluster-2", "create start"]
        );

        assert_eq!(name("b.yaml"), "cluster-4");
        let is_random = |name: String| name.len() == "cluster-".len() + 6;
        (5..40).for_each(|number| drop(taken(format!("cluster-{number}"))));
        assert!(is_random(name("c.yaml")));
        user.run("down a.yaml -y")
            .ok()
            .says("`cluster-2` is removed");
    });
}

#[test]
fn keys_that_mean_nothing_there_are_refused() {
    let user = crate::user();
    user.run("init --provider anyscale").ok();
    user.run("validate cluster.yaml").ok().never_says("warning");
    user.run("render cluster.yaml")
        .ok()
        .says("instance_type: m5.4xlarge")
        .says("idle_timeout_minutes: 30");
    let more = "setup_commands: [x]\nfile_mounts: {}\nidle_timeout_minutes: 1\nraylift: {autostop: {action: stop, idle_minutes: 1}}\n";
    user.write(
        "c.yaml",
        [crate::example("anyscale.yaml"), more.into()].concat(),
    );
    user.run("validate c.yaml")
        .exits(2)
        .says("has 3 errors")
        .says("`setup_commands` means nothing to `anyscale`");
    user.write(
        "c.yaml",
        "provider: {type: anyscale, environment: {base_imag: a}, compute: 3, ray_source: {commit: 'a; b'}}",
    );
    let found = user
        .run("validate c.yaml")
        .exits(2)
        .says("did you mean `base_image`?");
    found
        .says("`compute` must be text")
        .says("`commit` does not match");
}

#[test]
fn it_passes_the_suite() {
    test(QUICK, || {
        let (anyscale, user) = start();
        describe(
            &user,
            json!({"environment": {"base_image": "anyscale/ray:2.40.0-py311"}}),
        );
        user.run("plugin test c.yaml -y")
            .ok()
            .says("plugin `anyscale` passes")
            .never_says("skip");
        assert_eq!(anyscale.state()["clusters"], json!([]));
    });
}
