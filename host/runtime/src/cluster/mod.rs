//! A cluster as a file or a record describes it, with what both life cycles need of it.

mod foreign_run;
pub(crate) mod lock;
pub(crate) mod messages;
pub(crate) mod poller;
mod prices;
mod records;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use raylift_core::api::{ControllerStatus, Error, ErrorKind, Result, Status};
use raylift_core::config::Config;
use raylift_core::config::controller::Autoscaler;
use raylift_core::config::environment::EnvironmentUse;
use raylift_core::config::references::secrets_in;
use raylift_core::digests::StepDigests;
use raylift_core::hash::sha256_hex;
use raylift_core::names::{ClusterName, slug};
use raylift_core::plan::{ClusterState, Desired, Goal, NodeRole};
use raylift_plugin::provider::{MachineProvider, PluginProvider};
use raylift_sys::{Environment, Reporter, Secrets, secrets};

use crate::hosting::Hosting;
use crate::location::{Connector, Location};
use crate::spec::ClusterSpec;
use crate::store::Store;

/// It may not exist. `P` is its provider, which decides its life cycle.
#[derive(Clone)]
pub(crate) struct Cluster<P = MachineProvider> {
    pub(crate) env: Arc<Environment>,
    pub(crate) reporter: Reporter,
    pub(crate) secrets: Secrets,
    pub(crate) store: Store,
    /// For a tenant's cluster.
    pub(crate) hosting: Option<Arc<Hosting>>,
    /// For the other locations in which it has been.
    pub(crate) connector: Connector,
    pub(crate) location: Arc<Location<P>>,
    pub(crate) opened: Opened,
}

/// One whose platform starts and scales Ray itself.
pub(crate) type ManagedCluster = Cluster<PluginProvider>;

/// What was found out while a cluster was opened.
#[derive(Clone, Default)]
pub(crate) struct Opened {
    /// The variables that the file uses.
    pub(crate) variables: Vec<String>,
    /// Where the result of `prepare` came from, if that was the cache.
    pub(crate) cache_entry: Option<PathBuf>,
    /// This process is the cluster's controller.
    pub(crate) is_controller: bool,
    /// Its name has just been picked, so a cluster that has it is another.
    pub(crate) is_new: bool,
    /// The local record of this name, where that is about another cluster.
    pub(crate) same_name_record: Option<Arc<ClusterSpec>>,
}

impl<P> Cluster<P> {
    pub(crate) fn new(
        connector: &Connector,
        hosting: Option<&Arc<Hosting>>,
        location: Location<P>,
        opened: Opened,
    ) -> Self {
        Self {
            env: connector.env.clone(),
            reporter: connector.reporter.clone(),
            secrets: connector.secrets(),
            store: connector.store.clone(),
            hosting: hosting.cloned(),
            connector: connector.clone(),
            location: Arc::new(location),
            opened,
        }
    }

    /// The same cluster, in another location or with another spec.
    pub(crate) fn at<Q>(&self, location: Location<Q>) -> Cluster<Q> {
        Cluster::new(
            &self.connector,
            self.hosting.as_ref(),
            location,
            Opened {
                cache_entry: None,
                ..self.opened.clone()
            },
        )
    }

    /// Connects to another of its locations.
    pub(crate) fn location_at(
        &self,
        spec: ClusterSpec,
        vacated: bool,
    ) -> Result<Location<PluginProvider>> {
        let given = if spec.plugin == self.location.spec.plugin {
            self.location.given.clone()
        } else {
            BTreeMap::new()
        };
        Ok(Location {
            vacated,
            ..self.connector.connect(spec, given, true)?
        })
    }

    pub(crate) fn name(&self) -> &ClusterName {
        &self.config().cluster_name
    }

    pub(crate) fn provider(&self) -> &str {
        &self.location.spec.plugin
    }

    /// Whether its head is on this machine.
    pub(crate) fn is_local(&self) -> bool {
        self.location.manifest().reach == raylift_core::manifest::Reach::Local
    }

    /// With the results of `prepare`.
    pub(crate) fn config(&self) -> &Config {
        &self.location.config
    }

    pub(crate) fn slug(&self) -> String {
        slug(self.name().as_str(), 60)
    }

    /// Who this user is to the platform.
    pub(crate) fn creator(&self) -> String {
        // Not the account, with which the tenant could also make a cluster of this name elsewhere.
        if let Some(tenant) = self.env.tenant() {
            return format!("{}-{}", tenant.name, tenant.cipher.mark());
        }
        let account = self
            .location
            .spec
            .prepared
            .as_ref()
            .and_then(|prepared| prepared.account.as_ref());
        let ssh_user = self
            .config()
            .auth
            .ssh_user
            .as_ref()
            .filter(|_| !self.is_local());
        slug(account.or(ssh_user).unwrap_or(&self.env.user), 63)
    }

