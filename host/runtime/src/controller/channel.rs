//! The connection to a controller's directory, and what is seen there.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::shell::quote;
use raylift_core::text::shorten;
use raylift_remote::node::{READ_PROFILE, Shell};
use raylift_remote::scripts;
use raylift_remote::transport::{Process, Session};
use raylift_sys::{Meter, Reporter, UserScope};
use tokio::io::{AsyncBufRead, AsyncReadExt, BufReader};
use tokio_util::io::InspectReader;

use super::{ControllerReport, InstalledVersions};
use crate::hosting::Hosting;
use crate::location::Connector;

const ON_HEAD: &str = "dir=$state/controller program=\n";
/// Starts the last field of a controller's error. Controllers and commands of different versions share this format.
pub const HINT_FIELD: &str = "hint: ";
/// For all but an upload.
const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub(crate) enum ControllerChannel {
    Head(Shell),
    /// A directory on this machine. `program` is none for a head's controller that looks at its own directory.
    Local {
        user: Arc<UserScope>,
        reporter: Reporter,
        directory: PathBuf,
        program: Option<PathBuf>,
    },
    /// A tenant's controller, which is a task of the server.
    Task {
        connector: Connector,
        hosting: Arc<Hosting>,
        directory: PathBuf,
    },
}

#[derive(Clone, Default)]
pub(crate) struct ControllerProbe {
    /// As bash names them: `linux-gnu x86_64`.
    pub(crate) system: String,
    pub(crate) now: u64,
    pub(crate) installed: bool,
    /// The script that restarts it is running.
    pub(crate) kept: bool,
    pub(crate) runs: bool,
    pub(crate) verified: bool,
    pub(crate) paused: bool,
    /// A `down` or `stop` has begun.
    pub(crate) removing: bool,
    /// The public half of the key that it has made for itself.
    pub(crate) key: Option<String>,
    /// It was sent a private key instead.
    pub(crate) has_sent_key: bool,
    /// Its host has no way to start it after a reboot.
    pub(crate) ends_at_reboot: bool,
    /// The last line of one that has ended.
    pub(crate) said: String,
    pub(crate) installed_versions: InstalledVersions,
    pub(crate) notes: ControllerReport,
}

/// For the end of a script that has `$state`, which saves a round trip.
pub(crate) fn show_on_head() -> String {
    format!("{ON_HEAD}{}show", scripts::SHOW_CONTROLLER)
}

impl ControllerProbe {
    pub(crate) fn parse<'a>(lines: impl Iterator<Item = &'a str>) -> Self {
        let mut seen = Self::default();
        for line in lines {
            match line.split_once(' ').unwrap_or((line, "")) {
                ("system", system) => seen.system = system.to_owned(),
                ("now", now) => seen.now = now.parse().unwrap_or(0),
                ("kept", _) => seen.kept = true,
                ("runs", _) => seen.runs = true,
                ("said", said) => seen.said = said.to_owned(),
                ("has", "order.json") => seen.installed = true,
                ("has", "proven") => seen.verified = true,
                ("has", "no-boot") => seen.ends_at_reboot = true,
                ("has", "pause") => seen.paused = true,
                ("has", "removing") => seen.removing = true,
                ("has", "secrets/key") => seen.has_sent_key = true,
                ("key", line) => seen.key = super::keys::parse_key(line),
                ("armed", json) => {
                    seen.installed_versions = serde_json::from_str(json).unwrap_or_default()
                }
                ("notes", json) => seen.notes = serde_json::from_str(json).unwrap_or_default(),
                _ => {}
            }
        }
        seen
    }

    pub(crate) fn spent(&self) -> Option<f64> {
        self.notes
            .meter
            .filter(|_| self.runs)
            .map(|meter| meter.spent(self.now))
    }

    pub(crate) fn is_at_work(&self) -> bool {
        self.runs && !self.paused
    }
}

impl ControllerChannel {
    pub(super) fn reporter(&self) -> &Reporter {
        match self {
            Self::Head(Shell { reporter, .. }) | Self::Local { reporter, .. } => reporter,
            Self::Task { connector, .. } => &connector.reporter,
        }
    }

