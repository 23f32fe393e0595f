//! `cargo xtask lint`. `deny.toml` and each library's `clippy.toml` hold more of the invariants.

use std::process::Command;

use anyhow::{Result, ensure};
use raylift_rig::checkout;

use crate::dist;
use crate::tools::{self, cargo, run};

const DENY: &str = "cargo-deny=0.19.0";
const MACHETE: &str = "cargo-machete=0.9.1";

/// Packages, and what they must not depend on at any depth.
const LAYERS: [(&str, &[&str]); 3] = [
    ("raylift-core", &["tokio", "wasmtime", "reqwest", "hyper", "rusqlite", "rustix", "fastrand"]),
    ("raylift-runtime", &["axum", "clap", "console", "indicatif", "raylift-sdk"]),
    ("raylift-sdk", &["raylift-core", "raylift-runtime", "wasmtime"]),
];

fn layers() -> Result<()> {
    let plugins = fs_err::read_dir(checkout().join("plugins"))?.flatten().map(|entry| (entry.path(), LAYERS[2].1));
    let own = LAYERS.map(|(package, banned)| (vec!["--package".into(), package.into()], banned));
    let plugins = plugins.map(|(path, banned)| (vec!["--manifest-path".into(), path.join("Cargo.toml")], banned));
    for (selection, banned) in own.into_iter().chain(plugins) {
        let tree = cargo().args(["tree", "--edges", "normal", "--prefix", "none"]).args(&selection).output()?;
        ensure!(tree.status.success(), "{}", String::from_utf8_lossy(&tree.stderr));
        for name in String::from_utf8(tree.stdout)?.lines().filter_map(|line| line.split(' ').next()) {
            ensure!(!banned.contains(&name), "`{}` depends on `{name}`; see ARCHITECTURE.md", selection[1].display());
        }
    }
    Ok(())
}

pub(crate) fn lint() -> Result<()> {
    tools::wasm_compiler()?;
    layers()?;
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
    for example in ["examples/inventory/Cargo.toml", "examples/platform/Cargo.toml"] {
        run(cargo().args(["fmt", "--check", "--manifest-path", example]))?;
        run(cargo().args(["clippy", "--all-targets", "--manifest-path", example, "--", "--deny", "warnings"]))?;
    }
    if tools::in_ci() || raylift_rig::which("micromamba").is_some() {
        dist::lint_workflow()?;
        let program = |package: &str| {
            anyhow::Ok(tools::conda_package(package)?.join("bin").join(package.split('=').next().unwrap_or_default()))
        };
        run(tools::outside_cargo(program(DENY)?)
            .args(["--log-level", "error", "check", "--hide-inclusion-graph", "licenses", "bans", "sources"])
            .current_dir(checkout()))?;
        // Under cargo, it takes its first argument for its own name.
        run(tools::outside_cargo(program(MACHETE)?).arg("machete").current_dir(checkout()))?;
    } else {
        eprintln!("SKIPPED actionlint, cargo-deny and cargo-machete: they need `micromamba`");
    }
    let python = tools::python_tools(&tools::LINTERS)?;
    let linter =
        |name: &str, args: &[&str]| run(Command::new(python.join("bin").join(name)).args(args).current_dir(checkout()));
    linter("ruff", &["check"])?;
    linter("ruff", &["format", "--check"])?;
    // Each example has a `service.py` of its own.
    linter("mypy", &[])?;
    linter("mypy", &["examples/platform/service.py"])
}
