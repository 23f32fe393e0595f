//! Compiles the built-in plugins, for the binary to embed.

#![allow(clippy::print_stdout, reason = "cargo reads a build script's output")]

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

const PLUGINS: [&str; 2] = ["raylift-plugin-localhost", "raylift-plugin-onprem"];

fn main() {
    if let Err(error) = embed() {
        error.to_string().lines().for_each(|line| println!("cargo::error={line}"));
    }
}

fn embed() -> Result<(), Box<dyn Error>> {
    let workspace = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../..");
    for input in ["wit", "sdk", "plugins", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", workspace.join(input).display());
    }
    println!("cargo::rerun-if-env-changed=RAYLIFT_WASM_RUSTC");

    let out = PathBuf::from(env::var("OUT_DIR")?);
    // Debug, release and lint builds share one build of the plugins.
    let target = out.ancestors().take(6).find(|directory| directory.join("CACHEDIR.TAG").exists()).unwrap_or(&out);
    let components =
        raylift_pack::build(&workspace, &PLUGINS, &target.join("plugins")).map_err(|error| format!("{error:#}"))?;

    let mut list = String::new();
    for (name, component) in PLUGINS.iter().zip(components) {
        fs::write(out.join(format!("{name}.wasm")), component)?;
        list += &format!("include_bytes!(\"{name}.wasm\"),");
    }
    Ok(fs::write(out.join("builtins.rs"), format!("&[{list}]"))?)
}
