//! Running the user's command, and passing on its output.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::shorten;
use raylift_remote::node::framing::{Ending, Framing};
use raylift_remote::transport::{Process, SSH_FAILED, TerminalSize, Writer};
use raylift_sys::random_hex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::watch;

use super::node::{Exec, NodeHandle};

/// As a shell reports a command whose reader has gone.
const BROKEN_PIPE: i32 = 141;

fn exited(status: i32) -> ExitStatus {
    ExitStatus::from_raw(status << 8)
}

fn unwritten(error: &io::Error) -> Result<ExitStatus> {
    match error.kind() {
        io::ErrorKind::BrokenPipe => Ok(exited(BROKEN_PIPE)),
        _ => Err(Error::new(
            ErrorKind::Local,
            format!("cannot write the command's output: {error}"),
        )),
    }
}

/// What the command left in the background may hold the pipe open for ever.
async fn copy_until_ended(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut ended: watch::Receiver<bool>,
) -> io::Result<()> {
    let given_up = async {
        let _ = ended.wait_for(|ended| *ended).await;
        tokio::time::sleep(Duration::from_millis(200)).await;
    };
    tokio::pin!(given_up);
    let mut buffer = vec![0; 1 << 16];
    loop {
        tokio::select! {
            biased;
            read = from.read(&mut buffer) => match read? {
                0 => return to.flush().await,
                length => to.write_all(&buffer[..length]).await?,
            },
            () = &mut given_up => return to.flush().await,
        }
    }
}

/// Passes on the input and then its end, while `work` runs.
async fn while_feeding<T>(
    mut from: impl AsyncRead + Unpin,
    mut to: Writer,
    work: impl Future<Output = T>,
) -> T {
    let feed = async move {
        // A command need not read its input.
        let _ = tokio::io::copy_buf(
            &mut tokio::io::BufReader::with_capacity(1 << 18, &mut from),
            &mut to,
        )
        .await;
        drop(to);
        std::future::pending().await
    };
    tokio::select! {
        outcome = work => outcome,
        never = feed => never,
    }
}

impl NodeHandle {
    /// For a [streamed](Self::is_streamed) node: runs a command in a terminal of these sizes.
    pub async fn run_in_terminal(
        &self,
        exec: &Exec,
        sizes: watch::Receiver<TerminalSize>,
        stdin: impl AsyncRead + Unpin,
        mut stdout: impl AsyncWrite + Unpin,
    ) -> Result<ExitStatus> {
        let (mut line, _) = self.line(exec, None).await?;
        // ssh would send the terminal's type itself.
        if let Some(kind) = self.shell()?.env.variable("TERM") {
            line = format!("export TERM={}; {line}", raylift_core::shell::quote(&kind));
        }
        let Process {
            input,
            mut output,
            status,
            ..
        } = self.shell()?.transport.run_in_terminal(&line, sizes)?;
        match while_feeding(stdin, input, tokio::io::copy(&mut output, &mut stdout)).await {
            Ok(_) => Ok(exited(status.await?)),
            Err(error) => unwritten(&error),
        }
    }

    /// [`Self::run`] for a [streamed](Self::is_streamed) node, with input.
    pub async fn run_with_input(
        &self,
        exec: &Exec,
        stdin: impl AsyncRead + Unpin,
        stdout: impl AsyncWrite + Unpin,
        stderr: impl AsyncWrite + Unpin,
    ) -> Result<ExitStatus> {
        let (shell, framing) = (self.shell()?, Framing::new(random_hex::<8>()));
        let (line, terminal) = self.line(exec, Some(&framing)).await?;
        let Process {
            input,
            output,
            errors,
            status,
        } = shell.transport.run(&line, terminal)?;
        let copies =
            async { tokio::try_join!(framing.copy(output, stdout), framing.copy(errors, stderr)) };
        match while_feeding(stdin, input, copies).await {
            Err(error) => unwritten(&error),
            Ok((Ending::Exited(status), _) | (_, Ending::Exited(status))) => {
                Ok(exited(status.into()))
            }
            Ok((_, Ending::NeverBegan(printed))) => {
                let (status, printed) = (
                    status.await?,
                    shorten(&shell.reporter.clean(printed.trim()), 1000),
                );
                let message = format!(
                    "node `{}` did not run the command (status {status}): {printed}",
                    self.name
                );
                Err(Error::new(ErrorKind::NodeFailed, message))
            }
            // The shell around the command was killed.
            Ok(_) => Ok(exited(status.await?.max(1))),
        }
    }

