//! The controller against the fake cloud and its GCS.

use raylift_rig::{Need, Outcome, User, signal, test, until};
use serde_json::{Value, json};

use crate::fake::Cloud;

/// Workers `w` have one CPU, and go after a second without work.
fn scaling(cloud: &Cloud, min: u32) -> (User, Value) {
    let (user, mut cluster) = (cloud.user("ann"), cloud.cluster(min));
    (cluster["cluster_name"], cluster["raylift"]) = (json!("c"), json!({"autoscaler": "here"}));
    cluster["available_node_types"]["w"]["resources"] = json!({"CPU": 1});
    cluster["idle_timeout_minutes"] = json!(0.02);
    user.describe(&cluster);
    (user, cluster)
}

fn workers(cloud: &Cloud) -> usize {
    cloud.live().len().saturating_sub(1)
}

fn pid(user: &User) -> Option<u32> {
    std::fs::read_to_string(user.path("raylift/state/controllers/fake/c/pid"))
        .ok()?
        .trim()
        .parse()
        .ok()
}

fn told(user: &User) -> String {
    user.run("monitor c.yaml --no-follow --lines 5000")
        .ok()
        .stdout
}

/// Waits until the controller has read Ray, or tried to, several times more.
fn some_rounds(cloud: &Cloud) {
    let before = cloud.world().ray.readings;
    until("the autoscaler has gone round", || {
        cloud.world().ray.readings > before + 6
    });
}

#[test]
fn demand_adds_workers_up_to_the_maximum_and_idle_ones_are_drained_first() {
    let cloud = Cloud::start();
    let (user, _) = scaling(&cloud, 1);
    assert_eq!(
        (user.up(), user.up()),
        ("create head, create w-1".into(), String::new())
    );
    cloud.world().ray.set_tasks(30);
    until("the maximum is reached", || {
        user.status("c")["ray"]["alive_nodes"] == 10
    });
    until("the rest is explained", || {
        user.status("c")["ray"]["pending"][0]["obstacle"] == "maximum"
    });
    user.run("status c")
        .ok()
        .says("21 × {CPU: 1} (`max_workers` is reached)")
        .says("9/9 CPU")
        .says("running on this machine");
    assert!(
        cloud
            .world()
            .ray
            .reported
            .infeasible_resource_requests
            .is_empty(),
        "Ray would fail that work"
    );
    assert_eq!(user.up(), "", "`up` keeps what the autoscaler added");

    cloud.world().ray.set_tasks(0);
    until("the minimum is left", || workers(&cloud) == 1);
    assert_eq!(cloud.world().ever_created, 10);
    assert_eq!(cloud.world().undrained, [""; 0]);
    let told = told(&user);
    assert!(
        told.contains("create w-2 … w-6 (5 nodes): for 29 × {CPU: 1}")
            && told.contains("idle for more than 1 s"),
        "{told}"
    );

    let controller = pid(&user).unwrap();
    user.run("down c -y").ok();
    assert_eq!(
        (
            cloud.live().len(),
            user.sh(&format!("grep -c __controller /proc/{controller}/cmdline"))
                .status
                == Some(0)
        ),
        (0, false)
    );
}

