//! `use_internal_ips` and `use_iap`: machines without public addresses, and the Cloud NAT that they need.
//!
//! `prepare` adds a public address to a node type either way, because the node type decides whether a
//! running machine is replaced. The address is left out when the machine is created.

use raylift_sdk::{Cluster, Error, ErrorKind, Level, Result, tag};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Gcp;
use crate::api::{Api, items, last_part, part_after, text};
use crate::inventory::Resource;

/// The subnet that `prepare` chose, and the node types that it chose it for.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ChosenSubnet {
    pub(crate) link: String,
    pub(crate) network: String,
    pub(crate) node_types: Vec<String>,
}

impl ChosenSubnet {
    pub(crate) fn of(cluster: &Cluster<Gcp>) -> Option<Self> {
        Self::deserialize(&cluster.data["subnet"]).ok()
    }

    pub(crate) fn is_for(&self, node_type: &str) -> bool {
        self.node_types.iter().any(|name| name == node_type)
    }

    /// With Shared VPC, it is not the cluster's.
    pub(crate) fn project<'a>(&'a self, api: &Api<'a>) -> &'a str {
        part_after(&self.link, "projects").unwrap_or(api.project)
    }

    fn has_nat(&self, router: &Value) -> bool {
        let is_this = |subnet: &Value| last_part(&subnet["name"]) == self.name();
        let covers = |nat: &Value| match text(&nat["sourceSubnetworkIpRangesToNat"]) {
            "LIST_OF_SUBNETWORKS" => items(&nat["subnetworks"]).iter().any(is_this),
            _ => true,
        };
        let mut public = items(&router["nats"])
            .iter()
            .filter(|nat| nat["type"] != "PRIVATE");
        last_part(&router["network"]) == self.network && public.any(covers)
    }

    fn name(&self) -> &str {
        self.link.rsplit('/').next().unwrap_or_default()
    }

    /// Without NAT, setup commands download nothing and the autoscaler cannot reach Google's APIs.
    pub(crate) fn require_nat(&self, api: &Api, cluster: &Cluster<Gcp>) -> Result<()> {
        let (api, region) = (api.in_project(self.project(api)), cluster.provider.region());
        let pages = match api
            .lists(&[api.compute("GET", &["regions", region, "routers"])])
            .remove(0)
        {
            Err(failure) if failure.is_forbidden() => {
                let message = format!(
                    "cannot check that `{}` has Cloud NAT: {}",
                    self.name(),
                    failure.error.message
                );
                api.host.log(Level::Warning, &message);
                return Ok(());
            }
            pages => pages?,
        };
        if pages
            .iter()
            .flat_map(|page| items(&page["items"]))
            .any(|router| self.has_nat(router))
        {
            return Ok(());
        }
        let (name, network, place) = (
            self.name(),
            &self.network,
            format!("--project {} --region {region}", api.project),
        );
        let message = format!(
            "the machines get no public address, and the subnet `{name}` has no Cloud NAT, so they could download nothing"
        );
        Err(Error::new(ErrorKind::InvalidConfig, message).hint(format!(
            "run `gcloud compute routers create ray-nat {place} --network {network}` and `gcloud compute routers nats create ray-nat {place} --router ray-nat --auto-allocate-nat-external-ips --nat-all-subnet-ip-ranges`, or give each node type its own `networkInterfaces`"
        )))
    }
}

/// Whether new machines get no public address. A cluster that was given some keeps getting them
/// until it is removed, because its subnet may have no NAT.
pub(crate) fn is_private(
    cluster: &Cluster<Gcp>,
    existing: &[Resource],
    cluster_id: Option<&String>,
) -> bool {
    let subnet = ChosenSubnet::of(cluster);
    let was_made_public = |resource: &Resource| {
        let node_type = resource.label(tag::NODE_TYPE).unwrap_or_default();
        resource
            .label(tag::CLUSTER_ID)
            .is_none_or(|id| Some(&id) == cluster_id)
            && match resource.tpu {
                true => resource.body["networkConfig"]["enableExternalIps"] == true,
                false => {
                    !items(&resource.body["networkInterfaces"][0]["accessConfigs"]).is_empty()
                        && subnet
                            .as_ref()
                            .is_some_and(|subnet| subnet.is_for(&node_type))
                }
            }
    };
    cluster.provider.is_private() && !existing.iter().any(was_made_public)
}
