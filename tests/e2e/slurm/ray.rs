//! Real Ray in jobs.

use std::io::{BufRead, BufReader};
use std::time::Duration;

use raylift_rig::{Outcome, Slurm, User, sh, until};
use serde_json::{Value, json};

use super::{down_leaves_nothing, on_both_versions, options, user_of};

on_both_versions!(
    SLOW a_cluster_scales_for_jobs_and_survives_preemption,
    SLOW a_worker_is_replaced_before_its_time_limit_and_the_queue_is_left_in_peace,
    SLOW two_clusters_start_together_ten_times_and_end_apart,
    SLOW a_run_outlasts_its_heads_job_and_leaves_its_results_in_the_home,
);

const ON_A_GPU: &str = "import os, ray
ray.init()
def look():
    node = next(n for n in ray.nodes() if n['NodeID'] == ray.get_runtime_context().get_node_id())['Resources']
    return os.environ['CUDA_VISIBLE_DEVICES'], node['CPU'], node['GPU'], (node['memory'] + node['object_store_memory']) / 2**20
print('has', *ray.get(ray.remote(num_gpus=1)(look).remote()))";

fn with_work(cluster: &Value) -> User {
    let user = user_of(cluster);
    user.write("work/work.py", include_str!("../work.py"));
    user.write("work/gpu.py", ON_A_GPU);
    user
}

/// The ids of the workers' jobs that Ray lists.
fn alive(user: &User) -> Vec<Value> {
    std::thread::sleep(Duration::from_secs(1));
    let nodes = user.status("c")["nodes"].as_array().unwrap().clone();
    let workers = nodes
        .iter()
        .filter(|node| node["kind"] == "worker" && node["ray"] == "alive");
    workers.map(|node| node["id"].clone()).collect()
}

fn a_run_outlasts_its_heads_job_and_leaves_its_results_in_the_home(slurm: &Slurm) {
    use crate::runs::{detach, kill_watcher, outcomes, until_logged};
    let user = user_of(&slurm.cluster("c", 0));
    user.write("app/job.sh", crate::runs::ray::WRITES_RESULTS);
    let id = detach(
        &user,
        "--submission-id j --working-dir app --download out",
        "bash job.sh",
    );
    slurm.as_user("scancel --me");
    until_logged(&user, &id, "for job j-retry1");
    kill_watcher(&user, &id);
    slurm.as_user("touch go");
    until("the cluster has removed itself", || {
        std::thread::sleep(Duration::from_secs(1));
        slurm.queue("%i").is_empty()
    });
    let run = user.run(&format!("runs wait {id} --json")).ok().json();
    assert_eq!(outcomes(&run), ["machines_lost", "succeeded"]);
    assert_eq!(user.sh("cat app/out/id").ok().stdout.trim(), id);
    assert_eq!(
        slurm.as_user("ls .local/state/raylift/results 2>/dev/null; true"),
        ""
    );
    assert_eq!(slurm.leftovers(), [""; 0]);
}

fn a_cluster_scales_for_jobs_and_survives_preemption(slurm: &Slurm) {
    let mut cluster = slurm.cluster("c", 0);
    cluster["idle_timeout_minutes"] = json!(0.1);
    options(&mut cluster, "head")["nodelist"] = json!("host2");
    *options(&mut cluster, "cpu") = json!({"partition": "scavenger", "nodelist": "host3"});
    cluster["available_node_types"]["gpu"] =
        json!({"node_config": {"gpus": 1, "cpus-per-task": 2, "mem": "1500M"}});
    let user = with_work(&cluster);
    user.up();
    user.run("job submit c --working-dir work -- python gpu.py")
        .ok()
        .says("has 0 2.0 1.0 1500.0");
    until("the worker is gone", || slurm.queue("%i").len() == 1);

    user.run("job submit c --no-wait --working-dir work -- python work.py burst")
        .ok();
    until("there are two workers", || alive(&user).len() == 2);
    let before = alive(&user);
    slurm.as_user("sbatch --wait --nodelist=host3 --cpus-per-task=4 --wrap=true");
    until("both have successors", || {
        let now = alive(&user);
        now.len() == 2 && now.iter().all(|id| !before.contains(id))
    });
    user.run("logs c").ok().says("Ray runtime started");
    let mut tunnel = user.spawn("tunnel c");
    let lines = BufReader::new(tunnel.stdout.take().unwrap()).lines();
    let exports: Vec<_> = lines.take(3).map(Result::unwrap).collect();
    user.sh(&format!("{}; ray job list", exports.join("; ")))
        .ok()
        .says("python gpu.py");
    tunnel.kill().and_then(|()| tunnel.wait()).unwrap();
    let mut dashboard = user.spawn("dashboard c --json");
    let mut documents =
        serde_json::Deserializer::from_reader(dashboard.stdout.take().unwrap()).into_iter();
    let document: Value = documents.next().unwrap().unwrap();
    user.sh(&format!("curl -sSf {}", document["dashboard"]))
        .ok()
        .says("Ray Dashboard");
    dashboard.kill().and_then(|()| dashboard.wait()).unwrap();
    Outcome::of(&mut crate::python::script(&user, "on_slurm.py"))
        .ok()
        .says("sum 2");
    down_leaves_nothing(slurm, &user);
}

