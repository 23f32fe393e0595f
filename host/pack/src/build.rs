//! From crates to components.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use wit_component::ComponentEncoder;

use crate::toolchain::{self, TARGET};

/// Builds these packages of a workspace, and gives the component of each.
///
/// `target_dir` must not be that of a cargo that is running, whose lock this would wait for.
pub fn build(workspace: &Path, packages: &[&str], target_dir: &Path) -> Result<Vec<Vec<u8>>> {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo
        .current_dir(workspace)
        .args(["build", "--profile", "plugin", "--target", TARGET, "--target-dir"])
        .arg(target_dir);
    cargo.args(packages.iter().flat_map(|package| ["--package", package])).env("RUSTC", toolchain::find()?);
    // These are meant for the outer build, which is for another target or is a lint run.
    for name in
        ["RUSTFLAGS", "CARGO_ENCODED_RUSTFLAGS", "RUSTC_WRAPPER", "RUSTC_WORKSPACE_WRAPPER", "CARGO_BUILD_BUILD_DIR"]
    {
        cargo.env_remove(name);
    }
    let output = cargo.output().context("cannot run cargo")?;
    ensure!(output.status.success(), "the plugins do not compile:\n{}", String::from_utf8_lossy(&output.stderr));

    let component = |package: &&str| {
        let module = fs_err::read(target_dir.join(TARGET).join("plugin").join(package.replace('-', "_") + ".wasm"))?;
        ComponentEncoder::default()
            .validate(true)
            .module(&module)?
            .encode()
            .with_context(|| format!("cannot make a component of `{package}`"))
    };
    packages.iter().map(component).collect()
}
