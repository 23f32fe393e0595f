//! Launchers for tenants that trust neither each other nor their plugins, in one process.
//!
//! A tenant's [`Launcher`] has directories of its own and a confined [`Environment`]. The rest of the
//! library asks for its [`Tenancy`] wherever a user would be trusted and a tenant is not.

pub(crate) mod keys;
mod ledger;
mod pace;
mod seal;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

use raylift_core::grants::Refusal;
use raylift_core::names::ClusterName;
use raylift_core::tenancy::{Policy, Usage};

use self::ledger::QuotaTracker;
pub(crate) use self::ledger::Reservation;
use self::pace::PluginLimiter;
pub use self::seal::Cipher;
use crate::capability::http::Clients;
use crate::cluster::controller::ControllerTasks;
use crate::launcher::{Shared, lock};
use crate::node::log;
pub use crate::os::end_when_unread;
use crate::plugin::{Engine, Plugins};
use crate::settings::Settings;
use crate::spec::ClusterSpec;
use crate::ssh::{self, key_pair};
use crate::state::Store;
use crate::{Dirs, Environment, Error, ErrorKind, Launcher, Result, Secrets, files};

pub const MAX_UPLOAD_BYTES: u64 = 512 << 20;
/// No plugin can have this name, so none can ask for the tenant's key.
const KEY_OWNER: &str = "_tenant";
/// For one reply of a tenant's Ray, and for one node's log.
const MAX_BYTES: usize = 8 << 20;

/// The operator's variables that hold for tenants too. Neither is a credential, and no file or plugin can read one.
const HANDED_ON: [&str; 2] = ["PATH", "RAYLIFT_GOOGLE_OAUTH_URL"];

/// The removed clusters whose logs and events stay.
const REMOVED_KEPT: u32 = 100;

/// Is told what the controller of a cluster is about to do, or which limit holds it back.
pub type AuditHook = Box<dyn Fn(&str, Result<String, &Error>) + Send + Sync>;

/// What all tenants share.
pub struct TenantFactory {
    env: Environment,
    builtins: &'static [&'static [u8]],
    settings: Settings,
    engine: Arc<Engine>,
    seal: Cipher,
    controllers: Arc<AtomicUsize>,
}

pub(crate) struct Tenancy {
    pub(crate) name: String,
    policy: Mutex<Arc<Policy>>,
    pub(crate) seal: Cipher,
    pub(crate) ledger: QuotaTracker,
    pub(crate) lane: PluginLimiter,
    pub(crate) controllers: ControllerTasks,
    /// Its clusters share connections, since one fence holds for all.
    pub(crate) clients: Arc<Clients>,
    witness: AuditHook,
}

impl TenantFactory {
    /// `env` is the operator's. Tenants get its settings' limits, keys and authorities.
    pub fn new(env: Environment, builtins: &'static [&'static [u8]], seal: Cipher) -> Result<Self> {
        let (settings, engine) = (Settings::load(&env.dirs)?, Arc::new(Engine::new(&env, true)));
        Ok(Self { env, builtins, settings, engine, seal, controllers: Arc::default() })
    }

    /// `name` has no `-`, which parts it from a cluster's name on a platform.
    pub fn tenant(&self, name: &str, root: &Path, policy: Policy, witness: AuditHook) -> Result<Launcher> {
        let [config, data, state, cache, home] =
            ["config", "data", "state", "cache", "nowhere"].map(|part| root.join(part));
        let env = Environment {
            variables: HANDED_ON.iter().filter_map(|name| Some((name.to_string(), self.env.variable(name)?))).collect(),
            working_dir: home.clone(),
            user: name.to_owned(),
            hostname: "server".into(),
            dirs: Dirs {
                config,
                data,
                state,
                cache,
                runtime: self.env.dirs.runtime.clone(),
                system_settings: home.clone(),
            },
            program: self.env.program.clone(),
            confined: true,
            home,
        };
        let (settings, store, seal) =
            (self.settings.for_tenants(), Store::new(&env.dirs, true), self.seal.within(name));
        keys::unlock(&env, &seal)?;
        let tenancy = Tenancy {
            name: name.to_owned(),
            ledger: QuotaTracker::new(store.holdings()?),
            lane: PluginLimiter::new(policy.limits.plugin_calls),
            policy: Mutex::new(Arc::new(policy)),
            seal: seal.clone(),
            controllers: ControllerTasks::new(self.controllers.clone()),
            clients: Arc::default(),
            witness,
        };
        let plugins = Plugins::new(self.builtins, &env.dirs, &settings, self.engine.clone());
        let (secrets, tenancy) = (Secrets::new(&env.dirs, Some(seal)), Some(tenancy));
        Ok(Launcher::of(
            Shared { plugins, secrets, settings, store, ssh: ssh::Pool::default(), tenancy, env },
            Box::new(|_| {}),
        ))
    }

    pub fn controllers(&self) -> usize {
        self.controllers.load(std::sync::atomic::Ordering::Relaxed)
    }
}

