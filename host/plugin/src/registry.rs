//! A plugin in an OCI registry, in the standard layout for Wasm: one layer, and a config that lists its interfaces.
//!
//! A cluster file may name the registry, so every reply is bounded, which `oci-client` does not offer.

use data_encoding::BASE64;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::hash::sha256_hex;
use raylift_core::ship::{Repository, is_digest};
use raylift_core::text::{Secret, shorten};
use raylift_sys::network::{Network, Reply};
use raylift_sys::{Reporter, UserScope};
use reqwest::header::{
    ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue, LINK, LOCATION, WWW_AUTHENTICATE,
};
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};
use url::Url;

use crate::component::{Component, MAX_BYTES};
use crate::credentials::docker::{self, RegistryLogin, TOKEN_USER};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const CONFIG: &str = "application/vnd.wasm.config.v0+json";
const LAYERS: [&str; 2] = [
    "application/wasm",
    "application/vnd.wasm.content.layer.v1+wasm",
];
const MAX_JSON_BYTES: usize = 4 << 20;
const MAX_PAGES: usize = 100;

pub(crate) fn digest_of(bytes: &[u8]) -> String {
    format!("sha256:{}", sha256_hex(bytes))
}

/// A tag cannot have `+`.
pub(crate) fn tag_of(version: &str) -> String {
    version.replace('+', "_")
}

pub(crate) struct Registry<'a> {
    user: &'a UserScope,
    network: &'a Network,
    reporter: &'a Reporter,
    repository: &'a Repository,
    /// It ends in the repository's path and a slash.
    base: Url,
    authorization: Option<Secret>,
}

fn basic(login: &RegistryLogin) -> String {
    format!(
        "Basic {}",
        BASE64.encode(format!("{}:{}", login.user, login.password.expose()).as_bytes())
    )
}

fn header_map(
    pairs: impl IntoIterator<Item = (reqwest::header::HeaderName, impl AsRef<str>)>,
) -> HeaderMap {
    pairs
        .into_iter()
        .filter_map(|(name, value)| Some((name, HeaderValue::try_from(value.as_ref()).ok()?)))
        .collect()
}

impl<'a> Registry<'a> {
    pub(crate) async fn new(
        user: &'a UserScope,
        network: &'a Network,
        reporter: &'a Reporter,
        repository: &'a Repository,
    ) -> Self {
        let host = if repository.host == "docker.io" {
            "registry-1.docker.io"
        } else {
            &repository.host
        };
        let at = |scheme| {
            Url::parse(&format!("{scheme}://{host}/v2/{}/", repository.path))
                .expect("it was checked")
        };
        let mut registry = Self {
            user,
            network,
            reporter,
            repository,
            base: at("https"),
            authorization: None,
        };
        // As for Docker, one on this machine may do without TLS.
        if matches!(
            registry.base.host_str(),
            Some("localhost" | "127.0.0.1" | "[::1]")
        ) {
            let probe = (
                Method::GET,
                at("http").join("/v2/").expect("the path is valid"),
            );
            let reply = network.transfer(probe, HeaderMap::new(), &[], 0).await;
            registry.base = at(
                if reply.is_ok_and(|reply| [200, 401].contains(&reply.status.as_u16())) {
                    "http"
                } else {
                    "https"
                },
            );
        }
        registry
    }

    fn fault(&self, problem: &str) -> Error {
        Error::new(ErrorKind::Other, format!("`{}` {problem}", self.repository))
    }

    /// Relative to the repository. The registry's own links may not lead out of https.
    fn url(&self, link: &str) -> Result<Url> {
        let url = self
            .base
            .join(link)
            .ok()
            .filter(|url| ["https", self.base.scheme()].contains(&url.scheme()));
        url.ok_or_else(|| self.fault("gives a link that is not https"))
    }

    fn refusal(&self, reply: &Reply) -> Error {
        let said = serde_json::from_slice::<Value>(&reply.body).unwrap_or_default();
        let words = said["errors"][0]["message"]
            .as_str()
            .map(|words| format!(": {}", shorten(&self.reporter.clean(words), 300)));
        let message = format!(
            "`{}` answers {}{}",
            self.repository,
            reply.status,
            words.unwrap_or_default()
        );
        match reply.status.as_u16() {
            401 | 403 => Error::new(ErrorKind::Denied, message).hint(format!(
                "log in with `docker login {}`",
                self.repository.host
            )),
            404 => Error::new(ErrorKind::NotFound, message),
            429 => Error::new(ErrorKind::Throttled, message),
            500.. => Error::new(ErrorKind::Transient, message),
            _ => Error::new(ErrorKind::Other, message),
        }
    }

