//! The cluster file, and all that can be checked in it offline.

use raylift_sdk::{Cluster, Normalized};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::Gcp;
use crate::tpu::Slice;

/// An `Instance` of the Compute Engine API, or a `Node` of the TPU API. Google judges its fields.
pub(crate) type NodeConfig = Map<String, Value>;

#[derive(Default, Deserialize, JsonSchema)]
pub struct Config {
    /// The project's id, not its name or number.
    pub(crate) project_id: Option<String>,
    /// Only the names of Ray's key files need it.
    pub(crate) region: Option<String>,
    /// The zone of the machines, such as `us-west1-a`.
    pub(crate) availability_zone: String,
    /// Zones of the same region, to try in this order when a zone has no capacity.
    #[serde(default)]
    pub(crate) fallback_zones: Vec<String>,
    /// Make a spot type's machines on demand, once every zone has refused them as spot.
    #[serde(default)]
    pub(crate) on_demand_fallback: bool,
    /// A service account's key or a token. The plugin gets only a handle in its place.
    #[allow(dead_code, reason = "it is here for the schema")]
    gcp_credentials: Option<Value>,
    /// Give the machines no public address, and reach them at their internal ones.
    #[serde(default)]
    pub(crate) use_internal_ips: bool,
    /// Give the machines no public address, and reach them through Identity-Aware Proxy.
    #[serde(default)]
    pub(crate) use_iap: bool,
    /// The subnet for node types that name none: `NAME`, or for Shared VPC `projects/HOST/regions/REGION/subnetworks/NAME`.
    pub(crate) subnetwork: Option<String>,
    /// The service account of new workers whose type names none: its email address, or `true` for one with few permissions.
    pub(crate) worker_service_account: Option<WorkerAccount>,
    /// How long a queued TPU waits in one zone before the next of `fallback_zones` is tried. The default is 300.
    pub(crate) queue_wait_s: Option<u32>,
    /// Stop instances in place of deleting them, and start them again when they are wanted.
    #[serde(default)]
    pub(crate) cache_stopped_nodes: bool,
    /// Create the project if it does not exist.
    #[serde(default)]
    pub(crate) create_project: bool,
    /// When the project's metadata is full, drop the older half of the launchers' SSH keys.
    #[serde(default)]
    pub(crate) trim_ssh_keys: bool,
    /// Look for the cluster's TPUs although no node type is one. `list --provider gcp` sets it where it finds some.
    #[serde(default)]
    pub(crate) look_for_tpus: bool,
    #[serde(default)]
    pub(crate) endpoints: Endpoints,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
pub(crate) enum WorkerAccount {
    Made(bool),
    Named(String),
}

/// In place of `https://SERVICE.googleapis.com`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Endpoints {
    /// The Compute Engine API.
    pub(crate) compute: Option<String>,
    /// The TPU API.
    pub(crate) tpu: Option<String>,
    /// The IAM API.
    pub(crate) iam: Option<String>,
    /// The Resource Manager API.
    pub(crate) cloudresourcemanager: Option<String>,
    /// The OS Login API.
    pub(crate) oslogin: Option<String>,
    /// Identity-Aware Proxy's tunnels, in place of `https://tunnel.cloudproxy.app`.
    pub(crate) iap_tunnel: Option<String>,
    /// The Cloud Billing API, for prices. With `compute` set and this not, no price is looked up.
    pub(crate) cloudbilling: Option<String>,
}

impl Config {
    pub(crate) fn region(&self) -> &str {
        region_of(&self.availability_zone)
    }

    /// Whether new machines are to get no public address.
    pub(crate) fn is_private(&self) -> bool {
        self.use_internal_ips || self.use_iap
    }

    pub(crate) fn zones(&self) -> Vec<&str> {
        let mut zones = vec![self.availability_zone.as_str()];
        for zone in &self.fallback_zones {
            if !zones.contains(&zone.as_str()) {
                zones.push(zone);
            }
        }
        zones
    }
}

pub(crate) fn region_of(zone: &str) -> &str {
    zone.rsplit_once('-').map_or(zone, |(region, _)| region)
}

pub(crate) fn is_tpu(node: &NodeConfig) -> bool {
    !node.contains_key("machineType")
        && (node.contains_key("acceleratorType") || node.contains_key("acceleratorConfig"))
}

pub(crate) fn has_account(node: &NodeConfig) -> bool {
    node.contains_key("serviceAccounts") || node.contains_key("serviceAccount")
}

pub(crate) fn has_tpus(cluster: &Cluster<Gcp>) -> bool {
    cluster
        .node_types
        .values()
        .any(|node_type| is_tpu(&node_type.node_config))
}

pub(crate) fn head_type<'a>(cluster: &'a Cluster<Gcp>) -> &'a str {
    cluster.config["head_node_type"]
        .as_str()
        .unwrap_or_default()
}

