//! Everything that the command takes from its surroundings.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, IsTerminal, Write};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use raylift_core::shell::quote;
use raylift_runtime::cluster::{Confirm, Question};
use raylift_runtime::{Dirs, Environment, Error, ErrorKind, Launcher, Result};
use rustix::process::{Resource, Signal, getrlimit, kill_process, kill_process_group, setrlimit};

use crate::client::Client;
use crate::progress::Progress;
use crate::{Global, LogColor};

/// The most that macOS gives.
pub(crate) const DESCRIPTORS: u64 = 10_240;

pub(crate) static BUILTINS: &[&[u8]] = include!(concat!(env!("OUT_DIR"), "/builtins.rs"));

#[derive(Clone)]
pub(crate) struct Context {
    pub(crate) launcher: Launcher,
    pub(crate) progress: Arc<Progress>,
    pub(crate) json: bool,
    pub(crate) quiet_failure: bool,
    /// Where the user is logged in, or why that cannot be read.
    server: Result<Option<Client>>,
}

/// Locks and nodes are found by the state directory, so it must have one spelling even before it exists.
fn canonical(path: &Path) -> PathBuf {
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Ok(found), ..) => found,
        (_, Some(parent), Some(name)) => canonical(parent).join(name),
        _ => path.to_owned(),
    }
}

