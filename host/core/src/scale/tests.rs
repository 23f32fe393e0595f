use serde_json::{Value, json};

use super::*;
use crate::names::node_name;
use crate::plan::{Action, Goal, Presence, plan};

/// A cluster whose head has no resources. Each type is `[resources, min, max]`, where the resources
/// may be a list, one for each host.
struct Case {
    desired: Desired,
    observed: Observed,
    demand: Demand,
}

impl Case {
    fn new(types: Value, demand: Value) -> Self {
        let role = |(name, spec): (&String, &Value)| {
            let hosts = if spec[0].is_array() {
                spec[0].clone()
            } else {
                json!([spec[0]])
            };
            let offer = Offer {
                hosts: serde_json::from_value(hosts).unwrap(),
                labels: serde_json::from_value(spec[3].clone()).unwrap_or_default(),
                idle_timeout: Duration::from_secs(60),
                priority: 0,
            };
            let (min, max) = (
                spec[1].as_u64().unwrap() as u32,
                spec[2].as_u64().unwrap() as u32,
            );
            NodeRole {
                node_type: name.clone(),
                min,
                max,
                offer,
                ..NodeRole::default()
            }
        };
        let workers = types.as_object().unwrap().iter().map(role).collect();
        let desired = Desired {
            goal: Goal::Autoscale,
            workers,
            max_workers: 100,
            expects_ray: true,
            upscaling_speed: 99.0,
            ..Desired::default()
        };
        let head = Node {
            id: "head".into(),
            head: true,
            ray: Presence::Alive,
            ..Node::default()
        };
        let mut demand: Demand = serde_json::from_value(demand).unwrap();
        demand
            .hosts
            .insert("head".into(), vec![HostResources::default()]);
        Self {
            desired,
            observed: Observed {
                nodes: vec![head],
                ..Observed::default()
            },
            demand,
        }
    }

    /// Adds a worker that is on its way.
    fn launching(mut self, node_type: &str) -> Self {
        let slot = self
            .observed
            .nodes
            .iter()
            .filter(|node| node.node_type == node_type)
            .count() as u32
            + 1;
        let name = node_name(false, node_type, slot);
        let (id, node_type, state) = (name.clone(), node_type.to_owned(), MachineState::Pending);
        self.observed.nodes.push(Node {
            id,
            name,
            node_type,
            slot,
            state,
            ..Node::default()
        });
        self
    }

    /// Adds a worker whose hosts have been idle for these seconds, where 0 is fully busy.
    fn running(self, node_type: &str, idle: &[u64]) -> Self {
        let mut case = self.launching(node_type);
        let role = case
            .desired
            .workers
            .iter()
            .find(|role| role.node_type == node_type)
            .unwrap();
        let host = |(total, idle): (&Resources, &u64)| HostResources {
            total: total.clone(),
            available: if *idle > 0 {
                total.clone()
            } else {
                Resources::new()
            },
            idle: (*idle > 0).then(|| Duration::from_secs(*idle)),
            ..HostResources::default()
        };
        let node = case.observed.nodes.last_mut().unwrap();
        (node.state, node.ray) = (MachineState::Running, Presence::Alive);
        case.demand.hosts.insert(
            node.id.clone(),
            role.offer.hosts.iter().zip(idle).map(host).collect(),
        );
        case
    }

    fn with(mut self, edit: impl FnOnce(&mut Self)) -> Self {
        edit(&mut self);
        self
    }

    #[track_caller]
    fn check(&self, expected: &str) {
        let plan = plan(&self.desired, &self.observed, Some(&self.demand));
        let sign = |action| if action == Action::Create { '+' } else { '-' };
        let steps = plan
            .steps
            .iter()
            .filter(|step| step.changes())
            .map(|step| format!("{}{}", sign(step.action), step.name));
        let unmet = plan
            .unmet
            .iter()
            .map(|unmet| format!("{}:{:?}", unmet.count, unmet.obstacle));
        assert_eq!(steps.chain(unmet).collect::<Vec<_>>().join(" "), expected);
    }
}

fn tasks(resources: Value, number: u64) -> Value {
    json!({"requests": [[{"resources": resources}, number]]})
}

fn cpu_and_gpu() -> Value {
    json!({"gpu": [{"CPU": 8, "GPU": 1}, 0, 2], "cpu": [{"CPU": 2}, 0, 3]})
}

#[test]
fn waiting_work_gets_the_nodes_that_it_fills() {
    Case::new(cpu_and_gpu(), tasks(json!({"CPU": 1}), 3)).check("+cpu-1 +cpu-2");
    Case::new(cpu_and_gpu(), tasks(json!({"CPU": 0.1}), 20)).check("+cpu-1");
    Case::new(cpu_and_gpu(), tasks(json!({"GPU": 0.5}), 3)).check("+gpu-1 +gpu-2");
    Case::new(
        json!({"s": [{"CPU": 1}, 0, 9], "l": [{"CPU": 4}, 0, 9]}),
        tasks(json!({"CPU": 1}), 5),
    )
    .check("+s-1 +l-1");
}

