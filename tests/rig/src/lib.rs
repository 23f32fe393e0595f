//! Private namespaces, SSH hosts and users, for tests and benchmarks.
//!
//! Ray probes public and metadata addresses by itself, and `ray stop` kills by name. So whatever
//! runs Ray does so in network, PID and mount namespaces that have no route out.

#![allow(clippy::print_stderr, reason = "a skipped test says so")]

mod anyscale;
mod aws;
mod google;
mod hosts;
mod kubernetes;
mod link;
mod registry;
mod server;
mod slurm;
mod spark;
mod stand_in;
mod user;

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

pub use anyscale::Anyscale;
pub use aws::Aws;
pub use google::Google;
pub use hosts::{Host, Hosts};
pub use kubernetes::Kubernetes;
pub use link::{SlowLink, bytes_sent};
pub use registry::Registry;
pub use server::{Server, Tenant};
pub use slurm::Slurm;
pub use spark::Spark;
pub use stand_in::{Dialogue, StandIn};
pub use user::{Outcome, User};

const INSIDE: &str = "RAYLIFT_RIG_INSIDE";
/// Names a file to which each skipped test adds a line with what it needs.
pub const SKIPPED_FILE: &str = "RAYLIFT_TEST_SKIPPED";

/// What a test needs beyond the binary.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Need {
    /// It is slow, and runs only under `cargo xtask test --full`.
    Full,
    Ray,
    Namespaces,
    /// Root, sshd and rsync.
    Hosts,
    Program(&'static str),
    /// A variable that `cargo xtask test` sets.
    Variable(&'static str),
    /// A directory of `../shared`, which is not part of the repository. Even CI may lack it.
    Shared(&'static str),
}

pub fn checkout() -> PathBuf {
    // Read at run time, since a target directory may be shared between checkouts.
    let package = std::env::var_os("CARGO_MANIFEST_DIR").expect("cargo sets CARGO_MANIFEST_DIR");
    Path::new(&package)
        .ancestors()
        .find(|directory| directory.join("wit").is_dir())
        .expect("the package is in the checkout")
        .to_owned()
}

pub fn which(program: &str) -> Option<PathBuf> {
    let path = format!(
        "{}:/usr/sbin:/sbin",
        std::env::var("PATH").unwrap_or_default()
    );
    std::env::split_paths(&path)
        .map(|directory| directory.join(program))
        .find(|path| path.is_file())
}

/// The virtual environment that holds Ray.
pub fn ray_venv() -> Option<PathBuf> {
    std::env::var_os("RAYLIFT_TEST_RAY")
        .map(PathBuf::from)
        .or_else(|| {
            Some(
                which("ray")?
                    .canonicalize()
                    .ok()?
                    .parent()?
                    .parent()?
                    .to_owned(),
            )
        })
}

pub fn is_isolated() -> bool {
    std::env::var_os(INSIDE).is_some()
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn unshare(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("unshare");
    command
        .args((!is_root()).then_some("--map-root-user"))
        .args([
            "--net",
            "--pid",
            "--mount",
            "--uts",
            "--fork",
            "--kill-child",
            "--mount-proc",
        ]);
    command
        .args(["bash", "-c", include_str!("isolate.sh"), "isolate"])
        .arg(program)
        .env(INSIDE, if is_root() { "root" } else { "user" });
    // These stay in sight where they are under /tmp, which is replaced.
    let own = std::env::current_exe().ok().and_then(|exe| {
        Some(
            exe.ancestors()
                .find(|path| path.join("CACHEDIR.TAG").exists())?
                .to_owned(),
        )
    });
    let kept = [
        Some(checkout()),
        Some(checkout().join("../shared")),
        ray_venv(),
        own,
    ]
    .into_iter()
    .flatten()
    .filter_map(|path| path.canonicalize().ok());
    command.env(
        "RAYLIFT_RIG_KEEP",
        std::env::join_paths(kept).expect("no path has a colon"),
    );
    command
}

/// A command that runs in namespaces of its own, where this machine allows them.
pub fn isolate(program: impl AsRef<OsStr>) -> Option<Command> {
    static ALLOWED: OnceLock<bool> = OnceLock::new();
    ALLOWED
        .get_or_init(|| {
            unshare("true")
                .output()
                .is_ok_and(|output| output.status.success())
        })
        .then(|| unshare(program))
}

/// What is missing for a need, if anything.
pub fn missing(need: Need) -> Option<String> {
    let program = |name: &str| which(name).is_none().then(|| format!("`{name}`"));
    match need {
        Need::Full => None,
        Need::Ray => ray_venv()
            .is_none()
            .then(|| "Ray (run the tests with `cargo xtask test`)".into()),
        Need::Namespaces => {
            (!is_isolated() && isolate("true").is_none()).then(|| "private namespaces".into())
        }
        Need::Hosts if !is_root() || std::env::var(INSIDE).is_ok_and(|kind| kind == "user") => {
            Some("root, for sshd in private namespaces".into())
        }
        Need::Hosts => missing(Need::Namespaces).or_else(|| {
            ["sshd", "ssh", "rsync", "ip", "nsenter", "pgrep"]
                .into_iter()
                .find_map(program)
        }),
        Need::Program(name) => program(name),
        Need::Shared(path) => {
            (!checkout().join("../shared").join(path).is_dir()).then(|| format!("../shared/{path}"))
        }
        Need::Variable(name) => std::env::var_os(name)
            .is_none()
            .then(|| format!("the tool that `cargo xtask test` installs for {name}")),
    }
}

fn test_name() -> String {
    std::thread::current()
        .name()
        .expect("a test's thread has its name")
        .to_owned()
}

/// Written past the test harness, which hides the output of a test that passes.
pub fn skip(why: &str) {
    let _ = writeln!(std::io::stderr(), "SKIPPED {}: it needs {why}", test_name());
    let append = |path| std::fs::File::options().append(true).open(path).ok();
    if let Some(mut file) = std::env::var_os(SKIPPED_FILE).and_then(append) {
        file.write_all(format!("{why}\n").as_bytes()).unwrap();
    }
}

pub fn is_skipped_as_slow(needs: &[Need]) -> bool {
    needs.contains(&Need::Full) && std::env::var_os("RAYLIFT_TEST_FULL").is_none()
}

/// Runs a test's body in namespaces of its own, by running that one test again inside them.
pub fn test(needs: &[Need], body: impl FnOnce()) {
    if is_isolated() {
        return body();
    }
    if is_skipped_as_slow(needs) {
        return skip("`cargo xtask test --full`");
    }
    if let Some(what) = needs
        .iter()
        .filter(|need| matches!(need, Need::Shared(_)))
        .find_map(|need| missing(*need))
    {
        return skip(&what);
    }
    let in_ci = std::env::var("CI").is_ok_and(|value| value == "true");
    if let Some(what) = needs
        .iter()
        .chain(in_ci.then_some(&Need::Namespaces))
        .find_map(|need| missing(*need))
    {
        assert!(!in_ci, "CI lacks {what}");
        return skip(&what);
    }
    let Some(mut inner) = isolate(std::env::current_exe().unwrap()) else {
        return body();
    };
    let output = inner
        .args(["--exact", &test_name(), "--nocapture"])
        .output()
        .unwrap();
    let (stdout, stderr) = (
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
    eprintln!("{stdout}{stderr}");
    assert!(
        output.status.success() && stdout.contains("1 passed"),
        "the test failed in its namespaces"
    );
}

/// Waits for something that happens by itself. The limit only ends a hang.
#[track_caller]
pub fn until(what: &str, mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(180);
    while !done() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The output of a bash script that must succeed.
#[track_caller]
pub fn sh(script: &str) -> String {
    Outcome::of(Command::new("bash").args(["-c", script]))
        .ok()
        .stdout
}

pub fn signal(pid: u32, name: &str) {
    sh(&format!("kill -{name} {pid}"));
}
