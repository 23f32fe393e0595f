//! From a unit to the request that creates it.

use raylift_sdk::http::Request;
use raylift_sdk::{Cluster, Unit, tag};
use serde_json::{Map, Value, json};

use crate::Gcp;
use crate::api::{Api, items, last_part, text};
use crate::config::{self, NodeConfig, ON_DEMAND, longest_run};
use crate::inventory::{MARK, name_for};
use crate::prepare::node_types::gpus;
use crate::prepare::{iam, keys};
use crate::private::ChosenSubnet;
use crate::{disks, images};

pub(crate) fn mark(unit: &Unit<NodeConfig>) -> String {
    unit.key
        .chars()
        .filter(char::is_ascii_alphanumeric)
        .take(8)
        .collect()
}

/// Also says whether a spot type is to be made on demand.
pub(crate) fn zone<'a>(cluster: &'a Cluster<Gcp>, unit: &'a Unit<NodeConfig>) -> (&'a str, bool) {
    let chosen = unit
        .zone
        .as_deref()
        .unwrap_or(&cluster.provider.availability_zone);
    chosen
        .strip_suffix(ON_DEMAND)
        .map_or((chosen, false), |zone| (zone, true))
}

/// Files name machine types, accelerators and disk types in their first zone.
fn move_to_zone(value: &mut Value, from: &str, to: &str) {
    match value {
        Value::Object(entries) => {
            for (key, item) in entries {
                match item {
                    Value::String(link)
                        if ["machineType", "acceleratorType", "diskType"]
                            .contains(&key.as_str()) =>
                    {
                        *link = link.replace(&format!("zones/{from}/"), &format!("zones/{to}/"));
                    }
                    other => move_to_zone(other, from, to),
                }
            }
        }
        Value::Array(all) => all.iter_mut().for_each(|item| move_to_zone(item, from, to)),
        _ => {}
    }
}

fn take(body: &mut Value, key: &str) -> Option<Value> {
    body.as_object_mut()?.remove(key)
}

fn instance(api: &Api, cluster: &Cluster<Gcp>, zone: &str, name: &str, mut body: Value) -> Request {
    take(&mut body, "networkConfig");
    body["name"] = name.into();
    move_to_zone(&mut body, &cluster.provider.availability_zone, zone);
    if let Some(short) = body["machineType"]
        .as_str()
        .filter(|typed| !typed.contains("/machineTypes/"))
    {
        body["machineType"] = format!("zones/{zone}/machineTypes/{short}").into();
    }
    for accelerator in body
        .get_mut("guestAccelerators")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
    {
        if let Some(short) = accelerator["acceleratorType"]
            .as_str()
            .filter(|typed| !typed.contains("/acceleratorTypes/"))
        {
            accelerator["acceleratorType"] = format!(
                "projects/{}/zones/{zone}/acceleratorTypes/{short}",
                api.project
            )
            .into();
        }
    }

    let (scheduling, stops) = (
        &body["scheduling"],
        cluster.config["raylift"]["autostop"]["action"] == "stop",
    );
    let has_own_limit = scheduling["preemptible"] == true
        || ["maxRunDuration", "terminationTime"]
            .iter()
            .any(|key| !scheduling[key].is_null());
    // A `scheduling` here would replace a template's, and stopping would have to discard local disks.
    let would_harm = (scheduling.is_null() && !body["sourceInstanceTemplate"].is_null())
        || (stops
            && items(&body["disks"])
                .iter()
                .any(|disk| disk["type"] == "SCRATCH"));
    if let Some(seconds) = longest_run(cluster).filter(|_| !has_own_limit && !would_harm) {
        body["scheduling"]["maxRunDuration"] = json!({"seconds": seconds.to_string()});
        if body["scheduling"]["instanceTerminationAction"].is_null() {
            body["scheduling"]["instanceTerminationAction"] =
                if stops { "STOP" } else { "DELETE" }.into();
        }
    }
    let request = api.compute("POST", &["zones", zone, "instances"]);
    match take(&mut body, "sourceInstanceTemplate") {
        Some(template) => request
            .query("sourceInstanceTemplate", text(&template))
            .json(&body),
        None => request.json(&body),
    }
}