#[test]
fn free_room_minimums_and_nodes_on_their_way_count() {
    let three = || Case::new(cpu_and_gpu(), tasks(json!({"CPU": 1}), 3));
    three().launching("cpu").check("+cpu-2");
    three().running("cpu", &[1]).check("+cpu-2");
    three().running("cpu", &[0]).check("+cpu-2 +cpu-3");
    three()
        .with(|case| case.desired.workers[1].min = 2)
        .check("+cpu-1 +cpu-2");
}

#[test]
fn no_maximum_is_passed_even_by_the_successor_of_a_node_that_is_leaving() {
    let many = || {
        Case::new(
            json!({"w": [{"CPU": 1}, 0, 3]}),
            tasks(json!({"CPU": 1}), 9),
        )
    };
    many().check("+w-1 +w-2 +w-3 6:Maximum");
    many()
        .with(|case| case.desired.max_workers = 1)
        .check("+w-1 8:Maximum");
    let leaving = |case: &mut Case| case.observed.nodes[1].state = MachineState::Terminating;
    many()
        .launching("w")
        .with(leaving)
        .check("+w-2 +w-3 7:Maximum");
    let types = json!({"old": [{"CPU": 1}, 0, 1], "w": [{"CPU": 1}, 1, 1]});
    Case::new(types, json!({}))
        .launching("old")
        .with(leaving)
        .with(|case| case.desired.max_workers = 1)
        .check("");
}

#[test]
fn upscaling_speed_limits_tasks_but_not_requested_resources() {
    let slow = |demand| {
        Case::new(json!({"w": [{"CPU": 1}, 0, 30]}), demand)
            .with(|case| case.desired.upscaling_speed = 1.0)
    };
    let launches = |case: Case| {
        decide(&case.desired, &case.observed, &case.demand)
            .launch
            .len()
    };
    let burst = || slow(tasks(json!({"CPU": 1}), 20));
    assert_eq!(launches(burst()), 5);
    assert_eq!(launches(burst().launching("w").launching("w")), 3);
    assert_eq!(
        launches((0..7).fold(burst(), |case, _| case.running("w", &[0]))),
        8
    );
    assert_eq!(
        launches(slow(json!({"floor": [[{"resources": {"CPU": 1}}, 20]]}))),
        20
    );
}

#[test]
fn accelerators_go_to_plain_work_only_when_nothing_else_is_left() {
    Case::new(cpu_and_gpu(), tasks(json!({"CPU": 1}), 8)).check("+gpu-1 +cpu-1 +cpu-2 +cpu-3");
    let tpu = json!({"tpu": [{"CPU": 4, "TPU": 4}, 0, 2], "cpu": [{"CPU": 1}, 0, 4]});
    Case::new(tpu, tasks(json!({"CPU": 1}), 2)).check("+cpu-1 +cpu-2");
    let paused = |case: &mut Case| _ = case.demand.backing_off.insert("cpu".into());
    Case::new(cpu_and_gpu(), tasks(json!({"CPU": 1}), 2))
        .with(paused)
        .check("2:SetAside");
}

#[test]
fn a_type_that_is_set_aside_gives_way_to_the_next() {
    let types = json!({"spot": [{"CPU": 2}, 1, 9], "plain": [{"CPU": 3}, 0, 9]});
    let case = Case::new(types, tasks(json!({"CPU": 2}), 2));
    case.check("+spot-1 +spot-2");
    case.with(|case| _ = case.demand.backing_off.insert("spot".into()))
        .check("+plain-1 +plain-2");
}

#[test]
fn priority_breaks_a_tie() {
    let case = Case::new(
        json!({"a": [{"CPU": 1}, 0, 9], "b": [{"CPU": 1}, 0, 9]}),
        tasks(json!({"CPU": 1}), 2),
    );
    case.with(|case| case.desired.workers[1].offer.priority = 1)
        .check("+b-1 +b-2");
}

#[test]
fn groups_follow_their_strategy_and_are_met_whole_or_not_at_all() {
    let group = |mark: &str, bundles: usize| json!({"groups": [vec![json!({"resources": {"CPU": 1}, mark: "g"}); bundles]]});
    let types = || json!({"w": [{"CPU": 2}, 0, 3]});
    Case::new(types(), group("neither", 3)).check("+w-1 +w-2");
    Case::new(types(), group("apart", 3)).check("+w-1 +w-2 +w-3");
    Case::new(types(), group("apart", 4)).check("1:Maximum");
    Case::new(types(), group("together", 2)).check("+w-1");
    Case::new(types(), group("together", 3)).check("1:NoType");
    let holds_a_bundle = |case: &mut Case| {
        case.demand.hosts.get_mut("w-1").unwrap()[0]
            .marks
            .push("g".into())
    };
    Case::new(types(), group("apart", 1))
        .running("w", &[1])
        .with(holds_a_bundle)
        .check("+w-2");
}

