//! The `anyscale` provider beside `anyscale workspace_v2`, on the same stand-in.

use anyhow::Result;
use raylift_rig::{Anyscale, User};
use serde_json::json;

use super::{Table, Target, line, medians, seconds};

const PEER: &str = "Anyscale's client";
const CREATE: &str = "create -f workspace.yaml";
const START: [&str; 2] = [
    "start --name c --project lab",
    "wait --name c --project lab",
];
/// It is all that the client has for seeing whether a workspace is as its file says.
const GET: &str = "get --name c --project lab -v -o json";

pub(super) fn anyscale(mut user: User, table: &mut Table) -> Result<()> {
    let anyscale = Anyscale::start();
    anyscale.log_in(&mut user, "first");
    anyscale.set(json!({"latency": 0.05, "start_time": 10, "page_size": 50}));
    user.describe(&Anyscale::cluster(
        json!({"image_uri": "registry.test/a:1", "compute": "small"}),
    ));
    let file = json!({"name": "c", "project": "lab", "image_uri": "registry.test/a:1", "compute_config": "small"});
    user.write("workspace.yaml", file.to_string());
    // The time of whole commands, and their calls of the API.
    let measure = |commands: Vec<std::process::Command>| -> Result<[f64; 2]> {
        anyscale.take_log();
        let times = commands
            .into_iter()
            .map(|mut command| seconds(&mut command));
        Ok([
            times.sum::<Result<f64>>()?,
            anyscale.take_log().len() as f64,
        ])
    };
    let ours = |words: &str| measure(vec![line(&user, &format!("raylift {words} c.yaml -y"))]);
    let theirs = |all: &[&str]| {
        measure(
            all.iter()
                .map(|words| Anyscale::client(&user, words))
                .collect(),
        )
    };

    let [our_new, their_new, our_stopped, their_stopped] = medians(1, || {
        anyscale.ask("reset", json!({}));
        let [_, their_new] = theirs(&[&[CREATE][..], &START].concat())?;
        anyscale.ask("reset", json!({}));
        let [_, our_new] = ours("up --no-config-cache")?;
        ours("stop")?;
        let [_, their_stopped] = theirs(&START)?;
        ours("stop")?;
        Ok([our_new, their_new, ours("up")?[1], their_stopped])
    })?;
    table.row(
        "calls: a new workspace",
        "",
        our_new,
        (PEER, their_new),
        Target::Within(1.0),
    );
    table.row(
        "calls: a stopped one",
        "",
        our_stopped,
        (PEER, their_stopped),
        Target::Within(1.0),
    );

    anyscale.set(json!({"real_ray": true, "start_time": 0}));
    anyscale.ask("reset", json!({}));
    ours("up")?;
    let [our_time, our_calls, their_time, their_calls] = medians(7, || {
        let ([our_time, our_calls], [their_time, their_calls]) = (ours("up")?, theirs(&[GET])?);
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
        "up on a running workspace",
        "s",
        our_time,
        (PEER, their_time),
        Target::Faster(5.0),
    );
    Ok(())
}
