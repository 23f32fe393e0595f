//! The main job, from nothing to nothing.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use raylift_rig::{User, checkout, isolate, ray_venv};

use crate::tools::{self, Profile, run};

pub(crate) fn demo() -> Result<()> {
    let binary = tools::build(Profile::Test)?;
    let venv = match ray_venv() {
        Some(venv) => venv,
        None => tools::ray(tools::pinned_ray())?,
    };
    let this = std::env::current_exe()?;
    run(isolate(&this)
        .unwrap_or_else(|| Command::new(&this))
        .arg("demo-inside")
        .arg(binary)
        .env("RAYLIFT_TEST_RAY", venv))
}

/// In a home of its own, so that it touches no cluster of the user's.
pub(crate) fn inside(binary: &Path) -> Result<()> {
    let mut user = User::new(binary);
    user.variables.extend(
        ["TERM", "NO_COLOR"]
            .into_iter()
            .filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?))),
    );
    for example in ["localhost.yaml", "where.py"] {
        user.write(
            example,
            fs_err::read(checkout().join("examples").join(example))?,
        );
    }
    let step = |line: &str| {
        println!("\n$ raylift {line}");
        run(&mut user.command(&line.split(' ').collect::<Vec<_>>()))
    };
    let shown = [
        "up localhost.yaml -y",
        "submit demo where.py",
        "status demo",
    ]
    .into_iter()
    .try_for_each(step);
    shown.and(step("down localhost.yaml -y"))
}
