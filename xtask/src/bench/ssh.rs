//! raylift beside the real `ray` command, on the same sshd hosts.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use raylift_rig::{Hosts, User, sh};
use serde_json::{Value, json};

use super::{Table, Target, line, medians, megabytes, seconds};

pub(super) const NODES: u64 = 4;

pub(super) fn with_workers(hosts: &Hosts, mut cluster: Value, workers: usize) -> Value {
    cluster["provider"]["worker_ips"] = hosts[1..=workers]
        .iter()
        .map(|host| host.ip.clone())
        .collect();
    cluster
}

/// The file's commands, each in Ray's login shell, with every host at once. As with raylift, there
/// is no monitor, and a worker runs `ray stop` at once and `ray start` as soon as the GCS listens.
fn script(cluster: &Value, hosts: &Hosts) -> String {
    let on = |host: usize, list: &str| {
        let commands = cluster[list]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str);
        let commands = commands.map(|command| {
            format!(
                "run {} '{}'",
                hosts[host].ip,
                command.replace(
                    "--autoscaling-config=~/ray_bootstrap_config.yaml",
                    "--no-monitor"
                )
            )
        });
        commands.collect::<Vec<_>>().join(" && ")
    };
    let head = &hosts[0].ip;
    let wait = format!("until (: <>/dev/tcp/{head}/6379) 2>/dev/null; do sleep 0.1; done");
    let worker = |host: usize| {
        let commands =
            on(host, "worker_start_ray_commands").replacen(" && ", &format!(" && {wait} && "), 1);
        format!("{{ {commands}; }} & nodes+=($!)\n")
    };
    let workers: String = (1..NODES as usize).map(worker).collect();
    format!(
        r#"run() {{ ssh -tt -i {key} -oStrictHostKeyChecking=no -oControlMaster=auto -oControlPath=/tmp/peer-%h -oControlPersist=20 rig@$1 \
          "bash --login -i -c 'export RAY_HEAD_IP={head} RAY_AUTH_TOKEN=token OMP_NUM_THREADS=1; ($2)'"; }}
        {{ {}; }} & nodes=($!)
        {workers}for node in "${{nodes[@]}}"; do wait "$node" || exit; done"#,
        on(0, "head_start_ray_commands"),
        key = Hosts::KEY,
    )
}

/// Ends Ray and every SSH connection, so that each launch starts cold.
pub(super) fn reset(hosts: &Hosts) {
    for host in hosts.iter().take(NODES as usize + 1) {
        host.root(
            "while pkill -KILL -u rig; do sleep 0.1; done; rm -rf /tmp/ray /home/rig/ray_bootstrap* /home/rig/.ray",
        );
    }
    sh("rm -rf /tmp/ray /tmp/ray-config-*; sleep 0.5");
}

/// `ray up` returns before its workers start. Ray is asked for its nodes only once the raylets are
/// there, so that asking takes nothing from the launch.
pub(super) fn ray_up(user: &User) -> Result<f64> {
    let start = Instant::now();
    seconds(&mut line(user, "ray up ray.yaml -y --disable-usage-stats"))?;
    let raylets = || {
        sh("pgrep -cx raylet || true")
            .trim()
            .parse::<u64>()
            .unwrap_or(0)
    };
    while raylets() < NODES || user.status("ray.yaml")["ray"]["alive_nodes"].as_u64() < Some(NODES)
    {
        ensure!(
            start.elapsed() < Duration::from_secs(100),
            "Ray's workers did not join: {}",
            user.status("ray.yaml")
        );
        std::thread::sleep(Duration::from_millis(250));
    }
    Ok(start.elapsed().as_secs_f64())
}