impl Tenancy {
    pub(crate) fn policy(&self) -> Arc<Policy> {
        lock(&self.policy).clone()
    }
}

/// The addresses of a host that the operator allows. What is checked is what must be used.
pub(crate) async fn resolve(policy: &Policy, host: &str) -> Result<Vec<IpAddr>> {
    let found = tokio::net::lookup_host((host, 0)).await;
    let found = found.map_err(|error| Error::new(ErrorKind::Transient, format!("cannot resolve `{host}`: {error}")))?;
    let admitted: Vec<_> =
        found.map(|address: SocketAddr| address.ip()).filter(|ip| policy.allow.admits(*ip)).collect();
    if admitted.is_empty() { Err(Refusal::fenced(host).into()) } else { Ok(admitted) }
}

pub(crate) fn key_path(env: &Environment) -> PathBuf {
    key_pair::path(env, KEY_OWNER, "key")
}

impl Environment {
    /// A tenant's mounted files, each in a directory that is named for its digest.
    pub fn uploads(&self) -> PathBuf {
        self.dirs.data.join("uploads")
    }

    /// How much of a host's or of Ray's output is taken, where a user's is `usual`.
    pub(crate) fn byte_limit(&self, usual: usize) -> usize {
        if self.confined { usual.min(MAX_BYTES) } else { usual }
    }
}

/// For a server. A user's launcher has no policy and no usage.
impl Launcher {
    pub fn policy(&self) -> Arc<Policy> {
        self.tenancy.as_ref().map(Tenancy::policy).unwrap_or_default()
    }

    /// Controllers take it up at once. Commands that are running keep the addresses that they had.
    pub async fn set_policy(&self, policy: Policy) {
        let Some(tenancy) = &self.tenancy else { return };
        tenancy.lane.resize(policy.limits.plugin_calls);
        let before = std::mem::replace(&mut *lock(&tenancy.policy), Arc::new(policy));
        if before.allow != tenancy.policy().allow {
            tenancy.clients.clear();
            self.ssh.clear();
            self.halt_controllers().await;
            self.resume_controllers().await;
        }
    }

    /// By cluster.
    pub fn usage(&self) -> Vec<(String, Usage)> {
        self.tenancy.as_ref().map(|tenancy| tenancy.ledger.all()).unwrap_or_default()
    }

    /// The key with which the server logs in to the tenant's hosts.
    pub async fn public_key(&self) -> Result<String> {
        key_pair::public_half(self, KEY_OWNER, "key").await
    }

    /// Leaves the tenant's SSH keys only in their encrypted form.
    pub fn lock_keys(&self) {
        keys::remove_plain_copies(&self.env);
    }

    /// The user may have mended a host since it failed.
    pub fn try_hosts_afresh(&self, cluster: &str) {
        self.ssh.forget_failures(&raylift_core::names::slug(cluster, 60));
    }

    /// The clusters on record, in order.
    pub fn cluster_names(&self, after: &str, limit: u32) -> Result<Vec<String>> {
        self.store.names(after, limit)
    }

    pub fn uploads_in_use(&self) -> Result<BTreeSet<String>> {
        let recorded = self.store.clusters()?.into_iter().flat_map(|spec| spec.uploads.into_values());
        Ok(recorded.chain(self.uploads_of_controllers()?).collect())
    }

    /// Of clusters that were removed long ago.
    pub async fn drop_old_records(&self) -> Result<()> {
        let launcher = self.clone();
        files::in_background(move || {
            for ClusterSpec { config, plugin, .. } in launcher.store.drop_removed(REMOVED_KEPT)? {
                files::optional(fs_err::remove_dir_all(log::directory(&launcher.env.dirs, &config.cluster_name)))?;
                launcher.drop_controller_notes(&plugin, &config.cluster_name)?;
            }
            Ok(())
        })
        .await
    }

    pub(crate) fn witness(&self, cluster: &ClusterName, outcome: Result<String, &Error>) {
        if let Some(tenancy) = &self.tenancy {
            (tenancy.witness)(cluster.as_str(), outcome);
        }
    }

    /// Makes its records outlast a loss of power.
    pub async fn sync(&self) -> Result<()> {
        let launcher = self.clone();
        files::in_background(move || launcher.store.sync()).await
    }
}
