//! From Python, on the Spark session that is already there.

use std::process::{Command, Stdio};

use raylift_rig::{Need, Outcome, Spark, User, signal, until};

use super::on_spark;

fn script(user: &User, name: &str, part: &str) -> Command {
    let mut command = crate::python::script(user, name);
    let packages = std::env::var(Spark::VARIABLE).unwrap();
    let path = [
        raylift_rig::checkout().join("python").display().to_string(),
        packages,
    ];
    command
        .env("PYTHONPATH", path.join(":"))
        .args([Spark::MASTER, part]);
    command
}

fn run(user: &User, part: &str) -> Outcome {
    Outcome::of(&mut script(user, "on_spark.py", part))
        .ok()
        .says("all is well")
}

#[test]
fn a_cluster_scales_and_goes_and_the_session_is_still_of_use() {
    on_spark(&[Need::Full], |_, user| {
        let life = run(user, "life")
            .says("2 to 6 of the session's 8 cores for Ray's workers")
            .says("with RAY_AUTH_TOKEN set to the text of")
            .never_says("warning:");
        // Spark also warns as it starts, and of the jobs that the test itself cancels.
        let parts: Vec<_> = life.stderr.split("=== mark").collect();
        for healthy in [parts[1], parts[3]] {
            assert!(
                !healthy.contains(" WARN ") && !healthy.contains(" ERROR "),
                "{healthy}"
            );
        }
    });
}

#[test]
fn arguments_are_taken_and_refused_as_by_ray() {
    on_spark(&[Need::Full], |_, user| drop(run(user, "arguments")));
}

#[test]
fn hooks_tokens_and_global_mode_work() {
    on_spark(&[Need::Full], |_, user| drop(run(user, "modes")));
}

#[test]
fn workers_outlast_a_head_that_is_slow_to_start() {
    on_spark(&[Need::Full], |_, user| drop(run(user, "slow_head")));
}

#[test]
fn local_mode_works() {
    on_spark(&[Need::Full], |_, user| {
        Outcome::of(script(user, "on_spark.py", "local").env("RAY_AUTH_MODE", "disabled"))
            .ok()
            .says("all is well");
    });
}

#[test]
fn sizes_agree_with_ray_s() {
    on_spark(&[Need::Full], |_, user| {
        Outcome::of(&mut script(user, "spark_sizes.py", ""))
            .ok()
            .says("20 agree, and both refuse 3");
    });
}

#[test]
fn ray_ends_with_the_session() {
    on_spark(&[Need::Full], |spark, user| {
        for ending in ["TERM", "KILL", "USR1", "USR2"] {
            let mut session = script(user, "on_spark.py", "linger")
                .stdout(Stdio::null())
                .spawn()
                .unwrap();
            until("the cluster is up", || {
                std::fs::remove_file(user.path("up")).is_ok()
            });
            signal(session.id(), ending);
            until("Ray has ended", || {
                spark.leftovers().is_empty() && spark.master()["coresused"] == 0
            });
            session.kill().and_then(|()| session.wait()).unwrap();
        }
    });
}

#[test]
fn ray_ends_with_a_notebook() {
    on_spark(
        &[Need::Full, Need::Variable("RAYLIFT_TEST_JUPYTER")],
        |spark, user| {
            let mut command = script(user, "on_spark.py", "notebook");
            Outcome::of(command.env(
                "JUPYTER_PACKAGES",
                std::env::var("RAYLIFT_TEST_JUPYTER").unwrap(),
            ))
            .ok()
            .says("all is well");
            until("Ray has ended", || spark.leftovers().is_empty());
        },
    );
}
