//! Services for tenants that trust neither each other nor their plugins, in one process.
//!
//! Each has directories of its own, and an environment with no handle to the server's files, variables or logins.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use raylift_core::api::people::{ClusterOverview, UsageReport};
use raylift_core::api::{ErrorKind, Result};
use raylift_core::budget::BudgetStatus;
use raylift_core::names::slug;
use raylift_core::tenancy::{Policy, Usage};
use raylift_plugin::{Engine, PluginLimiter, Plugins};
use raylift_remote::node::log;
use raylift_remote::ssh::{key_pair, tenant_keys};
use raylift_sys::settings::Settings;
use raylift_sys::{Cipher, Dirs, Environment, Reporter, Scope, TenantScope, files};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::autoscaler::process::controller_task;
use crate::controller::{self, ControllerConfig};
use crate::hosting::ledger::{Ledger, Month};
use crate::hosting::quota::{QuotaTracker, Requester};
use crate::hosting::tasks::ControllerTasks;
use crate::hosting::{AuditHook, Hosting, RUNS_ENDING_AT_ONCE};
use crate::location::Connector;
use crate::open::Opener;
use crate::runs::LocalRuns;
use crate::service::LocalService;
use crate::spec::ClusterSpec;
use crate::store::Store;

/// The removed clusters whose logs and events stay.
const REMOVED_KEPT: u32 = 100;

/// What all tenants share.
pub struct TenantFactory {
    operator: Environment,
    builtins: &'static [&'static [u8]],
    settings: Arc<Settings>,
    engine: Arc<Engine>,
    cipher: Cipher,
    controllers: Arc<AtomicUsize>,
}

impl TenantFactory {
    /// Tenants get the limits, signing keys and CA certificates of the operator's settings.
    pub fn new(
        operator: Environment,
        builtins: &'static [&'static [u8]],
        cipher: Cipher,
    ) -> Result<Self> {
        let settings = Arc::new(Settings::load(&operator.dirs)?.for_tenants());
        let engine = Arc::new(Engine::new(&operator, true));
        Ok(Self {
            operator,
            builtins,
            settings,
            engine,
            cipher,
            controllers: Arc::default(),
        })
    }

    pub fn tenant(
        &self,
        name: &str,
        root: &Path,
        policy: Policy,
        audit: AuditHook,
    ) -> Result<TenantRuntime> {
        let [config, data, state, cache, system_settings] =
            ["config", "data", "state", "cache", "nowhere"].map(|part| root.join(part));
        let limiter = Arc::new(PluginLimiter::new(policy.limits.plugin_calls));
        let scope = Arc::new(TenantScope::new(
            name,
            self.cipher.within(name),
            policy,
            self.operator.local()?,
        ));
        let env = Arc::new(Environment {
            user: name.to_owned(),
            hostname: "server".into(),
            dirs: Dirs {
                config,
                data,
                state,
                cache,
                system_settings,
                runtime: self.operator.dirs.runtime.clone(),
            },
            program: self.operator.program.clone(),
            scope: Scope::Tenant(scope.clone()),
        });
        tenant_keys::unlock(&env)?;
        let store = Store::open(&env.dirs, true);
        let hosting = Arc::new(Hosting {
            requester: None,
            quota: Arc::new(QuotaTracker::load(
                scope.clone(),
                store.clone(),
                Ledger::open(&env.dirs),
            )?),
            controllers: ControllerTasks::new(self.controllers.clone()).into(),
            watchers: ControllerTasks::new(Arc::default()).into(),
            ending_runs: Semaphore::new(RUNS_ENDING_AT_ONCE).into(),
            new_controller: controller_task,
            audit,
        });
        let plugins = Plugins::new(
            self.builtins,
            &env.dirs,
            &self.settings,
            self.engine.clone(),
            Some(limiter.clone()),
        );
        let connector = Connector {
            settings: self.settings.clone(),
            reporter: Reporter::silent(),
            plugins: Arc::new(plugins),
            ssh: Arc::default(),
            shared_clients: Some(Arc::default()),
            store,
            env,
        };
        Ok(TenantRuntime {
            scope,
            limiter,
            hosting,
            connector,
        })
    }

    /// How many controllers run, of all tenants.
    pub fn controllers(&self) -> usize {
        self.controllers.load(Ordering::Relaxed)
    }
}

