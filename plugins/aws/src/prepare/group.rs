//! The security group of the node types that name none.

use std::collections::BTreeSet;

use ipnet::IpNet;
use raylift_sdk::json::{items, text};
use raylift_sdk::{Error, ErrorKind, Result, tag};
use serde_json::{Value, json};

use super::network::{Network, groups_of, is_efa};
use super::{Preparation, ssh_port};
use crate::api::{Api, EC2, Failure, Tolerate, filter, tag_list, tag_of};
use crate::config::invalid;
use crate::rules::{self, EVERYONE, Group, ITSELF, MADE, Maker, Rule};

/// Where a VPN, a bastion or a peered network may come from.
const PRIVATE_RANGES: [&str; 4] = [
    "10.0.0.0/8",
    "172.16.0.0/12",
    "192.168.0.0/16",
    "100.64.0.0/10",
];
const RAYS_DESCRIPTION: &str = "Auto-created security group for Ray workers";

fn needs_group(node: &Value) -> bool {
    let lacks_one = |it: &Value| it.get("Groups").or(it.get("NetworkInterfaceId")).is_none();
    let interfaces = items(&node["NetworkInterfaces"]);
    node.get("SecurityGroupIds").is_none()
        && (interfaces.is_empty() || interfaces.iter().any(lacks_one))
}

pub(crate) fn creation(group: &Group, vpc: &str) -> Value {
    let tags = tag_list([
        (MADE, "yes"),
        (tag::CLUSTER, &group.cluster),
        ("ray-autoscaler", "true"),
    ]);
    json!({
        "GroupName": group.name,
        "GroupDescription": "The nodes of a Ray cluster, made by raylift",
        "VpcId": vpc,
        "TagSpecifications": [{"ResourceType": "security-group", "Tags": tags}],
    })
}

/// EC2 does not show a new group everywhere at once, so the host tries again.
fn retry_if_unseen(failure: Failure) -> Error {
    match failure.code.as_str() {
        "InvalidGroup.Duplicate" | "InvalidGroup.NotFound" => Error {
            kind: ErrorKind::Transient,
            ..failure.error
        },
        _ => failure.error,
    }
}

