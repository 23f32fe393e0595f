//! What a schema cannot check. Each check tolerates values of the wrong type, so that one run
//! reports everything.

use serde_json::Value;

use super::merge::whole;
use super::references::{Syntax, secrets_in, syntax_at};
use super::start::RayStart;
use crate::diagnostic::{Diagnostic, child};
use crate::names::ClusterName;
use crate::text::{closest, quoted};

pub(super) const MAX_MIN_WORKERS: u64 = 100_000;

pub(super) fn all(config: &Value, managed: bool) -> Vec<Diagnostic> {
    let mut found = Vec::new();
    if let Some(Err(message)) = config["cluster_name"].as_str().map(ClusterName::parse) {
        found.push(Diagnostic::error("/cluster_name", message));
    }
    node_types(config, &mut found);
    prices(config, &mut found);
    docker(&config["docker"], &mut found);
    auth(&config["auth"], &mut found);
    super::environment::check(config, &mut found);
    paths_and_secrets(config, &mut found);
    if !managed && config["raylift"]["wait_for_ray"] != false {
        start_commands(config, &mut found);
    }
    found
}

fn node_types(config: &Value, found: &mut Vec<Diagnostic>) {
    let Some(types) = config["available_node_types"].as_object() else {
        return;
    };
    match config.get("head_node_type") {
        None => found.push(
            Diagnostic::error("/available_node_types", "the file needs `head_node_type`")
                .hint(format!("name one of {}", quoted(types.keys()))),
        ),
        Some(Value::String(head)) if !types.contains_key(head) => {
            let guess = closest(head, types.keys().map(String::as_str))
                .map(|meant| format!("did you mean `{meant}`?"));
            let error = Diagnostic::error(
                "/head_node_type",
                format!("`{head}` is not one of `available_node_types`"),
            );
            found.push(
                error.hint(
                    guess.unwrap_or_else(|| format!("the types are {}", quoted(types.keys()))),
                ),
            );
        }
        Some(_) => {}
    }
    let mut least = 0;
    for (name, node_type) in types {
        let pointer = child("/available_node_types", name);
        if name.is_empty() || name.chars().any(char::is_control) {
            found.push(Diagnostic::error(
                &pointer,
                "a node type's name must be one line of text",
            ));
        }
        let (min, max) = (
            whole(&node_type["min_workers"]).unwrap_or(0),
            whole(&node_type["max_workers"]).unwrap_or(0),
        );
        if min > max && Some(max) != whole(&config["max_workers"]) {
            let message =
                format!("`min_workers` is {min}, but `{name}` may have at most {max}: using {max}");
            found.push(
                Diagnostic::warning(&child(&pointer, "min_workers"), message)
                    .hint("raise this type's `max_workers`"),
            );
        }
        least += min;
    }
    let total = whole(&config["max_workers"]).unwrap_or(u64::MAX);
    if least > MAX_MIN_WORKERS {
        found.push(Diagnostic::error(
            "/available_node_types",
            format!("{least} workers are past the limit of {MAX_MIN_WORKERS}"),
        ));
    } else if least > total {
        let message =
            format!("`max_workers` is {total}, but the types' `min_workers` add up to {least}");
        found.push(Diagnostic::error("/max_workers", message).hint(format!(
            "raise `max_workers` to {least}, or lower a `min_workers`"
        )));
    }
}

fn prices(config: &Value, found: &mut Vec<Diagnostic>) {
    let Some(types) = config["available_node_types"].as_object() else {
        return;
    };
    for key in ["prices", "on_demand_prices"] {
        let names = config["raylift"][key]
            .as_object()
            .into_iter()
            .flat_map(|prices| prices.keys());
        for name in names.filter(|name| !types.contains_key(*name)) {
            let error = Diagnostic::error(
                &child(&child("/raylift", key), name),
                format!("`{name}` is not a node type"),
            );
            found.push(error.hint(format!("the types are {}", quoted(types.keys()))));
        }
    }
}

