//! Making the controller as the file wants it, and checking that it works.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::try_join_all;
use raylift_core::api::{Error, ErrorKind, Phase, Result};
use raylift_core::config::controller::Autoscaler;
use raylift_core::plan::MachineState;
use raylift_core::text::is_newer;
use raylift_remote::node::Shell;
use raylift_remote::node::setup::Guard;
use raylift_remote::transport::route::route_without_ssh_config;
use raylift_sys::{VERSION, files, lock};

use super::Reconciliation;
use super::bundle::{grants_digest, secrets_digest};
use crate::cluster::lock::ClusterLock;
use crate::controller::channel::{ControllerChannel, ControllerProbe};
use crate::controller::keys::{self, parse_key};
use crate::machines::controllers::remove_controller;
use crate::machines::copy::update_pristine_copies;
use crate::machines::observe::View;
use crate::machines::probe::{
    answering_hosts, controlling_machine, installed_controllers, local_channel,
};

const ROUTES_AT_ONCE: usize = 32;
const OR_ELSE: &str =
    "to do without an autoscaler on the head, set `raylift.autoscaler` to `here` or `off`";

impl Reconciliation {
    /// Why `up` must start, update or remove a controller.
    pub(crate) fn controller_due(&self, view: &View) -> Option<&'static str> {
        if !self.is_up() {
            return None;
        }
        let (cluster, channels) = (&self.cluster, installed_controllers(&self.cluster, view));
        let (wanted, plugin) = (cluster.autoscaler(), &cluster.location.plugin);
        let in_charge = view
            .head_files
            .applied
            .as_ref()
            .map(|applied| &applied.controller);
        if channels.iter().any(|(place, ..)| *place != wanted)
            || in_charge.is_some_and(|computer| *computer != controlling_machine(cluster))
        {
            return Some(if wanted == Autoscaler::Off {
                "`raylift.autoscaler` is `off`"
            } else {
                "it runs somewhere else"
            });
        }
        let Some((.., seen)) = channels.first() else {
            return (wanted != Autoscaler::Off).then_some("none is running");
        };
        let installed_versions = &seen.installed_versions;
        let same_version = installed_versions.plugin_version == plugin.manifest.version;
        match () {
            () if !seen.runs || !seen.kept => Some("none is running"),
            () if seen.paused => Some("it is paused"),
            () if self.rolls_back(installed_versions) => {
                Some("its plugin is rolled back to an older version")
            }
            () if installed_versions.config != self.controller_digest() => {
                Some("its config changed")
            }
            () if secrets_digest(cluster)
                .is_some_and(|now| installed_versions.secrets != Some(now)) =>
            {
                Some("a secret changed")
            }
            () if is_newer(VERSION, &installed_versions.version) => Some("this raylift is newer"),
            () if is_newer(&plugin.manifest.version, &installed_versions.plugin_version) => {
                Some("the plugin is newer")
            }
            () if same_version && !plugin.builtin && installed_versions.plugin != plugin.digest => {
                Some("the plugin changed")
            }
            () if installed_versions.plugin == plugin.digest
                && installed_versions.grants != grants_digest(cluster) =>
            {
                Some("the grants changed")
            }
            () if answering_hosts(cluster)
                .iter()
                .any(|host| !installed_versions.hosts.contains(host)) =>
            {
                Some("a host is back")
            }
            () if !seen.verified => Some("it has not been checked yet"),
            () => None,
        }
    }
}

pub(crate) struct ControllerInstaller {
    run: Arc<Reconciliation>,
    lock: ClusterLock,
    head: Option<Shell>,
    workers: Vec<Shell>,
    /// The locations that have a controller's files.
    channels: Vec<(Autoscaler, ControllerChannel, ControllerProbe)>,
    system: String,
    /// The cluster's age, its job and its history start afresh.
    is_new: bool,
}

impl ControllerInstaller {
    pub(crate) fn new(run: &Arc<Reconciliation>, view: &View, held: &ClusterLock) -> Self {
        let is_old = |(head, _): (&raylift_core::plan::Node, _)| {
            head.state == MachineState::Running && !lock(&run.pending).created.contains(&head.id)
        };
        let workers = view
            .machines
            .values()
            .filter(|found| !found.machine.is_head());
        let workers = workers.filter(|found| found.machine.state == MachineState::Running);
        Self {
            workers: workers
                .flat_map(|found| found.named_shells(""))
                .map(|(_, shell)| shell)
                .collect(),
            run: run.clone(),
            lock: held.clone(),
            head: view.head_shell(),
            channels: installed_controllers(&run.cluster, view)
                .into_iter()
                .map(|(place, channel, seen)| (place, channel, seen.clone()))
                .collect(),
            system: view.head_files.controller.system.clone(),
            is_new: !view.head().is_some_and(is_old),
        }
    }

