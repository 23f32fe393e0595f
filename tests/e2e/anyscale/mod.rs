//! The `anyscale` provider and the host's managed life cycle, against the stand-in for Anyscale.

mod faults;
mod lifecycle;
mod meanwhile;
mod oracle;
mod parts;
mod ray;
mod workspaces;

use raylift_rig::{Anyscale, Need, Outcome, User};
use serde_json::{Value, json};

const QUICK: &[Need] = &[Need::Namespaces, Anyscale::NEED];

fn person(anyscale: &Anyscale, name: &str) -> User {
    let mut user = crate::user();
    anyscale.log_in(&mut user, name);
    describe(&user, json!({"environment": "base:2", "compute": "small"}));
    user
}

/// Someone whose `c.yaml` has `base:2` and `small`, as an arranged cluster does.
fn start() -> (Anyscale, User) {
    let anyscale = Anyscale::start();
    let user = person(&anyscale, "first");
    (anyscale, user)
}

fn describe(user: &User, provider: Value) {
    user.describe(&Anyscale::cluster(provider));
}

/// Runs `up` for these keys of `provider`.
fn up(user: &User, provider: Value, flags: &str) -> Outcome {
    describe(user, provider);
    user.run(format!("up c.yaml -y {flags}").trim_end())
}

fn arrange(anyscale: &Anyscale, state: &str) {
    anyscale.ask("arrange", json!({"name": "c", "state": state}));
}

#[track_caller]
fn only_cluster(anyscale: &Anyscale) -> Value {
    let mut clusters = anyscale.state()["clusters"].take();
    assert_eq!(clusters.as_array().unwrap().len(), 1, "{clusters}");
    clusters[0].take()
}

/// All that has been done to clusters.
fn actions(anyscale: &Anyscale) -> String {
    serde_json::from_value::<Vec<String>>(anyscale.state()["actions"].take())
        .unwrap()
        .join(" ")
}
