//! The SSH key that a controller makes on the head, and its line in the hosts' `authorized_keys`.

use std::sync::Arc;

use futures_util::future::join_all;
use raylift_core::config::controller::Autoscaler;
use raylift_core::hash::sha256_hex;
use raylift_core::names::slug;

use crate::Result;
use crate::cluster::run::Reconciliation;
use crate::cluster::site::Location;
use crate::launcher::lock;
use crate::node::{Link, Shell, scripts};
use crate::ssh::is_address;

/// A head may say anything, and its key goes into a file that decides who logs in.
pub(super) fn parse_key(line: &str) -> Option<String> {
    let material = line.strip_prefix("ssh-ed25519 ")?.trim();
    let is_plain = material.chars().all(|c| c.is_ascii_alphanumeric() || "+/=".contains(c));
    (is_plain && material.len() == 68).then(|| format!("ssh-ed25519 {material}"))
}

async fn edit(shell: &Shell, script: &str, args: &[&str]) -> Result<()> {
    shell.link.recall_failure()?;
    shell.link.script(script, args, b"").await?.or_fail("edit `authorized_keys`").map(drop)
}

pub(super) async fn authorize(shell: &Shell, key: &str, mark: &str) -> Result<()> {
    edit(shell, scripts::AUTHORIZE, &[key, "add", mark]).await
}

async fn revoke_with(script: &str, hosts: Vec<Shell>, key: Option<&str>, marks: &[String]) {
    let args: Vec<_> =
        [key.unwrap_or_default(), "remove"].into_iter().chain(marks.iter().map(String::as_str)).collect();
    let args = &args;
    join_all(hosts.into_iter().map(|host| async move { edit(&host, script, args).await })).await;
}

/// A host that cannot be reached keeps its line until the next `down`, for a key that no longer exists.
pub(super) async fn revoke(hosts: Vec<Shell>, key: Option<&str>, marks: &[String]) {
    revoke_with(scripts::AUTHORIZE, hosts, key, marks).await;
}

impl Location {
    /// It ends the key's line. With the location in it, clusters of one name can share a home.
    pub(super) fn key_mark(&self) -> String {
        let name = slug(self.config.cluster_name.as_str(), 60);
        format!("raylift-controller-{name}-{}", &sha256_hex(&self.spec.location)[..8])
    }

    pub(super) fn named_shells(&self, hosts: &[String]) -> Vec<Shell> {
        hosts.iter().filter(|host| is_address(host)).take(10_000).map(|host| self.bare_shell(host)).collect()
    }

    /// Whether the provider puts the controller's key on the machines that the controller creates.
    pub(in crate::cluster) fn installs_controller_key(&self) -> bool {
        self.spec.prepared.as_ref().is_some_and(|prepared| prepared.data["installs_controller_key"] == true)
    }
}

impl Reconciliation {
    /// Lets the controller log in to a worker that it has not created itself.
    pub(in crate::cluster) async fn admit_controller(&self, worker: &Shell) -> Result<()> {
        let (cluster, key) = (&self.cluster, lock(&self.controller_key).clone());
        match key.filter(|_| cluster.site.installs_controller_key() && cluster.autoscaler() == Autoscaler::Head) {
            Some(key) => authorize(worker, &key, &cluster.site.key_mark()).await,
            None => Ok(()),
        }
    }

    /// After `down`, takes the key off every host that the file names or has named, whether or not it was a node.
    pub(in crate::cluster) async fn clean_named_hosts(&self, elsewhere: &[Arc<Location>]) {
        let (cluster, key) = (&self.cluster, lock(&self.controller_key).clone());
        if cluster.is_controller || (key.is_none() && cluster.autoscaler() != Autoscaler::Head) {
            return;
        }
        let sites = || std::iter::once(&cluster.site).chain(elsewhere);
        let mut hosts: Vec<_> = sites().flat_map(|site| site.named_shells(site.powers.grants.ssh_hosts())).collect();
        hosts.retain(|host| matches!(&host.link, Link::Ssh(connection) if connection.was_tried()));
        let marks: Vec<_> = sites().map(|site| site.key_mark()).collect();
        let script = format!("rm -f /var/tmp/raylift-$UID/{}/ended\n{}", cluster.slug(), scripts::AUTHORIZE);
        revoke_with(&script, hosts, key.as_deref(), &marks).await;
    }
}
