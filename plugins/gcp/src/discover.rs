//! Finding a project's clusters by their labels.

use std::collections::{BTreeMap, BTreeSet};

use raylift_sdk::managed::State;
use raylift_sdk::{Error, ErrorKind, Found, Host, Level, MachineState, Result, tag};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::Api;
use crate::config::{Endpoints, region_of};
use crate::inventory::{self, Resource};

/// By what the machines are. Ray is not asked.
fn state(resources: &[Resource], head: Option<&Resource>) -> State {
    let is_set_up = |resource: &Resource| {
        resource
            .label(tag::STATUS)
            .is_some_and(|status| status == tag::UP_TO_DATE)
    };
    match head.map(|head| (head.state().0, is_set_up(head))) {
        _ if resources
            .iter()
            .all(|resource| resource.state().0 == MachineState::Stopped) =>
        {
            State::Stopped
        }
        Some((MachineState::Running, true)) => State::Ready,
        Some((MachineState::Running | MachineState::Pending, _)) => State::Starting,
        Some((MachineState::Queued, _)) => State::Queued,
        Some((MachineState::Unknown, _)) => State::Unknown,
        _ => State::Failed,
    }
}

pub(crate) fn clusters(host: &dyn Host, provider: &Value) -> Result<Vec<Found>> {
    let typed = provider["project_id"]
        .as_str()
        .map(str::to_owned)
        .or_else(|| host.variable("GOOGLE_CLOUD_PROJECT"));
    let project = if typed.is_some() {
        typed
    } else {
        host.credential("google")?.namespace
    };
    let project = project.ok_or_else(|| {
        Error::new(ErrorKind::InvalidConfig, "no project is given")
            .hint("add `--set project_id=PROJECT`")
    })?;
    let endpoints = Option::<Endpoints>::deserialize(&provider["endpoints"])?.unwrap_or_default();
    let api = Api {
        host,
        project: &project,
        endpoints: &endpoints,
    };

    let instances = api
        .compute("GET", &["aggregated", "instances"])
        .query("filter", format!("labels.{}:*", tag::CLUSTER));
    let mut lists = api
        .lists(&[
            instances,
            api.tpu("GET", &["-", "nodes"]),
            api.tpu("GET", &["-", "queuedResources"]),
        ])
        .into_iter();
    let pages = lists.next().transpose()?.unwrap_or_default();
    let zones = pages
        .iter()
        .filter_map(|page| page["items"].as_object())
        .flat_map(|zones| zones.values());
    let mut all: Vec<_> = zones
        .flat_map(|zone| inventory::instances(&zone["instances"]))
        .collect();
    match lists.collect::<Result<Vec<_>, _>>() {
        Ok(pages) => inventory::add_tpus(&mut all, &pages.concat())?,
        // Most projects have the TPU API turned off, and so no TPUs.
        Err(failure) if failure.is_disabled() => {}
        Err(failure) if failure.is_forbidden() => host.log(
            Level::Warning,
            &format!("TPUs are left out: {}", failure.error.message),
        ),
        Err(failure) => return Err(failure.into()),
    }

    // A cluster's machines are all in one region.
    let region = provider["availability_zone"].as_str().map(region_of);
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for resource in all
        .into_iter()
        .filter(|resource| region.is_none_or(|region| region == region_of(&resource.zone)))
    {
        if let Some(name) = resource.label(tag::CLUSTER) {
            let key = (
                name,
                resource.label(tag::CLUSTER_ID),
                region_of(&resource.zone).to_owned(),
            );
            groups.entry(key).or_default().push(resource);
        }
    }
    let found = |((name, ..), resources): ((String, _, _), Vec<Resource>)| {
        let head = resources
            .iter()
            .find(|resource| resource.label(tag::KIND).is_some_and(|kind| kind == "head"));
        let first = head.unwrap_or(&resources[0]);
        let others: BTreeSet<_> = resources
            .iter()
            .map(|resource| &resource.zone)
            .filter(|zone| **zone != first.zone)
            .collect();
        let mut provider = json!({"project_id": project, "availability_zone": first.zone});
        if !others.is_empty() {
            provider["fallback_zones"] = json!(others);
        }
        if resources.iter().any(|resource| resource.tpu) {
            provider["look_for_tpus"] = true.into();
        }
        let (state, machines) = (state(&resources, head), Some(resources.len()));
        Found {
            name,
            provider,
            state,
            reason: None,
            tags: first.labels(),
            machines,
        }
    };
    Ok(groups.into_iter().map(found).collect())
}
