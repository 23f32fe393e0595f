//! Finding out how to launch each node type, and making the role, key pair and security group.

pub(crate) mod group;
mod image;
mod instance_type;
mod key;
pub(crate) mod network;
pub(crate) mod role;
mod template;

use std::collections::BTreeMap;

use raylift_sdk::json::{items, text};
use raylift_sdk::{Cluster, Error, Prepared, Result};
use serde_json::{Value, json};

use self::instance_type::InstanceType;
use self::network::Network;
use crate::api::{Api, STS, digest, is_passing};
use crate::data::{Changes, Data, Launch, Problem};
use crate::instance::{self, Instance};
use crate::{Aws, cloudwatch};

/// How the manifest's default `setup_commands` start.
const DEFAULT_SETUP: &str = "command -v ray || pip install 'ray[default]==";

pub(crate) struct Identity {
    pub(crate) partition: String,
    pub(crate) account_id: String,
    /// In the letters of a tag that the host writes, so that it equals the creator of this user's instances.
    pub(crate) user: String,
}

impl Identity {
    pub(crate) fn from_arn(arn: &str) -> Self {
        let parts: Vec<_> = arn.splitn(6, ':').collect();
        let part = |index: usize| parts.get(index).copied().unwrap_or_default();
        let name = match part(5).split('/').collect::<Vec<_>>()[..] {
            // Only single sign-on names a session for its user. Other names change from run to run.
            ["assumed-role", role, _] if !role.starts_with("AWSReservedSSO_") => role,
            [.., last] => last,
            [] => "",
        };
        let words = name
            .split(|c: char| !c.is_ascii_alphanumeric())
            .filter(|word| !word.is_empty());
        let mut user = Vec::from_iter(words).join("-").to_lowercase();
        user.truncate(60);
        Self {
            partition: part(1).to_owned(),
            account_id: part(4).to_owned(),
            user,
        }
    }
}

pub(crate) fn has_own_key(cluster: &Cluster<Aws>) -> bool {
    cluster.config["auth"]["ssh_private_key"].is_string()
}

pub(crate) fn ssh_port(cluster: &Cluster<Aws>) -> i64 {
    cluster.config["auth"]["ssh_port"].as_i64().unwrap_or(22)
}

struct Preparation<'a> {
    cluster: &'a Cluster<'a, Aws>,
    identity: Identity,
    /// Those that the cluster has already.
    instances: Vec<Instance>,
    /// Each `node_config` over its launch template, by node type.
    nodes: BTreeMap<&'a str, Value>,
    changes: Changes,
    data: Data,
    /// For the host: each node type's resources and zones.
    node_types: Value,
}

pub(crate) fn prepare(cluster: &Cluster<Aws>, read_only: bool) -> Result<Prepared> {
    let caller = Api::of(cluster).send(STS.call("GetCallerIdentity", json!({})))?;
    let identity = Identity::from_arn(text(&caller["Arn"]));
    let mut instances = instance::of_cluster(cluster, vec![instance::live()])?;
    instances.retain(|instance| !instance.is_ending());
    let mut preparation = Preparation {
        cluster,
        data: Data {
            account_id: identity.account_id.clone(),
            prepared_at_ms: cluster.host.now_ms(),
            ..Data::default()
        },
        identity,
        instances,
        nodes: BTreeMap::new(),
        changes: Changes {
            read_only,
            described: Vec::new(),
        },
        node_types: json!({}),
    };
    let key = preparation.choose_key();
    let ssh_key = key
        .as_ref()
        .ok()
        .and_then(|key| Some(key.as_ref()?.local_name.clone()));
    match key.and_then(|key| preparation.run(key)) {
        Err(error) if !read_only || is_passing(&error) => return Err(error),
        // A cluster whose subnet, image or permissions are gone can still be used and removed.
        Err(Error { message, hint, .. }) => {
            preparation.data.cannot_launch = Some(Problem { message, hint });
            preparation.changes.described.clear();
        }
        Ok(()) => {}
    }
    let Preparation {
        identity,
        changes,
        mut data,
        node_types,
        ..
    } = preparation;
    if !changes.described.is_empty() {
        data.changed_at_ms = cluster.host.now_ms();
    }
    data.revision = digest(
        &json!([
            data.node_types,
            data.group.as_ref().map(|group| &group.id),
            data.key_name,
            data.head_profile,
            data.worker_profile,
        ])
        .to_string(),
    );
    Ok(Prepared {
        node_types,
        data: json!(data),
        location: Some(format!(
            "account {}, region {}",
            identity.account_id, cluster.provider.region
        )),
        account: Some(identity.user),
        ssh_key,
        changes: changes.described,
        ..Prepared::default()
    })
}

