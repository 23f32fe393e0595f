//! What a tenant's cluster file may not ask of a server.

use serde_json::Value;

use crate::diagnostic::{Diagnostic, child};

/// A tenant's hosts may hold up a part of the server for no longer.
const LONGEST_S: [(&str, u32); 4] = [
    ("connect_timeout_s", 120),
    ("boot_timeout_s", 7200),
    ("command_timeout_s", 7200),
    ("join_timeout_s", 3600),
];

fn take(config: &mut Value, section: &str, key: &str) -> bool {
    config
        .get_mut(section)
        .and_then(Value::as_object_mut)
        .and_then(|keys| keys.shift_remove(key))
        .is_some()
}

/// Takes out each key that names a file or a program of the user's machine, apart from the mounts.
pub(super) fn confine(config: &mut Value) -> Vec<Diagnostic> {
    let mut found = Vec::new();
    if take(config, "auth", "ssh_proxy_command") {
        let error = Diagnostic::error(
            "/auth/ssh_proxy_command",
            "a server runs no proxy command for a tenant",
        );
        found.push(error.hint("the server must be able to reach the machines directly"));
    }
    if take(config, "auth", "ssh_private_key") {
        let warning = Diagnostic::warning(
            "/auth/ssh_private_key",
            "this key stays with you, and the server uses the tenant's",
        );
        found.push(
            warning.hint("hosts of your own must accept the key that `raylift tenant show` prints"),
        );
    }
    for (section, key) in [
        ("auth", "ssh_public_key"),
        ("raylift", "controller_binary"),
        ("raylift", "controller_key"),
    ] {
        take(config, section, key);
    }
    // The client has applied these files, and their names could lead anywhere here.
    config
        .as_object_mut()
        .map(|config| config.shift_remove("rsync_filter"));
    for (key, limit) in LONGEST_S {
        if config["raylift"][key]
            .as_f64()
            .is_some_and(|seconds| seconds > limit.into())
        {
            found.push(Diagnostic::error(
                &child("/raylift", key),
                format!("on a server, `{key}` must be at most {limit}"),
            ));
        }
    }
    found
}