fn a_worker_is_replaced_before_its_time_limit_and_the_queue_is_left_in_peace(slurm: &Slurm) {
    let mut cluster = slurm.cluster("c", 1);
    cluster["max_workers"] = json!(1);
    options(&mut cluster, "cpu")["time"] = json!("3:00");
    slurm.intercept(
        "squeue",
        "[ $HOSTNAME = host1 ] || echo $EPOCHSECONDS >>~/lists",
    );
    let user = with_work(&cluster);
    user.up();
    let first = slurm.queue("%i")[1].clone();
    std::thread::sleep(Duration::from_secs(10));
    slurm.as_user(": >lists");
    until("it has a successor", || {
        std::thread::sleep(Duration::from_millis(500));
        slurm.queue("%i").last() != Some(&first)
    });
    let lists: Vec<u64> = slurm
        .login_node()
        .read("lists")
        .lines()
        .map(|line| line.parse().unwrap())
        .collect();
    assert!(lists[1] - lists[0] >= 30, "{lists:?}");
    until("only that is left", || {
        slurm.queue("%i").len() == 2 && alive(&user).len() == 1
    });
    assert_eq!(
        sh(&format!(
            "squeue --noheader --states=all --jobs={first} --format=%T"
        )),
        "CANCELLED\n"
    );
    assert_eq!(user.status("c")["controller"]["failures"], json!([]));

    let head = &slurm.queue("%i")[0];
    sh(&format!("scontrol update job={head} timelimit=1"));
    super::until_nothing_is_left(slurm);
    user.run("status c").says("it has reached its time limit");
    down_leaves_nothing(slurm, &user);
}

fn two_clusters_start_together_ten_times_and_end_apart(slurm: &Slurm) {
    let user = with_work(&slurm.cluster("c", 2));
    for name in ["c", "d"] {
        let mut cluster = slurm.cluster(name, 2);
        cluster["raylift"] = json!({"autoscaler": "off"});
        options(&mut cluster, "head")["nodelist"] = json!("host2");
        options(&mut cluster, "cpu")["nodelist"] = json!("host3");
        user.write(&format!("{name}.yaml"), cluster.to_string());
    }
    let on_both = |command: &str| {
        std::thread::scope(|scope| {
            let user = &user;
            for name in ["c", "d"] {
                scope.spawn(move || {
                    user.run(&format!("{command} {name}.yaml -y"))
                        .ok()
                        .never_says("tries again")
                });
            }
        });
    };
    for round in 1..=10 {
        on_both("up");
        assert_eq!(slurm.queue("%T"), ["RUNNING"; 6]);
        if round < 10 {
            on_both("down");
        }
    }
    user.run("job submit c --no-wait --working-dir work -- python work.py burst")
        .ok();
    user.run("down d -y").ok();
    user.run_args(&["exec", "c", "touch ~/stop"]).ok();
    until("the job has succeeded", || {
        user.run("job status c").stdout.contains("succeeded")
    });
    assert_eq!(alive(&user).len(), 2);
    down_leaves_nothing(slurm, &user);
}
