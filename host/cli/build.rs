//! Compiles the built-in plugins and gathers the SDK, for the binary to embed.

#![allow(clippy::print_stdout, reason = "cargo reads a build script's output")]

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

const PLUGINS: [&str; 8] = [
    "raylift-plugin-localhost",
    "raylift-plugin-onprem",
    "raylift-plugin-aws",
    "raylift-plugin-slurm",
    "raylift-plugin-gcp",
    "raylift-plugin-anyscale",
    "raylift-plugin-kubernetes",
    "raylift-plugin-spark",
];

fn main() {
    if let Err(error) = embed() {
        error
            .to_string()
            .lines()
            .for_each(|line| println!("cargo::error={line}"));
    }
}

fn embed() -> Result<(), Box<dyn Error>> {
    let workspace = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../..");
    for input in ["wit", "sdk", "plugins", "Cargo.toml", "Cargo.lock"] {
        println!(
            "cargo::rerun-if-changed={}",
            workspace.join(input).display()
        );
    }
    println!("cargo::rerun-if-env-changed=RAYLIFT_WASM_RUSTC");

    let out = PathBuf::from(env::var("OUT_DIR")?);
    // Debug, release and lint builds share one build of the plugins.
    let target = out
        .ancestors()
        .take(6)
        .find(|directory| directory.join("CACHEDIR.TAG").exists())
        .unwrap_or(&out);
    // So do the builds for other platforms, which have a directory of their own inside that.
    let platform = env::var("TARGET")?;
    let target = target
        .parent()
        .filter(|_| target.ends_with(&platform))
        .unwrap_or(target);
    let components = raylift_pack::build(&workspace, &PLUGINS, &target.join("plugins"))
        .map_err(|error| format!("{error:#}"))?;

    let mut list = String::new();
    for (name, component) in PLUGINS.iter().zip(components) {
        fs::write(out.join(format!("{name}.wasm")), component)?;
        list += &format!("include_bytes!(\"{name}.wasm\"),");
    }
    fs::write(out.join("builtins.rs"), format!("&[{list}]"))?;

    let mut kit = format!(
        "(\"sdk/Cargo.toml\", {:?}),",
        standalone_manifest(&workspace)?
    );
    kit += &format!(
        "(\"LICENSE\", {:?}),",
        fs::read_to_string(workspace.join("LICENSE"))?
    );
    kit += &format!(
        "(\"sdk/print/Cargo.toml\", {:?}),",
        fs::read_to_string(workspace.join("sdk/print/Cargo.toml"))?
    );
    for directory in ["wit", "sdk/src", "sdk/print/src"] {
        let mut paths = fs::read_dir(workspace.join(directory))?
            .map(|entry| Ok(entry?.path()))
            .collect::<io::Result<Vec<_>>>()?;
        paths.sort();
        for path in paths {
            let name = path.file_name().unwrap_or_default().display();
            kit += &format!(
                "(\"{directory}/{name}\", {:?}),",
                fs::read_to_string(&path)?
            );
        }
    }
    Ok(fs::write(out.join("kit.rs"), format!("&[{kit}]"))?)
}

/// The SDK's `Cargo.toml`, with what it takes from the workspace written out.
fn standalone_manifest(workspace: &Path) -> Result<String, Box<dyn Error>> {
    let shared = fs::read_to_string(workspace.join("Cargo.toml"))?;
    let resolve = |line: &str| match line.strip_suffix(".workspace = true") {
        Some(key) => {
            let found = shared
                .lines()
                .find(|line| line.starts_with(&format!("{key} = ")));
            found
                .map(|line| format!("{line}\n"))
                .ok_or(format!("the workspace has no line for `{key}`"))
        }
        None => Ok(format!("{line}\n")),
    };
    let own = fs::read_to_string(workspace.join("sdk/Cargo.toml"))?
        .replace("[lints]\nworkspace = true\n\n", "");
    Ok(own.lines().map(resolve).collect::<Result<_, _>>()?)
}
