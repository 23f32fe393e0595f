//! The `kubernetes` provider beside `codeflare-sdk` and kubectl, on a real API server.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use raylift_rig::{Kubernetes, User};
use serde_json::json;

use super::{Table, Target, line, medians, seconds};

const PEER: &str = "codeflare-sdk";
const LISTED: usize = 1000;

const UPLOAD_BYTES: usize = 50_000_000;

/// Sends the bytes to a local port, and waits until the far end has them all.
fn upload_seconds(port: u16) -> Result<f64> {
    let (bytes, start) = (vec![b'x'; UPLOAD_BYTES], Instant::now());
    let mut stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.write_all(&bytes)?;
    stream.read_exact(&mut [0])?;
    Ok(start.elapsed().as_secs_f64())
}

fn streams(kube: &Kubernetes, user: &User, table: &mut Table) -> Result<()> {
    let head = kube.get("pods -l ray.io/node-type=head")["items"][0].take();
    let (name, ip) = head["metadata"]["name"]
        .as_str()
        .zip(head["status"]["podIP"].as_str())
        .context("no head")?;
    let [ours, theirs] = medians(21, || {
        let kubectl = seconds(
            user.program(Kubernetes::kubectl())
                .args(["exec", name, "--", "true"]),
        )?;
        Ok([seconds(&mut user.command(&["exec", "c", "true"]))?, kubectl])
    })?;
    table.row(
        "exec true",
        "s",
        ours,
        ("kubectl exec", theirs),
        Target::Within(1.0),
    );

    let sink = TcpListener::bind((ip, 8000))?;
    std::thread::spawn(move || {
        for mut stream in sink.incoming().flatten() {
            let _ = stream
                .read_exact(&mut vec![0; UPLOAD_BYTES])
                .and_then(|()| stream.write_all(b"."));
            let _ = stream.read(&mut [0]);
        }
    });
    let mut kubectl = user.program(Kubernetes::kubectl());
    let kubectl = kubectl
        .args(["port-forward", name, "18001:8000"])
        .stdout(Stdio::piped())
        .spawn()?;
    let mut tunnels = [user.spawn("tunnel c -p 18000:8000"), kubectl];
    for tunnel in &mut tunnels {
        tunnel
            .stdout
            .as_mut()
            .context("the output is piped")?
            .read_exact(&mut [0])?;
    }
    let [ours, theirs] = medians(9, || Ok([upload_seconds(18000)?, upload_seconds(18001)?]))?;
    table.row(
        "50 MB through the tunnel",
        "s",
        ours,
        ("kubectl port-forward", theirs),
        Target::Within(1.2),
    );
    Ok(tunnels
        .iter_mut()
        .try_for_each(|tunnel| tunnel.kill().and_then(|()| tunnel.wait().map(drop)))?)
}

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

    streams(&kube, user, table)?;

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
