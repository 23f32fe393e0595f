//! Working on one machine of a cluster: commands, files, containers and Ray.

pub mod docker;
pub mod log;
pub mod mounts;
pub mod processes;
pub mod setup;
mod shell;
pub mod transfer;

pub use self::shell::Shell;
