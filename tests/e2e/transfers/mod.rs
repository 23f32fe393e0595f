//! What crosses the user's uplink, counted at this computer's interface.

mod controller;
mod edits;
mod spread;

use raylift_rig::{Host, Need, bytes_sent};

const NEEDS: &[Need] = &[Need::Hosts, Need::Program("tc")];

fn megabytes_sent(work: impl FnOnce()) -> f64 {
    let before = bytes_sent();
    work();
    (bytes_sent() - before) as f64 / 1e6
}

/// The size of the largest file on the host that matches.
fn largest(host: &Host, pattern: &str) -> u64 {
    let sizes = host.root(&format!("stat -c %s {pattern} 2>/dev/null; true"));
    sizes
        .lines()
        .map(|size| size.parse().unwrap())
        .max()
        .unwrap_or(0)
}