fn dirs(variables: &BTreeMap<String, String>, home: &Path, working_dir: &Path) -> Dirs {
    let path = |name: &str| variables.get(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let place = |name: &str, variable: &str, default: &str| match path("RAYLIFT_HOME") {
        Some(root) => working_dir.join(root).components().collect::<PathBuf>().join(name),
        None => path(variable).filter(|path| path.is_absolute()).unwrap_or_else(|| home.join(default)).join("raylift"),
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
        && let Some(path) = variables.get_mut("PATH").filter(|path| !std::env::split_paths(path).any(|on| on == own))
    {
        *path += &format!(":{}", own.display());
    }
    let home = std::env::home_dir()
        .ok_or_else(|| Error::new(ErrorKind::Local, "cannot find your home directory").hint("set HOME"))?;
    let working_dir = std::env::current_dir()
        .map_err(|error| Error::new(ErrorKind::Local, format!("cannot find the working directory: {error}")))?;
    if let Some(named) =
        variables.get("RAYLIFT_SYSTEM_SETTINGS").filter(|path| !path.is_empty() && !Path::new(path).exists())
    {
        return Err(Error::new(
            ErrorKind::Usage,
            format!("RAYLIFT_SYSTEM_SETTINGS names `{named}`, which does not exist"),
        ));
    }
    Ok(Environment {
        user: user_name(&variables),
        hostname: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        dirs: dirs(&variables, &home, &working_dir),
        confined: false,
        program,
        variables,
        home,
        working_dir,
    })
}

/// The same with or without USER set, since it tells whose a cluster is.
fn user_name(variables: &BTreeMap<String, String>) -> String {
    let uid = rustix::process::geteuid().as_raw().to_string();
    let accounts = std::fs::read_to_string("/etc/passwd").unwrap_or_default();
    let listed =
        accounts.lines().find(|line| line.split(':').nth(2) == Some(&uid)).and_then(|line| line.split(':').next());
    listed.map(str::to_owned).or_else(|| variables.get("USER").cloned()).unwrap_or(uid)
}

#[allow(unsafe_code)]
fn inherited(descriptor: i32) -> Result<File> {
    let closed = || Error::new(ErrorKind::Usage, format!("descriptor {descriptor} is not open"));
    Path::new(&format!("/dev/fd/{descriptor}")).symlink_metadata().map_err(|_| closed())?;
    // SAFETY: it is open, it was inherited, and nothing in this process closes it.
    let inherited = unsafe { BorrowedFd::borrow_raw(descriptor) };
    if descriptor > 2 {
        rustix::io::fcntl_setfd(inherited, rustix::io::FdFlags::CLOEXEC).map_err(|_| closed())?;
    }
    Ok(inherited.try_clone_to_owned()?.into())
}

/// Ends this process and its commands once the descriptor ends.
pub(crate) fn end_with(descriptor: i32) -> Result<()> {
    let mut leash = inherited(descriptor)?;
    std::thread::spawn(move || {
        let _ = std::io::copy(&mut leash, &mut std::io::sink());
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
        let _ = setrlimit(Resource::Nofile, rustix::process::Rlimit { current, ..limit });
    }
}

impl Context {
    pub(crate) fn new(global: &Global, events: Option<File>) -> Result<Self> {
        if global.log_color != LogColor::Auto {
            console::set_colors_enabled(global.log_color == LogColor::True);
            console::set_colors_enabled_stderr(global.log_color == LogColor::True);
        }
        if global.verbose > 1 {
            use tracing_subscriber::prelude::*;
            let own = tracing_subscriber::filter::Targets::new().with_target("raylift_runtime", tracing::Level::DEBUG);
            tracing_subscriber::fmt()
                .with_max_level(tracing::Level::DEBUG)
                .with_writer(std::io::stderr)
                .finish()
                .with(own)
                .init();
        }
        raise_descriptor_limit(DESCRIPTORS);
        let progress = Arc::new(Progress::new(global, events));
        let sink = progress.clone();
        let launcher = Launcher::new(environment()?, BUILTINS, Box::new(move |event| sink.show(event)))?;
        let server = if global.no_server { Ok(None) } else { Client::find(&launcher, global.tenant.clone()) };
        Ok(Self { launcher, progress, json: global.json, quiet_failure: global.quiet_failure, server })
    }

    /// None for a user who works from this computer.
    pub(crate) fn server(&self) -> Result<Option<&Client>> {
        self.server.as_ref().map(Option::as_ref).map_err(Error::clone)
    }

    pub(crate) fn require_server(&self) -> Result<&Client> {
        self.server()?.ok_or_else(|| {
            Error::new(ErrorKind::Usage, "this command is for a server").hint("run `raylift login URL` first")
        })
    }

    /// Fails for a user who is logged in, and would take this computer for the server.
    pub(crate) fn require_no_server(&self, what: &str) -> Result<()> {
        let Some(server) = self.server()? else { return Ok(()) };
        let message = format!("{what} does not work through a server, and you are logged in to `{}`", server.url());
        Err(Error::new(ErrorKind::Usage, message).hint("add `--no-server` to work from this computer"))
    }

    /// Opened before anything else is, which could take the same number.
    pub(crate) fn events(global: &Global) -> Result<Option<File>> {
        global.events_fd.map(inherited).transpose()
    }

    /// How to ask the user, unless the answer is yes already.
    pub(crate) fn confirm(&self, yes: bool) -> Option<Confirm> {
        (!yes).then(|| self.asker("-y"))
    }

    /// Goes on only with the user's leave, which `flag` has `given` or a question gets.
    pub(crate) fn require(&self, given: bool, question: &str, flag: &'static str) -> Result<()> {
        if given || self.asker(flag)(&Question::new(question, []))? {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::Cancelled, "cancelled"))
        }
    }

    pub(crate) fn can_ask(&self) -> bool {
        std::io::stdin().is_terminal()
    }

    fn asker(&self, flag: &'static str) -> Confirm {
        let progress = self.progress.clone();
        let ask = move |Question { text: question, .. }: &Question| {
            if !std::io::stdin().is_terminal() {
                return Err(Error::new(ErrorKind::Usage, format!("there is no terminal on which to ask: {question}"))
                    .hint(format!("pass `{flag}` to say yes")));
            }
            progress.time("waiting for your answer");
            progress.suspend(|| {
                write!(std::io::stderr(), "{} [y/N] ", console::style(question).for_stderr().bold())?;
                let answer = std::io::stdin().lock().lines().next().transpose()?.unwrap_or_default();
                progress.time("going on");
                Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
            })
        };
        Arc::new(ask)
    }

    /// This program as the user can type it.
    pub(crate) fn program(&self) -> String {
        let env = &self.launcher.env;
        let on_path = env.variables.get("PATH").and_then(|path| {
            std::env::split_paths(path).find_map(|directory| directory.join("raylift").canonicalize().ok())
        });
        if on_path == env.program.canonicalize().ok() {
            "raylift".into()
        } else {
            quote(&env.program.display().to_string())
        }
    }
}
