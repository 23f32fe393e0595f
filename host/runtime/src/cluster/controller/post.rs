//! The way to a controller's directory, and what is seen there.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use raylift_core::config::controller::Autoscaler;
use raylift_core::shell::quote;
use raylift_core::text::shorten;
use tokio::io::{AsyncBufRead, AsyncReadExt, BufReader};

use super::{ControllerReport, InstalledVersions};
use crate::cluster::Cluster;
use crate::cluster::observe::View;
use crate::node::{Session, Shell, scripts};
use crate::ssh::not_run;
use crate::{Error, ErrorKind, Launcher, Result};

const ON_HEAD: &str = "dir=$state/controller program=\n";
/// For all but an upload.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub(super) enum ControllerChannel {
    Head(Shell),
    /// `on_head` is for a head's controller that looks at its own directory.
    Here {
        launcher: Launcher,
        directory: PathBuf,
        on_head: bool,
    },
}

#[derive(Clone, Default)]
pub(in crate::cluster) struct ControllerProbe {
    /// As bash names them: `linux-gnu x86_64`.
    pub(super) system: String,
    pub(super) now: u64,
    pub(super) installed: bool,
    /// The script that restarts it is running.
    pub(super) kept: bool,
    pub(in crate::cluster) runs: bool,
    pub(super) proven: bool,
    pub(super) paused: bool,
    /// A `down` or `stop` has begun.
    pub(in crate::cluster) removing: bool,
    /// The public half of the key that it has made for itself.
    pub(in crate::cluster) key: Option<String>,
    /// It was sent a private key instead.
    pub(super) has_sent_key: bool,
    /// The last line of one that has ended.
    pub(super) said: String,
    pub(super) armed: InstalledVersions,
    pub(in crate::cluster) notes: ControllerReport,
}

/// For the end of a script that has `$state`, which saves a round trip.
pub(in crate::cluster) fn show_on_head() -> String {
    format!("{ON_HEAD}{}show", scripts::CONTROLLER)
}

impl ControllerProbe {
    pub(in crate::cluster) fn parse<'a>(lines: impl Iterator<Item = &'a str>) -> Self {
        let mut seen = Self::default();
        for line in lines {
            match line.split_once(' ').unwrap_or((line, "")) {
                ("system", system) => seen.system = system.to_owned(),
                ("now", now) => seen.now = now.parse().unwrap_or(0),
                ("kept", _) => seen.kept = true,
                ("runs", _) => seen.runs = true,
                ("said", said) => seen.said = said.to_owned(),
                ("has", "order.json") => seen.installed = true,
                ("has", "proven") => seen.proven = true,
                ("has", "pause") => seen.paused = true,
                ("has", "removing") => seen.removing = true,
                ("has", "secrets/key") => seen.has_sent_key = true,
                ("key", line) => seen.key = super::keys::parse_key(line),
                ("armed", json) => seen.armed = serde_json::from_str(json).unwrap_or_default(),
                ("notes", json) => seen.notes = serde_json::from_str(json).unwrap_or_default(),
                _ => {}
            }
        }
        seen
    }

    pub(in crate::cluster) fn spent(&self) -> Option<f64> {
        self.notes.meter.filter(|_| self.runs).map(|meter| meter.spent(self.now))
    }

    pub(in crate::cluster) fn is_at_work(&self) -> bool {
        self.runs && !self.paused
    }
}

impl ControllerChannel {
    fn launcher(&self) -> &Launcher {
        match self {
            Self::Head(Shell { launcher, .. }) | Self::Here { launcher, .. } => launcher,
        }
    }

    /// Starts a function of `controller.sh`. The last line of its output has its status.
    pub(super) async fn start(&self, function: &str, args: &[&str]) -> Result<Session> {
        let call = format!("{}\n{function} \"$@\" 2>&1; printf '\\n%s\\n' $?", scripts::CONTROLLER);
        let (launcher, directory, on_head) = match self {
            Self::Here { launcher, directory, on_head } => (launcher, directory, *on_head),
            Self::Head(shell) => {
                let args = [&[shell.cluster_slug.as_str()], args].concat();
                return shell.link.session(&format!("{}{ON_HEAD}{call}", scripts::STATE_DIR), &args).await;
            }
        };
        let program = if on_head { String::new() } else { launcher.env.program.display().to_string() };
        let script = format!("dir={} program={}\n{call}", quote(&directory.display().to_string()), quote(&program));
        let mut command = launcher.env.command("bash");
        command.args(["--norc", "-c", &script, "raylift"]).args(args);
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
        let mut child = spawned.map_err(|error| not_run("bash", &error))?;
        let (input, output) = (child.stdin.take(), child.stdout.take());
        let (input, output) = input.zip(output).expect("both are piped");
        Ok(Session { child, input, output: BufReader::new(output) })
    }

