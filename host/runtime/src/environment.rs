//! All that the library knows of the user and this computer.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::process::Stdio;

use raylift_core::hash::sha256_hex;
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use crate::{Error, ErrorKind, Result, files, os};

#[derive(Clone)]
pub struct Environment {
    pub variables: BTreeMap<String, String>,
    pub home: PathBuf,
    pub working_dir: PathBuf,
    pub user: String,
    pub hostname: String,
    pub dirs: Dirs,
    /// A program that calls [`supervise`](crate::supervise) when its argument is
    /// [`SUPERVISE`](crate::SUPERVISE), and [`control`](crate::control) when it is
    /// [`CONTROL`](crate::CONTROL), and likewise [`compile`](crate::compile). It is also what is sent to a head.
    pub program: PathBuf,
    /// It is a tenant's, so no typed path names a file here.
    pub confined: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Dirs {
    /// Settings and secrets.
    pub config: PathBuf,
    /// Installed plugins.
    pub data: PathBuf,
    /// The database, logs and pinned host keys.
    pub state: PathBuf,
    pub cache: PathBuf,
    /// Sockets, locks and the nodes on this computer. It must be short, and on a local disk.
    pub runtime: PathBuf,
    /// The organisation's settings file.
    pub system_settings: PathBuf,
}

impl Environment {
    pub(crate) fn variable(&self, name: &str) -> Option<String> {
        self.variables.get(name).cloned()
    }

    pub(crate) fn which(&self, program: &str) -> Option<PathBuf> {
        let runnable = |path: &PathBuf| {
            path.metadata().is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
        };
        std::env::split_paths(self.variables.get("PATH")?)
            .map(|directory| self.working_dir.join(directory).join(program))
            .find(runnable)
    }

    /// A command with these variables and no input, which does not outlive its handle or raylift.
    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.lasting_command(program);
        os::end_with_parent(command.kill_on_drop(true));
        command
    }

    pub(crate) fn lasting_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(&self.variables).stdin(Stdio::null());
        command
    }

    /// A path as the user typed it, with `~` expanded.
    pub(crate) fn resolve(&self, typed: &str) -> PathBuf {
        if self.confined {
            return self.home.join(raylift_core::names::slug(typed, 80));
        }
        match typed.strip_prefix("~/").or((typed == "~").then_some("")) {
            Some(rest) => self.home.join(rest),
            None => self.working_dir.join(typed),
        }
    }

    /// A short path in the runtime directory that belongs to this state directory and `key`.
    pub(crate) fn runtime_path(&self, key: &str, length: usize) -> PathBuf {
        self.dirs.runtime.join(&sha256_hex(format!("{}\n{key}", self.dirs.state.display()))[..length])
    }

    /// The runtime directory is in a place where anyone could have made it first.
    pub(crate) fn check_runtime_dir(&self) -> Result<()> {
        files::private_dir(&self.dirs.runtime)?;
        let found = fs_err::symlink_metadata(&self.dirs.runtime)?;
        if found.is_dir() && found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o022 == 0 {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Local, format!("`{}` is not a directory of your own", self.dirs.runtime.display()))
            .hint("remove it, or set RAYLIFT_RUNTIME_DIR to another short path"))
    }
}
