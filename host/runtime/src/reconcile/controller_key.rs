//! Letting the head's controller log in to the workers, and taking that back.

use std::sync::Arc;

use raylift_core::api::Result;
use raylift_core::config::controller::Autoscaler;
use raylift_remote::node::Shell;
use raylift_remote::scripts;
use raylift_remote::ssh::Connection;
use raylift_sys::lock;

use super::Reconciliation;
use crate::controller::keys::{authorize, revoke_with};
use crate::location::Location;

impl Reconciliation {
    /// Lets the controller log in to a worker that it has not created itself.
    pub(crate) async fn admit_controller(&self, worker: &Shell) -> Result<()> {
        let (cluster, key) = (&self.cluster, lock(&self.controller_key).clone());
        match key.filter(|_| {
            cluster.location.installs_controller_key() && cluster.autoscaler() == Autoscaler::Head
        }) {
            Some(key) => authorize(worker, &key, &cluster.location.key_mark()).await,
            None => Ok(()),
        }
    }

    /// After `down`, takes the key off every host that the file names or has named, whether or not it was a node.
    pub(crate) async fn clean_named_hosts(&self, elsewhere: &[Arc<Location>]) {
        let (cluster, key) = (&self.cluster, lock(&self.controller_key).clone());
        if cluster.opened.is_controller
            || (key.is_none() && cluster.autoscaler() != Autoscaler::Head)
        {
            return;
        }
        let locations = || std::iter::once(&cluster.location).chain(elsewhere);
        let mut hosts: Vec<_> = locations()
            .flat_map(|location| location.named_shells(location.capabilities.grants.ssh_hosts()))
            .collect();
        hosts.retain(|host| host.transport.as_ssh().is_some_and(Connection::was_tried));
        let marks: Vec<_> = locations().map(|location| location.key_mark()).collect();
        let script = format!(
            "rm -f /var/tmp/raylift-$UID/{}/ended\n{}",
            cluster.slug(),
            scripts::AUTHORIZE
        );
        revoke_with(&script, hosts, key.as_deref(), &marks).await;
    }
}
