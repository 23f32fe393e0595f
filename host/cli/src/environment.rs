//! What the process takes from its surroundings: variables, directories and descriptors.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_sys::{Dirs, Environment, Scope, UserScope};
use rustix::process::{Resource, Signal, getrlimit, kill_process, kill_process_group, setrlimit};

/// The most that macOS gives.
pub(crate) const DESCRIPTORS: u64 = 10_240;

/// Locks and nodes are found by the state directory, so it must have one spelling even before it exists.
fn canonical(path: &Path) -> PathBuf {
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Ok(found), ..) => found,
        (_, Some(parent), Some(name)) => canonical(parent).join(name),
        _ => path.to_owned(),
    }
}

fn dirs(variables: &BTreeMap<String, String>, home: &Path, working_dir: &Path) -> Dirs {
    let path = |name: &str| {
        variables
            .get(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let place = |name: &str, variable: &str, default: &str| match path("RAYLIFT_HOME") {
        Some(root) => working_dir
            .join(root)
            .components()
            .collect::<PathBuf>()
            .join(name),
        None => path(variable)
            .filter(|path| path.is_absolute())
            .unwrap_or_else(|| home.join(default))
            .join("raylift"),
    };
    // Not XDG_RUNTIME_DIR, which is removed at logout, and not TMPDIR, which is too long on macOS.
    let runtime = path("RAYLIFT_RUNTIME_DIR")
        .unwrap_or_else(|| format!("/tmp/raylift-{}", rustix::process::geteuid().as_raw()).into());
    Dirs {
        config: place("config", "XDG_CONFIG_HOME", ".config"),
        data: place("data", "XDG_DATA_HOME", ".local/share"),
        state: canonical(&place("state", "XDG_STATE_HOME", ".local/state")),
        cache: place("cache", "XDG_CACHE_HOME", ".cache"),
        runtime: working_dir.join(runtime),
        system_settings: working_dir
            .join(path("RAYLIFT_SYSTEM_SETTINGS").unwrap_or("/etc/raylift/settings.yaml".into())),
    }
}

pub(crate) fn environment() -> Result<Environment> {
    let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        Some((name.into_string().ok()?, value.into_string().ok()?))
    };
    let mut variables: BTreeMap<_, _> = std::env::vars_os().filter_map(text).collect();
    let program = std::env::current_exe()?;
    // In a virtual environment that is not activated, its own Ray comes after any on PATH.
    if let Some(own) = program.parent().filter(|own| own.join("ray").is_file())
        && let Some(path) = variables
            .get_mut("PATH")
            .filter(|path| !std::env::split_paths(path).any(|on| on == own))
    {
        *path += &format!(":{}", own.display());
    }
    let home = std::env::home_dir().ok_or_else(|| {
        Error::new(ErrorKind::Local, "cannot find your home directory").hint("set HOME")
    })?;
    let working_dir = std::env::current_dir().map_err(|error| {
        Error::new(
            ErrorKind::Local,
            format!("cannot find the working directory: {error}"),
        )
    })?;
    if let Some(named) = variables
        .get("RAYLIFT_SYSTEM_SETTINGS")
        .filter(|path| !path.is_empty() && !Path::new(path).exists())
    {
        return Err(Error::new(
            ErrorKind::Usage,
            format!("RAYLIFT_SYSTEM_SETTINGS names `{named}`, which does not exist"),
        ));
    }
    Ok(Environment {
        user: user_name(&variables),
        hostname: rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned(),
        dirs: dirs(&variables, &home, &working_dir),
        program,
        scope: Scope::User(Arc::new(UserScope {
            variables,
            home,
            working_dir,
        })),
    })
}

/// The same with or without USER set, since it tells whose a cluster is.
fn user_name(variables: &BTreeMap<String, String>) -> String {
    let uid = rustix::process::geteuid().as_raw().to_string();
    let accounts = std::fs::read_to_string("/etc/passwd").unwrap_or_default();
    let listed = accounts
        .lines()
        .find(|line| line.split(':').nth(2) == Some(&uid))
        .and_then(|line| line.split(':').next());
    listed
        .map(str::to_owned)
        .or_else(|| variables.get("USER").cloned())
        .unwrap_or(uid)
}

#[allow(unsafe_code)]
pub(crate) fn inherited(descriptor: i32) -> Result<File> {
    let closed = || {
        Error::new(
            ErrorKind::Usage,
            format!("descriptor {descriptor} is not open"),
        )
    };
    Path::new(&format!("/dev/fd/{descriptor}"))
        .symlink_metadata()
        .map_err(|_| closed())?;
    // SAFETY: it is open, it was inherited, and nothing in this process closes it.
    let inherited = unsafe { BorrowedFd::borrow_raw(descriptor) };
    if descriptor > 2 {
        rustix::io::fcntl_setfd(inherited, rustix::io::FdFlags::CLOEXEC).map_err(|_| closed())?;
    }
    Ok(inherited.try_clone_to_owned()?.into())
}

/// Ends this process and its commands once the descriptor ends.
pub(crate) fn end_with(descriptor: i32) -> Result<()> {
    let mut parent_pipe = inherited(descriptor)?;
    std::thread::spawn(move || {
        let _ = std::io::copy(&mut parent_pipe, &mut std::io::sink());
        // Where it leads no group, it has none to signal.
        let own = rustix::process::getpid();
        kill_process_group(own, Signal::TERM).or_else(|_| kill_process(own, Signal::TERM))
    });
    Ok(())
}

/// Each host takes several descriptors. Where the limit stays, the error names the cause.
pub(crate) fn raise_descriptor_limit(wanted: u64) {
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < wanted) {
        let current = Some(limit.maximum.unwrap_or(u64::MAX).min(wanted));
        let _ = setrlimit(
            Resource::Nofile,
            rustix::process::Rlimit { current, ..limit },
        );
    }
}
