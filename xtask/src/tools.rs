//! Getting what the other commands need. All of it goes to the user's cache directory.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use raylift_pack::toolchain::{self, FALLBACK_VERSION, TARGET};
use raylift_rig::{checkout, which};

const OLDEST_RAY: &str = "2.40.0";
pub(crate) const TOO_OLD_RAY: &str = "2.20.0";
pub(crate) const COMPONENTIZE_PY: &str = "componentize-py==0.25.1";
pub(crate) const SCHEMATHESIS: &str = "schemathesis==4.32.5";
pub(crate) const MOTO: [&str; 2] = ["moto[server]==5.2.7", "boto3==1.45.9"];
pub(crate) const GOOGLE_CLIENT: [&str; 2] =
    ["google-api-python-client==2.204.1", "google-auth==2.63.7"];
/// The version that the reference implementation comes from, and the newest.
const ANYSCALE: &str = "anyscale==0.26.112";
const KUBERNETES: [&str; 3] = [
    "kubernetes-server=1.34.3",
    "kubernetes-client=1.34.3",
    "etcd=3.4.16",
];
/// A version for MCAD, and one for Kueue. Each pins its own Ray.
pub(crate) const CODEFLARE: [(&str, &str); 2] = [
    ("RAYLIFT_TEST_CODEFLARE_MCAD", "codeflare-sdk==0.12.1"),
    ("RAYLIFT_TEST_CODEFLARE_KUEUE", "codeflare-sdk==0.40.1"),
];
const JUPYTER: [&str; 2] = ["nbclient==0.11.0", "ipykernel==7.4.0"];
const PYSPARK: &str = "pyspark==4.3.0";
pub(crate) const PACKAGERS: [&str; 2] = ["maturin==1.17.0", "ziglang==0.16.0"];
pub(crate) const LINTERS: [&str; 2] = ["ruff==0.17.8", "mypy==2.5.0"];

pub(crate) fn pinned_ray() -> &'static str {
    include_str!("../../plugins/localhost/ray-version").trim()
}

pub(crate) fn in_ci() -> bool {
    std::env::var("CI").is_ok_and(|value| value == "true")
}

pub(crate) fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().to_string_lossy().into_owned();
    let status = command
        .status()
        .with_context(|| format!("cannot run `{program}`"))?;
    ensure!(status.success(), "`{program}` failed ({status})");
    Ok(())
}

