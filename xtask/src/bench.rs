//! Benchmarks. Each figure is the median of runs that are interleaved with its peer's.

mod anyscale;
mod aws;
mod gcp;
mod kubernetes;
mod local;
mod runs;
mod scale;
mod serve;
mod slurm;
mod spark;
mod ssh;
mod wan;

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use raylift_rig::{Need, User, isolate, missing};

use crate::tools::{self, Profile};

const NAMES: [&str; 16] = [
    "validate",
    "plan",
    "plugin",
    "python",
    "up",
    "ssh",
    "wan",
    "scale",
    "aws",
    "gcp",
    "anyscale",
    "kubernetes",
    "slurm",
    "spark",
    "serve",
    "runs",
];

pub(crate) fn bench(names: &[&str]) -> Result<()> {
    if let Some(unknown) = names.iter().find(|name| !NAMES.contains(name)) {
        bail!(
            "there is no benchmark `{unknown}`; there are {}",
            NAMES.join(", ")
        );
    }
    let (binary, venv, this) = (
        tools::build(Profile::Release)?,
        tools::ray(tools::pinned_ray())?,
        std::env::current_exe()?,
    );
    let mut missed = Vec::new();
    for name in if names.is_empty() { &NAMES } else { names } {
        let lacking = match *name {
            "ssh" | "scale" | "aws" | "gcp" => missing(Need::Hosts),
            "wan" => missing(Need::Hosts).or(missing(Need::Program("tc"))),
            "slurm" => missing(Need::Hosts).or(missing(raylift_rig::Slurm::NEED)),
            "spark" => missing(Need::Hosts).or(missing(Need::Program("java"))),
            "serve" => missing(Need::Program("chromium")).or(missing(Need::Program("npm"))),
            "up" | "anyscale" | "runs" | "kubernetes" => missing(Need::Namespaces),
            _ => None,
        };
        if let Some(what) = lacking {
            ensure!(names.is_empty() && !tools::in_ci(), "`{name}` needs {what}");
            println!("SKIPPED {name}: it needs {what}");
            continue;
        }
        let mut inner = isolate(&this).unwrap_or_else(|| Command::new(&this));
        if matches!(*name, "gcp" | "scale") {
            inner.env(
                "RAYLIFT_TEST_GOOGLE",
                tools::python_tools(&tools::GOOGLE_CLIENT)?,
            );
        }
        if *name == "wan" {
            inner.env("RAYLIFT_TEST_UV", tools::uv_wheel()?);
        }
        if *name == "serve" {
            inner.env("RAYLIFT_TEST_NODE", crate::web::install()?);
        }
        if *name == "aws" {
            inner.env(
                raylift_rig::Aws::VARIABLE,
                tools::python_tools(&tools::MOTO)?,
            );
        }
        if *name == "spark" {
            inner.env(raylift_rig::Spark::VARIABLE, tools::pyspark()?);
        }
        if matches!(*name, "serve" | "runs") {
            tools::run(Command::new(binary.with_file_name(serve::SIMULATOR)).arg(&binary))?;
        }
        if *name == "anyscale" {
            inner.env("RAYLIFT_TEST_ANYSCALE", tools::anyscale_packages()?);
            inner.env("RAYLIFT_TEST_ANYSCALE_CLIENT", tools::anyscale_client()?);
        }
        if *name == "kubernetes" {
            inner.env("RAYLIFT_TEST_KUBERNETES", tools::kubernetes()?);
            inner.env(raylift_rig::Kubernetes::CRDS, crate::crds::directory()?);
            inner.env(
                tools::CODEFLARE[1].0,
                tools::python_tools(&[tools::CODEFLARE[1].1])?,
            );
        }
        if !inner
            .args(["bench-inside", name])
            .arg(&binary)
            .env("RAYLIFT_TEST_RAY", &venv)
            .status()?
            .success()
        {
            missed.push(*name);
        }
    }
    ensure!(
        missed.is_empty(),
        "these missed a target: {}",
        missed.join(", ")
    );
    Ok(())
}

