//! Seeded random schedules of commands, edits, kills and faults.
//!
//! Whatever has happened, one `up` without faults must converge, and `down` must leave nothing. The world checks
//! all along that no machine is doubled and no maximum is passed. `RAYLIFT_TEST_SEEDS=FROM..TO` runs other seeds.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::world::{Faults, LIST_LAG};
use super::{User, simulate};

#[allow(clippy::disallowed_methods, reason = "a test may be told its seeds")]
fn run_all(seeds: Range<u64>, schedule: impl AsyncFn(User, Rng) + Sync) {
    let chosen = std::env::var("RAYLIFT_TEST_SEEDS").ok().map(|range| {
        let (from, to) = range.split_once("..").expect("write FROM..TO");
        from.parse().unwrap()..to.parse().unwrap()
    });
    let run = |seed: u64| {
        simulate(seed, async |user| {
            schedule(user, Rng::with_seed(!seed)).await
        })
    };
    let fails = |seed: &u64| catch_unwind(AssertUnwindSafe(|| run(*seed))).is_err();
    let seeds = chosen.unwrap_or(seeds);
    let half = |first| Vec::from_iter(seeds.clone().skip(first).step_by(2).filter(fails).take(3));
    let failed = std::thread::scope(|scope| {
        let other = scope.spawn(|| half(1));
        [half(0), other.join().unwrap()].concat()
    });
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}

fn random_faults(random: &mut Rng) -> Faults {
    let mut sometimes = |probability: f64| if random.bool() { probability } else { 0.0 };
    Faults {
        errors: sometimes(0.15),
        lost_connections: sometimes(0.02),
        deaths: sometimes(0.02),
    }
}

fn edit(user: &mut User, random: &mut Rng) {
    let (version, max) = (random.u8(..), random.u64(..4));
    match random.u8(..8) {
        0 => user.workers()["node_config"] = json!({"size": version}),
        1 => user.file["available_node_types"]["head"]["node_config"] = json!({"size": version}),
        2 => user.file["setup_commands"] = json!([format!("fake-setup {version}")]),
        3 => user.file["head_start_ray_commands"] = json!([format!("fake-start-head {version}")]),
        4 | 5 => {
            (user.workers()["min_workers"], user.workers()["max_workers"]) =
                (random.u64(..=max).into(), max.into())
        }
        _ => {}
    }
}

fn limits(user: &mut User) -> [usize; 2] {
    ["min_workers", "max_workers"].map(|key| user.workers()[key].as_u64().unwrap() as usize)
}

async fn assert_down_leaves_nothing(user: &User) {
    user.down().await.unwrap();
    sleep(LIST_LAG).await;
    assert_eq!(
        user.world.lock().ids(),
        [""; 0],
        "`down` has leaked machines"
    );
}

/// Runs a few commands, any of which may fail or be killed.
async fn commands(mut user: User, mut random: Rng) {
    let world = user.world.clone();
    world.lock().workers_start_themselves = random.u8(..4) == 0;
    world.lock().faults = random_faults(&mut random);
    for turn in 0..random.usize(1..=3) {
        edit(&mut user, &mut random);
        let (steps, choice) = (
            if random.bool() {
                random.usize(1..70)
            } else {
                1 << 30
            },
            random.u8(..8),
        );
        let command = async {
            match choice {
                0 if turn > 0 => drop(user.down().await),
                1 if turn > 0 => drop(user.stop().await),
                2 => {
                    world.lock().checks_keys = false;
                    let colleague = user.elsewhere();
                    let _ = tokio::join!(user.up(), colleague.up());
                }
                _ => drop(user.up().await),
            }
        };
        world.interrupt_after(steps, command).await;
        // The next command may lower a maximum or replace the head, and can only go by the list.
        if turn < 2 && random.bool() {
            sleep(LIST_LAG).await;
        }
    }
    world.lock().faults = Faults::default();
    if random.u8(..4) == 0 {
        // At once and with no record, so that the last create may not be listed yet.
        return assert_down_leaves_nothing(&user.elsewhere()).await;
    }
    sleep(LIST_LAG).await;
    user.up_with(raylift_core::api::UpRequest {
        overwrite: true,
        ..Default::default()
    })
    .await
    .unwrap();
    let [min, max] = limits(&mut user);
    user.assert_converged(min..=max).await;
    assert_down_leaves_nothing(&user).await;
}

/// Changes the demand under a controller that may be killed.
async fn autoscaling(mut user: User, mut random: Rng) {
    let (world, min, max) = (user.world.clone(), random.usize(..2), random.usize(2..5));
    (user.workers()["min_workers"], user.workers()["max_workers"]) = (min.into(), max.into());
    world.lock().workers_start_themselves = random.u8(..4) == 0;
    user.up().await.unwrap();
    world.lock().faults = random_faults(&mut random);
    let mut controller = user.controller(Value::Null).await;
    for _ in 0..random.usize(1..=3) {
        world.set_tasks(random.usize(1..7));
        let time = sleep(Duration::from_millis(random.u64(..5000)));
        if world
            .interrupt_after(random.usize(1..80), time)
            .await
            .is_none()
        {
            controller.shutdown().await;
            sleep(LIST_LAG).await;
            controller = user.controller(Value::Null).await;
        }
    }
    world.lock().faults = Faults::default();
    let wanted = world.lock().tasks.clamp(min, max);
    user.until("it fits the demand", |world| {
        world.workers() == wanted && world.ray_nodes().count() == wanted + 1
    })
    .await;
    world.set_tasks(0);
    user.until("the minimum is left", |world| {
        world.machines.len() == min + 1 && world.ray_nodes().count() == min + 1
    })
    .await;
    controller.shutdown().await;
    user.up().await.unwrap();
    user.assert_converged(min..=min).await;
    assert_down_leaves_nothing(&user).await;
}

#[test]
fn commands_converge_after_any_faults() {
    run_all(0..900, commands);
}

#[test]
fn the_autoscaler_follows_demand_through_any_faults() {
    run_all(0..100, autoscaling);
}
