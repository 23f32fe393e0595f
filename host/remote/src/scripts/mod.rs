//! The bash scripts that run on nodes. Each is a file of this directory.

/// Sets `$state`, the directory for raylift's own files on a node. The others may need it first.
pub const STATE_DIR: &str = include_str!("state_dir.sh");
/// Sets `$node`, the directory for one node's token and other files. The others may need it first too.
pub(crate) const NODE_DIR: &str = include_str!("node_dir.sh");
pub(crate) const TRANSFER: &str = include_str!("transfer.sh");
pub(crate) const UNPACK_SYNCED: &str = include_str!("unpack_synced.sh");
pub const COMMANDS: &str = include_str!("commands.sh");
pub const LEAVE: &str = include_str!("leave.sh");
pub const STOP: &str = include_str!("stop.sh");
pub const BEFORE_START: &str = include_str!("before_start.sh");
pub(crate) const REMOVE_CONTAINER: &str = include_str!("remove_container.sh");
pub const READ_HEAD: &str = include_str!("read_head.sh");
pub const LEASE: &str = include_str!("lease.sh");
pub const CONTROLLER: &str = include_str!("controller.sh");
pub const AUTHORIZE: &str = include_str!("authorize.sh");
pub(crate) const DIAL: &str = include_str!("dial.sh");
pub const AWAIT_PORT: &str = include_str!("await_port.sh");
pub const FIRST_IN_HOME: &str = include_str!("first_in_home.sh");
pub const DUMP: &str = include_str!("dump.sh");
pub const DOCTOR: &str = include_str!("doctor.sh");
