//! Builds, tests and measures raylift: `cargo xtask COMMAND`.

#![allow(clippy::print_stdout, clippy::print_stderr, reason = "it is a command")]

mod bench;
mod crds;
mod demo;
mod dist;
mod fuzz;
mod layers;
mod lint;
mod tools;
mod web;

use std::process::ExitCode;

use anyhow::{Result, bail};

use crate::tools::{Profile, cargo, run};

const USAGE: &str = "usage: cargo xtask COMMAND

  demo                  Bring up a Ray cluster on this computer, run a job on it and remove it
  test [--full] [ARGS]  Run the tests; --full adds the slow ones, and ARGS go to the test harness
  test --unit [ARGS]    Run only the unit tests and the simulations, which need no root, Ray or network
  lint [--layers]       Check formatting, lints, types, licences and layers, or only the layers
  docs                  Write the schema, the chart and the pages of docs/reference
  web                   Bundle the server's dashboard into host/server/web/dist
  crds                  Download the definitions of KubeRay's, Kueue's and other resources, which the Kubernetes tests need
  fixtures NAME         Keep this version's plugins and stored files in tests/fixtures/NAME, for all later ones to open
  fuzz [NAME]           Fuzz the parsers, for ten minutes each: yaml, cluster, plugin or words
  build                 Leave the optimised binary at target/release/raylift
  dist [BINARY...]      Leave a wheel, a source distribution and an archive in dist/, carrying these Linux builds
  dist --check          Install those and the last commit as users do, and run the main job from each
  bench [NAME]          Measure against peers and targets: up, validate, plan, ssh, wan, scale, plugin, aws, gcp, anyscale, kubernetes, slurm, spark, python, serve or runs";

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let outcome = match args
        .iter()
        .map(String::as_str)
        .collect::<Vec<_>>()
        .as_slice()
    {
        ["demo"] => demo::demo(),
        ["test", "--unit", rest @ ..] => unit_tests(rest),
        ["test", "--full", rest @ ..] => test(true, rest),
        ["test", rest @ ..] => test(false, rest),
        ["lint"] => lint::lint(),
        ["lint", "--layers"] => layers::check(),
        ["docs"] => only("_current", ("RAYLIFT_TEST_REWRITE", "1")),
        ["fixtures", name] => only("releases::every_", ("RAYLIFT_TEST_NEW_FIXTURE", name)),
        ["web"] => web::build(),
        ["crds"] => crds::download().map(|directory| println!("{}", directory.display())),
        ["fuzz", names @ ..] => fuzz::fuzz(names),
        ["build"] => build(),
        ["dist", "--check"] => dist::check(),
        ["dist", carried @ ..] => dist::dist(carried),
        ["bench", names @ ..] => bench::bench(names),
        // These two are how the xtask runs itself in private namespaces.
        ["demo-inside", binary] => demo::inside(binary.as_ref()),
        ["bench-inside", name, binary] => bench::inside(name, binary.as_ref()),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    outcome
        .inspect_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn unit_tests(harness_args: &[&str]) -> Result<()> {
    run(cargo()
        .args(["test", "--workspace", "--lib", "--no-fail-fast", "--"])
        .args(harness_args))
}

fn test(full: bool, harness_args: &[&str]) -> Result<()> {
    tools::wasm_compiler()?;
    let mut command = cargo();
    command
        .args(["test", "--workspace", "--no-fail-fast", "--"])
        .args(harness_args);
    // Most end-to-end tests spend much of their time waiting.
    if std::env::var_os("RUST_TEST_THREADS").is_none() {
        let threads = 2 * std::thread::available_parallelism()?.get();
        command.env("RUST_TEST_THREADS", threads.to_string());
    }
    let venvs = [
        ("RAYLIFT_TEST_RAY", tools::ray(tools::pinned_ray())),
        (
            "RAYLIFT_TEST_GOOGLE",
            tools::python_tools(&tools::GOOGLE_CLIENT),
        ),
        (
            raylift_rig::Aws::VARIABLE,
            tools::python_tools(&tools::MOTO),
        ),
        ("RAYLIFT_TEST_ANYSCALE", tools::anyscale_packages()),
        ("RAYLIFT_TEST_KUBERNETES", tools::kubernetes()),
        (raylift_rig::Kubernetes::CRDS, crds::directory()),
        ("RAYLIFT_TEST_JUPYTER", tools::jupyter()),
        ("RAYLIFT_TEST_NODE", web::install()),
        ("RAYLIFT_TEST_UV", tools::uv_wheel()),
        (raylift_rig::Spark::VARIABLE, tools::pyspark()),
    ];
    for (variable, venv) in venvs {
        match venv {
            Ok(venv) => drop(command.env(variable, venv)),
            Err(error) if tools::in_ci() => return Err(error),
            Err(error) => {
                eprintln!("warning: the tests that need {variable} will be skipped: {error:#}")
            }
        }
    }
    if full {
        command
            .env("RAYLIFT_TEST_FULL", "1")
            .env("RAYLIFT_TEST_OLD_RAY", tools::oldest_ray()?)
            .env("RAYLIFT_TEST_TOO_OLD_RAY", tools::ray(tools::TOO_OLD_RAY)?)
            .env(
                "RAYLIFT_TEST_COMPONENTIZE",
                tools::python_tools(&[tools::COMPONENTIZE_PY])?,
            )
            .env(
                "RAYLIFT_TEST_SCHEMATHESIS",
                tools::python_tools(&[tools::SCHEMATHESIS])?,
            )
            .env("RAYLIFT_TEST_ANYSCALE_CLIENT", tools::anyscale_client()?)
            .env(raylift_rig::Slurm::NEWER, tools::newer_slurm()?)
            .env("RAYLIFT_TEST_NEWER", tools::newer_build()?)
            .env("RAYLIFT_TEST_RELEASED", tools::released_build()?)
            .env("RAYLIFT_TEST_LIBRARY_WHEELS", tools::library_wheels()?)
            .env("RAYLIFT_TEST_WHEELS", tools::ray_wheels()?);
        for (variable, package) in tools::CODEFLARE {
            command.env(variable, tools::python_tools(&[package])?);
        }
    }
    run(&mut command)
}

/// Runs some end-to-end tests with a variable that makes them write what they would check.
fn only(filter: &str, (variable, value): (&str, &str)) -> Result<()> {
    tools::wasm_compiler()?;
    run(cargo()
        .args(["test", "--workspace", "--test", "e2e", "--", filter])
        .env(variable, value))
}

fn build() -> Result<()> {
    let built = tools::build(Profile::Release)?;
    let wanted = raylift_rig::checkout().join("target/release/raylift");
    if wanted.canonicalize().ok() != built.canonicalize().ok() {
        let Some(directory) = wanted.parent() else {
            bail!("`{}` has no directory", wanted.display())
        };
        fs_err::create_dir_all(directory)?;
        // The old one may be running, as the supervisor of a live cluster.
        fs_err::copy(&built, wanted.with_extension("new"))?;
        fs_err::rename(wanted.with_extension("new"), &wanted)?;
    }
    println!("{}", wanted.display());
    Ok(())
}