#[test]
fn the_zones_of_prepare_are_used_and_status_shows_a_failed_launch() {
    let cloud = Cloud::start();
    let (user, mut cluster) = scaling(&cloud, 0);
    cloud.world().node_types = json!({"spare": {"zones": ["east", "west"]}});
    cloud.world().full = vec!["w", "east"];
    cluster["available_node_types"]["w"]["priority"] = json!(1);
    cluster["available_node_types"]["spare"] = json!({"resources": {"CPU": 1}, "max_workers": 9});
    user.describe(&cluster);
    user.up();
    cloud.world().ray.set_tasks(2);
    until("two workers run", || {
        user.status("c")["ray"]["alive_nodes"] == 3
    });
    let placed: Vec<_> = cloud.world().machines[1..]
        .iter()
        .map(|one| format!("{} {}", one.node_type(), one.unit["zone"]))
        .collect();
    assert_eq!(placed, [r#"spare "west""#; 2]);
    user.run("status c")
        .ok()
        .says("`w-2`: plugin `fake` 1.0.0: the zone has no such machine left");
}

#[test]
fn status_tells_why_the_controller_waits_and_why_it_has_removed_the_cluster() {
    let cloud = Cloud::start();
    let (user, mut cluster) = scaling(&cloud, 0);
    cluster["raylift"]["autostop"] = json!({"action": "delete", "idle_minutes": 0.05});
    user.describe(&cluster);
    cloud.world().ray.set_tasks(3);
    user.up();
    until("three workers run", || {
        user.status("c")["ray"]["alive_nodes"] == 4
    });
    cloud.world().ray.is_silent = true;
    cloud.world().ray.set_tasks(0);
    some_rounds(&cloud);
    user.run("status c")
        .ok()
        .says("but held back: Ray does not answer");
    assert_eq!((workers(&cloud), cloud.calls("terminate")), (3, 0));

    cloud.world().ray.is_silent = false;
    until("autostop has removed the head", || {
        cloud.live().is_empty() && pid(&user).is_none()
    });
    user.run("status c.yaml")
        .ok()
        .says("is absent")
        .says("its autoscaler removed it at 20")
        .says("Z, since it has had no work for 3 s");
    assert_eq!(user.run("list --json").json(), json!([]));
}

#[test]
fn a_killed_controller_is_restarted_and_status_says_when_there_is_none() {
    let cloud = Cloud::start();
    let (user, mut cluster) = scaling(&cloud, 0);
    user.up();
    let first = pid(&user).unwrap();
    cloud.world().ray.set_tasks(4);
    until("it creates", || cloud.world().ever_created > 1);
    signal(first, "KILL");
    until("another has carried on", || {
        pid(&user) != Some(first) && user.status("c")["ray"]["alive_nodes"] == 5
    });
    assert_eq!(cloud.world().ever_created, 5);

    user.sh("kill -KILL -- -$(cat raylift/state/controllers/fake/c/keeper)")
        .ok();
    until("it shows", || {
        user.status("c")["controller"]["running"] == false
    });
    user.run("status c")
        .ok()
        .says("not running: nothing scales, heals or stops the cluster");
    assert_eq!(
        (user.up(), user.status("c")["controller"]["running"].clone()),
        ("controller head".into(), json!(true))
    );

    user.run("down c -y --workers-only")
        .ok()
        .says("adds no worker until the next `up`");
    until("it is paused", || told(&user).contains("it is paused"));
    assert_eq!(workers(&cloud), 0);
    assert_eq!(user.up(), "controller head");
    until("it scales again", || workers(&cloud) == 4);

    cluster["raylift"] = json!({"autoscaler": false});
    user.describe(&cluster);
    assert_eq!(
        (user.up(), pid(&user), workers(&cloud)),
        ("controller head".into(), None, 4)
    );
    user.run("status c").ok().says("off, so nothing scales");
    for args in [
        "up c.yaml -y --no-wait",
        "monitor c",
        "run c.yaml -n d --detach -- true",
    ] {
        user.run(args).exits(2).says("needs an autoscaler");
    }
}

#[test]
fn stop_keeps_the_machines_and_start_brings_them_back() {
    let cloud = Cloud::start();
    let (user, mut cluster) = scaling(&cloud, 2);
    user.run("start c.yaml -y")
        .exits(1)
        .says("has no head to start");
    user.up();
    assert_eq!(
        user.run("stop c -y --json").ok().plan(),
        "power-off head, power-off w-1 w-2"
    );
    assert_eq!(
        (
            user.status("c")["state"].clone(),
            user.run("stop c --json").ok().json()["changed"].clone()
        ),
        (json!("stopped"), json!(false))
    );
    assert_eq!(
        user.run("start c -y --json").ok().plan(),
        "power-on head, power-on w-1 w-2"
    );
    assert_eq!(
        (
            user.status("c")["controller"]["running"].clone(),
            cloud.world().ever_created
        ),
        (json!(true), 3)
    );

    // An age limit holds however busy the cluster is.
    cloud.world().ray.set_tasks(2);
    cluster["raylift"]["autostop"] = json!({"action": "stop", "max_age_minutes": 0.1});
    user.describe(&cluster);
    user.up();
    until("it has stopped itself", || {
        let reason = user.status("c")["reason"].to_string();
        reason.contains("its autoscaler stopped it at 20")
            && reason.contains("it has reached its maximum age of 6 s")
    });
    assert_eq!(
        cloud
            .world()
            .machines
            .iter()
            .map(|machine| machine.state())
            .collect::<Vec<_>>(),
        ["stopped"; 3]
    );
    user.run("down c -y").ok();
    assert_eq!(cloud.live().len(), 0);
}

#[test]
fn what_nothing_would_carry_out_is_refused() {
    let user = crate::user();
    let check = |provider: &str, options: &str| {
        user.write(
            "c.yaml",
            format!("provider: {provider}\nraylift: {options}\n"),
        );
        user.run("validate c.yaml")
    };
    let (local, hosts) = ("{type: localhost}", "{type: local, head_ip: 192.0.2.1}");
    check(
        local,
        "{autoscaler: off, autostop: {action: delete, idle_minutes: 5}}",
    )
    .exits(2)
    .says("nothing would enforce")
    .says("c.yaml:2");
    check(local, "{autostop: {action: stop, idle_minutes: 5}}")
        .exits(2)
        .says("`localhost` cannot stop machines");
    check(local, "{autostop: {action: delete}}")
        .exits(2)
        .says("needs `idle_minutes`");
    check(
        hosts,
        "{autoscaler: here, autostop: {action: delete, idle_minutes: 5}}",
    )
    .ok()
    .says("only while this machine is awake");
    check(local, "{}").ok();
    user.run("stop c.yaml -y")
        .exits(2)
        .says("cannot stop machines and keep their disks");
}

#[test]
fn down_in_mid_burst_leaves_nothing() {
    for created in [2, 5, 8] {
        let cloud = Cloud::start();
        let (user, _) = scaling(&cloud, 0);
        user.up();
        let monitor = user.spawn("monitor c");
        cloud.world().ray.set_tasks(9);
        until("the burst is under way", || {
            cloud.world().ever_created >= created
        });
        user.run("down c -y").ok();
        Outcome::from(monitor.wait_with_output().unwrap()).ok();
        assert_eq!(cloud.live(), [""; 0]);
    }
}

#[test]
fn autostop_outlasts_a_down_that_fails() {
    let cloud = Cloud::start();
    let (user, mut cluster) = scaling(&cloud, 1);
    cluster["raylift"]["autostop"] = json!({"action": "delete", "idle_minutes": 0.05});
    user.describe(&cluster);
    cloud.world().jobs.push("python train.py");
    user.up();
    cloud.world().broken = Some("terminate");
    user.run("down c -y").exits(1);
    cloud.world().broken = None;
    cloud.world().jobs.clear();
    until("autostop has finished it", || cloud.live().is_empty());
}

#[test]
fn two_thousand_nodes_converge_on_a_cloud_that_fails_and_preempts() {
    crate::component("fake");
    test(&[Need::Full], || {
        let cloud = Cloud::start();
        let (user, mut cluster) = scaling(&cloud, 0);
        for (name, min, max) in [("w", 10, 1200), ("x", 0, 700), ("y", 0, 500)] {
            cluster["available_node_types"][name] =
                json!({"resources": {"CPU": 1}, "min_workers": min, "max_workers": max});
        }
        (cluster["max_workers"], cluster["upscaling_speed"]) = (json!(2000), json!(8));
        cluster["raylift"]["join_timeout_s"] = json!(10);
        user.describe(&cluster);
        user.up();
        let alive = || {
            cloud
                .world()
                .machines
                .iter()
                .filter(|one| one.state() == "running" && !one.ray_ended)
                .count()
                - 1
        };
        cloud.world().chaos = Some(fastrand::Rng::with_seed(5));
        cloud.world().ray.set_tasks(2500);
        let mut random = fastrand::Rng::with_seed(6);
        for size in [300, 1000, 1900, 2000] {
            until("the cluster has grown", || alive() >= size);
            for machine in cloud.world().machines[1..].iter_mut() {
                match random.u8(..40) {
                    0 => machine.state = Some("preempted"),
                    1 => machine.ray_ended = true,
                    _ => {}
                }
            }
            (size == 1000).then(|| signal(pid(&user).unwrap(), "KILL"));
        }
        until("every loss is made good", || alive() == 2000);
        assert_eq!(workers(&cloud), 2000);
        cloud.world().ray.set_tasks(0);
        until("the minimum is left", || {
            workers(&cloud) == 10 && alive() == 10
        });

        let world = cloud.world();
        let limits = [("", 2000), ("w", 1200), ("x", 700), ("y", 500)];
        assert!(
            limits.iter().all(|(name, max)| world.peaks[*name] <= *max),
            "{:?}",
            world.peaks
        );
        assert!(
            world.undrained.is_empty() && world.ever_created > 2100,
            "{:?} of {}",
            world.undrained,
            world.ever_created
        );
        drop(world);
        user.run("down c -y").ok();
        assert_eq!(cloud.live(), [""; 0]);
    });
}
