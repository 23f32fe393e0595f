//! Which permissions a plugin has: those that its manifest requests and the operator allows.

mod allowance;
mod services;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use indexmap::IndexMap;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::{Host, Url};

pub use self::allowance::Allowance;
use crate::manifest::origin::{OriginPattern, Scope, scope_of};
use crate::manifest::{
    CredentialRequest, Directory, Manifest, Permission, Servers, select, service_of, tree_of,
};
use crate::shell::quote;

/// What the operator allows one plugin, by `plugin grant` or under `plugins.NAME.allow` in the settings.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Allow {
    pub http: Vec<String>,
    /// Private ranges to which granted host names may resolve.
    pub networks: Vec<IpNet>,
    /// The origins to which each credential may be sent.
    pub credentials: IndexMap<String, Vec<String>>,
    pub ssh: bool,
    pub process: Vec<String>,
    pub env: Vec<String>,
    pub files: Vec<Directory>,
}

impl Allow {
    /// What a built-in plugin is allowed unless the settings say otherwise.
    pub fn as_requested(manifest: &Manifest) -> Self {
        Permission::requested(manifest).into_iter().collect()
    }
}

/// Why a plugin may not do something, and how to let it.
#[derive(Debug, Clone, PartialEq)]
pub struct Refusal {
    pub message: String,
    pub hint: Option<String>,
}

impl Refusal {
    /// It does not say what the name resolves to, which a tenant has no business knowing.
    pub fn restricted(host: &str) -> Self {
        let hint = Some("the operator can add its range to the tenant's `allow.networks`".into());
        Self {
            message: format!(
                "may not connect to `{host}`, whose address the operator has not allowed"
            ),
            hint,
        }
    }
}

/// A URL that a plugin may fetch. Only [`Grants`] makes one.
#[derive(Debug, Clone)]
pub struct Permitted {
    url: Url,
    widest: Scope,
    networks: Vec<IpNet>,
    address_policy: Option<Allowance>,
}

pub fn is_public(address: IpAddr) -> bool {
    scope_of(address) == Scope::Public
}

impl Permitted {
    pub fn url(&self) -> &Url {
        &self.url
    }

    /// Whether the URL's host may resolve to this address.
    pub fn admits(&self, address: IpAddr) -> bool {
        if let Some(address_policy) = &self.address_policy {
            return address_policy.admits(address);
        }
        scope_of(address) <= self.widest
            || self
                .networks
                .iter()
                .any(|network| network.contains(&address.to_canonical()))
    }
}

/// One plugin's permissions over one cluster, resolved before any call. The default is none.
#[derive(Debug, Clone, Default)]
pub struct Grants {
    plugin: String,
    requested_http: Vec<OriginPattern>,
    http: Vec<OriginPattern>,
    /// The process trees whose loopback API it may call.
    trees: Vec<String>,
    /// Each as `aws://SERVICE`.
    services: Vec<String>,
    /// The credentials that it may use for those.
    signed_services: Vec<Permission>,
    networks: Vec<IpNet>,
    credentials: IndexMap<String, (CredentialRequest, Vec<OriginPattern>)>,
    /// None without the `ssh` grant.
    ssh_hosts: Option<Vec<String>>,
    gateways: Vec<String>,
    pub requests_gateways: bool,
    programs: Vec<String>,
    /// On a server, it alone decides which addresses may be reached.
    pub address_policy: Option<Allowance>,
    pub variables: Vec<String>,
    pub directories: Vec<Directory>,
    /// The config paths at which a cluster file may name a JSON file for the plugin.
    pub json_files: Vec<String>,
}

fn both<T: Clone + PartialEq>(requested: &[T], allowed: &[T]) -> Vec<T> {
    requested
        .iter()
        .filter(|item| allowed.contains(item))
        .cloned()
        .collect()
}

/// A request that points into the config is allowed by its own text, or by the origin that it gives.
fn origins(
    requested: &[String],
    allowed: &[String],
    config: &Value,
    servers: &Servers,
) -> Vec<OriginPattern> {
    let fixed: Vec<_> = allowed
        .iter()
        .filter_map(|text| OriginPattern::parse(text))
        .collect();
    let mut granted = Vec::new();
    for (text, origin) in requested
        .iter()
        .filter_map(|text| Some((text, OriginPattern::expand(text, config, servers)?)))
    {
        if fixed.iter().any(|wider| wider.covers(&origin)) {
            granted.push(OriginPattern {
                chosen_by_file: false,
                ..origin
            });
        } else if allowed.contains(text) {
            granted.push(origin);
        } else {
            granted.extend(
                fixed
                    .iter()
                    .filter(|narrower| origin.covers(narrower))
                    .cloned(),
            );
        }
    }
    granted
}

