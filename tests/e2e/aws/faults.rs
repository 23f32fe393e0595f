//! Whatever goes wrong, no instance is launched twice and none is left.

use std::collections::BTreeSet;

use raylift_rig::{Aws, User, test, until};
use serde_json::json;

use super::{QUICK, SLOW, down_leaves_nothing, each, inputs, make_spot, person, start, text};

#[test]
fn throttling_outages_and_lost_replies_make_no_duplicate() {
    test(QUICK, || {
        let (aws, user, _) = start(3, 2);
        aws.set(json!({"lag": 2, "page_size": 1}));
        for action in [
            "CreateRole",
            "AddRoleToInstanceProfile",
            "ImportKeyPair",
            "CreateSecurityGroup",
        ] {
            aws.fault(action, json!(["lose"]));
        }
        aws.fault("PutRolePolicy", json!(["throttle"]));
        aws.fault("RunInstances", json!(["lose", "throttle", 503, "lose"]));
        aws.fault(
            "DescribeInstances",
            json!(["none", "throttle", "none", 500]),
        );
        aws.fault("CreateTags", json!(["lose", "throttle"]));
        user.up();
        assert_eq!((aws.made(), user.up()), (3, String::new()));
        aws.fault("TerminateInstances", json!(["throttle", "lose"]));
        aws.fault("DeleteSecurityGroup", json!(["throttle", "lose"]));
        down_leaves_nothing(&aws, &user);
    });
}

#[test]
fn other_zones_are_tried_then_on_demand_on_request_and_a_quota_is_named() {
    test(QUICK, || {
        let (aws, user, mut cluster) = start(5, 4);
        make_spot(&mut cluster);
        user.describe(&cluster);
        aws.set(json!({"capacity": {"us-west-2a spot": 2, "us-west-2b spot": 1}}));
        user.run("up c.yaml -y")
            .exits(1)
            .says("InsufficientInstanceCapacity");
        assert_eq!(
            each(&aws, "zone")[1..],
            ["us-west-2a", "us-west-2a", "us-west-2b"]
        );

        cluster["provider"]["on_demand_fallback"] = json!(true);
        user.describe(&cluster);
        aws.set(json!({"quotas": {"on-demand": 1}}));
        user.run("up c.yaml -y")
            .exits(1)
            .says("`Running On-Demand Standard (A, C, D, H, I, M, R, T, Z) instances` (L-1216C47A)")
            .says("request-service-quota-increase");
        aws.set(json!({"quotas": {}}));
        assert_eq!(user.up(), "create vm-4");
        assert_eq!(
            each(&aws, "spot"),
            ["false", "true", "true", "true", "false"]
        );
        down_leaves_nothing(&aws, &user);
    });
}

/// Ends the launches once they have their instances, at which nothing answers.
fn launch_at_once(aws: &Aws, users: [&User; 2], count: usize) {
    aws.take_log();
    let mut launches = users.map(|user| user.spawn("up c.yaml -y"));
    let mut log = Vec::new();
    until("both have had their answers", || {
        log.extend(aws.take_log());
        let is_launch = |call: &&serde_json::Value| call["action"] == "RunInstances";
        let keys: BTreeSet<_> = log
            .iter()
            .filter(is_launch)
            .map(|call| text(&call["input"]["KeyName"]))
            .collect();
        keys.len() == 2 && aws.instances().len() >= count
    });
    // Longer than either waits for the list.
    std::thread::sleep(std::time::Duration::from_secs(8));
    for launch in &mut launches {
        launch.kill().and_then(|()| launch.wait()).unwrap();
    }
}

#[test]
fn two_computers_that_launch_at_once_double_no_node() {
    test(QUICK, || {
        let (aws, laptop, cluster) = start(0, 6);
        let desktop = person(&aws, "ann", &cluster);
        aws.set(json!({"lag": 4, "latency": 0.05}));
        launch_at_once(&aws, [&laptop, &desktop], 7);
        assert_eq!(aws.made(), 7);
    });
}

#[test]
fn a_token_whose_instances_are_gone_is_passed_over() {
    test(QUICK, || {
        let (aws, user, _) = start(2, 1);
        user.up();
        for (made, is_forgotten) in [(3, false), (4, true)] {
            aws.ask("interrupt", json!({"instance": each(&aws, "id")[1]}));
            until("it is gone", || aws.instances().len() == 1);
            if is_forgotten {
                aws.ask("forget_terminated", json!({}));
            }
            aws.take_log();
            assert_eq!((user.up(), aws.made()), ("create vm-1".into(), made));
            let launches = inputs(&aws.take_log(), "RunInstances");
            let tokens: Vec<_> = launches.iter().map(|it| &it["ClientToken"]).collect();
            assert_eq!(tokens.len(), if is_forgotten { 3 } else { 1 }, "{tokens:?}");
        }
    });
}

/// Kills raylift as soon as AWS has answered this many of its calls. False if it ended first.
fn kill_after_calls(aws: &Aws, user: &User, args: &str, calls: usize) -> bool {
    aws.take_log();
    let (mut child, mut seen) = (user.spawn(args), 0);
    until("it has come so far", || {
        seen += aws.take_log().len();
        seen >= calls || child.try_wait().unwrap().is_some()
    });
    let has_ended = child.try_wait().unwrap().is_some();
    child.kill().and_then(|()| child.wait()).unwrap();
    !has_ended
}

#[test]
fn no_stopped_instance_is_lost_or_doubled_after_a_kill_at_any_call() {
    test(SLOW, || {
        let (aws, user, mut cluster) = start(2, 1);
        cluster["provider"]["cache_stopped_nodes"] = json!(true);
        user.describe(&cluster);
        user.up();
        aws.set(json!({"latency": 0.03}));
        for calls in 1.. {
            let down_was_killed = kill_after_calls(&aws, &user, "down c.yaml -y", calls);
            user.run("down c.yaml -y").ok();
            let up_was_killed = kill_after_calls(&aws, &user, "up c.yaml -y", calls);
            user.up();
            assert_eq!(each(&aws, "state"), ["running"; 2], "{calls}");
            assert_eq!(aws.made(), 2, "{calls}");
            if !down_was_killed && !up_was_killed {
                assert!(calls > 8);
                break;
            }
        }
    });
}

#[test]
fn up_and_down_converge_after_a_kill_at_any_call() {
    test(SLOW, || {
        let (aws, user, _) = start(3, 2);
        aws.set(json!({"latency": 0.03}));
        for calls in 1.. {
            let before = aws.made();
            let up_was_killed = kill_after_calls(&aws, &user, "up c.yaml -y", calls);
            // Half the time it is finished, and half the time removed as it is.
            if calls % 2 == 0 {
                user.up();
                assert_eq!(
                    (aws.made() - before, user.up()),
                    (3, String::new()),
                    "{calls}"
                );
                kill_after_calls(&aws, &user, "down c.yaml -y", calls / 2);
            }
            down_leaves_nothing(&aws, &user);
            assert!(aws.made() - before <= 3, "{calls}");
            if !up_was_killed {
                assert!(calls > 15);
                break;
            }
        }
    });
}