pub(super) fn ssh(user: &User, table: &mut Table) -> Result<()> {
    let hosts = Hosts::start(100);
    let with_workers = |cluster, workers| with_workers(&hosts, cluster, workers);
    let cluster = with_workers(hosts.ray_cluster("c"), NODES as usize - 1);
    user.describe(&cluster);
    // Ray's launcher leaves one of the listed workers out.
    user.write(
        "ray.yaml",
        with_workers(hosts.ray_cluster("r"), NODES as usize).to_string(),
    );
    let mut alone = cluster.clone();
    alone["raylift"] = json!({"autoscaler": "off"});
    user.write("alone.yaml", alone.to_string());
    let time = |words: &str| seconds(&mut line(user, words));
    let quick = |words: &str| medians(5, || Ok([time(words)?])).map(|[median]| median);
    time("raylift validate c.yaml")?;

    let launch = |file: &str| {
        reset(&hosts);
        let up = time(&format!("raylift up {file} -y"))?;
        time(&format!("raylift down {file} -y")).map(|_| up)
    };
    let [up, up_alone, by_script] = medians(7, || {
        let (up, alone) = (launch("c.yaml")?, launch("alone.yaml")?);
        reset(&hosts);
        let by_script = seconds(user.program("bash").args(["-c", &script(&cluster, &hosts)]))?;
        // So that each launch follows a cluster that has gone.
        reset(&hosts);
        eprintln!(
            "  (a round: raylift {up:.1} s, with no controller {alone:.1} s, the script {by_script:.1} s)"
        );
        Ok([up, alone, by_script])
    })?;
    table.row(
        "up, until four nodes are alive",
        "s",
        up,
        ("a parallel script", by_script),
        Target::Within(1.05),
    );
    table.row(
        "the same with no controller",
        "s",
        up_alone,
        ("a parallel script", by_script),
        Target::Within(1.05),
    );

    let round = || {
        reset(&hosts);
        let ours = [
            time("raylift up c.yaml -y")?,
            quick("raylift up c.yaml -y")?,
            quick("raylift exec c.yaml true")?,
            megabytes(user, "raylift up c.yaml -y")?,
            time("raylift down c.yaml -y")?,
        ];
        reset(&hosts);
        let (ray_first, ray_exec) = (ray_up(user)?, quick("ray exec ray.yaml true")?);
        let (ray_kept, ray_size) = (
            quick("ray up ray.yaml -y --no-restart")?,
            megabytes(user, "ray up ray.yaml -y --no-restart")?,
        );
        let (ray_again, ray_down) = (
            time("ray up ray.yaml -y --disable-usage-stats")?,
            time("ray down ray.yaml -y")?,
        );
        let [up, again, exec, size, down] = ours;
        Ok([
            up, again, exec, size, down, ray_first, ray_exec, ray_kept, ray_size, ray_again,
            ray_down,
        ])
    };
    let [
        up,
        again,
        exec,
        size,
        down,
        ray_first,
        ray_exec,
        ray_kept,
        ray_size,
        ray_again,
        ray_down,
    ] = medians(3, round)?;
    table.row(
        "up, until four nodes are alive",
        "s",
        up,
        ("ray up", ray_first),
        Target::Faster(1.5),
    );
    table.row(
        "up, with nothing to do",
        "s",
        again,
        ("ray up", ray_again),
        Target::Faster(50.0),
    );
    table.row(
        "",
        "s",
        again,
        ("ray up --no-restart", ray_kept),
        Target::Faster(3.0),
    );
    table.row(
        "its peak memory",
        "MB",
        size,
        ("ray up --no-restart", ray_size),
        Target::Within(0.5),
    );
    table.row(
        "exec true",
        "s",
        exec,
        ("ray exec", ray_exec),
        Target::Faster(10.0),
    );
    table.row(
        "down",
        "s",
        down,
        ("ray down", ray_down),
        Target::Faster(3.0),
    );

    reset(&hosts);
    let for_each_host = |count: usize| {
        user.describe(&with_workers(hosts.traced_cluster("c"), count - 1));
        sh("pkill -f '^ssh: .*mux' || true; sleep 0.5");
        let up = time("raylift up c.yaml -y")?;
        time("raylift down c.yaml -y").map(|_| up * 1e3 / count as f64)
    };
    let [few, many] = medians(3, || Ok([for_each_host(10)?, for_each_host(100)?]))?;
    table.row(
        "up without Ray, for each of 100",
        "ms",
        many,
        ("for each of 10 hosts", few),
        Target::Within(1.2),
    );
    Ok(())
}
