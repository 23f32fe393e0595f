//! Process trees: the nodes on this machine.
//!
//! A tree is a directory. Its processes are those that carry the directory in their environment,
//! with all their descendants, so no list of process ids can go stale.

pub mod api;
pub mod supervisor;

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::names::ClusterName;
use raylift_sys::os::{self, Process};
use raylift_sys::{Environment, UserScope, files};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep};

use self::supervisor::{SUPERVISE, SupervisorRequest};

/// How long processes get to end by themselves.
const GRACE: Duration = Duration::from_secs(1);
const KILL_TIMEOUT: Duration = Duration::from_secs(20);
/// They would lead a node to some other Ray.
const NOT_INHERITED: [&str; 5] = [
    "RAY_ADDRESS",
    "RAY_AUTH_MODE",
    "RAY_AUTH_TOKEN",
    "RAY_AUTH_TOKEN_PATH",
    os::INSTANCE_VARIABLE,
];

#[derive(Serialize, Deserialize)]
pub struct TreeCommand {
    pub program: String,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
}

pub fn is_tree_name(name: &str) -> bool {
    (1..=64).contains(&name.len())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_')
}

/// The trees of one plugin and cluster.
#[derive(Clone)]
pub struct ProcessTrees {
    user: Arc<UserScope>,
    /// raylift itself, which supervises each command.
    program: PathBuf,
    pub directory: PathBuf,
}

pub struct ListedTree {
    pub name: String,
    pub home: PathBuf,
    pub note: String,
    pub programs: Vec<String>,
    pub exit_status: Option<i32>,
    pub output: String,
}

impl ProcessTrees {
    /// None for a tenant, who may run nothing on the server.
    pub fn new(env: &Environment, plugin: &str, cluster: &ClusterName) -> Option<Self> {
        // Ray's sockets leave 32 bytes for this path.
        let directory = env.runtime_path(&format!("trees\n{plugin}\n{cluster}"), 8);
        Some(Self {
            user: env.local().ok()?.clone(),
            program: env.program.clone(),
            directory,
        })
    }

    pub fn tree(&self, name: &str) -> Result<ProcessTree> {
        if !is_tree_name(name) {
            return Err(Error::new(
                ErrorKind::Denied,
                format!("may not name a tree `{name}`"),
            ));
        }
        Ok(ProcessTree {
            user: self.user.clone(),
            program: self.program.clone(),
            directory: self.directory.join("nodes").join(name),
        })
    }

    fn names(&self) -> Result<Vec<String>> {
        let paths = files::entries(&self.directory.join("nodes"))?;
        Ok(paths
            .iter()
            .filter_map(|path| path.file_name()?.to_str())
            .filter(|name| is_tree_name(name))
            .map(str::to_owned)
            .collect())
    }

    pub fn list(&self) -> Result<Vec<ListedTree>> {
        let running = members()?;
        // A tree whose directory was swept away may still have processes.
        let nodes = self.directory.join("nodes");
        let homeless = running.iter().filter_map(|process| {
            Path::new(process.tree.as_ref()?)
                .strip_prefix(&nodes)
                .ok()?
                .to_str()
        });
        let names: std::collections::BTreeSet<_> = self
            .names()?
            .into_iter()
            .chain(homeless.map(str::to_owned))
            .collect();
        let list = |name: String| {
            let tree = self.tree(&name)?;
            let read = |file| {
                Ok::<_, Error>(
                    String::from_utf8_lossy(
                        &files::optional(fs_err::read(tree.directory.join(file)))?
                            .unwrap_or_default(),
                    )
                    .into_owned(),
                )
            };
            let output = read(supervisor::OUTPUT_FILE)?;
            let last_lines: Vec<_> = output
                .lines()
                .rev()
                .take(12)
                .map(|line| raylift_core::text::shorten(line, 300))
                .collect();
            Ok(ListedTree {
                programs: running
                    .iter()
                    .filter(|process| tree.owns(process))
                    .map(|process| process.name.clone())
                    .collect(),
                exit_status: read(supervisor::STATUS_FILE)?.parse().ok(),
                output: last_lines.into_iter().rev().collect::<Vec<_>>().join("\n"),
                note: read("note")?,
                home: tree.home(),
                name,
            })
        };
        names.into_iter().map(list).collect()
    }

    /// Removes the trees that are no node, such as a helper that `prepare` started.
    pub async fn clear(&self) -> Result<()> {
        match self.names()?.as_slice() {
            [] => Ok(()),
            names => self.remove(names).await,
        }
    }

    pub async fn remove(&self, names: &[String]) -> Result<()> {
        let trees = names
            .iter()
            .map(|name| self.tree(name))
            .collect::<Result<Vec<_>>>()?;
        end(|process| trees.iter().any(|tree| tree.owns(process))).await?;
        for tree in &trees {
            remove_directory(&tree.directory)?;
        }
        if self.names()?.is_empty() {
            remove_directory(&self.directory)
        } else {
            Ok(())
        }
    }
}

fn remove_directory(directory: &Path) -> Result<()> {
    use std::os::unix::fs::PermissionsExt;
    if files::optional(std::fs::remove_dir_all(directory)).is_err() {
        // Some tools leave read-only directories in a home.
        for entry in walkdir::WalkDir::new(directory)
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type().is_dir())
        {
            fs_err::set_permissions(entry.path(), std::fs::Permissions::from_mode(0o700))?;
        }
        fs_err::remove_dir_all(directory)?;
    }
    Ok(())
}

