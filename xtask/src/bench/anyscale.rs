//! The `anyscale` provider beside Anyscale's own `PrepareClusterBlock`, on the same stand-in.

use anyhow::Result;
use raylift_rig::{Anyscale, User};
use serde_json::json;

use super::{Table, Target, line, medians, seconds};

const PEER: &str = "Anyscale's client";

pub(super) fn anyscale(mut user: User, table: &mut Table) -> Result<()> {
    let anyscale = Anyscale::start();
    anyscale.log_in(&mut user, "first");
    anyscale.set(json!({"latency": 0.05, "start_time": 10, "page_size": 50}));
    user.describe(&Anyscale::cluster(
        json!({"environment": "base", "compute": "small"}),
    ));
    let request =
        json!({"cluster_name": "c", "cluster_env_name": "base", "cluster_compute_name": "small"})
            .to_string();
    // The time of a whole command, and its calls of the API.
    let measure = |command: &mut std::process::Command| -> Result<[f64; 2]> {
        anyscale.take_log();
        Ok([seconds(command)?, anyscale.take_log().len() as f64])
    };
    let theirs = || measure(Anyscale::client(&user).arg(&request));

    for (what, state) in [
        ("calls: a new cluster", None),
        ("calls: a stopped one", Some("Terminated")),
    ] {
        let arrange = || {
            anyscale.ask("reset", json!({}));
            state.map(|state| anyscale.ask("arrange", json!({"name": "c", "state": state})));
        };
        let [ours, peer] = medians(3, || {
            arrange();
            let [_, peer] = theirs()?;
            arrange();
            Ok([
                measure(&mut line(&user, "raylift up c.yaml -y --no-config-cache"))?[1],
                peer,
            ])
        })?;
        table.row(what, "", ours, (PEER, peer), Target::Within(1.0));
    }

    anyscale.set(json!({"real_ray": true, "start_time": 0}));
    anyscale.ask("reset", json!({}));
    measure(&mut line(&user, "raylift up c.yaml -y"))?;
    let [our_time, our_calls, their_time, their_calls] = medians(9, || {
        let ([our_time, our_calls], [their_time, their_calls]) = (
            measure(&mut line(&user, "raylift up c.yaml -y"))?,
            theirs()?,
        );
        Ok([our_time, our_calls, their_time, their_calls])
    })?;
    table.row(
        "calls: a running one",
        "",
        our_calls,
        (PEER, their_calls),
        Target::Within(1.0),
    );
    table.row(
        "up on a running cluster",
        "s",
        our_time,
        (PEER, their_time),
        Target::Faster(5.0),
    );
    Ok(())
}
