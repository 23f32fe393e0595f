//! One location in which a cluster may have machines, and the provider that looks there.

mod versions;

use std::sync::Arc;

use async_trait::async_trait;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::references::{expand_secrets_in, secrets_in};
use raylift_core::config::{Config, Container};
use raylift_core::cost::{Price, Prices};
use raylift_core::hash::sha256_hex;
use raylift_core::manifest::Manifest;
use raylift_core::names::slug;
use raylift_core::shell::quote;
use raylift_core::text::Secret;
use raylift_plugin::capabilities::http::Clients;
use raylift_plugin::capabilities::{Capabilities, PluginHost};
use raylift_plugin::catalog::Catalog;
use raylift_plugin::machine::{Access, Machine};
use raylift_plugin::provider::{MachineProvider, PluginProvider};
use raylift_plugin::{Engine, Guest, Plugin, PluginDetails, Plugins, fault};
use raylift_ray::gcs::Gcs;
use raylift_remote::node::Shell;
use raylift_remote::ssh::{Pool, SshLogin, is_address, key_pair};
use raylift_remote::transport::{Local, Transport};
use raylift_sys::network::{Network, Stream};
use raylift_sys::settings::Settings;
use raylift_sys::{Environment, Reporter, Secrets, secrets};
use serde_json::Value;

use crate::spec::{ClusterSpec, InlineCredentials, PluginVersion};
use crate::store::Store;

/// Turns a cluster's spec into a [`Location`].
#[derive(Clone)]
pub(crate) struct Connector {
    pub(crate) env: Arc<Environment>,
    pub(crate) settings: Arc<Settings>,
    pub(crate) reporter: Reporter,
    pub(crate) plugins: Arc<Plugins>,
    pub(crate) ssh: Arc<Pool>,
    pub(crate) store: Store,
    /// A tenant's clusters share their HTTP connections. Each of a user's has its own grants, and so its own.
    pub(crate) shared_clients: Option<Arc<Clients>>,
}

/// `P` is the provider as one kind of life cycle uses it.
pub(crate) struct Location<P = MachineProvider> {
    pub(crate) spec: ClusterSpec,
    /// The spec's config, with the results of `prepare`.
    pub(crate) config: Config,
    pub(crate) plugin: PluginDetails,
    pub(crate) provider: P,
    /// The `provider` section, as the plugin gets it.
    pub(crate) provider_section: Value,
    pub(crate) capabilities: Arc<Capabilities>,
    pub(crate) hosts: Arc<dyn HostAccess>,
    /// The credentials that the file gave.
    pub(crate) given: InlineCredentials,
    /// It was seen empty after the file moved on.
    pub(crate) vacated: bool,
}

/// Chooses how a machine's hosts and its Ray are reached.
#[async_trait]
pub(crate) trait HostAccess: Send + Sync {
    /// None for a host that cannot be reached, or not yet.
    fn transport(&self, machine: &Machine, host: usize) -> Option<Arc<dyn Transport>>;

    async fn gcs(&self, stream: Box<dyn Stream>, token: Option<Secret>) -> Result<Gcs>;
}

/// Follows the `access` that the plugin gives for each host.
struct PluginAccess {
    capabilities: Arc<Capabilities>,
    on_head: bool,
}

#[async_trait]
impl HostAccess for PluginAccess {
    fn transport(&self, machine: &Machine, index: usize) -> Option<Arc<dyn Transport>> {
        let host = machine.hosts.get(index)?;
        match &host.access {
            Access::Ssh { address, port } => {
                // A mapped port belongs to the outer address.
                let (address, port) =
                    match host.ip.as_ref().filter(|ip| self.on_head && is_address(ip)) {
                        Some(ip) if ip != address => (ip, None),
                        _ => (address, *port),
                    };
                // A host that is known by its address shares the plugin's own connection to it.
                let id = if machine.outlives {
                    address.clone()
                } else {
                    machine.instance_id(index)
                };
                Some(self.capabilities.connection(&id, address, port))
            }
            Access::Local { tree, env, .. } => {
                let tree = self
                    .capabilities
                    .trees()
                    .and_then(|trees| trees.tree(tree))
                    .ok()?;
                Some(Arc::new(Local {
                    tree,
                    variables: env.clone(),
                }))
            }
            Access::Carried(carried) => Some(self.capabilities.carried_connection(carried)),
            Access::Iap(target) => Some(
                self.capabilities
                    .iap_connection(&machine.instance_id(index), target),
            ),
            Access::None => None,
        }
    }

