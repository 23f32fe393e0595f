//! Removing a cluster once a detached command has ended, for `--stop` with `--tmux` or `--screen`.
//!
//! A process on the user's machine does the waiting. The request is a file on the head, so it is gone
//! with this launch of the cluster, and the waiting process then ends without doing anything.

use std::time::Duration;

use raylift_core::api::Result;
use raylift_core::text::{shorten, span};
use raylift_remote::node::Shell;
use tokio::time::sleep;

use super::node::{Exec, NodeHandle};

pub(crate) const CHECK_EVERY: Duration = Duration::from_secs(1);
/// A command that is not seen this often in a row, and has left no status, was killed.
const MISSES_UNTIL_LOST: u32 = 5;
const SILENT_AFTER: Duration = Duration::from_secs(120);

/// Reads a line of `read_head.sh`.
pub(crate) fn describe(line: &str) -> Option<String> {
    let (seconds, text) = line.strip_prefix("deferred ")?.split_once(' ')?;
    let silent_for = Duration::from_secs(seconds.parse().unwrap_or(0));
    Some(match silent_for > SILENT_AFTER {
        true => format!(
            "{text}, but has not been heard from for {}",
            span(silent_for)
        ),
        false => text.to_owned(),
    })
}

/// Returns whether the request still stands, and marks it as being waited on.
pub(crate) async fn renew(head: &Shell, id: &str) -> Result<bool> {
    let script = r#"touch -c "$deferred/$1"; [ ! -e "$deferred/$1" ] || echo yes"#;
    Ok(!head
        .state_script(script, &[id], b"")
        .await?
        .or_fail("read the head's files")?
        .is_empty())
}

/// Records the request. The caller then starts a process for the waiting.
pub(crate) async fn defer_removal(head: &Shell, id: &str, command: &str) -> Result<()> {
    let command = shorten(&command.trim().replace('\n', " "), 100);
    let text = format!(
        "{}@{} removes the cluster once `{command}` and all other work have ended",
        head.env.user, head.env.hostname
    );
    let script = r#"mkdir -p "$deferred" && cat >"$deferred/$1""#;
    head.state_script(script, &[id], text.as_bytes())
        .await?
        .or_fail("record `--stop`")
        .map(drop)
}

/// Returns whether the command has come to its end. It returns false once the request has lapsed.
pub(crate) async fn await_command(
    head: &Shell,
    node: &NodeHandle,
    exec: &Exec,
    id: &str,
) -> Result<bool> {
    let mut misses = 0;
    while misses < MISSES_UNTIL_LOST && renew(head, id).await? {
        if node
            .shell()?
            .running_commands()
            .await?
            .iter()
            .any(|command| command.id == id)
        {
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
