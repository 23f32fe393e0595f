//! What other commands ask of a controller, and tell it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use raylift_core::api::{
    ControllerStatus, Countdown, Error, ErrorKind, PluginVersions, RecentFailure, Result,
};
use raylift_core::autostop::explain_tag;
use raylift_core::config::controller::Autoscaler;
use raylift_core::health::MAX_MESSAGE_CHARS;
use raylift_core::plan::{Goal, MachineState};
use raylift_core::tags;
use raylift_core::text::{is_newer, shorten};
use raylift_remote::node::{Shell, log};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;

use super::observe::{ObserveOptions, View, observe};
use super::probe::{
    answering_hosts, has_local_controller, installed_controllers, local_channel,
    local_controller_directory,
};
use super::work::running_head;
use crate::cluster::Cluster;
use crate::controller::channel::{ControllerChannel, ControllerProbe};
use crate::controller::keys;

const BEAT: Duration = Duration::from_secs(1);
/// Where the file has no idle limit of its own, a command that ends sooner makes no connection for this.
const FIRST_BEAT_AFTER: Duration = Duration::from_secs(10);
const MAX_EVENT_BYTES: u64 = 1 << 20;

pub(crate) fn require_controller(cluster: &Cluster, what: &str) -> Result<()> {
    match cluster.autoscaler() {
        Autoscaler::Off => Err(Error::new(
            ErrorKind::Usage,
            format!("{what} needs an autoscaler, and the cluster has none"),
        )
        .hint("set `raylift.autoscaler` to `head` or `here`")),
        _ => Ok(()),
    }
}

/// The logins that a controller on the head would lack, each with whether that is certain. The provider must have listed its machines.
pub(crate) fn logins_missing_on_head(cluster: &Cluster) -> Vec<(Error, bool)> {
    let (location, file) = (&cluster.location, cluster.config().json().to_string());
    match cluster.autoscaler() {
        Autoscaler::Head => location
            .capabilities
            .credentials
            .missing_on_head(location.manifest(), &file),
        _ => Vec::new(),
    }
}

/// None where the controller has the plugin's version that `up` would use. A built-in's follows raylift's own.
pub(crate) fn plugin_versions(cluster: &Cluster, view: &View) -> Option<PluginVersions> {
    let (spec, own) = (&cluster.location.spec, &cluster.location.plugin);
    let (.., seen) = installed_controllers(cluster, view)
        .into_iter()
        .next()
        .filter(|_| !own.builtin)?;
    let installed = spec
        .digest
        .is_none()
        .then(|| cluster.connector.plugins.load(&spec.plugin).ok()?)
        .flatten();
    let installed = installed.as_ref().map_or(own, |installed| installed);
    let (controller, version) = (
        &seen.installed_versions.plugin_version,
        &installed.manifest.version,
    );
    (controller != version && !controller.is_empty()).then(|| {
        let had = cluster
            .connector
            .rolled_back_from(cluster.name().as_str(), installed);
        let has_gone_back = had.is_some_and(|had| !is_newer(controller, &had));
        PluginVersions {
            behind: is_newer(controller, version) && is_shared(cluster) && !has_gone_back,
            controller: shorten(&cluster.reporter.clean(controller), 40),
            installed: version.clone(),
        }
    })
}

/// Whether colleagues update the same controller.
pub(crate) fn is_shared(cluster: &Cluster) -> bool {
    cluster.autoscaler() == Autoscaler::Head
}

pub(crate) fn controller_status(
    cluster: &Cluster,
    view: &View,
    is_ready: bool,
) -> ControllerStatus {
    let clean = |text: &str| shorten(&cluster.reporter.clean(text), 2000);
    let unknown = ControllerStatus::unknown(cluster.autoscaler());
    let Some((place, _, seen)) = installed_controllers(cluster, view).into_iter().next() else {
        let in_charge = view
            .head_files
            .applied
            .as_ref()
            .and_then(|applied| applied.controller.rsplit_once(' '));
        let head_is_silent = view.head_files.controller.system.is_empty()
            && view.head().is_some_and(|(head, _)| {
                matches!(head.state, MachineState::Running | MachineState::Unknown)
            });
        return match in_charge.filter(|_| !cluster.is_local()) {
            Some((computer, _)) => {
                let trouble = Some(clean(&format!(
                    "it was started by {computer}, and can be seen only there"
                )));
                ControllerStatus {
                    place: Autoscaler::Here,
                    trouble,
                    ..unknown
                }
            }
            None if unknown.place == Autoscaler::Head && head_is_silent => unknown,
            None => ControllerStatus {
                running: Some(false),
                ..unknown
            },
        };
    };
    let notes = &seen.notes;
    let trouble = match () {
        () if !seen.runs => Some(seen.said.as_str()).filter(|said| !said.is_empty()),
        () if seen.paused => Some("a `down` has paused it until the next `up`"),
        () => notes
            .trouble
            .as_deref()
            .filter(|_| !(is_ready && notes.awaits_head)),
    };

    let autostop = notes.autostop.filter(|_| seen.runs).map(|rule| Countdown {
        action: rule.action,
        idle_minutes: rule.idle_minutes,
        max_age_minutes: rule.max_age_minutes,
        max_cost: rule.max_cost,
        seconds_left: notes.ends_at.map(|at| at.saturating_sub(seen.now)),
        kept_by: notes.kept_by.as_deref().map(clean),
    });
    ControllerStatus {
        place,
        running: Some(seen.runs),
        trouble: trouble.map(clean),
        autostop,
        failures: recent_failures(cluster, seen),
        ends_at_reboot: seen.ends_at_reboot,
        plugin_versions: plugin_versions(cluster, view),
    }
}

