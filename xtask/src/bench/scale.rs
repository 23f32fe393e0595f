//! The controller beside Ray's autoscaler, on the same stand-in for Google Cloud.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use raylift_rig::{Google, User, checkout, sh};
use serde_json::json;

use super::{Table, Target, line, median, medians, seconds};

const ROUNDS: usize = 3;
const SETTLED_AFTER: Duration = Duration::from_secs(5);
const IDLE_FOR: Duration = Duration::from_secs(20);

/// It waits for a while that is no multiple of anyone's polling, and then submits one task.
const DRIVER: &str = "import random, time, ray
ray.init()
task = ray.remote(num_cpus=1)(lambda: None)
time.sleep(3 + 5 * random.random())
open('submitted', 'w').write(str(time.time()))
ray.get(task.remote())
";

/// The seconds from the task's submission until the provider gets the request for a worker. All the
/// hosts have this computer's clock.
fn reaction(google: &Google, mut run: std::process::Command) -> Result<f64> {
    fs_err::write(google.hosts[0].home().join("driver.py"), DRIVER)?;
    google.take_log();
    seconds(&mut run)?;
    let insert = google
        .take_log()
        .into_iter()
        .find(|call| call["method"] == "compute.instances.insert");
    let asked = insert
        .and_then(|call| call["start"].as_f64())
        .context("no machine was created")?;
    Ok(asked - google.hosts[0].read("submitted").parse::<f64>()?)
}

/// The resident megabytes of the processes with this text in their command, and their share of a core
/// in percent, with that of the commands which they run.
fn idle_cost(pattern: &str) -> Result<[f64; 2]> {
    let pids = sh(&format!("pgrep -f '{pattern}'"));
    let read = |file: &str| {
        pids.lines()
            .filter_map(|pid| fs_err::read_to_string(format!("/proc/{pid}/{file}")).ok())
            .collect::<Vec<_>>()
    };
    let numbers = |text: &str, skip, take| {
        text.split(' ')
            .skip(skip)
            .take(take)
            .filter_map(|field| field.parse::<f64>().ok())
            .sum::<f64>()
    };
    let ticks = || {
        read("stat")
            .iter()
            .map(|stat| numbers(stat.rsplit(") ").next().unwrap_or_default(), 11, 4))
            .sum::<f64>()
    };
    let (before, per_second) = (ticks(), sh("getconf CLK_TCK").trim().parse::<f64>()?);
    std::thread::sleep(IDLE_FOR);
    let (pages, page_size) = (
        read("statm")
            .iter()
            .map(|statm| numbers(statm, 1, 1))
            .sum::<f64>(),
        sh("getconf PAGESIZE").trim().parse::<f64>()?,
    );
    Ok([
        pages * page_size / 1e6,
        100.0 * (ticks() - before) / per_second / IDLE_FOR.as_secs_f64(),
    ])
}

fn decisions(user: &User, binary: &Path, table: &mut Table) -> Result<()> {
    let script = checkout().join("tests/oracles/scheduler.py");
    let case = |size: &str| {
        user.sh(&format!(
            "python '{}' large {size} | tee case.json",
            script.display()
        ))
        .ok()
        .json()
    };
    let ours = || {
        let printed = user
            .sh(&format!(
                "'{}' case.json",
                binary.with_file_name("examples/time_scale").display()
            ))
            .ok()
            .stdout;
        let (ms, launched) = printed
            .trim()
            .split_once(' ')
            .context("the example printed no figures")?;
        ensure!(launched.parse::<u32>()? > 0, "the case needs no decision");
        Ok(ms.parse::<f64>()?)
    };
    let [small, theirs] = medians(3, || {
        let theirs = case("100 1000 ask")[0]["ray"]["seconds"]
            .as_f64()
            .context("Ray gave no time")?;
        Ok([ours()?, 1e3 * theirs])
    })?;
    table.row(
        "decide: 100 nodes, 1,000 requests",
        "ms",
        small,
        ("Ray's scheduler", theirs),
        Target::Faster(1.0),
    );
    case("10000 100000 skip");
    let large = median((0..9).map(|_| ours()).collect::<Result<_>>()?);
    table.row(
        "10,000 nodes, 100,000 requests",
        "ms",
        large,
        ("Ray's, at a hundredth", theirs),
        Target::Under(100.0),
    );
    Ok(())
}

pub(super) fn scale(mut user: User, binary: &Path, table: &mut Table) -> Result<()> {
    decisions(&user, binary, table)?;
    let (google, mut cluster) = (Google::start(2), Google::cluster("c", 0));
    google.log_in(&mut user, "first");
    google.redirect_ray(&mut user);
    google.set(json!({"page_size": 500, "operation_time": 0}));
    for key in ["head_start_ray_commands", "worker_start_ray_commands"] {
        cluster[key] = google.hosts.ray_cluster("c")[key].take();
    }
    cluster
        .as_object_mut()
        .context("it is a mapping")?
        .remove("raylift");
    user.describe(&cluster);
    let mut costs = Vec::new();
    let mut round = |program: &str, process: &str| {
        user.sh("rm -rf .ssh").ok();
        google.ask("reset", json!({}));
        seconds(&mut line(
            &user,
            &format!("{program} up c.yaml -y --no-config-cache --disable-usage-stats"),
        ))?;
        let mut run = user.program(program);
        run.args(["exec", "c.yaml", "python driver.py"]);
        let reaction = reaction(&google, run)?;
        if costs.len() < 2 {
            std::thread::sleep(SETTLED_AFTER);
            costs.push(idle_cost(process)?);
        }
        seconds(&mut line(&user, &format!("{program} down c.yaml -y"))).map(|_| reaction)
    };
    let [ours, theirs] = medians(ROUNDS, || {
        let (ours, theirs) = (
            round("raylift", "__controller[ ]run")?,
            round("ray", "autoscaler/.*/monitor[.]py")?,
        );
        eprintln!("  (a round: raylift {ours:.2} s, Ray {theirs:.2} s)");
        Ok([ours, theirs])
    })?;
    table.row(
        "from a task to `create`",
        "s",
        ours,
        ("Ray's autoscaler", theirs),
        Target::Under(1.0),
    );
    table.row(
        "",
        "s",
        ours,
        ("Ray's autoscaler", theirs),
        Target::Faster(3.0),
    );
    table.row(
        "an idle controller's memory",
        "MB",
        costs[0][0],
        ("Ray's autoscaler", costs[1][0]),
        Target::Under(40.0),
    );
    table.row(
        "its share of a core",
        "%",
        costs[0][1],
        ("Ray's autoscaler", costs[1][1]),
        Target::Under(1.0),
    );
    Ok(())
}
