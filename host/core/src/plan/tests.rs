use super::*;
use crate::digests::StepDigests;
use crate::names::node_name;

fn digests() -> StepDigests {
    StepDigests {
        launch: "l".into(),
        files: "f".into(),
        container: "c".into(),
        setup: "s".into(),
        start: "r".into(),
    }
}

fn role(node_type: &str, min: u32, max: u32) -> NodeRole {
    NodeRole {
        node_type: node_type.into(),
        min,
        max,
        digests: digests(),
        ..NodeRole::default()
    }
}

fn up(restart: Restart) -> Goal {
    Goal::Up {
        restart,
        rerun_setup: false,
    }
}

fn desired(min: u32, max: u32) -> Desired {
    Desired {
        goal: up(Restart::AsNeeded),
        head: role("h", 0, 0),
        workers: vec![role("w", min, max)],
        max_workers: max,
        expects_ray: true,
        ..Desired::default()
    }
}

fn node(node_type: &str, slot: u32) -> Node {
    let name = node_name(slot == 0, node_type, slot);
    Node {
        id: name.clone(),
        name,
        head: slot == 0,
        node_type: node_type.into(),
        slot,
        applied: digests(),
        ray: Presence::Alive,
        ..Node::default()
    }
}

/// A head and this many workers, all healthy.
fn cluster(workers: u32) -> Observed {
    Observed {
        nodes: [node("h", 0)]
            .into_iter()
            .chain((1..=workers).map(|slot| node("w", slot)))
            .collect(),
        ..Observed::default()
    }
}

/// Carries a plan out on a world in which everything works.
fn apply(plan: &Plan, desired: &Desired, observed: &mut Observed) {
    for step in &plan.steps {
        let role = if step.head {
            Some(&desired.head)
        } else {
            desired
                .workers
                .iter()
                .find(|role| role.node_type == step.node_type)
        };
        let at = observed
            .nodes
            .iter()
            .position(|node| Some(&node.id) == step.id.as_ref());
        match step.action {
            Action::Create => {
                let applied = StepDigests {
                    launch: role.unwrap().digests.launch.clone(),
                    ..StepDigests::default()
                };
                observed.nodes.push(Node {
                    applied,
                    ray: Presence::Missing,
                    state: MachineState::Pending,
                    ..node(&step.node_type, step.slot)
                });
            }
            Action::Replace | Action::Terminate | Action::Retire => {
                observed.nodes[at.unwrap()].state = MachineState::Terminating
            }
            Action::Wait(Awaiting::Removal) => drop(observed.nodes.remove(at.unwrap())),
            Action::Wait(_) => observed.nodes[at.unwrap()].state = MachineState::Running,
            Action::Update(work) => {
                let (node, wanted) = (
                    &mut observed.nodes[at.unwrap()],
                    role.unwrap().digests.clone(),
                );
                let keep = node.applied.clone();
                let pick = |done, new, old| if done { new } else { old };
                node.applied = StepDigests {
                    setup: pick(work.setup, wanted.setup.clone(), keep.setup),
                    start: pick(work.start, wanted.start.clone(), keep.start),
                    ..wanted
                };
                (node.origin, node.touched) = (
                    Origin::Ours,
                    if work.start {
                        Touched::Started
                    } else {
                        Touched::Updated
                    },
                );
                node.ray = if work.start {
                    Presence::Alive
                } else {
                    node.ray
                };
            }
            Action::Suspend => observed.nodes[at.unwrap()].state = MachineState::Stopped,
            Action::Resume => observed.nodes[at.unwrap()].state = MachineState::Pending,
            Action::Refresh => observed.nodes[at.unwrap()].behind = false,
            Action::Control => observed.controller_due = None,
            Action::Stuck | Action::Refuse => {}
        }
    }
}

/// Compares the first plan, then checks that the plans after it run out.
#[track_caller]
fn check(desired: &Desired, mut observed: Observed, expected: &[&str]) {
    let first = plan(desired, &observed, None);
    let lines: Vec<_> = first
        .lines()
        .iter()
        .map(|line| format!("{} {}", line.action, line.nodes.join(" ")))
        .collect();
    assert_eq!(lines, expected);
    for _ in 0..8 {
        apply(&plan(desired, &observed, None), desired, &mut observed);
    }
    assert!(
        !plan(desired, &observed, None).changes(),
        "{:#?}",
        plan(desired, &observed, None)
    );
}

