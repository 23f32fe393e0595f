//! The head as the meeting point: its token, its applied config, and the way to its Ray.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use raylift_core::config::Config;
use raylift_core::config::start::Ports;
use raylift_core::tags;
use raylift_core::text::Secret;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::sleep;

use super::Cluster;
use super::controller::{self, ControllerProbe};
use crate::capability::http::resolve;
use crate::node::{Link, Session, Shell, docker, scripts};
use crate::plugin::machine::{Machine, Route};
use crate::ray::{Gcs, Stream};
use crate::spec::ClusterSpec;
use crate::{Error, ErrorKind, Result, files};

const FORMAT: u32 = 1;

/// What was last applied to the cluster, from whichever computer.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct AppliedConfig {
    format: u32,
    pub(super) generation: u32,
    /// Of the desired state, so it is the same for every user of one file.
    pub(super) digest: String,
    pub(super) by: String,
    pub(super) launched_by: String,
    /// Set where `rsync-up` has changed the mounts since.
    pub(super) synced: Option<Synced>,
    /// The computer whose controller is in charge, where that is not the head.
    pub(super) controller: String,
    /// Where the cluster may have machines. The last is the applied one.
    pub(super) places: Vec<AppliedLocation>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Synced {
    /// Of the mounted files. It is empty unless every node has got them.
    pub(super) digest: String,
    pub(super) by: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct AppliedLocation {
    pub(super) location: String,
    pub(super) config: Value,
}

impl AppliedConfig {
    /// The one that follows this.
    pub(super) fn next(&self, generation: u32, digest: &str, cluster: &Cluster, specs: &[&ClusterSpec]) -> Self {
        let places = specs
            .iter()
            .map(|spec| AppliedLocation { location: spec.location.clone(), config: spec.config.json().clone() })
            .collect();
        Self {
            format: FORMAT,
            generation,
            digest: digest.to_owned(),
            by: cluster.actor(),
            launched_by: self.launcher().map_or_else(|| cluster.actor(), str::to_owned),
            synced: self.synced.clone(),
            controller: cluster.controlling_computer(),
            places,
        }
    }

    /// raylift 0.1 recorded only who applied the config last.
    pub(super) fn launcher(&self) -> Option<&str> {
        [&self.launched_by, &self.by].into_iter().map(String::as_str).find(|name| !name.is_empty())
    }

    pub(super) fn with_synced(self, synced: Option<Synced>) -> Self {
        Self { synced, ..self }
    }

    pub(super) fn is_newer_format(&self) -> bool {
        self.format > FORMAT
    }

    pub(super) async fn write(&self, shell: &Shell) -> Result<()> {
        let script = r#"umask 077; cat >"$state/applied.new" && mv "$state/applied.new" "$state/applied.json""#;
        shell
            .state_script(script, &[], json!(self).to_string().as_bytes())
            .await?
            .or_fail("record the config on the head")
            .map(drop)
    }
}

#[derive(Clone, Default)]
pub(super) struct HeadFiles {
    pub(super) token: Option<Secret>,
    pub(super) applied: Option<AppliedConfig>,
    /// What `ray up` applied, for a cluster that it started.
    pub(super) from_ray: Option<Value>,
    pub(super) controller: ControllerProbe,
    /// What is to happen once a command has ended, in words.
    pub(super) deferred: Vec<String>,
}

fn port_of(route: Option<&Route>) -> Option<u16> {
    if let Some(Route::Port(port)) = route { Some(*port) } else { None }
}

/// The ports on which this config would start the head's Ray.
pub(super) fn wanted_ports(config: &Config, head: &Machine) -> Ports {
    config.ports(port_of(head.gcs.as_ref()), port_of(head.dashboard.as_ref()))
}

/// The ports on which it was started.
pub(super) fn running_ports(config: &Config, head: &Machine) -> Ports {
    let wanted = wanted_ports(config, head);
    let tagged = |key| head.tag(key).and_then(|port| port.parse().ok());
    Ports {
        gcs: config.raylift.gcs_port.or(tagged(tags::GCS_PORT)).unwrap_or(wanted.gcs),
        dashboard: tagged(tags::DASHBOARD_PORT).unwrap_or(wanted.dashboard),
    }
}

impl Cluster {
    fn token_path(&self) -> std::path::PathBuf {
        self.launcher.env.dirs.state.join("tokens").join(self.slug())
    }

    /// The token for a head that the host cannot reach, which therefore stays on this computer.
    pub(super) fn local_token(&self) -> Result<Secret> {
        if !self.token_path().exists() {
            files::write_private(&self.token_path(), files::random_hex::<32>().as_bytes())?;
        }
        let token = Secret::new(fs_err::read_to_string(self.token_path())?);
        self.launcher.hide(&token);
        Ok(token)
    }

    pub(super) fn forget_local_token(&self) -> Result<()> {
        Ok(files::optional(fs_err::remove_file(self.token_path())).map(drop)?)
    }

    pub(super) async fn read_head(&self, shell: Option<&Shell>, adopting: bool) -> Result<HeadFiles> {
        let Some(shell) = shell else {
            return Ok(HeadFiles {
                token: self.token_path().exists().then(|| self.local_token()).transpose()?,
                ..HeadFiles::default()
            });
        };
        let staging = docker::staging_path(self.config(), "");
        let script = format!("{}{}", scripts::READ_HEAD, controller::show_on_head());
        let text = shell
            .state_script(&script, &[&staging, if adopting { "yes" } else { "" }], b"")
            .await?
            .or_fail("read the head's files")?;
        let mut lines = text.lines().map(str::trim);
        let token =
            lines.next().filter(|token| !token.is_empty()).map(Secret::new).inspect(|token| self.launcher.hide(token));
        let applied = lines.next().and_then(|line| serde_json::from_str(line).ok());
        let from_ray = lines.next().and_then(|line| serde_json::from_str::<Value>(line).ok());
        let from_ray = from_ray.filter(|config| config["provider"]["type"] != "readonly");
        let deferred = lines.clone().filter_map(super::deferred::describe).collect();
        Ok(HeadFiles { token, applied, from_ray, deferred, controller: ControllerProbe::parse(lines) })
    }

    /// None means for certain that nothing listens on the port.
    pub(super) async fn dial(
        &self,
        head: &Machine,
        shell: Option<&Shell>,
        port: u16,
        route: Option<&Route>,
    ) -> Result<Option<Box<dyn Stream>>> {
        let unreachable = |why: String| {
            Error::new(ErrorKind::Transient, format!("cannot reach Ray on the head: {}", self.launcher.clean(&why)))
        };
        let addresses = match (route, shell.map(|shell| &shell.link)) {
            (Some(Route::Url(url)), _) => {
                resolve(&self.site.powers.grants.permit(url)?).await.map_err(|error| unreachable(error.to_string()))?
            }
            (_, Some(link)) if matches!(link, Link::Local { .. }) || self.site.spec.on_head.is_some() => {
                let own = head.ip().and_then(|ip| ip.parse::<IpAddr>().ok()).filter(|ip| *ip != Ipv4Addr::LOCALHOST);
                [Ipv4Addr::LOCALHOST.into()].into_iter().chain(own).map(|ip| (ip, port).into()).collect()
            }
            (_, Some(link)) => {
                let mut session =
                    link.session(scripts::DIAL, &[head.ip().unwrap_or("127.0.0.1"), &port.to_string()]).await?;
                return match tokio::time::timeout(link.patience(), session.line()).await.ok().flatten().as_deref() {
                    Some("open") => Ok(Some(Box::new(Tunnel(session)))),
                    Some("refused") => Ok(None),
                    other => Err(unreachable(other.unwrap_or("no answer").to_owned())),
                };
            }
            (_, None) => return Err(unreachable("the provider gives no way to it".into())),
        };
        match tokio::time::timeout(self.config().raylift.connect_timeout(), TcpStream::connect(&*addresses)).await {
            Ok(Ok(stream)) => Ok(stream.set_nodelay(true).map(|()| Some(Box::new(stream) as _))?),
            Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => Ok(None),
            Ok(Err(error)) => Err(unreachable(error.to_string())),
            Err(_) => Err(unreachable("no answer".into())),
        }
    }

    pub(super) async fn await_port(&self, head: &Machine, shell: &Shell, port: u16) {
        if let Link::Local { .. } = shell.link {
            while !matches!(self.dial(head, Some(shell), port, None).await, Ok(Some(_))) {
                sleep(Duration::from_millis(50)).await;
            }
            return;
        }
        // The head does the waiting, since each try from here would cost a session.
        let args = [head.ip().unwrap_or("127.0.0.1"), &port.to_string()];
        let said = async || shell.link.session(scripts::AWAIT_PORT, &args).await.ok()?.line().await;
        while said().await.as_deref() != Some("open") {
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// The head's files, and its GCS unless that is certainly not running.
    pub(super) async fn meet(
        &self,
        head: &Machine,
        shell: Option<&Shell>,
        adopting: bool,
    ) -> (HeadFiles, Result<Option<Gcs>>) {
        let dial = |config| async move {
            match self.config().raylift.wait_for_ray {
                true => self.dial(head, shell, running_ports(config, head).gcs, head.gcs.as_ref()).await,
                false => Ok(None),
            }
        };
        let (files, mut stream) = tokio::join!(self.read_head(shell, adopting), dial(self.config()));
        let files = match files {
            Ok(files) => files,
            Err(error) => return (HeadFiles::default(), Err(error)),
        };
        // The file may have been edited since `ray up` started the head.
        let launched = files.from_ray.clone().and_then(|json| Config::try_from(json).ok());
        if let (Ok(None), Some(launched)) = (&stream, &launched) {
            stream = dial(launched).await;
        }
        let gcs = match stream {
            Ok(Some(stream)) => Gcs::connect(stream, files.token.clone(), &self.launcher.env).await.map(Some),
            other => other.map(|_| None),
        };
        (files, gcs)
    }
}

/// A port on the head, through the input and output of a script there.
struct Tunnel(Session);

impl AsyncRead for Tunnel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.output).poll_read(context, buffer)
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0.input).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.input).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.input).poll_shutdown(context)
    }
}
