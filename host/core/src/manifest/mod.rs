//! What a plugin says about itself, in the `raylift:manifest` section of its component.

mod oauth2;
pub(crate) mod origin;
mod permission;
mod service;

pub use self::oauth2::{OAUTH2_FORMS, oauth2_client};
pub use self::origin::Servers;
pub use self::origin::tree_of;
pub use self::permission::{Permission, defaults};
pub use self::service::service_of;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::text::shorten;
use crate::yaml;

pub const SECTION: &str = "raylift:manifest";
/// The custom section with the version of the raylift that built the component.
pub const BUILT_WITH: &str = "raylift:built-with";

/// The keys for which a manifest may give defaults. None of them names a local path or program.
const DEFAULTABLE: [&str; 13] = [
    "cluster_name",
    "max_workers",
    "upscaling_speed",
    "idle_timeout_minutes",
    "auth",
    "available_node_types",
    "head_node_type",
    "initialization_commands",
    "setup_commands",
    "head_setup_commands",
    "worker_setup_commands",
    "head_start_ray_commands",
    "worker_start_ray_commands",
];

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub name: String,
    pub version: String,
    #[serde(default)]
    pub description: String,
    /// Other values of `provider.type` that select it.
    #[serde(default)]
    pub aliases: Vec<String>,
    #[serde(default)]
    pub reach: Reach,
    /// Where the workers are reached otherwise than the head.
    pub worker_reach: Option<Reach>,
    /// Its machines cost money while they run.
    #[serde(default)]
    pub billed: bool,
    /// The longest that a machine can be missing from `list` after its `create` was sent.
    #[serde(default)]
    pub list_lag_ms: u32,
    /// For a platform that many people share: while nothing changes, the wait between lists grows to this.
    #[serde(default)]
    pub quiet_list_interval_s: u32,
    /// Keys of `node_config` that say where nodes may go. Editing one replaces no node.
    #[serde(default)]
    pub placement_keys: Vec<String>,
    /// Keys of `provider` that say what the nodes are. Editing one replaces them all.
    #[serde(default)]
    pub launch_keys: Vec<String>,
    /// The key of `node_config` that `max_workers: -1` turns on, where `prepare` can tell how many fit.
    pub fill_key: Option<String>,
    /// For a managed provider: the common keys that it uses, beyond the node types. Others are refused.
    #[serde(default)]
    pub reads: Vec<String>,
    /// For a managed provider with `discovery`: a file with no `cluster_name` gets the first free `cluster-N`.
    #[serde(default)]
    pub numbered_names: bool,
    #[serde(default)]
    pub requests: Requests,
    /// Top-level keys of the cluster file, for files that leave them out.
    #[serde(default)]
    pub defaults: Map<String, Value>,
}

/// How the host runs commands on a provider's machines.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reach {
    Ssh,
    Local,
    /// It does not: they start Ray by themselves.
    #[default]
    None,
}

/// The permissions that a plugin asks for.
#[derive(Debug, Clone, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Requests {
    /// Origins, which may hold `${config:PATH}`, or be `${server:CREDENTIAL}`, `tree://NAME` or `aws://SERVICE`.
    pub http: Vec<String>,
    pub credentials: IndexMap<String, CredentialRequest>,
    /// Config paths at which the cluster's hosts are named.
    pub ssh: Vec<String>,
    /// Config paths that name hosts which are no nodes, and through which the nodes are reached.
    pub gateways: Vec<String>,
    pub process: Vec<String>,
    pub env: Vec<String>,
    pub files: Vec<Directory>,
}

impl Requests {
    /// The config paths at which a cluster file chooses an origin, a login or a file.
    pub(crate) fn choosing_paths(&self) -> impl Iterator<Item = &str> {
        let origins = self.http.iter().chain(
            self.credentials
                .values()
                .flat_map(|request| request.hosts.iter().chain(&request.token_url)),
        );
        let logins = self
            .credentials
            .values()
            .flat_map(|request| request.config.iter().chain(&request.section));
        let references = origins.flat_map(|origin| origin.split("${config:").skip(1));
        references
            .map(|rest| rest.split('}').next().unwrap_or(rest))
            .chain(logins.map(String::as_str))
            .chain(self.files.iter().filter_map(Directory::config_path))
    }
}

