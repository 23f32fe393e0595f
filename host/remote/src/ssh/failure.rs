//! What ssh's complaints mean.

use raylift_core::api::{Error, ErrorKind};
use raylift_core::shell::quote;
use raylift_core::text::{neutralise, shorten};

use super::Connection;

/// Whether ssh says that the far end, which may be a proxy command, closed before it said anything.
/// ssh prints nothing if that was even before its own greeting.
pub(super) fn ended_early(printed: &str) -> bool {
    printed.trim().is_empty()
        || printed.contains("kex_exchange_identification")
        || printed.contains("UNKNOWN port 65535")
}

/// Whether the host would go on with a password or a one-time code.
pub(super) fn wants_an_answer(printed: &str) -> bool {
    let methods = printed.split_once("Permission denied (");
    methods
        .is_some_and(|(_, rest)| rest.contains("keyboard-interactive") || rest.contains("password"))
}

pub(super) fn runs_no_command(connection: &Connection) -> Error {
    Error::new(ErrorKind::NodeFailed, format!("the login shell of `{}` does not run the commands that ssh gives it", connection.address))
        .hint("if its ~/.bashrc starts another shell, let it do so only in an interactive one: `[[ $- == *i* ]] && exec zsh`")
}

pub(super) fn explain(connection: &Connection, printed: &str) -> Error {
    let host = &connection.address;
    let printed = neutralise(printed);
    if printed.contains("HOST IDENTIFICATION HAS CHANGED") && printed.contains("raylift-node") {
        let forget = match connection.env.tenant().is_some() {
            true => "raylift down --forget".to_owned(),
            false => format!("rm {}", quote(&connection.pin.display().to_string())),
        };
        return Error::new(
            ErrorKind::Conflict,
            format!("the host key of `{host}` has changed"),
        )
        .hint(format!(
            "if the host was reinstalled, accept its new key with `{forget}`"
        ));
    }
    if printed.contains("Permission denied (")
        || printed.contains("Too many authentication failures")
    {
        let user = connection
            .login
            .user
            .as_ref()
            .map(|user| format!(" as `{user}`"))
            .unwrap_or_default();
        let hint = match &connection.login.key {
            _ if connection.login.cluster.is_some() => "check `auth.ssh_user`, and that the host accepts the key that `raylift tenant show` prints".into(),
            _ if connection.is_named && wants_an_answer(&printed) && !printed.contains("(publickey") => {
                "it asks for a second factor: run raylift in a terminal, or first open a connection with ssh's `ControlMaster`".into()
            }
            Some(key) if !key.exists() => format!("the key file `{}` does not exist", key.display()),
            Some(key) if printed.contains("bad permissions") => format!("run `chmod 600 {}`", quote(&key.display().to_string())),
            _ => "check `auth.ssh_user` and `auth.ssh_private_key`; a key with a passphrase must be in the agent (`ssh-add`)".into(),
        };
        return Error::new(
            ErrorKind::Denied,
            format!("`{host}` refused the login{user}"),
        )
        .hint(hint);
    }
    let mut lines: Vec<_> = printed
        .lines()
        .map(|line| line.trim().trim_start_matches("ssh: "))
        .filter(|line| !line.is_empty())
        .collect();
    if !lines.iter().all(|line| ended_early(line)) {
        lines.retain(|line| !ended_early(line));
    }
    let reason = if lines.is_empty() {
        "the connection was closed".into()
    } else {
        lines[lines.len().saturating_sub(2)..].join("; ")
    };
    Error::new(
        ErrorKind::Transient,
        format!("cannot reach `{host}` over SSH: {}", shorten(&reason, 300)),
    )
}

#[test]
fn a_silent_failure_counts_as_an_early_end() {
    assert!(ended_early(""));
    assert!(ended_early(
        "kex_exchange_identification: Connection closed by remote host\n"
    ));
    assert!(!ended_early(
        "ssh: connect to host a port 22: Connection refused\n"
    ));
}
