//! Choosing the subnet for the node types that name none.

use raylift_sdk::http::Request;
use raylift_sdk::{Cluster, Error, ErrorKind, Level, Result};
use serde_json::Value;

use crate::Gcp;
use crate::api::{Api, items, last_part, part_after, text};
use crate::config::{self, NodeConfig};
use crate::private::ChosenSubnet;

const CHOOSE: &str = "name one in `provider.subnetwork`";

/// A template has a network of its own.
pub(super) fn has_network(node: &NodeConfig) -> bool {
    let keys: &[&str] = if config::is_tpu(node) {
        &["networkConfig", "networkConfigs"]
    } else {
        &["networkInterfaces", "sourceInstanceTemplate"]
    };
    keys.iter().any(|key| node.contains_key(*key))
}

/// A request about a subnet, by its URL or by its name in the cluster's own project.
pub(crate) fn request(
    api: &Api,
    cluster: &Cluster<Gcp>,
    method: &str,
    link: &str,
    verb: Option<&str>,
) -> Request {
    let name = link.rsplit('/').next().unwrap_or(link);
    let path = [
        &["regions", cluster.provider.region(), "subnetworks", name],
        verb.as_slice(),
    ]
    .concat();
    api.in_project(part_after(link, "projects").unwrap_or(api.project))
        .compute(method, &path)
}

/// The request for the file's subnet, or else for the project's. None where every type has its own.
pub(super) fn first_request(api: &Api, cluster: &Cluster<Gcp>) -> Option<Request> {
    let mut types = cluster.node_types.values();
    types
        .any(|node_type| !has_network(&node_type.node_config))
        .then(|| match &cluster.provider.subnetwork {
            Some(link) => request(api, cluster, "GET", link, None),
            None => api.compute(
                "GET",
                &["regions", cluster.provider.region(), "subnetworks"],
            ),
        })
}

fn for_machines(pages: &[Value]) -> Vec<Value> {
    let all = pages.iter().flat_map(|page| items(&page["items"]));
    all.filter(|subnet| {
        matches!(
            text(&subnet["purpose"]),
            "" | "PRIVATE" | "PRIVATE_RFC_1918"
        )
    })
    .cloned()
    .collect()
}

/// Those in the region that a Shared VPC host project lets this project use.
fn shared(api: &Api, region: &str) -> Result<Vec<Value>> {
    let host = match api.one(api.compute("GET", &["getXpnHost"])) {
        Err(failure) if failure.may_pass() => return Err(failure.into()),
        reply => reply.unwrap_or_default(),
    };
    let Some(host) = host["name"].as_str() else {
        return Ok(Vec::new());
    };
    let list = api
        .in_project(host)
        .compute("GET", &["aggregated", "subnetworks", "listUsable"]);
    let mut usable = for_machines(
        &api.lists(&[list.query("serviceProject", api.project)])
            .remove(0)?,
    );
    usable.retain(|subnet| part_after(text(&subnet["subnetwork"]), "regions") == Some(region));
    usable
        .iter_mut()
        .for_each(|subnet| subnet["selfLink"] = subnet["subnetwork"].take());
    Ok(usable)
}

/// The default network's, or else the first that machines can use.
fn best(api: &Api, cluster: &Cluster<Gcp>, list: Request, first: Value) -> Result<Value> {
    let pages = match text(&first["nextPageToken"]) {
        "" => vec![first],
        _ => api.lists(&[list]).remove(0)?,
    };
    let mut usable = for_machines(&pages);
    if usable.is_empty() {
        usable = shared(api, cluster.provider.region())?;
    }
    if let Some(default) = usable
        .iter()
        .find(|subnet| last_part(&subnet["network"]) == "default")
    {
        return Ok(default.clone());
    }
    let first = usable.into_iter().next().ok_or_else(|| {
        Error::new(
            ErrorKind::InvalidConfig,
            "the project has no subnet in this region",
        )
        .hint(CHOOSE)
    })?;
    let name = last_part(&first["selfLink"]);
    let message = format!(
        "there is no default network here, so the subnet `{name}` is used; to choose, {CHOOSE}"
    );
    api.host.log(Level::Warning, &message);
    Ok(first)
}

/// `reply` is that to [`first_request`].
pub(super) fn choose(
    api: &Api,
    cluster: &Cluster<Gcp>,
    request: Request,
    reply: Value,
) -> Result<ChosenSubnet> {
    let chosen = match cluster.provider.subnetwork {
        Some(_) => reply,
        None => best(api, cluster, request, reply)?,
    };
    let node_types = cluster
        .node_types
        .iter()
        .filter(|(_, node_type)| !has_network(&node_type.node_config));
    Ok(ChosenSubnet {
        link: text(&chosen["selfLink"]).to_owned(),
        network: last_part(&chosen["network"]).to_owned(),
        node_types: node_types.map(|(name, _)| name.clone()).collect(),
    })
}
