//! One place in which a cluster may have machines, with the provider that looks there.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use raylift_core::config::references::{expand_secrets_in, secrets_in};
use raylift_core::config::{Config, Container};
use raylift_core::hash::sha256_hex;
use raylift_core::manifest::Manifest;
use raylift_core::names::slug;
use raylift_core::text::Secret;
use serde_json::Value;

use super::sent;
use crate::capability::Capabilities;
use crate::node::{Link, Shell};
use crate::plugin::machine::{Access, Machine};
use crate::plugin::provider::Provider;
use crate::plugin::v1::Guest;
use crate::plugin::{Plugin, fault};
use crate::spec::ClusterSpec;
use crate::ssh::{SshLogin, is_address, key_pair};
use crate::{Environment, Error, ErrorKind, Launcher, Result, secrets};

pub(super) type InlineCredentials = BTreeMap<String, Secret>;

pub(super) struct Location {
    pub(super) spec: ClusterSpec,
    /// The spec's config, with the results of `prepare`.
    pub(super) config: Config,
    pub(super) provider: Provider,
    /// The `provider` section, as the plugin gets it.
    pub(super) provider_section: Value,
    pub(super) powers: Arc<Capabilities>,
    /// The credentials that the file gave.
    pub(super) given: InlineCredentials,
    /// It was seen empty after the file moved on.
    pub(super) vacated: bool,
}

impl ClusterSpec {
    /// A path from the file. As in Ray a relative one starts from the working directory, but where
    /// that finds nothing, the file's own directory is tried.
    pub(super) fn path(&self, env: &Environment, typed: &str) -> PathBuf {
        if let Some(uploaded) = self.uploads.get(typed).and_then(|digest| sent::uploaded(env, digest)) {
            return uploaded;
        } else if env.confined || typed.starts_with('~') {
            return env.resolve(typed);
        }
        let here = self.working_dir.join(typed);
        let beside = self.file.as_ref().and_then(|file| Some(file.parent()?.join(typed)));
        beside.filter(|there| !here.exists() && there.exists()).unwrap_or(here)
    }
}

/// Tells a managed provider where the secrets are, so that it can keep them out of what others may read.
pub(super) fn list_secret_paths(config: &mut Value) {
    let paths: Vec<_> = secrets_in(config, "").into_iter().map(|(path, _)| path).collect();
    if !paths.is_empty() {
        config["raylift"]["secret_paths"] = paths.into();
    }
}

pub(super) fn plugin_of(launcher: &Launcher, spec: &ClusterSpec) -> Result<Arc<Plugin>> {
    let missing = || {
        Error::new(
            ErrorKind::Plugin,
            format!(
                "cluster `{}` needs the plugin `{}`, which is not installed",
                spec.config.cluster_name, spec.plugin
            ),
        )
    };
    launcher.plugins.load_version(&spec.plugin, spec.digest.as_deref())?.ok_or_else(missing)
}

pub(super) fn powers_of(
    launcher: &Launcher,
    plugin: &Plugin,
    spec: &ClusterSpec,
    given: &InlineCredentials,
) -> Result<Arc<Capabilities>> {
    let (env, auth) = (&launcher.env, &spec.config.auth);
    let made = spec
        .prepared
        .as_ref()
        .and_then(|prepared| prepared.ssh_key.as_ref())
        .map(|name| key_pair::path(env, &spec.plugin, name));
    let mut login = SshLogin {
        user: auth.ssh_user.clone(),
        port: auth.ssh_port,
        key: auth.ssh_private_key.as_ref().map(|typed| spec.path(env, typed)).or(made),
        cluster: env.confined.then(|| slug(spec.config.cluster_name.as_str(), 60)),
        proxy_command: auth.ssh_proxy_command.clone(),
        proxy_takes_id: auth.ssh_proxy_use_node_id,
        timeout: spec.config.raylift.connect_timeout(),
    };
    if let Some(head) = &spec.on_head {
        login = SshLogin { key: Some(head.key.clone()), proxy_command: None, proxy_takes_id: false, ..login };
    }
    Capabilities::new(
        launcher,
        plugin,
        &spec.config.cluster_name,
        spec.config.json(),
        login,
        given.clone(),
        spec.pins.clone(),
    )
}

