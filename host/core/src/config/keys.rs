//! The keys of a plugin's config, as a flat list for people to read.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::text::{neutralise, shorten};

/// A schema may refer to itself.
const MAX_DEPTH: usize = 4;
const MAX_KEYS: usize = 500;
const MAX_CHOICES: usize = 12;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ConfigKey {
    /// Such as `provider.region`.
    pub path: String,
    /// Its types, or the values that it may have.
    pub takes: String,
    pub required: bool,
    pub default: Option<String>,
    pub description: String,
}

fn one_line(text: &str, limit: usize) -> String {
    shorten(
        &neutralise(&text.split_whitespace().collect::<Vec<_>>().join(" ")),
        limit,
    )
}

/// The schemas that a value may fit, with references followed.
fn alternatives<'a>(root: &'a Value, schema: &'a Value, depth: usize) -> Vec<&'a Value> {
    let target = schema["$ref"]
        .as_str()
        .and_then(|place| root.pointer(place.strip_prefix('#')?));
    let listed = ["anyOf", "oneOf", "allOf"]
        .into_iter()
        .filter_map(|key| schema[key].as_array());
    let inner: Vec<_> = target
        .into_iter()
        .chain(listed.flatten())
        .take(MAX_CHOICES)
        .collect();
    if inner.is_empty() || depth == MAX_DEPTH - 1 {
        return vec![schema];
    }
    inner
        .into_iter()
        .flat_map(|one| alternatives(root, one, depth + 1))
        .take(MAX_CHOICES)
        .collect()
}

fn takes(alternatives: &[&Value]) -> String {
    let mut words = Vec::new();
    for schema in alternatives {
        let found = ["const", "enum", "type"]
            .into_iter()
            .find_map(|key| schema.get(key));
        let values = found.into_iter().flat_map(|found| {
            found
                .as_array()
                .map_or(std::slice::from_ref(found), Vec::as_slice)
        });
        for word in values
            .take(MAX_CHOICES)
            .map(|value| value.as_str().map_or(value.to_string(), str::to_owned))
        {
            words.extend((word != "null" && !words.contains(&word)).then_some(word));
        }
    }
    one_line(&words.join(" or "), 200)
}

fn collect(
    root: &Value,
    schema: &Value,
    (parent, depth): (&str, usize),
    keys: &mut Vec<ConfigKey>,
) {
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        if keys.len() >= MAX_KEYS {
            return;
        }
        let (path, alternatives) = (
            format!("{parent}.{}", one_line(name, 60)),
            alternatives(root, property, 0),
        );
        let described = std::iter::once(&property)
            .chain(&alternatives)
            .find_map(|one| one["description"].as_str());
        keys.push(ConfigKey {
            path: path.clone(),
            takes: takes(&alternatives),
            required: schema["required"]
                .as_array()
                .is_some_and(|all| all.iter().any(|one| one == name)),
            default: Some(&property["default"])
                .filter(|value| !value.is_null())
                .map(|value| one_line(&value.to_string(), 100)),
            description: one_line(described.unwrap_or_default(), 1000),
        });
        for inner in alternatives.into_iter().filter(|_| depth < MAX_DEPTH) {
            collect(root, inner, (&path, depth + 1), keys);
        }
    }
}

pub fn config_keys(provider: &Value, node_config: &Value) -> Vec<ConfigKey> {
    let mut keys = Vec::new();
    for (name, schema) in [("provider", provider), ("node_config", node_config)] {
        collect(schema, schema, (name, 1), &mut keys);
    }
    keys
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn references_are_followed_and_a_schema_that_holds_itself_ends() {
        let provider = json!({
            "required": ["tier"],
            "properties": {
                "tier": {"$ref": "#/$defs/Tier"},
                "disk": {"description": "The boot\n  disk", "anyOf": [{"$ref": "#/$defs/Disk"}, {"type": "null"}]},
            },
            "$defs": {
                "Tier": {"enum": ["gold", "tin"], "type": "string", "description": "How fast"},
                "Disk": {"type": "object", "properties": {"gb": {"type": ["integer", "null"], "default": 50}}},
            },
        });
        let keys = config_keys(&provider, &json!({"properties": {"again": {"$ref": "#"}}}));
        let lines: Vec<_> = keys
            .iter()
            .map(|key| {
                format!(
                    "{} {} {} {:?} {}",
                    key.path, key.takes, key.required, key.default, key.description
                )
            })
            .collect();
        assert_eq!(
            lines[..3],
            [
                "provider.tier gold or tin true None How fast",
                "provider.disk object false None The boot disk",
                "provider.disk.gb integer false Some(\"50\") "
            ]
        );
        assert_eq!(lines.len(), 3 + MAX_DEPTH);
    }
}