pub(crate) fn cargo() -> Command {
    let mut command = outside_cargo(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(checkout());
    command
}

/// A program that may run a build.
pub(crate) fn outside_cargo(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    // Build scripts watch these, and would take the xtask's own for a change.
    for (name, _) in std::env::vars_os().filter(|(name, _)| {
        ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
    }) {
        command.env_remove(name);
    }
    command
}

/// Installs a Rust compiler for this machine from conda-forge, with one more of its components.
pub(crate) fn conda_rust(prefix: &Path, component: &str) -> Result<()> {
    let host = Command::new("rustc")
        .args(["--print", "host-tuple"])
        .output()?;
    let library = format!("rust-std-{}", String::from_utf8(host.stdout)?.trim());
    let [rust, library, component] =
        ["rust", &library, component].map(|name| format!("{name}={FALLBACK_VERSION}"));
    conda(prefix, &["--no-deps", &rust, &library, &component])
}

/// Makes sure that the build will find a compiler with the wasm target.
pub(crate) fn wasm_compiler() -> Result<()> {
    let rustup = || run(Command::new("rustup").args(["target", "add", TARGET]));
    let conda = || conda_rust(&toolchain::fallback_dir(), &format!("rust-std-{TARGET}"));
    let mut ways: [(&str, &dyn Fn() -> Result<()>); 2] =
        [("rustup", &rustup), ("micromamba", &conda)];
    if in_ci() {
        ways.reverse();
    }
    for (program, install) in ways {
        if toolchain::find().is_err() && which(program).is_some() {
            eprintln!("getting Rust's {TARGET} target with {program}");
            install().unwrap_or_else(|error| eprintln!("warning: {error:#}"));
        }
    }
    toolchain::find().map(drop)
}

/// The virtual environment with this Ray. It is the one that the `localhost` plugin would install.
pub(crate) fn ray(version: &str) -> Result<PathBuf> {
    let venv = toolchain::cache_dir().join(format!("plugins/localhost/ray-{version}"));
    run(Command::new("python3")
        .arg(checkout().join("plugins/localhost/src/install_ray.py"))
        .arg(&venv)
        .arg(version))
    .with_context(|| format!("cannot install Ray {version}"))?;
    Ok(venv)
}

/// Its `local` provider takes two locks in either order. Its autoscaler then hangs, unless threads share
/// one of them, as they do with an older `filelock`.
pub(crate) fn oldest_ray() -> Result<PathBuf> {
    let venv = ray(OLDEST_RAY)?;
    run(pip_install(venv.join("bin/python")).args(["--no-warn-conflicts", "filelock==3.10.7"]))?;
    Ok(venv)
}

/// Ray's wheels, so that a test with no network can watch raylift install them.
pub(crate) fn ray_wheels() -> Result<PathBuf> {
    let directory = toolchain::cache_dir().join(format!("wheels-{}", pinned_ray()));
    if !directory.join("complete").exists() {
        let pip = ray(pinned_ray())?.join("bin/pip");
        run(Command::new(pip)
            .args([
                "download",
                "--quiet",
                &format!("ray[default]=={}", pinned_ray()),
                "--dest",
            ])
            .arg(&directory))?;
        fs_err::write(directory.join("complete"), "")?;
    }
    Ok(directory)
}

const UV: &str = "uv==0.14.0";

fn download(directory: &Path, arguments: &[&str]) -> Result<()> {
    let pip = ray(pinned_ray())?.join("bin/pip");
    run(outside_cargo(pip)
        .args(["download", "--quiet", "--dest"])
        .arg(directory)
        .args(arguments))
}

/// The wheel of the uv that raylift installs on nodes.
pub(crate) fn uv_wheel() -> Result<PathBuf> {
    let platform = format!("--platform=musllinux_1_1_{}", std::env::consts::ARCH);
    cached(&format!("wheel-{UV}"), |directory| {
        download(directory, &["--only-binary=:all:", &platform, UV])
    })
}

/// All that Tune and Serve need, for the pinned Ray and the oldest.
pub(crate) fn library_wheels() -> Result<PathBuf> {
    cached(
        &format!("wheels-tune-serve-{}", pinned_ray()),
        |directory| {
            [pinned_ray(), "2.40.0"].iter().try_for_each(|version| {
                download(
                    directory,
                    &[&format!("ray[default,tune,serve]=={version}"), "pip"],
                )
            })
        },
    )
}

/// A directory in the cache, which `fill` makes unless an earlier run has.
pub(crate) fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let directory = toolchain::cache_dir().join(name.replace("==", "-").replace('=', "-"));
    if !directory.join("complete").exists() {
        if directory.exists() {
            fs_err::remove_dir_all(&directory)?;
        }
        fill(&directory).with_context(|| format!("cannot install {name}"))?;
        fs_err::write(directory.join("complete"), "")?;
    }
    Ok(directory)
}

pub(crate) fn pip_install(python: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = outside_cargo(python);
    command.args([
        "-m",
        "pip",
        "install",
        "--quiet",
        "--disable-pip-version-check",
    ]);
    command
}

/// A virtual environment with these packages.
pub(crate) fn python_tools(packages: &[&str]) -> Result<PathBuf> {
    cached(&packages.join("-"), |venv| {
        run(Command::new("python3").args(["-m", "venv"]).arg(venv))?;
        run(pip_install(venv.join("bin/python")).args(packages))
    })
}

fn conda(prefix: &Path, packages: &[&str]) -> Result<()> {
    run(Command::new("micromamba")
        .args([
            "create",
            "--yes",
            "--quiet",
            "--channel",
            "conda-forge",
            "--prefix",
        ])
        .arg(prefix)
        .args(packages))
}

/// A directory of packages from conda-forge.
pub(crate) fn conda_package(package: &str) -> Result<PathBuf> {
    cached(package, |prefix| conda(prefix, &[package]))
}

/// The program of a conda-forge package that has the same name.
pub(crate) fn conda_program(package: &str) -> Result<Command> {
    let name = package.split('=').next().unwrap_or_default();
    let mut command = outside_cargo(conda_package(package)?.join("bin").join(name));
    command.current_dir(checkout());
    Ok(command)
}

/// With the pip beside Ray, since a system's own Python may have none.
fn pip_install_into(directory: &Path) -> Result<Command> {
    let mut command = pip_install(ray(pinned_ray())?.join("bin/python"));
    command
        .args(["--no-warn-conflicts", "--target"])
        .arg(directory);
    Ok(command)
}

/// Packages in a directory for PYTHONPATH.
fn python_path(packages: &[&str]) -> Result<PathBuf> {
    cached(&packages.join("-"), |directory| {
        run(pip_install_into(directory)?.args(packages))
    })
}

