//! From crates to components.

use std::env;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use wasm_encoder::{ComponentSection, CustomSection};
use wit_component::ComponentEncoder;

use crate::toolchain::{self, TARGET};

fn cargo_build(directory: &Path) -> Result<Command> {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo
        .current_dir(directory)
        .args(["build", "--target", TARGET])
        .env("RUSTC", toolchain::find()?);
    Ok(cargo)
}

fn component(module: &Path) -> Result<Vec<u8>> {
    let encode = || {
        ComponentEncoder::default()
            .validate(true)
            .module(&fs_err::read(module)?)?
            .encode()
    };
    encode().with_context(|| format!("cannot make a component of `{}`", module.display()))
}

/// Builds these packages of a workspace, and gives the component of each.
///
/// `target_dir` must not be that of a cargo that is running, whose lock this would wait for.
pub fn build(workspace: &Path, packages: &[&str], target_dir: &Path) -> Result<Vec<Vec<u8>>> {
    let mut cargo = cargo_build(workspace)?;
    cargo
        .args(["--profile", "plugin", "--target-dir"])
        .arg(target_dir);
    cargo.args(packages.iter().flat_map(|package| ["--package", package]));
    // These are meant for the outer build, which is for another target or is a lint run.
    for name in [
        "RUSTFLAGS",
        "CARGO_ENCODED_RUSTFLAGS",
        "RUSTC_WRAPPER",
        "RUSTC_WORKSPACE_WRAPPER",
        "CARGO_BUILD_BUILD_DIR",
    ] {
        cargo.env_remove(name);
    }
    let output = cargo.output().context("cannot run cargo")?;
    ensure!(
        output.status.success(),
        "the plugins do not compile:\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let module = |package: &str| {
        target_dir
            .join(TARGET)
            .join("plugin")
            .join(package.replace('-', "_") + ".wasm")
    };
    packages
        .iter()
        .map(|package| component(&module(package)))
        .collect()
}

/// Builds the one plugin in `directory`, with cargo's progress and errors on stderr.
pub fn build_project(directory: &Path) -> Result<Vec<u8>> {
    let mut cargo = cargo_build(directory)?;
    cargo
        .args([
            "--release",
            "--lib",
            "--message-format=json-render-diagnostics",
        ])
        .stderr(Stdio::inherit());
    let output = cargo.output().context("cannot run cargo")?;
    ensure!(output.status.success(), "the plugin does not compile");
    let text = String::from_utf8_lossy(&output.stdout);
    let messages = text
        .lines()
        .rev()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let mut files =
        messages.flat_map(|message| message["filenames"].as_array().cloned().unwrap_or_default());
    let module = files.find_map(|file| {
        file.as_str()
            .filter(|path| path.ends_with(".wasm"))
            .map(str::to_owned)
    });
    let module = module.context(
        "cargo made no module: `Cargo.toml` needs `crate-type = [\"cdylib\"]` under `[lib]`",
    )?;
    let component = component(module.as_ref())?;
    // The standard library panics with this text, and the linker keeps it only where it can be reached.
    let no_clock = b"time not implemented on this platform";
    ensure!(
        !component
            .windows(no_clock.len())
            .any(|bytes| bytes == no_clock),
        "the plugin or one of its dependencies calls `SystemTime::now()` or `Instant::now()`, which panic on {TARGET}; \
         use `cluster.host.now_ms()` instead"
    );
    Ok(component)
}

pub fn add_section(component: &mut Vec<u8>, name: &str, data: &[u8]) {
    CustomSection {
        name: name.into(),
        data: data.into(),
    }
    .append_to_component(component);
}
