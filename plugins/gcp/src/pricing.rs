//! What instances cost, by the Cloud Billing Catalog. It prices cores, memory and GPUs apart.

use std::collections::BTreeMap;

use raylift_sdk::{Cluster, Price, Result, Step};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Gcp;
use crate::api::{Api, Reply, items, last_part, text};
use crate::config::{self, NodeConfig};

/// The whole catalogue has tens of thousands of SKUs, so each call reads one page.
#[derive(Default, Serialize, Deserialize)]
struct Reading {
    page_token: String,
    rates: Rates,
}

/// Dollars for an hour of one unit in the cluster's region, by the SKU's description without its place.
type Rates = BTreeMap<String, f64>;

const FIELDS: &str = "nextPageToken,skus(description,category,serviceRegions,pricingInfo/pricingExpression/tieredRates)";

/// Google writes a 64-bit integer as text, and leaves out a zero.
fn number(value: &Value) -> f64 {
    let parsed = || text(value).parse().ok();
    value.as_f64().or_else(parsed).unwrap_or_default()
}

fn add_rates(page: &Value, region: &str, rates: &mut Rates) {
    for sku in items(&page["skus"]) {
        let category = &sku["category"];
        if category["resourceFamily"] != "Compute"
            || !["OnDemand", "Preemptible"].contains(&text(&category["usageType"]))
            || !items(&sku["serviceRegions"]).iter().any(|it| it == region)
        {
            continue;
        }
        // An earlier tier may be a free allowance.
        let tier = items(&sku["pricingInfo"][0]["pricingExpression"]["tieredRates"]).last();
        let name = text(&sku["description"]).split_once(" running in ");
        if let Some(((name, _), tier)) = name.zip(tier) {
            let price = &tier["unitPrice"];
            let dollars = number(&price["units"]) + number(&price["nanos"]) / 1e9;
            rates.extend((dollars > 0.0).then(|| (name.to_lowercase(), dollars)));
        }
    }
}

/// How the SKUs of a machine type's cores and memory start.
fn family(machine_type: &str) -> Option<String> {
    let words: Vec<_> = machine_type.split('-').collect();
    let is_custom = words.contains(&"custom");
    let series = match words[..] {
        // Extended memory has a price of its own, and these series have a premium on top.
        [.., "ext"] | ["m2" | "m4", ..] => return None,
        ["custom", ..] => return Some("custom instance".into()),
        ["c2", ..] => return Some("compute optimized".into()),
        ["n1", ..] => "n1 predefined".into(),
        ["m1", ..] => "memory-optimized".into(),
        ["m3", ..] => "m3 memory-optimized".into(),
        ["a3", "megagpu", ..] => "a3plus".into(),
        ["a3", "ultragpu", ..] => "a3ultra".into(),
        [series @ ("n2d" | "c2d" | "t2d"), ..] => format!("{series} amd"),
        [series @ ("t2a" | "c4a"), ..] => format!("{series} arm"),
        _ => words[0].to_owned(),
    };
    Some(format!(
        "{series}{} instance",
        if is_custom { " custom" } else { "" }
    ))
}

/// How an accelerator's SKUs start.
fn gpu_name(accelerator_type: &str) -> String {
    match accelerator_type {
        "nvidia-a100-80gb" => "nvidia tesla a100 80gb".into(),
        "nvidia-h100-mega-80gb" => "nvidia h100 80gb mega".into(),
        other => other.replace('-', " "),
    }
}

