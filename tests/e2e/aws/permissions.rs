//! What a user and the shared role may do, and what `doctor` says about it.

use std::collections::BTreeSet;

use raylift_rig::{Aws, User, test};
use serde_json::{Value, json};

use super::{
    QUICK, add_internet_gateway, default_vpc, down_leaves_nothing, each, from_manual, node_config,
    start, text, writes,
};

/// The manual's policy, without the statements of these names.
fn policy_without(names: &[&str]) -> Value {
    let mut policy: Value = serde_json::from_str(&from_manual("json", "Statement")).unwrap();
    let statements = policy["Statement"].as_array_mut().unwrap();
    statements.retain(|statement| !names.iter().any(|name| statement["Sid"] == *name));
    policy
}

fn person_with(aws: &Aws, name: &str, policy: &Value, cluster: &Value) -> User {
    let mut user = crate::user();
    aws.log_in(&mut user, name, policy);
    user.describe(cluster);
    user
}

#[test]
fn the_manuals_policy_is_enough_and_all_of_it_is_used() {
    test(QUICK, || {
        let (aws, mut cluster, policy) = (Aws::start(2), Aws::cluster("c", 1), policy_without(&[]));
        add_internet_gateway(&aws);
        let user = person_with(&aws, "ann", &policy, &cluster);
        user.run("doctor c.yaml").ok();
        let mut spot = cluster.clone();
        super::make_spot(&mut spot);
        user.write("spot.yaml", spot.to_string());
        user.run("up spot.yaml --dry-run").ok();
        user.up();
        let office = json!({"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": "10.88.0.0/24"}]});
        cluster["provider"]["security_group"] = json!({"IpPermissions": [office]});
        user.describe(&cluster);
        user.up();
        user.run("stop c -y").ok();
        user.run("start c -y").ok();
        down_leaves_nothing(&aws, &user);

        let log = aws.take_log();
        assert_eq!(log.iter().find(|call| call["status"] == 403), None);
        let actions = |list: &Value| {
            list.as_array()
                .into_iter()
                .flatten()
                .map(text)
                .collect::<Vec<_>>()
        };
        let used: BTreeSet<_> = log
            .iter()
            .flat_map(|call| actions(&call["needed"]))
            .collect();
        let statements = policy["Statement"].as_array().unwrap().iter();
        let granted: BTreeSet<_> = statements
            .flat_map(|statement| actions(&statement["Action"]))
            .collect();
        // moto has neither the requests behind spot instances nor the role that they need.
        let unused: Vec<_> = granted.difference(&used).collect();
        assert_eq!(
            unused,
            [
                "ec2:DescribeSpotInstanceRequests",
                "iam:CreateServiceLinkedRole"
            ]
        );

        // Now that the role exists, nobody needs to read or change IAM.
        let colleague = person_with(&aws, "bob", &policy_without(&["CreateTheRole"]), &cluster);
        colleague.run("up c.yaml -y --min-workers 0").ok();
    });
}

