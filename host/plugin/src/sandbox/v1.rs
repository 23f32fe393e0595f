//! The calls of version 1 of the interface.

use std::sync::Arc;

use async_trait::async_trait;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::cost::Quotes;
use raylift_core::tags::Tags;
use raylift_sys::{Environment, Reporter};
use serde_json::{Value, json};
use wasmtime::component::{Component, HasSelf, InstancePre, Linker};

use self::replies::Reader;
use super::Plugin;
use super::call::{PluginCall, Sandbox};
use crate::bindings;
use crate::bindings::exports::raylift::provider::{
    self as exports, discovery, doctor, infrastructure, machines, pricing, provider, suspend,
};
use crate::bindings::raylift::provider::types;
use crate::capabilities::Capabilities;
use crate::machine::{
    CallProgress, Check, Discovered, Machine, Machines, Normalized, Prepared, Unit,
};

pub(super) struct Exports {
    instance: InstancePre<Sandbox>,
    provider: provider::GuestIndices,
    machines: Option<machines::GuestIndices>,
    managed: Option<exports::managed::GuestIndices>,
    suspend: Option<suspend::GuestIndices>,
    discovery: Option<discovery::GuestIndices>,
    importing: Option<exports::importing::GuestIndices>,
    infrastructure: Option<infrastructure::GuestIndices>,
    doctor: Option<doctor::GuestIndices>,
    pricing: Option<pricing::GuestIndices>,
    node_access: Option<exports::node_access::GuestIndices>,
    stored_jobs: Option<exports::stored_jobs::GuestIndices>,
    migration: Option<exports::migration::GuestIndices>,
}

impl Exports {
    pub(super) fn link(component: &Component) -> wasmtime::Result<Self> {
        let mut linker = Linker::new(component.engine());
        bindings::Plugin::add_to_linker::<_, HasSelf<_>>(&mut linker, |sandbox| sandbox)?;
        let shape = component.component_type();
        if shape
            .imports(component.engine())
            .any(|(name, _)| name.starts_with("wasi:"))
        {
            wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
        }
        let exports = |interface: &str| {
            shape
                .exports(component.engine())
                .any(|(name, _)| name.starts_with(&format!("raylift:provider/{interface}@")))
        };
        if exports("machines") == exports("managed") {
            wasmtime::bail!("it must export either `machines` or `managed`");
        }
        let instance = linker.instantiate_pre(component)?;
        Ok(Self {
            provider: provider::GuestIndices::new(&instance)?,
            machines: exports("machines")
                .then(|| machines::GuestIndices::new(&instance))
                .transpose()?,
            managed: exports("managed")
                .then(|| exports::managed::GuestIndices::new(&instance))
                .transpose()?,
            importing: exports("importing")
                .then(|| exports::importing::GuestIndices::new(&instance))
                .transpose()?,
            suspend: exports("suspend")
                .then(|| suspend::GuestIndices::new(&instance))
                .transpose()?,
            discovery: exports("discovery")
                .then(|| discovery::GuestIndices::new(&instance))
                .transpose()?,
            infrastructure: exports("infrastructure")
                .then(|| infrastructure::GuestIndices::new(&instance))
                .transpose()?,
            pricing: exports("pricing")
                .then(|| pricing::GuestIndices::new(&instance))
                .transpose()?,
            node_access: exports("node-access")
                .then(|| exports::node_access::GuestIndices::new(&instance))
                .transpose()?,
            stored_jobs: exports("stored-jobs")
                .then(|| exports::stored_jobs::GuestIndices::new(&instance))
                .transpose()?,
            migration: exports("migration")
                .then(|| exports::migration::GuestIndices::new(&instance))
                .transpose()?,
            doctor: exports("doctor")
                .then(|| doctor::GuestIndices::new(&instance))
                .transpose()?,
            instance,
        })
    }

    pub(super) fn is_managed(&self) -> bool {
        self.managed.is_some()
    }

    pub(super) fn can_suspend(&self) -> bool {
        self.suspend.is_some()
    }

    pub(super) fn has_infrastructure(&self) -> bool {
        self.infrastructure.is_some()
    }

    pub(super) fn can_migrate(&self) -> bool {
        self.migration.is_some()
    }

    pub(super) fn has_prices(&self) -> bool {
        self.pricing.is_some() && !self.is_managed()
    }

    pub(super) fn has_node_access(&self) -> bool {
        self.node_access.is_some() && self.is_managed()
    }

    pub(super) fn engine(&self) -> &wasmtime::Engine {
        self.instance.engine()
    }
}

