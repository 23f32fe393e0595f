//! What a release is made of, and installing it as users do.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use raylift_rig::{checkout, isolate};

use crate::tools::{self, run};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const IS_LINUX: bool = cfg!(target_os = "linux");
const ACTIONLINT: &str = "actionlint=1.7.12";

/// Lints the release workflow.
pub(crate) fn lint_workflow() -> Result<()> {
    run(tools::conda_program(ACTIONLINT)?.arg(".github/workflows/release.yml"))
}

fn the_one(directory: &Path, suffix: &str) -> Result<PathBuf> {
    let mut paths = fs_err::read_dir(directory)?
        .flatten()
        .map(|entry| entry.path());
    paths
        .find(|path| path.to_string_lossy().ends_with(suffix))
        .with_context(|| format!("no `{suffix}` was made"))
}

fn fresh(directory: PathBuf) -> Result<PathBuf> {
    if directory.exists() {
        fs_err::remove_dir_all(&directory)?;
    }
    fs_err::create_dir_all(&directory)?;
    Ok(directory)
}

fn packagers() -> Result<PathBuf> {
    Ok(tools::python_tools(&tools::PACKAGERS)?.join("bin"))
}

fn maturin(action: &str, out: &Path) -> Result<Command> {
    let bin = packagers()?;
    let mut command = tools::outside_cargo(bin.join("maturin"));
    // It finds zig through the first Python on PATH.
    command.env(
        "PATH",
        format!("{}:{}", bin.display(), std::env::var("PATH")?),
    );
    command
        .arg(action)
        .arg("--out")
        .arg(out)
        .current_dir(checkout());
    Ok(command)
}