impl Location {
    /// `trusted` is off for a spec that came from a head, which may not name this user's secrets.
    pub(super) fn new(
        launcher: &Launcher,
        mut spec: ClusterSpec,
        given: InlineCredentials,
        trusted: bool,
    ) -> Result<Self> {
        let plugin = plugin_of(launcher, &spec)?;
        let prepared = spec.prepared.clone().unwrap_or_default();
        spec.location = prepared.location.unwrap_or(spec.location);
        let config = spec
            .config
            .prepared(&prepared.node_types, &prepared.head_node_config)
            .map_err(|problem| fault(&plugin.manifest, &problem))?;
        let mut json: Value = config.json().clone();
        if plugin.is_managed() {
            list_secret_paths(&mut json);
        }
        if trusted {
            // Machines get their `node_config` one by one.
            let expanded = if plugin.is_managed() { &mut json } else { &mut json["provider"] };
            expand_secrets_in(expanded, &|name| launcher.secret(name)).map_err(|name| secrets::missing(&name))?;
        }
        if let Some(key) = spec.on_head.as_ref().and_then(|head| head.public_key.as_deref()) {
            json["raylift"]["controller_public_key"] = key.into();
        }
        let powers = powers_of(launcher, &plugin, &spec, &given)?;
        let provider = Provider {
            guest: Guest::new(launcher, &plugin, Some(&powers), &json, &prepared.data).on_head(spec.on_head.is_some()),
            patience: config.raylift.boot_timeout(),
        };
        Ok(Self { spec, config, provider, provider_section: json["provider"].take(), powers, given, vacated: false })
    }

    pub(super) fn manifest(&self) -> &Manifest {
        &self.provider.guest.plugin.manifest
    }

    pub(super) fn is_managed(&self) -> bool {
        self.provider.guest.plugin.is_managed()
    }

    fn ssh(&self, id: &str, address: &str, port: Option<u16>) -> Link {
        let launcher = &self.powers.launcher;
        Link::Ssh(launcher.ssh.connection(launcher, &self.powers.login, &self.spec.plugin, id, address, port))
    }

    fn shell_on(&self, link: Link, container: Option<Container>) -> Shell {
        let cluster_slug = slug(&self.powers.launcher.platform_name(self.config.cluster_name.as_str()), 60);
        Shell {
            launcher: self.powers.launcher.clone(),
            link,
            container,
            login: true,
            cluster_slug,
            node: String::new(),
        }
    }

    /// The way to run commands on a host that the file names, which may not be a node.
    pub(super) fn bare_shell(&self, host: &str) -> Shell {
        self.shell_on(self.ssh(host, host, None), None)
    }

    /// The way to run commands on one of a machine's computers, if there is one yet.
    pub(super) fn shell(&self, machine: &Machine, host: usize) -> Option<Shell> {
        let computer = machine.hosts.get(host)?;
        let link = match &computer.access {
            Access::Ssh { address, port } => {
                // A mapped port belongs to the outer address.
                let (address, port) =
                    match computer.ip.as_ref().filter(|ip| self.spec.on_head.is_some() && is_address(ip)) {
                        Some(ip) if ip != address => (ip, None),
                        _ => (address, *port),
                    };
                // A host that is known by its address shares the plugin's own connection to it.
                self.ssh(&if machine.outlives { address.clone() } else { machine.instance_id(host) }, address, port)
            }
            Access::Local { tree, env, .. } => {
                Link::Local { tree: self.powers.forest.tree(tree).ok()?, env: env.clone() }
            }
            Access::None => return None,
        };
        let shell = self.shell_on(link, self.config.recipe(machine.is_head(), machine.node_type()).container);
        let node = format!("{}-{}", shell.cluster_slug, &sha256_hex(machine.instance_id(host))[..8]);
        Some(Shell { node, ..shell })
    }
}
