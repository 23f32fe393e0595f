//! Making the controller as the file wants it, and proving that it can work.

use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};
use raylift_core::config::controller::Autoscaler;
use raylift_core::hash::sha256_hex;
use raylift_core::plan::MachineState;
use raylift_core::text::is_newer;

use super::Sighting;
use super::post::Post;
use crate::cluster::Cluster;
use crate::cluster::lock::Lock;
use crate::cluster::observe::View;
use crate::cluster::run::Run;
use crate::event::Phase;
use crate::launcher::lock;
use crate::node::setup::Guard;
use crate::node::{Link, Shell, scripts};
use crate::ssh::is_address;
use crate::{Error, ErrorKind, Result, VERSION, files};

const NEW_BINARY: &str = "raylift.new";
const OR_ELSE: &str = "to do without a controller on the head, set `raylift.autoscaler` to `here` or `off`";

impl Cluster {
    /// Tells this computer's controller from one that a colleague started for the same cluster.
    pub(in crate::cluster) fn controlling_computer(&self) -> String {
        let home = sha256_hex(self.launcher.env.dirs.state.as_os_str().as_encoded_bytes());
        if self.autoscaler() == Autoscaler::Here { format!("{} {}", self.actor(), &home[..8]) } else { String::new() }
    }

    /// The named hosts that the provider has just logged in to.
    fn answering_hosts(&self) -> Vec<String> {
        let answers = |host: &&String| match self.site.bare_shell(host).link {
            Link::Ssh(connection) => connection.was_tried() && connection.recall_failure().is_ok(),
            Link::Local { .. } => false,
        };
        let named = self.site.powers.grants.ssh_hosts().iter().filter(|_| self.autoscaler() == Autoscaler::Head);
        named.filter(|host| is_address(host)).filter(answers).cloned().collect()
    }

    /// With no key, it takes the controller's login back.
    async fn authorize(&self, shell: &Shell, key: &str) -> Result<()> {
        if let Link::Ssh(connection) = &shell.link {
            connection.recall_failure()?;
        }
        let mark = format!("raylift-controller-{}", self.slug());
        shell.link.script(scripts::AUTHORIZE, &[&mark, key], b"").await?.or_fail("edit `authorized_keys`").map(drop)
    }

    /// A host that cannot be reached keeps a line for a key that no longer exists, which is harmless.
    pub(super) async fn revoke(&self, hosts: impl Iterator<Item = &String>, head: Option<Shell>) {
        let named = hosts.filter(|host| is_address(host)).take(10_000).map(|host| self.site.bare_shell(host));
        join_all(named.map(|shell| async move { self.authorize(&shell, "").await })).await;
        join_all(head.iter().map(|head| self.authorize(head, ""))).await;
    }
}

impl Run {
    /// Why `up` must start, update or remove a controller.
    pub(in crate::cluster) fn controller_due(&self, view: &View) -> Option<&'static str> {
        if !self.is_up() {
            return None;
        }
        let (cluster, posts) = (&self.cluster, self.cluster.posts(view));
        let (wanted, plugin) = (cluster.autoscaler(), &cluster.site.provider.guest.plugin);
        let in_charge = view.head_files.applied.as_ref().map(|applied| &applied.controller);
        if posts.iter().any(|(place, ..)| *place != wanted)
            || in_charge.is_some_and(|computer| *computer != cluster.controlling_computer())
        {
            return Some(if wanted == Autoscaler::Off {
                "`raylift.autoscaler` is `off`"
            } else {
                "it runs somewhere else"
            });
        }
        let Some((.., seen)) = posts.first() else { return (wanted != Autoscaler::Off).then_some("none is running") };
        let armed = &seen.armed;
        let same_version = armed.plugin_version == plugin.manifest.version;
        match () {
            () if !seen.runs || !seen.kept => Some("none is running"),
            () if seen.paused => Some("it is paused"),
            () if armed.config != self.controller_digest() => Some("its config changed"),
            () if cluster.secrets_digest().is_some_and(|now| armed.secrets != Some(now)) => Some("a secret changed"),
            () if is_newer(VERSION, &armed.version) => Some("this raylift is newer"),
            () if is_newer(&plugin.manifest.version, &armed.plugin_version) => Some("the plugin is newer"),
            () if same_version && !plugin.builtin && armed.plugin != plugin.digest => Some("the plugin changed"),
            () if armed.plugin == plugin.digest && armed.grants != cluster.grants_digest() => {
                Some("the grants changed")
            }
            () if cluster.answering_hosts().iter().any(|host| !armed.hosts.contains(host)) => Some("a host is back"),
            () if !seen.proven => Some("it is not proven yet"),
            () => None,
        }
    }
}

