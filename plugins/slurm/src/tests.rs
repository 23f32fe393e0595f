use raylift_sdk::{ErrorKind, MachineState};
use serde_json::{Value, json};

use crate::config::NodeConfig;
use crate::job::{read_all, seconds};
use crate::prepare::estimate;
use crate::site::{as_word, failure};

#[test]
fn a_node_types_resources_follow_from_its_options() {
    let gib = 1_u64 << 30;
    for (options, expected) in [
        (json!({}), json!({"CPU": 1})),
        (
            json!({"cpus-per-task": 8, "mem": "10G", "gpus": 2}),
            json!({"CPU": 8, "GPU": 2, "memory": 7 * gib}),
        ),
        (
            json!({"gres": "lscratch:9,gpu:a100", "cpus-per-gpu": 5, "mem-per-cpu": "2gb"}),
            json!({"CPU": 5, "GPU": 1, "memory": 7 * gib}),
        ),
        (
            json!({"nodes": 2, "ntasks": 4, "gpus": "h100:8"}),
            json!({"CPU": 2, "GPU": 4}),
        ),
        (
            json!({"ntasks-per-node": 3, "gpus-per-task": 1}),
            json!({"CPU": 3, "GPU": 3}),
        ),
        (json!({"exclusive": true}), json!({"CPU": 32})),
        (
            json!({"exclusive": true, "partition": "big", "mem": 0}),
            json!({"CPU": 96, "memory": 70 * gib}),
        ),
    ] {
        let node: NodeConfig = serde_json::from_value(options.clone()).unwrap();
        let found = estimate(&node, &["main* 64 1000", "main* 32 1000", "big 96 102400"]);
        assert_eq!(Value::from(found), expected, "{options}");
    }
}

#[test]
fn each_state_of_a_job_is_a_state_of_a_machine() {
    use MachineState::*;
    let at_most_two = "detail p has a time limit of 1:00, and allows 1-2 nodes\n";
    let ready = "host 0 n1 10.0.0.1 24100 1 512 0 yes\n";
    for (fields, more, expected) in [
        (
            "PENDING|PartitionNodeLimit|p|0|1:00|1:00|N/A|3",
            at_most_two,
            Some((Failed, "allows 1-2 nodes")),
        ),
        (
            "PENDING|PartitionNodeLimit|p|0|1:00|1:00|N/A|2",
            at_most_two,
            Some((Queued, "waiting")),
        ),
        (
            "PENDING|PartitionTimeLimit|p,q|0|1:00|1:00|N/A|1",
            "",
            Some((Queued, "waiting")),
        ),
        (
            "PENDING|Resources|p|0|1:00|1:00|2030-01-02T03:04:05|1",
            "",
            Some((
                Queued,
                "(Resources), and expected to start at 2030-01-02 03:04:05",
            )),
        ),
        (
            "PENDING|QOSMaxJobsPerUserLimit|p|0|1:00|1:00|N/A|1",
            "",
            Some((Queued, "QOSMaxJobsPerUserLimit")),
        ),
        (
            "PENDING|QOSMaxWallDurationPerJobLimit|p|0|1:00|1:00|N/A|1",
            "",
            Some((Failed, "can never start")),
        ),
        (
            "PENDING|BeginTime|p|1|1:00|1:00|N/A|1",
            ready,
            Some((Failed, "requeued")),
        ),
        ("RUNNING|None|p|0|1:00|1:00|x|1", ready, Some((Running, ""))),
        (
            "RUNNING|None|p|0|1:00|1:00|x|2",
            ready,
            Some((Pending, "starting")),
        ),
        (
            "SUSPENDED|None|p|0|1:00|1:00|x|1",
            ready,
            Some((Unknown, "suspended")),
        ),
        (
            "COMPLETING|None|p|0|1:00|1:00|x|1",
            "cancelled\n",
            Some((Terminating, "ending")),
        ),
        (
            "TIMEOUT|TimeLimit|p|0|INVALID|1:00|x|1",
            ready,
            Some((Failed, "time limit")),
        ),
        (
            "FAILED|NonZeroExitCode|p|0|1:00|1:00|x|1",
            "detail no sshd\n",
            Some((Failed, "failed: no sshd")),
        ),
        ("CANCELLED|None|p|0|1:00|1:00|x|1", "cancelled\n", None),
    ] {
        let jobs = read_all(&format!(
            "job 7|{fields}|raylift:c:k\ntags {{\"ray-node-name\": \"a\"}}\n{more}"
        ));
        let found = jobs.first().map(|job| job.machine_state());
        assert_eq!(
            found.as_ref().map(|it| it.0),
            expected.map(|it| it.0),
            "{fields}"
        );
        assert!(
            found
                .zip(expected)
                .is_none_or(|(found, expected)| found.1.contains(expected.1)),
            "{fields}"
        );
    }
}

#[test]
fn times_are_read_in_each_of_slurms_forms() {
    let read = ["0:59", "4:00:00", "2-00:00:01", "UNLIMITED"].map(seconds);
    assert_eq!(read, [Some(59), Some(14_400), Some(172_801), None]);
}

#[test]
fn only_a_definite_refusal_is_not_retried() {
    let kinds = [
        "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation",
        "sbatch: error: QOSMaxSubmitJobPerUserLimit",
        "sbatch: error: invalid partition specified: x",
    ];
    assert_eq!(
        kinds.map(|said| failure(said).kind),
        [
            ErrorKind::Transient,
            ErrorKind::Quota,
            ErrorKind::InvalidConfig
        ]
    );
}

#[test]
fn no_name_leaves_its_directory_or_its_field() {
    assert_eq!(as_word("../a b|c:%é"), "+2e+2e+2fa+20b+7cc+3a+25+c3+a9");
}

#[test]
fn a_job_cleans_up_when_a_signal_comes_just_as_it_exits() {
    // The job starts a child, fails to start its sshd, and is signalled as its clean-up begins.
    let harness = r#"shared=$(mktemp -d) && cd "$shared" || exit
        bash -c '
          sshd() { :; }; ssh-keygen() { { sleep 5 &>/dev/null; echo outlived; } & false; }
          set -T; trap "[[ \$FUNCNAME != clean_up || \$sent ]] || { sent=1; kill -TERM \$\$; }" DEBUG
          eval "$0"' "$0" worker
        echo $? 7/*; rm -r "$shared""#;
    let output = std::process::Command::new("bash")
        .args(["-c", harness, include_str!("job.sh")])
        .envs([("SLURM_JOB_ID", "7"), ("SLURM_JOB_NUM_NODES", "1")])
        .output()
        .unwrap();
    assert_eq!(output.stdout, b"143 7/ended\n", "{output:?}");
}