fn edited(edit: impl Fn(&mut StepDigests)) -> Desired {
    let mut desired = desired(1, 1);
    edit(&mut desired.head.digests);
    edit(&mut desired.workers[0].digests);
    desired
}

#[test]
fn only_what_is_missing_is_created() {
    check(
        &desired(2, 4),
        Observed::default(),
        &["create head", "create w-1 w-2"],
    );
    check(&desired(2, 4), cluster(2), &[]);
    let mut gap = cluster(3);
    gap.nodes.remove(2);
    check(&desired(4, 4), gap, &["create w-2 w-4"]);
}

#[test]
fn workers_above_the_minimum_stay_up_to_the_maximum() {
    check(&desired(1, 3), cluster(4), &["terminate w-4"]);
    check(
        &Desired {
            max_workers: 2,
            ..desired(1, 9)
        },
        cluster(4),
        &["terminate w-3 w-4"],
    );
}

#[test]
fn each_edit_takes_the_least_disruptive_step() {
    check(
        &edited(|digests| digests.files = "new".into()),
        cluster(1),
        &["sync-files head", "sync-files w-1"],
    );
    check(
        &edited(|digests| digests.setup = "new".into()),
        cluster(1),
        &["setup head", "setup w-1"],
    );
    check(
        &edited(|digests| digests.start = "new".into()),
        cluster(1),
        &["restart head", "restart w-1"],
    );
    check(
        &edited(|digests| digests.container = "new".into()),
        cluster(1),
        &["recreate-container head", "recreate-container w-1"],
    );
    check(
        &edited(|digests| digests.launch = "new".into()),
        cluster(1),
        &["replace head", "replace w-1"],
    );
}

#[test]
fn workers_follow_the_head_but_not_the_other_way() {
    let mut wanted = desired(1, 1);
    wanted.workers[0].digests.start = "new".into();
    check(&wanted, cluster(1), &["restart w-1"]);
    let mut wanted = desired(1, 1);
    wanted.head.digests.launch = "new".into();
    check(&wanted, cluster(1), &["replace head", "restart w-1"]);
}

#[test]
fn the_restart_flags_defer_or_refuse() {
    let never = |edit: fn(&mut StepDigests)| Desired {
        goal: up(Restart::Never),
        ..edited(edit)
    };
    check(
        &never(|digests| digests.start = "new".into()),
        cluster(1),
        &[],
    );
    assert_eq!(
        plan(
            &never(|digests| digests.start = "new".into()),
            &cluster(1),
            None
        )
        .deferred
        .len(),
        1
    );
    check(
        &never(|digests| digests.container = "new".into()),
        cluster(1),
        &["refuse head"],
    );
    check(
        &Desired {
            goal: up(Restart::Only),
            ..edited(|digests| digests.setup = "new".into())
        },
        cluster(1),
        &["restart head", "restart w-1"],
    );
}

#[test]
fn unknown_never_means_gone() {
    let mut observed = cluster(2);
    observed.nodes[1].state = MachineState::Unknown;
    observed
        .nodes
        .iter_mut()
        .for_each(|node| node.ray = Presence::Unknown);
    assert!(!plan(&desired(2, 2), &observed, None).changes());
    assert_eq!(health(&desired(2, 2), &observed).0, ClusterState::Unknown);
}

#[test]
fn a_host_that_cannot_be_asked_counts_only_if_ray_lists_it() {
    for (ray, expected) in [
        (Presence::Alive, "stuck w-1"),
        (Presence::Missing, "create w-1"),
    ] {
        let mut observed = cluster(0);
        observed.nodes.push(Node {
            id: "host".into(),
            state: MachineState::Unknown,
            origin: Origin::Unconfirmed,
            ray,
            ..node("w", 1)
        });
        assert_eq!(health(&desired(1, 1), &observed).0, ClusterState::Degraded);
        check(&desired(1, 1), observed, &[expected]);
    }
}