pub(in crate::cluster) struct Arming {
    run: Arc<Run>,
    lock: Lock,
    head: Option<Shell>,
    /// The places that have a controller's files.
    posts: Vec<(Autoscaler, Post, Sighting)>,
    system: String,
    /// The cluster's age, its job and its history start afresh.
    is_new: bool,
}

impl Arming {
    pub(in crate::cluster) fn new(run: &Arc<Run>, view: &View, held: &Lock) -> Self {
        let is_old = |(head, _): (&raylift_core::plan::Node, _)| {
            head.state == MachineState::Running && !lock(&run.memory).created.contains(&head.id)
        };
        Self {
            run: run.clone(),
            lock: held.clone(),
            head: view.head_shell(),
            posts: run.cluster.posts(view).into_iter().map(|(place, post, seen)| (place, post, seen.clone())).collect(),
            system: view.head_files.controller.system.clone(),
            is_new: !view.head().is_some_and(is_old),
        }
    }

    fn post(&self) -> Result<Option<Post>> {
        let no_way = || Error::new(ErrorKind::Plugin, "the provider gives no way into the head");
        Ok(match self.run.cluster.autoscaler() {
            Autoscaler::Head => Some(Post::Head(self.head.clone().ok_or_else(no_way)?)),
            Autoscaler::Here | Autoscaler::Server => Some(self.run.cluster.here()),
            Autoscaler::Off => None,
        })
    }

    /// Puts the controller in place and starts it, and removes one that is in another place.
    pub(in crate::cluster) async fn arm(&self) -> Result<()> {
        let (cluster, limit) = (&self.run.cluster, self.run.cluster.config().raylift.command_timeout());
        self.lock.confirm().await?;
        let mut seen = Sighting { system: self.system.clone(), ..Sighting::default() };
        for (place, post, found) in &self.posts {
            if *place == cluster.autoscaler() {
                seen = found.clone();
            } else {
                cluster.dismiss(post, found).await?;
            }
        }
        let Some(post) = self.post()? else { return Ok(()) };
        let (hosts, before) = (cluster.answering_hosts(), seen.armed.hosts.clone());
        let (run, sent) = (self.run.clone(), hosts.clone());
        let (bundle, binary) = files::in_background(move || run.bundle(&seen, &sent)).await?;
        let size = bundle.len().to_string();
        let mut args = vec![size.as_str(), if self.is_new { "new" } else { "old" }];
        if let Some(binary) = binary {
            post.send_file(binary, NEW_BINARY, limit).await?;
            args.push(NEW_BINARY);
        }
        let said = post.send("install", &args, &bundle, limit).await?;

        let is_key = |key: &&str| key.chars().all(|c| c.is_ascii_alphanumeric() || "+/=".contains(c));
        if let Some(key) =
            said.lines().find_map(|line| line.strip_prefix("key ssh-ed25519 ")).map(str::trim).filter(is_key)
        {
            let key = &format!("ssh-ed25519 {key}");
            let named = cluster.site.powers.grants.ssh_hosts();
            cluster.revoke(before.iter().filter(|host| !named.contains(host)), None).await;
            // The head first, since the others may share its home.
            try_join_all(self.head.iter().map(|head| cluster.authorize(head, key))).await?;
            try_join_all(hosts.iter().map(|host| async move {
                cluster
                    .authorize(&cluster.site.bare_shell(host), key)
                    .await
                    .map_err(|error| error.context(format!("host `{host}`")))
            }))
            .await?;
        }
        post.send("start", &[], b"", limit).await.map(drop)
    }

    /// The last step of `up`.
    pub(in crate::cluster) async fn finish(&self) -> Result<()> {
        let (cluster, launcher) = (&self.run.cluster, &self.run.cluster.launcher);
        let on_head = cluster.autoscaler() == Autoscaler::Head;
        let failed = |doing: &str, mut error: Error| {
            // The controller's own hint is the last line of what it said.
            if let Some((message, hint)) = error.message.clone().rsplit_once("\nhint: ") {
                (error.message, error.hint) = (message.to_owned(), Some(hint.to_owned()));
            }
            let hints: Vec<_> = error.hint.take().into_iter().chain(on_head.then(|| OR_ELSE.to_owned())).collect();
            error.hint = Some(hints.join("\n")).filter(|hint| !hint.is_empty());
            error.context(doing)
        };
        launcher.progress("head", Phase::SettingUp, "seeing to the controller");
        if !std::mem::take(&mut *self.run.arming.lock().await) {
            self.arm().await.map_err(|error| failed("cannot start the controller", error))?;
        }
        if let Some(post) = self.post()?.filter(|_| on_head) {
            let proof = post.send("prove", &[], b"", cluster.config().raylift.boot_timeout()).await;
            proof.map_err(|error| failed("the controller cannot work from the head", error))?;
        }
        Ok(())
    }
}