/// What a server does for a tenant besides its commands.
#[derive(Clone)]
pub struct TenantRuntime {
    scope: Arc<TenantScope>,
    limiter: Arc<PluginLimiter>,
    hosting: Arc<Hosting>,
    connector: Connector,
}

impl TenantRuntime {
    /// For one request or operation.
    pub fn service(&self, reporter: Reporter) -> LocalService {
        let connector = Connector {
            reporter,
            ..self.connector.clone()
        };
        LocalService {
            opener: Opener {
                connector,
                hosting: Some(self.hosting.clone()),
            },
        }
    }

    /// The clusters that it launches belong to the requester, and count against their limits.
    pub fn service_for(&self, reporter: Reporter, requester: Option<Requester>) -> LocalService {
        let mut service = self.service(reporter);
        service.opener.hosting = Some(self.hosting.on_behalf_of(requester));
        service
    }

    /// For calls whose events nobody reads.
    pub fn runs(&self) -> LocalRuns {
        LocalRuns::of(&self.service(Reporter::silent()))
    }

    pub fn env(&self) -> &Environment {
        &self.connector.env
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.scope.policy()
    }

    /// Controllers follow it at once. Commands that are running keep the addresses that they were allowed.
    pub async fn set_policy(&self, policy: Policy) {
        self.limiter.resize(policy.limits.plugin_calls);
        if self.scope.set_policy(policy).allow != self.policy().allow {
            self.connector
                .shared_clients
                .iter()
                .for_each(|clients| clients.clear());
            self.connector.ssh.clear();
            self.hosting.controllers.halt_all().await;
            self.hosting.watchers.halt_all().await;
            self.resume_controllers().await;
        }
    }

    /// Each cluster, with its owner.
    pub fn usage(&self) -> Vec<(String, Option<String>, Usage)> {
        let all = self.hosting.quota.all().into_iter();
        all.map(|(name, holding)| (name, holding.owner, holding.usage))
            .collect()
    }

    pub fn owner(&self, cluster: &str) -> Option<String> {
        self.hosting.quota.owner(cluster)
    }

    pub fn budgets(&self) -> Result<Vec<BudgetStatus>> {
        self.hosting.quota.budgets(None)
    }

    /// The running clusters that this policy would stop or delete, since their budget is spent.
    pub fn over_budget(&self, policy: &Policy) -> Result<Vec<String>> {
        use raylift_core::budget::{BudgetState, WhenSpent};
        if policy.budget.when_spent == WhenSpent::Keep {
            return Ok(Vec::new());
        }
        let mut budgets = self.hosting.quota.budgets_under(policy, None)?;
        budgets.retain(|budget| budget.state == BudgetState::Spent);
        let is_spent = |owner: &Option<String>| {
            budgets
                .iter()
                .any(|budget| budget.user.is_none() || budget.user == *owner)
        };
        let over = self
            .usage()
            .into_iter()
            .filter(|(_, owner, usage)| usage.nodes > 0.0 && is_spent(owner));
        Ok(over.map(|(cluster, ..)| cluster).collect())
    }

    /// The tenant's budget, and that of this owner.
    pub fn budgets_of(&self, owner: Option<&str>) -> Result<Vec<BudgetStatus>> {
        self.hosting.quota.budgets_of(owner)
    }

    /// With no budgets.
    pub fn usage_report(&self, month: &Month) -> Result<UsageReport> {
        let ledger = &self.hosting.quota.ledger;
        Ok(UsageReport {
            month: month.name.clone(),
            rows: ledger.rows(&self.scope.name, month)?,
            days: ledger.daily_costs(month)?,
            budgets: Vec::new(),
        })
    }

    pub fn overview(&self) -> Result<Vec<ClusterOverview>> {
        let (mut held, mut plugins) = (self.hosting.quota.all(), std::collections::HashMap::new());
        let overview = |(name, provider): (String, String)| {
            let plugin = plugins
                .entry(provider.clone())
                .or_insert_with(|| self.connector.plugins.load(&provider).ok().flatten());
            let holding = held.remove(&name);
            ClusterOverview {
                created: holding.as_ref().map(|holding| holding.created),
                usage: holding
                    .as_ref()
                    .map(|holding| holding.usage)
                    .unwrap_or_default(),
                owner: holding.and_then(|holding| holding.owner),
                can_stop: plugin.as_ref().is_some_and(|plugin| plugin.can_suspend),
                managed: plugin.as_ref().is_some_and(|plugin| plugin.is_managed),
                name,
                provider,
            }
        };
        Ok(self
            .connector
            .store
            .providers()?
            .into_iter()
            .map(overview)
            .collect())
    }

