//! What Ray once had, and what it has that raylift does not.

use crate::diagnostic::Diagnostic;
use crate::text::{closest, quoted, shorten};

/// What to write in place of a top-level key that Ray has dropped.
pub(super) fn replacement(key: &str) -> Option<&'static str> {
    Some(match key {
        "head_node" => {
            "move its contents to the `node_config` of a type under `available_node_types`, and name that type in `head_node_type`"
        }
        "worker_nodes" => {
            "move its contents to the `node_config` of a type under `available_node_types`"
        }
        "worker_node_types" => {
            "list each type by name under `available_node_types`, and name the head's in `head_node_type`"
        }
        "worker_default_node_type" => {
            "remove it: every type under `available_node_types` may have workers"
        }
        "initial_workers" => "use `min_workers` in a node type",
        "autoscaling_mode" | "target_utilization_fraction" => "use `upscaling_speed`",
        _ => return None,
    })
}

pub(super) fn unknown_provider(name: &str, installed: &[String]) -> Diagnostic {
    let list = format!("the installed providers are {}", quoted(installed));
    let error = |message: String| Diagnostic::error("/provider/type", message);
    match name {
        "external" => error(
            "Ray's `external` providers are Python modules, which raylift does not support".into(),
        )
        .hint(format!(
            "a private provider is a WebAssembly plugin; {list}"
        )),
        "kuberay" => error("Ray's `kuberay` provider is for the autoscaler inside a pod".into())
            .hint("to launch a KubeRay cluster, use `kubernetes`"),
        "azure"
        | "aliyun"
        | "vsphere"
        | "fake_multinode"
        | "fake_multinode_docker"
        | "readonly" => error(format!("Ray's `{name}` provider is not supported yet")).hint(list),
        _ => {
            let guess = closest(name, installed.iter().map(String::as_str))
                .map(|meant| format!("did you mean `{meant}`? "));
            error(format!("unknown provider `{}`", shorten(name, 60)))
                .hint(guess.unwrap_or_default() + &list + "; `raylift plugin install` adds one")
        }
    }
}