#[test]
fn a_dead_worker_degrades_the_cluster_and_is_brought_back() {
    for (state, expected) in [
        (MachineState::Failed, "replace w-2"),
        (MachineState::Running, "start w-2"),
    ] {
        let mut observed = cluster(2);
        (observed.nodes[2].state, observed.nodes[2].ray) = (state, Presence::Missing);
        assert_eq!(health(&desired(2, 2), &observed).0, ClusterState::Degraded);
        check(&desired(2, 2), observed, &[expected]);
    }
}

#[test]
fn a_moved_head_is_refused_and_a_moved_worker_removed() {
    for (index, expected) in [
        (0, &["refuse head"][..]),
        (1, &["terminate w-1", "create w-2"]),
    ] {
        let mut observed = cluster(1);
        observed.nodes[index].misplaced = true;
        check(&desired(1, 1), observed, expected);
    }
}

#[test]
fn down_can_keep_the_head_and_the_minimum() {
    let goal = |goal| Desired {
        goal,
        ..desired(1, 3)
    };
    check(
        &goal(Goal::Down),
        cluster(1),
        &["terminate head", "terminate w-1"],
    );
    check(
        &goal(Goal::Shrink { keep_min: false }),
        cluster(2),
        &["terminate w-1 w-2"],
    );
    check(
        &goal(Goal::Shrink { keep_min: true }),
        cluster(2),
        &["terminate w-2"],
    );
}

#[test]
fn a_controller_that_ends_its_own_cluster_takes_the_head_last() {
    let last = |goal| Desired {
        goal,
        head_last: true,
        ..desired(1, 3)
    };
    check(&last(Goal::Down), cluster(2), &["terminate w-1 w-2"]);
    check(&last(Goal::Stop), cluster(2), &["power-off w-1 w-2"]);
    check(&last(Goal::Down), cluster(0), &["terminate head"]);
}

#[test]
fn stopped_machines_are_started_and_never_replaced_where_the_provider_can() {
    let mut stopped = cluster(2);
    stopped
        .nodes
        .iter_mut()
        .for_each(|node| (node.state, node.ray) = (MachineState::Stopped, Presence::Missing));
    let able = Desired {
        can_suspend: true,
        ..desired(1, 3)
    };
    check(
        &able,
        stopped.clone(),
        &["power-on head", "power-on w-1 w-2"],
    );
    check(
        &Desired {
            goal: Goal::Autoscale,
            ..able
        },
        stopped.clone(),
        &["power-on w-1 w-2"],
    );
    check(&desired(1, 3), stopped, &["stuck head"]);
}

#[test]
fn the_controller_disturbs_no_node_that_works() {
    let keep = |desired| Desired {
        goal: Goal::Autoscale,
        ..desired
    };
    let outdated = keep(edited(|digests| {
        *digests = StepDigests {
            launch: "new".into(),
            ..StepDigests::default()
        }
    }));
    for ray in [Presence::Alive, Presence::Unknown] {
        let mut observed = cluster(1);
        observed.nodes.iter_mut().for_each(|node| node.ray = ray);
        check(&outdated, observed, &[]);
    }
    let mut observed = cluster(2);
    (observed.nodes[0].state, observed.nodes[1].behind) = (MachineState::Failed, true);
    check(&keep(desired(2, 2)), observed, &["sync-files w-1"]);
}

#[test]
fn up_leaves_the_workers_that_the_controller_is_adding() {
    let mut observed = Observed {
        controller_runs: true,
        ..cluster(3)
    };
    for node in &mut observed.nodes[2..] {
        (node.applied, node.ray) = (
            StepDigests {
                launch: "l".into(),
                ..StepDigests::default()
            },
            Presence::Missing,
        );
    }
    check(&desired(1, 3), observed.clone(), &[]);
    assert_eq!(health(&desired(1, 3), &observed).0, ClusterState::Ready);
    check(&desired(2, 3), observed.clone(), &["setup w-2"]);
    check(
        &Desired {
            no_wait: true,
            ..desired(2, 3)
        },
        observed.clone(),
        &[],
    );
    check(
        &desired(1, 3),
        Observed {
            controller_due: Some("it is outdated"),
            ..observed
        },
        &["controller head"],
    );
}

