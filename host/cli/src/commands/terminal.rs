//! Lending this process's terminal to a command whose streams it carries itself.

use std::io::stdin;
use std::process::ExitStatus;

use raylift_core::api::Result;
use raylift_remote::transport::TerminalSize;
use raylift_runtime::{Exec, NodeHandle};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

/// Every key goes to the command, Ctrl-C too, until this is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> std::io::Result<Self> {
        let before = tcgetattr(stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

fn size() -> TerminalSize {
    match tcgetwinsize(stdin()) {
        Ok(size) if size.ws_col > 0 => TerminalSize {
            columns: size.ws_col,
            rows: size.ws_row,
        },
        _ => TerminalSize {
            columns: 80,
            rows: 24,
        },
    }
}

pub(super) async fn run(node: &NodeHandle, exec: &Exec) -> Result<ExitStatus> {
    use std::os::unix::process::ExitStatusExt;

    let (mut resized, mut terminated) = (
        signal(SignalKind::window_change())?,
        signal(SignalKind::terminate())?,
    );
    let (sizes, _raw) = (watch::Sender::new(size()), RawMode::enter()?);
    let command = node.run_in_terminal(
        exec,
        sizes.subscribe(),
        tokio::io::stdin(),
        tokio::io::stdout(),
    );
    tokio::pin!(command);
    loop {
        tokio::select! {
            status = &mut command => return status,
            _ = resized.recv() => { sizes.send_replace(size()); }
            _ = terminated.recv() => return Ok(ExitStatus::from_raw(SignalKind::terminate().as_raw_value())),
        }
    }
}
