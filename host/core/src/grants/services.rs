//! Requests to a service whose address the host finds, and which it signs.

use url::Url;

use super::{Grants, Permitted, Refusal};
use crate::manifest::Permission;
use crate::manifest::origin::Scope;

impl Grants {
    /// Checks that the plugin may call `service` with this credential.
    pub fn permit_service(&self, service: &str, credential: &str) -> Result<(), Refusal> {
        let origin = format!("aws://{service}");
        if !self.services.contains(&origin) {
            let action = format!("call the AWS service `{}`", service.escape_debug());
            return Err(self.refuse(action, Some(Permission::Http(origin))));
        }
        let wanted = Permission::Credential(credential.to_owned(), origin);
        if !self.signed_services.contains(&wanted) {
            let action = format!("use the credential `{credential}` for `{service}`");
            return Err(self.refuse(action, Some(wanted)));
        }
        Ok(())
    }

    /// For the address that the host has found for a permitted service. It may be private, as a VPC endpoint's is.
    pub fn permit_endpoint(&self, url: Url) -> Result<Permitted, Refusal> {
        self.permit_within(url, Scope::Private)
    }
}
