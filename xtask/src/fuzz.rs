//! `cargo xtask fuzz`: libFuzzer on stable Rust, for which it needs a C++ compiler.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use raylift_pack::toolchain::cache_dir;
use raylift_rig::checkout;

use crate::tools::{cargo, run};

const COVERAGE: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";
const LIMITS: [&str; 5] = [
    "-max_total_time=600",
    "-max_len=4096",
    "-timeout=10",
    "-rss_limit_mb=1024",
    "-print_final_stats=1",
];

/// Ten minutes for each target. What it learns stays in the cache, and what fails is left among the seeds.
pub(crate) fn fuzz(names: &[&str]) -> Result<()> {
    let (work, seeds) = (
        cache_dir().join("fuzz"),
        checkout().join("tests/fuzz/seeds"),
    );
    let host = String::from_utf8(
        Command::new("rustc")
            .args(["--print", "host-tuple"])
            .output()?
            .stdout,
    )?;
    // With a target, the flags do not reach build scripts.
    let selection = [
        "--package",
        "raylift-fuzz",
        "--all-features",
        "--profile",
        "fuzz",
        "--target",
        host.trim(),
    ];
    run(cargo()
        .arg("build")
        .args(selection)
        .arg("--target-dir")
        .arg(&work)
        .env("RUSTFLAGS", COVERAGE))?;
    let targets: Vec<PathBuf> = match names {
        [] => fs_err::read_dir(&seeds)?
            .map(|entry| Ok(entry?.path()))
            .collect::<Result<_>>()?,
        names => names.iter().map(|name| seeds.join(name)).collect(),
    };
    for seeds in targets {
        let name = seeds
            .file_name()
            .filter(|_| seeds.is_dir())
            .context("there is no such target in tests/fuzz/seeds")?;
        let corpus = work.join("corpus").join(name);
        fs_err::create_dir_all(&corpus)?;
        let mut fuzzer = Command::new(work.join(host.trim()).join("fuzz/fuzz"));
        fuzzer
            .env("RAYLIFT_FUZZ_TARGET", name)
            .args(LIMITS)
            .arg(format!("-artifact_prefix={}/", seeds.display()));
        run(fuzzer.arg(corpus).arg(&seeds))?;
    }
    Ok(())
}
