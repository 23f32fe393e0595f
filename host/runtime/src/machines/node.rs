//! One machine of a running cluster, for the user's own commands.

use std::process::Stdio;
use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result, RunEnv};
use raylift_core::config::{Config, Container};
use raylift_core::shell::{Variables, quote};
use raylift_core::tags;
use raylift_remote::node::Shell;
use raylift_remote::node::docker::Docker;
use raylift_remote::node::framing::Framing;
use raylift_remote::ssh::{SshLogin, is_address};
use raylift_remote::transport::Terminal;
use tokio::process::Command;

use super::observe::LocatedMachine;
use crate::location::Connector;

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
    /// A word of hexadecimal digits. With one, the command counts as the cluster's work until it ends.
    pub id: Option<String>,
    /// Leave a mark of its end on the node, for [`NodeHandle::has_ended`].
    pub marks_end: bool,
    pub run_env: RunEnv,
    pub terminal: bool,
    /// Start it in a new detached session.
    pub detach: Option<Multiplexer>,
}

impl Exec {
    fn end_file(&self) -> Option<String> {
        self.id
            .as_ref()
            .filter(|_| self.marks_end)
            .map(|id| format!("/tmp/raylift-done-{id}"))
    }
}

/// What a server has said of a node, in place of what its provider would.
#[derive(Clone)]
pub(crate) struct Served {
    /// Why a node that is running has no shell.
    pub(crate) no_shell: Option<Error>,
    pub(crate) config: Arc<Config>,
    pub(crate) is_set_up: bool,
    pub(crate) has_run_ray: bool,
    pub(crate) user: Option<String>,
}

/// One machine of a running cluster.
#[derive(Clone)]
pub struct NodeHandle {
    pub name: String,
    pub head: bool,
    /// Where this machine reaches it.
    pub address: String,
    pub dashboard_port: u16,
    pub(crate) shell: Option<Shell>,
    pub(crate) found: Option<(LocatedMachine, usize)>,
    pub(crate) served: Option<Served>,
    /// What a driver on the node needs to find its Ray.
    pub(crate) env: Variables,
}

impl NodeHandle {
    pub(crate) fn unavailable(&self) -> Error {
        if let Some(error) = self
            .served
            .as_ref()
            .and_then(|served| served.no_shell.clone())
        {
            return error;
        }
        match &self.found {
            Some((found, _)) => Error::new(
                ErrorKind::Usage,
                format!(
                    "`{}` gives no way to run commands on node `{}`",
                    found.location.spec.plugin, self.name
                ),
            ),
            None => Error::new(
                ErrorKind::NodeFailed,
                format!("node `{}` is not available", self.name),
            ),
        }
    }

    pub fn is_available(&self) -> bool {
        self.found.is_some()
            || self.shell.is_some()
            || self
                .served
                .as_ref()
                .is_some_and(|served| served.no_shell.is_some())
    }

    /// Whether this process carries its commands' streams, so that [`Self::command`] fails.
    pub fn is_streamed(&self) -> bool {
        self.served.is_some()
            || self
                .shell
                .as_ref()
                .is_some_and(|shell| shell.transport.is_streamed())
    }

    pub fn shell(&self) -> Result<&Shell> {
        self.shell.as_ref().ok_or_else(|| self.unavailable())
    }

    pub(super) fn config(&self) -> Option<&Config> {
        let served = self.served.as_ref().map(|served| &*served.config);
        served.or(self.found.as_ref().map(|(found, _)| &found.location.config))
    }

    pub(super) fn is_set_up(&self) -> bool {
        let status = self
            .found
            .as_ref()
            .and_then(|(found, _)| found.machine.tag(tags::STATUS));
        status.is_none_or(|status| status == tags::UP_TO_DATE)
            && self.served.as_ref().is_none_or(|served| served.is_set_up)
    }

    pub(super) fn has_run_ray(&self) -> bool {
        self.found
            .as_ref()
            .is_some_and(|(found, _)| found.has_run_ray())
            || self
                .served
                .as_ref()
                .is_some_and(|served| served.has_run_ray)
    }

    /// For a node that a server reaches over SSH: the user that it logs in as.
    pub async fn user_on_server(&self) -> Result<Option<String>> {
        let transport = &self.shell()?.transport;
        match self
            .served
            .as_ref()
            .filter(|_| !transport.is_streamed())
            .map(|served| served.user.clone())
        {
            Some(None) => {
                let user = transport
                    .script("id -un", &[], b"")
                    .await?
                    .or_fail("ask for its user")?;
                Ok(Some(user.trim().to_owned()))
            }
            known => Ok(known.flatten()),
        }
    }

    /// A node whose set-up failed may have no container, and is most in need of a shell.
    async fn place(&self, wanted: RunEnv) -> Result<RunEnv> {
        let shell = self.shell()?;
        if self.is_set_up() {
            return Ok(wanted);
        }
        shell.reporter.warn(
            format!("the set-up of node `{}` is not finished", self.name),
            None,
        );
        match &shell.container {
            Some(container)
                if wanted == RunEnv::Auto
                    && !(Docker { shell, container })
                        .is_running()
                        .await
                        .unwrap_or(false) =>
            {
                shell
                    .reporter
                    .note("its container is not running, so this runs on the host");
                Ok(RunEnv::Host)
            }
            _ => Ok(wanted),
        }
    }

    /// The process that runs a command on the node. The caller sets its input and output, and starts it.
    pub async fn command(&self, exec: &Exec) -> Result<Command> {
        self.command_with(exec, None).await
    }

