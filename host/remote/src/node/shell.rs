//! Running the user's commands as Ray does: in a login shell, and in the container if there is one.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use raylift_core::api::{Error, ErrorKind, Result, RunEnv};
use raylift_core::config::Container;
use raylift_core::config::references::{Syntax, expand_secrets};
use raylift_core::shell::{Variables, exports, quote};
use raylift_sys::{Environment, Reporter, Secrets, secrets};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::framing::Framing;
use super::input::Input;
use super::login::in_login_shell;
use crate::process::TreeCommand;
use crate::process::supervisor::{STATUS_MARK, SupervisorRequest};
use crate::scripts::{self, HANG_UP};
use crate::transport::{
    Local, MAX_BULK_BYTES, Output, Process, SSH_FAILED, Session, Terminal, Transport, script_line,
};

/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: usize = 128 << 10;
/// For a script that waits for a container engine, or for the user's startup files.
const ENGINE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub struct Shell {
    pub env: Arc<Environment>,
    pub reporter: Reporter,
    pub secrets: Secrets,
    pub transport: Arc<dyn Transport>,
    pub container: Option<Container>,
    /// Off for `--use-normal-shells`.
    pub login: bool,
    /// Names the cluster's directory on the node.
    pub cluster_slug: String,
    /// Names the node's own directory, and marks its processes. It is empty for a host that may be no node.
    pub node: String,
}

impl Shell {
    /// A login shell on a host that is not known to be a node.
    pub fn new(env: &Arc<Environment>, reporter: &Reporter, transport: Arc<dyn Transport>) -> Self {
        Self {
            env: env.clone(),
            reporter: reporter.clone(),
            secrets: Secrets::new(env, reporter),
            transport,
            container: None,
            login: true,
            cluster_slug: String::new(),
            node: String::new(),
        }
    }

    /// It has only characters that a shell leaves alone, after the `~`.
    pub fn node_directory(&self) -> String {
        format!("~/.local/state/raylift/nodes/{}", self.node)
    }

    /// Shell text that enters the node's Python environment, and leads Ray to this cluster's token and TLS files. A node
    /// that raylift 0.1 started has its token where Ray looks anyway.
    pub fn enter_node(&self) -> String {
        let node = self.node_directory();
        let usual = r#"[ -s ~/.ray/auth_token ]; then export RAY_AUTH_TOKEN_PATH="${RAY_AUTH_TOKEN_PATH:-$HOME/.ray/auth_token}""#;
        let of_allocation = if self.is_allocation() {
            super::allocation::ENTER
        } else {
            ""
        };
        format!(
            "if [ -s {node}/auth_token ]; then export RAY_AUTH_TOKEN_PATH={node}/auth_token; elif {usual}; fi; \
             if [ -s {node}/ray-variables ]; then . {node}/ray-variables; fi; \
             if [ -s {node}/environment ]; then read -r VIRTUAL_ENV <{node}/environment; export VIRTUAL_ENV PATH=\"$VIRTUAL_ENV/bin:$PATH\"; fi; {of_allocation}"
        )
    }

    fn in_login_shell(&self, command: &str, terminal: Terminal) -> String {
        match self.transport.is_local() {
            // A login shell would reset PATH, which is what gives a local node its Ray.
            true => format!("[ ! -f ~/.bashrc ] || source ~/.bashrc; :; {command}\n"),
            false if self.login => in_login_shell(command, terminal),
            false => format!("bash -c {}", quote(command)),
        }
    }

    pub fn container_for(&self, command: &str, place: RunEnv) -> Option<&Container> {
        self.container.as_ref().filter(|container| match place {
            RunEnv::Auto => !command.trim_start().starts_with(container.engine),
            RunEnv::Host => false,
            RunEnv::Container => true,
        })
    }

    fn in_container(container: &Container, line: &str, terminal: Terminal) -> String {
        let flags = if terminal == Terminal::Yes {
            "-it"
        } else {
            "-i"
        };
        format!(
            "{} exec {flags} {} /bin/bash -c {}",
            container.engine,
            quote(&container.name),
            quote(line)
        )
    }

    fn bare_line(
        &self,
        command: &str,
        env: &[(String, String)],
        place: RunEnv,
        terminal: Terminal,
    ) -> String {
        let line = self.in_login_shell(
            &format!("{}{}{command}", self.enter_node(), exports(env)),
            terminal,
        );
        match self.container_for(command, place) {
            Some(container) => {
                self.in_login_shell(&Self::in_container(container, &line, terminal), terminal)
            }
            None => line,
        }
    }