fn docker(docker: &Value, found: &mut Vec<Diagnostic>) {
    let has = |key: &str| docker[key].as_str().is_some_and(|text| !text.is_empty());
    match (
        has("container_name"),
        has("image") || (has("head_image") && has("worker_image")),
    ) {
        (true, false) => found.push(Diagnostic::error(
            "/docker",
            "`docker` needs an `image`, or a `head_image` and a `worker_image`",
        )),
        (false, true) => found.push(Diagnostic::error(
            "/docker",
            "`docker` needs a `container_name`",
        )),
        _ => {}
    }
}

fn auth(auth: &Value, found: &mut Vec<Diagnostic>) {
    if auth["ssh_proxy_use_node_id"] == true && auth.get("ssh_proxy_command").is_none() {
        found.push(Diagnostic::error(
            "/auth/ssh_proxy_use_node_id",
            "`ssh_proxy_use_node_id` needs an `ssh_proxy_command`",
        ));
    }
    if auth["ssh_user"].as_str().is_some_and(|user| {
        user.is_empty() || user.starts_with('-') || user.contains(char::is_control)
    }) {
        found.push(Diagnostic::error(
            "/auth/ssh_user",
            "`ssh_user` is not a user name",
        ));
    }
}

fn paths_and_secrets(config: &Value, found: &mut Vec<Diagnostic>) {
    for (target, source) in config["file_mounts"].as_object().into_iter().flatten() {
        if target.is_empty() || *source == "" || target.contains(char::is_control) {
            found.push(Diagnostic::error(
                &child("/file_mounts", target),
                "a mount needs a path on the node and a path on this machine",
            ));
        }
    }
    for (pointer, name) in secrets_in(config, "") {
        let in_command = syntax_at(&pointer) == Syntax::Shell && !pointer.starts_with("/auth");
        if !in_command && !pointer.starts_with("/provider/") && !pointer.contains("/node_config/") {
            let error = Diagnostic::error(
                &pointer,
                format!("the secret `{name}` cannot be kept hidden here"),
            );
            found.push(error.hint(
                "secrets may stand in commands, Docker's run options, `provider` and `node_config`",
            ));
        }
    }
}

fn start_commands(config: &Value, found: &mut Vec<Diagnostic>) {
    let mut head_port = None;
    for (key, head) in [
        ("head_start_ray_commands", true),
        ("worker_start_ray_commands", false),
    ] {
        let Some(commands) = config[key]
            .as_array()
            .filter(|_| head || config["max_workers"] != 0)
        else {
            continue;
        };
        let Some(start) = RayStart::find(
            commands
                .iter()
                .map(|command| command.as_str().unwrap_or_default()),
        ) else {
            let hint = "`up` waits for Ray all the same; if these commands do not start it, set `raylift.wait_for_ray: false`";
            found.push(
                Diagnostic::warning(&child("", key), format!("`{key}` has no `ray start`"))
                    .hint(hint),
            );
            continue;
        };
        let mut warn = |message: String, hint: &str| {
            found.push(Diagnostic::warning(&format!("/{key}/{}", start.index), message).hint(hint))
        };
        if start.has("--block") && !start.in_background() {
            warn(
                "`ray start --block` never returns, so the node never becomes ready".into(),
                "remove `--block`",
            );
        }
        if head {
            head_port = start
                .value("--port")
                .map_or(Some(6379), |port| port.parse::<u16>().ok());
            if !start.has("--head") {
                warn(
                    "the head's `ray start` has no `--head`".into(),
                    "add `--head`",
                );
            }
            if start
                .value("--autoscaling-config")
                .is_some_and(|file| !file.ends_with("/ray_bootstrap_config.yaml"))
            {
                warn(
                    "this `--autoscaling-config` has no effect, since raylift keeps Ray's autoscaler off".into(),
                    "remove the flag",
                );
            }
            continue;
        }
        let port = start
            .value("--address")
            .and_then(|address| address.rsplit_once(':')?.1.parse::<u16>().ok());
        if start.has("--head") || !start.has("--address") {
            warn(
                "this `ray start` does not join the head".into(),
                "a worker needs `--address=$RAY_HEAD_IP:PORT`, and no `--head`",
            );
        } else if let Some((port, head_port)) = port
            .zip(head_port)
            .filter(|(port, head_port)| port != head_port)
        {
            warn(
                format!("the workers join port {port}, but the head listens on {head_port}"),
                "use the same port in both",
            );
        }
    }
}
