//! Compute configs: a cluster's cloud, and the types and numbers of its nodes.

use raylift_sdk::Result;
use raylift_sdk::managed::fingerprint;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::Cluster;
use crate::api::{Api, Id, essence, not_found};
use crate::config::{NameOr, numbered};

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Compute {
    /// None for one that is yet to be registered.
    pub(crate) id: Option<String>,
    pub(crate) name: String,
    pub(crate) config: Value,
    archived_at: Option<String>,
    version: Option<u32>,
    /// It was made for one workspace's file, and is not listed by its name.
    #[serde(default)]
    pub(crate) anonymous: bool,
}

pub(crate) const CROSS_ZONE: &str = "allow-cross-zone-autoscaling";
/// What Anyscale's client repeats in `deployment_configs`.
const OF_A_DEPLOYMENT: [&str; 6] = [
    "head_node_type",
    "worker_node_types",
    "allowed_azs",
    "auto_select_worker_config",
    "flags",
    "advanced_configurations_json",
];

/// The version -1 is the newest.
fn search(
    api: &Api,
    name: &str,
    version: Option<u32>,
    cloud_id: Option<&str>,
) -> Result<Vec<Compute>> {
    let version = version.map_or(-1, i64::from);
    let query = json!({
        "orgwide": true, "name": {"equals": name}, "version": version, "include_anonymous": true, "archive_status": "ALL",
        "cloud_id": cloud_id,
    });
    api.all(api.post("/api/v2/compute_templates/search", &[], &essence(&query)))
}

pub(crate) fn by_name(api: &Api, typed: &str, cloud_id: Option<&str>) -> Result<Compute> {
    let (name, version) = numbered(typed).unwrap_or((typed, None));
    match search(api, name, version, cloud_id)?.into_iter().next() {
        None => Err(not_found(format!("there is no compute config `{typed}`"))
            .hint("`anyscale compute-config list` shows yours")),
        Some(Compute {
            archived_at: Some(_),
            ..
        }) => Err(not_found(format!("compute config `{typed}` is archived"))),
        Some(found) => Ok(found),
    }
}

/// Where Anyscale keeps the amount of one of Ray's resources.
pub(crate) fn slot_of<'a>(resources: &'a mut Value, resource: &str) -> &'a mut Value {
    match resource {
        "CPU" | "GPU" | "memory" | "object_store_memory" => &mut resources[resource.to_lowercase()],
        _ => &mut resources["custom_resources"][resource],
    }
}

fn node_type(cluster: &Cluster, name: &str) -> Value {
    let (of_type, mut resources) = (&cluster.node_types[name], json!({}));
    for (resource, amount) in &of_type.resources {
        *slot_of(&mut resources, resource) = (*amount as u64).into();
    }
    let mut node = json!(of_type.node_config);
    (node["name"], node["resources"]) = (name.into(), resources);
    node
}

fn from_node_types(cluster: &Cluster) -> Value {
    let worker = |(name, limits): (&String, &raylift_sdk::NodeType<_>)| {
        let mut node = node_type(cluster, name);
        node["min_workers"] = limits.min_workers.min(limits.max_workers).into();
        node["max_workers"] = limits.max_workers.into();
        node
    };
    let workers: Vec<_> = cluster
        .node_types
        .iter()
        .filter(|(_, limits)| limits.max_workers > 0)
        .map(worker)
        .collect();
    let mut head = node_type(cluster, cluster.head_node_type());
    head["fallback_to_ondemand"] = Value::Null;
    json!({"head_node_type": head, "worker_node_types": workers, "max_workers": cluster.config["max_workers"]})
}

/// Every worker has one of this resource, so a limit on it is a limit on workers.
const WORKER: &str = "raylift-worker";

/// Anyscale ignores a compute config's own `max_workers`. It obeys each type's, and `max_resources`.
fn limit_workers(mut config: Value) -> Value {
    let Some(limit) = config["max_workers"].as_u64() else {
        return config;
    };
    let Some(types) = config
        .get_mut("worker_node_types")
        .and_then(Value::as_array_mut)
    else {
        return config;
    };
    let most = |of_type: &Value| {
        of_type["max_workers"]
            .as_u64()
            .map_or(limit, |own| own.min(limit))
    };
    types
        .iter_mut()
        .for_each(|of_type| of_type["max_workers"] = most(of_type).into());
    if types.iter().map(most).sum::<u64>() > limit {
        types
            .iter_mut()
            .for_each(|of_type| of_type["resources"]["custom_resources"][WORKER] = 1.into());
        config["flags"]["max_resources"][WORKER] = limit.into();
    }
    config
}

/// The compute config that the file itself holds, without a cloud unless it has named one.
pub(crate) fn described(cluster: &Cluster) -> Option<Value> {
    as_written(cluster).map(limit_workers)
}

fn as_written(cluster: &Cluster) -> Option<Value> {
    // raylift gives two empty types to a file that has none.
    let has_types = cluster
        .node_types
        .values()
        .any(|of_type| of_type.node_config.instance_type.is_some());
    match &cluster.provider.compute {
        Some(NameOr::Inline(inline)) => Some(essence(&inline.clone().into())),
        None if has_types => Some(essence(&from_node_types(cluster))),
        _ => None,
    }
}