fn recent_failures(cluster: &Cluster, seen: &ControllerProbe) -> Vec<RecentFailure> {
    let clean = |text: &str| shorten(&cluster.reporter.clean(text), MAX_MESSAGE_CHARS);
    let failures = seen.notes.failures.iter().map(|failure| RecentFailure {
        seconds_ago: seen.now.saturating_sub(failure.time),
        node: clean(&failure.node),
        message: clean(&failure.message),
    });
    failures.collect()
}

/// The controller's recent failures, without asking for the rest of the status.
pub(crate) async fn controller_failures(cluster: &Cluster) -> Result<Vec<RecentFailure>> {
    if cluster.autoscaler() == Autoscaler::Off {
        return Ok(Vec::new());
    }
    let shown = controller_channel(cluster).await?.call("show").await?;
    Ok(recent_failures(
        cluster,
        &ControllerProbe::parse(shown.lines()),
    ))
}

/// The end of each log of a set-up that a controller on the head has done, by node.
pub(crate) async fn logs_on_head(
    cluster: &Cluster,
    node: Option<&str>,
) -> Result<BTreeMap<String, Vec<String>>> {
    let mut logs = BTreeMap::<_, Vec<_>>::new();
    if cluster.autoscaler() == Autoscaler::Head {
        let (bytes, file) = node.map_or(("20000", String::new()), |node| {
            ("2000000", log::file_name(node))
        });
        let printed = controller_channel(cluster)
            .await?
            .call_with("logs", &[bytes, &file])
            .await?;
        for (name, line) in printed.lines().filter_map(|line| line.split_once(".log/")) {
            logs.entry(cluster.reporter.clean(name))
                .or_default()
                .push(cluster.reporter.clean(line));
        }
    }
    Ok(logs)
}

/// Ends a controller, and removes its files and its logins.
pub(crate) async fn remove_controller(
    cluster: &Cluster,
    channel: &ControllerChannel,
    seen: &ControllerProbe,
) -> Result<()> {
    let mut hosts = cluster
        .location
        .named_shells(&seen.installed_versions.hosts);
    hosts.extend(if let ControllerChannel::Head(shell) = channel {
        Some(shell.clone())
    } else {
        None
    });
    let (key, marks) = (seen.key.as_deref(), [cluster.location.key_mark()]);
    tokio::join!(channel.call("remove"), keys::revoke(hosts, key, &marks))
        .0
        .map(drop)
}

/// For a head that stays on after `down`.
pub(crate) async fn remove_controller_from(cluster: &Cluster, head: &Shell) -> Result<()> {
    let removed = ControllerChannel::Head(head.clone())
        .call_with("remove", &["removing"])
        .await;
    // Named hosts are cleaned together, at the end.
    if cluster.location.capabilities.grants.ssh_hosts().is_empty() {
        keys::revoke(vec![head.clone()], None, &[cluster.location.key_mark()]).await;
    }
    removed
        .map(drop)
        .map_err(|error| error.context("cannot end the autoscaler"))
}

/// For a cluster that has been stopped. One on the head has ended with that.
pub(crate) async fn stop_local_controller(cluster: &Cluster) -> Result<()> {
    if has_local_controller(cluster) {
        local_channel(cluster)?.call("stop").await.map(drop)
    } else {
        Ok(())
    }
}

pub(crate) async fn remove_local_controller(cluster: &Cluster) -> Result<()> {
    if has_local_controller(cluster) && !cluster.opened.is_controller {
        local_channel(cluster)?.call("remove").await.map(drop)
    } else {
        Ok(())
    }
}

/// Keeps the controller from bringing back what is about to be removed or stopped. Its autostop still
/// covers a command that fails or is killed. Returns whether there is one.
pub(crate) async fn pause_controller(cluster: &Cluster, view: &View, goal: Goal) -> bool {
    let (channels, ends_cluster) = (
        installed_controllers(cluster, view),
        matches!(goal, Goal::Down | Goal::Stop),
    );
    for (_, channel, _) in channels
        .iter()
        .filter(|(.., seen)| !seen.paused || (ends_cluster && !seen.removing))
    {
        let paused = channel
            .call_with("pause", if ends_cluster { &["removing"] } else { &[] })
            .await;
        cluster
            .reporter
            .tolerate(paused.map_err(|error| error.context("cannot pause the autoscaler")));
    }
    !channels.is_empty()
}