/// Ray's examples write `scheduling` as a list of one-key mappings. The API has one object.
pub(crate) fn scheduling(node: &NodeConfig) -> Map<String, Value> {
    let typed = node
        .get(if is_tpu(node) {
            "schedulingConfig"
        } else {
            "scheduling"
        })
        .unwrap_or(&Value::Null);
    let parts = typed
        .as_array()
        .map_or(std::slice::from_ref(typed), Vec::as_slice);
    parts
        .iter()
        .filter_map(Value::as_object)
        .flatten()
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

pub(crate) fn is_spot(node: &NodeConfig) -> bool {
    let scheduling = Value::from(scheduling(node));
    scheduling["preemptible"] == true
        || scheduling["spot"] == true
        || scheduling["provisioningModel"] == "SPOT"
}

pub(crate) fn falls_back(cluster: &Cluster<Gcp>, node: &NodeConfig) -> bool {
    cluster.provider.on_demand_fallback && is_spot(node)
}

/// Why the head cannot be stopped with all that is on its disks.
pub(crate) fn head_cannot_stop(cluster: &Cluster<Gcp>) -> Option<&'static str> {
    let head = &cluster.node_types.get(head_type(cluster))?.node_config;
    let disks = head.get("disks").and_then(Value::as_array);
    if is_tpu(head) && is_spot(head) {
        Some("it is a spot TPU")
    } else {
        let has_local_ssd = disks
            .into_iter()
            .flatten()
            .any(|disk| disk["type"] == "SCRATCH");
        has_local_ssd.then_some("it has a local SSD")
    }
}

fn is_label(text: &str) -> bool {
    text.chars().count() <= 63
        && text.chars().all(|c| {
            c.is_ascii_digit() || "-_".contains(c) || (c.is_alphabetic() && !c.is_uppercase())
        })
}

const LABEL_RULE: &str =
    "it becomes a label, so use up to 63 lower-case letters, digits, `-` and `_`";

fn check_place(provider: &Config, found: &mut Normalized) {
    let is_plain = |text: &str, others: &str| {
        !text.is_empty()
            && text
                .chars()
                .all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-') || others.contains(c))
    };
    match provider.project_id.as_deref() {
        None => found.warning(
            "/provider/project_id",
            "`project_id` is not set",
            "`up` needs it",
        ),
        Some(id) if !is_plain(id, ".:") => {
            found.error(
                "/provider/project_id",
                format!("`{id}` is not a project's id"),
                "`gcloud projects list` shows the ids",
            );
        }
        Some(_) => {}
    }
    let region = region_of(&provider.availability_zone);
    let fallbacks = provider
        .fallback_zones
        .iter()
        .enumerate()
        .map(|(at, zone)| (format!("/provider/fallback_zones/{at}"), zone));
    for (path, zone) in [(
        "/provider/availability_zone".to_owned(),
        &provider.availability_zone,
    )]
    .into_iter()
    .chain(fallbacks)
    {
        if !is_plain(zone, "") || zone.matches('-').count() < 2 {
            found.error(
                &path,
                format!("`{zone}` is not a zone"),
                "give one such as `us-west1-a`; more go in `fallback_zones`",
            );
        } else if region_of(zone) != region {
            found.error(
                &path,
                format!("`{zone}` is not in `{region}`"),
                "a cluster's machines share one subnet, and so one region",
            );
        }
    }
    if provider
        .region
        .as_ref()
        .is_some_and(|typed| typed != region)
    {
        found.warning(
            "/provider/region",
            format!("the zone is in `{region}`, which is the region that is used"),
            "",
        );
    }
}

fn check_node(node: &NodeConfig, path: &str, is_head: bool, found: &mut Normalized) {
    for (key, value) in node
        .get("labels")
        .and_then(Value::as_object)
        .into_iter()
        .flatten()
    {
        if !is_label(key)
            || !value
                .as_str()
                .is_some_and(|value| is_label(value) || value.contains("${secret:"))
        {
            found.error(
                &format!("{path}/labels"),
                format!("the label `{key}` is not one that Google takes"),
                "its value must be text, and both must be up to 63 lower-case letters, digits, `-` and `_`",
            );
        }
    }
    for key in ["labels", "networkConfig", "metadata"]
        .into_iter()
        .filter(|key| node.get(*key).is_some_and(|value| !value.is_object()))
    {
        found.error(
            &format!("{path}/{key}"),
            format!("`{key}` must be a mapping"),
            "",
        );
    }
    if node.contains_key("name") {
        found.warning(
            &format!("{path}/name"),
            "`name` has no effect, since each machine gets its own",
            "remove it",
        );
    }
    if !is_tpu(node) {
        if !node.get("machineType").map_or(
            node.contains_key("sourceInstanceTemplate"),
            Value::is_string,
        ) {
            let hint = "an instance needs `machineType` or `sourceInstanceTemplate`, and a TPU `acceleratorType` or `acceleratorConfig`";
            found.error(
                path,
                "this says neither which instance nor which TPU to make",
                hint,
            );
        }
        return;
    }
    match Slice::of(node) {
        Err((key, problem)) => found.error(&format!("{path}/{key}"), problem, ""),
        Ok(slice) if is_head && slice.hosts > 1 => {
            let message = format!(
                "a `{}` has {} hosts, and a head must be one",
                slice.name, slice.hosts
            );
            found.error(
                path,
                message,
                "give the head a type of its own, such as a small instance",
            );
        }
        Ok(slice) if !slice.is_whole => found.warning(
            path,
            format!("a `{}` is no whole number of hosts", slice.name),
            "`gcloud compute tpus accelerator-types list` shows the sizes",
        ),
        Ok(_) => {}
    }
    if !node.contains_key("runtimeVersion") {
        found.warning(
            path,
            "Google needs a `runtimeVersion` for a TPU",
            "`gcloud compute tpus tpu-vm versions list` shows them",
        );
    }
}

