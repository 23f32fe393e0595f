//! A server that watches 1,000 runs of two simulated nodes, beside one with a tenth of them.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use raylift_rig::{Dialogue, Server, User};
use serde_json::{Value, json};

use super::serve::{CLUSTERS_OF_A_CLOUD, SIMULATOR, peak_megabytes, processor_ms, tenant};
use super::{Table, Target};

const AT_ONCE: usize = 20;
const LOST_HEADS: usize = 8;

struct Figures {
    /// The slowest.
    replaced_s: f64,
    megabytes: f64,
    watching_ms: f64,
}

fn until_all_are(server: &Server, count: usize, state: &str) -> Result<()> {
    let start = Instant::now();
    loop {
        std::thread::sleep(Duration::from_secs(3));
        let runs = server.get("fake/runs?limit=1000")["items"].take();
        let runs = runs.as_array().cloned().unwrap_or_default();
        match runs.iter().find(|run| run["state"] != state) {
            None if runs.len() == count => return Ok(()),
            other => ensure!(
                start.elapsed() < Duration::from_secs(300),
                "{}",
                json!(other)
            ),
        }
    }
}

fn measure(binary: &Path, count: usize) -> Result<Figures> {
    let clouds = Dialogue::start(&mut Command::new(binary.with_file_name(SIMULATOR)));
    let files =
        clouds.say(&json!({"clouds": count / CLUSTERS_OF_A_CLOUD, "workers": 1, "has_jobs": true}));
    let server = &Server::start(User::new(binary), "--listen 127.0.0.1:0");
    tenant(server, "fake", binary)
        .run_with_input(&["secret", "set", "FAKE_TOKEN"], "token-of-ann")
        .ok();
    let (token, files) = (&server.token(), &files);
    let start = |number: usize| {
        let mut file: Value = files[number / CLUSTERS_OF_A_CLOUD].clone();
        file["provider"]["token"] = json!("${secret:FAKE_TOKEN}");
        let cluster = json!({"name": format!("c{number}"), "file": {"text": file.to_string()}});
        let body = json!({"clusters": [cluster], "job": {"entrypoint": "train"}});
        let (status, reply) = server.call(token, "POST /v1/tenants/fake/runs", &body);
        assert_eq!(status, 200, "{reply}");
    };
    std::thread::scope(|scope| {
        for first in 0..AT_ONCE {
            scope.spawn(move || (first..count).step_by(AT_ONCE).for_each(start));
        }
    });
    until_all_are(server, count, "running")?;

    let (before, since, mut replaced_s) = (processor_ms(server)?, Instant::now(), 0.0_f64);
    for number in (0..count).step_by(count / LOST_HEADS + 1) {
        let lose =
            json!({"cloud": number / CLUSTERS_OF_A_CLOUD, "lose_head": format!("fake-c{number}")});
        replaced_s = replaced_s.max(clouds.say(&lose).as_f64().unwrap_or(f64::INFINITY));
    }
    let watching_ms =
        (processor_ms(server)? - before) / since.elapsed().as_secs_f64() / count as f64;
    until_all_are(server, count, "running")?;

    clouds.say(&json!("end the jobs"));
    until_all_are(server, count, "succeeded")?;
    ensure!(
        clouds.say(&json!("count the machines")) == 0,
        "machines are left"
    );
    Ok(Figures {
        replaced_s,
        megabytes: peak_megabytes(server)?,
        watching_ms,
    })
}

pub(super) fn runs(binary: &Path, table: &mut Table) -> Result<()> {
    let (tenth, all, peer) = (
        measure(binary, 100)?,
        measure(binary, 1000)?,
        "with 100 runs",
    );
    table.row(
        "a lost head, to its replacement",
        "s",
        all.replaced_s,
        (peer, tenth.replaced_s),
        Target::Under(15.0),
    );
    table.row(
        "peak memory",
        "MB",
        all.megabytes,
        (peer, tenth.megabytes),
        Target::Under(500.0),
    );
    table.row(
        "a run's work in a second",
        "ms",
        all.watching_ms,
        (peer, tenth.watching_ms),
        Target::Within(1.5),
    );
    Ok(())
}