    async fn gcs(&self, stream: Box<dyn Stream>, token: Option<Secret>) -> Result<Gcs> {
        Gcs::connect(stream, token, &self.capabilities.host.env).await
    }
}

/// Tells a managed provider where the secrets are, so that it can keep them out of what others may read.
pub(crate) fn list_secret_paths(config: &mut Value) {
    let paths: Vec<_> = secrets_in(config, "")
        .into_iter()
        .map(|(path, _)| path)
        .collect();
    if !paths.is_empty() {
        config["raylift"]["secret_paths"] = paths.into();
    }
}

impl Connector {
    pub(crate) fn for_user(
        env: Environment,
        builtins: &'static [&'static [u8]],
        reporter: Reporter,
    ) -> Result<Self> {
        let settings = Settings::load(&env.dirs)?;
        let plugins = Plugins::new(
            builtins,
            &env.dirs,
            &settings,
            Arc::new(Engine::new(&env, false)),
            None,
        );
        Ok(Self {
            store: Store::open(&env.dirs, false),
            env: Arc::new(env),
            settings: Arc::new(settings),
            ssh: Arc::new(Pool::new(Some(reporter.clone()))),
            reporter,
            plugins: Arc::new(plugins),
            shared_clients: None,
        })
    }

    pub(crate) fn secrets(&self) -> Secrets {
        Secrets::new(&self.env, &self.reporter)
    }

    pub(crate) fn catalog(&self) -> Catalog {
        Catalog {
            env: self.env.clone(),
            settings: self.settings.clone(),
            network: Network::new(&self.env, &self.settings),
            reporter: self.reporter.clone(),
            plugins: self.plugins.clone(),
        }
    }

    pub(crate) fn plugin_host(&self) -> PluginHost {
        PluginHost {
            env: self.env.clone(),
            settings: self.settings.clone(),
            reporter: self.reporter.clone(),
            ssh: self.ssh.clone(),
            database: self.store.0.clone(),
            clients: self.shared_clients.clone().unwrap_or_default(),
        }
    }

    /// The version that the file asks for, or else the one that has read the config.
    pub(crate) fn plugin(&self, spec: &ClusterSpec) -> Result<Arc<Plugin>> {
        let found = match (&spec.digest, &spec.read_by) {
            (None, Some(read_by)) => match self.plugins.load(&spec.plugin)? {
                Some(installed) if installed.digest == read_by.digest => Some(installed),
                _ => self
                    .plugins
                    .load_version(&spec.plugin, Some(&read_by.digest))?,
            },
            (digest, _) => self.plugins.load_version(&spec.plugin, digest.as_deref())?,
        };
        found.ok_or_else(|| {
            let (cluster, plugin) = (&spec.config.cluster_name, &spec.plugin);
            let version = spec
                .read_by
                .as_ref()
                .map(|read_by| format!(" {}", read_by.version))
                .unwrap_or_default();
            let message = format!(
                "cluster `{cluster}` needs the plugin `{plugin}`{version}, which is not installed"
            );
            Error::new(ErrorKind::Plugin, message).hint(self.how_to_get_plugin(spec))
        })
    }

    pub(crate) fn how_to_get_plugin(&self, spec: &ClusterSpec) -> String {
        let install = |read_by: &PluginVersion| {
            let kept = self.plugins.removed_path(&read_by.digest);
            let source = kept
                .exists()
                .then(|| kept.display().to_string())
                .or(read_by.source.clone())?;
            Some(format!(
                "get it back with `raylift plugin install {} --digest {} --replace`",
                quote(&source),
                read_by.digest
            ))
        };
        match &spec.test {
            Some(test) => format!(
                "`plugin test` has made it, and this removes it: {}",
                test.remedy
            ),
            None => (spec.read_by.as_ref().and_then(install)).unwrap_or(
                "get it back with `raylift plugin install`, given its file or its address".into(),
            ),
        }
    }

    fn ssh_login(&self, spec: &ClusterSpec, manifest: &Manifest) -> Result<SshLogin> {
        let auth = &spec.config.auth;
        let made_key = spec
            .prepared
            .as_ref()
            .and_then(|prepared| prepared.ssh_key.as_ref());
        let made_key = made_key.map(|name| key_pair::path(&self.env, &spec.plugin, name));
        // The file's login is then for the gateway alone.
        let has_gateway = !manifest.requests.gateways.is_empty();
        let head_key = spec.on_head.as_ref().map(|head| head.key.clone());
        let carried_key = head_key.or(made_key.clone()).filter(|_| has_gateway);
        let key = match (&spec.on_head, &auth.ssh_private_key) {
            (Some(head), _) => Some(head.key.clone()),
            (None, Some(typed)) => Some(spec.path(&self.env, typed)?),
            (None, None) => made_key.filter(|_| !has_gateway),
        };
        // A proxy command is a program on this machine, and the head needs none.
        let proxy_command = auth
            .ssh_proxy_command
            .as_ref()
            .filter(|_| spec.on_head.is_none());
        // A platform that gives each account a user of its own does so for the key that its plugin has made.
        let assigned_user = (spec.prepared_data("ssh_user").as_str()).filter(|user| {
            auth.ssh_private_key.is_none() && raylift_remote::ssh::is_user_name(user)
        });
        Ok(SshLogin {
            user: assigned_user.map(str::to_owned).or(auth.ssh_user.clone()),
            port: auth.ssh_port,
            key,
            carried_key,
            cluster: self
                .env
                .tenant()
                .map(|_| slug(spec.config.cluster_name.as_str(), 60)),
            proxy_command: proxy_command
                .map(|command| self.env.local().map(|_| command.clone()))
                .transpose()?,
            proxy_takes_id: auth.ssh_proxy_use_node_id && spec.on_head.is_none(),
            timeout: spec.config.raylift.connect_timeout(),
            routes: spec
                .on_head
                .as_ref()
                .map(|head| head.routes.clone())
                .unwrap_or_default(),
        })
    }

    pub(crate) fn capabilities(
        &self,
        plugin: &PluginDetails,
        spec: &ClusterSpec,
        given: &InlineCredentials,
    ) -> Result<Arc<Capabilities>> {
        let (name, login) = (
            &spec.config.cluster_name,
            self.ssh_login(spec, &plugin.manifest)?,
        );
        // The notes are a cache, and a database that is damaged must not stop a `down`.
        let _ = self.store.migrate_plugin_state(name.as_str());
        Capabilities::new(
            self.plugin_host(),
            plugin,
            (name, &spec.location),
            spec.config.json(),
            login,
            given.clone(),
            spec.pins.clone(),
        )
    }

    /// `trusted` is off for a spec that came from a head, which may not name this user's secrets.
    pub(crate) fn connect(
        &self,
        mut spec: ClusterSpec,
        given: InlineCredentials,
        trusted: bool,
    ) -> Result<Location<PluginProvider>> {
        let plugin = self.plugin(&spec)?;
        let prepared = spec.prepared.clone().unwrap_or_default();
        spec.location = prepared.location.unwrap_or(spec.location);
        let config = spec
            .config
            .prepared(&prepared.node_types, &prepared.head_node_config);
        let config = config.map_err(|problem| fault(&plugin.manifest, &problem))?;
        let mut json: Value = config.json().clone();
        if plugin.is_managed {
            list_secret_paths(&mut json);
        }
        if trusted {
            // Machines get their `node_config` one by one.
            let expanded = if plugin.is_managed {
                &mut json
            } else {
                &mut json["provider"]
            };
            let secrets = self.secrets();
            expand_secrets_in(expanded, &|name| secrets.reveal(name))
                .map_err(|name| secrets::missing(&name))?;
        }
        if let Some(key) = spec
            .on_head
            .as_ref()
            .and_then(|head| head.public_key.as_deref())
        {
            json["raylift"]["controller_public_key"] = key.into();
        }
        let (capabilities, on_head) = (
            self.capabilities(&plugin, &spec, &given)?,
            spec.on_head.is_some(),
        );
        let guest = Guest::new(
            &self.env,
            &self.reporter,
            &plugin,
            Some(&capabilities),
            &json,
            &prepared.data,
        );
        Ok(Location {
            provider: PluginProvider::new(guest.on_head(on_head), config.raylift.boot_timeout()),
            provider_section: json["provider"].take(),
            plugin: plugin.details.clone(),
            hosts: Arc::new(PluginAccess {
                capabilities: capabilities.clone(),
                on_head,
            }),
            vacated: false,
            spec,
            config,
            capabilities,
            given,
        })
    }
}