fn wheel(out: &Path, carried: &[&str]) -> Result<PathBuf> {
    // What is there when maturin runs is installed beside the binary.
    let data = checkout().join("raylift.data");
    let mut build = maturin("build", out)?;
    build.arg("--release").args(if IS_LINUX {
        &["--zig", "--compatibility", "manylinux2014"][..]
    } else {
        &[]
    });
    let built = (|| {
        for binary in carried.iter().map(Path::new) {
            let copy = data
                .join("scripts")
                .join(binary.file_name().unwrap_or_default());
            fs_err::create_dir_all(data.join("scripts"))?;
            fs_err::copy(binary, &copy)?;
            fs_err::set_permissions(copy, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
        }
        run(&mut build)
    })();
    if data.exists() {
        fs_err::remove_dir_all(data)?;
    }
    built.and_then(|()| the_one(out, ".whl"))
}

/// The wheel's own binaries, with completions and manual pages, as they lie under a prefix.
fn archive(out: &Path, wheel: &Path) -> Result<()> {
    let name = format!(
        "raylift-{VERSION}-{}-{}",
        std::env::consts::OS,
        std::env::consts::ARCH
    );
    let scratch = tempfile::tempdir()?;
    let (root, installed) = (scratch.path().join(&name), scratch.path().join("installed"));
    run(tools::pip_install(packagers()?.join("python"))
        .arg("--target")
        .arg(&installed)
        .arg(wheel))?;
    fs_err::create_dir(&root)?;
    fs_err::rename(installed.join("bin"), root.join("bin"))?;
    let raylift = || Command::new(root.join("bin/raylift"));
    run(raylift().arg("man").arg(root.join("share/man/man1")))?;
    for (words, path) in [
        ("completions bash", "bash-completion/completions/raylift"),
        ("completions zsh", "zsh/site-functions/_raylift"),
        ("completions fish", "fish/vendor_completions.d/raylift.fish"),
    ] {
        let path = root.join("share").join(path);
        fs_err::create_dir_all(path.parent().unwrap_or(&root))?;
        run(raylift()
            .args(words.split(' '))
            .stdout(fs_err::File::create(path)?.into_parts().0))?;
    }
    for file in ["LICENSE", "README.md", "docs/cluster.schema.json"].map(Path::new) {
        fs_err::copy(
            checkout().join(file),
            root.join(file.file_name().unwrap_or_default()),
        )?;
    }
    run(Command::new("tar")
        .arg("-czf")
        .arg(out.join(format!("{name}.tar.gz")))
        .arg("-C")
        .arg(scratch.path())
        .arg(name))
}

/// `carried` are Linux builds for a macOS package, each named `raylift-linux-ARCH`.
pub(crate) fn dist(carried: &[&str]) -> Result<()> {
    for path in carried {
        let is_named = ["x86_64", "aarch64"]
            .iter()
            .any(|arch| Path::new(path).ends_with(format!("raylift-linux-{arch}")));
        ensure!(
            is_named,
            "`{path}` must be named raylift-linux-x86_64 or raylift-linux-aarch64"
        );
    }
    tools::wasm_compiler()?;
    let out = fresh(checkout().join("dist"))?;
    archive(&out, &wheel(&out, carried)?)?;
    run(&mut maturin("sdist", &out)?)?;
    fs_err::read_dir(&out)?
        .flatten()
        .for_each(|entry| println!("{}", entry.path().display()));
    Ok(())
}

/// Runs a program as a new user with nothing but this environment, and with no route out where that can be had.
fn as_user(venv: &Path, program: &str, args: &[&str]) -> Result<String> {
    let (home, program) = (
        fresh(venv.with_file_name("home"))?,
        venv.join("bin").join(program),
    );
    let mut command = isolate("env").unwrap_or_else(|| Command::new("env"));
    command
        .args(["-i", "PATH=/usr/bin:/bin"])
        .arg(format!("HOME={}", home.display()))
        .arg(&program)
        .args(args);
    let output = command
        .current_dir(home)
        .stderr(std::process::Stdio::inherit())
        .output()?;
    let said = String::from_utf8(output.stdout)?;
    ensure!(
        output.status.success(),
        "`{}` failed:\n{said}",
        program.display()
    );
    Ok(said)
}

fn main_job(way: &str, said: Result<String>) -> Result<()> {
    let said = said?;
    ensure!(
        said.contains("tasks reported from 3 nodes"),
        "{way}: the job said:\n{said}"
    );
    println!("ok: the main job runs from {way}");
    Ok(())
}

/// The binary loads a plugin with glibc 2.17 in place of this computer's.
fn on_old_glibc(binary: &Path) -> Result<()> {
    let sysroot =
        tools::conda_package("sysroot_linux-64=2.17")?.join("x86_64-conda-linux-gnu/sysroot/lib64");
    let mut command = Command::new(sysroot.join("ld-2.17.so"));
    command
        .arg("--library-path")
        .arg(&sysroot)
        .arg(binary)
        .arg("validate");
    run(command
        .arg(checkout().join("examples/onprem.yaml"))
        .env("RAYLIFT_HOME", tempfile::tempdir()?.path()))?;
    println!("ok: it runs on glibc 2.17");
    Ok(())
}

/// Installs what `dist` has made, and the last commit, each into a new environment.
pub(crate) fn check() -> Result<()> {
    let (out, url) = (
        checkout().join("dist"),
        format!("file://{}", checkout().display()),
    );
    // Not under /tmp, which the namespaces replace.
    let place = raylift_pack::toolchain::cache_dir().join("dist-check");
    let (venv, wheels) = (place.join("venv"), tools::ray_wheels()?);
    let pip = || tools::pip_install(venv.join("bin/python"));
    let new_environment = || {
        run(Command::new("python3")
            .args(["-m", "venv"])
            .arg(fresh(venv.clone())?))?;
        run(pip()
            .args(["--no-index", "--no-compile", "ray[default]", "--find-links"])
            .arg(&wheels))
    };
    let from_python = format!(
        "import raylift; assert open(raylift.__path__[0] + '/py.typed')\n\
         with raylift.Cluster({{'provider': {{'type': 'localhost'}}, 'min_workers': 2}}) as cluster:\n\
         \tcluster.exec(['python', '-c', {:?}])",
        include_str!("../../examples/where.py")
    );

    new_environment()?;
    run(pip().arg("--no-index").arg(the_one(&out, ".whl")?))?;
    main_job("the wheel", as_user(&venv, "raylift", &["demo"]))?;
    main_job(
        "the wheel's Python package",
        as_user(&venv, "python", &["-c", &from_python]),
    )?;
    if IS_LINUX && cfg!(target_arch = "x86_64") {
        on_old_glibc(&venv.join("bin/raylift"))?;
    }
    let sdist = out
        .join(format!("raylift-{VERSION}.tar.gz"))
        .display()
        .to_string();
    // An archive's files have an old date, so cargo would take any earlier build for current.
    let target = fresh(place.join("target"))?;
    for source in [sdist, format!("git+{url}")] {
        new_environment()?;
        run(pip()
            .args(["--no-cache-dir", &source])
            .env("CARGO_TARGET_DIR", &target))?;
        main_job(
            &format!("pip install {source}"),
            as_user(&venv, "python", &["-c", &from_python]),
        )?;
    }
    new_environment()?;
    run(tools::cargo()
        .args([
            "install", "--quiet", "--locked", "--git", &url, "raylift", "--root",
        ])
        .arg(&venv)
        .env("CARGO_TARGET_DIR", &target))?;
    main_job("cargo install --git", as_user(&venv, "raylift", &["demo"]))?;
    Ok(fs_err::remove_dir_all(place)?)
}
