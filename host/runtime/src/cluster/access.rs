//! Using a running cluster: commands, files and tunnels. These need only access, and take no lock.

use std::path::Path;
use std::process::Stdio;

use raylift_core::config::{Config, Container};
use raylift_core::plan::{Goal, MachineState};
use raylift_core::shell::quote;
use raylift_core::tags;
use raylift_core::text::quoted;
use tokio::process::Command;

use super::head::running_ports;
use super::observe::{Found, Look};
use super::run::Run;
use super::{Cluster, UpOptions};
use crate::node::docker::Docker;
use crate::node::mounts::Mount;
use crate::node::rsync::{Direction, Rsync};
use crate::node::{Link, RunEnv, Shell, Terminal, setup};
use crate::plugin::machine::{Access, Variables};
use crate::ssh::{Login, is_address};
use crate::{Error, ErrorKind, Launcher, Result};

/// Which of a cluster's nodes.
#[derive(Debug, Clone, PartialEq)]
pub enum Nodes {
    Head,
    Workers,
    All,
    /// By its name, its id or an address.
    One(String),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Multiplexer {
    Tmux,
    /// With more arguments for `screen`, as shell text.
    Screen(String),
}

/// A command for a node.
#[derive(Debug, Clone, Default)]
pub struct Exec {
    pub command: String,
    pub run_env: RunEnv,
    pub terminal: bool,
    /// Start it in a new detached session.
    pub detach: Option<Multiplexer>,
    /// A port on this computer, and the one on the node that it leads to.
    pub forwards: Vec<(u16, u16)>,
}

/// One computer of a running cluster.
pub struct Node {
    pub name: String,
    pub head: bool,
    /// Where this computer reaches it.
    pub address: String,
    pub dashboard_port: u16,
    pub(super) shell: Option<Shell>,
    found: Option<(Found, usize)>,
    /// What a driver on the node needs to find its Ray.
    env: Variables,
}

impl Cluster {
    pub async fn nodes(&self, which: &Nodes) -> Result<Vec<Node>> {
        let view = self.observe(&Look { head_only: *which == Nodes::Head, skip_ray: true, ..Look::default() }).await?;
        let Some((_, head)) = view.head() else {
            return Err(Error::new(ErrorKind::NotFound, format!("cluster `{}` is not running", self.name()))
                .hint("start it with `raylift up`"));
        };
        let ports = running_ports(self.config(), &head.machine);
        let mut nodes = Vec::new();
        for (node, found) in view.observed.nodes.iter().zip(view.machines.values()) {
            for index in 0..found.machine.hosts.len().max(1) {
                let host = found.machine.hosts.get(index);
                let name = if index == 0 { node.name.clone() } else { format!("{}.{index}", node.name) };
                let ip = host.and_then(|host| host.ip.clone()).unwrap_or_default();
                let address = if let Some(Access::Ssh { address, .. }) = host.map(|host| &host.access) {
                    address.clone()
                } else {
                    ip.clone()
                };
                let chosen = match which {
                    Nodes::Head => node.head && index == 0 && nodes.is_empty(),
                    Nodes::Workers => !node.head,
                    Nodes::All => true,
                    Nodes::One(typed) => nodes.is_empty() && [&name, &node.id, &ip, &address].contains(&typed),
                };
                if !chosen {
                    continue;
                }
                // A `localhost` node whose Ray has died still has its directory and its logs.
                if node.state != MachineState::Running && !(node.state == MachineState::Failed && self.is_local()) {
                    let error = Error::new(
                        ErrorKind::NodeFailed,
                        format!(
                            "node `{name}` is not available: {}",
                            node.reason.as_deref().unwrap_or("it is not running")
                        ),
                    );
                    if matches!(which, Nodes::Head | Nodes::One(_)) {
                        return Err(error);
                    }
                    self.launcher.warn(&error.message, None);
                    nodes.push(Node {
                        name,
                        head: node.head,
                        address,
                        dashboard_port: ports.dashboard,
                        shell: None,
                        found: None,
                        env: Vec::new(),
                    });
                    continue;
                }
                let mut env = Variables::new();
                // A Ray that `ray up` started may be too old for tokens to be on.
                if head.machine.tag(tags::GCS_PORT).is_some() || !self.config().uses_token() {
                    env.push((
                        "RAY_AUTH_MODE".into(),
                        if self.config().uses_token() { "token" } else { "disabled" }.into(),
                    ));
                }
                env.extend(self.is_local().then(|| ("RAY_ADDRESS".into(), format!("127.0.0.1:{}", ports.gcs))));
                nodes.push(Node {
                    name,
                    head: node.head,
                    address,
                    dashboard_port: ports.dashboard,
                    shell: found.shell(index),
                    found: Some((found.clone(), index)),
                    env,
                });
            }
        }
        match which {
            Nodes::One(typed) if nodes.is_empty() => {
                Err(Error::new(ErrorKind::Usage, format!("cluster `{}` has no node `{typed}`", self.name()))
                    .hint(format!("its nodes are {}", quoted(view.observed.nodes.iter().map(|node| &node.name)))))
            }
            _ => Ok(nodes),
        }
    }