#[derive(Clone)]
pub struct ProcessTree {
    user: Arc<UserScope>,
    /// raylift itself, which supervises each command.
    program: PathBuf,
    directory: PathBuf,
}

impl ProcessTree {
    pub fn home(&self) -> PathBuf {
        self.directory.join("home")
    }

    fn owns(&self, process: &Process) -> bool {
        process.tree.as_deref().map(Path::new) == Some(&self.directory)
    }

    /// Makes the tree whole or not at all, and starts `job` in it.
    pub async fn plant(
        &self,
        note: &str,
        contents: &[(String, String)],
        job: Option<TreeCommand>,
    ) -> Result<()> {
        if self.directory.exists() {
            return Ok(());
        }
        let draft = self.directory.with_extension(files::random_hex::<4>());
        files::private_dir(&draft.join("home"))?;
        files::write_private(&draft.join("note"), note.as_bytes())?;
        for (path, text) in contents {
            if !Path::new(path)
                .components()
                .all(|part| matches!(part, Component::Normal(_)))
            {
                remove_directory(&draft)?;
                return Err(Error::new(
                    ErrorKind::Denied,
                    format!("may not write `{path}`, which is outside its tree"),
                ));
            }
            let path = draft.join("home").join(path);
            files::write_private(&path, text.as_bytes())?;
            if text.starts_with("#!") {
                fs_err::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
            }
        }
        fs_err::rename(&draft, &self.directory)?;
        match job {
            Some(job) => self
                .supervise(
                    &SupervisorRequest {
                        job,
                        detached: true,
                    },
                    None,
                )
                .await
                .map(drop),
            None => Ok(()),
        }
    }

    pub fn set_note(&self, note: &str) -> Result<()> {
        if !self.directory.exists() {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("`{}` is gone", self.directory.display()),
            ));
        }
        Ok(files::write_private(
            &self.directory.join("note"),
            note.as_bytes(),
        )?)
    }

    /// Makes a command part of this tree. With `node_env` the tree's directory is its home too.
    pub fn enter(&self, command: &mut Command, node_env: Option<&[(String, String)]>) {
        for name in NOT_INHERITED {
            command.env_remove(name);
        }
        if let Some(variables) = node_env {
            command
                .env("HOME", self.home())
                .envs(variables.iter().cloned());
        }
        command
            .current_dir(self.home())
            .env(os::TREE_VARIABLE, &self.directory);
    }

    pub fn user(&self) -> &UserScope {
        &self.user
    }

    /// Starts a supervisor. Unless it is detached, closing its input ends the job.
    pub async fn supervise(
        &self,
        order: &SupervisorRequest,
        node_env: Option<&[(String, String)]>,
    ) -> Result<Child> {
        let mut command = self.user.lasting_command(&self.program);
        self.enter(command.arg(SUPERVISE), node_env);
        let output = if order.detached {
            Stdio::null()
        } else {
            Stdio::piped()
        };
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(output)
            .stderr(Stdio::null())
            .spawn()?;
        let line = format!("{}\n", serde_json::json!(order));
        child
            .stdin
            .as_mut()
            .expect("the input is piped")
            .write_all(line.as_bytes())
            .await?;
        Ok(child)
    }

    /// Ends what the start commands left running, and nothing else.
    pub(crate) async fn stop_ray(&self) -> Result<()> {
        end(|process| self.owns(process) && process.from_start_command).await
    }
}

/// Every process that is in a tree, with the marks of its nearest marked ancestor.
fn members() -> Result<Vec<Process>> {
    let all: HashMap<_, _> = os::processes()?
        .into_iter()
        .map(|process| (process.pid, process))
        .collect();
    let line = |pid: i32| {
        std::iter::successors(all.get(&pid), |process| all.get(&process.parent)).take(all.len())
    };
    // `raylift down` may be run from a shell on a node, and must live to finish.
    let spared: Vec<_> = line(std::process::id().cast_signed())
        .map(|process| process.pid)
        .collect();
    let member = |process: &Process| {
        let marked = line(process.pid).find(|ancestor| ancestor.tree.is_some())?;
        Some(Process {
            tree: marked.tree.clone(),
            from_start_command: marked.from_start_command,
            ..process.clone()
        })
    };
    Ok(all
        .values()
        .filter(|process| !spared.contains(&process.pid))
        .filter_map(member)
        .collect())
}

fn signal(process: &Process, signal: Signal) {
    // It may have ended since it was listed.
    let _ = Pid::from_raw(process.pid).map(|pid| kill_process(pid, signal));
}

async fn end(chosen: impl Fn(&Process) -> bool) -> Result<()> {
    let start = Instant::now();
    let left = || Ok::<_, Error>(members()?.into_iter().filter(&chosen).collect::<Vec<_>>());
    left()?
        .iter()
        .for_each(|process| signal(process, Signal::TERM));
    loop {
        let left = left()?;
        match left.first() {
            None => return Ok(()),
            Some(stuck) if start.elapsed() > KILL_TIMEOUT => {
                return Err(Error::new(
                    ErrorKind::Timeout,
                    format!("process {} (`{}`) does not end", stuck.pid, stuck.name),
                ));
            }
            // Parents last, so that no child is orphaned out of its tree.
            Some(_) if start.elapsed() > GRACE => {
                left.iter()
                    .filter(|process| {
                        start.elapsed() > 2 * GRACE
                            || left.iter().all(|other| other.parent != process.pid)
                    })
                    .for_each(|process| signal(process, Signal::KILL));
            }
            Some(_) => {}
        }
        sleep(Duration::from_millis(15)).await;
    }
}
