//! The keys that mean nothing where the platform starts Ray itself.

use serde_json::{Value, json};

use crate::diagnostic::{Diagnostic, child};
use crate::manifest::Manifest;

/// By section, the keys that the host itself uses.
const TOP: [&str; 8] = [
    "cluster_name",
    "provider",
    "available_node_types",
    "head_node_type",
    "min_workers",
    "max_workers",
    "metadata",
    "raylift",
];
const NODE_TYPE: [&str; 4] = ["node_config", "resources", "min_workers", "max_workers"];
const OPTIONS: [&str; 4] = [
    "plugin",
    "wait_for_ray",
    "boot_timeout_s",
    "connect_timeout_s",
];

fn is_empty(value: &Value) -> bool {
    value.is_null()
        || *value == false
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(|map| map.is_empty())
}

/// An error for each such key that the file sets.
pub(super) fn unread(config: &Value, manifest: &Manifest) -> Vec<Diagnostic> {
    let types = config["available_node_types"]
        .as_object()
        .into_iter()
        .flatten();
    let types = types.map(|(name, section)| {
        (
            child("/available_node_types", name),
            section,
            &NODE_TYPE[..],
        )
    });
    let sections = [
        (String::new(), config, &TOP[..]),
        ("/raylift".into(), &config["raylift"], &OPTIONS[..]),
    ];
    let mut found = Vec::new();
    for (pointer, section, used) in sections.into_iter().chain(types) {
        for (key, _) in section
            .as_object()
            .into_iter()
            .flatten()
            // An empty `environment` asks for the default one.
            .filter(|(key, value)| !is_empty(value) || (*key == "environment" && value.is_object()))
        {
            if !used.contains(&key.as_str()) && !manifest.reads.contains(key) {
                let message = format!(
                    "`{key}` means nothing to `{}`, whose platform runs Ray itself",
                    manifest.name
                );
                let hint =
                    "remove it; what the platform offers is set in `provider` and `node_config`";
                found.push(Diagnostic::error(&child(&pointer, key), message).hint(hint));
            }
        }
    }
    found
}

/// A file with no node types leaves them to the platform, and one with empty ones does not.
pub(super) fn drop_implicit_types(config: &mut Value) {
    let empty = json!({"node_config": {}, "resources": {}, "min_workers": 0, "max_workers": 0});
    if config["available_node_types"] == json!({"head": empty, "worker": empty}) {
        let implicit = ["available_node_types", "head_node_type", "max_workers"];
        config
            .as_object_mut()
            .into_iter()
            .for_each(|keys| keys.retain(|key, _| !implicit.contains(&key.as_str())));
    }
}