impl Grants {
    pub fn resolve(manifest: &Manifest, allow: &Allow, config: &Value, servers: &Servers) -> Self {
        let requests = &manifest.requests;
        let credential = |(name, request): (&String, &CredentialRequest)| {
            let hosts = origins(
                &request.hosts,
                allow.credentials.get(name)?,
                config,
                servers,
            );
            Some((name.clone(), (request.clone(), hosts)))
        };
        let hosts = requests
            .ssh
            .iter()
            .flat_map(|path| select(config, path))
            .filter_map(Value::as_str);
        let mut services = both(&requests.http, &allow.http);
        services.retain(|origin| service_of(origin).is_some());
        let mut signed_services = both(&Permission::requested(manifest), &allow.permissions());
        signed_services.retain(
            |permission| matches!(permission, Permission::Credential(_, origin) if services.contains(origin)),
        );
        let (named, directories): (Vec<_>, _) = both(&requests.files, &allow.files)
            .into_iter()
            .partition(|files| files.config_path().is_some());
        Self {
            services,
            signed_services,
            plugin: manifest.name.clone(),
            requested_http: requests
                .http
                .iter()
                .filter_map(|text| OriginPattern::expand(text, config, servers))
                .collect(),
            http: origins(&requests.http, &allow.http, config, servers),
            trees: both(&requests.http, &allow.http)
                .iter()
                .filter_map(|text| Some(tree_of(text)?.0.into()))
                .collect(),
            networks: allow.networks.clone(),
            credentials: requests.credentials.iter().filter_map(credential).collect(),
            ssh_hosts: (manifest.wants_ssh() && allow.ssh)
                .then(|| hosts.map(str::to_owned).collect()),
            requests_gateways: !requests.gateways.is_empty(),
            gateways: (requests.gateways.iter())
                .flat_map(|path| select(config, path))
                .filter_map(|host| Some(host.as_str()?.to_owned()))
                .collect(),
            programs: both(&requests.process, &allow.process),
            address_policy: None,
            variables: both(&requests.env, &allow.env),
            directories,
            json_files: named
                .iter()
                .filter_map(|file| file.config_path().map(str::to_owned))
                .collect(),
        }
    }

    fn refuse(&self, action: String, permission: Option<Permission>) -> Refusal {
        let permission = permission
            .map(|permission| format!(" {}", quote(&permission.to_string())))
            .unwrap_or_default();
        let hint = format!(
            "to permit it, run `raylift plugin grant {}{permission}`",
            self.plugin
        );
        Refusal {
            message: format!("may not {action}"),
            hint: Some(hint),
        }
    }

