//! Subnets, security rules, and private clusters.

use raylift_rig::{Aws, test};
use serde_json::{Value, json};

use super::{
    QUICK, add_internet_gateway, add_nat, add_subnet, down_leaves_nothing, each, from_manual,
    groups, inputs, node_config, start, writes,
};

/// Each inbound rule for addresses, as its first port and its range.
fn open_ports(aws: &Aws) -> Vec<String> {
    let mut open = Vec::new();
    for rule in groups(aws)[0]["IpPermissions"].as_array().unwrap() {
        let ranges = rule["IpRanges"].as_array().unwrap().iter();
        open.extend(
            ranges
                .map(|range| format!("{} {}", rule["FromPort"], range["CidrIp"].as_str().unwrap())),
        );
    }
    open.sort();
    open
}

fn rule(port: u16, range: &str) -> Value {
    json!({"IpProtocol": "TCP", "FromPort": port, "ToPort": port, "IpRanges": [{"CidrIp": range, "Description": "ours"}]})
}

#[test]
fn edited_rules_are_applied_and_taken_back_and_one_added_by_hand_stays() {
    test(QUICK, || {
        let (aws, user, plain) = start(1, 0);
        user.up();
        let by_hand = json!({"GroupId": groups(&aws)[0]["GroupId"], "IpPermissions": [rule(443, "198.51.100.0/24")]});
        aws.call("ec2", "AuthorizeSecurityGroupIngress", by_hand);

        let mut edited = plain.clone();
        edited["provider"]["security_group"] =
            json!({"IpPermissions": [rule(8265, "0.0.0.0/0"), rule(22, "203.0.113.7/32")]});
        user.describe(&edited);
        user.run("up c.yaml -y")
            .ok()
            .says("opens Ray's port 8265 to the whole internet");
        assert_eq!(
            open_ports(&aws),
            ["22 203.0.113.7/32", "443 198.51.100.0/24", "8265 0.0.0.0/0"]
        );

        // The first file's result is still in the config cache.
        user.describe(&plain);
        user.run("up c.yaml -y")
            .ok()
            .says("no longer allow tcp port 8265");
        assert_eq!(open_ports(&aws), ["22 0.0.0.0/0", "443 198.51.100.0/24"]);

        edited["provider"]["security_group"] = json!({"GroupName": "other"});
        user.describe(&edited);
        user.run("up c.yaml -y")
            .exits(2)
            .says("keep `GroupName: ray-autoscaler-c`");
        assert_eq!(aws.made(), 1);
    });
}

/// Connects to the instance that it is asked for, as Systems Manager would.
const AWS_CLI: &str = r#"#!/bin/bash
[[ $* =~ ^ssm\ start-session\ .*--target\ (i-[0-9a-f]+)\ --document-name\ AWS-StartSSHSession\ --parameters\ portNumber=22$ ]] || exit 1
echo "${BASH_REMATCH[1]}" >>~/targets
until address=$(cat ~/addresses/"${BASH_REMATCH[1]}" 2>/dev/null); do sleep 0.1; done
exec 3<>"/dev/tcp/$address/22"
cat <&3 &
cat >&3
kill $!
"#;

#[test]
fn a_private_cluster_needs_a_way_out_gets_no_public_address_and_is_reached_through_ssm() {
    test(QUICK, || {
        let (aws, mut user, mut cluster) = start(2, 1);
        add_internet_gateway(&aws);
        cluster["provider"]["use_internal_ips"] = json!(true);
        let example =
            raylift_core::yaml::documents(from_manual("yaml", "start-session").as_bytes());
        cluster["auth"] = example.unwrap()[0]["auth"].take();
        cluster["auth"]["ssh_user"] = json!("rig");
        user.describe(&cluster);
        user.run("up c.yaml -y")
            .exits(2)
            .says("neither a NAT gateway nor a VPC endpoint");
        assert_eq!(writes(&aws), [""; 0]);
        assert_eq!(user.status("c.yaml")["state"], "absent");

        // It would give public addresses, were they not declined.
        let subnet = add_subnet(&aws, "us-west-2b", 0);
        aws.call(
            "ec2",
            "ModifySubnetAttribute",
            json!({"SubnetId": subnet, "MapPublicIpOnLaunch": {"Value": true}}),
        );
        add_nat(&aws, &subnet);
        user.write("bin/aws", AWS_CLI);
        user.sh("chmod +x bin/aws").ok();
        user.variables[0].1 = format!("{}:{}", user.path("bin").display(), user.variables[0].1);
        let mut up = user.spawn("up c.yaml -y");
        raylift_rig::until("the launch has ended", || {
            for instance in aws.instances() {
                let path = format!("addresses/{}", instance["id"].as_str().unwrap());
                if !user.path(&path).exists() {
                    user.write(&path, instance["ip"].as_str().unwrap());
                }
            }
            up.try_wait().unwrap().is_some()
        });
        raylift_rig::Outcome::from(up.wait_with_output().unwrap()).ok();
        each(&aws, "id")
            .iter()
            .for_each(|id| drop(user.sh("cat targets").says(id)));
        assert_eq!(
            (each(&aws, "zone"), each(&aws, "public_ip")),
            (vec!["us-west-2b".into(); 2], vec!["null".into(); 2])
        );
        assert_eq!(
            open_ports(&aws),
            [
                "22 10.0.0.0/8",
                "22 100.64.0.0/10",
                "22 172.16.0.0/12",
                "22 192.168.0.0/16"
            ]
        );
        for role in ["raylift-v1", "raylift-worker-v1"] {
            aws.call(
                "iam",
                "GetRolePolicy",
                json!({"RoleName": role, "PolicyName": "systems-manager"}),
            );
        }

        aws.take_log();
        node_config(&mut cluster, "vm")["NetworkInterfaces"] =
            json!([{"AssociatePublicIpAddress": true, "InterfaceType": "efa"}]);
        cluster["auth"] = json!({"ssh_user": "rig"});
        user.describe(&cluster);
        user.run("up c.yaml -y")
            .ok()
            .says("allow all traffic to the group itself");
        let launched = &inputs(&aws.take_log(), "RunInstances")[0]["NetworkInterfaces"][0];
        assert_eq!(launched["Groups"], json!([groups(&aws)[0]["GroupId"]]));
        assert_ne!(each(&aws, "public_ip")[1], "null");
        down_leaves_nothing(&aws, &user);
    });
}
