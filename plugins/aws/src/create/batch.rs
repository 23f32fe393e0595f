//! Grouping units into requests. EC2 allows only about two `RunInstances` a second, each for many instances.

use std::collections::BTreeMap;

use raylift_sdk::{Cluster, Result, Tags, tag};
use serde_json::{Value, json};

use super::Node;
use super::request::Request;
use crate::Aws;
use crate::api::digest;
use crate::data::Data;
use crate::instance::{NAME, SLOTS, write_slots};

const MAX_UNITS: usize = 250;
const MAX_TAG_CHARACTERS: usize = 256;
/// They differ between two computers that ask for the same node.
const PERSONAL_TAGS: [&str; 2] = ["ray-launch-config", "raylift-run"];

pub(super) struct Batch<'a> {
    /// In the order of `AmiLaunchIndex`.
    pub(super) units: Vec<&'a Node>,
    /// Of `RunInstances`, without its token.
    pub(super) input: Value,
    pub(super) digest: String,
}

/// What its name starts with, and the slot with which that ends.
fn split_name(unit: &Node) -> Option<(&str, u32)> {
    let slot = unit.tags.get(tag::SLOT)?;
    let prefix = unit
        .name
        .strip_suffix(slot)
        .filter(|prefix| prefix.ends_with('-'))?;
    Some((prefix, slot.parse().ok()?))
}

fn shared_tags(unit: &Node) -> Tags {
    let mut tags = unit.tags.clone();
    tags.retain(|key, _| key != tag::NAME && key != tag::SLOT);
    tags
}

fn slots(units: &[&Node]) -> String {
    write_slots(units.iter().filter_map(|unit| Some(split_name(unit)?.1)))
}

pub(super) fn batches<'a>(
    cluster: &Cluster<Aws>,
    data: &Data,
    units: &[&'a Node],
) -> Result<Vec<Batch<'a>>> {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for &unit in units {
        let prefix = split_name(unit).map_or(unit.name.as_str(), |(prefix, _)| prefix);
        alike
            .entry((prefix, &unit.zone, shared_tags(unit)))
            .or_default()
            .push(unit);
    }
    let mut batches = Vec::new();
    for mut rest in alike.into_values() {
        rest.sort_by_key(|unit| split_name(unit));
        while !rest.is_empty() {
            let mut count = rest.len().min(MAX_UNITS);
            while slots(&rest[..count]).len() > MAX_TAG_CHARACTERS {
                count -= 1;
            }
            batches.push(batch(cluster, data, rest.drain(..count).collect())?);
        }
    }
    Ok(batches)
}

fn batch<'a>(cluster: &Cluster<Aws>, data: &Data, units: Vec<&'a Node>) -> Result<Batch<'a>> {
    let (first, mut tags) = (units[0], units[0].tags.clone());
    let mut name = first.name.as_str();
    if let Some((prefix, _)) = split_name(first).filter(|_| units.len() > 1) {
        (name, tags) = (prefix, shared_tags(first));
        tags.insert(SLOTS.into(), slots(&units));
    }
    tags.remove(tag::NAME);
    tags.insert(NAME.into(), name.into());
    tags.insert("Name".into(), name.trim_end_matches('-').into());

    let request = Request::new(
        cluster,
        data,
        &first.node_type,
        first.head,
        first.zone.as_deref(),
    )?;
    let input = request.input(&first.node_config, &tags, units.len());
    tags.retain(|key, _| !PERSONAL_TAGS.contains(&key.as_str()));
    let mut common = request.input(&first.node_config, &tags, units.len());
    // The two may also have looked up the default image on different days.
    (common["KeyName"], common["ImageId"]) = (json!(null), first.node_config["ImageId"].clone());
    Ok(Batch {
        digest: digest(&common.to_string()),
        units,
        input,
    })
}
