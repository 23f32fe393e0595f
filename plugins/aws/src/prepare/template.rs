//! Reading a launch template as the members of `RunInstances`.

use raylift_sdk::Result;
use raylift_sdk::json::text;
use serde_json::{Value, json};

use crate::api::Api;
use crate::config::invalid;
use crate::data::Launch;

/// What the provider's own choices depend on. EC2 applies the rest, and the `UserData` may hold a secret.
const NEEDED: [&str; 11] = [
    "BlockDeviceMappings",
    "IamInstanceProfile",
    "ImageId",
    "InstanceMarketOptions",
    "InstanceType",
    "KeyName",
    "MetadataOptions",
    "NetworkInterfaces",
    "Placement",
    "SecurityGroupIds",
    "TagSpecifications",
];

/// A reply calls a list `TagSet` that an input calls `Tags`.
fn input_name(name: &str) -> String {
    match name.strip_suffix("Set") {
        Some(stem) if stem.ends_with("Prefix") => format!("{stem}es"),
        Some(stem) if stem.ends_with("Addresses") => stem.to_owned(),
        Some(stem) => format!("{stem}s"),
        None => name.to_owned(),
    }
}

fn as_input(value: &Value) -> Value {
    match value {
        Value::Object(members) => members
            .iter()
            // An empty list reads as empty text, which only these two really are.
            .filter(|(name, value)| *value != "" || ["NoDevice", "Value"].contains(&name.as_str()))
            .filter(|(name, _)| *name != "State")
            .map(|(name, value)| (input_name(name), as_input(value)))
            .collect(),
        Value::Array(items) => items.iter().map(as_input).collect(),
        other => other.clone(),
    }
}

/// EC2 refuses groups for the whole instance beside an interface, and a request cannot take back a template's.
pub(super) fn check_groups(node: &Value, launch: &Launch) -> Result<()> {
    let has_interface = node.get("NetworkInterfaces").is_some()
        || launch.places.iter().any(|place| place.declines_public_ip);
    if has_interface && launch.template.get("SecurityGroupIds").is_some() {
        return Err(invalid(
            "it needs a network interface, which EC2 refuses beside the `SecurityGroupIds` of its launch template",
        )
        .hint("move the groups into the template's network interface, or use a subnet that gives no public address"));
    }
    Ok(())
}

/// Null for a `node_config` with no template.
pub(super) fn read(api: Api, node: &Value) -> Result<Value> {
    let Some(mut named) = node["LaunchTemplate"].as_object().cloned() else {
        return Ok(Value::Null);
    };
    let version = named.shift_remove("Version").unwrap_or(json!("$Default"));
    let mut input = Value::Object(named.clone());
    input["LaunchTemplateVersion"] = json!([version]);
    let versions = api.list(
        "DescribeLaunchTemplateVersions",
        input,
        "LaunchTemplateVersionSet",
    )?;
    let [found] = &versions[..] else {
        return Err(invalid(format!(
            "its launch template has no version {version}"
        )));
    };
    let mut members = as_input(&found["LaunchTemplateData"])
        .as_object()
        .cloned()
        .unwrap_or_default();
    members.retain(|name, _| NEEDED.contains(&name.as_str()));
    // The version that was read, whatever `$Latest` means by the time of a launch.
    named.insert("Version".into(), text(&found["VersionNumber"]).into());
    members.insert("LaunchTemplate".into(), named.into());
    Ok(members.into())
}