    /// Returns once the command has ended, whatever it has left in the background. Dropping the future ends it.
    /// `stdin` is for the local program that reaches the node, so a streamed node gets no input.
    pub async fn run(
        &self,
        exec: &Exec,
        stdin: Stdio,
        stdout: impl AsyncWrite + Unpin,
        stderr: impl AsyncWrite + Unpin,
    ) -> Result<ExitStatus> {
        let shell = self.shell()?;
        if self.is_streamed() {
            return self
                .run_with_input(exec, tokio::io::empty(), stdout, stderr)
                .await;
        }
        let framing = (!shell.transport.is_local()).then(|| Framing::new(random_hex::<8>()));
        let mut command = self.command_with(exec, framing.as_ref()).await?;
        let connection = shell.shared_connection();
        let mut child = command
            .stdin(stdin)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let (output, errors) = child
            .stdout
            .take()
            .zip(child.stderr.take())
            .expect("both are piped");

        let Some(framing) = framing else {
            let ended = watch::Sender::new(false);
            let wait = async { (child.wait().await, ended.send_replace(true)).0 };
            let (output, errors) = (
                copy_until_ended(output, stdout, ended.subscribe()),
                copy_until_ended(errors, stderr, ended.subscribe()),
            );
            return tokio::try_join!(wait, output, errors)
                .map_or_else(|error| unwritten(&error), |(status, ..)| Ok(status));
        };
        let printed =
            match tokio::try_join!(framing.copy(output, stdout), framing.copy(errors, stderr)) {
                Err(error) => return unwritten(&error),
                Ok((Ending::Exited(status), _) | (_, Ending::Exited(status))) => {
                    return Ok(exited(status.into()));
                }
                Ok((Ending::NeverBegan(_), Ending::NeverBegan(printed))) => Some(printed),
                Ok(_) => None,
            };
        match (child.wait().await?, printed) {
            (status, Some(printed)) if status.code() == Some(SSH_FAILED) => {
                Err(shell.transport.lost(&printed))
            }
            (_, Some(printed)) => {
                let printed = shorten(&shell.reporter.clean(printed.trim()), 1000);
                let message = format!(
                    "the login shell of node `{}` ended without running the command\n{printed}",
                    self.name
                );
                Err(Error::new(ErrorKind::NodeFailed, message.trim_end())
                    .hint("check its startup files, such as ~/.bashrc"))
            }
            (status, None) => {
                self.check_connection(status, connection).await?;
                // The shell around the command was killed.
                Ok(if status.success() {
                    exited(SSH_FAILED)
                } else {
                    status
                })
            }
        }
    }

    /// Tells the shared SSH connection of this moment from a later one.
    pub fn shared_connection(&self) -> Option<std::time::SystemTime> {
        self.shell.as_ref()?.shared_connection()
    }

    /// Fails if a command's process has ended because the connection that it had was lost.
    pub async fn check_connection(
        &self,
        status: ExitStatus,
        before: Option<std::time::SystemTime>,
    ) -> Result<()> {
        let shell = self.shell()?;
        if status.code() != Some(SSH_FAILED) || shell.transport.is_local() {
            return Ok(());
        }
        shell.check_connection(before).await.map_err(|error| {
            let message = format!(
                "the connection to node `{}` was lost before the command had ended\n{}",
                self.name, error.message
            );
            Error::new(ErrorKind::Transient, message)
                .hint("a command outlasts any outage with `--tmux`, or as a job")
        })
    }
}
