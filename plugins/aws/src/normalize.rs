//! What can be checked in a cluster file without asking AWS.

use raylift_sdk::json::{items, text};
use raylift_sdk::{Cluster, Normalized, tag};
use serde_json::Value;

use crate::config::{Config, is_spot};
use crate::prepare::role::{HEAD_ROLE, WORKER_ROLE};
use crate::rules::Rule;
use crate::{Aws, prepare};

const MAX_USER_DATA_BYTES: usize = 16 << 10;
/// Ray's GCS, dashboard and client server.
const RAY_PORTS: [i64; 3] = [6379, 8265, 10001];

pub(crate) fn normalize(cluster: &Cluster<Aws>) -> Normalized {
    let mut found = Normalized::default();
    check_place(&cluster.provider, &mut found);
    check_rules(&cluster.provider, &mut found);
    if cluster.config["provider"].get("profile").is_some() {
        let message = "`profile` is ignored, as it is by Ray";
        found.warning("/provider/profile", message, "set `AWS_PROFILE`");
    }
    for (name, node_type) in &cluster.node_types {
        let path = format!("{}/node_config", Normalized::node_type(name));
        check_node(&node_type.node_config, &path, &mut found);
        check_logins(cluster, name, &path, &mut found);
        let stops = cluster.config["raylift"]["autostop"]["action"] == "stop";
        if stops && name == cluster.head_node_type() && is_spot(&node_type.node_config) {
            found.error(
                "/raylift/autostop/action",
                "a head that is a spot instance cannot be stopped",
                "use `action: delete`",
            );
        }
    }
    found
}

fn check_place(provider: &Config, found: &mut Normalized) {
    let region = &provider.region;
    let is_plain = |c: char| matches!(c, 'a'..='z' | '0'..='9' | '-');
    let is_region = region.chars().all(is_plain)
        && region.matches('-').count() >= 2
        && region.ends_with(|c: char| c.is_ascii_digit());
    if !is_region {
        let message = format!("`{region}` is not an AWS region");
        return found.error("/provider/region", message, "a region is like `us-west-2`");
    }
    for zone in provider.zones() {
        if zone.strip_prefix(region).is_none_or(str::is_empty) {
            found.error(
                "/provider/availability_zone",
                format!("`{zone}` is not a zone of `{region}`"),
                &format!("write zones like `{region}a,{region}b`"),
            );
        }
    }
}

fn check_rules(provider: &Config, found: &mut Normalized) {
    for (index, permission) in provider.permissions().iter().enumerate() {
        let path = format!("/provider/security_group/IpPermissions/{index}");
        let rules = match Rule::from_file(permission) {
            Ok(rules) => rules,
            Err(problem) => {
                found.error(&path, problem, "");
                continue;
            }
        };
        let is_open = |port: &i64| {
            rules
                .iter()
                .any(|rule| rule.is_for_all() && rule.admits(*port))
        };
        if let Some(port) = RAY_PORTS.iter().find(|port| is_open(port)) {
            found.warning(
                &path,
                format!("this rule opens Ray's port {port} to the whole internet"),
                "`raylift dashboard` and `raylift tunnel` need no open port",
            );
        }
    }
}

fn check_node(node: &Value, path: &str, found: &mut Normalized) {
    let (has, at) = (
        |key: &str| !node[key].is_null(),
        |key: &str| format!("{path}/{key}"),
    );
    if !has("InstanceType") && !has("LaunchTemplate") {
        let message = "a `node_config` needs an `InstanceType`, or a `LaunchTemplate` that has one";
        found.error(path, message, "");
    }
    for key in ["SubnetId", "SubnetIds", "SecurityGroupIds"] {
        if has(key) && has("NetworkInterfaces") {
            let message = format!("`{key}` cannot stand beside `NetworkInterfaces`");
            found.error(
                &at(key),
                message,
                "give each interface its `SubnetId` and `Groups`",
            );
        } else if node[key].as_array().is_some_and(Vec::is_empty) {
            let hint = "leave it out, and raylift chooses";
            found.error(&at(key), format!("`{key}` is empty"), hint);
        }
    }
    if has("SecurityGroups") {
        let message = "EC2 takes no names of security groups together with a subnet";
        found.error(&at("SecurityGroups"), message, "use `SecurityGroupIds`");
    }
    for key in ["MinCount", "MaxCount", "ClientToken", "DryRun"] {
        if has(key) {
            found.warning(&at(key), format!("`{key}` is ignored"), "raylift sets it");
        }
    }
    if text(&node["UserData"]).len() > MAX_USER_DATA_BYTES {
        found.error(
            &at("UserData"),
            "`UserData` is larger than EC2's limit of 16 KiB",
            "",
        );
    }
    let specifications = items(&node["TagSpecifications"]).iter().enumerate();
    for (index, specification) in specifications.filter(|(_, it)| it["ResourceType"] == "instance")
    {
        for key in items(&specification["Tags"])
            .iter()
            .map(|tag| text(&tag["Key"]))
        {
            let reserved = [tag::CLUSTER, tag::KIND, tag::NODE_TYPE, tag::STATUS];
            if key.starts_with("raylift-") || reserved.contains(&key) {
                let message = format!("raylift finds its instances by the tag `{key}`");
                found.error(
                    &at(&format!("TagSpecifications/{index}")),
                    message,
                    "use another key",
                );
            }
        }
    }
}

fn check_logins(cluster: &Cluster<Aws>, name: &str, path: &str, found: &mut Normalized) {
    let node = &cluster.node_types[name].node_config;
    let installs_key = ["KeyName", "UserData", "LaunchTemplate"].map(|key| node.get(key));
    if prepare::has_own_key(cluster) && installs_key.iter().all(Option::is_none) {
        found.warning(
            path,
            format!("nothing puts the key of `auth.ssh_private_key` on the instances of `{name}`"),
            "add the name of its key pair as `KeyName`",
        );
    }
    let head = cluster.node_types.get(cluster.head_node_type());
    let has_shared_role = head.is_some_and(|head| {
        ["IamInstanceProfile", "LaunchTemplate"]
            .iter()
            .all(|key| head.node_config.get(key).is_none())
    });
    let profile = &node["IamInstanceProfile"];
    let profile = profile["Name"]
        .as_str()
        .or(text(&profile["Arn"]).rsplit('/').next());
    if let Some(profile) = profile.filter(|name| !["", HEAD_ROLE, WORKER_ROLE].contains(name))
        && has_shared_role
    {
        found.warning(
            &format!("{path}/IamInstanceProfile"),
            format!("the autoscaler can launch these workers only if the role `{HEAD_ROLE}` may pass the role of `{profile}`"),
            &format!("grant it `iam:PassRole`, or use the profile `{HEAD_ROLE}`, which has access to S3"),
        );
    }
}
