//! Removing a cluster once a detached command has ended, for `--stop` with `--tmux` or `--screen`.
//!
//! A process on the user's machine does the waiting. The request is a file on the head, so it is gone
//! with this launch of the cluster, and the waiting process then ends without doing anything.

use std::time::Duration;

use raylift_core::text::{shorten, span};
use tokio::time::sleep;

use super::{Cluster, DownOptions, Exec, NodeHandle, Nodes, ProtectedWork};
use crate::node::Shell;
use crate::{ErrorKind, Result};

const CHECK_EVERY: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(10);
/// A command that is not seen this often in a row, and has left no status, was killed.
const MISSES_UNTIL_LOST: u32 = 5;
const SILENT_AFTER: Duration = Duration::from_secs(120);

/// Reads a line of `read_head.sh`.
pub(super) fn describe(line: &str) -> Option<String> {
    let (seconds, text) = line.strip_prefix("deferred ")?.split_once(' ')?;
    let silent_for = Duration::from_secs(seconds.parse().unwrap_or(0));
    Some(match silent_for > SILENT_AFTER {
        true => format!("{text}, but has not been heard from for {}", span(silent_for)),
        false => text.to_owned(),
    })
}

/// Says whether the request still stands, and marks it as being waited on.
async fn renew(head: &Shell, id: &str) -> Result<bool> {
    let script = r#"touch -c "$deferred/$1"; [ ! -e "$deferred/$1" ] || echo yes"#;
    Ok(!head.state_script(script, &[id], b"").await?.or_fail("read the head's files")?.is_empty())
}

impl Cluster {
    /// Records the request. The caller then starts a process for [`Self::remove_after`].
    pub async fn defer_removal(&self, id: &str, command: &str) -> Result<()> {
        let command = shorten(&command.trim().replace('\n', " "), 100);
        let text = format!("{} removes the cluster once `{command}` and all other work have ended", self.actor());
        let script = r#"mkdir -p "$deferred" && cat >"$deferred/$1""#;
        let head = self.node(&Nodes::Head).await?;
        head.shell()?.state_script(script, &[id], text.as_bytes()).await?.or_fail("record `--stop`").map(drop)
    }

    /// Says whether the command has come to its end. It returns false once the request has lapsed.
    async fn await_command(&self, head: &Shell, node: &NodeHandle, exec: &Exec, id: &str) -> Result<bool> {
        let mut misses = 0;
        while misses < MISSES_UNTIL_LOST && renew(head, id).await? {
            if node.shell()?.running_commands().await?.iter().any(|command| command.id == id) {
                misses = 0;
            } else if node.has_ended(exec).await? {
                return Ok(true);
            } else {
                misses += 1;
            }
            sleep(CHECK_EVERY).await;
        }
        Ok(false)
    }

    /// Waits for the command with this id, and then removes the cluster. It outlasts a lost connection.
    pub async fn remove_after(&self, id: &str, node: &Nodes, exec: &Exec) -> Result<()> {
        let mut has_ended = false;
        loop {
            let attempt = async {
                let head = self.node(&Nodes::Head).await?.shell()?.clone();
                has_ended = match self.node(node).await {
                    _ if has_ended => true,
                    Err(error) if error.kind == ErrorKind::NotFound => false,
                    node => self.await_command(&head, &node?, exec, id).await?,
                };
                if has_ended && renew(&head, id).await? {
                    return self
                        .down(&DownOptions { spare: ProtectedWork::AnyWork, ..DownOptions::default() })
                        .await
                        .map(drop);
                }
                head.state_script(r#"rm -f "$deferred/$1""#, &[id], b"").await.map(drop)
            };
            match attempt.await {
                Err(error) if error.kind == ErrorKind::Conflict => sleep(CHECK_EVERY).await,
                // A head that is gone, stopped or failed has ended the command with it.
                Err(error) if !matches!(error.kind, ErrorKind::NotFound | ErrorKind::NodeFailed) => {
                    sleep(RETRY_AFTER).await
                }
                outcome => return outcome,
            }
        }
    }
}
