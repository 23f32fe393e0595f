//! The `aws` provider beside Ray's, on the same moto. Both are timed by the proxy's log.

use anyhow::{Context, Result};
use raylift_rig::{Aws, Hosts, User, until};
use serde_json::{Value, json};

use super::{Table, Target, medians};

const WORKERS: usize = 100;

/// From the first call until the reply to the last launch.
fn launching(log: &[Value]) -> Option<f64> {
    let mut launches = log.iter().filter(|call| call["action"] == "RunInstances");
    Some(launches.next_back()?["end"].as_f64()? - log.first()?["start"].as_f64()?)
}

pub(super) fn aws(mut user: User, table: &mut Table) -> Result<()> {
    let aws = Aws::start_with(Hosts::start(1), &["policies"]);
    aws.log_in(&mut user, "ann", &Aws::administrator_policy());
    aws.equip_ray(&mut user);
    aws.set(json!({"latency": 0.05, "page_size": 1000, "workers_have_hosts": false}));
    aws.ask("add_image", json!({"image": "ami-0a"}));
    let mut cluster = Aws::cluster("c", WORKERS);
    for name in ["head", "vm"] {
        cluster["available_node_types"][name]["node_config"]["ImageId"] = json!("ami-0a");
    }
    user.describe(&cluster);
    let reset = || {
        user.sh("rm -rf .ssh").ok();
        aws.ask("reset", json!({}));
        aws.take_log();
    };
    let [ours, theirs, our_calls, their_calls, unchanged] = medians(3, || {
        reset();
        user.sh(&format!("python $PYTHONPATH/launch.py {WORKERS} c.yaml"))
            .ok();
        let rays = aws.take_log();
        reset();
        // The workers have no hosts, so the launch is ended once they exist.
        let mut up = user.command(&["up", "c.yaml", "-y", "--no-config-cache"]);
        let mut up = up.stderr(std::process::Stdio::null()).spawn()?;
        until("the workers exist", || {
            std::thread::sleep(std::time::Duration::from_millis(200));
            aws.instances().len() > WORKERS
        });
        up.kill().and_then(|()| up.wait())?;
        let log = aws.take_log();
        let last_launch = log
            .iter()
            .rposition(|call| call["action"] == "RunInstances");

        reset();
        let head_only = "up c.yaml -y --max-workers 0 --min-workers 0";
        user.run(head_only).ok();
        aws.take_log();
        user.run(head_only).ok();
        let unchanged = aws.take_log().len();
        user.run("down c -y").ok();
        let seconds = |log: &[Value]| launching(log).context("nothing was launched");
        let calls = last_launch.context("nothing was launched")? + 1;
        Ok([
            seconds(&log)?,
            seconds(&rays)?,
            calls as f64,
            rays.len() as f64,
            unchanged as f64,
        ])
    })?;
    let what = "new account, 100 instances";
    table.row(
        what,
        "s",
        ours,
        ("Ray's provider", theirs),
        Target::Faster(3.0),
    );
    println!("  That took {our_calls} calls, and Ray's provider made {their_calls}.");
    table.row(
        "unchanged `up`: calls",
        "",
        unchanged,
        ("raylift's first one", our_calls),
        Target::Under(3.0),
    );
    Ok(())
}