    pub(crate) fn role(&self, head: bool, node_type: &str, mounts: &str) -> NodeRole {
        let (limits, manifest) = (
            &self.config().available_node_types[node_type],
            self.location.manifest(),
        );
        NodeRole {
            node_type: node_type.to_owned(),
            min: limits.min_workers.min(limits.max_workers),
            max: limits.max_workers,
            digests: StepDigests::wanted(
                &self.location.spec.config,
                head,
                node_type,
                mounts,
                manifest,
            )
            .with_environment(&self.location.spec.environment),
            self_starting: manifest.reach_of(head) == raylift_core::manifest::Reach::None,
            offer: self.config().offer(node_type),
        }
    }

    /// `mounts` is the digest of the mounted files, which only `up` needs.
    pub(crate) fn desired(&self, goal: Goal, mounts: &str) -> Desired {
        let config = self.config();
        Desired {
            goal,
            head: self.role(true, &config.head_node_type, mounts),
            workers: config
                .available_node_types
                .keys()
                .map(|name| self.role(false, name, mounts))
                .collect(),
            max_workers: config.max_workers,
            expects_ray: config.raylift.wait_for_ray,
            copies_from_head: !config.cluster_synced_files.is_empty(),
            upscaling_speed: config.upscaling_speed,
            can_suspend: self.location.plugin.can_suspend,
            head_last: self.location.spec.on_head.is_some(),
            no_wait: false,
            controller_creates: false,
            caches_machines: !self.location.spec.flags.one_job,
        }
    }

    /// A provider on this machine sees to its own Ray, and nothing can be installed on a node that starts by itself.
    pub(crate) fn environment_use(&self) -> EnvironmentUse<'_> {
        let has_ssh = [true, false].map(|head| self.location.manifest().reach_of(head))
            == [raylift_core::manifest::Reach::Ssh; 2];
        let needs_python = self.location.spec.prepared_data("needs_python") == true;
        match self.config().environment_use_on(needs_python) {
            EnvironmentUse::WhereRayIsMissing if !has_ssh => EnvironmentUse::Never,
            other => other,
        }
    }

    pub(crate) fn is_hosted(&self) -> bool {
        self.hosting.is_some()
    }

    pub(crate) fn platform_name(&self) -> ClusterName {
        let name = self.env.platform_name(self.name().as_str());
        ClusterName::parse(&name).expect("a tenant's file is refused where this is too long")
    }

    pub(crate) fn actor(&self) -> String {
        format!("{}@{}", self.env.user, self.env.hostname)
    }

    /// Tells this user's state directory from any other.
    pub(crate) fn client_id(&self) -> String {
        let home = sha256_hex(self.env.dirs.state.as_os_str().as_encoded_bytes());
        format!("{} {}", self.actor(), &home[..8])
    }

    /// `wait`, or longer where nothing has changed for a while and the provider asks for that.
    pub(crate) fn polite_wait(&self, wait: Duration, quiet_for: Duration) -> Duration {
        let longest = Duration::from_secs(self.location.manifest().quiet_list_interval_s.into());
        wait.max(longest.min(quiet_for / 4))
    }

    pub(crate) fn list_lag(&self) -> Duration {
        Duration::from_millis(self.location.manifest().list_lag_ms.into())
    }

    pub(crate) fn secret_names(&self) -> BTreeSet<String> {
        secrets_in(self.config().json(), "")
            .into_iter()
            .map(|(_, name)| name)
            .collect()
    }

    /// Fails before anything is made, and not halfway through a node's set-up.
    pub(crate) fn check_secrets(&self) -> Result<()> {
        self.secret_names().iter().try_for_each(|name| {
            self.secrets
                .reveal(name)
                .map(drop)
                .ok_or_else(|| secrets::missing(name))
        })
    }

    /// The variables and secrets that the file uses.
    pub(crate) fn references(&self) -> impl Iterator<Item = String> {
        let variables = self
            .opened
            .variables
            .iter()
            .map(|name| format!("the variable `{name}`"));
        variables.chain(
            self.secret_names()
                .into_iter()
                .map(|name| format!("the secret `{name}`")),
        )
    }

    pub(crate) fn autoscaler(&self) -> Autoscaler {
        self.config()
            .autoscaler(self.location.manifest(), self.is_hosted())
    }

    pub(crate) fn not_running(&self) -> Error {
        Error::not_running(self.name().as_str())
    }

    pub(crate) fn bare_status(&self, state: ClusterState, reason: Option<String>) -> Status {
        let controller =
            (!self.location.is_managed()).then(|| ControllerStatus::unknown(self.autoscaler()));
        Status {
            reason,
            controller,
            ..Status::bare(self.name().as_str(), self.provider(), state)
        }
    }

    pub(crate) fn check_can_suspend(&self) -> Result<()> {
        if self.location.plugin.can_suspend {
            return Ok(());
        }
        let message = format!(
            "`{}` cannot stop machines and keep their disks",
            self.provider()
        );
        Err(Error::new(ErrorKind::Usage, message)
            .hint("`raylift down` removes the cluster, and `raylift up` makes it again"))
    }
}
