//! Working on one computer of a cluster: commands, files, containers and Ray.

pub(crate) mod docker;
mod link;
pub(crate) mod log;
pub(crate) mod mounts;
pub(crate) mod processes;
pub(crate) mod setup;
mod shell;
pub(crate) mod transfer;

pub(crate) use self::link::{Link, Output, Session};
pub use self::shell::RunEnv;
pub(crate) use self::shell::{Shell, Terminal};

/// Each is a bash script of this directory.
pub(crate) mod scripts {
    /// Sets `$state`, the directory for raylift's own files on a node. The others may need it first.
    pub(crate) const STATE_DIR: &str = include_str!("scripts/state_dir.sh");
    /// Sets `$node`, the directory for one node's token and other files. The others may need it first too.
    pub(crate) const NODE_DIR: &str = include_str!("scripts/node_dir.sh");
    pub(crate) const TRANSFER: &str = include_str!("scripts/transfer.sh");
    pub(crate) const UNPACK_SYNCED: &str = include_str!("scripts/unpack_synced.sh");
    pub(crate) const COMMANDS: &str = include_str!("scripts/commands.sh");
    pub(crate) const LEAVE: &str = include_str!("scripts/leave.sh");
    pub(crate) const STOP: &str = include_str!("scripts/stop.sh");
    pub(crate) const BEFORE_START: &str = include_str!("scripts/before_start.sh");
    pub(crate) const REMOVE_CONTAINER: &str = include_str!("scripts/remove_container.sh");
    pub(crate) const READ_HEAD: &str = include_str!("scripts/read_head.sh");
    pub(crate) const LEASE: &str = include_str!("scripts/lease.sh");
    pub(crate) const CONTROLLER: &str = include_str!("scripts/controller.sh");
    pub(crate) const AUTHORIZE: &str = include_str!("scripts/authorize.sh");
    pub(crate) const DIAL: &str = include_str!("scripts/dial.sh");
    pub(crate) const AWAIT_PORT: &str = include_str!("scripts/await_port.sh");
    pub(crate) const FIRST_IN_HOME: &str = include_str!("scripts/first_in_home.sh");
    pub(crate) const DUMP: &str = include_str!("scripts/dump.sh");
    pub(crate) const DOCTOR: &str = include_str!("scripts/doctor.sh");
}
