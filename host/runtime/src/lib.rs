//! The raylift library: it runs provider plugins and the life cycle of Ray clusters.
//!
//! A [`Launcher`] is handed its [`Environment`] and an event sink, and opens [`Cluster`]s. Nothing
//! here prints, or looks for a variable or a home directory by itself.

mod backoff;
mod capability;
pub mod cluster;
mod credentials;
mod environment;
mod error;
pub mod event;
pub mod files;
pub mod hosting;
mod launcher;
mod network;
mod node;
mod os;
pub mod plugin;
mod private_port;
mod process;
pub mod ray;
mod secrets;
mod settings;
mod spec;
mod ssh;
mod state;

pub use cluster::Cluster;
pub use cluster::controller::{CONTROL, control};
pub use environment::{Dirs, Environment};
pub use error::{Error, ErrorKind, Result, chain};
pub use files::random_hex;
pub use launcher::{Launcher, lock};
pub use plugin::{COMPILE, compile};
pub use private_port::PrivatePort;
pub use process::supervisor::{SUPERVISE, supervise};
pub use secrets::Secrets;
pub use state::open as database;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
