use super::*;
use crate::api::ErrorKind;

fn record(files: usize, options: RunOptions) -> Record {
    let place = |number| Place {
        file: format!("{number}.yaml"),
        cluster: "c".into(),
        is_priced: true,
        keeps_outcome: true,
        ..Place::default()
    };
    let run = Run {
        id: "0123456789".into(),
        ..Run::default()
    };
    Record::new(run, options, (0..files).map(place).collect())
}

fn running(options: RunOptions) -> Record {
    let mut record = record(2, options);
    record.begin_launch(0);
    record.launched();
    record.saw_tries(&tries(&[None]), 0);
    record.resume_running();
    record
}

fn tries(ends: &[Option<TryEnd>]) -> Vec<Try> {
    let one = |(number, end): (u32, &Option<TryEnd>)| Try {
        id: try_id("j", number),
        end: *end,
        exit_code: end.map(|end| if end == TryEnd::Succeeded { 0 } else { 9 }),
        ..Try::default()
    };
    (0..).zip(ends).map(one).collect()
}

fn refuse(record: &mut Record, refusal: Refusal, now: u64) {
    record.begin_launch(now);
    record.launch_failed(refusal, Error::new(ErrorKind::NoCapacity, "no"), now);
    record.leave_cluster(true, now);
    record.publish();
}

fn end(record: &mut Record, outcome: Outcome) -> RunState {
    record.conclude(&outcome, true, 100);
    record.leave_cluster(true, 100);
    record.publish();
    record.run.state
}

fn lost() -> Outcome {
    Outcome::bare(Interruption::Lost("the head is gone".into()), 100)
}

#[test]
fn each_cause_of_failure_has_its_own_budget() {
    let budget = Budget {
        retries: 1,
        recoveries: 1,
    };
    let [failed, lost] = [TryEnd::Failed, TryEnd::WorkerLost].map(Some);
    assert!(budget.allows_another(&tries(&[failed, lost])));
    assert!(budget.is_settled(&tries(&[failed, lost, failed])));
    assert!(budget.is_settled(&tries(&[lost, lost])));
    assert!(budget.is_settled(&tries(&[Some(TryEnd::DriverLost)])));
    assert!(!budget.is_settled(&tries(&[failed, None])));
}

#[test]
fn files_are_tried_in_turn_until_the_capacity_timeout() {
    let mut record = record(2, RunOptions::default());
    refuse(&mut record, Refusal::NoCapacity, 10);
    assert_eq!((record.next_place, record.next_launch_at), (1, 0));
    refuse(&mut record, Refusal::Unreachable, 10);
    assert_eq!((record.next_place, record.next_launch_at), (0, 25));
    refuse(&mut record, Refusal::NoCapacity, 9000);
    assert_eq!(
        record.run.state,
        RunState::Pending,
        "the round is finished first"
    );
    refuse(&mut record, Refusal::NoCapacity, 9000);
    assert_eq!(
        (record.run.state, record.run.attempts.len()),
        (RunState::Failed, 2)
    );
}

#[test]
fn a_provider_that_has_never_answered_is_not_waited_for() {
    let mut record = record(1, RunOptions::default());
    refuse(&mut record, Refusal::Unreachable, 0);
    assert_eq!(record.run.state, RunState::Failed);
}

#[test]
fn only_a_file_with_another_after_it_leaves_its_queue() {
    let mut record = record(2, RunOptions::default());
    let waits = |record: &mut Record| {
        [0, 1799, 1800].map(|at| record.saw_queue(Some("Priority".into()), at))
    };
    record.begin_launch(0);
    assert_eq!(waits(&mut record), [false, false, true]);
    record.launch_failed(
        Refusal::NoCapacity,
        Error::new(ErrorKind::NoCapacity, "no"),
        0,
    );
    record.begin_launch(0);
    assert_eq!(waits(&mut record), [false; 3]);
}

#[test]
fn a_recorded_success_outlasts_the_loss_of_its_head() {
    let mut record = running(RunOptions::default());
    record.saw_tries(&tries(&[Some(TryEnd::Succeeded)]), 50);
    assert_eq!(end(&mut record, lost()), RunState::Succeeded);
}

