//! The cluster that a command is about, whether this computer looks after it or a server does.

use raylift_runtime::cluster::{DownOptions, Removal, Status, Summary, UpOptions, WaitOptions};
use raylift_runtime::ray::jobs::Jobs;
use raylift_runtime::{Cluster, Result};
use serde_json::Value;

use crate::client::Remote;

pub(crate) enum Target {
    Here(Cluster),
    There(Box<Remote>),
}

/// Methods that both kinds have.
macro_rules! either {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        pub(crate) async fn $name(&self, $($argument: $type),*) -> Result<$result> {
            match self {
                Self::Here(cluster) => Box::pin(cluster.$name($($argument),*)).await,
                Self::There(remote) => Box::pin(remote.$name($($argument),*)).await,
            }
        }
    )*};
}

impl Target {
    either! {
        up(options: &UpOptions) -> Summary;
        down(options: &DownOptions) -> Removal;
        stop(options: &DownOptions) -> Removal;
        start(options: &UpOptions) -> Summary;
        status() -> Status;
        wait(options: WaitOptions) -> Status;
        jobs() -> Jobs;
        require_made_for(word: &str) -> ();
        monitor(last: usize, follow: bool, on_event: impl FnMut(Value)) -> ();
    }

    pub(crate) fn here(&self) -> Option<&Cluster> {
        if let Self::Here(cluster) = self { Some(cluster) } else { None }
    }

    pub(crate) fn name(&self) -> &str {
        match self {
            Self::Here(cluster) => cluster.name().as_str(),
            Self::There(remote) => &remote.name,
        }
    }

    /// Whether its head is on this computer.
    pub(crate) fn is_local(&self) -> bool {
        self.here().is_some_and(Cluster::is_local)
    }

    /// Whether this computer can log in to its nodes.
    pub(crate) fn has_shells(&self) -> bool {
        self.here().is_some_and(|cluster| !cluster.is_managed())
    }

    /// A server sees for itself that a cluster is in use.
    pub(crate) async fn while_in_use<T>(&self, work: impl Future<Output = T>) -> T {
        match self {
            Self::Here(cluster) => cluster.while_in_use(work).await,
            Self::There(_) => work.await,
        }
    }
}
