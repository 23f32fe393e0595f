//! The public AWS files, beside what Ray makes of them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use raylift_core::config::Config;
use raylift_rig::{Aws, Hosts, User, test, until};
use serde_json::{Value, json};

use super::{SLOW, add_nat, add_subnet, default_vpc, inputs, person, text};
use crate::oracles::{corpus, outline};

/// Those that Ray accepts.
fn files() -> Option<Vec<(PathBuf, Value)>> {
    let mut files = corpus()?;
    files.retain(|(_, expected)| expected["provider_type"] == "aws");
    assert!(files.len() >= 11);
    Some(files)
}

fn merged(user: &User, path: &std::path::Path) -> Value {
    let outcome = user.run_args(&["validate", "--json", path.to_str().unwrap()]);
    outcome.ok().json()["config"].take()
}

#[test]
fn the_corpus_files_merge_and_hash_as_in_ray() {
    let (Some(files), user) = (files(), crate::user()) else {
        return;
    };
    for (path, mut expected) in files {
        let mut found = outline(&Config::try_from(merged(&user, &path)).unwrap());
        // Ray's defaults also install boto3, and look for a conda environment of its old image.
        for outline in [&mut found, &mut expected] {
            outline
                .as_object_mut()
                .unwrap()
                .retain(|key, _| !key.ends_with("_setup_commands"));
        }
        assert_eq!(found, expected, "{path:?}");
    }
}

fn texts_in<'a>(value: &'a Value, found: &mut BTreeSet<&'a str>) {
    match value {
        Value::String(text) => drop(found.insert(text)),
        Value::Array(items) => items.iter().for_each(|item| texts_in(item, found)),
        Value::Object(members) => members.values().for_each(|member| texts_in(member, found)),
        _ => {}
    }
}

