//! The process that stands above one command of a node, for as long as anything that the command
//! started is alive.

use std::io::{self, BufRead, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use raylift_sys::{files, os};
use rustix::process::{Signal, WaitOptions, setsid, wait};
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};

use super::TreeCommand;

/// The argument with which raylift runs itself as a supervisor.
pub const SUPERVISE: &str = "__supervise";

/// Beside the home directory, for a detached job.
pub(super) const OUTPUT_FILE: &str = "output";
pub(super) const STATUS_FILE: &str = "status";

/// Starts the line that follows an attached job's output, and gives its exit status.
pub(crate) const STATUS_MARK: &str = "\0raylift-exit ";

/// Sent as one line on standard input.
#[derive(Serialize, Deserialize)]
pub struct SupervisorRequest {
    pub job: TreeCommand,
    /// The output goes to a file, and the job outlives whoever started it.
    pub(crate) detached: bool,
}

pub fn exit_code(status: ExitStatus) -> i32 {
    status
        .code()
        .unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}

/// Signals all that is below this process.
fn signal_descendants(with: Signal) {
    let all = os::processes().unwrap_or_default();
    let mut parents = vec![std::process::id().cast_signed()];
    while let Some(parent) = parents.pop() {
        for child in all.iter().filter(|process| process.parent == parent) {
            super::signal(child, with);
            parents.push(child.pid);
        }
    }
}

/// Never returns: the process exits once it has no children left.
fn end_everything() {
    signal_descendants(Signal::TERM);
    loop {
        std::thread::sleep(super::GRACE);
        signal_descendants(Signal::KILL);
    }
}

/// Whoever ran raylift may be waiting for the end of a pipe that it passed down.
#[allow(unsafe_code)]
fn close_inherited_descriptors() -> io::Result<()> {
    let open = files::entries(Path::new("/dev/fd"))?;
    // The listing's own descriptor is in the list, and is closed by now.
    for path in open.iter().filter(|path| path.symlink_metadata().is_ok()) {
        if let Some(descriptor @ 3..) = path
            .file_name()
            .and_then(|name| name.to_str()?.parse().ok())
        {
            // SAFETY: this process has one thread and has opened nothing, so nothing owns it.
            unsafe { rustix::io::close(descriptor) };
        }
    }
    Ok(())
}

fn end_on_sigterm() -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    let mut terminate = runtime.block_on(async { signal(SignalKind::terminate()) })?;
    std::thread::spawn(move || {
        runtime.block_on(terminate.recv());
        end_everything();
    });
    Ok(())
}

/// Goes on reading after raylift has left, so that a daemon never meets a closed pipe.
fn relay(mut from: impl Read, mut to: impl Write) {
    let mut buffer = [0; 8192];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        let _ = to.write_all(&buffer[..length]).and_then(|()| to.flush());
    }
}

/// systemd-tmpfiles deletes old files in `/tmp`, but skips a directory on which a process holds a lock.
fn protect_from_cleanup() -> Option<std::fs::File> {
    // The working directory is RUNTIME/CLUSTER/nodes/NODE/home.
    let runtime = std::fs::File::open("../../../..").ok()?;
    runtime.lock_shared().ok().map(|()| runtime)
}

/// Runs the job that standard input describes. The working directory is the tree's home.
pub fn supervise() -> io::Result<()> {
    let mut line = String::new();
    io::stdin().lock().read_line(&mut line)?;
    let SupervisorRequest { job, detached } = serde_json::from_str(&line)?;
    setsid()?;
    close_inherited_descriptors()?;
    os::adopt_orphans()?;
    end_on_sigterm()?;
    let _protected = protect_from_cleanup();

    let (reader, mut writer) = io::pipe()?;
    let to: Box<dyn Write + Send> = if detached {
        Box::new(fs_err::File::create(Path::new("..").join(OUTPUT_FILE))?)
    } else {
        Box::new(io::stdout())
    };
    let relay = std::thread::spawn(move || relay(reader, to));
    let spawned = Command::new(&job.program)
        .args(&job.args)
        .envs(job.env)
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer.try_clone()?)
        .spawn();
    let pid = spawned
        .inspect_err(|error| drop(writeln!(writer, "cannot run `{}`: {error}", job.program)))
        .map(|child| child.id().cast_signed())
        .ok();

    let finished = Arc::new(AtomicBool::new(false));
    if !detached {
        let finished = finished.clone();
        std::thread::spawn(move || {
            // A half-run command must not race with the next `up`, which runs it again.
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            if !finished.load(Ordering::SeqCst) {
                end_everything();
            }
        });
    }
    let mut report = |code: i32| {
        finished.store(true, Ordering::SeqCst);
        if detached {
            files::write_private(
                &Path::new("..").join(STATUS_FILE),
                code.to_string().as_bytes(),
            )
        } else {
            writeln!(writer, "\n{STATUS_MARK}{code}")
        }
    };
    if pid.is_none() {
        report(127)?;
    }
    loop {
        match wait(WaitOptions::empty()) {
            Ok(Some((child, status))) if Some(child.as_raw_pid()) == pid => {
                report(exit_code(ExitStatus::from_raw(status.as_raw())))?
            }
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(_) => break,
        }
    }
    drop(writer);
    relay
        .join()
        .map_err(|_| io::Error::other("the relay panicked"))
}