fn tpu(api: &Api, zone: &str, name: &str, mut body: Value, spot: bool, private: bool) -> Request {
    take(&mut body, "networkInterfaces");
    take(&mut body, "name");
    // Without one, nobody outside the network can log in.
    if body["networkConfigs"].is_null() && body["networkConfig"]["enableExternalIps"].is_null() {
        body["networkConfig"]["enableExternalIps"] = (!private).into();
    }
    if let Some(accounts) = take(&mut body, "serviceAccounts") {
        body["serviceAccount"] =
            json!({"email": accounts[0]["email"], "scope": accounts[0]["scopes"]});
    }
    let mut queued = match take(&mut body, "queuedResource") {
        Some(Value::Bool(true)) => json!({}),
        Some(fields @ Value::Object(_)) => fields,
        _ => {
            return api
                .tpu("POST", &[zone, "nodes"])
                .query("nodeId", name)
                .json(&body);
        }
    };
    // In a queue, the tier belongs to the request and not to the node.
    if take(&mut body, "schedulingConfig").is_some_and(|scheduling| scheduling["reserved"] == true)
    {
        queued["guaranteed"]["reserved"] = true.into();
    } else if spot {
        queued["spot"] = json!({});
    }
    queued["tpu"] = json!({"nodeSpec": [{"parent": format!("projects/{}/locations/{zone}", api.project), "nodeId": name, "node": body}]});
    api.tpu("POST", &[zone, "queuedResources"])
        .query("queuedResourceId", name)
        .json(&queued)
}

fn make_on_demand(node: &NodeConfig, scheduling: &mut Map<String, Value>) {
    let has_time_limit =
        scheduling.contains_key("maxRunDuration") || scheduling.contains_key("terminationTime");
    let is_e2 = node
        .get("machineType")
        .is_some_and(|typed| last_part(typed).starts_with("e2-"));
    scheduling.retain(|key, _| match key.as_str() {
        "preemptible" | "spot" | "provisioningModel" => false,
        "instanceTerminationAction" => has_time_limit,
        // An E2 machine can be told to terminate only while it is a spot one.
        "onHostMaintenance" => !is_e2,
        _ => true,
    });
}

/// With `private`, the machine gets a public address only if the file itself asks for one.
pub(crate) fn request(
    api: &Api,
    cluster: &Cluster<Gcp>,
    unit: &Unit<NodeConfig>,
    private: bool,
) -> Request {
    let (node, (zone, on_demand)) = (&unit.node_config, zone(cluster, unit));
    let (is_tpu, mut body, mut scheduling) =
        (config::is_tpu(node), node.clone(), config::scheduling(node));
    if on_demand {
        make_on_demand(node, &mut scheduling);
    }
    // The default is to migrate, which a GPU cannot. A template has a `scheduling` of its own.
    if !is_tpu
        && gpus(node) > 0
        && !(scheduling.is_empty() && node.contains_key("sourceInstanceTemplate"))
    {
        scheduling
            .entry("onHostMaintenance")
            .or_insert("TERMINATE".into());
    }
    let is_worker = unit
        .tags
        .get(tag::KIND)
        .is_some_and(|kind| kind == "worker");
    if let Some(email) = cluster.data["worker_account"]
        .as_str()
        .filter(|_| is_worker && !config::has_account(node))
    {
        body.insert("serviceAccounts".into(), iam::attached(email));
    }
    let key = if is_tpu {
        "schedulingConfig"
    } else {
        "scheduling"
    };
    body.remove(key);
    body.extend((!scheduling.is_empty()).then(|| (key.to_owned(), scheduling.into())));

    let mut labels = node
        .get("labels")
        .and_then(Value::as_object)
        .cloned()
        .unwrap_or_default();
    labels.extend(
        unit.tags
            .iter()
            .map(|(key, value)| (key.clone(), value.as_str().into())),
    );
    labels.insert(MARK.into(), mark(unit).into());
    body.insert("labels".into(), labels.into());
    let name = name_for(&unit.name, is_tpu);
    let mut body = Value::from(body);
    keys::add_controller_key(cluster, &mut body, is_tpu);
    let request = if is_tpu {
        tpu(
            api,
            zone,
            &name,
            body,
            config::is_spot(node) && !on_demand,
            private,
        )
    } else {
        if private && ChosenSubnet::of(cluster).is_some_and(|subnet| subnet.is_for(&unit.node_type))
        {
            take(&mut body["networkInterfaces"][0], "accessConfigs");
        }
        images::replace_retired(cluster, &mut body);
        disks::name_boot_disk(&mut body, &name, &mark(unit));
        instance(api, cluster, zone, &name, body)
    };
    request.query("requestId", &unit.key)
}