    /// The line for ssh that runs `command` with these variables.
    pub fn line(
        &self,
        command: &str,
        env: &[(String, String)],
        place: RunEnv,
        terminal: Terminal,
    ) -> String {
        let line = self.bare_line(command, env, place, terminal);
        match (
            self.transport.is_local() || self.transport.is_streamed(),
            terminal,
        ) {
            (false, Terminal::No) => {
                format!("{HANG_UP} & {line}; status=$?; kill $! 2>/dev/null; exit $status")
            }
            _ => line,
        }
    }

    /// The same for a command with no terminal, whose output gets marks around it.
    pub fn framed_line(
        &self,
        command: &str,
        env: &[(String, String)],
        place: RunEnv,
        framing: &Framing,
    ) -> String {
        let line = self.bare_line(command, env, place, Terminal::No);
        framing.wrap(&line, !self.transport.is_streamed())
    }

    /// The host's own scripts need a login shell only to find the container engine.
    pub(super) fn helper_line(&self, script: &str, args: &[&str], place: RunEnv) -> String {
        let line = script_line(script, args);
        match (&self.container, place) {
            (None, _) => line,
            (Some(_), RunEnv::Host) => self.in_login_shell(&line, Terminal::No),
            (Some(container), _) => self.in_login_shell(
                &Self::in_container(container, &line, Terminal::No),
                Terminal::No,
            ),
        }
    }

    pub async fn script(
        &self,
        script: &str,
        args: &[&str],
        input: &[u8],
        place: RunEnv,
    ) -> Result<Output> {
        let limit = if self.container.is_some() {
            ENGINE_TIMEOUT
        } else {
            self.transport.time_limit().max(Duration::from_secs(20))
        };
        self.transport
            .capture(&self.helper_line(script, args, place), input, limit)
            .await
    }

    /// A script with `$node` set.
    pub(crate) async fn node_script(
        &self,
        script: &str,
        args: &[&str],
        input: &[u8],
        place: RunEnv,
    ) -> Result<Output> {
        self.script(
            &format!("{}{script}", scripts::NODE_DIR),
            &[&[self.node.as_str()], args].concat(),
            input,
            place,
        )
        .await
    }

    /// A script with `$node` set, which sees what the user's commands see on the host.
    pub(super) async fn login_script(&self, script: &str) -> Result<Output> {
        let line = script_line(&format!("{}{script}", scripts::NODE_DIR), &[&self.node]);
        self.transport
            .capture(
                &self.line(&line, &[], RunEnv::Host, Terminal::No),
                b"",
                ENGINE_TIMEOUT,
            )
            .await
    }

    /// A script on files, which may take long and print much. On the host it needs no container engine.
    pub(super) async fn bulk_script(
        &self,
        script: &str,
        args: &[&str],
        input: Input<'_>,
        place: RunEnv,
        limit: Duration,
    ) -> Result<Vec<u8>> {
        let line = if place == RunEnv::Host {
            script_line(script, args)
        } else {
            self.helper_line(script, args, place)
        };
        let (line, input) = input.feed(line);
        let max_bytes = if self.env.tenant().is_some() {
            MAX_BULK_BYTES / 16
        } else {
            MAX_BULK_BYTES
        };
        self.transport
            .capture_bytes(&line, input, limit, max_bytes)
            .await?
            .or_fail("compare or move its files")
    }

    pub async fn session(&self, script: &str, args: &[&str], place: RunEnv) -> Result<Session> {
        self.transport
            .start(&self.helper_line(script, args, place))
            .await
    }

    /// A script that sees what the user's commands see.
    pub async fn session_in_login_shell(
        &self,
        script: &str,
        args: &[&str],
        place: RunEnv,
    ) -> Result<Session> {
        self.transport
            .start(&self.line(&script_line(script, args), &[], place, Terminal::No))
            .await
    }

    /// A script on the host, with `$state` and `$node` set.
    pub async fn state_script(&self, script: &str, args: &[&str], input: &[u8]) -> Result<Output> {
        let script = format!("{}{}{script}", scripts::STATE_DIR, scripts::NODE_DIR);
        self.transport
            .script(
                &script,
                &[&[self.cluster_slug.as_str(), &self.node], args].concat(),
                input,
            )
            .await
    }

    /// Keeps a command that has secrets out of the process lists: it travels on standard input to a
    /// file that only the user can read, and that removes itself.
    async fn with_secrets(&self, command: &str, place: RunEnv) -> Result<String> {
        let mut any = false;
        let lookup = |name: &str| self.secrets.reveal(name).inspect(|_| any = true);
        let expanded = expand_secrets(command, Syntax::Shell, lookup)
            .map_err(|name| secrets::missing(&name))?;
        if !any {
            return Ok(expanded);
        }
        let write = r#"file=$(mktemp) && { printf 'rm -f %q\n' "$file"; cat; } >"$file" && printf %s "$file""#;
        let file = self
            .script(write, &[], expanded.as_bytes(), place)
            .await?
            .or_fail("hand over a secret")?;
        Ok(format!("source {}", quote(&file)))
    }

