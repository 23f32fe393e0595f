//! For `cargo xtask bench serve` and `runs`. Given a path, it builds the test plugins beside that. Otherwise it
//! answers each line of JSON with another.

#[allow(dead_code, unused_imports)]
#[path = "../../../tests/e2e/fake/mod.rs"]
mod fake;

use std::time::{Duration, Instant};

use serde_json::{Value, json};

#[allow(clippy::print_stdout, reason = "it is a command")]
fn main() {
    if let Some(beside) = std::env::args_os().nth(1).map(std::path::PathBuf::from) {
        let (packages, target) = (
            ["raylift-test-fake", "raylift-test-hostile"],
            beside.with_file_name("../plugins"),
        );
        let built = raylift_pack::build(&raylift_rig::checkout(), &packages, &target)
            .expect("the plugins build");
        for (file, bytes) in ["fake.wasm", "hostile.wasm"].iter().zip(built) {
            std::fs::write(beside.with_file_name(file), bytes).expect("the directory is cargo's");
        }
        return;
    }
    let mut clouds = Vec::new();
    for line in std::io::stdin().lines().map_while(Result::ok) {
        println!(
            "{}",
            answer(
                &mut clouds,
                &serde_json::from_str(&line).expect("a line is JSON")
            )
        );
    }
}

fn answer(clouds: &mut Vec<fake::Cloud>, asked: &Value) -> Value {
    let number = |key: &str| asked[key].as_u64().map(|number| number as usize);
    if let Some((count, workers)) = number("clouds").zip(number("workers")) {
        clouds.resize_with(count, fake::Cloud::start);
        clouds.iter().for_each(|cloud| cloud.world().is_kind = true);
        let file = if asked["has_jobs"] == true {
            fake::Cloud::cluster_for_jobs
        } else {
            fake::Cloud::cluster
        };
        clouds
            .iter()
            .map(|cloud| file(cloud, workers as u32))
            .collect()
    } else if let Some((cloud, cluster)) = number("cloud").zip(asked["lose_head"].as_str()) {
        json!(seconds_until_replaced(&clouds[cloud], cluster))
    } else {
        clouds.iter().for_each(|cloud| cloud.end_jobs(0));
        json!(clouds.iter().map(|cloud| cloud.live().len()).sum::<usize>())
    }
}

/// From the moment at which the list lacks the head, until the create for the next arrives.
fn seconds_until_replaced(cloud: &fake::Cloud, cluster: &str) -> f64 {
    let has_head = || {
        cloud
            .world()
            .machines
            .iter()
            .any(|machine| machine.is_head_of(cluster))
    };
    assert!(has_head(), "{cluster}");
    let start = Instant::now();
    cloud.lose_head(cluster);
    while !has_head() && start.elapsed() < Duration::from_secs(120) {
        std::thread::sleep(Duration::from_millis(20));
    }
    start.elapsed().as_secs_f64()
}
