use raylift_sdk::testing::FakeHost;
use raylift_sdk::{MachineState, tag};
use serde_json::json;

use super::*;

fn host_with(program: &str) -> FakeHost {
    let mut host = FakeHost::default();
    host.programs
        .insert(program.into(), format!("/venv/bin/{program}"));
    host
}

fn unit(name: &str) -> Unit<NodeConfig> {
    Unit {
        name: name.into(),
        head: name == "head",
        tags: [(tag::NAME.into(), name.into())].into(),
        ..Unit::default()
    }
}

fn only_machine(host: &FakeHost) -> Machine {
    let [machine] = Localhost::list(&host.cluster(json!({})), false)
        .unwrap()
        .try_into()
        .unwrap();
    machine
}

#[test]
fn a_repeated_create_makes_one_node() {
    let host = host_with("ray");
    for _ in 0..2 {
        Localhost::create(&host.cluster(json!({})), &[unit("head")]).unwrap();
    }
    assert_eq!(only_machine(&host).state, MachineState::Running);
    assert!(
        host.spawned.borrow().is_empty(),
        "a Ray on PATH needs no installer"
    );
}

#[test]
fn without_ray_a_node_is_pending_until_the_installer_succeeds() {
    let host = host_with("python3");
    Localhost::create(&host.cluster(json!({})), &[unit("head")]).unwrap();
    assert_eq!(
        host.spawned.borrow()[0].args[1..],
        ["/cache/ray-2.61.0", "2.61.0"]
    );

    host.trees.borrow_mut()[0].output = "Collecting ray\nDownloading ray\n".into();
    assert_eq!(
        only_machine(&host).reason.unwrap(),
        "installing Ray 2.61.0: Downloading ray"
    );
    for (status, state) in [(1, MachineState::Failed), (0, MachineState::Running)] {
        host.trees.borrow_mut()[0].exit_status = Some(status);
        assert_eq!(only_machine(&host).state, state);
    }
}

#[test]
fn a_started_node_without_its_raylet_has_failed() {
    let host = host_with("ray");
    let cluster = host.cluster(json!({}));
    Localhost::create(&cluster, &[unit("worker")]).unwrap();
    let id = only_machine(&host).id;
    Localhost::set_tags(
        &cluster,
        &id,
        &[(tag::STATUS.into(), "up-to-date".into())].into(),
    )
    .unwrap();
    assert_eq!(only_machine(&host).reason.unwrap(), "its raylet has exited");
    host.trees.borrow_mut()[0].programs.push("raylet".into());
    assert_eq!(only_machine(&host).state, MachineState::Running);
}

#[test]
fn a_tree_with_a_damaged_note_can_still_be_removed() {
    let host = host_with("ray");
    host.cluster::<Localhost>(json!({}))
        .host
        .spawn("head", "{", &[], None)
        .unwrap();
    Localhost::terminate(&host.cluster(json!({})), &[only_machine(&host).id]).unwrap();
    assert!(host.trees.borrow().is_empty());
}

#[test]
fn ray_stop_is_refused_wherever_it_stands() {
    let host = FakeHost::default();
    let found = Localhost::normalize(&host.cluster(json!({
        "setup_commands": ["echo array stop", "true;/opt/bin/ray  stop --force"],
        "available_node_types": {"a/b": {"worker_setup_commands": ["bash -c 'ray --logging-level=info stop'"]}},
    })));
    assert_eq!(
        found.errors(),
        [
            "/available_node_types/a~1b/worker_setup_commands/0",
            "/setup_commands/1"
        ]
    );
}
