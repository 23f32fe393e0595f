//! The `gcp` provider, against the stand-in for Google Cloud.

mod billing;
mod company;
mod faults;
mod logins;
mod machines;
mod offers;
mod oracles;
mod prepare;
mod prices;
mod ray;
mod runs;

use raylift_rig::{Google, Need, User};
use serde_json::{Value, json};

const QUICK: &[Need] = &[Need::Hosts, Google::NEED];
const SLOW: &[Need] = &[Need::Full, Need::Hosts, Need::Ray, Google::NEED];

fn person(google: &Google, name: &str, cluster: &Value) -> User {
    let mut user = crate::user();
    google.log_in(&mut user, name);
    user.describe(cluster);
    user
}

/// An owner of the project, whose `c.yaml` has this many workers.
fn start(hosts: usize, workers: usize) -> (Google, User, Value) {
    let (google, cluster) = (Google::start(hosts), Google::cluster("c", workers));
    let user = person(&google, "first", &cluster);
    (google, user, cluster)
}

/// A node type for slices of two hosts.
fn slice(min_workers: usize) -> Value {
    json!({"node_config": {"acceleratorType": "v4-16", "runtimeVersion": "tpu-ubuntu2204-base"}, "resources": {"CPU": 1, "TPU": 4}, "min_workers": min_workers})
}

/// The one whose name has this text.
#[track_caller]
fn machine(google: &Google, part: &str) -> (String, Value) {
    let names: Vec<_> = google
        .names()
        .into_iter()
        .filter(|name| name.contains(part))
        .collect();
    assert_eq!(names.len(), 1, "{part} in {:?}", google.names());
    (
        names[0].clone(),
        google.state()["machines"][&names[0]].take(),
    )
}

fn made(google: &Google) -> usize {
    google.state()["made"].as_array().unwrap().len()
}

/// The last two words of the method of each request since the last look, where it may change something.
fn writes(google: &Google) -> Vec<String> {
    let method = |call: &Value| call["method"].as_str().unwrap().to_owned();
    let reads = |method: &String| {
        method.starts_with('/')
            || method.contains(".get")
            || method.to_lowercase().ends_with("list")
    };
    let short = |method: String| {
        method
            .split('.')
            .skip(method.matches('.').count() - 1)
            .collect::<Vec<_>>()
            .join(".")
    };
    let mut writes: Vec<_> = google
        .take_log()
        .iter()
        .map(method)
        .filter(|method| !reads(method))
        .map(short)
        .collect();
    writes.sort();
    writes
}

#[track_caller]
fn down_leaves_nothing(google: &Google, user: &User) {
    user.run("down c.yaml -y").ok();
    assert_eq!(google.names(), [""; 0]);
}
