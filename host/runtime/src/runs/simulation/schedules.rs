//! The real watcher under seeded schedules of faults and kills, and what must hold when each run has ended.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use fastrand::Rng;
use raylift_core::api::{AttemptOutcome, Run, RunDownload, RunOptions, RunState};
use raylift_core::run::{Interruption, Place, Record, Stage, TryEnd};
use raylift_sys::lock;
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::{FAULTS_UNTIL_S, Sim, SimCluster, State, TICK_S, log_of};
use crate::runs::watcher::{Watcher, World};

fn new_record(rng: &mut Rng) -> Record {
    let options = RunOptions {
        max_retries: rng.u32(0..3),
        max_recoveries: [1, 10, 10][rng.usize(0..3)],
        timeout_s: (rng.u8(0..6) == 0).then(|| rng.u32(10..600)),
        capacity_timeout_s: [100, 3600, 3600][rng.usize(0..3)],
        keep_on_failure_s: [0, 100][rng.usize(0..2)],
        ..RunOptions::default()
    };
    let place = |file: &str| Place {
        file: file.into(),
        cluster: "c".into(),
        is_priced: true,
        keeps_outcome: true,
        ..Place::default()
    };
    let run = Run {
        id: "0123456789".into(),
        download: Some(RunDownload::default()),
        ..Run::default()
    };
    Record::new(
        run,
        options,
        ["first", "second"]
            .map(place)
            .into_iter()
            .take(rng.usize(1..=2))
            .collect(),
    )
}

/// Starts a watcher from the stored record again and again. Returns how many were killed.
async fn watch_to_the_end(sim: &Sim, mut rng: Rng) -> u32 {
    for kills in 0.. {
        let stored = serde_json::from_value(json!(lock(&sim.state).record)).unwrap();
        let life = if sim.now() < FAULTS_UNTIL_S {
            rng.u64(1..150_000)
        } else {
            40_000_000
        };
        if let Ok(ended) = timeout(
            Duration::from_millis(life),
            Watcher::new(sim, stored).watch(|_, _| false),
        )
        .await
        {
            ended.unwrap();
            return kills;
        }
        assert!(
            sim.now() < 40_000,
            "the run does not end: {:?}",
            lock(&sim.state).record
        );
        sleep(Duration::from_secs([0, 0, 5, 400][rng.usize(0..4)])).await;
    }
    unreachable!()
}

fn check_end(state: &State) {
    let (record, run) = (&state.record, &state.record.run);
    let tries: Vec<_> = state
        .clusters
        .values()
        .flat_map(SimCluster::tries)
        .collect();
    let count = |end| tries.iter().filter(|one| one.end == Some(end)).count() as u32;
    assert!(record.stage == Stage::Done && run.removed && !run.active);
    assert!(
        state.clusters.values().all(|cluster| !cluster.has_machines),
        "a machine has leaked"
    );
    match (run.state, run.exit_code) {
        (RunState::Succeeded, code) => assert!(code == Some(0) && count(TryEnd::Succeeded) > 0),
        (RunState::Cancelled, _) => assert!(state.request.is_some()),
        (RunState::Failed, Some(code)) => {
            let lost = run
                .attempts
                .iter()
                .filter(|it| it.outcome == Some(AttemptOutcome::MachinesLost))
                .count() as u32;
            assert!(
                code == 3
                    && (count(TryEnd::Failed) > record.options.max_retries
                        || lost > record.options.max_recoveries)
            );
        }
        (RunState::Failed, None) => assert!(run.failure.is_some()),
        (other, _) => panic!("it has ended as {other:?}"),
    }
    assert!(
        !state.success_is_stored || run.state == RunState::Succeeded,
        "a stored success is lost"
    );
    let has_files = |cluster: &SimCluster| {
        let mut outcomes = cluster.in_bucket.iter().chain(&cluster.on_client);
        outcomes.any(|it| it.files.is_some())
    };
    let download = run.download.as_ref().unwrap();
    let last = state.clusters.values().rfind(|it| !it.tries.is_empty());
    if last.is_some_and(has_files) {
        assert!(download.stored, "the last attempt's files are lost");
    } else if state.clusters.values().any(has_files) {
        let are_named = download.lost.concat().contains("an earlier attempt");
        assert!(download.stored || are_named, "earlier files are lost");
    }
    let log = String::from_utf8_lossy(&state.log);
    for attempt in &run.attempts {
        assert!(attempt.outcome.is_some() && attempt.ended.is_some() && attempt.reason.is_some());
        let Some(id) = &attempt.job else { continue };
        assert!(tries.iter().any(|one| one.id == *id), "`{id}` never ran");
        assert!(
            !attempt.log_is_complete || log.matches(&log_of(id)).count() == 1,
            "`{id}` in {log}"
        );
    }
}

async fn simulate(seed: u64) -> (Record, u32) {
    let mut rng = Rng::with_seed(seed);
    let cancel_at = (rng.u8(0..8) == 0).then(|| rng.u64(0..400));
    let state = State {
        record: new_record(&mut rng),
        full_until: [0; 2].map(|_| [0, 0, 200][rng.usize(0..3)]),
        rng: rng.fork(),
        log: Vec::new(),
        request: None,
        clusters: BTreeMap::new(),
        offline_until: 0,
        success_is_stored: false,
    };
    let sim = Sim {
        start: Instant::now(),
        state: Mutex::new(state),
        requested: Notify::new(),
    };
    let world = async {
        loop {
            sleep(Duration::from_secs(TICK_S)).await;
            let (state, now) = (&mut *lock(&sim.state), sim.now());
            state.tick(now);
            if cancel_at.is_some_and(|at| now >= at)
                && state.request.replace(Interruption::Cancelled).is_none()
            {
                sim.requested.notify_waiters();
            }
        }
    };
    let kills = tokio::select! {
        biased;
        () = world => unreachable!(),
        kills = watch_to_the_end(&sim, rng) => kills,
    };
    let state = lock(&sim.state);
    check_end(&state);
    (state.record.clone(), kills)
}

#[test]
fn every_run_ends_truly_under_a_thousand_schedules_of_faults_and_kills() {
    let (mut ends, mut kills) = (BTreeMap::<String, u32>::new(), 0);
    for seed in 0..1000 {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        let ended = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            runtime.block_on(simulate(seed))
        }));
        let (record, killed) = ended.unwrap_or_else(|_| panic!("with the seed {seed}"));
        let outcomes = record
            .run
            .attempts
            .iter()
            .map(|attempt| json!(attempt.outcome));
        outcomes
            .chain([json!([record.run.state])])
            .for_each(|end| *ends.entry(end.to_string()).or_default() += 1);
        kills += killed;
    }
    // Schedules that were too gentle would show nothing.
    for end in ["succeeded", "failed", "cancelled"] {
        assert!(ends[&json!([end]).to_string()] >= 30, "{ends:?}");
    }
    for end in [
        "machines_lost",
        "no_capacity",
        "unreachable",
        "limit_reached",
    ] {
        assert!(ends[&json!(end).to_string()] >= 20, "{ends:?}");
    }
    assert!(kills >= 1000, "{kills}");
}
