//! `cache_stopped_nodes`: starting a stopped instance in place of launching one.

use raylift_sdk::{ErrorKind, Tags, tag};
use serde_json::json;

use super::{Creation, Node};
use crate::api::{Api, EC2, is_passing};
use crate::data::Data;
use crate::instance::{Instance, tagging};

fn suits(instance: &Instance, unit: &Node, data: &Data) -> bool {
    let has_key = |name: &String| name == instance.field("KeyName");
    let mut places = data
        .node_types
        .get(&unit.node_type)
        .into_iter()
        .flat_map(|launch| &launch.places);
    let is_reachable = data.key_name.as_ref().is_none_or(has_key)
        && places.any(|place| place.subnet == instance.field("SubnetId"));
    let agrees = |key: &str| {
        unit.tags
            .get(key)
            .is_some_and(|value| value == instance.tag(key))
    };
    let is_alike = match instance.is_from_ray() {
        true => instance.resembles(&unit.node_config),
        false => agrees(tag::CLUSTER_ID) && agrees(tag::LAUNCH),
    };
    is_alike && is_reachable && !unit.head && agrees(tag::KIND) && agrees(tag::NODE_TYPE)
}

impl Creation<'_> {
    /// Returns whether a unit could have an instance that is still stopping.
    pub(super) fn reuse_cached(&mut self, units: &[&Node]) -> bool {
        let (cluster, api) = (self.cluster, Api::of(self.cluster));
        let mut cached: Vec<_> = self.listed.iter().collect();
        cached.retain(|instance| {
            cluster.provider.cache_stopped_nodes
                && instance.is_cached(cluster, &self.listed)
                && !self.progress.launched.values().any(|id| *id == instance.id)
        });
        // In an order on which two computers agree.
        cached.sort_by_key(|instance| (instance.state() != "stopped", &instance.id));
        let mut must_wait = false;
        for &unit in units {
            let fits = |it: &&Instance| suits(it, unit, &self.data);
            let named = |it: &&Instance| it.tag(tag::NAME) == unit.name && fits(it);
            let found = cached.iter().position(named);
            let Some(at) = found.or_else(|| cached.iter().position(fits)) else {
                continue;
            };
            let instance = cached.remove(at);
            if instance.state() != "stopped" {
                must_wait = true;
                continue;
            }
            // Tagged first, so that after a crash it is an ordinary stopped node, which the host starts.
            let mut tags = unit.tags.clone();
            tags.extend([tag::CACHED, tag::START].map(|key| (key.to_owned(), String::new())));
            let start = EC2.call("StartInstances", json!({"InstanceId": [instance.id]}));
            let tagged = api.send(tagging(instance, &tags));
            // The head's role may not change an instance that Ray has stopped.
            if tagged.as_ref().is_err_and(|failure| failure.is_forbidden()) {
                continue;
            }
            match tagged.and_then(|_| api.send(start)) {
                Ok(_) => drop(
                    self.progress
                        .launched
                        .insert(unit.name.clone(), instance.id.clone()),
                ),
                Err(failure) if is_passing(&failure.error) => {
                    self.refused.insert(unit.name.clone(), failure.error);
                }
                Err(failure) => {
                    let mark = Tags::from([(tag::CACHED.to_owned(), "yes".to_owned())]);
                    let marked = api.send(tagging(instance, &mark));
                    // A new instance may find capacity in another zone.
                    if marked.is_err() || failure.error.kind != ErrorKind::NoCapacity {
                        self.refused.insert(unit.name.clone(), failure.error);
                    }
                }
            }
        }
        must_wait
    }
}
