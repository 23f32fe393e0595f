//! Running the user's commands as Ray does: in a login shell, and in the container if there is one.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::time::Duration;

use raylift_core::config::Container;
use raylift_core::config::references::{Syntax, expand_secrets};
use raylift_core::shell::{Variables, exports, quote};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::link::{Link, MAX_BULK_BYTES, Output, SSH_FAILED, Session, script_line};
use super::scripts;
use crate::process::TreeCommand;
use crate::process::supervisor::{STATUS_MARK, SupervisorRequest, exit_code};
use crate::{Error, ErrorKind, Launcher, Result, secrets};

/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: usize = 128 << 10;
/// For a script that waits for a container engine.
const ENGINE_TIMEOUT: Duration = Duration::from_secs(120);

/// With no terminal, nothing ends a command whose connection is gone. This does: the writing end of a
/// pipe turns ready once sshd has closed the other.
const HANG_UP: &str = "{ while sleep 0.3 3>&-; do read -t 0 -u 3 && kill -HUP 0; done; } 3>&1 &>/dev/null </dev/null";

/// Where on a node a command runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RunEnv {
    /// In the container, unless there is none or the command is itself for the container engine.
    #[default]
    Auto,
    Host,
    #[serde(rename = "docker", alias = "container")]
    Container,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Terminal {
    Yes,
    No,
}

#[derive(Clone)]
pub(crate) struct Shell {
    pub(crate) launcher: Launcher,
    pub(crate) link: Link,
    pub(crate) container: Option<Container>,
    /// Off for `--use-normal-shells`.
    pub(crate) login: bool,
    /// Names the cluster's directory on the node.
    pub(crate) cluster_slug: String,
    /// Names the node's own directory, and marks its processes. It is empty for a host that may be no node.
    pub(crate) node: String,
}

impl Shell {
    /// It has only characters that a shell leaves alone, after the `~`.
    pub(crate) fn node_directory(&self) -> String {
        format!("~/.local/state/raylift/nodes/{}", self.node)
    }

    /// Shell text that leads Ray to this cluster's token. A node that raylift 0.1 started has it where Ray looks anyway.
    pub(crate) fn export_token_path(&self) -> String {
        let path = format!("{}/auth_token", self.node_directory());
        let usual = r#"[ -s ~/.ray/auth_token ]; then export RAY_AUTH_TOKEN_PATH="${RAY_AUTH_TOKEN_PATH:-$HOME/.ray/auth_token}""#;
        format!("if [ -s {path} ]; then export RAY_AUTH_TOKEN_PATH={path}; elif {usual}; fi; ")
    }

    /// Most `.bashrc` files set up conda and the like only for an interactive shell.
    fn in_login_shell(&self, command: &str, terminal: Terminal) -> String {
        let body = format!("export OMP_NUM_THREADS=1 PYTHONWARNINGS=ignore; (:; {command}\n)");
        match (&self.link, terminal) {
            // A login shell would reset PATH, which is what gives a local node its Ray.
            (Link::Local { .. }, _) => format!("[ ! -f ~/.bashrc ] || source ~/.bashrc; :; {command}\n"),
            _ if !self.login => format!("bash -c {}", quote(command)),
            (_, Terminal::Yes) => {
                format!("bash --login -i -c {}", quote(&format!("source ~/.bashrc 2>/dev/null; {body}")))
            }
            // Without a terminal, bash complains about job control as it starts.
            (_, Terminal::No) => {
                let inner = quote(&format!("source ~/.bashrc; exec 2>&3 3>&-; {body}"));
                format!("bash -c {}", quote(&format!("exec bash --login -i -c {inner} 3>&2 2>/dev/null")))
            }
        }
    }

    pub(crate) fn container_for(&self, command: &str, place: RunEnv) -> Option<&Container> {
        self.container.as_ref().filter(|container| match place {
            RunEnv::Auto => !command.trim_start().starts_with(container.engine),
            RunEnv::Host => false,
            RunEnv::Container => true,
        })
    }

