//! A server with 1,000 clusters of ten simulated nodes, beside one with a tenth of them.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use raylift_rig::{Dialogue, Outcome, Server, Tenant, User, checkout, which};
use serde_json::{Value, json};

use super::{Table, Target, median};

pub(super) const SIMULATOR: &str = "examples/fake_clouds";
/// A stand-in's own cost grows with its size.
pub(super) const CLUSTERS_OF_A_CLOUD: usize = 20;
const IDLE: Duration = Duration::from_secs(20);
const READINGS: usize = 500;

struct Figures {
    launch_ms: f64,
    idle_ms: f64,
    megabytes: f64,
    status_ms: f64,
    troubled_status_ms: f64,
    list_ms: f64,
}

pub(super) fn tenant(server: &Server, name: &str, binary: &Path) -> Tenant {
    let allow = json!({"networks": ["127.0.0.1/32"], "plugins": true});
    let tenant = server.tenant(
        name,
        &json!({"allow": allow, "limits": {"requests_per_second": 100_000}}),
    );
    tenant
        .run_args(&[
            "plugin",
            "install",
            "--grant",
            &binary
                .with_file_name(format!("{name}.wasm"))
                .to_string_lossy(),
        ])
        .ok();
    tenant
}

pub(super) fn processor_ms(server: &Server) -> Result<f64> {
    let stat = fs_err::read_to_string(format!("/proc/{}/stat", server.process.id()))?;
    Ok(stat
        .split(' ')
        .skip(13)
        .take(2)
        .map(str::parse::<f64>)
        .sum::<Result<f64, _>>()?
        * 10.0)
}

pub(super) fn peak_megabytes(server: &Server) -> Result<f64> {
    let status = fs_err::read_to_string(format!("/proc/{}/status", server.process.id()))?;
    let size = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    Ok(size.context("no peak size")?.parse::<f64>()? * 1024.0 / 1e6)
}

fn status_p99(server: &Server, clusters: usize) -> Result<f64> {
    let mut times = Vec::new();
    for reading in 0..READINGS {
        let start = Instant::now();
        let status = server.get(&format!("fake/clusters/c{}", reading * 7 % clusters));
        times.push(start.elapsed().as_secs_f64() * 1e3);
        ensure!(
            status["ray"]["alive_nodes"] == 10 && status["controller"]["running"] == true,
            "{status}"
        );
        std::thread::sleep(Duration::from_millis(10));
    }
    times.sort_by(f64::total_cmp);
    Ok(times[READINGS * 99 / 100])
}

/// Until the dashboard's list can be searched, in Chromium.
fn list_ms(server: &Server, tenant: &Tenant, clusters: usize) -> Result<f64> {
    let given = json!({"url": server.url, "token": tenant.token, "chromium": which("chromium"), "last": format!("c{}", clusters - 1)});
    let mut node = tenant.program(std::env::var("RAYLIFT_TEST_NODE")?);
    node.arg(checkout().join("host/server/web/tests/list_speed.mjs"))
        .arg(given.to_string());
    Ok(median(serde_json::from_value(
        Outcome::of(&mut node).ok().json(),
    )?))
}

