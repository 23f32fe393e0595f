//! The controller beside Ray's autoscaler, on the same sshd hosts.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use raylift_rig::{Hosts, User, checkout, sh, until};
use serde_json::json;

use super::ssh::reset;
use super::{Table, Target, line, median, medians, seconds};

const ROUNDS: usize = 5;
const IDLE_FOR: Duration = Duration::from_secs(60);

/// It waits for a while that is no multiple of anyone's polling, and then submits one task.
const DRIVER: &str = "import random, time, ray
ray.init()
task = ray.remote(num_cpus=1)(lambda: None)
time.sleep(3 + 5 * random.random())
open('submitted', 'w').write(str(time.time()))
ray.get(task.remote())
";

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// The seconds from the task's submission until `is_created`. All the hosts have this computer's clock.
fn reaction(hosts: &Hosts, mut run: std::process::Command, is_created: impl Fn() -> bool) -> Result<f64> {
    hosts[0].root("rm -f /home/rig/submitted");
    fs_err::write(hosts[0].home().join("driver.py"), DRIVER)?;
    let driver = std::thread::spawn(move || seconds(&mut run));
    let start = Instant::now();
    while !is_created() {
        ensure!(start.elapsed() < Duration::from_secs(90), "no machine was created");
        std::thread::sleep(Duration::from_millis(5));
    }
    let created = now();
    driver.join().ok().context("the driver's thread has panicked")??;
    Ok(created - hosts[0].read("submitted").parse::<f64>()?)
}

/// The resident megabytes of the processes with this text in their command, and their share of a core
/// in percent, with that of the commands which they run.
fn idle_cost(pattern: &str) -> Result<[f64; 2]> {
    let pids = sh(&format!("pgrep -f '{pattern}'"));
    let read = |file: &str| {
        pids.lines().filter_map(|pid| fs_err::read_to_string(format!("/proc/{pid}/{file}")).ok()).collect::<Vec<_>>()
    };
    let numbers = |text: &str, skip, take| {
        text.split(' ').skip(skip).take(take).filter_map(|field| field.parse::<f64>().ok()).sum::<f64>()
    };
    let ticks =
        || read("stat").iter().map(|stat| numbers(stat.rsplit(") ").next().unwrap_or_default(), 11, 4)).sum::<f64>();
    let (before, per_second) = (ticks(), sh("getconf CLK_TCK").trim().parse::<f64>()?);
    std::thread::sleep(IDLE_FOR);
    let (pages, page_size) = (
        read("statm").iter().map(|statm| numbers(statm, 1, 1)).sum::<f64>(),
        sh("getconf PAGESIZE").trim().parse::<f64>()?,
    );
    Ok([pages * page_size / 1e6, 100.0 * (ticks() - before) / per_second / IDLE_FOR.as_secs_f64()])
}

fn decisions(user: &User, binary: &Path, table: &mut Table) -> Result<()> {
    let script = checkout().join("tests/oracles/scheduler.py");
    let case = |size: &str| user.sh(&format!("python '{}' large {size} | tee case.json", script.display())).ok().json();
    let ours = || {
        let printed =
            user.sh(&format!("'{}' case.json", binary.with_file_name("examples/time_scale").display())).ok().stdout;
        let (ms, launched) = printed.trim().split_once(' ').context("the example printed no figures")?;
        ensure!(launched.parse::<u32>()? > 0, "the case needs no decision");
        Ok(ms.parse::<f64>()?)
    };
    let [small, theirs] = medians(3, || {
        let theirs = case("100 1000 ask")[0]["ray"]["seconds"].as_f64().context("Ray gave no time")?;
        Ok([ours()?, 1e3 * theirs])
    })?;
    table.row("decide: 100 nodes, 1,000 requests", "ms", small, ("Ray's scheduler", theirs), Target::Faster(1.0));
    case("10000 100000 skip");
    let large = median((0..9).map(|_| ours()).collect::<Result<_>>()?);
    table.row("10,000 nodes, 100,000 requests", "ms", large, ("Ray's, at a hundredth", theirs), Target::Under(100.0));
    Ok(())
}

pub(super) fn scale(user: &User, binary: &Path, table: &mut Table) -> Result<()> {
    decisions(user, binary, table)?;
    let hosts = Hosts::start(4);
    for (file, name) in [("c.yaml", "c"), ("ray.yaml", "r")] {
        let mut cluster = hosts.ray_cluster(name);
        cluster["min_workers"] = json!(0);
        user.write(file, cluster.to_string().replacen("--num-cpus=1", "--num-cpus=0", 1));
    }
    let time = |words: &str| seconds(&mut line(user, words));
    let run = |program: &str, file: &str| {
        let mut command = user.program(program);
        command.args(["exec", file, "python driver.py"]);
        command
    };
    // Ray's provider for these hosts creates a node by marking it in this file.
    let state = hosts[0].home().join("../tmp/ray/cluster-r.state");
    let by_ray = || fs_err::read_to_string(&state).is_ok_and(|text| text.matches("\"running\"").count() > 1);
    let (mut costs, mut round) = (Vec::new(), 0);
    let [ours, theirs] = medians(ROUNDS, || {
        round += 1;
        reset(&hosts);
        time("raylift up c.yaml -y")?;
        let ours = reaction(&hosts, run("raylift", "c.yaml"), || hosts[1..].iter().any(|host| host.is_claimed()))?;
        until("the worker is ready", || user.status("c")["ray"]["alive_nodes"] == 2);
        costs.extend((round == ROUNDS).then(|| idle_cost("__controller[ ]run")).transpose()?);
        time("raylift down c.yaml -y")?;
        reset(&hosts);
        time("ray up ray.yaml -y --disable-usage-stats")?;
        let theirs = reaction(&hosts, run("ray", "ray.yaml"), by_ray)?;
        costs.extend((round == ROUNDS).then(|| idle_cost("autoscaler/.*/monitor[.]py")).transpose()?);
        eprintln!("  (a round: raylift {ours:.2} s, Ray {theirs:.2} s)");
        Ok([ours, theirs])
    })?;
    table.row("from a task to `create`", "s", ours, ("Ray's autoscaler", theirs), Target::Under(1.0));
    table.row("", "s", ours, ("Ray's autoscaler", theirs), Target::Faster(3.0));
    table.row("an idle controller's memory", "MB", costs[0][0], ("Ray's autoscaler", costs[1][0]), Target::Under(40.0));
    table.row("its share of a core", "%", costs[0][1], ("Ray's autoscaler", costs[1][1]), Target::Under(1.0));
    Ok(())
}