/// When and why autostop has ended the cluster, where a record of that is left.
pub(crate) async fn why_it_ended(cluster: &Cluster, view: &View) -> Option<String> {
    let tagged = || explain_tag(view.head()?.1.machine.tag(tags::AUTOSTOPPED)?);
    if let Some(why) = view.local_controller.notes.ended.clone().or_else(tagged) {
        return Some(why);
    }
    let hosts = cluster.location.named_shells(&answering_hosts(cluster));
    let script = r#"cat "/var/tmp/raylift-$UID/$1/ended" 2>/dev/null"#;
    let read = |host: Shell| async move {
        host.transport
            .script(script, &[&host.cluster_slug], b"")
            .await
    };
    let texts = futures_util::future::join_all(hosts.into_iter().map(read)).await;
    texts
        .into_iter()
        .flatten()
        .map(|output| shorten(output.stdout.trim(), 500))
        .find(|text| !text.is_empty())
}

pub(crate) async fn controller_channel(cluster: &Cluster) -> Result<ControllerChannel> {
    if cluster.autoscaler() != Autoscaler::Head {
        return local_channel(cluster);
    }
    let view = observe(cluster, &ObserveOptions::HEAD).await?;
    running_head(cluster, &view)?
        .shell(0)
        .map(ControllerChannel::Head)
        .ok_or_else(|| cluster.not_running())
}

/// Changes a file in the controller's directory again and again.
pub(crate) async fn beat(cluster: &Cluster, marker: &str, every: Duration) -> Result<Infallible> {
    while cluster.autoscaler() != Autoscaler::Head {
        let _ = std::fs::write(local_controller_directory(cluster).join(marker), "\n");
        sleep(every).await;
    }
    let mut session = controller_channel(cluster)
        .await?
        .start("beat", &[marker])
        .await?;
    loop {
        session.input.write_all(b"\n").await?;
        sleep(every).await;
    }
}

/// While this runs, autostop does not take the cluster for idle.
pub(crate) async fn keep_in_use(cluster: &Cluster) -> Infallible {
    let idle_limit = cluster
        .config()
        .raylift
        .autostop
        .and_then(|rule| rule.idle());
    if cluster.autoscaler() == Autoscaler::Off {
        return std::future::pending().await;
    } else if idle_limit.is_none() {
        sleep(FIRST_BEAT_AFTER).await;
    }
    loop {
        let Err(error) = beat(cluster, "used", BEAT).await;
        tracing::debug!("cannot mark the cluster as used: {error}");
        sleep(idle_limit.map_or(FIRST_BEAT_AFTER, |limit| {
            (limit / 4).clamp(BEAT / 4, FIRST_BEAT_AFTER)
        }))
        .await;
    }
}

/// Passes on the controller's last events, each with its `time`. With `follow` it goes on for as
/// long as there is a controller.
pub(crate) async fn monitor(
    cluster: &Cluster,
    last: usize,
    follow: bool,
    mut on_event: impl FnMut(Value),
) -> Result<()> {
    require_controller(cluster, "`monitor`")?;
    let channel = controller_channel(cluster).await?;
    let seen = ControllerProbe::parse(channel.call("show").await?.lines());
    if !seen.installed && seen.notes.ended.is_none() {
        let message = format!(
            "cluster `{}` has no autoscaler that can be seen from here",
            cluster.name()
        );
        return Err(Error::new(ErrorKind::NotFound, message).hint("`raylift up` starts one"));
    } else if seen.installed && !seen.runs {
        cluster.reporter.warn(
            "the autoscaler is not running",
            Some("`raylift up` starts it"),
        );
    }
    let mut session = channel
        .start(
            "events",
            &[&last.to_string(), if follow { "follow" } else { "" }],
        )
        .await?;
    let mut line = Vec::new();
    while (&mut session.output)
        .take(MAX_EVENT_BYTES)
        .read_until(b'\n', &mut line)
        .await?
        > 0
    {
        match serde_json::from_slice(&std::mem::take(&mut line)) {
            Ok(mut event @ Value::Object(_)) => {
                cluster.reporter.clean_all(&mut event);
                on_event(event);
            }
            Ok(Value::Number(_)) => return Ok(()),
            _ => {}
        }
    }
    Err(Error::new(
        ErrorKind::Transient,
        "the connection to the autoscaler was closed",
    ))
}

/// While `work` runs, autostop does not take the cluster for idle.
pub(crate) async fn while_in_use<T>(cluster: &Cluster, work: impl Future<Output = T>) -> T {
    tokio::select! {
        outcome = work => outcome,
        never = keep_in_use(cluster) => match never {},
    }
}
