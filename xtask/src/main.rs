//! Builds, tests and measures raylift: `cargo xtask COMMAND`.

#![allow(clippy::print_stdout, clippy::print_stderr, reason = "it is a command")]

mod bench;
mod crds;
mod cross;
mod demo;
mod dist;
mod fuzz;
mod layers;
mod lint;
mod site;
mod test;
mod tools;
mod web;

use std::process::ExitCode;

use anyhow::{Result, bail};

use crate::tools::{Profile, cargo, run};

const USAGE: &str = "usage: cargo xtask COMMAND

  demo                  Bring up a Ray cluster on this computer, run a job on it and remove it
  test [ARGS]           Run the tests, without the slow ones; ARGS go to the test harness
  test --unit [ARGS]    Run only the unit tests and the simulations, which need no root, Ray or network
  test --full [NAME]    Run all tests, or those with NAME in their names, one part after the other
  test --part NAME...   Run all tests of these parts, or with no name list the parts
  lint [--layers]       Check formatting, lints, types, licences, layers, other platforms and the site, or only the layers
  lint --cross          Only check that the code compiles for macOS and for Arm Linux
  docs                  Write the schema, the chart and the generated pages of docs/reference
  site                  Build the manual as a searchable site in target/site, and check its links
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
        ["test", "--unit", rest @ ..] => test::unit(rest),
        ["test", "--full", rest @ ..] => test::full(rest),
        ["test", "--part", names @ ..] => test::parts(names),
        ["test", rest @ ..] => test::quick(rest),
        ["lint"] => lint::lint(),
        ["lint", "--layers"] => layers::check(),
        ["lint", "--cross"] => cross::check(),
        ["site"] => site::build(),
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
