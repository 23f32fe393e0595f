//! The schema of a file as it is typed, for editors. raylift's own checks see it merged and expanded.

use serde_json::{Value, json};

use super::merge::{DROPPED, LISTS, MAPPINGS, OPTIONAL};
use super::schema::CLUSTER;
use crate::manifest::Manifest;

/// A plugin's schemas.
pub struct Sections {
    pub manifest: Manifest,
    pub provider: Value,
    pub node_config: Value,
}

pub fn editor_schema(providers: Vec<Sections>) -> Value {
    let mut schema = CLUSTER.json.clone();
    schema["required"] = json!(["provider"]);
    let keys = &mut schema["properties"];
    // In YAML 1.1, `off` is false.
    keys["raylift"]["properties"]["autoscaler"]["enum"] = json!(["head", "here", "off", false]);
    let node_type = &mut keys["available_node_types"]["additionalProperties"];
    ["node_config", "resources"]
        .into_iter()
        .for_each(|key| or_empty(&mut node_type["properties"][key]));
    or_empty(node_type);
    [&MAPPINGS[..], &LISTS, &OPTIONAL]
        .concat()
        .into_iter()
        .for_each(|key| or_empty(&mut keys[key]));
    for key in DROPPED {
        let words = "From Ray's old format. It must be empty: use `available_node_types`.";
        keys[key] = json!({"description": words, "deprecated": true, "type": ["object", "null"], "maxProperties": 0});
    }
    let names: Vec<_> = providers
        .iter()
        .flat_map(|sections| sections.manifest.names())
        .collect();
    // A provider that is not installed here is no mistake.
    keys["provider"]["properties"]["type"]["anyOf"] = json!([{"enum": names}, true]);
    schema["allOf"] = providers
        .into_iter()
        .map(|sections| add(&mut schema["$defs"], sections))
        .collect();
    each_schema(&mut schema, &or_variable);
    schema["$defs"]["variable"] = json!({"type": "string", "pattern": r"\$\{env:"});
    schema
}

/// Moves a plugin's schemas into `definitions`, and gives the rule that applies them.
fn add(
    definitions: &mut Value,
    Sections {
        manifest,
        mut provider,
        node_config,
    }: Sections,
) -> Value {
    if provider.is_object() {
        provider["properties"]["type"] = json!({"description": manifest.description});
    }
    // The plugin gets a handle in place of whatever the file has there.
    let credentials = manifest
        .requests
        .credentials
        .values()
        .filter_map(|request| request.config.as_deref());
    for path in credentials.filter_map(|path| path.strip_prefix("provider.")) {
        let pointer = format!("/properties/{}", path.replace('.', "/properties/"));
        let found = provider
            .pointer_mut(&pointer)
            .and_then(Value::as_object_mut);
        found
            .into_iter()
            .for_each(|found| found.retain(|keyword, _| keyword == "description"));
    }
    let [provider, node_config] =
        [("provider", provider), ("node_config", node_config)].map(|(key, mut section)| {
            let name = format!("{}.{key}", manifest.name);
            each_schema(&mut section, &|inner| rebase(inner, &name));
            definitions[&name] = section;
            json!({"$ref": format!("#/$defs/{name}")})
        });
    let node_type =
        json!({"properties": {"node_config": {"if": {"type": "object"}, "then": node_config}}});
    let chosen = json!({"required": ["type"], "properties": {"type": {"enum": manifest.names().collect::<Vec<_>>()}}});
    json!({
        "if": {"required": ["provider"], "properties": {"provider": chosen}},
        "then": {"properties": {"provider": provider, "available_node_types": {"additionalProperties": node_type}}},
    })
}

/// Visits the schemas within one, and then itself. It keeps out of conditions.
fn each_schema(schema: &mut Value, visit: &dyn Fn(&mut Value)) {
    let Some(keywords) = schema.as_object_mut() else {
        return;
    };
    for (keyword, inner) in keywords {
        match (keyword.as_str(), inner) {
            (
                "properties" | "patternProperties" | "$defs" | "definitions",
                Value::Object(named),
            ) => {
                named
                    .values_mut()
                    .for_each(|inner| each_schema(inner, visit));
            }
            ("allOf" | "anyOf" | "oneOf" | "prefixItems", Value::Array(listed)) => {
                listed
                    .iter_mut()
                    .for_each(|inner| each_schema(inner, visit));
            }
            ("additionalProperties" | "items" | "then" | "else", inner) => {
                each_schema(inner, visit)
            }
            _ => {}
        }
    }
    visit(schema);
}

fn rebase(schema: &mut Value, name: &str) {
    if let Some(pointer) = schema["$ref"]
        .as_str()
        .and_then(|reference| reference.strip_prefix('#'))
    {
        schema["$ref"] = format!("#/$defs/{name}{pointer}").into();
    }
    schema
        .as_object_mut()
        .into_iter()
        .for_each(|keywords| keywords.retain(|key, _| key != "$schema" && key != "$id"));
}

fn or_empty(schema: &mut Value) {
    if schema["$ref"] == "#/$defs/texts" {
        *schema = json!({"description": schema["description"], "type": "array", "items": {"type": "string"}});
    }
    schema["type"] = json!([schema["type"], "null"]);
}

/// `${env:NAME}` may stand for any one value.
fn or_variable(schema: &mut Value) {
    let types = schema["type"]
        .as_array()
        .cloned()
        .unwrap_or_else(|| vec![schema["type"].clone()]);
    let is_narrow = types
        .iter()
        .any(|kind| kind == "integer" || kind == "number" || kind == "boolean")
        || ["enum", "const", "pattern"]
            .iter()
            .any(|keyword| schema.get(keyword).is_some());
    let Some(keywords) = schema.as_object_mut() else {
        return;
    };
    // A variable fits every one of the choices.
    if let Some(choices) = (!keywords.contains_key("anyOf"))
        .then(|| keywords.shift_remove("oneOf"))
        .flatten()
    {
        keywords.insert("anyOf".into(), choices);
    }
    if is_narrow {
        let description = keywords.shift_remove("description");
        *schema = json!({"anyOf": [schema, {"$ref": "#/$defs/variable"}]});
        description
            .into_iter()
            .for_each(|description| schema["description"] = description);
    }
}
