//! Nodes whose SSH server is reached through a command, on a gateway or on this machine.

use std::sync::Arc;

use raylift_core::hash::sha256_hex;
use raylift_core::shell::quote;
use raylift_sys::Environment;
use tokio::process::Command;

use super::{Connection, Pool, SshLogin, Via, for_any_shell};
use crate::scripts::HANG_UP;

/// In seconds. Each takes one of the ten sessions that a gateway's connection usually allows.
pub(super) const KEPT_FOR: &str = "20";

pub struct Carrier {
    pub gateway: Option<Arc<Connection>>,
    pub command: String,
    /// The server cannot allocate one.
    pub no_terminal: bool,
}

/// Does for the local terminal what ssh would, and tells the node its type and size.
const RAW_MODE: &str = r#"if saved=$(stty -g 2>/dev/null); then
  export LC_RAYLIFT_TERMINAL="$(stty size) $TERM"; stty raw -echo
fi
ssh "$@" <&0 & trap 'kill $! 2>/dev/null; [ -z "$saved" ] || stty "$saved"' EXIT; wait $!"#;
const TAKE_SIZE: &str = r#"read -r rows columns TERM <<<"${LC_RAYLIFT_TERMINAL:-24 80 dumb}"; export TERM; stty rows "$rows" cols "$columns""#;

impl Carrier {
    pub(super) fn proxy_command(&self) -> String {
        let line = match &self.gateway {
            None => self.command.clone(),
            Some(gateway) => {
                // A second login would fail for want of the second factor, and count against the user.
                let flags: &[_] = match gateway.is_lasting() {
                    true => &["-T", "-oProxyCommand=false"],
                    false => &["-T"],
                };
                let ssh = gateway.ssh(flags, &self.command);
                let words = ssh
                    .as_std()
                    .get_args()
                    .map(|word| quote(&word.to_string_lossy()));
                format!("exec ssh {}", Vec::from_iter(words).join(" "))
            }
        };
        // ssh adds an `exec` of its own.
        for_any_shell(&line)
            .trim_start_matches("exec ")
            .replace('%', "%%")
    }
}

impl Pool {
    pub fn carried(
        &self,
        env: &Arc<Environment>,
        login: &SshLogin,
        plugin: &str,
        name: &str,
        user: &str,
        carrier: Carrier,
    ) -> Arc<Connection> {
        let login = SshLogin {
            user: Some(user.to_owned()),
            key: login.carried_key.clone(),
            timeout: login.timeout,
            ..SshLogin::default()
        };
        let gateway = carrier.gateway.as_ref().map(|gateway| &gateway.address);
        let id = sha256_hex(format!("{gateway:?} {}", carrier.command));
        self.connection_by(
            env,
            &login,
            plugin,
            &id[..32],
            (name, None),
            Via::Carrier(carrier),
        )
    }
}

impl Connection {
    /// For a server that cannot allocate a terminal: a command that gets one from `script`.
    pub(crate) fn with_own_terminal(&self, line: &str) -> Option<Command> {
        self.carrier
            .as_ref()
            .filter(|carrier| carrier.no_terminal)?;
        let inner = quote(&format!("{TAKE_SIZE}\n{line}"));
        let line = format!(
            "{HANG_UP} & SHELL=$BASH script -qec {inner} /dev/null; status=$?; kill $! 2>/dev/null; exit $status"
        );
        let mut command = self.env.local().ok()?.command("bash");
        command
            .args(["--norc", "-c", RAW_MODE, "ssh"])
            .args(self.ssh(&["-T"], &line).as_std().get_args());
        Some(command)
    }

    pub(crate) fn is_carried(&self) -> bool {
        self.carrier.is_some()
    }
}