impl Preparation<'_> {
    fn api(&self) -> Api<'_> {
        Api::of(self.cluster)
    }

    /// Everything is looked up before anything is made.
    fn run(&mut self, key: Option<key::Key>) -> Result<()> {
        let cluster = self.cluster;
        key.as_ref()
            .map_or(Ok(()), |key| self.check_head_has(key))?;
        let mut launches = BTreeMap::new();
        for (name, node_type) in &cluster.node_types {
            let template =
                template::read(self.api(), &node_type.node_config).map_err(about(name))?;
            let launch = Launch {
                template,
                ..Launch::default()
            };
            self.nodes
                .insert(name, launch.merged(&node_type.node_config));
            launches.insert(name.clone(), launch);
        }
        let network = Network::read(cluster, self.nodes.values(), &self.instances)?;
        let mut sizes = BTreeMap::new();
        for (name, launch) in &mut launches {
            let node = &self.nodes[name.as_str()];
            let size = text(&node["InstanceType"]);
            if !sizes.contains_key(size) {
                sizes.insert(
                    size,
                    InstanceType::read(self.api(), size).map_err(about(name))?,
                );
            }
            launch.vcpus = sizes[size].vcpus;
            launch.image = self.find_image(node, &sizes[size]).map_err(about(name))?;
            launch.places = network.places(node).map_err(about(name))?;
            template::check_groups(node, launch).map_err(about(name))?;
            network::add_on_demand_places(cluster, node, launch);
            if launch.places.iter().any(|place| place.on_demand) {
                self.data.on_demand_fallbacks.push(name.clone());
            }
            if name == cluster.head_node_type() && crate::config::is_spot(node) {
                self.data.head_cannot_stop = Some("it is a spot instance".into());
            }
            let zones: Vec<_> = launch.places.iter().map(|place| &place.label).collect();
            let resources = sizes[size].resources(name == cluster.head_node_type());
            self.node_types[name] = json!({"resources": resources, "zones": zones});
        }
        self.data.needs_python = launches.values().any(|launch| launch.image.user.is_some())
            || has_only_default_setup(cluster);
        self.data.may_change = cloudwatch::is_used(cluster)
            || launches
                .values()
                .any(|it| !it.template.is_null() || it.image.name.is_empty());
        self.data.node_types = launches;
        self.data.key_name = key.as_ref().map(|key| key.name.clone());

        let group = self.plan_group(&network)?;
        self.make_roles()?;
        key.map_or(Ok(()), |key| self.import_key(key))?;
        self.data.group = group
            .map(|(group, vpc)| self.make_group(group, &vpc))
            .transpose()?;
        if cloudwatch::is_used(cluster) {
            self.data.dashboard = cloudwatch::prepare(cluster, &self.instances, &mut self.changes)?;
        }
        Ok(())
    }
}

fn about(node_type: &str) -> impl Fn(Error) -> Error {
    move |error| Error {
        message: format!("node type `{node_type}`: {}", error.message),
        ..error
    }
}

fn has_only_default_setup(cluster: &Cluster<Aws>) -> bool {
    let is_default = |commands: &Value| {
        items(commands)
            .iter()
            .all(|it| text(it).starts_with(DEFAULT_SETUP))
    };
    let node_types = cluster.config["available_node_types"].as_object();
    let sections = node_types
        .into_iter()
        .flat_map(|types| types.values())
        .chain([&cluster.config]);
    let keys = [
        "initialization_commands",
        "head_setup_commands",
        "worker_setup_commands",
    ];
    let has_default = !items(&cluster.config["setup_commands"]).is_empty();
    has_default
        && sections
            .flat_map(|section| keys.map(|key| &section[key]))
            .all(is_default)
}