    /// Starts a function of `controller.sh`. The last line of its output has its status.
    pub(crate) async fn start(&self, function: &str, args: &[&str]) -> Result<Session> {
        let functions = match function {
            "restore" | "upload" => [scripts::RECEIVE, scripts::UPLOAD].concat(),
            _ => scripts::CONTROLLER.to_owned(),
        };
        let call = format!("{functions}\n{function} \"$@\" 2>&1; printf '\\n%s\\n' $?");
        match self {
            Self::Head(shell) => {
                let args = [&[shell.cluster_slug.as_str()], args].concat();
                shell
                    .transport
                    .session(
                        &format!(
                            "{}{ON_HEAD}read_profile={}\n{call}",
                            scripts::STATE_DIR,
                            quote(READ_PROFILE)
                        ),
                        &args,
                    )
                    .await
            }
            Self::Local {
                user,
                directory,
                program,
                ..
            } => {
                let program = program
                    .as_ref()
                    .map(|path| path.display().to_string())
                    .unwrap_or_default();
                let script = format!(
                    "dir={} program={}\n{call}",
                    quote(&directory.display().to_string()),
                    quote(&program)
                );
                let mut command = user.command("bash");
                command
                    .args(["--norc", "-c", &script, "raylift"])
                    .args(args);
                let Process {
                    input,
                    output,
                    mut errors,
                    status,
                } = Process::spawn(command)?;
                tokio::spawn(
                    async move { tokio::io::copy(&mut errors, &mut tokio::io::sink()).await },
                );
                Ok(Session {
                    input,
                    output: BufReader::new(output),
                    status,
                })
            }
            Self::Task { .. } => Err(Error::new(
                ErrorKind::Usage,
                "a server's autoscaler does not do that",
            )),
        }
    }

    pub(crate) async fn send(
        &self,
        function: &str,
        args: &[&str],
        input: &[u8],
        limit: Duration,
    ) -> Result<String> {
        match self {
            Self::Task {
                connector,
                hosting,
                directory,
            } if function == "start" => hosting
                .start_controller(connector, directory)
                .map(|()| String::new()),
            Self::Task {
                hosting, directory, ..
            } => {
                hosting
                    .controllers
                    .call(directory, function, args, input)
                    .await
            }
            _ => self.stream(function, args, input, limit).await,
        }
    }

    pub(super) async fn send_file(
        &self,
        file: fs_err::File,
        name: &str,
        what: &str,
        limit: Duration,
    ) -> Result<()> {
        let size = file.metadata()?.len();
        let meter = Meter::start(self.reporter(), "head", what, Some(size));
        let file = InspectReader::new(tokio::fs::File::from_std(file.into_parts().0), |bytes| {
            meter.add(bytes.len() as u64)
        });
        self.stream(
            "receive",
            &[&size.to_string(), name],
            BufReader::with_capacity(1 << 20, file),
            limit,
        )
        .await
        .map(drop)
    }

    async fn stream(
        &self,
        function: &str,
        args: &[&str],
        mut input: impl AsyncBufRead + Unpin,
        limit: Duration,
    ) -> Result<String> {
        let Session {
            status: _process,
            input: mut to,
            output,
        } = self.start(function, args).await?;
        let (mut bytes, mut output) = (Vec::new(), output.take(4 << 20));
        let write = async move {
            // It says why it has stopped reading.
            let _ = tokio::io::copy_buf(&mut input, &mut to).await;
        };
        let ended = tokio::time::timeout(limit, async {
            tokio::join!(write, output.read_to_end(&mut bytes))
        })
        .await;
        let late = |_| {
            Error::new(
                ErrorKind::Timeout,
                format!("no answer within {} s", limit.as_secs()),
            )
        };
        drop(ended.map_err(late)?);
        self.outcome(&bytes)
    }

    /// What a function has printed, by the status on the last line.
    pub(super) fn outcome(&self, printed: &[u8]) -> Result<String> {
        let text = String::from_utf8_lossy(printed);
        let (said, status) = text.trim_end().rsplit_once('\n').unwrap_or_default();
        match status.parse::<u8>() {
            Ok(0) => Ok(said.to_owned()),
            Ok(_) => {
                let said = shorten(&self.reporter().clean(said.trim()), 2000);
                Err(match said.rsplit_once(&format!("\n{HINT_FIELD}")) {
                    Some((message, hint)) => Error::new(ErrorKind::NodeFailed, message).hint(hint),
                    None => Error::new(ErrorKind::NodeFailed, said),
                })
            }
            Err(_) => Err(Error::new(
                ErrorKind::Transient,
                "the connection was closed",
            )),
        }
    }

    pub(crate) async fn call(&self, function: &str) -> Result<String> {
        self.call_with(function, &[]).await
    }

    pub(crate) async fn call_with(&self, function: &str, args: &[&str]) -> Result<String> {
        self.send(function, args, b"", TIMEOUT).await
    }
}
