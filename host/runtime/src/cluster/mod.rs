//! The life cycle of a cluster. Nothing here knows a platform.

mod access;
mod activity;
mod approval;
mod board;
mod colleagues;
pub mod conformance;
pub(crate) mod controller;
mod converge;
mod copy;
mod create;
mod deferred;
mod describe;
mod doctor;
mod dump;
mod failures;
mod head;
mod import;
mod lifecycle;
mod listing;
mod load;
mod lock;
mod managed;
mod memory;
mod namesake;
mod node;
mod observe;
mod on_demand;
mod open;
mod options;
mod power;
mod prepare;
mod presence;
mod question;
mod remove;
mod run;
mod sent;
mod site;
mod source;
mod start_env;
mod status;
mod strays;
mod tenant;
mod tunnel;
mod update;
mod wait;
mod work;

use std::path::PathBuf;
use std::sync::Arc;

use raylift_core::config::Config;
use raylift_core::names::{ClusterName, slug};
use raylift_core::plan::{Desired, Goal, NodeRole};
use raylift_core::stamps::StepDigests;

pub use self::access::Nodes;
pub use self::activity::ProtectedWork;
pub use self::controller::{ControllerStatus, Countdown, RecentFailure};
pub use self::copy::Uploaded;
pub use self::doctor::{Check, Verdict};
pub use self::dump::{DumpParts, dump_this_computer, write_dump};
pub use self::listing::Listing;
pub use self::load::Validation;
pub use self::node::{Exec, Multiplexer, NodeHandle};
pub use self::open::{OpenOptions, Purpose};
pub use self::options::{DownOptions, Removal, Summary, UpOptions};
pub use self::question::{Confirm, Question};

pub use self::sent::{ClusterFile, ClusterUpload};
use self::site::Location;
pub use self::source::ClusterSource;
pub use self::status::{NodeStatus, Pending, Status};
pub use self::tunnel::ClientTunnel;
pub use self::wait::WaitOptions;
use crate::Launcher;
pub use crate::node::RunEnv;
pub use crate::node::transfer::{Downloaded, Skipped};
pub use crate::plugin::managed::Imported;

/// A cluster as a file or a record describes it. It may not exist.
#[derive(Clone)]
pub struct Cluster {
    launcher: Launcher,
    site: Arc<Location>,
    /// The variables that the file uses.
    variables: Vec<String>,
    /// Where the result of `prepare` came from, if that was the cache.
    cache_entry: Option<PathBuf>,
    /// This process is the cluster's controller.
    is_controller: bool,
    /// Its name has just been picked, so a cluster that has it is another.
    is_new: bool,
    /// The local record of this name, where that is about another cluster.
    namesake: Option<Arc<crate::spec::ClusterSpec>>,
}

impl Cluster {
    fn new(launcher: &Launcher, site: Location) -> Self {
        let (launcher, site) = (launcher.clone(), Arc::new(site));
        Self {
            launcher,
            site,
            variables: Vec::new(),
            cache_entry: None,
            is_controller: false,
            is_new: false,
            namesake: None,
        }
    }

    pub fn name(&self) -> &ClusterName {
        &self.config().cluster_name
    }

    pub fn provider(&self) -> &str {
        &self.site.spec.plugin
    }

    /// Whether its head is on this computer.
    pub fn is_local(&self) -> bool {
        self.site.manifest().reach == raylift_core::manifest::Reach::Local
    }

    /// Whether its platform starts and scales Ray itself. There is then no way into its nodes.
    pub fn is_managed(&self) -> bool {
        self.site.is_managed()
    }

    /// With the results of `prepare`.
    fn config(&self) -> &Config {
        &self.site.config
    }

    fn slug(&self) -> String {
        slug(self.name().as_str(), 60)
    }

    /// Who this user is to the platform.
    fn creator(&self) -> String {
        // Not the account, with which the tenant could also make a cluster of this name elsewhere.
        if let Some(tenancy) = &self.launcher.tenancy {
            return format!("{}-{}", tenancy.name, tenancy.seal.mark());
        }
        let account = self.site.spec.prepared.as_ref().and_then(|prepared| prepared.account.as_ref());
        let ssh_user = self.config().auth.ssh_user.as_ref().filter(|_| !self.is_local());
        slug(account.or(ssh_user).unwrap_or(&self.launcher.env.user), 63)
    }

    fn role(&self, head: bool, node_type: &str, mounts: &str) -> NodeRole {
        let (limits, manifest) = (&self.config().available_node_types[node_type], self.site.manifest());
        NodeRole {
            node_type: node_type.to_owned(),
            min: limits.min_workers.min(limits.max_workers),
            max: limits.max_workers,
            stamps: StepDigests::wanted(&self.site.spec.config, head, node_type, mounts, manifest),
            self_starting: manifest.reach_of(head) == raylift_core::manifest::Reach::None,
            offer: self.config().offer(node_type),
        }
    }

    /// `mounts` is the digest of the mounted files, which only `up` needs.
    fn desired(&self, goal: Goal, mounts: &str) -> Desired {
        let config = self.config();
        Desired {
            goal,
            head: self.role(true, &config.head_node_type, mounts),
            workers: config.available_node_types.keys().map(|name| self.role(false, name, mounts)).collect(),
            max_workers: config.max_workers,
            expects_ray: config.raylift.wait_for_ray,
            copies_from_head: !config.cluster_synced_files.is_empty(),
            upscaling_speed: config.upscaling_speed,
            can_suspend: self.site.provider.guest.plugin.can_suspend(),
            head_last: self.site.spec.on_head.is_some(),
            no_wait: false,
            controller_creates: false,
        }
    }
}
