//! `up` and `down` against the fake cloud.

use raylift_rig::{Need, Outcome, User, missing, signal, skip, until};
use serde_json::{Value, json};

use crate::fake::Cloud;

#[test]
fn a_second_up_changes_nothing_and_a_higher_minimum_adds_only_what_is_missing() {
    let cloud = Cloud::start();
    let user = cloud.user("ann");
    assert_eq!(user.up(), "create head, create w-1 w-2");
    let (before, creates) = (cloud.live(), cloud.calls("create"));
    let again = user.run("up c.yaml --json").ok().json();
    assert_eq!(
        (&again["changed"], &again["plan"], cloud.calls("create")),
        (&json!(false), &json!([]), creates)
    );

    assert_eq!(
        user.run("up c.yaml -y --json --min-workers 4")
            .ok()
            .says("the file has 2")
            .plan(),
        "create w-3 w-4"
    );
    assert_eq!(
        (cloud.live()[..3].to_vec(), cloud.world().ever_created),
        (before, 5)
    );
    assert_eq!(user.up(), "", "workers above the minimum stay");
    assert_eq!(
        user.run("up c.yaml -y --json --max-workers 3").ok().plan(),
        "terminate w-4"
    );
    assert_eq!(
        user.run("down default -y --json --keep-min-workers")
            .ok()
            .plan(),
        "terminate w-3"
    );
    user.run("down default -y").ok().says("searched: zone a");
    assert_eq!(
        (cloud.live().len(), user.run("list --json").json()),
        (0, json!([]))
    );
    assert_eq!(user.status("default")["state"], "absent");
}

#[test]
fn two_ups_at_once_make_one_cluster() {
    let cloud = Cloud::start();
    let user = cloud.user("ann");
    let both = [(); 2].map(|()| user.spawn("up c.yaml -y --json"));
    let changed = both.map(|child| {
        Outcome::from(child.wait_with_output().unwrap()).ok().json()["changed"] == true
    });
    assert_eq!(
        (changed[0] != changed[1], cloud.world().ever_created),
        (true, 3)
    );
}

#[test]
fn a_dry_run_and_an_unanswered_question_change_nothing() {
    let cloud = Cloud::start();
    let user = cloud.user("ann");
    let dry = user
        .run("up c.yaml --dry-run --json")
        .ok()
        .says("would prepare: make a subnet");
    assert_eq!(
        (dry.plan().as_str(), cloud.world().subnet),
        ("create head, create w-1 w-2", 0)
    );
    assert!(
        user.run("up c.yaml --dry-run")
            .ok()
            .stdout
            .contains("+ create  w-1, w-2")
    );
    assert_eq!(
        user.run("up c.yaml --json")
            .exits(2)
            .says("pass `-y`")
            .json()["error"]["kind"],
        "usage"
    );
    assert_eq!(
        (cloud.calls("create"), user.run("list --json").json()),
        (0, json!([]))
    );
}

#[test]
fn the_config_cache_is_used_until_it_is_wrong() {
    let cloud = Cloud::start();
    let mut user = cloud.user("ann");
    let prepares = |user: &User, args: &str| {
        let before = cloud.calls("prepare");
        user.run(args).ok();
        cloud.calls("prepare") > before
    };
    assert!(prepares(&user, "up c.yaml -y"));
    assert!(!prepares(&user, "up c.yaml -y"));
    assert!(prepares(&user, "up c.yaml -y --no-config-cache"));
    user.sh("sed -i 's/\"subnet\":1/\"subnet\":7/' raylift/cache/configs/*")
        .ok();
    assert!(
        prepares(&user, "down c.yaml -y"),
        "a damaged entry is a miss"
    );

    cloud.world().subnet = 2;
    user.run("up c.yaml -y")
        .ok()
        .says("contradicts the config cache");
    assert!(!user.has_stored("token-of-ann"));
    user.variables
        .push(("FAKE_TOKEN".into(), "token-of-bob".into()));
    assert!(
        prepares(&user, "status c.yaml"),
        "another identity is a miss"
    );
}

