//! What instances cost, by the Price List API and the spot price history.

use raylift_sdk::json::{items, text};
use raylift_sdk::{Cluster, Price, Result};
use serde_json::{Value, json};

use crate::Aws;
use crate::api::{Api, Call, EC2, PRICING};
use crate::config::is_spot;
use crate::data::Data;

/// The Price List API answers in only a few regions, for all the others.
const PRICE_LIST_REGION: &str = "us-east-1";

fn products(region: &str, node: &Value) -> Call {
    let tenancy = match text(&node["Placement"]["Tenancy"]) {
        "dedicated" => "Dedicated",
        "host" => "Host",
        _ => "Shared",
    };
    let filters = [
        ("instanceType", text(&node["InstanceType"])),
        ("regionCode", region),
        // Linux with no licensed software.
        ("operation", "RunInstances"),
        ("tenancy", tenancy),
        ("capacitystatus", "Used"),
    ]
    .map(|(field, value)| json!({"Type": "TERM_MATCH", "Field": field, "Value": value}));
    let input = json!({"ServiceCode": "AmazonEC2", "Filters": filters});
    PRICING.call("GetProducts", input)
}

/// A start in the present gives each zone's present price.
fn spot_history(node: &Value, now_ms: u64) -> Call {
    let now = std::time::UNIX_EPOCH + std::time::Duration::from_millis(now_ms);
    let input = json!({
        "InstanceType": [node["InstanceType"]],
        "ProductDescription": ["Linux/UNIX"],
        "StartTime": humantime::format_rfc3339_seconds(now).to_string(),
    });
    EC2.call("DescribeSpotPriceHistory", input)
}

fn highest<'a>(amounts: impl Iterator<Item = &'a Value>) -> Option<f64> {
    // A Capacity Block is listed as a product with a price of zero.
    amounts
        .filter_map(|amount| text(amount).parse().ok())
        .filter(|amount| *amount > 0.0)
        .reduce(f64::max)
}

/// Each product is JSON inside a string.
fn on_demand_price(reply: &Value) -> Option<f64> {
    fn members(object: &Value) -> impl Iterator<Item = &Value> {
        object.as_object().into_iter().flat_map(|map| map.values())
    }
    let products: Vec<Value> = items(&reply["PriceList"])
        .iter()
        .filter_map(|product| serde_json::from_str(text(product)).ok())
        .collect();
    let dimensions = products
        .iter()
        .flat_map(|product| members(&product["terms"]["OnDemand"]))
        .flat_map(|term| members(&term["priceDimensions"]))
        .filter(|dimension| dimension["unit"] == "Hrs");
    highest(dimensions.map(|dimension| &dimension["pricePerUnit"]["USD"]))
}

/// That of the dearest zone, since an instance may land in any. With no `zones`, all count.
fn spot_price(reply: &Value, zones: &[&str]) -> Option<f64> {
    let history = items(&reply["SpotPriceHistorySet"]).iter();
    let allowed =
        history.filter(|it| zones.is_empty() || zones.contains(&text(&it["AvailabilityZone"])));
    highest(allowed.map(|it| &it["SpotPrice"]))
}

pub(crate) fn prices(cluster: &Cluster<Aws>) -> Result<Vec<Price>> {
    let (data, region) = (Data::of(cluster)?, cluster.provider.region.as_str());
    let nodes: Vec<_> = (data.node_types.iter())
        .filter_map(|(name, launch)| {
            let node = launch.merged(&cluster.node_types.get(name)?.node_config);
            Some((name, node, data.on_demand_fallbacks.contains(name)))
        })
        .collect();
    let (mut listed, mut spot) = (Vec::new(), Vec::new());
    for (_, node, falls_back) in &nodes {
        spot.extend(is_spot(node).then(|| spot_history(node, cluster.host.now_ms())));
        listed.extend((!is_spot(node) || *falls_back).then(|| products(region, node)));
    }
    let price_list = Api {
        region: PRICE_LIST_REGION,
        ..Api::of(cluster)
    };
    let mut listed = price_list.send_all(&listed).into_iter();
    let mut spot = Api::of(cluster).send_all(&spot).into_iter();
    let price = |(name, node, falls_back): &(&String, Value, bool)| {
        let known = |amount: Option<f64>| {
            let size = text(&node["InstanceType"]);
            amount.ok_or_else(|| format!("AWS lists no price in dollars for `{size}` in {region}"))
        };
        let mut on_demand = || match listed.next().expect("each call has a reply") {
            Ok(reply) => known(on_demand_price(&reply)),
            Err(failure) => Err(failure.error.message),
        };
        if !is_spot(node) {
            return Price::new(*name, on_demand());
        }
        let hourly = match spot.next().expect("each call has a reply") {
            Ok(reply) => known(spot_price(&reply, &cluster.provider.zones())),
            Err(failure) => Err(failure.error.message),
        };
        Price::new(*name, hourly).or_on_demand(falls_back.then(on_demand))
    };
    Ok(nodes.iter().map(price).collect())
}

#[test]
fn a_price_of_zero_or_in_another_currency_is_no_price() {
    let product = |currency: &str, amount: &str| {
        let rate = json!({"unit": "Hrs", "pricePerUnit": {currency: amount}});
        json!({"terms": {"OnDemand": {"a": {"priceDimensions": {"b": rate}}}}}).to_string()
    };
    let price = |products: &[String]| on_demand_price(&json!({"PriceList": products}));
    assert_eq!(
        price(&[product("USD", "0.0000000000"), product("USD", "98.32")]),
        Some(98.32)
    );
    assert_eq!(
        price(&[product("USD", "0.0000000000"), product("CNY", "7")]),
        None
    );
}
