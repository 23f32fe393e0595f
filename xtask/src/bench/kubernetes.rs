//! The `kubernetes` provider beside `codeflare-sdk` and kubectl, on a real API server.

use anyhow::{Result, ensure};
use raylift_rig::{Kubernetes, User};
use serde_json::json;

use super::{Table, Target, line, medians, seconds};

const PEER: &str = "codeflare-sdk";
const LISTED: usize = 1000;

pub(super) fn kubernetes(user: &User, table: &mut Table) -> Result<()> {
    let kube = Kubernetes::start();
    kube.install(&["raycluster-kuberay-1.7", "kueue", "appwrapper"]);
    kube.log_in(user, "admin");
    user.describe(&Kubernetes::cluster(json!({}), 1));
    let raylift = |words: &str| seconds(&mut line(user, &format!("raylift {words}")));
    let request =
        json!({"name": "c", "namespace": "lab", "image": "ray:1", "num_workers": 1}).to_string();
    let codeflare =
        |action: &str| seconds(Kubernetes::codeflare(user, "kueue").args([action, &request]));
    let remove = || raylift("down c.yaml -y --adopt");

    // CodeFlare's `up` returns once the API server has the cluster.
    let [ours, theirs, our_wait, their_wait] = medians(5, || {
        let mut times = [0.0; 4];
        for (at, words) in ["up c.yaml -y --no-wait", "up", "up c.yaml -y", "wait"]
            .into_iter()
            .enumerate()
        {
            remove()?;
            times[at] = if at % 2 == 0 {
                raylift(words)?
            } else {
                codeflare(words)?
            };
        }
        Ok(times)
    })?;
    table.row(
        "up, until it is submitted",
        "s",
        ours,
        (PEER, theirs),
        Target::Faster(5.0),
    );
    table.row(
        "up, until its pods are ready",
        "s",
        our_wait,
        (PEER, their_wait),
        Target::Faster(5.0),
    );

    remove()?;
    kube.set(json!({"real_ray": true}));
    raylift("up c.yaml -y")?;
    // Polling would take the cores from both.
    kube.set(json!({"paused": true}));
    let [ours, theirs] = medians(9, || Ok([raylift("status c.yaml")?, codeflare("status")?]))?;
    table.row("status", "s", ours, (PEER, theirs), Target::Faster(5.0));

    let mut body = kube.get("raycluster c");
    body["metadata"] = json!({"name": "many"});
    kube.set(json!({"paused": false}));
    remove()?;
    kube.set(json!({"paused": true}));
    kube.ask(
        "create_many",
        json!({"plural": "rayclusters", "namespace": "lab", "body": body, "count": LISTED}),
    );
    ensure!(
        user.run("list --provider kubernetes")
            .stdout
            .lines()
            .count()
            == LISTED + 1,
        "the list is not whole"
    );
    let kubectl = || {
        seconds(
            user.program(Kubernetes::kubectl())
                .args(["get", "rayclusters"]),
        )
    };
    let [ours, theirs] = medians(9, || {
        Ok([raylift("list --provider kubernetes")?, kubectl()?])
    })?;
    table.row(
        "list 1,000 clusters",
        "s",
        ours,
        ("kubectl get", theirs),
        Target::Within(1.0),
    );
    Ok(())
}