#[test]
fn a_credential_in_the_file_or_an_error_is_never_shown_or_stored() {
    let cloud = Cloud::start();
    let (user, mut cluster) = (cloud.user("nobody"), cloud.cluster(0));
    cluster["provider"]["token"] = json!("token-of-zoe");
    cluster["available_node_types"]["head"] = json!({"node_config": {"password": "${secret:DB}"}});
    user.describe(&cluster);
    user.run("up c.yaml -y")
        .exits(2)
        .says("raylift secret set DB");
    user.run_with_input(&["secret", "set", "DB"], "s3cr3t\n")
        .ok();
    user.run("up c.yaml -y -vv")
        .ok()
        .says("leaves this machine: the secret `DB`")
        .never_says("token-of")
        .never_says("s3cr3t");
    assert_eq!(
        cloud.world().machines[0].unit["node_config"],
        json!({"password": "s3cr3t", "role": "admin"})
    );
    assert_eq!(
        cloud.world().machines[0].unit["tags"]["raylift-creator"],
        "zoe"
    );
    assert_eq!(user.status("default")["state"], "ready");
    assert!(!user.has_stored("token-of") && !user.has_stored("s3cr3t"));

    cluster["provider"]["token"] = json!("wrong-one");
    user.describe(&cluster);
    user.run("up c.yaml -y")
        .exits(1)
        .says("bearer ***")
        .never_says("wrong-one");
}

#[test]
fn another_users_cluster_takes_adopt() {
    let cloud = Cloud::start();
    let (ann, bob) = (cloud.user("ann"), cloud.user("bob"));
    ann.up();
    assert_eq!(bob.status("c.yaml")["nodes"].as_array().unwrap().len(), 3);
    for args in ["down c.yaml -y", "up c.yaml -y --min-workers 3"] {
        bob.run(args)
            .exits(1)
            .says("was made by `ann`")
            .says("--adopt");
    }
    assert_eq!(cloud.live().len(), 3);
    bob.run("down c.yaml -y --adopt").ok();
    assert_eq!(cloud.live().len(), 0);
}

#[test]
fn a_running_job_is_ended_only_with_leave() {
    let cloud = Cloud::start();
    let (user, mut cluster) = (cloud.user("ann"), cloud.cluster(1));
    user.describe(&cluster);
    user.up();
    cloud.world().jobs.push("python train.py");
    let shrink = "up c.yaml -y --no-restart --min-workers 0 --max-workers 0";
    user.run(shrink)
        .exits(1)
        .says("would end 1 running job")
        .never_says("`--no-restart`");
    cluster["available_node_types"]["w"]["node_config"] = json!({"size": "large"});
    user.describe(&cluster);
    user.run("up c.yaml -y")
        .exits(1)
        .says("would end 1 running job: `python train.py`");
    for command in ["down", "stop"] {
        user.run(&format!("{command} c.yaml --dry-run"))
            .ok()
            .says("ends the running job: python train.py");
    }
    assert_eq!(cloud.live(), ["i-1", "i-2"]);
    assert_eq!(
        user.run("up c.yaml -y --json --interrupt-jobs").ok().plan(),
        "replace w-1"
    );
    assert_eq!(cloud.live(), ["i-1", "i-3"]);
}

#[test]
fn a_moved_file_is_refused_by_up_and_swept_by_down() {
    let cloud = Cloud::start();
    let (user, mut cluster) = (cloud.user("ann"), cloud.cluster(2));
    user.up();
    cluster["provider"]["zone"] = json!("b");
    user.describe(&cluster);
    user.run("up c.yaml -y")
        .exits(1)
        .says("(zone a), but the file now puts it elsewhere");
    assert_eq!(user.status("c.yaml")["state"], "ready");
    assert_eq!(
        user.run("down c.yaml -y --json").ok().json()["searched"],
        json!(["zone b", "zone a"])
    );
    assert_eq!((cloud.live().len(), cloud.world().ever_created), (0, 3));
}

#[test]
fn a_refusal_gives_the_platforms_words_and_says_what_is_left() {
    let cloud = Cloud::start();
    let user = cloud.user("ann");
    cloud.world().quota = Some(2);
    let failed = user
        .run("up c.yaml -y --json")
        .exits(1)
        .says("plugin `fake` 1.0.0: quota exceeded")
        .says("2 nodes left running");
    assert_eq!(failed.json()["error"]["kind"], "quota");

    cloud.world().broken = Some("terminate");
    user.run("down default -y")
        .exits(1)
        .says("may still be running")
        .says("not today");
    assert_eq!(user.run("list --json").json()[0]["state"], "degraded");
}

#[test]
fn a_queue_has_no_deadline_and_ctrl_c_says_what_is_left() {
    let cloud = Cloud::start();
    let (user, mut cluster) = (cloud.user("ann"), cloud.cluster(1));
    cluster["raylift"] = json!({"boot_timeout_s": 1});
    user.describe(&cluster);
    cloud.world().new_state = Some("queued");
    let up = user.spawn("up c.yaml -y");
    until("the backoff has passed the deadline", || {
        cloud.calls("list") > 13
    });
    signal(up.id(), "INT");
    Outcome::from(up.wait_with_output().unwrap())
        .exits(130)
        .says("left running: `head (queued)`")
        .says("raylift down default");
    assert_eq!(user.status("default")["state"], "queued");
}

