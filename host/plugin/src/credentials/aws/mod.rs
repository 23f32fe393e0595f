//! Logging in to AWS: finding keys as the AWS CLI does, and signing requests with them.

mod context;
mod endpoint;
mod fetch;
mod sign;
mod source;
#[cfg(test)]
mod tests;

use std::time::{Duration, SystemTime};

use raylift_core::api::Result;
use raylift_core::hash::digest;
use raylift_core::text::Secret;
use serde_json::json;

pub(crate) use self::endpoint::Endpoint;
use self::source::{Settings, Source};
use super::{Credential, LoginSources, REUSE_FOR};

/// Keys are renewed this long before they would expire.
const MARGIN: Duration = Duration::from_secs(120);
/// A shorter key is a placeholder for an emulator, and hiding it would garble ordinary words.
const HIDDEN_FROM_BYTES: usize = 8;

#[derive(Clone)]
pub(crate) struct Keys {
    pub(crate) id: String,
    pub(crate) secret: Secret,
    pub(crate) session_token: Option<Secret>,
    expires: Option<SystemTime>,
}

impl Keys {
    /// By the wall clock, which goes on while a laptop sleeps.
    pub(super) fn are_fresh(&self) -> bool {
        self.expires
            .is_none_or(|expires| SystemTime::now() + MARGIN < expires)
    }

    fn hide(&self, sources: &LoginSources) {
        let secrets = self.session_token.iter().chain([&self.secret]);
        secrets
            .filter(|secret| secret.expose().len() >= HIDDEN_FROM_BYTES)
            .for_each(|secret| sources.reporter.hide(secret));
    }
}

pub(super) struct AwsLogin {
    sources: LoginSources,
    settings: Settings,
    source: Source,
    /// Where it came from, in words.
    origin: String,
    /// The cluster file's region, or else the user's.
    pub(super) region: Option<String>,
}

impl AwsLogin {
    /// Reads files and variables, and runs and sends nothing. `given` is the cluster file's `aws_credentials`.
    pub(super) fn find(
        sources: &LoginSources,
        given: Option<&str>,
        region: Option<&str>,
    ) -> Result<Self> {
        let settings = Settings::read(sources)?;
        let (source, origin) = match given.filter(|given| *given != "{}") {
            Some(given) => (Source::given(given)?, "the cluster file".to_owned()),
            None => settings.source(sources)?,
        };
        Ok(Self {
            sources: sources.clone(),
            region: region.or(settings.profile.region()).map(str::to_owned),
            settings,
            source,
            origin,
        })
    }

    /// The same for as long as the login is, and found without a request.
    pub(super) fn identity(&self) -> String {
        let endpoint = self.settings.endpoint_url("EC2");
        digest(&json!([self.source.identity(), endpoint]))
    }

    pub(super) async fn credential(&self) -> Result<Credential> {
        let keys = self
            .fetch(&self.source)
            .await
            .map_err(|error| error.context(format!("cannot log in to AWS with {}", self.origin)))?;
        Ok(Credential {
            value: Secret::new(""),
            source: self.origin.clone(),
            lasts: REUSE_FOR,
            renewable: false,
            headers: Vec::new(),
            tls: None,
            aws: Some(Signer {
                keys,
                settings: self.settings.clone(),
            }),
        })
    }
}

/// All that it takes to address and sign a request.
#[derive(Clone)]
pub(crate) struct Signer {
    pub(crate) keys: Keys,
    settings: Settings,
}

impl Signer {
    pub(crate) fn endpoint(&self, service: &str, region: &str) -> Result<Endpoint> {
        Endpoint::find(&self.settings, service, region)
    }

    pub(crate) fn sign(&self, request: &mut reqwest::Request, endpoint: &Endpoint) -> Result<()> {
        let scope = (&*endpoint.signing_region, &*endpoint.service);
        sign::sign(request, &self.keys, scope, SystemTime::now())
    }
}
