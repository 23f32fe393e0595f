//! What other commands ask of a controller, and tell it.

use std::convert::Infallible;
use std::time::Duration;

use raylift_core::config::controller::{Autoscaler, Ending};
use raylift_core::plan::{Goal, MachineState};
use raylift_core::tags;
use raylift_core::text::shorten;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;

use super::bundle::Bundle;
use super::post::ControllerChannel;
use super::{ControllerProbe, HEAD_NOT_READY, RecentFailure};
use crate::cluster::Cluster;
use crate::cluster::observe::{ObserveOptions, View};
use crate::node::Shell;
use crate::ray::submission::Submission;
use crate::{Error, ErrorKind, Result};

const BEAT: Duration = Duration::from_secs(1);
/// Where the file has no idle limit of its own, a command that ends sooner makes no connection for this.
const FIRST_BEAT_AFTER: Duration = Duration::from_secs(10);
const MAX_EVENT_BYTES: u64 = 1 << 20;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ControllerStatus {
    pub place: Autoscaler,
    /// None where that could not be asked.
    pub running: Option<bool>,
    /// Why it is not running, or changes nothing.
    pub trouble: Option<String>,
    pub autostop: Option<Countdown>,
    /// The latest last.
    pub failures: Vec<RecentFailure>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Countdown {
    pub action: Ending,
    pub idle_minutes: Option<f64>,
    pub max_age_minutes: Option<f64>,
    pub max_cost: Option<f64>,
    /// None while there is work and no maximum age.
    pub seconds_left: Option<u64>,
}

impl ControllerStatus {
    pub(in crate::cluster) fn unknown(place: Autoscaler) -> Self {
        Self { place, running: None, trouble: None, autostop: None, failures: Vec::new() }
    }
}

impl Cluster {
    pub fn require_controller(&self, what: &str) -> Result<()> {
        match self.autoscaler() {
            _ if self.is_managed() => Err(Error::new(
                ErrorKind::Usage,
                format!("{what} needs a controller, and `{}` scales its clusters itself", self.provider()),
            )),
            Autoscaler::Off => {
                Err(Error::new(ErrorKind::Usage, format!("{what} needs a controller, and the cluster has none"))
                    .hint("set `raylift.autoscaler` to `head` or `here`"))
            }
            _ => Ok(()),
        }
    }

    pub(in crate::cluster) fn controller_status(&self, view: &View, is_ready: bool) -> ControllerStatus {
        let clean = |text: &str| shorten(&self.launcher.clean(text), 2000);
        let unknown = ControllerStatus::unknown(self.autoscaler());
        let Some((place, _, seen)) = self.posts(view).into_iter().next() else {
            let in_charge = view.head_files.applied.as_ref().and_then(|applied| applied.controller.rsplit_once(' '));
            let head_is_silent = view.head_files.controller.system.is_empty()
                && view
                    .head()
                    .is_some_and(|(head, _)| matches!(head.state, MachineState::Running | MachineState::Unknown));
            return match in_charge.filter(|_| !self.is_local()) {
                Some((computer, _)) => {
                    let trouble = Some(clean(&format!("it was started by {computer}, and can be seen only there")));
                    ControllerStatus { place: Autoscaler::Here, trouble, ..unknown }
                }
                None if unknown.place == Autoscaler::Head && head_is_silent => unknown,
                None => ControllerStatus { running: Some(false), ..unknown },
            };
        };
        let notes = &seen.notes;
        let trouble = match () {
            () if !seen.runs => Some(seen.said.as_str()).filter(|said| !said.is_empty()),
            () if seen.paused => Some("a `down` has paused it until the next `up`"),
            () => notes.trouble.as_deref().filter(|why| !(is_ready && HEAD_NOT_READY.contains(why))),
        };
        let failures = notes.failures.iter().map(|failure| RecentFailure {
            seconds_ago: seen.now.saturating_sub(failure.time),
            node: clean(&failure.node),
            message: clean(&failure.message),
        });
        let autostop = notes.autostop.filter(|_| seen.runs).map(|rule| Countdown {
            action: rule.action,
            idle_minutes: rule.idle_minutes,
            max_age_minutes: rule.max_age_minutes,
            max_cost: rule.max_cost,
            seconds_left: notes.ends_at.map(|at| at.saturating_sub(seen.now)),
        });
        ControllerStatus {
            place,
            running: Some(seen.runs),
            trouble: trouble.map(clean),
            autostop,
            failures: failures.collect(),
        }
    }

    /// Ends a controller, and removes its files and its logins.
    pub(super) async fn dismiss(&self, post: &ControllerChannel, seen: &ControllerProbe) -> Result<()> {
        let mut hosts = self.site.named_shells(&seen.armed.hosts);
        hosts.extend(if let ControllerChannel::Head(shell) = post { Some(shell.clone()) } else { None });
        let (key, marks) = (seen.key.as_deref(), [self.site.key_mark()]);
        tokio::join!(post.call("remove"), super::keys::revoke(hosts, key, &marks)).0.map(drop)
    }

    /// For a head that stays on after `down`.
    pub(in crate::cluster) async fn remove_controller_from(&self, head: &Shell) -> Result<()> {
        let removed = ControllerChannel::Head(head.clone()).call_with("remove", &["removing"]).await;
        // Named hosts are cleaned together, at the end.
        if self.site.powers.grants.ssh_hosts().is_empty() {
            super::keys::revoke(vec![head.clone()], None, &[self.site.key_mark()]).await;
        }
        removed.map(drop).map_err(|error| error.context("cannot end the controller"))
    }

    /// For a cluster that has been stopped. One on the head has ended with that.
    pub(in crate::cluster) async fn stop_controller_here(&self) -> Result<()> {
        if self.has_files_here() { self.here().call("stop").await.map(drop) } else { Ok(()) }
    }

    pub(in crate::cluster) async fn dismiss_here(&self) -> Result<()> {
        if self.has_files_here() && !self.is_controller { self.here().call("remove").await.map(drop) } else { Ok(()) }
    }

    /// Keeps the controller from bringing back what is about to be removed or stopped. Its autostop still
    /// covers a command that fails or is killed. Says whether there is one.
    pub(in crate::cluster) async fn pause_controller(&self, view: &View, goal: Goal) -> bool {
        let (posts, ends_cluster) = (self.posts(view), matches!(goal, Goal::Down | Goal::Stop));
        for (_, post, _) in posts.iter().filter(|(.., seen)| !seen.paused || (ends_cluster && !seen.removing)) {
            let paused = post.call_with("pause", if ends_cluster { &["removing"] } else { &[] }).await;
            self.launcher.tolerate(paused.map_err(|error| error.context("cannot pause the controller")));
        }
        !posts.is_empty()
    }

    /// When and why autostop has ended the cluster, where a record of that is left.
    pub(in crate::cluster) async fn why_it_ended(&self, view: &View) -> Option<String> {
        let tagged = || super::autostop::explain_tag(view.head()?.1.machine.tag(tags::AUTOSTOPPED)?);
        if let Some(why) = view.controller_here.notes.ended.clone().or_else(tagged) {
            return Some(why);
        }
        let hosts = self.site.named_shells(&self.answering_hosts());
        let script = r#"cat "/var/tmp/raylift-$UID/$1/ended" 2>/dev/null"#;
        let read = |host: Shell| async move { host.link.script(script, &[&host.cluster_slug], b"").await };
        let texts = futures_util::future::join_all(hosts.into_iter().map(read)).await;
        texts.into_iter().flatten().map(|output| shorten(output.stdout.trim(), 500)).find(|text| !text.is_empty())
    }

    async fn post(&self) -> Result<ControllerChannel> {
        if self.autoscaler() != Autoscaler::Head {
            return Ok(self.here());
        }
        let view =
            self.observe(&ObserveOptions { head_only: true, skip_ray: true, ..ObserveOptions::default() }).await?;
        self.running_head(&view)?.shell(0).map(ControllerChannel::Head).ok_or_else(|| self.not_running())
    }

    async fn beat(&self) -> Result<Infallible> {
        while self.is_hosted() {
            self.mark_as_used();
            sleep(BEAT).await;
        }
        let mut session = self.post().await?.start("beat", &[]).await?;
        loop {
            session.input.write_all(b"\n").await?;
            sleep(BEAT).await;
        }
    }

    /// While `work` runs, autostop does not take the cluster for idle.
    pub async fn while_in_use<T>(&self, work: impl Future<Output = T>) -> T {
        let idle_limit = self.config().raylift.autostop.and_then(|rule| rule.idle());
        let beats = async {
            if idle_limit.is_none() {
                sleep(FIRST_BEAT_AFTER).await;
            }
            loop {
                let Err(error) = self.beat().await;
                tracing::debug!("cannot mark the cluster as used: {error}");
                sleep(idle_limit.map_or(FIRST_BEAT_AFTER, |limit| (limit / 4).clamp(BEAT / 4, FIRST_BEAT_AFTER))).await;
            }
        };
        tokio::select! {
            outcome = work => outcome,
            never = beats, if self.autoscaler() != Autoscaler::Off => never,
        }
    }

    /// Passes on the controller's last events, each with its `time`. With `follow` it goes on for as
    /// long as there is a controller.
    pub async fn monitor(&self, last: usize, follow: bool, mut on_event: impl FnMut(Value)) -> Result<()> {
        self.require_controller("`monitor`")?;
        let post = self.post().await?;
        let seen = ControllerProbe::parse(post.call("show").await?.lines());
        if !seen.installed && seen.notes.ended.is_none() {
            let message = format!("cluster `{}` has no controller that can be seen from here", self.name());
            return Err(Error::new(ErrorKind::NotFound, message).hint("`raylift up` starts one"));
        } else if seen.installed && !seen.runs {
            self.launcher.warn("the controller is not running", Some("`raylift up` starts it"));
        }
        let mut session = post.start("events", &[&last.to_string(), if follow { "follow" } else { "" }]).await?;
        let mut line = Vec::new();
        while (&mut session.output).take(MAX_EVENT_BYTES).read_until(b'\n', &mut line).await? > 0 {
            match serde_json::from_slice(&std::mem::take(&mut line)) {
                Ok(mut event @ Value::Object(_)) => {
                    self.launcher.clean_all(&mut event);
                    on_event(event);
                }
                Ok(Value::Number(_)) => return Ok(()),
                _ => {}
            }
        }
        Err(Error::new(ErrorKind::Transient, "the connection to the controller was closed"))
    }

    /// Leaves a job to the controller, which retries it and then removes the cluster.
    pub async fn hand_over(&self, submission: &Submission) -> Result<()> {
        let mut bundle = Bundle::new();
        for (name, contents) in &submission.packages {
            bundle.add(&format!("job/{name}"), contents)?;
        }
        bundle.add_json("job.json", json!(submission))?;
        let (bundle, limit) = (bundle.finish()?, self.config().raylift.command_timeout());
        let sent = self.post().await?.send("add", &[&bundle.len().to_string()], &bundle, limit).await;
        sent.map(drop).map_err(|error| error.context("cannot hand the job to the controller"))
    }
}
