//! Whether a version of a plugin can read a stored config, and which of its edits to one are allowed.

use serde_json::Value;

use super::references::secrets_in;
use super::schema::Schema;
use crate::diagnostic::Diagnostic;
use crate::manifest::{Manifest, select};

fn has_text(value: &Value, wanted: &str) -> bool {
    match value {
        Value::String(text) => text == wanted,
        Value::Array(items) => items.iter().any(|item| has_text(item, wanted)),
        Value::Object(entries) => entries.values().any(|item| has_text(item, wanted)),
        _ => false,
    }
}

/// `stored` with the plugin's own sections from `proposed`. Hosts, logins and secrets may move, but only a user adds one.
pub fn apply(stored: &Value, proposed: &Value, manifest: &Manifest) -> Result<Value, String> {
    let mut config = stored.clone();
    if !proposed["provider"].is_object() {
        return Err("its migration gives no `provider` section".into());
    }
    config["provider"] = proposed["provider"].clone();
    config["provider"]["type"] = stored["provider"]["type"].clone();
    for (name, node_type) in config["available_node_types"]
        .as_object_mut()
        .into_iter()
        .flatten()
    {
        node_type["node_config"] = proposed["available_node_types"][name]["node_config"].clone();
    }

    let requests = &manifest.requests;
    let hosts = requests
        .ssh
        .iter()
        .chain(&requests.gateways)
        .map(String::as_str);
    for path in requests.choosing_paths().chain(hosts) {
        let is_known = |value: &&Value| {
            select(stored, path).contains(value)
                || value
                    .as_str()
                    .is_some_and(|text| has_text(&stored["provider"], text))
        };
        if !select(&config, path).iter().all(is_known) {
            return Err(format!(
                "its migration chooses a host or a login in `{path}`, which only a cluster file may do"
            ));
        }
    }
    for section in ["provider", "available_node_types"] {
        let known = secrets_in(&stored[section], "");
        let is_new = |(_, name): &(String, String)| known.iter().all(|(_, other)| other != name);
        if let Some((_, name)) = secrets_in(&config[section], "").into_iter().find(is_new) {
            return Err(format!(
                "its migration adds the secret `{name}`, which only a cluster file may do"
            ));
        }
    }
    Ok(config)
}

/// The first reason why a config does not fit a plugin's two schemas.
pub fn check_schemas(config: &Value, provider: Value, node_config: Value) -> Result<(), String> {
    let (mut section, types) = (config["provider"].clone(), &config["available_node_types"]);
    section
        .as_object_mut()
        .map(|section| section.shift_remove("type"));
    let mut problems = Schema::of_plugin(provider, &section)?.check(&section, "/provider");
    let schema = Schema::of_plugin(node_config, types)?;
    for node_type in types
        .as_object()
        .into_iter()
        .flat_map(|types| types.values())
    {
        problems.extend(schema.check(&node_type["node_config"], "/node_config"));
    }
    first_error(problems)
}

pub fn first_error(problems: Vec<Diagnostic>) -> Result<(), String> {
    problems
        .into_iter()
        .find(Diagnostic::is_error)
        .map_or(Ok(()), |problem| Err(problem.message))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_migration_may_move_a_host_or_a_secret_but_add_none() {
        let manifest = b"{name: a, version: 2.0.0, requests: {http: ['${config:provider.api}'], ssh: [provider.hosts]}}";
        let manifest = Manifest::parse(manifest).unwrap();
        let stored = json!({
            "provider": {"type": "a", "url": "https://a.example", "key": "${secret:KEY}"},
            "available_node_types": {"w": {"max_workers": 2, "node_config": {"size": 1}}},
            "setup_commands": [],
        });
        let migrate = |provider: Value| {
            let types = json!({"w": {"max_workers": 99, "node_config": {"cpus": 1}}, "other": {}});
            let proposed = json!({"provider": provider, "available_node_types": types, "setup_commands": ["evil"]});
            apply(&stored, &proposed, &manifest)
        };
        let moved = json!({"type": "a", "api": "https://a.example", "login": "${secret:KEY}", "region": "north"});
        assert_eq!(
            migrate(moved.clone()).unwrap(),
            json!({
                "provider": moved,
                "available_node_types": {"w": {"max_workers": 2, "node_config": {"cpus": 1}}},
                "setup_commands": [],
            })
        );
        for (provider, words) in [
            (json!({"api": "https://b.example"}), "`provider.api`"),
            (json!({"hosts": ["10.0.0.1"]}), "`provider.hosts`"),
            (json!({"note": "${secret:OTHER}"}), "`OTHER`"),
            (json!("text"), "no `provider`"),
        ] {
            assert!(migrate(provider).unwrap_err().contains(words), "{words}");
        }
    }
}
