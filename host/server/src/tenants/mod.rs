//! Tenants: each has a service, a directory and a share of the server.

mod uploads;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use raylift_core::api::server::TenantInfo;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::tenancy::{Policy, Usage};
use raylift_runtime::{
    ClusterSource, LocalCluster, LocalService, NodeAccess, NodeHandle, OpenOptions, TenantFactory,
    TenantRuntime,
};
use raylift_sys::database::from_json;
use raylift_sys::{Reporter, files, lock};
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::dashboards::DashboardHandle;
use crate::database::Database;
use crate::pending::PendingOperations;
use crate::recent::Recent;
use crate::tokens::Tokens;
use crate::users::Users;

/// Commands, event streams, uploads and connections to Ray.
const MAX_STREAMS: usize = 256;
/// With its streams, a fifth of the server's connections.
const MAX_REQUESTS: usize = 512;

/// Holds two seconds' worth of requests.
#[derive(Default)]
pub(crate) struct Bucket(Mutex<Option<(Instant, f64)>>);

impl Bucket {
    pub(crate) fn take(&self, per_second: f64) -> bool {
        let (mut state, most) = (lock(&self.0), (2.0 * per_second).max(1.0));
        let left = state.map_or(most, |(at, left)| {
            (left + at.elapsed().as_secs_f64() * per_second).min(most)
        });
        *state = Some((Instant::now(), if left >= 1.0 { left - 1.0 } else { left }));
        left >= 1.0
    }
}

pub(crate) struct Tenant {
    pub(crate) name: String,
    pub(crate) runtime: TenantRuntime,
    requests: Bucket,
    under_way: Arc<Semaphore>,
    /// Bounds what a flood of requests writes to the audit log.
    pub(crate) floods: Bucket,
    pub(crate) operations: PendingOperations,
    pub(crate) dashboards: Recent<DashboardHandle>,
    pub(crate) nodes: Recent<(NodeAccess, NodeHandle)>,
    /// Held while its plugins or its uploads change.
    pub(crate) plugins: tokio::sync::Mutex<()>,
    pub(crate) uploads: tokio::sync::Mutex<()>,
    streams: Arc<Semaphore>,
}

pub(crate) struct Tenants {
    pub(crate) factory: TenantFactory,
    database: Database,
    directory: PathBuf,
    by_name: Mutex<BTreeMap<String, Arc<Tenant>>>,
    changing: tokio::sync::Mutex<()>,
}

impl Tenants {
    fn admit(&self, name: &str, policy: Policy) -> Result<Arc<Tenant>> {
        let (database, owner) = (self.database.clone(), name.to_owned());
        let audit = Arc::new(move |cluster: &str, outcome: Result<String, &Error>| {
            let (database, owner, cluster) = (database.clone(), owner.clone(), cluster.to_owned());
            let (outcome, detail) = outcome.map_or_else(
                |error| ("refused", error.message.clone()),
                |plan| ("accepted", plan),
            );
            tokio::spawn(async move {
                database
                    .audit(
                        Some(&owner),
                        "controller",
                        "cluster.scale",
                        &cluster,
                        outcome,
                        &detail,
                    )
                    .await
            });
        });
        let tenant = Arc::new(Tenant {
            name: name.to_owned(),
            runtime: self
                .factory
                .tenant(name, &self.directory.join(name), policy, audit)?,
            requests: Bucket::default(),
            under_way: Arc::new(Semaphore::new(MAX_REQUESTS)),
            floods: Bucket::default(),
            operations: Default::default(),
            dashboards: Default::default(),
            nodes: Default::default(),
            plugins: Default::default(),
            uploads: Default::default(),
            streams: Arc::new(Semaphore::new(MAX_STREAMS)),
        });
        lock(&self.by_name).insert(name.to_owned(), tenant.clone());
        Ok(tenant)
    }

    pub(crate) async fn load(
        database: &Database,
        factory: TenantFactory,
        directory: PathBuf,
    ) -> Result<Self> {
        let tenants = Self {
            factory,
            directory,
            database: database.clone(),
            by_name: Mutex::default(),
            changing: Default::default(),
        };
        let stored = database.run(|db| {
            db.prepare("SELECT name, policy FROM tenants")?
                .query_map([], |row| Ok((row.get(0)?, from_json(row, 1)?)))?
                .collect()
        });
        let stored: Vec<(String, Policy)> = stored.await?;
        stored
            .into_iter()
            .try_for_each(|(name, policy)| tenants.admit(&name, policy).map(drop))?;
        Ok(tenants)
    }

