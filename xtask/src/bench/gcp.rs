//! The `gcp` provider beside Ray's, on the same stand-in. Both are timed by the stand-in's log.

use anyhow::{Context, Result, ensure};
use raylift_rig::{Google, User, until};
use serde_json::{Value, json};

use super::{Table, Target, medians};

const WORKERS: usize = 100;

fn method(call: &Value) -> &str {
    call["method"].as_str().unwrap_or_default()
}

fn time(call: &Value, key: &str) -> f64 {
    call[key].as_f64().unwrap_or_default()
}

fn is_preparing(call: &&Value) -> bool {
    !method(call).starts_with('/')
        && !method(call).contains(".instances.")
        && !method(call).contains(".zoneOperations.")
}

/// The length of the longest chain of calls in which each began after the one before had ended.
fn round_trips(log: &[Value]) -> f64 {
    let follow = |(count, end): (f64, f64), call: &Value| {
        if time(call, "start") >= end {
            (count + 1.0, time(call, "end"))
        } else {
            (count, end)
        }
    };
    log.iter().filter(is_preparing).fold((0.0, 0.0), follow).0
}

/// From the first worker's insert, or the list that comes just before it, until each is known to be done.
fn creating(log: &[Value]) -> Option<f64> {
    let is_insert = |call: &Value| {
        call["body"]["labels"]["ray-node-type"] == "worker" && method(call).ends_with(".insert")
    };
    let first = log.iter().position(is_insert)?;
    let list = log[..first]
        .last()
        .filter(|call| method(call).ends_with(".list"));
    let operations: Vec<_> = log
        .iter()
        .filter(|call| is_insert(call))
        .map(|call| &call["operation"])
        .collect();
    let done_at = |name: &&Value| {
        log.iter()
            .find(|call| call["operation"] == **name && call["done"] == true)
            .map(|call| time(call, "end"))
    };
    let ends: Vec<_> = operations
        .iter()
        .map(done_at)
        .collect::<Option<_>>()
        .filter(|ends: &Vec<_>| ends.len() == WORKERS)?;
    Some(ends.into_iter().fold(0.0, f64::max) - time(list.unwrap_or(&log[first]), "start"))
}

pub(super) fn gcp(mut user: User, table: &mut Table) -> Result<()> {
    let google = Google::start(1);
    google.log_in(&mut user, "first");
    google.redirect_ray(&mut user);
    google.set(json!({"latency": 0.05, "operation_time": 1, "page_size": 500, "workers_have_hosts": false}));
    user.describe(&Google::cluster("c", WORKERS));
    let reset = || {
        user.sh("rm -rf .ssh").ok();
        google.ask("reset", json!({}));
        google.take_log();
    };
    let [ours, theirs, our_trips, their_trips, cached] = medians(3, || {
        reset();
        user.sh(&format!("python $PYTHONPATH/launch.py {WORKERS} c.yaml"))
            .ok();
        let rays = google.take_log();
        reset();
        // The workers have no hosts, so the launch is ended once they exist.
        let (mut up, mut log) = (
            user.command(&["up", "c.yaml", "-y", "--no-config-cache"])
                .stderr(std::process::Stdio::null())
                .spawn()?,
            Vec::new(),
        );
        until("the workers exist", || {
            std::thread::sleep(std::time::Duration::from_secs(1));
            log.extend(google.take_log());
            creating(&log).is_some()
        });
        up.kill().and_then(|()| up.wait())?;
        google.take_log();
        user.run("up c.yaml -y --max-workers 0 --min-workers 0");
        google.take_log();
        user.run("up c.yaml -y --max-workers 0 --min-workers 0")
            .ok();
        let cached = google.take_log().iter().filter(is_preparing).count();
        user.run("down c -y").ok();
        ensure!(google.names().is_empty(), "machines are left");
        let seconds = |log: &[Value]| creating(log).context("not all the workers were made");
        Ok([
            seconds(&log)?,
            seconds(&rays)?,
            round_trips(&log),
            round_trips(&rays),
            cached as f64,
        ])
    })?;
    table.row(
        "create 100 instances",
        "s",
        ours,
        ("Ray's provider", theirs),
        Target::Faster(3.0),
    );
    table.row(
        "cold prepare: serial round trips",
        "",
        our_trips,
        ("Ray's bootstrap", their_trips),
        Target::Under(their_trips),
    );
    table.row(
        "cached prepare: calls",
        "",
        cached,
        ("raylift's cold one", our_trips),
        Target::Under(1.0),
    );
    Ok(())
}