/// Makes a fresh instance, and calls one function of one of its interfaces.
macro_rules! call_now {
    ($guest:ident, $name:literal, $interface:expr, $function:ident($($argument:expr),*)) => {{
        let _ticking = $guest.plugin.runner.engine.ticking();
        let mut call = PluginCall::new(&$guest.reporter, &$guest.plugin, $guest.capabilities.as_ref(), $name)?;
        let (exports, interface, limit) = (&$guest.plugin.exports, &$interface, call.time_limit());
        let run = async {
            let instance = exports.instance.instantiate_async(&mut call.store).await?;
            interface.load(&mut call.store, &instance)?.$function(&mut call.store, $($argument),*).await
        };
        let timed = async { tokio::time::timeout(limit, run).await.ok() };
        let outcome = match &$guest.plugin.runner.limiter {
            Some(limiter) => limiter.run(timed).await,
            None => timed.await,
        };
        call.finish(outcome)?
    }};
}

/// The same, once the plugin has migrated the notes of its other versions.
macro_rules! call {
    ($guest:ident, $($rest:tt)*) => {{
        $guest.migrate_notes().await;
        call_now!($guest, $($rest)*)
    }};
}

mod managed;
mod migration;
mod nodes;
mod replies;

/// A plugin with the arguments that all its calls share. Each method is one call, with no retry.
#[derive(Clone)]
pub struct Guest {
    pub reporter: Reporter,
    pub plugin: Arc<Plugin>,
    capabilities: Option<Arc<Capabilities>>,
    cluster: Arc<types::Cluster>,
}

impl Guest {
    pub fn new(
        env: &Environment,
        reporter: &Reporter,
        plugin: &Arc<Plugin>,
        capabilities: Option<&Arc<Capabilities>>,
        config: &Value,
        data: &Value,
    ) -> Self {
        let name = config["cluster_name"]
            .as_str()
            .map(|name| env.platform_name(name));
        let mut config = config.clone();
        name.iter()
            .for_each(|name| config["cluster_name"] = json!(name));
        let name = name.unwrap_or_default();
        let cluster = types::Cluster {
            name,
            config: config.to_string(),
            data: data.to_string(),
            on_head: false,
            extra: String::new(),
        };
        Self {
            reporter: reporter.clone(),
            plugin: plugin.clone(),
            capabilities: capabilities.cloned(),
            cluster: Arc::new(cluster),
        }
    }

    #[must_use]
    pub fn on_head(mut self, on_head: bool) -> Self {
        Arc::make_mut(&mut self.cluster).on_head = on_head;
        self
    }

    fn reader(&self) -> Reader<'_> {
        Reader {
            reporter: &self.reporter,
            plugin: &self.plugin,
            capabilities: self.capabilities.as_deref(),
        }
    }

    fn machines(&self) -> Result<&machines::GuestIndices> {
        self.plugin.exports.machines.as_ref().ok_or_else(|| {
            let message = format!(
                "`{}` runs the nodes itself, and gives no access to them",
                self.plugin.manifest.name
            );
            Error::new(ErrorKind::Usage, message).hint(
                "`exec`, `submit`, `job`, `status` and `dashboard` work, through Ray's dashboard",
            )
        })
    }

    /// The schemas of `provider` and of `node_config`.
    pub async fn schemas(&self) -> Result<(Value, Value)> {
        let schemas = call!(
            self,
            "config-schemas",
            self.plugin.exports.provider,
            call_config_schemas()
        );
        let read = |json: &str| {
            self.reader().json(json).map(|schema| {
                if schema.is_null() {
                    true.into()
                } else {
                    schema
                }
            })
        };
        Ok((read(&schemas.provider)?, read(&schemas.node_config)?))
    }

    pub(crate) async fn prices(&self, resume: Option<String>) -> Result<CallProgress<Quotes>> {
        let Some(exports) = &self.plugin.exports.pricing else {
            return Ok(CallProgress::Done(Quotes::default()));
        };
        let reply = call!(
            self,
            "list-prices",
            exports,
            call_list_prices(&self.cluster, resume.as_ref())
        );
        self.reader().prices(reply)
    }

    pub async fn normalize(&self) -> Result<Normalized> {
        let reply = call!(
            self,
            "normalize",
            self.plugin.exports.provider,
            call_normalize(&self.cluster)
        );
        self.reader().normalized(reply)
    }
}

#[async_trait]
impl Machines for Guest {
    async fn prepare(
        &self,
        read_only: bool,
        resume: Option<String>,
    ) -> Result<CallProgress<Prepared>> {
        let reply = call!(
            self,
            "prepare",
            self.plugin.exports.provider,
            call_prepare(&self.cluster, read_only, resume.as_ref())
        );
        self.reader().prepared(reply)
    }

