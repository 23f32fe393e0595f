//! The input of `RunInstances`: a `node_config`, with what `prepare` found and with safe defaults.

use data_encoding::BASE64;
use raylift_sdk::json::{items, text};
use raylift_sdk::{Cluster, Error, ErrorKind, Result, Tags, tag};
use serde_json::{Value, json};

use crate::Aws;
use crate::api::{flag, number, tag_list};
use crate::data::{Data, Launch, Place};
use crate::instance::ON_DEMAND;

pub(crate) struct Request<'a> {
    data: &'a Data,
    launch: &'a Launch,
    place: &'a Place,
    profile: Option<&'a String>,
    ssh_user: &'a str,
}

fn take(object: &mut Value, key: &str) -> Value {
    let taken = object
        .as_object_mut()
        .and_then(|members| members.shift_remove(key));
    taken.unwrap_or_default()
}

fn or_default(slot: &mut Value, default: impl Into<Value>) {
    if slot.is_null() {
        *slot = default.into();
    }
}

impl<'a> Request<'a> {
    /// With no zone, the first choice.
    pub(crate) fn new(
        cluster: &'a Cluster<Aws>,
        data: &'a Data,
        node_type: &str,
        head: bool,
        zone: Option<&str>,
    ) -> Result<Self> {
        let found = data.node_types.get(node_type).and_then(|launch| {
            let mut places = launch.places.iter();
            Some((
                launch,
                places.find(|place| zone.is_none_or(|zone| zone == place.label))?,
            ))
        });
        let (launch, place) = found.ok_or_else(|| {
            Error::new(
                ErrorKind::NotFound,
                format!("the node type `{node_type}` is not prepared"),
            )
        })?;
        let profile = if head {
            &data.head_profile
        } else {
            &data.worker_profile
        };
        Ok(Self {
            data,
            launch,
            place,
            profile: profile.as_ref(),
            ssh_user: text(&cluster.config["auth"]["ssh_user"]),
        })
    }

    pub(crate) fn input(&self, node: &Value, tags: &Tags, count: usize) -> Value {
        let (mut input, mut tags) = (self.launch.merged(node), tags.clone());
        for key in ["SubnetIds", "DryRun", "ClientToken"] {
            take(&mut input, key);
        }
        // EC2 launches as many as it has room for.
        (input["MinCount"], input["MaxCount"]) = (1.into(), count.into());
        input["ImageId"] = self.launch.image.id.as_str().into();
        if let Some(name) = &self.data.key_name {
            input["KeyName"] = name.as_str().into();
        }
        if let Some(name) = self.profile {
            or_default(&mut input["IamInstanceProfile"], json!({"Name": name}));
        }
        if self.place.on_demand {
            take(&mut input, "InstanceMarketOptions");
            tags.insert(ON_DEMAND.into(), "yes".into());
        }
        // The second hop lets Ray in a container reach the instance's role.
        or_default(&mut input["MetadataOptions"]["HttpTokens"], "required");
        or_default(&mut input["MetadataOptions"]["HttpPutResponseHopLimit"], 2);
        self.add_user_data(&mut input);
        self.add_root_volume(&mut input);
        self.add_network(&mut input);
        add_tags(&mut input, tags);
        input
    }

    fn add_user_data(&self, input: &mut Value) {
        let usual_user = self.launch.image.user.as_deref();
        let has_other_user = usual_user.is_some_and(|user| user != self.ssh_user);
        if has_other_user && !self.ssh_user.is_empty() && input.get("LaunchTemplate").is_none() {
            let settings = json!({"system_info": {"default_user": {"name": self.ssh_user}}});
            or_default(
                &mut input["UserData"],
                format!("#cloud-config\n{settings}\n"),
            );
        }
        if let Some(script) = input["UserData"].as_str() {
            input["UserData"] = BASE64.encode(script.as_bytes()).into();
        }
    }

