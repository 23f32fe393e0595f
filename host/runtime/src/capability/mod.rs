//! The imports that the host gives a plugin, one to a file. Each asks the grants before it acts.

mod endpoint;
pub(crate) mod http;
mod process;
mod ssh;
mod system;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use raylift_core::config::references::secrets_in;
use raylift_core::grants::{Grants, Permitted};
use raylift_core::names::ClusterName;
use raylift_core::text::Secret;

use crate::credentials::{Credentials, Pins};
use crate::launcher::lock;
use crate::plugin::Plugin;
use crate::plugin::v1::imports::types;
use crate::process::ProcessTrees;
use crate::ssh::SshLogin;
use crate::{Error, ErrorKind, Launcher, Result};

/// What one plugin may do for one cluster.
pub(crate) struct Capabilities {
    pub(crate) launcher: Launcher,
    pub(crate) plugin: String,
    pub(crate) cluster: ClusterName,
    pub(crate) grants: Grants,
    pub(crate) credentials: Credentials,
    pub(crate) login: SshLogin,
    pub(crate) forest: ProcessTrees,
    provider_secrets: BTreeSet<String>,
    clients: Arc<http::Clients>,
    pub(crate) fault: Mutex<Option<InjectedFault>>,
}

/// What the conformance suite makes a plugin's requests and commands meet with.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Fault {
    /// Nothing is sent, and nothing answers.
    Silence,
    /// No request is sent, and each gets this status.
    Status(u16),
    /// A request that may change something is sent, and its reply is lost.
    LostReply,
}

pub(crate) struct InjectedFault {
    pub(crate) fault: Fault,
    /// How many that it applies to are let through first.
    pub(crate) spares: usize,
    pub(crate) struck: bool,
}

impl Capabilities {
    /// `given` are the credentials that the cluster file gave.
    pub(crate) fn new(
        launcher: &Launcher,
        plugin: &Plugin,
        cluster: &ClusterName,
        config: &serde_json::Value,
        login: SshLogin,
        given: BTreeMap<String, Secret>,
        pins: Pins,
    ) -> Result<Arc<Self>> {
        let manifest = &plugin.manifest;
        let (allow, credentials) =
            (launcher.allowed(plugin)?, Credentials::new(launcher, manifest, config, given, pins));
        let mut grants = Grants::resolve(manifest, &allow, config, &credentials.servers);
        grants.fence = launcher.tenancy.as_ref().map(|tenancy| tenancy.policy().allow.clone());
        Ok(Arc::new(Self {
            launcher: launcher.clone(),
            plugin: manifest.name.clone(),
            cluster: cluster.clone(),
            grants,
            credentials,
            forest: ProcessTrees::new(launcher, &manifest.name, cluster),
            provider_secrets: secrets_in(&config["provider"], "").into_iter().map(|(_, name)| name).collect(),
            clients: launcher.tenancy.as_ref().map(|tenancy| tenancy.clients.clone()).unwrap_or_default(),
            fault: Mutex::default(),
            login,
        }))
    }

    /// Where a refusal only follows from a login that cannot be read, that is the error.
    fn permit(&self, url: &str, credential: Option<&str>) -> Result<Permitted> {
        self.grants.permit(url).or_else(|refusal| {
            if let Some((name, Ok(request))) = credential.map(|name| (name, self.grants.credential(name))) {
                self.credentials.check(name, request)?;
            }
            Err(refusal.into())
        })
    }

    /// The fault that is set, where it `applies`.
    fn strike(&self, applies: impl Fn(Fault) -> bool) -> Option<Fault> {
        let mut fault = lock(&self.fault);
        let trap = fault.as_mut().filter(|trap| applies(trap.fault))?;
        trap.struck = trap.spares == 0;
        trap.spares = trap.spares.saturating_sub(1);
        trap.struck.then_some(trap.fault)
    }
}

/// What an import returns: the outer error ends the call, and the inner one is the plugin's to handle.
type ImportResult<T> = wasmtime::Result<Result<T, types::Error>>;

/// A fault of this computer ends the call, so that no plugin takes it for a dead machine.
fn answer<T>(result: Result<T>) -> ImportResult<T> {
    match result {
        Err(error) if error.kind == ErrorKind::Local => Err(wasmtime::Error::new(error)),
        other => Ok(other.map_err(Error::into)),
    }
}