#[test]
fn a_lost_head_uses_a_recovery_and_no_retry() {
    let mut record = running(RunOptions {
        max_retries: 2,
        max_recoveries: 1,
        ..RunOptions::default()
    });
    assert_eq!(end(&mut record, lost()), RunState::Recovering);
    record.begin_launch(100);
    let Launch {
        first_try, budget, ..
    } = record.launch;
    assert_eq!((first_try, budget.retries, budget.recoveries), (1, 2, 0));
    assert_eq!(end(&mut record, lost()), RunState::Failed);
}

#[test]
fn a_job_that_may_have_ended_unseen_is_not_run_again() {
    let mut record = running(RunOptions::default());
    record.places[0].keeps_outcome = false;
    record.saw_machines(true, None, 0);
    record.saw_machines(false, None, 100);
    assert_eq!(end(&mut record, lost()), RunState::Failed);
    assert_eq!(
        record.run.attempts[0].outcome,
        Some(AttemptOutcome::Unknown)
    );
}

#[test]
fn a_cap_is_not_evaded_by_a_new_cluster() {
    let mut record = running(RunOptions::default());
    let capped = Outcome::bare(Interruption::Autostop("it is too dear".into()), 100);
    assert_eq!(end(&mut record, capped), RunState::Failed);
}

#[test]
fn time_after_the_cluster_has_gone_costs_nothing() {
    let mut record = running(RunOptions::default());
    record.saw_machines(true, Some(2.0), 0);
    record.saw_machines(true, Some(2.0), 1800);
    record.saw_machines(false, Some(0.0), 90_000);
    record.publish();
    assert_eq!(record.run.cost, Some(1.0));
    let tries = tries(&[Some(TryEnd::Succeeded)]);
    end(
        &mut record,
        Outcome {
            tries,
            cost: Some(3.0),
            ..Outcome::default()
        },
    );
    assert_eq!(record.run.cost, Some(3.0));
}

#[test]
fn a_head_that_was_lost_unwatched_has_an_unknown_cost_that_counts_in_full_against_a_cap() {
    let mut record = running(RunOptions::default());
    record.saw_machines(true, Some(2.0), 0);
    record.saw_machines(true, Some(2.0), 1800);
    record.saw_machines(false, Some(0.0), 1800 + 36_000);
    assert_eq!(
        (end(&mut record, lost()), record.run.cost),
        (RunState::Recovering, None)
    );
    record.begin_launch(40_000);
    assert_eq!(record.launch.spent_before, 21.0);
}

#[test]
fn an_earlier_attempts_files_are_not_taken_for_the_results() {
    let mut record = running(RunOptions::default());
    record.run.download = Some(Default::default());
    end(
        &mut record,
        Outcome {
            files: Some(StoredFiles::default()),
            ..lost()
        },
    );
    assert!(record.run.download.as_ref().unwrap().stored);
    record.begin_launch(200);
    record.launched();
    record.saw_tries(&tries(&[Some(TryEnd::Succeeded)]), 200);
    assert_eq!(end(&mut record, lost()), RunState::Succeeded);
    assert!(!record.run.download.unwrap().stored);
}

#[test]
fn a_run_from_a_backup_launches_nothing_more_unless_its_head_is_there() {
    let options = RunOptions {
        max_recoveries: 5,
        ..RunOptions::default()
    };
    let mut waiting = record(1, options.clone());
    waiting.resume_from_backup(None, 100);
    assert_eq!((waiting.stage, waiting.run.removed), (Stage::Done, false));

    let mut launching = record(1, options.clone());
    launching.begin_launch(0);
    launching.resume_from_backup(Some(false), 100);
    assert!(launching.is_decided() && launching.stage == Stage::Removing);

    let mut alive = running(options);
    alive.resume_from_backup(Some(true), 100);
    assert_eq!(end(&mut alive, lost()), RunState::Recovering);
}