/// Checks that autostop can do what the file asks of it.
fn check_autostop(cluster: &Cluster<Gcp>, node: &NodeConfig, path: &str, found: &mut Normalized) {
    let options = &cluster.config["raylift"];
    if options["autostop"]["action"] == "stop"
        && is_tpu(node)
        && Slice::of(node).is_ok_and(|slice| slice.hosts > 1)
    {
        found.warning(
            path,
            "Google cannot stop a TPU slice of several hosts, so autostop will delete it",
            "",
        );
    }
}

fn check_access(cluster: &Cluster<Gcp>, found: &mut Normalized) {
    let provider = &cluster.provider;
    if provider.use_iap && has_tpus(cluster) {
        let hint =
            "use `use_internal_ips` from inside the network, or with an `auth.ssh_proxy_command`";
        found.error(
            "/provider/use_iap",
            "raylift cannot reach a TPU through IAP",
            hint,
        );
    }
    if provider.use_iap && cluster.config["auth"]["ssh_proxy_command"].is_string() {
        found.error(
            "/provider/use_iap",
            "`auth.ssh_proxy_command` says how to reach the machines already",
            "keep one",
        );
    }
    let region = provider.region();
    if let Some(link) = provider.subnetwork.as_ref().filter(|link| {
        link.is_empty()
            || (link.contains('/') && !link.contains(&format!("regions/{region}/subnetworks/")))
    }) {
        let hint =
            format!("write its name, or `projects/PROJECT/regions/{region}/subnetworks/NAME`");
        found.error(
            "/provider/subnetwork",
            format!("`{link}` is not a subnet in `{region}`"),
            &hint,
        );
    }
    if matches!(&provider.worker_service_account, Some(WorkerAccount::Named(email)) if !email.contains('@'))
    {
        found.error(
            "/provider/worker_service_account",
            "this is neither an email address nor `true`",
            "",
        );
    }
}

pub(crate) fn normalize(cluster: &Cluster<Gcp>) -> Normalized {
    let mut found = Normalized::default();
    check_access(cluster, &mut found);
    check_place(&cluster.provider, &mut found);
    if !is_label(&cluster.name) {
        found.error(
            "/cluster_name",
            format!("`{}` cannot be a cluster's name here", cluster.name),
            LABEL_RULE,
        );
    }
    if cluster.config["auth"]["ssh_user"].is_null() {
        found.error(
            "/auth",
            "`ssh_user` is missing",
            "name the user that the machines will have, such as `ubuntu`",
        );
    }
    for (name, node_type) in &cluster.node_types {
        let path = format!(
            "/available_node_types/{}",
            name.replace('~', "~0").replace('/', "~1")
        );
        if !is_label(name) {
            found.error(
                &path,
                format!("`{name}` cannot be a node type's name here"),
                LABEL_RULE,
            );
        }
        check_node(
            &node_type.node_config,
            &format!("{path}/node_config"),
            name == head_type(cluster),
            &mut found,
        );
        check_autostop(cluster, &node_type.node_config, &path, &mut found);
    }
    found
}

/// After a zone's name, in the list of those to try.
pub(crate) const ON_DEMAND: &str = " on demand";

/// The controller ends the cluster first, and the platform only what that has missed.
pub(crate) const GRACE_S: u64 = 15 * 60;

const LONGEST_RUN_S: u64 = 120 * 24 * 3600;

/// How long Google lets an instance run, where the file has a maximum age that it can take.
pub(crate) fn longest_run(cluster: &Cluster<Gcp>) -> Option<u64> {
    let minutes = cluster.config["raylift"]["autostop"]["max_age_minutes"].as_f64()?;
    Some((minutes * 60.0) as u64 + GRACE_S).filter(|seconds| *seconds <= LONGEST_RUN_S)
}
