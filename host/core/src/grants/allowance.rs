//! What an operator lets a tenant reach.

use std::net::IpAddr;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::is_public;
use crate::manifest::Permission;
use serde::de::Error;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Allowance {
    /// Every public address.
    pub internet: bool,
    /// Other addresses, or ranges such as `10.20.0.0/16`.
    #[serde(deserialize_with = "networks")]
    #[schemars(with = "Vec<String>")]
    pub networks: Vec<IpNet>,
    /// Logging in to machines at those addresses.
    pub ssh: bool,
    /// Uploading plugins.
    pub plugins: bool,
}

impl Allowance {
    pub fn admits(&self, address: IpAddr) -> bool {
        (self.internet && is_public(address))
            || self
                .networks
                .iter()
                .any(|network| network.contains(&address.to_canonical()))
    }

    /// No tenant's plugin gets anything of the server's own.
    pub fn lets_grant(&self, permission: &Permission) -> bool {
        match permission {
            Permission::Http(_) | Permission::Credential(..) => true,
            Permission::Ssh => self.ssh,
            Permission::Network(_)
            | Permission::Process(_)
            | Permission::Env(_)
            | Permission::Files(_) => false,
        }
    }
}

fn networks<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<IpNet>, D::Error> {
    let read = |text: String| {
        let network = text
            .parse()
            .or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        network.map_err(|_| {
            D::Error::custom(format!(
                "`{text}` is neither an IP address nor a range of them"
            ))
        })
    };
    Vec::deserialize(from)?.into_iter().map(read).collect()
}
