use raylift_sdk::testing::FakeHost;
use raylift_sdk::{Host, MachineState};

use super::*;
use crate::sizing::Shape;

const GIB: u64 = 1 << 30;

fn file(provider: Value, worker: Value) -> Value {
    json!({"provider": provider, "available_node_types": {"head": {}, "worker": worker}, "head_node_type": "head"})
}

/// Two executors with 8 cores and 2 GPUs, on computers with 16 and 4, and then `edit`.
fn shape(edit: Value) -> Value {
    let computer = json!({"host": "h", "ray": "2.61.0", "cpus": 16, "gpus": 4, "memory": 256 * GIB, "shared_memory": 128 * GIB});
    let executor = json!({"cpus": 8, "gpus": 2, "age_s": 60});
    let mut shape = json!({
        "master": "spark://m:7077", "version": "4.0.0", "task_cpus": 2,
        "driver": computer, "worker": computer, "executors": [executor, executor],
    });
    for (pointer, value) in edit.as_object().into_iter().flatten() {
        *pointer
            .split('.')
            .fold(&mut shape, |section, key| &mut section[key]) = value.clone();
    }
    shape
}

/// A worker's CPUs and GPUs and how many fit, with the warnings, or else the error.
fn sized(resources: Value, edit: Value) -> String {
    let (host, worker) = (
        FakeHost::default(),
        json!({"resources": resources, "node_config": {"every_slot": true}}),
    );
    let shape: Shape = serde_json::from_value(shape(edit)).unwrap();
    match prepare::size(&host.cluster(file(json!({}), worker)), &shape) {
        Ok((prepared, warnings)) => {
            let (worker, size) = (
                &prepared.node_types["worker"],
                &prepared.node_types["worker"]["resources"],
            );
            format!(
                "{} of {}+{}; {}",
                worker["max_workers"],
                size["CPU"],
                size["GPU"],
                [warnings, prepared.changes.clone()].concat().join("; ")
            )
        }
        Err(error) => format!("{}; {}", error.message, error.hint.unwrap_or_default()),
    }
}

#[test]
fn a_worker_is_as_large_as_spark_can_make_it() {
    let four = || json!({"CPU": 4});
    for (resources, edit, wanted) in [
        (
            json!({}),
            json!({}),
            "2 of 8+2; sizes where a worker gets 8 of the 16 CPUs and 2 of the 4 GPUs",
        ),
        (
            json!({}),
            json!({"worker.cpus": 8, "worker.gpus": 0}),
            "2 of 8+2; ",
        ),
        (json!({"CPU": 4, "GPU": 2}), json!({}), "2 of 4+2"),
        (
            four(),
            json!({"task_gpus": 0.5}),
            "4 of 4+0; `spark.task.resource.gpu.amount` is 0.5",
        ),
        (
            json!({"CPU": 9}),
            json!({}),
            "a worker asks for 9 CPUs, and an executor has 8",
        ),
        (
            json!({"CPU": 1, "GPU": 3}),
            json!({}),
            "a worker asks for 3 GPUs, and an executor has 2",
        ),
        (
            json!({}),
            json!({"version": "3.3.4"}),
            "8 of 2+0; sizes where a worker has under 4 CPUs (2); raise `spark.task.cpus`",
        ),
        (
            json!({}),
            json!({"version": "3.3.4", "task_gpus": 0.5, "task_cpus": 1}),
            "8 of 1+0",
        ),
        (json!({"CPU": 2}), json!({"master": "local[*]"}), "8 of 2+0"),
        (
            four(),
            json!({"version": "3.3.4"}),
            "stage-level scheduling: it takes Spark 3.4, and this is 3.3.4",
        ),
        (
            four(),
            json!({"version": "3.3.2", "databricks": "12.2"}),
            "4 of 4+0",
        ),
        (
            four(),
            json!({"version": "3.5.0-amzn-1", "master": "yarn"}),
            "it takes Spark 3.5.1",
        ),
        (
            four(),
            json!({"version": "3.5.0", "master": "yarn", "dynamic": true}),
            "4 of 4+0",
        ),
        (four(), json!({"version": "3.2.1"}), "Ray needs Spark 3.3"),
        (
            four(),
            json!({"master": "k8s://x"}),
            "cannot run on the master `k8s://x`",
        ),
        (
            four(),
            json!({"speculates": true}),
            "Spark would end each worker",
        ),
        (json!({}), json!({"master": "local[*]"}), "no master is set"),
        (four(), json!({"executors": []}), "it has no slot to take"),
        (four(), json!({"worker.ray": null}), "on `h` has no Ray"),
        (
            four(),
            json!({"worker.ray": "2.40.0"}),
            "the driver has Ray 2.61.0, and `h` has Ray 2.40.0",
        ),
    ] {
        let found = sized(resources, edit);
        assert!(found.contains(wanted), "{found}");
    }
}

