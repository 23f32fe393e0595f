//! Ray's steps from the file as typed to the config in use.

use serde_json::{Map, Value, json};

use super::patch::fill_in;
use crate::diagnostic::Diagnostic;

pub(super) const MAPPINGS: [&str; 3] = ["auth", "docker", "file_mounts"];
pub(super) const LISTS: [&str; 9] = [
    "cluster_synced_files",
    "rsync_exclude",
    "rsync_filter",
    "initialization_commands",
    "setup_commands",
    "head_setup_commands",
    "worker_setup_commands",
    "head_start_ray_commands",
    "worker_start_ray_commands",
];
/// These may be empty, and then count as absent.
pub(super) const OPTIONAL: [&str; 3] = ["raylift", "metadata", "available_node_types"];
/// Older files still have these, with nothing in them.
pub(super) const DROPPED: [&str; 2] = ["head_node", "worker_nodes"];

/// The merge is by top-level key only: a section in the file replaces the whole default.
pub(super) fn add_defaults(
    config: &mut Map<String, Value>,
    defaults: &Map<String, Value>,
) -> Vec<Diagnostic> {
    let mut warnings = Vec::new();
    for key in DROPPED {
        if config
            .get(key)
            .is_some_and(|value| value.is_null() || *value == json!({}))
        {
            config.shift_remove(key);
            warnings.push(
                Diagnostic::warning(
                    &format!("/{key}"),
                    format!("the empty `{key}` has no effect"),
                )
                .hint("remove it"),
            );
        }
    }
    // A key whose items are all commented out is empty, not wrong.
    config.retain(|key, value| !value.is_null() || !OPTIONAL.contains(&key.as_str()));
    // YAML 1.1 reads a bare `off` as false.
    let autoscaler = config
        .get_mut("raylift")
        .and_then(|section| section.get_mut("autoscaler"));
    autoscaler
        .filter(|value| **value == false)
        .into_iter()
        .for_each(|value| *value = json!("off"));
    // Its keys are all optional, and may all be commented out.
    let environment = config
        .get_mut("raylift")
        .and_then(|section| section.get_mut("environment"));
    if let Some(environment) = environment.filter(|value| value.is_null() || **value == true) {
        *environment = json!({});
    }
    if let Some(section) = config
        .get_mut("raylift")
        .and_then(|section| section.get_mut("environment")?.as_object_mut())
    {
        section.retain(|_, value| !value.is_null());
    }
    for (key, value) in defaults {
        config.entry(key).or_insert_with(|| value.clone());
    }
    for (key, value) in [
        ("cluster_name", json!("default")),
        ("upscaling_speed", json!(1.0)),
        ("idle_timeout_minutes", json!(5)),
        ("file_mounts_sync_continuously", json!(false)),
    ] {
        config.entry(key).or_insert(value);
    }
    let empties = MAPPINGS
        .map(|key| (key, json!({})))
        .into_iter()
        .chain(LISTS.map(|key| (key, json!([]))));
    empties.for_each(|(key, empty)| or_empty(config, key, empty));
    for node_type in node_types(config) {
        or_empty(node_type, "node_config", json!({}));
        or_empty(node_type, "resources", json!({}));
    }
    warnings
}

/// Turns each `max_workers: -1` into `key` in the `node_config` of the workers that it covers.
pub(super) fn mark_filling(config: &mut Map<String, Value>, key: &str) {
    let take = |section: &mut Map<String, Value>| {
        section.get("max_workers").is_some_and(|most| *most == -1)
            && section.shift_remove("max_workers").is_some()
    };
    let everywhere = take(config);
    if everywhere
        && config
            .get("available_node_types")
            .is_none_or(Value::is_null)
    {
        config.insert(
            "available_node_types".into(),
            json!({"head": {}, "worker": {}}),
        );
        config.insert("head_node_type".into(), json!("head"));
    }
    let head = config.get("head_node_type").cloned().unwrap_or_default();
    for (name, node_type) in config
        .get_mut("available_node_types")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flatten()
    {
        let is_covered = everywhere && head != *name && node_type.get("max_workers").is_none();
        if node_type.as_object_mut().is_some_and(take) || is_covered {
            fill_in(node_type, &json!({"node_config": {key: true}}));
        }
    }
}

fn or_empty(section: &mut Map<String, Value>, key: &str, empty: Value) {
    if section.get(key).is_none_or(Value::is_null) {
        section.insert(key.to_owned(), empty);
    }
}

pub(super) fn node_types(
    config: &mut Map<String, Value>,
) -> impl Iterator<Item = &mut Map<String, Value>> {
    let types = config
        .get_mut("available_node_types")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flat_map(Map::values_mut);
    types.filter_map(|node_type| {
        if node_type.is_null() {
            *node_type = json!({});
        }
        node_type.as_object_mut()
    })
}

/// JSON Schema takes `2.0` for a whole number, so Ray does too.
pub(super) fn whole(value: &Value) -> Option<u64> {
    value
        .as_f64()
        .filter(|number| (0.0..=f64::from(u32::MAX)).contains(number))
        .map(|number| number as u64)
}

/// Returns each type its limits. Without a total, a type's maximum defaults to its minimum.
pub(super) fn fill_limits(config: &mut Value) {
    let (total, head) = (
        whole(&config["max_workers"]),
        config["head_node_type"].clone(),
    );
    let mut sum = 0;
    for (name, node_type) in config
        .get_mut("available_node_types")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flatten()
    {
        let Some(node_type) = node_type.as_object_mut() else {
            continue;
        };
        let min = node_type.get("min_workers").and_then(whole).unwrap_or(0);
        let default = total.map_or(min, |total| if head == *name { 0 } else { total });
        let max = node_type
            .get("max_workers")
            .and_then(whole)
            .unwrap_or(default);
        node_type.extend([
            ("min_workers".into(), min.into()),
            ("max_workers".into(), max.into()),
        ]);
        sum += max.max(min);
    }
    config["max_workers"] = total.unwrap_or(sum.min(u32::MAX.into())).into();
}

pub(super) fn prepend_setup_commands(config: &mut Value) {
    let common = config["setup_commands"]
        .as_array()
        .cloned()
        .unwrap_or_default();
    for key in ["head_setup_commands", "worker_setup_commands"] {
        if let Some(own) = config[key].as_array_mut() {
            own.splice(..0, common.iter().cloned());
        }
    }
}

/// Undoes [`prepend_setup_commands`].
pub(super) fn separate_setup_commands(config: &mut Value) {
    let common = config["setup_commands"]
        .as_array()
        .cloned()
        .unwrap_or_default();
    for key in ["head_setup_commands", "worker_setup_commands"] {
        if let Some(own) = config[key]
            .as_array_mut()
            .filter(|own| own.starts_with(&common))
        {
            own.drain(..common.len());
        }
    }
}