    /// The header that answers a challenge, or None for a user with no login.
    async fn answer(&self, challenge: &str, pushes: bool) -> Result<Option<String>> {
        let login = docker::find(self.user, &self.repository.host).await?;
        login
            .iter()
            .for_each(|login| self.reporter.hide(&login.password));
        let challenges = http_auth::parse_challenges(challenge).unwrap_or_default();
        let Some(bearer) = challenges
            .iter()
            .find(|found| found.scheme.eq_ignore_ascii_case("bearer"))
        else {
            return Ok(login.as_ref().map(basic));
        };
        let given = |key| {
            bearer
                .params
                .iter()
                .find(|(name, _)| *name == key)
                .map(|(_, value)| value.to_unescaped())
        };
        let mut realm = self.url(&given("realm").unwrap_or_default())?;
        let scope = format!(
            "repository:{}:pull{}",
            self.repository.path,
            if pushes { ",push" } else { "" }
        );
        let mut fields = vec![("scope", scope)];
        fields.extend(given("service").map(|service| ("service", service)));
        let reply = match login {
            Some(login) if login.user == TOKEN_USER => {
                let grant = [
                    ("grant_type", "refresh_token"),
                    ("client_id", "raylift"),
                    ("refresh_token", login.password.expose()),
                ];
                let form = url::form_urlencoded::Serializer::new(String::new())
                    .extend_pairs(fields)
                    .extend_pairs(grant)
                    .finish();
                let headers = header_map([(CONTENT_TYPE, "application/x-www-form-urlencoded")]);
                self.network
                    .transfer(
                        (Method::POST, realm),
                        headers,
                        form.as_bytes(),
                        MAX_JSON_BYTES,
                    )
                    .await?
            }
            _ => {
                realm.query_pairs_mut().extend_pairs(fields);
                let headers = header_map(login.iter().map(|login| (AUTHORIZATION, basic(login))));
                self.network
                    .transfer((Method::GET, realm), headers, &[], MAX_JSON_BYTES)
                    .await?
            }
        };
        let said = self.json(&reply)?;
        Ok(said["token"]
            .as_str()
            .or(said["access_token"].as_str())
            .map(|token| format!("Bearer {token}")))
    }

    /// Logs in once it is asked to. `content` is a media type and a body.
    async fn send(
        &mut self,
        method: Method,
        url: Url,
        content: Option<(&str, &[u8])>,
        limit: usize,
    ) -> Result<Reply> {
        let mut has_answered = false;
        loop {
            let login = self
                .authorization
                .iter()
                .filter(|_| url.origin() == self.base.origin());
            let headers = login
                .map(|value| (AUTHORIZATION, value.expose()))
                .chain([(ACCEPT, MANIFEST)]);
            let headers = header_map(headers.chain(content.map(|(kind, _)| (CONTENT_TYPE, kind))));
            let body = content.map_or(&[][..], |(_, body)| body);
            let reply = self
                .network
                .transfer((method.clone(), url.clone()), headers, body, limit)
                .await?;
            let is_asked = reply.status == StatusCode::UNAUTHORIZED
                && reply.origin == self.base.origin()
                && !has_answered;
            let challenge = reply
                .headers
                .get(WWW_AUTHENTICATE)
                .and_then(|value| value.to_str().ok())
                .filter(|_| is_asked);
            let Some(challenge) = challenge else {
                return Ok(reply);
            };
            let Some(answer) = self.answer(challenge, method != Method::GET).await? else {
                return Ok(reply);
            };
            (self.authorization, has_answered) = (Some(Secret::new(answer)), true);
        }
    }

    fn success(&self, reply: Reply) -> Result<Reply> {
        if reply.status.is_success() {
            Ok(reply)
        } else {
            Err(self.refusal(&reply))
        }
    }

    fn json(&self, reply: &Reply) -> Result<Value> {
        match () {
            () if !reply.status.is_success() => Err(self.refusal(reply)),
            () if reply.body.len() > MAX_JSON_BYTES => Err(self.fault(&format!(
                "answers with more than {} MiB",
                MAX_JSON_BYTES >> 20
            ))),
            () => serde_json::from_slice(&reply.body)
                .map_err(|_| self.fault("does not answer as a registry does")),
        }
    }

