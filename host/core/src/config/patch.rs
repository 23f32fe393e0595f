//! What a plugin may add to a config. Its replies are untrusted, so no other key gets through.

use serde_json::Value;

use super::Config;
use super::references::secrets_in;

const NODE_TYPE_KEYS: [&str; 7] = [
    "node_config",
    "resources",
    "labels",
    "min_workers",
    "max_workers",
    "host_resources",
    "zones",
];

/// Adds to `target` what it leaves out, at any depth.
pub fn fill_in(target: &mut Value, patch: &Value) {
    match (target, patch) {
        (Value::Object(target), Value::Object(patch)) => {
            patch
                .iter()
                .for_each(|(key, value)| fill_in(target.entry(key).or_insert(Value::Null), value));
        }
        (target @ Value::Null, _) => *target = patch.clone(),
        _ => {}
    }
}

fn only(patch: &Value, allowed: &[&str]) -> Result<(), String> {
    if !secrets_in(patch, "").is_empty() {
        return Err("its reply names one of the user's secrets".into());
    }
    match patch {
        Value::Null => Ok(()),
        Value::Object(entries) => {
            match entries
                .keys()
                .find(|key| !allowed.is_empty() && !allowed.contains(&key.as_str()))
            {
                Some(key) => Err(format!("a plugin may not set `{}`", key.escape_debug())),
                None => Ok(()),
            }
        }
        _ => Err("its reply is not a JSON object".into()),
    }
}

fn check_node_types(patch: &Value) -> Result<(), String> {
    only(patch, &[])?;
    patch
        .as_object()
        .into_iter()
        .flatten()
        .try_for_each(|(_, node_type)| only(node_type, &NODE_TYPE_KEYS))
}

/// Applies the `node-types` of `normalize`.
pub(super) fn normalized(config: &mut Value, patch: &Value) -> Result<(), String> {
    only(
        patch,
        &["available_node_types", "head_node_type", "max_workers"],
    )?;
    check_node_types(&patch["available_node_types"])?;
    if let (None, Some(total)) = (config.get("available_node_types"), patch.get("max_workers")) {
        config["max_workers"] = total.clone();
    }
    fill_in(config, patch);
    Ok(())
}

impl Config {
    /// This config with the results of `prepare`.
    pub fn prepared(&self, node_types: &Value, head_node_config: &Value) -> Result<Self, String> {
        check_node_types(node_types)?;
        only(head_node_config, &[])?;
        let mut json = self.json.clone();
        for (name, patch) in node_types.as_object().into_iter().flatten() {
            let unknown = || {
                format!(
                    "its reply has the unknown node type `{}`",
                    name.escape_debug()
                )
            };
            let node_type = json["available_node_types"]
                .get_mut(name)
                .ok_or_else(unknown)?;
            fill_in(node_type, patch);
            for (key, limit) in ["min_workers", "max_workers"]
                .iter()
                .filter_map(|key| Some((key, patch.get(key)?)))
            {
                node_type[key] = limit.clone();
            }
        }
        // A plugin that learns how many workers fit decides the total too.
        let types = json["available_node_types"]
            .as_object()
            .into_iter()
            .flatten();
        let least: u64 = types
            .filter_map(|(_, node_type)| node_type["min_workers"].as_u64())
            .fold(0, u64::saturating_add);
        if least > super::checks::MAX_MIN_WORKERS {
            return Err(format!("its reply asks for {least} workers"));
        }
        json["max_workers"] = least.max(self.max_workers.into()).into();
        Self::try_from(json)
            .map_err(|error| format!("its reply does not fit a cluster file: {error}"))
    }
}
