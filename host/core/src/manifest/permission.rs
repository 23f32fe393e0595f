//! Powers one by one, as they are shown, granted and revoked.

use std::fmt;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

use super::origin::{OriginPattern, server_of, tree_of};
use super::{
    CredentialKind, CredentialRequest, CredentialServer, Directory, Manifest, Reach, service_of,
};
use crate::text::{neutralise, quoted};

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum Permission {
    Http(String),
    /// Its name, and an origin to which it may be sent.
    Credential(String, String),
    Network(ipnet::IpNet),
    Ssh,
    Process(String),
    Env(String),
    Files(Directory),
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Http(origin) => write!(f, "http:{origin}"),
            Self::Credential(name, origin) => write!(f, "credential:{name}={origin}"),
            Self::Network(network) => write!(f, "network:{network}"),
            Self::Ssh => write!(f, "ssh"),
            Self::Process(program) => write!(f, "process:{program}"),
            Self::Env(name) => write!(f, "env:{name}"),
            Self::Files(Directory { path, writable }) => {
                write!(f, "{}:{path}", if *writable { "write" } else { "read" })
            }
        }
    }
}

impl Serialize for Permission {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl schemars::JsonSchema for Permission {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Power".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"type": "string", "examples": ["ssh", "http:https://api.example.com"]})
    }
}

impl TryFrom<String> for Permission {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (kind, value) = text.split_once(':').unwrap_or((&text, ""));
        let read = match kind {
            "ssh" if value.is_empty() => Some(Self::Ssh),
            _ if value.is_empty() => None,
            "http" => Some(Self::Http(value.into())),
            "credential" => value
                .split_once('=')
                .map(|(name, origin)| Self::Credential(name.into(), origin.into())),
            "network" => value.parse().ok().map(Self::Network),
            "process" => Some(Self::Process(value.into())),
            "env" => Some(Self::Env(value.into())),
            "read" | "write" => Some(Self::Files(Directory {
                path: value.into(),
                writable: kind == "write",
            })),
            _ => None,
        };
        read.ok_or_else(|| format!("`{}` is not a permission", neutralise(&text)))
    }
}

/// One line, with nothing in it that could pass for the end of a question.
fn plain(text: &str) -> String {
    neutralise(text.trim()).replace('\n', " ⏎ ")
}

fn place(origin: &str, manifest: &Manifest) -> String {
    if let Some((name, _)) = tree_of(origin) {
        return format!("its own program `{name}` on this machine, at a port that raylift chooses");
    }
    if let Some((service, _)) = service_of(origin) {
        return format!("the AWS service `{service}`, at AWS or at your `AWS_ENDPOINT_URL`");
    }
    if let Some(name) = server_of(origin) {
        return match manifest
            .requests
            .credentials
            .get(name)
            .and_then(|request| request.server.as_ref())
        {
            Some(CredentialServer { env, default }) => {
                format!("`{default}`, or the address in your variable `{env}`")
            }
            None => format!("the server of the login `{name}`"),
        };
    }
    match origin
        .split_once("${config:")
        .and_then(|(_, rest)| rest.split_once('}'))
    {
        Some((path, "")) if origin.starts_with('$') => {
            format!("the address that a cluster file gives in `{path}`")
        }
        Some((path, _)) => format!("`{origin}`, as a cluster file fills it in from `{path}`"),
        None => format!("`{origin}`"),
    }
}

impl Permission {
    pub fn requested(manifest: &Manifest) -> Vec<Self> {
        let requests = manifest.requests.clone();
        let credentials = requests
            .credentials
            .into_iter()
            .flat_map(|(name, request)| {
                request
                    .hosts
                    .into_iter()
                    .map(move |origin| Self::Credential(name.clone(), origin))
            });
        (requests.http.into_iter().map(Self::Http).chain(credentials))
            .chain(manifest.wants_ssh().then_some(Self::Ssh))
            .chain(requests.process.into_iter().map(Self::Process))
            .chain(requests.env.into_iter().map(Self::Env))
            .chain(requests.files.into_iter().map(Self::Files))
            .collect()
    }

