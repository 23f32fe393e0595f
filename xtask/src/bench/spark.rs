//! `raylift.spark` beside `ray.util.spark` and a plain script, in one session on one Spark cluster.

use anyhow::{Context, Result};
use raylift_rig::{Outcome, Spark, User, checkout};

use super::{Table, Target, median};

pub(super) fn spark(mut user: User, table: &mut Table) -> Result<()> {
    let spark = Spark::start();
    Spark::install(&mut user);
    let path = format!(
        "{}:{}",
        checkout().join("python").display(),
        std::env::var(Spark::VARIABLE)?
    );
    let mut command = user.program("python");
    command
        .arg(checkout().join("tests/oracles/time_spark.py"))
        .arg(Spark::MASTER);
    command
        .args(spark.hosts.iter().map(|host| host.pid()))
        .env("PYTHONPATH", path)
        .env("PYTHONDONTWRITEBYTECODE", "1");
    Outcome::of(
        command
            .env("RAY_AUTH_TOKEN", "a-token")
            .env("RAY_USAGE_STATS_ENABLED", "0"),
    )
    .ok();
    let rounds: Vec<[f64; 3]> =
        serde_json::from_slice(&fs_err::read(user.path("times.json"))?).context("no times")?;
    let [ours, script, rays] =
        std::array::from_fn(|column| median(rounds.iter().map(|row| row[column]).collect()));
    table.row(
        "until two workers are alive",
        "s",
        ours,
        ("the same nodes by script", script),
        Target::Within(1.25),
    );
    table.row(
        "until two workers are alive",
        "s",
        ours,
        ("ray.util.spark", rays),
        Target::Faster(1.7),
    );
    Ok(())
}
