//! The parts of a cluster file that belong to this provider.

use std::borrow::Cow;
use std::ops::Deref;

use raylift_sdk::{Error, ErrorKind};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::{Map, Value, json};

#[derive(Deserialize, JsonSchema)]
pub struct Config {
    /// Such as `us-west-2`.
    pub(crate) region: String,
    /// Zones with commas between them, in order of choice. By default, all the region's.
    availability_zone: Option<String>,
    /// Stop on-demand instances in place of terminating them, and start them again when they are needed.
    #[serde(default = "yes")]
    pub(crate) cache_stopped_nodes: bool,
    /// Give instances no public address, and reach them at their private ones.
    #[serde(default)]
    pub(crate) use_internal_ips: bool,
    /// Launch a spot type on demand, once every zone has refused it as spot.
    #[serde(default)]
    pub(crate) on_demand_fallback: bool,
    /// `aws_access_key_id`, `aws_secret_access_key` and `aws_session_token`. The plugin gets only a handle.
    #[allow(dead_code, reason = "it is here for the schema")]
    aws_credentials: Option<Value>,
    /// Its `key_name` names the key pair that raylift finds or imports.
    key_pair: Option<KeyPair>,
    /// The `GroupName` of the cluster's security group, and more inbound rules in `IpPermissions`.
    security_group: Option<SecurityGroup>,
    /// The `agent`, `dashboard` and `alarm` to set up in CloudWatch.
    pub(crate) cloudwatch: Option<CloudWatch>,
}

fn yes() -> bool {
    true
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct KeyPair {
    /// The name of the key pair that raylift finds or makes, for a file with no `ssh_private_key`.
    key_name: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "PascalCase")]
struct SecurityGroup {
    /// By default, `ray-autoscaler-` and the cluster's name.
    group_name: Option<String>,
    /// More inbound rules, as `AuthorizeSecurityGroupIngress` takes them.
    ip_permissions: Option<Vec<Permission>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "PascalCase")]