#[derive(Debug, Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct CredentialRequest {
    #[serde(default)]
    pub kind: CredentialKind,
    /// The origins to which it may be sent.
    pub hosts: Vec<String>,
    #[serde(default = "authorization")]
    pub header: String,
    /// What comes before the value in the header, such as `Bearer `.
    #[serde(default)]
    pub prefix: String,
    /// The config path at which a cluster file may give it.
    pub config: Option<String>,
    /// The variable that holds it otherwise.
    pub env: Option<String>,
    /// Where a login leaves it, for a user without that variable.
    pub file: Option<TokenFile>,
    /// The server that it is for, where the user's environment may choose one.
    pub server: Option<CredentialServer>,
    /// For a kubeconfig: the config path of the section with `context`, `server` and the like.
    pub section: Option<String>,
    /// For OAuth2: where the host gets a token. It may hold `${config:PATH}`, and must be at one of `hosts`.
    pub token_url: Option<String>,
    #[serde(default)]
    pub scopes: Vec<String>,
    pub audience: Option<String>,
}

impl CredentialRequest {
    /// None where the cluster file lacks a part of it.
    pub fn token_url_in(&self, config: &Value) -> Option<String> {
        let mut parts = self.token_url.as_ref()?.split("${config:");
        let start = parts.next()?.to_owned();
        parts.try_fold(start, |url, part| {
            let (path, rest) = part.split_once('}')?;
            let value = select(config, path).pop()?.as_str()?;
            Some(
                url + if rest.starts_with('/') {
                    value.trim_end_matches('/')
                } else {
                    value
                } + rest,
            )
        })
    }
}

/// A JSON file, and the key in it that holds a token.
#[derive(Debug, Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct TokenFile {
    pub path: String,
    pub key: String,
}

#[derive(Debug, Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct CredentialServer {
    pub env: String,
    pub default: String,
}

/// How the host gets a credential's value.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CredentialKind {
    /// It is given as it is.
    #[default]
    Token,
    /// An access token for the user's Google login, which the host renews.
    Google,
    /// The server, certificates and token of a Kubernetes context.
    Kubeconfig,
    /// The user's AWS login, with which the host signs each request.
    Aws,
    /// A client's id and secret, for which the host gets and renews an access token.
    Oauth2,
    /// A certificate and its key, which the host shows in the TLS handshake.
    Certificate,
}

fn authorization() -> String {
    "Authorization".into()
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Directory {
    pub path: String,
    #[serde(default)]
    pub writable: bool,
}

impl Directory {
    /// For `${config:PATH}`, which stands for the JSON file that a cluster file names there.
    pub fn config_path(&self) -> Option<&str> {
        self.path.strip_prefix("${config:")?.strip_suffix('}')
    }
}

pub const NAME_RULE: &str = "start with a letter, and use up to 40 of `a-z`, `0-9`, `-` and `_`";

pub fn is_name(text: &str) -> bool {
    text.len() <= 40
        && text.starts_with(|c: char| c.is_ascii_lowercase())
        && text
            .chars()
            .all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-' | '_'))
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let mut manifest: Self = yaml::from_bytes(bytes)?;
        for (name, request) in &mut manifest.requests.credentials {
            let is_oauth2 = request.kind == CredentialKind::Oauth2;
            if is_oauth2 != request.token_url.is_some() {
                let name = shorten(&name.escape_debug().to_string(), 60);
                return Err(format!(
                    "in the credential `{name}`, the kind `oauth2` and `token_url` go only with each other"
                ));
            } else if is_oauth2 && request.prefix.is_empty() {
                request.prefix = "Bearer ".into();
            }
        }
        let names = manifest
            .names()
            .chain(manifest.requests.credentials.keys().map(String::as_str));
        if let Some(name) = names.into_iter().find(|name| !is_name(name)) {
            return Err(format!(
                "`{}` cannot be a name: {NAME_RULE}",
                shorten(&name.escape_debug().to_string(), 60)
            ));
        }
        if manifest.version.len() > 40 || semver::Version::parse(&manifest.version).is_err() {
            return Err("its version must be like `1.2.0`".into());
        }
        let top = manifest
            .defaults
            .keys()
            .filter(|key| !DEFAULTABLE.contains(&key.as_str()))
            .cloned();
        let auth = manifest
            .defaults
            .get("auth")
            .and_then(Value::as_object)
            .into_iter()
            .flat_map(Map::keys);
        if let Some(key) = top
            .chain(
                auth.filter(|key| *key != "ssh_user")
                    .map(|key| format!("auth.{key}")),
            )
            .next()
        {
            return Err(format!(
                "a plugin may not give a default for `{}`",
                key.escape_debug()
            ));
        }
        if serde_json::json!(manifest.defaults)
            .to_string()
            .contains("${secret:")
        {
            return Err("a plugin's defaults may not name the user's secrets".into());
        }
        // A proxy command gets it as `%r`, in a shell on this machine.
        let is_plain = |user: &str| {
            user.chars()
                .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        if manifest
            .defaults
            .get("auth")
            .and_then(|auth| auth["ssh_user"].as_str())
            .is_some_and(|user| !is_plain(user))
        {
            return Err(
                "a default for `auth.ssh_user` may have only letters, digits, `.`, `_` and `-`"
                    .into(),
            );
        }
        let is_sound = |permission: &Permission| {
            Permission::try_from(permission.to_string()).as_ref() == Ok(permission)
        };
        if let Some(permission) = Permission::requested(&manifest)
            .iter()
            .find(|permission| !is_sound(permission))
        {
            return Err(format!(
                "it requests `{}` with no value",
                shorten(&permission.to_string(), 60)
            ));
        }
        for (name, request) in &manifest.requests.credentials {
            let is_aws = request.kind == CredentialKind::Aws;
            if (request.hosts.iter()).any(|host| service::is_service(host) != is_aws) {
                return Err(format!(
                    "in the credential `{name}`, the kind `aws` and hosts like `aws://ec2` go only with each other"
                ));
            }
        }
        // That is the one section which neither defaults nor replies can fill in.
        if let Some(path) = manifest
            .requests
            .choosing_paths()
            .find(|path| path.split('.').next() != Some("provider"))
        {
            let path = shorten(&path.escape_debug().to_string(), 60);
            return Err(format!(
                "only keys under `provider` may choose a host or a login, and not `{path}`"
            ));
        }
        Ok(manifest)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.name)
            .chain(&self.aliases)
            .map(String::as_str)
    }

    pub(crate) fn wants_ssh(&self) -> bool {
        !self.requests.ssh.is_empty()
            || !self.requests.gateways.is_empty()
            || [true, false]
                .iter()
                .any(|head| self.reach_of(*head) == Reach::Ssh)
    }

    pub fn reach_of(&self, head: bool) -> Reach {
        self.worker_reach.filter(|_| !head).unwrap_or(self.reach)
    }
}