    /// Makes the tenant, or replaces its policy.
    pub(crate) async fn set(
        &self,
        name: &str,
        policy: Policy,
        on_new: impl FnOnce(&Arc<Tenant>),
    ) -> Result<Arc<Tenant>> {
        if name.len() > 16
            || !name.starts_with(|c: char| c.is_ascii_lowercase())
            || !name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9'))
        {
            let error = Error::new(
                ErrorKind::Usage,
                "a tenant's name starts with a letter, and has up to 16 of `a-z` and `0-9`",
            );
            return Err(error.hint("it starts the name of each of its machines"));
        }
        policy
            .check()
            .map_err(|why| Error::new(ErrorKind::Usage, why))?;
        let _alone = self.changing.lock().await;
        let (known, row) = (self.get(name), [name.to_owned(), json!(policy).to_string()]);
        if known.is_err() {
            // A removal may have been cut short.
            files::optional(fs_err::remove_dir_all(self.directory.join(name)))?;
        }
        let upsert = "INSERT INTO tenants VALUES (?1, ?2, (SELECT coalesce(max(id), 0) FROM audit)) ON CONFLICT DO UPDATE SET policy = ?2";
        self.database.run(move |db| db.execute(upsert, row)).await?;
        let Ok(tenant) = known else {
            return self.admit(name, policy).inspect(on_new);
        };
        tenant.runtime.set_policy(policy).await;
        tenant.dashboards.clear();
        tenant.nodes.clear();
        Ok(tenant)
    }

    pub(crate) async fn remove(
        &self,
        tenant: &Tenant,
        tokens: &Tokens,
        users: &Users,
    ) -> Result<()> {
        let (_alone, name) = (self.changing.lock().await, tenant.name.clone());
        // Closed first, so that no launch can begin once it has been found empty.
        if !tenant.operations.close_if(|| {
            tenant
                .runtime
                .cluster_names("", 1)
                .is_ok_and(|names| names.is_empty())
                && tenant
                    .runtime
                    .runs()
                    .active_runs()
                    .is_ok_and(|runs| runs.is_empty())
        }) {
            return Err(Error::new(
                ErrorKind::Conflict,
                format!("tenant `{name}` has clusters, or runs or operations that have not ended"),
            )
            .hint(format!("`raylift list --tenant {name}` shows them")));
        }
        users.forget_tenant(&name).await?;
        let statements = [
            "DELETE FROM tenants WHERE name = ?",
            "DELETE FROM operations WHERE tenant = ?",
            "DELETE FROM tokens WHERE token ->> 'tenant' = ?",
        ];
        self.database
            .run(move |db| {
                statements
                    .iter()
                    .try_for_each(|statement| db.execute(statement, [&name]).map(drop))
            })
            .await?;
        tokens.forget(&tenant.name);
        lock(&self.by_name).remove(&tenant.name);
        tenant.runtime.shut_down().await;
        Ok(files::optional(fs_err::remove_dir_all(self.directory.join(&tenant.name))).map(drop)?)
    }

    pub(crate) fn get(&self, name: &str) -> Result<Arc<Tenant>> {
        lock(&self.by_name).get(name).cloned().ok_or_else(|| {
            Error::new(ErrorKind::NotFound, "there is no such tenant")
                .hint("an operator's `raylift tenant list` shows them")
        })
    }

    pub(crate) fn all(&self) -> Vec<Arc<Tenant>> {
        lock(&self.by_name).values().cloned().collect()
    }
}

impl Tenant {
    /// For a request whose events nobody reads.
    pub(crate) fn service(&self) -> LocalService {
        self.runtime.service(Reporter::silent())
    }

    pub(crate) async fn cluster(&self, name: &str) -> Result<LocalCluster> {
        self.service()
            .open_local(
                &ClusterSource::Name(name.to_owned()),
                &OpenOptions::default(),
            )
            .await
    }

    /// The request counts as under way while the permit lives.
    pub(crate) fn count_request(&self) -> Result<OwnedSemaphorePermit> {
        let (limit, refusal) = (self.runtime.policy().limits.requests_per_second, |why| {
            Error::new(ErrorKind::Throttled, why)
        });
        if !self.requests.take(limit.into()) {
            return Err(refusal(format!(
                "the tenant's limit on `requests_per_second` is {limit}, and all of it is in use"
            )));
        }
        let place = self.under_way.clone().try_acquire_owned();
        place.map_err(|_| {
            refusal(format!(
                "the tenant has its limit of {MAX_REQUESTS} requests under way"
            ))
        })
    }

    pub(crate) fn stream(&self) -> Result<OwnedSemaphorePermit> {
        let full = |_| {
            Error::new(
                ErrorKind::Throttled,
                format!("the tenant has its limit of {MAX_STREAMS} open streams"),
            )
        };
        self.streams.clone().try_acquire_owned().map_err(full)
    }

    pub(crate) fn usage(&self) -> Usage {
        self.runtime
            .usage()
            .into_iter()
            .fold(Usage::default(), |total, (_, _, usage)| total + usage)
    }

    pub(crate) async fn describe(&self) -> Result<TenantInfo> {
        let policy = Policy::clone(&self.runtime.policy());
        let ssh_key = if policy.allow.ssh {
            Some(self.runtime.public_key().await?)
        } else {
            None
        };
        Ok(TenantInfo {
            name: self.name.clone(),
            usage: self.usage(),
            policy,
            ssh_key,
        })
    }
}
