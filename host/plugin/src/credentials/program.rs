//! Running a program of the user's that prints a token.

use std::process::Stdio;
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::neutralise;
use raylift_sys::Reporter;
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::time::{Instant, timeout};

use super::COMMAND_TIMEOUT;

/// A program that has said something, and then waits this long, is waiting for the user.
const WAITS_FOR_USER_AFTER: Duration = Duration::from_secs(1);
/// For a login in a browser. The plugin's call that needs it may take five minutes.
const USER_TIMEOUT: Duration = Duration::from_secs(280);

/// The terminal, if this process is in its foreground.
pub(super) fn can_ask() -> Option<std::fs::File> {
    let terminal = std::fs::File::open("/dev/tty").ok()?;
    (rustix::termios::tcgetpgrp(&terminal).ok()? == rustix::process::getpgrp()).then_some(terminal)
}

/// What it prints as errors while it waits, such as an address and a code, is shown at once.
pub(super) async fn output_of(
    reporter: &Reporter,
    program: &str,
    mut command: Command,
) -> Result<String> {
    let failed = |why: &str| {
        Error::new(
            ErrorKind::Denied,
            neutralise(&format!("cannot get a token from `{program}`: {why}")),
        )
    };
    let spawned = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn();
    let mut child = spawned.map_err(|error| failed(&error.to_string()))?;
    let mut errors = child.stderr.take().expect("the errors are piped");
    let (start, mut limit, mut said, mut is_open) =
        (Instant::now(), COMMAND_TIMEOUT, Vec::new(), true);
    let mut ended = std::pin::pin!(child.wait_with_output());
    let output = loop {
        let next = async {
            tokio::select! {
                biased;
                read = errors.read_buf(&mut said), if is_open => {
                    is_open = matches!(read, Ok(1..));
                    None
                }
                output = &mut ended => Some(output),
            }
        };
        match timeout(WAITS_FOR_USER_AFTER, next).await {
            Ok(Some(output)) => break output.map_err(|error| failed(&error.to_string()))?,
            _ if start.elapsed() > limit => return Err(failed("it did not end")),
            Err(_) if !said.is_empty() => {
                let text = String::from_utf8_lossy(&std::mem::take(&mut said)).into_owned();
                reporter.tell(format!("`{program}` says: {}", text.trim()));
                limit = USER_TIMEOUT;
            }
            _ => {}
        }
    };
    match String::from_utf8_lossy(&said).trim() {
        _ if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        "" => Err(failed(&output.status.to_string())),
        said => Err(failed(said)),
    }
}