impl Preparation<'_> {
    /// The group that is wanted, and its VPC.
    pub(super) fn plan_group(&self, network: &Network) -> Result<Option<(Group, String)>> {
        let (cluster, port) = (self.cluster, ssh_port(self.cluster));
        let members: Vec<_> = self
            .nodes
            .iter()
            .filter(|(_, node)| needs_group(node))
            .collect();
        let places = members
            .iter()
            .flat_map(|(name, _)| &self.data.node_types[**name].places);
        let vpcs: BTreeSet<_> = places.map(|place| place.vpc.as_str()).collect();
        let vpc = match Vec::from_iter(vpcs)[..] {
            [] if cluster.provider.permissions().is_empty() => return Ok(None),
            [] => {
                self.api().warn("`IpPermissions` has no effect, since every node type names its own security groups");
                return Ok(None);
            }
            [vpc] => vpc,
            [one, other, ..] => {
                return Err(invalid(format!(
                    "the node types have subnets in both `{one}` and `{other}`"
                ))
                .hint("give each type `SecurityGroupIds` of its own VPC"));
            }
        };

        let others: BTreeSet<_> = self.nodes.values().flat_map(groups_of).collect();
        let mut internal: Vec<_> = [ITSELF]
            .into_iter()
            .chain(others)
            .map(Rule::all_traffic)
            .collect();
        if members
            .iter()
            .any(|(_, node)| items(&node["NetworkInterfaces"]).iter().any(is_efa))
        {
            internal.push(Rule::all_traffic(ITSELF).outbound());
        }
        let is_private = cluster.provider.use_internal_ips;
        let is_covered = |range: &str| {
            let within = |private: &str| {
                Some(
                    private
                        .parse::<IpNet>()
                        .ok()?
                        .contains(&range.parse::<IpNet>().ok()?),
                )
            };
            PRIVATE_RANGES
                .into_iter()
                .any(|private| within(private).unwrap_or(true))
        };
        let ssh = match is_private {
            true => PRIVATE_RANGES
                .into_iter()
                .chain(network.ranges_of(vpc).filter(|it| !is_covered(it)))
                .collect(),
            false => vec![EVERYONE],
        };
        let typed = cluster.provider.permissions().iter().map(Rule::from_file);
        let group = Group {
            id: String::new(),
            name: cluster.provider.group_name(&cluster.name),
            maker: Maker::Raylift,
            user: self.identity.user.clone(),
            cluster: cluster.name.clone(),
            is_private,
            ssh_port: port,
            typed: typed
                .collect::<Result<Vec<_>, _>>()
                .map_err(invalid)?
                .concat(),
            internal,
            ssh: ssh
                .into_iter()
                .map(|range| Rule::ssh(port, range))
                .collect(),
        };
        self.check_not_renamed(&group.name)?;
        Ok(Some((group, vpc.to_owned())))
    }

    /// New nodes in another group could not reach the old ones.
    fn check_not_renamed(&self, name: &str) -> Result<()> {
        let typed: BTreeSet<_> = self.nodes.values().flat_map(groups_of).collect();
        let in_use = self.instances.iter();
        let others: BTreeSet<_> = in_use
            .flat_map(|instance| items(&instance.fields["GroupSet"]))
            .filter(|group| group["GroupName"] != name)
            .map(|group| text(&group["GroupId"]))
            .filter(|id| !typed.contains(id))
            .collect();
        if others.is_empty() {
            return Ok(());
        }
        let input = json!({"Filter": [filter("group-id", &others)]});
        let listed = self
            .api()
            .list("DescribeSecurityGroups", input, "SecurityGroupInfo")?;
        let is_managed =
            |it: &&Value| tag_of(it, MADE).is_some() || it["GroupDescription"] == RAYS_DESCRIPTION;
        listed.iter().find(is_managed).map_or(Ok(()), |old| {
            let old = text(&old["GroupName"]);
            Err(invalid(format!(
                "the cluster's instances are in the security group `{old}`, and could not reach new ones in `{name}`"
            ))
            .hint(format!(
                "keep `GroupName: {old}`, or first remove the cluster with `raylift down --delete`"
            )))
        })
    }

    pub(super) fn make_group(&mut self, mut group: Group, vpc: &str) -> Result<Group> {
        let (api, name) = (Api::of(self.cluster), group.name.clone());
        let input = json!({"Filter": [filter("vpc-id", [vpc]), filter("group-name", [&name])]});
        let mut listed = Vec::new();
        if let Some(found) = api
            .list("DescribeSecurityGroups", input, "SecurityGroupInfo")?
            .first()
        {
            group.id = text(&found["GroupId"]).to_owned();
            group.maker = match tag_of(found, MADE) {
                Some(_) => Maker::Raylift,
                None if found["GroupDescription"] == RAYS_DESCRIPTION => Maker::Ray,
                None => Maker::Other,
            };
            for rule in group
                .typed
                .iter_mut()
                .chain(&mut group.internal)
                .filter(|it| it.peer == group.id)
            {
                rule.peer = ITSELF.into();
            }
            listed = rules::list(api, &[&group.id])?;
        } else if self
            .changes
            .add(format!("create the security group `{name}` in `{vpc}`"))
        {
            let made = api.send(EC2.call("CreateSecurityGroup", creation(&group, vpc)));
            group.id = text(&made.map_err(retry_if_unseen)?["GroupId"]).to_owned();
        }

        let users: Vec<_> = self
            .instances
            .iter()
            .map(|instance| instance.tag(tag::CREATOR))
            .collect();
        let (difference, mut calls) = (group.compare(&listed, &users), Vec::new());
        for rule in difference.missing {
            if self.changes.add(format!("allow {rule} in `{name}`")) {
                calls.push(group.authorizing(rule));
            }
        }
        for unwanted in difference.unwanted {
            if self
                .changes
                .add(format!("no longer allow {} in `{name}`", unwanted.rule))
            {
                calls.push(group.revoking(unwanted));
            }
        }
        for reply in api.send_all(&calls) {
            let done_already = [
                "InvalidPermission.Duplicate",
                "InvalidSecurityGroupRuleId.NotFound",
            ];
            reply.tolerate(&done_already).map_err(retry_if_unseen)?;
        }
        Ok(group)
    }
}
