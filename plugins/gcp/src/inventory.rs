//! What exists: instances, TPU nodes and queued resources, and each as a machine.

use raylift_sdk::http::Request;
use raylift_sdk::{
    Access, Cluster, Computer, Error, ErrorKind, Machine, MachineState, Result, SshAccess, Tags,
    tag,
};
use serde_json::{Value, json};

use crate::Gcp;
use crate::api::{Api, Failure, items, last_part, text};
use crate::config::{self, Config};
use crate::failure::Cause;
use crate::tpu::Slice;

/// The start of the key with which it was created. Names come again, and ids must not.
pub(crate) const MARK: &str = "raylift-mark";
/// `cache_stopped_nodes` keeps it for later, so it is no machine of the cluster's.
pub(crate) const PARKED: &str = "raylift-parked";

/// Ray's provider tells the two kinds by these.
pub(crate) fn name_for(unit: &str, tpu: bool) -> String {
    format!("{unit}-{}", if tpu { "tpu" } else { "compute" })
}

pub(crate) fn id_for(name: &str, zone: &str, mark: &str) -> String {
    format!("{name}.{zone}.{mark}")
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Resource {
    pub(crate) name: String,
    pub(crate) zone: String,
    pub(crate) tpu: bool,
    /// The instance or the node. Null while a queued resource has none.
    pub(crate) body: Value,
    /// Null unless it came through a queue.
    pub(crate) queued: Value,
}

fn host(
    internal: &Value,
    external: &Value,
    provider: &Config,
    resources: Value,
) -> Option<Computer> {
    let address = external
        .as_str()
        .filter(|_| !provider.use_internal_ips)
        .or(internal.as_str())?
        .to_owned();
    Some(Computer {
        ip: Some(internal.as_str()?.to_owned()),
        access: Access::Ssh(SshAccess {
            address,
            port: None,
        }),
        start_env: Vec::new(),
        resources: resources.to_string(),
    })
}

impl Resource {
    pub(crate) fn instance(body: &Value) -> Self {
        Self {
            name: text(&body["name"]).into(),
            zone: last_part(&body["zone"]).into(),
            body: body.clone(),
            ..Self::default()
        }
    }

    pub(crate) fn node(body: &Value) -> Self {
        let zone = text(&body["name"])
            .split('/')
            .nth(3)
            .unwrap_or_default()
            .to_owned();
        Self {
            name: last_part(&body["name"]).into(),
            zone,
            tpu: true,
            body: body.clone(),
            queued: Value::Null,
        }
    }

    /// Joins each queued resource to its node, or adds it without one.
    pub(crate) fn add_queued(all: &mut Vec<Self>, queued: &Value) {
        let name = text(&queued["tpu"]["nodeSpec"][0]["nodeId"]).to_owned();
        let waiting = Self {
            name,
            body: Value::Null,
            queued: queued.clone(),
            ..Self::node(queued)
        };
        match all
            .iter_mut()
            .find(|known| known.tpu && (&known.name, &known.zone) == (&waiting.name, &waiting.zone))
        {
            Some(node) => node.queued = waiting.queued,
            None => all.push(waiting),
        }
    }

    pub(crate) fn labels(&self) -> Tags {
        let node = if self.body.is_null() {
            &self.queued["tpu"]["nodeSpec"][0]["node"]
        } else {
            &self.body
        };
        serde_json::from_value(node["labels"].clone()).unwrap_or_default()
    }

    pub(crate) fn label(&self, key: &str) -> Option<String> {
        self.labels().remove(key).filter(|value| !value.is_empty())
    }

    /// One that Ray's provider made keeps the id by which Ray knows it.
    pub(crate) fn id(&self) -> String {
        match self.label(MARK) {
            Some(mark) => id_for(&self.name, &self.zone, &mark),
            None => self.body["name"].as_str().unwrap_or(&self.name).to_owned(),
        }
    }

    pub(crate) fn status(&self) -> &str {
        text(&self.body[if self.tpu { "state" } else { "status" }])
    }

    pub(crate) fn state(&self) -> (MachineState, String) {
        let (status, queue) = (self.status(), text(&self.queued["state"]["state"]));
        let state = match (queue, status) {
            ("CREATING" | "ACCEPTED" | "WAITING_FOR_RESOURCES", "") | (_, "PENDING") => {
                MachineState::Queued
            }
            ("DELETING", _) => MachineState::Terminating,
            ("FAILED" | "SUSPENDING" | "SUSPENDED", _) | (_, "PREEMPTED") => MachineState::Failed,
            ("PROVISIONING" | "ACTIVE", "") => MachineState::Pending,
            (_, "DELETING") => MachineState::Terminating,
            (_, "RUNNING" | "READY") => MachineState::Running,
            // For an instance that is its word for stopped. A TPU in that state never comes back.
            (_, "TERMINATED") if self.tpu => MachineState::Failed,
            (_, "TERMINATED" | "STOPPED" | "SUSPENDED") => MachineState::Stopped,
            (
                _,
                "PROVISIONING" | "STAGING" | "CREATING" | "STARTING" | "RESTARTING" | "REIMAGING",
            ) => MachineState::Pending,
            (_, "STOPPING" | "SUSPENDING" | "PENDING_STOP" | "DEPROVISIONING") => {
                MachineState::Pending
            }
            _ => MachineState::Unknown,
        };
        let detail = [
            &self.queued["state"]["failedData"]["error"]["message"],
            &self.body["statusMessage"],
            &self.body["healthDescription"],
        ];
        let detail = detail
            .into_iter()
            .find_map(Value::as_str)
            .map(|detail| format!(": {detail}"))
            .unwrap_or_default();
        let subject = if queue.is_empty() || queue == "ACTIVE" && !status.is_empty() {
            format!("it is {status}")
        } else {
            format!("its queued resource is {queue}")
        };
        (state, subject + &detail)
    }

    /// Ray's provider leaves a cached instance stopped, with no label of its own.
    pub(crate) fn is_parked(&self, provider: &Config) -> bool {
        let by_ray = provider.cache_stopped_nodes
            && self.label(tag::CLUSTER_ID).is_none()
            && self.state().0 == MachineState::Stopped;
        !self.tpu && (self.label(PARKED).is_some() || by_ray)
    }

    fn hosts(&self, provider: &Config) -> Option<Vec<Computer>> {
        if !self.tpu {
            let interface = &self.body["networkInterfaces"][0];
            return Some(vec![host(
                &interface["networkIP"],
                &interface["accessConfigs"][0]["natIP"],
                provider,
                Value::Null,
            )?]);
        }
        // With 0 for the others, in case the file gives every host the resource.
        let slice = Slice::of_type(text(&self.body["acceleratorType"])).ok();
        let each = |(index, endpoint): (usize, &Value)| {
            let resources = slice
                .as_ref()
                .map(|slice| json!({slice.head_resource(): u8::from(index == 0)}));
            host(
                &endpoint["ipAddress"],
                &endpoint["accessConfig"]["externalIp"],
                provider,
                resources.unwrap_or_default(),
            )
        };
        items(&self.body["networkEndpoints"])
            .iter()
            .enumerate()
            .map(each)
            .collect()
    }

    /// Whether it is of a spot type, and was created on demand because no zone had spot capacity.
    fn fell_back(&self, cluster: &Cluster<Gcp>) -> bool {
        let node_type = self
            .label(tag::NODE_TYPE)
            .and_then(|name| cluster.node_types.get(&name));
        node_type.is_some_and(|node_type| config::is_spot(&node_type.node_config))
            && self.queued["spot"].is_null()
            && self
                .body
                .as_object()
                .is_some_and(|body| !config::is_spot(body))
    }

    /// Google's limit is set when an instance is created, so a later `max_age_minutes` cannot be a longer one.
    fn age_conflict(&self, cluster: &Cluster<Gcp>) -> Option<Value> {
        let node_type = cluster.node_types.get(&self.label(tag::NODE_TYPE)?)?;
        let has_own_limit = config::scheduling(&node_type.node_config)
            .contains_key("maxRunDuration")
            || node_type.node_config.contains_key("sourceInstanceTemplate");
        let limit = &self.body["scheduling"]["maxRunDuration"]["seconds"];
        let seconds: u64 = limit.as_str()?.parse().ok()?;
        if has_own_limit || seconds >= config::longest_run(cluster).unwrap_or(u64::MAX) {
            return None;
        }
        let minutes = seconds.saturating_sub(config::GRACE_S) / 60;
        Some(json!({
            "message": format!("it was created with `max_age_minutes: {minutes}`, and Google cannot extend that limit"),
            "hint": format!("set it to at most {minutes}, or remove the cluster first with `raylift down`"),
        }))
    }

    pub(crate) fn machine(&self, cluster: &Cluster<Gcp>) -> Option<Machine> {
        let provider = &cluster.provider;
        let mut hosts = self.hosts(provider).unwrap_or_default();
        if let Some(host) = hosts
            .first_mut()
            .filter(|_| provider.use_iap && !cluster.on_head && !self.tpu)
        {
            let url = provider
                .endpoints
                .iap_tunnel
                .as_deref()
                .unwrap_or("https://tunnel.cloudproxy.app");
            let target = json!({"url": url, "credential": "google", "project": provider.project_id, "zone": self.zone, "instance": self.name});
            host.access = Access::Other(json!({"iap": target}).to_string());
        }
        let (state, reason) = match self.state() {
            (state, _)
                if !self.is_parked(provider)
                    && state == MachineState::Running
                    && hosts.is_empty() =>
            {
                (MachineState::Pending, "it has no address yet".into())
            }
            state if !self.is_parked(provider) => state,
            (MachineState::Stopped, _) if provider.cache_stopped_nodes => return None,
            (MachineState::Pending, reason) if provider.cache_stopped_nodes => {
                (MachineState::Terminating, reason)
            }
            _ => (
                MachineState::Failed,
                "`cache_stopped_nodes` has kept it".into(),
            ),
        };
        Some(Machine {
            // Google stops only a TPU that is a single host.
            extra: json!({
                "cannot_stop": hosts.len() > 1,
                "on_demand": self.fell_back(cluster),
                "cannot_launch": self.age_conflict(cluster),
            })
            .to_string(),
            hosts,
            ..Machine::new(&self.id(), None, Access::None)
                .with_tags(self.labels())
                .with_state(state, reason)
        })
    }

    /// A request about it. For a TPU the verb is a custom method.
    pub(crate) fn request(&self, api: &Api, method: &str, verb: Option<&str>) -> Request {
        match (self.tpu, verb) {
            (true, Some(verb)) => api.tpu(
                method,
                &[&self.zone, "nodes", &format!("{}:{verb}", self.name)],
            ),
            (true, None) => api.tpu(method, &[&self.zone, "nodes", &self.name]),
            (false, _) => api.compute(
                method,
                &[
                    &["zones", &self.zone, "instances", &self.name],
                    verb.as_slice(),
                ]
                .concat(),
            ),
        }
    }

    pub(crate) fn set_labels(&self, api: &Api, labels: &Tags) -> Request {
        if self.tpu {
            return self
                .request(api, "PATCH", None)
                .query("updateMask", "labels")
                .json(&json!({"labels": labels}));
        }
        self.request(api, "POST", Some("setLabels"))
            .json(&json!({"labels": labels, "labelFingerprint": self.body["labelFingerprint"]}))
    }

    pub(crate) fn delete(&self, api: &Api) -> Request {
        match self.queued.is_null() {
            true => self.request(api, "DELETE", None),
            false => api
                .tpu(
                    "DELETE",
                    &[
                        &self.zone,
                        "queuedResources",
                        last_part(&self.queued["name"]),
                    ],
                )
                .query("force", true),
        }
    }
}

/// A TPU's own instances carry its labels, and must not count a second time.
pub(crate) fn instances(list: &Value) -> impl Iterator<Item = Resource> {
    items(list)
        .iter()
        .filter(|instance| instance["labels"]["tpu_cores"].is_null())
        .map(Resource::instance)
}

/// Adds the nodes and the queued resources of these pages.
pub(crate) fn add_tpus(all: &mut Vec<Resource>, pages: &[Value]) -> Result<()> {
    if let Some(place) = pages
        .iter()
        .flat_map(|page| items(&page["unreachable"]))
        .next()
    {
        return Err(Error::new(
            ErrorKind::Transient,
            format!("the TPUs in `{}` cannot be listed just now", text(place)),
        ));
    }
    all.extend(
        pages
            .iter()
            .flat_map(|page| items(&page["nodes"]))
            .map(Resource::node),
    );
    pages
        .iter()
        .flat_map(|page| items(&page["queuedResources"]))
        .for_each(|queued| Resource::add_queued(all, queued));
    Ok(())
}

fn instance_list(api: &Api, zone: &str, cluster: &str, head_only: bool) -> Request {
    let head = if head_only {
        format!(" AND (labels.{} = \"head\")", tag::KIND)
    } else {
        String::new()
    };
    api.compute("GET", &["zones", zone, "instances"]).query(
        "filter",
        format!("(labels.{} = \"{cluster}\"){head}", tag::CLUSTER),
    )
}

/// The cluster's resources in all its zones, the parked ones too.
pub(crate) fn list(cluster: &Cluster<Gcp>, head_only: bool) -> Result<Vec<Resource>> {
    let (api, mut requests) = (Api::of(cluster)?, Vec::new());
    let head_is_tpu = cluster
        .node_types
        .get(config::head_type(cluster))
        .is_some_and(|head| config::is_tpu(&head.node_config));
    for zone in cluster.provider.zones() {
        requests.push(instance_list(&api, zone, &cluster.name, head_only));
        if head_is_tpu
            || ((config::has_tpus(cluster) || cluster.provider.look_for_tpus) && !head_only)
        {
            requests.extend(["nodes", "queuedResources"].map(|kind| api.tpu("GET", &[zone, kind])));
        }
    }
    // There are no TPUs with their API turned off, or in a zone that has none, and the rest must still be found.
    let tpus = api.tpu("GET", &[]).url;
    let is_off = |request: &Request, failure: &Failure| {
        matches!(failure.cause, Cause::ApiIsOff | Cause::NotInZone)
            && request.url.starts_with(&tpus)
    };
    let lists = requests
        .iter()
        .zip(api.lists(&requests))
        .filter(|(request, list)| !list.as_ref().is_err_and(|failure| is_off(request, failure)));
    let pages = lists
        .map(|(_, list)| list)
        .collect::<Result<Vec<_>, _>>()?
        .concat();
    let mut all: Vec<_> = pages
        .iter()
        .flat_map(|page| instances(&page["items"]))
        .collect();
    add_tpus(&mut all, &pages)?;
    all.retain(|resource| resource.label(tag::CLUSTER).as_ref() == Some(&cluster.name));
    Ok(all)
}

/// The resource with each id, or none where it is gone.
pub(crate) fn find(cluster: &Cluster<Gcp>, ids: &[&String]) -> Result<Vec<Option<Resource>>> {
    // One instance is fetched by itself, or tagging each of many would list them all each time.
    let all = match ids {
        [] => Vec::new(),
        [id] if id.matches('.').count() == 2 && id.contains("-compute.") => {
            let (api, parts) = (Api::of(cluster)?, id.split('.').collect::<Vec<_>>());
            match api
                .all([api.compute("GET", &["zones", parts[1], "instances", parts[0]])])
                .remove(0)
            {
                Err(failure) if failure.status == 404 => Vec::new(),
                reply => vec![Resource::instance(&reply?)],
            }
        }
        _ => list(cluster, false)?,
    };
    let by_id: std::collections::BTreeMap<_, _> = all
        .into_iter()
        .map(|resource| (resource.id(), resource))
        .collect();
    Ok(ids.iter().map(|id| by_id.get(*id).cloned()).collect())
}
