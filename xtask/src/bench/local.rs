//! The benchmarks that need only this computer.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use raylift_rig::{Outcome, User, checkout, sh};

use super::{Table, Target, line, medians, megabytes, seconds};

pub(super) fn validate(user: &User, table: &mut Table) -> Result<()> {
    let example = fs_err::read_to_string(checkout().join("examples/onprem.yaml"))?;
    // Ray refuses raylift's own section.
    let (for_both, _) = example.split_once("\nraylift:").unwrap_or((&example, ""));
    user.write("c.yaml", for_both.replace("type: onprem", "type: local"));
    user.write(
        "check.py",
        "import yaml\nfrom ray.autoscaler._private import util\nutil.validate_config(util.prepare_config(yaml.safe_load(open('c.yaml'))))",
    );
    let (ours, theirs) = ("raylift validate c.yaml", "python check.py");
    seconds(&mut line(user, ours))?;
    let round = || {
        Ok([
            seconds(&mut line(user, ours))?,
            seconds(&mut line(user, theirs))?,
            megabytes(user, ours)?,
            megabytes(user, theirs)?,
        ])
    };
    let [time, peer_time, size, peer_size] = medians(9, round)?;
    table.row(
        "validate, warm cache",
        "ms",
        time * 1e3,
        ("Ray's own validation", peer_time * 1e3),
        Target::Under(50.0),
    );
    table.row(
        "its peak memory",
        "MB",
        size,
        ("Ray's own validation", peer_size),
        Target::Under(30.0),
    );
    Ok(())
}

pub(super) fn plan(binary: &Path, table: &mut Table) -> Result<()> {
    let time = |nodes: &str| {
        Outcome::of(Command::new(binary.with_file_name("examples/time_plan")).arg(nodes))
            .ok()
            .stdout
            .trim()
            .parse::<f64>()
    };
    let [small, large] = medians(15, || Ok([time("1000")?, time("10000")?]))?;
    table.row(
        "plan 10,000 nodes",
        "ms",
        large,
        ("1,000 nodes", small),
        Target::Under(50.0),
    );
    table.row(
        "for each node",
        "us",
        large / 10.0,
        ("at 1,000 nodes", small),
        Target::Within(1.5),
    );
    Ok(())
}

/// The plugin's own commands and variables. Workers start as soon as the GCS listens, as raylift's do.
const SCRIPT: &str = r#"
set -e
rm -rf /tmp/peer; mkdir -p /tmp/peer/.ray; cd /tmp/peer
printf %064d 1 >.ray/auth_token; echo '{}' >ray_bootstrap_config.yaml; cp "$1" .
export HOME=$PWD PYTHONPATH=$PWD RAYLIFT_RAY_DIR=$PWD RAY_START_HOOK=raylift_hook.configure RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 \
  RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:1/ RAY_OVERRIDE_RESOURCES='{"CPU":1}' RAY_enable_autoscaler_v2=1
ray start --head --port=25001 --dashboard-port=25002 --no-monitor & nodes=($!)
until (: <>/dev/tcp/127.0.0.1/25001) 2>/dev/null; do sleep 0.05; done
for _ in 1 2; do ray start --address=127.0.0.1:25001 --include-log-monitor=false & nodes+=($!); done
for node in "${nodes[@]}"; do wait "$node"; done
"#;

pub(super) fn up(user: &User, table: &mut Table) -> Result<()> {
    seconds(&mut line(user, "raylift up --dry-run"))?;
    let round = || {
        let ours = seconds(&mut line(user, "raylift up -y"))?;
        seconds(&mut line(user, "raylift down -y"))?;
        let theirs = seconds(
            user.program("bash")
                .args(["-c", SCRIPT, "peer"])
                .arg(checkout().join("plugins/localhost/src/raylift_hook.py")),
        )?;
        sh(
            "for _ in 1 2; do for path in /proc/[0-9]*; do [ $path/cwd -ef /tmp/peer ] && kill -KILL ${path#/proc/}; done; sleep 0.2; done; true",
        );
        Ok([ours, theirs])
    };
    let [ours, theirs] = medians(5, round)?;
    table.row(
        "up, three nodes",
        "s",
        ours,
        ("a parallel script", theirs),
        Target::Within(1.15),
    );
    Ok(())
}

/// Each load is the first in its process, so it includes starting the engine.
pub(super) fn plugin(user: &User, table: &mut Table) -> Result<()> {
    let timings = || {
        let timings = user
            .run("plugin inspect onprem --timings --json")
            .ok()
            .json()["timings"]
            .clone();
        ["load_ms", "call_ms"].map(|key| timings[key].as_f64().unwrap_or(f64::INFINITY))
    };
    let [load, call, compile, process] = medians(15, || {
        user.sh("rm -f raylift/cache/compiled/*").ok();
        let ([compile, _], [load, call]) = (timings(), timings());
        Ok([load, call, compile, 1e3 * seconds(&mut line(user, "true"))?])
    })?;
    table.row(
        "load a cached plugin",
        "ms",
        load,
        ("load and compile it", compile),
        Target::Under(10.0),
    );
    table.row(
        "a call in a fresh instance",
        "ms",
        call,
        ("start a process", process),
        Target::Under(0.2),
    );
    Ok(())
}

/// Each import is the first in a new interpreter, whose own start is not counted.
pub(super) fn python(user: &User, table: &mut Table) -> Result<()> {
    let import = |statement: &str| {
        let code = format!(
            "import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
        );
        let mut python = user.program("python");
        python
            .args(["-c", &code])
            .env("PYTHONPATH", checkout().join("python"));
        anyhow::Ok(
            1e3 * raylift_rig::Outcome::of(&mut python)
                .ok()
                .stdout
                .trim()
                .parse::<f64>()?,
        )
    };
    let statements = [
        "import raylift",
        "from raylift import Cluster",
        "import ray.autoscaler.sdk",
    ];
    let [bare, whole, theirs] = medians(15, || {
        Ok([
            import(statements[0])?,
            import(statements[1])?,
            import(statements[2])?,
        ])
    })?;
    table.row(
        statements[0],
        "ms",
        bare,
        (statements[2], theirs),
        Target::Under(50.0),
    );
    table.row(
        statements[1],
        "ms",
        whole,
        (statements[2], theirs),
        Target::Within(1.0),
    );
    Ok(())
}