    fn in_container(container: &Container, line: &str, terminal: Terminal) -> String {
        let flags = if terminal == Terminal::Yes { "-it" } else { "-i" };
        format!("{} exec {flags} {} /bin/bash -c {}", container.engine, quote(&container.name), quote(line))
    }

    /// The line for ssh that runs `command` with these variables.
    pub(crate) fn line(&self, command: &str, env: &[(String, String)], place: RunEnv, terminal: Terminal) -> String {
        let line = self.in_login_shell(&format!("{}{}{command}", self.export_token_path(), exports(env)), terminal);
        let line = match self.container_for(command, place) {
            Some(container) => self.in_login_shell(&Self::in_container(container, &line, terminal), terminal),
            None => line,
        };
        match (&self.link, terminal) {
            (Link::Ssh(_), Terminal::No) => format!("{HANG_UP} & {line}; status=$?; kill $! 2>/dev/null; exit $status"),
            _ => line,
        }
    }

    /// The host's own scripts need a login shell only to find the container engine.
    fn helper_line(&self, script: &str, args: &[&str], place: RunEnv) -> String {
        let line = script_line(script, args);
        match (&self.container, place) {
            (None, _) => line,
            (Some(_), RunEnv::Host) => self.in_login_shell(&line, Terminal::No),
            (Some(container), _) => {
                self.in_login_shell(&Self::in_container(container, &line, Terminal::No), Terminal::No)
            }
        }
    }

    pub(crate) async fn script(&self, script: &str, args: &[&str], input: &[u8], place: RunEnv) -> Result<Output> {
        let limit =
            if self.container.is_some() { ENGINE_TIMEOUT } else { self.link.patience().max(Duration::from_secs(20)) };
        self.link.capture(&self.helper_line(script, args, place), input, limit).await
    }

    /// A script with `$node` set.
    pub(crate) async fn node_script(&self, script: &str, args: &[&str], input: &[u8], place: RunEnv) -> Result<Output> {
        self.script(&format!("{}{script}", scripts::NODE_DIR), &[&[self.node.as_str()], args].concat(), input, place)
            .await
    }

    /// A script on files, which may take long and print much. On the host it needs no container engine.
    pub(super) async fn bulk_script(
        &self,
        script: &str,
        args: &[&str],
        input: &[u8],
        place: RunEnv,
        limit: Duration,
    ) -> Result<Vec<u8>> {
        let line =
            if place == RunEnv::Host { script_line(script, args) } else { self.helper_line(script, args, place) };
        let max_bytes = if self.launcher.env.confined { MAX_BULK_BYTES / 16 } else { MAX_BULK_BYTES };
        self.link.capture_bytes(&line, input, limit, max_bytes).await?.or_fail("compare or move its files")
    }

    pub(crate) async fn session(&self, script: &str, args: &[&str], place: RunEnv) -> Result<Session> {
        self.link.start(&self.helper_line(script, args, place)).await
    }

    /// A script that sees what the user's commands see.
    pub(crate) async fn session_in_login_shell(&self, script: &str, args: &[&str], place: RunEnv) -> Result<Session> {
        self.link.start(&self.line(&script_line(script, args), &[], place, Terminal::No)).await
    }

    /// A script on the host, with `$state` and `$node` set.
    pub(crate) async fn state_script(&self, script: &str, args: &[&str], input: &[u8]) -> Result<Output> {
        let script = format!("{}{}{script}", scripts::STATE_DIR, scripts::NODE_DIR);
        self.link.script(&script, &[&[self.cluster_slug.as_str(), &self.node], args].concat(), input).await
    }

    /// Keeps a command that has secrets out of the process lists: it travels on standard input to a
    /// file that only the user can read, and that removes itself.
    async fn with_secrets(&self, command: &str, place: RunEnv) -> Result<String> {
        let mut any = false;
        let lookup = |name: &str| self.launcher.secret(name).inspect(|_| any = true);
        let expanded = expand_secrets(command, Syntax::Shell, lookup).map_err(|name| secrets::missing(&name))?;
        if !any {
            return Ok(expanded);
        }
        let write = r#"file=$(mktemp) && { printf 'rm -f %q\n' "$file"; cat; } >"$file" && printf %s "$file""#;
        let file = self.script(write, &[], expanded.as_bytes(), place).await?.or_fail("hand over a secret")?;
        Ok(format!("source {}", quote(&file)))
    }

