//! The bash scripts that run on nodes. Each is a file of this directory.

/// Sets `$state`, the directory for raylift's own files on a node. The others may need it first.
pub const STATE_DIR: &str = include_str!("state_dir.sh");
/// Sets `$node`, the directory for one node's token and other files. The others may need it first too.
pub const NODE_DIR: &str = include_str!("node_dir.sh");
/// The others of its directory need it first, and some need each other.
pub(crate) const TRANSFER: &str = include_str!("transfer/common.sh");
pub(crate) const PATHS: &str = include_str!("transfer/paths.sh");
pub(crate) const OPEN: &str = include_str!("transfer/open.sh");
pub(crate) const INSPECT: &str = include_str!("transfer/inspect.sh");
pub(crate) const MAKE_ROOM: &str = include_str!("transfer/make_room.sh");
pub(crate) const PROBE: &str = include_str!("transfer/probe.sh");
pub(crate) const COMMIT: &str = include_str!("transfer/commit.sh");
pub(crate) const PLACE: &str = include_str!("transfer/place.sh");
pub(crate) const PATCH: &str = include_str!("transfer/patch.sh");
pub(crate) const PRISTINE: &str = include_str!("transfer/pristine.sh");
pub(crate) const PACK: &str = include_str!("transfer/pack.sh");
pub(crate) const SPREAD_JOIN: &str = include_str!("spread/join.sh");
pub const SPREAD_LEAVE: &str = include_str!("spread/leave.sh");
pub(crate) const SPREAD_SERVE: &str = include_str!("spread/serve.sh");
pub(crate) const SPREAD_FETCH: &str = include_str!("spread/fetch.sh");
pub const RECEIVE: &str = include_str!("receive.sh");
/// It needs [`RECEIVE`] first.
pub const UPLOAD: &str = include_str!("upload.sh");
pub(crate) const UNPACK_SYNCED: &str = include_str!("unpack_synced.sh");
pub const COMMANDS: &str = include_str!("commands.sh");
pub const LEAVE: &str = include_str!("leave.sh");
pub const STOP: &str = include_str!("stop.sh");
pub const BEFORE_START: &str = include_str!("before_start.sh");
pub(crate) const REMOVE_CONTAINER: &str = include_str!("remove_container.sh");
pub const READ_HEAD: &str = include_str!("read_head.sh");
pub const LEASE: &str = include_str!("lease.sh");
pub const SHOW_CONTROLLER: &str = include_str!("show_controller.sh");
pub const CONTROLLER: &str = concat!(
    include_str!("show_controller.sh"),
    include_str!("controller.sh")
);
pub const AUTHORIZE: &str = include_str!("authorize.sh");
pub(crate) const DIAL: &str = include_str!("dial.sh");
pub const AWAIT_PORT: &str = include_str!("await_port.sh");
pub const FIRST_IN_HOME: &str = include_str!("first_in_home.sh");
pub(crate) const SETUP_STEP: &str = include_str!("setup_step.sh");
pub const DUMP: &str = include_str!("dump.sh");
pub const DOCTOR: &str = include_str!("doctor.sh");
/// Functions that find the node's raylet and session directory. It needs [`NODE_DIR`] first.
pub const FIND_RAY: &str = include_str!("find_ray.sh");
pub const RAY_SETTINGS: &str = include_str!("ray_settings.sh");
pub const LEFT_BEHIND: &str = include_str!("left_behind.sh");
pub const JOB_FILES: &str = include_str!("job_files.sh");
pub(crate) const OWN_ADDRESS: &str = include_str!("own_address.sh");
pub(crate) const ENVIRONMENT: &str = include_str!("environment.sh");
pub(crate) const DOWNLOAD_UV: &str = include_str!("download_uv.py");
pub(crate) const INSTALLED_RAY: &str = include_str!("installed_ray.sh");
pub const SSHD_ONCE: &str = include_str!("sshd_once.sh");
pub const STREAM: &str = include_str!("stream.sh");
pub const LEAVE_ENVIRONMENT: &str = r#"rm -rf "$node"/{environment,lock}"#;
/// With no terminal, nothing ends a command whose connection is gone. This does: the writing end of a
/// pipe turns ready once sshd has closed the other.
pub(crate) const HANG_UP: &str =
    "{ while sleep 0.3 3>&-; do read -t 0 -u 3 && kill -HUP 0; done; } 3>&1 &>/dev/null </dev/null";

/// These scripts as one, without indentation and the comments that have a line of their own. Each node is sent its own copy.
/// So none of them may have text whose indentation matters.
pub(crate) fn joined(parts: &[&str]) -> String {
    let lines = parts
        .iter()
        .flat_map(|part| part.lines())
        .map(str::trim_start);
    let code = lines.filter(|line| !line.is_empty() && !line.starts_with("# "));
    code.flat_map(|line| [line, "\n"]).collect()
}
