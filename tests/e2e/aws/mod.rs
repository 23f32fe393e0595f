//! The `aws` provider, against moto behind a proxy.

mod cloudwatch;
mod faults;
mod logins;
mod machines;
mod network;
mod oracles;
mod permissions;
mod prices;
mod ray;
pub(crate) mod runs;

use raylift_rig::{Aws, Need, User};
use serde_json::{Value, json};

const QUICK: &[Need] = &[Need::Hosts, Aws::NEED];
const SLOW: &[Need] = &[Need::Full, Need::Hosts, Need::Ray, Aws::NEED];

fn person(aws: &Aws, name: &str, cluster: &Value) -> User {
    let mut user = crate::user();
    aws.log_in(&mut user, name, &Aws::administrator_policy());
    user.describe(cluster);
    user
}

/// An administrator, whose `c.yaml` has this many workers.
fn start(hosts: usize, workers: usize) -> (Aws, User, Value) {
    let (aws, cluster) = (Aws::start(hosts), Aws::cluster("c", workers));
    let user = person(&aws, "ann", &cluster);
    (aws, user, cluster)
}

fn node_config<'a>(cluster: &'a mut Value, node_type: &str) -> &'a mut Value {
    &mut cluster["available_node_types"][node_type]["node_config"]
}

fn make_spot(cluster: &mut Value) {
    node_config(cluster, "vm")["InstanceMarketOptions"] = json!({"MarketType": "spot"});
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().to_owned()
}

/// One field of each instance that is not terminated, with the head first.
fn each(aws: &Aws, field: &str) -> Vec<String> {
    let mut instances = aws.instances();
    instances.sort_by_key(|instance| instance["tags"]["ray-node-type"] != "head");
    let show = |instance: &Value| instance[field].to_string().replace('"', "");
    instances.iter().map(show).collect()
}

/// The inputs of the calls of this action in a log.
fn inputs(log: &[Value], action: &str) -> Vec<Value> {
    let calls = log.iter().filter(|call| call["action"] == action);
    calls.map(|call| call["input"].clone()).collect()
}

/// The action of each call since the last look that may have changed something.
fn writes(aws: &Aws) -> Vec<String> {
    let reads = ["Describe", "Get", "List", "/"];
    let mut log = aws.take_log();
    log.retain(|call| call["input"]["DryRun"] != true);
    let mut actions: Vec<_> = log.iter().map(|call| text(&call["action"])).collect();
    actions.retain(|action| !reads.iter().any(|start| action.starts_with(start)));
    actions
}

/// All but the default ones of the VPCs.
fn groups(aws: &Aws) -> Vec<Value> {
    let mut listed = aws.call("ec2", "DescribeSecurityGroups", json!({}));
    let mut groups: Vec<Value> = serde_json::from_value(listed["SecurityGroups"].take()).unwrap();
    groups.retain(|group| group["GroupName"] != "default");
    groups
}

fn default_vpc(aws: &Aws) -> String {
    text(&aws.call("ec2", "DescribeVpcs", json!({}))["Vpcs"][0]["VpcId"])
}

/// A new subnet in the default VPC, which gives no public address. `number` makes its range.
fn add_subnet(aws: &Aws, zone: &str, number: usize) -> String {
    let range = format!("172.31.{}.0/24", 200 + number);
    let input = json!({"VpcId": default_vpc(aws), "AvailabilityZone": zone, "CidrBlock": range});
    text(&aws.call("ec2", "CreateSubnet", input)["Subnet"]["SubnetId"])
}

/// Gives the default VPC the internet gateway that it has on AWS.
pub(crate) fn add_internet_gateway(aws: &Aws) {
    let gateway = aws.call("ec2", "CreateInternetGateway", json!({}));
    let (gateway, vpc) = (
        &gateway["InternetGateway"]["InternetGatewayId"],
        default_vpc(aws),
    );
    aws.call(
        "ec2",
        "AttachInternetGateway",
        json!({"InternetGatewayId": gateway, "VpcId": vpc}),
    );
    let table = &aws.call("ec2", "DescribeRouteTables", json!({}))["RouteTables"][0];
    let route = json!({"RouteTableId": table["RouteTableId"], "DestinationCidrBlock": "0.0.0.0/0", "GatewayId": gateway});
    aws.call("ec2", "CreateRoute", route);
}

fn add_nat(aws: &Aws, subnet: &str) {
    let nat = json!({"SubnetId": subnet, "ConnectivityType": "private"});
    let nat = &aws.call("ec2", "CreateNatGateway", nat)["NatGateway"]["NatGatewayId"];
    let table = aws.call(
        "ec2",
        "CreateRouteTable",
        json!({"VpcId": default_vpc(aws)}),
    );
    let table = &table["RouteTable"]["RouteTableId"];
    let route =
        json!({"RouteTableId": table, "DestinationCidrBlock": "0.0.0.0/0", "NatGatewayId": nat});
    aws.call("ec2", "CreateRoute", route);
    aws.call(
        "ec2",
        "AssociateRouteTable",
        json!({"RouteTableId": table, "SubnetId": subnet}),
    );
}

/// The first block of the manual's page on AWS that has this language and this text.
fn from_manual(language: &str, containing: &str) -> String {
    let page = crate::source("docs/reference/providers/aws.md");
    let mut blocks = page
        .split("```")
        .filter_map(|block| block.strip_prefix(language));
    blocks
        .find(|block| block.contains(containing))
        .unwrap()
        .to_owned()
}

#[track_caller]
fn down_leaves_nothing(aws: &Aws, user: &User) {
    user.run("down c.yaml -y").ok().never_says("warning");
    assert_eq!((aws.instances(), groups(aws)), (vec![], vec![]));
}