    pub async fn node(&self, which: &Nodes) -> Result<Node> {
        let none = || Error::new(ErrorKind::NotFound, format!("cluster `{}` has no such node", self.name()));
        self.nodes(which).await?.into_iter().next().ok_or_else(none)
    }

    /// Copies one path, or with none every mount.
    pub async fn copy(&self, node: &Node, direction: Direction, paths: Option<(&str, &str)>) -> Result<()> {
        let rsync = Rsync { shell: node.shell()?, config: self.config() };
        let copy = async {
            let Some((local, remote)) = paths else {
                for mount in self.mounts()? {
                    rsync.mount(&mount, direction).await?;
                }
                return Ok(());
            };
            let path = self.launcher.env.resolve(local);
            if direction == Direction::Down {
                fs_err::create_dir_all(if local.ends_with('/') { &path } else { path.parent().unwrap_or(&path) })?;
                return rsync.copy(path.as_os_str(), remote, direction, &[]).await;
            }
            // As for a mount, a directory's contents go into the target.
            let path = path
                .canonicalize()
                .map_err(|error| Error::new(ErrorKind::Usage, format!("cannot read `{local}`: {error}")))?;
            rsync.mount(&Mount::of(self.config(), remote, path, Path::new(local))?, direction).await
        };
        copy.await.map_err(|error| error.context(format!("node `{}`", node.name)))
    }

    /// Stops Ray on a worker, or with `hard` terminates its machine.
    pub async fn kill(&self, node: &Node, hard: bool, adopt: bool) -> Result<()> {
        let (found, host) = node.found.as_ref().ok_or_else(|| node.unavailable())?;
        if let Some(owner) = found.machine.tag(tags::CREATOR).filter(|creator| !adopt && *creator != self.creator()) {
            return Err(Error::new(ErrorKind::Conflict, format!("cluster `{}` was made by `{owner}`", self.name()))
                .hint("allow it with `--adopt`"));
        }
        if hard {
            let run = Run::new(self, self.desired(Goal::Down, ""), UpOptions::default(), Vec::new());
            return run.terminate(std::slice::from_ref(found)).await.into_iter().collect();
        }
        setup::stop_ray(node.shell()?, &found.machine.instance_id(*host), RunEnv::Container).await
    }

    /// The variables with which a program on this computer connects to a cluster on it.
    pub async fn client_env(&self) -> Result<Vec<(String, String)>> {
        let head = self.node(&Nodes::Head).await?;
        let access = head.found.as_ref().map(|(found, host)| &found.machine.hosts[*host].access);
        let (Some(Access::Local { client_env, .. }), Link::Local { tree, .. }) = (access, &head.shell()?.link) else {
            return Err(Error::new(ErrorKind::Usage, format!("cluster `{}` is not on this computer", self.name()))
                .hint("run your program there with `raylift submit`"));
        };
        let token = self
            .config()
            .uses_token()
            .then(|| ("RAY_AUTH_TOKEN_PATH".to_owned(), tree.home().join(".ray/auth_token").display().to_string()));
        Ok(client_env.iter().chain(&head.env).cloned().chain(token).collect())
    }
}

impl Launcher {
    /// A host that no cluster file describes.
    pub fn bare_host(
        &self,
        address: &str,
        user: Option<String>,
        key: Option<&str>,
        container: Option<String>,
    ) -> Result<Node> {
        if !is_address(address) {
            return Err(Error::new(
                ErrorKind::Usage,
                format!("`{}` is not a host name or an IP address", address.escape_debug()),
            ));
        }
        let timeout = raylift_core::config::Options::default().connect_timeout();
        let login = Login { user, key: key.map(|key| self.env.resolve(key)), timeout, ..Login::default() };
        let link = Link::Ssh(self.ssh.connection(self, &login, "onprem", address, address, None));
        let container = container.map(|name| Container {
            engine: "docker",
            name,
            image: String::new(),
            pull: false,
            run_options: Vec::new(),
            detect_runtime: false,
            detect_shm_size: false,
        });
        let shell = Shell { launcher: self.clone(), link, container, login: true, cluster_slug: String::new() };
        Ok(Node {
            name: address.to_owned(),
            head: false,
            address: address.to_owned(),
            dashboard_port: 0,
            shell: Some(shell),
            found: None,
            env: Vec::new(),
        })
    }
}

impl Node {
    fn unavailable(&self) -> Error {
        match &self.found {
            Some((found, _)) => Error::new(
                ErrorKind::Usage,
                format!("`{}` gives no way to run commands on node `{}`", found.site.spec.plugin, self.name),
            ),
            None => Error::new(ErrorKind::NodeFailed, format!("node `{}` is not available", self.name)),
        }
    }