#[test]
fn label_selectors_choose_the_type() {
    let types = || json!({"a": [{"CPU": 1}, 0, 1, {"disk": "hdd"}], "b": [{"CPU": 9}, 0, 1, {"disk": "ssd"}]});
    let wanting = |selectors: &[(&str, &str, bool)]| {
        let selectors: Vec<_> = selectors
            .iter()
            .map(|(label, value, negated)| json!([{"label": label, "values": [value], "negated": negated}]))
            .collect();
        Case::new(
            types(),
            json!({"requests": [[{"resources": {"CPU": 1}, "selectors": selectors}, 1]]}),
        )
    };
    wanting(&[("disk", "ssd", false)]).check("+b-1");
    wanting(&[("disk", "hdd", true)]).check("+b-1");
    wanting(&[("ray.io/node-group", "b", false)]).check("+b-1");
    wanting(&[("disk", "tape", false)]).check("1:NoType");
    wanting(&[
        ("disk", "tape", false),
        ("disk", "ssd", false),
        ("disk", "hdd", false),
    ])
    .check("+b-1");
}

#[test]
fn only_work_that_no_machine_could_ever_hold_has_no_type() {
    Case::new(cpu_and_gpu(), tasks(json!({"GPU": 2}), 4)).check("4:NoType");
    let on_head = |case: &mut Case| {
        _ = case.demand.hosts.get_mut("head").unwrap()[0]
            .total
            .insert("db".into(), 1.0)
    };
    Case::new(cpu_and_gpu(), tasks(json!({"db": 1}), 1))
        .with(on_head)
        .check("1:Maximum");
    Case::new(
        cpu_and_gpu(),
        tasks(json!({format!("CPU_group_{}", "a".repeat(36)): 1}), 1),
    )
    .check("");
    Case::new(
        cpu_and_gpu(),
        tasks(json!({"node:__internal_implicit_resource_app": 0.5}), 5),
    )
    .check("+cpu-1 +cpu-2");
}

#[test]
fn a_slice_is_launched_counted_and_removed_whole() {
    let slice = || json!({"tpu": [[{"TPU": 4, "TPU-head": 1}, {"TPU": 4}], 0, 3]});
    Case::new(slice(), tasks(json!({"TPU": 4}), 3)).check("+tpu-1 +tpu-2");
    Case::new(slice(), tasks(json!({"TPU-head": 1}), 2)).check("+tpu-1 +tpu-2");
    Case::new(slice(), tasks(json!({"TPU": 8}), 1)).check("1:NoType");
    Case::new(slice(), json!({}))
        .running("tpu", &[99, 0])
        .running("tpu", &[99, 9])
        .running("tpu", &[99, 99])
        .check("-tpu-3");
}

#[test]
fn a_type_of_unknown_size_is_tried_with_one_machine() {
    let case = Case::new(json!({"w": [{}, 0, 9]}), tasks(json!({"CPU": 1}), 12));
    case.check("+w-1");
    let seen = HostResources {
        total: [("CPU".into(), 4.0)].into(),
        ..HostResources::default()
    };
    case.with(|case| _ = case.demand.seen.insert("w".into(), vec![seen]))
        .check("+w-1 +w-2 +w-3");
}

#[test]
fn idle_nodes_go_unless_the_minimum_or_some_request_needs_them() {
    let three = |min: u32, demand| {
        let case = Case::new(json!({"w": [{"CPU": 1}, min, 9]}), demand);
        case.running("w", &[500])
            .running("w", &[90])
            .running("w", &[30])
    };
    three(0, json!({})).check("-w-1 -w-2");
    three(2, json!({})).check("-w-1");
    three(3, json!({})).launching("w").check("");
    three(0, tasks(json!({"CPU": 1}), 1)).check("-w-2");
    three(0, json!({"floor": [[{"resources": {"CPU": 1}}, 2]]})).check("");
}

#[test]
fn requested_resources_count_busy_nodes_too() {
    let floor = |cpus: u64| {
        Case::new(
            json!({"w": [{"CPU": 2}, 0, 2]}),
            json!({"floor": [[{"resources": {"CPU": 1}}, cpus]]}),
        )
    };
    floor(3).running("w", &[0]).check("+w-2");
    floor(5).check("1:Maximum");
}

#[test]
fn work_that_waits_for_only_one_reading_buys_nothing() {
    let mut case = Case::new(cpu_and_gpu(), tasks(json!({"CPU": 1}), 6));
    let before = Case::new(json!({}), tasks(json!({"CPU": 1}), 2)).demand;
    case.demand.keep_steady(&before.requests, &[]);
    case.check("+cpu-1");
    case.demand.keep_steady(&[], &[]);
    case.check("");
}
