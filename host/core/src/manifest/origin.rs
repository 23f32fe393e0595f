//! Patterns of scheme, host and port, and how far inward each may lead.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde_json::Value;
use url::{Host, Url};

use super::select;

/// The credential that `${server:NAME}` names.
pub(crate) fn server_of(template: &str) -> Option<&str> {
    template.strip_prefix("${server:")?.strip_suffix('}')
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    Public,
    /// Loopback and the private ranges.
    Private,
    /// Link-local and the like, where clouds keep their metadata servers.
    Special,
}

pub(crate) fn scope_of(address: IpAddr) -> Scope {
    match address.to_canonical() {
        IpAddr::V4(v4) => match v4.octets() {
            [0, ..]
            | [169, 254, ..]
            | [100, 100, 100, 200]
            | [168, 63, 129, 16]
            | [192, 0, 0, _]
            | [224..=255, ..] => Scope::Special,
            [10 | 127, ..]
            | [172, 16..32, ..]
            | [192, 168, ..]
            | [100, 64..128, ..]
            | [198, 18..20, ..] => Scope::Private,
            _ => Scope::Public,
        },
        IpAddr::V6(v6) if v6.is_loopback() => Scope::Private,
        IpAddr::V6(v6) => match v6.segments() {
            // NAT64 and 6to4 carry an IPv4 address.
            [0x64, 0xff9b, .., high, low] | [0x2002, high, low, ..] => {
                scope_of(IpAddr::V4((u32::from(high) << 16 | u32::from(low)).into()))
            }
            [0xfd00, 0xec2, ..] | [0xfd20, 0xce, ..] => Scope::Special,
            [0xfc00..0xfe00, ..] => Scope::Private,
            [0x2000..0x4000, ..] => Scope::Public,
            _ => Scope::Special,
        },
    }
}

#[derive(Debug, Clone)]
pub(crate) struct OriginPattern {
    pub(crate) scheme: String,
    /// With a leading dot, any name under it.
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) widest: Scope,
    /// The cluster file chose it, and the operator allowed only "whatever the file says".
    pub(crate) chosen_by_file: bool,
}

impl OriginPattern {
    /// `https://api.example.com`, `https://*.example.com` or `http://10.0.0.5:8080`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let wildcard = text.contains("://*.");
        let url = Url::parse(&text.replacen("://*.", "://", 1))
            .ok()
            .filter(|_| !text.contains("${"))?;
        let widest = match url.host()? {
            Host::Domain("localhost") => Scope::Private,
            Host::Domain(_) => Scope::Public,
            Host::Ipv4(_) | Host::Ipv6(_) => Scope::Special,
        };
        let host = format!("{}{}", if wildcard { "." } else { "" }, url.host_str()?);
        let scheme =
            Some(url.scheme().to_owned()).filter(|scheme| scheme == "http" || scheme == "https")?;
        Some(Self {
            scheme,
            host,
            port: url.port_or_known_default()?,
            widest,
            chosen_by_file: false,
        })
    }

    /// Fills in a reference. A host that the user typed may be private, but not special.
    pub(crate) fn expand(template: &str, config: &Value, servers: &Servers) -> Option<Self> {
        if let Some(name) = server_of(template) {
            let server = servers.get(name).filter(|server| !server.contains('*'))?;
            return Some(Self {
                widest: Scope::Private,
                ..Self::parse(server)?
            });
        }
        let Some((before, rest)) = template.split_once("${config:") else {
            return Self::parse(template);
        };
        let (path, after) = rest.split_once('}')?;
        let value = select(config, path)
            .first()?
            .as_str()
            .filter(|value| !value.contains('*'))?;
        Some(Self {
            widest: Scope::Private,
            chosen_by_file: true,
            ..Self::parse(&format!("{before}{value}{after}"))?
        })
    }

    fn has(&self, scheme: &str, host: &str, port: u16) -> bool {
        self.scheme == scheme
            && self.port == port
            && (self.host == host || (self.host.starts_with('.') && host.ends_with(&self.host)))
    }

    pub(crate) fn covers(&self, other: &Self) -> bool {
        self.has(&other.scheme, &other.host, other.port)
    }

    pub(crate) fn matches(&self, url: &Url) -> bool {
        url.host_str()
            .zip(url.port_or_known_default())
            .is_some_and(|(host, port)| self.has(url.scheme(), host, port))
    }
}

/// The tree and the path that `tree://NAME/PATH` names.
pub fn tree_of(url: &str) -> Option<(&str, &str)> {
    let rest = url.strip_prefix("tree://")?;
    Some(rest.split_once('/').unwrap_or((rest, "")))
}

/// By credential, the server that the user's login is for.
pub type Servers = BTreeMap<String, String>;