/// Makes what the node types name: images, subnets, groups, profiles and templates.
fn furnish(aws: &Aws, cluster: &Value, made: &mut BTreeSet<String>) {
    let region = text(&cluster["provider"]["region"]);
    aws.set(json!({"region": region}));
    let mut names = BTreeSet::new();
    texts_in(&cluster["available_node_types"], &mut names);
    let rename = |kind: &str, old: &Value, new: &str| {
        aws.ask("rename", json!({"kind": kind, "old": old, "new": new}))
    };
    for name in names {
        if !made.insert(format!("{region} {name}")) {
            continue;
        }
        if name.starts_with("ami-") {
            let is_arm = cluster.to_string().contains("m7g");
            let device = if cluster.to_string().contains("/dev/xvda") {
                "/dev/xvda"
            } else {
                "/dev/sda1"
            };
            aws.ask(
                "add_image",
                json!({"image": name, "is_arm": is_arm, "device": device}),
            );
        } else if name.starts_with("subnet-") {
            let subnet = add_subnet(
                aws,
                &format!("{region}a"),
                made.iter().filter(|it| it.contains("subnet-")).count(),
            );
            rename("subnet", &json!(subnet), name);
            let is_public = cluster["provider"]["use_internal_ips"] != true;
            aws.call(
                "ec2",
                "ModifySubnetAttribute",
                json!({"SubnetId": name, "MapPublicIpOnLaunch": {"Value": is_public}}),
            );
        } else if name.starts_with("sg-") {
            let group = json!({"GroupName": format!("for {name}"), "Description": name, "VpcId": default_vpc(aws)});
            rename(
                "group",
                &aws.call("ec2", "CreateSecurityGroup", group)["GroupId"],
                name,
            );
        } else if name.starts_with("lt-") || name.ends_with("LaunchTemplate") {
            let data = json!({
                "InstanceType": "c5.large",
                "BlockDeviceMappings": [{"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 300, "Encrypted": false}}],
                "TagSpecifications": [{"ResourceType": "instance", "Tags": [{"Key": "team", "Value": "vision"}]}],
            });
            let template = json!({"LaunchTemplateName": name, "LaunchTemplateData": data});
            let made = aws.call("ec2", "CreateLaunchTemplate", template.clone());
            aws.call("ec2", "CreateLaunchTemplateVersion", template);
            if name.starts_with("lt-") {
                rename(
                    "template",
                    &made["LaunchTemplate"]["LaunchTemplateId"],
                    name,
                );
            }
        } else if name.contains("ray-autoscaler-") || name.contains(":instance-profile/") {
            aws.try_call(
                "iam",
                "CreateInstanceProfile",
                json!({"InstanceProfileName": name.rsplit('/').next()}),
            );
        }
    }
    if cluster["provider"]["use_internal_ips"] == true && made.insert(format!("{region} NAT")) {
        let subnets = aws.call("ec2", "DescribeSubnets", json!({}));
        for subnet in subnets["Subnets"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| it["DefaultForAz"] == true)
        {
            add_nat(aws, &text(&subnet["SubnetId"]));
        }
    }
}

/// Takes out of a request what `docs/reference/providers/aws.md` lists as different. `node` is the file's `node_config`.
fn without_differences(mut input: Value, node: &Value, has_own_key: bool) -> Value {
    let mut remove = |key: &str| {
        input
            .as_object_mut()
            .unwrap()
            .shift_remove(key)
            .unwrap_or_default()
    };
    remove("ClientToken");
    for key in ["MetadataOptions", "IamInstanceProfile", "UserData"] {
        if node.get(key).is_none() {
            remove(key);
        }
    }
    if !node["ImageId"]
        .as_str()
        .is_some_and(|id| id.starts_with("ami-"))
    {
        remove("ImageId");
    }
    if !has_own_key {
        remove("KeyName");
    }
    if node.get("SubnetId").is_some() {
        remove("SubnetId");
    }
    if node.get("NetworkInterfaces").is_none()
        && let Value::Array(mut interfaces) = remove("NetworkInterfaces")
    {
        assert_eq!(interfaces[0]["AssociatePublicIpAddress"], false);
        (input["SubnetId"], input["SecurityGroupIds"]) = (
            interfaces[0]["SubnetId"].take(),
            interfaces[0]["Groups"].take(),
        );
    }
    if node["LaunchTemplate"]["Version"] == "$Latest" {
        input["LaunchTemplate"]["Version"].take();
    }
    if node
        .get("BlockDeviceMappings")
        .or(node.get("LaunchTemplate"))
        .is_none()
    {
        input
            .as_object_mut()
            .unwrap()
            .shift_remove("BlockDeviceMappings");
    } else {
        let root = input["BlockDeviceMappings"][0]["Ebs"]
            .as_object_mut()
            .unwrap();
        root.retain(|key, value| {
            !["Encrypted", "DeleteOnTermination"].contains(&key.as_str()) || *value != true
        });
    }
    let tags = input["TagSpecifications"][0]["Tags"]
        .as_array_mut()
        .unwrap();
    let is_launchers = |key: &str| {
        key.starts_with("raylift-")
            || ["Name", "ray-node-status", "ray-launch-config"].contains(&key)
    };
    tags.retain(|tag| !is_launchers(&text(&tag["Key"])));
    tags.sort_by_key(|tag| text(&tag["Key"]));
    input
}

fn by_node_type(log: &[Value], cluster: &Value) -> BTreeMap<String, Value> {
    let entry = |input: Value| {
        let mut tags = input["TagSpecifications"][0]["Tags"]
            .as_array()
            .unwrap()
            .iter();
        let name = text(&tags.find(|tag| tag["Key"] == "ray-user-node-type").unwrap()["Value"]);
        let node = &cluster["available_node_types"][&name]["node_config"];
        (
            name,
            without_differences(
                input,
                node,
                cluster["auth"].get("ssh_private_key").is_some(),
            ),
        )
    };
    inputs(log, "RunInstances").into_iter().map(entry).collect()
}

#[test]
fn the_launch_requests_and_resources_are_those_of_rays_provider() {
    test(SLOW, || {
        let Some(files) = files() else { return };
        let aws = Aws::start_with(Hosts::start(0), &["policies"]);
        let (mut user, mut made) = (person(&aws, "ann", &json!({})), BTreeSet::new());
        aws.equip_ray(&mut user);
        aws.set(json!({"keeps_addresses": false}));
        for (number, (path, _)) in files.iter().enumerate() {
            // Its provider and nodes are as the file has them, with one worker of each type.
            let (file, mut cluster) = (merged(&user, path), Aws::cluster(&format!("c{number}"), 9));
            for key in ["provider", "available_node_types", "head_node_type"] {
                // AWS has retired that instance type, so Ray fails on it too.
                let current = file[key].to_string().replace("g3.4xlarge", "g4dn.4xlarge");
                cluster[key] = serde_json::from_str(&current).unwrap();
            }
            // No file has Neuron.
            for name in ["inf2.xlarge", "trn1.32xlarge"]
                .iter()
                .filter(|_| path.ends_with("ray-aws-defaults.yaml"))
            {
                cluster["available_node_types"][name] =
                    json!({"node_config": {"InstanceType": name}, "resources": {}});
            }
            cluster["auth"]["ssh_user"] = file["auth"]["ssh_user"].clone();
            if file["auth"].get("ssh_private_key").is_some() {
                cluster["auth"]["ssh_private_key"] = json!(Hosts::KEY);
            }
            for (name, node_type) in cluster["available_node_types"].as_object_mut().unwrap() {
                let count = json!(u8::from(file["head_node_type"] != *name));
                (node_type["min_workers"], node_type["max_workers"]) = (count.clone(), count);
            }
            for (kind, part) in file["provider"]["cloudwatch"]
                .as_object()
                .into_iter()
                .flatten()
            {
                user.write(
                    &text(&part["config"]),
                    if kind == "agent" { "{}" } else { "[]" },
                );
            }
            user.describe(&cluster);
            furnish(&aws, &cluster, &mut made);

            let resources = user.sh("python $PYTHONPATH/launch.py 1 c.yaml").ok().stdout;
            let resources: Value = serde_json::from_str(resources.lines().last().unwrap()).unwrap();
            let rays = by_node_type(&aws.take_log(), &cluster);
            assert_eq!(rays.len(), resources.as_object().unwrap().len());
            aws.ask("clear_instances", json!({}));
            let (mut up, mut log) = (user.spawn("up c.yaml -y"), Vec::new());
            until("it has asked for each type", || {
                log.extend(aws.take_log());
                by_node_type(&log, &cluster).len() == rays.len() || up.try_wait().unwrap().is_some()
            });
            up.kill().unwrap();
            let said = raylift_rig::Outcome::from(up.wait_with_output().unwrap()).stderr;
            assert_eq!(by_node_type(&log, &cluster), rays, "{path:?}: {said}");

            let newest = user
                .sh("cat \"$(ls -t raylift/cache/configs/* | head -n 1)\"")
                .ok()
                .json();
            for (name, expected) in resources.as_object().unwrap() {
                let mut found = newest["prepared"]["node_types"][name]["resources"].clone();
                let typed = cluster["available_node_types"][name]["resources"]
                    .as_object()
                    .unwrap();
                found.as_object_mut().unwrap().extend(typed.clone());
                assert_eq!(&found, expected, "{path:?}");
            }
        }
    });
}