    pub(super) async fn command_with(
        &self,
        exec: &Exec,
        framing: Option<&Framing>,
    ) -> Result<Command> {
        let (line, terminal) = self.line(exec, framing).await?;
        let mut command = self.shell()?.transport.command(&line, terminal)?;
        command.stdin(Stdio::null());
        Ok(command)
    }

    /// The shell line that runs a command on the node.
    pub(super) async fn line(
        &self,
        exec: &Exec,
        framing: Option<&Framing>,
    ) -> Result<(String, Terminal)> {
        let shell = self.shell()?;
        shell.transport.open().await?;
        let place = if shell
            .container_for(&exec.command, self.place(exec.run_env).await?)
            .is_some()
        {
            RunEnv::Container
        } else {
            RunEnv::Host
        };
        let id = exec.id.as_ref();
        let label = id
            .map(|id| shell.command_label(id, &exec.command))
            .unwrap_or_default();
        let mark_end = exec
            .end_file()
            .map_or(":".into(), |file| format!(": >{file}"));
        // A multiplexer's server may be older than this shell, with other variables.
        let exports = shell.enter_node() + &raylift_core::shell::exports(&self.env);
        let then_shell = quote(&format!(
            "{label}{exports}(:; {}\n); {mark_end}; exec bash",
            exec.command
        ));
        let command = match &exec.detach {
            None if id.is_none() => exec.command.clone(),
            // The command takes the shell's place, so that signals reach it. A shell beside it has the label.
            None if shell.transport.is_local() => {
                let watch = quote(&format!(
                    "{label}exec 3<> <(:); while kill -0 $1; do read -t 0.3 -u 3; done"
                ));
                format!(
                    "(bash -c {watch} raylift-watches $$ &>/dev/null </dev/null &); {}",
                    exec.command
                )
            }
            // ssh has that status for a lost connection too.
            None => format!(
                "{label}(:; {}\n); set -- $?; [ $1 != 255 ] || {mark_end}; exit $1",
                exec.command
            ),
            Some(Multiplexer::Tmux) => format!("tmux new -d bash -c {then_shell}"),
            Some(Multiplexer::Screen(extra)) => {
                format!("screen -L -dm {extra} bash -c {then_shell}")
            }
        };
        let terminal = if exec.terminal {
            Terminal::Yes
        } else {
            Terminal::No
        };
        let line = match framing {
            Some(framing) => shell.framed_line(&command, &self.env, place, framing),
            None => shell.line(&command, &self.env, place, terminal),
        };
        Ok((line, terminal))
    }

    /// Whether a command that [marks its end](Exec::marks_end) has done so. The mark is then removed.
    pub async fn has_ended(&self, exec: &Exec) -> Result<bool> {
        let (shell, Some(file)) = (self.shell()?, exec.end_file()) else {
            return Ok(false);
        };
        let place = if exec.run_env == RunEnv::Host {
            RunEnv::Host
        } else {
            RunEnv::Container
        };
        for place in [place]
            .into_iter()
            .chain(shell.container.as_ref().map(|_| RunEnv::Host))
        {
            if shell
                .script(r#"rm "$1""#, &[&file], b"", place)
                .await?
                .status
                == 0
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether a command's process ended with the command's own status, and not that of a lost connection.
    pub async fn is_status_certain(&self, exec: &Exec, status: std::process::ExitStatus) -> bool {
        match (
            self.shell().map(|shell| shell.transport.is_local()),
            status.code(),
        ) {
            (Ok(true), _) => true,
            (_, None | Some(255)) => self.has_ended(exec).await.unwrap_or(false),
            _ => true,
        }
    }

    /// What any ssh client needs to reach the node as raylift does.
    pub fn ssh_config(&self) -> Result<Vec<(&'static str, String)>> {
        let transport = &self.shell()?.transport;
        let Some(connection) = transport.as_ssh() else {
            let home = transport
                .as_local()
                .map(|local| format!(": it is the directory `{}`", local.tree.home().display()));
            return Err(Error::new(
                ErrorKind::Usage,
                format!(
                    "node `{}` has no SSH{}",
                    self.name,
                    home.unwrap_or_default()
                ),
            ));
        };
        Ok([("HostName", connection.address.clone())]
            .into_iter()
            .chain(connection.settings())
            .collect())
    }

    /// Whether it is on this machine, so that its ports need no forwarding.
    pub fn is_local(&self) -> bool {
        self.shell
            .as_ref()
            .is_some_and(|shell| shell.transport.is_local())
    }

    pub fn uses_token(&self) -> bool {
        self.config().is_some_and(Config::uses_token)
    }
}

/// A host that no cluster file describes. Its key is pinned among those of `provider`'s hosts.
pub(crate) fn bare_host(
    connector: &Connector,
    provider: &str,
    address: &str,
    login: SshLogin,
    container: Option<String>,
) -> Result<NodeHandle> {
    if !is_address(address) {
        let message = format!(
            "`{}` is not a host name or an IP address",
            address.escape_debug()
        );
        return Err(Error::new(ErrorKind::Usage, message));
    }
    let transport =
        connector
            .ssh
            .connection(&connector.env, &login, provider, address, address, None);
    let container = container.map(|name| Container::running("docker", name));
    let shell = Shell {
        container,
        ..Shell::new(&connector.env, &connector.reporter, transport)
    };
    Ok(NodeHandle {
        name: address.to_owned(),
        head: false,
        address: address.to_owned(),
        dashboard_port: 0,
        shell: Some(shell),
        found: None,
        served: None,
        env: Vec::new(),
    })
}
