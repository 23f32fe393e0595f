//! `cargo xtask test`: which tests run, the tools that they are given, and what they have skipped.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use raylift_rig::{Aws, Kubernetes, SKIPPED_FILE, Slurm, Spark};

use crate::tools::{self, CODEFLARE, cargo, run};
use crate::{crds, web};

/// A variable that tells the tests where a tool is, and how to get that tool.
type Tool = (&'static str, fn() -> Result<PathBuf>);

const COMMON_TOOLS: [Tool; 10] = [
    ("RAYLIFT_TEST_RAY", || tools::ray(tools::pinned_ray())),
    ("RAYLIFT_TEST_GOOGLE", || {
        tools::python_tools(&tools::GOOGLE_CLIENT)
    }),
    (Aws::VARIABLE, || tools::python_tools(&tools::MOTO)),
    ("RAYLIFT_TEST_ANYSCALE", tools::anyscale_packages),
    ("RAYLIFT_TEST_KUBERNETES", tools::kubernetes),
    (Kubernetes::CRDS, crds::directory),
    ("RAYLIFT_TEST_JUPYTER", tools::jupyter),
    ("RAYLIFT_TEST_NODE", web::install),
    ("RAYLIFT_TEST_UV", tools::uv_wheel),
    (Spark::VARIABLE, tools::pyspark),
];
const LIBRARY_WHEELS: Tool = ("RAYLIFT_TEST_LIBRARY_WHEELS", tools::library_wheels);
const OLD_RAY: Tool = ("RAYLIFT_TEST_OLD_RAY", tools::oldest_ray);

/// A part of `test --full`.
struct Part {
    name: &'static str,
    /// Its modules of `tests/e2e`. The part with none has all tests outside that directory.
    modules: &'static str,
    /// What its slow tests need beyond the common tools.
    tools: &'static [Tool],
}

const fn part(name: &'static str, modules: &'static str, tools: &'static [Tool]) -> Part {
    Part {
        name,
        modules,
        tools,
    }
}

const PARTS: [Part; 15] = [
    part("unit", "", &[]),
    part(
        "local",
        "cli controller describe golden jobs lifecycle localhost oracles python reference",
        &[("RAYLIFT_TEST_WHEELS", tools::ray_wheels)],
    ),
    part(
        "ssh",
        "docker scaling ssh ssh_clouds ssh_commands ssh_logins ssh_ray",
        &[
            OLD_RAY,
            ("RAYLIFT_TEST_TOO_OLD_RAY", || {
                tools::ray(tools::TOO_OLD_RAY)
            }),
        ],
    ),
    part("daily", "daily safety transfers", &[LIBRARY_WHEELS]),
    part("runs", "runs", &[]),
    part("aws", "aws", &[LIBRARY_WHEELS]),
    part("gcp", "gcp", &[]),
    part("slurm", "slurm", &[(Slurm::NEWER, tools::newer_slurm)]),
    part(
        "kubernetes",
        "kubernetes",
        &[
            (CODEFLARE[0].0, || tools::python_tools(&[CODEFLARE[0].1])),
            (CODEFLARE[1].0, || tools::python_tools(&[CODEFLARE[1].1])),
        ],
    ),
    part("spark", "spark", &[]),
    part(
        "anyscale",
        "anyscale",
        &[("RAYLIFT_TEST_ANYSCALE_CLIENT", tools::anyscale_client)],
    ),
    part(
        "server",
        "server",
        &[("RAYLIFT_TEST_SCHEMATHESIS", || {
            tools::python_tools(&[tools::SCHEMATHESIS])
        })],
    ),
    part(
        "plugins",
        "plugins private providers sandbox shipping",
        &[("RAYLIFT_TEST_COMPONENTIZE", || {
            tools::python_tools(&[tools::COMPONENTIZE_PY])
        })],
    ),
    part("guides", "guides", &[LIBRARY_WHEELS]),
    part(
        "releases",
        "releases",
        &[
            ("RAYLIFT_TEST_NEWER", tools::newer_build),
            ("RAYLIFT_TEST_RELEASED", tools::released_build),
        ],
    ),
];

fn cargo_test(selection: &[&str]) -> Command {
    let mut command = cargo();
    command
        .args(["test", "--workspace", "--no-fail-fast"])
        .args(selection)
        .arg("--");
    command
}

pub(crate) fn unit(harness_args: &[&str]) -> Result<()> {
    run(cargo_test(&["--lib"]).args(harness_args))
}

/// A user who lacks a tool gets a warning, and CI an error.
fn equip(command: &mut Command) -> Result<()> {
    for (variable, get) in COMMON_TOOLS {
        match get() {
            Ok(path) => drop(command.env(variable, path)),
            Err(error) if tools::in_ci() => return Err(error),
            Err(error) => {
                eprintln!("warning: the tests that need {variable} will be skipped: {error:#}")
            }
        }
    }
    Ok(())
}

/// Runs tests with the common tools, and then says what they have skipped.
fn run_tests(command: &mut Command, threads_per_core: usize) -> Result<()> {
    equip(command)?;
    if std::env::var_os("RUST_TEST_THREADS").is_none() {
        let threads = threads_per_core * std::thread::available_parallelism()?.get();
        command.env("RUST_TEST_THREADS", threads.to_string());
    }
    let skipped = tempfile::NamedTempFile::new()?;
    let outcome = run(command.env(SKIPPED_FILE, skipped.path()));
    let (reasons, mut counts) = (fs_err::read_to_string(skipped.path())?, BTreeMap::new());
    for reason in reasons.lines() {
        *counts.entry(reason).or_insert(0) += 1;
    }
    if !counts.is_empty() {
        println!("These tests were skipped, although the results above count them as passed:");
    }
    for (reason, count) in counts {
        println!("{count:5} that need {reason}");
    }
    outcome
}

pub(crate) fn quick(harness_args: &[&str]) -> Result<()> {
    tools::wasm_compiler()?;
    // Most of these spend much of their time waiting.
    run_tests(cargo_test(&[]).args(harness_args), 2)
}

/// The names of the end-to-end tests that fit these arguments.
fn list(harness_args: &[&str]) -> Result<Vec<String>> {
    let listed = cargo_test(&["--test", "e2e"])
        .args(harness_args)
        .arg("--list")
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(listed.status.success(), "the tests do not build");
    let listed = String::from_utf8(listed.stdout)?;
    let names = listed
        .lines()
        .filter_map(|line| line.strip_suffix(": test"));
    Ok(names.map(str::to_owned).collect())
}

impl Part {
    fn has(&self, test: &str) -> bool {
        let module = test.split("::").next();
        self.modules.split(' ').any(|own| Some(own) == module)
    }

    fn run(&self, e2e_tests: &[String], harness_args: &[&str]) -> Result<()> {
        if self.modules.is_empty() {
            let mut tests = cargo_test(&["--lib", "--bins"]);
            run_tests(tests.args(harness_args).env("RAYLIFT_TEST_FULL", "1"), 1)?;
            return run(cargo_test(&["--doc"]).args(harness_args));
        }
        let own: Vec<_> = e2e_tests.iter().filter(|test| self.has(test)).collect();
        if own.is_empty() {
            return Ok(());
        }
        let mut tests = cargo_test(&["--test", "e2e"]);
        let flags = harness_args
            .iter()
            .filter(|arg| ["--nocapture", "--show-output"].contains(arg));
        tests
            .args(flags)
            .arg("--exact")
            .args(own)
            .env("RAYLIFT_TEST_FULL", "1");
        for (variable, get) in self.tools {
            tests.env(variable, get()?);
        }
        // Many of these run several Ray nodes, which time out where they must share a core.
        run_tests(&mut tests, 1)
    }
}

fn run_parts(parts: &[&Part], harness_args: &[&str]) -> Result<()> {
    tools::wasm_compiler()?;
    let e2e_tests = list(harness_args)?;
    for test in &e2e_tests {
        let has_part = PARTS.iter().any(|part| part.has(test));
        ensure!(has_part, "`{test}` is in no part of `xtask/src/test.rs`");
    }
    let (mut summary, mut failed) = (String::new(), Vec::new());
    for part in parts {
        println!("\nRunning the part `{}`", part.name);
        let start = Instant::now();
        let outcome = part.run(&e2e_tests, harness_args);
        if let Err(error) = &outcome {
            eprintln!("error: {error:#}");
            failed.push(part.name);
        }
        let verdict = if outcome.is_ok() { "passed" } else { "FAILED" };
        let minutes = start.elapsed().as_secs_f64() / 60.0;
        summary += &format!("\n{:12}{verdict} in {minutes:.1} min", part.name);
    }
    println!("{summary}");
    ensure!(
        failed.is_empty(),
        "some parts failed; repeat them with `cargo xtask test --part {}`",
        failed.join(" ")
    );
    Ok(())
}

pub(crate) fn full(harness_args: &[&str]) -> Result<()> {
    run_parts(&PARTS.each_ref(), harness_args)
}

pub(crate) fn parts(names: &[&str]) -> Result<()> {
    if names.is_empty() {
        for Part { name, modules, .. } in &PARTS {
            let others = "the unit tests, simulations and documentation tests";
            println!(
                "{name:12}{}",
                if modules.is_empty() { others } else { modules }
            );
        }
        return Ok(());
    }
    let find = |name: &&str| {
        let found = PARTS.iter().find(|part| part.name == *name);
        found.with_context(|| format!("there is no part `{name}`; `--part` alone lists them"))
    };
    run_parts(&names.iter().map(find).collect::<Result<Vec<_>>>()?, &[])
}
