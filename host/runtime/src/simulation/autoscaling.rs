//! Single cases of the controller.

use std::time::Duration;

use raylift_core::plan::MachineState;
use raylift_core::tags;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{User, simulate};

const A_WHILE: Duration = Duration::from_secs(60);

#[track_caller]
fn assert_told(user: &User, words: &str) {
    assert!(user.told().contains(words), "{}", user.told());
}

#[test]
fn a_worker_stays_for_as_long_as_ray_refuses_to_drain_it() {
    simulate(0, async |user| {
        user.up().await.unwrap();
        let _controller = user.controller(Value::Null).await;
        user.world.set_tasks(30);
        user.until("the maximum is reached", |world| {
            world.ray_nodes().count() == 10
        })
        .await;
        assert!(
            user.world
                .lock()
                .reported
                .infeasible_resource_requests
                .is_empty(),
            "Ray would fail that work"
        );
        user.world.lock().ray_refuses_drains = true;
        user.world.set_tasks(0);
        sleep(A_WHILE).await;
        assert_told(&user, "so it stays");
        assert_eq!(user.world.lock().workers(), 9);
        user.world.lock().ray_refuses_drains = false;
        user.until("the minimum is left", |world| world.workers() == 2)
            .await;
        assert_eq!(user.world.lock().ever_created, 10);
    });
}

#[test]
fn a_full_zone_and_a_full_type_make_way_for_the_next_choice() {
    simulate(0, async |mut user| {
        user.workers()["min_workers"] = json!(0);
        let mut spare = user.workers().clone();
        (spare["zones"], user.workers()["priority"]) = (json!(["east", "west"]), json!(1));
        user.file["available_node_types"]["spare"] = spare;
        user.world.lock().full = vec!["w", "east"];
        user.up().await.unwrap();
        let _controller = user.controller(Value::Null).await;
        let zones = || {
            Vec::from_iter(
                user.world
                    .lock()
                    .live()
                    .filter_map(|machine| machine.zone.clone()),
            )
        };

        user.world.set_tasks(2);
        user.until("two workers run", |world| world.ray_nodes().count() == 3)
            .await;
        assert_eq!(zones(), ["west"; 2]);
        assert_told(
            &user,
            "zone `east` has no capacity for `spare`, so `west` is tried",
        );
        let failures = user.world.lock().reported.failed_instance_requests.clone();
        assert!(failures.iter().any(
            |one| one.ray_node_type_name == "w" && one.reason.contains("no such machine left")
        ));

        user.world.lock().full = vec!["w"];
        user.world.set_tasks(3);
        user.until("a third runs", |world| world.workers() == 3)
            .await;
        assert_eq!(zones(), ["west"; 3], "the zone that was full is remembered");
    });
}

#[test]
fn dead_preempted_and_never_joining_workers_are_replaced() {
    simulate(0, async |user| {
        user.up().await.unwrap();
        let _controller = user.controller(Value::Null).await;
        sleep(A_WHILE).await;
        user.world.lock().machines[1].ray = None;
        user.world.lock().machines[2].state = MachineState::Failed;
        user.until("both are replaced", |world| {
            world.ids() == ["i-1", "i-4", "i-5"] && world.ray_nodes().count() == 3
        })
        .await;
        sleep(A_WHILE).await;

        user.world.lock().workers_never_join = true;
        user.world.lock().machines[1..]
            .iter_mut()
            .for_each(|machine| machine.ray = None);
        sleep(A_WHILE).await;
        assert_told(&user, "keeps dying, so its successor waits 5 s");
        assert_told(&user, "gave up after 10 s: Ray does not list it");
        assert_told(&user, "no `w` is launched for 5 s");
        user.world.lock().workers_never_join = false;
        user.until("the cluster is whole", |world| {
            world.workers() == 2 && world.ray_nodes().count() == 3
        })
        .await;
    });
}

#[test]
fn an_error_in_the_loop_removes_nothing_and_counts_as_work() {
    simulate(0, async |mut user| {
        user.workers()["min_workers"] = json!(0);
        user.up().await.unwrap();
        user.world.set_tasks(3);
        let controller = user
            .controller(json!({"action": "delete", "idle_minutes": 0.5}))
            .await;
        user.until("three workers run", |world| world.ray_nodes().count() == 4)
            .await;

        user.world.lock().ray_is_silent = true;
        user.world.set_tasks(0);
        sleep(A_WHILE).await;
        assert_told(&user, "held back: Ray does not answer");
        user.world.lock().broken = Some("list");
        user.world.lock().jobs.push("python serve.py");
        sleep(A_WHILE).await;
        user.world.lock().ray_is_silent = false;
        sleep(A_WHILE).await;
        assert_told(&user, "held back: not today");
        assert_eq!(user.world.lock().workers(), 3);

        user.world.lock().broken = None;
        sleep(A_WHILE).await;
        assert_eq!(
            user.world.lock().ids(),
            ["i-1"],
            "the idle workers go, and the job keeps the head"
        );
        user.world.lock().jobs.clear();
        controller.join_all().await;
        assert_eq!(user.world.lock().ids(), [""; 0]);
        assert_told(
            &user,
            "the cluster is removed now, since it has had no work for 30 s",
        );
        assert!(user.cluster().recorded().is_none());
    });
}

#[test]
fn a_worker_that_cannot_be_started_again_keeps_its_disk_unless_the_platform_stopped_it() {
    simulate(0, async |user| {
        user.up().await.unwrap();
        user.stop().await.unwrap();
        user.world.lock().machines[0].state = MachineState::Running;
        user.world.lock().machines[2].tags.remove(tags::KEPT);
        user.world.lock().broken = Some("power-on");
        assert!(
            user.up()
                .await
                .is_err_and(|error| error.message.contains("not today"))
        );
        let _controller = user.controller(Value::Null).await;
        sleep(3 * A_WHILE).await;
        let world = user.world.lock();
        assert_eq!(
            (world.ids(), world.machines[1].state),
            (vec!["i-1", "i-2", "i-4"], MachineState::Stopped)
        );
    });
}