fn measure(binary: &Path, clusters: usize) -> Result<Figures> {
    let clouds = Dialogue::start(&mut Command::new(binary.with_file_name(SIMULATOR)));
    let files = clouds.say(&json!({"clouds": clusters / CLUSTERS_OF_A_CLOUD, "workers": 9}));
    let server = &Server::start(User::new(binary), "--listen 127.0.0.1:0");
    let fake = tenant(server, "fake", binary);
    fake.run_with_input(&["secret", "set", "FAKE_TOKEN"], "token-of-ann")
        .ok();
    tenant(server, "hostile", binary);

    let (start, half) = (Instant::now(), clusters / 2);
    for numbers in [0..half, half..clusters] {
        std::thread::scope(|scope| {
            for number in numbers {
                let mut file = files[number / CLUSTERS_OF_A_CLOUD].clone();
                file["provider"]["token"] = json!("${secret:FAKE_TOKEN}");
                scope.spawn(move || {
                    let id = server.launch("fake", &format!("c{number}"), &file);
                    while server.get(&format!("fake/operations/{id}"))["ended"].is_null() {
                        std::thread::sleep(Duration::from_secs(1));
                    }
                });
            }
        });
    }
    let launch_ms = start.elapsed().as_secs_f64() * 1e3 / clusters as f64;
    let failed = server
        .ended("fake")
        .into_iter()
        .find(|operation| operation["state"] != "done");
    ensure!(failed.is_none(), "{}", Value::from(failed));
    ensure!(server.get("fake")["usage"]["nodes"] == clusters as f64 * 10.0);

    let before = processor_ms(server)?;
    std::thread::sleep(IDLE);
    let idle_ms = (processor_ms(server)? - before) / IDLE.as_secs_f64() / clusters as f64;
    let (status_ms, megabytes, is_over) = (
        status_p99(server, clusters)?,
        peak_megabytes(server)?,
        AtomicBool::new(false),
    );
    let troubled_status_ms = std::thread::scope(|scope| {
        for (number, action) in ["loop", "allocate"].repeat(4).into_iter().enumerate() {
            let (file, is_over) = (
                json!({"provider": {"type": "hostile", "try": action}}),
                &is_over,
            );
            scope.spawn(move || {
                for round in (0..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                    let path = format!(
                        "hostile/operations/{}",
                        server.launch("hostile", &format!("c{number}-{round}"), &file)
                    );
                    while !is_over.load(Ordering::Relaxed) && server.get(&path)["ended"].is_null() {
                        std::thread::sleep(Duration::from_millis(200));
                    }
                }
            });
        }
        (
            status_p99(server, clusters),
            is_over.store(true, Ordering::Relaxed),
        )
            .0
    })?;
    let troubles = server.get("hostile/operations")["items"].take();
    let is_at_work =
        |one: &Value| one["state"] == "running" || one["error"].to_string().contains("limit of");
    ensure!(
        troubles
            .as_array()
            .is_some_and(|all| all.len() >= 8 && all.iter().all(is_at_work)),
        "{troubles}"
    );
    for trouble in troubles.as_array().into_iter().flatten() {
        let cancel = format!(
            "operation cancel {} --tenant hostile",
            trouble["id"].as_str().unwrap_or_default()
        );
        server.operator.run(&cancel);
    }
    server.ended("hostile");
    Ok(Figures {
        list_ms: list_ms(server, &fake, clusters)?,
        launch_ms,
        idle_ms,
        megabytes,
        status_ms,
        troubled_status_ms,
    })
}

pub(super) fn serve(binary: &Path, table: &mut Table) -> Result<()> {
    let (tenth, all, peer) = (
        measure(binary, 100)?,
        measure(binary, 1000)?,
        "with 100 clusters",
    );
    table.row(
        "a launch, of 500 at once",
        "ms",
        all.launch_ms,
        ("of 50 at once", tenth.launch_ms),
        Target::Within(1.5),
    );
    table.row(
        "a cluster's work in an idle second",
        "ms",
        all.idle_ms,
        (peer, tenth.idle_ms),
        Target::Within(1.5),
    );
    table.row(
        "peak memory",
        "MB",
        all.megabytes,
        (peer, tenth.megabytes),
        Target::Under(1000.0),
    );
    table.row(
        "status, p99",
        "ms",
        all.status_ms,
        (peer, tenth.status_ms),
        Target::Under(50.0),
    );
    table.row(
        "beside a hostile plugin",
        "ms",
        all.troubled_status_ms,
        ("without it", all.status_ms),
        Target::Within(2.0),
    );
    table.row(
        "the dashboard's list is usable",
        "ms",
        all.list_ms,
        (peer, tenth.list_ms),
        Target::Under(1000.0),
    );
    Ok(())
}
