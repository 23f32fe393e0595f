//! The `slurm` provider, on a real Slurm.

mod jobs;
mod logins;
mod ray;

use std::path::PathBuf;

use raylift_rig::{Need, Slurm, User};
use serde_json::{Value, json};

const QUICK: &[Need] = &[Need::Hosts, Slurm::NEED];
const SLOW_WITHOUT_RAY: &[Need] = &[Need::Full, Need::Hosts, Slurm::NEED];
const SLOW: &[Need] = &[Need::Full, Need::Hosts, Need::Ray, Slurm::NEED];

/// Runs each of these functions on the installed Slurm, and under `--full` on Slurm 24.11 too.
macro_rules! on_both_versions {
    ($($needs:ident $name:ident),* $(,)?) => {$(
        mod $name {
            use raylift_rig::{Need, Slurm, test};

            use crate::slurm::{$needs, newer_root};

            #[test]
            fn installed() {
                test($needs, || super::$name(&Slurm::start(None)));
            }

            #[test]
            fn newer() {
                let needs = [$needs, &[Need::Full, Need::Variable(Slurm::NEWER)]].concat();
                test(&needs, || super::$name(&Slurm::start(Some(&newer_root()))));
            }
        }
    )*};
}
use on_both_versions;

fn newer_root() -> PathBuf {
    std::env::var_os(Slurm::NEWER).unwrap().into()
}

fn user_of(cluster: &Value) -> User {
    let user = crate::user();
    user.describe(cluster);
    user
}

/// With start commands that only leave a line in `~/trace`.
fn without_ray(slurm: &Slurm, workers: usize) -> Value {
    let mut cluster = slurm.cluster("c", workers);
    cluster["raylift"] = json!({"wait_for_ray": false});
    cluster["head_start_ray_commands"] = json!(["echo start >>~/trace"]);
    cluster["worker_start_ray_commands"] = json!(["echo start >>~/trace"]);
    cluster
}

fn options<'a>(cluster: &'a mut Value, node_type: &str) -> &'a mut Value {
    &mut cluster["available_node_types"][node_type]["node_config"]
}

/// Prints each change, so that a failure shows what was left.
#[allow(clippy::print_stderr)]
#[track_caller]
fn until_nothing_is_left(slurm: &Slurm) {
    let mut shown = Vec::new();
    raylift_rig::until("nothing is left", || {
        let left = slurm.leftovers();
        if left != shown {
            eprintln!("left: {left:#?}");
            shown = left;
        }
        shown.is_empty()
    });
}

#[track_caller]
fn down_leaves_nothing(slurm: &Slurm, user: &User) {
    user.run("down c.yaml -y").ok().never_says("warning");
    assert_eq!(slurm.leftovers(), [""; 0]);
    let files = "find .local/state/raylift/{slurm/campus,nodes} .ray ray_bootstrap_config.yaml -type f 2>/dev/null; true";
    assert_eq!(slurm.as_user(files), "");
}
