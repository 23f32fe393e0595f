//! `raylift serve`: the library behind an HTTP API, for tenants that do not trust each other.
//!
//! What confines a tenant is in `raylift_runtime::hosting`. This crate knows who is asking, and keeps
//! what was asked for.

mod api;
mod audit;
mod backup;
mod database;
mod listen;
mod metrics;
mod operations;
mod strangers;
mod tenants;
mod tokens;
mod uploads;
pub mod wire;

use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use data_encoding::HEXLOWER;
use raylift_runtime::hosting::{Cipher, TenantFactory};
use raylift_runtime::{Environment, Error, ErrorKind, Result, files, random_hex};
use tokio::sync::watch;

pub use self::api::openapi;
pub use self::backup::restore;
use self::database::Database;

const SWEEP_EVERY: Duration = Duration::from_secs(60);
/// For the requests that are under way at a shutdown.
const GRACE: Duration = Duration::from_secs(10);
const KEY_FILE: &str = "key";
const TOKEN_FILE: &str = "operator-token";

pub struct ServerOptions {
    pub directory: PathBuf,
    /// By default `key` in the directory.
    pub key_file: Option<PathBuf>,
    pub listen: SocketAddr,
    /// For Ray's dashboards in a browser, which need an origin that is not the server's.
    pub ray_listen: SocketAddr,
    /// How users reach that, where it is not the server's own host at that port.
    pub ray_url: Option<String>,
    /// A certificate chain and its key, in PEM.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub new_operator_token: bool,
}

impl ServerOptions {
    fn key_path(&self) -> PathBuf {
        self.key_file.clone().unwrap_or_else(|| self.directory.join(KEY_FILE))
    }
}

struct Server {
    options: ServerOptions,
    database: Database,
    seal: Cipher,
    landlord: TenantFactory,
    tokens: tokens::Tokens,
    tenants: tenants::Tenants,
    tickets: api::Tickets,
    /// Bounds what callers that need no token can write to the audit log.
    strangers: tenants::Bucket,
    metrics: metrics::Metrics,
    stopping: watch::Sender<bool>,
}

fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

fn now() -> String {
    timestamp(SystemTime::now())
}

/// A key is made only for a new server. With another, nothing that is stored could be read.
fn key(path: &Path, is_new: bool) -> Result<Cipher> {
    if is_new && !path.exists() {
        files::write_private(path, format!("{}\n", random_hex::<32>()).as_bytes())?;
        File::open(path)?.sync_all()?;
    }
    let wrong =
        |why: String| Error::new(ErrorKind::Usage, format!("cannot use the server's key `{}`: {why}", path.display()));
    let text = std::fs::read_to_string(path)
        .map_err(|error| wrong(error.to_string()).hint("no backup has it: put your own copy there"))?;
    let key =
        HEXLOWER.decode(text.trim_start_matches('\u{feff}').trim().as_bytes()).ok().and_then(|key| key.try_into().ok());
    Ok(Cipher::new(&key.ok_or_else(|| wrong("it must be 64 hexadecimal digits".into()))?))
}

impl Server {
    async fn open(
        options: ServerOptions,
        mut env: Environment,
        builtins: &'static [&'static [u8]],
    ) -> Result<Arc<Self>> {
        let (directory, path) = (&options.directory, options.directory.join(database::FILE));
        let seal = key(&options.key_path(), !path.exists())?;
        let database = Database::open(&path, &seal).await?;
        env.dirs.cache = directory.join("cache");
        let server = Arc::new(Self {
            landlord: TenantFactory::new(env, builtins, seal.clone())?,
            tokens: tokens::Tokens::load(&database).await?,
            tenants: Default::default(),
            tickets: Default::default(),
            strangers: Default::default(),
            metrics: Default::default(),
            stopping: watch::Sender::new(false),
            options,
            database,
            seal,
        });
        server.ensure_operator().await?;
        server.load_tenants().await?;
        server.resume_operations().await?;
        Ok(server)
    }

    async fn stopped(&self) {
        let _ = self.stopping.subscribe().wait_for(|stopping| *stopping).await;
    }
}

/// Serves until `shutdown` ends. Operations that are under way then go on at the next start, as after a kill.
pub async fn serve(
    mut options: ServerOptions,
    env: Environment,
    builtins: &'static [&'static [u8]],
    shutdown: impl Future<Output = ()>,
) -> Result<()> {
    files::private_dir(&options.directory)?;
    options.directory = fs_err::canonicalize(&options.directory)?;
    let only_one = File::open(&options.directory)?;
    only_one.try_lock().map_err(|_| {
        Error::new(ErrorKind::Conflict, format!("another server uses `{}`", options.directory.display()))
    })?;
    let tls = options.tls.as_ref().map(|(chain, key)| listen::tls(chain, key)).transpose()?;
    let (own, rays) = (listen::bind(options.listen)?, listen::bind(options.ray_listen)?);
    (options.listen, options.ray_listen) = (own.local_addr()?, rays.local_addr()?);
    let server = Server::open(options, env, builtins).await?;

    let listeners = [(own, api::router(&server)), (rays, api::ray_router(&server))];
    let listeners =
        listeners.map(|(listener, router)| tokio::spawn(listen::accept(server.clone(), listener, tls.clone(), router)));
    tracing::info!(
        url = format!("{}://{}", server.scheme(), server.options.listen),
        version = raylift_runtime::VERSION,
        "listening"
    );
    shutdown.await;
    tracing::info!("stopping");
    server.stopping.send_replace(true);
    let _ = tokio::time::timeout(GRACE, futures_util::future::join_all(listeners)).await;
    for tenant in server.tenants.all() {
        tenant.launcher.halt_controllers().await;
        tenant.launcher.lock_keys();
    }
    // The process ends next, and must keep other servers out until then.
    std::mem::forget(only_one);
    Ok(())
}
