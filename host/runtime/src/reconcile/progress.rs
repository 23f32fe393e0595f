//! What nodes that are being set up at once tell each other.

use std::collections::HashSet;

use raylift_core::text::Secret;
use raylift_remote::node::Shell;
use tokio::sync::watch;

/// What a worker needs to join the head.
#[derive(Clone)]
pub(crate) struct JoinInfo {
    pub(crate) ip: String,
    pub(crate) port: u16,
    pub(crate) token: Option<Secret>,
    /// Its GCS listens, but its start commands have not ended.
    pub(crate) is_starting: bool,
}

/// How far the other nodes have got.
#[derive(Clone, Default)]
pub(crate) struct SetupProgress {
    pub(crate) head_ip: Option<String>,
    /// As soon as the head's machine runs.
    pub(crate) head_connection: Option<Shell>,
    /// It has the mounts, so the workers can get them from there.
    pub(crate) head_has_files: bool,
    /// The versions of its Python environment are final.
    pub(crate) head_has_resolved: bool,
    /// Once the head is set up, so that files can be copied from it.
    pub(crate) head_shell: Option<Shell>,
    /// Once its Ray runs.
    pub(crate) join_info: Option<JoinInfo>,
    pub(crate) head_failed: bool,
    /// The machines whose setup has ended, well or badly.
    pub(crate) past_setup: HashSet<String>,
}

/// Tells those that share a home with these hosts to go on, however their setup ends.
pub(crate) struct PastSetup<'a>(
    pub(crate) &'a watch::Sender<SetupProgress>,
    pub(crate) Vec<String>,
);

impl Drop for PastSetup<'_> {
    fn drop(&mut self) {
        self.0
            .send_modify(|progress| progress.past_setup.extend(self.1.drain(..)));
    }
}
