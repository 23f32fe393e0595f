//! All that the libraries know of whom they work for.
//!
//! Local files, variables and programs are reached only through a [`UserScope`]. A tenant of a server has none, so
//! code that forgets about tenants does not compile, and cannot end up trusting one.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::hash::sha256_hex;
use raylift_core::tenancy::Policy;
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use crate::cipher::Cipher;
use crate::{files, lock, os};

/// The most that is taken of one reply of a tenant's Ray, or of one node's log.
const MAX_TENANT_BYTES: usize = 8 << 20;

#[derive(Clone)]
pub struct Environment {
    pub user: String,
    pub hostname: String,
    pub dirs: Dirs,
    /// The raylift binary. It is run as a supervisor, a controller and a compiler, and is what is sent to a head.
    pub program: PathBuf,
    pub scope: Scope,
}

#[derive(Clone)]
pub enum Scope {
    User(Arc<UserScope>),
    Tenant(Arc<TenantScope>),
}

/// A person at their own machine, who is trusted with all that their account can do.
pub struct UserScope {
    pub variables: BTreeMap<String, String>,
    pub home: PathBuf,
    pub working_dir: PathBuf,
}

/// A tenant of a server.
pub struct TenantScope {
    /// It has no `-`, which separates it from a cluster's name on a platform.
    pub name: String,
    pub cipher: Cipher,
    policy: Mutex<Arc<Policy>>,
    /// The operator's `PATH`, in which each [`Tool`] is found.
    tool_path: Option<String>,
    google_oauth_url: Option<String>,
}

/// The programs that raylift runs for anyone.
#[derive(Clone, Copy)]
pub enum Tool {
    Ssh,
    SshKeygen,
    Rsync,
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
    /// Sockets, locks and the nodes on this machine. It must be short, and on a local disk.
    pub runtime: PathBuf,
    /// The organisation's settings file.
    pub system_settings: PathBuf,
}

/// A command with no input, which does not outlive its handle or raylift.
fn bound_to_parent(mut command: Command) -> Command {
    os::end_with_parent(command.kill_on_drop(true));
    command
}

impl UserScope {
    pub fn variable(&self, name: &str) -> Option<String> {
        self.variables.get(name).cloned()
    }

    pub fn which(&self, program: &str) -> Option<PathBuf> {
        which::which_in(program, self.variables.get("PATH"), &self.working_dir).ok()
    }

    /// A command with the user's variables, which ends with raylift.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        bound_to_parent(self.lasting_command(program))
    }

    pub fn lasting_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .envs(&self.variables)
            .stdin(Stdio::null());
        command
    }

    /// A path as the user typed it, with `~` expanded.
    pub fn resolve(&self, typed: &str) -> PathBuf {
        match typed.strip_prefix("~/").or((typed == "~").then_some("")) {
            Some(rest) => self.home.join(rest),
            None => self.working_dir.join(typed),
        }
    }
}

const GOOGLE_OAUTH_URL: &str = "RAYLIFT_GOOGLE_OAUTH_URL";

impl TenantScope {
    /// It takes two of the operator's variables. Neither is a credential, and no file or plugin can read them.
    pub fn new(name: &str, cipher: Cipher, policy: Policy, operator: &UserScope) -> Self {
        Self {
            name: name.to_owned(),
            cipher,
            policy: Mutex::new(Arc::new(policy)),
            tool_path: operator.variable("PATH"),
            google_oauth_url: operator.variable(GOOGLE_OAUTH_URL),
        }
    }

    pub fn policy(&self) -> Arc<Policy> {
        lock(&self.policy).clone()
    }

    /// Returns the previous policy.
    pub fn set_policy(&self, policy: Policy) -> Arc<Policy> {
        std::mem::replace(&mut *lock(&self.policy), Arc::new(policy))
    }
}

impl Environment {
    /// The connection to local files, variables and programs. It fails for a tenant.
    pub fn local(&self) -> Result<&Arc<UserScope>> {
        match &self.scope {
            Scope::User(user) => Ok(user),
            Scope::Tenant(_) => Err(Error::new(
                ErrorKind::Denied,
                "a server reads no file of its own and runs no program for a tenant",
            )),
        }
    }

    pub fn tenant(&self) -> Option<&Arc<TenantScope>> {
        match &self.scope {
            Scope::User(_) => None,
            Scope::Tenant(tenant) => Some(tenant),
        }
    }

    /// One of the user's variables. A tenant has none.
    pub fn variable(&self, name: &str) -> Option<String> {
        self.local().ok()?.variable(name)
    }

    /// A user's policy has no limits.
    pub fn policy(&self) -> Arc<Policy> {
        self.tenant()
            .map(|tenant| tenant.policy())
            .unwrap_or_default()
    }

    pub fn tool(&self, tool: Tool) -> Command {
        let program = match tool {
            Tool::Ssh => "ssh",
            Tool::SshKeygen => "ssh-keygen",
            Tool::Rsync => "rsync",
        };
        match &self.scope {
            Scope::User(user) => user.command(program),
            Scope::Tenant(tenant) => {
                let mut command = Command::new(program);
                command
                    .env_clear()
                    .envs(tenant.tool_path.iter().map(|path| ("PATH", path)))
                    .stdin(Stdio::null());
                bound_to_parent(command)
            }
        }
    }

    /// Where Google's tokens come from, if that is not Google.
    pub fn google_oauth_url(&self) -> Option<String> {
        match &self.scope {
            Scope::User(user) => user.variable(GOOGLE_OAUTH_URL),
            Scope::Tenant(tenant) => tenant.google_oauth_url.clone(),
        }
    }

    /// A cluster's name on its platform. Two tenants may share an account, and a cluster's name.
    pub fn platform_name(&self, cluster: &str) -> String {
        self.tenant().map_or(cluster.to_owned(), |tenant| {
            format!("{}-{cluster}", tenant.name)
        })
    }

    /// A tenant's mounted files, each in a directory that is named for its digest.
    pub fn uploads(&self) -> PathBuf {
        self.dirs.data.join("uploads")
    }

    /// How much of a host's or of Ray's output is taken, where a user's limit is `usual`.
    pub fn byte_limit(&self, usual: usize) -> usize {
        match self.scope {
            Scope::User(_) => usual,
            Scope::Tenant(_) => usual.min(MAX_TENANT_BYTES),
        }
    }

    /// A short path in the runtime directory that belongs to this state directory and `key`.
    pub fn runtime_path(&self, key: &str, length: usize) -> PathBuf {
        self.dirs
            .runtime
            .join(&sha256_hex(format!("{}\n{key}", self.dirs.state.display()))[..length])
    }

    /// The runtime directory is in a place where anyone could have made it first.
    pub fn check_runtime_dir(&self) -> Result<()> {
        files::private_dir(&self.dirs.runtime)?;
        let found = fs_err::symlink_metadata(&self.dirs.runtime)?;
        if found.is_dir()
            && found.uid() == rustix::process::geteuid().as_raw()
            && found.mode() & 0o022 == 0
        {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Local,
            format!(
                "`{}` is not a directory of your own",
                self.dirs.runtime.display()
            ),
        )
        .hint("remove it, or set RAYLIFT_RUNTIME_DIR to another short path"))
    }
}

/// The error for a program that could not be started.
pub fn not_run(program: &str, error: &std::io::Error) -> Error {
    let failure = Error::new(ErrorKind::Local, format!("cannot run `{program}`: {error}"));
    match error.kind() {
        std::io::ErrorKind::NotFound => {
            failure.hint(format!("install `{program}` on this machine"))
        }
        _ => failure,
    }
}
