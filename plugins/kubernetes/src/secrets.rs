//! `${secret:NAME}` in a cluster file. The value goes into a `Secret`, and the `RayCluster` refers to that.

use std::collections::BTreeMap;

use data_encoding::BASE64;
use serde_json::{Value, json};

use crate::Cluster;
use crate::api::{SECRET, items, text};
use crate::expose::{OWNER, owner};

/// By their keys in the `Secret`.
pub(crate) type Values = BTreeMap<String, String>;

fn has_reference(text: &str) -> bool {
    text.replace("$${", "").contains("${secret:")
}

pub(crate) fn secret_name(cluster: &str) -> String {
    format!("{cluster}-raylift-env")
}

pub(crate) fn secret(cluster: &str, namespace: &str, values: &Values) -> Value {
    let mut secret = SECRET.object(&secret_name(cluster), Some(namespace));
    secret["metadata"]["labels"] = json!({OWNER: owner(cluster, namespace)});
    secret["data"] = values
        .iter()
        .map(|(key, value)| (key, BASE64.encode(value.as_bytes())))
        .collect();
    secret
}

/// Calls `visit` for everything that has a `value` and could have a `valueFrom` instead, with a key for it.
fn each_variable(
    value: &mut Value,
    path: &str,
    field: &str,
    visit: &mut impl FnMut(String, &mut Value),
) {
    let name = value["groupName"].as_str().or(value["name"].as_str());
    let name = name.or(["redisUsername", "redisPassword"]
        .into_iter()
        .find(|known| *known == field));
    let path = name.map_or(path.to_owned(), |name| format!("{path}.{name}"));
    if value["value"].is_string() && (field == "env" || field.starts_with("redis")) {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        return visit(
            path.trim_start_matches('.')
                .replace(|c| !is_allowed(c), "_"),
            value,
        );
    }
    match value {
        Value::Object(entries) => entries
            .iter_mut()
            .for_each(|(key, inner)| each_variable(inner, &path, key, visit)),
        Value::Array(list) => list
            .iter_mut()
            .for_each(|inner| each_variable(inner, &path, field, visit)),
        _ => {}
    }
}

/// The variables that a `RayCluster` has as plain text.
pub(crate) fn plain_values(object: &Value) -> Values {
    let mut values = Values::new();
    each_variable(&mut object["spec"].clone(), "", "", &mut |key, variable| {
        values.insert(key, text(&variable["value"]).to_owned());
    });
    values
}

/// Takes the secrets out of a `RayCluster`, apart from those that `keep` has with the same value.
pub(crate) fn extract(cluster: &Cluster, object: &mut Value, keep: &Values) -> Values {
    let paths = items(&cluster.config["raylift"]["secret_paths"]);
    let secrets: Vec<_> = paths
        .iter()
        .filter_map(|path| cluster.config.pointer(text(path))?.as_str())
        .collect();
    let mut values = Values::new();
    each_variable(&mut object["spec"], "", "", &mut |key, variable| {
        let value = text(&variable["value"]).to_owned();
        if secrets.contains(&value.as_str()) && keep.get(&key) != Some(&value) {
            variable
                .as_object_mut()
                .map(|fields| fields.shift_remove("value"));
            variable["valueFrom"] =
                json!({"secretKeyRef": {"name": secret_name(&cluster.name), "key": key}});
            values.insert(key, value);
        }
    });
    values
}

/// Where a file whose secrets are not yet expanded has one that Kubernetes cannot take from a `Secret`.
pub(crate) fn misplaced(value: &Value, pointer: &str) -> Vec<String> {
    let last: Vec<_> = pointer.rsplit('/').take(3).collect();
    let is_variable = matches!(
        last[..],
        [
            "redis_username" | "redis_password",
            "gcs_fault_tolerance",
            ..
        ] | [_, "env", ..]
            | ["value", _, "env"]
            | ["value", "redisUsername" | "redisPassword", ..]
    );
    let inner = |key: &str, value| {
        misplaced(
            value,
            &format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1")),
        )
    };
    match value {
        Value::String(text) if has_reference(text) && !is_variable => vec![pointer.to_owned()],
        Value::Object(entries) => entries
            .iter()
            .flat_map(|(key, value)| inner(key, value))
            .collect(),
        Value::Array(list) => list
            .iter()
            .enumerate()
            .flat_map(|(at, value)| inner(&at.to_string(), value))
            .collect(),
        _ => Vec::new(),
    }
}

/// Whether this part of a `RayCluster` reads that key of the `Secret`.
pub(crate) fn is_read_by(part: &Value, key: &str) -> bool {
    match part {
        Value::Object(entries) => {
            part["secretKeyRef"]["key"] == key
                || entries.values().any(|inner| is_read_by(inner, key))
        }
        Value::Array(list) => list.iter().any(|inner| is_read_by(inner, key)),
        _ => false,
    }
}
