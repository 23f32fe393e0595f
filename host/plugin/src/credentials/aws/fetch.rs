//! Getting keys from a login.

use raylift_core::api::{Error, ErrorKind, Result, chain};
use raylift_core::shell::quote;
use raylift_core::text::{Secret, shorten};
use reqsign_aws_v4::{
    AssumeRoleCredentialProvider, AssumeRoleWithWebIdentityCredentialProvider, Credential,
    ECSCredentialProvider, IMDSv2CredentialProvider, RequestSigner, SSOCredentialProvider,
    StaticCredentialProvider,
};
use reqsign_core::time::Timestamp;
use reqsign_core::{ProvideCredential, Signer};
use serde_json::Value;

use super::context::Http;
use super::source::{Role, Source};
use super::{AwsLogin, Endpoint, Keys};
use crate::credentials::program::output_of;

const SESSION_NAME: &str = "raylift";

impl AwsLogin {
    pub(super) async fn fetch(&self, source: &Source) -> Result<Keys> {
        let keys = match source {
            Source::Keys(keys) => keys.clone(),
            Source::Role(source, role) => {
                let keys = Box::pin(self.fetch(source)).await?;
                self.assume(&keys, role).await?
            }
            Source::WebIdentity(path, role) => {
                let name = role.session_name.as_deref().unwrap_or(SESSION_NAME);
                let provider = AssumeRoleWithWebIdentityCredentialProvider::with_config(
                    role.arn.clone(),
                    path.into(),
                );
                let provider = provider
                    .with_role_session_name(name.to_owned())
                    .with_sts_endpoint(self.sts()?.url);
                self.ask(provider).await?
            }
            Source::Sso(profile) => {
                let provider = SSOCredentialProvider::new().with_profile(profile.name());
                self.ask(provider).await.map_err(|error| match error.kind {
                    ErrorKind::Denied => error.hint(format!(
                        "to renew the login, run `aws sso login --profile {}`",
                        quote(profile.name())
                    )),
                    _ => error,
                })?
            }
            Source::Process(command) => self.run(command).await?,
            Source::Container(_) => self.ask(ECSCredentialProvider::new()).await?,
            Source::Instance => self.ask(IMDSv2CredentialProvider::new()).await?,
        };
        keys.hide(&self.sources);
        Ok(keys)
    }

    fn sts(&self) -> Result<Endpoint> {
        let region = self.region.as_deref().unwrap_or("us-east-1");
        Endpoint::find(&self.settings, "sts", region)
    }

    async fn assume(&self, keys: &Keys, role: &Role) -> Result<Keys> {
        let (sts, mut own) = (
            self.sts()?,
            StaticCredentialProvider::new(&keys.id, keys.secret.expose()),
        );
        if let Some(token) = &keys.session_token {
            own = own.with_session_token(token.expose());
        }
        let signing = RequestSigner::new("sts", &sts.signing_region);
        let signer = Signer::new(self.settings.files.clone(), own, signing);
        let name = role.session_name.as_deref().unwrap_or(SESSION_NAME);
        let mut provider = AssumeRoleCredentialProvider::new(role.arn.clone(), signer)
            .with_role_session_name(name.to_owned())
            .with_duration_seconds(role.duration_s.unwrap_or(3600))
            .with_region(sts.signing_region)
            .with_sts_endpoint(sts.url);
        if let Some(id) = &role.external_id {
            provider = provider.with_external_id(id.clone());
        }
        let keys = self.ask(provider).await;
        keys.map_err(|error| error.context(format!("cannot assume `{}`", role.arn)))
    }

    async fn ask(&self, provider: impl ProvideCredential<Credential = Credential>) -> Result<Keys> {
        let http = Http::new(&self.sources, &self.settings)?;
        let context = self.settings.files.clone().with_http_send(http.clone());
        let found = provider
            .provide_credential(&context)
            .await
            .map_err(|error| {
                http.failure().unwrap_or_else(|| {
                    let kind = match error.is_retryable() {
                        true => ErrorKind::Transient,
                        false => ErrorKind::Denied,
                    };
                    // The library's advice does not name the profile, and the hint does.
                    let words = chain(&error);
                    let words = words.split(". Please run").next().unwrap_or_default();
                    Error::new(kind, shorten(&self.sources.reporter.clean(words), 500))
                })
            })?;
        let found = found.ok_or_else(|| Error::new(ErrorKind::Denied, "it gives no keys"))?;
        Ok(Keys {
            id: found.access_key_id,
            secret: Secret::new(found.secret_access_key),
            session_token: found.session_token.map(Secret::new),
            expires: found.expires_in.map(Timestamp::as_system_time),
        })
    }

    async fn run(&self, script: &str) -> Result<Keys> {
        let mut command = self.sources.env.local()?.command("/bin/sh");
        command.args(["-c", script]);
        // Only the program is named, since its arguments may be secret.
        let program = script.split_whitespace().next().unwrap_or_default();
        let output = output_of(&self.sources.reporter, program, command).await?;
        let printed: Value = serde_json::from_str(&output).unwrap_or_default();
        let text = |key: &str| printed[key].as_str();
        let Some((id, secret)) = text("AccessKeyId").zip(text("SecretAccessKey")) else {
            let message =
                format!("`{program}` prints no JSON with `AccessKeyId` and `SecretAccessKey`");
            return Err(Error::new(ErrorKind::Denied, message));
        };
        let expires = text("Expiration").and_then(|text| text.parse().ok());
        Ok(Keys {
            id: id.to_owned(),
            secret: Secret::new(secret),
            session_token: text("SessionToken").map(Secret::new),
            expires: expires.map(Timestamp::as_system_time),
        })
    }
}