    /// Lists the clusters that nothing has listed for this long, so that machines that are gone stop counting.
    pub async fn refresh_usage(&self, unseen_for: Duration) {
        for name in self.hosting.quota.unseen_for(unseen_for) {
            let (opener, asked) = (self.service(Reporter::silent()).opener, Instant::now());
            match self.connector.store.record(&name) {
                Ok(Some(record)) => {
                    drop(async { opener.open_recorded(record.spec).await?.status().await }.await)
                }
                // A record is written before any create, so there was none.
                Ok(None) => self
                    .hosting
                    .quota
                    .account(&name, Usage::default(), asked, unseen_for),
                Err(_) => {}
            }
        }
    }

    /// The key with which the server logs in to the tenant's hosts.
    pub async fn public_key(&self) -> Result<String> {
        key_pair::tenant_public_key(self.env()).await
    }

    /// The user may have repaired a host since it failed.
    pub fn forget_host_failures(&self, cluster: &str) {
        self.connector.ssh.forget_failures(&slug(cluster, 60));
    }

    /// The recorded clusters, in order.
    pub fn cluster_names(&self, after: &str, limit: u32) -> Result<Vec<String>> {
        self.connector.store.names(after, limit)
    }

    fn controller_directories(&self) -> Result<Vec<PathBuf>> {
        let plugins = files::entries(&self.env().dirs.state.join("controllers"))?;
        let all = plugins
            .iter()
            .map(|plugin| files::entries(plugin))
            .collect::<Result<Vec<_>, _>>()?;
        Ok(all
            .concat()
            .into_iter()
            .filter(|directory| directory.join("order.json").exists())
            .collect())
    }

    pub fn uploads_in_use(&self) -> Result<BTreeSet<String>> {
        let mut specs = self.connector.store.clusters()?;
        for directory in self.controller_directories()? {
            match ControllerConfig::read(&directory) {
                Ok(config) => specs.push(config.spec),
                // One of a newer format may name any upload.
                Err(error) if error.kind == ErrorKind::Conflict => return Err(error),
                Err(_) => {}
            }
        }
        Ok(specs
            .into_iter()
            .flat_map(|spec| spec.uploads.into_values())
            .chain(self.runs().uploads_of_runs()?)
            .collect())
    }

    /// Drops what is kept of clusters that were removed long ago, and the records of old runs.
    pub async fn drop_old_records(&self) -> Result<()> {
        self.runs().expire_runs().await?;
        let Connector { env, store, .. } = self.connector.clone();
        files::in_background(move || {
            for ClusterSpec { config, plugin, .. } in store.drop_removed(REMOVED_KEPT)? {
                files::optional(fs_err::remove_dir_all(log::directory(
                    &env.dirs,
                    &config.cluster_name,
                )))?;
                files::optional(fs_err::remove_dir_all(controller::local_directory(
                    &env.dirs,
                    &plugin,
                    &config.cluster_name,
                )))?;
            }
            Ok(())
        })
        .await
    }

    /// Makes its records outlast a loss of power.
    pub async fn sync(&self) -> Result<()> {
        let (store, quota) = (self.connector.store.clone(), self.hosting.quota.clone());
        files::in_background(move || store.0.sync().and(quota.ledger.sync())).await
    }

    /// Starts each controller and each run's watcher that should run and does not. `status` tells of one that cannot start.
    pub async fn resume_controllers(&self) {
        for directory in self.controller_directories().unwrap_or_default() {
            if directory.join("born").exists()
                && !self.hosting.controllers.runs(&directory)
                && let Err(error) = self.hosting.start_controller(&self.connector, &directory)
            {
                files::write_cache(
                    &directory.join("log"),
                    error.message.replace('\n', " ").as_bytes(),
                );
            }
            tokio::task::yield_now().await;
        }
        if let Err(error) = self.runs().resume_runs().await {
            tracing::warn!("cannot resume the runs of {}: {error}", self.scope.name);
        }
    }

    /// Ends the controllers, and leaves the SSH keys only in their encrypted form.
    pub async fn shut_down(&self) {
        self.hosting.watchers.halt_all().await;
        self.hosting.controllers.halt_all().await;
        tenant_keys::remove_plain_copies(self.env());
    }
}