    pub(crate) async fn tags(&mut self) -> Result<Vec<String>> {
        let (mut tags, mut link) = (Vec::new(), "tags/list".to_owned());
        for _ in 0..MAX_PAGES {
            let reply = self
                .send(Method::GET, self.url(&link)?, None, MAX_JSON_BYTES)
                .await?;
            // A tag that is no version has no use here.
            let is_version =
                |tag: &&str| tag.len() <= 40 && tag.starts_with(|c: char| c.is_ascii_digit());
            let page = self.json(&reply)?["tags"].take();
            tags.extend(
                page.as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(Value::as_str)
                    .filter(is_version)
                    .take(10_000)
                    .map(str::to_owned),
            );
            let next = reply
                .headers
                .get(LINK)
                .and_then(|link| link.to_str().ok()?.split(['<', '>']).nth(1));
            let Some(next) = next else { return Ok(tags) };
            link = next.to_owned();
        }
        Err(self.fault(&format!("has more than {MAX_PAGES} pages of tags")))
    }

    /// The digest of the plugin that a tag, or the digest of a manifest, names.
    pub(crate) async fn resolve(&mut self, reference: &str) -> Result<String> {
        let reply = self
            .send(
                Method::GET,
                self.url(&format!("manifests/{reference}"))?,
                None,
                MAX_JSON_BYTES,
            )
            .await?;
        let manifest = self.json(&reply)?;
        if is_digest(reference) && digest_of(&reply.body) != reference {
            return Err(self.fault(&format!("sends a manifest whose digest is not {reference}")));
        }
        match manifest["layers"].as_array().map(Vec::as_slice) {
            Some([layer]) if LAYERS.iter().any(|kind| layer["mediaType"] == *kind) => {
                layer["digest"]
                    .as_str()
                    .filter(|digest| is_digest(digest))
                    .map(str::to_owned)
            }
            _ => None,
        }
        .ok_or_else(|| {
            self.fault(&format!(
                "has something at `{reference}` that is not one WebAssembly component"
            ))
        })
    }

    /// The caller checks the digest.
    pub(crate) async fn blob(&mut self, digest: &str) -> Result<Vec<u8>> {
        let reply = self
            .send(
                Method::GET,
                self.url(&format!("blobs/{digest}"))?,
                None,
                MAX_BYTES,
            )
            .await?;
        self.success(reply)
            .map(|reply| reply.body)
            .map_err(|error| error.context(format!("cannot get {digest}")))
    }

    /// Returns its descriptor.
    async fn upload(&mut self, kind: &str, bytes: &[u8]) -> Result<Value> {
        let started = self
            .send(
                Method::POST,
                self.url("blobs/uploads/")?,
                None,
                MAX_JSON_BYTES,
            )
            .await?;
        let place = self
            .success(started)?
            .headers
            .remove(LOCATION)
            .and_then(|place| Some(place.to_str().ok()?.to_owned()));
        let mut place =
            self.url(&place.ok_or_else(|| self.fault("gives no place for the upload"))?)?;
        place
            .query_pairs_mut()
            .append_pair("digest", &digest_of(bytes));
        let reply = self
            .send(
                Method::PUT,
                place,
                Some(("application/octet-stream", bytes)),
                MAX_JSON_BYTES,
            )
            .await?;
        self.success(reply)
            .map(|_| json!({"mediaType": kind, "digest": digest_of(bytes), "size": bytes.len()}))
    }

    pub(crate) async fn push(&mut self, component: &Component, tag: &str) -> Result<()> {
        let (imports, exports) = component.interfaces();
        let config = json!({
            "created": humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string(),
            "architecture": "wasm",
            "os": "wasip2",
            "layerDigests": [component.digest()],
            "component": {"exports": exports, "imports": imports},
        });
        let mut layer = self.upload(LAYERS[0], &component.bytes).await?;
        layer["annotations"] =
            json!({"org.opencontainers.image.title": format!("{}.wasm", component.manifest.name)});
        let config = self.upload(CONFIG, config.to_string().as_bytes()).await?;
        let manifest =
            json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer]})
                .to_string();
        let url = self.url(&format!("manifests/{tag}"))?;
        let reply = self
            .send(
                Method::PUT,
                url,
                Some((MANIFEST, manifest.as_bytes())),
                MAX_JSON_BYTES,
            )
            .await?;
        self.success(reply).map(drop)
    }
}
