//! `raylift serve`: the library behind an HTTP API, for tenants that do not trust each other.
//!
//! This crate knows who is asking, and stores what was asked for. A handler checks the caller, and calls the tenant's
//! [`raylift_runtime::Service`].

mod access;
mod anonymous;
mod api;
mod backup;
mod budgets;
mod dashboards;
mod database;
mod listen;
mod metrics;
mod oidc;
mod operations;
mod options;
mod pending;
mod recent;
mod state;
mod tenants;
mod time;
mod tokens;
mod users;

use std::fs::File;
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_sys::{Environment, VERSION, files};

pub use self::api::openapi;
pub use self::backup::restore;
pub use self::oidc::OidcConfig;
pub use self::options::ServerOptions;
use crate::state::Server;

/// For the requests that are under way at a shutdown.
const GRACE: Duration = Duration::from_secs(10);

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
        Error::new(
            ErrorKind::Conflict,
            format!("another server uses `{}`", options.directory.display()),
        )
    })?;
    let tls = options
        .tls
        .as_ref()
        .map(|(chain, key)| listen::tls(chain, key))
        .transpose()?;
    let (own, rays) = (
        listen::bind(options.listen)?,
        listen::bind(options.ray_listen)?,
    );
    (options.listen, options.ray_listen) = (own.local_addr()?, rays.local_addr()?);
    let server = Server::open(options, env, builtins).await?;

    let listeners = [
        (own, api::router(&server)),
        (rays, api::ray_router(&server)),
    ];
    let listeners = listeners.map(|(listener, router)| {
        tokio::spawn(listen::accept(
            server.clone(),
            listener,
            tls.clone(),
            router,
        ))
    });
    tracing::info!(
        url = format!("{}://{}", server.options.scheme(), server.options.listen),
        version = VERSION,
        "listening"
    );
    shutdown.await;
    tracing::info!("stopping");
    server.stopping.send_replace(true);
    let _ = tokio::time::timeout(GRACE, futures_util::future::join_all(listeners)).await;
    for tenant in server.tenants.all() {
        tenant.runtime.shut_down().await;
    }
    // The process ends next, and must keep other servers out until then.
    std::mem::forget(only_one);
    Ok(())
}