    /// Whether granting it could have any effect on this plugin.
    pub fn suits(&self, manifest: &Manifest) -> bool {
        let requests = &manifest.requests;
        let narrows = |origin: &str, requested: &[String]| {
            let fits = |origin: OriginPattern| {
                requested.iter().any(|text| {
                    OriginPattern::parse(text)
                        .is_none_or(|wanted| wanted.covers(&origin) || origin.covers(&wanted))
                })
            };
            OriginPattern::parse(origin).is_some_and(fits)
        };
        Self::requested(manifest).contains(self)
            || match self {
                Self::Http(origin) => narrows(origin, &requests.http),
                Self::Credential(name, origin) => requests
                    .credentials
                    .get(name)
                    .is_some_and(|wanted| narrows(origin, &wanted.hosts)),
                Self::Network(_) => !requests.http.is_empty(),
                _ => false,
            }
    }

    /// What it lets this plugin do. It says all that the user agrees to, so that a new version with
    /// other words for it is asked about again.
    pub fn describe(&self, manifest: &Manifest) -> String {
        plain(&match self {
            Self::Http(origin) => format!("connect to {}", place(origin, manifest)),
            Self::Credential(name, origin) => {
                let request = manifest.requests.credentials.get(name);
                let in_file = request
                    .and_then(|request| request.config.as_ref())
                    .map(|path| format!("`{path}` in a cluster file"));
                let variable = request
                    .and_then(|request| request.env.as_ref())
                    .map(|name| format!("your variable `{name}`"));
                let file = request
                    .and_then(|request| request.file.as_ref())
                    .map(|file| format!("`{}` in your file `{}`", file.key, file.path));
                let login = request.and_then(|request| match request.kind {
                    CredentialKind::Token
                    | CredentialKind::Oauth2
                    | CredentialKind::Certificate => None,
                    CredentialKind::Google => Some("your Google login".to_owned()),
                    CredentialKind::Kubeconfig => Some("your Kubernetes login".to_owned()),
                    CredentialKind::Aws => Some("your AWS login".to_owned()),
                });
                let sources: Vec<_> =
                    [in_file, variable, file, login, Some("your settings".into())]
                        .into_iter()
                        .flatten()
                        .collect();
                let sent = match request {
                    Some(CredentialRequest {
                        token_url: Some(url),
                        ..
                    }) => {
                        format!("exchanged at `{url}` for a token, and that sent")
                    }
                    Some(request) if request.kind == CredentialKind::Certificate => {
                        "shown as a client certificate".into()
                    }
                    _ => format!(
                        "sent as `{}`",
                        request.map_or("", |request| &request.header)
                    ),
                };
                format!(
                    "have the credential `{name}` (from {}) {sent} to {}",
                    sources.join(", or "),
                    place(origin, manifest)
                )
            }
            Self::Network(network) => {
                format!("reach its hosts also at private addresses in {network}")
            }
            Self::Ssh => {
                let listed = [true, false]
                    .map(|head| manifest.reach_of(head))
                    .contains(&Reach::Ssh);
                let paths = [&manifest.requests.ssh[..], &manifest.requests.gateways].concat();
                let named = (!paths.is_empty()).then(|| {
                    format!(
                        "run commands as you on the hosts that a cluster file names in {}",
                        quoted(&paths)
                    )
                });
                let listed = listed
                    .then(|| "have raylift log in as you to the machines that it lists".to_owned());
                named
                    .into_iter()
                    .chain(listed)
                    .collect::<Vec<_>>()
                    .join(", and ")
            }
            Self::Process(program) => {
                format!("run `{program}` on this machine as you, which is full trust")
            }
            Self::Env(name) => format!("read your variable `{name}`"),
            Self::Files(named) if let Some(path) = named.config_path() => {
                format!("read the JSON file that a cluster file names in `{path}`")
            }
            Self::Files(Directory { path, writable }) => {
                format!(
                    "{} the files under `{path}`",
                    if *writable { "read and change" } else { "read" }
                )
            }
        })
    }
}

/// The commands, machines and limits of a file that gives none of its own, each after its key.
pub fn defaults(manifest: &Manifest) -> Vec<String> {
    let lines = |(key, value): (&String, &Value)| match value {
        Value::Array(commands) => commands
            .iter()
            .map(|command| format!("{key}: {}", command.as_str().unwrap_or_default()))
            .collect(),
        Value::Object(entries) => entries
            .iter()
            .map(|(name, entry)| format!("{key}.{name}: {entry}"))
            .collect(),
        other => vec![format!("{key}: {other}")],
    };
    manifest
        .defaults
        .iter()
        .flat_map(lines)
        .map(|line| plain(&line))
        .collect()
}