impl Location<PluginProvider> {
    pub(crate) fn convert<P: From<PluginProvider>>(self) -> Location<P> {
        let Self {
            spec,
            config,
            plugin,
            provider,
            provider_section,
            capabilities,
            hosts,
            given,
            vacated,
        } = self;
        Location {
            provider: provider.into(),
            spec,
            config,
            plugin,
            provider_section,
            capabilities,
            hosts,
            given,
            vacated,
        }
    }
}

impl<P> Location<P> {
    pub(crate) fn manifest(&self) -> &Manifest {
        &self.plugin.manifest
    }

    /// A user's own prices beat the plugin's. For a tenant, the operator's take the place of the file's.
    pub(crate) fn prices(&self, env: &Environment) -> Prices {
        let (config, quotes) = (&self.config, self.spec.quotes.as_ref());
        let policy = quotes.and(env.tenant()).map(|tenant| tenant.policy());
        let own = |name: &str| match &policy {
            None => Price::in_file(config, name),
            Some(policy) => {
                let hourly = policy.hourly(self.manifest(), config, name);
                Price {
                    hourly,
                    on_demand: hourly,
                }
            }
        };
        let fallbacks = self.spec.prepared_data("on_demand_fallbacks").as_array();
        let falls_back = |name: &str| fallbacks.is_some_and(|all| all.iter().any(|it| it == name));
        Prices::new(config, own, quotes, falls_back)
    }