pub(crate) fn newer_slurm() -> Result<PathBuf> {
    cached("slurm-24.11", |directory| {
        let script = ["-c", include_str!("unpack_slurm.sh"), "unpack"];
        run(Command::new("bash").args(script).arg(directory))
    })
}

/// What runs a notebook.
pub(crate) fn jupyter() -> Result<PathBuf> {
    python_path(&JUPYTER)
}

/// It holds all of Spark.
pub(crate) fn pyspark() -> Result<PathBuf> {
    python_path(&[PYSPARK])
}

/// etcd, kube-apiserver and kubectl.
pub(crate) fn kubernetes() -> Result<PathBuf> {
    cached(KUBERNETES[0], |prefix| conda(prefix, &KUBERNETES))
}

/// The source of Anyscale's client, by whose models the stand-in checks requests and replies.
pub(crate) fn anyscale_packages() -> Result<PathBuf> {
    cached(&format!("source-{ANYSCALE}"), |directory| {
        run(pip_install_into(directory)?.args(["--no-deps", "--no-compile", ANYSCALE]))
    })
}

/// Anyscale's own client, with all that it needs to run.
pub(crate) fn anyscale_client() -> Result<PathBuf> {
    python_path(&[ANYSCALE])
}

pub(crate) enum Profile {
    /// As the tests build it, so that the two share their work.
    Test,
    Release,
}

/// Builds raylift, and gives the binary's path.
pub(crate) fn build(profile: Profile) -> Result<PathBuf> {
    wasm_compiler()?;
    let selection: &[&str] = match profile {
        Profile::Test => &["--workspace", "--bin", "raylift", "--test", "e2e"],
        Profile::Release => &[
            "--release",
            "--package",
            "raylift",
            "--package",
            "raylift-core",
            "--bins",
            "--examples",
        ],
    };
    let output = cargo()
        .args(["build", "--message-format=json-render-diagnostics"])
        .args(selection)
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "the build failed");
    for line in String::from_utf8(output.stdout)?.lines() {
        let message: serde_json::Value = serde_json::from_str(line)?;
        if let (Some("raylift"), Some(path)) = (
            message["target"]["name"].as_str(),
            message["executable"].as_str(),
        ) {
            return Ok(path.into());
        }
    }
    bail!("cargo built no `raylift`")
}

/// The binary of the last release, built once from this repository's history.
pub(crate) fn released_build() -> Result<PathBuf> {
    const COMMIT: &str = "59d2e6f";
    let binary = toolchain::cache_dir().join(format!("raylift-{COMMIT}"));
    if !binary.exists() {
        let source = binary.with_extension("source");
        let unpack = r#"mkdir -p "$2" && git archive "$1" | tar -xC "$2""#;
        run(Command::new("bash")
            .args(["-c", unpack, "unpack", COMMIT])
            .arg(&source)
            .current_dir(checkout()))?;
        run(cargo()
            .args(["build", "--bin", "raylift", "--target-dir", "target"])
            .current_dir(&source))?;
        fs_err::rename(source.join("target/debug/raylift"), &binary)?;
        fs_err::remove_dir_all(source)?;
    }
    Ok(binary)
}

/// This checkout, built with a higher version.
pub(crate) fn newer_build() -> Result<PathBuf> {
    let own = build(Profile::Test)?;
    let (source, kept) = (
        own.with_file_name("newer-source"),
        own.with_file_name("raylift-newer"),
    );
    // Times are kept, so that a second build does only what has changed.
    let copy = r#"rsync -a --delete --exclude /target --exclude /.git --exclude '/Cargo.*' ./ "$1" &&
        sed '0,/^version = .*/s//version = "999.0.0"/' Cargo.toml >"$1/Cargo.toml" && cp Cargo.lock "$1""#;
    run(Command::new("bash")
        .args(["-c", copy, "copy"])
        .arg(&source)
        .current_dir(checkout()))?;
    let target = own
        .ancestors()
        .nth(2)
        .context("the binary is in a target directory")?;
    // With the example, its dependencies have the features that the tests' have.
    let selection = [
        "build",
        "--workspace",
        "--bin",
        "raylift",
        "--example",
        "fake_clouds",
        "--target-dir",
    ];
    run(cargo().args(selection).arg(target).current_dir(&source))?;
    fs_err::copy(&own, &kept)?;
    // Cargo puts this checkout's own binary back.
    build(Profile::Test).map(|_| kept)
}
