//! Choosing subnets, in Ray's order, and checking that a private cluster can reach out of them.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use raylift_sdk::json::{items, text};
use raylift_sdk::{Cluster, Error, Result};
use serde_json::{Value, json};

use crate::Aws;
use crate::api::{Api, Tolerate, filter, flag};
use crate::config::{invalid, is_spot};
use crate::create::request::primary_interface;
use crate::data::{Launch, Place};
use crate::instance::Instance;

/// How traffic leaves a subnet.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Exit {
    /// Only for an instance with a public address.
    InternetGateway,
    /// Or a transit gateway, a firewall and the like.
    Nat,
    /// Only to AWS's own services, with EC2 among them.
    Endpoints,
    None,
    Unknown,
}

#[derive(Default)]
pub(crate) struct Routes {
    tables: Vec<Value>,
    endpoints: Vec<Value>,
}

impl Routes {
    pub(crate) fn read(api: Api) -> Result<Self> {
        let list = |action, key| api.list(action, json!({}), key).if_permitted();
        Ok(Self {
            tables: list("DescribeRouteTables", "RouteTableSet")?.unwrap_or_default(),
            endpoints: list("DescribeVpcEndpoints", "VpcEndpointSet")?.unwrap_or_default(),
        })
    }

    pub(crate) fn exit(&self, subnet: &str, vpc: &str) -> Exit {
        let table_with = |test: &dyn Fn(&Value) -> bool| {
            let mut tables = self.tables.iter().filter(|table| table["VpcId"] == vpc);
            tables.find(|table| items(&table["AssociationSet"]).iter().any(test))
        };
        let table = table_with(&|it| it["SubnetId"] == subnet);
        let Some(table) = table.or_else(|| table_with(&|it| flag(&it["Main"]) == Some(true)))
        else {
            return Exit::Unknown;
        };
        let mut routes = items(&table["RouteSet"])
            .iter()
            .filter(|it| it["State"] != "blackhole");
        match routes.find(|route| route["DestinationCidrBlock"] == "0.0.0.0/0") {
            Some(route) if text(&route["GatewayId"]).starts_with("igw-") => Exit::InternetGateway,
            Some(_) => Exit::Nat,
            None if self.has_endpoint(vpc) => Exit::Endpoints,
            None => Exit::None,
        }
    }

    /// The autoscaler needs EC2's.
    fn has_endpoint(&self, vpc: &str) -> bool {
        let is_it = |it: &Value| it["VpcId"] == vpc && text(&it["ServiceName"]).ends_with(".ec2");
        self.endpoints.iter().any(is_it)
    }
}

pub(crate) fn cut_off(subnet: &str) -> Error {
    invalid(format!(
        "`{subnet}` has neither a NAT gateway nor a VPC endpoint for EC2, so an instance with no public address can reach nothing"
    ))
    .hint("add one, or ask for a public address with `NetworkInterfaces: [{AssociatePublicIpAddress: true}]`")
}

pub(crate) fn asks_for_public_ip(node: &Value) -> bool {
    flag(&primary_interface(node)["AssociatePublicIpAddress"]) == Some(true)
}

pub(crate) fn is_efa(interface: &Value) -> bool {
    text(&interface["InterfaceType"]).starts_with("efa")
}

/// The security groups that a `node_config` names.
pub(crate) fn groups_of(node: &Value) -> impl Iterator<Item = &str> {
    let of_interfaces = items(&node["NetworkInterfaces"])
        .iter()
        .flat_map(|it| items(&it["Groups"]));
    items(&node["SecurityGroupIds"])
        .iter()
        .chain(of_interfaces)
        .map(text)
}

fn subnets_of(node: &Value) -> Vec<&str> {
    let single = primary_interface(node)
        .get("SubnetId")
        .or(node.get("SubnetId"));
    let listed = Some(items(&node["SubnetIds"])).filter(|listed| !listed.is_empty());
    listed
        .unwrap_or(single.map_or(&[], std::slice::from_ref))
        .iter()
        .map(text)
        .collect()
}

struct Subnet {
    id: String,
    vpc: String,
    zone: String,
    range: String,
    gives_public_ip: bool,
}

pub(super) struct Network<'a> {
    cluster: &'a Cluster<'a, Aws>,
    /// The available ones, by zone from Z to A.
    subnets: Vec<Subnet>,
    routes: Routes,
    /// Where raylift must choose, if anything in the file or the cluster says.
    vpc: Option<String>,
    /// From `ray up`, which gives a private cluster public addresses too.
    has_public_instances: bool,
}

