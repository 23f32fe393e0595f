//! Single cases of `up`, `down` and `stop`.

use std::time::Duration;

use raylift_core::api::{ErrorKind, Result};
use raylift_core::plan::{ClusterState, MachineState};
use serde_json::json;
use tokio::time::sleep;

use super::{User, plan, simulate};

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(
        error.kind == kind && error.message.contains(words),
        "{error:?}"
    );
}

/// Runs a test for each number of steps, until it says that its command has ended within them.
fn at_every_step(test: impl AsyncFn(User, usize) -> bool) {
    let has_ended = |steps: &usize| {
        let mut has_ended = false;
        simulate(0, async |user| has_ended = test(user, *steps).await);
        has_ended
    };
    let steps = (1..).find(has_ended).unwrap();
    assert!(steps > 10, "the command has taken only {steps} steps");
}

#[test]
fn up_converges_after_a_kill_at_every_step() {
    at_every_step(async |user, steps| {
        let has_ended = user.world.interrupt_after(steps, user.up()).await.is_some();
        user.up().await.unwrap();
        user.assert_converged(2..=2).await;
        assert_eq!(user.world.lock().ever_created, 3, "at step {steps}");
        has_ended
    });
}

#[test]
fn down_leaks_nothing_after_a_kill_of_either_command_at_every_step() {
    for kills_down in [false, true] {
        at_every_step(async |user, steps| {
            let has_ended = if kills_down {
                user.up().await.unwrap();
                user.world
                    .interrupt_after(steps, user.down())
                    .await
                    .is_some()
            } else {
                user.world.interrupt_after(steps, user.up()).await.is_some()
            };
            // With no record, and at once, so that the last create is not listed yet.
            user.elsewhere().down().await.unwrap();
            assert_eq!(user.world.lock().ids(), [""; 0], "at step {steps}");
            has_ended
        });
    }
}

#[test]
fn a_preempted_machine_is_replaced_and_an_unknown_one_is_not() {
    simulate(0, async |user| {
        assert_eq!(
            plan(&user.up().await.unwrap()),
            "create head, create w-1 w-2"
        );
        user.world.lock().machines[1].state = MachineState::Failed;
        assert_eq!(user.status().await.state, ClusterState::Degraded);
        assert_eq!(plan(&user.up().await.unwrap()), "replace w-1");
        user.world.lock().machines[1].state = MachineState::Unknown;
        assert_fails(
            user.up().await,
            ErrorKind::Timeout,
            "gave up after 900 s: odd",
        );
        assert_eq!(user.world.lock().ids(), ["i-1", "i-3", "i-4"]);
    });
}

#[test]
fn success_means_that_ray_lists_the_nodes() {
    simulate(0, async |mut user| {
        user.workers()["min_workers"] = json!(1);
        user.world.lock().workers_never_join = true;
        assert_fails(
            user.up().await,
            ErrorKind::Timeout,
            "node `w-1`: gave up after 10 s: Ray does not list it",
        );
    });
}

#[test]
fn a_call_that_stays_pending_is_given_up() {
    simulate(0, async |user| {
        user.world.lock().endless = Some("create");
        assert_fails(
            user.up().await,
            ErrorKind::Timeout,
            "gave up after 900 s: almost there",
        );
    });
}

#[test]
fn a_step_that_does_not_last_is_given_up() {
    simulate(0, async |user| {
        user.up().await.unwrap();
        user.stop().await.unwrap();
        user.world.lock().stops_again = true;
        assert_fails(
            user.up().await,
            ErrorKind::NodeFailed,
            "`power-on` does not last",
        );
    });
}

#[test]
fn a_second_up_waits_for_the_first_and_then_has_nothing_to_do() {
    simulate(0, async |user| {
        let second = async {
            user.until("the head is set up", |world| {
                world.live().any(|machine| machine.is_set_up)
            })
            .await;
            sleep(Duration::from_millis(10)).await;
            user.elsewhere().up().await.unwrap()
        };
        let (first, second) = tokio::join!(user.up(), second);
        assert_eq!(
            (
                first.unwrap().changed,
                second.changed,
                user.world.lock().ray_starts
            ),
            (true, false, 1)
        );
    });
}
