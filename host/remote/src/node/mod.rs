//! Working on one machine of a cluster: commands, files, containers and Ray.

mod allocation;
pub mod changes;
pub mod docker;
pub mod environment;
mod filters;
pub mod framing;
mod input;
pub mod job_files;
pub mod log;
mod login;
pub mod mounts;
pub mod processes;
pub mod setup;
mod shell;
pub mod spread;
mod synced;
pub mod transfer;

pub use self::login::READ_PROFILE;
pub use self::shell::Shell;