/// `machine` is the machine type as Compute Engine describes it.
fn hourly(node: &NodeConfig, machine: &Value, rates: &Rates, is_spot: bool) -> Result<f64, String> {
    let name = text(&machine["name"]);
    let unlisted =
        |what: &str| format!("Google's catalogue has no price for {what} in this region");
    let family = family(name).filter(|_| machine["isSharedCpu"] != true);
    let family = family.ok_or_else(|| format!("raylift cannot work out the price of `{name}`"))?;
    let part = |unit: &str| {
        let prefix = if is_spot { "spot preemptible " } else { "" };
        let rate = rates.get(&format!("{prefix}{family} {unit}"));
        rate.ok_or_else(|| unlisted(&format!("`{name}`")))
    };
    let mut total = part("core")? * number(&machine["guestCpus"])
        + part("ram")? * number(&machine["memoryMb"]) / 1024.0;
    // A machine type that comes with GPUs takes no others, though a file may repeat them.
    let (gpus, [kind, count]) = match items(&machine["accelerators"]) {
        [] => (
            node.get("guestAccelerators").map_or(&[][..], items),
            ["acceleratorType", "acceleratorCount"],
        ),
        built_in => (built_in, ["guestAcceleratorType", "guestAcceleratorCount"]),
    };
    for gpu in gpus {
        let suffix = if is_spot {
            " attached to spot preemptible vms"
        } else {
            ""
        };
        let kind = last_part(&gpu[kind]);
        let rate = rates.get(&format!("{} gpu{suffix}", gpu_name(kind)));
        total += rate.ok_or_else(|| unlisted(&format!("`{kind}`")))? * number(&gpu[count]);
    }
    Ok(total)
}

pub(crate) fn prices(cluster: &Cluster<Gcp>) -> Result<Step<Vec<Price>>> {
    let (api, zone) = (Api::of(cluster)?, &cluster.provider.availability_zone);
    if api.endpoints.compute.is_some() && api.endpoints.cloudbilling.is_none() {
        let why = "`provider.endpoints` names no `cloudbilling`, so Google's own is not asked";
        let unknown = |name| Price::new(name, Err(why.into()));
        return Ok(Step::Done(cluster.node_types.keys().map(unknown).collect()));
    }
    let resume = cluster.resume.as_ref().map(Reading::deserialize);
    let mut reading = resume.transpose()?.unwrap_or_default();
    let mut request = api.skus().query("fields", FIELDS);
    if !reading.page_token.is_empty() {
        request = request.query("pageToken", &reading.page_token);
    }
    let page = api.all([request]).remove(0)?;
    add_rates(&page, config::region_of(zone), &mut reading.rates);
    reading.page_token = text(&page["nextPageToken"]).to_owned();
    if !reading.page_token.is_empty() {
        return Ok(Step::pending("looking up prices", 0, json!(reading)));
    }
    let machine_type = |node: &NodeConfig| {
        let name = last_part(node.get("machineType")?);
        Some(api.compute("GET", &["zones", zone, "machineTypes", name]))
    };
    let types = cluster.node_types.values();
    let requests = types.filter_map(|of_type| machine_type(&of_type.node_config));
    let mut machines = api.all(requests).into_iter();
    let mut price = |name: &String, node: &NodeConfig| {
        let machine: Option<Reply> = node.get("machineType").and_then(|_| machines.next());
        let machine = match machine {
            Some(reply) => reply.map_err(|failure| failure.error.message),
            None => Err("raylift has no prices for TPUs or instance templates".into()),
        };
        let at = |is_spot| hourly(node, &machine.clone()?, &reading.rates, is_spot);
        let falls_back = config::falls_back(cluster, node);
        Price::new(name, at(config::is_spot(node))).or_on_demand(falls_back.then(|| at(false)))
    };
    let types = cluster.node_types.iter();
    let all = types.map(|(name, of_type)| price(name, &of_type.node_config));
    Ok(Step::Done(all.collect()))
}

#[test]
fn built_in_gpus_count_once_and_a_missing_part_leaves_no_price() {
    let rates = [
        ("g2 instance core", 1.0),
        ("g2 instance ram", 0.5),
        ("nvidia l4 gpu", 100.0),
    ];
    let rates = Rates::from(rates.map(|(name, rate)| (name.to_owned(), rate)));
    let gpus = json!([{"guestAcceleratorType": "nvidia-l4", "guestAcceleratorCount": 1}]);
    let machine =
        json!({"name": "g2-standard-4", "guestCpus": 4, "memoryMb": 16384, "accelerators": gpus});
    let repeated =
        json!({"guestAccelerators": [{"acceleratorType": "nvidia-l4", "acceleratorCount": 1}]});
    let node: NodeConfig = serde_json::from_value(repeated).unwrap();
    assert_eq!(hourly(&node, &machine, &rates, false), Ok(112.0));
    assert!(hourly(&node, &machine, &rates, true).is_err());
}