    /// Ray puts the container's home in place of every `~/`, also where a shell would leave it alone.
    async fn with_container_home(&self, command: &str, place: RunEnv) -> Result<String> {
        let mut before = command.match_indices("~/").map(|(at, _)| &command[..at]);
        let is_left_to_shell =
            |before: &str| before.ends_with(' ') && !before.contains(['\'', '"', '<']);
        if place == RunEnv::Host || before.all(is_left_to_shell) {
            return Ok(command.to_owned());
        }
        let home = self.script(r#"printf %s "$HOME""#, &[], b"", place).await?;
        Ok(command.replace(
            "~/",
            &format!("{}/", home.or_fail("find the container's home")?),
        ))
    }

    /// Runs one of the file's commands, and gives its exit status. Dropping the future ends it.
    pub async fn run(
        &self,
        command: &str,
        env: &Variables,
        place: RunEnv,
        on_line: &(dyn Fn(&str) + Sync),
    ) -> Result<i32> {
        let place = if self.container_for(command, place).is_some() {
            RunEnv::Container
        } else {
            RunEnv::Host
        };
        let command = self.with_container_home(command, place).await?;
        let command = self.with_secrets(&command, place).await?;
        self.transport.open().await?;
        if let Some(Local { tree, variables }) = self.transport.as_local() {
            let command = format!("{}{command}", self.enter_node());
            let args = vec!["-c".into(), self.in_login_shell(&command, Terminal::No)];
            let job = TreeCommand {
                program: "bash".into(),
                args,
                env: Vec::new(),
            };
            // The supervisor has the variables too, so that it is known by the same marks as its job.
            let variables = [variables.as_slice(), env].concat();
            let mut supervisor = tree
                .supervise(
                    &SupervisorRequest {
                        job,
                        detached: false,
                    },
                    Some(&variables),
                )
                .await?;
            let status = read_lines(
                supervisor.stdout.take().expect("the output is piped"),
                on_line,
            )
            .await;
            return status.ok_or_else(|| self.transport.lost("its supervisor was killed"));
        }
        // As with Ray, a terminal comes with the login shell. Its hang-up ends an abandoned command.
        let terminal = if self.login {
            Terminal::Yes
        } else {
            Terminal::No
        };
        let _turn = self.transport.turn().await;
        let shared = self.shared_connection();
        let Process {
            input,
            output,
            errors,
            status,
        } = self
            .transport
            .run(&self.line(&command, env, place, terminal), terminal)?;
        drop(input);
        let on_stderr = |line: &str| {
            if !line.contains("onnection to ") || !line.ends_with(" closed.") {
                on_line(line);
            }
        };
        let (_, _, status) = tokio::join!(
            read_lines(output, on_line),
            read_lines(errors, &on_stderr),
            status
        );
        let status = status?;
        if status == SSH_FAILED {
            let checked = self.check_connection(shared).await;
            checked.map_err(|error| match error.hint {
                None => error.hint("run `up` again; it repeats this step"),
                Some(_) => error,
            })?;
        }
        Ok(status)
    }

    /// Tells the shared SSH connection of this moment from a later one.
    pub fn shared_connection(&self) -> Option<SystemTime> {
        self.transport.as_ssh()?.shared_since()
    }

    /// Fails if the connection has been lost. ssh then exits with a status that a command may have too, and a shared
    /// connection ends silently.
    pub async fn check_connection(&self, before: Option<SystemTime>) -> Result<()> {
        self.transport.script(":", &[], b"").await?;
        match self
            .transport
            .as_ssh()
            .filter(|_| before.is_some() && before != self.shared_connection())
        {
            Some(connection) => Err(Error::new(
                ErrorKind::Transient,
                format!("the SSH connection to `{}` was lost", connection.address),
            )),
            None => Ok(()),
        }
    }
}

/// Passes on each line until the output ends, or a supervisor reports a status.
async fn read_lines(
    mut from: impl AsyncRead + Unpin,
    on_line: &(dyn Fn(&str) + Sync),
) -> Option<i32> {
    /// Passes on the last, unended line also when the command is given up: it may be a prompt.
    struct Pending<'a>(Vec<u8>, &'a (dyn Fn(&str) + Sync));

    impl Pending<'_> {
        fn flush(&mut self) -> Option<i32> {
            let line = String::from_utf8_lossy(&std::mem::take(&mut self.0)).into_owned();
            let status = line
                .strip_prefix(STATUS_MARK)
                .and_then(|status| status.parse().ok());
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
