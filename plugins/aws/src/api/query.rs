//! An input in boto3's names, as the form that EC2 reads.

use serde_json::Value;

/// The members of `RunInstances` whose names differ in the form, by the member that holds them.
fn form_name<'a>(parent: &str, member: &'a str) -> &'a str {
    match (parent, member) {
        ("NetworkInterfaces", "Groups") => "SecurityGroupId",
        ("NetworkInterfaces", "Ipv4Prefixes" | "Ipv6Prefixes")
        | ("SecondaryInterfaces", "PrivateIpAddresses" | "Ipv6Addresses")
        | ("", "Ipv6Addresses") => member.trim_end_matches("es"),
        (
            "",
            "BlockDeviceMappings"
            | "ElasticInferenceAccelerators"
            | "LicenseSpecifications"
            | "NetworkInterfaces"
            | "SecondaryInterfaces"
            | "SecurityGroupIds"
            | "SecurityGroups"
            | "TagSpecifications",
        )
        | ("TagSpecifications", "Tags")
        | ("Monitoring", "MetricCategoryIds")
        | ("MultiAvailabilityZoneConfiguration", "StandbyAvailabilityZones") => {
            &member[..member.len() - 1]
        }
        _ => member,
    }
}

fn flatten(path: &str, member: &str, value: &Value, fields: &mut Vec<(String, String)>) {
    let text = match value {
        Value::Null => return,
        Value::Object(members) => {
            for (name, value) in members {
                let path = format!("{path}.{}", form_name(member, name));
                flatten(path.trim_start_matches('.'), name, value, fields);
            }
            return;
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                flatten(&format!("{path}.{}", index + 1), member, item, fields);
            }
            return;
        }
        Value::String(text) => text.clone(),
        // `100.0` is a whole number to whoever typed it.
        other => other.to_string().trim_end_matches(".0").to_owned(),
    };
    fields.push((path.to_owned(), text));
}

pub(super) fn fields(action: &str, version: &str, input: &Value) -> Vec<(String, String)> {
    let mut fields = vec![
        ("Action".into(), action.into()),
        ("Version".into(), version.into()),
    ];
    flatten("", "", input, &mut fields);
    fields
}