    pub(super) async fn send(&self, function: &str, args: &[&str], input: &[u8], limit: Duration) -> Result<String> {
        if let Self::Here { launcher, directory, .. } = self
            && let Some(tenancy) = &launcher.tenancy
        {
            return tenancy.controllers.call(launcher, directory, function, args, input).await;
        }
        self.stream(function, args, input, limit).await
    }

    pub(super) async fn send_file(&self, file: fs_err::File, name: &str, limit: Duration) -> Result<()> {
        let size = file.metadata()?.len().to_string();
        let input = BufReader::with_capacity(1 << 20, tokio::fs::File::from_std(file.into_parts().0));
        self.stream("receive", &[&size, name], input, limit).await.map(drop)
    }

    async fn stream(
        &self,
        function: &str,
        args: &[&str],
        mut input: impl AsyncBufRead + Unpin,
        limit: Duration,
    ) -> Result<String> {
        let Session { child: _child, input: mut to, output } = self.start(function, args).await?;
        let (mut bytes, mut output) = (Vec::new(), output.take(4 << 20));
        let write = async move {
            // It says why it has stopped reading.
            let _ = tokio::io::copy_buf(&mut input, &mut to).await;
        };
        let ended = tokio::time::timeout(limit, async { tokio::join!(write, output.read_to_end(&mut bytes)) }).await;
        let text = String::from_utf8_lossy(&bytes);
        let (said, status) = text.trim_end().rsplit_once('\n').unwrap_or_default();
        match (ended, status.parse::<u8>()) {
            (Ok(_), Ok(0)) => Ok(said.to_owned()),
            (Ok(_), Ok(_)) => {
                Err(Error::new(ErrorKind::NodeFailed, shorten(&self.launcher().clean(said.trim()), 2000)))
            }
            (Ok(_), Err(_)) => Err(Error::new(ErrorKind::Transient, "the connection was closed")),
            (Err(_), _) => Err(Error::new(ErrorKind::Timeout, format!("no answer within {} s", limit.as_secs()))),
        }
    }

    pub(super) async fn call(&self, function: &str) -> Result<String> {
        self.call_with(function, &[]).await
    }

    pub(super) async fn call_with(&self, function: &str, args: &[&str]) -> Result<String> {
        self.send(function, args, b"", PATIENCE).await
    }
}

impl Cluster {
    pub(in crate::cluster) fn autoscaler(&self) -> Autoscaler {
        self.config().autoscaler(self.site.manifest(), self.is_hosted())
    }

    pub(super) fn directory_here(&self) -> PathBuf {
        self.launcher.env.dirs.state.join("controllers").join(self.provider()).join(self.slug())
    }

    pub(super) fn here(&self) -> ControllerChannel {
        ControllerChannel::Here { launcher: self.launcher.clone(), directory: self.directory_here(), on_head: false }
    }

    pub(super) fn has_files_here(&self) -> bool {
        self.namesake.is_none() && self.directory_here().exists()
    }

    pub(in crate::cluster) async fn look_here(&self) -> Result<ControllerProbe> {
        if !self.has_files_here() {
            return Ok(ControllerProbe::default());
        }
        Ok(ControllerProbe::parse(self.here().call("show").await?.lines()))
    }

    /// Each place that has a controller's files, the file's own choice first.
    pub(super) fn posts<'a>(&self, view: &'a View) -> Vec<(Autoscaler, ControllerChannel, &'a ControllerProbe)> {
        let head = view
            .head_shell()
            .filter(|_| !self.is_hosted())
            .map(|shell| (Autoscaler::Head, ControllerChannel::Head(shell), &view.head_files.controller));
        let here =
            (if self.is_hosted() { Autoscaler::Server } else { Autoscaler::Here }, self.here(), &view.controller_here);
        let mut posts: Vec<_> = head.into_iter().chain([here]).filter(|(.., seen)| seen.installed).collect();
        posts.sort_by_key(|(place, ..)| *place != self.autoscaler());
        posts
    }

    pub(in crate::cluster) fn sighting<'a>(&self, view: &'a View) -> Option<&'a ControllerProbe> {
        self.posts(view).first().map(|(.., seen)| *seen)
    }
}