/// None where the file is silent. `cloud_id` is for one that names no cloud.
pub(crate) fn wanted(
    cluster: &Cluster,
    api: &Api,
    named_cloud: Option<&str>,
    cloud_id: &str,
) -> Result<Option<Compute>> {
    if let Some(NameOr::Name(typed)) = &cluster.provider.compute {
        return by_name(api, typed, named_cloud).map(Some);
    }
    Ok(described(cluster).map(|config| Compute::new(config, cloud_id)))
}

impl Compute {
    /// Its name comes from its contents, so an equal one is found again.
    fn new(mut config: Value, cloud_id: &str) -> Self {
        // With an empty region, Anyscale takes the cloud's.
        for (key, default) in [("cloud_id", cloud_id), ("region", "")] {
            config[key] = config.get(key).cloned().unwrap_or(default.into());
        }
        Self {
            id: None,
            name: format!("raylift-{}", fingerprint(&config)),
            config,
            archived_at: None,
            version: None,
            anonymous: true,
        }
    }

    pub(crate) fn label(&self) -> String {
        self.version.map_or(self.name.clone(), |version| {
            format!("{}:{version}", self.name)
        })
    }

    /// As a cluster file would have it.
    pub(crate) fn as_inline(&self) -> Value {
        let mut config = self.config.clone();
        config["cloud"] = Value::Null;
        if raylift_sdk::json::items(&config["deployment_configs"]).len() < 2 {
            config["deployment_configs"] = Value::Null;
        }
        essence(&config)
    }

    pub(crate) fn get(api: &Api, id: &str) -> Result<Self> {
        api.one(api.get("/api/v2/compute_templates/{}", &[id]))
    }

    pub(crate) fn default_of(api: &Api, cloud_id: &str) -> Result<Self> {
        Ok(Self::new(
            essence(&api.one(api.get("/api/v2/compute_templates/default/{}", &[cloud_id]))?),
            cloud_id,
        ))
    }

    pub(crate) fn cloud_id(&self) -> &str {
        self.config["cloud_id"].as_str().unwrap_or_default()
    }

    pub(crate) fn least_workers(&self) -> u64 {
        let types = self.config["worker_node_types"]
            .as_array()
            .into_iter()
            .flatten();
        types
            .filter_map(|of_type| of_type["min_workers"].as_u64())
            .sum()
    }

    pub(crate) fn ignores_max_workers(&self) -> bool {
        self.config != limit_workers(self.config.clone())
    }

    /// Whether it has all that the file says, but nothing that enforces the file's `max_workers`.
    pub(crate) fn lacks_only_the_limit(&self, cluster: &Cluster) -> bool {
        let unlimited =
            as_written(cluster).filter(|written| *written != limit_workers(written.clone()));
        let unlimited = unlimited.map(|config| Self::new(config, self.cloud_id()));
        unlimited.is_some_and(|unlimited| self.beside(&unlimited) == unlimited.beside(&unlimited))
    }

    /// Its config, without what has no effect and what Anyscale fills in where `wanted` leaves it out.
    pub(crate) fn beside(&self, wanted: &Self) -> Value {
        let is_left_out = |key: &str| wanted.config[key].is_null() || wanted.config[key] == "";
        let is_filled_in = |key: &str, value: &Value| match key {
            "cloud" | "max_workers" => true,
            "region" | "idle_termination_minutes" | "deployment_configs" => is_left_out(key),
            "allowed_azs" => *value == json!(["any"]),
            _ => false,
        };
        let mut config = self.config.clone();
        // Anyscale's client gives every head the same name, and spells this default out.
        if let Some(name) = config.pointer_mut("/head_node_type/name") {
            name.take();
        }
        if let Some(Value::Object(flags)) = config.get_mut("flags") {
            flags.retain(|flag, value| flag != CROSS_ZONE || *value != false);
        }
        let entries = config.as_object().cloned().unwrap_or_default().into_iter();
        essence(
            &entries
                .filter(|(key, value)| !is_filled_in(key, value))
                .collect::<Map<_, _>>()
                .into(),
        )
    }

    /// Gives its id, and registers it only if nobody has.
    pub(crate) fn register(&self, api: &Api, project_id: &str) -> Result<String> {
        if let Some(id) = &self.id {
            return Ok(id.clone());
        }
        let earlier = search(api, &self.name, None, None)?;
        let fits =
            |found: &&Self| found.archived_at.is_none() && found.beside(self) == self.beside(self);
        if let Some(id) = earlier.iter().find(fits).and_then(|found| found.id.clone()) {
            return Ok(id);
        }
        let mut config = self.config.clone();
        if config["deployment_configs"].is_null() {
            let deployment: Map<_, _> = OF_A_DEPLOYMENT
                .map(|key| (key.to_owned(), config[key].clone()))
                .into_iter()
                .collect();
            config["deployment_configs"] = json!([essence(&deployment.into())]);
        }
        let body = json!({
            "name": self.name, "project_id": project_id, "config": config,
            "anonymous": true, "new_version": !earlier.is_empty(),
        });
        Ok(api
            .one::<Id>(api.post("/api/v2/compute_templates/", &[], &body))?
            .id)
    }
}