    pub fn permit(&self, url: &str) -> Result<Permitted, Refusal> {
        let plain = |message: String| Refusal {
            message,
            hint: None,
        };
        let url = Url::parse(url)
            .map_err(|error| plain(format!("may not fetch an invalid URL: {error}")))?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(plain("may not put a user or password in a URL".into()));
        }
        let Some(origin) = self
            .http
            .iter()
            .filter(|origin| origin.matches(&url))
            .max_by_key(|origin| origin.widest)
        else {
            let origin = url.origin().ascii_serialization();
            let refusal = self.refuse(
                format!("connect to `{origin}`"),
                Some(Permission::Http(origin)),
            );
            let requested = self
                .requested_http
                .iter()
                .any(|origin| origin.matches(&url));
            return Err(if requested {
                refusal
            } else {
                Refusal {
                    hint: Some("its manifest does not request that host".into()),
                    ..refusal
                }
            });
        };
        self.permit_within(url, origin.widest)
    }

    fn permit_within(&self, url: Url, widest: Scope) -> Result<Permitted, Refusal> {
        let permitted = Permitted {
            widest,
            networks: self.networks.clone(),
            address_policy: self.address_policy.clone(),
            url,
        };
        // A literal address is never resolved, so it is checked here.
        let literal = match permitted.url.host() {
            Some(Host::Ipv4(address)) => Some(address.into()),
            Some(Host::Ipv6(address)) => Some(address.into()),
            _ => None,
        };
        match literal {
            Some(address) if !permitted.admits(address) => {
                Err(self.refuse_address(&permitted, address))
            }
            _ => Ok(permitted),
        }
    }

    pub fn may_call_tree(&self, name: &str) -> bool {
        self.trees.iter().any(|tree| tree == name)
    }

    /// `port` gives the port that the host chose for the tree.
    pub fn permit_tree<E: From<Refusal>>(
        &self,
        (name, path): (&str, &str),
        port: impl FnOnce() -> Result<u16, E>,
    ) -> Result<Permitted, E> {
        self.permit_process(None)?;
        if !self.may_call_tree(name) {
            return Err(self
                .refuse(
                    format!("call the tree `{name}`"),
                    Some(Permission::Http(format!("tree://{name}"))),
                )
                .into());
        }
        let url = Url::parse(&format!("http://127.0.0.1:{}/{path}", port()?)).map_err(|error| {
            Refusal {
                message: format!("may not fetch an invalid URL: {error}"),
                hint: None,
            }
        })?;
        Ok(Permitted {
            url,
            widest: Scope::Private,
            networks: Vec::new(),
            address_policy: None,
        })
    }

    pub fn refuse_address(&self, permitted: &Permitted, address: IpAddr) -> Refusal {
        if self.address_policy.is_some() {
            return Refusal::restricted(permitted.url.host_str().unwrap_or_default());
        }
        let action = format!(
            "connect to `{}` at the non-public address {address}",
            permitted.url.host_str().unwrap_or("")
        );
        self.refuse(action, Some(Permission::Network(address.into())))
    }

    pub fn credential(&self, name: &str) -> Result<&CredentialRequest, Refusal> {
        let refusal = || self.refuse(format!("use the credential `{name}`"), None);
        self.credentials
            .get(name)
            .map(|(request, _)| request)
            .ok_or_else(refusal)
    }

    pub fn credential_names(&self) -> impl Iterator<Item = &str> {
        self.credentials.keys().map(String::as_str)
    }

    /// A host that a cluster file chose gets only a credential that the same file gave.
    pub fn bind(
        &self,
        name: &str,
        permitted: &Permitted,
        given_by_file: bool,
    ) -> Result<(), Refusal> {
        let mut origins = self
            .credentials
            .get(name)
            .into_iter()
            .flat_map(|(_, origins)| origins);
        if origins.any(|origin| {
            origin.matches(&permitted.url) && (given_by_file || !origin.chosen_by_file)
        }) {
            return Ok(());
        }
        let origin = permitted.url.origin().ascii_serialization();
        Err(self.refuse(
            format!("send the credential `{name}` to `{origin}`"),
            Some(Permission::Credential(name.to_owned(), origin)),
        ))
    }

    /// The hosts that the cluster file names.
    pub fn ssh_hosts(&self) -> &[String] {
        self.ssh_hosts.as_deref().unwrap_or_default()
    }

    /// With no host, whether it may use SSH at all.
    pub fn permit_ssh(&self, host: Option<&str>) -> Result<(), Refusal> {
        if self
            .address_policy
            .as_ref()
            .is_some_and(|allowed| !allowed.ssh)
        {
            let hint = "the operator can permit it, with `allow.ssh` in the tenant's policy".into();
            return Err(Refusal {
                message: "may not use SSH".into(),
                hint: Some(hint),
            });
        }
        let hosts = self
            .ssh_hosts
            .as_ref()
            .ok_or_else(|| self.refuse("use SSH".into(), Some(Permission::Ssh)))?;
        match host {
            Some(host)
                if !hosts
                    .iter()
                    .chain(&self.gateways)
                    .any(|named| named == host) =>
            {
                Err(Refusal {
                    message: format!(
                        "may not run commands on `{host}`, which the cluster file does not name"
                    ),
                    hint: None,
                })
            }
            _ => Ok(()),
        }
    }

    /// Whether a command may carry a connection to a node. With no gateway, it runs on this machine.
    pub fn permit_carrier(&self, gateway: Option<&str>) -> Result<(), Refusal> {
        if self.address_policy.is_some() {
            return Err(Refusal {
                message: "may not reach a node through a command, since it runs on a server".into(),
                hint: None,
            });
        }
        self.permit_ssh(gateway)?;
        gateway.map_or_else(|| self.permit_process(Some("bash")), |_| Ok(()))
    }

    /// With no program, whether it may use this machine's processes at all.
    pub fn permit_process(&self, program: Option<&str>) -> Result<(), Refusal> {
        match program {
            None if self.programs.is_empty() => {
                Err(self.refuse("run programs on this machine".into(), None))
            }
            Some(program) if !self.programs.iter().any(|granted| granted == program) => Err(self
                .refuse(
                    format!("run `{program}`"),
                    Some(Permission::Process(program.to_owned())),
                )),
            _ => Ok(()),
        }
    }
}

impl Allow {
    pub fn add(&mut self, permission: Permission) {
        match permission {
            Permission::Http(origin) => self.http.push(origin),
            Permission::Credential(name, origin) => {
                self.credentials.entry(name).or_default().push(origin)
            }
            Permission::Network(network) => self.networks.push(network),
            Permission::Ssh => self.ssh = true,
            Permission::Process(program) => self.process.push(program),
            Permission::Env(name) => self.env.push(name),
            Permission::Files(directory) => self.files.push(directory),
        }
    }

    pub fn permissions(&self) -> Vec<Permission> {
        let Self {
            http,
            networks,
            credentials,
            ssh,
            process,
            env,
            files,
        } = self.clone();
        let credentials = credentials.into_iter().flat_map(|(name, origins)| {
            origins
                .into_iter()
                .map(move |origin| Permission::Credential(name.clone(), origin))
        });
        (http
            .into_iter()
            .map(Permission::Http)
            .chain(credentials)
            .chain(networks.into_iter().map(Permission::Network)))
        .chain(ssh.then_some(Permission::Ssh))
        .chain(process.into_iter().map(Permission::Process))
        .chain(env.into_iter().map(Permission::Env))
        .chain(files.into_iter().map(Permission::Files))
        .collect()
    }
}

impl FromIterator<Permission> for Allow {
    fn from_iter<I: IntoIterator<Item = Permission>>(permissions: I) -> Self {
        let mut allow = Self::default();
        permissions
            .into_iter()
            .for_each(|permission| allow.add(permission));
        allow
    }
}
