//! Finding a region's clusters by their tags.

use std::collections::BTreeMap;

use raylift_sdk::managed::State;
use raylift_sdk::{Found, Host, MachineState, Result, tag};
use serde_json::{Value, json};

use crate::api::{Api, filter};
use crate::config::invalid;
use crate::instance::{self, Instance};

/// By what the instances are. Ray is not asked.
fn state(instances: &[Instance], head: Option<&Instance>) -> State {
    if instances
        .iter()
        .all(|instance| instance.state().starts_with("stop"))
    {
        return State::Stopped;
    }
    match head.map(|head| (head.machine_state().0, head.tag(tag::STATUS))) {
        Some((MachineState::Running, tag::UP_TO_DATE)) => State::Ready,
        Some((MachineState::Running | MachineState::Pending, _)) => State::Starting,
        _ => State::Failed,
    }
}

pub(crate) fn clusters(host: &dyn Host, provider: &Value) -> Result<Vec<Found>> {
    let region = match provider["region"].as_str() {
        Some(region) => Some(region.to_owned()),
        None => host.credential("aws")?.namespace,
    };
    let region =
        &region.ok_or_else(|| invalid("no region is given").hint("add `--set region=REGION`"))?;
    let filters = vec![filter("tag-key", [tag::CLUSTER]), instance::live()];
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for instance in instance::describe(Api { host, region }, filters)? {
        let key = [tag::CLUSTER, tag::CLUSTER_ID].map(|key| instance.tag(key).to_owned());
        groups.entry(key).or_default().push(instance);
    }
    let found = |([name, _], instances): ([String; 2], Vec<Instance>)| {
        let heads = instances.iter().filter(|instance| instance.is_head());
        let head = heads.min_by_key(|head| head.state() != "running");
        Found {
            name,
            provider: json!({"region": region}),
            state: state(&instances, head),
            reason: None,
            tags: head.unwrap_or(&instances[0]).tags.clone(),
            machines: Some(instances.len()),
        }
    };
    Ok(groups.into_iter().map(found).collect())
}
