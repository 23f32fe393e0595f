//! Finding a Rust compiler that has the wasm target.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};

pub const TARGET: &str = "wasm32-unknown-unknown";

/// The version that `cargo xtask` installs where rustup cannot add the target.
pub const FALLBACK_VERSION: &str = "1.96.0";

/// raylift's directory in the user's cache.
pub fn cache_dir() -> PathBuf {
    let from_home = || Path::new(&env::var_os("HOME").unwrap_or_default()).join(".cache");
    env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
        .unwrap_or_else(from_home)
        .join("raylift")
}

pub fn fallback_dir() -> PathBuf {
    cache_dir().join(format!("wasm-rust-{FALLBACK_VERSION}"))
}

fn has_target(rustc: &Path) -> bool {
    let output = Command::new(rustc)
        .args(["--print", "target-libdir", "--target", TARGET])
        .output();
    output.is_ok_and(|output| Path::new(String::from_utf8_lossy(&output.stdout).trim()).is_dir())
}

/// The compiler that `RAYLIFT_WASM_RUSTC` names, else the current one, else the fallback.
pub fn find() -> Result<PathBuf> {
    if let Some(named) = env::var_os("RAYLIFT_WASM_RUSTC").map(PathBuf::from) {
        if !has_target(&named) {
            bail!(
                "RAYLIFT_WASM_RUSTC is `{}`, which has no {TARGET} target: run `rustup target add {TARGET}`",
                named.display()
            );
        }
        return Ok(named);
    }
    let current = env::var_os("RUSTC").map_or_else(|| "rustc".into(), PathBuf::from);
    match [current, fallback_dir().join("bin/rustc")]
        .into_iter()
        .find(|rustc| has_target(rustc))
    {
        Some(rustc) => Ok(rustc),
        None if Command::new("rustc").arg("--version").output().is_err() => {
            bail!("building a plugin needs Rust, and `rustc` is not on PATH")
        }
        None => {
            bail!("raylift's plugins need Rust's wasm target: run `rustup target add {TARGET}`")
        }
    }
}
