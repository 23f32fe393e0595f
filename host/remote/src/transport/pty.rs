//! A pseudo-terminal for ssh, which takes the size of a node's terminal only from a terminal of its own.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::net::unix::pipe;
use tokio::process::Command;
use tokio::sync::watch;

use super::{Process, TerminalSize};
use crate::process::supervisor::exit_code;

fn resize(terminal: &OwnedFd, size: TerminalSize) -> io::Result<()> {
    let size = Winsize {
        ws_row: size.rows,
        ws_col: size.columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    Ok(tcsetwinsize(terminal, size)?)
}

/// The terminal does not control the process, so no input can signal it.
pub(super) fn spawn(
    mut command: Command,
    mut sizes: watch::Receiver<TerminalSize>,
) -> io::Result<Process> {
    let outer = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
    fcntl_setfd(&outer, FdFlags::CLOEXEC)?;
    grantpt(&outer).and_then(|()| unlockpt(&outer))?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let inner = rustix::fs::open(ptsname(&outer, Vec::new())?, flags, Mode::empty())?;
    resize(&outer, *sizes.borrow_and_update())?;
    rustix::io::ioctl_fionbio(&outer, true)?;
    let input = pipe::Sender::from_owned_fd_unchecked(outer.try_clone()?)?;
    let output = pipe::Receiver::from_owned_fd_unchecked(outer.try_clone()?)?;
    let mut child = command
        .stdin(inner.try_clone()?)
        .stdout(inner.try_clone()?)
        .stderr(inner)
        .spawn()?;
    let status = async move {
        loop {
            tokio::select! {
                status = child.wait() => return status.map(exit_code),
                Ok(()) = sizes.changed() => {
                    resize(&outer, *sizes.borrow_and_update())?;
                    if let Some(pid) = child.id().and_then(|pid| Pid::from_raw(pid.cast_signed())) {
                        kill_process(pid, Signal::WINCH)?;
                    }
                }
            }
        }
    };
    Ok(Process {
        input: Box::new(input),
        output: Box::new(output),
        errors: Box::new(tokio::io::empty()),
        status: Box::pin(status),
    })
}
