//! Logins to the bucket that keeps a run's results. The host uses them itself, and no plugin sees them.

use raylift_core::api::Result;
use raylift_core::manifest::{CredentialKind, CredentialRequest};
use raylift_core::text::Secret;
use serde_json::json;
use url::Url;

use super::Capabilities;
use crate::credentials::Credential;

pub struct S3Login {
    pub key_id: String,
    pub secret: Secret,
    pub session_token: Option<Secret>,
    /// Of the cluster's region, or the user's own.
    pub endpoint: Url,
    pub region: String,
}

impl Capabilities {
    /// The cluster's own login of this kind, or else the one that this machine has.
    async fn storage_login(&self, kind: CredentialKind) -> Result<Credential> {
        for name in self.grants.credential_names() {
            if let Some(request) = self
                .grants
                .credential(name)
                .ok()
                .filter(|it| it.kind == kind)
            {
                return self.credentials.get(name, request).await;
            }
        }
        let request: CredentialRequest = serde_json::from_value(json!({"kind": kind, "hosts": []}))
            .expect("the other fields are optional");
        self.credentials
            .get(&format!("{kind:?} bucket"), &request)
            .await
    }

    /// `region` is the bucket's, where that is known.
    pub async fn s3_login(&self, region: Option<&str>) -> Result<S3Login> {
        let signer = self.storage_login(CredentialKind::Aws).await?.aws;
        let signer = signer.expect("an AWS login signs");
        let is_known = |region: &&str| signer.endpoint("s3", region).is_ok();
        let own = self.credentials.region().filter(is_known);
        let region = region.or(own).unwrap_or("us-east-1");
        Ok(S3Login {
            endpoint: signer.endpoint("s3", region)?.url,
            region: region.to_owned(),
            key_id: signer.keys.id,
            secret: signer.keys.secret,
            session_token: signer.keys.session_token,
        })
    }

    pub async fn google_token(&self) -> Result<Secret> {
        Ok(self.storage_login(CredentialKind::Google).await?.value)
    }
}