    pub(crate) fn is_managed(&self) -> bool {
        self.plugin.is_managed
    }
}

impl Location {
    fn shell_on(&self, transport: Arc<dyn Transport>, container: Option<Container>) -> Shell {
        let PluginHost { env, reporter, .. } = &self.capabilities.host;
        let cluster_slug = slug(&env.platform_name(self.config.cluster_name.as_str()), 60);
        Shell {
            container,
            cluster_slug,
            ..Shell::new(env, reporter, transport)
        }
    }

    /// Runs commands on a host that the file names, which may not be a node.
    pub(crate) fn bare_shell(&self, host: &str) -> Shell {
        self.shell_on(self.capabilities.connection(host, host, None), None)
    }

    pub(crate) fn named_shells(&self, hosts: &[String]) -> Vec<Shell> {
        hosts
            .iter()
            .filter(|host| is_address(host))
            .take(10_000)
            .map(|host| self.bare_shell(host))
            .collect()
    }

    /// Runs commands on one of a machine's hosts, if that can be reached yet.
    pub(crate) fn shell(&self, machine: &Machine, host: usize) -> Option<Shell> {
        let transport = self.hosts.transport(machine, host)?;
        let shell = self.shell_on(
            transport,
            self.config
                .recipe(machine.is_head(), machine.node_type())
                .container,
        );
        let node = format!(
            "{}-{}",
            shell.cluster_slug,
            &sha256_hex(machine.instance_id(host))[..8]
        );
        Some(Shell { node, ..shell })
    }

    /// It ends the key's line. With the location in it, clusters of one name can share a home.
    pub(crate) fn key_mark(&self) -> String {
        let name = slug(self.config.cluster_name.as_str(), 60);
        format!(
            "raylift-controller-{name}-{}",
            &sha256_hex(&self.spec.location)[..8]
        )
    }

    /// Whether the provider puts the controller's key on the machines that the controller creates.
    pub(crate) fn installs_controller_key(&self) -> bool {
        self.spec.prepared_data("installs_controller_key") == true
    }
}
