//! Signature Version 4.

use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings};
use aws_sigv4::sign::v4::SigningParams;
use raylift_core::api::{Error, ErrorKind, Result};
use reqwest::header::HeaderValue;

use super::Keys;

fn unsigned(error: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::InvalidConfig,
        format!("cannot sign the request to AWS: {error}"),
    )
}

pub(super) fn sign(
    request: &mut reqwest::Request,
    keys: &Keys,
    (region, service): (&str, &str),
    time: SystemTime,
) -> Result<()> {
    let token = keys
        .session_token
        .as_ref()
        .map(|token| token.expose().into());
    let identity = Credentials::new(&keys.id, keys.secret.expose(), token, None, "raylift").into();
    let parameters = SigningParams::builder()
        .identity(&identity)
        .region(region)
        .name(service)
        .time(time)
        .settings(SigningSettings::default())
        .build()
        .map_err(unsigned)?;
    let headers = request.headers().iter();
    let headers = headers.filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
    let body = request.body().and_then(reqwest::Body::as_bytes);
    let signable = SignableRequest::new(
        request.method().as_str(),
        request.url().as_str(),
        headers,
        SignableBody::Bytes(body.unwrap_or_default()),
    );
    let signed = aws_sigv4::http_request::sign(signable.map_err(unsigned)?, &parameters.into());
    let (added, _) = signed.map_err(unsigned)?.into_parts().0.into_parts();
    for header in added {
        let mut value = HeaderValue::try_from(header.value()).map_err(unsigned)?;
        value.set_sensitive(true);
        request.headers_mut().insert(header.name(), value);
    }
    Ok(())
}
