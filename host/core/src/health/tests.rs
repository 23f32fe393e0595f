use super::*;
use crate::digests::StepDigests;

fn worker(id: &str, ray: Presence) -> Node {
    let applied = StepDigests {
        start: "started".into(),
        ..StepDigests::default()
    };
    Node {
        id: id.into(),
        name: "w-1".into(),
        node_type: "w".into(),
        applied,
        ray,
        ..Node::default()
    }
}

fn judge(health: &mut Health, node: Node, seconds: u64) -> (MachineState, Reactions) {
    let (mut nodes, mut reactions) = ([node], Reactions::default());
    health.judge(
        &mut nodes,
        |_| false,
        |_| false,
        Now::at(seconds),
        &mut reactions,
    );
    (nodes[0].state, reactions)
}

fn is_backing_off(health: &mut Health, seconds: u64) -> bool {
    health
        .steady_demand(Demand::default(), Vec::new(), Now::at(seconds))
        .0
        .backing_off
        .contains("w")
}

#[test]
fn only_a_worker_that_ray_has_listed_and_then_lost_is_dead() {
    let mut health = Health::default();
    assert_eq!(
        judge(&mut health, worker("a", Presence::Missing), 0).0,
        MachineState::Running
    );
    assert_eq!(
        judge(&mut health, worker("a", Presence::Alive), 1).0,
        MachineState::Running
    );
    assert_eq!(
        judge(&mut health, worker("a", Presence::Unknown), 2).0,
        MachineState::Running
    );
    let (state, reactions) = judge(&mut health, worker("a", Presence::Missing), 3);
    assert_eq!(
        (state, reactions.failed_ids),
        (MachineState::Failed, vec!["a".to_owned()])
    );
    assert_eq!(
        judge(&mut health, worker("a", Presence::Missing), 4),
        (MachineState::Failed, Reactions::default())
    );
    assert_eq!(
        judge(&mut health, worker("a", Presence::Alive), 5).0,
        MachineState::Running
    );
}

#[test]
fn a_crash_loop_doubles_the_delay_until_a_worker_lasts() {
    let (mut health, mut time) = (Health::default(), 0);
    let delays = [10, 10, 10, 10, 400, 10].map(|lifetime| {
        let id = time.to_string();
        judge(&mut health, worker(&id, Presence::Alive), time);
        time += lifetime;
        judge(&mut health, worker(&id, Presence::Missing), time)
            .1
            .delays
            .pop()
            .map(|(_, delay)| delay.as_secs())
    });
    assert_eq!(delays, [None, Some(5), Some(10), Some(20), None, None]);
}

#[test]
fn a_type_that_fails_backs_off_for_longer_each_time_until_one_joins() {
    let (mut health, create) = (
        Health::default(),
        Step::create(false, "w", 1, String::new()),
    );
    let fail = |health: &mut Health, at| {
        health.step_failed(
            &create,
            "no capacity",
            Now::at(at),
            &mut Reactions::default(),
        )
    };
    fail(&mut health, 0);
    fail(&mut health, 1);
    assert_eq!(
        [4, 5].map(|at| is_backing_off(&mut health, at)),
        [true, false],
        "one batch counts once"
    );
    fail(&mut health, 5);
    assert_eq!(
        [14, 15].map(|at| is_backing_off(&mut health, at)),
        [true, false]
    );
    judge(&mut health, worker("a", Presence::Alive), 20);
    fail(&mut health, 20);
    assert_eq!(
        [24, 25].map(|at| is_backing_off(&mut health, at)),
        [true, false]
    );
    assert_eq!(health.recent_failures().len(), 1);
}

#[test]
fn work_counts_once_it_has_been_pending_for_a_while() {
    let mut health = Health::default();
    let demand = Demand {
        requests: vec![(Request::default(), 3)],
        ..Demand::default()
    };
    let counted = [0, 100, 150].map(|ms| {
        let now = Now {
            uptime: Duration::from_millis(ms),
            unix: 0,
        };
        let (steady, is_unsteady) = health.steady_demand(demand.clone(), Vec::new(), now);
        (
            steady.requests.iter().map(|(_, count)| count).sum::<u64>(),
            is_unsteady,
        )
    });
    assert_eq!(counted, [(0, true), (0, true), (3, false)]);
}