    async fn list(&self, head_only: bool) -> Result<Vec<Machine>> {
        let reply = call!(
            self,
            "list",
            self.machines()?,
            call_list(&self.cluster, head_only)
        );
        self.reader().machines(reply)
    }

    async fn create(
        &self,
        units: &[Unit],
        resume: Option<String>,
    ) -> Result<CallProgress<Vec<Result<String>>>> {
        let lower = |unit: &Unit| machines::Unit {
            name: unit.name.clone(),
            key: unit.key.clone(),
            node_type: unit.node_type.clone(),
            head: unit.head,
            node_config: unit.node_config.to_string(),
            tags: unit.tags.clone().into_iter().collect(),
            boot: unit.boot.clone(),
            zone: unit.zone.clone(),
            avoid: unit.avoid.clone(),
            extra: String::new(),
        };
        let units: Vec<_> = units.iter().map(lower).collect();
        let reply = call!(
            self,
            "create",
            self.machines()?,
            call_create(&self.cluster, &units, resume.as_ref())
        );
        self.reader().created(reply, units.len())
    }

    async fn set_tags(
        &self,
        id: &str,
        tags: &Tags,
        resume: Option<String>,
    ) -> Result<CallProgress<()>> {
        let tags = tags.clone().into_iter().collect();
        let reply = call!(
            self,
            "set-tags",
            self.machines()?,
            call_set_tags(&self.cluster, id, &tags, resume.as_ref())
        );
        self.reader().progress(reply)
    }

    async fn terminate(&self, ids: &[String], resume: Option<String>) -> Result<CallProgress<()>> {
        let reply = call!(
            self,
            "terminate",
            self.machines()?,
            call_terminate(&self.cluster, ids, resume.as_ref())
        );
        self.reader().progress(reply)
    }

    async fn power(
        &self,
        on: bool,
        ids: &[String],
        resume: Option<String>,
    ) -> Result<CallProgress<()>> {
        let unable = || super::fault(&self.plugin.manifest, "it cannot stop or start machines");
        let suspend = self.plugin.exports.suspend.as_ref().ok_or_else(unable)?;
        let reply = if on {
            call!(
                self,
                "start",
                suspend,
                call_start(&self.cluster, ids, resume.as_ref())
            )
        } else {
            call!(
                self,
                "stop",
                suspend,
                call_stop(&self.cluster, ids, resume.as_ref())
            )
        };
        self.reader().progress(reply)
    }

    async fn discover(
        &self,
        provider: &Value,
        cursor: Option<String>,
    ) -> Result<Option<(Vec<Discovered>, Option<String>)>> {
        let (Some(discovery), provider) = (&self.plugin.exports.discovery, provider.to_string())
        else {
            return Ok(None);
        };
        let reply = call!(
            self,
            "list-clusters",
            discovery,
            call_list_clusters(&provider, cursor.as_ref())
        );
        self.reader().discovered(reply).map(Some)
    }

    async fn is_current(&self) -> Result<bool> {
        let Some(exports) = &self.plugin.exports.infrastructure else {
            return Ok(true);
        };
        let reply = call!(self, "is-current", exports, call_is_current(&self.cluster));
        self.reader().ok(reply)
    }

    async fn clean_up(&self, resume: Option<String>) -> Result<CallProgress<Vec<String>>> {
        let Some(exports) = &self.plugin.exports.infrastructure else {
            return Ok(CallProgress::Done(Vec::new()));
        };
        let reply = call!(
            self,
            "clean-up",
            exports,
            call_clean_up(&self.cluster, resume.as_ref())
        );
        self.reader().cleaned_up(reply)
    }

    async fn checks(&self) -> Result<Vec<Check>> {
        let Some(exports) = &self.plugin.exports.doctor else {
            return Ok(Vec::new());
        };
        let reply = call!(self, "run-checks", exports, call_run_checks(&self.cluster));
        self.reader().checks(reply)
    }
}

impl From<Error> for types::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind {
            ErrorKind::InvalidConfig | ErrorKind::Usage => types::ErrorKind::InvalidConfig,
            ErrorKind::Denied | ErrorKind::Conflict => types::ErrorKind::Denied,
            ErrorKind::NotFound => types::ErrorKind::NotFound,
            ErrorKind::Transient | ErrorKind::Timeout => types::ErrorKind::Transient,
            _ => types::ErrorKind::Other,
        };
        Self {
            kind,
            message: error.message.clone(),
            hint: error.hint.clone(),
            retry_after_ms: None,
        }
    }
}
