//! Resolving names to the addresses that a grant or a tenant's policy allows.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::grants::{Permitted, Refusal};
use raylift_core::tenancy::Policy;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug)]
pub struct UngrantedAddress(pub IpAddr);

impl std::fmt::Display for UngrantedAddress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "it resolves to {}, which is not granted", self.0)
    }
}

impl std::error::Error for UngrantedAddress {}

/// Resolves once, so that the addresses that were checked are the ones that are used.
pub async fn resolve_granted(permitted: &Permitted) -> Result<Vec<SocketAddr>, BoxError> {
    let url = permitted.url();
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let found =
        tokio::net::lookup_host((host, url.port_or_known_default().unwrap_or_default())).await?;
    match found.partition::<Vec<_>, _>(|address| permitted.admits(address.ip())) {
        (admitted, refused) if admitted.is_empty() && !refused.is_empty() => {
            Err(UngrantedAddress(refused[0].ip()).into())
        }
        (admitted, _) => Ok(admitted),
    }
}

pub(super) struct GrantResolver(pub(super) Permitted);

impl Resolve for GrantResolver {
    fn resolve(&self, _: Name) -> Resolving {
        let permitted = self.0.clone();
        Box::pin(
            async move { Ok(Box::new(resolve_granted(&permitted).await?.into_iter()) as Addrs) },
        )
    }
}

/// The addresses of a host that the operator allows. What is checked is what must be used.
pub async fn resolve_allowed(policy: &Policy, host: &str) -> Result<Vec<IpAddr>> {
    let found = tokio::net::lookup_host((host, 0)).await;
    let found = found.map_err(|error| {
        Error::new(
            ErrorKind::Transient,
            format!("cannot resolve `{host}`: {error}"),
        )
    })?;
    let admitted: Vec<_> = found
        .map(|address: SocketAddr| address.ip())
        .filter(|ip| policy.allow.admits(*ip))
        .collect();
    if admitted.is_empty() {
        Err(Refusal::restricted(host).into())
    } else {
        Ok(admitted)
    }
}

pub(super) struct PolicyResolver(pub(super) Arc<Policy>);

impl Resolve for PolicyResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let policy = self.0.clone();
        Box::pin(async move {
            Ok(Box::new(
                resolve_allowed(&policy, name.as_str())
                    .await?
                    .into_iter()
                    .map(|ip| std::net::SocketAddr::new(ip, 0)),
            ) as Addrs)
        })
    }
}
