//! The files, network and hashes that the login library is handed.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use raylift_core::api::{Error, ErrorKind, Result, chain};
use raylift_core::text::Secret;
use raylift_core::yaml;
use raylift_sys::network::label;
use raylift_sys::{Environment, UserScope, files, lock};
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::{Context, FileRead, HttpSend, StaticEnv};
use ring::{digest, hmac};
use serde_json::Value;
use url::Url;

use super::source::Settings;
use super::{Endpoint, LoginSources};

/// A tenant's has no files. Neither has a network until [`Http`] is added.
pub(super) fn file_context(env: &Environment, variables: HashMap<String, String>) -> Context {
    let user = env.local().ok();
    let context = Context::new().with_crypto(Ring).with_env(StaticEnv {
        home_dir: user.map(|user| user.home.clone()),
        envs: variables,
    });
    match user {
        Some(user) => context.with_file_read(Files(user.clone())),
        None => context,
    }
}

struct Files(Arc<UserScope>);

impl fmt::Debug for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Files")
    }
}

impl FileRead for Files {
    async fn file_read(&self, path: &str) -> reqsign_core::Result<Vec<u8>> {
        let bytes = fs_err::read(self.0.resolve(path))?;
        // What is not text goes on as it is, for the library to refuse.
        Ok(yaml::decode(&bytes).map_or(bytes, String::into_bytes))
    }
}

#[derive(Debug)]
struct Ring;

fn sized<const N: usize>(bytes: impl AsRef<[u8]>) -> reqsign_core::Result<[u8; N]> {
    Ok(bytes
        .as_ref()
        .try_into()
        .expect("the algorithm has this size"))
}

impl CryptoProvider for Ring {
    fn sha1(&self, input: &[u8]) -> reqsign_core::Result<[u8; 20]> {
        sized(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> reqsign_core::Result<[u8; 32]> {
        sized(digest::digest(&digest::SHA256, input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> reqsign_core::Result<[u8; 20]> {
        let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key);
        sized(hmac::sign(&key, input))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> reqsign_core::Result<[u8; 32]> {
        sized(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }
}

#[derive(Clone)]
pub(super) struct Http {
    sources: LoginSources,
    user: Arc<UserScope>,
    settings: Settings,
    /// The library drops the cause of a request that gets no answer.
    failure: Arc<Mutex<Option<Error>>>,
}

impl fmt::Debug for Http {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Http")
    }
}

impl Http {
    /// Fails for a tenant, whose login needs no request.
    pub(super) fn new(sources: &LoginSources, settings: &Settings) -> Result<Self> {
        Ok(Self {
            user: sources.env.local()?.clone(),
            sources: sources.clone(),
            settings: settings.clone(),
            failure: Arc::default(),
        })
    }

    pub(super) fn failure(&self) -> Option<Error> {
        lock(&self.failure).take()
    }

    /// The library's SSO addresses know neither China nor `AWS_ENDPOINT_URL`.
    fn redirect(&self, url: Url) -> Result<Url> {
        let host = url.host_str().unwrap_or_default();
        let place = host.strip_suffix(".amazonaws.com");
        match place.and_then(|place| place.rsplit_once('.')) {
            Some((service @ ("oidc" | "portal.sso"), region)) => {
                let mut moved = Endpoint::find(&self.settings, service, region)?.url;
                moved.set_path(&format!(
                    "{}{}",
                    moved.path().trim_end_matches('/'),
                    url.path()
                ));
                moved.set_query(url.query());
                Ok(moved)
            }
            _ => Ok(url),
        }
    }

    async fn send(&self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>> {
        let sent = request.body().clone();
        let mut request = reqwest::Request::try_from(request)
            .map_err(|error| Error::new(ErrorKind::InvalidConfig, chain(&error.without_url())))?;
        let url = self.redirect(request.url().clone())?;
        *request.url_mut() = url.clone();
        let silent = |words: String| {
            let message = format!("no usable reply from `{}`: {words}", label(&url));
            Error::new(ErrorKind::Transient, message)
        };
        let failed = |error: reqwest::Error| silent(chain(&error.without_url()));
        let client = self.sources.network.client_builder(&url)?.build();
        let response = client
            .map_err(failed)?
            .execute(request)
            .await
            .map_err(failed)?;
        let (status, body) = (response.status(), response.bytes().await.map_err(failed)?);
        if status.is_server_error() || status == http::StatusCode::TOO_MANY_REQUESTS {
            return Err(silent(status.to_string()));
        }
        if status.is_success() && url.path().ends_with("/token") {
            self.sources
                .reporter
                .tolerate(self.save_refreshed(&sent, &body));
        }
        let mut response = http::Response::new(body);
        *response.status_mut() = status;
        Ok(response)
    }

    /// SSO may end the old refresh token as it gives a new one, so the AWS CLI's cache must get that too.
    fn save_refreshed(&self, sent: &[u8], reply: &[u8]) -> Result<()> {
        let parse = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap_or_default();
        let (sent, reply) = (parse(sent), parse(reply));
        let (Some(old), Some(lasts_s)) = (sent.get("refreshToken"), reply["expiresIn"].as_u64())
        else {
            return Ok(());
        };
        let expires = SystemTime::now() + Duration::from_secs(lasts_s.min(u32::MAX.into()));
        for path in files::entries(&self.user.resolve("~/.aws/sso/cache"))? {
            let mut cached = parse(&std::fs::read(&path).unwrap_or_default());
            if cached.get("refreshToken") != Some(old) {
                continue;
            }
            for key in ["accessToken", "refreshToken"] {
                if let Some(token) = reply[key].as_str() {
                    self.sources.reporter.hide(&Secret::new(token));
                    cached[key] = token.into();
                }
            }
            cached["expiresAt"] = humantime::format_rfc3339_seconds(expires)
                .to_string()
                .into();
            files::write_private(&path, cached.to_string().as_bytes())?;
        }
        Ok(())
    }
}

impl HttpSend for Http {
    async fn http_send(
        &self,
        request: http::Request<Bytes>,
    ) -> reqsign_core::Result<http::Response<Bytes>> {
        self.send(request).await.map_err(|error| {
            *lock(&self.failure) = Some(error);
            reqsign_core::Error::unexpected("the request failed")
        })
    }
}
