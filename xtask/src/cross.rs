//! Type-checks raylift for the platforms that the tests cannot run on.

use anyhow::Result;
use raylift_pack::toolchain::FALLBACK_VERSION;

use crate::tools::{self, cargo, run};

const TARGETS: [&str; 2] = ["aarch64-apple-darwin", "aarch64-unknown-linux-gnu"];

pub(crate) fn check() -> Result<()> {
    tools::wasm_compiler()?;
    // Cargo checks the standard library from its source, since a binary one may lag behind the compiler.
    let toolchain = tools::cached(&format!("cross-rust-{FALLBACK_VERSION}"), |prefix| {
        tools::conda_rust(prefix, "rust-src")
    })?;
    let mut command = cargo();
    command
        .args(["check", "--locked", "--package", "raylift", "-Zbuild-std"])
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTC", toolchain.join("bin/rustc"))
        // Another compiler would otherwise make the usual build start over.
        .env("CARGO_TARGET_DIR", toolchain.join("target"));
    for target in TARGETS {
        command.args(["--target", target]);
        // A check links nothing, so the dependencies' C code need not be compiled.
        for tool in ["CC", "AR"] {
            command.env(format!("{tool}_{target}"), "true");
        }
    }
    run(command.env("SDKROOT", "/"))
}
