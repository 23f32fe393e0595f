//! Jobs as nodes, with no Ray.

use raylift_rig::{Slurm, sh, signal, until};
use serde_json::json;

use super::{down_leaves_nothing, on_both_versions, options, user_of, without_ray};

on_both_versions!(
    QUICK the_plugin_passes_its_conformance_suite,
    QUICK commands_run_inside_the_jobs_and_the_home_is_set_up_once,
    QUICK a_waiting_job_is_explained_and_an_impossible_one_is_refused,
    QUICK a_frozen_slurmctld_doubles_and_loses_no_node,
    SLOW_WITHOUT_RAY the_head_heals_its_workers_and_they_end_with_it,
    QUICK a_head_that_may_not_submit_says_so,
);

fn the_plugin_passes_its_conformance_suite(slurm: &Slurm) {
    user_of(&without_ray(slurm, 1))
        .run("plugin test c.yaml -y")
        .ok();
    assert_eq!(slurm.leftovers(), [""; 0]);
}

fn commands_run_inside_the_jobs_and_the_home_is_set_up_once(slurm: &Slurm) {
    let mut cluster = without_ray(slurm, 1);
    options(&mut cluster, "cpu")["nodes"] = json!(2);
    *options(&mut cluster, "head") = json!({"gpus": 2, "cpus-per-task": 2, "time": "2:00:00"});
    cluster["file_mounts"] = json!({"~/project": "project"});
    cluster["initialization_commands"] = json!(["echo each >>~/trace"]);
    cluster["setup_commands"] = json!([
        "export TOOL=\"in job $SLURM_JOB_ID\" PASSWORD=${secret:password}",
        "echo install >>~/trace",
    ]);
    cluster["worker_start_ray_commands"] =
        json!(["[ \"$TOOL\" = \"in job $SLURM_JOB_ID\" ] && (setsid sleep 999 &>/dev/null &)"]);
    let user = user_of(&cluster);
    user.run_with_input(&["secret", "set", "password"], "open-sesame")
        .ok();
    user.write("project/data", "one");
    user.run("doctor c.yaml")
        .ok()
        .says("Slurm would start it at");
    assert_eq!(user.up(), "create head, create cpu-1");
    assert_eq!(user.up(), "");
    let trace = slurm.as_user("sort trace | uniq -c | xargs");
    assert_eq!(trace.trim(), "3 each 1 install 1 start");

    let head = &slurm.queue("%i")[0];
    let shown = user.run_args(&[
        "exec",
        "c",
        "echo $TOOL, $CUDA_VISIBLE_DEVICES, $(cat project/data)",
    ]);
    assert_eq!(shown.ok().stdout.trim(), format!("in job {head}, 0,1, one"));
    user.run("exec c --all-nodes hostname")
        .ok()
        .says("host2")
        .says("host3");
    user.run("status c").ok().says(" left");
    user.run_args(&["exec", "c", "head -c 3000000 /dev/urandom >result"])
        .ok();
    user.run("rsync-down c ~/result result").ok();
    user.run("rsync-up c result ~/back").ok();
    slurm.as_user("cmp result back");
    assert_eq!(
        std::fs::read(user.path("result")).unwrap(),
        std::fs::read(slurm.login_node().home().join("result")).unwrap()
    );
    let visible = "scontrol show jobs; ps -eo args; find /run/rig/*/tmp /run/rig/1/home -perm /o+x -o -type d -prune , -type f -perm /o+r -exec cat {} +";
    assert!(!sh(&format!("({visible}) | tr -cd '[:print:]'")).contains("open-sesame"));

    // A worker that comes later copies and installs nothing.
    let copied = slurm.as_user("rm trace; stat -c '%i %z' project/data");
    assert_eq!(
        user.run("up c.yaml -y --min-workers 2 --json").ok().plan(),
        "create cpu-2"
    );
    assert_eq!(slurm.as_user("stat -c '%i %z' project/data"), copied);

    assert_eq!(slurm.login_node().take_trace(), "each each");

    // From another computer, which has neither a record nor the key.
    let other = user_of(&cluster);
    other
        .run_with_input(&["secret", "set", "password"], "open-sesame")
        .ok();
    other.run("exec c.yaml true").ok();
    down_leaves_nothing(slurm, &user);
}

