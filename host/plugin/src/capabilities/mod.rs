//! What a plugin can do outside its sandbox. Each request is checked against its grants.

pub mod endpoint;
pub mod http;
mod iap;
mod service;
mod ssh;
pub mod storage;
pub(crate) mod websocket;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::references::{Syntax, expand_secrets, secrets_in};
use raylift_core::grants::{Grants, Permitted};
use raylift_core::manifest::CredentialKind;
use raylift_core::names::ClusterName;
use raylift_core::text::Secret;
use raylift_remote::process::{ProcessTrees, TreeCommand};
use raylift_remote::ssh::{Connection, Pool, SshLogin};
use raylift_sys::database::Database;
use raylift_sys::network::Network;
use raylift_sys::settings::Settings;
use raylift_sys::{Environment, Reporter, Secrets, lock, secrets};

use crate::bindings::raylift::provider::process;
use crate::credentials::{Credentials, LoginSources, Pins};
use crate::details::PluginDetails;
use crate::permissions::Permissions;
use crate::state::Notes;

/// What the host acts with on a plugin's behalf.
pub struct PluginHost {
    pub env: Arc<Environment>,
    pub settings: Arc<Settings>,
    pub reporter: Reporter,
    pub ssh: Arc<Pool>,
    pub database: Arc<Database>,
    /// A tenant's clusters share theirs, since one address policy holds for all of them.
    pub clients: Arc<http::Clients>,
}

impl PluginHost {
    fn network(&self) -> Network {
        Network::new(&self.env, &self.settings)
    }

    fn secrets(&self) -> Secrets {
        Secrets::new(&self.env, &self.reporter)
    }

    fn login_sources(&self) -> LoginSources {
        let (env, settings, reporter) = (
            self.env.clone(),
            self.settings.clone(),
            self.reporter.clone(),
        );
        LoginSources {
            network: self.network(),
            secrets: self.secrets(),
            env,
            settings,
            reporter,
        }
    }
}

/// What one plugin may do for one cluster.
pub struct Capabilities {
    pub host: PluginHost,
    pub plugin: String,
    pub cluster: ClusterName,
    pub grants: Grants,
    pub credentials: Credentials,
    pub login: SshLogin,
    trees: Option<ProcessTrees>,
    provider_secrets: BTreeSet<String>,
    pub fault: Mutex<Option<InjectedFault>>,
    pub(crate) notes: Notes,
    /// The last request that the sandbox denied. A plugin passes such an error on as its own.
    pub(crate) last_refusal: Mutex<Option<String>>,
}

/// What the conformance suite makes a plugin's requests and commands meet with.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    /// Nothing is sent, and nothing answers.
    Silence,
    /// No request is sent, and each gets this status.
    Status(u16),
    /// A request that may change something is sent, and its reply is lost.
    LostReply,
}

pub struct InjectedFault {
    pub fault: Fault,
    /// How many that it applies to are let through first.
    pub spares: usize,
    pub struck: bool,
}

/// A client's secret goes only where its token may.
fn token_endpoint(
    grants: &Grants,
    name: &str,
    url: Option<String>,
    is_given: bool,
) -> Result<Permitted> {
    let incomplete = || {
        let message = format!(
            "the cluster file lacks a key that the `token_url` of the credential `{name}` needs"
        );
        Error::new(ErrorKind::InvalidConfig, message)
    };
    let permitted = grants.permit(&url.ok_or_else(incomplete)?)?;
    grants.bind(name, &permitted, is_given)?;
    Ok(permitted)
}

impl Capabilities {
    /// `given` are the credentials that the cluster file gave.
    pub fn new(
        host: PluginHost,
        plugin: &PluginDetails,
        (cluster, location): (&ClusterName, &str),
        config: &serde_json::Value,
        login: SshLogin,
        given: BTreeMap<String, Secret>,
        pins: Pins,
    ) -> Result<Arc<Self>> {
        let manifest = &plugin.manifest;
        let allow = Permissions {
            env: &host.env,
            settings: &host.settings,
        }
        .allowed(plugin)?;
        let mut credentials = Credentials::new(host.login_sources(), manifest, config, given, pins);
        let mut grants = Grants::resolve(manifest, &allow, config, &credentials.servers);
        grants.address_policy = host
            .env
            .tenant()
            .map(|tenant| tenant.policy().allow.clone());
        for (name, request) in &manifest.requests.credentials {
            if request.kind == CredentialKind::Oauth2 {
                let endpoint = token_endpoint(
                    &grants,
                    name,
                    request.token_url_in(config),
                    credentials.is_given(name),
                );
                credentials.token_endpoints.insert(name.clone(), endpoint);
            }
        }
        Ok(Arc::new(Self {
            notes: Notes::new(&host.database, plugin, cluster.as_str(), location),
            last_refusal: Mutex::default(),
            plugin: manifest.name.clone(),
            cluster: cluster.clone(),
            grants,
            credentials,
            trees: ProcessTrees::new(&host.env, &manifest.name, cluster),
            provider_secrets: secrets_in(&config["provider"], "")
                .into_iter()
                .map(|(_, name)| name)
                .collect(),
            fault: Mutex::default(),
            login,
            host,
        }))
    }

    /// Where a refusal only follows from a login that cannot be read, that is the error.
    fn permit(&self, url: &str, credential: Option<&str>) -> Result<Permitted> {
        self.grants.permit(url).or_else(|refusal| {
            if let Some((name, Ok(request))) =
                credential.map(|name| (name, self.grants.credential(name)))
            {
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

impl Capabilities {
    /// A plugin can have only those secrets filled in that the file's `provider` section names.
    pub fn job(&self, command: process::Command) -> Result<TreeCommand> {
        let lookup = |name: &str| {
            self.provider_secrets
                .contains(name)
                .then(|| self.host.secrets().reveal(name))?
        };
        let expand = |(name, value): (String, String)| {
            Ok((
                name,
                expand_secrets(&value, Syntax::Text, lookup)
                    .map_err(|name| secrets::missing(&name))?,
            ))
        };
        let env = command.env.into_iter().map(expand).collect::<Result<_>>()?;
        Ok(TreeCommand {
            program: command.program,
            args: command.args,
            env,
        })
    }

    /// Fails for a tenant.
    pub fn trees(&self) -> Result<&ProcessTrees> {
        self.trees.as_ref().ok_or_else(|| {
            Error::new(
                ErrorKind::Denied,
                "a tenant may run no program on the server",
            )
        })
    }

    /// Ends the processes that the plugin has started on this machine.
    pub async fn clear_trees(&self) -> Result<()> {
        match &self.trees {
            Some(trees) => trees.clear().await,
            None => Ok(()),
        }
    }

    /// The shared SSH connection to a host, which is known by `id`.
    pub fn connection(&self, id: &str, address: &str, port: Option<u16>) -> Arc<Connection> {
        self.host
            .ssh
            .connection(&self.host.env, &self.login, &self.plugin, id, address, port)
    }
}
