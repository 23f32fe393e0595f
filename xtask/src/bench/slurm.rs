//! raylift beside hand-written `sbatch` scripts, on a real Slurm.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use raylift_rig::{Hosts, Slurm, User, until};

use super::{Table, Target, line, medians, seconds};

const STARTED: &str = "Ray runtime started";

/// A head and two workers, of the size that raylift's nodes have.
fn script(after_head: &str, after_worker: &str) -> String {
    format!(
        r#"#!/bin/bash --login
#SBATCH --ntasks=3 --output=peer.log
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=token PYTHONUNBUFFERED=1
# Without this file, Ray asks the clouds' metadata servers where it is.
echo '{{}}' >~/ray_bootstrap_config.yaml
start() {{
  srun --nodes=1 --ntasks=1 --exact "${{@:2:1}}" ray start --block --num-cpus=1 --object-store-memory=314572800 --temp-dir=/tmp/peer$1 \
    --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 "${{@:3}}" &
}}
start 0 --nodelist=$HOSTNAME --head --port=6379
{after_head}
for worker in 1 2; do
  start $worker --quiet --address=$HOSTNAME:6379
  {after_worker}
done
wait"#
    )
}

fn by_hand(slurm: &Slurm, user: &User, script: &str) -> Result<f64> {
    let login = slurm.login_node();
    fs_err::write(login.home().join("peer.sh"), script)?;
    let submit = format!(
        "ssh -i {} -oStrictHostKeyChecking=no rig@{} sbatch peer.sh",
        Hosts::KEY,
        login.ip
    );
    let start = Instant::now();
    seconds(&mut line(user, &submit))?;
    until("three nodes have started", || {
        login.read("peer.log").matches(STARTED).count() == 3
    });
    let elapsed = start.elapsed().as_secs_f64();
    slurm.as_user("scancel --me");
    for node in &slurm.hosts[1..] {
        node.root("while pkill -KILL -u rig; do sleep 0.1; done; rm -rf /tmp/peer* /tmp/ray");
    }
    until("its job has ended", || slurm.queue("%i").is_empty());
    slurm.as_user("rm peer.log ray_bootstrap_config.yaml");
    Ok(elapsed)
}

/// The seconds until the third `ray start` reports success, as for a script, and until `up` has ended.
fn with_raylift(user: &User) -> Result<(f64, f64)> {
    let start = Instant::now();
    let mut up = line(user, "raylift up c.yaml -y -v")
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let (mut printed, mut started) = (String::new(), Vec::new());
    for line in BufReader::new(up.stderr.take().context("it is piped")?).lines() {
        let (line, elapsed) = (line?, start.elapsed().as_secs_f64());
        started.extend(line.contains(STARTED).then_some(elapsed));
        printed += &format!("{elapsed:.2} {line}\n");
    }
    ensure!(up.wait()?.success() && started.len() == 3, "{printed}");
    let ended = start.elapsed().as_secs_f64();
    if std::env::var_os("RAYLIFT_BENCH_TRACE").is_some() {
        println!("{printed}");
    }
    seconds(&mut line(user, "raylift down c -y"))?;
    Ok((started[2], ended))
}

pub(super) fn slurm(user: &User, table: &mut Table) -> Result<()> {
    let slurm = Slurm::start(None);
    user.describe(&slurm.cluster("c", 2));
    let polling = script(
        "until (: <>/dev/tcp/127.0.0.1/6379) 2>/dev/null; do sleep 0.1; done",
        "",
    );
    // The pauses of the script in Ray's documentation.
    let sleeping = script("sleep 10", "sleep 5");
    let [ours, to_the_end, polls, sleeps] = medians(3, || {
        let (ours, to_the_end) = with_raylift(user)?;
        Ok([
            ours,
            to_the_end,
            by_hand(&slurm, user, &polling)?,
            by_hand(&slurm, user, &sleeping)?,
        ])
    })?;
    let what = "until three nodes are alive";
    table.row(
        what,
        "s",
        ours,
        ("a script that polls", polls),
        Target::Within(1.15),
    );
    table.row(
        what,
        "s",
        ours,
        ("a script with fixed sleeps", sleeps),
        Target::Faster(1.0),
    );
    println!("  `up` ends after {to_the_end:.2} s, once its autoscaler works");
    Ok(())
}