/// The values at a dotted config path, where `*` is any key and a list stands for its items.
pub fn select<'a>(config: &'a Value, path: &str) -> Vec<&'a Value> {
    let step = |values: Vec<&'a Value>, key: &str| {
        let entries = values.into_iter().filter_map(Value::as_object).flatten();
        entries
            .filter(|(name, _)| key == "*" || *name == key)
            .map(|(_, value)| value)
            .collect()
    };
    let found = path.split('.').fold(vec![config], step);
    found
        .into_iter()
        .flat_map(|value| {
            value
                .as_array()
                .map_or(std::slice::from_ref(value), Vec::as_slice)
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_cannot_reach_this_computer() {
        let error = |defaults: &str| {
            Manifest::parse(format!("name: a\nversion: 1.0.0\ndefaults: {defaults}").as_bytes())
                .unwrap_err()
        };
        assert_eq!(
            error("{file_mounts: {/x: ~/.ssh}}"),
            "a plugin may not give a default for `file_mounts`"
        );
        assert_eq!(
            error("{auth: {ssh_proxy_command: x}}"),
            "a plugin may not give a default for `auth.ssh_proxy_command`"
        );
        assert!(error("{setup_commands: ['echo ${secret:X}']}").contains("secrets"));
    }

    #[test]
    fn an_aws_login_is_only_for_aws_services() {
        let parse = |credential: &str| {
            let requests = format!("requests: {{credentials: {{c: {credential}}}}}");
            Manifest::parse(format!("name: a\nversion: 1.0.0\n{requests}").as_bytes())
        };
        assert!(parse("{kind: aws, hosts: ['aws://ec2']}").is_ok());
        for credential in [
            "{kind: aws, hosts: ['https://*.amazonaws.com']}",
            "{kind: aws, hosts: ['aws://bucket.s3']}",
            "{kind: google, hosts: ['aws://ec2']}",
        ] {
            assert!(parse(credential).is_err(), "{credential}");
        }
    }

    #[test]
    fn a_slip_is_reported_with_its_line() {
        let error = Manifest::parse(b"name: a\nversion: 1.0.0\nrequests:\n  htp: []").unwrap_err();
        assert!(
            error.starts_with("line 4: requests.htp: unknown field"),
            "{error}"
        );
    }
}