#[test]
fn down_needs_no_local_write() {
    let cloud = Cloud::start();
    let user = cloud.user("ann");
    user.up();
    user.sh(
        "rm -r raylift/state raylift/cache/configs && touch raylift/state raylift/cache/configs",
    )
    .ok();
    user.run("down c.yaml -y").ok();
    assert_eq!(cloud.live().len(), 0);
}

#[test]
fn replacing_the_head_is_confirmed_on_its_own() {
    if let Some(what) = missing(Need::Program("script")) {
        return skip(&what);
    }
    let cloud = Cloud::start();
    let (user, mut cluster) = (cloud.user("ann"), cloud.cluster(1));
    user.describe(&cluster);
    user.up();
    cluster["available_node_types"]["head"] = json!({"node_config": {"size": "large"}});
    user.describe(&cluster);
    let answer = |keys: &str| {
        user.sh(&format!(
            "printf '{keys}' | script -qec 'raylift up c.yaml' /dev/null"
        ))
    };
    answer("y\\nn\\n")
        .exits(1)
        .says("Replace the head?")
        .says("cancelled");
    user.run("stop default -y").ok();
    answer("y\\nn\\n")
        .exits(1)
        .says("Replace the head?")
        .says("cancelled");
    assert_eq!(cloud.live(), ["i-1", "i-2"]);
    answer("y\\ny\\n").ok();
    assert_eq!(
        cloud.live(),
        ["i-3", "i-4"],
        "a worker that starts by itself cannot join another head"
    );
}

#[test]
fn rays_usage_reports_are_announced_unless_they_are_off() {
    let user = Cloud::start().user("ann");
    user.run("up c.yaml --dry-run")
        .ok()
        .says("usage statistics");
    user.run("up c.yaml --dry-run --disable-usage-stats")
        .ok()
        .never_says("usage statistics");
}

#[test]
fn timings_account_for_each_node_from_start_to_end() {
    let user = Cloud::start().user("ann");
    let summary = user
        .run("up c.yaml -y --timings --json")
        .ok()
        .says("where the time went")
        .json();
    let spans = summary["timings"].as_array().unwrap();
    let of = |node: Value| spans.iter().filter(move |span| span["node"] == node);
    assert_eq!(of(Value::Null).next().unwrap()["start"], 0.0);
    for node in ["head", "w-1", "w-2"] {
        let own: Vec<_> = of(json!(node))
            .map(|span| ["start", "seconds"].map(|key| span[key].as_f64().unwrap()))
            .collect();
        assert_eq!(of(json!(node)).next().unwrap()["step"], "creating");
        assert!(
            own.windows(2)
                .all(|pair| (pair[0][0] + pair[0][1] - pair[1][0]).abs() < 0.002),
            "{own:?}"
        );
    }
    assert!(
        user.run("up c.yaml --json")
            .ok()
            .json()
            .get("timings")
            .is_none()
    );

    let failed = user
        .run("up c.yaml --min-workers 3 --max-workers 3 --timings --json")
        .exits(2)
        .json();
    assert_eq!(
        (&failed["error"]["kind"], &failed["timings"][0]["start"]),
        (&json!("usage"), &json!(0.0))
    );
}

#[test]
fn down_keeps_the_record_of_a_place_that_it_cannot_search() {
    let cloud = Cloud::start();
    let (user, mut cluster) = (cloud.user("ann"), cloud.cluster(0));
    let store = || {
        user.run_with_input(&["secret", "set", "ZONE"], "far-away")
            .ok()
    };
    cluster["provider"]["zone"] = json!("${secret:ZONE}");
    user.describe(&cluster);
    store();
    user.up();
    user.run("secret remove ZONE").ok();
    user.describe(&cloud.cluster(0));
    user.run("down c.yaml -y")
        .exits(2)
        .says("where the cluster was before")
        .says("`--forget`");
    store();
    user.run("down c.yaml -y").ok();
    assert_eq!(cloud.live(), [""; 0]);
}

#[test]
fn start_applies_no_edit_and_a_name_is_not_taken_for_a_pin() {
    let cloud = Cloud::start();
    let user = cloud.user("ann");
    user.up();
    user.run("stop default -y").ok();
    user.describe(&cloud.cluster(3));
    let started = user
        .run("start c.yaml -y --json")
        .ok()
        .says("`up` applies that");
    assert_eq!(
        (started.plan().as_str(), user.up().as_str()),
        ("power-on head, power-on w-1 w-2", "create w-3")
    );
    user.run("status default --locked")
        .exits(2)
        .says("nothing pins it");
}
