//! What raylift needs of the system: files, settings, secrets, the network and SQLite. It knows nothing of clusters,
//! plugins or Ray.

pub mod backoff;
mod cipher;
pub mod database;
mod environment;
pub mod files;
mod meter;
pub mod network;
pub mod os;
mod private_port;
mod reporter;
pub mod secrets;
pub mod settings;
mod sync;

pub use self::cipher::Cipher;
pub use self::environment::{Dirs, Environment, Scope, TenantScope, Tool, UserScope, not_run};
pub use self::files::{random_hex, random_uuid};
pub use self::meter::{Meter, MeteredBody};
pub use self::private_port::PrivatePort;
pub use self::reporter::{Reporter, Sink};
pub use self::secrets::Secrets;
pub use self::sync::lock;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Seconds since 1970.
pub fn unix_time() -> u64 {
    std::time::SystemTime::now()
        .duration_since(std::time::UNIX_EPOCH)
        .map_or(0, |since| since.as_secs())
}
