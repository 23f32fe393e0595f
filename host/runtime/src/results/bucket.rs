//! A bucket of S3 or Google Cloud Storage that keeps results while the client is away.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::StreamExt;
use object_store::aws::{AmazonS3Builder, AwsCredential};
use object_store::client::{HttpClient, HttpConnector};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use object_store::{ClientOptions, CredentialProvider, ObjectStore, ObjectStoreExt, RetryConfig};
use raylift_core::api::{Error, ErrorKind, Result, chain};
use raylift_core::text::{Secret, shorten};
use raylift_plugin::capabilities::Capabilities;
use raylift_sys::network::Network;
use raylift_sys::{Reporter, files};
use tokio::io::AsyncWriteExt;
use url::Url;

use crate::cluster::Cluster;

/// Reads the value of `--bucket`.
pub(crate) fn parse(typed: &str) -> Result<Url> {
    let is_name = |name: &str| {
        name.bytes()
            .all(|c| c.is_ascii_alphanumeric() || b"._-".contains(&c))
    };
    let url = Url::parse(typed).ok().filter(|url| {
        let is_plain =
            url.username().is_empty() && url.password().is_none() && url.port().is_none();
        ["s3", "gs"].contains(&url.scheme())
            && url.host_str().is_some_and(is_name)
            && is_plain
            && url.query().or(url.fragment()).is_none()
            && object_store::path::Path::from_url_path(url.path()).is_ok()
    });
    url.ok_or_else(|| {
        Error::new(ErrorKind::Usage, "`--bucket` is not the URL of a bucket")
            .hint("it is like `s3://NAME/PREFIX` or `gs://NAME/PREFIX`")
    })
}

/// Gives the crate raylift's own client, which has the proxy and the certificates of the settings.
#[derive(Debug)]
struct OwnClient(reqwest::Client);

impl HttpConnector for OwnClient {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

/// It is asked for each request, since a login may expire during an upload.
struct Login<C>(Arc<Capabilities>, std::marker::PhantomData<C>);

impl<C> fmt::Debug for Login<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Login")
    }
}

fn login<C>(capabilities: &Arc<Capabilities>) -> Arc<Login<C>> {
    Arc::new(Login(capabilities.clone(), std::marker::PhantomData))
}

fn no_login(error: Error) -> object_store::Error {
    object_store::Error::Generic {
        store: "login",
        source: error.into(),
    }
}

fn exposed(secret: Secret) -> String {
    secret.expose().to_owned()
}

#[async_trait]
impl CredentialProvider for Login<AwsCredential> {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let login = self.0.s3_login(None).await.map_err(no_login)?;
        Ok(Arc::new(AwsCredential {
            key_id: login.key_id,
            secret_key: exposed(login.secret),
            token: login.session_token.map(exposed),
        }))
    }
}

#[async_trait]
impl CredentialProvider for Login<GcpCredential> {
    type Credential = GcpCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<GcpCredential>> {
        let bearer = exposed(self.0.google_token().await.map_err(no_login)?);
        Ok(Arc::new(GcpCredential { bearer }))
    }
}

fn client(network: &Network, url: &Url) -> Result<reqwest::Client> {
    let builder = network
        .client_builder(url)?
        .timeout(Duration::from_secs(24 * 3600));
    let built = builder.read_timeout(Duration::from_secs(600)).build();
    built.map_err(|error| Error::new(ErrorKind::Local, chain(&error)))
}

/// The caller tries again, and must be able to say meanwhile what is wrong.
fn few_retries() -> RetryConfig {
    RetryConfig {
        max_retries: 3,
        retry_timeout: Duration::from_secs(60),
        ..RetryConfig::default()
    }
}

async fn s3(
    capabilities: &Arc<Capabilities>,
    network: &Network,
    name: &str,
) -> Result<AmazonS3Builder> {
    let near = capabilities.s3_login(None).await?.endpoint;
    // S3 names a bucket's region even in a refusal.
    let url = format!("{}/{name}", near.as_str().trim_end_matches('/'));
    let reply = client(network, &near)?
        .head(url)
        .timeout(Duration::from_secs(30))
        .send()
        .await;
    let reply = reply.map_err(|error| Error::new(ErrorKind::Transient, chain(&error)))?;
    let region = reply
        .headers()
        .get("x-amz-bucket-region")
        .and_then(|it| it.to_str().ok());
    let there = capabilities.s3_login(region).await?;
    Ok(AmazonS3Builder::new()
        .with_bucket_name(name)
        .with_region(there.region)
        .with_endpoint(there.endpoint.as_str().trim_end_matches('/'))
        .with_http_connector(OwnClient(client(network, &there.endpoint)?))
        .with_credentials(login::<AwsCredential>(capabilities))
        .with_retry(few_retries()))
}

