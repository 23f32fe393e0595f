//! Hosts that ask for a password or a one-time code. Their connection is made once, and kept.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::Ordering;

use raylift_core::api::{Event, Result};
use raylift_sys::{Reporter, Tool, files};

use super::{Connection, HAS_RUN};

/// Gives the terminal back also where the login is abandoned.
struct Asking<'a>(&'a Reporter, &'a str);

impl Asking<'_> {
    fn announce(&self, asking: bool) {
        let host = self.1.to_owned();
        self.0.emit(Event::Login { host, asking });
    }
}

impl Drop for Asking<'_> {
    fn drop(&mut self) {
        self.announce(false);
    }
}

impl Connection {
    fn lasting_mark(&self) -> PathBuf {
        self.socket.with_extension("lasting")
    }

    /// Whether its shared connection could not be made again without the user.
    pub(super) fn is_lasting(&self) -> bool {
        self.lasting_mark().exists()
    }

    pub(super) fn forget_lasting_connection(&self) -> Result<()> {
        if self.is_lasting() {
            files::optional(fs_err::remove_file(&self.socket))?;
            files::optional(fs_err::remove_file(self.lasting_mark()))?;
        }
        Ok(())
    }

    /// Returns whether there now is a shared connection.
    pub(super) async fn log_in_with_second_factor(&self) -> Result<bool> {
        if !self.is_named || self.env.tenant().is_some() {
            return Ok(false);
        }
        let is_open = self.borrow_open_connection().await? || self.ask().await?;
        if is_open {
            fs_err::write(self.lasting_mark(), "")?;
        }
        Ok(is_open)
    }

    /// Uses the one that the user's own `ssh` keeps with `ControlMaster`.
    async fn borrow_open_connection(&self) -> Result<bool> {
        let mut ssh = self.env.tool(Tool::Ssh);
        ssh.args(self.login.user.iter().flat_map(|user| ["-l", user]))
            .args(self.login.port.map(|port| format!("-p{port}")))
            .args(["-G", "--", &self.address]);
        let printed = ssh.output().await?.stdout;
        let printed = String::from_utf8_lossy(&printed);
        let path = printed
            .lines()
            .find_map(|line| line.strip_prefix("controlpath "));
        let Some(path) = path.filter(|path| UnixStream::connect(path).is_ok()) else {
            return Ok(false);
        };
        files::optional(fs_err::remove_file(&self.socket))?;
        fs_err::os::unix::fs::symlink(path, &self.socket)?;
        Ok(true)
    }

    async fn ask(&self) -> Result<bool> {
        let terminal = self.limits.terminal.lock().await;
        let Some(reporter) = terminal.as_ref() else {
            return Ok(false);
        };
        // A wrong answer is not asked for again with every retry.
        if fs_err::File::open("/dev/tty").is_err() || self.has_asked.swap(true, Ordering::Relaxed) {
            return Ok(false);
        }
        let asking = Asking(reporter, &self.address);
        asking.announce(true);
        let flags = [
            "-T",
            "-oBatchMode=no",
            "-oControlMaster=auto",
            "-oControlPersist=12h",
        ];
        let mut ssh = self.ssh(&flags, &format!("exit {HAS_RUN}"));
        let status = ssh
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .status()
            .await?;
        let has_run = status.code() == Some(HAS_RUN);
        self.has_asked.store(!has_run, Ordering::Relaxed);
        Ok(has_run)
    }
}