pub(crate) struct Permission {
    /// `tcp`, `udp`, `icmp`, a protocol's number, or `-1` for all.
    pub(crate) ip_protocol: Value,
    /// The first port of the range.
    pub(crate) from_port: Option<i64>,
    /// The last port of the range.
    pub(crate) to_port: Option<i64>,
    /// Each has a `CidrIp`.
    #[serde(default)]
    pub(crate) ip_ranges: Vec<Map<String, Value>>,
    /// Each has a `CidrIpv6`.
    #[serde(default)]
    pub(crate) ipv6_ranges: Vec<Map<String, Value>>,
    /// Each has a `PrefixListId`.
    #[serde(default)]
    pub(crate) prefix_list_ids: Vec<Map<String, Value>>,
    /// Each has a `GroupId`.
    #[serde(default)]
    pub(crate) user_id_group_pairs: Vec<Map<String, Value>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct CloudWatch {
    /// The settings of the CloudWatch agent on each node.
    pub(crate) agent: Option<CloudWatchPart>,
    /// The widgets of the cluster's dashboard.
    pub(crate) dashboard: Option<CloudWatchPart>,
    /// The alarms of each node.
    pub(crate) alarm: Option<CloudWatchPart>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct CloudWatchPart {
    /// The path of a JSON file, or its contents.
    #[serde(default)]
    pub(crate) config: Value,
    /// For the dashboard: its name, after the cluster's.
    pub(crate) name: Option<String>,
    /// For the agent: how long to wait for it.
    pub(crate) retryer: Option<Retryer>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Retryer {
    /// By default, 24.
    pub(crate) max_attempts: Option<u32>,
    /// Between attempts. By default, 5.
    pub(crate) delay_seconds: Option<f64>,
}

impl Config {
    /// Empty where any zone will do.
    pub(crate) fn zones(&self) -> Vec<&str> {
        let zones = self
            .availability_zone
            .iter()
            .flat_map(|list| list.split(','));
        zones
            .map(str::trim)
            .filter(|zone| !zone.is_empty())
            .collect()
    }

    pub(crate) fn key_name(&self) -> Option<&str> {
        self.key_pair.as_ref()?.key_name.as_deref()
    }

    /// Ray's name for it, so that a cluster which Ray launched keeps its group.
    pub(crate) fn group_name(&self, cluster: &str) -> String {
        let typed = self
            .security_group
            .as_ref()
            .and_then(|group| group.group_name.clone());
        let is_allowed =
            |c: char| c.is_ascii_alphanumeric() || " ._-:/()#,@[]+=&;{}!$*".contains(c);
        typed
            .unwrap_or_else(|| format!("ray-autoscaler-{cluster}").replace(|c| !is_allowed(c), "-"))
    }

    pub(crate) fn permissions(&self) -> &[Permission] {
        let group = self.security_group.as_ref();
        group
            .and_then(|group| group.ip_permissions.as_deref())
            .unwrap_or_default()
    }
}

/// The input of `RunInstances` in boto3's names, and `SubnetIds`. It is always an object.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(transparent)]
pub struct NodeConfig(pub(crate) Value);

impl Deref for NodeConfig {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

/// The members that only EC2 reads, and so judges.
const PASSED_ON: &str = "AdditionalInfo CapacityReservationSpecification CpuOptions CreditSpecification \
    DisableApiStop DisableApiTermination EbsOptimized ElasticGpuSpecification ElasticInferenceAccelerators \
    EnablePrimaryIpv6 EnclaveOptions HibernationOptions InstanceInitiatedShutdownBehavior Ipv6AddressCount \
    Ipv6Addresses KernelId LicenseSpecifications MaintenanceOptions Monitoring NetworkPerformanceOptions \
    Operator PrivateDnsNameOptions PrivateIpAddress RamdiskId SecondaryInterfaces SecurityGroups \
    ClientToken DryRun MaxCount MinCount";
const OF_A_VOLUME: &str = "AvailabilityZone AvailabilityZoneId EbsCardIndex KmsKeyId MultiAvailabilityZoneConfiguration \
    OutpostArn SnapshotId VolumeInitializationRate VolumePlacement VolumeType";

/// An object with no other members than these. As boto3 does, it refuses a misspelt one.
fn only(mut members: Value, untyped: &str) -> Value {
    for name in untyped.split_whitespace() {
        members[name] = json!({});
    }
    json!({"type": "object", "properties": members, "additionalProperties": false})
}

/// AWS documents the members, so each only points there.
fn described(mut schema: Value) -> Value {
    let members = schema.get_mut("properties").and_then(Value::as_object_mut);
    for (name, member) in members.into_iter().flatten() {
        *member = described(member.take());
        member["description"] = match name.as_str() {
            "SubnetIds" => "The subnets to try, in order.".into(),
            _ => "As in `RunInstances`.".into(),
        };
    }
    schema
}

impl JsonSchema for NodeConfig {
    fn schema_name() -> Cow<'static, str> {
        "NodeConfig".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let (text, object) = (json!({"type": "string"}), json!({"type": "object"}));
        let list = |item: &Value| json!({"type": "array", "items": item});
        let with = |members: Value| json!({"type": "object", "properties": members});
        let (number, flag) = (json!({"type": "integer"}), json!({"type": "boolean"}));
        let volume = json!({
            "VolumeSize": number, "Iops": number, "Throughput": number, "Encrypted": flag, "DeleteOnTermination": flag,
        });
        let mapping = json!({"DeviceName": text, "Ebs": only(volume, OF_A_VOLUME)});
        let metadata =
            "HttpEndpoint HttpProtocolIpv6 HttpPutResponseHopLimit HttpTokens InstanceMetadataTags";
        let members = json!({
            "InstanceType": text,
            "ImageId": text,
            "KeyName": text,
            "UserData": text,
            "SubnetId": text,
            "SubnetIds": list(&text),
            "SecurityGroupIds": list(&text),
            "NetworkInterfaces": list(&with(json!({"SubnetId": text, "Groups": list(&text)}))),
            "BlockDeviceMappings": list(&only(mapping, "NoDevice VirtualName")),
            "TagSpecifications": list(&with(json!({"ResourceType": text, "Tags": list(&object)}))),
            "InstanceMarketOptions": only(json!({"SpotOptions": object}), "MarketType"),
            "IamInstanceProfile": object,
            "LaunchTemplate": object,
            "MetadataOptions": only(json!({}), metadata),
            "Placement": object,
        });
        json_schema!({
            "description": "The input of EC2's `RunInstances` in boto3's names, and `SubnetIds`.",
            "type": "object",
            "properties": described(only(members, PASSED_ON))["properties"],
            "additionalProperties": false,
        })
    }
}

pub(crate) fn is_spot(node: &Value) -> bool {
    node["InstanceMarketOptions"]["MarketType"] == "spot"
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidConfig, message)
}