pub(crate) fn inside(name: &str, binary: &Path) -> Result<()> {
    let (user, mut table) = (User::new(binary), Table::default());
    println!(
        "\n{name}\n  {:<34}{:>11}  {:<28}{:>11}{:>8}  target",
        "", "raylift", "peer", "", "ratio"
    );
    match name {
        "validate" => local::validate(&user, &mut table),
        "plan" => local::plan(binary, &mut table),
        "plugin" => local::plugin(&user, &mut table),
        "python" => local::python(&user, &mut table),
        "scale" => scale::scale(user, binary, &mut table),
        "aws" => aws::aws(user, &mut table),
        "gcp" => gcp::gcp(user, &mut table),
        "anyscale" => anyscale::anyscale(user, &mut table),
        "kubernetes" => kubernetes::kubernetes(&user, &mut table),
        "slurm" => slurm::slurm(&user, &mut table),
        "spark" => spark::spark(user, &mut table),
        "serve" => serve::serve(binary, &mut table),
        "runs" => runs::runs(binary, &mut table),
        "up" => local::up(&user, &mut table),
        "wan" => wan::wan(&user, &mut table),
        _ => ssh::ssh(&user, &mut table),
    }?;
    if table.missed {
        std::process::exit(1)
    } else {
        Ok(())
    }
}

enum Target {
    /// raylift's figure over the peer's.
    Within(f64),
    /// The peer's figure over raylift's.
    Faster(f64),
    /// In the figure's own unit.
    Under(f64),
}

#[derive(Default)]
struct Table {
    missed: bool,
}

impl Table {
    fn row(
        &mut self,
        what: &str,
        unit: &str,
        ours: f64,
        (peer, theirs): (&str, f64),
        target: Target,
    ) {
        let (ratio, met, words) = match target {
            Target::Within(limit) => (
                ours / theirs,
                ours / theirs <= limit,
                format!("at most {limit} times"),
            ),
            Target::Faster(least) => (
                theirs / ours,
                theirs / ours >= least,
                format!("at least {least} times less"),
            ),
            Target::Under(limit) => (ours / theirs, ours < limit, format!("under {limit} {unit}")),
        };
        self.missed |= !met;
        println!(
            "  {what:<34}{ours:>8.2} {unit:<2}  {peer:<28}{theirs:>8.2} {unit:<2}{ratio:>8.2}  {words}: {}",
            if met { "met" } else { "MISSED" }
        );
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median of each column.
fn medians<const N: usize>(
    rounds: usize,
    mut round: impl FnMut() -> Result<[f64; N]>,
) -> Result<[f64; N]> {
    let rows = (0..rounds).map(|_| round()).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|column| {
        median(rows.iter().map(|row| row[column]).collect())
    }))
}

/// Output goes to a file, since a daemon could hold a pipe open.
fn seconds(command: &mut Command) -> Result<f64> {
    let log = fs_err::File::create("/tmp/bench.log")?.into_parts().0;
    let start = Instant::now();
    let status = command
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .status()?;
    let elapsed = start.elapsed().as_secs_f64();
    ensure!(
        status.success(),
        "{command:?} failed:\n{}",
        fs_err::read_to_string("/tmp/bench.log")?
    );
    Ok(elapsed)
}

fn line(user: &User, words: &str) -> Command {
    let mut words = words.split(' ');
    let mut command = user.program(words.next().unwrap_or_default());
    command.args(words);
    command
}

/// The peak resident size of the command's largest process, as the kernel reports it.
fn megabytes(user: &User, words: &str) -> Result<f64> {
    // A child starts out as large as its parent, so this one is kept small.
    let measure = "import os, sys; pid = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ); _, status, used = os.wait4(pid, 0); \
                   open('peak', 'w').write(str(used.ru_maxrss)); sys.exit(status != 0)";
    seconds(
        user.program("python")
            .args(["-I", "-S", "-c", measure])
            .args(words.split(' ')),
    )?;
    Ok(fs_err::read_to_string(user.path("peak"))?
        .parse::<f64>()
        .context("no peak size")?
        * 1024.0
        / 1e6)
}