async fn gcs(
    capabilities: &Arc<Capabilities>,
    network: &Network,
    name: &str,
) -> Result<GoogleCloudStorageBuilder> {
    capabilities.google_token().await?;
    let own = capabilities.host.env.variable("STORAGE_EMULATOR_HOST");
    let base = Url::parse(own.as_deref().unwrap_or("https://storage.googleapis.com"))
        .map_err(|_| Error::new(ErrorKind::Usage, "`STORAGE_EMULATOR_HOST` is not a URL"))?;
    Ok(GoogleCloudStorageBuilder::new()
        .with_bucket_name(name)
        .with_base_url(base.as_str().trim_end_matches('/'))
        .with_http_connector(OwnClient(client(network, &base)?))
        .with_credentials(login::<GcpCredential>(capabilities))
        .with_retry(few_retries()))
}

pub(crate) struct Bucket {
    store: Arc<dyn ObjectStore>,
    url: Url,
    reporter: Reporter,
}

impl Bucket {
    /// With the cluster's own login where that suits the bucket, and else with this machine's.
    pub(crate) async fn open<P>(cluster: &Cluster<P>, typed: &str) -> Result<Self> {
        let (url, network) = (parse(typed)?, cluster.connector.catalog().network);
        let (capabilities, name) = (
            &cluster.location.capabilities,
            url.host_str().unwrap_or_default(),
        );
        let build = async {
            let store = match url.scheme() {
                "s3" => s3(capabilities, &network, name)
                    .await?
                    .build()
                    .map(|it| Arc::new(it) as _),
                _ => gcs(capabilities, &network, name)
                    .await?
                    .build()
                    .map(|it| Arc::new(it) as _),
            };
            store.map_err(|error| Error::new(ErrorKind::Usage, error.to_string()))
        };
        let store = build
            .await
            .map_err(|error| error.context(format!("cannot use `{url}`")))?;
        Ok(Self {
            store,
            url,
            reporter: cluster.reporter.clone(),
        })
    }

    fn path(&self, name: &str) -> object_store::path::Path {
        let path = format!("{}/{name}", self.url.path().trim_end_matches('/'));
        object_store::path::Path::from_url_path(path).expect("`parse` has checked the prefix")
    }

    fn error(&self, doing: &str, error: &object_store::Error) -> Error {
        use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
        let kind = match error {
            PermissionDenied { .. } | Unauthenticated { .. } => ErrorKind::Denied,
            NotFound { .. } => ErrorKind::NotFound,
            _ => ErrorKind::Transient,
        };
        let why = shorten(&self.reporter.clean(&error.to_string()), 800);
        Error::new(kind, format!("cannot {doing} `{}`: {why}", self.url))
    }

    /// Fails unless an object can be written and read back.
    pub(crate) async fn check(&self, run_id: &str) -> Result<()> {
        let path = self.path(&format!("{run_id}/check-{}", files::random_hex::<4>()));
        let written = self.store.put(&path, "raylift".into()).await;
        written.map_err(|error| self.error("write to", &error))?;
        self.store
            .get(&path)
            .await
            .map_err(|error| self.error("read from", &error))?;
        // The permission to delete is not needed.
        let _ = self.store.delete(&path).await;
        Ok(())
    }

    pub(crate) async fn upload(&self, file: &Path, name: &str) -> Result<()> {
        let mut from = tokio::fs::File::open(file).await?;
        // S3 takes 10,000 parts.
        let part = (from.metadata().await?.len() / 9000).max(10 << 20) as usize;
        let writer = object_store::buffered::BufWriter::with_capacity(
            self.store.clone(),
            self.path(name),
            part,
        );
        let mut to = writer.with_max_concurrency(4);
        let sent = async {
            tokio::io::copy(&mut from, &mut to)
                .await
                .and(to.shutdown().await)
        };
        sent.await.map_err(|error| {
            let source = error.into();
            self.error(
                "write to",
                &object_store::Error::Generic {
                    store: "bucket",
                    source,
                },
            )
        })
    }

    /// Returns whether there is such an object.
    pub(crate) async fn download(&self, name: &str, to: &mut tokio::fs::File) -> Result<bool> {
        let mut chunks = match self.store.get(&self.path(name)).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(false),
            found => found
                .map_err(|error| self.error("read from", &error))?
                .into_stream(),
        };
        while let Some(chunk) = chunks.next().await {
            to.write_all(&chunk.map_err(|error| self.error("read from", &error))?)
                .await?;
        }
        Ok(true)
    }
}

#[test]
fn only_a_plain_url_names_a_bucket() {
    for good in ["s3://b", "s3://my.bucket/a/b/", "gs://b_1/with%20space"] {
        assert!(parse(good).is_ok(), "{good}");
    }
    for bad in [
        "b",
        "https://b/x",
        "s3://",
        "s3://key:secret@b",
        "s3://b:1",
        "s3://b/x?y",
        "gs://b//x",
    ] {
        assert!(!parse(bad).unwrap_err().message.contains("secret"), "{bad}");
    }
}