fn a_waiting_job_is_explained_and_an_impossible_one_is_refused(slurm: &Slurm) {
    let mut cluster = without_ray(slurm, 0);
    let user = user_of(&cluster);
    for (option, value, said) in [
        (
            "time",
            json!("3-0"),
            "the partition batch has a time limit of 2-00:00:00",
        ),
        (
            "gpus",
            json!(3),
            "Requested node configuration is not available",
        ),
        ("partition", json!("x; touch owned"), "nvalid partition"),
        ("cpus_per_task", json!(2), "write `cpus-per-task`"),
        ("time", json!(14400), "`time` needs quotes"),
    ] {
        *options(&mut cluster, "head") = json!({option: value});
        user.describe(&cluster);
        user.run("up c.yaml -y").exits(2).says(said);
        assert_eq!(slurm.queue("%i"), [""; 0]);
    }

    let blocker =
        slurm.as_user("sbatch --parsable --nodes=2 --exclusive --time=30 --wrap='sleep 999'");
    until("it runs", || slurm.queue("%T") == ["RUNNING"]);
    cluster = without_ray(slurm, 1);
    cluster["raylift"]["boot_timeout_s"] = json!(5);
    user.describe(&cluster);
    let up = user
        .command(&["up", "c.yaml", "-y"])
        .stderr(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    until("Slurm has an estimate", || {
        user.run("status c.yaml")
            .stdout
            .contains("and expected to start at")
    });
    assert_eq!(user.status("c")["state"], "queued");
    std::thread::sleep(std::time::Duration::from_secs(6));
    signal(up.id(), "INT");
    let said = String::from_utf8(up.wait_with_output().unwrap().stderr).unwrap();
    assert!(
        said.contains("head (queued)") && said.contains("cpu-1 (queued)"),
        "{said}"
    );
    sh(&format!("scancel {blocker}"));
    user.up();
    assert_eq!(slurm.queue("%T"), ["RUNNING"; 2]);
    down_leaves_nothing(slurm, &user);
}

fn a_frozen_slurmctld_doubles_and_loses_no_node(slurm: &Slurm) {
    let user = user_of(&without_ray(slurm, 1));
    let wait = "[ -e ~/go ] || { : >~/reached; until [ -e ~/go ]; do sleep 0.05; done; }";
    slurm.intercept(
        "sbatch",
        &format!("{wait}; /usr/bin/sbatch \"$@\" || {{ : >~/failed; exit 1; }}; exit"),
    );
    let (mut up, login) = (user.spawn("up c.yaml -y"), slurm.login_node());
    until("it submits", || login.home().join("reached").exists());
    login.root("pkill -STOP -x slurmctld; touch /home/rig/go");
    let status = std::thread::scope(|scope| {
        let status = scope.spawn(|| user.run("status c.yaml --json"));
        until("sbatch has failed", || login.home().join("failed").exists());
        status.join().unwrap()
    });
    assert_ne!(status.json()["state"], "absent");
    login.root("pkill -CONT -x slurmctld");
    if !up.wait().unwrap().success() {
        user.up();
    }
    assert_eq!(
        sh("squeue --noheader --states=all --format=%T"),
        "RUNNING\nRUNNING\n"
    );
    sh(&format!("scancel {}", slurm.queue("%i")[0]));
    super::until_nothing_is_left(slurm);
    down_leaves_nothing(slurm, &user);
}

fn the_head_heals_its_workers_and_they_end_with_it(slurm: &Slurm) {
    let mut cluster = without_ray(slurm, 1);
    cluster["raylift"]["autoscaler"] = json!("head");
    // The head's own `SLURM_MEM_PER_NODE` must not reach a worker's job.
    options(&mut cluster, "head")["mem"] = json!("1G");
    *options(&mut cluster, "cpu") = json!({"mem-per-cpu": "500M", "nodes": 2});
    let user = user_of(&cluster);
    let keys = slurm.login_node().read(".ssh/authorized_keys");
    user.up();
    assert_eq!(slurm.login_node().read(".ssh/authorized_keys"), keys);
    slurm.login_node().take_trace();

    let before = slurm.queue("%i");
    sh(&format!("scancel {}", before[1]));
    until("the worker has a successor", || {
        slurm.login_node().read("trace") == "start\nstart\n"
    });
    sh(&format!("scancel {}", before[0]));
    super::until_nothing_is_left(slurm);
    user.run("status c").says("it was cancelled");
    user.up();
    down_leaves_nothing(slurm, &user);
}

fn a_head_that_may_not_submit_says_so(slurm: &Slurm) {
    let mut cluster = without_ray(slurm, 1);
    cluster["raylift"]["autoscaler"] = json!("head");
    let refusal = "sbatch: error: Batch job submission failed: Access/permission denied";
    slurm.intercept(
        "sbatch",
        &format!("[ $HOSTNAME = host1 ] || {{ echo {refusal} >&2; exit 1; }}"),
    );
    let user = user_of(&cluster);
    let outcome = user.run("up c.yaml -y").exits(1);
    outcome
        .says("compute nodes may not submit jobs")
        .says("`raylift.autoscaler` to `here`");
    cluster["raylift"]["autoscaler"] = json!("here");
    user.describe(&cluster);
    user.up();
    down_leaves_nothing(slurm, &user);
}
