//! Prints the milliseconds that one decision takes for the case in this file, and how many machines
//! it launches. `cargo xtask bench scale` runs it.

#![allow(clippy::disallowed_methods, reason = "it measures the core")]

#[path = "../../../tests/oracles/case.rs"]
mod case;

use std::time::Instant;

use raylift_core::plan::{Action, plan};

#[allow(clippy::print_stdout, reason = "it is a command")]
fn main() {
    let text = std::env::args()
        .nth(1)
        .and_then(|path| std::fs::read(path).ok())
        .expect("give a file of cases");
    let cases: serde_json::Value = serde_json::from_slice(&text).expect("the file is JSON");
    let (desired, observed, demand) = case::situation(&cases[0]);
    let start = Instant::now();
    let plan = plan(&desired, &observed, Some(&demand));
    let elapsed = start.elapsed();
    println!(
        "{} {}",
        elapsed.as_secs_f64() * 1e3,
        plan.steps
            .iter()
            .filter(|step| step.action == Action::Create)
            .count()
    );
}
