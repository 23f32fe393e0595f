//! A client certificate, for a server that asks for one in the TLS handshake.

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::Secret;
use raylift_sys::network::Tls;
use serde::Deserialize;

use super::Credential;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Parts {
    certificate: String,
    key: String,
}

/// From a mapping, or from one text in PEM that has both parts.
pub(super) fn read(given: &Credential) -> Result<Tls> {
    let text = given.value.expose();
    let both = || Parts {
        certificate: text.into(),
        key: text.into(),
    };
    let Parts { certificate, key } = serde_json::from_str(text).unwrap_or_else(|_| both());
    if !certificate.contains("-----BEGIN CERTIFICATE") || !key.contains("PRIVATE KEY-----") {
        let message = format!(
            "the login from {} is not a certificate and its key",
            given.source
        );
        return Err(Error::new(ErrorKind::InvalidConfig, message)
            .hint("give both in PEM, as one text or as `{certificate: PEM, key: PEM}`"));
    }
    Ok(Tls {
        identity: Some((certificate, Secret::new(key))),
        ..Tls::default()
    })
}
