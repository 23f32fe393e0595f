//! Requests to `aws://SERVICE/REGION`, which the host addresses and signs.

use std::sync::atomic::AtomicUsize;
use std::time::Instant;

use raylift_core::api::{Error, ErrorKind, Result};
use reqwest::Method;

use super::Capabilities;
use crate::bindings::raylift::provider::http;

impl Capabilities {
    /// No redirect is followed, so a signature reaches no other host.
    pub(super) async fn call_service(
        &self,
        method: Method,
        (service, region): (&str, &str),
        request: &http::Request,
        received: &AtomicUsize,
    ) -> Result<http::Response> {
        let name = request.credential.as_deref().unwrap_or_default();
        self.grants.permit_service(service, name)?;
        let wanted = self.grants.credential(name)?;
        let signer = self.credentials.for_request(name, wanted).await?.aws;
        let signer = signer.ok_or_else(|| {
            Error::new(ErrorKind::Denied, format!("`{name}` is not an AWS login"))
        })?;
        let endpoint = signer.endpoint(service, region)?;
        let permitted = self.grants.permit_endpoint(endpoint.url.clone())?;
        let target = (method.clone(), &permitted);
        let (mut call, _) = self
            .request(target, &request.headers, &request.body, None)
            .await?;
        signer.sign(&mut call, &endpoint)?;

        let client = self
            .host
            .clients
            .get(&self.host.network(), &permitted, None)?;
        let (start, response) = (Instant::now(), client.execute(call).await);
        let response = response.map_err(|error| self.failure(&permitted, &error.without_url()));
        let mut shown = endpoint.url;
        shown.set_query(Some(&format!("{service}:{}", action_of(request))));
        self.trace(&method, &shown, Some(name), &response, start);
        let response = self.read(response?, &permitted, received).await?;
        Ok(self.without_credentials(response, Vec::new()))
    }
}

/// Every request to a service has the same URL, so a trace would say nothing without this.
fn action_of(request: &http::Request) -> String {
    let target = request
        .headers
        .iter()
        .find(|(name, _)| name == "x-amz-target");
    let named = target.and_then(|(_, target)| Some(target.rsplit_once('.')?.1.to_owned()));
    let in_form = || {
        let mut fields = url::form_urlencoded::parse(&request.body);
        Some(fields.find(|(name, _)| name == "Action")?.1.into_owned())
    };
    named.or_else(in_form).unwrap_or_default()
}