#[test]
fn the_shared_role_changes_only_instances_that_raylift_made() {
    test(QUICK, || {
        let (aws, user, _) = start(1, 0);
        user.up();
        let own = each(&aws, "id").remove(0);
        let mut launch = json!({"ImageId": "ami-12345678", "MinCount": 1, "MaxCount": 1});
        let other =
            text(&aws.call("ec2", "RunInstances", launch.clone())["Instances"][0]["InstanceId"]);
        aws.call(
            "iam",
            "CreateRole",
            json!({"RoleName": "admin", "AssumeRolePolicyDocument": "{}"}),
        );
        aws.call(
            "iam",
            "CreateInstanceProfile",
            json!({"InstanceProfileName": "admin"}),
        );
        aws.call(
            "iam",
            "AddRoleToInstanceProfile",
            json!({"InstanceProfileName": "admin", "RoleName": "admin"}),
        );

        let may = |service: &str, action: &str, given: &Value| {
            aws.ask(
                "role_may",
                json!({"role": "raylift-v1", "service": service, "action": action, "given": given}),
            ) == true
        };
        let mark = json!([{"Key": "raylift-cluster-id", "Value": "x"}]);
        for (id, allowed) in [(&own, true), (&other, false)] {
            for action in ["TerminateInstances", "StopInstances", "StartInstances"] {
                assert_eq!(
                    may("ec2", action, &json!({"InstanceIds": [id]})),
                    allowed,
                    "{action}"
                );
            }
            assert_eq!(
                may(
                    "ec2",
                    "CreateTags",
                    &json!({"Resources": [id], "Tags": mark})
                ),
                allowed
            );
        }
        assert!(!may("ec2", "RunInstances", &launch));
        launch["TagSpecifications"] = json!([{"ResourceType": "instance", "Tags": mark}]);
        assert!(may("ec2", "RunInstances", &launch));
        launch["IamInstanceProfile"] = json!({"Name": "admin"});
        assert!(!may("ec2", "RunInstances", &launch));
        assert!(may("s3", "PutObject", &json!({})) && !may("ec2", "CreateVpc", &json!({})));
        let roles = aws.call("iam", "ListRoles", json!({}))["Roles"].to_string();
        assert!(!roles.contains("ray-autoscaler"), "{roles}");
    });
}

#[test]
fn doctor_finds_what_is_missing_and_a_user_may_bring_a_role() {
    test(QUICK, || {
        let (aws, mut cluster) = (Aws::start(1), Aws::cluster("c", 0));
        let group =
            json!({"GroupName": "closed", "Description": "closed", "VpcId": default_vpc(&aws)});
        let group = text(&aws.call("ec2", "CreateSecurityGroup", group)["GroupId"]);
        *node_config(&mut cluster, "vm") =
            json!({"InstanceType": "g4dn.xlarge", "SecurityGroupIds": [group]});
        aws.set(json!({"vcpu_quotas": {"L-DB2E81BA": 0}}));
        let user = person_with(&aws, "ann", &policy_without(&["Launch"]), &cluster);
        user.run("doctor c.yaml")
            .exits(1)
            .says("arn:aws:iam::123456789012:user/ann")
            .says("base-oss-nvidia-driver-gpu-ubuntu-24.04")
            .says("not authorized to perform: ec2:RunInstances")
            .never_says("Encoded authorization")
            .says("has no route to an internet gateway")
            .says(&format!("no rule of `{group}` lets you reach port 22"))
            .says("`Running On-Demand G and VT instances` allows 0 vCPUs, and this cluster needs 0 to 12")
            .says("--quota-code L-DB2E81BA");
        aws.ask("add_image", json!({"image": "ami-0a", "is_arm": true}));
        for (image, problem) in [
            ("ami-0a", "is for arm64"),
            ("ami-0b", "is not in us-west-2"),
        ] {
            node_config(&mut cluster, "vm")["ImageId"] = json!(image);
            user.describe(&cluster);
            user.run("doctor c.yaml").exits(1).says(problem);
        }
        assert_eq!(writes(&aws), [""; 0]);

        let (mut cluster, mut policy) = (Aws::cluster("c", 0), policy_without(&["CreateTheRole"]));
        let more = json!({"Effect": "Allow", "Action": ["iam:GetInstanceProfile", "iam:PassRole"], "Resource": "*"});
        policy["Statement"].as_array_mut().unwrap().push(more);
        let user = person_with(&aws, "bob", &policy, &cluster);
        user.run("up c.yaml -y")
            .exits(1)
            .says("iam:CreateRole")
            .says("a profile of your own in `IamInstanceProfile`");
        aws.call(
            "iam",
            "CreateInstanceProfile",
            json!({"InstanceProfileName": "ours"}),
        );
        node_config(&mut cluster, "head")["IamInstanceProfile"] = json!({"Name": "ours"});
        user.describe(&cluster);
        aws.take_log();
        assert_eq!(user.up(), "create head");
        assert!(aws.take_log().iter().all(|call| call["service"] != "iam"));
    });
}