    fn add_root_volume(&self, input: &mut Value) {
        let Some(device) = &self.launch.image.root_device else {
            return;
        };
        let mut mappings = items(&input["BlockDeviceMappings"]).to_vec();
        let is_root = |mapping: &&Value| mapping["DeviceName"] == **device;
        if !mappings.iter().any(|mapping| is_root(&mapping)) {
            let mut in_template = items(&self.launch.template["BlockDeviceMappings"]).iter();
            mappings.push(
                in_template
                    .find(is_root)
                    .cloned()
                    .unwrap_or(json!({"DeviceName": device})),
            );
        }
        for root in mappings.iter_mut().filter(|mapping| is_root(&&**mapping)) {
            or_default(&mut root["Ebs"]["Encrypted"], true);
            or_default(&mut root["Ebs"]["DeleteOnTermination"], true);
            if root["Ebs"].get("SnapshotId").is_none() {
                or_default(&mut root["Ebs"]["VolumeSize"], self.launch.image.root_gib);
            }
        }
        input["BlockDeviceMappings"] = mappings.into();
    }

    fn add_network(&self, input: &mut Value) {
        let mut groups = take(input, "SecurityGroupIds");
        if let Some(group) = self
            .data
            .group
            .as_ref()
            .filter(|group| !group.id.is_empty())
        {
            or_default(&mut groups, json!([group.id]));
        }
        take(input, "SubnetId");
        let mut interfaces = items(&input["NetworkInterfaces"]).to_vec();
        if interfaces.is_empty() && !self.place.declines_public_ip {
            (input["SubnetId"], input["SecurityGroupIds"]) =
                (self.place.subnet.as_str().into(), groups);
            return;
        } else if interfaces.is_empty() {
            // Only an interface can decline a public address.
            interfaces.push(json!({"DeviceIndex": 0}));
            for key in ["PrivateIpAddress", "Ipv6AddressCount", "Ipv6Addresses"] {
                interfaces[0][key] = take(input, key);
            }
        }
        // An instance with several interfaces gets no public address anyway.
        let declines = self.place.declines_public_ip && interfaces.len() == 1;
        for (index, interface) in interfaces.iter_mut().enumerate() {
            or_default(&mut interface["DeviceIndex"], index);
            if interface.get("NetworkInterfaceId").is_none() {
                or_default(&mut interface["SubnetId"], self.place.subnet.as_str());
                or_default(&mut interface["Groups"], groups.clone());
                if declines {
                    or_default(&mut interface["AssociatePublicIpAddress"], false);
                }
            }
        }
        input["NetworkInterfaces"] = interfaces.into();
    }
}

/// The interface through which an instance is reached.
pub(crate) fn primary_interface(node: &Value) -> &Value {
    let is_primary = |it: &&Value| number(&it["DeviceIndex"]).unwrap_or_default() == 0;
    items(&node["NetworkInterfaces"])
        .iter()
        .find(is_primary)
        .unwrap_or(&Value::Null)
}

fn add_tags(input: &mut Value, tags: Tags) {
    let cluster = tags.get(tag::CLUSTER).cloned().unwrap_or_default();
    let id = tags.get(tag::CLUSTER_ID).cloned().unwrap_or_default();
    let mut by_resource = vec![("instance".to_owned(), tags)];
    // What outlives an instance must be found again, to be reported or cancelled.
    let mappings = items(&input["BlockDeviceMappings"]);
    let keeps_volume = mappings
        .iter()
        .any(|it| flag(&it["Ebs"]["DeleteOnTermination"]) == Some(false));
    let spot_type = &input["InstanceMarketOptions"]["SpotOptions"]["SpotInstanceType"];
    let marks = Tags::from([(tag::CLUSTER.into(), cluster), (tag::CLUSTER_ID.into(), id)]);
    by_resource.extend(keeps_volume.then(|| ("volume".into(), marks.clone())));
    by_resource
        .extend((spot_type == "persistent").then(|| ("spot-instances-request".into(), marks)));

    for specification in items(&input["TagSpecifications"]) {
        let resource = text(&specification["ResourceType"]);
        let typed = items(&specification["Tags"]).iter().map(|tag| {
            let value = match &tag["Value"] {
                Value::Null | Value::String(_) => text(&tag["Value"]).to_owned(),
                other => other.to_string(),
            };
            (text(&tag["Key"]).to_owned(), value)
        });
        match by_resource.iter_mut().find(|(known, _)| known == resource) {
            Some((_, tags)) => tags.extend(typed),
            None => by_resource.push((resource.to_owned(), typed.collect())),
        }
    }
    let specification = |(resource, tags): &(String, Tags)| {
        let tags = tag_list(tags.iter().map(|(key, value)| (&**key, &**value)));
        json!({"ResourceType": resource, "Tags": tags})
    };
    input["TagSpecifications"] = by_resource.iter().map(specification).collect();
}