#[test]
fn any_cluster_converges_within_its_limits() {
    use MachineState::{Failed, Pending, Queued, Running, Terminating};
    for seed in 0..2000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut limits = |name| {
            let min = random.u32(0..4);
            role(name, min, min + random.u32(0..3))
        };
        let workers = vec![limits("a"), limits("b")];
        let max_workers = workers.iter().map(|role| role.min).sum::<u32>() + random.u32(0..3);
        let desired = Desired {
            workers,
            max_workers,
            ..desired(0, 0)
        };
        let mut observed = Observed::default();
        for index in 0..random.usize(0..12) {
            let (node_type, slot) = if random.u8(..6) == 0 {
                ("h", 0)
            } else {
                (["a", "b", "old"][random.usize(..3)], random.u32(1..5))
            };
            let mut node = Node {
                id: index.to_string(),
                ..node(node_type, slot)
            };
            node.state = [
                Running,
                Running,
                Running,
                Pending,
                Queued,
                Failed,
                Terminating,
            ][random.usize(..7)];
            node.ray = [Presence::Alive, Presence::Missing][random.usize(..2)];
            let StepDigests {
                launch,
                files,
                container,
                setup,
                start,
            } = &mut node.applied;
            [launch, files, container, setup, start]
                .into_iter()
                .filter(|_| random.u8(..8) == 0)
                .for_each(|digest| *digest = "old".into());
            observed.nodes.push(node);
        }
        for _ in 0..12 {
            apply(&plan(&desired, &observed, None), &desired, &mut observed);
        }
        assert_eq!(
            plan(&desired, &observed, None),
            Plan::default(),
            "seed {seed}"
        );
        assert_eq!(
            health(&desired, &observed),
            (ClusterState::Ready, None),
            "seed {seed}"
        );
        let of = |name: &str| {
            observed
                .nodes
                .iter()
                .filter(|node| node.node_type == name)
                .count() as u32
        };
        assert_eq!((of("h"), of("old")), (1, 0), "seed {seed}");
        assert!(of("a") + of("b") <= max_workers, "seed {seed}");
        assert!(
            desired
                .workers
                .iter()
                .all(|role| (role.min..=role.max).contains(&of(&role.node_type))),
            "seed {seed}"
        );
    }
}

#[test]
fn a_worker_that_starts_by_itself_is_replaced_with_its_head_even_while_it_is_not_running() {
    let mut desired = Desired {
        can_suspend: true,
        ..desired(1, 1)
    };
    desired.workers[0].self_starting = true;
    desired.head.digests.launch = "edited".into();
    for state in [
        MachineState::Stopped,
        MachineState::Pending,
        MachineState::Queued,
        MachineState::Running,
    ] {
        let mut observed = cluster(1);
        observed.nodes[1].state = state;
        let actions: Vec<_> = plan(&desired, &observed, None)
            .steps
            .iter()
            .map(|step| step.action)
            .collect();
        assert_eq!(actions, [Action::Replace, Action::Replace], "{state:?}");
    }
}

#[test]
fn a_dead_worker_above_the_minimum_degrades_the_cluster_too() {
    let mut observed = Observed {
        controller_runs: true,
        ..cluster(2)
    };
    observed.nodes[2].ray = Presence::Missing;
    assert_eq!(health(&desired(1, 2), &observed).0, ClusterState::Degraded);
    observed.nodes[2].applied = StepDigests::default();
    assert_eq!(health(&desired(1, 2), &observed).0, ClusterState::Ready);
}

#[test]
fn a_changed_environment_restarts_ray_unless_that_is_forbidden() {
    let mut wanted = desired(0, 0);
    wanted.head.digests = digests().with_environment("e");
    let step = plan(&wanted, &cluster(0), None).steps.remove(0);
    assert_eq!(
        (step.verb(), &*step.reason),
        (Verb::Restart, "its Python environment changed")
    );
    wanted.goal = up(Restart::Never);
    assert_eq!(
        plan(&wanted, &cluster(0), None).steps[0].action,
        Action::Refuse
    );
}