    /// Runs one of the file's commands, and gives its exit status. Dropping the future ends it.
    pub(crate) async fn run(
        &self,
        command: &str,
        env: &Variables,
        place: RunEnv,
        on_line: &(dyn Fn(&str) + Sync),
    ) -> Result<i32> {
        let place = if self.container_for(command, place).is_some() { RunEnv::Container } else { RunEnv::Host };
        let command = self.with_secrets(command, place).await?;
        self.link.open().await?;
        let connection = match &self.link {
            Link::Ssh(connection) => connection,
            Link::Local { tree, env: node_env } => {
                let command = format!("{}{command}", self.export_token_path());
                let job = TreeCommand {
                    program: "bash".into(),
                    args: vec!["-c".into(), self.in_login_shell(&command, Terminal::No)],
                    env: Vec::new(),
                };
                // The supervisor has the variables too, so that it is known by the same marks as its job.
                let mut supervisor = tree
                    .supervise(&SupervisorRequest { job, detached: false }, Some(&[node_env.as_slice(), env].concat()))
                    .await?;
                let status = read_lines(supervisor.stdout.take().expect("the output is piped"), on_line).await;
                return status.ok_or_else(|| self.link.lost("its supervisor was killed"));
            }
        };
        // As with Ray, a terminal comes with the login shell. Its hang-up ends an abandoned command.
        let (flag, terminal) = if self.login { ("-tt", Terminal::Yes) } else { ("-T", Terminal::No) };
        let _turn = connection.session().await;
        let shared = connection.shared_since();
        let mut child = self.link.spawn(&[flag], &self.line(&command, env, place, terminal))?;
        drop(child.stdin.take());
        let (stdout, stderr) =
            (child.stdout.take().expect("the output is piped"), child.stderr.take().expect("the output is piped"));
        let on_stderr = |line: &str| {
            if !line.contains("onnection to ") || !line.ends_with(" closed.") {
                on_line(line);
            }
        };
        let (_, _, status) = tokio::join!(read_lines(stdout, on_line), read_lines(stderr, &on_stderr), child.wait());
        let status = exit_code(status?);
        if status == SSH_FAILED {
            // A command may exit with that status too.
            self.link.script(":", &[], b"").await?;
            // A shared connection ends without a word.
            if shared.is_some() && connection.shared_since() != shared {
                let lost = format!("the SSH connection to `{}` was lost", connection.address);
                return Err(Error::new(ErrorKind::Transient, lost).hint("run `up` again; it repeats this step"));
            }
        }
        Ok(status)
    }
}

/// Passes on each line until the output ends, or a supervisor reports a status.
async fn read_lines(mut from: impl AsyncRead + Unpin, on_line: &(dyn Fn(&str) + Sync)) -> Option<i32> {
    /// Passes on the last, unended line also when the command is given up: it may be a prompt.
    struct Pending<'a>(Vec<u8>, &'a (dyn Fn(&str) + Sync));

    impl Pending<'_> {
        fn flush(&mut self) -> Option<i32> {
            let line = String::from_utf8_lossy(&std::mem::take(&mut self.0)).into_owned();
            let status = line.strip_prefix(STATUS_MARK).and_then(|status| status.parse().ok());
            if status.is_none() && !line.trim().is_empty() {
                (self.1)(&line);
            }
            status
        }
    }

    impl Drop for Pending<'_> {
        fn drop(&mut self) {
            self.flush();
        }
    }

    let (mut pending, mut buffer) = (Pending(Vec::new(), on_line), vec![0; 8192]);
    while let Ok(length @ 1..) = from.read(&mut buffer).await {
        for &byte in &buffer[..length] {
            if byte != b'\n' && byte != b'\r' {
                pending.0.push(byte);
            }
            if (byte == b'\n' || byte == b'\r' || pending.0.len() >= MAX_LINE_BYTES)
                && let Some(status) = pending.flush()
            {
                return Some(status);
            }
        }
    }
    None
}