    pub fn is_available(&self) -> bool {
        self.found.is_some()
    }

    pub(super) fn shell(&self) -> Result<&Shell> {
        self.shell.as_ref().ok_or_else(|| self.unavailable())
    }

    fn config(&self) -> Option<&Config> {
        self.found.as_ref().map(|(found, _)| &found.site.config)
    }

    /// A node whose set-up failed may have no container, and is most in need of a shell.
    async fn place(&self, wanted: RunEnv) -> Result<RunEnv> {
        let shell = self.shell()?;
        let status = self.found.as_ref().and_then(|(found, _)| found.machine.tag(tags::STATUS));
        if status.is_none_or(|status| status == tags::UP_TO_DATE) {
            return Ok(wanted);
        }
        shell.launcher.warn(format!("the set-up of node `{}` is not finished", self.name), None);
        match &shell.container {
            Some(container) if wanted == RunEnv::Auto && !(Docker { shell, container }).is_running().await? => {
                shell.launcher.note("its container is not running, so this runs on the host");
                Ok(RunEnv::Host)
            }
            _ => Ok(wanted),
        }
    }

    /// The process that runs a command on the node. The caller sets its input and output, and starts it.
    pub async fn command(&self, exec: &Exec) -> Result<Command> {
        let shell = self.shell()?;
        shell.link.open().await?;
        let place = if shell.container_for(&exec.command, self.place(exec.run_env).await?).is_some() {
            RunEnv::Container
        } else {
            RunEnv::Host
        };
        // A multiplexer's server may be older than this shell, with other variables.
        let then_shell =
            quote(&format!("{}(:; {}\n); exec bash", raylift_core::shell::exports(&self.env), exec.command));
        let command = match &exec.detach {
            None => exec.command.clone(),
            Some(Multiplexer::Tmux) => format!("tmux new -d bash -c {then_shell}"),
            Some(Multiplexer::Screen(extra)) => format!("screen -L -dm {extra} bash -c {then_shell}"),
        };
        let (flag, terminal) = if exec.terminal { ("-tt", Terminal::Yes) } else { ("-T", Terminal::No) };
        let line = if command.is_empty() { String::new() } else { shell.line(&command, &self.env, place, terminal) };
        let mut flags = vec![if command.is_empty() { "-N".to_owned() } else { flag.to_owned() }];
        if !exec.forwards.is_empty() {
            // On the shared connection a forward would outlive the command.
            flags.extend(["-oControlPath=none".into(), "-oExitOnForwardFailure=yes".into()]);
            flags.extend(exec.forwards.iter().map(|(here, there)| format!("-L127.0.0.1:{here}:localhost:{there}")));
        }
        let mut command = shell.link.command(&flags.iter().map(String::as_str).collect::<Vec<_>>(), &line);
        if let Link::Local { tree, .. } = &shell.link {
            // Each node has its own tmux and screen, which `down` ends.
            command
                .env_remove("TMUX")
                .env("TMUX_TMPDIR", tree.home().join(".."))
                .env("SCREENDIR", tree.home().join("../screen"));
        }
        command.stdin(Stdio::null());
        Ok(command)
    }

    /// What any ssh client needs to reach the node as raylift does.
    pub fn ssh_config(&self) -> Result<Vec<(&'static str, String)>> {
        match &self.shell()?.link {
            Link::Ssh(connection) => {
                Ok([("HostName", connection.address.clone())].into_iter().chain(connection.settings()).collect())
            }
            Link::Local { tree, .. } => Err(Error::new(
                ErrorKind::Usage,
                format!("node `{}` has no SSH: it is the directory `{}`", self.name, tree.home().display()),
            )),
        }
    }

    pub fn uses_token(&self) -> bool {
        self.config().is_some_and(Config::uses_token)
    }
}
