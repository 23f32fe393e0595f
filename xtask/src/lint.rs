//! `cargo xtask lint`. `deny.toml` and each library's `clippy.toml` hold more of the invariants.

use std::process::Command;

use anyhow::Result;
use raylift_rig::checkout;

use crate::dist;
use crate::tools::{self, cargo, run};

const DENY: &str = "cargo-deny=0.19.0";
const MACHETE: &str = "cargo-machete=0.9.1";

pub(crate) fn lint() -> Result<()> {
    tools::wasm_compiler()?;
    crate::layers::check()?;
    run(cargo().args(["fmt", "--all", "--check"]))?;
    run(cargo().args([
        "clippy",
        "--workspace",
        "--all-targets",
        "--features",
        "raylift-fuzz/libfuzzer-sys",
        "--",
        "--deny",
        "warnings",
    ]))?;
    // They are outside the workspace, as an organisation's own plugin is.
    for example in [
        "examples/cloud/Cargo.toml",
        "examples/inventory/Cargo.toml",
        "examples/platform/Cargo.toml",
    ] {
        run(cargo().args(["fmt", "--check", "--manifest-path", example]))?;
        run(cargo().args([
            "clippy",
            "--all-targets",
            "--manifest-path",
            example,
            "--",
            "--deny",
            "warnings",
        ]))?;
    }
    if tools::in_ci() || raylift_rig::which("micromamba").is_some() {
        dist::lint_workflow()?;
        run(tools::conda_program(DENY)?
            .args(["--log-level", "error", "check", "--hide-inclusion-graph"])
            .args(["licenses", "bans", "sources"]))?;
        // Under cargo, it takes its first argument for its own name.
        run(tools::conda_program(MACHETE)?.arg("machete"))?;
        crate::site::build()?;
        crate::cross::check()?;
    } else {
        eprintln!(
            "SKIPPED actionlint, cargo-deny, cargo-machete, the site and the check for macOS and Arm: they need `micromamba`"
        );
    }
    crate::web::lint()?;
    let python = tools::python_tools(&tools::LINTERS)?;
    let linter = |name: &str, args: &[&str]| {
        run(Command::new(python.join("bin").join(name))
            .args(args)
            .current_dir(checkout()))
    };
    linter("ruff", &["check"])?;
    linter("ruff", &["format", "--check"])?;
    // Each example has a `service.py` of its own.
    linter("mypy", &[])?;
    linter("mypy", &["examples/cloud/service.py"])?;
    linter("mypy", &["examples/platform/service.py"])
}
