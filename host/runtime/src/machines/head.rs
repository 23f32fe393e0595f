//! The shared state on the head: its token, its applied config, and the connection to its Ray.

use std::time::Duration;

use data_encoding::BASE64;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::Config;
use raylift_core::config::start::Ports;
use raylift_core::tags;
use raylift_core::text::Secret;
use raylift_plugin::machine::{Machine, Route};
use raylift_ray::gcs::Gcs;
use raylift_remote::node::{Shell, docker};
use raylift_remote::scripts;
use raylift_remote::transport::{Dialed, dial_this_host};
use raylift_sys::network::{Stream, Tls, resolve_granted};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::deferred;
use super::probe::controlling_machine;
use crate::cluster::Cluster;
use crate::controller::channel::{ControllerProbe, show_on_head};
use crate::spec::ClusterSpec;

const FORMAT: u32 = 1;

/// What was last applied to the cluster, from whichever machine.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct AppliedConfig {
    format: u32,
    pub(crate) generation: u32,
    /// Of the desired state, so it is the same for every user of one file.
    pub(crate) digest: String,
    pub(crate) by: String,
    pub(crate) launched_by: String,
    /// Set where `rsync-up` has changed the mounts since.
    pub(crate) synced: Option<Synced>,
    /// The machine whose controller is in charge, where that is not the head.
    pub(crate) controller: String,
    /// Where the cluster may have machines. The last is the applied one.
    pub(crate) places: Vec<AppliedLocation>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Synced {
    /// Of the mounted files. It is empty unless every node has got them.
    pub(crate) digest: String,
    pub(crate) by: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct AppliedLocation {
    pub(crate) location: String,
    pub(crate) config: Value,
}

impl AppliedConfig {
    /// The one that follows this.
    pub(crate) fn next(
        &self,
        generation: u32,
        digest: &str,
        cluster: &Cluster,
        specs: &[&ClusterSpec],
    ) -> Self {
        let places = specs
            .iter()
            .map(|spec| AppliedLocation {
                location: spec.location.clone(),
                config: spec.config.json().clone(),
            })
            .collect();
        Self {
            format: FORMAT,
            generation,
            digest: digest.to_owned(),
            by: cluster.actor(),
            launched_by: self
                .first_launcher()
                .map_or_else(|| cluster.actor(), str::to_owned),
            synced: self.synced.clone(),
            controller: controlling_machine(cluster),
            places,
        }
    }

    /// raylift 0.1 recorded only who applied the config last.
    pub(crate) fn first_launcher(&self) -> Option<&str> {
        [&self.launched_by, &self.by]
            .into_iter()
            .map(String::as_str)
            .find(|name| !name.is_empty())
    }

    pub(crate) fn with_synced(self, synced: Option<Synced>) -> Self {
        Self { synced, ..self }
    }

    pub(crate) fn is_newer_format(&self) -> bool {
        self.format > FORMAT
    }

    pub(crate) async fn write(&self, shell: &Shell) -> Result<()> {
        let script = r#"umask 077; cat >"$state/applied.new" && mv "$state/applied.new" "$state/applied.json""#;
        shell
            .state_script(script, &[], json!(self).to_string().as_bytes())
            .await?
            .or_fail("record the config on the head")
            .map(drop)
    }
}

#[derive(Clone, Default)]
pub(crate) struct HeadFiles {
    pub(crate) token: Option<Secret>,
    /// Where the start commands have turned on TLS.
    pub(crate) tls: Option<Tls>,
    pub(crate) applied: Option<AppliedConfig>,
    /// What `ray up` applied, for a cluster that it started.
    pub(crate) from_ray: Option<Value>,
    pub(crate) controller: ControllerProbe,
    /// What is to happen once a command has ended, in words.
    pub(crate) deferred: Vec<String>,
}

/// Reads Ray's certificate, key and authority.
fn parse_tls(line: &str) -> Option<Tls> {
    let mut files = line
        .split(' ')
        .map(|file| String::from_utf8(BASE64.decode(file.as_bytes()).ok()?).ok());
    Some(Tls {
        identity: Some((files.next()??, Secret::new(files.next()??))),
        authority: files.next()?,
        // The stream leads to the head's own loopback, over a connection whose host key is checked.
        insecure: true,
        ..Tls::default()
    })
}

pub(super) fn port_of(route: Option<&Route>) -> Option<u16> {
    if let Some(Route::Port(port)) = route {
        Some(*port)
    } else {
        None
    }
}

/// The ports on which this config would start the head's Ray.
pub(crate) fn wanted_ports(config: &Config, head: &Machine) -> Ports {
    config.ports(port_of(head.gcs.as_ref()), port_of(head.dashboard.as_ref()))
}

/// The ports on which it was started.
pub(crate) fn running_ports(config: &Config, head: &Machine) -> Ports {
    let wanted = wanted_ports(config, head);
    let tagged = |key| head.tag(key).and_then(|port| port.parse().ok());
    Ports {
        gcs: config
            .raylift
            .gcs_port
            .or(tagged(tags::GCS_PORT))
            .unwrap_or(wanted.gcs),
        dashboard: tagged(tags::DASHBOARD_PORT).unwrap_or(wanted.dashboard),
    }
}

pub(crate) async fn read_head(
    cluster: &Cluster,
    shell: Option<&Shell>,
    adopting: bool,
) -> Result<HeadFiles> {
    let Some(shell) = shell else {
        return Ok(HeadFiles {
            token: cluster
                .token_path()
                .exists()
                .then(|| cluster.local_token())
                .transpose()?,
            ..HeadFiles::default()
        });
    };
    let staging = docker::staging_path(cluster.config(), "");
    let script = format!("{}{}", scripts::READ_HEAD, show_on_head());
    let text = shell
        .state_script(&script, &[&staging, if adopting { "yes" } else { "" }], b"")
        .await?
        .or_fail("read the head's files")?;
    let mut lines = text.lines().map(str::trim);
    let token = lines
        .next()
        .filter(|token| !token.is_empty())
        .map(Secret::new)
        .inspect(|token| cluster.reporter.hide(token));
    let applied = lines
        .next()
        .and_then(|line| serde_json::from_str(line).ok());
    let from_ray = lines
        .next()
        .and_then(|line| serde_json::from_str::<Value>(line).ok());
    let from_ray = from_ray.filter(|config| config["provider"]["type"] != "readonly");
    let tls = lines
        .clone()
        .find_map(|line| parse_tls(line.strip_prefix("tls ")?));
    let deferred = lines.clone().filter_map(deferred::describe).collect();
    Ok(HeadFiles {
        token,
        tls,
        applied,
        from_ray,
        deferred,
        controller: ControllerProbe::parse(lines),
    })
}

/// None means for certain that nothing listens on the port.
pub(crate) async fn dial_head(
    cluster: &Cluster,
    head: &Machine,
    shell: Option<&Shell>,
    port: u16,
    route: Option<&Route>,
) -> Result<Option<Box<dyn Stream>>> {
    let limit = cluster.config().raylift.connect_timeout();
    let dialed = match (route, shell) {
        (Some(Route::Url(url)), _) => {
            match resolve_granted(&cluster.location.capabilities.grants.permit(url)?).await {
                Ok(addresses) => Dialed::connect(&addresses, limit).await?,
                Err(error) => Dialed::Failed(error.to_string()),
            }
        }
        (_, Some(shell)) if cluster.location.spec.on_head.is_some() => {
            match dial_this_host(head.ip(), port, limit).await? {
                // The dashboard may listen on only one of the host's other addresses.
                Dialed::Refused if port != running_ports(cluster.config(), head).gcs => {
                    shell.transport.dial(head.ip(), port, limit).await?
                }
                dialed => dialed,
            }
        }
        (_, Some(shell)) => shell.transport.dial(head.ip(), port, limit).await?,
        (_, None) => Dialed::Failed("the provider gives no way to it".into()),
    };
    match dialed {
        Dialed::Open(stream) => Ok(Some(stream)),
        Dialed::Refused => Ok(None),
        Dialed::Failed(why) => Err(Error::new(
            ErrorKind::Transient,
            format!(
                "cannot reach Ray on the head: {}",
                cluster.reporter.clean(&why)
            ),
        )),
    }
}

pub(crate) async fn await_port(cluster: &Cluster, head: &Machine, shell: &Shell, port: u16) {
    if shell.transport.is_local() {
        while !matches!(
            dial_head(cluster, head, Some(shell), port, None).await,
            Ok(Some(_))
        ) {
            sleep(Duration::from_millis(50)).await;
        }
        return;
    }
    // The head does the waiting, since each try from here would cost a session.
    let args = [head.ip().unwrap_or("127.0.0.1"), &port.to_string()];
    let said = async || {
        shell
            .transport
            .session(scripts::AWAIT_PORT, &args)
            .await
            .ok()?
            .line()
            .await
    };
    while said().await.as_deref() != Some("open") {
        sleep(Duration::from_secs(1)).await;
    }
}

/// The head's files, and its GCS unless that is certainly not running.
pub(crate) async fn connect_to_head(
    cluster: &Cluster,
    head: &Machine,
    shell: Option<&Shell>,
    adopting: bool,
) -> (HeadFiles, Result<Option<Gcs>>) {
    let dial_gcs = |config| async move {
        match cluster.config().raylift.wait_for_ray {
            true => {
                dial_head(
                    cluster,
                    head,
                    shell,
                    running_ports(config, head).gcs,
                    head.gcs.as_ref(),
                )
                .await
            }
            false => Ok(None),
        }
    };
    let (files, mut stream) = tokio::join!(
        read_head(cluster, shell, adopting),
        dial_gcs(cluster.config())
    );
    let files = match files {
        Ok(files) => files,
        Err(error) => return (HeadFiles::default(), Err(error)),
    };
    // The file may have been edited since `ray up` started the head.
    let launched = files
        .from_ray
        .clone()
        .and_then(|json| Config::try_from(json).ok());
    if let (Ok(None), Some(launched)) = (&stream, &launched) {
        stream = dial_gcs(launched).await;
    }
    let stream = match (stream, &files.tls) {
        (Ok(Some(stream)), Some(tls)) => {
            let secured = timeout(
                cluster.config().raylift.connect_timeout(),
                tls.for_grpc(stream),
            )
            .await;
            secured
                .unwrap_or_else(|_| Err(Error::new(ErrorKind::Transient, "Ray does not answer")))
                .map(Some)
        }
        (stream, _) => stream,
    };
    let gcs = match stream {
        Ok(Some(stream)) => cluster
            .location
            .hosts
            .gcs(stream, files.token.clone())
            .await
            .map(Some),
        other => other.map(|_| None),
    };
    (files, gcs)
}