#[test]
fn every_slip_in_a_file_is_reported_at_its_place() {
    let conf = json!({"cores": 1, "spark.submit.deployMode": "cluster", "spark.driver.x": "${secret:A}", "spark.y": "${secret:A}"});
    let provider =
        json!({"master": "k8s://x", "conf": conf, "temp_root_dir": "~/tmp", "global": true});
    let options = json!({"a-b": 1, "address": "x", "every_slot": 1, "dashboard_port": 0});
    let worker = json!({"resources": {"GPU": 0.5}, "min_workers": 1, "node_config": {"options": options, "every_slot": true}});
    let found = Spark::normalize(&FakeHost::default().cluster(file(provider, worker)));
    let ends: Vec<_> = found
        .errors()
        .iter()
        .filter_map(|path| path.rsplit('/').next())
        .collect();
    assert_eq!(
        ends.join(" "),
        "master cores spark.driver.x spark.submit.deployMode temp_root_dir temp_root_dir a-b address dashboard_port GPU GPU worker"
    );
}

#[test]
fn only_a_launch_starts_spark_and_no_secret_is_in_its_command_line() {
    let host = FakeHost::default();
    let conf = json!({"spark.a": "it's", "spark.b": "${secret:B}", "spark.c": true});
    let cluster = host.cluster(file(json!({"master": "yarn", "conf": conf}), json!({})));
    assert!(
        matches!(Spark::prepare(&cluster, true), Ok(Step::Done(prepared)) if prepared.changes.len() == 1)
    );
    assert!(host.trees().unwrap().is_empty());

    assert!(matches!(
        Spark::prepare(&cluster, false),
        Ok(Step::Pending { .. })
    ));
    let command = host.spawned.take().remove(0);
    assert_eq!(
        command.args[2..],
        [
            "--master=yarn",
            "--name=raylift test",
            "--conf",
            "spark.a=it's",
            "--conf",
            "spark.c=true"
        ]
    );
    assert_eq!(command.env.last().unwrap().1, "spark.b=${secret:B}");

    host.expect_http("GET", "tree://bridge/shape", 200, json!({"age_s": 121}));
    assert_eq!(
        Spark::prepare(&cluster, false).unwrap_err().kind,
        ErrorKind::NoCapacity
    );
    assert!(
        host.trees().unwrap().is_empty(),
        "an application with no executor is ended"
    );
}

#[test]
fn a_worker_waits_for_a_slot_as_long_as_others_are_getting_theirs() {
    let host = FakeHost::default();
    let worker = |host: Option<&str>, age_s| json!({"id": "w", "tags": {}, "host": host, "age_s": age_s, "leaving": false});
    for (last_placed, state) in [(100, MachineState::Queued), (121, MachineState::Failed)] {
        host.expect_http(
            "GET",
            "tree://bridge/workers",
            200,
            json!([worker(Some("h"), last_placed), worker(None, 500)]),
        );
        let waiting = Spark::list(&host.cluster(json!({})), false)
            .unwrap()
            .remove(1);
        assert_eq!(waiting.state, state);
        assert!(waiting.reason.unwrap().contains("1 of 2 workers fit"));
    }
}

#[test]
fn what_spark_would_take_otherwise_than_it_reads_is_refused() {
    let conf = json!({"spark.master": "yarn", "spark.files": "/a.py,b.py", "spark.jars": "hdfs://a/b.jar, /c.jar"});
    let mut config = file(
        json!({"master": "spark://m", "conf": conf}),
        json!({"node_config": {"every_slot": true}}),
    );
    config["available_node_types"]["other"] = json!({"min_workers": 1});
    let paths = [
        "/provider/master",
        "/provider/conf/spark.files",
        "/provider/conf/spark.master",
        "/available_node_types/worker",
    ];
    assert_eq!(
        config::normalize(&FakeHost::default().cluster(config)).errors(),
        paths
    );
}
