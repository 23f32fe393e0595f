//! The roles that all of an account's clusters share. Ray's own role is never touched.

use raylift_sdk::json::{items, text};
use raylift_sdk::{ErrorKind, Result, tag};
use serde_json::{Value, json};

use super::{Identity, Preparation};
use crate::api::{Api, Failure, IAM, Tolerate};
use crate::cloudwatch;

/// Each has an instance profile of the same name.
pub(crate) const HEAD_ROLE: &str = "raylift-v1";
/// Only for Systems Manager and the CloudWatch agent. Otherwise a worker has no role, as in Ray.
pub(crate) const WORKER_ROLE: &str = "raylift-worker-v1";

type Policy = (&'static str, Vec<Value>);

fn allow(actions: &str, resources: impl Into<Value>) -> Value {
    let actions: Vec<_> = actions.split_whitespace().collect();
    json!({"Effect": "Allow", "Action": actions, "Resource": resources.into()})
}

fn when(mut statement: Value, condition: Value) -> Value {
    statement["Condition"] = condition;
    statement
}

/// The condition that the request or the resource has raylift's tag.
fn is_tagged(prefix: &str) -> Value {
    json!({"Null": {format!("{prefix}/{}", tag::CLUSTER_ID): "false"}})
}

fn autoscaler_policy(
    Identity {
        partition,
        account_id,
        ..
    }: &Identity,
) -> Policy {
    let instances = format!("arn:{partition}:ec2:*:*:instance/*");
    let roles = [HEAD_ROLE, WORKER_ROLE]
        .map(|name| format!("arn:{partition}:iam::{account_id}:role/{name}"));
    let changes = "ec2:CreateTags ec2:StartInstances ec2:StopInstances ec2:TerminateInstances ec2:CancelSpotInstanceRequests";
    let statements = vec![
        allow(
            "ec2:DescribeInstances ec2:DescribeSpotInstanceRequests ec2:DescribeSecurityGroups ec2:DescribeVolumes",
            "*",
        ),
        when(
            allow("ec2:RunInstances", instances.as_str()),
            is_tagged("aws:RequestTag"),
        ),
        // The image, subnet, volumes and so on that a launch uses.
        json!({"Effect": "Allow", "Action": "ec2:RunInstances", "NotResource": instances}),
        when(
            allow("ec2:CreateTags", "*"),
            json!({"StringEquals": {"ec2:CreateAction": "RunInstances"}}),
        ),
        when(allow(changes, "*"), is_tagged("aws:ResourceTag")),
        allow("iam:PassRole", roles.to_vec()),
        when(
            allow("iam:CreateServiceLinkedRole", "*"),
            json!({"StringEquals": {"iam:AWSServiceName": "spot.amazonaws.com"}}),
        ),
    ];
    ("autoscaler", statements)
}

/// What `AmazonS3FullAccess` gives the head in Ray.
fn s3_policy() -> Policy {
    ("s3", vec![allow("s3:* s3-object-lambda:*", "*")])
}

fn systems_manager_policy() -> Policy {
    let actions = "ssm:UpdateInstanceInformation ssm:GetDocument ssm:ListInstanceAssociations ssmmessages:* ec2messages:*";
    ("systems-manager", vec![allow(actions, "*")])
}

fn parameters(partition: &str) -> String {
    format!("arn:{partition}:ssm:*:*:parameter/AmazonCloudWatch-*")
}

fn agent_policy(partition: &str) -> Policy {
    let actions = "cloudwatch:PutMetricData ec2:DescribeTags ec2:DescribeVolumes logs:CreateLogGroup logs:CreateLogStream \
                   logs:DescribeLogGroups logs:DescribeLogStreams logs:PutLogEvents logs:PutRetentionPolicy";
    let statements = vec![
        allow(actions, "*"),
        allow("ssm:GetParameter", parameters(partition)),
    ];
    ("cloudwatch-agent", statements)
}

/// For the autoscaler, which sets CloudWatch up for the workers that it launches.
fn cloudwatch_policy(partition: &str) -> Policy {
    let statements = vec![
        allow(
            "cloudwatch:PutMetricAlarm cloudwatch:DeleteAlarms ssm:GetCommandInvocation",
            "*",
        ),
        allow("ssm:GetParameter", parameters(partition)),
        allow(
            "ssm:SendCommand",
            format!("arn:{partition}:ssm:*:*:document/AmazonCloudWatch-ManageAgent"),
        ),
        when(
            allow(
                "ssm:SendCommand",
                format!("arn:{partition}:ec2:*:*:instance/*"),
            ),
            is_tagged("aws:ResourceTag"),
        ),
    ];
    ("cloudwatch", statements)
}

fn document(statements: Vec<Value>) -> String {
    json!({"Version": "2012-10-17", "Statement": statements}).to_string()
}

impl Preparation<'_> {
    pub(super) fn make_roles(&mut self) -> Result<()> {
        let (cluster, partition) = (self.cluster, &self.identity.partition);
        let has_agent = cloudwatch::has_agent(cluster);
        let uses_sessions =
            text(&cluster.config["auth"]["ssh_proxy_command"]).contains("start-session");
        let mut of_all = Vec::new();
        of_all.extend((has_agent || uses_sessions).then(systems_manager_policy));
        of_all.extend(has_agent.then(|| agent_policy(partition)));
        let mut of_head = [
            vec![autoscaler_policy(&self.identity), s3_policy()],
            of_all.clone(),
        ]
        .concat();
        of_head.extend(cloudwatch::is_used(cluster).then(|| cloudwatch_policy(partition)));

        let profile = |name: &str| &self.nodes[name]["IamInstanceProfile"];
        let head = Some(cluster.head_node_type()).filter(|name| self.nodes.contains_key(name));
        let head_needs_one = head.is_some_and(|name| profile(name).is_null());
        let is_named = self
            .nodes
            .keys()
            .any(|name| profile(name)["Name"] == HEAD_ROLE);
        let mut workers = cluster
            .node_types
            .iter()
            .filter(|(_, it)| it.max_workers > 0);
        let workers_need_one =
            !of_all.is_empty() && workers.any(|(name, _)| profile(name).is_null());

        if head_needs_one || is_named {
            self.make_role(HEAD_ROLE, of_head)?;
        }
        if workers_need_one {
            self.make_role(WORKER_ROLE, of_all)?;
        }
        self.data.head_profile = head_needs_one.then(|| HEAD_ROLE.to_owned());
        self.data.worker_profile = workers_need_one.then(|| WORKER_ROLE.to_owned());
        Ok(())
    }

    fn make_role(&mut self, name: &str, policies: Vec<Policy>) -> Result<()> {
        self.try_to_make_role(name, policies).map_err(|mut failure| {
            if failure.is_forbidden() {
                failure.error.hint = Some(format!(
                    "have an administrator run this once to create `{name}`, or name a profile of your own in `IamInstanceProfile`"
                ));
            } else if failure.code == "NoSuchEntity" {
                // IAM does not show a new role everywhere at once.
                failure.error.kind = ErrorKind::Transient;
            }
            failure.error
        })
    }

    /// A policy that the role has is left as it is, since an administrator may have narrowed it.
    fn try_to_make_role(&mut self, name: &str, mut policies: Vec<Policy>) -> Result<(), Failure> {
        let api = Api::of(self.cluster);
        let send = |action, input| api.send(IAM.call(action, input));
        let profile = send("GetInstanceProfile", json!({"InstanceProfileName": name}));
        // Someone who may not read IAM may still launch with a role that an administrator has made.
        let Some(profile) = profile.tolerate(&["NoSuchEntity"]).if_permitted()? else {
            return Ok(());
        };
        if let Some(role) = items(&profile.unwrap_or_default()["InstanceProfile"]["Roles"]).first()
        {
            let listed =
                send("ListRolePolicies", json!({"RoleName": role["RoleName"]})).if_permitted()?;
            // The role of another name is someone else's design.
            let Some(listed) = listed.filter(|_| role["RoleName"] == name) else {
                return Ok(());
            };
            // An administrator may have taken out the access to S3.
            policies.retain(|(policy, _)| {
                *policy != "s3" && !items(&listed["PolicyNames"]).contains(&json!(policy))
            });
            policies.retain(|(policy, _)| {
                self.changes
                    .add(format!("add the policy `{policy}` to the role `{name}`"))
            });
            return put_policies(api, name, policies);
        }
        let names: Vec<_> = policies.iter().map(|(policy, _)| *policy).collect();
        let names = names.join("`, `");
        if !self.changes.add(format!(
            "create the role and instance profile `{name}`, with the policies `{names}`"
        )) {
            return Ok(());
        }
        let domain = if self.identity.partition == "aws-cn" {
            ".cn"
        } else {
            ""
        };
        let trusted = json!({"Service": format!("ec2.amazonaws.com{domain}")});
        let trust = document(vec![
            json!({"Effect": "Allow", "Principal": trusted, "Action": "sts:AssumeRole"}),
        ]);
        let exists = ["EntityAlreadyExists"];
        send(
            "CreateRole",
            json!({"RoleName": name, "AssumeRolePolicyDocument": trust}),
        )
        .tolerate(&exists)?;
        put_policies(api, name, policies)?;
        send(
            "CreateInstanceProfile",
            json!({"InstanceProfileName": name}),
        )
        .tolerate(&exists)?;
        // Last, since it marks the role as complete. A profile's limit is one role.
        let both = json!({"InstanceProfileName": name, "RoleName": name});
        send("AddRoleToInstanceProfile", both)
            .tolerate(&["LimitExceeded"])
            .map(drop)
    }
}

fn put_policies(api: Api, role: &str, policies: Vec<Policy>) -> Result<(), Failure> {
    policies.into_iter().try_for_each(|(name, statements)| {
        let input =
            json!({"RoleName": role, "PolicyName": name, "PolicyDocument": document(statements)});
        api.send(IAM.call("PutRolePolicy", input)).map(drop)
    })
}
