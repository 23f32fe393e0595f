//! The parts of a running server.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use raylift_core::api::Result;
use raylift_runtime::TenantFactory;
use raylift_sys::{Cipher, Environment};
use tokio::sync::watch;

use crate::dashboards::Tickets;
use crate::database::{self, Database};
use crate::metrics::Metrics;
use crate::oidc::Oidc;
use crate::operations::Operations;
use crate::options::{ServerOptions, key};
use crate::tenants::{Bucket, Tenant, Tenants};
use crate::tokens::{Principal, Tokens};
use crate::users::Users;

const SWEEP_EVERY: Duration = Duration::from_secs(60);

pub(crate) struct Server {
    pub(crate) options: ServerOptions,
    pub(crate) database: Database,
    pub(crate) cipher: Cipher,
    pub(crate) tokens: Tokens,
    pub(crate) users: Users,
    pub(crate) oidc: Option<Oidc>,
    pub(crate) sign_ins: Bucket,
    /// By the code of a `raylift login`, who has approved it and when.
    pub(crate) approvals: Mutex<HashMap<String, (Instant, Principal)>>,
    pub(crate) tenants: Tenants,
    pub(crate) operations: Arc<Operations>,
    pub(crate) tickets: Tickets,
    /// Bounds what callers without a token can write to the audit log.
    pub(crate) anonymous: Bucket,
    pub(crate) metrics: Metrics,
    pub(crate) stopping: watch::Sender<bool>,
}

impl Server {
    pub(crate) async fn open(
        mut options: ServerOptions,
        mut env: Environment,
        builtins: &'static [&'static [u8]],
    ) -> Result<Arc<Self>> {
        let (directory, path) = (
            options.directory.clone(),
            options.directory.join(database::FILE),
        );
        let cipher = key(&options.key_path(), !path.exists())?;
        let database = Database::open(&path, &cipher).await?;
        env.dirs.cache = directory.join("cache");
        let oidc = options
            .oidc
            .take()
            .map(|config| Oidc::new(config, &env))
            .transpose()?;
        let factory = TenantFactory::new(env, builtins, cipher.clone())?;
        let tokens = Tokens::load(&database).await?;
        tokens.ensure_operator(&options).await?;
        let tenants = Tenants::load(&database, factory, directory.join("tenants")).await?;
        let operations = Arc::new(Operations {
            database: database.clone(),
            cipher: cipher.clone(),
            directory,
        });
        operations.resume(&tenants).await?;
        let server = Self {
            users: Users::load(&database).await?,
            oidc,
            sign_ins: Bucket::default(),
            approvals: Mutex::default(),
            tickets: Tickets::default(),
            anonymous: Bucket::default(),
            metrics: Metrics::default(),
            stopping: watch::Sender::new(false),
            options,
            database,
            cipher,
            tokens,
            tenants,
            operations,
        };
        // Only now is it known which uploads are in use.
        server
            .tenants
            .all()
            .iter()
            .for_each(|tenant| server.keep_tidy(tenant));
        Ok(Arc::new(server))
    }

    pub(crate) fn keep_tidy(&self, tenant: &Arc<Tenant>) {
        tokio::spawn(sweep(self.operations.clone(), Arc::downgrade(tenant)));
        tokio::spawn(crate::budgets::watch(
            self.operations.clone(),
            Arc::downgrade(tenant),
        ));
    }

    pub(crate) async fn stopped(&self) {
        let _ = self
            .stopping
            .subscribe()
            .wait_for(|stopping| *stopping)
            .await;
    }
}

async fn sweep(operations: Arc<Operations>, tenant: Weak<Tenant>) {
    while let Some(tenant) = tenant.upgrade() {
        tenant.runtime.resume_controllers().await;
        tenant.runtime.refresh_usage(SWEEP_EVERY).await;
        let tidied = tenant
            .runtime
            .drop_old_records()
            .await
            .and(tenant.drop_unused_uploads().await);
        if let Err(error) = tidied.and(operations.drop_old(&tenant.name).await) {
            tracing::warn!(tenant = tenant.name, "{error}");
        }
        drop(tenant);
        tokio::time::sleep(SWEEP_EVERY).await;
    }
}