    fn channel(&self) -> Result<Option<ControllerChannel>> {
        let no_way = || {
            Error::new(
                ErrorKind::Plugin,
                "the provider gives no access to the head",
            )
        };
        Ok(match self.run.cluster.autoscaler() {
            Autoscaler::Head => Some(ControllerChannel::Head(
                self.head.clone().ok_or_else(no_way)?,
            )),
            Autoscaler::Here | Autoscaler::Server => Some(local_channel(&self.run.cluster)?),
            Autoscaler::Off => None,
        })
    }

    /// Puts the controller in place and starts it, and removes one that is in another place.
    pub(crate) async fn install(&self) -> Result<()> {
        let (cluster, limit) = (
            &self.run.cluster,
            self.run.cluster.config().raylift.command_timeout(),
        );
        self.lock.confirm().await?;
        let mut seen = ControllerProbe {
            system: self.system.clone(),
            ..ControllerProbe::default()
        };
        for (place, channel, found) in &self.channels {
            if *place == cluster.autoscaler() {
                seen = found.clone();
            } else {
                remove_controller(cluster, channel, found).await?;
            }
        }
        let Some(channel) = self.channel()? else {
            return Ok(());
        };
        let (hosts, before) = (
            answering_hosts(cluster),
            seen.installed_versions.hosts.clone(),
        );
        let mut routes = BTreeMap::new();
        for some in hosts.chunks(ROUTES_AT_ONCE) {
            let route = |host: &String| {
                let (host, connection) = (
                    host.clone(),
                    cluster.location.capabilities.connection(host, host, None),
                );
                async move {
                    Result::<_>::Ok(
                        route_without_ssh_config(&connection)
                            .await?
                            .map(|route| (host, route)),
                    )
                }
            };
            routes.extend(
                try_join_all(some.iter().map(route))
                    .await?
                    .into_iter()
                    .flatten(),
            );
        }
        let (run, sent, head) = (self.run.clone(), hosts.clone(), self.head.clone());
        let (bundle, [binary, plugin]) =
            files::in_background(move || run.bundle(&seen, &sent, routes, head.as_ref())).await?;
        let size = bundle.len().to_string();
        let args = [
            size.as_str(),
            if self.is_new { "new" } else { "old" },
            if binary.is_some() { "raylift.new" } else { "" },
            if plugin.is_some() {
                cluster.provider()
            } else {
                ""
            },
        ];
        for large in [binary, plugin].into_iter().flatten() {
            channel.upload(large, &cluster.env.dirs, limit).await?;
        }
        let said = channel.send("install", &args, &bundle, limit).await?;

        if let Some(key) = said
            .lines()
            .find_map(|line| parse_key(line.strip_prefix("key ")?))
        {
            *lock(&self.run.controller_key) = Some(key.clone());
            let (key, mark, named) = (
                &key,
                &cluster.location.key_mark(),
                cluster.location.capabilities.grants.ssh_hosts(),
            );
            let gone: Vec<_> = before
                .into_iter()
                .filter(|host| !named.contains(host))
                .collect();
            keys::revoke(cluster.location.named_shells(&gone), Some(key), &[]).await;
            // The head first, since the others may share its home.
            try_join_all(
                self.head
                    .iter()
                    .map(|head| keys::authorize(head, key, mark)),
            )
            .await?;
            try_join_all(hosts.iter().map(|host| async move {
                let authorized =
                    keys::authorize(&cluster.location.bare_shell(host), key, mark).await;
                authorized.map_err(|error| error.context(format!("host `{host}`")))
            }))
            .await?;
        }
        channel.send("start", &[], b"", limit).await.map(drop)
    }

    /// The last step of `up`.
    pub(crate) async fn finish(&self) -> Result<()> {
        let (cluster, reporter) = (&self.run.cluster, &self.run.cluster.reporter);
        let on_head = cluster.autoscaler() == Autoscaler::Head;
        let failed = |doing: &str, mut error: Error| {
            let hints: Vec<_> = error
                .hint
                .take()
                .into_iter()
                .chain(on_head.then(|| OR_ELSE.to_owned()))
                .collect();
            error.hint = Some(hints.join("\n")).filter(|hint| !hint.is_empty());
            error.context(doing)
        };
        reporter.progress("head", Phase::SettingUp, "installing the autoscaler");
        if let Some(head) = self
            .head
            .as_ref()
            .filter(|_| !self.run.has_pristine_copies.load(Ordering::Relaxed))
        {
            update_pristine_copies(cluster, head, &self.run.scan()).await?;
        }
        if !std::mem::take(&mut *self.run.installing.lock().await) {
            self.install()
                .await
                .map_err(|error| failed("cannot start the autoscaler", error))?;
        }
        try_join_all(
            self.workers
                .iter()
                .map(|worker| self.run.admit_controller(worker)),
        )
        .await?;
        if let Some(channel) = self.channel()?.filter(|_| on_head) {
            let proof = channel
                .send("prove", &[], b"", cluster.config().raylift.boot_timeout())
                .await;
            proof.map_err(|error| failed("the autoscaler cannot work from the head", error))?;
        }
        Ok(())
    }
}