impl<'a> Network<'a> {
    pub(super) fn read<'n>(
        cluster: &'a Cluster<Aws>,
        nodes: impl Iterator<Item = &'n Value> + Clone,
        instances: &[Instance],
    ) -> Result<Self> {
        let api = Api::of(cluster);
        let listed = api.list("DescribeSubnets", json!({}), "SubnetSet")?;
        let read = |it: &Value| Subnet {
            id: text(&it["SubnetId"]).to_owned(),
            vpc: text(&it["VpcId"]).to_owned(),
            zone: text(&it["AvailabilityZone"]).to_owned(),
            range: text(&it["CidrBlock"]).to_owned(),
            gives_public_ip: flag(&it["MapPublicIpOnLaunch"]) == Some(true),
        };
        let mut subnets: Vec<_> = listed
            .iter()
            .filter(|it| it["State"] == "available")
            .map(read)
            .collect();
        // The id breaks ties, so that every computer chooses alike.
        subnets.sort_by_cached_key(|subnet| (Reverse(subnet.zone.clone()), subnet.id.clone()));

        let named = nodes.clone().flat_map(subnets_of);
        let of_subnets = named
            .filter_map(|id| subnets.iter().find(|it| it.id == id))
            .map(|it| it.vpc.as_str());
        let mut known = of_subnets.chain(instances.iter().map(|instance| instance.field("VpcId")));
        let vpc = vpc_of_groups(api, nodes.flat_map(groups_of).collect())?;
        let vpc = vpc.or_else(|| known.find(|vpc| !vpc.is_empty()).map(str::to_owned));
        let mut network = Self {
            cluster,
            routes: if cluster.provider.use_internal_ips {
                Routes::read(api)?
            } else {
                Routes::default()
            },
            has_public_instances: instances.iter().any(|it| {
                // A stopped instance shows no address.
                let may_be_public = !it.field("IpAddress").is_empty() || it.state() == "stopped";
                may_be_public && !it.is_launched_by_raylift()
            }),
            subnets,
            vpc,
        };
        if network.vpc.is_none() {
            network.vpc = network
                .choose(&Value::Null)
                .first()
                .map(|subnet| subnet.vpc.clone());
        }
        Ok(network)
    }

    pub(super) fn ranges_of(&self, vpc: &str) -> impl Iterator<Item = &str> {
        let subnets = self.subnets.iter().filter(move |subnet| subnet.vpc == vpc);
        subnets.map(|subnet| subnet.range.as_str())
    }

    /// Whether an instance with no public address has no way out.
    fn is_cut_off(&self, subnet: &Subnet) -> bool {
        let exit = self.routes.exit(&subnet.id, &subnet.vpc);
        matches!(exit, Exit::InternetGateway | Exit::None) && !self.routes.has_endpoint(&subnet.vpc)
    }

    /// Why this node type cannot use a subnet.
    fn objection(&self, subnet: &Subnet, node: &Value) -> Option<String> {
        let (provider, zone) = (&self.cluster.provider, subnet.zone.as_str());
        let placement = node["Placement"]["AvailabilityZone"].as_str();
        if !provider.zones().is_empty() && !provider.zones().contains(&zone) {
            Some(format!(
                "is in {zone}, which `availability_zone` does not list"
            ))
        } else if placement.is_some_and(|wanted| wanted != zone) {
            Some(format!(
                "is in {zone}, and its `Placement` names another zone"
            ))
        } else if !provider.use_internal_ips && !subnet.gives_public_ip && !asks_for_public_ip(node)
        {
            Some("gives no public address, and `use_internal_ips` is not set".into())
        } else {
            None
        }
    }

    fn choose(&self, node: &Value) -> Vec<&Subnet> {
        let is_in_vpc = |subnet: &&Subnet| self.vpc.as_ref().is_none_or(|vpc| *vpc == subnet.vpc);
        let mut usable: Vec<_> = self.subnets.iter().filter(is_in_vpc).collect();
        usable.retain(|subnet| self.objection(subnet, node).is_none());
        if self.cluster.provider.use_internal_ips && !asks_for_public_ip(node) {
            let drawback =
                |subnet: &Subnet| self.is_cut_off(subnet).then_some(subnet.gives_public_ip);
            let least = usable.iter().map(|subnet| drawback(subnet)).min();
            usable.retain(|subnet| Some(drawback(subnet)) == least);
        }
        self.in_order(usable)
    }

    fn in_order<'s>(&self, mut subnets: Vec<&'s Subnet>) -> Vec<&'s Subnet> {
        let zones = self.cluster.provider.zones();
        subnets.sort_by_key(|subnet| zones.iter().position(|zone| *zone == subnet.zone));
        subnets
    }

    fn named(&self, id: &str, node: &Value) -> Result<&Subnet> {
        let region = &self.cluster.provider.region;
        let subnet = self.subnets.iter().find(|subnet| subnet.id == id);
        let subnet =
            subnet.ok_or_else(|| invalid(format!("{region} has no available subnet `{id}`")))?;
        match self.objection(subnet, node) {
            Some(objection) => Err(invalid(format!("`{id}` {objection}"))),
            None => Ok(subnet),
        }
    }

    pub(super) fn places(&self, node: &Value) -> Result<Vec<Place>> {
        let subnets = match &subnets_of(node)[..] {
            [] => self.choose(node),
            ids => self.in_order(
                ids.iter()
                    .map(|id| self.named(id, node))
                    .collect::<Result<_>>()?,
            ),
        };
        if subnets.is_empty() {
            let provider = &self.cluster.provider;
            let kind = if provider.use_internal_ips {
                "subnet"
            } else {
                "public subnet"
            };
            let place = self.vpc.as_ref().unwrap_or(&provider.region);
            return Err(invalid(format!("{place} has no {kind} in the zones that the file allows")).hint(
                "check `availability_zone`, name subnets in `SubnetIds`, or run `aws ec2 create-default-vpc`",
            ));
        }
        let place = |subnet: &&Subnet| {
            let shares_zone = subnets
                .iter()
                .any(|it| it.zone == subnet.zone && it.id != subnet.id);
            Ok(Place {
                label: match shares_zone {
                    true => format!("{} ({})", subnet.zone, subnet.id),
                    false => subnet.zone.clone(),
                },
                subnet: subnet.id.clone(),
                vpc: subnet.vpc.clone(),
                declines_public_ip: self.declines_public_ip(subnet, node)?,
                on_demand: false,
            })
        };
        subnets.iter().map(place).collect()
    }

    fn declines_public_ip(&self, subnet: &Subnet, node: &Value) -> Result<bool> {
        if !self.cluster.provider.use_internal_ips || asks_for_public_ip(node) {
            return Ok(false);
        }
        let has_chosen = primary_interface(node)
            .get("AssociatePublicIpAddress")
            .is_some()
            || items(&node["NetworkInterfaces"]).len() > 1;
        match (
            self.is_cut_off(subnet),
            subnet.gives_public_ip && !has_chosen,
        ) {
            (false, _) => Ok(subnet.gives_public_ip),
            // Ray's instances have got out through their public addresses, and new ones must too.
            (true, true) if self.has_public_instances => Ok(false),
            (true, true) => Err(cut_off(&subnet.id)),
            // It is isolated by design, and may have a proxy that no route shows.
            (true, false) => {
                Api::of(self.cluster).warn(&cut_off(&subnet.id).message);
                Ok(false)
            }
        }
    }
}

fn vpc_of_groups(api: Api, ids: BTreeSet<&str>) -> Result<Option<String>> {
    if ids.is_empty() {
        return Ok(None);
    }
    let input = json!({"Filter": [filter("group-id", &ids)]});
    let groups = api.list("DescribeSecurityGroups", input, "SecurityGroupInfo")?;
    match ids
        .iter()
        .find(|id| !groups.iter().any(|group| group["GroupId"] == **id))
    {
        Some(id) => Err(invalid(format!(
            "{} has no security group `{id}`",
            api.region
        ))),
        None => Ok(groups[0]["VpcId"].as_str().map(str::to_owned)),
    }
}

/// The host tries these once every zone has refused a spot instance.
pub(super) fn add_on_demand_places(cluster: &Cluster<Aws>, node: &Value, launch: &mut Launch) {
    // A request cannot take back what its launch template asks for.
    if cluster.provider.on_demand_fallback && is_spot(node) && !is_spot(&launch.template) {
        let on_demand = |place: &Place| Place {
            label: format!("{} on demand", place.label),
            on_demand: true,
            ..place.clone()
        };
        let more: Vec<_> = launch.places.iter().map(on_demand).collect();
        launch.places.extend(more);
    }
}
