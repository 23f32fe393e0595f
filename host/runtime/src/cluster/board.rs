//! What nodes that are being set up at once tell each other.

use std::collections::HashSet;

use raylift_core::text::Secret;
use tokio::sync::watch;

use crate::node::Shell;

/// What a worker needs to join the head.
#[derive(Clone)]
pub(super) struct JoinInfo {
    pub(super) ip: String,
    pub(super) port: u16,
    pub(super) token: Option<Secret>,
}

/// How far the other nodes have got.
#[derive(Clone, Default)]
pub(super) struct SetupProgress {
    pub(super) head_ip: Option<String>,
    /// Once the head is set up, so that files can be copied from it.
    pub(super) head_shell: Option<Shell>,
    /// Once its Ray runs.
    pub(super) meeting: Option<JoinInfo>,
    pub(super) head_failed: bool,
    /// The computers whose setup has ended, well or badly.
    pub(super) past_setup: HashSet<String>,
}

/// Tells those that share a home with these computers to go on, however their setup ends.
pub(super) struct PastSetup<'a>(pub(super) &'a watch::Sender<SetupProgress>, pub(super) Vec<String>);

impl Drop for PastSetup<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|board| board.past_setup.extend(self.1.drain(..)));
    }
}
